"""A key that is hidden has no effect, whatever hid it and whatever it holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, data, randomized
from tests.nn.test_attention import apply, decoder, with_caches
from treemod.nn import MultiHeadAttention

X = data(2, 5, 8)
REAL = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]], bool)  # padded on the left
SHOWN = REAL[:, None, None, :]
LOWEST = {
    "-inf": np.float32(-np.inf),
    "float32": np.finfo(np.float32).min,
    "float16": np.finfo(np.float16).min,
    "bfloat16": jnp.finfo(jnp.bfloat16).min,
    "bfloat16, widened": np.float32(jnp.finfo(jnp.bfloat16).min),
}


def hiding(how, shown):
    if how == "mask":
        return {"mask": shown}
    return {"bias": np.where(shown, LOWEST[how].dtype.type(0), LOWEST[how])}


@jax.jit
def with_gradients(layer, *inputs, **options):
    y, pull = jax.vjp(lambda layer, *inputs: layer(*inputs, **options), layer, *inputs)
    layer_grad, *input_grads = pull(data(*y.shape, seed=2).astype(y.dtype))
    return y, layer_grad.state_dict(), input_grads


@pytest.fixture(scope="module")
def layer():
    return randomized(decoder(), X)


@pytest.mark.parametrize("how", LOWEST)
def test_a_bias_hides_as_a_mask_does(layer, how):
    actual = with_gradients(layer, X, **hiding(how, SHOWN))
    assert_close(actual, with_gradients(layer, X, mask=SHOWN), tolerance=1e-6)
    y = np.asarray(actual[0])
    assert_close(y[1, :2], np.tile(layer.out.bias, (2, 1)))  # they see nothing, not the future
    assert_close(y[1, 2:], apply(layer, X[1, 2:])[0])


@pytest.mark.parametrize("how", ["mask", "-inf"])
@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_junk_in_padding_reaches_no_output_and_no_gradient(layer, how, junk):
    dirty, clean = (np.where(REAL[..., None], X, np.float32(fill)) for fill in (junk, 0))
    actual, expected = (with_gradients(layer, x, **hiding(how, SHOWN)) for x in (dirty, clean))
    assert_close(actual[:2], expected[:2])
    assert_close(actual[2][0], np.where(REAL[..., None], expected[2][0], 0))


def test_nan_in_a_hidden_part_of_the_context_stays_out():
    context = data(2, 3, 6)
    layer = randomized(MultiHeadAttention(8, 4), X, context)
    padded = np.pad(context, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
    actual = with_gradients(layer, X, padded, mask=np.arange(4)[None, None, None] < 3)
    assert_close(actual[:2], with_gradients(layer, X, context)[:2])


def test_nan_reaches_just_the_queries_that_see_it(layer):
    values = X.copy()
    values[:, 3] = np.nan
    y = np.asarray(jax.jit(layer)(X, X, values))
    assert np.isnan(y).any((0, 2)).tolist() == [False, False, False, True, True]
    bias = np.zeros((5, 5), np.float32)
    bias[2, 1] = np.nan
    y = np.asarray(jax.jit(layer)(X, bias=bias))
    assert np.isnan(y).any((0, 2)).tolist() == [False, False, True, False, False]


def test_float64_attention_has_float64_accuracy():
    x = np.random.default_rng(0).normal(size=(5, 4))
    with jax.enable_x64(True):
        layer = randomized(MultiHeadAttention(4, 1, use_bias=False, dtype="float64"), x)
        q, k, v, out = (np.asarray(kernel) for kernel in jax.tree.leaves(layer))
        weights = np.exp(x @ q @ (x @ k).T / 2)
        expected = weights / weights.sum(-1, keepdims=True) @ x @ v @ out
        assert_close(jax.jit(layer)(x), expected, tolerance=1e-13)


step = jax.jit(lambda model, x, **options: model.apply(x, **options))
PROMPT = np.where(REAL[..., None], X, np.nan)[:, :4]


@pytest.mark.parametrize("how", ["mask", "-inf"])
def test_a_cache_remembers_its_padding(layer, how):
    expected = apply(layer, X[1, 2:])[0][-1]
    _, cached = step(layer.with_cache(2, 5), PROMPT, **hiding(how, SHOWN))
    for options in ({}, {"mask": SHOWN[..., -1:]}, hiding(how, SHOWN)):
        assert_close(step(cached, X[:, 4:], **options)[0][1, 0], expected)
    assert_close(step(cached.reset_cache(), X)[0], apply(layer, X)[0])


@pytest.mark.parametrize("how", ["mask", "-inf"])
def test_no_later_mask_or_bias_uncovers_padding(layer, how):
    def last_output(shown):
        _, cached = step(layer.with_cache(2, 5), X[:, :4], **hiding(how, shown))
        return step(cached, X[:, 4:], **hiding(how, np.ones_like(SHOWN)))[0][1, 0]

    for shown in (SHOWN, SHOWN & np.tri(4, 5, dtype=bool)):
        assert_close(last_output(shown), apply(layer, X[1, 2:])[0][-1])
    on_the_right = np.broadcast_to(np.arange(5) < 2, SHOWN.shape)
    bias = np.where([1, 1, 0, 0, 1], 0, -np.inf)[None, None, None]
    assert_close(last_output(on_the_right), jax.jit(layer)(X, bias=bias)[1, -1])


def test_a_cache_can_be_split_along_its_depth(layer):
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    cached = layer.with_cache(2, 5).shard(mesh, {"**.cached_*": jax.P(None, None, None, "model")})
    assert cached.cached_key.addressable_shards[0].data.shape[-1] == layer.head_dim // 2
    assert_close(step(cached, X)[0], apply(layer, X)[0])


def test_padding_is_remembered_in_a_sharded_scan():
    model = randomized(tm.nn.Scan(decoder(), 2), X)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    x, mask = jax.device_put((X, SHOWN), jax.NamedSharding(mesh, jax.P("data")))
    _, cached = step(with_caches(model.shard(mesh), 2, 5), x[:, :4], mask=mask)
    assert_close(np.asarray(step(cached, x[:, 4:])[0])[1, 0], apply(model, X[1, 2:])[0][-1])


def test_a_cache_that_is_resized_by_hand(layer):
    _, cached = step(layer.with_cache(2, 5), PROMPT, mask=SHOWN)
    expected = apply(layer, X[1, 2:])[0][None, -1:]
    whole = cached.map(lambda rows: rows[1:], "**.cached_*")
    assert_close(step(whole, X[1:, 4:])[0], expected)
