"""oneDNN Graph's forward ops in NumPy and float64, written from its manual and independent of snug's expansions.

Each function takes the op's attributes, then its inputs, and returns a result or a tuple of them.
"""

import itertools
import math

import ml_dtypes
import numpy as np

TYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8_e4m3": ml_dtypes.float8_e4m3fn,
    "f8_e5m2": ml_dtypes.float8_e5m2,
    "s64": np.int64,
    "s32": np.int32,
    "s8": np.int8,
    "u8": np.uint8,
    "s4": ml_dtypes.int4,
    "u4": ml_dtypes.uint4,
    "boolean": np.bool_,
}


def is_float(dtype):
    return dtype.startswith(("f", "bf"))


def rounded(x, dtype):
    """The values that a tensor of that type would hold, in float64 or int64."""
    x = np.asarray(x)
    if is_float(dtype):
        return x.astype(np.float32).astype(TYPES[dtype]).astype(np.float64)
    if dtype == "boolean":
        return x != 0
    limits = ml_dtypes.iinfo(TYPES[dtype])
    return np.clip(np.rint(x) if x.dtype.kind == "f" else x, limits.min, limits.max).astype(np.int64)


def along(values, axis, rank):
    return np.reshape(values, [-1 if i == axis % rank else 1 for i in range(rank)])


def channel_axis(a):
    return 1 if a.get("data_format") == "NCX" else -1


def channels_first(op):
    """Lets `op` work on NCX data only."""

    def in_any_format(a, x, *others):
        y, *more = (
            result if isinstance(result := op(a, np.moveaxis(x, channel_axis(a), 1), *others), tuple) else [result]
        )
        return np.moveaxis(y, 1, channel_axis(a)), *more

    return in_any_format


# ---- Elementwise ----


def gelu(a, x):
    if a.get("mode") == "gelu_tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def prelu(a, x, slope):
    if slope.ndim == 1 and a.get("per_channel_broadcast", 1):
        slope = along(slope, channel_axis(a), x.ndim)
    return np.where(x >= 0, x, slope * x)


def philox(counter, key):
    """Philox4x32-10 on uint64 arrays that hold one word each."""
    for _ in range(10):
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = [second >> 32 ^ counter[1] ^ key[0], second % 2**32, first >> 32 ^ counter[3] ^ key[1], first % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def dropout(a, x, seed, offset, rate):
    (seed_high, seed_low), (high, low) = (divmod(value.item() % 2**64, 2**32) for value in (seed, offset))
    index = np.arange(x.size, dtype=np.uint64)
    block, zero = index // 4 * 4, index * 0
    if offset.item():
        draws = np.choose(index.astype(int) % 4, philox([zero + low, zero + high, block, zero], [seed_low, seed_high]))
    else:
        draws = philox([block, block + 1, block, block + 3], [seed_low, seed_low])[2]
    keep = draws.reshape(x.shape) > rate.item() * (2**32 - 1)
    return np.where(keep, x / (1 - rate.item()), 0), keep.astype(int)


# ---- Products and windows ----


def matmul(a, x, y, bias=0):
    x, y = (m.swapaxes(-1, -2) if a.get(f) and m.ndim > 1 else m for m, f in [(x, "transpose_a"), (y, "transpose_b")])
    return x @ y + bias


def geometry(a, extents, kernel, transposed=False):
    """Per spatial axis: the stride, the dilation, the span of a window and the two pads."""
    for i, (extent, size) in enumerate(zip(extents, kernel, strict=True)):
        stride, dilation = a["strides"][i], a.get("dilations", [1] * 3)[i]
        span, mode = (size - 1) * dilation + 1, a.get("auto_pad", "None")
        total = max(0, span - (stride if transposed else extent % stride or stride))
        halves = total // 2, total - total // 2
        pads = {"VALID": (0, 0), "SAME_UPPER": halves, "SAME_LOWER": halves[::-1]}
        yield stride, dilation, span, *pads.get(mode, (a["pads_begin"][i], a["pads_end"][i]))


def tap_slices(tap, axes, counts):
    return ..., *(slice(k * d, k * d + (n - 1) * s + 1, s) for k, (s, d, *_), n in zip(tap, axes, counts, strict=True))


def taps(a, x, kernel, fill):
    """For each tap of the kernel, what it meets in every window."""
    axes = list(geometry(a, x.shape[2:], kernel))
    rounding = math.ceil if a.get("rounding_type") == "ceil" else math.floor
    counts = [rounding((n + b + e - span) / s) + 1 for n, (s, _, span, b, e) in zip(x.shape[2:], axes, strict=True)]
    padded = np.pad(x, [(0, 0), (0, 0), *((b, max(e, 0) + s) for s, _, _, b, e in axes)], constant_values=fill)
    for tap in itertools.product(*map(range, kernel)):
        yield tap, padded[tap_slices(tap, axes, counts)]


def grouped_weights(a, w):
    """As [group][first channels][second channels][taps...]."""
    if a.get("weights_format", "X").startswith("X"):
        w = np.moveaxis(w, [-1, -2], [0, 1])
    return w.reshape(a.get("groups", 1), -1, *w.shape[1:])


def mix_channels(weights, x):
    """[group][out][in] applied to [batch][group * in][spatial...]."""
    groups, _, depth = weights.shape
    return (weights @ x.reshape(len(x), groups, depth, -1)).reshape(len(x), -1, *x.shape[2:])


@channels_first
def convolution(a, x, w, bias=0):
    w = grouped_weights(a, w)
    return sum(mix_channels(w[(..., *tap)], met) for tap, met in taps(a, x, w.shape[3:], 0)) + along(bias, 1, x.ndim)


@channels_first
def transposed_convolution(a, x, w, bias=0):
    w = grouped_weights(a, w).swapaxes(1, 2)
    axes = list(geometry(a, x.shape[2:], w.shape[3:], transposed=True))
    extra = a.get("output_padding", [0] * 3)
    full = [(n - 1) * s + span + more for n, (s, _, span, *_), more in zip(x.shape[2:], axes, extra, strict=False)]
    y = np.zeros([len(x), w.shape[0] * w.shape[1], *full])
    for tap in itertools.product(*map(range, w.shape[3:])):
        y[tap_slices(tap, axes, x.shape[2:])] += mix_channels(w[(..., *tap)], x)
    return y[(..., *(slice(b, n - e) for n, (*_, b, e) in zip(full, axes, strict=True)))] + along(bias, 1, x.ndim)


@channels_first
def max_pool(a, x):
    return np.max([met for _, met in taps(a, x, a["kernel"], -np.inf)], axis=0)


@channels_first
def average_pool(a, x):
    total, count = (sum(met for _, met in taps(a, values, a["kernel"], 0)) for values in (x, np.ones_like(x)))
    return total / (count if a["exclude_pad"] else math.prod(a["kernel"]))


@channels_first
def interpolate(a, x):
    sizes = a.get("sizes") or (np.float32(x.shape[2:]) * np.float32(a["scales"])).astype(int)
    for axis, size in enumerate(sizes, 2):
        extent, at = x.shape[axis], np.arange(size)
        corners = a.get("coordinate_transformation_mode") == "align_corners"
        at = np.clip(
            at * (extent - 1) / max(size - 1, 1) if corners else (at + 0.5) * extent / size - 0.5, 0, extent - 1
        )
        at = np.floor(at + 0.5) if a["mode"] == "nearest" else at
        weights = np.maximum(1 - np.abs(at[:, None] - np.arange(extent)), 0)
        x = np.moveaxis(np.tensordot(weights, x, (1, axis)), 0, axis)
    return x


# ---- Normalisation and reduction ----


def softmax(a, x):
    largest = x.max(a.get("axis", 1), keepdims=True)
    total = np.exp(x - largest).sum(a.get("axis", 1), keepdims=True)
    hidden = np.isneginf(largest) & (a.get("mode") == "inf_as_zero")
    return np.where(hidden, 0, np.exp(x - largest) / total), np.where(hidden, 0, largest + np.log(total))


def standardise(a, x, axes):
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) / np.sqrt(variance + a.get("epsilon", 1e-5)), mean.squeeze(axes), variance.squeeze(axes)


def trailing_axes(a, x):
    return tuple(range(a.get("begin_norm_axis", -1) % x.ndim, x.ndim))


def layer_norm(a, x, gamma=1, beta=0):
    y, *moments = standardise(a, x, trailing_axes(a, x))
    return y * gamma + beta, *moments


def rms_norm(a, x, gamma=1):
    return x / np.sqrt((x * x).mean(trailing_axes(a, x), keepdims=True) + a.get("epsilon", 1e-5)) * gamma


def affine(y, gamma, beta):
    return y * along(gamma, 1, y.ndim) + along(beta, 1, y.ndim)


@channels_first
def group_norm(a, x, gamma=1, beta=0):
    y, *moments = standardise(a, x.reshape(len(x), a["groups"], -1), 2)
    return affine(y.reshape(x.shape), gamma, beta), *moments


@channels_first
def batch_norm(a, x, gamma, beta, mean, variance):
    return affine((x - along(mean, 1, x.ndim)) / np.sqrt(along(variance, 1, x.ndim) + a["epsilon"]), gamma, beta)


@channels_first
def training_batch_norm(a, x, old_mean, old_variance, gamma=1, beta=0):
    y, mean, variance = standardise(a, x, (0, *range(2, x.ndim)))
    kept = a.get("momentum", 0.5)
    running = (kept * old + (1 - kept) * new for old, new in [(old_mean, mean), (old_variance, variance)])
    return affine(y, gamma, beta), *running, mean, variance


def reduction(fold, before=lambda x: x, after=lambda y: y):
    return lambda a, x: after(fold(before(x), tuple(a["axes"]), keepdims=bool(a.get("keep_dims"))))


# ---- Conversion; rounding to the result's type is the caller's job ----


def scaling(a, x, scales, zps):
    scales = np.asarray(a.get("scales") if scales is None else scales)
    zps = np.asarray((a.get("zps") or 0) if zps is None else zps)
    if a.get("qtype") != "per_group":
        return (along(p, a.get("axis", 1), x.ndim) if p.size > 1 else p.item() for p in (scales, zps))
    return (np.kron(p, np.ones(a["group_shape"])) if p.size > 1 else p.item() for p in (scales, zps))


def quantize(a, x, scales=None, zps=None):
    scale, zero = scaling(a, x, scales, zps)
    return x / scale + zero


def dequantize(a, x, scales=None, zps=None):
    scale, zero = scaling(a, x, scales, zps)
    return (x - zero) * scale


def reshape(a, x):
    return x.reshape([x.shape[i] if a["special_zero"] and not n else n for i, n in enumerate(a["shape"])])


def plain(function):
    return lambda a, *inputs: function(*inputs)


FORWARD = {
    "Abs": plain(np.abs),
    "Add": plain(np.add),
    "AvgPool": average_pool,
    "BatchNormForwardTraining": training_batch_norm,
    "BatchNormInference": batch_norm,
    "BiasAdd": lambda a, x, bias: x + along(bias, channel_axis(a), x.ndim),
    "Clamp": lambda a, x: np.clip(x, a["min"], a["max"]),
    "Concat": lambda a, *parts: np.concatenate(parts, a["axis"]),
    "ConvTranspose": transposed_convolution,
    "Convolution": convolution,
    "Dequantize": dequantize,
    "Divide": plain(np.divide),
    "Dropout": dropout,
    "DynamicDequantize": dequantize,
    "DynamicQuantize": quantize,
    "Elu": lambda a, x: np.where(x > 0, x, a["alpha"] * np.expm1(x)),
    "End": lambda a, x: (),
    "Exp": plain(np.exp),
    "GELU": gelu,
    "GenIndex": lambda a, x: np.broadcast_to(along(np.arange(x.shape[a["axis"]]), a["axis"], x.ndim), x.shape),
    "GreaterEqual": plain(np.greater_equal),
    "GroupNorm": group_norm,
    "HardSigmoid": lambda a, x: np.clip(a["alpha"] * x + a["beta"], 0, 1),
    "HardSwish": lambda a, x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Interpolate": interpolate,
    "LayerNorm": layer_norm,
    "LeakyReLU": lambda a, x: np.where(x >= 0, x, a["alpha"] * x),
    "Log": plain(np.log),
    "LogSoftmax": lambda a, x: x - softmax({"axis": a.get("axis", -1)}, x)[1],
    "MatMul": matmul,
    "MaxPool": max_pool,
    "Maximum": plain(np.maximum),
    "Minimum": plain(np.minimum),
    "Mish": lambda a, x: x * np.tanh(np.logaddexp(0, x)),
    "Multiply": plain(np.multiply),
    "PReLU": prelu,
    "Pow": lambda a, x: x ** a["beta"],
    "Quantize": quantize,
    "RMSNorm": rms_norm,
    "ReLU": lambda a, x: np.maximum(x, 0),
    "Reciprocal": plain(np.reciprocal),
    "ReduceL1": reduction(np.sum, np.abs),
    "ReduceL2": reduction(np.sum, np.square, np.sqrt),
    "ReduceMax": reduction(np.max),
    "ReduceMean": reduction(np.mean),
    "ReduceMin": reduction(np.min),
    "ReduceProd": reduction(np.prod),
    "ReduceSum": reduction(np.sum),
    "Reorder": plain(np.copy),
    "Round": plain(np.rint),
    "Select": plain(np.where),
    "Sigmoid": lambda a, x: 1 / (1 + np.exp(-x)),
    "SoftMax": softmax,
    "SoftPlus": lambda a, x: np.logaddexp(0, a.get("beta", 1) * x) / a.get("beta", 1),
    "Sqrt": plain(np.sqrt),
    "Square": plain(np.square),
    "SquaredDifference": lambda a, x, y: (x - y) ** 2,
    "StaticReshape": reshape,
    "StaticTranspose": lambda a, x: x.transpose(a["order"]),
    "Subtract": plain(np.subtract),
    "Tanh": plain(np.tanh),
    "TypeCast": plain(np.copy),
}


def forward(kind, attrs, *inputs):
    with np.errstate(all="ignore"):
        result = FORWARD[kind](attrs, *inputs)
    return result if isinstance(result, tuple) else (result,)


def evaluate(document, inputs):
    """Runs a JSON graph whose ops are in order, and returns every tensor by its id."""
    values = dict(inputs)
    for op in document["graph"]:
        attrs = {name: attr["value"] for name, attr in op.get("attrs", {}).items()}
        results = forward(op["kind"], attrs, *(values[t["id"]] for t in op["inputs"]))
        values |= {t["id"]: rounded(y, t["dtype"]) for t, y in zip(op["outputs"], results, strict=False)}
    return values
