"""Each rule of the PyTorch backend, and common decompositions: values and gradients against eager mode."""

import pytest

torch = pytest.importorskip("torch")
from torch_checks import assert_like_eager, left_to_pytorch  # noqa: E402

F = torch.nn.functional
IMAGE, MATRIX, HEADS = (2, 4, 9, 8), (5, 6), (2, 3, 5, 4)
ROWS = torch.tensor([3, 0, 3, 1])


def each(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


def batch_norm(x, gamma, beta):
    mean, variance = beta.detach().clone(), gamma.detach().abs()
    before = F.batch_norm(x, mean.clone(), variance.clone(), gamma, beta)
    return before, F.batch_norm(x + 20, mean, variance, gamma, beta, True, 0.3), mean, variance


def assign(x, y):
    x = x.clone()
    x[1], x[:, -1], x[2:4, ::2] = y[0], 2, y[:2, :3]
    x[ROWS[:2]] += y[:2]
    return x


def attend(q, k, v, mask):
    attention = F.scaled_dot_product_attention
    hides_row = (mask.detach() > 0) & (torch.arange(5) > 0)[:, None]
    return attention(q, k, v), attention(q, k, v, is_causal=True, scale=0.3), attention(q, k, v, hides_row)


# A function, and the shapes of its inputs.
CASES = {
    "unary": (each(torch.abs, torch.neg, torch.exp, torch.expm1, torch.erf, torch.sin, torch.cos, torch.atan), MATRIX),
    "more unary": (each(torch.sinh, torch.cosh, torch.tanh, torch.floor, torch.ceil, torch.round, torch.sign), MATRIX),
    "positive": (lambda x: each(torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal)(x * x + 1), MATRIX),
    "bounded": (lambda x: each(torch.asin, torch.acos, torch.tan)(x.tanh() / 2), MATRIX),
    "powers": (lambda x: (x**2, x**3, x.abs() ** 0.5, 2**x, (x.abs() + 1) ** x, x**-2), MATRIX),
    "activations": (each(F.relu, F.relu6, F.leaky_relu, F.elu, F.silu, F.mish, F.softplus, F.sigmoid), MATRIX),
    "more activations": (each(F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.hardswish, F.hardsigmoid), MATRIX),
    "clamps": (lambda x: (F.relu6(x * 4, inplace=True), F.hardtanh(x), F.hardtanh(x, -0.5, 0.5)), MATRIX),
    "binary": (each(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.minimum), MATRIX, (6,)),
    "scalars": (lambda x: (1 - x, torch.add(x, 2, alpha=3), 3 / x, x.clamp(min=0.1), x.clamp(-1, 0.5)), MATRIX),
    "comparisons": (each(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge), MATRIX, (6,)),
    "logic": (lambda x: ((x > 0) & ~(x > 1) | (x < -1) ^ (x < 0), x.log().isnan(), (x > 1).any(1)), MATRIX),
    "types": (lambda x: (ROWS / 2, ROWS > 0.5, ROWS * x[0, :4], (x > 0).sum(), (x * 3).int() + 1, ROWS & 1), MATRIX),
    "masks": (lambda x: (x.masked_fill(x > 0, 2), torch.where(x > 1, x, 0), x.tril(), x.triu(1)), MATRIX),
    "reductions": (lambda x: (x.sum(), x.sum((0, -1)), x.mean(1, True), x.amax(2), x.amin(), x.max()), IMAGE),
    "statistics": (lambda x: (x.var(1), x.std((0, 2, 3)), x.argmax(), x.argmax(1), x.cumsum(2), x.norm(dim=1)), IMAGE),
    "softmax": (lambda x: (x.softmax(1), x.log_softmax(-1), x.logsumexp(2)), IMAGE),
    "views": (lambda x: (x.permute(0, -1, 1, 2).flatten(1) + 1, x[1, :, 2:-1:2].mT * 2, x.exp()[:, None, -1]), IMAGE),
    "joins": (lambda x: (torch.cat(x.chunk(3, 2)[::-1], 2), torch.stack(x.unbind(1), -1), x.split(3, 3)[1] + 1), IMAGE),
    "copies": (lambda x: (x.flip(0, 1), x.repeat(2, 1, 2), x.roll(2, 1), x.t().expand(3, 6, 5).contiguous()), MATRIX),
    "pads": (lambda x: (F.pad(x, (1, 2, -1, 0), value=3), F.pad(x, (1, 1, 2, 0), "reflect"),
                        F.pad(x, (3, -1, 8, 8), "reflect"), F.pad(x[0], (2, 5), "reflect")), IMAGE),
    "assignment": (assign, MATRIX, MATRIX),
    "indexing": (lambda x: (x[:, ROWS], x[:, ROWS, -ROWS[:, None]], x[(ROWS > 1).long(), :, ROWS]), IMAGE),
    "gathers": (lambda x: (x.index_select(1, ROWS), x.gather(0, ROWS[None]), F.embedding(ROWS, x, 0)), MATRIX),
    "scatters": (lambda x: (x.scatter_add(1, ROWS[None], x[:1, :4]), x.scatter(0, ROWS[None], 2.0)), MATRIX),
    "losses": (lambda x: (F.cross_entropy(x[:4], ROWS, ignore_index=0), F.mse_loss(x, x.flip(0))), MATRIX),
    "products": (lambda x, w, b: (F.linear(x, w, b), torch.addmm(b, x[0], w.t(), beta=2, alpha=3), x @ x.mT),
                 (2, 5, 6), (3, 6), (3,)),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, (2, 3), (1, 2), (2, 1), 2), IMAGE, (6, 2, 3, 2), (6,)),
    "convolution in 1-D": (lambda x, w: F.conv1d(x, w, padding="same"), (2, 3, 9), (4, 3, 4)),
    "convolution in 3-D": (lambda x, w: F.conv3d(x, w, stride=2), (2, 3, 5, 6, 4), (4, 3, 2, 3, 1)),
    "transposed": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, 1, 2), IMAGE, (4, 3, 3, 3), (6,)),
    "max pools": (lambda x: (F.max_pool2d(x.relu(), 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True),
                             F.max_pool2d(x, 2, 1, 1, 2)), IMAGE),
    "average pools": (lambda x: (F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, ceil_mode=True),
                                 F.avg_pool2d(x, 3, 1, 1, False, False), F.adaptive_avg_pool2d(x, (3, 2))), IMAGE),
    "upsampling": (lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (11, 5), mode="bilinear")), IMAGE),
    "batch norm": (batch_norm, IMAGE, (4,), (4,)),
    "batch norm of rows": (lambda x: F.batch_norm(x, None, None, training=True), MATRIX),
    "layer norm": (lambda x, w, b: (F.layer_norm(x, (9, 8), w, b), F.layer_norm(x, (8,))), IMAGE, (9, 8), (9, 8)),
    "other norms": (lambda x, w: (F.group_norm(x, 2, w, w), F.instance_norm(x), F.rms_norm(x, (8,))), IMAGE, (4,)),
    "attention": (attend, HEADS, HEADS, HEADS, (5, 5)),
    "attention with dropout": (lambda q, k: F.scaled_dot_product_attention(q, k, k, dropout_p=0.3), HEADS, HEADS),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_op_runs_in_snug_and_matches_eager(name):
    function, *shapes = CASES[name]
    torch.manual_seed(0)
    assert_like_eager(function, *[torch.randn(shape, requires_grad=True) for shape in shapes])
    assert not left_to_pytorch()
