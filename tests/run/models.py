"""Small modules for the tests of transforms."""

from typing import Any

import jax
import jax.numpy as jnp

import treemod as tm
from treemod import nn


class Around(tm.Module):
    """Calls `how(child, *args)`."""

    child: tm.Module
    how: Any

    def __call__(self, *args, **kwargs):
        return self.how(self.child, *args, **kwargs)


class Cell(tm.Module):
    """A recurrent cell with a lazy layer, dropout, a counter and two logs."""

    rate: float = 0.0
    calls: jax.Array = tm.State.node(0)
    penalty: jax.Array = tm.LossLog.node(0.0)
    last: jax.Array = tm.MetricLog.node(init=False)

    def __post_init__(self):
        self.dense, self.dropout = nn.Linear(3), nn.Dropout(self.rate)

    def __call__(self, h, x):
        h = jnp.tanh(self.dense(jnp.concatenate([h, x], -1)))
        if self.applying:
            self.calls += 1
            self.penalty += jnp.square(h).sum().astype("float32")
            self.last = x.sum()
        return h, self.dropout(h)


class Centre(tm.Module):
    """Makes its weight from the values of its first input."""

    shift: jax.Array = tm.Parameter.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.shift = -x
        return x + self.shift


class Noise(tm.Module):
    def __call__(self, x):
        return x + jax.random.normal(tm.next_key(), jnp.shape(x))


def looped(cell, h, xs, reverse=False):
    ys = {}
    for step in range(len(xs))[:: -1 if reverse else 1]:
        h, ys[step] = cell(h, xs[step])
    return h, jnp.stack([ys[step] for step in range(len(xs))])


def each(module, *batches):
    outputs = [module(*example) for example in zip(*batches, strict=True)]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *outputs)


def mapped(module, *args, **kwargs):
    return tm.vmap(module)(*args, **kwargs)


def rows(model, inputs):
    """How often each module is called, on what shapes, and at what cost."""
    return {
        row.path: (sum(c.repeats for c in row.calls), row.calls[0].output_shapes, row.flops)
        for row in model.tabulate(inputs, flops=True).rows
    }


def compilations(caplog, f):
    """How many programs a second call of `f` compiles."""
    f()
    with jax.log_compiles():
        f()
    return sum(text.startswith("Compiling") for text in caplog.messages)
