#!/usr/bin/env python3
"""Times `snug dump` on graphs of 10,000 and 100,000 ops, to show that planning takes linear time."""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Tensor = dict[str, Any]


class Graph:
    """Writes oneDNN Graph's JSON. Only inputs are described; snug infers the rest."""

    def __init__(self) -> None:
        self.ops: list[dict[str, Any]] = []
        self.ids = 0

    def tensor(self, **description: Any) -> Tensor:
        self.ids += 1
        return {"id": self.ids, **description}

    def input(self, *shape: int, constant: bool = False) -> Tensor:
        return self.tensor(dtype="f32", shape=shape, property_type="constant" if constant else "variable")

    def op(self, kind: str, *inputs: Tensor, **attrs: int | list[int]) -> Tensor:
        result = self.tensor()
        typed = {name: {"type": "s64[]", "value": value} for name, value in attrs.items()}
        self.ops.append({"id": len(self.ops), "kind": kind, "attrs": typed, "inputs": inputs, "outputs": [result]})
        return result


def elementwise(g: Graph, count: int) -> None:
    x = g.input(64, 64)
    while len(g.ops) < count:
        x = g.op("Add", g.op("Tanh", x), x)


def residual(g: Graph, count: int) -> None:
    def conv(x: Tensor) -> Tensor:
        ones = [1, 1]
        weights = g.input(3, 3, 16, 16, constant=True)
        return g.op("Convolution", x, weights, strides=ones, dilations=ones, pads_begin=ones, pads_end=ones)

    x = g.input(1, 28, 28, 16)
    while len(g.ops) < count:
        x = g.op("ReLU", g.op("Add", conv(g.op("ReLU", conv(x))), x))


def layers(g: Graph, count: int) -> None:
    x, weights = g.input(32, 64), g.input(64, 64, constant=True)
    while len(g.ops) < count:
        x = g.op("SoftMax", g.op("MatMul", x, weights), axis=-1)


def views(g: Graph, count: int) -> None:
    x = g.op("ReLU", g.input(8, 8))
    while len(g.ops) < count:
        x = g.op("StaticTranspose", x, order=[1, 0])


def fan(g: Graph, count: int) -> None:
    """Half of all results are live at once, in the order given."""
    x = g.input(4, 16)
    branches = [g.op("MatMul", x, g.input(16, 16, constant=True)) for _ in range(count // 2)]
    for branch in branches:
        x = g.op("Maximum", x, branch)


def tangle(g: Graph, count: int) -> None:
    """Each op reads any of the last hundred results."""
    rng, values = random.Random(0), [g.input(16, 16)]
    while len(g.ops) < count:
        values.append(g.op(rng.choice(["MatMul", "Add"]), values[-1], rng.choice(values[-100:])))


FAMILIES = {build.__name__: build for build in (elementwise, residual, layers, views, fan, tangle)}


def seconds_to_plan(snug: str, build: Callable[[Graph, int], None], count: int) -> float:
    graph = Graph()
    build(graph, count)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.json")
        path.write_text(json.dumps({"graph": graph.ops}))
        start = time.perf_counter()
        subprocess.run([snug, "dump", path, "--format", "csv"], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--snug", default="build/tools/snug")
    arguments = parser.parse_args()
    print(f"{'graph':12} {'10,000 ops':>12} {'100,000 ops':>12} {'ratio':>6}")
    for name in arguments.families:
        small, large = (seconds_to_plan(arguments.snug, FAMILIES[name], count) for count in (10_000, 100_000))
        print(f"{name:12} {small:10.3f} s {large:10.3f} s {large / small:6.1f}", flush=True)


if __name__ == "__main__":
    main()
