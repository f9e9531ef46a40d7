"""A stretch of an FX graph as one of the library's programs."""

from collections.abc import Collection, Mapping, Sequence
from ctypes import c_void_p
from typing import Any

import torch
from torch.fx import Node

from .._cuda import addresses, enqueue
from .._graph import Compiled, Graph
from .._library import Options, call, library
from .._plan import Plan
from ._memory import Recycler, new_tensor, shared_arena
from ._values import Builder, Call, Value

Strides = Sequence[int]
Values = dict[Node, Any]


class Result:
    """An output port."""

    def __init__(self, node: Node, value: Value, strides: list[int], span: int, gpu: torch.device | None) -> None:
        self.node, self.strides, self.size = node, strides, span * value.dtype.itemsize
        self._layout = value.dtype, value.shape, strides
        self.recycler: Recycler | None = None
        self._gpu = gpu

    def new(self) -> torch.Tensor:
        if self._gpu:
            dtype, shape, strides = self._layout
            return torch.empty_strided(shape, strides, dtype=dtype, device=self._gpu)
        return self.recycler.take(self.size, *self._layout) if self.recycler else new_tensor(self.size, *self._layout)


class Segment:
    """An output without strides gets those that suit the program."""

    def __init__(
        self,
        calls: Mapping[Node, list[Call]],
        inputs: Mapping[Node, tuple[Value, Strides]],
        outputs: Mapping[Node, tuple[Value, Strides | None]],
        frozen: Collection[Node],
        options: Options,
    ) -> None:
        self._gpu = torch.device("cuda", options.gpu) if options.device else None
        self._builder = builder = Builder()
        for node, (value, strides) in inputs.items():
            builder.describe(value, strides, constant=node in frozen)
        for node, made in calls.items():
            builder.add_calls(made, node.name)
        for output in outputs.values():
            builder.add_output(*output)
        graph = Graph(builder.handle)
        self.compiled = Compiled(graph, options, {}, {})
        self.plan = Plan(graph, self.compiled)
        by_name = {node.name: node for node in inputs}
        self._inputs = [by_name[port.name] for port in self.compiled.inputs]
        self.results = [
            Result(node, value, [stride // port.dtype.itemsize for stride in port.strides], port.span, self._gpu)
            for (node, (value, _)), port in zip(outputs.items(), self.compiled.outputs, strict=True)
        ]
        self._take_arena = new_tensor if options.arena_limit else shared_arena.take
        self._owns_arena = not options.caller_arena
        self.held_bytes = self.compiled.persistent_bytes + self._owns_arena * self.compiled.arena_bytes
        self._variables = [(port, node) for port, node in enumerate(self._inputs) if node not in frozen]

    def bind(self, values: Values) -> None:
        """Packs the frozen weights, which later calls then do without."""
        call(library.snug_bind, self.compiled.handle, addresses([values[node] for node in self._inputs]))

    def __call__(self, values: Values) -> None:
        inputs = (c_void_p * len(self._inputs))()
        for port, node in self._variables:
            inputs[port] = values[node].data_ptr()
        outputs = [result.new() for result in self.results]
        if self._gpu:
            enqueue(self.compiled, inputs, outputs, self._gpu)
        else:
            size = self.compiled.arena_bytes
            arena = None if self._owns_arena else self._take_arena(size, torch.uint8, [size], [1])
            address = None if arena is None else c_void_p(arena.data_ptr())
            call(library.snug_execute, self.compiled.handle, inputs, addresses(outputs), address)
        values.update(zip([result.node for result in self.results], outputs, strict=True))
