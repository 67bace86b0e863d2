"""What a model costs outside `jit`: calling, tracing and building it."""

import equinox as eqx
import jax
import jax.numpy as jnp

import treemod as tm
from tests.benchmarks import towers
from tests.benchmarks.measure import race
from tests.benchmarks.report import Result

BLOCKS = 32
LAYERS = 128


class Idle(tm.Module):
    def __call__(self, x):
        return x


def run():
    x, key = towers.inputs(), jax.random.key(0)
    tower = towers.Tower(BLOCKS).init(key, x)
    weights = jax.tree.leaves(tower)
    models = {
        "treemod": tower,
        "plain JAX": lambda x: plain_tower(weights, x),
        "Equinox": towers.EquinoxTower(BLOCKS, key),
    }
    # Equinox's layers take one example, so every contender is given one.
    example = x[0]

    def calling(model):
        return lambda: model(example).block_until_ready()

    def tracing(model):
        return lambda: jax.make_jaxpr(lambda x: model(x))(example)

    costs = race({name: calling(model) for name, model in models.items()}, rounds=60)
    yield Result("an eager call of 161 modules", costs, "plain JAX", 1.0)
    costs = race({name: tracing(model) for name, model in models.items()}, rounds=25)
    yield Result("tracing that call", costs, "plain JAX", 1.15)

    builders = {
        "treemod": lambda: jax.block_until_ready(towers.Tower(BLOCKS).init(key, x)),
        "Equinox": lambda: jax.block_until_ready(towers.EquinoxTower(BLOCKS, key)),
    }
    yield Result("constructing that model, and a warm `init`", race(builders), "Equinox", 2.5)

    def lazy():
        layers = (tm.nn.Linear(width) for _ in range(LAYERS))
        return jax.block_until_ready(tm.nn.Sequential(*layers).init(key, x))

    def in_equinox():
        keys = jax.random.split(key, LAYERS)
        return jax.block_until_ready([eqx.nn.Linear(width, width, key=each) for each in keys])

    width = x.shape[-1]
    costs = race({"treemod": lazy, "Equinox": in_equinox})
    yield Result(f"the same for {LAYERS} lazy `Linear` layers", costs, "Equinox", 2.5)

    idle = Idle().init(key)
    seconds = race({"treemod": lambda: idle(x)}, rounds=50, calls=200)["treemod"]
    yield Result(
        "an eager call of a module that does nothing",
        {"treemod": seconds * 1e6},
        at_most=3,
        unit="µs",
    )


def plain_tower(weights, x):
    for start in range(0, len(weights), 8):
        w1, b1, w2, b2, w3, b3, w4, b4 = weights[start : start + 8]
        hidden = jnp.tanh(x @ w1 + b1) @ w2 + b2
        x = x + (jnp.tanh(hidden @ w3 + b3) @ w4 + b4)
    return x
