"""A first `init` compiles as much for many equal layers as for one."""

import jax
import jax.numpy as jnp
import pytest

import treemod as tm
from treemod import nn

X = jnp.ones((2, 5))


class ReadsInRngInit(tm.Module):
    a: jax.Array = tm.Parameter.node(init=False)
    b: jax.Array = tm.Parameter.node(init=False)

    def rng_init(self):
        self.a = jnp.ones(5)
        self.b = 2 * self.a

    def __call__(self, x):
        return x


class ReadsInInitializer(tm.Module):
    a: jax.Array = tm.Parameter.node(init=False)
    b: jax.Array = tm.Parameter.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.a = tm.Initializer(tm.initializers.ones, (5,))
            self.b = tm.Initializer(lambda _: 2 * self.a)
        return x


class ClosesOver(tm.Module):
    dense: tm.Module
    calls: jax.Array = tm.State.node(0.0)

    def __call__(self, x):
        y = jax.vmap(lambda row: self.dense(row))(x)
        self.calls += 1
        return y


LAYERS = {
    "WeightNorm": lambda: nn.WeightNorm(nn.Linear(5, features_in=5)),
    "rng_init": ReadsInRngInit,
    "Initializer": ReadsInInitializer,
    "jax.vmap": lambda: ClosesOver(nn.Linear(5)),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_more_equal_layers_compile_nothing_more(layer, caplog):
    nn.Sequential(layer(), layer()).init(0, X)
    with jax.log_compiles():
        nn.Sequential(*(layer() for _ in range(20))).init(0, X)
    assert [text for text in caplog.messages if text.startswith("Compiling")] == []
