"""How PyTorch should break down the ops that have no rule, while it traces."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions

from ._layer_rules import find_rule
from ._rules import aten

BEYOND_CORE = [
    aten.native_group_norm,
    aten.native_batch_norm_backward,
    aten.cudnn_batch_norm,
    aten.cudnn_batch_norm_backward,
    aten.elu,
    aten.log2,
    aten.log10,
    aten.exp2,
    aten.isinf,
    aten.linalg_vector_norm,
    aten.reflection_pad1d,
    aten.reflection_pad2d,
    aten.replication_pad2d,
    aten.upsample_nearest2d,
    aten.upsample_bilinear2d,
]


def batch_norm(x: Tensor, gamma: Any, beta: Any, mean: Any, variance: Any, *settings: Any) -> Any:
    """Parts the statistics, which are worth saving, from the normalisation, which is cheap to repeat."""
    is_training, momentum, epsilon = settings
    if not is_training:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    own_variance, own_mean = aten.var_mean.correction(wide, [0, *range(2, x.dim())], correction=0)
    affine = [p if p is None else p.to(wide.dtype) for p in (gamma, beta)]
    y = aten._native_batch_norm_legit_no_training(wide, *affine, own_mean, own_variance, momentum, epsilon)[0]
    stored = next(t.dtype for t in (gamma, mean, x) if t is not None)
    results = y.to(x.dtype), own_mean.to(stored), torch.rsqrt(own_variance + epsilon).to(stored)
    if mean is None:
        return results
    count = x.numel() // x.shape[1]
    new_variance = aten.add(variance * (1 - momentum), own_variance * count / (count - 1), alpha=momentum)
    return *results, aten.add(mean * (1 - momentum), own_mean, alpha=momentum).to(stored), new_variance.to(stored)


def reflection_gradient(dy: Tensor, x: Tensor, pads: list[int]) -> Any:
    """Folds the edges back an axis at a time. PyTorch's own decomposition indexes every element nine times."""
    for at, (near, far) in enumerate(zip(pads[::2], pads[1::2], strict=True)):
        axis, later, extent = -1 - at, [0, 0] * at, x.shape[-1 - at]
        folded = aten.constant_pad_nd(dy, [*later, -near, -far])
        if near > 0:
            edge = dy.narrow(axis, 0, near).flip(axis)
            folded = folded + aten.constant_pad_nd(edge, [*later, 1, extent - 1 - near])
        if far > 0:
            edge = dy.narrow(axis, -far, far).flip(axis)
            folded = folded + aten.constant_pad_nd(edge, [*later, extent - 1 - far, 1])
        dy = folded
    return dy


def dropout(x: Tensor, rate: float, is_training: bool | None) -> Any:
    """The mask depends on no tensor, so PyTorch can draw it, just as in eager mode, before the program starts."""
    if is_training is False or not 0 < rate < 1:
        return NotImplemented
    mask = torch.ops.snug.draw_mask(x.shape, torch.empty_like(x).stride(), 1 - rate, x.device)
    return x * mask * (1 / (1 - rate)), mask


@torch.library.custom_op("snug::draw_mask", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def draw_mask(shape: list[int], strides: list[int], chance: float, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.bool, device=device).bernoulli_(chance)


@draw_mask.register_fake
def _(shape: list[int], strides: list[int], chance: float, device: torch.device) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.bool, device=device)


def is_random(op: Any) -> bool:
    """PyTorch's tag also covers attention, which on the CPU has no dropout of its own."""
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and not find_rule(op)


@functools.cache
def decompositions() -> dict[Any, Any]:
    known = {**core_aten_decompositions(), **get_decompositions(BEYOND_CORE)}
    with_running_statistics = known[aten.native_batch_norm_backward.default]
    return {op: how for op, how in known.items() if not find_rule(op) and not is_random(op)} | {
        aten._native_batch_norm_legit_functional.default: batch_norm,
        aten._native_batch_norm_legit.no_stats: lambda x, gamma, beta, *rest: batch_norm(
            x, gamma, beta, None, None, *rest
        ),
        aten.native_batch_norm_backward.default: lambda *a: NotImplemented if a[7] else with_running_statistics(*a),
        aten.reflection_pad1d_backward.default: reflection_gradient,
        aten.reflection_pad2d_backward.default: reflection_gradient,
        aten.native_dropout.default: dropout,
    }
