"""Sharded weights share a compilation if they are made in the same way, and only then."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from treemod.init import leaves

SHAPE = (4, 4)
COUNT = np.arange(16, dtype=np.float32).reshape(SHAPE)


class Weights(tm.Module):
    w: object = tm.Parameter.node()


def counting():
    return jax.lax.iota(np.float32, 16).reshape(SHAPE)


def made(mesh, functions, rules=None):
    recipe = Weights([tm.Initializer(f) for f in functions])
    return recipe.shard(mesh, rules or {"w": P("data")}).init(0).w


def compilations(caplog):
    return sum("Compiling jit(initialize)" in record.getMessage() for record in caplog.records)


def test_equal_large_weights_compile_once_and_differ(cpu_mesh, caplog, monkeypatch):
    monkeypatch.setattr(leaves, "LONG_ROW", 1000)
    recipe = Weights([tm.Initializer(tm.initializers.uniform(), (36, 29)) for _ in range(2)])
    with jax.log_compiles():
        split = recipe.shard(cpu_mesh).init(0)
    assert compilations(caplog) == 1
    assert all(map(np.array_equal, split.w, recipe.init(0).w))
    assert not np.array_equal(*split.w)


def looped(factor):
    return lambda key: jax.lax.fori_loop(0, 2, lambda _, x: x * factor, counting())


def test_functions_written_anew_and_other_constants_compile_once(cpu_mesh, caplog):
    def loop_plus(table):
        return lambda key: looped(7.0)(key) + table

    with jax.log_compiles():
        first, second = made(cpu_mesh, [loop_plus(COUNT), loop_plus(-COUNT)])
    assert compilations(caplog) == 1
    np.testing.assert_array_equal([first, second], [50 * COUNT, 48 * COUNT])


def filled(value):
    return lambda key: counting().at[jnp.arange(1, 5)].get(mode="fill", fill_value=value)


def subtracted(order):
    return lambda key: jax.lax.sub(*[counting(), counting().T][::order])


def jitted(table):
    return jax.jit(lambda key: table * counting())


def written_in_a_loop(factor):
    def initialize(key):
        ref = jax.new_ref(counting())

        def scale_row(row, _):
            ref[row] *= factor

        jax.lax.fori_loop(0, 2, scale_row, None)
        return ref[...]

    return initialize


NEAR_TWINS = {
    "a number": [lambda key, x=x: counting() * x for x in (0.0, -0.0)],
    "an operation": [lambda key, f=f: f(counting(), 2.0) for f in (jax.lax.add, jax.lax.mul)],
    "a parameter": [filled(0.0), filled(-0.0)],
    "the order of operands": [subtracted(1), subtracted(-1)],
    "the body of a loop": [looped(2.0), looped(3.0)],
    "a function under remat": [
        lambda key, f=f: jax.checkpoint(f)(counting() - 8) for f in (jax.nn.relu, jax.nn.relu6)
    ],
    "a write to a ref": [written_in_a_loop(2.0), written_in_a_loop(3.0)],
    "an array inside jit": [jitted(jax.device_put(table)) for table in (COUNT, -COUNT)],
}


@pytest.mark.parametrize("difference", NEAR_TWINS)
def test_initializers_that_differ_in_one_thing_give_their_own_values(cpu_mesh, difference):
    functions = NEAR_TWINS[difference]
    expected = [np.asarray(jax.jit(f)(0)).tobytes() for f in functions]
    assert expected[0] != expected[1]
    assert [np.asarray(w).tobytes() for w in made(cpu_mesh, functions)] == expected


def test_one_function_is_traced_again_for_each_weight_and_sharding(cpu_mesh):
    factors = iter([2.0, 3.0, 3.0])
    rules = {"w.2": P(None, "data"), "w": P("data")}
    weights = made(cpu_mesh, [lambda key: counting() * next(factors)] * 3, rules)
    np.testing.assert_array_equal(weights, [2 * COUNT, 3 * COUNT, 3 * COUNT])
    assert [w.sharding.shard_shape(SHAPE) for w in weights] == [(1, 4), (1, 4), (4, 1)]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_an_array_that_an_initializer_used_is_not_kept_alive(cpu_mesh, wrap):
    def use(table):
        made(cpu_mesh, [wrap(lambda key: jnp.sin(table))])
        return weakref.ref(table)

    table = use(jax.device_put(COUNT))
    gc.collect()
    assert table() is None
