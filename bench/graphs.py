"""Times oneDNN Graph's JSON graphs on snug and on oneDNN, and prints their ratios, worst first.

    python bench/graphs.py $SNUG_CORPUS/onednn-graphs --peer-times onednn.json

Both get every CPU that the process may use, and inputs of ones. oneDNN is found in $SNUG_PEERS, and snug in
$SNUG_LIBRARY.
"""

import argparse
import ctypes as C
import json
import math
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from isolated import isolated

# Unbound threads may start out on one core, where a short run takes milliseconds. OpenMP reads this as it is loaded.
os.environ.setdefault("OMP_PROC_BIND", "true")
import onednn_graph  # noqa: E402

LONG_RUN = 2  # seconds, beside which warming up hardly shows
Run = Callable[[], object]
Engine = Callable[[Path], Run]


def on_onednn(path: Path) -> Run:
    compiled = onednn_graph.Compiled(json.loads(path.read_text()))
    for view in compiled.inputs.values():
        view[...] = 1
    return compiled.run


def ones(size: int, dtype: str) -> np.ndarray:
    memory = onednn_graph.aligned(size)
    memory.view(onednn_graph.DTYPES.get(dtype, (0, np.uint8))[1])[...] = 1
    return memory


def on_snug(path: Path) -> Run:
    ops = json.loads(path.read_text())["graph"]
    dtypes = {str(t["id"]): t["dtype"] for op in ops for t in op["inputs"] + op["outputs"]}
    return through_c(path, lambda name, size: ones(size, dtypes[name]))


def through_c(path: Path, memory_for: Callable[[str, int], np.ndarray]) -> Run:
    """`import snug` would allocate the outputs of each run. `memory_for` gets each port's name and bytes."""
    lib = C.CDLL(os.environ.get("SNUG_LIBRARY", "libsnug.so"))
    lib.snug_input.restype = lib.snug_output.restype = C.POINTER(C.c_char_p)  # a tensor begins with its name
    lib.snug_tensor_bytes.restype = C.c_size_t
    graph, program = C.c_void_p(), C.c_void_p()
    assert not lib.snug_graph_load(bytes(path), C.byref(graph), None)
    assert not lib.snug_compile(graph, None, C.byref(program), None)

    def ports(tensor: Callable, count: int) -> Any:
        tensors = [tensor(program, C.c_size_t(i)) for i in range(count)]
        buffers = [memory_for(t[0].decode(), lib.snug_tensor_bytes(t)) for t in tensors]
        pointers: Any = (C.c_void_p * count)(*(buffer.ctypes.data for buffer in buffers))
        pointers.buffers = buffers  # keeps them alive
        return pointers

    inputs = ports(lib.snug_input, lib.snug_input_count(program))
    outputs = ports(lib.snug_output, lib.snug_output_count(program))
    assert not lib.snug_bind(program, inputs, None)
    assert not lib.snug_execute(program, inputs, outputs, None, None)
    return lambda: lib.snug_execute(program, inputs, outputs, None, None)


def least_seconds(run: Run, budget: float) -> float:
    """The first run warms up, unless it is long."""
    times: list[float] = []
    deadline = math.inf
    while (start := time.perf_counter()) < deadline:
        run()
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            deadline = start + times[0] + min(budget, LONG_RUN - times[0])
    return min(times)


def measure(engine: Engine, path: Path, budget: float) -> float | None:
    return isolated(lambda: least_seconds(engine(path), budget), f"{engine.__name__} {path.stem}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path, help="graphs, or folders of them")
    parser.add_argument("--seconds", type=float, default=0.2, help="to spend on each graph and engine")
    parser.add_argument("--peer-times", type=Path, help="a file that keeps oneDNN's times from one call to the next")
    args = parser.parse_args()
    peer = json.loads(args.peer_times.read_text()) if args.peer_times and args.peer_times.exists() else {}
    rows = []
    for path in (file for given in args.paths for file in sorted(given.rglob("*.json")) or [given]):
        name = "/".join(path.with_suffix("").parts[-3:])
        if name not in peer:
            peer[name] = measure(on_onednn, path, args.seconds)
            if args.peer_times:
                args.peer_times.write_text(json.dumps(peer))
        if peer[name] and (own := measure(on_snug, path, args.seconds)):
            rows.append((peer[name] / own, own, peer[name], name))
    print(f"{'ratio':>7} {'snug ms':>10} {'oneDNN ms':>10}  graph")
    for ratio, own, theirs, name in sorted(rows):
        print(f"{ratio:7.2f} {own * 1e3:10.4f} {theirs * 1e3:10.4f}  {name}")
    if rows:
        mean = statistics.geometric_mean(row[0] for row in rows)
        print(f"geometric mean {mean:.2f} of the {len(rows)} graphs that both run")


if __name__ == "__main__":
    main()
