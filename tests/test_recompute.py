"""Under a limit, a cheap value is computed again instead of waiting for its late reader."""

import json

import numpy as np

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
