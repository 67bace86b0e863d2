"""Attention in blocks, against whole scores. Most tests shrink the blocks to 16 tokens."""

import functools
from unittest import mock

import jax
import numpy as np
import optax
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.reference import assert_close, data, randomized
from tests.nn.test_sixteen_bits import error
from treemod import nn
from treemod.nn import blocks

LENGTH = 41  # two blocks and a part of one
X = data(2, LENGTH, 8)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def small_blocks():
    return mock.patch.multiple(blocks, _LONGEST_WHOLE=8, _SHORTEST_SIDE=16, _LONGEST_SIDE=16)


def both_ways(f, *args):
    """The results of `f` in blocks and with whole scores."""
    with small_blocks():
        traced = jax.jit(lambda *args: f(*args)).trace(*args)
        assert "treemod_lean" in traced.lower().as_text(debug_info=True)
        in_blocks = traced.lower().compile()(*args)
    return in_blocks, jax.jit(lambda *args: f(*args))(*args)


def attention(x=X, **settings):
    return randomized(nn.MultiHeadAttention(8, 4, **settings), x)


def loss(layer, x, **options):
    y = layer.apply(x, **options)[0].astype("float32")
    return (y * data(*y.shape, seed=1)).sum(), y


def with_gradients(layer, x, bias=None, **options):
    """The gradients of the weights, the input and any bias, and then the output."""

    def total(weights, x, bias):
        return loss(layer.merge(weights), x, bias=bias, **options)

    return jax.grad(total, (0, 1, 2), has_aux=True)(layer.parameters(), x, bias)


def keys_shown(*rows, length=LENGTH):
    return np.stack([np.isin(np.arange(length), row) for row in rows])[:, None, None]


LEFT_PADDED = keys_shown(range(LENGTH), range(19, LENGTH))
CAUSAL = {"causal": True}
CASES = {  # the layer's settings and the call's arguments
    "grouped heads, padding and a bias": (
        CAUSAL | {"num_kv_heads": 2, "rotary": True},
        {"mask": LEFT_PADDED, "bias": data(1, 4, LENGTH, LENGTH)},
    ),
    "plain": ({"scale": 2.0}, {}),
    "a window": (CAUSAL | {"window": 5}, {}),
    "a window on both sides": ({"window": 18}, {}),
    "a window between positions": (
        CAUSAL | {"window": 5},
        {"positions": np.stack([np.arange(LENGTH) // 7, np.arange(LENGTH) % 20])},
    ),
    "a mask for each pair": ({}, {"mask": data(2, 4, LENGTH, LENGTH) > 1.8}),
    "an example that is all padding": ({}, {"mask": keys_shown(range(30), [])}),
    "a bias that hides": (CAUSAL, {"bias": np.where(LEFT_PADDED, data(2, 1, 1, 1), -np.inf)}),
    "a bias of -1e9": (CAUSAL, {"bias": np.where(keys_shown(range(9), range(33)), 0, -1e9)}),
    "cross-attention": ({"num_kv_heads": 1}, {"inputs_k": data(2, 64, 8, seed=3)}),
    "dropout": (CAUSAL | {"dropout_rate": 0.3, "num_kv_heads": 2}, {"mask": LEFT_PADDED}),
}


@pytest.mark.parametrize("case", [*list(CASES)[:1], *map(slow, list(CASES)[1:])])
def test_outputs_and_gradients(case):
    settings, options = CASES[case]
    f = functools.partial(with_gradients, **options)
    assert_close(*both_ways(f, attention(**settings), X), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["grouped heads, padding and a bias", "dropout"])
def test_jvp_and_second_derivatives(case):
    settings, options = CASES[case]

    def derivatives(layer, x):
        def gradient(x):
            return jax.grad(lambda x: loss(layer, x, **options), has_aux=True)(x)

        forward = jax.jvp(gradient, (x,), (data(*x.shape, seed=2),))  # of the output too
        return forward, jax.grad(lambda x: (gradient(x)[0] ** 2).sum())(x)

    assert_close(*both_ways(derivatives, attention(**settings), X), 2e-4)


def test_real_blocks_give_numpys_outputs():
    x = data(1100, 8) * 3
    layer = attention(x[:2], causal=True, use_bias=False)
    q, k, v = (
        x.astype(float) @ np.asarray(f.kernel) for f in (layer.query, layer.key, layer.value)
    )
    heads = []
    for at in np.arange(8).reshape(4, 2):
        scores = np.where(np.tri(1100), q[:, at] @ k[:, at].T / 2**0.5, -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        heads.append(weights @ v[:, at] / weights.sum(1, keepdims=True))
    assert error(layer(x), np.hstack(heads) @ np.asarray(layer.out.kernel)) < 1e-5


@pytest.mark.parametrize("length", [9, 600])
def test_a_gradient_keeps_the_default_precision_of_the_call(length):
    layer = attention()

    @jax.checkpoint
    def total(x):
        with jax.default_matmul_precision("high"):
            return layer(x).sum()

    lines = jax.jit(jax.grad(total)).lower(data(length, 8)).as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert products and all("[HIGH, HIGH]" in line for line in products)


@pytest.mark.slow
def test_nan_in_hidden_keys_has_no_effect():
    layer, padded = attention(causal=True), np.where(LEFT_PADDED[:, 0, 0, :, None], X, np.nan)
    later = np.where(np.arange(LENGTH)[:, None] == 20, np.nan, X)

    def f(layer):
        return with_gradients(layer, padded, mask=LEFT_PADDED), layer(later)

    (results, y), (expected, _) = both_ways(f, layer)
    assert_close(results, expected, 1e-4)
    assert_close(y[:, :20], layer(X[:, :20]))
    assert np.isnan(y[:, 20:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"num_kv_heads": 2, "rotary": True}, {"window": 7}], ids=str)
def test_a_cache_is_filled_in_long_chunks(settings):
    def fill(layer, x):
        first, layer = layer.apply(x[:, :23], mask=LEFT_PADDED[..., :23])
        return first, layer.apply(x[:, 23:])

    assert_close(*both_ways(fill, attention(causal=True, **settings).with_cache(2, 50), X))


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [(0, None), (None, 0)], ids=["input", "mask"])
def test_vmap_gives_each_row_the_dropout_of_whole_scores(mapped):
    def f(layer, x, mask):
        return jax.vmap(lambda x, mask: with_gradients(layer, x, mask=mask), mapped)(x, mask)

    x, mask = (np.stack([X[0]] * 2), LEFT_PADDED[1]) if mapped[1] is None else (X[0], LEFT_PADDED)
    results, expected = both_ways(f, attention(dropout_rate=0.5), x, mask)
    assert_close(results, expected, 1e-4)


@pytest.mark.slow
def test_dropout_advances_and_broadcasts_as_with_whole_scores():
    layer = attention(dropout_rate=0.5).at["dropout.broadcast_dims"].set((0, -2))

    def twice(layer):
        first, layer = layer.apply(X)
        return first, layer.apply(X)[0], layer.eval()(X)

    assert_close(*both_ways(twice, layer))


def test_flow_sees_that_dropout_is_used():
    assert not tm.flow(attention(dropout_rate=0.5), data(600, 8)).unused


def test_a_captured_dropout_gets_the_whole_weights():
    layer = attention(dropout_rate=0.5)
    with small_blocks():
        _, captured = jax.eval_shape(lambda: tm.capture(layer, "dropout", call_method="apply")(X))
    assert captured["dropout"][0].shape == (2, 4, LENGTH, LENGTH)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_split_batch_and_split_heads_are_never_gathered(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    layer = attention(causal=True, num_kv_heads=2, dropout_rate=0.3, use_bias=False)
    rules = {f"{name}.kernel": P(None, "model") for name in ("query", "key", "value")}
    split = layer.shard(mesh, rules | {"out.kernel": P("model")})
    x, mask = jax.device_put((X, LEFT_PADDED), NamedSharding(mesh, P("data")))
    with small_blocks(), jax.set_mesh(mesh):
        f = jax.jit(lambda layer, x, mask: with_gradients(layer, x, mask=mask))
        compiled = f.lower(split, x, mask).compile()
    assert "all-gather" not in compiled.as_text() and "while(" in compiled.as_text()
    expected = jax.jit(with_gradients)(layer, X, mask=LEFT_PADDED)
    assert_close(*map(jax.tree.leaves, (compiled(split, x, mask), expected)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "spec"), [("bias", P(None, "model")), ("mask", P("data", None, "model"))]
)
def test_only_the_mask_or_the_bias_is_split(name, spec):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    layer, x, pairs = attention(num_kv_heads=1), data(2, 48, 8), data(2, 4, 48, 48)
    pairs = pairs > 0 if name == "mask" else pairs
    with small_blocks(), jax.set_mesh(mesh):
        y = jax.jit(lambda pairs: layer(x, **{name: pairs}))(jax.device_put(pairs, spec))
    assert_close(y, jax.jit(layer)(x, **{name: pairs}))


@pytest.mark.slow
def test_grouped_heads_with_split_queries():
    mesh = jax.make_mesh((4,), ("length",), (AxisType.Explicit,))
    layer, x = attention(num_kv_heads=2), data(2, 48, 8)
    with small_blocks(), jax.set_mesh(mesh):
        y = jax.jit(lambda x: layer(x, X))(jax.device_put(x, P(None, "length")))
    assert y.sharding.spec[1] == "length"
    assert_close(y, jax.jit(layer)(x, X))


@pytest.mark.slow
def test_a_split_length():
    mesh = jax.make_mesh((4,), ("length",), (AxisType.Auto,))
    layer, x = attention(causal=True), data(2, 48, 8)
    with small_blocks(), jax.set_mesh(mesh):
        split = layer.shard(mesh, {}), jax.device_put(x, P(None, "length"))
        results = jax.jit(lambda layer, x: with_gradients(layer, x))(*split)
    assert_close(*map(jax.tree.leaves, (results, jax.jit(with_gradients)(layer, x))), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("check", [True, False])
def test_shard_map(check):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))

    def f(layer, x):
        @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"), check_vma=check)
        def run(layer, x):
            return layer.copy().apply(x)[0]

        return tm.grad(lambda layer: (run(layer, x) * X).sum())(layer), run(layer, x)

    assert_close(*both_ways(f, attention(causal=True, dropout_rate=0.3), X), 1e-4)


@pytest.mark.slow
def test_one_export_serves_short_and_long_inputs():
    layer = attention(causal=True, window=300, rotary=True, dropout_rate=0.2)
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("batch, length, 8"), "float32")

    def f(x):
        y, backward = jax.vjp(lambda x: layer.apply(x)[0], x)
        return y, backward(x)

    exported = export.export(jax.jit(f))(shape)
    for x in (data(3, 5, 8), data(1, 500, 8)):
        assert_close(exported.call(x), jax.jit(f)(x), 1e-4)


@pytest.mark.slow
def test_remat_and_scan():
    block = nn.Remat(nn.MultiHeadAttention(8, 4, causal=True, dropout_rate=0.2))
    model = nn.Scan(block, 2).init(0, X[:, :2])
    assert_close(*both_ways(with_gradients, model, X), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 3e-3)])
def test_sixteen_bits_are_near_float32(dtype, tolerance):
    x = data(1, 2048, 32)
    layer = nn.MultiHeadAttention(32, 2, causal=True, use_bias=False).init(0, x[:, :2])
    f = jax.jit(with_gradients)
    results, expected = f(layer.setup_mixed_precision(True, dtype), x), f(layer, x)
    assert max(map(error, jax.tree.leaves(results), jax.tree.leaves(expected))) < tolerance


@pytest.mark.slow
def test_offsets_that_all_keys_and_values_share_do_not_spoil_a_16_bit_gradient():
    x = data(1, 520, 32)
    layer = nn.MultiHeadAttention(32, 1, causal=True).init(0, x[:, :2])
    layer = layer.at["key.bias"].set(10 * data(32)).at["value.bias"].set(10 * data(32, seed=1))
    f = jax.jit(lambda layer: with_gradients(layer, x)[0][0].query.kernel)
    assert error(f(layer.setup_mixed_precision(True)), f(layer)) < 0.05


@pytest.mark.slow
def test_a_second_gradient_needs_less_than_one_matrix_of_scores():
    layer = nn.MultiHeadAttention(16, 1, features_in=16).init(0)
    gradient = jax.grad(lambda x: (layer(x) ** 2).sum())
    second = jax.jit(jax.grad(lambda x: (gradient(x) ** 2).sum())).lower(data(16384, 16))
    assert second.compile().memory_analysis().temp_size_in_bytes < 16384**2  # a byte for each


@pytest.mark.parametrize(("batch", "side"), [(1, 1024), (16, 512), (128, 256)])
def test_a_gpu_gets_larger_blocks_for_fewer_heads_and_multiplies_in_16_bits(batch, side):
    layer = nn.MultiHeadAttention(32, 4, causal=True, features_in=32).init(0)
    gradient = jax.jit(tm.grad(lambda layer, x: layer(x).astype("float32").sum()))
    x = jax.ShapeDtypeStruct((batch, 3072, 32), "float32")
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        traced = gradient.trace(layer.setup_mixed_precision(True), x)
    heads, scores = (f"tensor<{batch}x4x{side}x{end}>" for end in ("8xbf16", f"{side}xf32"))
    assert f"({heads}, {heads}) -> {scores}" in traced.lower(lowering_platforms=("cuda",)).as_text()


def temporaries(model, length, **options):
    x = jax.ShapeDtypeStruct((1, length, 64), "float32")
    model = jax.eval_shape(lambda x: model.init(0, x), x)
    step = tm.grad(lambda model, x: model.copy().apply(x, **options)[0].sum())
    return jax.jit(step).lower(model, x).compile().memory_analysis().temp_size_in_bytes


SAVING_PRODUCTS = functools.partial(nn.Remat, policy=jax.checkpoint_policies.dots_saveable)


@pytest.mark.parametrize(
    ("settings", "wrap"),
    [
        (CAUSAL, lambda layer: layer),
        slow({"window": 512, "dropout_rate": 0.1, "rotary": True}, lambda layer: layer),
        slow(CAUSAL, SAVING_PRODUCTS),
        slow(CAUSAL, lambda layer: nn.Scan(layer, 2)),
    ],
    ids=["causal", "dropout", "Remat", "Scan"],
)
def test_32768_tokens_train_in_under_a_gigabyte(settings, wrap):
    model, mask = wrap(nn.MultiHeadAttention(64, 4, **settings)), np.ones((1, 1, 1, 32768), bool)
    assert temporaries(model, 32768, mask=mask) < 0.4e9


@pytest.mark.slow
def test_a_long_prompt_fills_a_cache_in_little_memory():
    layer = nn.MultiHeadAttention(8, 2, causal=True, window=99, features_in=8).init(0)
    x, mask, bias = data(1, 16384, 8), np.ones((1, 1, 1, 20000), bool), data(1, 2, 1, 20000)
    fill = jax.jit(lambda layer, x, mask, bias: layer.apply(x, mask=mask, bias=bias))
    compiled = fill.lower(layer.with_cache(1, 20000), x, mask, bias).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 50e6  # a mask of all pairs has 328e6


@pytest.mark.parametrize("settings", [{}, CAUSAL | {"window": 9, "dropout_rate": 0.1}], ids=str)
def test_flops_are_those_of_whole_scores(settings):
    layer, x = nn.MultiHeadAttention(8, 4, **settings), jax.ShapeDtypeStruct((2, 1100, 8), "f4")
    projections, pairs = 4 * 2 * 2200 * 8 * 8, 2 * 2 * (2 * 1100 * 1100) * 8
    assert layer.tabulate(x, flops=True).rows[0].flops == projections + pairs
    plan = tm.plan(layer, x, optax.sgd(0.1), lambda layer, x: layer.copy().apply(x)[0].sum())
    assert plan.flops == 3 * (projections + pairs) - 3 * projections // 4  # x needs no gradient
