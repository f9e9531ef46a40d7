"""The Python package."""

import io
import json
import os
import subprocess
import sys
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.backend.test
import pytest
import snug
import snug.backend
from numpy.testing import assert_allclose, assert_array_equal
from onednn_json import op
from snug import _graph

LAYER = "g (float[N, 8] x) => (float[N, 8] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }"
W = np.random.default_rng(1).standard_normal((8, 8), np.float32)


@pytest.fixture
def layer(onnx_file):
    return onnx_file(LAYER, w=W)


def check_layer(program, x, given=None):
    expected = np.maximum(x @ W, 0) @ W
    assert_allclose(program.run({"x": x if given is None else given})["y"], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes(), onnx.load])
def test_forms_of_a_model(layer, rng, form):
    program = snug.compile(form(layer), shapes={"x": (3, 8)}, arena_limit="2MiB", threads=1)
    assert program.persistent_bytes >= W.nbytes
    check_layer(program, rng.standard_normal((3, 8), np.float32))


class Exported:
    """A tensor of some other library."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_forms_of_an_input(layer, rng):
    program, x = snug.compile(layer), rng.standard_normal((4, 8), np.float32)
    unaligned = np.frombuffer(b" " + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in (np.asfortranarray(x), x.astype(">f8"), x[::-1].copy()[::-1], unaligned, x.tolist(), Exported(x)):
        check_layer(program, x, given)


def test_inputs_that_fit_are_not_copied(layer, monkeypatch):
    passed, pointers = [], _graph.pointers
    monkeypatch.setattr(_graph, "pointers", lambda arrays: passed.extend(arrays) or pointers(arrays))
    for wrap in (np.asarray, Exported):
        x = np.ones((4, 8), np.float32)
        snug.compile(layer).run({"x": wrap(x)})
        assert any(np.shares_memory(x, array) for array in passed)


@pytest.mark.parametrize(
    "name, dtype", [("bfloat16", ml_dtypes.bfloat16), ("int4", ml_dtypes.int4), ("uint16", np.uint16)]
)
def test_other_types(onnx_file, name, dtype):
    program = snug.compile(onnx_file(f"g ({name}[3, 3] x) => ({name}[3, 3] y) {{ y = Transpose(x) }}"))
    x = (np.arange(9) - (name != "uint16") * 4).reshape(3, 3).astype(dtype)
    assert_array_equal(program.run({"x": x})["y"], x.T, strict=True)


def test_strided_ports_and_constants_of_a_json_graph():
    def tensor(id, stride, **more):
        return {"id": id, "dtype": "f32", "shape": [2, 3], "stride": stride, "layout_type": "strided", **more}

    inputs = [tensor(0, [8, 2]), tensor(1, [1, 2], property_type="constant")]
    graph = json.dumps({"graph": [{"id": 0, "kind": "Subtract", "inputs": inputs, "outputs": [tensor(2, [1, 2])]}]})
    a, b = np.arange(6.0).reshape(2, 3), np.arange(6.0).reshape(2, 3) ** 2
    assert_array_equal(snug.compile(graph.encode(), constants={"1": b}).run({"0": a})["2"], a - b)
    assert_array_equal(snug.compile(graph.encode()).run({"0": a, "1": b})["2"], a - b)


def test_shapes_are_compiled_once_within_a_bounded_cache(layer, rng, monkeypatch):
    compiled, initialise = [], _graph.Compiled.__init__
    monkeypatch.setattr(_graph.Compiled, "__init__", lambda *a: compiled.append(a[3]["x"][0]) or initialise(*a))
    program = snug.compile(layer, shapes={"x": (1, 8)}, cache_limit="2.5MiB")
    for rows in (1, 2, 1, 3, 1, 2):
        check_layer(program, rng.standard_normal((rows, 8), np.float32))
    assert compiled == [1, 2, 3, 2]


def test_threads_share_a_program(layer, rng):
    program = snug.compile(layer, cache_limit="3MiB")
    batches = [rng.standard_normal((rows, 8), np.float32) for rows in rng.choice([1, 2, 3, 4000], 200)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda x: check_layer(program, x), batches))


def test_plan_and_save(layer, rng, tmp_path):
    program, x = snug.compile(layer), rng.standard_normal((5, 8), np.float32)
    y = program.run({"x": x})["y"]
    assert program.plan.to_dict()["arena_bytes"] == program.arena_bytes
    assert "arena" in str(program.plan) and "<iframe" in program.plan._repr_html_() and program.plan.why("y")
    program.save(tmp_path / "layer.snug")
    assert_array_equal(snug.compile(tmp_path / "layer.snug").run({"x": x})["y"], y)


def test_errors(layer, onnx_file):
    program = snug.compile(layer)
    for action, kind, message in [
        (lambda: snug.compile("missing.onnx"), snug.Error, "missing.onnx: cannot open"),
        (lambda: snug.compile(b"\xff\xff"), snug.Error, "not an ONNX model"),
        (lambda: snug.compile(layer, arena_limit="much"), snug.Error, "not a size"),
        (lambda: snug.compile(layer, shapes={"x": (4, 8)}, memory_limit=8), snug.OverLimitError, "the least"),
        (
            lambda: snug.compile(onnx_file("g (float x) => (float y) { y = Odd(x) }", "odd")),
            snug.UnsupportedError,
            "Odd",
        ),
        (lambda: program.arena_bytes, snug.Error, "run the program first"),
        (lambda: program.run({"z": W}), snug.Error, r"the inputs are \['x'\]"),
        (lambda: program.run({"x": W[:, :3]}), snug.Error, "8x3"),
        (lambda: program.run({"x": W.astype(complex)}), snug.Error, "complex128"),
    ]:
        with pytest.raises(kind, match=message):
            action()


def test_run_node():
    (y,) = snug.backend.run_node(onnx.helper.make_node("Reshape", ["x", "s"], ["y"]), [W, np.array([4, 16])])
    assert_array_equal(y, W.reshape(4, 16))


# These expect more precision than their own ops have, or a float16 that is rounded exactly as NumPy rounds it.
BEYOND_ROUNDING = r"logsoftmax_small_log_probability_.*_expanded|dft_inverse|attention_4d_causal_fp16_expanded"


def test_onnx_conformance_runner():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runner = onnx.backend.test.BackendTest(snug.backend).exclude(BEYOND_ROUNDING)
    cases = [case for name, case in runner.test_cases.items() if "Real" not in name]  # those would be downloaded
    suite = unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, cases))
    result = unittest.TextTestRunner(io.StringIO()).run(suite)
    assert [str(test) for test, text in result.failures + result.errors if "UnsupportedError" not in text] == []
    assert len(result.errors) < 0.2 * (result.testsRun - len(result.skipped))


IN_GERMAN = """
import locale, sys, numpy, snug
def results():
    program = snug.compile(sys.argv[1], arena_limit="1.5MiB")
    dumps = [program.plan.dump(form) for form in ["text", "json", "dot", "csv", "html"]]
    return dumps, program.run({"0": numpy.float32([-2, 3])})["1"].tolist()
usual = results()
locale.setlocale(locale.LC_ALL, "de_DE")
assert results() == usual and usual[1] == [-0.5, 3] and locale.str(0.5) == "0,5"
"""


def test_a_locale_with_a_decimal_comma_changes_nothing(tmp_path):
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de_DE"], check=True)
    path = tmp_path / "größe.json"
    x = {"id": 0, "dtype": "f32", "shape": [2]}
    path.write_text(json.dumps({"graph": [op(0, "LeakyReLU", [x], [{"id": 1}], alpha=0.25)]}))
    own = {"LOCPATH": str(tmp_path), "PYTHONPATH": str(Path(snug.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", IN_GERMAN, path], env=os.environ | own, check=True)
