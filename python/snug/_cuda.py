"""Runs on tensors that are on the GPU already, with PyTorch's memory and its current stream."""

from collections.abc import Mapping, Sequence
from ctypes import c_void_p
from typing import Any

import torch

from ._graph import Compiled
from ._library import Error, call, library
from ._ports import Port


def addresses(tensors: Sequence[torch.Tensor]) -> Any:
    return (c_void_p * len(tensors))(*[tensor.data_ptr() for tensor in tensors])


def allows_tf32() -> bool:
    """For both matmuls and convolutions."""
    return torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "tf32"


def enqueue(compiled: Compiled, inputs: Any, outputs: Sequence[torch.Tensor], device: torch.device) -> None:
    """Waits only if an index may be out of range, so that the error is this call's."""
    arena = None if compiled.has_arena else torch.empty(compiled.arena_bytes, dtype=torch.uint8, device=device)
    address = None if arena is None else c_void_p(arena.data_ptr())
    stream = c_void_p(torch.cuda.current_stream(device).cuda_stream)
    with compiled.lock:
        call(library.snug_enqueue, compiled.handle, inputs, addresses(outputs), address, stream)
        if compiled.checks_indices and not torch.cuda.is_current_stream_capturing():
            call(library.snug_wait, compiled.handle, stream)


def _layout(port: Port) -> tuple[torch.dtype, tuple[int, ...]]:
    if port.is_nibbles:
        raise Error(f"PyTorch has no type for '{port.name}', which is {port.dtype}: pass NumPy arrays")
    return getattr(torch, port.dtype.name), tuple(stride // port.dtype.itemsize for stride in port.strides)


def _new_tensor(port: Port, device: torch.device) -> torch.Tensor:
    dtype, strides = _layout(port)
    return torch.empty_strided(port.shape, strides, dtype=dtype, device=device)


def _tensor_for(port: Port, value: Any, device: torch.device) -> torch.Tensor:
    """The tensor itself if the library can read it as it is, or else a copy."""
    x, (dtype, strides) = torch.as_tensor(value).detach(), _layout(port)
    if x.shape != port.shape:
        raise Error(f"input '{port.name}' has shape {port.shape}, but was given {tuple(x.shape)}")
    if not torch.can_cast(x.dtype, dtype):
        raise Error(f"input '{port.name}' is {port.dtype}, but was given {x.dtype}")
    fits = x.is_contiguous() if port.is_plain else x.stride() == strides
    return x if fits and x.dtype == dtype and x.device == device else _new_tensor(port, device).copy_(x)


def run(compiled: Compiled, values: Mapping[str, Any], gpu: int) -> dict[str, torch.Tensor]:
    device = torch.device("cuda", gpu)
    inputs = [_tensor_for(port, values[port.name], device) for port in compiled.inputs]
    outputs = [_new_tensor(port, device) for port in compiled.outputs]
    enqueue(compiled, addresses(inputs), outputs, device)
    return {port.name: x for port, x in zip(compiled.outputs, outputs, strict=True)}
