"""Attention and norms in the ways that exporters spell them, against onnx's reference evaluator."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onednn_json import relative_error
from onnx.reference import ReferenceEvaluator

ISAS = ["avx512", "avx2", "baseline"]
TORCH_GUARD = "p = Softmax(s) nan = IsNaN(p) w = Where(nan, zero, p)"
SCORES = {
    "plain": "s = MatMul(q, kt)",
    "scaled operands": "a = Mul(q, third) b = Mul(third, kt) s = MatMul(a, b)",
    "divided": "m = MatMul(q, kt) s = Div(m, third)",
    "divisor": "m = MatMul(q, kt) e = Exp(m) s = Div(third, e)",
    "added mask": "m = MatMul(q, kt) t = Mul(m, third) s = Add(bias, t)",
    "selected mask": "m = MatMul(q, kt) s = Where(keep, m, hidden)",
    "capped": "m = MatMul(q, kt) t = Tanh(m) c = Div(t, third) d = Add(c, bias) s = Where(keep, d, hidden)",
}
NUMBERS = {"zero": 0, "third": 1 / 3, "hidden": -np.inf, "two": 2, "epsilon": 1e-3, "power": -0.5}


@pytest.fixture
def check(onnx_file, run, snug):
    """Runs a body on some inputs, compares its outputs, and returns the final graph as text."""

    def call(body, inputs, *flags, outputs=("y",)):
        types = {name: "bool" if x.dtype == bool else "float" for name, x in inputs.items()}
        ports = ", ".join(f"{types[name]}{list(x.shape)} {name}" for name, x in inputs.items())
        results = ", ".join(f"float[] {name}" for name in outputs)
        numbers = {name: np.array(x, np.float32) for name, x in NUMBERS.items()}
        path = onnx_file(
            f"g ({ports}) => ({results}) {{ {body} }}", last=np.array([-1]), first=np.array([0]), **numbers
        )
        with np.errstate(all="ignore"):
            wanted = ReferenceEvaluator(onnx.load(path)).run(None, inputs)
        got = run(path, inputs, *flags)
        for name, value in zip(outputs, wanted, strict=True):
            assert relative_error(got[name], value) < 1e-5
        return snug("dump", path, "--after", "operands").stdout

    return call


def operands(rng, queries, keys, depth=24, columns=20, shared=3):
    shapes = {"q": (2, 3, queries, depth), "k": (2, shared, keys, depth), "v": (2, shared, keys, columns)}
    inputs = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    keep = np.tri(queries, keys, keys // 3, dtype=bool)[:, ::-1].copy()  # the first blocks are hidden
    return inputs | {"bias": rng.normal(0, 2, (2, 1, 1, keys)).astype(np.float32), "keep": keep}


def attention(scores, weights="w = Softmax(s)", result="y = MatMul(w, v)"):
    return f"kt = Transpose<perm = [0, 1, 3, 2]>(k) {scores} {weights} {result}"


@pytest.mark.parametrize("spelling", SCORES)
@pytest.mark.parametrize("flags", [("--isa", isa) for isa in ISAS] + [("--solver", "reference")], ids=str)
def test_spellings_of_attention(check, rng, spelling, flags):
    assert "by attention" in check(attention(SCORES[spelling]), operands(rng, 70, 201), *flags)


@pytest.mark.parametrize(("queries", "keys", "depth", "columns"), [(8, 1, 1, 1), (17, 96, 5, 70), (130, 97, 64, 3)])
@pytest.mark.parametrize("flags", [(), ("--arena-limit", "min", "--threads", 3)], ids=str)
def test_shared_keys_with_joined_heads(check, rng, queries, keys, depth, columns, flags):
    result = "o = MatMul(w, v) j = Transpose<perm = [0, 2, 1, 3]>(o) y = Relu(j)"
    inputs = operands(rng, queries, keys, depth, columns, shared=1)
    assert "by attention" in check(attention(SCORES["capped"], result=result), inputs, *flags)


@pytest.mark.parametrize("weights", ["w = Softmax(s)", TORCH_GUARD], ids=["unguarded", "guarded"])
@pytest.mark.parametrize("queries", [5, 40])
@pytest.mark.parametrize("flags", [("--isa", isa) for isa in ISAS] + [("--solver", "reference")], ids=str)
def test_values_that_are_not_finite_spread_as_the_graph_says(check, rng, weights, queries, flags):
    inputs = operands(rng, queries, 200)
    inputs["bias"] = np.where(inputs["keep"], 0, -np.inf).astype(np.float32)
    inputs["bias"][0] = -np.inf
    inputs["bias"][1] = np.finfo(np.float32).min
    inputs["bias"][2, 7] = np.inf
    inputs["q"][0, 0, 3, 0] = inputs["k"][0, 1, 0, 0] = inputs["v"][1, 2, 0, 4] = np.nan
    check(attention(SCORES["added mask"], weights), inputs, *flags)


@pytest.mark.parametrize(
    ("weights", "outputs"),
    [
        ("w = Softmax(s)", ("y", "w")),
        ("w = Softmax(s)", ("y", "s")),
        ("w = Softmax<axis = 2>(s)", ("y",)),
        ("w = LogSoftmax(s)", ("y",)),
        ("p = Softmax(s) w = Sqrt(p)", ("y",)),
        ("p = Softmax(s) nan = IsNaN(p) w = Where(nan, third, p)", ("y",)),
    ],
)
def test_what_is_not_attention(check, rng, weights, outputs):
    assert "by attention" not in check(attention(SCORES["plain"], weights), operands(rng, 16, 16), outputs=outputs)


def test_memory_is_at_most_linear_in_the_sequence(onnx_file, snug):
    def arena(length):
        ports = ", ".join(f"float[1, 2, {length}, 64] {name}" for name in "qkv")
        path = onnx_file(f"g ({ports}) => (float[] y) {{ {attention(SCORES['plain'])} }}")
        lines = snug("dump", path, "--threads", 2).stdout.splitlines()
        return int(next(line for line in lines if line.startswith("arena")).split()[-2])

    assert arena(30 * 768) <= min(30 * arena(768), 1 << 20)


CENTRED = "m = ReduceMean(x, last) c = Sub(x, m)"
VARIANCE = "s = Pow(c, two) a = ReduceMean(s, last) e = Add(a, epsilon)"
QUOTIENT = "r = Sqrt(e) y = Div(c, r)"


@pytest.mark.parametrize(
    ("body", "found"),
    [
        (f"{CENTRED} {VARIANCE} {QUOTIENT}", "layer norm"),
        (f"{CENTRED} {VARIANCE} r = Pow(e, power) y = Mul(r, c)", "layer norm"),
        (f"c = Relu(x) {VARIANCE} r = Sqrt(e) i = Reciprocal(r) y = Mul(c, i)", "rms norm"),
        (f"m = ReduceMean(x, first) c = Sub(x, m) {VARIANCE} {QUOTIENT}", "rms norm"),
        (f"{CENTRED} {VARIANCE.replace('last', 'first')} {QUOTIENT}", None),
        (f"{CENTRED} {VARIANCE.replace('Mean', 'Sum')} {QUOTIENT}", None),
        (f"{CENTRED} {VARIANCE} r = Sqrt(e) y = Div(x, r)", None),
        (f"{CENTRED} {VARIANCE} r = Sqrt(e) y = Mul(c, r)", None),
    ],
)
def test_spelled_out_norms(check, rng, body, found):
    text = check(body, {"x": rng.normal(1, 1, (37, 37)).astype(np.float32)}).lower()
    assert [name for name in ("layer norm", "rms norm") if name in text] == [found] * bool(found)


def test_attention_in_bf16(onnx_file, run, rng):
    inputs = {name: x.astype(ml_dtypes.bfloat16).astype(np.float32) for name, x in operands(rng, 70, 202).items()}
    q, k, v = (inputs[name] for name in "qkv")
    text = f"""g (float{list(q.shape)} q, float{list(k.shape)} k, float{list(v.shape)} v) => (bfloat16[] y) {{
        a = Cast<to = 16>(q)  b = Cast<to = 16>(k)  c = Cast<to = 16>(v)  t = Transpose<perm = [0, 1, 3, 2]>(b)
        s = MatMul(a, t)  w = Softmax(s)  y = MatMul(w, c) }}"""
    weights = np.exp(q.astype(float) @ k.swapaxes(2, 3))
    path = onnx_file(text)
    got = run(path, {"q": q, "k": k, "v": v})["y"]
    assert relative_error(got, weights / weights.sum(3, keepdims=True) @ v) < 2**-7


def test_masks_positions_and_ranks_have_solvers(onnx_file, run, snug, rng):
    text = """g (int64[3, 200] ids, float[3, 200] scores) => (int64[] positions, float[] sums, int64[] best) {
        padding = Equal(ids, one)  kept = Not(padding)  mask = Cast<to = 7>(kept)  counts = CumSum(mask, one)
        masked = Mul(counts, mask)  positions = Add(masked, one)  sums = CumSum(scores, one)
        values, best = TopK(scores, k) }"""
    path = onnx_file(text, one=np.array(1), k=np.array([50]))
    ids, scores = rng.integers(0, 4, (3, 200)), rng.integers(-9, 9, (3, 200)).astype(np.float32)
    got = run(path, {"ids": ids, "scores": scores})
    np.testing.assert_array_equal(got["positions"], np.cumsum(ids != 1, 1) * (ids != 1) + 1)
    np.testing.assert_array_equal(got["sums"], np.cumsum(scores, 1))
    np.testing.assert_array_equal(got["best"], np.argsort(-scores, 1, kind="stable")[:, :50])
    assert "by reference" not in snug("dump", path, "--after", "operands").stdout
