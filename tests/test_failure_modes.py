"""Small inputs on which graph compilers and kernel libraries are known to go wrong."""

import json

import numpy as np
import pytest
from onednn_json import graph, op, run_graph, tensor

INF, NAN = np.inf, np.nan


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def result(run, onnx_file):
    """The y that a graph's body makes of x and of constants."""

    def call(body, x, *flags, env=None, **constants):
        model = f"g (float[{','.join(map(str, x.shape))}] x) => (y) {{ {body} }}"
        return run(onnx_file(model, **constants), {"x": x}, *flags, env=env)["y"]

    return call


@pytest.mark.parametrize("isa", ["avx512", "avx2", "baseline"])
def test_relu_keeps_nan_alone_and_fused(result, isa):
    x = np.resize(np.float32([NAN, -1, 0, 1, INF]), (35, 1))
    wanted, env = np.maximum(x, 0), {"SNUG_ISA": isa}
    np.testing.assert_array_equal(result("y = Relu(x)", x, env=env), wanted)
    np.testing.assert_array_equal(result("p = MatMul(x, w) y = Relu(p)", x, env=env, w=ones(1, 19)), wanted * ones(19))


def test_a_window_of_minus_infinity_has_a_winner(result):
    x = np.full((1, 1, 2, 2), -INF, np.float32)
    assert result("y, i = MaxPool<kernel_shape=[2, 2]>(x)", x).item() == -INF
    assert 0 <= result("m, y = MaxPool<kernel_shape=[2, 2]>(x)", x).item() < 4


def test_a_product_may_have_no_rows_or_no_terms(result):
    assert result("y = Gemm(x, w)", ones(0, 4), w=ones(4, 3)).shape == (0, 3)
    np.testing.assert_array_equal(result("y = Gemm(x, w, b)", ones(2, 0), w=ones(0, 3), b=ones(3)), ones(2, 3))


def test_a_dilation_beyond_32_bits(result):
    body = 'y = Conv<auto_pad="SAME_UPPER", dilations=[3046875451, 3046875451, 3046875451]>(x, w)'
    np.testing.assert_array_equal(result(body, ones(3, 1, 3, 4, 3), w=ones(1, 1, 3, 1, 3)), ones(3, 1, 3, 4, 3))


def test_padding_beyond_the_kernel_gives_the_bias(result):
    y = result("y = Conv<pads=[4, 4, 4, 4]>(x, w, b)", ones(5, 2, 11, 14), w=ones(3, 2, 3, 3), b=ones(3) / 2)
    rows, columns = (np.pad(np.convolve(ones(extent), ones(3)), 2) for extent in (11, 14))
    np.testing.assert_allclose(y, ones(5, 3, 1, 1) * (2 * np.outer(rows, columns) + 0.5), rtol=1e-5)


def test_a_strided_gradient_writes_the_remainder(run, tmp_path):
    attrs = {"strides": [3, 3], "pads_begin": [1, 1], "pads_end": [1, 1], "dilations": [1, 1]}
    formats = {"data_format": "NCX", "weights_format": "OIX", "dst_shape": [1, 9, 32, 32]}
    inputs = [tensor(0, (1, 3, 10, 10)), tensor(1, (3, 9, 5, 5))]
    document = graph(op(0, "ConvolutionBackwardData", inputs, [tensor(2, (1, 9, 32, 32))], **attrs, **formats))
    dx = run_graph(run, tmp_path / "graph.json", {0: ones(1, 3, 10, 10), 1: ones(3, 9, 5, 5)}, document)[2]
    np.testing.assert_allclose(dx[0, 0, 0, 26:], [6, 6, 3, 3, 3, 0], rtol=1e-5)
    assert not dx[:, :, 31].any() and not dx[..., 31].any()


def test_a_gradient_with_stride_and_dilation(result):
    dy, w, wanted = np.pad(ones(1, 1), 1), np.arange(1, 10, dtype=np.float32).reshape(3, 3), np.zeros((5, 5))
    wanted[::2, ::2] = w
    body = "y = ConvTranspose<strides=[2, 2], dilations=[2, 2], pads=[2, 2, 2, 2]>(x, w)"
    np.testing.assert_array_equal(result(body, dy[None, None], w=w[None, None])[0, 0], wanted)


@pytest.mark.parametrize("env", [{"OMP_THREAD_LIMIT": "2"}, {"OMP_DYNAMIC": "true"}])
def test_a_team_smaller_than_planned_writes_everything(result, rng, env):
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(1, 16, 48, 48), (16, 16, 3, 3)])
    body = "c = Conv(x, w) r = Relu(c) y = Conv(r, w)"
    serial = result(body, x, "--threads", 1, w=w)
    np.testing.assert_array_equal(result(body, x, "--threads", 8, env=env, w=w), serial)


@pytest.mark.parametrize("scale", [INF, -INF])
def test_an_infinite_scale_is_not_folded_into_weights(result, scale):
    y = result("p = MatMul(x, w) y = Mul(p, c)", ones(1, 2), w=np.float32([[2, 1], [-1, -2]]), c=np.float32(scale))
    np.testing.assert_array_equal(y, [[scale, -scale]])


def test_one_hot_rows_pick_their_weights_exactly(run, onnx_file, rng):
    table = rng.integers(-1000, 1000, (256, 256)).astype(np.float32)
    picks = rng.integers(0, 256, 300)
    model = onnx_file("g (float[300,256] x) => (float[300,256] y) { y = MatMul(x, w) }", w=table)
    np.testing.assert_array_equal(run(model, {"x": np.eye(256, dtype=np.float32)[picks]})["y"], table[picks])


@pytest.mark.parametrize("isa", ["avx512", "avx2", "baseline"])
def test_rows_keep_their_order_when_the_batch_continues_the_width_in_memory(run, tmp_path, rng, isa):
    def tensor(id, shape, **more):
        return {"id": id, "dtype": "f32", "shape": shape, **more}

    x = tensor(0, [3, 1, 5, 7], stride=[7, 105, 21, 1], layout_type="strided")
    op = {"id": 0, "kind": "ConvTranspose", "opset": 17, "attrs": {"strides": {"type": "s64[]", "value": [2, 2]}}}
    op |= {"inputs": [x, tensor(1, [1, 1, 2, 2])], "outputs": [tensor(2, [3, 1, 10, 14])]}
    (tmp_path / "graph.json").write_text(json.dumps({"graph": [op]}))
    inputs = {"0": rng.standard_normal((3, 1, 5, 7), np.float32), "1": rng.standard_normal((1, 1, 2, 2), np.float32)}
    got = run("graph.json", inputs, "--solver", "narrow", "--isa", isa)["2"]
    np.testing.assert_array_equal(got, np.kron(inputs["0"], inputs["1"]))
