"""Random quantised blocks whose scales are powers of two, so that every rounding, ties too, has one right answer."""

import os

import numpy as np
import pytest

ISAS = ["avx512", "avx2", "baseline"]
ROUNDS = int(os.environ.get("SNUG_ROUNDS", 48))


class Block:
    """Builds a model's text, and works out its values in float64."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.pick(np.uint8, np.int8)
        self.lines, self.inputs, self.constants = [], {}, {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def levels(self, shape, dtype):
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def op(self, kind, *operands, **attributes):
        name = f"t{len(self.lines)}"
        listed = ", ".join(f"{key} = {np.array(value).tolist()}" for key, value in attributes.items())
        self.lines.append(f"{name} = {kind}{f'<{listed}>' if listed else ''}({', '.join(operands)})")
        return name

    def tensor(self, value, is_input=False):
        name = f"v{len(self.inputs) + len(self.constants)}"
        (self.inputs if is_input else self.constants)[name] = np.asarray(value)
        return name

    def dequantized(self, shape, dtype, is_input=True, axis=None, order=None):
        count = () if axis is None else shape[axis]
        along = [-1 if i == axis else 1 for i in range(len(shape))]
        x, zero = self.levels(shape, dtype), self.levels(count, dtype) * dtype(self.pick(0, 1, 1))
        scale = np.float32(2.0 ** self.rng.integers(-2, 0, count))
        name = self.tensor(x if order is None else x.transpose(np.argsort(order)), is_input)
        name = self.op("DequantizeLinear", name, self.tensor(scale), self.tensor(zero), axis=axis or 0)
        value = (x.astype(float) - np.reshape(zero, along)) * np.reshape(scale, along)
        return name if order is None else self.op("Transpose", name, perm=order), value

    def requantized(self, name, value):
        scale, zero = np.float32(2 ** np.round(np.log2(np.abs(value).mean() / 50 + 0.01))), self.levels((), self.dtype)
        parameters, limits = (self.tensor(scale), self.tensor(zero)), np.iinfo(self.dtype)
        name = self.op("DequantizeLinear", self.op("QuantizeLinear", name, *parameters), *parameters)
        return name, (np.clip(np.round(value / scale) + zero, limits.min, limits.max) - zero) * scale

    def window(self, shape):
        rank = len(shape) - 2
        sizes, strides = ([self.pick(*options) for _ in range(rank)] for options in ((1, 2, 3, 3, 5), (1, 1, 2, 3)))
        dilations = [self.pick(1, 1, 1, 2, 9) for _ in range(rank)]
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]
        before = [self.pick(0, span // 2, span // 2, span) for span in spans]
        after = [max(self.pick(0, pad), span - pad - n) for pad, span, n in zip(before, spans, shape[2:], strict=True)]
        return {"kernel_shape": sizes, "strides": strides, "dilations": dilations, "pads": before + after}

    def convolution(self):
        groups, depth, columns = self.pick(
            (1, 3, 20), (1, 8, 70), (1, 1, 8), (1, 21, 40), (2, 4, 24), (6, 2, 4), *[(self.pick(5, 48, 70), 1, 1)] * 3
        )
        shape = (self.pick(1, 2), groups * depth, *self.pick((40,), (7, 7), (9, 33), (20, 19), (3, 4, 6)))
        order = self.pick(None, [0, len(shape) - 1, *range(1, len(shape) - 1)])
        (x, a), window = self.dequantized(shape, self.dtype, order=order), self.window(shape)
        filters = (groups * columns, depth, *window["kernel_shape"])
        w, b = self.dequantized(
            filters, self.pick(np.int8, np.int8, np.uint8), self.pick(False, False, True), self.pick(0, None)
        )
        taps = windows_of(a, 0, **window)
        taps = taps.reshape(shape[0], groups, depth, *taps.shape[2:])
        b = b.reshape(groups, columns, depth, -1)
        sums = np.einsum("ngct...,gkct->ngk...", taps, b, optimize=True)
        return self.op("Conv", x, w, group=groups, **window), sums.reshape(shape[0], -1, *sums.shape[3:])

    def matmul(self):
        rows, depth, columns = self.pick(1, 7, 49, 150), self.pick(3, 32, 70), self.pick(1, 24, 48, 130)
        x, a = self.dequantized((2, rows, depth), self.dtype)
        is_input = self.pick(False, True)
        order = self.pick(None, [0, 2, 1])
        w, b = self.dequantized((1 + is_input, depth, columns), self.pick(np.int8, np.uint8), is_input, order=order)
        return self.op("MatMul", x, w), a @ b

    def residual(self, name, value):
        order = [0, value.ndim - 1, *range(1, value.ndim - 1)]
        other, addend = self.dequantized(value.shape, self.dtype, order=self.pick(order, order, None))
        return self.op("Add", name, other), value + addend

    def max_pool(self, name, value):
        rank = value.ndim - 2
        window = {"kernel_shape": [3] * rank, "strides": [2] * rank, "dilations": [1] * rank, "pads": [1] * 2 * rank}
        return self.op("MaxPool", name, **window), windows_of(value, -np.inf, **window).max(2)

    def relu(self, name, value):
        return self.op("Relu", name), np.maximum(value, 0)

    def magnitude(self, name, value):
        return self.op("Abs", name), np.abs(value)

    def text(self, result):
        names = {np.dtype(np.uint8): "uint8", np.dtype(np.int8): "int8"}
        ports = ", ".join(f"{names[x.dtype]}{list(x.shape)} {name}" for name, x in self.inputs.items())
        return f"g ({ports}) => (float[] y) {{ {' '.join(self.lines)} y = Identity({result}) }}"


def windows_of(x, fill, kernel_shape, strides, dilations, pads):
    """[image][channel][tap][output...]"""
    rank = len(kernel_shape)
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel_shape, dilations, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, x.ndim))
    views = views[(..., *(slice(None, None, step) for step in strides + dilations))]
    return np.moveaxis(views.reshape(*views.shape[: x.ndim], -1), -1, 2)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_every_level_is_right(onnx_file, run, seed):
    block = Block(seed)
    name, value = block.pick(block.convolution, block.convolution, block.matmul)()
    for _ in range(block.pick(0, 1, 2, 3)):
        name, value = block.requantized(name, value)
        name, value = block.pick(block.residual, block.residual, block.max_pool, block.relu, block.magnitude)(
            name, value
        )
    if block.pick(True, True, False):
        name, value = block.requantized(name, value)
    path = onnx_file(block.text(name), **block.constants)
    flags = "--isa", ISAS[seed % 3], "--threads", 1 + seed % 4, *block.pick((), ("--arena-limit", "min"))
    np.testing.assert_array_equal(run(path, block.inputs, *flags)["y"], value)
