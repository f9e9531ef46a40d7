"""Runs the manual's examples, on small stand-ins for the files that they name. test_torch.py runs those for PyTorch."""

import os
import re
import subprocess

import numpy as np
import onnx
import pytest
from conftest import IS_SANITIZED, ROOT, TOOL
from manual import PAGES, code_blocks, snug_commands

pytestmark = pytest.mark.skipif(IS_SANITIZED, reason="other tests cover the same code under the sanitizers")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

MODEL = """g (float[1, 3, 224, 224] x) => (logits) {
    c = Conv<strides=[8, 8]>(x, w) relu_6 = Relu(c) p = GlobalAveragePool(relu_6) logits = Flatten(p) }"""
TEXTS = {
    "buffers.csv": "id,lower,upper,size\na,0,2,100\nb,1,3,80\nc,2,4,60\n",
    "shapes_resnet_50_v1_5": "mb50ic3ih14oc8kh3\n",
    "train.log": "MIOpen(HIP): Command [LogCmdConvolution] ./bin/MIOpenDriver conv -n 2 -H 8 -W 8 -F 1\n",
}
PHOTO = np.ones((1, 3, 224, 224), np.float32)


@pytest.fixture
def folder(tmp_path, onnx_file, monkeypatch):
    for name in ["model.onnx", "resnet50.onnx", "resnet50/model.onnx"]:
        onnx_file(MODEL, name, w=np.ones((8, 3, 3, 3), np.float32))
    for name in ["x.npy", "photo.npy", "resnet50/photo.npy"]:
        np.save(tmp_path / name, PHOTO)
    for name, text in TEXTS.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{TOOL.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    return tmp_path


def shell(command):
    process = subprocess.run(["bash", "-eo", "pipefail", "-c", command], capture_output=True, text=True)
    assert process.returncode == 0, f"{command}\n{process.stderr}"
    return process.stdout


@each_page
def test_commands(folder, page):
    for command in snug_commands(page):
        if "cuda" not in command:
            shell(re.sub(r"^snug conv\w*", r"\g<0> --max-batch 1 -i 1", command))


@each_page
def test_json_and_c(folder, page):
    for text in code_blocks(page, "json"):
        (folder / "graph.json").write_text(text)
        shell("snug run graph.json --verify")
    for text in code_blocks(page, "c"):
        if "int main" in text:
            (folder / "app.c").write_text(text)
            build = TOOL.parent.parent
            shell(f"cc -Wall -Werror app.c -I'{ROOT}/include' -L'{build}' -lsnug && LD_LIBRARY_PATH='{build}' ./a.out")


def test_python(folder):
    blocks = code_blocks(ROOT / "docs/python.md", "python")
    assert blocks
    for text in blocks:
        exec(text, {"x": PHOTO, "model": onnx.load("model.onnx")})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for script in re.findall(r"\b(?:bench|examples|tests)/[\w/]+\.(?:py|c|json)\b", text):
        assert (ROOT / script).exists(), script
    for verb in re.findall(r"\./dev ([a-z-]+)", text):
        assert f"\n{verb})" in (ROOT / "dev").read_text(), verb
