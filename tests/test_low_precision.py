"""Quantised products, against the same arithmetic in float64."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onednn_json import relative_error
from onnx.reference import ReferenceEvaluator

ISAS = ["avx512", "avx2", "baseline"]
# The op, the shapes of its operands, and the weights' axis that has a scale for each index.
PRODUCTS = {
    "matmul": ("MatMul", (2, 19, 70), (70, 83), 1),
    "batched": ("MatMul", (3, 19, 33), (3, 33, 20), 2),
    "transposed": ("Gemm<transB = 1>", (7, 40), (90, 40), 0),
    "pointwise": ("Conv", (1, 24, 9, 9), (70, 24, 1, 1), 0),
    "unpadded": ("Conv<dilations = [2, 1]>", (2, 3, 12, 40), (8, 3, 3, 3), 0),
    "padded": ("Conv<pads = [1, 0, 2, 0], strides = [2, 2]>", (1, 10, 9, 9), (20, 10, 3, 3), 0),
    "grouped": ("Conv<pads = [1, 1, 1, 1], group = 2>", (1, 10, 7, 7), (40, 5, 3, 3), 0),
    "depthwise": ("Conv<pads = [1, 1, 1, 1], group = 20>", (1, 20, 9, 9), (20, 1, 3, 3), 0),
    "deconvolution": ("ConvTranspose<strides = [2, 2]>", (1, 6, 5, 5), (6, 18, 3, 3), 1),
}
TYPE_NAMES = {np.uint8: "uint8", np.int8: "int8"}


def levels(rng, shape, dtype):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def in_doubles(op, a, b):
    text = f'<ir_version: 10, opset_import: ["" : 21]> g (double[] a, double[] b) => (double[] y) {{ y = {op}(a, b) }}'
    return ReferenceEvaluator(onnx.parser.parse_model(text)).run(None, {"a": a, "b": b})[0]


@pytest.fixture
def check(onnx_file, run, snug, rng):
    """Dequantises, multiplies, clips and quantises. Returns the final graph as text."""

    def call(op, x_shape, w_shape, axis, dtype=np.uint8, flags=()):
        x, w = levels(rng, x_shape, dtype), levels(rng, w_shape, dtype)
        x_zero, w_zero, y_zero = (levels(rng, shape, dtype) for shape in ((), w_shape[axis], ()))
        x_scale, w_scale = np.array(0.03, np.float32), rng.uniform(0.01, 0.02, w_shape[axis]).astype(np.float32)
        along = [-1 if i == axis else 1 for i in range(w.ndim)]
        weights = (w.astype(float) - w_zero.reshape(along)) * w_scale.reshape(along)
        sums = in_doubles(op, (x.astype(float) - x_zero) * x_scale, weights)
        y_scale, most = np.array(sums.std() / 60, np.float32), np.array(sums.std(), np.float32)
        name = TYPE_NAMES[dtype]
        text = f"""g ({name}{list(x_shape)} x) => ({name}[] y) {{
            a = DequantizeLinear(x, x_scale, x_zero)  b = DequantizeLinear<axis = {axis}>(w, w_scale, w_zero)
            p = {op}(a, b)  c = Min(p, most)  y = QuantizeLinear(c, y_scale, y_zero) }}"""
        scales = {"x_scale": x_scale, "w_scale": w_scale, "y_scale": y_scale}
        path = onnx_file(text, w=w, most=most, x_zero=x_zero, w_zero=w_zero, y_zero=y_zero, **scales)
        exact = np.clip(np.minimum(sums, most) / y_scale + y_zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
        assert np.abs(run(path, {"x": x}, *flags)["y"] - exact).max() < 0.501
        return snug("dump", path, "--after", "operands").stdout

    return call


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize(("dtype", "isa"), list(zip([np.uint8, np.int8, np.uint8], ISAS, strict=True)))
def test_dequantised_products_multiply_bytes(check, product, dtype, isa):
    text = check(*PRODUCTS[product], dtype, ("--isa", isa))
    assert ("by int8_depthwise" if product == "depthwise" else "by int8_") in text


@pytest.mark.parametrize("product", ["matmul", "padded", "deconvolution"])
def test_scales_that_vary_within_a_sum_stay_in_floats(check, product):
    op, x_shape, w_shape, axis = PRODUCTS[product]
    assert "by int8_" not in check(op, x_shape, w_shape, 1 - axis)


def test_sums_that_could_overflow_stay_in_floats(check):
    assert "by int8_" not in check("MatMul", (2, 40000), (40000, 3), 1)


@pytest.mark.parametrize("isa", ISAS)
def test_quantising_floats_is_exact(onnx_file, run, isa):
    text = (
        "g (float[10] x) => (uint8[] y, float[] z) { y = QuantizeLinear(x, s, zero)  z = DequantizeLinear(y, s, zero) }"
    )
    path = onnx_file(text, s=np.array(3, np.float32), zero=np.array(7, np.uint8))
    x = np.array([1.5, 4.5, -1.5, -4.5, 7.5, -100, 1e9, np.inf, -np.inf, np.nan], np.float32)
    wanted = np.array([7, 9, 7, 5, 9, 0, 255, 255, 0, 0])
    got = run(path, {"x": x}, "--isa", isa)
    np.testing.assert_array_equal(got["y"], wanted)
    np.testing.assert_array_equal(got["z"], (wanted - 7) * 3)


def narrow_product(onnx_file, rng, kind, axis, block, transposed):
    """A model of x times 192 by 160 narrow weights, and those in float64."""
    shape = (160, 192) if transposed else (192, 160)
    product = f"y = Gemm<transB = {int(transposed)}>(x, b)"
    if kind in ("float16", "bfloat16"):
        w = rng.normal(0, 1, shape).astype(getattr(ml_dtypes, kind, np.float16))
        weights, body, initializers = w.astype(float), "b = Cast<to = 1>(w)", {"w": w}
    else:
        dtype = getattr(ml_dtypes, kind, None) or getattr(np, kind)
        limits, blocks = ml_dtypes.iinfo(dtype), list(shape)
        blocks[axis] //= block or 1
        blocks = blocks if block else [extent if i == axis else 1 for i, extent in enumerate(shape)]
        w, zero = (rng.integers(limits.min, limits.max, size, endpoint=True) for size in (shape, blocks))
        scale = rng.uniform(0.5, 1, blocks).astype(np.float32)
        weights = (w - zero.repeat(block or 1, axis)) * scale.repeat(block or 1, axis).astype(float)
        body = f"b = DequantizeLinear<axis = {axis}, block_size = {block}>(w, scale, zero)"
        initializers = {"w": w.astype(dtype), "scale": scale.squeeze(), "zero": zero.squeeze().astype(dtype)}
    path = onnx_file(f"g (float[rows, 192] x) => (float[] y) {{ {body} {product} }}", **initializers)
    return path, weights.T if transposed else weights


def narrow_convolution(onnx_file, rng, kind, taps, normalised):
    """A model of a ReLU and a convolution by narrow weights, and the same with those widened beforehand."""
    shape, dtype = (72, 152, taps, taps), getattr(ml_dtypes, kind, None) or getattr(np, kind)
    if "float" in kind:
        w = rng.normal(0, 1, shape).astype(dtype)
        w[5, 7, 0, 0] = np.inf  # which the zeros of the ReLU must not skip
        wide, widening, narrow = w.astype(np.float32), "b = Cast<to = 1>(w)", {"w": w}
    else:
        limits = ml_dtypes.iinfo(dtype)
        w, zero = (rng.integers(limits.min, limits.max, size, endpoint=True) for size in (shape, (72, 1, 1, 1)))
        scale = rng.uniform(0.5, 1, zero.shape).astype(np.float32)
        wide, widening = (w - zero).astype(np.float32) * scale, "b = DequantizeLinear<axis = 0>(w, scale, zero)"
        narrow = {"w": w.astype(dtype), "scale": scale.squeeze(), "zero": zero.squeeze().astype(dtype)}
    last = "BatchNormalization(c, gain, gain, gain, gain)" if normalised else "Identity(c)"
    model = "g (float[2, 152, 9, 8] x) => (float[] y) {{ {} r = Relu(x) c = Conv<pads = [1, 0, 0, 1]>(r, b) y = {} }}"
    gain = rng.uniform(0.5, 2, 72).astype(np.float32)
    return (
        onnx_file(model.format(widening, last), "narrow.onnx", gain=gain, **narrow),
        onnx_file(model.format("", last), "wide.onnx", gain=gain, b=wide),
    )


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "int8", "uint8", "int4"])
@pytest.mark.parametrize(("taps", "normalised", "isa"), list(zip([3, 1, 2], [True, False, True], ISAS, strict=True)))
def test_filters_stay_narrow(onnx_file, run, snug, rng, kind, taps, normalised, isa):
    narrow, wide = narrow_convolution(onnx_file, rng, kind, taps, normalised)
    inputs = {"x": rng.normal(0, 1, (2, 152, 9, 8)).astype(np.float32)}
    wanted = run(wide, inputs, "--solver", "reference")["y"]
    for solver in ("implicit_gemm:0", "implicit_gemm:1", "reference"):
        got = run(narrow, inputs, "--isa", isa, "--solver", solver, "--threads", 3)["y"]
        assert relative_error(got, wanted) < 1e-6
    lines = snug("dump", narrow).stdout.splitlines()
    assert int(next(line for line in lines if line.startswith("persistent")).split()[-2]) < 2.9 * 72 * 152 * taps**2


@pytest.mark.parametrize(
    ("kind", "axis", "block"),
    [("float16", 0, 0), ("bfloat16", 0, 0), ("int8", 0, 0), ("uint8", 1, 0), ("int4", 0, 32), ("uint4", 1, 16)],
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "isa"), list(zip([1, 13, 70], ISAS, strict=True)))
def test_weights_stay_narrow(onnx_file, run, snug, rng, kind, axis, block, transposed, rows, isa):
    path, weights = narrow_product(onnx_file, rng, kind, axis, block, transposed)
    x = rng.normal(0, 1, (rows, 192)).astype(np.float32)
    assert relative_error(run(path, {"x": x}, "--isa", isa)["y"], x @ weights) < 1e-6
    assert relative_error(run(path, {"x": x}, "--solver", "reference")["y"], x @ weights) < 1e-6
    lines = snug("dump", path, "--shape", f"x={rows}x192").stdout.splitlines()
    assert int(next(line for line in lines if line.startswith("persistent")).split()[-2]) < 2.5 * weights.size


@pytest.mark.parametrize("product", ["matmul", "transposed", "pointwise", "wide", "batched_even"])
@pytest.mark.parametrize("isa", ISAS[:2])
def test_bf16_products_sum_in_f32(onnx_file, run, snug, rng, product, isa):
    more = {
        "wide": ("Conv<pads = [1, 0, 2, 1], strides = [2, 1]>", (2, 18, 9, 9), (20, 18, 3, 3), 0),
        "batched_even": ("MatMul", (3, 19, 34), (3, 34, 20), 2),
    }
    op, x_shape, w_shape, _ = (PRODUCTS | more)[product]
    x, w = (rng.normal(0, 1, shape).astype(ml_dtypes.bfloat16) for shape in (x_shape, w_shape))
    text = f"""g (float{list(x_shape)} x) => (float[] y) {{
        n = Cast<to = 16>(x)  a = Cast<to = 1>(n)  b = Cast<to = 1>(w)  p = {op}(a, b)  y = Relu(p) }}"""
    path = onnx_file(text, w=w)
    wanted = np.maximum(in_doubles(op, x.astype(float), w.astype(float)), 0)
    assert relative_error(run(path, {"x": x.astype(np.float32)}, "--isa", isa)["y"], wanted) < 1e-6
    is_native = isa == "avx512" and "avx512_bf16" in Path("/proc/cpuinfo").read_text() and "SNUG_ISA" not in os.environ
    assert not is_native or "by bf16_" in snug("dump", path, "--after", "operands").stdout


@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape"), [("MatMul", (2, 32770), (32770, 3)), ("Conv", (1, 670, 7, 8), (3, 670, 7, 7))]
)
def test_long_bf16_sums_lose_no_term_when_halved(onnx_file, run, rng, op, x_shape, w_shape):
    x, w = (rng.integers(1, 4, shape).astype(np.float32) for shape in (x_shape, w_shape))
    text = f"""g (float{list(x_shape)} x) => (float[] y) {{
        n = Cast<to = 16>(x)  a = Cast<to = 1>(n)  b = Cast<to = 1>(w)  y = {op}(a, b) }}"""
    y = run(onnx_file(text, w=w.astype(ml_dtypes.bfloat16)), {"x": x})["y"]
    np.testing.assert_array_equal(y, in_doubles(op, x.astype(float), w.astype(float)))


def test_blocks_narrower_than_a_vector_are_widened_ahead(onnx_file, run, rng):
    path, weights = narrow_product(onnx_file, rng, "int4", 1, 8, transposed=False)
    x = rng.normal(0, 1, (3, 192)).astype(np.float32)
    assert relative_error(run(path, {"x": x})["y"], x @ weights) < 1e-6


def test_bytes_are_concatenated_as_bytes(onnx_file, run, snug, rng):
    text = """g (uint8[2, 5, 40] a, uint8[2, 30, 40] b) => (uint8[] y) {
        c = DequantizeLinear(a, half)  d = DequantizeLinear(b, two, zero)
        e = Concat<axis = 1>(c, d)  t = Transpose<perm = [0, 2, 1]>(e)  y = QuantizeLinear(t, two, zero) }"""
    path = onnx_file(text, half=np.array(0.5, np.float32), two=np.array(2, np.float32), zero=np.array(9, np.uint8))
    a, b = levels(rng, (2, 5, 40), np.uint8), levels(rng, (2, 30, 40), np.uint8)
    wanted = np.concatenate([np.round(a / 4) + 9, b], axis=1).transpose(0, 2, 1)
    np.testing.assert_array_equal(run(path, {"a": a, "b": b})["y"], wanted)
    assert "f32 2x35x40" not in snug("dump", path, "--after", "operands").stdout


@pytest.mark.parametrize(
    ("rows", "ops"),
    [
        (3, "m = Mul(c, e)  y = Transpose(m)"),
        (1, "m = Mul(c, e)  y = QuantizeLinear(m, step)"),
        (1, "m = Max(c, e)  y = QuantizeLinear(m, step)"),
    ],
)
def test_bytes_meet_a_repeated_number(onnx_file, run, rng, rows, ops):
    kind = "uint8" if "Quantize" in ops else "float"
    text = f"g (uint8[{rows}, 4] x) => ({kind}[] y) {{ c = Cast<to = 1>(x)  e = Expand(number, shape)  {ops} }}"
    path = onnx_file(text, number=np.array(0.75, np.float32), shape=np.array([3, 4]), step=np.array(2, np.float32))
    inputs = {"x": levels(rng, (rows, 4), np.uint8)}
    np.testing.assert_array_equal(
        run(path, inputs)["y"], ReferenceEvaluator(str(path)).run(None, inputs)[0], strict=True
    )
