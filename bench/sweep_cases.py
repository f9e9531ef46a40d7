"""Turns the lines of sweep_onnx.txt and sweep_onednn.txt into files of one op each.

An operand is a shape whose letters SIZES fills in, such as RxD. ":u8" gives its type, "<D" makes it indices below D,
and "#" makes it constant. A number or a list is a constant with that value, and "-" is an operand that is left out.
After "->" an ONNX op has the number of its results, and a oneDNN op their shapes, if not that of its first operand.
"""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

SIZES = {
    "tiny": {"N": 1, "C": 8, "H": 6, "R": 5, "D": 12},
    "usual": {"N": 3, "C": 72, "H": 46, "R": 330, "D": 600},
    "tenfold": {"N": 30, "C": 72, "H": 46, "R": 3300, "D": 600},
}
TYPES = {"f32": "f4", "f16": "f2", "f64": "f8", "s64": "i8", "s32": "i4", "s8": "i1", "u8": "u1", "boolean": "?"}
SAME = {"strides": [1, 1], "pads_begin": [1, 1], "pads_end": [1, 1]}
SHAPED = re.compile(r"(#?)([\dxA-Z]+)(?:<(\w+))?(?::(\w+))?")


@dataclass
class Case:
    kind: str
    operands: list[str]
    results: list[str]
    attributes: str
    size: str

    def __str__(self) -> str:
        return " ".join([self.kind, *self.operands, self.attributes]).strip()

    def value_of(self, text: str) -> Any:
        return eval(text, {"same": SAME, **SIZES[self.size]})

    def shape_of(self, text: str) -> list[int]:
        return [self.value_of(extent) for extent in text.split("x")]


def read_cases(path: Path, size: str) -> Iterator[Case]:
    for line in path.read_text().splitlines()[1:]:
        call, _, attributes = line.partition("|")
        operands, _, results = call.partition("->")
        kinds, *words = operands.split()
        yield from (Case(kind, words, results.split(), attributes.strip(), size) for kind in kinds.split(","))


def onnx_operand(case: Case, word: str, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
    """The value, and whether it is constant."""
    match = SHAPED.fullmatch(word)
    if not match or (match[4] and "x" not in match[2]):
        text, _, dtype = word.partition(":")
        return np.array(case.value_of(text), TYPES[dtype or ("f32" if "." in text else "s64")]), True
    constant, shape, bound, dtype = match.groups()
    if bound:
        return rng.integers(case.value_of(bound), size=case.shape_of(shape)), False
    kind = np.dtype(TYPES[dtype or "f32"])
    lo, hi = {"f": (0.1, 0.9), "b": (0, 2)}.get(kind.kind, (1, 100))
    values = rng.uniform(lo, hi, case.shape_of(shape))
    return (values if kind.kind == "f" else np.floor(values)).astype(kind), bool(constant)


def write_onnx(case: Case, path: Path) -> dict[str, np.ndarray]:
    """Returns the inputs."""
    rng = np.random.default_rng(0)
    names = ["" if word == "-" else f"x{i}" for i, word in enumerate(case.operands)]
    operands = {name: onnx_operand(case, word, rng) for name, word in zip(names, case.operands, strict=True) if name}
    inputs = {name: value for name, (value, constant) in operands.items() if not constant}
    results = [f"y{i}" for i in range(int(case.results[0]) if case.results else 1)]
    graph = helper.make_graph(
        [helper.make_node(case.kind, names, results, **case.value_of(f"dict({case.attributes})"))],
        case.kind,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(value, name) for name, (value, constant) in operands.items() if constant],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11), path)
    return inputs


def json_tensor(case: Case, number: int, word: str) -> dict[str, Any]:
    text, _, dtype = word.partition(":")
    shape = case.shape_of(text.lstrip("#"))
    return {
        "id": number,
        "dtype": dtype or "f32",
        "shape": shape,
        "stride": [math.prod(shape[axis + 1 :]) for axis in range(len(shape))],
        "layout_type": "strided",
        "property_type": "constant" if word.startswith("#") else "variable",
    }


def json_attribute(value: Any) -> dict[str, Any]:
    is_list = isinstance(value, list)
    name = {bool: "bool", float: "f32", str: "string", int: "s64"}[type(value[0] if is_list else value)]
    return {"type": name + "[]" * is_list, "value": int(value) if name == "bool" else value}


def write_json(case: Case, path: Path) -> None:
    op = {
        "id": 0,
        "name": case.kind,
        "kind": case.kind,
        "attrs": {name: json_attribute(value) for name, value in case.value_of(f"dict({case.attributes})").items()},
        "inputs": [json_tensor(case, i, word) for i, word in enumerate(case.operands)],
        "outputs": [json_tensor(case, 100 + i, word) for i, word in enumerate(case.results or case.operands[:1])],
    }
    path.write_text(json.dumps({"fpmath_mode": "strict", "graph": [op]}))
