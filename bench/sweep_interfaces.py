"""The rows of sweep.py that time an interface, not an op. Those without a peer show how their time grows."""

import os
import random
import subprocess
from collections.abc import Callable
from pathlib import Path

import engines
import numpy as np
import onnx
from graphs import least_seconds
from isolated import isolated
from onnx import helper, numpy_helper

Times = dict[str, float | None]  # by engine
COUNTS = {"tiny": 1, "usual": 20, "tenfold": 200}
SECONDS = 0.2
X = np.ones((1, 40, 22, 22), np.float32)


def write_network(size: str, folder: Path) -> Path:
    """Residual blocks, whose convolutions differ so that `tune` has to time each."""
    nodes, weights = [], []
    for i in range(COUNTS[size]):
        for name, shape in ((f"a{i}", (17 + i % 20, 40, 1, 1)), (f"b{i}", (40, 17 + i % 20, 3, 3))):
            weights.append(numpy_helper.from_array(np.random.default_rng(i).normal(0, 0.01, shape).astype("f4"), name))
        nodes += [
            helper.make_node("Conv", [f"x{i}", f"a{i}"], [f"p{i}"]),
            helper.make_node("Relu", [f"p{i}"], [f"q{i}"]),
            helper.make_node(
                "Conv", [f"q{i}", f"b{i}"], [f"r{i}"], pads=[1 + i // 20] * 4, dilations=[1 + i // 20] * 2
            ),
            helper.make_node("Add", [f"r{i}", f"x{i}"], [f"x{i + 1}"]),
        ]
    x, y = (helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, X.shape) for i in (0, COUNTS[size]))
    graph, path = helper.make_graph(nodes, "blocks", [x], [y], weights), folder / "network.onnx"
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


def time_command(tool: str, *words: object, budget: float = SECONDS) -> Times:
    command = [tool, *map(str, words)]
    return {"snug": least_seconds(lambda: subprocess.run(command, capture_output=True, check=True), budget)}


def first_result(_tool: str, size: str, folder: Path) -> Times:
    path = write_network(size, folder)

    def on_snug() -> float:
        import snug

        return least_seconds(lambda: snug.compile(path).run({"x0": X}), SECONDS)

    def on_peer() -> float:
        build = engines.onnxruntime(str(path), {"x0": X}, len(os.sched_getaffinity(0)))
        return least_seconds(lambda: build()[0](), SECONDS)

    return {"snug": isolated(on_snug, "snug"), "onnxruntime": isolated(on_peer, "onnxruntime")}


def on_network(command: str, *flags: str) -> Callable[[str, str, Path], Times]:
    def measure(tool: str, size: str, folder: Path) -> Times:
        os.chdir(folder)
        return time_command(tool, command, write_network(size, folder), *flags)

    return measure


def run_saved(tool: str, size: str, folder: Path) -> Times:
    subprocess.run([tool, "compile", write_network(size, folder), "-o", folder / "n.snug"], capture_output=True)
    return time_command(tool, "run", folder / "n.snug")


def pack(tool: str, size: str, folder: Path) -> Times:
    rng = random.Random(0)
    rows = [f"b{i},{i},{i + rng.randint(1, 40)},{rng.randint(1, 9999)}" for i in range(100 * COUNTS[size])]
    (folder / "buffers.csv").write_text("\n".join(["id,lower,upper,size", *rows]))
    return time_command(tool, "pack", folder / "buffers.csv", "-o", folder / "placed.csv")


def tune(tool: str, size: str, folder: Path) -> Times:
    os.environ["SNUG_TUNING_DB"] = str(folder / f"{size}.json")
    return time_command(tool, "tune", write_network(size, folder), budget=0)


def torch_call(trains: bool) -> Callable[[str, str, Path], Times]:
    def measure(_tool: str, size: str, _folder: Path) -> Times:
        import torch
        from snug.torch import backend

        blocks = [(torch.nn.Linear(200, 200), torch.nn.LayerNorm(200), torch.nn.GELU()) for _ in range(4)]
        model = torch.nn.Sequential(*(layer for block in blocks for layer in block))
        x = torch.randn(COUNTS[size] * 9, 200)
        torch.set_grad_enabled(trains)
        times: Times = {}
        for name, own in (("eager", model), ("snug", torch.compile(model, backend=backend))):

            def step(own: Callable = own) -> object:
                return own(x).sum().backward() if trains else own(x)

            step()
            times[name] = least_seconds(step, SECONDS)
        return times

    return measure


INTERFACES = {
    "python: load, compile and run": first_result,
    "snug run": on_network("run"),
    "snug run --arena-limit min": on_network("run", "--arena-limit", "min"),
    "snug run --verify": on_network("run", "--verify"),
    "snug compile": on_network("compile", "-o", "n.snug"),
    "snug run, saved": run_saved,
    "snug dump": on_network("dump"),
    "snug dump --format html": on_network("dump", "--format", "html"),
    "snug pack": pack,
    "snug tune": tune,
    "torch.compile: inference": torch_call(False),
    "torch.compile: training": torch_call(True),
}
