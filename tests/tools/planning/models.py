"""Small models whose figures can be worked out by hand."""

import jax
import optax
from jax.sharding import AbstractMesh, AxisType

import treemod as tm
from tests.summary.models import shape
from treemod import nn

ADAM, SGD = optax.adam(1e-3), optax.sgd(0.1)
X = shape(8, 64)
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]


def mesh(axis_type=AxisType.Explicit, **sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


def linear(features):
    return nn.Linear(features, use_bias=False)


def pair():
    """64 -> 128 -> 32, with biases."""
    return nn.Sequential(first=nn.Linear(128), relu=jax.nn.relu, second=nn.Linear(32))


class Block(tm.Module):
    def __post_init__(self):
        self.up, self.down = linear(256), linear(64)

    def __call__(self, x):
        return x + self.down(jax.numpy.tanh(self.up(x)))


def tower(block=Block, depth=6):
    return nn.Sequential(blocks=nn.Sequential(*(block() for _ in range(depth))), head=linear(8))


def squares(model, x):
    y, model = model.apply(x)
    return (y.astype("float32") ** 2).mean(), model


def by_path(plan):
    return {row.path: row for row in plan.rows}


def exact(plan):
    return plan.weights, plan.gradients, plan.optimizer_state
