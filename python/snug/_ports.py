"""Arrays in the types and layouts of a program's ports."""

import ctypes
import math
import os
from typing import Any

import ml_dtypes
import numpy as np

from ._library import Error, Tensor

Array = np.ndarray[Any, Any]

# In the order of snug_dtype.
DTYPES: list[Any] = [None, np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
DTYPES += [np.int64, np.int32, np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4, np.bool_]
DTYPES += [np.float64, np.uint32, np.int16, np.uint16]


def is_on_gpu(value: Any) -> bool:
    """By DLPack's number for CUDA."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == 2


def as_array(value: Any) -> Array:
    """Shares the memory of an array or a DLPack tensor."""
    if isinstance(value, np.ndarray):
        return value
    if is_on_gpu(value):
        raise Error("a CUDA tensor needs device='cuda', and cannot be a constant or decide a shape")
    return np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(value)


class Port:
    def __init__(self, tensor: Tensor) -> None:
        self.name = os.fsdecode(tensor.name)
        self.dtype = np.dtype(DTYPES[tensor.dtype])
        self.shape = tuple(tensor.shape[: tensor.rank])
        dense = [math.prod(self.shape[axis + 1 :]) for axis in range(tensor.rank)]
        steps = tensor.strides[: tensor.rank] if tensor.strided and 0 not in self.shape else dense
        axes = list(zip(self.shape, steps, dense, strict=True))
        self.strides = tuple(step * self.dtype.itemsize for step in steps)
        self.span = 1 + sum((extent - 1) * step for extent, step, _ in axes) if 0 not in self.shape else 0
        self.is_nibbles = self.dtype in (ml_dtypes.int4, ml_dtypes.uint4)
        self.is_plain = not self.is_nibbles and all(extent == 1 or step == usual for extent, step, usual in axes)

    def _view(self, elements: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, elements, strides=self.strides)

    def _elements(self) -> Array:
        """Room for an even number of them, so that 4-bit ones pair up."""
        return np.zeros((self.span + self.span % 2) * self.dtype.itemsize, np.uint8)

    def memory_for(self, array: Array) -> Array:
        """The array itself if the library can read it as it is, or else a copy."""
        if array.shape != self.shape:
            raise Error(f"input '{self.name}' has shape {self.shape}, but was given {array.shape}")
        flags = array.flags
        fits = flags.c_contiguous if self.is_plain else array.strides == self.strides and not self.is_nibbles
        if fits and flags.aligned and array.dtype == self.dtype:
            return array
        if not np.can_cast(
            array.dtype, np.int64 if self.dtype.name.startswith(("int", "uint")) else np.float64, "same_kind"
        ):
            raise Error(f"input '{self.name}' is {self.dtype}, but was given {array.dtype}")
        elements = self._elements()
        np.copyto(self._view(elements), array, "unsafe")
        return elements[::2] & 15 | elements[1::2] << 4 if self.is_nibbles else elements

    def new_memory(self) -> Array:
        return np.empty(self.shape, self.dtype) if self.is_plain else self._elements()

    def array_in(self, memory: Array) -> Array:
        if self.is_nibbles:
            memory = np.stack([memory & 15, memory >> 4], axis=1)
        return memory if self.is_plain else self._view(memory)


def pointers(arrays: list[Array]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(arrays))(*[array.ctypes.data for array in arrays])
