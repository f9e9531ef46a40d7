"""The rules for layers and their gradients: products, convolutions, pools, normalisations and attention."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ._rules import RULES, Rule, aten, filled, in_floats, reshape, rule, steps, where
from ._values import Value, onednn, onnx, require

Ints = list[int]


def layer(*ops: Any) -> Callable[[Rule], Rule]:
    return lambda function: rule(*ops)(in_floats(function))


# ---- Products ----

layer(aten.mm.default, aten.bmm.default)(lambda y, a, b: onnx("MatMul", a, b))


@layer(aten.addmm.default)
def addmm(y: Value, c: Value, a: Value, b: Value, beta: float, alpha: float) -> Value:
    product = onnx("MatMul", a, b) * alpha
    return product + c * beta if beta else product


# ---- Convolutions and pools ----


def per_axis(rank: int, *lists: Ints) -> list[Ints]:
    """In ATen, one number may stand for all spatial axes."""
    return [list(numbers) * (rank // len(numbers)) for numbers in lists]


def windows(x: Value, strides: Ints, pads: Ints, dilations: Ints) -> dict[str, Any]:
    strides, pads, dilations = per_axis(len(x.shape) - 2, strides, pads, dilations)
    return dict(strides=strides, pads_begin=pads, pads_end=pads, dilations=dilations, data_format="NCX")


def convolution_of(x: Value, geometry: tuple[Any, ...]) -> tuple[str, dict[str, Any]]:
    strides, pads, dilations, is_transposed, extra, groups = geometry
    require(max(extra) < min(strides) or not is_transposed, "its output padding is as large as a stride")
    kind, weights = ("ConvTranspose", "IOX") if is_transposed else ("Convolution", "OIX")
    return kind, windows(x, strides, pads, dilations) | dict(groups=groups, weights_format=weights)


@layer(aten.convolution.default)
def convolution(y: Value, x: Value, w: Value, bias: Value | None, *geometry: Any) -> Value:
    kind, attributes = convolution_of(x, geometry)
    if kind == "ConvTranspose":
        (attributes["output_padding"],) = per_axis(len(x.shape) - 2, geometry[4])
    return onednn(kind, x, w, bias, **attributes)


@layer(aten.convolution_backward.default)
def convolution_backward(y: Value, dy: Value, x: Value, w: Value, bias_shape: Any, *rest: Any) -> list[Value]:
    kind, attributes = convolution_of(x, rest[:-1])
    input_shape: dict[str, Any] = {"dst_shape": x.shape} if kind == "Convolution" else {}
    return [
        onednn(f"{kind}BackwardData", dy, w, **attributes, **input_shape),
        onednn(f"{kind}BackwardWeights", x, dy, weights_shape=w.shape, **attributes),
        onednn("BiasAddBackward", dy, data_format="NCX"),
    ]


def pooling(x: Value, y: Value, kernel: Ints, strides: Ints, pads: Ints, dilations: Ints) -> dict[str, Any]:
    """The far padding is whatever gives y's extents, which takes care of ceil_mode."""
    require(len(x.shape) == 4, "its input has no batch axis")
    kernel, strides, pads, dilations = per_axis(2, kernel, strides or kernel, pads, dilations)
    axes = zip(x.shape[2:], y.shape[2:], kernel, strides, pads, dilations, strict=True)
    far = [(count - 1) * stride + (size - 1) * gap + 1 - extent - pad for extent, count, size, stride, pad, gap in axes]
    return windows(x, strides, pads, dilations) | dict(kernel=kernel, pads_end=far)


@layer(aten.max_pool2d_with_indices.default)
def max_pool(y: Value, x: Value, *geometry: Any) -> list[Value | None]:
    return [onednn("MaxPool", x, **pooling(x, y, *geometry[:4])), None]


@layer(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(y: Value, dy: Value, x: Value, *geometry: Any) -> Value:
    return onednn("MaxPoolBackward", x, dy, **pooling(x, dy, *geometry[:4]))


def averaging(x: Value, y: Value, *arguments: Any) -> dict[str, Any]:
    kernel, strides, pads, rounds_up, counts_padding, divisor = arguments
    counts_padding = counts_padding and any(pads)
    require(divisor is None and not (rounds_up and counts_padding), "it has an unusual divisor")
    attributes = pooling(x, y, kernel, strides, pads, [1])
    del attributes["dilations"]
    return attributes | dict(exclude_pad=not counts_padding)


def adapting(x: Value, y: Value, *_: Any) -> dict[str, Any]:
    axes = list(zip(x.shape[-2:], y.shape[-2:], strict=True))
    require(all(extent % count == 0 for extent, count in axes), "its windows differ in size")
    return averaging(x, y, [extent // count for extent, count in axes], [], [0], False, False, None)


def average_pools(forward: Any, backward: Any, attributes_of: Rule) -> None:
    layer(forward)(lambda y, x, *rest: onednn("AvgPool", x, **attributes_of(x, y, *rest)))
    layer(backward)(lambda y, dy, x, *rest: onednn("AvgPoolBackward", dy, y.shape, **attributes_of(y, dy, *rest)))


average_pools(aten.avg_pool2d.default, aten.avg_pool2d_backward.default, averaging)
average_pools(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d_backward.default, adapting)

# ---- Normalisations ----

layer(aten._softmax.default)(lambda y, x, axis, _: onnx("Softmax", x, axis=axis))
layer(aten._safe_softmax.default)(lambda y, x, axis, _: onednn("SoftMax", x, axis=axis, mode="inf_as_zero"))
layer(aten._log_softmax.default)(lambda y, x, axis, _: onnx("LogSoftmax", x, axis=axis))
layer(aten._softmax_backward_data.default)(lambda y, dy, p, axis, _: onednn("SoftMaxBackward", dy, p, axis=axis))


def variance_from(inverse_deviation: Value) -> Value:
    """With the epsilon in it."""
    return onnx("Reciprocal", inverse_deviation * inverse_deviation)


@layer(aten._native_batch_norm_legit_no_training.default)
def batch_norm(y: Value, x: Value, gamma: Any, beta: Any, mean: Value, variance: Value, _: Any, epsilon: float) -> Any:
    gamma, beta = gamma or filled(1, mean.shape), beta or filled(0, mean.shape)
    return [onnx("BatchNormalization", x, gamma, beta, mean, variance, epsilon=float(epsilon)), None, None]


@layer(aten.native_batch_norm_backward.default)
def batch_norm_backward(y: Value, dy: Value, x: Value, gamma: Value | None, *rest: Any) -> list[Value]:
    moments = rest[2], variance_from(rest[3])
    return onednn("BatchNormTrainingBackward", x, dy, *moments, gamma, results=3, epsilon=0.0, data_format="NCX")


@layer(aten.native_layer_norm.default)
def layer_norm(y: Value, x: Value, shape: Ints, gamma: Value | None, beta: Value | None, epsilon: float) -> list[Value]:
    gamma = gamma or filled(1, shape)
    return onnx("LayerNormalization", x, gamma, beta, more=[None, None], axis=-len(shape), epsilon=float(epsilon))


@layer(aten.native_layer_norm_backward.default)
def layer_norm_backward(y: Value, dy: Value, x: Value, shape: Ints, mean: Value, scale: Value, *rest: Any) -> Any:
    operands = x, dy, mean, variance_from(scale), rest[0] or filled(1, shape)
    return onednn("LayerNormBackward", *operands, results=3, begin_norm_axis=-len(shape), epsilon=0.0)


# ---- Attention: the backward pass works out the weights again, so that they are never stored ----


def attention_weights(
    q: Value, k: Value, dropout: float, is_causal: bool, mask: Any, scale: Any
) -> tuple[Value, float]:
    require(not dropout and q.shape[1] == k.shape[1], "it has dropout or grouped heads")
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    scores = onednn("MatMul", q, k, transpose_b=True) * scale
    if is_causal:
        queries, keys = reshape(steps(q.shape[2], torch.int32), [-1, 1]), steps(k.shape[2], torch.int32)
        scores = where(keys <= queries, scores, -math.inf)
    return onednn("SoftMax", scores + mask if mask else scores, axis=-1, mode="inf_as_zero" if mask else "none"), scale


@layer(aten._scaled_dot_product_flash_attention_for_cpu.default)
def attention(y: Value, q: Value, k: Value, v: Value, *settings: Any) -> list[Value | None]:
    return [onnx("MatMul", attention_weights(q, k, *settings)[0], v), None]


@layer(aten._scaled_dot_product_flash_attention_for_cpu_backward.default)
def attention_backward(y: Value, dy: Value, q: Value, k: Value, v: Value, *rest: Any) -> list[Value]:
    weights, scale = attention_weights(q, k, *rest[2:])
    dscores = onednn("SoftMaxBackward", onednn("MatMul", dy, v, transpose_b=True), weights, axis=-1) * scale
    return [
        onnx("MatMul", dscores, k),
        onednn("MatMul", dscores, q, transpose_a=True),
        onednn("MatMul", weights, dy, transpose_a=True),
    ]


# The arguments that these rules never read, so that nothing is computed or saved for them.
UNREAD = {
    aten.max_pool2d_with_indices_backward.default: [7],
    aten.native_batch_norm_backward.default: [3, 4],
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: [4, 5],
}


def find_rule(op: Any) -> Rule | None:
    is_functional = isinstance(op, torch._ops.OpOverload) and not op._schema.is_mutable
    return RULES.get(op) or RULES.get(op.overloadpacket) if is_functional else None
