"""`attention_weights` gives the weights that the call uses, and changes nothing."""

import flax.linen as fnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, data, randomized
from treemod import nn
from treemod.nn import MultiHeadAttention

X, CONTEXT = data(2, 5, 8), data(2, 3, 6, seed=1)
LEFT = np.array([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]], bool)[:, None, None, :]
POSITIONS = np.array([[0, 1, 2, 3, 4], [7, 9, 10, 15, 16]])


def output_from(weights, layer, x):
    values = layer.value(x).reshape(*x.shape[:-1], layer.num_kv_heads, layer.head_dim)
    values = jnp.repeat(values, layer.num_heads // layer.num_kv_heads, -2)
    y = jnp.einsum("...hqk,...khd->...qhd", weights.astype(values.dtype), values)
    return layer.out(y.reshape(*y.shape[:-2], -1))


def test_they_match_flax():
    layer, bias = randomized(MultiHeadAttention(8, 2), X), data(1, 2, 5, 5)
    query, key = (each(X).reshape(2, 5, 2, 4) for each in (layer.query, layer.key))
    expected = fnn.dot_product_attention_weights(query, key, bias, LEFT)
    assert_close(layer.attention_weights(X, mask=LEFT, bias=bias), expected)


@pytest.mark.parametrize(
    ("options", "inputs", "arguments"),
    [
        ({"causal": True, "window": 2, "scale": 2}, (X[0],), {}),
        ({"causal": True, "num_kv_heads": 2}, (X,), {"mask": LEFT}),
        ({"rotary": True, "window": 3}, (X,), {"positions": POSITIONS}),
        ({"query_norm": nn.RMSNorm(), "key_norm": nn.LayerNorm()}, (data(3, 2, 5, 8),), {}),
        ({"cross": True}, (X, CONTEXT, -CONTEXT), {"bias": np.where(np.tri(5, 3, -1), 1, -np.inf)}),
    ],
)
def test_with_the_values_they_give_the_output(options, inputs, arguments):
    @jax.jit
    def both(layer):
        weights = layer.attention_weights(*inputs, **arguments)
        return output_from(weights, layer, inputs[-1]), layer(*inputs, **arguments)

    assert_close(*both(randomized(MultiHeadAttention(8, 4, **options), *inputs)))


@pytest.mark.parametrize(("window", "start"), [(1, 0), (3, -3), (2**31 - 1, 2**31 - 20)])
def test_a_window_reaches_both_ways_between_positions(window, start):
    layer, positions = MultiHeadAttention(8, 2, window=window).init(0, X), POSITIONS + start
    is_near = abs(positions[:, :, None] - positions[:, None]) < window
    np.testing.assert_array_equal(
        layer.attention_weights(X, positions=positions)[:, 0] > 0, is_near
    )


def test_in_mixed_precision_and_without_cudnn():
    layer = randomized(MultiHeadAttention(8, 1), X).setup_mixed_precision(True)
    weights = layer.replace(implementation="cudnn").attention_weights(X)
    assert weights.dtype == jnp.float32
    np.testing.assert_array_equal(output_from(weights, layer, X), layer(X))


@pytest.mark.slow
def test_they_come_before_dropout_and_update_nothing():
    layer = randomized(MultiHeadAttention(8, 2, dropout_rate=0.5, query_norm=nn.BatchNorm()), X)
    weights = layer.attention_weights(X)

    def with_and_without(layer):
        return layer.attention_weights(X), layer(X)

    (inside, y), after = layer.apply(call_method=with_and_without)
    plain_y, plain = layer.apply(X)
    assert_close((inside, y, after.batch_stats()), (weights, plain_y, plain.batch_stats()))
    assert_close(output_from(weights, layer, X), layer.replace(dropout=None).apply(X)[0])
    grads = tm.grad(lambda layer: layer.attention_weights(X)[..., 0].sum())(layer)
    assert grads.key.kernel.any() and not grads.value.kernel.any()


@pytest.mark.slow
def test_with_a_cache_they_are_rows_of_the_whole_map():
    layer = randomized(MultiHeadAttention(8, 2, causal=True, rotary=True), X)
    whole = layer.attention_weights(X, mask=LEFT)
    _, cached = layer.with_cache(2, 5).apply(X[:, :3], mask=LEFT[..., :3])

    def look_and_call(layer):
        return layer.attention_weights(X[:, 3:]), layer(X[:, 3:])

    (weights, _), after = cached.apply(call_method=look_and_call)
    assert_close([weights, cached.attention_weights(X[:, 3:])], [whole[:, :, 3:]] * 2)
    assert (cached.cache_index, after.cache_index) == (3, 5)
    with pytest.raises(ValueError, match="cache for 5 tokens"):
        after.attention_weights(X[:, 3:])
    assert np.isnan(jax.jit(lambda layer: layer.attention_weights(X[:, 3:]))(after)).all()


def test_with_a_stored_context():
    layer = randomized(MultiHeadAttention(8, 2, cross=True), X, CONTEXT)
    _, cached = layer.with_cache(2, 3).apply(X, CONTEXT)
    assert_close(cached.attention_weights(X), layer.attention_weights(X, CONTEXT))


class Block(tm.Module):
    def __post_init__(self):
        self.attention = MultiHeadAttention(8, 2, causal=True)

    def __call__(self, x):
        return x + self.attention(jnp.tanh(x), mask=LEFT)


def test_a_model_may_ask_for_them_before_the_layer_has_weights():
    class Looking(Block):
        def __call__(self, x):
            return self.attention.attention_weights(x), self.attention(x)

    model = Looking(device="meta").init(0, X)
    assert model(X)[0].shape == model.attention.attention_weights(X).shape == (2, 2, 5, 5)
    assert "[2,2,5,5]" in Looking().tabulate(X)


def test_capture_gives_the_maps_of_any_layer():
    model = nn.Sequential(Block(), nn.Remat(Block())).init(0, X)
    model = randomized(model.at["**.query"].apply(lambda layer: nn.LoRA(layer, 2)), X)
    _, seen = tm.capture(model, MultiHeadAttention, inputs=True)(X)
    assert list(seen) == ["0.attention", "1.module.attention"]
    for path, [(given, output)] in seen.items():
        layer = dict(model.named_modules())[path]
        weights = layer.attention_weights(*given.args, **given.kwargs)
        assert_close(output_from(weights, layer, given.args[0]), output)


def test_capture_gives_the_maps_of_each_copy_in_a_scan():
    @jax.jit
    def both(model):
        _, seen = tm.capture(model, "block.attention", inputs=True)(X)
        ours, theirs = [], []
        for block, (given, output) in zip(model, seen["block.attention"], strict=True):
            weights = block.attention.attention_weights(*given.args, **given.kwargs)
            ours.append(output_from(weights, block.attention, given.args[0]))
            theirs.append(output)
        return ours, theirs

    assert_close(*both(randomized(nn.Scan(Block(), 2), X)))


def test_a_subclass_with_its_own_call_must_say_what_its_weights_are():
    mask = np.tri(5, dtype=bool)[None, None]

    class Masked(MultiHeadAttention):
        def __call__(self, x):
            return super().__call__(x, mask=mask)

    class Advised(Masked):
        def attention_weights(self, x):
            return super().attention_weights(x, mask=mask)

    class Later(Advised):
        def __call__(self, x):
            return super().__call__(3 * x)

    for cls in Masked, Later:
        with pytest.raises(TypeError, match=r"call `super\(\).attention_weights"):
            cls(8, 2).init(0, X).attention_weights(X)
    layer = Advised(8, 2).init(0, X)
    assert_close(output_from(layer.attention_weights(X), layer, X), layer(X))


def test_they_use_up_no_random_key():
    noisy = nn.Lambda(lambda x: x + jax.random.normal(tm.next_key(), x.shape))
    layer = MultiHeadAttention(8, 2, query_norm=noisy).init(0, X)

    def twice(layer, x):
        return [(layer.attention_weights(x), layer(x)) for _ in range(2)]

    pairs, _ = layer.apply(X, rng=0, call_method=twice)
    assert_close(pairs[0][1], layer.apply(X, rng=0)[0])
    for weights, y in pairs:
        assert_close(output_from(weights, layer, X), y)
