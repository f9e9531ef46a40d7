"""Saved programs."""

import json

import numpy as np
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose, assert_array_equal

NETWORK = """g (float[N, 32, 20, 20] x) => (float[N, 32, 20, 20] y) {
    a = Conv<pads = [1, 1, 1, 1], auto_pad = "NOTSET">(x, w)
    b = LeakyRelu<alpha = 0.25>(a)
    c = Conv<pads = [1, 1, 1, 1]>(b, w)
    limit = Constant<value = float {40}>()
    y = Clip(c, "", limit)
}"""


@pytest.fixture
def x(rng):
    return {"x": rng.standard_normal((2, 32, 20, 20), np.float32)}


@pytest.fixture
def w(rng):
    return rng.standard_normal((32, 32, 3, 3), np.float32) / 4


@pytest.fixture
def save(snug, onnx_file, tmp_path, w):
    def call(*flags):
        snug("compile", onnx_file(NETWORK, w=w), "--shape", "x=2x32x20x20", "-o", "saved.snug", *flags)
        return tmp_path / "saved.snug"

    return call


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x40
    path.write_bytes(data)


@pytest.mark.parametrize("flags", [(), ("--exact",), ("--isa", "baseline"), ("--arena-limit", "min")])
def test_same_bits_as_a_fresh_compile(run, save, x, flags):
    assert_array_equal(run(save(*flags), x)["y"], run("model.onnx", x, *flags)["y"])


@pytest.mark.parametrize("isa", ["avx2", "baseline"])
def test_another_instruction_set_packs_again(run, save, x, isa):
    env = {"SNUG_ISA": isa}
    assert_array_equal(run(save("--isa", "avx512"), x, env=env)["y"], run("model.onnx", x, env=env)["y"])


def test_limits_are_kept_unless_overridden(snug, save):
    path = save("--memory-limit", "400KiB")
    assert (
        "no plan fits the memory limit of 400.00 KiB"
        in snug("run", path, "--planner", "none", "--no-chains", status=1).stderr
    )
    snug("run", path, "--planner", "none", "--memory-limit", "1GiB")


def test_tuned_solvers_travel_with_the_file(snug, onnx_file, tmp_path, w):
    model, database = (onnx_file(NETWORK, w=w), "--shape", "x=2x32x20x20"), tmp_path / "tuning.json"
    tuned = {"SNUG_TUNING_DB": str(database)}
    snug("tune", *model, env=tuned)
    stored = json.loads(database.read_text())
    for times in stored["problems"].values():
        times.update({solver: 1e-6 for solver in times if solver.startswith("implicit_gemm")})
    database.write_text(json.dumps(stored))
    snug("compile", *model, "-o", "tuned.snug", env=tuned)
    assert "winograd" in snug("dump", *model).stdout
    assert "winograd" not in snug("dump", "tuned.snug").stdout


def test_original_weights_are_read_only_to_pack_again(snug, run, save, x, w):
    path = save("--isa", "baseline")
    expected = run(path, x)["y"]
    flip(path, path.read_bytes().index(w.tobytes()) + 1000)
    assert_array_equal(run(path, x)["y"], expected)
    assert "altered" in snug("run", path, "--solver", "reference", status=1).stderr
    assert "altered" in snug("compile", path, "-o", "again.snug", status=1).stderr


def test_new_weights_replace_the_packed_ones(run, save, x, w):
    assert_array_equal(run(save(), x | {"w": -w})["y"], run("model.onnx", x | {"w": -w})["y"])


def test_truncated_and_altered_files_are_refused(snug, save):
    path = save()
    whole = path.read_bytes()
    for size in [8, 20, 64, len(whole) // 2, len(whole) - 16, len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert "truncated" in snug("run", path, status=1).stderr
    for at in [0, 8, -5000, *range(-400, 0, 7)]:
        path.write_bytes(whole)
        flip(path, at)
        assert "saved.snug" in snug("run", path, status=1).stderr


def test_constants_of_a_json_graph_are_saved(snug, run):
    demo = ROOT / "examples/resnet.json"
    snug("compile", demo, "--seed", 3, "-o", "demo.snug")
    (saved,), (fresh,) = (run(graph, {}, "--seed", 3).values() for graph in ("demo.snug", demo))
    assert_array_equal(saved, fresh)


def test_version_1_still_opens(run):
    """It holds y = LeakyRelu<alpha = 0.25>(MatMul(x, w)) + 0.5, where w is 4x3 and counts from -6."""
    x = np.float32([[1, 2, 3, 4], [4, 1, 0, 0]])
    product = x @ np.arange(-6, 6).reshape(4, 3)
    y = run(ROOT / "tests/data/version1.snug", {"x": x})["y"]
    assert_allclose(y, np.maximum(product, product / 4) + 0.5, rtol=1e-6)
