"""A loaded graph, and its programs for one set of shapes each."""

import os
import threading
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_int64, c_size_t, c_void_p
from typing import Protocol

import numpy as np

from ._library import ALIGNMENT, MAX_RANK, Error, Handle, Options, Tensor, call, library
from ._ports import Array, Port, pointers


class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


Model = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto
Shapes = Mapping[str, Sequence[int]]


def load(path: str | os.PathLike[str]) -> Handle:
    handle = Handle(library.snug_graph_free)
    call(library.snug_graph_load, os.fsencode(path), byref(handle))
    return handle


def load_bytes(content: bytes | bytearray | memoryview) -> Handle:
    with open(os.memfd_create("model"), "wb") as file:
        file.write(content)
        file.flush()
        return load(f"/proc/self/fd/{file.fileno()}")


class Graph:
    """Shapes are state in the library's graph, so whoever sets them holds `lock` until done with them."""

    def __init__(self, model: Model | Handle) -> None:
        if isinstance(model, Handle):
            self.handle, self.title = model, "graph"
        elif isinstance(model, str | os.PathLike):
            self.handle, self.title = load(model), os.path.basename(model)
        else:
            content = model if isinstance(model, bytes | bytearray | memoryview) else model.SerializeToString()
            self.handle, self.title = load_bytes(content), "model"
        self.lock = threading.Lock()
        tensors, count = POINTER(Tensor)(), c_size_t()
        call(library.snug_graph_inputs, self.handle, byref(tensors), byref(count))
        self.inputs = {os.fsdecode(tensors[i].name): tensors[i] for i in range(count.value)}
        self.open = [name for name, t in self.inputs.items() if t.rank < 0 or -1 in t.shape[: t.rank]]
        self._borrowed: dict[str, Array] = {}

    def decides_shapes(self, name: str) -> bool:
        return library.snug_graph_needs_value(self.handle, self.inputs[name].name)

    def _declared(self, name: str, shape: Sequence[int]) -> Tensor:
        if name not in self.inputs:
            raise Error(f"there is no input '{name}'; the inputs are {list(self.inputs)}")
        tensor = Tensor.from_buffer_copy(self.inputs[name])
        if len(shape) > MAX_RANK:
            raise Error(f"input '{name}' cannot have over {MAX_RANK} axes")
        if name in self.open:
            tensor.rank, tensor.shape = len(shape), (c_int64 * MAX_RANK)(*shape)
        return tensor

    def set_value(self, name: str, value: Array) -> None:
        tensor = self._declared(name, value.shape)
        tensor.strided = False
        memory = Port(tensor).memory_for(value)
        call(library.snug_graph_add_tensor, self.handle, byref(tensor), c_void_p(memory.ctypes.data))
        self._borrowed[name] = memory

    def make_variable(self, name: str) -> None:
        tensor = Tensor.from_buffer_copy(self.inputs[name])
        tensor.constant = False
        call(library.snug_graph_add_tensor, self.handle, byref(tensor), None)

    def specialise(self, shapes: Shapes, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            self.set_value(name, value)
        for name, shape in shapes.items():
            extents = (c_int64 * len(shape))(*shape)
            call(library.snug_graph_set_shape, self.handle, os.fsencode(name), len(shape), extents)


class Compiled:
    """One of the library's programs. Make it while holding the graph's lock."""

    def __init__(self, graph: Graph, options: Options, shapes: Shapes, values: Mapping[str, Array]) -> None:
        self.shapes, self.values = shapes, values
        graph.specialise(shapes, values)
        self.handle = handle = Handle(library.snug_program_free)
        call(library.snug_compile, graph.handle, byref(options), byref(handle))
        self.inputs = [
            Port(library.snug_input(handle, c_size_t(i))[0]) for i in range(library.snug_input_count(handle))
        ]
        self.outputs = [
            Port(library.snug_output(handle, c_size_t(i))[0]) for i in range(library.snug_output_count(handle))
        ]
        self.arena_bytes: int = library.snug_arena_bytes(handle)
        self.persistent_bytes: int = library.snug_persistent_bytes(handle)
        self.shared_bytes: int = library.snug_shared_bytes(handle)
        self.checks_indices: bool = library.snug_checks_indices(handle)
        self.has_arena = not options.caller_arena
        self.lock, self._on_gpu = threading.Lock(), bool(options.device)

    def run(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        inputs = [port.memory_for(arrays[port.name]) for port in self.inputs]
        outputs = [port.new_memory() for port in self.outputs]
        arguments = library.snug_execute, self.handle, pointers(inputs), pointers(outputs)
        if self.lock.acquire(blocking=self._on_gpu):
            try:
                call(*arguments, None)
            finally:
                self.lock.release()
        else:
            arena = np.empty(self.arena_bytes + ALIGNMENT, np.uint8)
            call(*arguments, c_void_p(arena.ctypes.data + -arena.ctypes.data % ALIGNMENT))
        return {port.name: port.array_in(memory) for port, memory in zip(self.outputs, outputs, strict=True)}
