"""JSON graphs as oneDNN writes them, as users save them, and as they go wrong."""

import json

import numpy as np
import pytest
from onednn_json import graph, op, run_graph, tensor

UNKNOWN = -(2**63)
X = np.array([[-2.0, 0.25], [1.5, -0.5]], np.float32)
Y = np.minimum(X, 0.5).T


def sample(x=1, y=3, **fields):
    inner = tensor(2, [UNKNOWN], stride=[UNKNOWN], layout_type="undef")
    clamp = op(7, "Clamp", [tensor(x, X.shape)], [inner], min=-np.inf, max=0.5)
    return graph(clamp, op(8, "StaticTranspose", [inner], [tensor(y, Y.shape)], order=[1, 0]), **fields)


def text(*edits, document=None, **options):
    result = json.dumps(document or sample(), **options).replace("-Infinity", "-inf").encode()
    for old, new in edits:
        assert old in result
        result = result.replace(old, new)
    return result


SAME_GRAPH = {
    "as dumped": text(),
    "byte-order mark and CRLF": b"\xef\xbb\xbf\r\n" + text((b"\n", b"\r\n"), indent=2),
    "sorted keys": text(sort_keys=True),
    "ops backwards": text(document=graph(*sample()["graph"][::-1])),
    "saved by Python": json.dumps(sample()).encode(),
    "numbers as doubles": text((b"[2, 2]", b"[2.0, 2e0]"), (b"-9223372036854775808", b"-9223372036854776000")),
    "true for 1": text((b"[1, 0]", b"[true, false]")),
    "open extents": text((b'[-9223372036854775808], "stride', b'[-1, 2], "stride')),
    "letter case": text((b"f32", b"F32"), (b"strided", b"Strided")),
    "raw bytes in a name": text((b"op7", b'caf\xe9 \x01 \\" -inf 99999999999999999999')),
    "stale ports": text(document=sample(input_ports=[9, 1, 1], output_ports=[5, 1])),
    "partitioned": text((b'"attrs": {', b'"attrs": {"partition_id": {"type": "string", "value": "4"}, ')),
}


@pytest.mark.parametrize("name", SAME_GRAPH)
def test_variants_give_the_same_result(run, tmp_path, name):
    (tmp_path / "graph").write_bytes(SAME_GRAPH[name])
    np.testing.assert_equal(run_graph(run, tmp_path / "graph", {1: X}), {3: Y})


def test_ids_beyond_a_double_and_beyond_int64_stay_apart(run, tmp_path):
    for x in (2**62, 2**64 - 2):
        np.testing.assert_equal(run_graph(run, tmp_path / "graph", {x: X}, sample(x, x + 1)), {x + 1: Y})


def test_a_tensor_that_is_read_can_be_an_output_too(run, tmp_path):
    ended = sample()
    ended["graph"].append(op(9, "End", ended["graph"][0]["outputs"], []))
    for document in (ended, sample(output_ports=[2])):
        np.testing.assert_equal(run_graph(run, tmp_path / "graph", {1: X}, document), {2: Y.T, 3: Y})


def test_ports_keep_their_strides(run, tmp_path):
    x, y = tensor(1, X.shape, stride=[1, 5]), tensor(2, X.shape, stride=[7, 2])
    np.testing.assert_equal(run_graph(run, tmp_path / "graph", {1: X}, graph(op(0, "Abs", [x], [y]))), {2: abs(X)})


FAULTS = {
    "line 1": text()[:-20],
    "the file is empty": b"",
    "UTF-16": text().decode().encode("utf-16"),
    "maximum parsing depth": b"[" * 100_000,
    "duplicate object key": text((b'"id": 7', b'"id": 7, "id": 6')),
    'no "graph" list': b'{"graph": []}',
    'entry 1 of "graph": "kind" is missing': text((b'"kind": "StaticTranspose"', b'"sort": 1')),
    "op 7 'op8': another op has the same id": text((b'"id": 8', b'"id": 7')),
    '"shape" must hold 64-bit integers': text((b"[2, 2]", b"[2.5, 2]")),
    "13 axes, but the limit is 12": text((b"[2, 2]", str([1] * 13).encode())),
    "2 axes, but 1 strides": text((b"[2, 1]", b"[1]")),
    "type 'f24' is not supported": text((b'"dtype": "f32"', b'"dtype": "f24"')),
    "layout 'opaque'": text((b"strided", b"opaque")),
    "attribute 'max' must be a float": text((b'"f32", "value": 0.5', b'"s64", "value": 1')),
    '"max" must hold numbers': text((b"0.5", b'"0,5"')),
    "tensor 1 has shape 2 here, but 2x2 elsewhere": text(
        document=graph(op(0, "Add", [tensor(1, [2, 2]), tensor(1, [2])], [tensor(2, [2, 2])]))
    ),
    "more than 2^48 elements": text(document=graph(op(0, "Abs", [tensor(1, [2**30] * 2, stride=[0, 0])], [{"id": 2}]))),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(snug, tmp_path, message):
    (tmp_path / "graph.json").write_bytes(FAULTS[message])
    complaint = snug("run", "graph.json", status=1).stderr
    assert "graph.json: " in complaint and message in complaint
