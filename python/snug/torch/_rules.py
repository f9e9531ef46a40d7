"""ATen's ops as rows of the op table.

A rule takes the op's first result, of which it may read the shape and type, and then every argument of the op's schema.
What it returns is cast to the types of the results. It may refuse a case, which then stays in PyTorch.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor.inductor_prims import fma  # which Dynamo makes of addcmul_ and its kin

from ._values import Value, onednn, onnx, require, typed

aten, prims = torch.ops.aten, torch.ops.prims
Rule = Callable[..., Any]

# By overload, or else by packet.
RULES: dict[Any, Rule] = {}


def rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else dtype


def in_floats(function: Rule) -> Rule:
    """For an op on floats, which computes in f32 and rounds once."""

    def widened(y: Value, *arguments: Any) -> Any:
        require(y.dtype.is_floating_point, f"it is on {y.dtype}")
        return function(y, *[x.to(wide(x.dtype)) if isinstance(x, Value) else x for x in arguments])

    return widened


def filled(number: Any, shape: list[int], dtype: torch.dtype = torch.float32) -> Value:
    return onnx("Expand", typed(number, dtype), shape)


def reshape(x: Value, shape: list[int]) -> Value:
    return onnx("Reshape", x, shape)


def where(condition: Value, a: Any, b: Any, dtype: torch.dtype = torch.float32) -> Value:
    return onnx("Where", condition, typed(a, dtype), typed(b, dtype), dtype=dtype)


def steps(count: int, dtype: torch.dtype = torch.int64) -> Value:
    return onnx("Range", typed(0, dtype), count, 1)


# ---- Elementwise ----


def pointwise(function: Rule | str, operands: int = 1) -> Rule:
    """The first arguments are promoted to the type of the result."""

    def promoted(y: Value, *arguments: Any) -> Value:
        require(y.dtype != torch.bool, "it is arithmetic on booleans")
        tensors = [None if x is None else typed(x, wide(y.dtype)) for x in arguments[:operands]]
        return onnx(function, *tensors) if isinstance(function, str) else function(*tensors, *arguments[operands:])

    return promoted


def comparison(function: Rule) -> Rule:
    def promoted(y: Value, a: Value, b: Any) -> Value:
        like = [torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Value) else x for x in (a, b)]
        dtype = torch.result_type(*like)
        return function(typed(a, dtype), typed(b, dtype))

    return promoted


def logical(kind: str, on_integers: str = "") -> Rule:
    return lambda y, *operands: onnx(kind if y.dtype == torch.bool else on_integers, *map_to(y.dtype, operands))


def map_to(dtype: torch.dtype, operands: Any) -> list[Value]:
    return [typed(x, dtype) for x in operands]


def equal(a: Value, b: Any) -> Value:
    return onnx("Equal", a, b, dtype=torch.bool)


def clamp(x: Value, least: Any, most: Any) -> Value:
    x = x if least is None else onnx("Max", x, least)
    return x if most is None else onnx("Min", x, most)


def divide(a: Value, b: Value, rounding: str | None = None) -> Value:
    require(not rounding, "it rounds the quotient")
    return a / b


@rule(aten.pow)
@in_floats
def power(y: Value, x: Any, exponent: Any) -> Value:
    x = typed(x, torch.float32)
    if exponent in (1, 2, 3):
        return math.prod([x] * int(exponent - 1), start=x)
    return onnx("Sqrt", x) if exponent == 0.5 else onnx("Pow", x, typed(exponent, torch.float32))


UNARY = "Abs Neg Exp Expm1 Log Log1p Sqrt Reciprocal Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Sigmoid Relu Mish"
RULES |= {getattr(aten, kind.lower()): pointwise(kind) for kind in UNARY.split()}
RULES |= {
    aten.floor: in_floats(pointwise("Floor")),
    aten.ceil: in_floats(pointwise("Ceil")),
    aten.round.default: in_floats(pointwise("Round")),
    aten.sign: pointwise(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    aten.rsqrt: pointwise(lambda x: onnx("Reciprocal", onnx("Sqrt", x))),
    aten.add: pointwise(lambda a, b, alpha: a + b * alpha, 2),
    aten.sub: pointwise(lambda a, b, alpha: a - b * alpha, 2),
    aten.mul: pointwise("Mul", 2),
    fma: pointwise(lambda a, b, c: a * b + c, 3),
    aten.div: pointwise(divide, 2),
    aten.fmod: pointwise(lambda a, b: onnx("Mod", a, b, fmod=1), 2),
    aten.maximum: pointwise("Max", 2),
    aten.minimum: pointwise("Min", 2),
    aten.clamp: pointwise(clamp, 3),
    aten.hardtanh: pointwise(clamp, 3),
    aten.hardtanh_backward: pointwise(lambda dy, x, least, most: where(x <= least, 0, where(x >= most, 0, dy)), 2),
    aten.leaky_relu: pointwise(lambda x, slope: onnx("LeakyRelu", x, alpha=float(slope))),
    aten.hardswish: pointwise("HardSwish"),
    aten.silu: pointwise("Swish"),
    aten.gelu: pointwise(lambda x, form: onnx("Gelu", x, approximate=form)),
    aten.gelu_backward: pointwise(
        lambda dy, x, form: onednn("GELUBackward", x, dy, mode="gelu_erf" if form == "none" else "gelu_tanh"), 2
    ),
    aten.threshold_backward: pointwise(lambda dy, x, threshold: where(x <= threshold, 0, dy), 2),
    aten.where.self: lambda y, condition, a, b: where(condition, a, b, y.dtype),
    aten.eq: comparison(equal),
    aten.ne: comparison(lambda a, b: onnx("Not", equal(a, b))),
    aten.lt: comparison(lambda a, b: a < b),
    aten.le: comparison(lambda a, b: a <= b),
    aten.gt: comparison(lambda a, b: a > b),
    aten.ge: comparison(lambda a, b: a >= b),
    aten.isnan: lambda y, x: onnx("Not", equal(x, x)),
    aten.logical_not: logical("Not"),
    aten.logical_and: logical("And"),
    aten.logical_or: logical("Or"),
    aten.logical_xor: logical("Xor"),
    aten.bitwise_not: logical("Not", "BitwiseNot"),
    aten.bitwise_and: logical("And", "BitwiseAnd"),
    aten.bitwise_or: logical("Or", "BitwiseOr"),
    aten.bitwise_xor: logical("Xor", "BitwiseXor"),
}

# ---- Reductions ----


def fold(kind: str, y: Value, x: Value, axes: Any = None, *_: Any) -> Value:
    listed = [axes] if isinstance(axes, int) else list(axes or range(len(x.shape)))
    return reshape(onnx(kind, x, listed) if x.shape else x, y.shape)


def reduction(kind: str) -> Rule:
    def folded(y: Value, x: Value, axes: Any = None, *_: Any) -> Value:
        return fold(kind, y, x.to(y.dtype).to(wide(y.dtype)), None if isinstance(axes, torch.dtype) else axes)

    return folded


@rule(aten.var_mean.correction)
@in_floats
def variance_and_mean(y: Value, x: Value, axes: Any, correction: Any, keep: bool) -> list[Value]:
    count, rank = math.prod(x.shape) // math.prod(y.shape), len(x.shape)
    freedom = count - (1 if correction is None else correction)
    require(rank and freedom > 0, "it has too few elements")
    axes = sorted(axis % rank for axis in axes or range(rank))
    if rank > 1 and axes == [0, *range(2, rank)]:
        unused = filled(0, x.shape[1:2])
        *_, mean, variance = onednn(
            "BatchNormForwardTraining", x, unused, unused, results=5, epsilon=0.0, data_format="NCX"
        )
    else:
        mean = onnx("ReduceMean", x, axes)
        variance = onnx("ReduceMean", onednn("Square", x - mean), axes)
    return [reshape(variance * (count / freedom), y.shape), reshape(mean, y.shape)]


@rule(aten.argmax)
def argmax(y: Value, x: Value, axis: int | None, keep: bool) -> Value:
    x = reshape(x, [-1]) if axis is None or not x.shape else x
    return reshape(onnx("ArgMax", x, axis=axis or 0, dtype=torch.int64), y.shape)


RULES |= {
    aten.sum: reduction("ReduceSum"),
    aten.mean: reduction("ReduceMean"),
    aten.amax: reduction("ReduceMax"),
    aten.amin: reduction("ReduceMin"),
    aten.max.default: reduction("ReduceMax"),
    aten.min.default: reduction("ReduceMin"),
    aten.any: lambda y, x, *axes: fold("ReduceMax", y, x.to(torch.bool).to(torch.float32), *axes),
    aten.var.correction: lambda *arguments: variance_and_mean(*arguments)[0],
    aten.cumsum: lambda y, x, axis, _: onnx("CumSum", x.to(y.dtype).to(wide(y.dtype)), typed(axis, torch.int64)),
}

# ---- Views, copies and constants ----


def part(x: Value, axis: int, start: int | None, end: int | None, step: int = 1) -> Value:
    return onnx("Slice", x, [start or 0], [x.shape[axis] if end is None else end], [axis], [step])


def exchange(y: Value, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return permute(y, x, order)


@rule(aten.permute)
def permute(y: Value, x: Value, order: list[int]) -> Value:
    return onnx("Transpose", x, perm=[axis % len(order) for axis in order]) if order else x


def undoing(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def storage_order(x: Value) -> list[int]:
    order, step = sorted(range(len(x.shape)), key=lambda axis: -x.strides[axis]), 1
    for axis in reversed(order):
        require(x.shape[axis] == 1 or x.strides[axis] == step, "a tensor has gaps or overlaps")
        step *= x.shape[axis]
    return order


@rule(aten.as_strided.default)
def as_strided(y: Value, x: Value, *_: Any) -> Value:
    require((math.prod(y.shape), y.offset) == (math.prod(x.shape), x.offset), "it views part of a tensor")
    order = storage_order(y)
    return permute(y, reshape(permute(y, x, storage_order(x)), [y.shape[axis] for axis in order]), undoing(order))


@rule(aten.as_strided_scatter.default)
def replace_strided(y: Value, x: Value, new: Value, shape: list[int], strides: list[int], offset: int | None) -> Value:
    new.strides, new.offset = strides, x.offset if offset is None else offset
    return as_strided(x, new)


@rule(aten.split_with_sizes)
def split(y: Value, x: Value, sizes: list[int], axis: int) -> list[Value]:
    return [part(x, axis, start, end) for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@rule(aten.slice_scatter)
def replace_part(y: Value, x: Value, new: Value, axis: int, start: int | None, end: int | None, step: int = 1) -> Value:
    places = range(x.shape[axis])[start:end:step]
    parts = [part(x, axis, 0, places.start), new.to(y.dtype), part(x, axis, places.stop, None)]
    if step == 1:
        return onnx("Concat", *parts, axis=axis)
    sources = [x.shape[axis] + places.index(i) if i in places else i for i in range(x.shape[axis])]
    return onnx("Gather", onnx("Concat", x, parts[1], axis=axis), sources, axis=axis)


@rule(aten.select_scatter)
def replace_slice(y: Value, x: Value, new: Value, axis: int, at: int) -> Value:
    return replace_part(y, x, onnx("Unsqueeze", new, [axis]), axis, at, at + 1 or None)


@rule(aten.constant_pad_nd)
def pad(y: Value, x: Value, pads: list[int], number: Any) -> Value:
    return onnx("Pad", x, [*pads[::2], *pads[1::2]], number, [-1 - i for i in range(len(pads) // 2)])


@rule(aten.arange.start_step)
def arange(y: Value, start: Any, end: Any, step: Any, *_: Any) -> Value:
    require(all(number == int(number) for number in (start, step)), "it counts in fractions")
    return steps(y.shape[0]) * int(step) + int(start)


rule(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze)(lambda y, x, *_: reshape(x, y.shape))
rule(aten.alias, aten.detach, aten.clone, aten.lift_fresh_copy, aten._to_copy, prims.convert_element_type)(
    lambda y, x, *_: x
)
rule(aten.empty, aten.empty_strided, aten.empty_permuted, aten.new_empty_strided)(
    lambda y, *_: filled(0, y.shape, y.dtype)
)
rule(aten.full, aten.full_like)(lambda y, like, number, *_: filled(number, y.shape, y.dtype))
RULES |= {
    aten.t: exchange,
    aten.transpose.int: exchange,
    aten.expand: lambda y, x, *_: onnx("Expand", x, y.shape),
    aten.slice.Tensor: lambda y, *arguments: part(*arguments),
    aten.select.int: lambda y, x, axis, at: onnx("Gather", x, typed(at, torch.int64), axis=axis),
    aten.copy.default: lambda y, old, x, _: onnx("Expand", x, y.shape),
    aten.cat.default: lambda y, parts, axis: onnx("Concat", *map_to(y.dtype, parts), axis=axis),
    aten.flip: lambda y, x, axes: onnx("Slice", x, *[[n] * len(axes) for n in (-1, -(2**62))], axes, [-1] * len(axes)),
    aten.repeat: lambda y, x, counts: onnx("Tile", reshape(x, [1] * (len(counts) - len(x.shape)) + x.shape), counts),
    aten.scalar_tensor: lambda y, number, *_: typed(number, y.dtype),
}

# ---- Indexing ----


def positive(indices: Value) -> Value:
    """Where ATen takes no negative index, the op table would count it from the end. This puts it out of range."""
    return where(indices < 0, torch.iinfo(indices.dtype).max, indices, indices.dtype)


def scatter(y: Value, x: Value, axis: int, indices: Value, new: Any, how: str = "none") -> Value:
    rank = len(indices.shape)
    new = (
        onnx("Slice", new, [0] * rank, indices.shape) if isinstance(new, Value) else filled(new, indices.shape, y.dtype)
    )
    return onnx("ScatterElements", x, positive(indices), new, axis=axis, reduction=how)


class Indexing:
    """x[:, i, j] as GatherND and ScatterND see it, with the indexed axes first."""

    def __init__(self, x: Value, indices: list[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index}
        require(all(index.dtype in (torch.int64, torch.int32) for index in given.values()), "it indexes by a mask")
        shape = list(torch.broadcast_shapes(*[index.shape for index in given.values()]))
        columns = [reshape(onnx("Expand", index.to(torch.int64), shape), [*shape, 1]) for index in given.values()]
        self.coordinates = onnx("Concat", *columns, axis=-1)
        others = [axis for axis in range(len(x.shape)) if axis not in given]
        self.order = [*given, *others]
        # As in NumPy, the axes of the indices replace the indexed ones if those are neighbours, and else come first.
        before, rank = min(given) if max(given) - min(given) < len(given) else 0, len(shape)
        self.picked_order = [*range(before, before + rank), *range(before), *range(before + rank, rank + len(others))]
        self.picked_shape = [x.shape[axis] for axis in others]
        self.picked_shape[before:before] = shape


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(y: Value, x: Value, indices: list[Value | None]) -> Value:
    at = Indexing(x, indices)
    return permute(y, onnx("GatherND", permute(y, x, at.order), at.coordinates), undoing(at.picked_order))


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(y: Value, x: Value, indices: list[Value | None], new: Value, adds: bool) -> Value:
    at, dtype = Indexing(x, indices), wide(y.dtype)
    require(len(new.shape) <= len(at.picked_shape) and dtype != torch.bool, "its values have an unusual shape or type")
    new = permute(y, onnx("Expand", new.to(dtype), at.picked_shape), at.picked_order)
    x = onnx("ScatterND", permute(y, x.to(dtype), at.order), at.coordinates, new, reduction="add" if adds else "none")
    return permute(y, x, undoing(at.order))


rule(aten.scatter.src, aten.scatter.value)(scatter)
RULES |= {
    aten.scatter_add: lambda y, x, axis, indices, new: scatter(y, x, axis, indices, new, "add"),
    aten.embedding: lambda y, table, indices, *_: onnx("Gather", table, positive(indices)),
    aten.index_select: lambda y, x, axis, indices: reshape(onnx("Gather", x, positive(indices), axis=axis), y.shape),
    aten.gather: lambda y, x, axis, indices, _: onnx("GatherElements", x, positive(indices), axis=axis),
}
