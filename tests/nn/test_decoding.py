"""Attention as today's language models use it: its options, padded batches and contexts."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data, randomized
from tests.nn.test_attention import decoder, with_caches
from treemod.nn import MultiHeadAttention

X, CONTEXT = data(2, 6, 8), data(2, 4, 6, seed=1)
SPEEDS = np.array([0.7, 0.03])
step = jax.jit(lambda model, *inputs, **options: model.apply(*inputs, **options))


def modern(**options):
    norms = {"query_norm": tm.nn.RMSNorm(), "key_norm": tm.nn.RMSNorm()}
    usual = {"causal": True, "window": 3, "scale": 0.9, "rotary_frequencies": SPEEDS, **norms}
    return MultiHeadAttention(8, 2, num_kv_heads=1, use_bias=False, **usual | options)


@pytest.mark.parametrize("causal", [True, False])
def test_every_option_against_plain_jax(causal):
    back = np.arange(6)[:, None] - np.arange(6)
    shown = np.isin(back, [0, 1, 2] if causal else [-2, -1, 0, 1, 2])

    def reference(w, x):
        def heads(name):  # a pair of features is one complex number
            y = (x @ w[f"{name}.kernel"]).reshape(2, 6, -1, 4)
            y /= jnp.sqrt(jnp.square(y).mean(-1, keepdims=True) + 1e-6)
            y *= w[f"{name}_norm.scale"][None, None, None]
            turns = np.exp(1j * np.outer(range(6), SPEEDS))[None, :, None]
            return (y[..., :2] + 1j * y[..., 2:]) * turns

        logits = 0.9 * jnp.einsum("bqhd,bkd->bhqk", heads("query"), heads("key")[:, :, 0].conj())
        weights = jax.nn.softmax(jnp.where(shown, logits.real, -jnp.inf))
        y = jnp.einsum("bhqk,bkd->bqhd", weights, x @ w["value.kernel"])
        return y.reshape(2, 6, 8) @ w["out.kernel"]

    assert_matches(modern(causal=causal), reference, X)


def test_options_are_replaced_and_pickled():
    layer, plain = modern(), modern(query_norm=None, key_norm=None, window=None)
    changed = plain.replace(window=3).replace(query_norm=tm.nn.RMSNorm(), key_norm=tm.nn.RMSNorm())
    expected = step(layer.init(0, X), X)[0]
    for same in (
        changed,
        layer.replace(scale=2).replace(scale=0.9),
        pickle.loads(pickle.dumps(layer)),
    ):
        assert_close(step(same.init(0, X), X)[0], expected)
    assert tm.diff(layer.replace(query_norm=None, key_norm=None, window=None), plain) == []
    assert not layer.replace(rotary=False).rotary
    assert layer.replace(rotary_base=100).rotary_frequencies is None
    with pytest.raises(ValueError, match="window while it has a cache"):
        layer.init(0, X).with_cache(2, 6).replace(window=2)


@pytest.fixture(scope="module")
def stack():
    return randomized(tm.nn.Scan(modern(), 2), X)  # as deep as the batch is long


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", ["own", "whole", "by query", "bias", "positions"])
@pytest.mark.slow
def test_a_padded_row_goes_on_as_it_would_alone(stack, side, form):
    real = np.array([[1, 1, 1, 1], [0, 0, 1, 1] if side == "left" else [1, 1, 0, 0]], bool)
    prompt, mask = np.where(real[..., None], X[:, :4], np.nan), real[:, None, None]
    whole = np.pad(mask, [(0, 0)] * 3 + [(0, 3)])
    options = {
        "own": {"mask": mask},
        "whole": {"mask": whole},
        "by query": {"mask": whole & np.tri(4, 7, dtype=bool)},
        "bias": {"bias": np.where(whole, 0, -np.inf)},
        "positions": {"mask": mask, "positions": np.where(real, real.cumsum(1) + 40, 1)},
    }[form]
    _, cached = step(with_caches(stack, 2, 7), prompt, **options)
    first, cached = step(cached, X[:, 4:5])
    second, cached = step(cached, X[:, 5:])
    for row, tokens in enumerate((X[0], X[1, [*real[1], True, True]])):
        assert_close(np.stack([first[row, 0], second[row, 0]]), step(stack, tokens)[0][-2:])
    assert cached.block.cache_lengths.tolist() == [[6, 4]] * 2


@pytest.mark.parametrize("ends", [(3, 5), (1, 4), (1, 2, 3, 4, 5)])
@pytest.mark.slow
def test_a_second_turn_is_padded_too(stack, ends):
    real = np.array([[1, 1, 1, 1, 1, 1], [1, 0, 0, 1, 0, 1]], bool)
    cached = with_caches(stack, 2, 6)
    for start, end in itertools.pairwise((0, *ends)):
        _, cached = step(cached, X[:, start:end], mask=real[:, None, None, start:end])
    rest = real[:, None, None, end:] if end < 5 else np.ones((1, 1, 1, 6), bool)
    y, _ = step(cached, X[:, end:], mask=rest)
    assert_close(y[1, -1], step(stack, X[1, real[1]])[0][-1])


@pytest.mark.slow
def test_a_cache_is_reordered_cast_and_rewound(stack):
    mask, order = np.array([[1, 1, 1, 1], [0, 0, 1, 1]], bool)[:, None, None], np.array([1, 1])
    _, cached = step(with_caches(stack, 2, 6), X[:, :4], mask=mask)
    expected = step(stack, X[1, 2:5])[0][-1:]
    moved = cached.map(lambda x: x.take(order, axis=-4), "**.cached_*")
    assert_close(step(moved, X[order, 4:5])[0][0], expected)
    cast = cached.merge(cached.caches().to("float16"))
    assert_close(step(cast, X[:, 4:5])[0][1], expected, tolerance=1e-2)
    rewound = cached.map(jnp.ones_like, "**.cache_index")
    assert rewound.block.cache_lengths.tolist() == [[1, 0]] * 2
    assert cached.to("meta").block.cache_lengths.shape == (2, 2)


def test_a_cache_under_scan_is_as_in_a_list_and_is_not_copied():
    scan = tm.nn.Scan(MultiHeadAttention(8, 2, causal=True, features_in=8), 16).init(0)
    scan, layers = (with_caches(m, 2, 512) for m in (scan, tm.nn.Sequential(*scan).init(0)))
    compiled = jax.jit(lambda model: model.apply(X[:, :1]), donate_argnums=0).lower(scan).compile()
    size = scan.caches().tabulate().total_bytes
    assert compiled.memory_analysis().temp_size_in_bytes < size / 4
    (y, scan), (expected, layers) = step(scan, X), step(layers, X)
    assert_close(y, expected)
    assert_close([layer.state_dict() for layer in scan], [layer.state_dict() for layer in layers])


@pytest.mark.slow
def test_gradients_pass_through_cached_stacks_in_a_stack():
    model = randomized(tm.nn.Scan(tm.nn.Scan(decoder(), 2), 2), X)

    def in_two_parts(model):
        first, model = with_caches(model, 2, 6).apply(X[:, :4])
        return jnp.square(jnp.concat([first, model.apply(X[:, 4:])[0]], axis=1)).mean()

    actual = jax.jit(tm.grad(in_two_parts))(model)
    expected = jax.jit(tm.grad(lambda model: jnp.square(model(X)).mean()))(model)
    assert_close(actual.state_dict(), expected.state_dict(), tolerance=1e-4)


class Translator(tm.Module):
    def __post_init__(self):
        self.own, self.cross = decoder(), MultiHeadAttention(8, 2, key_norm=tm.nn.RMSNorm())

    def __call__(self, x, context=None, mask=None):
        return self.cross(x + self.own(x), context, mask=mask)


@pytest.mark.slow
def test_a_context_is_projected_once_and_its_padding_remembered():
    model = randomized(tm.nn.Scan(Translator(), 2), X, CONTEXT)
    real = np.array([[1, 1, 1, 1], [1, 1, 0, 0]], bool)
    context, mask = np.where(real[..., None], CONTEXT, np.nan), real[:, None, None]
    cached = model.at["**.own"].apply(lambda a: a.with_cache(2, 6))
    cached = cached.at["**.cross"].apply(lambda a: a.with_cache(2, 4, cross=True))
    assert np.isnan(step(cached, X[:, :1])[0]).all()  # nothing is stored yet
    first, cached = step(cached, X[:, :3], context, mask)
    cached = cached.map(lambda kernel: kernel * np.nan, "**.cross.key.*", "**.cross.value.*")
    rest, cached = step(cached, X[:, 3:])
    y = np.concatenate([first, rest], 1)
    assert_close(y[0], step(model, X[0], CONTEXT[0])[0])
    assert_close(y[1], step(model, X[1], CONTEXT[1, :2])[0])
    emptied = cached.at[MultiHeadAttention].apply(MultiHeadAttention.reset_cache)
    assert emptied.block.cross.cache_index.tolist() == [0, 0]


def test_a_later_mask_may_show_more_of_the_context():
    layer, seen = randomized(MultiHeadAttention(8, 2), X, CONTEXT), np.tri(6, 4, dtype=bool)
    _, cached = step(layer.with_cache(2, 4, cross=True), X[:, :1], CONTEXT, mask=seen[:1])
    assert_close(cached(X, mask=seen), layer(X, CONTEXT, mask=seen))


def test_a_layer_that_is_declared_cross_needs_a_context_or_a_filled_cache():
    plain = randomized(MultiHeadAttention(8, 2), X, CONTEXT)
    layer = randomized(MultiHeadAttention(8, 2, cross=True), X, CONTEXT)
    assert tm.diff(plain.replace(cross=True), pickle.loads(pickle.dumps(layer))) == []
    with pytest.raises(TypeError, match="needs a context"):
        layer(X)
    with pytest.raises(ValueError, match="it is empty"):
        layer.with_cache(2, 4)(X)
    _, stored = step(layer.with_cache(2, 4).reset_cache(), X, CONTEXT)
    assert_close(step(stored, -X)[0], step(plain, -X, CONTEXT)[0])


def test_hidden_context_that_overflows_the_cache_stays_hidden():
    layer = randomized(MultiHeadAttention(8, 2, cross=True), X, CONTEXT)
    real = np.arange(4) < 3
    context, bias = np.where(real[:, None], CONTEXT, 1e6), np.where(real, 0, -1e9)[None, None, None]
    first, stored = step(layer.with_cache(2, 4, "float16"), X, context, bias=bias)
    for y in (first, step(stored, X)[0], step(stored, X, bias=bias)[0]):
        assert_close(y, step(layer, X, CONTEXT[:, :3])[0], tolerance=5e-3)
    assert np.isnan(step(stored, X, bias=0 * bias)[0]).all()  # this bias shows the token


def test_misuse():
    cached = randomized(MultiHeadAttention(8, 2), X, CONTEXT).with_cache(2, 5, cross=True)
    with pytest.raises(ValueError, match="Pass the context in the first call"):
        cached(X)
    with pytest.raises(ValueError, match="context of 5 tokens, but got one of 4"):
        step(cached, X, CONTEXT)
    layer = modern().init(0, X)
    with pytest.raises(ValueError, match="`cross=True` is for cross-attention"):
        layer.with_cache(2, 4, cross=True)
    with pytest.raises(ValueError, match="`bias` must cover all"):
        layer.with_cache(2, 9).apply(X, bias=np.zeros((6, 6)))
    with pytest.raises(TypeError, match="needs integers"):
        layer(X, positions=np.arange(6) / 2)
    with pytest.raises(ValueError, match=r"2 finite numbers .* not float64\[4\]"):
        modern(rotary_frequencies=np.ones(4))
    with pytest.raises(TypeError, match="needs a module for `key_norm`"):
        modern(key_norm=True)


class Quantized(tm.Module):
    steps: jax.Array = tm.Buffer.node()

    def __call__(self, x):
        return x @ (self.steps / 64)


def quantized(model):
    return model.at[tm.nn.Linear].apply(lambda old: Quantized((old.kernel * 64).astype("int8")))


@pytest.mark.parametrize("depth", [None, 2])
@pytest.mark.slow
def test_my_own_kernel_may_have_any_rank(depth):
    class Grouped(tm.Module):
        kernel: jax.Array = tm.Buffer.node()

        def __call__(self, x):
            return x @ self.kernel.reshape(8, -1)

    model = (tm.nn.Scan(decoder(), depth) if depth else decoder()).init(0, X)
    grouped = model.at[tm.nn.Linear].apply(
        lambda old: Grouped(old.kernel.reshape(*old.kernel.shape[:-2], 2, 4, -1))
    )
    assert_close(step(with_caches(grouped.init(0, X), 2, 6), X)[0], model(X))


def tied_whole():
    return tm.nn.Tied(tm.nn.Sequential(decoder(), decoder()), {"1": "0"})


def tied_projections():
    return tm.nn.Tied(MultiHeadAttention(8, 2, causal=True), {"key": "query"})


def tied_kernels():
    return tm.nn.Tied(MultiHeadAttention(8, 2, causal=True), {"query.kernel": "value.kernel"})


def adapted(model):
    model = model.at["**.query"].apply(lambda layer: tm.nn.LoRA(layer, 2, b_init=jax.random.normal))
    return model.init(1, X)


@pytest.mark.parametrize("depth", [None, 2, 3])
@pytest.mark.parametrize("build", [decoder, tied_whole, tied_projections, tied_kernels])
@pytest.mark.slow
def test_a_cache_and_lora_with_projections_that_are_tied_or_my_own(build, depth):
    model = (tm.nn.Scan(build(), depth) if depth else build()).init(0, X)
    model = (quantized(model).init(0, X) if build is decoder else model).freeze()
    tuned = adapted(model)
    trainable = list(tuned.trainable_parameters().state_dict())
    assert [path.split(".query.")[-1][-6:] for path in trainable] == ["lora_a", "lora_b"]
    before, after = step(model, X)[0], step(tuned, X)[0]
    assert_close(step(tuned.map(jnp.zeros_like, "**.lora_b"), X)[0], before)
    assert not np.allclose(before, after, atol=1e-2)
    first, cached = step(with_caches(tuned, 2, 6), X[:, :3])
    assert_close(np.concatenate([first, step(cached, X[:, 3:])[0]], 1), after, tolerance=1e-4)
    unwrapped = tuned.at[tm.nn.LoRA].apply(lambda layer: layer.base)
    assert_close(step(unwrapped, X)[0], before)


def test_merging_lora_never_changes_a_layer_that_shares_the_kernel():
    def merged(model):
        return model.at[tm.nn.LoRA].apply(tm.nn.LoRA.merged)

    whole, source, alias = (
        adapted(build().init(0, X)) for build in (tied_whole, tied_projections, tied_kernels)
    )
    assert_close(merged(whole)(X), whole(X), tolerance=1e-4)
    for model in (source, alias):
        with pytest.raises((TypeError, ValueError), match=r"resolved\(\)"):
            merged(model)(X)
        assert_close(merged(model.resolved())(X), model(X), tolerance=1e-4)


def test_lora_on_my_own_layer():
    base = Quantized(jnp.int8(data(8, 3) * 30))
    layer = tm.nn.LoRA(base, 2, b_init=jax.random.normal).init(0, X)
    assert_close(layer(X), X @ (base.steps / 64 + layer.lora_a @ layer.lora_b))
    with pytest.raises(TypeError, match=r"Quantized, which has no kernel of shape \(8, 3\)"):
        layer.merged()
    with pytest.raises(ValueError, match="changes only the last axis"):
        tm.nn.LoRA(tm.nn.Stack(tm.nn.Linear(3), 4), 2).init(0, X)
