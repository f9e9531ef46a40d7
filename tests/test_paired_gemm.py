"""The paired GEMM adds activations to weights, so its accuracy rests on how it scales them."""

import numpy as np
import pytest

M, K, N = 37, 328, 100
GRAPH = f"g (float[{M},{K}] x) => (float[{M},{N}] y) {{ y = MatMul(x, w) }}"
ISAS = ["avx512", "avx2", "baseline"]


@pytest.fixture
def product(run, onnx_file):
    def multiply(x, w, isa="avx512"):
        x, w = x.astype(np.float32), w.astype(np.float32)
        got = run(onnx_file(GRAPH, w=w), {"x": x}, "--solver", "gemm:1", "--isa", isa)["y"]
        with np.errstate(invalid="ignore"):
            return got, (x.astype(np.float64)[:, :, None] * w).sum(1)

    return multiply


def errors(got, want, axis):
    return np.linalg.norm(got - want, axis=axis) / np.linalg.norm(want, axis=axis)


@pytest.mark.parametrize("isa", ISAS)
def test_rows_channels_and_columns_of_any_scale(product, rng, isa):
    rows, channels, columns = (10 ** rng.uniform(-6, 6, n) for n in (M, K, N))
    x = rng.uniform(0, 1, (M, K)) * channels * rows[:, None]
    w = rng.standard_normal((K, N)) / channels[:, None] * columns
    got, want = product(x, w, isa)
    assert errors(got / columns, want / columns, 1).max() < 1e-5
    assert errors(got / rows[:, None], want / rows[:, None], 0).max() < 1e-5


@pytest.mark.parametrize("scale", [1e-30, 1e-17, 1e17, 1e30])
def test_rows_whose_squares_leave_the_range(product, rng, scale):
    got, want = product(rng.standard_normal((M, K)) * scale, rng.standard_normal((K, N)))
    assert errors(got / np.float64(scale), want / scale, 1).max() < 1e-5


def test_zero_rows_and_columns_give_zero(product, rng):
    x, w = rng.standard_normal((M, K)), rng.standard_normal((K, N))
    x[5] = w[:, 7] = w[9] = 0
    got, want = product(x, w)
    assert not got[5].any() and not got[:, 7].any()
    assert errors(got, want, None) < 1e-5


@pytest.mark.parametrize("isa", ISAS)
def test_a_filter_bank_keeps_zeros_and_small_sums(product, rng, isa):
    x = np.maximum(rng.standard_normal((M, K)), 0) * np.logspace(0, -8, K)
    w = np.maximum(1 - abs(np.arange(K)[:, None] - np.linspace(0, K, N)) / 2, 0)
    np.testing.assert_allclose(*product(x, w, isa), rtol=1e-5)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("poisoned", ["x", "w"])
def test_infinities_land_where_the_direct_formula_puts_them(product, rng, poisoned, isa):
    x, w = rng.standard_normal((M, K)), rng.standard_normal((K, N))
    x[3, 0] = w[11] = w[200, 4] = 0
    target = x if poisoned == "x" else w
    target[0, 11], target[8, 50], target[36, 99], target[20, 1] = np.inf, -np.inf, np.nan, np.inf
    got, want = product(x, w, isa)
    finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~finite], want[~finite])
    assert errors(got[finite], want[finite], None) < 1e-5
