"""Times every kind of op, and every interface, on three sizes, and prints them worst first.

    python bench/sweep.py --snug build/tools/snug [--only REGEX] [--sizes usual]

Ops run through the C API of $SNUG_LIBRARY: ONNX's beside ONNX Runtime and OpenVINO, and oneDNN's beside oneDNN. A
ratio is the best peer's least time over snug's. "growth" is the tenfold size's time over ten times the usual size's.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import engines
import graphs
import numpy as np
from isolated import isolated
from sweep_cases import SIZES, Case, read_cases, write_json, write_onnx
from sweep_interfaces import INTERFACES, Times

HERE = Path(__file__).resolve().parent
THREADS, SECONDS = len(os.sched_getaffinity(0)), 0.02
Row = tuple[str, str, Times]  # what, and its size


def onnx_run(engine: str, case: Case, folder: Path) -> graphs.Run:
    path = folder / "op.onnx"
    inputs = write_onnx(case, path)
    if engine != "snug":
        return getattr(engines, engine)(str(path), inputs, THREADS)()[0]

    from onednn_graph import aligned  # loading OpenMP ties this process to one core, which the peers must not inherit

    def memory_for(name: str, size: int) -> np.ndarray:
        memory = aligned(size)
        memory[...] = np.frombuffer(inputs[name].tobytes(), np.uint8) if name in inputs else 0
        return memory

    return graphs.through_c(path, memory_for)


def json_run(engine: str, case: Case, folder: Path) -> graphs.Run:
    write_json(case, folder / "op.json")
    return getattr(graphs, f"on_{engine}")(folder / "op.json")


def time_cases(make_run: Callable[[Case], graphs.Run], cases: list[Case]) -> list[float | None]:
    """None for those that the engine refuses."""

    def seconds(case: Case) -> float | None:
        try:
            return graphs.least_seconds(make_run(case), SECONDS)
        except (Exception, SystemExit):
            return None

    return [seconds(case) for case in cases]


def sweep_ops(size: str, only: str, folder: Path, kept: dict[str, Times]) -> Iterator[Row]:
    """Each engine has a process of its own, so that their threads do not compete."""
    for table, run, peers in (("onnx", onnx_run, ["onnxruntime", "openvino"]), ("onednn", json_run, ["onednn"])):
        cases = [case for case in read_cases(HERE / f"sweep_{table}.txt", size) if re.search(only, str(case))]
        times = {str(case): kept.setdefault(f"{table} {case} {size}", {}) for case in cases}
        for engine in ["snug", *peers]:
            wanted = [case for case in cases if engine == "snug" or engine not in times[str(case)]]
            seconds = isolated(partial(time_cases, partial(run, engine, folder=folder), wanted), engine) or []
            for case, own in zip(wanted, seconds, strict=False):
                times[str(case)][engine] = own
        yield from ((name, size, own) for name, own in times.items())


def best_peer(times: Times) -> tuple[float, str] | None:
    return min(((seconds, engine) for engine, seconds in times.items() if seconds and engine != "snug"), default=None)


def report(rows: list[Row]) -> None:
    usual = {name: times.get("snug") for name, size, times in rows if size == "usual"}
    lines, ratios = [], []
    for name, size, times in rows:
        own, peer, base = times.get("snug"), best_peer(times), usual.get(name)
        ratio = 0 if not own else peer[0] / own if peer else float("inf")
        ratios += [ratio] if own and peer else []
        growth = f"{own / base / 10:.2f}" if own and base and size == "tenfold" else ""
        theirs = f"{peer[0] * 1e6:10.1f} {peer[1]:11}" if peer else ""
        lines.append((ratio, f"{ratio:6.2f} {(own or 0) * 1e6:10.1f} {theirs:22} {growth:6} {size:7} {name}"))
    print(f"{'ratio':>6} {'snug us':>10} {'peer us':>10} {'':11} growth size")
    print("\n".join(line for _, line in sorted(lines)))
    if ratios:
        behind = sum(ratio < 0.9 for ratio in ratios)
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f} of {len(ratios)}; {behind} are under 0.9")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--snug", type=os.path.abspath, default="build/tools/snug", help="the executable")
    parser.add_argument("--only", default="", help="a regular expression for the rows' names")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--peer-times", type=Path, help="a file that keeps the peers' times from one call to the next")
    args = parser.parse_args()
    kept = json.loads(args.peer_times.read_text()) if args.peer_times and args.peer_times.exists() else {}
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        for size in args.sizes:
            rows += sweep_ops(size, args.only, Path(folder), kept)
            for name, measure in INTERFACES.items():
                if re.search(args.only, name):
                    rows.append((name, size, isolated(partial(measure, args.snug, size, Path(folder)), name) or {}))
    if args.peer_times:
        args.peer_times.write_text(json.dumps(kept))
    report(rows)


if __name__ == "__main__":
    main()
