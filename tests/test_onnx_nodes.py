"""The node tests of the onnx package: each is passed or refused by name, and never answered wrongly."""

import re
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

# What is refused, by the words of its message.
LACKING_TYPES = r"type (uint64|string|float8e\w+fnuz|float8e8m0|float4e2m1|u?int2) is not supported"
LACKING_VALUES = r"is a sequence, map, optional or sparse value|training mode is not supported"
DATA_DEPENDENT = r"(NonZero|Compress).* is needed at compile time"
REFUSALS = f"{LACKING_TYPES}|{LACKING_VALUES}|{DATA_DEPENDENT}|unsupported ops?: "
# These expect the fused op's accuracy from a graph that takes the logarithm of a rounded sum. The package's own
# evaluator fails them, so it supplies the expected values.
BEYOND_THEIR_GRAPH = r"test_logsoftmax_small_log_probability.*_expanded"
CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap"}

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = collect_testcases(None)


def as_numpy(value):
    """In a type that a .npy file can hold."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    value = np.asarray(value)
    if value.dtype.type.__module__ == "numpy":
        return value
    name = value.dtype.name
    return value.astype(np.uint8 if name.startswith("uint") else np.int8 if name.startswith("int") else np.float32)


def is_plain(model):
    """Whether it has only numeric tensors and no control flow."""
    types = [port.type for port in [*model.graph.input, *model.graph.output]]
    numeric = all(t.HasField("tensor_type") and t.tensor_type.elem_type != onnx.TensorProto.STRING for t in types)
    return numeric and not CONTROL_FLOW & {node.op_type for node in model.graph.node}


def tolerance(case, port, wanted):
    """The case's own, unless its expected values carry more rounding error than that."""
    narrow = {onnx.TensorProto.FLOAT16: np.float16, onnx.TensorProto.BFLOAT16: ml_dtypes.bfloat16}
    if dtype := narrow.get(port.type.tensor_type.elem_type):  # rounded after each step, where snug rounds once
        return {"rtol": max(case.rtol, 2 * float(ml_dtypes.finfo(dtype).eps)), "atol": case.atol}
    if case.model.graph.node[0].op_type in ("DFT", "STFT"):  # a zero is the difference of large sums
        return {"rtol": case.rtol, "atol": max(case.atol, 1e-6 * np.abs(wanted).max())}
    return {"rtol": case.rtol, "atol": case.atol}


def attempt(case, snug, folder):
    """Returns the message of a refusal, or None if the results are right."""
    (folder / "model.onnx").write_bytes(case.model.SerializeToString())
    inputs, expected = case.data_sets[0]
    flags = []
    for index, (port, value) in enumerate(zip(case.model.graph.input, inputs, strict=False)):
        if port.type.HasField("tensor_type") and port.type.tensor_type.elem_type != onnx.TensorProto.STRING:
            np.save(folder / f"{index}.npy", as_numpy(value))
            flags += ["--input", f"{port.name}={index}.npy"]
    process = snug("run", "model.onnx", "--threads", 1, "--output-dir", case.name, *flags, status=None)
    if process.returncode:
        assert process.returncode == 1 and re.search(REFUSALS, process.stderr), process.stderr
        return process.stderr
    if re.match(BEYOND_THEIR_GRAPH, case.name):
        feeds = {port.name: value for port, value in zip(case.model.graph.input, inputs, strict=True)}
        expected = ReferenceEvaluator(case.model).run(None, feeds)
    for port, value in zip(case.model.graph.output, expected, strict=True):
        got, wanted = np.load(folder / case.name / f"{port.name}.npy"), as_numpy(value)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, **tolerance(case, port, wanted))
        else:
            np.testing.assert_array_equal(got, wanted)
    return None


def test_node_tests(snug, tmp_path):
    passed, wrong = 0, []
    for case in CASES:
        try:
            right = attempt(case, snug, tmp_path) is None
            passed += right and is_plain(case.model) and not re.match(BEYOND_THEIR_GRAPH, case.name)
        except AssertionError as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split())[:420]}")
    plain = sum(is_plain(case.model) for case in CASES)
    print(f"{passed} of {plain} node tests with numeric tensors and no control flow pass")
    if wrong:
        pytest.fail("\n".join(wrong), pytrace=False)
    assert passed >= 0.85 * plain
