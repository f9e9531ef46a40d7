"""Ops on data at the edges, against formulas in float64, and in each version that ONNX has of them."""

import math

import numpy as np
import onnx
import onnxruntime
import pytest

INF, NAN = np.inf, np.nan
erf, erfc = (np.vectorize(f, [float]) for f in (math.erf, math.erfc))


def softplus(x):
    return np.logaddexp(x, 0)


def shifted(x):
    return x - x.max(-1, keepdims=True, initial=-INF)


def log_sum_exp(x):
    return np.logaddexp.reduce(x, -1, keepdims=True, initial=-INF)


def standardised(x, axis=-1):
    centred = x - x.sum(axis, keepdims=True) / x.shape[axis]
    return centred / np.sqrt((centred**2).sum(axis, keepdims=True) / x.shape[axis] + np.float32(1e-5))


SAME_IN_NUMPY = ["Abs", "Sign", "Round", "Floor", "Ceil", "Sqrt", "Reciprocal", "Exp", "Log", "Tanh", "Sin", "Cos"]
ELEMENTWISE = {
    **{f"{kind}(x)": getattr(np, kind.lower()) for kind in [*SAME_IN_NUMPY, "Tan", "Sinh", "Cosh"]},
    **{f"A{kind}(x)": getattr(np, f"arc{kind}") for kind in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    "Neg(x)": np.negative,
    "Erf(x)": erf,
    "IsNaN(x)": np.isnan,
    "IsInf(x)": np.isinf,
    "Relu(x)": lambda x: np.maximum(x, 0),
    "LeakyRelu<alpha=2.0>(x)": lambda x: np.where(x < 0, 2 * x, x),
    "LeakyRelu<alpha=0.0>(x)": lambda x: np.where(x < 0, 0 * x, x),
    "Elu(x)": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu(x)": lambda x: np.where(x < 0, np.expm1(x), x),
    "Selu<alpha=2.0, gamma=3.0>(x)": lambda x: 3 * np.where(x < 0, 2 * np.expm1(x), x),
    "Sigmoid(x)": lambda x: 1 / (1 + np.exp(-x)),
    "HardSigmoid<alpha=0.25>(x)": lambda x: np.clip(x / 4 + 0.5, 0, 1),
    "HardSwish(x)": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Gelu(x)": lambda x: x / 2 * erfc(-x / math.sqrt(2)),
    'Gelu<approximate="tanh">(x)': lambda x: x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    "Softplus(x)": softplus,
    "Softsign(x)": lambda x: x / (1 + abs(x)),
    "Mish(x)": lambda x: x * np.tanh(softplus(x)),
    "Clip(x, zero, two)": lambda x: np.clip(x, 0, 2),
    "Max(x, two)": lambda x: np.maximum(x, 2),
    "Min(two, x)": lambda x: np.minimum(2, x),
    "Mul(x, zero)": lambda x: x * 0,
    "Sub(x, x)": lambda x: x - x,
    "Div(x, x)": lambda x: x / x,
    "Div(x, zero)": lambda x: x / 0,
    "Pow(x, two)": np.square,
    "Pow(x, zero)": np.ones_like,
    "Pow(x, half)": lambda x: np.float_power(x, 0.5),
    "Mod<fmod=1>(x, two)": lambda x: np.fmod(x, 2),
    "Equal(x, x)": lambda x: x == x,  # noqa: PLR0124
    "GreaterOrEqual(x, two)": lambda x: x >= 2,
    "Cast<to=10>(x)": lambda x: x.astype(np.float16),
}
ROWS = {
    "ReduceSum(x, last)": lambda x: x.sum(-1, keepdims=True),
    "ReduceSum(x, first)": lambda x: x.sum(0, keepdims=True),
    "ReduceMean(x, last)": lambda x: x.sum(-1, keepdims=True) / x.shape[-1],
    "ReduceMax(x, last)": lambda x: x.max(-1, keepdims=True, initial=-INF),
    "ReduceMin(x, first)": lambda x: x.min(0, keepdims=True, initial=INF),
    "ReduceL1(x, last)": lambda x: abs(x).sum(-1, keepdims=True),
    "ReduceL2(x, last)": lambda x: np.sqrt((x * x).sum(-1, keepdims=True)),
    "ReduceLogSumExp(x, last)": log_sum_exp,
    "CumSum(x, axis)": lambda x: x.cumsum(-1),
    "Softmax(x)": lambda x: np.exp(shifted(x)) / np.exp(shifted(x)).sum(-1, keepdims=True),
    "LogSoftmax(x)": lambda x: shifted(x) - log_sum_exp(shifted(x)),
    "LayerNormalization(x, one)": standardised,
    "MatMul(x, column)": lambda x: x.sum(-1, keepdims=True),
    "Transpose(x)": np.transpose,
    "Concat<axis=1>(x, x)": lambda x: np.concatenate([x, x], 1),
}
SPECIAL = [NAN, INF, -INF, 0, -0.0, 1, -1, 1e-30, -1e-30, 1e-4, 88, -88, 100, -100, 1e10, -1e10, 3e38, -3e38, 0.5]
NOISE = np.random.default_rng(0).standard_normal((5, 77))
DATA = {
    "no rows": np.zeros((0, 3)),
    "empty rows": np.zeros((3, 0)),
    "one element": np.full((1, 1), 0.75),
    "not finite": np.array([[1, NAN, 2], [1, INF, 2], [-INF, 1, 2], [INF, 0, -INF], [-INF] * 3, [3, 1, 2]]),
    "not finite, in long rows": np.where(np.eye(5, 77, 30), np.array([[NAN], [INF], [-INF], [0], [0]]), NOISE + 3),
    "large offset": NOISE + 1e4,
    "large offset, in short rows": NOISE[:, :5] - 1e4,
}
CONSTANTS = {"zero": 0.0, "half": 0.5, "one": [1.0], "two": 2.0}
CONSTANTS = {name: np.float32(value) for name, value in CONSTANTS.items()}
CONSTANTS |= {"first": np.array([0]), "last": np.array([-1]), "axis": np.array(-1)}


def check(run, onnx_file, formulas, x, isa):
    x = x.astype(np.float32)
    body = " ".join(f"y{i} = {call}" for i, call in enumerate(formulas))
    ports = f"(float[{x.shape[0]}, {x.shape[1]}] x) => ({', '.join(f'y{i}' for i in range(len(formulas)))})"
    path = onnx_file(f"g {ports} {{ {body} }}", column=np.ones((x.shape[1], 1), np.float32), **CONSTANTS)
    got, wrong = run(path, {"x": x}, "--isa", isa), []
    for i, (call, formula) in enumerate(formulas.items()):
        with np.errstate(all="ignore"):
            y, wanted = got[f"y{i}"], formula(x.astype(float)).astype(np.float32)
        assert y.shape == wanted.shape, call
        close = np.isclose(y, wanted, 1e-5, 1e-6, equal_nan=True)
        if not close.all():
            wrong.append(f"{call} gives {y[~close][:4]}, not {wanted[~close][:4]}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("isa", ["avx512", "baseline"])
@pytest.mark.parametrize("name", DATA)
def test_data_at_the_edges(run, onnx_file, name, isa):
    check(run, onnx_file, ELEMENTWISE | ROWS, DATA[name], isa)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "baseline"])
def test_special_values(run, onnx_file, isa):
    check(run, onnx_file, ELEMENTWISE, np.array([SPECIAL]), isa)


IMAGE_OPS = {
    "Conv<pads=[1, 1, 1, 1]>(x, w)": lambda h: (4, h, h),
    "ConvTranspose(x, w)": lambda h: (4, h + 2, h + 2),
    "MaxPool<kernel_shape=[1, 1]>(x)": lambda h: (4, h, h),
    "AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)": lambda h: (4, h, h),
    "GlobalAveragePool(x)": lambda _: (4, 1, 1),
    "InstanceNormalization(x, c, c)": lambda h: (4, h, h),
    "GroupNormalization<num_groups=2>(x, c, c)": lambda h: (4, h, h),
    "BatchNormalization(x, c, c, c, c)": lambda h: (4, h, h),
    "LRN<size=3>(x)": lambda h: (4, h, h),
    'Resize<mode="linear">(x, , scales)': lambda h: (4, 2 * h, 2 * h),
    "DepthToSpace<blocksize=2>(x)": lambda h: (1, 2 * h, 2 * h),
    "ArgMax<axis=1>(x)": lambda h: (1, h, h),
    "Flatten(x)": lambda h: (4 * h * h,),
}


@pytest.mark.parametrize(("batch", "side"), [(0, 5), (1, 1)])
@pytest.mark.parametrize("call", IMAGE_OPS)
def test_no_image_and_one_pixel(run, onnx_file, call, batch, side):
    constants = {"w": np.ones((4, 4, 3, 3), "f"), "c": np.ones(4, "f"), "scales": np.float32([1, 1, 2, 2])}
    path = onnx_file(f"g (float[{batch}, 4, {side}, {side}] x) => (y) {{ y = {call} }}", **constants)
    y = run(path, {"x": np.ones((batch, 4, side, side), "f")}, "--verify")["y"]
    assert y.shape == (batch, *IMAGE_OPS[call](side)) and np.isfinite(y).all()


@pytest.mark.parametrize(
    "call", ["InstanceNormalization(x, one, zero)", "GroupNormalization<num_groups=2>(x, one, zero)"]
)
def test_a_large_offset_does_not_cancel_the_variance(run, onnx_file, rng, call):
    x = (rng.standard_normal((1, 2, 900)) + 1e4).astype(np.float32)
    path = onnx_file(f"g (float[1, 2, 900] x) => (y) {{ y = {call} }}", one=np.ones(2, "f"), zero=np.zeros(2, "f"))
    np.testing.assert_allclose(run(path, {"x": x})["y"], standardised(x.astype(float)), atol=1e-5)


# ---- Every version of every op whose inputs are all float tensors and whose attributes all have defaults ----


def plain_versions():
    """Each in the first opset, from 7 on, that has it."""
    first_opsets = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if not schema.domain:
            first_opsets[schema.name, max(schema.since_version, 7)] = schema
    for (kind, opset), schema in first_opsets.items():
        required = [i for i in schema.inputs if i.option != schema.FormalParameterOption.Optional]
        takes_floats = required and all("tensor(float)" in i.types for i in required)
        if takes_floats and not any(a.required for a in schema.attributes.values()):
            yield kind, opset, len(required), schema.min_output


def test_defaults_in_every_opset(snug, run, onnx_file, rng):
    options, compared, wrong = onnxruntime.SessionOptions(), 0, []
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for kind, opset, n_inputs, n_outputs in plain_versions():
        inputs = {f"x{i}": rng.uniform(-1, 2, (3, 3, 3, 3)).astype("f") for i in range(n_inputs)}
        ports, results = (
            ", ".join(f"float[3, 3, 3, 3] {x}" for x in inputs),
            ", ".join(f"y{i}" for i in range(n_outputs)),
        )
        text = f'<ir_version: 8, opset_import: ["" : {opset}]> g ({ports}) => ({results})'
        path = onnx_file(onnx.parser.parse_model(f"{text} {{ {results} = {kind}({', '.join(inputs)}) }}"))
        try:
            wanted = onnxruntime.InferenceSession(path, options).run(None, inputs)[0]
        except Exception:  # it lacks the version, or the op wants other shapes
            continue
        if "unsupported op" in snug("dump", path, status=None).stderr or kind == "NonZero":
            continue
        compared += 1
        y = run(path, inputs)["y0"]
        if y.shape != wanted.shape or not np.allclose(y, wanted, 1e-4, 1e-5, equal_nan=True):
            wrong.append(f"{kind} in opset {opset}")
    assert not wrong and compared > 200
