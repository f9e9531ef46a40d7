"""Times one peer on one file, in a process of its own, and prints JSON.

Usage: engines.py ENGINE FILE INPUTS THREADS, where INPUTS is a .npz of named arrays, or a .npy for the input "x".
"""

import ctypes as C
import glob
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

PREFIX = os.environ.get("SNUG_PEERS", os.path.expanduser("~/.cache/snug-peers"))
Built = tuple[Callable[[], object], dict]
Arrays = dict[str, np.ndarray]


class OpenvinoShape(C.Structure):
    _fields_ = (("rank", C.c_int64), ("dims", C.POINTER(C.c_int64)))


# Each engine loads its library and returns a function that compiles the file and returns (run, extra figures).
def onnxruntime(path: str, inputs: Arrays, threads: int) -> Callable[[], Built]:
    import onnxruntime as ort

    def build() -> Built:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda: session.run(None, inputs), {}

    return build


def openvino(path: str, inputs: Arrays, threads: int) -> Callable[[], Built]:
    lib = C.CDLL(glob.glob(f"{PREFIX}/lib/libopenvino_c.so*")[0])
    core, model, request, tensor, data = (C.c_void_p() for _ in range(5))
    assert not lib.ov_core_create(C.byref(core))

    def build() -> Built:
        settings = [b"INFERENCE_PRECISION_HINT", b"f32", b"INFERENCE_NUM_THREADS", str(threads).encode()]
        if lib.ov_core_compile_model_from_file(core, path.encode(), b"CPU", C.c_size_t(4), C.byref(model), *settings):
            lib.ov_get_last_err_msg.restype = C.c_char_p
            sys.exit(lib.ov_get_last_err_msg().decode())
        assert not lib.ov_compiled_model_create_infer_request(model, C.byref(request))
        for name, x in inputs.items():
            assert not lib.ov_infer_request_get_tensor(request, name.encode(), C.byref(tensor))
            assert not lib.ov_tensor_set_shape(tensor, OpenvinoShape(x.ndim, (C.c_int64 * x.ndim)(*x.shape)))
            assert not lib.ov_tensor_data(tensor, C.byref(data))
            C.memmove(data, x.ctypes.data, x.nbytes)
        return lambda: lib.ov_infer_request_infer(request), {}

    return build


def onednn(path: str, _inputs: Arrays, threads: int) -> Callable[[], Built]:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    import onednn_graph

    def build() -> Built:
        compiled = onednn_graph.Compiled(json.loads(Path(path).read_text()))
        rng = np.random.default_rng(0)
        for view in compiled.inputs.values():
            scale = np.sqrt(np.prod(view.shape[1:]))
            view[...] = (
                rng.standard_normal(view.shape, np.float32) / scale
                if view.ndim > 1
                else rng.uniform(0.5, 1, view.shape)
            )
        # No model file is loaded here, so start-up time and resident memory would not be comparable.
        return compiled.run, {"arena_bytes": compiled.live_peak, "first_result_ms": None, "peak_rss_bytes": None}

    return build


def status_bytes(key: str) -> int:
    return 1024 * int(re.findall(key + r":\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(engine: str, path: str, input_path: str, threads: str) -> dict:
    loaded = np.load(input_path)
    inputs = {"x": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    build = {"onnxruntime": onnxruntime, "openvino": openvino, "onednn": onednn}[engine](path, inputs, int(threads))
    resident, start = status_bytes("VmRSS"), time.perf_counter()
    run, extra = build()
    run()
    first = time.perf_counter() - start
    times: list[float] = []
    deadline = time.perf_counter() + 1
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return {
        "median_ms": statistics.median(times) * 1e3,
        "first_result_ms": first * 1e3,
        "peak_rss_bytes": status_bytes("VmHWM") - resident,
        **extra,
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
