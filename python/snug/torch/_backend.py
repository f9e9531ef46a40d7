"""The function that torch.compile calls, and the functions that it gets back."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

from .._cuda import allows_tf32
from .._library import Error, UnsupportedError
from .._program import Size, _bytes_in, _limit
from ._decompositions import decompositions
from ._lowering import Sizes, device_of, traced
from ._report import Report, report_on
from ._saving import partition
from ._schedule import Schedule, Task

log = logging.getLogger("snug")

# What a cached schedule is taken to hold besides packed weights: chiefly its plans.
SCHEDULE_BYTES = 16 << 20


@dataclass(frozen=True)
class Settings:
    """The `options` of torch.compile."""

    memory_limit: Size | None = None
    freeze: bool = False
    exact: bool = False
    strict: bool = False
    cache_limit: Size = "1GiB"


def layout_of(x: Any) -> Any:
    return (x.shape, x.stride()) if isinstance(x, torch.Tensor) else x if isinstance(x, int) else None


class Function:
    """Runs one graph, and compiles it for each new set of shapes, strides and threads."""

    def __init__(self, task: Task, settings: Settings) -> None:
        self._boxed_call = True  # tells AOT autograd to pass the arguments as a list
        self._task, self._settings = task, settings
        self._cache: dict[Any, Schedule] = {}  # the least recently used first
        self._key: Any = None
        inputs = task.module.graph.find_nodes(op="placeholder")
        self._varying = [i for i in range(len(inputs)) if i not in task.weights]  # Dynamo guards the others' layouts
        self._on_gpu = device_of(task.module.graph).type == "cuda"
        self._lock = threading.Lock()
        self.report: Report | None = None
        _functions[self] = None

    def __call__(self, arguments: list[Any]) -> Any:
        layouts = [layout_of(arguments[i]) for i in self._varying]
        key = allows_tf32() if self._on_gpu else torch.get_num_threads(), layouts
        with self._lock:
            if key != self._key:
                self._switch((key[0], *layouts), arguments)
                self._key = key
            schedule = self._latest
        return schedule(arguments)

    def _switch(self, key: Any, arguments: list[Any]) -> None:
        start = time.perf_counter()
        if self._key:
            self._latest.release()
        is_new = key not in self._cache
        schedule = self._compile(arguments) if is_new else self._cache.pop(key)
        report = report_on(self._task.direction, schedule, time.perf_counter() - start)
        if report.left_to_pytorch and self._settings.strict:
            raise UnsupportedError(str(report))
        if report.left_to_pytorch and not self.report:
            log.warning("snug: %s", report)
        self.report = report
        self._latest: Schedule = schedule
        self._cache[key] = schedule
        while len(self._cache) > 1 and self._cached_bytes() > _bytes_in(self._settings.cache_limit):
            del self._cache[next(iter(self._cache))]

    def _cached_bytes(self) -> int:
        segments = [segment for schedule in self._cache.values() for segment in schedule.segments]
        return sum(segment.held_bytes for segment in segments) + SCHEDULE_BYTES * len(self._cache)

    def _compile(self, arguments: list[Any]) -> Schedule:
        given = dict(zip(self._task.module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        tensors = {node: x for node, x in given.items() if isinstance(x, torch.Tensor)}
        bindings = [(traced(node), x) for node, x in given.items()]
        bindings += [pair for node, x in tensors.items() for pair in zip(traced(node).shape, x.shape, strict=True)]
        return Schedule(self._task, Sizes(bindings), {node: x.stride() for node, x in tensors.items()})


_functions: weakref.WeakKeyDictionary[Function, None] = weakref.WeakKeyDictionary()


def reports() -> list[Report]:
    """A report for each graph that has run and that torch.compile still holds, in the order of their tracing."""
    return [function.report for function in list(_functions) if function.report]


class Compilation:
    """The callbacks through which AOT autograd hands over the graphs of one function."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._limit = settings, _limit(settings.memory_limit)
        self._n_visible: int | None = None

    def _task(self, direction: str, module: GraphModule) -> Task:
        task = Task(module, direction, self._settings.exact, self._limit)
        if direction != "inference":
            return replace(task, n_visible=self._n_visible if direction == "forward" else None)
        facts: Any = TracingContext.get().fw_metadata
        weights = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
        return replace(task, weights=weights, freeze=self._settings.freeze)

    def compiler(self, direction: str) -> Callable[..., Function]:
        return lambda module, example_inputs: Function(self._task(direction, module), self._settings)

    def partition(self, joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        self._n_visible = settings["num_fwd_outputs"]
        return partition(joint, self._limit, self._task, _joint_inputs=inputs, **settings)


def backend(
    module: GraphModule, example_inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str = ""
) -> Callable[..., Any]:
    """The backend "snug" of torch.compile. See docs/pytorch.md for the options."""
    known = [field.name for field in fields(Settings)]
    if mode or not set(options or ()) <= set(known):
        raise Error(f"the backend takes no mode, and the options {known}, but was given {mode or options}")
    compilation = Compilation(Settings(**options or {}))
    compile_graphs = aot_autograd(
        fw_compiler=compilation.compiler("forward"),
        bw_compiler=compilation.compiler("backward"),
        inference_compiler=compilation.compiler("inference"),
        partition_fn=compilation.partition,
        decompositions=decompositions(),
    )
    # No saved tensor is written over, so a backward pass may be repeated.
    with torch._functorch.config.patch(donated_buffer=False):
        return compile_graphs(module, example_inputs)
