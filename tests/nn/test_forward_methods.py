"""Wrappers pass on the `tm.forward` methods of their layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data, randomized
from treemod import nn

X, IDS = data(3, 4), np.int32([1, 6, 1])

# Each wrapper of an `Embed`, and the table that it stands for.
TABLES = {
    "Remat": (nn.Remat, lambda w: w["module.embedding"]),
    "Parametrized": (
        lambda layer: nn.Parametrized(layer, embedding=jnp.tanh),
        lambda w: jnp.tanh(w["layer.embedding"]),
    ),
    "WeightNorm": (
        nn.WeightNorm,
        lambda w: (
            w["embedding_fn.scale"] * (t := w["layer.embedding"]) / jnp.linalg.norm(t, axis=0)
        ),
    ),
    "nested": (
        lambda layer: nn.Remat(nn.Parametrized(nn.LoRA(nn.Remat(layer), 2), lora_a=jnp.exp)),
        lambda w: (
            w["module.layer.base.module.embedding"]
            + jnp.exp(w["module.layer.lora_a"]) @ w["module.layer.lora_b"]
        ),
    ),
}
WRAPPERS = {
    "Remat": nn.Remat,
    "Parametrized": lambda layer: nn.Parametrized(layer, kernel=jnp.tanh),
    "WeightNorm": nn.WeightNorm,
    "SpectralNorm": nn.SpectralNorm,
    "LoRA": lambda layer: nn.LoRA(layer, 2),
    "LoRA with a dtype": lambda layer: nn.LoRA(layer, 2, dtype="float32"),
    "nested": lambda layer: nn.Remat(nn.WeightNorm(nn.Remat(layer))),
}


class Head(tm.Module):
    embed: tm.Module

    def __call__(self, ids):
        return self.embed.attend(self.embed(ids))


class Counting(nn.Linear):
    count: jax.Array = tm.State.node(init=False)

    def rng_init(self):
        self.count = jnp.zeros(())

    @tm.forward
    def step(self, carry, x):
        self.count += 1
        return carry + 1, self(x) @ self.kernel.T


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_attend_uses_the_wrapped_table(name):
    wrap, table = TABLES[name]
    layer = randomized(wrap(nn.Embed(7, 4)), IDS)
    assert_matches(layer, lambda w, x: x @ table(w).T, X, lambda layer, x: layer.attend(x))


@pytest.mark.parametrize("name", TABLES)
def test_tools_see_the_call_on_a_meta_model(name):
    embed = TABLES[name][0](nn.Embed(7, 4)).to("meta").init(0, X, call_method="attend")
    logits = jax.ShapeDtypeStruct((3, 7), np.float32)
    assert embed.attend(X) == logits
    assert tm.capture(Head(embed), "embed.attend")(IDS)[1]["embed.attend"] == [logits]
    rows = Head(embed).tabulate(IDS).rows
    assert [len(r.calls) for r in rows if r.path == "embed" or r.module == "Embed"] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_method_with_state_is_initialized_applied_and_scanned(name):
    layer = WRAPPERS[name](Counting(5)).init(0, (0, X[0]), call_method="step")
    assert layer.initialized
    layer = layer.map(lambda w: w + 0.3, tm.Parameter)

    @jax.jit
    def both(layer):
        (_, ys), scanned = layer.apply(X, call_method=lambda m, xs: tm.scan(m.step, 0, xs))
        looped = []
        for x in X:
            (_, y), layer = layer.apply(0, x, call_method="step")
            looped.append(y)
        return (ys, scanned), (jnp.stack(looped), layer)

    (ys, after), expected = both(layer)
    assert_close((ys, after), expected)
    assert [*after.filter("**.count").state_dict().values()] == [3]
    if name in ("Parametrized", "WeightNorm", "LoRA"):
        plain = layer.merged()
        assert_close(ys, (X @ plain.kernel + plain.bias[None]) @ plain.kernel.T)


@pytest.mark.slow
def test_the_steps_of_a_normalized_gru_give_its_outputs():
    gru = nn.Remat(nn.WeightNorm(nn.GRU(3))).init(0, (None, X[0]), call_method="step")
    gru = gru.map(lambda scale: 2 * scale, "**.scale")
    assert_close(tm.scan(gru.step, jnp.zeros(3), X)[1], gru(X))


def test_remat_recomputes_a_method():
    layer = nn.Remat(nn.Embed(7, 4)).to("meta").init(0)
    jaxpr = jax.make_jaxpr(lambda layer: layer.attend(X))(layer)
    assert "dot_general" not in [eqn.primitive.name for eqn in jaxpr.eqns]
    assert "dot_general" in str(jaxpr)


def test_methods_that_each_make_some_of_the_weights():
    class Coder(tm.Module):
        first: tm.Module
        second: tm.Module

        @tm.forward
        def encode(self, x):
            return self.first(x)

        @tm.forward
        def decode(self, z):
            return self.second(z)

    layer = nn.WeightNorm(Coder(nn.Linear(2), nn.Linear(4)), device="meta")
    layer = layer.init(0, X, call_method=lambda m, x: m.decode(m.encode(x)))
    assert layer.second_kernel_fn.scale.shape == (4,)
    assert layer.merged().decode(layer.encode(X)).shape == X.shape


@pytest.mark.slow
def test_lora_runs_a_subclasss_method_with_the_merged_weight():
    class Soft(nn.Embed):
        @tm.forward
        def attend(self, query):
            return jnp.tanh(super().attend(query))

    def reference(w, x):
        return jnp.tanh(x @ (w["base.embedding"] + w["lora_a"] @ w["lora_b"]).T)

    layer = randomized(nn.LoRA(Soft(7, 4).freeze(), 2), IDS)
    assert_matches(layer, reference, X, lambda layer, x: layer.attend(x))


def test_lora_refuses_a_method_that_it_cannot_adapt():
    class Doubled(Counting):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.raises(TypeError, match="Doubled has its own `__call__`"):
        nn.LoRA(Doubled(5), 2, device="meta").init(0, X).step(0, X)
    layer = nn.LoRA(Counting(5), 2, dropout_rate=0.5, device="meta").init(0, X)
    with pytest.raises(ValueError, match="Leave out `dropout_rate`"):
        layer.apply(0, X, call_method="step")
    assert layer.eval().apply(0, X, call_method="step")[0][1].shape == X.shape


def test_other_methods_are_not_passed_on():
    attention = nn.MultiHeadAttention(4, 2, causal=True, features_in=4)
    for inner in (attention, nn.Tied(attention, {"key": "query"})):
        with pytest.raises(AttributeError, match=r"`MultiHeadAttention\.with_cache` is not one"):
            nn.WeightNorm(inner).with_cache(1, 2)
    assert not hasattr(nn.Remat(nn.Embed(7, 4)), "embedding")
