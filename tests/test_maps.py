"""The elementwise interpreter and the row norms, on each way that they walk a tensor and each type that they load."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onednn_json import relative_error

BF16 = ml_dtypes.bfloat16

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["avx512", "avx2", "baseline"])
def compute(request, onnx_file, run):
    """Runs {result: "Op(x, ...)"} as one graph, and returns the results as `dtype`."""

    def call(results, inputs, dtype, prelude="", **constants):
        kinds = {k: onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for k, x in inputs.items()}
        ports = ", ".join(
            f"{onnx.TensorProto.DataType.Name(kinds[k]).lower()}{list(x.shape)} {k}" for k, x in inputs.items()
        )
        body = prelude + " ".join(f"{name} = {text}" for name, text in results.items())
        path = onnx_file(f"g ({ports}) => ({', '.join(results)}) {{ {body} }}", **constants)
        got = run(
            path, {k: x.astype("f4") if x.dtype == BF16 else x for k, x in inputs.items()}, "--isa", request.param
        )
        return {name: y.astype(dtype) for name, y in got.items()}

    return call


def assert_same(got, wanted, name=""):
    np.testing.assert_array_equal(got.astype("f8"), wanted.astype("f8"), err_msg=name)


@pytest.mark.parametrize("dtype", ["f4", "f2", BF16, "i1", "u1", "i4"])
def test_operands_that_lie_any_way(compute, rng, dtype):
    """Rows shorter than a vector and longer than a bundle, with fewer or more rows than a bundle has."""
    inputs, results, wanted, prelude = {}, {}, {}, ""
    for rows, columns in [(1, 300), (3, 100), (700, 3), (77, 64), (21, 197), (9, 1100)]:
        x = inputs[f"x{columns}"] = rng.uniform(0, 99, (rows, columns)).astype(dtype)
        shapes = {"whole": x.shape, "row": (columns,), "column": (rows, 1), "one": (1,), "turned": (columns, rows)}
        for way, shape in shapes.items():
            name = operand = f"{way}{columns}"
            other = inputs[name] = rng.uniform(0, 99, shape).astype(dtype)
            if way == "turned":
                operand, other = f"{name}_back", other.T
                prelude += f"{operand} = Transpose({name}) "
            results[f"{name}_sum"], wanted[f"{name}_sum"] = f"Add(x{columns}, {operand})", x + other
            results[f"{name}_rest"], wanted[f"{name}_rest"] = f"Sub({operand}, x{columns})", other - x
    for name, got in compute(results, inputs, dtype, prelude).items():
        assert_same(got, wanted[name], name)


def test_rounding_to_bf16_keeps_ties_subnormals_and_nans(compute, rng):
    high = np.arange(1 << 16, dtype="u4")[:, None] << 16
    x = (high | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")).view("f4")
    got = compute(
        {"stored": "Cast<to=16>(x)", "kept": "Cast<to=1>(narrow)"}, {"x": x}, "f4", "narrow = Cast<to=16>(x) "
    )
    assert_same(got["stored"], x.astype(BF16))
    assert_same(got["kept"], x.astype(BF16))


def test_choices_by_a_threshold(compute, rng):
    x = rng.choice([np.nan, np.inf, -np.inf, 0.5, -0.5, 0, 1, 2], 999).astype("f4")
    a, b = rng.normal(size=(2, 999)).astype("f4")
    arms = {"a": a, "b": b, "x": x, "seven": 7, "twice": a + a}
    results, wanted, prelude = {}, {}, ""
    for test, holds in {"Less": x < 0.5, "Greater": x > 0.5}.items():
        for yes, no in [("a", "b"), ("x", "seven"), ("seven", "a"), ("b", "twice"), ("seven", "seven")]:
            name = f"{test}_{yes}_{no}"
            prelude += f"{name}_test = {test}(x, half) {name}_twice = Add(a, a) "
            results[name] = f"Where({name}_test, {yes}, {no})".replace(" twice", f" {name}_twice")
            wanted[name] = np.where(holds, arms[yes], arms[no])
    got = compute(results, {"x": x, "a": a, "b": b}, "f4", prelude, half=np.float32(0.5), seven=np.float32(7))
    for name, y in got.items():
        assert_same(y, wanted[name], name)


def test_the_sign_of_any_float(compute):
    x = np.array([0, 1e-45, -1e-45, 1e-30, 3e38, -np.inf, np.nan, -0.25], "f4")
    assert_same(compute({"y": "Sign(x)"}, {"x": x}, "f4")["y"], np.sign(x))


def test_quotients_near_the_last_digit_of_a_float(compute, rng):
    b = rng.integers(-5000, 5000, 4096).astype("i4") | 1
    a = (np.repeat([2**22, 2**24 - 6000, 2**24, -(2**24) + 6000], 1024) // b * b - rng.integers(2, size=4096)).astype(
        "i4"
    )
    got = compute({"quotient": "Div(a, b)", "rest": "Mod(a, b)"}, {"a": a, "b": b}, "i4")
    assert_same(got["quotient"], np.trunc(a / b))
    assert_same(got["rest"], a % b)


@pytest.mark.parametrize("dtype", ["f4", "f2", BF16])
@pytest.mark.parametrize("columns", [28, 197])
def test_norms_of_each_type(compute, rng, dtype, columns):
    inputs = {"x": rng.normal(2, 1, (43, columns)), "gamma": rng.normal(size=columns), "beta": rng.normal(size=columns)}
    inputs = {name: x.astype(dtype) for name, x in inputs.items()}
    x, gamma, beta = (x.astype("f8") for x in inputs.values())
    standard = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
    weights = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    cases = {
        "LayerNormalization(x, gamma, beta)": standard * gamma + beta,
        "LayerNormalization(x, gamma)": standard * gamma,
        "Softmax(x)": weights,
        "LogSoftmax(x)": np.log(weights),
    }
    got = compute({f"y{i}": text for i, text in enumerate(cases)}, inputs, dtype)
    for i, (text, wanted) in enumerate(cases.items()):
        assert relative_error(got[f"y{i}"], wanted) < max(1e-6, ml_dtypes.finfo(dtype).eps / 2), text


@pytest.mark.parametrize("columns", [28, 300, 5000])
def test_rows_far_from_zero_or_from_their_first_element_beside_others(compute, rng, columns):
    x = (rng.normal(size=(50, columns)) + rng.choice([0, 1e4], (50, 1))).astype("f4")
    x[:, 0] += rng.choice([0, 2, 30, 1e5], 50)
    x[7] = 3
    exact = x.astype("f8") - x.mean(1, "f8", keepdims=True)
    got = compute({"y": "LayerNormalization(x, gamma)"}, {"x": x, "gamma": np.ones(columns, "f4")}, "f4")["y"]
    for row, wanted in zip(got, exact / np.sqrt(exact.var(1, keepdims=True) + 1e-5), strict=True):
        assert relative_error(row, wanted) < 1e-5


def test_rows_of_two_levels(compute, rng):
    """Equal terms all round one way, and the first element is almost too far from the mean for one pass."""
    first, rest = rng.normal(size=(2, 50, 1))
    first[0], rest[0] = -0.00878036, 2.0772562
    x = np.where(np.arange(8192) < 1680, first, rest).astype("f4")
    exact = x.astype("f8") - x.mean(1, "f8", keepdims=True)
    got = compute({"y": "LayerNormalization(x, gamma)"}, {"x": x, "gamma": np.ones(8192, "f4")}, "f4")["y"]
    assert max(map(relative_error, got, exact / np.sqrt(exact.var(1, keepdims=True) + 1e-5))) < 1e-5


def test_an_output_that_outgrows_the_caches(compute, rng):
    """Every other row starts a cache line, and each has a ragged end."""
    a, b = rng.random((2, 7200, 600), "f4")
    c = rng.random((7200, 1), "f4")
    assert_same(compute({"y": "Mul(sum, c)"}, {"a": a, "b": b, "c": c}, "f4", "sum = Add(a, b) ")["y"], (a + b) * c)


@pytest.mark.parametrize("dtype", ["u1", "i1", "?"])
def test_single_operations_on_bytes(compute, rng, dtype):
    """Any byte but 0 is true."""
    a, b = (rng.choice([0, 0, 1, 2, 127, 128, 255], (5, 203)).astype("u1").view(dtype) for _ in "ab")
    inputs, few = {"a": a, "b": b, "row": b[0]}, np.array(-3).astype(dtype)
    kinds = {"Add": np.add, "Sub": np.subtract, "BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or}
    if dtype == "?":
        kinds = {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}
    values = {name: x.view("u1") != 0 if dtype == "?" else x for name, x in (inputs | {"few": few}).items()}
    for kind, function in kinds.items():
        pairs = {f"{x}_{y}": (x, y) for x, y in [("a", "b"), ("a", "row"), ("b", "few"), ("few", "b")]}
        got = compute({name: f"{kind}({x}, {y})" for name, (x, y) in pairs.items()}, inputs, dtype, few=few)
        for name, (x, y) in pairs.items():
            assert_same(got[name].view("u1"), function(values[x], values[y]).view("u1"), f"{kind} {name}")


def test_a_scale_and_a_shift_by_tensors_or_numbers(compute, rng):
    values = dict(zip("xab", rng.normal(size=(3, 777)).astype("f4"), strict=True))
    numbers = {"m": np.array(0.3, "f4"), "n": np.array(-7, "f4")}
    for scale, shift in ["ab", "an", "mb", "mn"]:
        got = compute({"y": f"Add(p, {shift})"}, values, "f4", f"p = Mul(x, {scale}) ", **numbers)["y"]
        assert_same(got, values["x"] * (values | numbers)[scale] + (values | numbers)[shift])


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 5e-7), ("f8", 1e-15)])
def test_arcsines_and_tanh_are_close_in_every_element(compute, dtype, tolerance):
    x = np.concatenate([np.linspace(-1, 1, 4001), 0.5 ** np.arange(60), 1 - 0.5 ** np.arange(20)]).astype(dtype)
    inputs = {"x": x, "wide": 20 * x}
    got = compute({"sine": "Asin(x)", "cosine": "Acos(x)", "tanh": "Tanh(wide)"}, inputs, "f8")
    wanted = {"sine": np.arcsin(x, dtype="f8"), "cosine": np.arccos(x, dtype="f8"), "tanh": np.tanh(20 * x, dtype="f8")}
    for name, y in got.items():
        np.testing.assert_allclose(y, wanted[name], rtol=tolerance, err_msg=name)
    assert got["tanh"][0] == -1 and abs(got["tanh"]).max() == 1
