"""Reductions, rankings, running sums, pools and small products against NumPy, on each path that their solvers have."""

import numpy as np
import onnx
import pytest
from numpy.lib.stride_tricks import sliding_window_view

SHAPE = (3, 150, 5, 83)  # axes shorter than a vector, and longer than several with a remainder
AXES = range(len(SHAPE))


@pytest.fixture(params=[(), ("--isa", "baseline", "--threads", 3)], ids=["native", "baseline"])
def check(request, onnx_file, run, snug):
    """Takes {"Op(x, ...)": wanted}, and runs them as one graph. A tuple wants several results."""

    def call(cases, inputs, constants=None, tolerance=0):
        wanted, body = {}, ""
        for index, (text, results) in enumerate(cases.items()):
            own = {f"y{index}_{i}": y for i, y in enumerate(results if isinstance(results, tuple) else [results])}
            wanted |= own
            body += f"{', '.join(own)} = {text} "
        types = {
            k: onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype)) for k, x in inputs.items()
        }
        ports = ", ".join(f"{types[k].lower()}{list(x.shape)} {k}" for k, x in inputs.items())
        path = onnx_file(f"g ({ports}) => ({', '.join(wanted)}) {{ {body} }}", **(constants or {}))
        got = run(path, inputs, *request.param)
        for name, y in wanted.items():
            if tolerance:
                np.testing.assert_allclose(got[name], y, rtol=tolerance, atol=tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(got[name], y, err_msg=name)
        steps = snug("dump", path, "--after", "operands").stdout.splitlines()
        assert not [step for step in steps if "by reference" in step and " map" not in step]

    return call


def awkward(rng, dtype, shape=SHAPE):
    """Many ties and the type's extremes. Floats are small whole numbers otherwise, whose sums are exact."""
    x = rng.integers(-4, 5, shape).astype(dtype)
    is_float = np.issubdtype(dtype, np.floating)
    for odd in [np.nan, np.inf, -np.inf, -0.0] if is_float else [np.iinfo(dtype).min, np.iinfo(dtype).max]:
        x[rng.random(shape) < 0.002] = odd
        x[(*rng.integers(shape[:-1]), ...)] = odd
    return x


def numbered(prefix, values):
    return {f"{prefix}{value}": np.array([value]) for value in values}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i4", "i8"])
def test_reductions(check, rng, dtype):
    x = awkward(rng, dtype)
    signs = rng.choice([-1, 1], SHAPE).astype(dtype)
    cases = {}
    for axis in AXES:
        total = x.sum(axis, "f8" if dtype[0] == "f" else "i8", keepdims=True)
        cases[f"ReduceSum(x, a{axis})"] = total.astype(dtype)
        cases[f"ReduceMax(x, a{axis})"] = x.max(axis, keepdims=True)
        cases[f"ReduceMin(x, a{axis})"] = x.min(axis, keepdims=True)
        cases[f"ReduceProd(signs, a{axis})"] = signs.prod(axis, keepdims=True)
    check(cases, {"x": x, "signs": signs}, numbered("a", AXES))


@pytest.mark.parametrize("dtype", ["f2", "f4", "u1", "i4"])
def test_positions_of_extremes(check, rng, dtype):
    x = awkward(rng, dtype)
    cases = {f"ArgMax<axis={axis}>(x)": x.argmax(axis, keepdims=True) for axis in AXES}
    check(cases | {f"ArgMin<axis={axis}>(x)": x.argmin(axis, keepdims=True) for axis in AXES}, {"x": x})


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
def test_top_k(check, rng, dtype):
    x, counts, cases = awkward(rng, dtype), (1, 3, 5, 10, 11, 50, 83), {}
    for axis, k in ((axis, k) for axis in AXES for k in counts if k <= SHAPE[axis]):
        for largest, keys in enumerate([x, -x if dtype[0] == "f" else ~x]):
            best = np.argsort(keys, axis, kind="stable").take(range(k), axis)
            cases[f"TopK<axis={axis}, largest={largest}>(x, k{k})"] = (np.take_along_axis(x, best, axis), best)
    check(cases, {"x": x}, numbered("k", counts))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4", "i8"])
def test_running_sums(check, rng, dtype):
    x = awkward(rng, dtype)
    check(
        {f"CumSum(x, a{axis})": x.cumsum(axis, dtype) for axis in AXES}, {"x": x}, {f"a{i}": np.array(i) for i in AXES}
    )


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
@pytest.mark.parametrize(
    ("left", "right"),
    [("7,5,3,3", "7,5,3,3"), ("4,1,5,2", "3,2,7"), ("101,9", "9,77"), ("2,37,83", "83,1"), ("9,1,83", "9,83,1")],
)
def test_products(check, rng, dtype, left, right):
    a, b = (rng.integers(-9, 9, [int(n) for n in text.split(",")]).astype(dtype) for text in (left, right))
    a.flat[3] = np.inf if dtype[0] == "f" else np.iinfo(dtype).max
    check({"MatMul(a, b)": a @ b}, {"a": a, "b": b})


@pytest.mark.parametrize("axis", AXES)
def test_sums_of_products(onnx_file, run, snug, rng, axis):
    x, z = (rng.integers(-9, 9, shape).astype("f") for shape in (SHAPE, (150, 1, 83)))
    text = f"g (float{list(SHAPE)} x, float[150, 1, 83] z) => (y) {{ p = Mul(z, x) y = ReduceSum(p, axes) }}"
    path = onnx_file(text, axes=np.array([axis]))
    np.testing.assert_array_equal(run(path, {"x": x, "z": z})["y"], (x * z).sum(axis, keepdims=True))
    assert "map" not in snug("dump", path, "--after", "operands").stdout


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_max_pools(check, rng, dtype):
    x, cases = awkward(rng, dtype, (2, 83, 9, 23)), {}
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    for size, stride in (3, 1), (3, 2), (2, 2), (3, 3):
        text = f"MaxPool<kernel_shape=[{size}, {size}], strides=[{stride}, {stride}], pads=[1, 1, 1, 1]>(x)"
        cases[text] = sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride].max((4, 5))
    check(cases, {"x": x})


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("length", [1, 3, 16])
def test_short_softmax(check, rng, length):
    x = awkward(rng, "f4", (300, length)) * np.float32(7)
    centred = x.astype("f8") - x.max(1, keepdims=True)
    logarithms = centred - np.log(np.exp(centred).sum(1, keepdims=True))
    check({"Softmax(x)": np.exp(logarithms), "LogSoftmax(x)": logarithms}, {"x": x}, tolerance=1e-6)


def test_a_pool_of_a_map_whose_channels_lie_apart(check, rng):
    x = rng.normal(size=(2, 19, 9, 11)).astype("f4")
    squares = sliding_window_view(x.astype("f8") ** 2, (3, 2), (2, 3))
    check({"LpPool<kernel_shape=[3, 2]>(x)": np.sqrt(squares.sum((4, 5)))}, {"x": x}, tolerance=1e-6)
