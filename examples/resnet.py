"""Load a pretrained ResNet-50, print its summary, and classify a picture.

    python examples/resnet.py [PICTURE] [--model NAME_OR_FOLDER]

The weights are Microsoft's, for "Deep Residual Learning for Image Recognition" (He et al., 2015).
The default picture is scikit-learn's "china.jpg", by Flickr's danielbuechele, under CC BY 2.0.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np

import treemod as tm

IMAGES = jax.ShapeDtypeStruct((1, 224, 224, 3), np.float32)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def conv_norm(features, size, strides=1):
    return tm.nn.Sequential(
        conv=tm.nn.Conv(features, (size, size), strides, padding=size // 2, use_bias=False),
        norm=tm.nn.BatchNorm(momentum=0.9),
    )


class Bottleneck(tm.Module):
    def __init__(self, features, strides=1, project=False):
        self.reduce = conv_norm(features // 4, 1)
        self.spatial = conv_norm(features // 4, 3, strides)
        self.expand = conv_norm(features, 1)
        self.shortcut = conv_norm(features, 1, strides) if project else None

    def __call__(self, x):
        y = jax.nn.relu(self.reduce(x))
        y = jax.nn.relu(self.spatial(y))
        return jax.nn.relu(self.expand(y) + (x if self.shortcut is None else self.shortcut(x)))


class ResNet(tm.Module):
    """By default ResNet-50, for images of shape `(batch, height, width, 3)`."""

    classes: int = 1000
    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64

    def __post_init__(self):
        self.stem = conv_norm(self.width, 7, strides=2)
        self.pool = tm.nn.MaxPool((3, 3), strides=2, padding=1)
        self.stages = [self.stage(index, depth) for index, depth in enumerate(self.depths)]
        self.head = tm.nn.Linear(self.classes)

    def stage(self, index, depth):
        features = 4 * self.width * 2**index
        first = Bottleneck(features, strides=2 if index else 1, project=True)
        return tm.nn.Sequential(first, *(Bottleneck(features) for _ in range(depth - 1)))

    def __call__(self, x):
        x = self.pool(jax.nn.relu(self.stem(x)))
        for stage in self.stages:
            x = stage(x)
        return self.head(x.mean(axis=(1, 2)))


OUR_NAMES = {
    "resnet.embedder.embedder": "stem",
    "resnet.encoder.": "",
    "layers.": "",
    "layer.0": "reduce",
    "layer.1": "spatial",
    "layer.2": "expand",
    "convolution": "conv",
    "normalization": "norm",
    "classifier.1": "head",
}


def rename(name):
    for theirs, ours in OUR_NAMES.items():
        name = name.replace(theirs, ours)
    return name


def pretrained(folder):
    """The model in a Hugging Face folder, ready to predict, and the name of each class."""
    config = json.loads((folder / "config.json").read_bytes())
    labels = [config["id2label"][str(index)] for index in range(len(config["id2label"]))]
    model = ResNet(len(labels), tuple(config["depths"]), config["embedding_size"], device="meta")
    model = model.init(0, IMAGES)  # only shapes: nothing is allocated or drawn
    return tm.load(model, folder, **tm.from_torch(model, rename=rename)).eval(), labels


def prepare(picture):
    """A PIL image as the network saw them in training: the centre, normalized."""
    width, height = picture.size
    width, height = (256 * side // min(width, height) for side in (width, height))
    pixels = np.asarray(picture.convert("RGB").resize((width, height)), np.float32)
    top, left = (height - 224) // 2, (width - 224) // 2
    return (pixels[top : top + 224, left : left + 224] / 255 - MEAN) / STD


def fetch(model):
    """The folder of a model: the one named, or else a download from huggingface.co."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["config.json", "model.safetensors"]))


def main(argv=None):
    from PIL import Image, ImageOps
    from sklearn.datasets import load_sample_image

    parser = argparse.ArgumentParser(description="Classify a picture with ResNet-50.")
    parser.add_argument("picture", nargs="?", help="by default, a palace from scikit-learn")
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name or a folder")
    args = parser.parse_args(argv)

    if args.picture:
        with Image.open(args.picture) as picture:
            images = prepare(ImageOps.exif_transpose(picture))[None]
    else:
        images = prepare(Image.fromarray(load_sample_image("china.jpg")))[None]
    model, labels = pretrained(fetch(args.model))
    print(model.tabulate(images, depth=2, param_types=False, flops=True))

    predict = jax.jit(lambda model, images: jax.nn.softmax(model(images)))
    (chances,) = np.asarray(predict(model, images))
    for index in np.argsort(-chances)[:5]:
        print(f"{chances[index]:6.1%}  {labels[index]}")


if __name__ == "__main__":
    main()
