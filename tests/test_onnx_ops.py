"""What the ONNX package's node tests leave out: older opsets, mixtures of attributes, shape arithmetic and If."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

RESIZE = 'Resize<mode="{}", coordinate_transformation_mode="{}">(x, , scales)'
FLOORED = 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , scales)'
SCALES = {"scales": np.float32([1, 1, 1.7, 0.6])}
QUANTIZE = "s = Constant<value_float=0.03>() z = Constant<value=uint8 {121}>() q = QuantizeLinear(x, s, z) "
LEVELS = np.random.default_rng(1).integers(0, 256, (4, 2, 3, 3)).astype(np.uint8)

# (opset, the shape of x, the graph's body, constants). A tuple stands for random floats of that shape.
CASES = [
    *[(11, "2,3,4", f"y = {kind}(x)", {}) for kind in ("Softmax", "LogSoftmax", "Hardmax")],
    (9, "4,5", "y = Clip<min=-0.5>(x)", {}),
    (9, "4,5,6", "y = Slice<starts=[1, -4], ends=[1000, -1], axes=[0, 2]>(x)", {}),
    (13, "4,5", "y = Slice(x, a, b, , c)", {"a": [-1, 2**63 - 1], "b": [-(2**63), 0], "c": [-2, -(2**63)]}),
    (9, "1,2,3,4", "y = Pad<pads=[0, 0, 1, 2, 0, 0, 2, -1], value=1.5>(x)", {}),
    (9, "1,2,3,4", 'y = Pad<pads=[0, 0, 1, 2, 0, 0, 2, 1], mode="reflect">(x)', {}),
    (11, "6,2", "a, b = Split<split=[1, 5]>(x) y = Concat<axis=0>(b, a)", {}),
    (11, "1,3,1", "s = Squeeze<axes=[-1]>(x) y = Unsqueeze<axes=[0, 3]>(s)", {}),
    (11, "2,3,4", "y = ReduceSum<axes=[0, -1], keepdims=0>(x)", {}),
    (9, "3,7", "y, i = TopK<k=3>(x)", {}),
    (7, "3,7", "y = Dropout<ratio=0.5>(x)", {}),
    (7, "2,3,4", "v = Abs(c) y = BatchNormalization<spatial=0>(x, a, b, a, v)", dict.fromkeys("abc", (3, 4))),
    (7, "1,2,3,4", "y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)", {}),
    (9, "1,2,3,4", 'y = Upsample<mode="linear">(x, scales)', {"scales": np.float32([1, 1, 2, 1.5])}),
    (10, "1,2,5,7", 'y = Resize<mode="linear">(x, scales)', SCALES),
    (10, "1,2,5,7", "y = Resize(x, scales)", SCALES),
    (13, "1,1,9,10", "y = " + FLOORED, {"scales": np.float32([1, 1, 1 / 3, 0.6])}),
    (9, "3,7", "i = Cast<to=6>(x) s = Shrink<bias=-2.0, lambd=-0.5>(i) y = Cast<to=1>(s)", {}),
    (
        14,
        "2,3,4",
        "a, y = GRU<hidden_size=2>(x, w, r, , n, h)",
        {"w": (1, 6, 4), "r": (1, 6, 2), "n": np.int32([2, 0, 1]), "h": (1, 3, 2)},
    ),
    *[
        (13, "1,2,5,7", "y = " + RESIZE.format(mode, mapping), SCALES)
        for mode in ("nearest", "linear", "cubic")
        for mapping in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    ],
    (12, "1,1,6,7", "y = MaxPool<kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1>(x)", {}),
    (12, "2,3,6,7", "m, i = MaxPool<kernel_shape=[2, 3], pads=[1, 0, 0, 1], storage_order=1>(x) y = Cast<to=1>(i)", {}),
    (
        19,
        "1,2,8",
        "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1>(x)",
        {},
    ),
    (
        11,
        "1,4,5,6",
        'y = Conv<group=2, strides=[2, 3], auto_pad="SAME_LOWER">(x, w, b)',
        {"w": (6, 2, 2, 4), "b": (6,)},
    ),
    (11, "1,4,3,4", "y = ConvTranspose<group=2, strides=[2, 3], output_shape=[6, 11]>(x, w)", {"w": (4, 3, 3, 3)}),
    (13, "1,8,2,3", 'd = DepthToSpace<blocksize=2, mode="CRD">(x) y = SpaceToDepth<blocksize=2>(d)', {}),
    (12, "2,3,4", 'y = Einsum<equation="b i j, ...jk, kk -> ...ib">(x, a, b)', {"a": (5, 4, 3), "b": (3, 3)}),
    (12, "2,1,4", 'y = Einsum<equation="bij,bik">(x, a)', {"a": (2, 1, 3)}),
    (18, "3,4", 'y = ScatterElements<axis=1, reduction="add">(x, i, u)', {"i": [[1, 1], [-1, 0]], "u": (2, 2)}),
    (13, "3,4", "y = GatherElements<axis=1>(x, i)", {"i": [[1, 1, 3], [-1, 0, 2]]}),
    (18, "2,6,5", "y = GroupNormalization<num_groups=3>(x, a, b)", {"a": (3,), "b": (3,)}),
    (
        14,
        "5,3,4",
        'y = LSTM<hidden_size=2, direction="bidirectional", clip=0.9>(x, w, r, b, n, h, c, p)',
        {"w": (2, 8, 4), "r": (2, 8, 2), "b": (2, 16), "n": np.int32([5, 2, 3]), "p": (2, 6)}
        | dict.fromkeys("hc", (2, 3, 2)),
    ),
    (
        14,
        "5,3,4",
        'a, y = GRU<hidden_size=2, direction="reverse", linear_before_reset=1, '
        'activations=["Sigmoid", "Relu"]>(x, w, r, b)',
        {"w": (1, 6, 4), "r": (1, 6, 2), "b": (1, 12)},
    ),
    (
        13,
        "1,4,5,6",
        QUANTIZE
        + "c = QLinearConv<group=2, pads=[1, 1, 1, 1]>(q, s, z, w, t, z, s, z, b) y = DequantizeLinear(c, s, z)",
        {"w": LEVELS, "t": np.float32([1, 2, 3, 4]) / 1000, "b": np.int32([5, -900, 0, 70])},
    ),
    *[
        (13, "3,2,5,6", QUANTIZE + f"c = ConvInteger<{attrs}>(q, w, z, z) y = Cast<to=1>(c)", {"w": weights})
        for attrs, weights in [
            ("strides=[2, 1], pads=[1, 0, 2, 1]", LEVELS),
            ("strides=[2, 1]", LEVELS[..., :1, :1]),
            ("pads=[1, 0, 0, 0]", LEVELS[..., :1, :1]),
        ]
    ],
    (13, "4,1,5,3", QUANTIZE + "c = MatMulInteger(q, w, z, z) y = Cast<to=1>(c)", {"w": LEVELS}),
    (
        13,
        "2,3,4",
        """s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) u = Unsqueeze(n, first) t = Concat<axis=0>(rest, u)
           m = Reshape(x, t) f = Cast<to=11>(r) e = Exp(f) g = Cast<to=1>(e) y = Mul(m, g)""",
        {"zero": 0, "one": 1, "first": [0], "rest": [-1]},
    ),
    (
        13,
        "5",
        "s = Shape(x) o = ConstantOfShape<value=int64[1] {1}>(s) n = NonZero(o) f = Cast<to=1>(n) y = Add(x, f)",
        {},
    ),
]


def model_text(opset, shape, body):
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]> g (float[{shape}] x) => (y) {{{body}}}'
    )


@pytest.mark.parametrize(("opset", "shape", "body", "constants"), CASES, ids=lambda x: str(x)[:30])
def test_against_onnx_runtime(run, onnx_file, rng, opset, shape, body, constants):
    arrays = {k: rng.normal(size=v).astype("f") if isinstance(v, tuple) else np.array(v) for k, v in constants.items()}
    path = onnx_file(model_text(opset, shape, body), **arrays)
    inputs = {"x": rng.normal(size=[int(n) for n in shape.split(",")]).astype("f")}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    (wanted,) = onnxruntime.InferenceSession(path, options).run(None, inputs)
    np.testing.assert_allclose(run(path, inputs)["y"], wanted, rtol=1e-5, atol=1e-5, strict=True)


BRANCHES = """
    n = Size(x) one = Constant<value_int=1>() is_single = Equal(n, one) doubled = Add(x, x)
    y = If(is_single) <
        then_branch = single () => (a) { none = Constant<value_ints=[1]>() a = Reshape(doubled, none) },
        else_branch = several () => (b) {
            three = Constant<value_int=3>() is_short = Less(n, three)
            b = If(is_short) <then_branch = short () => (c) { c = Neg(doubled) },
                              else_branch = long () => (d) { d = Unique(x) }>
        }>"""


def test_only_the_branch_that_is_taken_has_to_work(run, snug, onnx_file):
    path = onnx_file(model_text(18, "n", BRANCHES))
    np.testing.assert_equal(run(path, {"x": np.float32([3])}), {"y": [6]})
    np.testing.assert_equal(run(path, {"x": np.float32([3, 4])}), {"y": [-6, -8]})
    assert "unsupported op: Unique" in snug("run", path, "--shape", "x=3", status=1).stderr


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (18, "i = Cast<to=7>(x) s = ReduceMax<keepdims=0>(i) y = Range(s, s, s)", "'s' is needed at compile time"),
        (18, "y = NonZero(x)", "NonZero"),
        (18, "a = Unique(x) y = Det(a)", "unsupported ops: Unique"),
        (18, "h = Cast<to=10>(x) y = Add(x, h)", "input 'h' is f16, but input 'x' is f32"),
        (18, "s = Constant<value_ints=[3, -1]>() y = Reshape(x, s)", "shape 2x2 cannot be reshaped to 3x?"),
        (18, "y = Softmax<axis=2>(x)", "axis 2 is out of range for rank 2"),
        (18, "i = Constant<value_int=2>() y = Gather(x, i)", "index 2 is out of range"),
        (18, 'y = Einsum<equation="ij->k">(x)', "label 'k'"),
        (6, "y = Add<broadcast=1>(x, x)", "attribute 'broadcast' is unknown"),
        (99, "y = Abs(x)", "opset 99 is newer"),
    ],
)
def test_refusals(snug, onnx_file, opset, body, message):
    assert message in snug("run", onnx_file(model_text(opset, "2,2", body)), status=1).stderr


QUANTISABLE = """
    c = Conv<pads=[1, 1, 1, 1]>(x, w, b) l = LeakyRelu<alpha=0.1>(c) s = Sigmoid(l) m = Mul(s, c) a = Add(m, x)
    j = Concat<axis=1>(a, x) p = AveragePool<kernel_shape=[2, 2]>(j) g = GlobalAveragePool(p) f = Flatten(g)
    e = Gemm<transB=1>(f, v, u) y = Softmax(e)"""


@pytest.mark.parametrize("form", list(quantization.QuantFormat))
def test_what_onnx_runtime_quantises(run, onnx_file, rng, tmp_path, form):
    shapes = {"w": (4, 4, 3, 3), "b": (4,), "v": (5, 8), "u": (5,)}
    model = model_text(13, "3,4,6,6", QUANTISABLE)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [3, 5]))
    path = onnx_file(model, **{name: rng.normal(0, 0.4, shape).astype("f") for name, shape in shapes.items()})
    inputs = {"x": rng.normal(size=(3, 4, 6, 6)).astype("f")}
    reader = SimpleNamespace(get_next=iter([inputs, None]).__next__)
    quantization.quantize_static(
        path,
        tmp_path / "int8.onnx",
        reader,
        form,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QUInt8,
    )
    (wanted,) = onnxruntime.InferenceSession(tmp_path / "int8.onnx").run(None, inputs)
    np.testing.assert_allclose(run(tmp_path / "int8.onnx", inputs)["y"], wanted, atol=1.01 / 255)  # one level


def test_interpolated_integers_are_rounded_and_saturate(run, onnx_file):
    x, scales = np.uint8([[0, 0, 255, 255, 7]]), np.float32([1, 3])
    body = 'f = Cast<to=1>(x) wide = Resize<mode="cubic">(f, , s) y = Resize<mode="cubic">(x, , s)'
    got = run(onnx_file(f"g (uint8[1, 5] x) => (wide, y) {{ {body} }}", s=scales), {"x": x})
    assert got["y"].dtype == np.uint8 and got["wide"].min() < -1
    np.testing.assert_array_equal(got["y"], got["wide"].round().clip(0, 255))


def test_a_state_keeps_its_type(run, onnx_file):
    body = """a, k, v = Attention(x, x, x, , x, x) b, m, s = BatchNormalization<training_mode=1>(x, c, c, c, c)
        n, stat = LayerNormalization(x, c)"""
    model = f"g (float16[1, 2, 2, 2] x) => (k, m, stat) {{ {body} }}"
    got = run(onnx_file(model, c=np.ones(2, np.float16)), {"x": np.ones((1, 2, 2, 2))})
    assert [got[name].dtype for name in ["k", "m", "stat"]] == [np.float16, np.float16, np.float32]
