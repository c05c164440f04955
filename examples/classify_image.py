"""Names what pictures show with ResNet-18, in NumPy and actop alone.

It needs the packages huggingface_hub, safetensors and pillow, and downloads the model.
"""

import json
from pathlib import Path

import click
import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from rich.progress import track
from safetensors.numpy import load_file

import actop

NAME, SIDE, CROP, EPS = "timm/resnet18.a1_in1k", 224, 0.95, 1e-5
LABELS = "microsoft/resnet-50"  # has the names of the same 1,000 classes, which timm's files lack
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def prepare(checkpoint):
    """Folds each batch norm into the convolution before it. Gives {layer: (weight, bias)}."""
    layers = {"fc": (checkpoint["fc.weight"], checkpoint["fc.bias"])}
    for name, weight in checkpoint.items():
        if weight.ndim == 4:
            layer = name.removesuffix(".weight")
            norm = layer.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale = checkpoint[f"{norm}.weight"] / np.sqrt(checkpoint[f"{norm}.running_var"] + EPS)
            bias = checkpoint[f"{norm}.bias"] - checkpoint[f"{norm}.running_mean"] * scale
            layers[layer] = weight * scale[:, None, None, None], bias
    return layers


def logits(layers, images):
    """For normalised images (batch, height, width, 3), which stay channels-last throughout."""
    x = images.transpose(0, 3, 1, 2)
    x = actop.conv2d(x, *layers["conv1"], stride=2, padding=3, activation="relu")
    x = actop.max_pool2d(x, 3, stride=2, padding=1)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        shortcut = layers.get(f"{block}.downsample.0")
        stride = 2 if shortcut else 1
        h = actop.conv2d(x, *layers[f"{block}.conv1"], stride=stride, padding=1, activation="relu")
        x = actop.conv2d(x, *shortcut, stride=2) if shortcut else x
        x = actop.conv2d(h, *layers[f"{block}.conv2"], padding=1, residual=x, activation="relu")
    return actop.linear(actop.avg_pool2d(x, x.shape[2:])[..., 0, 0], *layers["fc"])


def load_image(path):
    """The middle of the picture, upright, at the size and in the units that the model learned."""
    try:
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        raise click.FileError(str(path), str(error)) from None
    image = ImageOps.fit(image, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=(1 - CROP) / 2)
    return (np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False))
def main(paths):
    layers = prepare(load_file(hf_hub_download(NAME, "model.safetensors")))
    labels = json.loads(Path(hf_hub_download(LABELS, "config.json")).read_bytes())["id2label"]
    for path in track(paths, "Looking", transient=True):
        (chances,) = actop.softmax(logits(layers, load_image(path)[None]))
        best = (
            f"{chances[i]:.1%} {labels[str(i)].split(',')[0]}" for i in chances.argsort()[:-4:-1]
        )
        print(f"{click.format_filename(path)}: {', '.join(best)}")


if __name__ == "__main__":
    main()
