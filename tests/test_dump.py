"""snug dump in every format. The drawings are checked by Graphviz and by headless Chromium, if they are installed."""

import csv
import html
import io
import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from onednn_json import graph, op
from onnx import TensorProto, helper

ROOT = Path(__file__).parent.parent
NETWORK = ROOT / "examples/resnet.json"
NAMES = ["</script><!--", 'a"b', "=1+1", "../x", "c,d;e\\", "&lt;\\N", "line\nbreak\x1b[31m", "é" + "長" * 90]


@pytest.fixture
def dump(snug):
    return lambda path, *flags: snug("dump", path, "--threads", 2, *flags).stdout


@pytest.fixture
def odd_names(onnx_file):
    """A chain of products, so that every name but the last is a buffer's."""
    names = ["x", *NAMES, "y"]
    nodes = [helper.make_node("MatMul", [a, "w"], [b], name=b) for a, b in zip(names, names[1:], strict=False)]
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 64])] for name in "xy"]
    model = helper.make_model(helper.make_graph(nodes, "g", *ports))
    return onnx_file(model, name="<b>.onnx", w=np.ones((64, 64), np.float32))


@pytest.fixture
def small(onnx_file):
    text = """g (float[8, 64] x) => (float[8, 4] y) {
        a = MatMul(x, w) b = LogSoftmax(a) c = MatMul(b, w) r = Relu(c) d = Softmax(r) e = Add(d, r)
        unread = Neg(e) y = MatMul(e, v) }"""
    return onnx_file(text, w=np.ones((64, 64), np.float32), v=np.ones((64, 4), np.float32))


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def test_json_describes_a_consistent_plan(dump, snug):
    plan = json.loads(dump(NETWORK, "--format", "json", "--arena-limit", "min"))
    stages, steps = plan["stages"], plan["steps"]
    arena = [buffer for buffer in plan["buffers"] if buffer["class"] == "temporary"]
    for index, stage in enumerate(stages):
        live = sorted((b["offset"], b["offset"] + b["size"]) for b in arena if b["first"] <= index <= b["last"])
        assert all(a[1] <= b[0] for a, b in zip(live, [*live[1:], (plan["arena_bytes"],)], strict=False))
        assert stage["live_bytes"] == sum(-((start - end) // 64) * 64 for start, end in live)
    assert plan["bound_bytes"] == stages[plan["peak_stage"]]["live_bytes"] == max(s["live_bytes"] for s in stages)
    assert plan["bound_bytes"] <= plan["arena_bytes"] < plan["refcount_bytes"] < plan["no_reuse_bytes"]
    assert any(step["chained"] for step in steps) and any(buffer["kind"] == "window" for buffer in arena)
    for index, step in enumerate(steps):
        assert index in plan["buffers"][step["buffer"]]["writers"]
        assert all(plan["buffers"][i]["first"] <= step["stage"] <= plan["buffers"][i]["last"] for i in step["inputs"])


def test_the_manual_lists_every_key(dump, small):
    plan = json.loads(dump(small, "--format", "json", "--profile"))
    nodes = json.loads(dump(small, "--format", "json", "--after", "fuse"))
    keys = {*plan, *plan["stages"][0], *plan["steps"][0], *plan["buffers"][0], *nodes, *nodes["nodes"][0]}
    assert not keys - set(re.findall(r"`(\w+)`", (ROOT / "docs/dump.md").read_text()))
    assert all(step["measured_ms"] > 0 for step in plan["steps"])


def test_csv_packs_into_the_same_arena(dump, snug):
    dump(NETWORK, "-o", "buffers.csv")
    plan = json.loads(dump(NETWORK, "--format", "json"))
    snug("pack", "buffers.csv", "--capacity", plan["arena_bytes"])
    assert "impossible" in snug("pack", "buffers.csv", "--capacity", plan["bound_bytes"] - 1, status=1).stderr


def test_text_has_totals_then_the_peak_then_steps_in_100_columns(dump, odd_names):
    for text in dump(NETWORK, "--arena-limit", "min"), dump(odd_names):
        assert re.search(r"\narena .*bound.*ref-counted.*no reuse.*persistent.*external.*peak.*Steps", text, re.S)
        assert max(len(line) + line.count("長") for line in text.splitlines()) <= 100
        assert "\x1b" not in text


def test_a_plan_needs_no_weights(dump, tmp_path):
    def tensor(number, *shape, kind="variable"):
        return {"id": number, "dtype": "f32", "shape": shape, "property_type": kind}

    side = 1 << 20
    product = op(0, "MatMul", [tensor(0, 1, side), tensor(1, side, side, kind="constant")], [tensor(2, 1, side)])
    (tmp_path / "huge.json").write_text(json.dumps(graph(product)))
    assert json.loads(dump("huge.json", "--format", "json"))["persistent_bytes"] >= 4 << 40


def test_names_stay_text_in_json_and_csv(dump, odd_names):
    assert [step["name"] for step in json.loads(dump(odd_names, "--format", "json"))["steps"]] == [*NAMES, "y"]
    text = dump(odd_names, "--format", "csv")
    assert all(line.count(",") == 3 for line in text.splitlines())
    ids = [row["id"].split(":", 1) for row in csv.DictReader(io.StringIO(text))]
    assert all(number.isdigit() for number, _ in ids) and set(NAMES[:4]) <= {name for _, name in ids}


@needs("dot")
@pytest.mark.parametrize("flags", [(), ("--after", "expand")])
def test_names_stay_text_in_graphviz(dump, odd_names, flags):
    drawn = subprocess.run(
        ["dot", "-Tsvg"],
        input=dump(odd_names, "--format", "dot", *flags),
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    assert set(NAMES[:6]) <= {text.text for text in ElementTree.fromstring(drawn.stdout).iterfind(".//{*}text")}


@needs("dot")
def test_graphviz_draws_chains(dump):
    text = dump(NETWORK, "--format", "dot", "--arena-limit", "min")
    drawn = subprocess.run(["dot", "-Tsvg"], input=text, capture_output=True, encoding="utf-8", check=True)
    assert "chain: steps" in drawn.stdout and not drawn.stderr


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("x", ["caller's buffer for input 'x'"]),
        ("w", ["only while constants are bound"]),
        ("a", ["in the arena", "'b' takes over its buffer", "not over 'x': that is the caller's input"]),
        ("b", ["over 'a', whose last reader this step is"]),
        ("c", ["fused or folded", "'r': f32 8x64, 2.00 KiB", "does not read that element by element"]),
        ("e", ["not over 'r': the step also reads that in another way"]),
        ("unread", ["no output needs it"]),
        ("y", ["caller's buffer for output 'y'"]),
    ],
)
def test_why(dump, small, name, facts):
    text = " ".join(dump(small, "--why", name).split())
    assert all(fact in text for fact in facts), text


def test_why_tells_of_windows_and_later_readers(dump):
    flags = ("--arena-limit", "min")
    plan = json.loads(dump(NETWORK, "--format", "json", *flags))
    window = next(buffer for buffer in plan["buffers"] if buffer["kind"] == "window")
    assert "a sliding window" in dump(NETWORK, "--why", window["name"], *flags)
    assert any("still reads that" in dump(NETWORK, "--why", step["name"]) for step in plan["steps"][:5])


def test_the_graph_after_each_pass(dump, snug, small):
    passes = snug("dump", small, "--after", "?", status=1).stderr.split("the passes are ")[1].strip().split(", ")
    texts = {name: dump(small, "--after", name) for name in passes}
    assert "= map max(" in texts["expand"] and ", then max(_, 0)" in texts["fuse"] and ", by " in texts[passes[-1]]


def test_wrong_requests(snug, small):
    assert "no tensor 'q'" in snug("dump", small, "--why", "q", status=1).stderr
    for flags in ("--why", "a", "--format", "json"), ("--after", "fuse", "-o", "x.html"), ("--format", "pdf"):
        snug("dump", small, *flags, status=2)


@pytest.fixture
def browse(dump, tmp_path):
    def call(path, *flags):
        page = dump(path, "--format", "html")
        assert not re.search(r"https?:|\bsrc=|\bhref=|url\(", page)
        driver = (ROOT / "tests/data/drive_page.js").read_text()
        (tmp_path / "page.html").write_text(page.replace("</body>", f"<script>{driver}</script></body>"))
        command = [
            "chromium",
            "--headless",
            "--no-sandbox",
            "--disable-background-networking",
            "--window-size=1200,900",
        ]
        command += [f"--user-data-dir={tmp_path}/profile", *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
        shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
        seen = json.loads(html.unescape(re.search(r'<pre[^>]* id="seen">(.*?)</pre>', shown, re.S)[1]))
        assert seen["tooltip"].startswith(seen["hovered"]) and "at offset" in seen["tooltip"]
        assert seen["search_redraws"] and seen["zoom_redraws"] and seen["reset_restores"] and seen["shows_tradeoff"]
        return seen

    return call


@needs("chromium")
def test_the_page_hovers_searches_zooms_and_sorts(browse, odd_names):
    seen = browse(odd_names)
    assert seen["title"] == "<b>.onnx" and seen["names"] == [*NAMES, "y"] and seen["found"] == ["y"]
    assert seen["dragged"] == "Showing steps 2 to 6." and seen["sorted"] == list("876543210")
    assert seen["background"] == "rgb(255, 255, 255)"


@needs("chromium")
def test_the_page_takes_ten_thousand_buffers_in_the_dark(browse, tmp_path):
    def tensor(number):
        return {"id": number, "dtype": "f32", "shape": [8, 8]}

    ops = [op(i, "MatMul", [tensor(i), tensor(0)], [tensor(i + 1)]) for i in range(10_001)]
    (tmp_path / "long.json").write_text(json.dumps(graph(*ops)))
    seen = browse("long.json", "--blink-settings=preferredColorScheme=0")
    assert seen["found"] == ["10001"] and seen["sorted"][0] == "10000" and len(seen["names"]) < 1000
    assert seen["background"] != "rgb(255, 255, 255)"
