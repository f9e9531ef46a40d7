"""Races snug against ONNX Runtime and OpenVINO on pretrained transformers, and on quantised models.

    python examples/export_transformers.py FOLDER
    python bench/pretrained.py FOLDER --snug build/tools/snug [NAME]...

A NAME is a model in FOLDER or a network of race.py. With one of the suffixes of SCHEMES, such as bert-dynamic, it is
that model as ONNX Runtime's tool quantises it. Each time is the best median of the rounds, in which the engines take
turns. "differs" is the relative distance from ONNX Runtime's results, and "share" the arena's part of what whole
tensors would need.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import onnxruntime
from onnxruntime import quantization as q
from race import HERE, NETWORKS, output_of, prepare

UNSIGNED = {"activation_type": q.QuantType.QUInt8, "per_channel": True}
SCHEMES: dict[str, dict | None] = {
    "qdq": {},  # the tool's defaults: s8 throughout, and one scale for each tensor
    "qdq_u8": UNSIGNED,
    "qoperator": UNSIGNED | {"quant_format": q.QuantFormat.QOperator},
    "dynamic": None,
}
GROUPS = {
    "f32": ["minilm", "bert", "distilgpt2", "vit", "whisper", "detr"],
    "int8": [f"{name}-{scheme}" for name in ("resnet50", "mobilenet_v2", "bert") for scheme in SCHEMES],
}
PEERS = ["onnxruntime", "openvino"]


def find_model(folder: Path, name: str) -> tuple[Path, dict[str, Path]]:
    """Returns the files of the model and of its inputs, quantising on first use."""
    base, _, scheme = name.partition("-")
    if base in NETWORKS:
        source, x, _ = prepare(base)
        inputs = {"x": x}
    else:
        source, inputs = folder / f"{base}.onnx", {f.suffixes[-2][1:]: f for f in folder.glob(f"{base}.*.npy")}
    path = folder / f"{name}.onnx" if scheme else source
    if scheme and not path.exists():
        samples = iter([{port: np.load(file) for port, file in inputs.items()}, None])
        if (options := SCHEMES[scheme]) is None:
            q.quantize_dynamic(source, path, weight_type=q.QuantType.QUInt8 if base in NETWORKS else q.QuantType.QInt8)
        else:
            q.quantize_static(source, path, SimpleNamespace(get_next=samples.__next__), **options)
    return path, inputs


def difference(model: Path, arrays: dict[str, np.ndarray], outputs: Path) -> float:
    session = onnxruntime.InferenceSession(model)
    got = {unquote(file.stem): np.load(file) for file in outputs.iterdir()}
    wanted = zip(session.get_outputs(), session.run(None, arrays), strict=True)
    return max(float(np.linalg.norm(got[port.name] - y) / np.linalg.norm(y)) for port, y in wanted)


def milliseconds(*command: object) -> float:
    """Infinite if the engine cannot run the model."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    return np.inf if done.returncode else json.loads(done.stdout)["median_ms"]


def race(folder: Path, name: str, snug: str, threads: int, rounds: int) -> float:
    """Prints a row of the table, and returns the best peer's time over snug's."""
    model, inputs = find_model(folder, name)
    arrays = {port: np.load(file) for port, file in inputs.items()}
    flags = [model, "--threads", threads, *(f"--input={port}={file}" for port, file in inputs.items())]
    with tempfile.TemporaryDirectory() as scratch:
        bundle, outputs = Path(scratch, "inputs.npz"), Path(scratch, "outputs")
        np.savez(bundle, allow_pickle=False, **arrays)
        output_of(snug, "run", *flags, "--output-dir", outputs)
        differs = difference(model, arrays, outputs)
        commands = [[snug, "bench", *flags, "--json"]]
        commands += [[sys.executable, HERE / "engines.py", peer, model, bundle, threads] for peer in PEERS]
        own, *theirs = np.min([[milliseconds(*command) for command in commands] for _ in range(rounds)], axis=0)
    plan = json.loads(output_of(snug, "dump", *flags, "--format", "json"))
    times = "".join(f"{time:12.2f}" for time in (own, *theirs))
    arena = f"{plan['arena_bytes'] / 2**20:10.2f}{plan['arena_bytes'] / plan['refcount_bytes']:7.0%}"
    print(f"{name:24}{times}{min(theirs) / own:7.2f}{arena}{differs:9.0e}", flush=True)
    return float(min(theirs) / own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"or a group: {', '.join(GROUPS)}")
    parser.add_argument("--snug", default="snug", help="the executable")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_intermixed_args()
    print(f"{'ms':24}{'snug':>12}{PEERS[0]:>12}{PEERS[1]:>12}{'ratio':>7}{'arena MiB':>10}{'share':>7}{'differs':>9}")
    for group in args.names or GROUPS:
        ratios = [race(args.folder, name, args.snug, args.threads, args.rounds) for name in GROUPS.get(group, [group])]
        if group in GROUPS:
            print(f"{group}: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
