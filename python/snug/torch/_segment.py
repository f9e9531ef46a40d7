"""A stretch of an FX graph as one of the library's programs."""

import threading
from collections.abc import Collection, Mapping, Sequence
from ctypes import c_void_p
from typing import Any

import torch
from torch.fx import Node

from .._graph import Compiled, Graph
from .._library import Options, call, library
from .._plan import Plan
from ._memory import Recycler, shared_arena
from ._values import Builder, Call, Value

Strides = Sequence[int]
Values = dict[Node, Any]


class Result:
    """An output port."""

    def __init__(self, node: Node, value: Value, strides: list[int], span: int) -> None:
        self.node, self.strides, self.size = node, strides, span * value.dtype.itemsize
        self._layout = value.dtype, value.shape, strides
        self.recycler: Recycler | None = None

    def new(self) -> torch.Tensor:
        return (self.recycler or Recycler()).take(self.size, *self._layout)


def addresses(tensors: Sequence[torch.Tensor]) -> Any:
    return (c_void_p * len(tensors))(*[tensor.data_ptr() for tensor in tensors])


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
            Result(node, value, [stride // port.dtype.itemsize for stride in port.strides], port.span)
            for (node, (value, _)), port in zip(outputs.items(), self.compiled.outputs, strict=True)
        ]
        self._arena = None if options.arena_limit else shared_arena
        self._frozen = [node for node in self._inputs if node in frozen]
        self._variables = [(port, node) for port, node in enumerate(self._inputs) if node not in frozen]
        self._bound: list[torch.Tensor] = []  # kept so that no other tensor can get one of their ids
        self._state: object = None
        self._lock = threading.Lock()

    def __call__(self, values: Values) -> None:
        inputs = (c_void_p * len(self._inputs))()
        for port, node in self._variables:
            inputs[port] = values[node].data_ptr()
        if not self._frozen:
            return self._execute(inputs, values)
        with self._lock:
            self._bind(values)
            self._execute(inputs, values)

    def _bind(self, values: Values) -> None:
        """Modules of one class share their compiled code, so even frozen weights may be others than last time."""
        weights = [values[node] for node in self._frozen]
        state = [*map(id, weights), *[weight.is_inference() or weight._version for weight in weights]]
        if state != self._state:
            self._state = None
            call(library.snug_bind, self.compiled.handle, addresses([values[node] for node in self._inputs]))
            self._bound, self._state = weights, state

    def _execute(self, inputs: Any, values: Values) -> None:
        outputs = [result.new() for result in self.results]
        size = self.compiled.arena_bytes
        arena = (self._arena or Recycler()).take(size, torch.uint8, [size], [1])
        call(library.snug_execute, self.compiled.handle, inputs, addresses(outputs), c_void_p(arena.data_ptr()))
        values.update(zip([result.node for result in self.results], outputs, strict=True))
