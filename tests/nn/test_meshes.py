"""Layers on a mesh with explicit axes, where JAX refuses any operation whose result is in doubt."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.reference import assert_close, data, randomized
from tests.nn.test_attention import apply, decoder, with_caches
from tests.nn.test_every_layer import LAYERS, build

MESH = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
HEADS = {
    "query.kernel": P(None, "model"),
    "key.kernel": P(None, "model"),
    "value.kernel": P(None, "model"),
    "out.kernel": P("model"),
}


def by_example(x):
    return jax.device_put(x, NamedSharding(MESH, P("data")))


@pytest.mark.parametrize("name", LAYERS)
def test_a_split_batch_stays_split(name):
    layer, x = build(name)

    def forward(layer, x):
        y, layer = layer.apply(x)
        assert jax.typeof(y).sharding.spec[0] == "data"
        return y.sum(), layer

    with jax.set_mesh(MESH):
        jax.eval_shape(tm.grad(forward, has_aux=True), randomized(layer, x), by_example(x))


@pytest.mark.parametrize("name", LAYERS)
def test_an_eager_call_on_a_split_batch(name):
    layer, x = build(name)
    layer = randomized(layer, x)
    y, _ = layer.shard(MESH).apply(by_example(x))
    assert y.sharding.spec[0] == "data"
    assert_close(y, layer.apply(x)[0])


def test_decoding_with_a_split_batch_and_split_heads():
    x, mask = data(2, 5, 8), np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1]], bool)[:, None, None]
    layer = tm.nn.MultiHeadAttention(8, 4, num_kv_heads=2, causal=True, rotary=True)
    layer, traced = randomized(layer, x), []

    @jax.jit
    def step(layer, x, mask):
        traced.append(None)
        return layer.apply(x, mask=mask)

    cached, outputs = layer.shard(MESH, HEADS).with_cache(2, 5), []
    for token in np.split(x, 5, axis=1):
        y, cached = step(cached, by_example(token), by_example(mask))
        outputs.append(y)
    assert_close(np.concatenate(outputs, axis=1), jax.jit(layer)(x, mask=mask))
    assert len(traced) == 1


def test_a_cache_can_be_split_and_stays_so():
    x = data(2, 1, 8)
    layer = randomized(tm.nn.MultiHeadAttention(8, 4, causal=True), x).with_cache(2, 5)
    layer = layer.shard(MESH, HEADS | {"**.cached_*": P("data", None, "model")})
    _, new = jax.eval_shape(lambda layer, x: layer.apply(x), layer, by_example(x))
    assert new.cached_key.sharding.spec == P("data", None, "model", None)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("depth", [pytest.param(None, marks=pytest.mark.slow), 2])
def test_an_emptied_cache_is_split_as_it_was(kind, depth):
    def reset(model):
        return model.at[tm.nn.MultiHeadAttention].apply(lambda layer: layer.reset_cache())

    def parts(model):
        return [leaf.sharding.shard_shape(leaf.shape) for leaf in jax.tree.leaves(model)]

    model = tm.nn.Scan(decoder(), depth) if depth else tm.nn.Sequential(decoder())
    model = with_caches(randomized(model, data(4, 1, 8)), 4, 3).map(lambda x: x + np.int8(1))
    rules = {"**.cached_*": P(None, "data") if depth else P("data")}
    model = model.shard(jax.make_mesh((4,), ("data",), (kind,)), rules)
    for emptied in (reset(model), jax.jit(reset)(model)):
        assert parts(emptied) == parts(model)
        assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(emptied.caches()))


def test_a_cache_that_is_split_over_its_length_takes_any_number_of_tokens():
    x = data(2, 3, 8)
    model = randomized(tm.nn.Scan(decoder(), 2), x)
    split = with_caches(model, 2, 6).shard(MESH, {"**.cached_*": P(None, None, "data")})
    y, split = apply(apply(split, x)[1], -x)
    assert_close(y, apply(model, np.concatenate([x, -x], 1))[0][:, 3:])
    assert split.block.cached_key.sharding.spec[2] == "data"


@pytest.mark.parametrize("broadcast_dims", [(), (0,), (1,)])
def test_each_device_draws_its_own_part_of_the_same_dropout_mask(broadcast_dims):
    layer, x = tm.nn.Dropout(0.5, broadcast_dims).init(0), data(6, 10)
    drop = jax.jit(lambda layer, x: layer.apply(x)[0])
    assert np.array_equal(drop(layer, by_example(x)), drop(layer, x))
    assert "u32[6,10]" not in drop.lower(layer, by_example(x)).compile().as_text()


def test_a_lookup_under_vmap_of_a_split_batch():
    embed, ids = tm.nn.Embed(3, 2).init(0), np.array([[0, 2], [1, 1]])
    rows = jax.jit(lambda embed, ids: jax.vmap(embed)(ids))(embed.shard(MESH), by_example(ids))
    assert rows.sharding.spec[0] == "data"
    assert_close(rows, np.asarray(embed.embedding)[ids])
