"""What a limit makes the planner do beyond its default: computing a value again, and chains that outgrow the cache."""

import json

import numpy as np
import onnx

GRAPH = """g (float[256,256] x) => (float[256,256] y) {
    t = Relu(x)  a = MatMul(t, t)  b = MatMul(a, a)  c = MatMul(b, b)  y = MatMul(c, t) }"""
TENSOR_BYTES = 256 * 256 * 4


def test_a_limit_below_three_tensors_is_met_by_recomputing(snug, run, onnx_file, rng):
    graph = onnx_file(GRAPH)
    limit = ("--threads", 1, "--arena-limit", 2 * TENSOR_BYTES + TENSOR_BYTES // 2)

    def maps(*flags):
        steps = json.loads(snug("dump", graph, "--format", "json", *flags).stdout)["steps"]
        return sum(step["primitive"] == "map" for step in steps)

    assert (maps("--threads", 1), maps(*limit), maps("--threads", 1, "--arena-limit", "min")) == (1, 2, 2)
    x = (rng.standard_normal((256, 256)) / 100).astype(np.float32)
    want = np.linalg.matrix_power(np.maximum(x, 0).astype(np.float64), 9)
    np.testing.assert_allclose(run(graph, {"x": x}, *limit)["y"], want, rtol=1e-5)


def test_a_chain_outgrows_the_cache_where_that_saves_memory(snug, tmp_path):
    """The input of the first layer is needed after the last, so only a chain of them all has no whole tensor."""
    layers = " ".join(f"x{i + 1} = Conv<pads=[1, 1, 1, 1]>(x{i}, w)" for i in range(12))
    text = f"""<ir_version: 10, opset_import: ["": 21]>
        g (float[1, 3, 2048, 2048] x, float[64, 3, 1, 1] u, float[64, 64, 3, 3] w, float[1, 64, 1, 1] v) => (y)
        {{ x0 = Conv(x, u) {layers} s = Add(x12, x0) y = Conv(s, v) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "deep.onnx")
    whole_tensor = 64 * 2048 * 2048 * 4
    plan = json.loads(snug("dump", "deep.onnx", "--format", "json", "--threads", 2, "--arena-limit", "min").stdout)
    assert plan["arena_bytes"] < whole_tensor
