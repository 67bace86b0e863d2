"""The ResNet example, with no download. tests/pretrained compares it with transformers."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from examples import resnet


def test_the_published_figures():
    summary = resnet.ResNet(device="meta").tabulate(resnet.IMAGES, flops=True)
    assert summary.total_parameters == 25_557_032
    assert round(summary.total_flops / 2e9, 2) == 4.09


@pytest.fixture
def folder(tmp_path):
    """One block in Hugging Face's names. Its weights are zero, so its logits are `head.bias`."""
    block = "resnet.encoder.stages.0.layers.0"
    convolutions = {
        "resnet.embedder.embedder": (2, 3, 7, 7),
        f"{block}.layer.0": (2, 2, 1, 1),
        f"{block}.layer.1": (2, 2, 3, 3),
        f"{block}.layer.2": (8, 2, 1, 1),
        f"{block}.shortcut": (8, 2, 1, 1),
    }
    arrays = {"classifier.1.weight": np.zeros((2, 8)), "classifier.1.bias": np.log([1.0, 3.0])}
    for layer, shape in convolutions.items():
        arrays[f"{layer}.convolution.weight"] = np.zeros(shape)
        arrays[f"{layer}.normalization.num_batches_tracked"] = np.array(1)
        for leaf in ("weight", "bias", "running_mean", "running_var"):
            arrays[f"{layer}.normalization.{leaf}"] = np.zeros(shape[0])
    save_file(arrays, tmp_path / "model.safetensors")
    config = {"depths": [1], "embedding_size": 2, "id2label": {"1": "daisy", "0": "tench"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.parametrize("own_picture", [False, True])
def test_it_classifies_with_the_model_in_a_folder(folder, capsys, own_picture):
    Image.new("L", (30, 50)).save(folder / "grey.png")
    resnet.main(["--model", str(folder), *[str(folder / "grey.png")] * own_picture])
    output = capsys.readouterr().out
    assert "Total Parameters" in output
    assert output.splitlines()[-2:] == [" 75.0%  daisy", " 25.0%  tench"]


def test_a_picture_is_cropped_to_its_centre_and_normalized():
    picture = Image.new("RGB", (512, 256), "black")
    picture.paste("white", (144, 16, 368, 240))
    white = (1 - resnet.MEAN) / resnet.STD
    np.testing.assert_array_equal(resnet.prepare(picture), np.broadcast_to(white, (224, 224, 3)))
