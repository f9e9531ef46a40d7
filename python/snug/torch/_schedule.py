"""An FX graph for one set of shapes and strides, as a list of steps: programs, and the ops that PyTorch runs."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .._cuda import allows_tf32
from .._library import DEVICES, Error, Options, OverLimitError
from ._frozen import Frozen
from ._lowering import Sizes, device_of, traced
from ._memory import Recycler
from ._segment import Segment, Strides, Values
from ._split import Split, size_of

Step = Callable[[Values], None]

PORTIONS = 12  # of a memory limit
WORTH_RECYCLING = 32 << 10  # bytes; smaller blocks come more quickly from the allocator


@dataclass(frozen=True)
class Task:
    """A graph and what is known about it."""

    module: GraphModule
    direction: str  # inference, forward or backward
    exact: bool
    memory_limit: int
    n_visible: int | None = None  # the outputs after these are saved for the backward pass, in any layout
    weights: Collection[int] = ()  # the inputs that are parameters or buffers, and that the graph does not change
    freeze: bool = False


def run_in_pytorch(node: Node, values: Values) -> None:
    with torch._C._DisableAutocast(), torch.no_grad():
        values[node] = node.target(*map_arg(node.args, values.get), **map_arg(node.kwargs, values.get))


def restride(node: Node, strides: Strides, values: Values) -> None:
    x = values[node]
    if any(extent > 1 and has != wanted for extent, has, wanted in zip(x.shape, x.stride(), strides, strict=True)):
        with torch.no_grad():
            values[node] = x.new_empty_strided(x.shape, strides).copy_(x)


def discard(nodes: list[Node], values: Values) -> None:
    for node in nodes:
        del values[node]


class Schedule:
    """`given` has the strides of the inputs that may differ from the traced ones."""

    def __init__(self, task: Task, sizes: Sizes, given: dict[Node, Strides], plan_only: bool = False) -> None:
        self._task, self._sizes, self._plan_only = task, sizes, plan_only
        graph = task.module.graph
        sizes.device = device_of(graph)
        self._inputs, self._output = graph.find_nodes(op="placeholder"), graph.output_node()
        self._outputs: Any = self._output.args[0]
        self._frozen = {self._inputs[i] for i in task.weights if task.freeze}
        self._counted = self._activation_sizes() if task.memory_limit else {}
        vetoes: dict[str, str] = {}
        while True:
            self.split, self.strides = Split(graph, sizes, vetoes), dict(given)
            try:
                self._arrange()
                break
            except Error as error:
                # The library has the last word on what it can do, and its message starts with the op.
                culprit = re.match(r"\w+ '(\w+)': (.*)", str(error))
                if not culprit or culprit[1] in vetoes:
                    raise
                vetoes[culprit[1]] = culprit[2]
        self._constants = self.split.numbers | {
            node: torch.fx.graph_module._get_attr(task.module, node.target) for node in graph.find_nodes(op="get_attr")
        }
        self._weights = Frozen(task.weights)
        unpacked = set(self._inputs) - (self._frozen - self._for_pytorch)
        self._always_read = [(node, at) for at, node in enumerate(self._inputs) if node in unpacked]
        binds = [segment.bind for segment in self.segments]
        self._usual_steps = [step for step in self.steps if step not in binds]

    def _activation_sizes(self) -> dict[Node, int]:
        """What counts against a memory limit: all but the caller's own tensors and the gradients that go to them."""
        is_backward = self._task.direction == "backward"
        callers = {x for x in self._inputs if not is_backward or x.name.startswith(("primals", "tangents"))}
        split = Split(self._task.module.graph, self._sizes, {})
        callers.update(split.sources(self._output)[0] if is_backward else ())
        return {node: size_of(node, self._sizes) for node in split.nodes if node not in callers}

    def _traced_strides(self, node: Node) -> list[int]:
        return self._sizes.of(traced(node).stride())

    def _arrange(self) -> None:
        split, limit = self.split, self._task.memory_limit
        stages = [*split.stages(self._lasting_sizes(), limit / PORTIONS or math.inf), (False, [self._output])]
        reads = [dict.fromkeys(x for node in nodes for x in split.sources(node)[0]) for _, nodes in stages]
        last_read = {x: at for at, operands in enumerate(reads) for x in operands}
        self._for_pytorch = self._seen_by_pytorch()
        self.steps: list[Step] = []
        self.segments: list[Segment] = []
        self.peak_bytes = 0
        live = dict.fromkeys(x for x in self._inputs if x not in split.numbers)
        for at, (is_program, nodes) in enumerate(stages):
            results = [node for node in nodes if last_read.get(node, at) > at]
            live |= dict.fromkeys(results)
            if not is_program:
                live |= dict.fromkeys(self._add_pytorch(nodes))
            elif results:
                self._add_program(nodes, [x for x in reads[at] if x not in nodes], results, live)
            dead = [x for x in live if last_read.get(x, at) <= at and at < len(stages) - 1]
            self.steps.append(partial(discard, [x for x in dead if x not in self._frozen]))
            discard(dead, live)

    def _lasting_sizes(self) -> dict[Node, int]:
        ends = [*self._inputs, *self.split.sources(self._output)[0]]
        return {node: self._counted.get(node, 0) for node in ends}

    def _seen_by_pytorch(self) -> set[Node]:
        """Such a tensor has to have the strides that it was traced with, since views of it rely on them."""
        split, outputs = self.split, self._outputs
        readers = [*split.refusals, *filter(split.is_free, self._output.all_input_nodes)]
        return {x for node in readers for x in split.sources(node)[0]} | set(outputs[: self._task.n_visible])

    def _add_pytorch(self, nodes: list[Node]) -> list[Node]:
        """Returns all that it computes, views included."""
        computed: dict[Node, None] = {}
        for node in nodes:
            operands, views = self.split.sources(node)
            for x in operands:
                if x in self._for_pytorch and x in self.strides and list(self.strides[x]) != self._expected(x):
                    self.strides[x] = self._traced_strides(x)
                    self.steps.append(partial(restride, x, self.strides[x]))
            for x in [*views, node] if node is not self._output else views:
                if x not in computed:
                    self.steps.append(partial(run_in_pytorch, x))
                computed[x] = None
        return list(computed)

    def _expected(self, node: Node) -> list[int]:
        """The traced strides if the tensor can be given them, and otherwise those that it has."""
        known = all(not isinstance(n, torch.SymInt) or n.node.hint is not None for n in traced(node).stride())
        return self._traced_strides(node) if known and 0 not in self._traced_strides(node) else list(self.strides[node])

    def _add_program(
        self, nodes: list[Node], operands: list[Node], results: list[Node], live: Collection[Node]
    ) -> None:
        split, value_of, limit = self.split, self._sizes.operand, self._task.memory_limit
        for x in operands:
            if x not in self.strides:
                self.strides[x] = self._traced_strides(x)
                self.steps.append(partial(restride, x, self.strides[x]))
        calls = {x: split.calls[x] for node in nodes for x in [*split.sources(node)[1], node]}
        inputs = {x: (value_of(x), self.strides[x]) for x in operands}
        outputs = {x: (value_of(x), self._traced_strides(x) if x in self._for_pytorch else None) for x in results}
        held = sum(self._counted.get(x, 0) for x in live)
        if limit and held >= limit:
            raise OverLimitError(f"the tensors that the {self._task.direction} pass holds come to {held} bytes")
        options = Options(torch.get_num_threads(), exact=self._task.exact, plan_only=self._plan_only)
        options.caller_arena = bool(limit) or not self._frozen  # the library's own lies in huge pages
        if self._sizes.device and self._sizes.device.type == "cuda":
            options.device, options.gpu, options.caller_arena = DEVICES.index("cuda"), self._sizes.device.index, True
            options.tf32 = allows_tf32()
        options.arena_limit = limit and limit - held
        segment = Segment(calls, inputs, outputs, self._frozen, options)
        for result in segment.results:
            self.strides[result.node] = result.strides
            is_kept = not limit and result.node not in self._for_pytorch and result.size >= WORTH_RECYCLING
            result.recycler = Recycler() if is_kept else None
        self.peak_bytes = max(self.peak_bytes, held + segment.compiled.arena_bytes)
        self.segments.append(segment)
        self.steps += [segment.bind, segment] if self._frozen else [segment]

    def __call__(self, arguments: list[Any]) -> Any:
        """Empties the list, so that a saved tensor is freed after its last use."""
        if not self._frozen:
            return self._run(self.steps, self._always_read, arguments)
        with self._weights.lock:
            if self._weights.are_among(arguments):
                return self._run(self._usual_steps, self._always_read, arguments)
            self._weights.forget()
            results = self._run(self.steps, [(node, at) for at, node in enumerate(self._inputs)], arguments.copy())
            self._weights.remember(arguments)
            return results

    def _run(self, steps: list[Step], inputs: list[tuple[Node, int]], arguments: list[Any]) -> Any:
        values = self._constants | {node: arguments[at] for node, at in inputs}
        arguments.clear()
        for step in steps:
            step(values)
        return [values[x] if isinstance(x, Node) else x for x in self._outputs]

    def release(self) -> None:
        """Lets go of the memory that was kept for the next run."""
        for segment in self.segments:
            for result in segment.results:
                if result.recycler:
                    result.recycler.release()
