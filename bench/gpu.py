"""Times snug on a GPU beside cuDNN through PyTorch, and checks its answers.

    python bench/gpu.py problems resnet answers training --snug build/tools/snug

Both sides are timed alike: by events around back-to-back replays of a CUDA graph. PyTorch autotunes, and snug is timed
before and after its own tuning, in a database that is thrown away. Training needs the Python package, and is
timed without graphs.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import networks
import numpy as np
import torch
import torch_networks
from race import NETWORKS

# MIOpenDriver's flags: the direction, then batch, inputs, side, outputs, filter and padding.
PROBLEMS = [
    {"F": 2, "n": 128, "c": 256, "H": 17, "W": 17, "k": 128, "y": 1, "x": 7, "p": 0, "q": 3},
    {"F": 2, "n": 128, "c": 512, "H": 17, "W": 17, "k": 128, "y": 1, "x": 7, "p": 0, "q": 3},
    {"F": 4, "n": 128, "c": 128, "H": 14, "W": 14, "k": 256, "y": 3, "x": 3, "p": 1, "q": 1},
]
COLUMNS = "f32 NCHW", "tf32 NCHW", "f16 NCHW", "f16 NHWC"
RESNETS = "resnet50@1x224x224", "resnet50@32x224x224"
REPLAYS, STEPS, ROUNDS = 50, 10, 5


def replay_microseconds(function: Callable[[], object]) -> float:
    for _ in range(3):
        function()
    graph, (start, end) = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    with torch.cuda.graph(graph):
        function()
    times = []
    for _ in range(ROUNDS):
        graph.replay()
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / REPLAYS)
    return min(times)


def peer_microseconds(p: dict[str, int], column: str) -> float:
    torch.backends.cudnn.allow_tf32 = "tf32" in column
    dtype = torch.float16 if "f16" in column else torch.float32
    layout = torch.channels_last if "NHWC" in column else torch.contiguous_format
    x, w, dy = (
        torch.empty([p[key] for key in axes], dtype=dtype, device="cuda", memory_format=layout).uniform_(-1, 1)
        for axes in ("ncHW", "kcyx", "nkHW")
    )
    geometry = None, [1, 1], [p["p"], p["q"]], [1, 1], False, [0, 0], 1, [p["F"] == 2, p["F"] == 4, False]
    return replay_microseconds(lambda: torch.ops.aten.convolution_backward(dy, x, w, *geometry))


class Snug:
    def __init__(self, tool: str, folder: str) -> None:
        self.tool, self.folder = tool, Path(folder)

    def __call__(self, *arguments: object, tuned: bool = False) -> str:
        database = {"SNUG_TUNING_DB": str(self.folder / "tuning.json") if tuned else ""}
        command = [self.tool, *map(str, arguments), "--device", "cuda"]
        return subprocess.run(command, env=os.environ | database, stdout=subprocess.PIPE, check=True, text=True).stdout

    def solve(self, problem: dict[str, int], column: str, tuned: bool) -> Any:
        flags = [word for key, value in problem.items() for word in (f"-{key}", value)]
        flags += [word for tensor in "IfO" for word in (f"-{tensor}", column.split()[1])]
        flags += ["--tf32"] * ("tf32" in column) + ["--search", int(tuned), "-V", 0, "-i", ROUNDS]
        driver = "convfp16" if "f16" in column else "conv"
        return json.loads(self(driver, *flags, "--variable-weights", "--chosen", "--json", tuned=tuned))["solvers"][0]


def time_problems(snug: Snug) -> None:
    for column in COLUMNS:
        ratios = []
        for number, problem in enumerate(PROBLEMS, 1):
            peer, own = peer_microseconds(problem, column), [snug.solve(problem, column, t) for t in (False, True)]
            ratios.append([peer / (1e3 * row["ms"]) for row in own])
            figures = [f"{1e3 * row['ms']:6.1f} us, {peer / (1e3 * row['ms']):.2f}x, {row['solver']}" for row in own]
            print(f"{column:10} problem {number}: cuDNN {peer:6.1f} us; untuned {figures[0]}; tuned {figures[1]}")
        untuned, tuned = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print(f"{column:10} geometric mean: untuned {untuned:.2f}x, tuned {tuned:.2f}x")


def export(name: str, folder: Path) -> None:
    """With an input and its float64 answer. Names with a size are in f16."""
    path = folder / f"{name}.onnx"
    if path.exists():
        return
    torch.set_num_threads(2)
    model, x = networks.build(name)
    if name in RESNETS:
        model, x = model.half(), x.half()
    networks.save(model, x, str(path))
    np.save(path.with_suffix(".x.npy"), x.numpy())
    np.save(path.with_suffix(".y.npy"), model.double()(x.double()).detach().numpy())


def error_of(snug: Snug, path: Path) -> float:
    snug("run", path, "--input", f"x={path.with_suffix('.x.npy')}", "--output-dir", snug.folder)
    got, want = np.load(snug.folder / "y.npy"), np.load(path.with_suffix(".y.npy"))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def time_resnet(snug: Snug, name: str, path: Path) -> None:
    model, x = networks.build(name)
    model, x = (t.to("cuda", torch.float16, memory_format=torch.channels_last) for t in (model, x))
    with torch.no_grad():
        peer, want = replay_microseconds(lambda: model(x)), np.load(path.with_suffix(".y.npy"))
        peer_error = np.linalg.norm(model(x).cpu().numpy() - want) / np.linalg.norm(want)
    print(f"{name}: PyTorch {peer:.0f} us, error {peer_error:.1e}; snug's error {error_of(snug, path):.1e}")
    for tuned in (False, True):
        if tuned:
            snug("tune", path, "--input", f"x={path.with_suffix('.x.npy')}", tuned=True)
        own = json.loads(snug("bench", path, "--json", "--input", f"x={path.with_suffix('.x.npy')}", tuned=tuned))
        microseconds, arena = 1e3 * own["median_ms"], own["arena_bytes"] / 2**20
        print(f"  {'tuned' if tuned else 'untuned'} {microseconds:.0f} us, {peer / microseconds:.2f}x, {arena:.1f} MiB")


def step_milliseconds(model: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> float:
    """By the host's clock, as a training loop sees it."""
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(STEPS):
            model(x).square().mean().backward()
        torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start) / STEPS)
    return min(times)


def time_training(name: str) -> None:
    from snug.torch import backend

    torch.backends.cudnn.allow_tf32 = False
    model, x = (part.cuda() for part in torch_networks.network(name, 32))
    eager, own = step_milliseconds(model, x), step_milliseconds(torch.compile(model, backend=backend), x)
    print(f"{name} training step in f32: eager {eager:.2f} ms, snug {own:.2f} ms, {eager / own:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["problems", "resnet", "answers", "training"])
    parser.add_argument("--snug", default="build/tools/snug")
    parser.add_argument("--models", type=Path, default=Path.home() / ".cache/snug-cuda-models")
    options = parser.parse_args()
    names = NETWORKS * ("answers" in options.parts) + [*RESNETS] * ("resnet" in options.parts)
    options.models.mkdir(parents=True, exist_ok=True)
    missing = [name for name in names if not (options.models / f"{name}.onnx").exists()]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as workers:
        list(workers.map(export, missing, [options.models] * len(missing)))
    torch.backends.cudnn.benchmark = True
    print(torch.cuda.get_device_name(), "- PyTorch", torch.__version__, "- cuDNN", torch.backends.cudnn.version())
    with tempfile.TemporaryDirectory() as folder:
        snug = Snug(options.snug, folder)
        if "problems" in options.parts:
            time_problems(snug)
        for name in names:
            path = options.models / f"{name}.onnx"
            if name in RESNETS:
                time_resnet(snug, name, path)
            else:
                error = error_of(snug, path)
                print(f"{name}: relative error {error:.1e}", "" if error < 1e-4 else "WRONG")
    for name in torch_networks.NAMES * ("training" in options.parts):
        time_training(name)


if __name__ == "__main__":
    main()
