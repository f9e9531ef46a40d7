"""Every kind of oneDNN Graph op, alone: forward ops against NumPy, and gradients against finite differences."""

import re
from pathlib import Path

import numpy as np
import pytest
from onednn_json import allowed_error, graph, op, random_values, relative_error, run_graph, tensor
from onednn_reference import forward, rounded

NCX = {"data_format": "NCX"}
WINDOW = {"strides": [2, 1], "pads_begin": [1, 2], "pads_end": [0, 1]}
CONV = WINDOW | {"dilations": [1, 2]}
POOL = WINDOW | {"kernel": [2, 3]}
LINE = {"strides": [3], "pads_begin": [4], "pads_end": [1], "dilations": [1]}
VOLUME = {"strides": [1, 2, 1], "pads_begin": [0, 1, 1], "pads_end": [1, 1, 0], "dilations": [1, 1, 1]}
AUTO_PADS = [{"auto_pad": mode, "strides": [2, 3]} for mode in ("VALID", "SAME_UPPER", "SAME_LOWER")]
EPSILON = {"epsilon": 0.01}

# (kind, operands, attributes). An operand is "2x3", "2x3:u8" or, if it must be positive, "+2x3". After "->" come the
# types of the results, if they are not just one of the first operand's type.
ACTIVATIONS = [
    *[(kind, "5x7", {}) for kind in ("Abs", "HardSwish", "Mish", "ReLU", "Sigmoid", "Tanh", "GELU", "SoftPlus")],
    ("Sqrt", "+5x7", {}),
    ("Clamp", "5x7", {"min": -0.5, "max": 1.25}),
    ("Elu", "5x7", {"alpha": 0.75}),
    ("GELU", "5x7", {"mode": "gelu_tanh"}),
    ("HardSigmoid", "5x7", {"alpha": 0.25, "beta": 0.5}),
    ("SoftPlus", "5x7", {"beta": -2.0}),
]
CONVOLUTIONS = [
    ("Convolution", "2x6x7x4 2x3x4x3", CONV),
    ("Convolution", "2x4x6x7 6x2x2x3", CONV | NCX | {"weights_format": "OIX", "groups": 2}),
    ("Convolution", "1x9x3 2x1x3", LINE | {"groups": 3}),
    ("Convolution", "1x2x3x4x3 2x2x2x2x3", VOLUME | NCX),
    *[("Convolution", "1x7x8x2 2x3x2x3", CONV | pads) for pads in AUTO_PADS],
    ("ConvTranspose", "2x3x4x4 2x3x3x4", CONV),
    ("ConvTranspose", "2x4x3x4 4x3x2x3", CONV | NCX | {"weights_format": "IOX", "groups": 2}),
    ("ConvTranspose", "1x5x2 2x3x2", LINE),
    *[("ConvTranspose", "1x3x4x2 3x3x3x2", CONV | pads) for pads in AUTO_PADS],
]
POOLS = [
    ("MaxPool", "2x6x7x3", POOL),
    ("MaxPool", "2x3x6x7", POOL | NCX | {"dilations": [2, 1]}),
    ("MaxPool", "1x4x5x2", {"kernel": [4, 5], "strides": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0]}),
    *[("AvgPool", "2x6x7x3", POOL | {"exclude_pad": flag}) for flag in (False, True)],
    *[("AvgPool", "1x2x7x8", POOL | NCX | pads | {"exclude_pad": True}) for pads in AUTO_PADS],
]
RESIZES = [
    ("Interpolate", "1x3x4x2", {"mode": "nearest", "scales": [2.0, 3.0]}),
    ("Interpolate", "1x2x5x7", NCX | {"mode": "nearest", "sizes": [8, 3]}),
    ("Interpolate", "2x5x3", {"mode": "linear", "scales": [1.7]}),
    ("Interpolate", "2x5x4x19", {"mode": "linear", "sizes": [7, 3]}),
    (
        "Interpolate",
        "1x4x5x2",
        {"mode": "bilinear", "sizes": [7, 3], "coordinate_transformation_mode": "align_corners"},
    ),
    ("Interpolate", "1x2x2x3x4", NCX | {"mode": "trilinear", "sizes": [3, 3, 2]}),
]
SOFTMAXES = [(kind, "2x5x3", attrs) for kind in ("SoftMax", "LogSoftmax") for attrs in ({}, {"axis": 0})]
PRELUS = [("PReLU", "2x3x4 4", {}), ("PReLU", "2x3x4 3", NCX), ("PReLU", "2x3x4 3x1", {})]
LAYER_NORMS = [
    ("LayerNorm", "2x3x8 8 8 -> f32 f32 f32", {}),
    ("LayerNorm", "2x3x4 3x4 3x4 -> f32 f32 f32", EPSILON | {"begin_norm_axis": 1}),
]
BATCH_NORMS = [
    ("BatchNormForwardTraining", "3x4x2 2 +2 2 2 -> f32 f32 f32 f32 f32", EPSILON),
    ("BatchNormForwardTraining", "3x4x2 4 +4 4 4 -> f32 f32 f32 f32 f32", EPSILON | NCX | {"momentum": 0.9}),
]
BIASES = [("BiasAdd", "2x3x4 4", {}), ("BiasAdd", "2x3x4 3", NCX)]
BINARY = ("Add", "Subtract", "Multiply", "Divide", "Maximum", "Minimum", "SquaredDifference")
REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2")
PER_CHANNEL = {"qtype": "per_channel", "scales": [0.25, 0.03125, 2.0], "zps": [3, 0, 100]}
GROUPS = {"qtype": "per_group", "group_shape": [1, 4, 2]}
OTHERS = [
    *[(kind, f"5x7:{dtype}", {}) for kind in ("Exp", "Square", "Round") for dtype in ("f32", "f16", "bf16")],
    *[(kind, "+5x7", {}) for kind in ("Log", "Reciprocal")],
    *[("Pow", "+5x7", {"beta": beta}) for beta in (2.0, 3.0, -1.0, 0.5, -1.5)],
    ("LeakyReLU", "5x7", {"alpha": 0.125}),
    ("Clamp", "5x7", {"min": -np.inf, "max": 0.5}),
    *[(kind, "2x1x4 3x1", {}) for kind in BINARY],
    *[(kind, "3x4:bf16 3x4:f16 -> f32", {"auto_broadcast": "none"}) for kind in BINARY],
    ("Subtract", "3x4:s32 4:s32", {}),
    ("GreaterEqual", "3x4:s32 4:s32 -> boolean", {}),
    ("Select", "3x1:boolean 3x4:f16 1:f16 -> f16", {}),
    ("PReLU", "2x3x4 4", NCX | {"per_channel_broadcast": False}),
    ("GenIndex", "2x3x4 -> s32", {"axis": -2}),
    ("Dropout", "5x7 1:s64 1:s64 1 -> f32 u8", {}),
    ("MatMul", "2x1x3x5 4x5x6 6", {}),
    ("MatMul", "5x3:bf16 6x5:bf16 -> f32", {"transpose_a": True, "transpose_b": True, "accumulation_mode": "f32"}),
    ("MatMul", "5:f16 2x5x6:f16", {"transpose_a": True}),
    ("MatMul", "2x3x5 5", {}),
    ("MatMul", "0x4 4x3", {}),
    ("Convolution", "2x6x7x4:bf16 2x3x4x3:bf16 3:bf16", CONV),
    ("ConvTranspose", "2x3x4x4 2x3x3x4 3", CONV | {"output_padding": [1] + [0] * 11}),
    ("MaxPool", "1x6x7x3", POOL | {"strides": [2, 3], "rounding_type": "ceil", "dilations": [1] * 12}),
    ("AvgPool", "1x6x7x3", POOL | {"strides": [2, 3], "rounding_type": "ceil", "exclude_pad": True}),
    *[("MaxPool", f"2x5x17x70:{t}", POOL | {"kernel": [2, k]}) for t in ("f16", "bf16") for k in (3, 4)],
    ("ReduceSum", "5x70x70:bf16", {"axes": [1], "keep_dims": True}),
    ("AvgPool", "1x6x7x3", POOL | {"pads_end": [-1, 0], "exclude_pad": True}),
    ("SoftMax", "3x9 -> bf16 f32", {"mode": "inf_as_zero"}),
    ("LayerNorm", "3x8:bf16", {"use_affine": False, "keep_stats": False}),
    ("RMSNorm", "3x8 8:f16", {}),
    ("RMSNorm", "2x3x4", EPSILON | {"begin_norm_axis": -2}),
    ("GroupNorm", "2x5x6 6 6 -> f32 f32 f32", {"groups": 3}),
    ("GroupNorm", "2x6x2x3:f16", NCX | {"groups": 2, "use_affine": False, "keep_stats": False}),
    ("BatchNormInference", "2x3x4 4 4 4 +4", EPSILON),
    ("BatchNormInference", "2x3x4:bf16 3 3 3 +3", EPSILON | NCX),
    ("BatchNormForwardTraining", "3x4x2 2 +2 -> f32 f32 f32 f32 f32", EPSILON),
    *[("Reduce" + name, "2x3x4x2", {"axes": [-1, 1]}) for name in REDUCTIONS],
    *[("Reduce" + name, "3x5:bf16", {"axes": [0], "keep_dims": True}) for name in REDUCTIONS],
    ("Concat", "2x3:s8 2x1:s8 2x4:s8", {"axis": -1}),
    ("StaticReshape", "2x3x4", {"shape": [0, -1, 2], "special_zero": True}),
    ("StaticReshape", "2x0", {"shape": [0, 5], "special_zero": False}),
    ("StaticTranspose", "2x3x4", {"order": [-1, 0, 1]}),
    ("Reorder", "2x3x4:u8", {}),
    *[("TypeCast", text, {}) for text in ("5x7 -> bf16", "5x7 -> f16", "5x7:bf16 -> f32", "5x7:f16 -> f32")],
    *[("Quantize", f"5x7 -> {dtype}", {"scales": [2.0**-8]}) for dtype in ("s8", "f8_e4m3", "f8_e5m2")],
    ("Quantize", "5x3x4 -> u8", PER_CHANNEL),
    *[("Dequantize", f"5x7:{dtype} -> f32", {"scales": [0.3]}) for dtype in ("s8", "f8_e4m3", "f8_e5m2")],
    ("Dequantize", "3x5:u8 -> f32", PER_CHANNEL | {"axis": 0}),
    ("DynamicQuantize", "5x7 +1 1:s32 -> u8", {}),
    ("DynamicQuantize", "5x7 +7 -> s8", {"qtype": "per_channel"}),
    ("DynamicDequantize", "5x7:s4 +5:bf16 5:s8 -> bf16", {"qtype": "per_channel", "axis": 0}),
    ("DynamicDequantize", "2x8x6:u4 +2x2x3:f16 2x2x3:u4 -> f16", GROUPS),
    ("DynamicDequantize", "2x8x6:s8 +2x2x3 -> f32", GROUPS),
]
DIFFERENTIABLE = ACTIVATIONS + CONVOLUTIONS + POOLS + RESIZES + SOFTMAXES + PRELUS + LAYER_NORMS + BATCH_NORMS + BIASES
FORWARD_CASES = DIFFERENTIABLE + OTHERS


def read_operands(rng, text):
    """Returns the inputs' values and types, and the results' types."""
    operands, _, results = text.partition("->")
    parsed = [re.fullmatch(r"(\+?)([\dx]+):?(\w*)", word).groups() for word in operands.split()]
    types = [dtype or "f32" for *_, dtype in parsed]
    shapes = [tuple(map(int, shape.split("x"))) for _, shape, _ in parsed]
    values = [random_values(rng, shapes[i], types[i], bool(parsed[i][0])) for i in range(len(parsed))]
    return values, types, results.split() or types[:1]


@pytest.fixture
def check(run, tmp_path):
    """Runs one op, and compares each result."""

    def call(kind, attrs, inputs, wanted, input_types=None, output_types=None):
        input_types, output_types = input_types or ["f32"] * len(inputs), output_types or ["f32"] * len(wanted)
        ins = [tensor(i, np.shape(inputs[i]), dtype) for i, dtype in enumerate(input_types)]
        outs = [tensor(100 + i, np.shape(wanted[i]), dtype) for i, dtype in enumerate(output_types)]
        got = run_graph(run, tmp_path / "op.json", dict(enumerate(inputs)), graph(op(0, kind, ins, outs, **attrs)))
        for i, dtype in enumerate(output_types):
            assert relative_error(got[100 + i], rounded(wanted[i], dtype)) <= allowed_error(dtype), f"{kind} result {i}"

    return call


@pytest.mark.parametrize(("kind", "operands", "attrs"), FORWARD_CASES)
def test_forward(check, rng, kind, operands, attrs):
    inputs, input_types, output_types = read_operands(rng, operands)
    if kind == "Dropout":
        inputs[1:] = np.array([2**40 + 12345]), np.array([2**33 + 7]), np.array([0.25])
    check(kind, attrs, inputs, forward(kind, attrs, *inputs), input_types, output_types)


def test_a_large_offset_does_not_spoil_a_channels_last_group_norm(check, rng):
    inputs = [rounded(rng.normal(1e4, 1, (2, 9, 11, 20)), "f32")]
    attrs = {"groups": 4, "use_affine": False, "keep_stats": False}
    check("GroupNorm", attrs, inputs, forward("GroupNorm", attrs, *inputs)[:1])


def test_a_group_norm_whose_strides_are_channels_last(run, tmp_path, rng):
    shape, attrs = (2, 6, 5, 7), NCX | {"groups": 3}
    inputs = [random_values(rng, own, "f32") for own in (shape, [6], [6])]
    wanted = forward("GroupNorm", attrs, *inputs)
    ins = [tensor(0, shape, stride=[210, 1, 42, 6]), tensor(1, [6]), tensor(2, [6])]
    outs = [tensor(3 + i, y.shape) for i, y in enumerate(wanted)]
    got = run_graph(run, tmp_path / "op.json", dict(enumerate(inputs)), graph(op(0, "GroupNorm", ins, outs, **attrs)))
    assert max(relative_error(got[3 + i], y) for i, y in enumerate(wanted)) <= allowed_error("f32")


def finite_differences(kind, attrs, inputs, dy, index):
    step, gradient = 1e-6, np.zeros(inputs[index].shape)
    for at in np.ndindex(gradient.shape):
        for side in (1, -1):
            moved = inputs[index].copy()
            moved[at] += side * step
            y = forward(kind, attrs, *inputs[:index], moved, *inputs[index + 1 :])[0]
            gradient[at] += side * (y * dy).sum() / (2 * step)
    return gradient


def backward_ops(kind, attrs, inputs, results, dy):
    """For a forward op: (kind, attributes, inputs, the forward inputs whose gradients it gives)."""
    x, y, name = inputs[0], results[0], kind + "Backward"
    if kind in ("Convolution", "ConvTranspose"):
        yield name + "Data", attrs | ({"dst_shape": [*x.shape]} if kind == "Convolution" else {}), [dy, inputs[1]], [0]
        yield name + "Weights", attrs | {"weights_shape": [*inputs[1].shape]}, [x, dy], [1]
    elif kind == "AvgPool":
        yield name, attrs | {"src_shape": [*x.shape]}, [dy], [0]
    elif kind in ("SoftMax", "LogSoftmax"):
        yield name, attrs, [dy, y], [0]
    elif kind == "BiasAdd":
        yield name, attrs, [dy], [1]
    elif kind == "LayerNorm":
        yield name, attrs, [x, dy, *results[1:], *inputs[1:]], [0, 1, 2]
    elif kind == "BatchNormForwardTraining":
        own = {key: value for key, value in attrs.items() if key != "momentum"}
        yield "BatchNormTrainingBackward", own, [x, dy, *results[3:], inputs[3]], [0, 3, 4]
    elif kind in ("ReLU", "Sigmoid", "Sqrt", "Tanh", "Elu", "Clamp"):
        yield name, attrs, [y, dy], [0]
        yield name, attrs | {"use_dst": False}, [x, dy], [0]
    else:
        yield name, attrs, [*inputs, dy], range(len(inputs))


@pytest.mark.parametrize(("kind", "operands", "attrs"), DIFFERENTIABLE)
def test_backward(check, rng, kind, operands, attrs):
    inputs, _, _ = read_operands(rng, operands)
    results = forward(kind, attrs, *inputs)
    dy = random_values(rng, results[0].shape, "f32")
    for name, own_attrs, own_inputs, indices in backward_ops(kind, attrs, inputs, results, dy):
        check(name, own_attrs, own_inputs, [finite_differences(kind, attrs, inputs, dy, i) for i in indices])


def test_the_cases_cover_every_kind(rng):
    manual = (Path(__file__).parent.parent / "docs/ops.md").read_text().partition("## The table")[2]
    listed = set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE))
    covered = {kind for kind, _, _ in FORWARD_CASES}
    for kind, operands, attrs in DIFFERENTIABLE:
        inputs, _, _ = read_operands(rng, operands)
        covered |= {name for name, *_ in backward_ops(kind, attrs, inputs, forward(kind, attrs, *inputs), None)}
    assert covered | {"End"} == listed
    assert len(listed | {"Wildcard"}) == 88


def test_quantize_adds_the_zero_point_before_it_rounds_to_even(check):
    check("Quantize", {"scales": [1.0], "zps": [1]}, [[0.5, 1.5, 2.5, -9, 300]], [[2, 2, 4, 0, 255]], None, ["u8"])


@pytest.mark.parametrize(("mode", "hidden"), [("none", np.nan), ("inf_as_zero", 0)])
def test_softmax_of_a_hidden_row(check, mode, hidden):
    x = [[-np.inf, -np.inf], [0, -np.inf], [np.nan, -np.inf]]
    check("SoftMax", {"mode": mode}, [x], [[[hidden] * 2, [1, 0], [np.nan] * 2], [[hidden], [0], [np.nan]]])


def test_dropout_at_offset_zero(check, rng):
    inputs = [random_values(rng, (9, 7), "f32"), np.array(-5), np.array(0), np.array(0.5)]
    check("Dropout", {}, inputs, forward("Dropout", {}, *inputs), ["f32", "s64", "s64", "f32"], ["f32", "u8"])


def test_shapes_as_inputs(check, rng):
    x = random_values(rng, (1, 3, 4, 2), "f32")
    wanted = forward("ReduceSum", {"axes": [1, 3]}, x)
    check("ReduceSum", {}, [x, [1, -1]], wanted, ["f32", "s32"])
    wanted = forward("Interpolate", {"mode": "linear", "sizes": [5, 3]}, x)
    check("Interpolate", {"mode": "linear"}, [x, [5, 3]], wanted, ["f32", "s32"])
    attrs = {"kernel": [1, 1], "strides": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0], "exclude_pad": True}
    check("AvgPoolBackward", attrs | {"src_shape": [0] * 12}, [x, x.shape], [x], ["f32", "s32"])
