"""What must hold for every layer."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, data, randomized
from treemod import nn

X, IDS = data(2, 3, 4), np.array([[0, 1, 2], [2, 2, 0]], np.int32)


def wrapping(cls, **fixed):
    return lambda features_in=None, **kw: cls(nn.Linear(4, features_in=features_in), **fixed, **kw)


# How to build each, and its parameter count on X, worked by hand.
LAYERS = {
    "Linear": (functools.partial(nn.Linear, 4), 20),
    "MLP": (functools.partial(nn.MLP, [5, 4]), 25 + 24),
    "Conv": (functools.partial(nn.Conv, 4, (3,)), 52),
    "ConvTranspose": (functools.partial(nn.ConvTranspose, 4, (3,)), 52),
    "Embed": (functools.partial(nn.Embed, 3, 4), 12),
    "BatchNorm": (nn.BatchNorm, 8),
    "LayerNorm": (nn.LayerNorm, 8),
    "RMSNorm": (nn.RMSNorm, 4),
    "GroupNorm": (functools.partial(nn.GroupNorm, 2), 8),
    "Dropout": (functools.partial(nn.Dropout, 0.5), 0),
    "MultiHeadAttention": (functools.partial(nn.MultiHeadAttention, 4, 2, rotary=True), 80),
    "GRU": (functools.partial(nn.GRU, 4), 48 + 48 + 12 + 4),
    "LSTM": (functools.partial(nn.LSTM, 4), 64 + 64 + 16),
    "MaxPool": (functools.partial(nn.MaxPool, (2,), padding="SAME"), 0),
    "AvgPool": (functools.partial(nn.AvgPool, (2,), padding="SAME"), 0),
    "Flatten": (functools.partial(nn.Flatten, -1), 0),
    "LoRA": (
        lambda features_in=None, **kw: nn.LoRA(nn.Linear(4, features_in=features_in), 2, **kw),
        36,
    ),
    "Parametrized": (wrapping(nn.Parametrized, kernel=jnp.square), 20),
    "WeightNorm": (wrapping(nn.WeightNorm), 24),
    "SpectralNorm": (wrapping(nn.SpectralNorm), 20),
}
MATRICES = ["Linear", "MLP", "Conv", "ConvTranspose", "MultiHeadAttention", "GRU", "LSTM"]
MATRICES += ["Parametrized", "WeightNorm", "SpectralNorm"]
LAZY = [*MATRICES, "LoRA", "BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm"]
EVERY = pytest.mark.parametrize("name", LAYERS)


def build(name, /, **options):
    return LAYERS[name][0](**options), IDS if name == "Embed" else X


def test_no_layer_is_left_out():
    wrappers = {"Foreign", "Lambda", "Remat", "Scan", "Sequential", "Stack", "Tied"}
    wrappers |= {"Quantized"}  # it takes a layer that has its weights already
    assert {*nn.__all__} - {*LAYERS} == wrappers


@EVERY
def test_two_builds_and_pickles_are_the_same_model(name):
    layer, x = build(name)
    first = layer.init(0, x)
    assert first.initialized
    assert_close(pickle.loads(pickle.dumps(first)).parameters(), first.parameters(), tolerance=0)
    for other in (build(name)[0], pickle.loads(pickle.dumps(layer))):
        assert_close(other.init(0).init(0, x).parameters(), first.parameters(), tolerance=0)


@pytest.mark.parametrize("name", LAZY)
def test_features_in_gives_the_same_model(name):
    eager = build(name, features_in=4)[0].init(0)
    assert_close(eager, build(name)[0].init(0, X), tolerance=0)


@pytest.mark.parametrize("name", LAZY)
def test_another_width_is_an_error_with_the_path(name):
    model = nn.Sequential(part=build(name)[0], device="meta").init(0, X)
    with pytest.raises(ValueError, match=r"at 'part.*' expected 4 input features, but got 2"):
        model.apply(X[..., :2])


def compilations(caplog, f):
    caplog.clear()
    with jax.log_compiles():
        f()
    return [record for record in caplog.records if "Compiling" in record.getMessage()]


@EVERY
@pytest.mark.slow
def test_an_identical_layer_compiles_nothing_in_an_eager_call(name, caplog):
    def run(model):
        model.apply(x)
        model.eval()(x)
        tm.grad(lambda model: model.copy().apply(x)[0].sum())(model)

    layer, x = build(name)
    other = nn.Sequential(part=build(name, name="other")[0]).init(1, x)
    run(layer.init(0, x))
    assert not compilations(caplog, lambda: run(other))


def test_a_chain_of_functions_compiles_nothing_in_a_second_call(caplog):
    model = nn.Sequential(nn.Lambda(jnp.tanh), jax.nn.relu)
    model(X)
    assert not compilations(caplog, lambda: model(X))


def test_the_options_of_a_call_compile_once(caplog):
    attention = nn.MultiHeadAttention(4, 2, causal=True, dropout_rate=0.5).init(0, X)
    lstm, embed = nn.LSTM(4).init(0, X), nn.Embed(3, 4).init(0)

    def run():
        attention.apply(X, mask=np.ones((3, 3), bool))
        attention.with_cache(2, 3).eval().apply(X)
        lstm(X, (X[:, 0], X[:, 0]), seq_lengths=np.array([3, 1]))
        embed.attend(X)

    assert compilations(caplog, run)
    assert not compilations(caplog, run)


@pytest.mark.parametrize(
    ("name", "setting"), [("Dropout", "rate"), ("BatchNorm", "momentum"), ("RMSNorm", "epsilon")]
)
def test_a_scheduled_number_compiles_nothing(name, setting, caplog):
    layer = build(name)[0].init(0, X)
    layer.apply(X)
    assert not compilations(caplog, lambda: layer.replace(**{setting: 0.123}).apply(X))


@EVERY
@pytest.mark.parametrize("mode", [jax.disable_jit, jax.debug_key_reuse], ids=["no_jit", "reuse"])
@pytest.mark.slow
def test_debugging_modes_give_the_same_output(name, mode):
    layer, x = build(name)
    layer = randomized(layer, x)
    expected, _ = layer.apply(x)
    with mode(True):
        y, layer = layer.apply(x)
        layer.apply(x)
    assert_close(y, expected)


@EVERY
def test_meta(name):
    layer, x = build(name, device="meta", dtype="bf16", name="mine")
    layer = layer.init(0, x)
    y, new = layer.apply(x if name == "Embed" else jax.ShapeDtypeStruct(x.shape, jnp.bfloat16))
    assert (y.shape, y.dtype, new.name) == (X.shape, jnp.bfloat16, "mine")
    assert all(type(leaf) is jax.ShapeDtypeStruct for leaf in jax.tree.leaves(layer))
    assert all(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(layer.parameters()))


@EVERY
def test_tabulate(name):
    layer, x = build(name)
    summary = layer.tabulate(x)
    assert summary.total_parameters == LAYERS[name][1]
    assert name in summary


@EVERY
@pytest.mark.slow
def test_autocast(name):
    layer, x = build(name)
    layer = randomized(layer, x)
    mixed = layer.setup_mixed_precision()
    (low, new), (exact, _) = jax.jit(lambda x: (mixed.apply(x), layer.apply(x)))(x)
    assert low.dtype == (jnp.bfloat16 if name in [*MATRICES, "LoRA"] else np.float32)
    assert_close(np.asarray(low, np.float32), exact, tolerance=0.05)
    grads = jax.eval_shape(tm.grad(lambda layer: layer.copy().apply(x)[0].sum()), mixed)
    stored = jax.tree.leaves((grads, new.parameters(), new.batch_stats()))
    assert all(leaf.dtype == np.float32 for leaf in stored)


@pytest.mark.parametrize("name", [*MATRICES, "Embed"])
def test_a_layer_with_its_own_dtype_is_not_autocast(name):
    layer, x = build(name, dtype="float32", device="meta")
    with tm.autocast():
        assert layer.init(0, x).eval()(x).dtype == np.float32


@pytest.mark.parametrize("name", [name for name in LAYERS if name not in ("Embed", "Dropout")])
@pytest.mark.slow
def test_scan_equals_a_loop(name):
    @jax.jit
    def both(model, x):
        y, copies = x, []
        for index in range(2):
            y, new = jax.tree.map(lambda leaf: leaf[index], model.block).apply(y)  # noqa: B023
            copies.append(new)
        scanned, new = model.apply(x)
        return (scanned, new.block), (y, jax.tree.map(lambda *w: jnp.stack(w), *copies))

    assert_close(*both(randomized(nn.Scan(build(name)[0], 2), X), X))


@pytest.mark.parametrize("name", LAZY)
def test_init_under_inner_transforms(name):
    def mapped(layer, x):
        return jax.vmap(jax.checkpoint(lambda x: layer(x)))(x[None])

    assert_close(build(name)[0].init(0, X, mapped), build(name)[0].init(0, X), tolerance=0)
