"""Exports a pretrained ResNet-50 to ONNX, and a photograph as its input.

    pip install timm onnxscript scikit-image
    python examples/export_resnet50.py resnet50 [photo.jpg]
    snug run resnet50/model.onnx --input x=resnet50/photo.npy

`snug run` prints the five most likely classes, which are lines of labels.txt, counted from 0.
"""

import argparse
from pathlib import Path

import numpy as np
import skimage.data
import timm
import torch
from PIL import Image, ImageOps
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config

MODEL = "hf-hub:timm/resnet50.a1_in1k"


def export(folder: Path, photo: Path | None) -> None:
    model = timm.create_model(MODEL, pretrained=True).eval()
    image = ImageOps.exif_transpose(Image.open(photo)) if photo else Image.fromarray(skimage.data.chelsea())
    x = create_transform(**resolve_model_data_config(model))(image.convert("RGB"))[None]

    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "photo.npy", x.numpy())
    torch.onnx.export(model, (x,), folder / "model.onnx", input_names=["x"], output_names=["logits"], verbose=False)
    classes = ImageNetInfo()
    labels = (classes.index_to_description(index) for index in range(classes.num_classes()))
    (folder / "labels.txt").write_text("\n".join(labels) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where model.onnx, photo.npy and labels.txt go")
    parser.add_argument("photo", type=Path, nargs="?", help="default: scikit-image's cat")
    export(**vars(parser.parse_args()))
