"""Small modules that the core's tests share. The pickle fixture refers to them by name."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import treemod as tm


def filled(value, shape=(2,)):
    """An array made without compiling anything."""
    return jax.device_put(np.full(shape, value, np.float32))


class Gain(tm.Module):
    gain: Any = tm.Parameter.node(default_factory=lambda: filled(2))

    def __call__(self, x):
        return x * self.gain


class Weights(tm.Module):
    value: Any = tm.Parameter.node()


class Holder(tm.Module):
    """Undeclared fields, classed by their values."""

    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


class Layer(tm.Module):
    """A leaf of each common kind."""

    kernel: Any = tm.Parameter.node(default_factory=lambda: filled(1))
    bias: Any = tm.Parameter.node(default_factory=lambda: filled(2))
    mean: Any = tm.BatchStat.node(default_factory=lambda: filled(3))
    table: Any = tm.Buffer.node(default_factory=lambda: filled(4))


class Lazy(tm.Module):
    kernel: Any = tm.Parameter.node(init=False)
    bias: Any = tm.Parameter.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.kernel = tm.Initializer(tm.initializers.ones, x.shape)
            self.bias = tm.Initializer(tm.initializers.zeros, x.shape)
        return x * self.kernel + self.bias


class Pair(NamedTuple):
    first: Any
    count: Any  # also the name of a method of tuples

    def swapped(self):
        return Pair(self.count, self.first)


@dataclasses.dataclass(frozen=True)
class Config:
    width: Any = 2
    activation: Callable = jax.nn.relu


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Foreign:
    inner: Any
    label: Any = dataclasses.field(default="a", metadata={"static": True})


def network():
    return Holder(blocks=[Holder(attn=Layer(), norm=Gain()) for _ in range(2)], head=Layer())


def paths(model):
    return list(model.state_dict())


def through_jit(model):
    """The model as it comes back from a trace, without compiling."""
    leaves = jax.tree.leaves(model)
    return jax.tree.structure(jax.eval_shape(lambda m: m, model)).unflatten(leaves)


X = jnp.asarray(np.ones(2, np.float32))
