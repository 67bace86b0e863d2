"""Training steps whose activations pass 100 MB. Each gives a model, its inputs and its loss."""

import jax
import jax.numpy as jnp
import optax

import treemod as tm
from examples import gpt2, resnet
from treemod import nn


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def cross_entropy(model, x, labels):
    logits, model = model.apply(x)
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), model


def perceptron():
    model = nn.MLP([1024] * 8 + [10], jax.nn.relu)
    return model, (floats(8192, 784), integers(8192)), cross_entropy


def cnn():
    def stage(features):
        return nn.Sequential(
            *(nn.Conv(features, (3, 3)), nn.BatchNorm(), jax.nn.relu),
            *(nn.Conv(features, (3, 3)), nn.BatchNorm(), jax.nn.relu),
            nn.MaxPool((2, 2), strides=2),
        )

    model = nn.Sequential(stage(32), stage(64), stage(128), nn.Flatten(), nn.Linear(10))
    return model, (floats(64, 64, 64, 3), integers(64)), cross_entropy


def resnet50():
    return resnet.ResNet(), (floats(16, 224, 224, 3), integers(16)), cross_entropy


class Tagger(tm.Module):
    def __post_init__(self):
        self.embed = nn.Embed(1000, 256)
        self.layers = [nn.LSTM(512), nn.LSTM(512)]
        self.head = nn.Linear(50)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def lstm():
    return Tagger(), (integers(64, 256), integers(64, 256)), cross_entropy


def transformer(remat=False, scan=False, batch=8):
    def block():
        return nn.Remat(gpt2.Block(512, 8, 0.0)) if remat else gpt2.Block(512, 8, 0.0)

    blocks = nn.Scan(block(), 8) if scan else nn.Sequential(*(block() for _ in range(8)))
    model = nn.Sequential(
        embed=nn.Embed(4096, 512), blocks=blocks, norm=nn.LayerNorm(), head=nn.Linear(4096)
    )
    return model, (integers(batch, 512), integers(batch, 512)), cross_entropy


def lora():
    model, inputs, loss = transformer()
    return gpt2.with_lora(model.to("meta").init(0, inputs[0])), inputs, loss


def gpt2_small():
    return gpt2.GPT2(), (integers(4, 512), integers(4, 512)), cross_entropy
