"""Elementwise functions over the whole range of their types, on each instruction set, and products that skip zeros."""

import json

import numpy as np
import onnx
import pytest
from onednn_json import relative_error

TYPES = {"float32": "float", "float64": "double", "int32": "int32", "int64": "int64", "bool": "bool"}


@pytest.fixture(params=["avx512", "avx2", "baseline"])
def evaluate(request, run, tmp_path):
    """Returns the y of a graph's body. Operands whose names are in capitals are constants."""

    def call(body, *flags, **operands):
        inputs = {name: x for name, x in operands.items() if name.islower()}
        ports = ", ".join(f"{TYPES[x.dtype.name]}{list(x.shape)} {name}" for name, x in inputs.items())
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g ({ports}) => (y) {{ {body} }}')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(operands[n], n) for n in operands.keys() - inputs)
        onnx.save(model, tmp_path / "model.onnx")
        with np.errstate(all="ignore"):
            return run("model.onnx", inputs, *flags, env={"SNUG_ISA": request.param})["y"]

    return call


def any_floats(rng, dtype=np.float32):
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 3e38, 1e-40]
    return rng.permutation([*special * 9, *(rng.normal(size=3000) * 10 ** rng.uniform(-9, 12, 3000))]).astype(dtype)


@pytest.mark.parametrize(("kind", "function"), [("Sin", np.sin), ("Cos", np.cos)])
def test_circular_functions_of_any_angle(evaluate, rng, kind, function):
    x = any_floats(rng)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(evaluate(f"y = {kind}(x)", x=x), function(x.astype(float)), rtol=1e-6, atol=1e-9)


def test_the_remainder_of_floats_is_exact(evaluate, rng):
    a, b = any_floats(rng), any_floats(rng)
    got = evaluate("y = Mod<fmod=1>(a, b)", a=a, b=b)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(got, np.fmod(a, b))
    assert (np.signbit(got) == np.signbit(a))[~np.isnan(got)].all()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_divide_exactly(evaluate, rng, dtype):
    edges = [
        0,
        1,
        -1,
        2,
        7,
        -7,
        2**31 - 1,
        2**31 - 2,
        -(2**31),
        *rng.integers(-(2**31), 2**31, 12) >> np.arange(12) * 2,
    ]
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))
    rest = np.fmod(a, np.where(b, b, 1))
    quotient = np.where(b, (a - rest) // np.where(b, b, 1), 0)
    operands = {"a": a.astype(dtype), "b": b.astype(dtype)}
    np.testing.assert_array_equal(evaluate("y = Div(a, b)", **operands), quotient.astype(dtype))
    np.testing.assert_array_equal(evaluate("y = Mod<fmod=1>(a, b)", **operands), rest)
    np.testing.assert_array_equal(evaluate("y = Mod(a, b)", **operands), a % np.where(b, b, 1))


def test_doubles_keep_their_digits(evaluate, rng):
    a, b = any_floats(rng, np.float64), any_floats(rng, np.float64)
    body = "p = Mul(a, b) q = Div(a, b) s = Sub(p, q) n = Abs(s) r = Sqrt(n) c = Less(a, b) y = Where(c, r, s)"
    with np.errstate(all="ignore"):
        wanted = np.where(a < b, np.sqrt(abs(a * b - a / b)), a * b - a / b)
    np.testing.assert_array_equal(evaluate(body, a=a, b=b), wanted)


def test_floats_saturate_as_64_bit_integers(evaluate):
    x = np.float32([1.9, -1.9, 2.0**62, 2.0**63, -(2.0**63), -np.inf, np.nan])
    assert evaluate("y = Cast<to=7>(x)", x=x).tolist() == [1, -1, 2**62, 2**63 - 1, -(2**63), -(2**63), 0]


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("density", [0, 0.5, 1])
def test_skipped_zeros_still_meet_infinite_weights(evaluate, rng, rows, density):
    x = (rng.random((rows, 150)) - 1 + density).astype(np.float32)
    x[:, 70], x[-1, 3] = -1, np.nan if rows > 1 else 1
    weights, bias = rng.normal(size=(150, 333)).astype(np.float32), rng.normal(size=333).astype(np.float32)
    weights[70, 200] = np.inf
    got = evaluate("r = Relu(x) p = MatMul(r, W) y = Add(p, B)", "--solver", "gemm:1", x=x, W=weights, B=bias)
    with np.errstate(invalid="ignore"):
        wanted = (np.maximum(x, 0).astype(float)[:, :, None] * weights).sum(axis=1) + bias
    assert np.isnan(got[:, 200]).all()
    assert relative_error(got, wanted) < 1e-6


@pytest.mark.parametrize(("activation", "skips"), [("Relu", True), ("Tanh", False)])
def test_zeros_are_skipped_only_where_they_are_likely(evaluate, snug, tmp_path, activation, skips):
    x, weights = np.ones((200, 256), np.float32), np.ones((256, 256), np.float32)
    body = f"r = {activation}(x) y = MatMul(r, W)"
    evaluate(body, x=x, W=weights)
    plans = [snug("dump", "model.onnx", "--format", "json", *flags).stdout for flags in ([], ["--solver", "gemm:1"])]
    own, skipping = (json.loads(plan)["persistent_bytes"] for plan in plans)
    assert (own == skipping) == skips


@pytest.mark.parametrize("step", [0, -1])
def test_blas_is_not_given_rows_that_repeat_or_run_backwards(evaluate, rng, step):
    x = rng.normal(size=(1, 9 if step else 1, 5)).astype(np.float32)
    weights = rng.normal(size=(7, 5, 1)).astype(np.float32)
    view = "Slice(x, A, B, C, A)" if step else "Expand(x, A)"
    lists = {"A": [-1], "B": [-99], "C": [1]} if step else {"A": [1, 9, 5]}
    body = f"v = {view} t = Transpose<perm=[0, 2, 1]>(v) y = Conv(t, W)"
    got = evaluate(body, "--solver", "im2col", x=x, W=weights, **{name: np.int64(v) for name, v in lists.items()})
    rows = np.broadcast_to(x[0, ::-1], (9, 5)).astype(float)
    assert relative_error(got[0], weights[:, :, 0] @ rows.T) < 1e-6


@pytest.mark.parametrize("bound", [2**23, 2**26])
def test_s64_quotients_are_exact_beside_multiples(evaluate, rng, bound):
    b = (2 ** rng.uniform(0, 22, 4000)).astype(np.int64)
    a = np.maximum(rng.integers(bound, size=b.shape) // b * b - rng.integers(2, size=b.shape), 0)
    assert np.array_equal(evaluate("y = Div(a, b)", a=a, b=b), a // b)
    assert np.array_equal(evaluate("y = Mod<fmod = 1>(a, b)", a=a, b=b), a % b)


def test_s64_comparisons_hold_where_differences_overflow(evaluate):
    a, b = np.meshgrid(*[np.int64([-(2**63), 1 - 2**63, -(2**32), -1, 0, 1, 2**32, 2**63 - 2, 2**63 - 1])] * 2)
    for op, wanted in {"Less": a < b, "LessOrEqual": a <= b, "Equal": a == b}.items():
        assert np.array_equal(evaluate(f"y = {op}(a, b)", a=a, b=b), wanted)


@pytest.mark.parametrize("largest", [2**31 - 1, 2**31, 2**40])
def test_floats_truncate_to_s64_on_both_sides_of_s32s_range(evaluate, largest):
    x = np.float64([0.9, -0.9, -7.5, largest - 0.5, largest, -largest])
    assert np.array_equal(evaluate("y = Cast<to=7>(x)", x=x), x.astype(np.int64))
