"""snug tune and the tuning database."""

import fcntl
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

PROBLEM = "ic4oc4iw6kw2"


@pytest.fixture
def database(tmp_path, monkeypatch):
    monkeypatch.delenv("SNUG_TUNING_DB", raising=False)
    path = tmp_path / "cache/snug/tuning-v1.json"
    path.parent.mkdir(parents=True)
    return path


def tune(snug, problem=PROBLEM):
    return snug("conv", problem, "-s", 1, "-i", 0, "--threads", 1)


def chosen(snug, *flags):
    result = json.loads(snug("conv", PROBLEM, "--json", "--chosen", "-i", 0, "--threads", 1, *flags).stdout)
    return result["solvers"][0]["solver"]


def rig(database, change):
    document = json.loads(database.read_text())
    (timings,) = document["problems"].values()
    change(timings)
    database.write_text(json.dumps(document))


def key_of(timings, solver):
    return next(key for key in timings if key.split()[0] == solver)


def test_a_graph_is_tuned_and_then_compiled_by_the_timings(snug, database, onnx_file, rng):
    text = """g (float[1,16,12,12] x) => (float[1,16,12,12] y) {
        a = Conv<pads=[1,1,1,1]>(x, w)  b = Conv<pads=[1,1,1,1]>(a, w)  c = Conv<pads=[1,1,1,1]>(b, w)  y = Relu(c) }"""
    graph = onnx_file(text, w=rng.standard_normal((16, 16, 3, 3)).astype(np.float32))
    assert snug("tune", graph, "--threads", 1).stdout.splitlines()[-1].split()[0] == "all"
    document = json.loads(database.read_text())
    assert len(document["problems"]) == 3  # the first reads channels-first, and the last has an epilogue
    for timings in document["problems"].values():
        assert {key.split()[0] for key in timings} >= {"implicit_gemm:0", "im2col", "winograd:0"}
        timings[key_of(timings, "im2col")] = 1e-12
    database.write_text(json.dumps(document))
    assert "im2col" in snug("dump", graph, "--threads", 1).stdout
    snug("run", graph, "--threads", 1, "--verify")
    for other_key in (["--threads", 2], ["--threads", 1, "--isa", "baseline"]):
        assert "im2col" not in snug("dump", graph, *other_key).stdout


def test_a_saved_program_is_tuned_for_its_own_options(snug, database, onnx_file):
    graph = onnx_file("g (float[1,4,6] x) => (y) { y = Conv(x, w) }", w=np.ones((4, 4, 2), np.float32))
    snug("compile", graph, "--threads", 3, "--isa", "baseline", "-o", "saved.snug")
    snug("tune", "saved.snug")
    (problem,) = json.loads(database.read_text())["problems"]
    assert "baseline, 3 threads" in problem


def test_entries_are_checked_when_read(snug, database):
    untuned = chosen(snug)
    tune(snug)
    rig(database, lambda timings: timings.update({key_of(timings, "im2col"): 1e-12}))
    assert chosen(snug) == "im2col"
    # A solver that declines, one that is gone, an old revision and times that are none.
    unsound = {
        "depthwise r0": 1e-15,
        "gone r0": 1e-15,
        "implicit_gemm:0 r-1": 1e-15,
        "narrow r0": "x",
        "winograd:0 r0": -1,
    }
    rig(database, lambda timings: timings.update(unsound))
    assert chosen(snug) == "im2col"
    rig(database, lambda timings: timings.pop(key_of(timings, untuned)))
    assert chosen(snug) == untuned


def test_concurrent_writers_lose_nothing(snug, database):
    with ThreadPoolExecutor(8) as pool:
        for process in pool.map(lambda channels: tune(snug, f"ic{channels}oc4iw6kw2"), range(1, 9)):
            assert process.stderr == ""
    assert len(json.loads(database.read_text())["problems"]) == 8


@pytest.mark.parametrize("content", ['{"version": 1, "problems": {"a', "\0\1", "[]", '{"version": 2, "problems": {}}'])
def test_a_damaged_database_costs_one_warning_and_is_kept(snug, database, content):
    database.write_text(content)
    for process in tune(snug), snug("conv", PROBLEM, PROBLEM, "-F", 0):
        assert process.stderr.count("\n") == 1 and f"warning: the tuning database {database}" in process.stderr
    assert database.read_text() == content


def test_a_read_only_database_is_used_but_not_replaced(snug, database):
    tune(snug)
    before = database.read_text()
    database.chmod(0o444)
    assert snug("conv", PROBLEM).stderr == ""
    assert tune(snug, "ic5oc4iw6kw2").stderr.count("read-only") == 1
    assert database.read_text() == before


def test_the_wait_for_a_lock_is_bounded(snug, database):
    with open(f"{database}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "stayed locked" in tune(snug).stderr
    assert not database.exists()


def test_the_database_can_be_moved_or_turned_off(snug, database, tmp_path):
    snug("conv", PROBLEM, "-s", 1, env={"SNUG_TUNING_DB": ""})
    snug("conv", PROBLEM, "-s", 1, env={"SNUG_TUNING_DB": "elsewhere/timings.json"})
    assert (tmp_path / "elsewhere/timings.json").exists() and not database.exists()
