"""The CUDA back end: on the GPU if there is one, and otherwise on the emulator, with fewer and smaller cases.
$SNUG_CUDA_CASES multiplies their number."""

import ctypes.util
import json
import math
import os
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from conftest import IS_SANITIZED, TOOL
from test_conv import random_descriptor, solve

EMULATOR = TOOL.parent.parent / "tests/emulator"
HAS_GPU = Path("/dev/nvidiactl").exists() and ctypes.util.find_library("cuda")
CASES = int(os.environ.get("SNUG_CUDA_CASES", "1"))
TILES = [0, 3] if IS_SANITIZED else range(8)  # the sanitizers see only the host's code
TYPES = ["f32", "f16", "bf16", "tf32", "u8:s8:s32", "s8:u8:s8"]

pytestmark = pytest.mark.skipif(not (EMULATOR / "libcuda.so.1").exists(), reason="built without CUDA")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")


@pytest.fixture(autouse=True)
def device(monkeypatch, tmp_path_factory):
    """With two processors, small problems get the tiles and splits of large ones."""
    monkeypatch.delenv("SNUG_TUNING_DB", raising=False)
    monkeypatch.setenv("SNUG_KERNEL_CACHE", str(tmp_path_factory.getbasetemp() / "kernels"))
    if not HAS_GPU:
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{EMULATOR}:{EMULATOR / 'compiler'}")
        monkeypatch.setenv("EMULATED_SMS", "2")


def type_flags(types):
    return ["--dt=f32", "--tf32"] if types == "tf32" else [f"--dt={types}"]


def layout_flags(rng):
    tags = [rng.choice(["abx", "axb"]) for _ in range(3)] if rng.random() < 0.3 else [rng.choice(["abx", "axb"])] * 3
    return [f"--{name}={tag}" for name, tag in zip(("stag", "wtag", "dtag"), tags, strict=True)]


def aligned_descriptor(rng):
    """Channels that allow wide copies, and enough depth to go round the ring of stages."""
    channels = [8, 24, 64, 72, 136] + [256, 320] * bool(HAS_GPU)
    side, kernel, stride = rng.randint(3, 20 if HAS_GPU else 9), rng.choice([1, 3, 3]), rng.choice([1, 1, 2])
    sizes = f"mb{rng.choice([1, 2, 5])}ic{rng.choice(channels)}oc{rng.choice(channels)}"
    return f"{sizes}_ih{side}oh{(side - 1) // stride + 1}kh{kernel}sh{stride}ph{kernel // 2}"


def size_of(descriptor):
    """About the multiply-adds, with the channels that a tile pads a group to."""
    size = {key: int(value) for key, value in re.findall(r"([a-z]+)(\d+)", descriptor)}
    groups, square = size.get("g", 1), 1 if "iw" in size else 2
    image = math.prod(value for key, value in size.items() if re.fullmatch("[ik][dhw]", key)) ** square
    return size["mb"] * image * size["ic"] * max(size["oc"] / groups, 32)


def solve_random(snug, solver, seed, types, *flags):
    """The tool fails if a result differs from the float64 reference. Returns how many cases the solver took."""
    rng = random.Random(f"{solver} {seed} {types}")
    make = rng.choice([random_descriptor, aligned_descriptor])
    descriptor = next(text for text in iter(lambda: make(rng), None) if HAS_GPU or size_of(text) < 8e6)
    flags += ("-F", rng.choice([1, 2, 4]), "-b", rng.randint(0, 1), *["--variable-weights"] * rng.randint(0, 1))
    results = solve(
        snug, "--device", "cuda", "--solver", solver, *type_flags(types), *layout_flags(rng), *flags, descriptor
    )
    return sum("error" in row for result in results for row in result["solvers"])


@pytest.mark.parametrize("isa", ["sm_90", "sm_80"])
@pytest.mark.parametrize("tile", TILES)
def test_tensor_cores_match_the_reference(snug, tile, isa):
    cases = [(solver, seed) for solver in ("tensor_conv", "transposing_conv") for seed in range(CASES)]
    types = [TYPES[(tile + at + 3 * (isa == "sm_80")) % len(TYPES)] for at in range(len(cases))]
    for (solver, seed), kind in zip(cases, types, strict=True):
        solve_random(snug, f"{solver}:{tile}", (seed, isa), kind, "--isa", isa)
    # The large tiles decline much, but all take this.
    flags = "--device", "cuda", "--solver", f"transposing_conv:{tile}", "--isa", isa, "--dt=f16", "-F", 2 + tile % 2 * 2
    assert "error" in solve(snug, *flags, "mb2ic72oc40_ih7kh3ph1")[0]["solvers"][0]


@pytest.mark.parametrize("types", TYPES)
def test_plain_cores_match_the_reference(snug, types):
    assert all(solve_random(snug, "cuda_conv", seed, types) for seed in range((1 if IS_SANITIZED else 2) * CASES))


@needs_gpu
@pytest.mark.parametrize("types", TYPES[:4])
def test_cudnn_matches_the_reference(snug, types):
    assert sum(solve_random(snug, f"cudnn:{seed % 3}", seed, types) for seed in range(6 * CASES))


def test_split_sums_with_odd_f16_parts(snug):
    """The workspace's parts have odd element counts, and the f32 sums follow them."""
    problem = "--dt=f16", "-F", 4, "mb7ic3oc5_ih15oh15kh3ph1"
    for flags in ([], ["--atomics"]):
        (row,) = solve(snug, "--device", "cuda", "--solver", "transposing_conv:3", *flags, *problem)[0]["solvers"]
        parts = [7 * 225 * 3 * 2, 7 * 225 * 5 * 2, 135 * 4]
        assert row["workspace_bytes"] >= sum(-(-size // 256) * 256 for size in parts) and row["error"] < 2**-10


def test_random_graphs(tmp_path):
    settings = {"SNUG_RANDOM_ON_GPU": "1", "SNUG_RANDOM_COUNT": str(CASES * (8 if IS_SANITIZED else 25))}
    subprocess.run([EMULATOR.parent / "test_random"], cwd=tmp_path, env=os.environ | settings, check=True)


MATMUL = """g ({t}[{a}] a, {t}[{b}] b, {t}[{n}] bias, {t}[{y}] z) => ({t}[{y}] y) {{
    p = MatMul(a, b) q = Add(p, bias) r = Add(q, z) y = Relu(r) }}"""


@pytest.mark.parametrize("solver", ["cuda_matmul", "tensor_matmul", pytest.param("cublaslt", marks=needs_gpu)])
@pytest.mark.parametrize(("t", "dtype", "tolerance"), [("float", np.float32, 1e-5), ("float16", np.float16, 2e-3)])
@pytest.mark.parametrize(("a", "b"), [((2, 40, 72), (72, 24)), ((3, 7, 33), (3, 33, 5))])
def test_matmuls_with_epilogues(run, snug, onnx_file, rng, solver, t, dtype, tolerance, a, b):
    shapes = {"a": a, "b": b, "bias": b[-1:], "z": (*a[:-1], b[-1])}
    x = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    x["a"][0, 1, 2] = np.nan
    text = {name: ",".join(map(str, shapes[key])) for name, key in zip("abny", shapes, strict=True)}
    model, flags = onnx_file(MATMUL.format(t=t, **text)), ("--device", "cuda", "--solver", solver)
    assert solver in snug("dump", model, *flags).stdout
    want = np.maximum(x["a"].astype(float) @ x["b"] + x["bias"] + x["z"], 0)
    np.testing.assert_allclose(run(model, x, *flags)["y"], want, atol=tolerance * np.nanmax(want))


@pytest.mark.parametrize("solver", ["cuda_conv", "tensor_conv", pytest.param("cudnn", marks=needs_gpu)])
@pytest.mark.parametrize(("t", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_infinity_and_nan_land_where_they_belong(run, snug, onnx_file, rng, solver, t, dtype):
    x, w = rng.integers(-3, 4, (1, 64, 6, 8)).astype(dtype), rng.integers(-2, 3, (64, 64, 1, 1)).astype(dtype)
    x[0, 3, 1, 1], x[0, 5, 2, 2], bias = np.inf, np.nan, np.arange(64, dtype=dtype)
    model = onnx_file(f"g ({t}[1,64,6,8] x) => ({t}[1,64,6,8] y) {{ p = Conv(x, w, b) y = Relu(p) }}", w=w, b=bias)
    may_decline = (solver, t) == ("cudnn", "float16")  # it offers no engine for that with a bias
    assert may_decline or solver in snug("dump", model, "--device", "cuda", "--solver", solver).stdout
    with np.errstate(invalid="ignore"):
        want = np.maximum((x[:, None].astype(float) * w).sum(2) + bias[:, None, None], 0)
    np.testing.assert_allclose(run(model, {"x": x}, "--device", "cuda", "--solver", solver)["y"], want, atol=1e-6)


LINES = """g (float[3,301] x, int64[3,50] at, float[3,50] u) => (float[3,301] sums, float[3,9] top, int64[3,9] places,
        float[3,301] added, float[3,50] picked, float[3,301] soft, int64[3,1] best) {
    one = Constant<value = int64 {1}>() nine = Constant<value = int64[1] {9}>()
    sums = CumSum(x, one) top, places = TopK(x, nine) added = ScatterElements<axis = 1, reduction = "add">(x, at, u)
    picked = GatherElements<axis = 1>(x, at) soft = LogSoftmax(x) best = ArgMax<axis = 1>(x) }"""


def test_steps_on_lines(run, snug, onnx_file, rng, tmp_path):
    x = {"x": rng.integers(0, 99, (3, 301)), "at": rng.integers(-9, 9, (3, 50)), "u": rng.normal(size=(3, 50))}
    got, want = (run(onnx_file(LINES), x, "--device", device) for device in ("cuda", "cpu"))
    for name, values in want.items():
        np.testing.assert_allclose(got[name], values, rtol=1e-5, atol=1e-5, err_msg=name)
    np.save(tmp_path / "wild.npy", x["at"] + 300)
    assert "out of range" in snug("run", "model.onnx", "--input", "at=wild.npy", "--device", "cuda", status=1).stderr


def test_indices_beyond_32_bits(snug):
    for solver in ("cuda_conv", "tensor_conv:3"):
        problem = "mb2ic8oc8_ih5oh5kh3dh999999999ph1000000000_iw4kw1"
        results = solve(snug, "--device", "cuda", "--solver", solver, "-F", 0, problem)
        assert all("error" in result["solvers"][0] for result in results)


@needs_gpu
def test_long_rows_and_five_billion_terms(run, onnx_file, rng):
    text = """g (float[2,400000] x, float[50000,1] v) => (float[2,400000] y, float[2,400000] soft, float[1,1] total) {
        y = LayerNormalization(x, one) soft = Softmax(x) wide = Expand(v, shape) total = ReduceSum(wide) }"""
    x, v = (rng.normal(100, 1, shape).astype(np.float32).astype(float) for shape in [(2, 400000), (50000, 1)])
    model = onnx_file(text, one=np.ones(400000, np.float32), shape=np.array([50000, 100000]))
    got = run(model, {"x": x, "v": v}, "--device", "cuda")
    np.testing.assert_allclose(got["y"], (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(got["soft"], np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(got["total"], v.sum() * 100000, rtol=1e-5)


CONV = "g (float[1,8,6,6] x) => (float[1,8,6,6] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"


def test_commands_take_the_device(run, snug, onnx_file, rng, tmp_path):
    model, x = onnx_file(CONV, w=rng.normal(size=(8, 8, 3, 3)).astype(np.float32)), {"x": rng.normal(size=(1, 8, 6, 6))}
    report = json.loads(snug("bench", model, "--device", "cuda", "--exact", "--json", "--profile").stdout)
    assert report["median_ms"] > 0 and "cuda_conv" in [step["solver"] for step in report["steps"]]
    assert "cuda_conv" in snug("tune", model, "--device", "cuda", "--exact").stdout
    (problem,) = json.loads((tmp_path / "cache/snug/tuning-v1.json").read_text())["problems"]
    assert ", sm_" in problem
    snug("compile", model, "--device", "cuda", "-o", "saved.snug")
    on_gpu, on_cpu = (run("saved.snug", x, "--device", device)["y"] for device in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4)


def test_a_damaged_kernel_cache_is_mended(snug, onnx_file, tmp_path):
    arguments = "run", onnx_file("g (float[5] x) => (float[5] y) { y = Exp(x) }"), "--device", "cuda", "--verify"
    snug(*arguments, env={"SNUG_KERNEL_CACHE": "kernels"})
    (binary,) = (tmp_path / "kernels").iterdir()
    binary.write_bytes(binary.read_bytes()[:100])
    snug(*arguments, env={"SNUG_KERNEL_CACHE": "kernels"})
    assert binary.stat().st_size > 100
    snug(*arguments, env={"SNUG_KERNEL_CACHE": "model.onnx/kernels"})


@pytest.mark.skipif(IS_SANITIZED, reason="NVRTC is slow under the sanitizers")
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles_with_nvrtc(snug, onnx_file, tmp_path, architecture):
    """The emulator's driver loads these, but cannot run them."""
    env = {"LD_LIBRARY_PATH": str(EMULATOR), "EMULATED_SM": architecture, "SNUG_KERNEL_CACHE": "kernels"}
    resize = 'g (float[1,2,4,4] x) => (float[1,2,8,8] y) { y = Resize<mode = "linear">(x, , s) }'
    for model in (onnx_file(LINES), onnx_file(resize, "resize.onnx", s=np.float32([1, 1, 2, 2]))):
        snug("run", model, "--device", "cuda", env=env)
    for tile, types in enumerate([*TYPES, "f16", "f16"]):
        layouts = [f"--{tensor}tag={'axb' if tile % 2 else 'abx'}" for tensor in "swd"]
        flags = "--solver", f"tensor_conv:{tile}", "-F", 4 if tile == 1 else 2, "-V", 0, *type_flags(types), *layouts
        assert "ms" in solve(snug, "--device", "cuda", *flags, "mb8ic64oc64_ih8kh3ph1", env=env)[0]["solvers"][0]
    assert len(list((tmp_path / "kernels").iterdir())) > 16


def test_an_old_gpu_is_refused(snug, onnx_file):
    env = {"LD_LIBRARY_PATH": str(EMULATOR), "EMULATED_SM": "75"}
    model = onnx_file("g (float[5] x) => (float[5] y) { y = Exp(x) }")
    assert "needs sm_80" in snug("run", model, "--device", "cuda", env=env, status=1).stderr


def test_exact_overrules_tf32_and_the_largest_floats_split(run, onnx_file, rng):
    a, b = rng.normal(size=(16, 64)).astype(np.float32), rng.uniform(0.1, 0.9, (64, 32)).astype(np.float32)
    a[3, 5] = np.finfo(np.float32).min
    model = onnx_file("g (float[16,64] a) => (float[16,32] y) { y = MatMul(a, b) }", b=b)
    for flags in ([], ["--exact", "--tf32"]):
        y = run(model, {"a": a}, "--device", "cuda", "--solver", "tensor_matmul", *flags)["y"]
        np.testing.assert_allclose(y, a.astype(float) @ b, rtol=1e-5, atol=1e-5)


def test_casts_round_once(run, onnx_file):
    x = np.array([1 + 2**-11 + 2**-30, -1 - 3 * 2**-11 + 2**-30, 1e300, 1e-300, np.nan, 0.5])
    model = onnx_file("g (double[6] x) => (float16[6] y) { y = Cast<to = 10>(x) }")
    want = [1 + 2**-10, -1 - 2**-10, np.inf, 0, np.nan, 0.5]
    np.testing.assert_array_equal(run(model, {"x": x}, "--device", "cuda")["y"], want)
