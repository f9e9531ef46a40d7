"""Products with constant weights: Strassen's scheme, and MLPs and attention that the planner runs in pieces."""

import json

import numpy as np
import onnx
import pytest
from onednn_json import relative_error
from onnx.reference import ReferenceEvaluator

STRASSEN = ("--solver", "strassen")


def normal(rng, *shape, scale=1.0):
    return rng.normal(0, scale, shape).astype(np.float32)


@pytest.fixture
def multiply(onnx_file, run):
    def call(x, w, *flags):
        path = onnx_file(f"g (float{list(x.shape)} x) => (float[] y) {{ y = MatMul(x, w) }}", w=w)
        return run(path, {"x": x}, *flags)["y"]

    return call


def worst_error(got, x, w, axis):
    """Of any row, or of any column."""
    wanted = x.astype(np.float64) @ w
    return np.max(np.linalg.norm(got - wanted, axis=axis) / np.linalg.norm(wanted, axis=axis))


@pytest.mark.parametrize(
    ("shape", "isa"),
    [((301, 259), "avx512"), ((3, 33, 130), "avx512"), ((22, 1, 256), "avx2"), ((19, 2, 128), "avx512")],
    ids=str,
)
def test_strassen_has_the_same_bits_for_any_threads(multiply, rng, shape, isa):
    x, w = normal(rng, *shape), normal(rng, shape[-1], 200)
    one, three = (multiply(x, w, *STRASSEN, "--isa", isa, "--threads", threads) for threads in (1, 3))
    assert worst_error(one, x, w, -1) < 1e-6
    assert np.array_equal(one, three)


def test_strassen_is_not_exact(multiply, rng):
    x, w = normal(rng, 8, 128), normal(rng, 128, 64)
    plain = multiply(x, w, "--solver", "gemm:0")
    assert not np.array_equal(multiply(x, w, *STRASSEN), plain)
    assert np.array_equal(multiply(x, w, *STRASSEN, "--exact"), plain)


@pytest.mark.parametrize("spread", [0.5, 2, 8])
@pytest.mark.parametrize("uneven", ["rows", "terms", "columns"])
def test_strassen_keeps_large_values_from_small_ones(multiply, rng, uneven, spread):
    x, w = normal(rng, 128, 128), normal(rng, 128, 128)
    sizes = np.exp(normal(rng, 128, 1, scale=spread))
    x, w = {"rows": (x * sizes, w), "terms": (x * sizes.T, w / sizes), "columns": (x, w * sizes.T)}[uneven]
    got = multiply(x, w, *STRASSEN)
    assert max(worst_error(got, x, w, 0), worst_error(got, x, w, 1)) < 5e-6


@pytest.mark.parametrize("size", [1e2, 1e3, 1e5])
def test_strassen_keeps_a_huge_feature_from_the_columns_that_ignore_it(multiply, rng, size):
    x, w = normal(rng, 128, 128), normal(rng, 128, 128)
    x[:, 7], w[7, ::32], w[7, 48:64] = size * (2 + rng.random(128)), 0, 0
    assert worst_error(multiply(x, w, *STRASSEN), x, w, 0) < 1e-5


def test_strassen_leaves_what_is_not_finite_in_place(multiply, rng):
    x, w = normal(rng, 20, 256), normal(rng, 256, 192)
    x[3, 7], x[8, 200], x[12], w[131, 70], w[2, 150] = np.nan, np.inf, 0, -np.inf, np.nan
    x[16:18, :2], w[:2, :64] = 3e38, w[:2, :64] / 8  # their sums would overflow
    with np.errstate(all="ignore"):
        wanted = (x[:, :, None].astype(np.float64) * w).sum(1)
    got = multiply(x, w, *STRASSEN)
    assert np.allclose(got[:16], wanted[:16], rtol=1e-4, atol=1e-4, equal_nan=True)
    assert np.allclose(got[16:18, :64], wanted[16:18, :64], rtol=1e-4, atol=1e33)


def test_strassen_picks_exactly(multiply, rng):
    x, picks = normal(rng, 128, 128), np.eye(128, dtype=np.float32)[rng.permutation(128)]
    assert np.array_equal(multiply(picks, x, *STRASSEN), picks @ x)
    assert np.array_equal(multiply(x, picks, *STRASSEN), x @ picks)


def test_products_with_the_same_weights_share_one_pack(onnx_file, run, snug, rng):
    """The halves of w, and the transpose of one, have the same source and shape but must not share."""
    x, w = normal(rng, 3, 64), normal(rng, 128, 64, scale=0.125)
    left, right = np.split(w.astype(np.float64), 2)
    order = "abtabtabt"
    body = "a, b = Split<num_outputs = 2>(w) t = Transpose(a) h0 = Identity(x) "
    body += " ".join(f"p{i} = MatMul(h{i}, {name}) h{i + 1} = Tanh(p{i})" for i, name in enumerate(order))
    path = onnx_file(f"g (float[3, 64] x) => (float[] h{len(order)}) {{ {body} }}", w=w)
    wanted = x
    for name in order:
        wanted = np.tanh(wanted @ {"a": left, "b": right, "t": left.T}[name])
    assert relative_error(run(path, {"x": x})[f"h{len(order)}"], wanted) < 1e-5
    assert json.loads(snug("dump", path, "--format", "json").stdout)["persistent_bytes"] < 2 * w.nbytes


ROWS, WIDTH = 50, 768
HEADS = "{0}2 = Reshape({0}1, heads) {0} = Transpose<perm = [0, 2, 1, 3]>({0}2)"
ROTATED = """{0}a, {0}b = Split<axis = -1, num_outputs = 2>({0}) {0}n = Neg({0}b) {0}r = Concat<axis = -1>({0}n, {0}a)
             {0}c = Mul({0}, cos) {0}s = Mul({0}r, sin) {0}t = Add({0}c, {0}s)"""
REPEATED = "{0}u = Unsqueeze({0}, two) {0}e = Expand({0}u, groups) {0}g = Reshape({0}e, ungrouped)"
ATTEND = """keys = Transpose<perm = [0, 1, 3, 2]>({1}) s = MatMul({0}, keys) m = Add(s, mask) p = Softmax(m)
            o = MatMul(p, {2}) j = Transpose<perm = [0, 2, 1, 3]>(o) h = Reshape(j, joined) d = MatMul(h, out)"""
SPLIT_HEADS = " ".join(HEADS.format(name) for name in "qkv")
BLOCKS = {
    "mlp": "a = MatMul(x, up) b = Add(a, bias) h = Gelu(b) d = MatMul(h, down)",
    "gated": "a = MatMul(x, up) b = MatMul(x, gate) s = Sigmoid(b) t = Mul(b, s) h = Mul(a, t) d = MatMul(h, down)",
    "merged heads": f"""all = MatMul(x, up) q1, k1, v1 = Split<axis = -1, num_outputs = 3>(all)
                        {SPLIT_HEADS} {ATTEND.format("q", "k", "v")}""",
    "rotary and grouped": f"""q1 = MatMul(x, query) k1 = MatMul(x, key) v1 = MatMul(x, value) {SPLIT_HEADS}
                              {ROTATED.format("q")} {ROTATED.format("k")} {REPEATED.format("kt")} {REPEATED.format("v")}
                              {ATTEND.format("qt", "ktg", "vg")}""",
}


def block_file(onnx_file, rng, body, outputs="float[] y"):
    shapes = {"up": (WIDTH, 3 * WIDTH), "gate": (WIDTH, 3 * WIDTH), "down": (3 * WIDTH, WIDTH), "bias": (3 * WIDTH,)}
    shapes |= {"out": (WIDTH, WIDTH), "query": (WIDTH, WIDTH), "key": (WIDTH, WIDTH // 2), "value": (WIDTH, WIDTH // 2)}
    shapes |= {"mask": (ROWS, ROWS), "cos": (ROWS, 64), "sin": (ROWS, 64)}
    lists = {"heads": [1, ROWS, -1, 64], "joined": [1, ROWS, -1], "two": [2]}
    lists |= {"groups": [1, 6, 2, ROWS, 64], "ungrouped": [1, 12, ROWS, 64]}
    constants = {
        name: normal(rng, *shape, scale=shape[0] ** -0.5 / 2) for name, shape in shapes.items() if name in body
    }
    constants |= {name: np.array(values) for name, values in lists.items()}
    return onnx_file(f"g (float[1, {ROWS}, {WIDTH}] x) => ({outputs}) {{ {body} y = Add(d, x) }}", **constants)


@pytest.mark.parametrize("flags", [STRASSEN, ("--exact",), ("--threads", 3, "--arena-limit", "min")], ids=str)
@pytest.mark.parametrize("block", BLOCKS)
def test_pieces_take_less_memory_and_change_no_bit(onnx_file, run, snug, rng, block, flags):
    path, inputs = block_file(onnx_file, rng, BLOCKS[block]), {"x": normal(rng, 1, ROWS, WIDTH)}
    got = run(path, inputs, *flags)["y"]
    (wanted,) = ReferenceEvaluator(onnx.load(path)).run(None, inputs)
    assert relative_error(got - inputs["x"], wanted - inputs["x"]) < 1e-5
    if "min" in flags:
        return
    assert np.array_equal(got, run(path, inputs, *flags, "--no-chains")["y"])
    divided, whole = (
        json.loads(snug("dump", path, "--format", "json", "--threads", 1, *flags, *more).stdout)
        for more in ((), ("--no-chains",))
    )
    assert divided["arena_bytes"] < (0.55 if flags == STRASSEN else 0.7) * whole["arena_bytes"]
    assert divided["persistent_bytes"] == whole["persistent_bytes"]
    assert divided["refcount_bytes"] == whole["refcount_bytes"]


def test_what_is_read_elsewhere_stays_whole(onnx_file, run, rng):
    path = block_file(onnx_file, rng, BLOCKS["gated"], "float[] y, float[] b")
    inputs = {"x": normal(rng, 1, ROWS, WIDTH)}
    got, wanted = run(path, inputs), ReferenceEvaluator(onnx.load(path)).run(None, inputs)
    assert max(relative_error(got[name], value) for name, value in zip("yb", wanted, strict=True)) < 1e-5


@pytest.mark.parametrize("last", [1, 0], ids=["one row", "two rows"])
def test_a_row_that_constants_pick_throughout_is_kept_once(onnx_file, run, snug, rng, last):
    table, rows, x = normal(rng, 2, 64), np.array([1] * 99 + [last]), normal(rng, 100, 64)
    body = "g (float[100, 64] x) => (float[] y) { picked = Gather(table, rows) y = Add(x, picked) }"
    path = onnx_file(body, table=table, rows=rows)
    assert np.array_equal(run(path, {"x": x})["y"], x + table[rows])
    kept = json.loads(snug("dump", path, "--format", "json").stdout)["persistent_bytes"]
    assert kept == (table[0] if last else x).nbytes


def test_a_weight_that_many_steps_read_is_kept_once(run, snug, onnx_file, rng):
    w, x = rng.normal(size=(2, 96, 96)).astype(np.float32) / 10, rng.normal(size=(20, 96)).astype(np.float32)
    steps = " ".join(f"p{i} = MatMul(h{i}, {'uv'[i % 2]}) h{i + 1} = Tanh(p{i})" for i in range(12))
    model = onnx_file(f"g (float[20,96] h0) => (float[20,96] h12) {{ {steps} }}", u=w[0], v=w[1])
    assert json.loads(snug("dump", model, "--format", "json").stdout)["persistent_bytes"] < 1.5 * w.nbytes
    wanted = x.astype(float)
    for i in range(12):
        wanted = np.tanh(wanted @ w[i % 2])
    assert relative_error(run(model, {"h0": x})["h12"], wanted) < 1e-5
