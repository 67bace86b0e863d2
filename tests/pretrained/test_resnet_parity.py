"""ResNet-50 against Hugging Face transformers on PyTorch."""

import jax
import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_images

from examples import resnet

pytestmark = pytest.mark.pretrained


def test_logits(torch, transformers):
    folder = resnet.fetch("microsoft/resnet-50")
    images = np.stack([resnet.prepare(Image.fromarray(x)) for x in load_sample_images().images])
    theirs = transformers.ResNetForImageClassification.from_pretrained(folder).eval()
    expected = theirs(torch.tensor(images).permute(0, 3, 1, 2)).logits.numpy()
    model, labels = resnet.pretrained(folder)
    logits = jax.jit(lambda model, images: model(images))(model, images)
    print(f"Largest difference: {np.abs(logits - expected).max():.1e}")
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
    assert labels == [theirs.config.id2label[index] for index in range(1000)]


def test_the_example(capsys):
    resnet.main([])
    output = capsys.readouterr().out
    assert "Total Parameters: 25,557,032" in output
    assert output.splitlines()[-5].endswith("palace")
