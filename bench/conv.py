"""Times single f32 convolutions on snug and on oneDNN Graph, and prints their ratios, worst first.

    python bench/conv.py shapes_resnet_50_v1_5 shapes_vgg_19 --max-batch 8
    python bench/conv.py -F 2 -n 128 -c 256 -H 17 -W 17 -k 128 -y 1 -x 7 -q 3

Arguments that are not listed here go to `snug conv`. oneDNN is found in $SNUG_PEERS.
"""

import argparse
import json
import math
import os
import signal
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onednn_graph


@dataclass
class Row:
    problem: dict
    snug: dict  # the chosen solver's figures
    best_ms: float  # of all the solvers that were run
    peer_ms: float
    peer_bytes: int

    @property
    def ratio(self) -> float:
        return self.peer_ms / self.snug["ms"]


def tensor(number: int, shape: list[int], channels_last: bool, constant: bool = False) -> dict:
    order = [0, *range(2, len(shape)), 1] if channels_last else list(range(len(shape)))
    strides = [math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))]
    return {"id": number, "dtype": "f32", "shape": shape, "stride": strides, "property_type": "constant" * constant}


def peer_graph(problem: dict, constant_weights: bool) -> dict:
    axes, last = problem["axes"], problem["layout"] == "channels last"
    ins, outs, kernel, strides, dilations, pads = (
        [axis[key] for axis in axes] for key in ("in", "out", "kernel", "stride", "dilation", "pad")
    )
    ends = [
        max((a["out"] - 1) * a["stride"] + (a["kernel"] - 1) * a["dilation"] + 1 - a["in"] - a["pad"], 0) for a in axes
    ]
    x = tensor(0, [problem["batch"], problem["in_channels"], *ins], last)
    y = tensor(1, [problem["batch"], problem["out_channels"], *outs], last)
    constant = constant_weights and problem["direction"] != "backward-weights"
    w = tensor(2, [problem["out_channels"], problem["in_channels"] // problem["groups"], *kernel], last, constant)
    kind, inputs, output, shape = {
        "forward": ("Convolution", [x, w], y, {}),
        "backward-data": ("ConvolutionBackwardData", [y, w], x, {"dst_shape": x["shape"]}),
        "backward-weights": ("ConvolutionBackwardWeights", [x, y], w, {"weights_shape": w["shape"]}),
    }[problem["direction"]]
    lists = {"strides": strides, "dilations": dilations, "pads_begin": pads, "pads_end": ends} | shape
    attrs = {name: {"type": "s64[]", "value": value} for name, value in lists.items()} | {
        "groups": {"type": "s64", "value": problem["groups"]},
        "data_format": {"type": "string", "value": "NCX"},
        "weights_format": {"type": "string", "value": "OIX"},
    }
    return {"graph": [{"id": 0, "kind": kind, "attrs": attrs, "inputs": inputs, "outputs": [output]}]}


def time_peer(problem: dict, constant_weights: bool, runs: int) -> tuple[float, int]:
    """Milliseconds and scratch bytes. As in `snug conv`: the best of a first run, and of more for up to a second."""
    compiled = onednn_graph.Compiled(peer_graph(problem, constant_weights))
    for view in compiled.inputs.values():
        view[:] = np.random.default_rng(0).uniform(-1, 1, view.shape[1:])
    times: list[float] = []
    while len(times) <= runs and sum(times[1:]) < 1:
        start = time.perf_counter()
        compiled.run()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3, compiled.live_peak


def make_row(problem: dict, peer: tuple[float, int]) -> Row:
    timed = [solver for solver in problem["solvers"] if "ms" in solver]
    return Row(problem, next(solver for solver in timed if solver["chosen"]), min(s["ms"] for s in timed), *peer)


def print_rows(rows: list[Row]) -> None:
    print(
        f"{'ratio':>6} {'snug ms':>9} {'oneDNN':>9} {'snug MiB':>9} {'oneDNN':>7}  solver, direction, layout, problem"
    )
    for row in sorted(rows, key=lambda row: row.ratio):
        print(
            f"{row.ratio:6.2f} {row.snug['ms']:9.3f} {row.peer_ms:9.3f} {row.snug['workspace_bytes'] / 2**20:9.2f}",
            f"{row.peer_bytes / 2**20:7.1f}  {row.snug['solver']},",
            ", ".join(row.problem[key] for key in ("direction", "layout", "descriptor")),
        )


def print_summary(rows: list[Row]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row.problem["direction"], row.problem["layout"]].append(row)
    for (direction, layout), group in groups.items():
        ratios = [row.ratio for row in group]
        loss = statistics.geometric_mean(row.snug["ms"] / row.best_ms for row in group) - 1
        print(
            f"{direction}, {layout}: geometric mean {statistics.geometric_mean(ratios):.2f}x,",
            f"worst {min(ratios):.2f}x, {sum(ratio < 0.9 for ratio in ratios)} of {len(ratios)} under 0.9x"
            + f"; tuning gains {loss:.1%}" * (loss > 0),
        )


@contextmanager
def paused(tool: subprocess.Popen[bytes]) -> Iterator[None]:
    """The two take turns on each problem, since a shared machine's speed drifts."""
    tool.send_signal(signal.SIGSTOP)
    try:
        yield
        time.sleep(0.01)  # for oneDNN's threads to stop spinning
    finally:
        tool.send_signal(signal.SIGCONT)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--snug", default="build/tools/snug", help="the tool")
    parser.add_argument("--layouts", default="NCHW,NHWC")
    parser.add_argument("--iter", type=int, default=10, help="the most timed runs")
    parser.add_argument("--all-solvers", action="store_true", help="also compare the untuned choice with the best")
    args, rest = parser.parse_known_args()
    # Unbound, the tool's threads sometimes wake from a pause on one core.
    rows, environment = [], os.environ | {"SNUG_TUNING_DB": "", "OMP_PROC_BIND": "true"}
    for layout in args.layouts.split(","):
        command = [args.snug, "conv", "--json", "-F", "0", "-V", "0", "-i", str(args.iter)]
        command += ["-I", layout, "-f", layout, "-O", layout, *["--chosen"] * (not args.all_solvers), *rest]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as tool:
            for problem in map(json.loads, tool.stdout or ()):
                with paused(tool):
                    rows.append(make_row(problem, time_peer(problem, "--variable-weights" not in rest, args.iter)))
        if tool.returncode:
            raise SystemExit(tool.returncode)
    print_rows(rows)
    print_summary(rows)


if __name__ == "__main__":
    main()
