"""The command line: usage, run and bench."""

import json
import re

import numpy as np
import onnx
import pytest
from conftest import ROOT

DEMO = ROOT / "examples/resnet.json"
RELU = "g (float[4] x) => (float[4] y) { y = Relu(x) }"


def test_every_command_has_help_with_an_example(snug):
    commands = re.findall(r"^  (\w+) ", snug("--help").stdout, re.MULTILINE)
    assert {"run", "bench"} <= set(commands)
    for command in commands:
        assert f"Example:\n  snug {command} " in snug(command, "--help").stdout


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([], "command is missing"),
        (["bnech"], "did you mean 'bench'"),
        (["run"], "GRAPH is missing"),
        (["run", DEMO, "extra"], "'extra'"),
        (["run", DEMO, "--arena_limit=1M"], "did you mean '--arena-limit'"),
        (["run", DEMO, "--verify=yes"], "takes no value"),
        (["run", DEMO, "--threads"], "needs a value"),
        (["run", DEMO, "--threads", "0"], "from 1 to"),
        (["run", DEMO, "--planner", "best"], "packed|refcount|none"),
        (["run", DEMO, "--memory-limit", "2 parsecs"], "such as"),
        (["run", DEMO, "--input", "x.npy"], "NAME=FILE.npy"),
        (["run", DEMO, "--shape", "0=1x"], "not a shape"),
    ],
)
def test_wrong_usage(snug, arguments, message):
    process = snug(*arguments, status=2)
    assert message in process.stderr and not process.stdout


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["missing.onnx"], "missing.onnx: cannot open"),
        (["."], "Is a directory"),
        ([DEMO, "--device", "cuda"], "cannot use CUDA"),
        ([DEMO, "--input", "0=missing.npy"], "missing.npy: cannot open"),
        ([DEMO, "--shape", "image=1x2"], "no input 'image'; the graph has '0', '1'"),
        ([DEMO, "--output-dir", DEMO / "inside"], "Not a directory"),
    ],
)
def test_failures(snug, arguments, message):
    assert message in snug("run", *arguments, status=1, env={"CUDA_VISIBLE_DEVICES": ""}).stderr


def test_a_graph_may_come_through_a_pipe(snug):
    assert "1x100" in snug("run", "/dev/stdin", stdin=DEMO.read_text()).stdout


def test_run_summarises_each_output(snug, onnx_file, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([2, -1, 5, 1]))
    process = snug("run", onnx_file(RELU), "--input", "x=x.npy", "--verify")
    assert process.stdout.startswith("y: f32 4, min 0, max 5, mean 2, largest at 2 0 3 1\nverified")
    assert not process.stderr
    assert "its input is 'x'" in snug("run", "model.onnx", "--input", "z=x.npy", status=1).stderr


def test_seeded_values_depend_on_the_seed_alone(snug, onnx_file):
    first, again, other = (snug("run", onnx_file(RELU), "--seed", seed) for seed in (1, 1, 2))
    assert first.stdout == again.stdout != other.stdout
    assert "seeded" in first.stderr


def test_seeded_values_suit_their_readers(run, onnx_file):
    model = onnx_file("""g (float[50, 512] table, int64[64] ids, float[512, 64] w, float[64] v) => (float[64, 64] y) {
        rows = Gather(table, ids) product = MatMul(rows, w) deviation = Sqrt(v) y = Div(product, deviation)
    }""")
    assert 0.5 < run(model, {})["y"].std() < 2


def test_names_stay_text(run, onnx_file, tmp_path):
    names = ["</script>", 'a"b', "=1+1", "../x", "..", "%2F", "two\nlines", "größe", "n" * 300]
    model = onnx.load(onnx_file(RELU))
    model.graph.input[0].name = "a=b"
    del model.graph.node[:], model.graph.output[:]
    for name in names:
        model.graph.node.append(onnx.helper.make_node("Neg", ["a=b"], [name]))
        model.graph.output.add(name=name)
    outputs = run(onnx_file(model), {"a=b": np.ones(4)})
    assert len(outputs) == len(names) and set(names[:-1]) < set(outputs)
    assert all((value == -1).all() for value in outputs.values())
    assert not (tmp_path / "x.npy").exists()


def test_bench_reports_its_figures_and_a_profile(snug):
    report = json.loads(snug("bench", DEMO, "--json", "--profile").stdout)
    for figure in ("median_ms", "first_result_ms", "arena_bytes", "persistent_bytes"):
        assert report[figure] > 0
    assert report["peak_rss_bytes"] > report["persistent_bytes"]
    gaps = [step["ms"] - step["floor_ms"] for step in report["steps"]]
    assert gaps[0] == max(gaps)
    assert any("stem.conv" in step["from"] and step["gflops"] > 0 and step["solver"] for step in report["steps"])


@pytest.mark.parametrize(
    ("ports", "call"),
    [
        ("float[4, 3, 5] x, int64[200, 2] i", "GatherND(x, i)"),
        ("float[2, 7, 3, 5] x, int32[2, 200, 3] i", "GatherND<batch_dims=1>(x, i)"),
        ("float[4, 3] x, int64[200, 2] i, float[200] u", "ScatterND(x, i, u)"),
        ("float[50, 3] x, int64[40, 2] i, float[40, 2] u", "ScatterElements<axis=1>(x, i, u)"),
        ("float[50, 9, 2] x, float[50, 7, 2] u, int64[50] i", "TensorScatter(x, u, i)"),
    ],
)
def test_seeded_indices_are_in_range(snug, onnx_file, ports, call):
    snug("run", onnx_file(f"g ({ports}) => (y) {{ y = {call} }}"), "--verify")


@pytest.mark.parametrize(
    ("text", "message"),
    [("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"), ('// mine\n{"graph": []}', "line 1, column")],
)
def test_a_text_that_is_no_graph_is_not_blamed_on_onnx(snug, tmp_path, text, message):
    (tmp_path / "model").write_text(text)
    assert message in snug("run", "model", status=1).stderr


def test_help_on_a_command(snug):
    assert snug("help", "bench").stdout == snug("bench", "--help").stdout
