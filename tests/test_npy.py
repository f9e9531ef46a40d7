"""Tensors in and out as .npy files, against NumPy itself."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

VALUES = np.arange(6).reshape(2, 3)


@pytest.fixture
def identity(onnx_file):
    return lambda declared="float[2, 3]": onnx_file(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "dtype", ["<f4", ">f4", "<f8", ">f8", ">f2", "i1", ">i2", "<i4", ">i8", "u1", "<u2", ">u4", "<u8", "?"]
)
def test_any_type_byte_order_and_layout_is_converted(run, identity, dtype, order):
    x = np.array(VALUES if "u" in dtype else VALUES - 2, dtype, order=order)
    assert_array_equal(run(identity(), {"x": x})["y"], x.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    "declared, given, written",
    [
        ("float16[2, 3]", np.float32, np.float16),
        ("bfloat16[2, 3]", ml_dtypes.bfloat16, np.float32),
        ("float8e5m2[2, 3]", ml_dtypes.float8_e5m2, np.float32),
        ("int4[2, 3]", np.int64, np.int8),
        ("uint4[2, 3]", ml_dtypes.uint4, np.uint8),
        ("int64[2, 3]", np.float64, np.int64),
        ("bool[2, 3]", np.int32, np.bool_),
    ],
)
def test_outputs_have_the_nearest_numpy_type(run, identity, declared, given, written):
    assert_array_equal(run(identity(declared), {"x": VALUES.astype(given)})["y"], VALUES.astype(written), strict=True)


@pytest.mark.parametrize("declared, shape", [("float", ()), ("float[1]", (1,)), ("float[0, 3]", (0, 3))])
def test_scalars_and_empty_arrays(run, identity, declared, shape):
    x = np.full(shape, 7, np.float32)
    assert_array_equal(run(identity(declared), {"x": x})["y"], x, strict=True)


@pytest.mark.parametrize("version", [(2, 0), (3, 0)])
def test_later_versions_of_the_format(snug, identity, tmp_path, version):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, VALUES, version)
    assert "max 5," in snug("run", identity(), "--input", "x=x.npy").stdout


@pytest.mark.parametrize(
    "array, size, cause",
    [
        (VALUES.T, None, "shape 3x2, but input 'x' has shape 2x3"),
        (VALUES, -1, "truncated"),
        (VALUES, 40, "truncated"),
        (VALUES, 0, "not a .npy file"),
        (VALUES.astype(np.complex64), None, "c8"),
        (VALUES.astype(object), None, "not plain numbers"),
        (VALUES.astype("i4,i4"), None, "not plain numbers"),
        (VALUES.astype(ml_dtypes.bfloat16), None, "bare bytes"),
    ],
)
def test_wrong_files(snug, identity, tmp_path, array, size, cause):
    path = tmp_path / "x.npy"
    np.save(path, array)
    path.write_bytes(path.read_bytes()[:size])
    message = snug("run", identity(), "--input", "x=x.npy", status=1).stderr
    assert "x.npy" in message and cause in message
