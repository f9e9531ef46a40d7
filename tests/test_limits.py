"""The limits of docs/limits.md, and graphs that are huge in one way or another."""

import json
import subprocess

import numpy as np
import onnx
import pytest
from conftest import IS_SANITIZED, TOOL
from onednn_json import graph, op


def tensor(number, *shape):
    return {"id": number, "dtype": "f32", "shape": shape}


def refusal(path, command="dump"):
    """The message, once it is seen to take under a second of processor time and 100 MiB."""
    arguments = ["time", "--format", "%U %S %M", TOOL, command, path]
    process = subprocess.run(arguments, capture_output=True, text=True, check=False)
    user, system, kilobytes = map(float, process.stderr.split()[-3:])
    assert process.returncode == 1, process.stderr
    assert IS_SANITIZED or (user + system < 1 and kilobytes < 100 << 10)
    return process.stderr


def relu(*shape):
    return json.dumps(graph(op(0, "ReLU", [tensor(0, *shape)], [{"id": 1}])))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param('{"graph": [' + ("{}," + " " * 120) * 2**20 + "{}]}", "at most 1048576 ops", id="ops"),
        pytest.param('{"graph": [{"id": ' + "[" * 100_000, "depth", id="nesting"),
        pytest.param(relu(*[1] * 13), "the limit is 12", id="axes"),
        pytest.param(relu(2**24, 2**24, 2), "2^48", id="elements"),
    ],
)
def test_a_refusal_names_the_limit(tmp_path, text, limit):
    (tmp_path / "graph.json").write_text(text)
    assert limit in refusal(tmp_path / "graph.json")


@pytest.mark.parametrize(("command", "size", "limit"), [("dump", 2**30, "1 GiB"), ("pack", 2**28, "256 MiB")])
def test_a_file_that_is_too_large_is_not_read(tmp_path, command, size, limit):
    with (tmp_path / "sparse").open("w") as file:
        file.write("{")
        file.truncate(size + 1)
    assert limit in refusal(tmp_path / "sparse", command)


def test_a_plan_beyond_the_machine_can_be_dumped_but_not_run(snug, tmp_path):
    products = [op(i, "MatMul", [tensor(i, 2**38, 64), tensor(9, 64, 64)], [{"id": i + 1}]) for i in range(3)]
    (tmp_path / "graph.json").write_text(json.dumps(graph(*products)))
    assert json.loads(snug("dump", "graph.json", "--format", "json").stdout)["arena_bytes"] >= 2**46
    assert "more than the machine has" in refusal(tmp_path / "graph.json", "run")
    (tmp_path / "graph.json").write_text(relu(2**20, 2**20))
    assert "more than the machine has" in refusal(tmp_path / "graph.json", "run")


def test_too_many_onnx_ops_are_counted_and_not_read(onnx_file):
    halves = (f'<domain: "local"> f{i + 1} (x) => (y) {{ h = local.f{i}(x) y = local.f{i}(h) }}' for i in range(40))
    model = 'g (float[2] x) => (y) { y = local.f40(x) } <domain: "local"> f0 (x) => (y) { y = Neg(x) }'
    assert "over 1048576 ops" in refusal(onnx_file(model + " ".join(halves)))
    flat = onnx.load(onnx_file("g (float[2] x) => (y) { y = Neg(x) }"))
    flat.graph.MergeFromString(onnx.GraphProto(node=flat.graph.node).SerializeToString() * 2**20)
    assert "over 1048576 ops" in refusal(onnx_file(flat))


def test_a_deep_graph_needs_no_stack(snug, tmp_path):
    ops = [op(i, "SoftMax", [tensor(i, 2, 2)], [{"id": i + 1}]) for i in reversed(range(50_000))]
    (tmp_path / "graph.json").write_text(json.dumps(graph(*ops)))
    assert "50000 steps" in snug("dump", "graph.json").stdout


def test_a_small_model_cannot_ask_for_huge_tables(snug, onnx_file):
    resize = 'g (float[2, 2] x) => (float[] y) { y = Resize(x, "", "", sizes) }'
    assert "2^24 taps" in snug("dump", onnx_file(resize, sizes=np.array([2, 2**30])), status=1).stderr
    counted = "g (float[2] x) => (float[] y) { r = Range(one, many, one) s = ReduceMin(r) y = Expand(x, s) }"
    assert "compile time" in snug("dump", onnx_file(counted, one=np.array(1), many=np.array(2**32)), status=1).stderr
    pad = 'g (float[2] x) => (float[] y) { y = Pad<mode="edge">(x, pads) }'
    assert "2^24 elements" in refusal(onnx_file(pad, pads=np.array([2**32, 0])))


@pytest.mark.skipif(IS_SANITIZED, reason="the memory would be the sanitizer's")
def test_a_window_of_many_small_images_does_not_swell_the_plan(onnx_file):
    model = "g (float[2000000, 8, 8, 8] x) => (y) { y = Conv<group=2, strides=[3, 3], pads=[1, 1, 11, 11]>(x, w) }"
    command = ["time", "--format", "%M", TOOL, "dump", "--threads", "1", onnx_file(model, w=np.ones((4, 4, 7, 7), "f"))]
    assert int(subprocess.run(command, capture_output=True, check=True).stderr) < 512 << 10


def test_an_axis_of_a_trillion_can_be_planned(snug, onnx_file):
    model = (
        "g (float[1000000000000, 5, 1] x, float[6] z) => (y) { a = Softmax<axis=1>(x) b = Add(a, z) y = Softmax(b) }"
    )
    snug("dump", onnx_file(model))


@pytest.mark.parametrize(
    ("shape", "pads"),
    [
        ([1, 3, 4, 5], [1026, 65536, 1, 1, 0, 0, 0, 1]),
        ([1, 3, 4, 5], [1, 2**22, 1, 1, 1, 0, 2, 0]),
        ([1, 3, 4, 5], [0, 1, 9, 2**20] * 2),
        ([4, 2, 4, 4, 5], [65536, 1, 3, 0, 1, 1, 0, 65536, 1, 0]),
        ([3, 5, 3, 1, 2], [9, 3, 2, 1026, 1, 65536, 0, 9, 1, 1]),
        ([2, 5, 1, 1, 1, 3], [3, 1, 0, 65536, 3, 0, 1026, 3, 0, 1, 9, 2]),
    ],
)
def test_padding_every_axis_of_a_huge_tensor_is_verified_quickly(onnx_file, shape, pads):
    path = onnx_file(f'g (int32{shape} x) => (y) {{ y = Pad<mode="edge">(x, pads) }}', pads=np.array(pads))
    limit = f"--cpu={20 if IS_SANITIZED else 1}"
    subprocess.run(["prlimit", limit, TOOL, "dump", "--threads", "2", path], capture_output=True, check=True)
