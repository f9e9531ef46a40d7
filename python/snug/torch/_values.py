"""Expressions in the ops of docs/ops.md, and their way into the library's graph."""

import itertools
from collections.abc import Iterable, Sequence
from ctypes import byref, c_char_p, c_float, c_int64, c_void_p
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, NamedTuple

import numpy as np
import torch

from .._library import MAX_RANK, Attribute, Handle, Op, Tensor, call, library
from .._ports import DTYPES, Array

OPSET = 23
INTS, FLOATS, STRING = range(3)


class Codes(NamedTuple):
    snug: int
    onnx: int


TYPES = {
    torch.float32: Codes(1, 1),
    torch.float16: Codes(2, 10),
    torch.bfloat16: Codes(3, 16),
    torch.int64: Codes(6, 7),
    torch.int32: Codes(7, 6),
    torch.int8: Codes(8, 3),
    torch.uint8: Codes(9, 2),
    torch.bool: Codes(12, 9),
}

_numbers = itertools.count()


class Refusal(Exception):
    """Why a node has to stay in PyTorch."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Refusal(otherwise)


class Value:
    """A constant, a result of a call, or a tensor of PyTorch's graph. Only the last kind has a shape, and the strides
    and offset that it would have in eager mode."""

    def __init__(self, dtype: torch.dtype, name: str = "", shape: Sequence[int] = ()) -> None:
        self.dtype, self.name, self.shape = dtype, name or f"%{next(_numbers)}", list(shape)
        self.strides: list[int] = []
        self.offset = 0
        self.call: Call | None = None
        self.data: Array | None = None

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        result = onnx("Cast", self, to=TYPES[dtype].onnx, dtype=dtype)
        result.shape = self.shape
        return result

    def _combine(self, kind: str, other: Any, dtype: torch.dtype | None = None) -> "Value":
        is_identity = kind == "Mul" and other == 1
        return self if is_identity else onnx(kind, self, other, dtype=dtype)

    def __neg__(self) -> "Value":
        return onnx("Neg", self)

    __add__ = partialmethod(_combine, "Add")
    __sub__ = partialmethod(_combine, "Sub")
    __mul__ = partialmethod(_combine, "Mul")
    __truediv__ = partialmethod(_combine, "Div")
    __lt__ = partialmethod(_combine, "Less", dtype=torch.bool)
    __le__ = partialmethod(_combine, "LessOrEqual", dtype=torch.bool)
    __gt__ = partialmethod(_combine, "Greater", dtype=torch.bool)
    __ge__ = partialmethod(_combine, "GreaterOrEqual", dtype=torch.bool)


@dataclass(eq=False)
class Call:
    kind: str
    opset: int
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]


def typed(x: Any, dtype: torch.dtype) -> Value:
    """A value, or one or more numbers, in the given type."""
    if isinstance(x, Value):
        return x.to(dtype)
    constant = Value(dtype)
    try:
        with np.errstate(over="ignore"):
            constant.data = np.array(x, DTYPES[TYPES[dtype].snug])
    except (OverflowError, TypeError, ValueError):
        raise Refusal(f"{x} does not fit {dtype}") from None
    return constant


def _apply(opset: int, kind: str, inputs: Sequence[Any], results: Sequence[Any], attributes: dict[str, Any]) -> Any:
    """A number has the type of the first input, as do results unless stated. A list is of indices or extents."""
    usual = inputs[0].dtype
    operands = [
        x if x is None or isinstance(x, Value) else typed(x, torch.int64 if isinstance(x, list) else usual)
        for x in inputs
    ]
    made = Call(kind, opset, operands, [Value(dtype or usual) for dtype in results], attributes)
    for output in made.outputs:
        output.call = made
    return made.outputs if len(results) > 1 else made.outputs[0]


def onnx(kind: str, *inputs: Any, dtype: Any = None, more: Sequence[Any] = (), **attributes: Any) -> Any:
    return _apply(OPSET, kind, inputs, [dtype, *more], attributes)


def onednn(kind: str, *inputs: Any, results: int = 1, **attributes: Any) -> Any:
    return _apply(0, kind, inputs, [None] * results, attributes)


def named(x: Value, like: Value) -> Call:
    """The call that gives x the name and type of a tensor of PyTorch's graph."""
    return Call("Identity", OPSET, [x.to(like.dtype)], [like], {})


def _attribute(name: str, value: Any) -> Attribute:
    if isinstance(value, str):
        return Attribute(name.encode(), STRING, 1, string=value.encode())
    if isinstance(value, float):
        return Attribute(name.encode(), FLOATS, 1, floats=(c_float * 1)(value))
    ints = value if isinstance(value, list) else [value]
    return Attribute(name.encode(), INTS, len(ints), ints=(c_int64 * len(ints))(*ints))


def _names(values: Sequence[Value | None]) -> Any:
    return (c_char_p * len(values))(*[x.name.encode() if x else None for x in values])


class Builder:
    """Fills one of the library's graphs, and keeps alive the constants that it borrows."""

    def __init__(self) -> None:
        self.handle = Handle(library.snug_graph_free)
        call(library.snug_graph_create, byref(self.handle))
        self._added: set[Call | Value] = set()

    def describe(self, x: Value, strides: Sequence[int] | None = None, **flags: bool) -> None:
        shape, axes = x.shape if x.data is None else x.data.shape, c_int64 * MAX_RANK
        layout = axes(*shape), axes(*strides or ()), strides is not None
        tensor = Tensor(x.name.encode(), TYPES[x.dtype].snug, len(shape), *layout, **flags)
        data = None if x.data is None else c_void_p(x.data.ctypes.data)
        call(library.snug_graph_add_tensor, self.handle, byref(tensor), data)

    def add_output(self, x: Value, strides: Sequence[int] | None) -> None:
        self.describe(x, strides, any_layout=strides is None)
        call(library.snug_graph_mark_output, self.handle, x.name.encode())

    def add_calls(self, calls: Iterable[Call], name: str) -> None:
        """Adds the calls, after the calls and constants that they are made from."""
        for made in calls:
            for x in made.inputs:
                if x and x.call and x.call not in self._added:
                    self.add_calls([x.call], name)
                elif x and x.data is not None:
                    self.describe(x)
            self._added.add(made)
            attributes = [_attribute(*item) for item in made.attributes.items()]
            lists = _names(made.inputs), _names(made.outputs), (Attribute * len(attributes))(*attributes)
            op = Op(made.kind.encode(), name.encode(), *lists, *map(len, lists), made.opset)
            call(library.snug_graph_add_op, self.handle, byref(op))
