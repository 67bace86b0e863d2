"""A user's script. `record.py` runs it as `__main__`, so cloudpickle copies its classes."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import treemod as tm
from treemod import next_key
from treemod.nn import Linear, Scan


class Gate(tm.Parameter):
    """A kind of the user's own."""


class Gated(tm.Module):
    """A generated constructor, with every sort of field."""

    width: int
    offset: dataclasses.InitVar[float] = 0.5
    power: int = tm.static(1, replaceable=True)
    gate: jax.Array = Gate.node(init=False)
    table: jax.Array = tm.Buffer.node(init=False)
    calls: jax.Array = tm.State.node(0)
    size: jax.Array = tm.MetricLog.node(0.0)
    version: ClassVar[int] = 3

    def __post_init__(self, offset):
        self.gate = tm.Initializer(tm.initializers.normal(1.0), (self.width,))
        self.table = jnp.full(self.width, offset)

    def __call__(self, x):
        self.calls += 1
        self.size += jnp.abs(x).mean()
        return x**self.power * (self.gate + self.table)[None, None]


@dataclasses.dataclass
class Doubled(Gated):
    factor: float = 2.0

    def __call__(self, x):
        return self.factor * super().__call__(x)


class Lazy(tm.Module):
    shift: jax.Array = tm.Parameter.node(init=False)
    child: Any = tm.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.shift = -x.mean((0, 1), keepdims=True)
            self.child = tm.nn.Linear(x.shape[-1])
        return self.child(x + self.shift)


class Noisy(tm.Module):
    gain: jax.Array = tm.Parameter.node(init=False)

    def __init__(self):
        self.keys = tm.KeySeq()

    def rng_init(self):
        self.gain = jax.random.uniform(next_key())

    def __call__(self, x):
        return self.gain * x + jax.random.uniform(self.keys(), x.shape)


class Router(Linear):
    autocast = False

    def __call__(self, x):
        return jnp.tanh(super().__call__(x))


class Tower(Scan):
    def __init__(self, n):
        super().__init__(Router(2), n)

    def __call__(self, x):
        return x + super().__call__(x)


class Halving:
    @staticmethod
    def __call__(x):
        return x / 2


class Mixed(Halving, tm.Module):
    """Its `__call__` comes from a mixin, and is not a plain function."""


def gather(run):
    # cloudpickle imports each submodule of `tm` that is named like an attribute used here.
    parts = run.module, run.optimizer, run.gradients, run.loss_scale, run.key_seq, run.summary
    return tm.Inputs(*parts, run.checkpoint)


def build():
    return tm.nn.Sequential(
        gated=Gated(2),
        doubled=Doubled(2, 0.25, factor=0.5),
        lazy=Lazy(),
        noisy=Noisy(),
        router=Router(2),
        tower=Tower(2),
        mixed=Mixed(),
        negated=tm.nn.Lambda(lambda x: -x),
    )
