"""Fixtures for the tests that go through the snug tool, which $SNUG names (by default, the one in build/)."""

import os
import subprocess
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnx
import pytest

ROOT = Path(__file__).parent.parent
TOOL = Path(os.environ.get("SNUG", ROOT / "build/tools/snug")).resolve()
IS_SANITIZED = TOOL.exists() and b"__asan_init" in TOOL.read_bytes()

# Python cannot load a sanitized library.
os.environ["SNUG_LIBRARY"] = str(TOOL.parent.parent / "libsnug.so")
collect_ignore = ["test_python.py", "test_torch.py", "test_torch_ops.py", "test_torch_cuda.py"] if IS_SANITIZED else []


@pytest.fixture
def snug(tmp_path):
    """Runs the tool in the test's own directory, checks its exit status and returns the finished process."""

    def call(*arguments, status=0, env=None, stdin=None):
        own = {"OMP_WAIT_POLICY": "passive", "XDG_CACHE_HOME": str(tmp_path / "cache")}
        process = subprocess.run(
            [TOOL, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | own | (env or {}),
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="backslashreplace",
            timeout=300,
            check=False,
        )
        assert status is None or process.returncode == status, process.stderr
        assert "Sanitizer" not in process.stderr and "runtime error" not in process.stderr, process.stderr
        return process

    return call


@pytest.fixture
def run(snug, tmp_path):
    """Runs a graph file on a dict of arrays with `snug run`, and returns its outputs by name."""

    def call(graph, inputs, *flags, env=None):
        for index, (name, value) in enumerate(inputs.items()):
            np.save(tmp_path / f"input{index}.npy", value)
            flags += ("--input", f"{name}=input{index}.npy")
        for stale in tmp_path.glob("outputs/*"):
            stale.unlink()
        snug("run", graph, "--output-dir", "outputs", *flags, env=env)
        return {unquote(path.name.removesuffix(".npy")): np.load(path) for path in tmp_path.glob("outputs/*")}

    return call


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def corpus():
    """The folder of third-party graphs and problems."""
    if "SNUG_CORPUS" not in os.environ:
        pytest.skip("SNUG_CORPUS is not set")
    return Path(os.environ["SNUG_CORPUS"]).resolve()


@pytest.fixture
def onnx_file(tmp_path):
    """Saves a model, which may be in ONNX's text syntax, and returns its path. Initializers are arrays or protos."""

    def save(model, name="model.onnx", **initializers):
        if isinstance(model, str):
            header = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'
            model = onnx.parser.parse_model(header + model)
        for key, value in initializers.items():
            tensor = value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(value, key)
            model.graph.initializer.append(tensor)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(model.SerializeToString())
        return path

    return save
