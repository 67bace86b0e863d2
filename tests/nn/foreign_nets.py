"""One network in each library that `Foreign` wraps, with that library's own way to run it."""

import functools
import importlib

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import numpy as np
import pytest

import treemod as tm

try:
    nnx = importlib.import_module("flax.nnx")
except ImportError:  # Flax 0.12.12 imports a private name that JAX 0.12.2 no longer has
    nnx = None

needs_nnx = pytest.mark.skipif(nnx is None, reason="flax.nnx does not import with this JAX")
NnxModule = object if nnx is None else nnx.Module

X = np.random.default_rng(0).normal(1, 2, (8, 4)).astype(np.float32)
KEY = jax.random.key(7)


class LinenNet(linen.Module):
    rate: float

    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(linen.Dense(4)(x))
        return linen.Dropout(self.rate, deterministic=not train)(x)


class NnxNet(NnxModule):
    def __init__(self, rate, rngs):
        self.dense = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(rate, rngs=rngs)
        self.act = jax.nn.silu

    def __call__(self, x):
        return self.drop(self.act(self.norm(self.dense(x))))


class EquinoxNet(eqx.Module):
    layers: eqx.nn.Sequential

    def __init__(self, rate, key):
        norm = eqx.nn.BatchNorm(4, "batch", momentum=0.5, mode="batch")
        act = eqx.nn.Lambda(jax.nn.silu)
        self.layers = eqx.nn.Sequential(
            [eqx.nn.Linear(4, 4, key=key), norm, act, eqx.nn.Dropout(rate)]
        )

    def __call__(self, x, state, *, key):
        def one(row, key):
            return self.layers(row, state, key=key)

        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(
            x, jax.random.split(key, len(x))
        )


def haiku_net(rate, x, is_training):
    x = hk.BatchNorm(True, True, 0.5)(hk.nets.MLP([4])(x), is_training)
    return hk.dropout(hk.next_rng_key(), rate, x) if is_training else x


# Each gives the arguments of `Foreign`, and `run(x, training, key)`, which keeps its own state and
# returns the output and the statistics.


def in_linen(rate):
    net = LinenNet(rate)
    variables = net.init(KEY, X, False)

    def run(x, training, key=KEY):
        rngs = {"dropout": jax.random.fold_in(key, 0)}
        y, new = net.apply(variables, x, training, rngs=rngs, mutable="batch_stats")
        variables.update(new)
        return y, new

    return (net, variables), run


def in_nnx(rate):
    net = NnxNet(rate, nnx.Rngs(7))

    def run(x, training, key=KEY):
        (net.train if training else net.eval)()
        return net(x), nnx.state(net, nnx.BatchStat)

    return (net,), run


def in_equinox(rate):
    net, state = eqx.nn.make_with_state(EquinoxNet)(rate, KEY)

    def run(x, training, key=KEY):
        nonlocal state
        y, state = eqx.nn.inference_mode(net, not training)(x, state, key=key)
        return y, state

    return (net, state), run


def in_haiku(rate):
    net = hk.transform_with_state(functools.partial(haiku_net, rate))
    params, state = net.init(KEY, X, True)

    def run(x, training, key=KEY):
        nonlocal state
        y, state = net.apply(params, state, key, x, training)
        return y, state

    return (net, (params, state)), run


LIBRARIES = [in_linen, pytest.param(in_nnx, marks=needs_nnx), in_equinox, in_haiku]


def foreign(library, rate=0.5, **options):
    """An uninitialized `Foreign`, which is left to make its own variables if it can."""
    if library is in_linen:
        return tm.nn.Foreign(LinenNet(rate), **options)
    if library is in_haiku:
        return tm.nn.Foreign(hk.transform_with_state(functools.partial(haiku_net, rate)), **options)
    return tm.nn.Foreign(*library(rate)[0], **options)


def assert_close(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)
