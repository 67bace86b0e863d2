"""Models to draw. `python -m tests.tools.wiring.models` rewrites their golden files."""

import functools
import pathlib

import jax
import jax.numpy as jnp

import treemod as tm
from examples import gpt2
from tests.summary import real_models
from tests.summary.models import shape


def convs(features):
    first, second = (tm.nn.Conv(features, (3, 3)) for _ in range(2))
    return tm.nn.Sequential(conv=first, norm=tm.nn.BatchNorm(), act=jax.nn.relu, out=second)


class UNet(tm.Module):
    def __init__(self, widths=(16, 32, 64)):
        self.down = [convs(width) for width in widths]
        self.pool = tm.nn.MaxPool((2, 2), strides=2)
        self.middle = convs(2 * widths[-1])
        self.grow = [tm.nn.ConvTranspose(width, (2, 2), 2) for width in widths[::-1]]
        self.up = [convs(width) for width in widths[::-1]]
        self.head = tm.nn.Conv(2, (1, 1))

    def __call__(self, x):
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = self.pool(skips[-1])
        x = self.middle(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(jnp.concatenate([skips.pop(), grow(x)], -1))
        return self.head(x)


class DenseNet(tm.Module):
    def __init__(self, depth):
        self.layers = [
            tm.nn.Sequential(norm=tm.nn.LayerNorm(), dense=tm.nn.Linear(8)) for _ in range(depth)
        ]

    def __call__(self, x):
        features = [x]
        for layer in self.layers:
            features.append(layer(jnp.concatenate(features, -1)))
        return features[-1]


class Experts(tm.Module):
    balance: jax.Array = tm.LossLog.node(default=0.0)

    def __post_init__(self):
        self.norm, self.router = tm.nn.LayerNorm(), tm.nn.Linear(8)
        self.experts = [tm.nn.MLP([128, 64], jax.nn.gelu) for _ in range(8)]

    def __call__(self, x):
        self.norm(x)  # forgotten
        shares = jax.nn.softmax(self.router(x))
        self.balance = shares.mean((0, 1)).var()
        outputs = jnp.stack([expert(x) for expert in self.experts], -1)
        return x + jnp.einsum("btde,bte->btd", outputs, shares)


class Scanned(tm.Module):
    def __init__(self):
        self.embed, self.head = tm.nn.Embed(100, 64), tm.nn.Linear(100)
        self.layers = tm.nn.Scan(gpt2.Block(64, 4, 0.1), 6)
        self.mixture = Experts()

    def __call__(self, ids, mask):
        return self.head(self.mixture(self.layers(self.embed(ids))))


MODELS = {
    "unet": (UNet, shape(1, 64, 64, 3)),
    "resnet50": real_models.MODELS["resnet50"],
    "gpt2": real_models.MODELS["gpt2"],
    "scanned": (Scanned, (shape(2, 16, dtype="int32"), shape(2, 16, dtype="bool"))),
    "dense6": (functools.partial(DenseNet, 6), shape(2, 8)),
    "dense30": (functools.partial(DenseNet, 30), shape(2, 8)),
}


@functools.cache
def flow_of(name):
    model, inputs = MODELS[name]
    return tm.flow(model(), inputs)


def golden_file(name):
    return pathlib.Path(__file__).parent / "golden" / f"{name}.txt"


if __name__ == "__main__":
    for name in MODELS:
        golden_file(name).write_text(f"{flow_of(name)}\n", encoding="utf-8")
