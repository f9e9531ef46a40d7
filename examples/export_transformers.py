"""Exports pretrained transformers from Hugging Face to ONNX, and checks snug's results against ONNX Runtime's.

    pip install torch transformers timm onnx onnxscript onnxruntime
    python examples/export_transformers.py FOLDER [NAME]... [--legacy] [--snug build/tools/snug]

FOLDER gets NAME.onnx and a NAME.INPUT.npy for each input. A model that is already there is only checked.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import onnxruntime

Arrays = dict[str, np.ndarray]
TOLERANCE = 1e-4
rng = np.random.default_rng(0)


def tokens(count: int = 128, padding: int = 9) -> Arrays:
    return {
        "input_ids": rng.integers(1000, 20000, (1, count)),
        "attention_mask": np.array([np.arange(count) < count - padding], np.int64),
    }


def floats(name: str, *shape: int) -> Arrays:
    return {name: rng.standard_normal(shape, np.float32)}


# The repository, the class that loads it (none if it publishes an ONNX file), and the inputs.
MODELS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", None, tokens() | {"token_type_ids": np.zeros((1, 128), np.int64)}),
    "bert": ("google-bert/bert-base-uncased", "AutoModel", tokens()),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", tokens()),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", floats("pixel_values", 1, 3, 224, 224)),
    "whisper": ("openai/whisper-tiny", "AutoModel", floats("input_features", 1, 80, 3000)),
    "detr": ("facebook/detr-resnet-50", "AutoModelForObjectDetection", floats("pixel_values", 1, 3, 480, 640)),
}


def export(name: str, path: Path, legacy: bool) -> None:
    import huggingface_hub
    import torch
    import transformers

    repository, loader, inputs = MODELS[name]
    if not loader:
        shutil.copyfile(huggingface_hub.hf_hub_download(repository, "onnx/model.onnx"), path)
        return

    class ByPosition(torch.nn.Module):
        """Takes its inputs in order, and returns just the tensors among the model's results."""

        def __init__(self, model: torch.nn.Module) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
            results = self.model(**dict(zip(inputs, values, strict=True)))
            return tuple(result for result in results.values() if torch.is_tensor(result))

    model = getattr(transformers, loader).from_pretrained(repository)
    model.config.use_cache = False
    wrapped = ByPosition(model.encoder if name == "whisper" else model).eval()
    example = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(wrapped, example, path, input_names=list(inputs), dynamo=not legacy, verbose=False)


def largest_error(snug: str, path: Path, inputs: Arrays) -> float:
    session = onnxruntime.InferenceSession(path)
    wanted = zip(session.get_outputs(), session.run(None, inputs), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--input={name}={path.with_suffix(f'.{name}.npy')}" for name in inputs]
        subprocess.run([snug, "run", path, "--output-dir", folder, *flags], check=True, stdout=subprocess.DEVNULL)
        got = {unquote(file.stem): np.load(file) for file in Path(folder).iterdir()}
    return float(np.max([np.linalg.norm(got[port.name] - y) / np.linalg.norm(y) for port, y in wanted]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--legacy", action="store_true", help="use PyTorch's older exporter, which traces")
    parser.add_argument("--snug", help="the tool to check; without it, the models are only exported")
    args = parser.parse_args()
    if unknown := set(args.names) - set(MODELS):
        parser.error(f"unknown models: {', '.join(unknown)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    all_agree = True
    for name in args.names or MODELS:
        path, inputs = args.folder / f"{name}.onnx", MODELS[name][2]
        if not path.exists():
            export(name, path, args.legacy)
        for port, value in inputs.items():
            np.save(path.with_suffix(f".{port}.npy"), value)
        if args.snug:
            error = largest_error(args.snug, path, inputs)
            print(f"{name}: relative error {error:.1e}")
            all_agree &= error <= TOLERANCE
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
