"""Splits an FX graph into stages, which snug and PyTorch take in turns."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.fx import Graph, Node

from ._decompositions import is_random
from ._lowering import SYMBOLIC, Sizes, is_item, is_view, lower, traced
from ._rules import aten
from ._values import Call, Refusal

PRODUCTS = aten.convolution, aten.convolution_backward, aten.mm, aten.addmm, aten.bmm


def is_product(node: Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in PRODUCTS


def size_of(node: Node, sizes: Sizes) -> int:
    example = traced(node)
    try:
        return math.prod(sizes.of(example.shape)) * example.itemsize if isinstance(example, torch.Tensor) else 0
    except Refusal:
        return 0


class Split:
    """Even stages are PyTorch's, and odd ones are programs. A view has no stage: whoever reads it makes it."""

    def __init__(self, graph: Graph, sizes: Sizes, vetoes: Mapping[str, str]) -> None:
        self.nodes = [node for node in graph.nodes if node.op != "output"]
        self.calls: dict[Node, list[Call]] = {}
        self.refusals: dict[Node, str] = {}
        self.numbers: dict[Node, object] = {}
        for node in self.nodes:
            try:
                self._classify(node, sizes, vetoes)
            except Refusal as refusal:
                self.refusals[node] = str(refusal)

    def _classify(self, node: Node, sizes: Sizes, vetoes: Mapping[str, str]) -> None:
        if isinstance(traced(node), SYMBOLIC):
            self.numbers[node] = sizes(traced(node))
        elif node.op != "call_function":
            return
        elif node.name in vetoes:
            raise Refusal(vetoes[node.name])
        elif not is_item(node):
            self.calls[node] = lower(node, sizes)
        elif node.args[0] in self.calls and traced(node) is None:
            self.numbers[node] = None
        elif node.args[0] in self.calls:
            self.calls[node] = []

    def is_free(self, node: Node) -> bool:
        return node in self.calls and is_view(node)

    def sources(self, node: Node) -> tuple[list[Node], list[Node]]:
        """The node's operands once views are seen through, and those views, each after its own operand."""
        operands: list[Node] = []
        views: list[Node] = []
        pending = [x for x in node.all_input_nodes if x not in self.numbers]
        while pending:
            x = pending.pop()
            (views if self.is_free(x) else operands).append(x)
            if self.is_free(x):
                pending.append(x.all_input_nodes[0])
        return operands, views[::-1]

    def stages(self, weights: Mapping[Node, int], portion: float) -> list[tuple[bool, list[Node]]]:
        """Each with whether it is a program. Nodes go as early as they can, but effects keep their order.

        A program that has touched over `portion` of the weighed tensors ends before its next product, so that those
        are allocated late and freed early.
        """
        stage_of: dict[Node, int] = {}
        floor = last = last_random = 0
        touched: dict[Node, int] = {}
        for node in self.nodes:
            if node.op != "call_function" or node in self.numbers or self.is_free(node):
                continue
            if is_product(node) and sum(touched.values()) > portion:
                floor, touched = last + 1, {}
            operands = self.sources(node)[0]
            has_effect = node.is_impure(impure_random=False)
            stage = max([floor, *[stage_of.get(x, 0) for x in operands]])
            stage = max(stage, last if has_effect else 0, last_random if is_random(node.target) else 0)
            stage += stage % 2 != (node in self.calls)
            stage_of[node] = stage = stage_of[node.all_input_nodes[0]] if is_item(node) else stage
            last = max(last, stage)
            last_random = stage if is_random(node.target) else last_random
            floor = stage if has_effect else floor
            touched |= {x: weights.get(x, 0) for x in [node, *operands]}
        members = defaultdict(list)
        for node, stage in stage_of.items():
            members[stage].append(node)
        return [(stage % 2 == 1, members[stage]) for stage in sorted(members)]
