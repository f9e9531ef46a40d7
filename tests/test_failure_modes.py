"""Small inputs on which graph compilers and kernel libraries are known to go wrong."""

import json

import numpy as np
import pytest
from onednn_json import graph, op, run_graph, tensor

INF, NAN = np.inf, np.nan
REFERENCE = "--solver", "reference"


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


@pytest.mark.parametrize(("groups", "stride", "flags"), [(1, 1, ()), (1, 2, ("--arena-limit", "min")), (20, 1, ())])
@pytest.mark.parametrize("weight", [INF, NAN, 2])
@pytest.mark.parametrize("is_given", [False, True])
def test_a_data_gradient_keeps_a_weight_from_the_pixels_it_does_not_reach(
    run, onnx_file, groups, stride, flags, weight, is_given
):
    x, w = ones(2, 20, 9, 9), ones(20, 20 // groups, 3, 3)
    w[0, 0, 0, 0] = weight
    body = f"t = ConvTranspose<group={groups}, strides=[{stride}, {stride}]>(x, w) y = Add(t, t)"
    port = f", float[20, {20 // groups}, 3, 3] w" if is_given else ""
    model = onnx_file(f"g (float[2, 20, 9, 9] x{port}) => (y) {{ {body} }}", **({} if is_given else {"w": w}))
    inputs = {"x": x, "w": w} if is_given else {"x": x}
    wanted = np.zeros((2, 20, 8 * stride + 3, 8 * stride + 3), np.float32)
    for i, j in np.ndindex(3, 3):
        sums = w[..., i, j].reshape(groups, -1, 20 // groups).sum(1).reshape(20, 1, 1)
        wanted[..., i : i + 8 * stride + 1 : stride, j : j + 8 * stride + 1 : stride] += 2 * sums
    np.testing.assert_array_equal(run(model, inputs, "--exact", *flags)["y"], wanted)
    largest = wanted[np.isfinite(wanted)].max()
    np.testing.assert_allclose(run(model, inputs, *flags)["y"], wanted, rtol=0, atol=1e-5 * largest)


MIXED = np.float32([[2, 1, 1], [-1, -2, 1]])


@pytest.mark.parametrize("scale", [INF, [INF, -INF, 2], [3e38, 1, 0]])
def test_a_huge_scale_is_not_folded_into_weights(result, scale):
    y = result("p = MatMul(x, w) y = Mul(p, c)", ones(1, 2), w=MIXED, c=np.float32(scale))
    np.testing.assert_array_equal(y, np.float32([[1, -1, 2]]) * np.float32(scale))


def test_a_batch_norm_with_no_variance_is_not_folded(result):
    body = "c = Conv(x, w) y = BatchNormalization<epsilon=0.0>(c, gamma, zeros, zeros, variance)"
    terms = {"gamma": ones(3), "zeros": 0 * ones(3), "variance": np.float32([0, 0, 4])}
    y = result(body, ones(1, 2, 1), w=MIXED.T[..., None].copy(), **terms)
    assert y[0, 2, 0] == 1 and not np.isfinite(y[0, :2]).any()


def test_an_infinite_scale_among_the_constants_of_a_json_graph(run, tmp_path):
    w, c = tensor(1, (2, 3), property_type="constant"), tensor(3, (3,), property_type="constant")
    product = op(0, "MatMul", [tensor(0, (1, 2)), w], [tensor(2, (1, 3))])
    document = graph(product, op(1, "Multiply", [tensor(2, (1, 3)), c], [tensor(4, (1, 3))]))
    y = run_graph(run, tmp_path / "graph.json", {0: ones(1, 2), 1: MIXED, 3: np.float32([INF, INF, 2])}, document)
    np.testing.assert_array_equal(y[4], [[INF, -INF, 4]])


@pytest.mark.parametrize("isa", ["avx512", "avx2", "baseline"])
def test_a_product_overflows_and_rounds_before_it_is_added(result, isa):
    x, z = np.float32([2e19, 2e19, 0.1]), np.float32([-3e38, -INF, -(np.float32(0.1) ** 2)])
    np.testing.assert_array_equal(result("p = Mul(x, x) y = Add(p, z)", x, "--isa", isa, z=z), [INF, NAN, 0])


LONG_SUMS = {
    "matmul": ("y = MatMul(x, w)", (2, 500_000), (500_000, 3), 500_000),
    "narrow weights": ("h = Cast<to=10>(w) v = Cast<to=1>(h) y = MatMul(x, v)", (2, 200_000), (200_000, 16), 200_000),
    "channels": ("y = Conv(x, w)", (1, 30_000, 2, 2), (3, 30_000, 1, 1), 30_000),
    "transposed": ("y = ConvTranspose(x, w)", (1, 100_000, 2, 2), (100_000, 3, 1, 1), 100_000),
    "taps": ("y = Conv(x, w)", (1, 1, 200_010), (2, 1, 200_000), 200_000),
    "depthwise": ("y = Conv<group=16>(x, w)", (1, 16, 66, 66), (16, 1, 64, 64), 64 * 64),
    "groups": ("y = Conv<group=8>(x, w)", (1, 32, 41, 41), (32, 4, 39, 39), 4 * 39 * 39),
    "pool": ("p = AveragePool<kernel_shape=[200, 200]>(x) y = Mul(p, w)", (1, 4, 202, 202), (1,), 1),
    "reduction": ("s = ReduceSum(x) y = Mul(s, w)", (1000, 1000), (1,), 10**6),
}


@pytest.mark.parametrize("name", LONG_SUMS)
def test_the_error_of_a_sum_does_not_grow_with_its_length(result, name):
    body, x, w, terms = LONG_SUMS[name]
    np.testing.assert_allclose(result(body, ones(*x) / 10, w=ones(*w) / 8), terms * 0.1 / 8, rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("y = MatMul(x, w)", (3, 70_001), (70_001, 5)),
        ("y = Conv<group=2, pads=[9, 3, 2, 8], strides=[2, 3]>(x, w)", (1, 2, 40, 37), (4, 1, 33, 35)),
        ("y = ConvTranspose<group=2, pads=[9, 3, 2, 8], dilations=[2, 1]>(x, w)", (1, 2, 4, 3), (2, 1, 33, 35)),
        ("y = ConvTranspose(x, w)", (1, 40_001, 2), (40_001, 3, 2)),
        ("p = AveragePool<kernel_shape=[31, 40], pads=[9, 3, 2, 8]>(x) y = Add(p, w)", (1, 2, 40, 41), (1,)),
    ],
)
def test_the_halves_of_a_long_sum_take_every_term_once(result, rng, body, x, w):
    result(body, rng.standard_normal(x, np.float32), "--verify", w=rng.standard_normal(w, np.float32))


@pytest.mark.parametrize(("shape", "axis"), [((60_000,), 0), ((20_000, 35), 0), ((3, 20_000), 1), ((2, 9_000, 3), 1)])
def test_many_updates_of_one_element_do_not_drift(result, rng, shape, axis):
    indices = rng.integers(-1, 2, shape)
    table = ones(*shape[:axis], 3, *shape[axis + 1 :])
    y = result(f'y = ScatterElements<axis={axis}, reduction="add">(t, i, x)', ones(*shape) / 10, t=table, i=indices)
    counts = np.stack([(indices % 3 == i).sum(axis) for i in range(3)], axis)
    np.testing.assert_allclose(y, 1 + counts / 10, rtol=1e-6)


def test_many_updates_of_one_row_do_not_drift(result, rng):
    rows = rng.integers(0, 3, (20_000, 1))
    y = result('y = ScatterND<reduction="add">(t, i, x)', ones(20_000, 70) / 10, t=ones(3, 70), i=rows)
    np.testing.assert_allclose(y, ones(70) + np.bincount(rows[:, 0])[:, None] / 10, rtol=1e-6)


@pytest.mark.parametrize("spread", [0, 3])
def test_attention_over_half_a_million_keys(result, rng, spread):
    keys = np.linspace(0, spread, 500_000, dtype=np.float32)[None]  # so that the largest score keeps rising
    values = (0.1 + spread * rng.random((500_000, 2))).astype(np.float32)
    y = result("s = MatMul(x, k) p = Softmax(s) y = MatMul(p, v)", ones(16, 1), k=keys, v=values)
    weights = np.exp(keys.astype(float))
    np.testing.assert_allclose(y, ones(16, 1) * (weights @ values / weights.sum()), rtol=1e-5)


@pytest.mark.parametrize("batch", [1, 2])
def test_a_bias_and_a_weight_gradient_of_many_pixels(run, tmp_path, rng, batch):
    x = rng.uniform(0, 1, (batch, 2_200_002, 1)).astype(np.float32)
    attrs = {"strides": [1], "pads_begin": [1], "pads_end": [1], "dilations": [1], "weights_shape": [3, 1, 1]}
    both = [tensor(0, x.shape), tensor(0, x.shape)]
    weights = op(0, "ConvolutionBackwardWeights", both, [tensor(1, (3, 1, 1))], **attrs)
    bias = op(1, "BiasAddBackward", [tensor(2, (1, 40, 40, 2), "bf16")], [tensor(3, (2,), "bf16")])
    got = run_graph(run, tmp_path / "graph.json", {0: x, 2: ones(1, 40, 40, 2)}, graph(weights, bias))
    beside, itself = np.sum(x[:, 1:] * x[:, :-1], dtype=float), np.sum(x * x, dtype=float)
    np.testing.assert_allclose(got[1].ravel(), [beside, itself, beside], rtol=1e-5)
    np.testing.assert_array_equal(got[3], [1600, 1600])


def test_a_slice_of_a_constant_keeps_only_its_part(snug, result, rng):
    x, table = ones(4, 64), rng.standard_normal((4096, 64), np.float32)
    y = result("s = Slice(table, lo, hi) y = Add(x, s)", x, table=table, lo=np.array([8]), hi=np.array([12]))
    np.testing.assert_array_equal(y, x + table[8:12])
    assert json.loads(snug("dump", "model.onnx", "--format", "json").stdout)["persistent_bytes"] == x.nbytes


def test_ceil_mode_adds_no_window_outside_the_data(result):
    x = np.arange(42, dtype=np.float32).reshape(1, 1, 6, 7)
    for kind in ["MaxPool", "AveragePool"]:
        y = result(f"y = {kind}<kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1>(x)", x)
        np.testing.assert_array_equal(y, x[..., ::2, ::2])


def test_a_softmax_of_hidden_rows(result, run, tmp_path):
    x = np.float32([[-INF, -INF, -INF], [NAN, -INF, -INF]])
    assert np.isnan(result("y = Softmax(x)", x)).all()
    document = graph(op(0, "SoftMax", [tensor(0, x.shape)], [tensor(1, x.shape)], mode="inf_as_zero"))
    np.testing.assert_array_equal(run_graph(run, tmp_path / "g.json", {0: x}, document)[1], [[0] * 3, [NAN] * 3])


def test_the_gradient_of_a_window_of_minus_infinity_stays_inside_it(run, tmp_path):
    attrs = {"kernel": [2, 2], "strides": [2, 2], "pads_begin": [0, 0], "pads_end": [0, 0]}
    x, dy = tensor(0, (1, 2, 4, 1)), tensor(1, (1, 1, 2, 1))
    document = graph(op(0, "MaxPoolBackward", [x, dy], [tensor(2, x["shape"])], **attrs))
    dx = run_graph(run, tmp_path / "g.json", {0: -INF * ones(1, 2, 4, 1), 1: [[[[1], [2]]]]}, document)[2]
    assert (dx[:, :, :2].sum(), dx[:, :, 2:].sum()) == (1, 2)


@pytest.mark.parametrize("solver", ["winograd", "implicit_gemm"])
def test_one_infinity_reaches_nine_outputs(result, solver):
    x, reached = ones(1, 16, 12, 12), np.zeros((1, 16, 12, 12), bool)
    x[0, 0, 5, 5], reached[..., 4:7, 4:7] = INF, True
    y = result("y = Conv<pads=[1, 1, 1, 1]>(x, w)", x, "--solver", solver, w=ones(16, 16, 3, 3))
    assert (y[reached] == INF).all() and np.isfinite(y[~reached]).all()


@pytest.mark.parametrize("isa", ["avx512", "avx2", "baseline"])
def test_a_small_layer_does_not_get_the_roughest_tiles(result, rng, isa):
    x, w = (rng.uniform(-1, 1, shape).astype(np.float32) for shape in [(2, 16, 48, 12), (16, 16, 3, 3)])
    y, wanted = (result("y = Conv<pads=[1, 1, 1, 1]>(x, w)", x, *flags, w=w) for flags in [("--isa", isa), REFERENCE])
    assert np.linalg.norm(y - wanted) < 1e-6 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("x", "w", "group"), [((2, 32, 16, 16), (32, 1, 3, 3), 32), ((1, 8, 4, 4), (16, 8, 3, 3), 1)])
def test_winograd_keeps_f32_inside_an_f16_convolution(result, rng, x, w, group):
    x, w = (rng.uniform(-40, 40, shape).astype(np.float16) for shape in (x, w))
    body = f"h = Cast<to=10>(x) y = Conv<group={group}>(h, w)"
    wanted = result(body, x.astype(np.float32), "--solver", "reference", w=w)
    np.testing.assert_allclose(result(body, x.astype(np.float32), "--solver", "winograd", w=w), wanted, 1e-3, 0.1)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "baseline"])
def test_pairs_of_bytes_do_not_saturate(result, isa):
    body = "a = Cast<to=2>(x) y = MatMulInteger(a, w)"
    y = result(body, 255 * ones(1, 2), "--isa", isa, w=np.int8([[127, -128], [127, -128]]))
    np.testing.assert_array_equal(y, [[64770, -65280]])


@pytest.mark.parametrize("isa", ["avx512", "avx2", "baseline"])
@pytest.mark.parametrize("zero", [np.uint8(7), np.int8(-3)])
@pytest.mark.parametrize("step", ["Add(f, x)", "Mul(f, odd)"])
def test_a_nan_after_a_product_of_bytes_is_quantised_as_it_is_alone(result, isa, zero, step):
    odd = np.resize(np.float32([NAN, -NAN, INF, -INF, 1]), 35)
    body = f"""n = IsNaN(x) a = Cast<to=2>(n) p = MatMulInteger(a, w) f = Cast<to=1>(p) s = {step} r = Relu(s)
        y = QuantizeLinear(r, one, zero)"""
    x, w = odd * ones(9, 1), np.tri(35, k=-20, dtype=np.int8)
    y = result(body, x, "--isa", isa, w=w, odd=odd, one=np.float32(1), zero=zero)
    with np.errstate(invalid="ignore"):
        sums = np.isnan(x) @ w.astype(float)
        levels = np.maximum(sums + x if "Add" in step else sums * odd, 0) + zero
    np.testing.assert_array_equal(y, np.nan_to_num(levels).clip(max=np.iinfo(zero.dtype).max))


@pytest.mark.parametrize("scale", [0, 1e-39, [0, 1, 1e-39]])
def test_a_quantisation_by_a_scale_of_nearly_nothing_saturates(result, scale):
    body = "a = Cast<to=2>(x) p = MatMulInteger(a, w) f = Cast<to=1>(p) s = Add(f, b) y = QuantizeLinear(s, scale)"
    y = result(body, ones(2, 1), w=np.int8([[5, 5, 2]]), b=np.float32([-3, -3, -3]), scale=np.float32(scale))
    np.testing.assert_array_equal(y, [[255, 2 if np.ndim(scale) else 255, 0]] * 2)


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
