"""Divides the joint graph into forward and backward: chooses what is saved, and what is computed again."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from .._library import OverLimitError
from ._lowering import Sizes, can_lower, is_item, is_view, traced
from ._rules import aten
from ._schedule import Schedule, Task
from ._split import is_product, size_of
from ._tidying import passes_of, tidy

# The parts of a limit to spend on saved tensors, tried in turn until the programs fit in the rest.
SHARES = 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2
FLOPS_PER_BYTE = 20  # that take the same time
REDUCTION = 8  # a result this much smaller than its operand is always worth saving


def seconds_of(node: Node, sizes: Sizes) -> float:
    """A rough cost, in the time that it takes to move a byte."""
    if is_view(node):
        return 1
    moved = sum(size_of(x, sizes) for x in [node, *node.all_input_nodes])
    if not is_product(node):
        return moved
    weights: Any = node.args[1] if node.target is aten.convolution.default else node.args[-1]
    shape = sizes.of(traced(weights).shape)
    terms = size_of(weights, sizes) / traced(weights).itemsize / shape[0] if len(shape) > 3 else shape[-2]
    return moved + size_of(node, sizes) / traced(node).itemsize * 2 * terms / FLOPS_PER_BYTE


class Choice:
    """Starts from the tensors that eager mode saves, and gives them up one by one.

    Time counts the nodes of the backward pass. A saved tensor is live from the start to its last use. One that is
    computed again is live only from its first, which may be in computing another.
    """

    def __init__(self, forward: list[Node], backward: list[Node], changing: set[Node]) -> None:
        sizes = Sizes()
        self._forward, self._duration = forward, len(backward)
        self._size = {node: size_of(node, sizes) for node in forward}
        self._repeatable = {node for node in forward if can_lower(node) and changing.isdisjoint(node.all_input_nodes)}
        self._seconds = {node: seconds_of(node, sizes) for node in self._repeatable}
        uses = [(self._base(x), at) for at, node in enumerate(backward) for x in node.all_input_nodes]
        self._last_use = {x: at for x, at in uses if self._size.get(x)}
        self._first_use = {x: at for x, at in reversed(uses) if x in self._last_use}
        self._kept = set(self._last_use) | {node for node in forward if self._is_reduction(node)}

    def _base(self, node: Node) -> Node:
        while node in self._repeatable and is_view(node):
            node = node.all_input_nodes[0]
        return node

    def _is_reduction(self, node: Node) -> bool:
        op = node.all_input_nodes[0] if is_item(node) else node
        largest = max((self._size.get(x, 0) for x in op.all_input_nodes), default=0)
        return 0 < self._size[node] * REDUCTION <= largest and not is_view(node)

    def _repeated_for(self, node: Node) -> set[Node]:
        """All that lies between the node and the tensors that are kept."""
        repeated, pending = {node}, [node]
        while pending:
            missing = (set(pending.pop().all_input_nodes) & self._repeatable) - self._kept - repeated
            repeated |= missing
            pending += missing
        return repeated

    def _worth(self, node: Node) -> float:
        """The bytes times time that giving it up would free, per second that it would cost."""
        repeated, first = self._repeated_for(node), self._first_use[node]
        hastened = sum(self._size[x] * max(self._first_use.get(x, 0) - first, 0) for x in repeated)
        return (self._size[node] * first - hastened) / math.fsum(self._seconds[x] for x in repeated)

    def _give_up(self, node: Node) -> None:
        for x in self._repeated_for(node) & self._first_use.keys():
            self._first_use[x] = min(self._first_use[x], self._first_use[node])
        self._kept.remove(node)

    def _peak(self) -> tuple[int, int]:
        """Its bytes and its time."""
        changes = [0] * (self._duration + 1)
        for node, last in self._last_use.items():
            changes[0 if node in self._kept else self._first_use[node]] += self._size[node]
            changes[last + 1] -= self._size[node]
        live = list(itertools.accumulate(changes))
        return max(live), live.index(max(live))

    def shrink(self, size: float) -> bool:
        """Whether it gave up anything."""
        count = len(self._kept)
        while (peak := self._peak())[0] > size:
            idle = [x for x, first in self._first_use.items() if first > peak[1] and x in self._kept]
            worths = {x: self._worth(x) for x in idle if x in self._repeatable}
            if max(worths.values(), default=0) <= 0:
                break
            self._give_up(max(worths, key=worths.__getitem__))
        return len(self._kept) < count

    def mark(self) -> None:
        for node in self._forward:
            repeats = node in self._repeatable and node not in self._kept
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE if repeats else CheckpointPolicy.PREFER_SAVE
            node.meta.pop("ac_graph_id", None)


def mutated(joint: GraphModule) -> set[Node]:
    """The inputs that will have other values by the backward pass, and their views."""
    outputs = joint.graph.output_node().meta["desc"]
    inputs = {output.mutated_input for output in outputs if isinstance(output, InputMutationAOTOutput)}
    nodes = {node for node in joint.graph.find_nodes(op="placeholder") if node.meta["desc"] in inputs}
    for node in joint.graph.nodes:
        if is_view(node) and node.all_input_nodes[0] in nodes:
            nodes.add(node)
    return nodes


def choices(joint: GraphModule, limit: int) -> Iterator[None]:
    """Marks the graph for ever less saving."""
    yield
    forward, backward = passes_of(joint)
    if any(node.is_impure(impure_random=False) for node in forward + backward):
        return
    choice = Choice(forward, backward, mutated(joint))
    for share in SHARES:
        if choice.shrink(share * limit):
            choice.mark()
            yield


def check_fit(forward: Task, backward: Task) -> None:
    """Plans both passes for the traced shapes."""
    saved = Schedule(forward, Sizes(), {}, plan_only=True).strides
    by_name = {node.name: strides for node, strides in saved.items()}
    inputs = backward.module.graph.find_nodes(op="placeholder")
    Schedule(backward, Sizes(), {x: by_name[x.name] for x in inputs if x.name in by_name}, plan_only=True)


def partition(
    joint: GraphModule, limit: int, task: Callable[[str, GraphModule], Task], **settings: Any
) -> tuple[GraphModule, GraphModule]:
    tidy(joint)
    for _ in choices(joint, limit):
        forward, backward = default_partition(joint, **settings)
        try:
            if limit:
                check_fit(task("forward", forward), task("backward", backward))
            return forward, backward
        except OverLimitError as error:
            failure = error
    raise OverLimitError(f"training does not fit the memory limit of {limit} bytes; with the least saved, {failure}")
