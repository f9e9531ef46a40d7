"""The C library's types and calls, as snug.h declares them. ctypes releases the GIL during each call."""

import ctypes
import os
from ctypes import POINTER, c_bool, c_char, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from importlib.resources import files
from typing import Any

MAX_RANK, ALIGNMENT, SMALLEST = 12, 64, -1
PLANNERS = ["packed", "refcount", "none"]
DEVICES = ["cpu", "cuda"]


class Error(Exception):
    """A failure of the library, with its message."""


class UnsupportedError(Error):
    """The model is valid, but snug cannot run it."""


class OverLimitError(Error):
    """No plan fits the limit. The message states the least that would."""


ERRORS = {2: UnsupportedError, 5: OverLimitError}


class Tensor(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_int),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
        ("strided", c_bool),
        ("constant", c_bool),
        ("any_layout", c_bool),
    ]


class Attribute(ctypes.Structure):
    _fields_ = [
        ("name", c_char_p),
        ("type", c_int),
        ("count", c_size_t),
        ("ints", POINTER(c_int64)),
        ("floats", POINTER(c_float)),
        ("string", c_char_p),
    ]


class Op(ctypes.Structure):
    _fields_ = [
        ("kind", c_char_p),
        ("name", c_char_p),
        ("inputs", POINTER(c_char_p)),
        ("outputs", POINTER(c_char_p)),
        ("attrs", POINTER(Attribute)),
        ("n_inputs", c_size_t),
        ("n_outputs", c_size_t),
        ("n_attrs", c_size_t),
        ("opset", c_int),
    ]


class Options(ctypes.Structure):
    _fields_ = [
        ("threads", c_int),
        ("planner", c_int),
        ("arena_limit", c_int64),
        ("memory_limit", c_int64),
        ("exact", c_bool),
        ("no_chains", c_bool),
        ("plan_only", c_bool),
        ("caller_arena", c_bool),
        ("unaligned_arena", c_bool),
        ("flush_subnormals", c_bool),
        ("solver", c_char_p),
        ("isa", c_char_p),
        ("allocator", c_void_p * 3),
        ("device", c_int),
        ("gpu", c_int),
        ("tf32", c_bool),
        ("atomics", c_bool),
    ]


class DumpOptions(ctypes.Structure):
    _fields_ = [
        ("format", c_char_p),
        ("title", c_char_p),
        ("why", c_char_p),
        ("graph", c_void_p),
        ("outputs", c_void_p),
        ("inputs", c_void_p),
    ]


Message = c_char * 1024

# Handles are passed as c_void_p and sizes as c_size_t, so only results need declaring.
library = ctypes.CDLL(os.environ.get("SNUG_LIBRARY") or str(files(__package__) / "libsnug.so"))
for name in ("input_count", "output_count", "arena_bytes", "persistent_bytes", "shared_bytes"):
    getattr(library, f"snug_{name}").restype = c_size_t
library.snug_input.restype = library.snug_output.restype = POINTER(Tensor)
library.snug_graph_needs_value.restype = library.snug_checks_indices.restype = c_bool


def call(function: Any, *arguments: object) -> None:
    """Calls a function that takes a snug_error last, and raises its failure."""
    message = Message()
    if status := function(*arguments, message):
        raise ERRORS.get(status, Error)(message.value.decode(errors="replace"))


class Handle(c_void_p):
    """Frees its graph or program when the last user lets go of it."""

    def __init__(self, free: Any) -> None:
        super().__init__()
        self.free = free

    def __del__(self) -> None:
        self.free(self)
