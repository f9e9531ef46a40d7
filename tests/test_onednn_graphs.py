"""The graphs that come with oneDNN's benchdnn, against NumPy or against oneDNN itself.

By default the small ones are compared with NumPy. If $SNUG_ORACLE is set, all of them run, against the oneDNN in
$SNUG_PEERS, and NumPy stands in only where oneDNN cannot run a graph.
"""

import json
import math
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from onednn_json import allowed_error, random_values, relative_error, run_graph
from onednn_reference import FORWARD, evaluate, is_float, rounded

CORPUS, ORACLE = os.environ.get("SNUG_CORPUS"), os.environ.get("SNUG_ORACLE")
PATHS = sorted(Path(CORPUS).resolve().glob("onednn-graphs/**/*.json")) if CORPUS else []
SMALL = 300_000  # elements in the largest tensor
DEFECTS = {
    "biasadd_bwd": "unsupported op: BiasAddBackprop",
    "int8_convtranspose_post_ops_add_fusion": "16 per-channel scales, but axis 1 of shape 16x1x3x3 has extent 1",
    "int8_maxpool_add_mul_fusion": "tensor 4257 has shape 1x64x1x1 here, but 1x64x300x300 elsewhere",
}
# oneDNN 3.13 departs from the graph here, and from NumPy by as much as from snug. By 2 to 4% in the attention graphs,
# and by 66% in the pool.
ONEDNN_DEPARTS = {
    "MHA-GPT-inf-int8-bs1",
    "MHA-bert_large-inf-int8-bs1",
    "sdpa-plain-wo-scale-int8-bs1",
    "maxpool_sum_relu_fusion",
}
# The inputs that a kind of op divides by or takes the root of, or that are scales.
POSITIVE = {
    "BatchNormInference": 4,
    "BatchNormTrainingBackward": 3,
    "Divide": 1,
    "DynamicDequantize": 1,
    "DynamicQuantize": 1,
    "LayerNormBackward": 3,
    "Log": 0,
    "Reciprocal": 0,
    "Sqrt": 0,
}


def mentions(document):
    return [t for op in document["graph"] for t in op["inputs"] + op["outputs"]]


def make_inputs(rng, document):
    """Small floats keep softmax away from the one-hot results in which a rounding error picks another winner."""
    written = {t["id"] for op in document["graph"] for t in op["outputs"]}
    inputs = {}
    for op in document["graph"]:
        for index, t in enumerate(op["inputs"]):
            if t["id"] in written or t["id"] in inputs:
                continue
            value = random_values(
                rng, t["shape"], t["dtype"], POSITIVE.get(op["kind"]) == index or op["kind"] == "Dropout"
            )
            shrink = {"DynamicDequantize": 200, "Divide": 1 / 8}.get(op["kind"], 4) if index else 4
            inputs[t["id"]] = rounded(value / shrink, t["dtype"]) if is_float(t["dtype"]) else value
    return inputs


def run_onednn(document, inputs):
    import onednn_graph

    compiled = onednn_graph.Compiled(document)
    for number, view in compiled.inputs.items():
        view[...] = inputs[number]
    compiled.run()
    return {number: view.astype(np.float64) for number, view in compiled.outputs.items()}


def ask_onednn(document, inputs):
    """None if it refuses the graph or aborts."""
    sys.path.append(str(Path(__file__).parent.parent / "bench"))
    from isolated import isolated

    return isolated(lambda: run_onednn(document, inputs), "oneDNN")


def allowed_graph_error(document):
    """Rounding to the narrowest type that an op writes may go either way, and later ops spread the difference."""
    written = {t["dtype"] for op in document["graph"] for t in op["outputs"]}
    return max(2 * allowed_error(dtype) if is_float(dtype) else 0.01 * (dtype in ("s8", "u8")) for dtype in written)


@pytest.mark.parametrize("path", PATHS or [None], ids=lambda path: path and f"{path.parent.name}/{path.stem}")
def test_sample(corpus, snug, run, rng, path):
    if path.stem in DEFECTS:
        assert DEFECTS[path.stem] in snug("run", path, status=1).stderr
        return
    document = json.loads(path.read_text())
    is_small = max(math.prod(t["shape"]) for t in mentions(document)) <= SMALL
    if not ORACLE and not (is_small and all(op["kind"] in FORWARD for op in document["graph"])):
        pytest.skip("it needs $SNUG_ORACLE")
    inputs = make_inputs(rng, document)
    from_onednn = ORACLE and path.stem not in ONEDNN_DEPARTS and ask_onednn(document, inputs)
    wanted = from_onednn or evaluate(document, inputs)
    errors = [relative_error(got, wanted[number]) for number, got in run_graph(run, path, inputs).items()]
    print(f"error {max(errors):.2g} against {'oneDNN' if from_onednn else 'NumPy'}")
    assert max(errors) <= allowed_graph_error(document)
