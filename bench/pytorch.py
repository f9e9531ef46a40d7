"""Times a training step, or frozen inference, in eager mode, with Inductor and with snug.

    python bench/pytorch.py resnet18 --batch 16 --memory-limit 170MiB

The peak is of all that PyTorch's allocator hands out in a step, which includes gradients and snug's arenas.
Tracing is the part of the first step that is spent in Dynamo and AOT autograd, which every backend pays.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import snug.torch
import torch
from torch_networks import NAMES, network


def seconds(step: Callable[[], None]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def peak_bytes(step: Callable[[], None]) -> int:
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    recorded: Any = profile.profiler
    events = sorted((e for e in recorded.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    held = peak = 0
    for event in events:
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def measure(name: str, runner: str, arguments: argparse.Namespace) -> str:
    torch.compiler.reset()
    model, x = network(name, arguments.batch)
    model.train(not arguments.inference)
    options = {"freeze": arguments.inference, "memory_limit": arguments.memory_limit, "strict": True}
    if runner == "inductor":
        options = {"freezing": arguments.inference}
    run = model if runner == "eager" else torch.compile(model, backend=runner, options=options)

    def step() -> None:
        with torch.set_grad_enabled(model.training):
            y = run(x)
        if model.training:
            y.backward(y.detach())
            model.zero_grad()

    first, times = seconds(step), [seconds(step)]
    while len(times) < 4 or sum(times) < arguments.seconds:
        times.append(seconds(step))
    line = f"{name:14}{runner:10}{1000 * statistics.median(times[1:]):9.2f} ms   first step {first:5.1f} s"
    if runner == "snug":
        line += f" ({sum(report.compile_seconds for report in snug.torch.reports()):.2f} s after tracing)"
    if runner != "snug" or arguments.memory_limit:  # otherwise snug keeps its memory from step to step
        line += f"   peak {peak_bytes(step) / 2**20:.0f} MiB"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", default=NAMES, help="unet, transformer, or any of torchvision's")
    parser.add_argument("--runners", nargs="+", default=["eager", "inductor", "snug"])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--memory-limit")
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for name in arguments.networks:
            for runner in arguments.runners:
                print(measure(name, runner, arguments), flush=True)


if __name__ == "__main__":
    main()
