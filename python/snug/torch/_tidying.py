"""Changes what the backward pass reads, so that nothing is saved to no purpose."""

from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from ._layer_rules import UNREAD
from ._lowering import SYMBOLIC, all_arguments, can_lower, traced
from ._rules import aten


def passes_of(joint: GraphModule) -> tuple[list[Node], list[Node]]:
    """The calls of the forward pass, and those of the backward pass."""
    calls = [node for node in joint.graph.nodes if node.op == "call_function"]
    end = max((at + 1 for at, node in enumerate(calls) if node.meta.get("partitioner_tag") == "is_forward"), default=0)
    return calls[:end], calls[end:]


def repeat(nodes: Collection[Node], reader: Node, twins: dict[Node, Node]) -> None:
    """Computes forward nodes again, in their order, just before a node of the backward pass."""
    with reader.graph.inserting_before(reader):
        for node in sorted(nodes):
            twins[node] = reader.graph.node_copy(node, lambda x: twins.get(x, x))
            twins[node].meta["partitioner_tag"] = "is_backward"
            twins[node].meta.pop("recompute", None)


def repeat_constants(forward: list[Node], backward: list[Node]) -> None:
    """What depends on no tensor, like the indices of an upsampling, is worked out once by each pass's program."""
    constants: set[Node] = set()
    for node in forward:
        if all(x in constants or isinstance(traced(x), SYMBOLIC) for x in node.all_input_nodes) and can_lower(node):
            constants.add(node)
    twins: dict[Node, Node] = {}
    for reader in backward:
        missing, pending = set(), [reader]
        while pending:
            found = [x for x in pending.pop().all_input_nodes if x in constants and x not in twins and x not in missing]
            missing.update(found)
            pending += found
        repeat(missing, reader, twins)
        for x in twins.keys() & reader.all_input_nodes:
            reader.replace_input_with(x, twins[x])


def read_clamped(gradient: Node) -> None:
    """A clamp's result tells what was clamped as well as its input does, and the next layer saves that anyway."""
    x, *bounds = all_arguments(gradient)[1:]
    x = x.args[0] if x.target is aten.clone.default else x  # as after a clamp in place
    for user in list(x.users):
        is_clamp = user.target is aten.hardtanh.default and all_arguments(user)[1:] == bounds
        if is_clamp and user < gradient and traced(x).dtype == torch.float32:
            gradient.update_arg(1, user)


def tidy(joint: GraphModule) -> None:
    for node in joint.graph.nodes:
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0], lambda user: user.op != "output")
        elif node.target is aten.hardtanh_backward.default:
            read_clamped(node)
        elif node.target in UNREAD and can_lower(node):
            for position in UNREAD[node.target]:
                node.update_arg(position, None)
    repeat_constants(*passes_of(joint))
    joint.graph.eliminate_dead_code()
