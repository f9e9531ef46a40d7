"""Applies the rules to the nodes of an FX graph, for one set of shapes."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from .._library import MAX_RANK
from ._layer_rules import find_rule
from ._values import TYPES, Call, Refusal, Value, named, require

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def traced(node: Node) -> Any:
    return node.meta.get("val")


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def device_of(graph: Graph) -> torch.device:
    """Where a graph's programs run: on the first GPU that it uses, if any. The ops of other devices stay PyTorch's."""
    tensors = (x for node in graph.nodes if isinstance(x := traced(node), torch.Tensor))
    return next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))


class Sizes:
    """What PyTorch's symbols stand for. Without bindings, they have the values that they were traced with."""

    def __init__(self, bindings: Sequence[tuple[Any, Any]] = ()) -> None:
        self.device: torch.device | None = None  # until it is known, any will do
        self._is_bound = bool(bindings)
        self._values = {symbol.node.expr: value for symbol, value in bindings if isinstance(symbol, torch.SymInt)}

    def __call__(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        require(number.node.hint is not None, "a size or number depends on the data")
        if not self._is_bound:
            return number.node.hint
        value = number.node.expr.xreplace(self._values)
        require(not getattr(value, "free_symbols", ()), "a size is not known")
        return number.node.pytype(value)

    def of(self, numbers: Iterable[Any]) -> list[int]:
        return [self(number) for number in numbers]

    def tensor(self, name: str, example: Any) -> Value:
        require(isinstance(example, torch.Tensor), "an operand is not a tensor")
        require(example.layout == torch.strided, "a tensor is not dense")
        usable = example.device == self.device if self.device else example.is_cpu or example.is_cuda
        require(usable, f"a tensor is on {example.device}")
        require(example.dtype in TYPES, f"there are no fast kernels for {example.dtype}")
        shape = self.of(example.shape)
        require(all(shape) and len(shape) <= MAX_RANK, f"a tensor is empty, or has over {MAX_RANK} axes")
        value = Value(example.dtype, name, shape)
        value.strides, value.offset = self.of(example.stride()), self(example.storage_offset())
        return value

    def operand(self, node: Node) -> Any:
        return self(traced(node)) if isinstance(traced(node), SYMBOLIC) else self.tensor(node.name, traced(node))


def all_arguments(node: Node) -> list[Any]:
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *[node.kwargs.get(argument.name, argument.default_value) for argument in rest]]


def plain(argument: Any) -> Any:
    return list(argument) if isinstance(argument, list | tuple) else argument


def lower(node: Node, sizes: Sizes) -> list[Call]:
    """The calls that define the node's result or, if it has several, those of its items. Raises a Refusal."""
    rule = find_rule(node.target)
    if not rule:
        raise Refusal("there is no rule for it")
    example = traced(node)
    has_items = isinstance(example, list | tuple)
    first = sizes.tensor(node.name, next(t for t in example if t is not None) if has_items else example)
    results = rule(first, *[plain(map_arg(argument, sizes.operand)) for argument in all_arguments(node)])
    if not has_items:
        return [named(results, first)]
    wanted = [(results[item.args[1]], item) for item in node.users if traced(item) is not None]
    require(all(result for result, _ in wanted), "its indices or statistics are used")
    return [named(result, sizes.operand(item)) for result, item in wanted]


def can_lower(node: Node) -> bool:
    try:
        lower(node.all_input_nodes[0] if is_item(node) else node, Sizes())
    except Refusal:
        return False
    return True
