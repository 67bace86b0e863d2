"""One model in each library: 64 blocks of four dense layers, or 512 arrays in 321 modules."""

import equinox as eqx
import jax
import jax.numpy as jnp

import treemod as tm

WIDTH = 8
NAMES = ("a", "b", "c", "d")


def _block_call(self, x):
    return x + self.d(jnp.tanh(self.c(self.b(jnp.tanh(self.a(x))))))


def _tower_call(self, x):
    for block in self.blocks:
        x = block(x)
    return x


class Block(tm.Module):
    def __init__(self):
        self.a, self.b, self.c, self.d = (tm.nn.Linear(WIDTH) for _ in NAMES)

    __call__ = _block_call


class Tower(tm.Module):
    def __init__(self, blocks=64):
        self.blocks = [Block() for _ in range(blocks)]

    __call__ = _tower_call


class EquinoxBlock(eqx.Module):
    a: eqx.nn.Linear
    b: eqx.nn.Linear
    c: eqx.nn.Linear
    d: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, len(NAMES))
        self.a, self.b, self.c, self.d = (eqx.nn.Linear(WIDTH, WIDTH, key=each) for each in keys)

    __call__ = _block_call


class EquinoxTower(eqx.Module):
    blocks: list

    def __init__(self, blocks=64, key=None):
        keys = jax.random.split(jax.random.key(0) if key is None else key, blocks)
        self.blocks = [EquinoxBlock(each) for each in keys]

    __call__ = _tower_call


def flax_tower():
    from flax import nnx

    class FlaxBlock(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b, self.c, self.d = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in NAMES)

        __call__ = _block_call

    class FlaxTower(nnx.Module):
        def __init__(self, rngs):
            self.blocks = nnx.List([FlaxBlock(rngs) for _ in range(64)])

        __call__ = _tower_call

    return FlaxTower(nnx.Rngs(0))


def inputs():
    return jnp.ones((2, WIDTH))


def as_dict(tower):
    """The same arrays in the same nesting."""
    return {
        "blocks": [
            {name: getattr(block, name).state_dict() for name in NAMES} for block in tower.blocks
        ]
    }
