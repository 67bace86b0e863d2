"""MultiHeadAttention and its cache."""

import flax.linen as fnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data, randomized
from treemod.nn import MultiHeadAttention
from treemod.nn.dot_product import rotate_by_position, usual_frequencies

X, CONTEXT = data(2, 5, 8), data(2, 3, 6, seed=1)
EARLIER = np.tri(5, dtype=bool)
PADDING = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 1, 0]], bool)[:, None, None, :]
call = jax.jit(lambda model, x: model(x))
apply = jax.jit(lambda model, x: model.apply(x))


def run_flax(w, *inputs, depth=2, **options):
    """Flax gives heads an axis of their own, and has one key head for each query head."""
    heads = w["query.kernel"].shape[-1] // depth

    def by_head(array):
        array = array.reshape(*array.shape[:-1], -1, depth)
        return jnp.repeat(array, heads // array.shape[-2], -2)

    params = {
        name: {leaf: by_head(w[f"{name}.{leaf}"]) for leaf in ("kernel", "bias")}
        for name in ("query", "key", "value")
    }
    params["out"] = {"kernel": w["out.kernel"].reshape(heads, depth, -1), "bias": w["out.bias"]}
    layer = fnn.MultiHeadDotProductAttention(
        heads, qkv_features=heads * depth, out_features=len(w["out.bias"])
    )
    return layer.apply({"params": params}, *inputs, **options)


@pytest.mark.parametrize(
    ("options", "x", "mask", "whole_mask"),
    [
        ({}, X[0], None, None),
        ({"causal": True, "num_kv_heads": 2}, X, PADDING, PADDING & EARLIER),
        ({}, X, EARLIER.T, EARLIER.T),
        ({}, data(3, 2, 5, 8), PADDING[None], PADDING[None]),
    ],
)
def test_self_attention_matches_flax(options, x, mask, whole_mask):
    assert_matches(
        MultiHeadAttention(8, 4, **options),
        lambda weights, x: run_flax(weights, x, mask=whole_mask),
        x,
        lambda layer, x: layer(x, mask=mask),
    )


def test_cross_attention_matches_flax():
    assert_matches(
        randomized(MultiHeadAttention(3, 2, qkv_features=4), X, CONTEXT),
        lambda weights, x: run_flax(weights, x, CONTEXT, -CONTEXT),
        X,
        lambda layer, x: layer(x, CONTEXT, -CONTEXT),
    )


def test_rotation_by_hand():
    # At position 2 with base 100, the pair (0, 2) turns by 2 and the pair (1, 3) by 0.2.
    x = jnp.asarray([[[1.0, 2.0, 3.0, 4.0]]] * 2)
    expected = [[[1, 2, 3, 4]], [[-3.144039, 1.165456, -0.339143, 4.317605]]]
    turned = rotate_by_position(x, np.array([0, 2]), usual_frequencies(4, 100))
    assert_close(turned, np.float32(expected))


def test_llama_attention_with_positions_and_a_bias():
    layer = MultiHeadAttention(
        8, 4, num_kv_heads=2, qkv_features=16, causal=True, rotary=True, use_bias=False
    )
    positions, bias = np.array([[0, 1, 2, 3, 4], [7, 9, 10, 15, 16]]), data(1, 4, 5, 5)

    def reference(w, x):
        def heads(name, turn=True):  # a pair of features is one complex number
            y = (x @ w[f"{name}.kernel"]).reshape(2, 5, -1, 4)
            z = y[..., :2] + 1j * y[..., 2:]
            z = z * np.exp(1j * positions[..., None, None] * np.array([1, 0.01]) * turn)
            return jnp.repeat(jnp.concat([z.real, z.imag], axis=-1), 4 // y.shape[2], 2)

        logits = jnp.einsum("bqhd,bkhd->bhqk", heads("query"), heads("key")) / 2 + bias
        weights = jax.nn.softmax(jnp.where(EARLIER, logits, -jnp.inf))
        y = jnp.einsum("bhqk,bkhd->bqhd", weights, heads("value", turn=False))
        return y.reshape(2, 5, 16) @ w["out.kernel"]

    assert_matches(layer, reference, X, lambda f, x: f(x, positions=positions, bias=bias))


def test_dropout_drops_attention_weights():
    layer = MultiHeadAttention(8, 4, num_kv_heads=2, causal=True, dropout_rate=0.5)
    layer, bias = randomized(layer, X), data(5, 5)

    @jax.jit
    def run(layer):
        draws = jax.vmap(lambda key: layer.apply(X, bias=bias, rng=key)[0])
        return draws(jax.random.split(jax.random.key(0), 4000)), layer.eval()(X, bias=bias)

    draws, exact = map(np.asarray, run(layer))
    assert_close(draws.mean(0), exact, tolerance=0.08)
    # The first token has one weight in each of 4 heads, and each is kept or dropped.
    assert len(np.unique(draws[:, 0, 0].round(4), axis=0)) == 2**4


def test_float16_compiles_and_its_logits_do_not_overflow():
    layer, x = randomized(MultiHeadAttention(8, 4), X).to("float16"), (X * 300).astype(np.float16)
    y = call(layer, x)
    assert y.dtype == np.float16
    assert np.isfinite(np.asarray(y)).all()


def decoder():
    return MultiHeadAttention(8, 4, num_kv_heads=2, causal=True, rotary=True)


def with_caches(model, *args):
    return model.at[MultiHeadAttention].apply(lambda layer: layer.with_cache(*args))


@pytest.fixture(scope="module")
def layer():
    return randomized(decoder(), X)


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: tm.nn.Sequential(decoder()), X[0]),
        (lambda: tm.nn.Scan(decoder(), 3), X),
        (lambda: decoder().at["key"].apply(lambda base: tm.nn.LoRA(base, 2)), X[None]),
    ],
)
def test_prefill_and_steps_match_the_full_pass_and_compile_once_each(build, x):
    model, traced = randomized(build(), x), []

    @jax.jit
    def step(model, x):
        traced.append(x.shape[-2])
        return model.apply(x)

    cached = with_caches(model, x.shape[:-2], 6)
    for _ in range(2):
        outputs = []
        for tokens in np.split(x, [2, 3, 4], axis=-2):
            y, cached = step(cached, tokens)
            outputs.append(y)
        assert_close(np.concatenate(outputs, axis=-2), call(model, x))
        cached = cached.at[MultiHeadAttention].apply(MultiHeadAttention.reset_cache)
    assert traced == [2, 1]
    dropped = cached.at[MultiHeadAttention].apply(MultiHeadAttention.without_cache)
    assert jax.tree.structure(dropped) == jax.tree.structure(model)


def test_a_mask_covers_the_whole_cache(layer):
    mask = np.pad(PADDING, [(0, 0)] * 3 + [(0, 2)], constant_values=True)
    cached = layer.with_cache(2, 7)
    assert_close(*jax.jit(lambda: (cached.apply(X, mask=mask)[0], layer(X, mask=PADDING)))())


def test_an_overflow_raises_if_it_can_and_never_overwrites(layer):
    with pytest.raises(ValueError, match="cache for 4 tokens, but this call needs 5"):
        apply(layer.with_cache(2, 4), X)
    _, nearly_full = apply(layer.with_cache(2, 7), X)
    with pytest.raises(ValueError, match="cache for 7 tokens, but this call needs 10"):
        jax.eval_shape(lambda: nearly_full.apply(X))
    y, after = apply(nearly_full, X)
    assert np.isnan(np.asarray(y)).all()
    assert_close(after, nearly_full, tolerance=0)


def test_a_cache_that_is_rewound_past_its_start_raises_if_it_can_and_gives_nan(layer):
    rewound = layer.with_cache(2, 7).replace(cache_index=-1)
    with pytest.raises(ValueError, match="rewound past the start"):
        jax.eval_shape(lambda: rewound.apply(X))
    y, after = apply(rewound, X)
    assert np.isnan(np.asarray(y)).all()
    assert_close(after, rewound, tolerance=0)
    assert_close(apply(rewound.reset_cache(), X)[0], call(layer, X))


def test_the_cache_is_made_where_and_as_the_layer_computes(layer):
    def place(layer):
        return layer.with_cache(2, 7).cached_key

    assert place(layer.to("cpu:1")).device == jax.devices()[1]
    assert place(layer.to("meta")) == jax.ShapeDtypeStruct((2, 7, 2, 2), np.float32)
    assert place(layer.setup_mixed_precision()).dtype == jnp.bfloat16
    sharded = layer.shard(Mesh(np.array(jax.devices()), "x"), {"*.kernel": P("x")})
    assert place(sharded).sharding.device_set == set(jax.devices())


def test_misuse_of_the_cache(layer):
    with pytest.raises(tm.MutabilityError, match=r"model\.apply"):
        call(layer.with_cache(2, 7), X)
    with pytest.raises(ValueError, match=r"batch of shape \(2,\), but got one of shape \(1,\)"):
        apply(layer.with_cache(2, 7), X[:1])
    with pytest.raises(ValueError, match="Only a causal"):
        randomized(MultiHeadAttention(8, 4), X).with_cache(2, 7)
    with pytest.raises(RuntimeError, match="not initialized"):
        decoder().with_cache(2, 7)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X, EARLIER), {}, TypeError, "Pass a mask by name"),
        ((X, None, X), {}, TypeError, "without `inputs_k`"),
        ((X, X[:1]), {}, ValueError, "same batch axes"),
        ((X, X[:, :3]), {}, ValueError, "share positions, but got 5 and 3"),
        ((X,), {"mask": np.tri(5)}, TypeError, "`mask` takes booleans"),
        ((X,), {"bias": EARLIER}, TypeError, "`bias` takes numbers"),
        ((X,), {"mask": PADDING[:, 0, 0]}, ValueError, r"mask\[\.\.\., None, None, :\]"),
        ((X,), {"mask": np.ones((4, 5, 5), bool)}, ValueError, r"of shape \(2, 4, 5, 5\)"),
        ((data(5, 5, 8),), {"mask": EARLIER}, ValueError, r"mask\[None, None\]"),
        ((X,), {"positions": np.arange(1)}, ValueError, r"`positions` of shape \(2, 5\)"),
    ],
)
def test_bad_calls(layer, args, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: layer(*args, **options))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MultiHeadAttention(4, 8), "The width comes first"),
        (lambda: MultiHeadAttention(8, 4, num_kv_heads=3), "must divide `num_heads`"),
        (lambda: MultiHeadAttention(12, 4, rotary=True), "even width, not 3"),
        (lambda: MultiHeadAttention(8, 4, cross=True, causal=True), "is for cross-attention"),
        (lambda: MultiHeadAttention(8, 4, dropout_rate=2), "`dropout_rate`, not 2"),
        (lambda: MultiHeadAttention(8, 4, implementation="flash"), "Use 'cudnn'"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises(ValueError, match=message):
        build()
