"""Compiling and running, with a program for each set of input shapes."""

import os
from collections.abc import Hashable, Mapping
from ctypes import byref, c_int64
from typing import Any, Literal

from ._graph import Compiled, Graph, Model, Shapes
from ._library import DEVICES, PLANNERS, SMALLEST, Error, Options, call, library
from ._plan import Plan
from ._ports import Array, as_array, is_on_gpu

Size = int | str

# What a cached program is taken to hold besides its arena and weights: chiefly its plan.
PLAN_BYTES = 1 << 20


def _bytes_held(programs: list[Compiled]) -> int:
    """What they all share outlives the program that made it."""
    own = sum(c.arena_bytes + c.persistent_bytes - c.shared_bytes + PLAN_BYTES for c in programs)
    return own + min(c.shared_bytes for c in programs)


class Program:
    """A compiled model, which threads may share. `snug.compile` makes one."""

    def __init__(
        self, graph: Graph, options: Options, shapes: Shapes, constants: Mapping[str, Any], cache_bytes: int
    ) -> None:
        self._graph, self._options, self._cache_bytes = graph, options, cache_bytes
        self._cache: dict[Hashable, Compiled] = {}  # the least recently used first
        self._latest: Compiled | None = None
        for name, value in constants.items():
            graph.set_value(name, as_array(value))
        self.input_names = [name for name in graph.inputs if name not in constants]
        for name in self.input_names:
            if graph.inputs[name].constant:
                graph.make_variable(name)
        self._deciding = [name for name in self.input_names if graph.decides_shapes(name)]
        self._open = [name for name in graph.open if name not in constants and name not in self._deciding]
        graph.specialise(shapes, {})
        if not self._deciding and (shapes or not self._open):
            self._latest = Compiled(graph, options, shapes, {})
            ports = {port.name: port for port in self._latest.inputs}
            self._latest.shapes = {name: ports[name].shape for name in self._open}
            self._cache[tuple(self._latest.shapes.values()), ()] = self._latest

    def _compiled_for(self, arrays: Mapping[str, Any]) -> Compiled:
        shapes = {name: tuple(arrays[name].shape) for name in self._open}
        values = {name: as_array(arrays[name]).copy() for name in self._deciding}
        key = tuple(shapes.values()), tuple((v.shape, v.dtype, v.tobytes()) for v in values.values())
        with self._graph.lock:
            compiled = self._cache.pop(key, None) or self._compile(shapes, values)
            self._cache[key] = self._latest = compiled
        return compiled

    def _compile(self, shapes: Shapes, values: Mapping[str, Array]) -> Compiled:
        compiled = Compiled(self._graph, self._options, shapes, values)
        while self._cache and _bytes_held([compiled, *self._cache.values()]) > self._cache_bytes:
            del self._cache[next(iter(self._cache))]
        return compiled

    def _current(self) -> Compiled:
        if not self._latest:
            raise Error(f"the plan depends on inputs {self._open + self._deciding}: run the program first")
        return self._latest

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns new arrays by name. An array or DLPack input is copied only if its type or layout differs.

        On a GPU, if any input is a CUDA tensor, the run joins PyTorch's current stream and returns its tensors.
        """
        if len(inputs) != len(self.input_names) or not all(name in inputs for name in self.input_names):
            raise Error(f"the inputs are {self.input_names}, but {list(inputs)} were given")
        on_gpu = self._options.device and any(map(is_on_gpu, inputs.values()))
        arrays = inputs if on_gpu else {name: as_array(value) for name, value in inputs.items()}
        compiled = self._compiled_for(arrays) if self._open or self._deciding else self._current()
        if not on_gpu:
            return compiled.run(arrays)
        from . import _cuda  # only here is PyTorch needed

        return _cuda.run(compiled, arrays, self._options.gpu)

    @property
    def arena_bytes(self) -> int:
        """Every temporary byte of one run. Like `persistent_bytes`, `plan` and `save`, it is for the latest shapes."""
        return self._current().arena_bytes

    @property
    def persistent_bytes(self) -> int:
        return self._current().persistent_bytes

    @property
    def plan(self) -> Plan:
        return Plan(self._graph, self._current())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .snug file, which `snug.compile` and the `snug` command open."""
        compiled = self._current()
        with self._graph.lock:
            self._graph.specialise(compiled.shapes, compiled.values)
            call(library.snug_save, self._graph.handle, byref(self._options), os.fsencode(path))


def _bytes_in(size: Size) -> int:
    result = c_int64()
    call(library.snug_parse_size, str(size).encode(), byref(result))
    return result.value


def _limit(size: Size | None) -> int:
    """In the library 0 means no limit, and no plan can tell a limit of one byte from one of none."""
    return 0 if size is None else max(_bytes_in(size), 1)


def compile(
    model: Model,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    threads: int | None = None,
    arena_limit: Size | None = None,
    memory_limit: Size | None = None,
    planner: Literal["packed", "refcount", "none"] = "packed",
    exact: bool = False,
    no_chains: bool = False,
    flush_subnormals: bool = False,
    solver: str | None = None,
    isa: str | None = None,
    device: str = "cpu",
    tf32: bool = False,
    atomics: bool = False,
    cache_limit: Size = "1GiB",
) -> Program:
    """Compiles an ONNX model, a JSON graph or a saved program, given as a path, as bytes or as an onnx.ModelProto.

    `constants` gives inputs a fixed value; the arrays are kept, and must not change. A model with symbolic extents is
    compiled for `shapes` now, and for other shapes when they are first run; those programs together hold at most
    `cache_limit`, or one of them more. The other options are those of the `snug` command.
    """
    kind, _, number = str(device).partition(":")
    if kind not in DEVICES or not (number or "0").isdecimal():
        raise Error(f"device is '{device}', not 'cpu', 'cuda' or such as 'cuda:1'")
    if planner not in PLANNERS:
        raise Error(f"planner is '{planner}', not one of {PLANNERS}")
    options = Options(
        threads=threads or 0,
        planner=PLANNERS.index(planner),
        arena_limit=SMALLEST if arena_limit == "min" else _limit(arena_limit),
        memory_limit=_limit(memory_limit),
        exact=exact,
        no_chains=no_chains,
        flush_subnormals=flush_subnormals,
        solver=solver and solver.encode(),
        isa=isa and isa.encode(),
        device=DEVICES.index(kind),
        gpu=int(number or 0),
        tf32=tf32,
        atomics=atomics,
    )
    return Program(Graph(model), options, shapes or {}, constants or {}, _bytes_in(cache_limit))
