"""The gradients that have steps of their own, against NumPy in float64, on each path that their kernels have."""

import json
import math

import numpy as np
import pytest
from onednn_json import graph, op, relative_error, run_graph, tensor
from onednn_reference import rounded

# Rows shorter than a vector, with each count of odd vectors, and longer than a block of a sum. 37 rows have no
# blocks, and 521 is a long sum down the columns.
SHAPES = [(6, 3), (2, 35, 16), (64, 24), (37, 40), (3, 5, 7, 72), (66, 120), (521, 19), (4, 9001)]
CASES = [(shape, "f32") for shape in SHAPES] + [((3, 5, 7, 72), "bf16"), ((66, 120), "f16")]
WAYS = [("--threads", 1), ("--threads", 3), ("--isa", "baseline"), ("--solver", "reference")]


@pytest.fixture
def check(run, snug, tmp_path):
    def call(kind, inputs, wanted, step, dtype="f32", **attrs):
        """The first two inputs have the type."""
        types = {0: dtype, 1: dtype}
        inputs = {i: rounded(x, types.get(i, "f32")).astype("f4") for i, x in enumerate(inputs)}
        with np.errstate(all="ignore"):
            results = dict(enumerate(wanted(*(x.astype("f8") for x in inputs.values())), 10))
        ports = ([tensor(i, x.shape, types.get(i, "f32")) for i, x in own.items()] for own in (inputs, results))
        path = tmp_path / "gradient.json"
        path.write_text(json.dumps(graph(op(0, kind, *ports, **attrs))))
        assert step in snug("dump", path).stdout
        got = [run_graph(lambda *given, way=way: run(*given, *way), path, inputs) for way in WAYS]
        for i, y in results.items():
            np.testing.assert_array_equal(got[0][i], got[1][i])
            assert max(relative_error(own[i], y) for own in got) < 1e-5

    return call


def column_sums(x):
    return x.reshape(-1, x.shape[-1]).sum(0)


@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_softmax(check, rng, shape, dtype):
    def wanted(dy, y):
        return [y * (dy - (dy * y).sum(-1, keepdims=True))]

    dy, y = rng.normal(size=shape), rng.dirichlet(np.ones(shape[-1]), shape[:-1])
    dy[1, ..., 1] = np.inf
    check("SoftMaxBackward", [dy, y], wanted, "softmax gradient", dtype, axis=-1)


@pytest.mark.parametrize("is_affine", [False, True])
@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_layer_norm(check, rng, shape, dtype, is_affine):
    def wanted(x, dy, mean, variance, gamma=1):
        scale = 1 / np.sqrt(variance[..., None] + 0.25)
        u, g = (x - mean[..., None]) * scale, dy * gamma
        dx = (g - g.mean(-1, keepdims=True) - u * (g * u).mean(-1, keepdims=True)) * scale
        return [dx, column_sums(dy * u), column_sums(dy)] if is_affine else [dx]

    x = rng.normal(1000, 1, shape)
    inputs = [x, rng.normal(size=shape), x.mean(-1), x.var(-1), *[rng.normal(size=shape[-1])] * is_affine]
    check("LayerNormBackward", inputs, wanted, "layer norm gradient", dtype, use_affine=is_affine, epsilon=0.25)


@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_batch_norm(check, rng, shape, dtype):
    def wanted(x, dy, mean, variance, gamma):
        scale, share = 1 / np.sqrt(variance + 0.25), shape[-1] / x.size
        dgamma, dbeta = column_sums(dy * (x - mean) * scale), column_sums(dy)
        return [(dy - share * (dbeta + dgamma * (x - mean) * scale)) * scale * gamma, dgamma, dbeta]

    x = rng.normal(1000, 1, shape)
    pixels = x.reshape(-1, shape[-1])
    inputs = [x, rng.normal(size=shape), pixels.mean(0), pixels.var(0), rng.normal(size=shape[-1])]
    check("BatchNormTrainingBackward", inputs, wanted, "sum of deviations", dtype, epsilon=0.25)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_prelu(check, rng, shape):
    def wanted(x, slope, dy):
        return [np.where(x > 0, dy, dy * slope), column_sums(dy * np.minimum(x, 0))]

    x = rng.normal(size=shape)
    x[1, ..., 0], x[0, ..., 1] = np.nan, np.inf
    check("PReLUBackward", [x, rng.normal(size=shape[-1]), rng.normal(size=shape)], wanted, "sum of deviations")


@pytest.mark.parametrize("centre", [0, -5, 5, 1e30])
def test_gelu_from_shut_to_open(check, rng, centre):
    def wanted(x, dy):
        return [dy * (np.vectorize(math.erfc)(-x / 2**0.5) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))]

    check("GELUBackward", [rng.normal(centre, 0.5, (37, 40)), rng.normal(size=(37, 40))], wanted, "gelu_slope")
