"""The ONNX reader: where values are kept, functions, branches, and files that are wrong."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

ADD = "g (float[4] x) => (float[4] y) { y = Add(x, w) }"
X = np.float32([1, -2, 3, -4])
W = np.float32([10, 20, 30, 40])


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    "dtype",
    [np.float32, np.float16, np.int8, np.uint8, np.int32, np.int64, np.bool_]
    + [np.float64, np.int16, np.uint16, np.uint32]
    + [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4, ml_dtypes.uint4],
)
def test_constants_of_every_type(run, onnx_file, dtype, raw):
    w = np.array([0, 1, 7, 3, 2 if "uint" in dtype.__name__ else -6]).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(w.dtype)
    tensor = w if raw else helper.make_tensor("w", code, [5], w)
    model = onnx_file("g (float x) => (float[5] y) { c = Cast<to = 1>(w) y = Mul(x, c) }", w=tensor)
    assert_array_equal(run(model, {"x": np.float32(2)})["y"], 2 * w.astype(np.float32))


def test_an_initializer_that_is_also_an_input_is_a_constant(run, onnx_file):
    model = onnx_file("g (float[4] w, float[4] x) => (float[4] y) { y = Add(x, w) }", w=W)
    assert_array_equal(run(model, {"x": X})["y"], X + W)
    assert_array_equal(run(model, {"x": X, "w": -W})["y"], X - W)


def test_an_input_may_decide_a_shape(run, onnx_file):
    model = onnx_file("g (float[4] x, int64[N] shape) => (float[] y) { y = Reshape(x, shape) }")
    assert_array_equal(run(model, {"x": X, "shape": np.array([2, -1])})["y"], X.reshape(2, 2))


def test_symbolic_extents(snug, run, onnx_file):
    model = onnx_file("g (float[N, 2] a, float[N, 2] b) => (float[N, 2] y) { y = Add(a, b) }")
    assert run(model, {"a": np.ones((5, 2))})["y"].shape == (5, 2)
    assert "3x2" in snug("run", model, "--shape", "b=3x2").stdout
    assert "'N'" in snug("run", model, status=1).stderr


def test_local_functions_with_attributes_and_nesting(run, onnx_file):
    model = onnx_file("""
        g (float[4] x) => (float[4] y, float[4] z) { t = local.Twice<slope = 0.5>(x) y = Neg(t) z = local.Twice(x) }
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Twice <slope> (x) => (y) { t = local.Leak<a: float = @slope>(x) y = local.Leak<a: float = @slope>(t) }
        <domain: "local", opset_import: ["" : 21]>
        Leak <a: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @a>(x) }
    """)
    outputs = run(model, {"x": X})
    assert_array_equal(outputs["y"], -np.where(X < 0, X / 4, X))
    assert_array_equal(outputs["z"], np.where(X < 0, X / 16, X))


@pytest.mark.parametrize("condition", [False, True])
def test_branches_may_use_the_same_names(run, onnx_file, condition):
    text = """g (float[4] x) => (float[4] y) {
        y = If<then_branch = a () => (float[4] t) { t = Neg(x) }, else_branch = b () => (float[4] t) { t = Abs(x) }>(c)
    }"""
    assert_array_equal(run(onnx_file(text, c=np.array(condition)), {"x": X})["y"], -X if condition else abs(X))


def external(location, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[4], data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def test_external_data_at_any_offset(run, onnx_file, tmp_path):
    model = onnx_file(ADD, "m/model.onnx", w=external("data/w.bin", offset=3, length=16))
    (tmp_path / "m/data").mkdir()
    (tmp_path / "m/data/w.bin").write_bytes(b"abc" + W.tobytes() + b"more")
    assert_array_equal(run(model, {"x": X})["y"], X + W)


def test_external_data_in_a_hugging_face_cache(run, onnx_file, tmp_path):
    onnx_file(ADD, "blobs/1234", w=external("model.onnx_data"))
    W.tofile(tmp_path / "blobs/5678")
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../blobs/1234")
    (snapshot / "model.onnx_data").symlink_to("../../blobs/5678")
    assert_array_equal(run(snapshot / "model.onnx", {"x": X})["y"], X + W)


@pytest.mark.parametrize(
    "location, entries, cause",
    [
        ("../m2/w.bin", {}, "outside"),
        ("{root}/m2/w.bin", {}, "outside"),
        ("link.bin", {}, "outside"),
        ("folder/w.bin", {}, "outside"),
        ("pipe", {}, "not a regular file"),
        ("missing.bin", {}, "No such file"),
        ("w.bin", {"offset": -1}, "do not fit"),
        ("w.bin", {"offset": 4}, "do not fit"),
        ("w.bin", {"offset": "x"}, "do not fit"),
        ("w.bin", {"length": 2**60}, "do not fit"),
        ("w.bin", {"offset": 2**63 - 1, "length": 2**63 - 1}, "do not fit"),
        ("w.bin", {"length": 8}, "need 16"),
    ],
)
def test_external_data_that_is_refused(snug, onnx_file, tmp_path, location, entries, cause):
    model = onnx_file(ADD, "m/model.onnx", w=external(location.format(root=tmp_path), **entries))
    (tmp_path / "m2").mkdir()
    W.tofile(tmp_path / "m2/w.bin")
    W.tofile(tmp_path / "m/w.bin")
    (tmp_path / "m/link.bin").symlink_to("../m2/w.bin")
    (tmp_path / "m/folder").symlink_to("../m2")
    os.mkfifo(tmp_path / "m/pipe")
    assert cause in snug("run", model, status=1).stderr


RECURSIVE = 'y = local.F(x) } <domain: "local", opset_import: ["local" : 1]> F (x) => (y) { y = local.F(x)'


@pytest.mark.parametrize(
    "body, causes",
    [
        ("y = Relu(ghost)", ["'ghost'"]),
        ("y = Relu(x) y = Neg(x)", ["'y'", "twice"]),
        ("a = Add(x, y) y = Relu(a)", ["cycle"]),
        ("a = Frobnicate(x) y = local.Twiddle(a)", ["Frobnicate", "local.Twiddle"]),
        ("c = Constant<value = float[3] {1, 2, 3}>() y = Add(x, c)", ["Add", "4", "3"]),
        ("c = Constant<value = int64[1] {1}>() y = Add(x, c)", ["Add", "f32", "s64"]),
        ('c = Constant<value = string[1] {"a"}>() y = Add(x, c)', ["string"]),
        (RECURSIVE, ["64 deep"]),
    ],
)
def test_wrong_graphs(snug, onnx_file, body, causes):
    message = snug("run", onnx_file(f"g (float[4] x) => (float[4] y) {{ {body} }}"), status=1).stderr
    assert all(cause in message for cause in ["model.onnx", *causes]), message


@pytest.mark.parametrize(
    "dims, cause", [([5], "need 20"), ([-4], "negative"), ([2**62, 4], "overflow"), ([1] * 13, "axes")]
)
def test_wrong_extents(snug, onnx_file, dims, cause):
    w = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, raw_data=W.tobytes())
    assert cause in snug("run", onnx_file(ADD, w=w), status=1).stderr


def test_branches_nested_too_deeply(snug, tmp_path):
    def field(number, value):
        size, length = len(value), b""
        while size > 127:
            size, length = size >> 7, length + bytes([size & 127 | 128])
        return bytes([number << 3 | 2]) + length + bytes([size]) + value

    graph = b""
    for _ in range(3000):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    (tmp_path / "deep.onnx").write_bytes(field(7, graph) + field(8, b""))
    assert "64 deep" in snug("run", "deep.onnx", status=1).stderr


def test_damaged_files_never_crash(snug, onnx_file, rng):
    model = onnx.load(onnx_file("g (float[4] x) => (float[4] y) { t = Elu<alpha = 2.0>(x) y = Add(t, w) }", w=W))
    del model.opset_import[1:]
    path = onnx_file(model)
    whole = path.read_bytes()
    for size in range(0, len(whole), 3):
        path.write_bytes(whole[:size])
        assert "model.onnx" in snug("run", path, status=1).stderr
    for at in rng.integers(len(whole), size=60):
        path.write_bytes(whole[:at] + rng.bytes(1) + whole[at + 1 :])
        assert snug("run", path, status=None).returncode in (0, 1)
