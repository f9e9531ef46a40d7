"""Comparisons of the PyTorch backend with eager mode."""

import copy

import snug.torch
import torch
from torch.utils._pytree import tree_leaves


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend=snug.torch.backend, options=options, dynamic=dynamic, fullgraph=True)


def left_to_pytorch():
    """Of the latest two graphs, which are those of the latest training step."""
    return {op: why for report in snug.torch.reports()[-2:] for op, why in report.left_to_pytorch}


def step(function, owner, inputs):
    """The outputs, the gradients for a seeded weighting of them, and then the inputs and buffers."""
    torch.manual_seed(1)
    outputs = tree_leaves(function(*inputs))
    is_module = isinstance(owner, torch.nn.Module)
    leaves = [x for x in [*inputs, *(owner.parameters() if is_module else ())] if x.requires_grad]
    ends = [y for y in outputs if y.requires_grad]
    gradients = (
        torch.autograd.grad(ends, leaves, [torch.randn(y.shape) for y in ends], allow_unused=True) if ends else ()
    )
    return [*outputs, *[g for g in gradients if g is not None], *inputs, *(owner.buffers() if is_module else ())]


def assert_same(got, expected, tolerance=1e-5):
    for number, (a, b) in enumerate(zip(got, expected, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), number
        assert (a.double() - b.double()).norm() <= tolerance * (b.double().norm() + 1), (number, (a - b).abs().max())


def assert_like_eager(function, *inputs, tolerance=1e-5, **options):
    torch.compiler.reset()
    twin, twin_inputs = copy.deepcopy((function, inputs))
    got = step(compiled(function, **options), function, inputs)
    assert_same(got, step(twin, twin, twin_inputs), tolerance)
