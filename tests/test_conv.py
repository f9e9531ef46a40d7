"""snug conv, and through it every convolution solver alone: the tool runs each from NaN and compares it with the
float64 reference, which test_reference.c and the tests of the ops check in their turn."""

import json
import random

import pytest

KERNELS = [(3, 3), (3, 3), (1, 1), (5, 5), (1, 7), (7, 1), (1, 3), None, None, None]


def solve(snug, *arguments, command="conv", **options):
    process = snug(command, "--json", "-i", 0, *arguments, **options)
    return [json.loads(line) for line in process.stdout.splitlines()]


def ran(results):
    return {(r["direction"], s["solver"]) for r in results for s in r["solvers"] if "declined" not in s}


def random_descriptor(rng):
    kernel = rng.choice(KERNELS)
    axes = rng.choice(["w", "hw", "hw", "dhw"])
    groups = rng.choice([1, 1, 1, 2, 3, 19])
    channels = [1, 1, 2, 3, 4, 8] if groups > 3 else [1, 2, 3, 7, 16, 17, 33, 70]
    text = f"mb{rng.choice([1, 2, 3])}g{groups}ic{groups * rng.choice(channels)}oc{groups * rng.choice(channels)}"
    for axis in axes:
        plain = kernel and axis != "d"
        size = kernel[axis == "w"] if plain else rng.randint(1, 3 if axis == "d" else 5)
        stride = rng.choice([1, 1, 1, 2]) if plain else rng.randint(1, 3)
        gap = 0 if plain else rng.choice([0, 0, 1, 2])
        extent, pad = rng.randint(1, {1: 300, 2: 24, 3: 6}[len(axes)]), rng.randint(0, size + 1)
        outputs = max((extent + pad + rng.randint(-1, size) - (size - 1) * (gap + 1) - 1) // stride + 1, 1)
        text += f"_i{axis}{extent}o{axis}{outputs}k{axis}{size}s{axis}{stride}d{axis}{gap}p{axis}{pad}"
    return text


def random_batch(tmp_path, seed, count, types="f32"):
    rng = random.Random(seed)
    lines = [
        " ".join(f"--{tag}={rng.choice(['abx', 'axb'])}" for tag in ("stag", "wtag", "dtag"))
        + f" --dt={rng.choice(types.split())} {random_descriptor(rng)}"
        for _ in range(count)
    ]
    (tmp_path / "problems").write_text("\n".join(lines))
    return "problems"


@pytest.mark.parametrize(("isa", "threads"), [("avx512", 2), ("avx2", 3), ("baseline", 1)])
def test_every_solver_on_random_problems(snug, tmp_path, isa, threads):
    results = solve(snug, random_batch(tmp_path, isa, 120), "-F", 0, "-b", 1, "--isa", isa, "--threads", threads)
    solvers = {(direction, name.split(":")[0]) for direction, name in ran(results)}
    data = ["implicit_gemm", "first_layer", "winograd", "small_group", "im2col"]
    assert solvers >= {("forward", name) for name in data} | {("backward-data", name) for name in [*data, "col2im"]}
    weights = ["gradient_gemm", "gradient_winograd", "small_group", "im2col"]
    assert solvers >= {("backward-weights", name) for name in weights}
    assert not any(name == "reference" for _, name in solvers)


@pytest.mark.parametrize("isa", ["avx512", "avx2", "baseline"])
def test_integers_are_exact(snug, tmp_path, isa):
    problems = random_batch(tmp_path, isa, 50, "s8 u8 u8:s8:s32 s8:u8:s32 u8:s8:u8")
    results = solve(snug, problems, "-F", 0, "-b", 1, "--isa", isa)
    assert {s["error"] for r in results for s in r["solvers"] if "error" in s} == {0}
    assert ran(results) >= {
        ("forward", "int8_conv"),
        ("backward-data", "int8_conv"),
        ("backward-weights", "gradient_gemm"),
    }
    assert not any(name == "reference" for _, name in ran(results))


def test_narrow_floats_with_odd_counts(snug, tmp_path):
    results = solve(snug, random_batch(tmp_path, 0, 50, "f16 bf16 bf16:bf16:f32"), "-F", 0, "-b", 1)
    assert {result["dtype"] for result in results} == {"f16", "bf16"}
    assert not any(name == "reference" for _, name in ran(results))
