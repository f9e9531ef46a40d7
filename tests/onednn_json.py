"""Builds JSON graphs, runs them with snug and compares the results."""

import json
import math

import ml_dtypes
import numpy as np
from onednn_reference import TYPES, is_float, rounded


def tensor(number, shape, dtype="f32", **fields):
    stride = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    described = {"id": number, "dtype": dtype, "shape": list(shape), "stride": stride}
    return described | {"layout_type": "strided", "property_type": "undef"} | fields


def attribute(value):
    first = value[0] if isinstance(value, list) and value else value
    name = {bool: "bool", float: "f32", str: "string"}.get(type(first), "s64")
    return {"type": name + "[]" * isinstance(value, list), "value": int(value) if name == "bool" else value}


def op(number, kind, inputs, outputs, **attrs):
    attrs = {name: attribute(value) for name, value in attrs.items()}
    return {"id": number, "name": f"op{number}", "kind": kind, "attrs": attrs, "inputs": inputs, "outputs": outputs}


def graph(*ops, **fields):
    return {"version": "3.13.0", "engine_kind": "cpu", "fpmath_mode": "strict", **fields, "graph": list(ops)}


def run_graph(run, path, inputs, document=None):
    """Runs the file, after writing `document` to it. Tensors go in and come out by their numeric ids."""
    if document:
        path.write_text(json.dumps(document))
    outputs = run(path, {str(number): np.asarray(value) for number, value in inputs.items()})
    return {int(name): value for name, value in outputs.items()}


def random_values(rng, shape, dtype, positive=False):
    if is_float(dtype):
        return rounded(rng.uniform(0.25, 2, shape) if positive else rng.normal(0, 1.5, shape), dtype)
    if dtype == "boolean":
        return rng.random(shape) < 0.5
    limits = ml_dtypes.iinfo(TYPES[dtype])
    return rng.integers(max(limits.min, -128), min(limits.max, 255), shape, endpoint=True)


def relative_error(got, wanted):
    """In the L2 norm, once the values that are not finite are seen to agree."""
    got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    assert got.shape == wanted.shape
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~finite], wanted[~finite])
    return np.linalg.norm(got[finite] - wanted[finite]) / max(np.linalg.norm(wanted[finite]), 1e-30)


def allowed_error(dtype):
    """For one op: an f32 result is within 1e-5, a narrower one within its rounding, and an integer is exact."""
    return max(1e-5, float(ml_dtypes.finfo(TYPES[dtype]).eps) / 2) if is_float(dtype) else 0
