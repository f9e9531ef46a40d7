"""Ops that move data, on sizes that fill whole vectors and leave parts of some, for each instruction set."""

import numpy as np
import onnx
import onnxruntime
import pytest

NAMES = {"u1": "uint8", "f2": "float16", "f4": "float", "i4": "int32", "i8": "int64", "f8": "double"}
IMAGE = (2, 5, 19, 45)


@pytest.fixture(params=["avx512", "avx2", "baseline"])
def compute(request, run, onnx_file):
    """Runs a graph's body on the given inputs, and returns y with the path of the model."""

    def call(body, inputs, **constants):
        ports = ", ".join(f"{NAMES[x.dtype.str[1:]]}{list(x.shape)} {name}" for name, x in inputs.items())
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g ({ports}) => (y) {{{body}}}')
        path = onnx_file(model, **{name: np.array(value) for name, value in constants.items()})
        return run(path, inputs, "--isa", request.param)["y"], path

    return call


@pytest.fixture
def check(compute):
    def call(body, inputs, **constants):
        y, path = compute(body, inputs, **constants)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        (wanted,) = onnxruntime.InferenceSession(path, options).run(None, inputs)
        np.testing.assert_allclose(y, wanted, rtol=1e-5, atol=5e-5, strict=True)

    return call


def numbers(rng, shape, dtype="f4"):
    return (rng.normal(size=shape) if dtype[0] == "f" else rng.integers(256, size=shape)).astype(dtype)


@pytest.mark.parametrize("scale", [2.5, 0.75, 0.25])
@pytest.mark.parametrize("mode", ['"nearest"', '"linear"', '"cubic"', '"linear", antialias=1'])
@pytest.mark.parametrize("source", ["Identity", "MaxPool<kernel_shape=[2, 2]>"], ids=["planes", "channels-last"])
def test_resize(check, rng, source, mode, scale):
    body = f"s = {source}(x) y = Resize<mode={mode}>(s, , scales)"
    check(body, {"x": numbers(rng, IMAGE)}, scales=np.float32([1, 1, scale, scale]))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_chain_passes_through_a_resize(run, onnx_file, rng, mode):
    body = f'a = Conv(x, w) b = Resize<mode="{mode}">(a, , scales) y = Conv(b, v)'
    arrays = {
        "w": numbers(rng, (16, 2, 3, 3)),
        "v": numbers(rng, (2, 16, 3, 3)),
        "scales": np.float32([1, 1, 1.5, 2.5]),
    }
    path = onnx_file(f"g (float[1, 2, 202, 42] x) => (float[] y) {{{body}}}", **arrays)
    inputs = {"x": numbers(rng, (1, 2, 202, 42))}
    half_of_a = 200 * 40 * 16 * 4 // 2
    chained = run(path, inputs, "--threads", 1, "--exact", "--arena-limit", half_of_a)["y"]
    np.testing.assert_allclose(chained, run(path, inputs, "--no-chains", "--exact")["y"], atol=1e-3)


def test_nearest_pixels_of_many_channels(check, rng):
    check("y = Resize(x, , scales)", {"x": numbers(rng, (2, 19, 9, 11))}, scales=np.float32([1, 1, 2.5, 0.75]))


def test_an_infinity_reaches_only_the_pixels_that_read_it(compute):
    x = np.zeros((1, 9, 1, 40), "f4")
    x[..., 20] = np.inf
    y, _ = compute('y = Resize<mode="linear">(x, , scales)', {"x": x}, scales=np.float32([1, 1, 1, 2]))
    wanted = np.zeros((1, 9, 1, 80), "f4")
    wanted[..., 39:43] = np.inf
    np.testing.assert_array_equal(y, wanted)


@pytest.mark.parametrize("outside", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(check, rng, mode, outside):
    x, grid = numbers(rng, IMAGE), rng.uniform(-1, 1, (2, 7, 9, 2)).astype("f4") * (1 if mode == "cubic" else 1.3)
    body = f'y = GridSample<mode="{mode}", padding_mode="{outside}">(x, grid)'
    check(body, {"x": x, "grid": grid})
    check(body, {"x": x}, grid=grid)


def test_samples_outside_the_image_do_not_read_its_border(compute):
    inputs = {"x": np.full((1, 1, 3, 3), np.inf, "f4"), "grid": np.float32([[[[3, 0], [0.1, 0.1], [0, -3]]]])}
    np.testing.assert_array_equal(compute("y = GridSample(x, grid)", inputs)[0].ravel(), [0, np.inf, 0])


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
def test_elements_of_every_size(compute, rng, dtype):
    x = numbers(rng, (131, 77), dtype)
    places = np.argsort(rng.random(x.shape), 1)[:, :50].astype("i4") - 30
    updates, scattered = numbers(rng, places.shape, dtype), x.copy()
    np.put_along_axis(scattered, places, updates, 1)
    for body, inputs, wanted in [
        ("y = Transpose(x)", {}, x.T),
        ("y = Gather(x, i)", {"i": places[0]}, x[places[0]]),
        ("y = Gather<axis=1>(x, i)", {"i": places[0]}, x[:, places[0]]),
        ("y = GatherElements<axis=1>(x, i)", {"i": places.astype("i8")}, np.take_along_axis(x, places, 1)),
        ("y = ScatterElements<axis=1>(x, i, u)", {"i": places, "u": updates}, scattered),
    ]:
        np.testing.assert_array_equal(compute(body, {"x": x} | inputs)[0], wanted, body, strict=True)


@pytest.mark.parametrize(
    ("fold", "dtype"), [("add", "i4"), ("add", "i8"), ("add", "f4"), ("mul", "f4"), ("max", "f4"), ("min", "f4")]
)
def test_scatters_that_fold(check, rng, fold, dtype):
    inputs = {"x": numbers(rng, (9, 37), dtype), "u": numbers(rng, (12, 37), dtype)}
    check(f'y = ScatterElements<reduction="{fold}">(x, i, u)', inputs | {"i": rng.integers(-9, 9, (12, 37))})
    check(f'y = ScatterND<reduction="{fold}">(x, i, u)', inputs | {"i": rng.integers(-9, 9, (12, 1))})


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_one_hot_ignores_classes_that_do_not_exist(compute, dtype):
    classes = np.array([0, 69, 70, -1, -70, -71, 2**40])
    y, _ = compute("y = OneHot(i, depth, v)", {"i": classes, "v": np.array([3, 5], dtype)}, depth=70)
    np.testing.assert_array_equal(y, np.where(np.c_[[0, 69, -1, 69, 0, -1, -1]] == np.arange(70), 5, 3))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_blocks_of_pixels(check, rng, size):
    check(f"y = SpaceToDepth<blocksize={size}>(x)", {"x": numbers(rng, (2, 3, 12, 60))})
    check(f"y = DepthToSpace<blocksize={size}>(x)", {"x": numbers(rng, (2, 2 * size * size, 5, 21))})


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("Gather(x, i)", (20,)),
        ("Gather<axis=1>(x, i)", (20,)),
        ("GatherND(x, i)", (10, 2)),
        ("GatherND(x, i)", (20, 1)),
    ],
)
@pytest.mark.parametrize("bad", [30, -31, 2**32])
def test_a_bad_index_fails_the_run(compute, rng, body, shape, bad):
    indices = rng.integers(30, size=shape)
    indices.flat[-1] = bad
    with pytest.raises(AssertionError, match="out of range"):
        compute(f"y = {body}", {"x": numbers(rng, (30, 30)), "i": indices})
