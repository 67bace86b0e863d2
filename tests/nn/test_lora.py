"""LoRA."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data, randomized

X = data(2, 3, 4)
call = jax.jit(lambda model, x: model(x))


def adapted(model):
    return model.freeze().at["**.query"].apply(lambda layer: tm.nn.LoRA(layer, 2, alpha=3))


def test_the_formula():
    def reference(w, x):
        return x @ (w["base.kernel"] + 1.5 * w["lora_a"] @ w["lora_b"]) + w["base.bias"]

    assert_matches(tm.nn.LoRA(tm.nn.Linear(5), 2, alpha=3), reference, X)


def test_adapting_training_and_merging_inside_a_scan():
    base = randomized(tm.nn.Scan(tm.nn.MultiHeadAttention(4, 2), 3), X)
    model = adapted(base).init(0)
    trainable = model.trainable_parameters().state_dict()
    shapes = {path.split(".", 1)[1]: leaf.shape for path, leaf in trainable.items()}
    assert shapes == {"query.lora_a": (3, 4, 2), "query.lora_b": (3, 2, 4)}
    assert model.initialized
    assert len(np.unique(np.asarray(model.block.query.lora_a), axis=0)) == 3
    assert_close(call(model, X), call(base, X))

    @jax.jit
    def step(model, opt):
        loss, grads = tm.value_and_grad(lambda model: jnp.square(model(X)).mean())(model)
        return *opt.update(grads, model), loss

    opt, losses = tm.Optimizer(optax.adamw(0.05, weight_decay=0.1)).init(model), []
    for _ in range(5):
        model, opt, loss = step(model, opt)
        losses.append(float(loss))
    assert losses[-1] < losses[0]
    unwrapped = model.at[tm.nn.LoRA].apply(lambda layer: layer.base)
    assert_close(unwrapped.state_dict(), base.state_dict(), tolerance=0)

    merged = model.at[tm.nn.LoRA].apply(tm.nn.LoRA.merged).unfreeze()
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    assert_close(call(merged, X), call(model, X), tolerance=1e-6)


def test_a_single_layer_merges():
    layer = randomized(tm.nn.LoRA(tm.nn.Linear(5), 2, alpha=3), X)
    assert_close(*jax.jit(lambda: (layer.merged()(X), layer(X)))())


def test_a_lazy_base_is_initialized_with_its_adapter():
    model = adapted(tm.nn.MultiHeadAttention(4, 2)).init(0, X)
    assert list(model.trainable_parameters().state_dict()) == ["query.lora_a", "query.lora_b"]
    assert model.query.lora_a.shape == (4, 2)


def test_adapters_are_float32_on_a_16_bit_base():
    base = tm.nn.Scan(tm.nn.Sequential(query=tm.nn.Linear(4)), 2)
    for model in (randomized(base, X).to("bf16"), randomized(base.to("bf16"), X)):
        model = adapted(model).init(0)
        layer, y = model.block.query, jax.eval_shape(model, X.astype(jnp.bfloat16))
        assert layer.lora_a.dtype == layer.lora_b.dtype == np.float32
        assert y.dtype == layer.base.kernel.dtype == layer.merged().kernel.dtype == jnp.bfloat16
    asked = tm.nn.LoRA(tm.nn.Linear(4), 2, dtype="bf16")
    assert randomized(asked, X).lora_a.dtype == jnp.bfloat16


def test_an_update_is_not_merged_into_8_bits():
    layer = (
        randomized(tm.nn.LoRA(tm.nn.Linear(5), 2), X)
        .at["base"]
        .apply(lambda b: b.to("float8_e4m3fn"))
    )
    with pytest.raises(TypeError, match=r"float8_e4m3fn.*layer\.to\('bf16'\)\.merged\(\)"):
        layer.merged()
    assert_close(call(layer.to("bf16").merged(), X), call(layer, X), tolerance=0.01)


def test_an_update_that_16_bits_round_away_is_warned_of():
    layer = randomized(tm.nn.LoRA(tm.nn.Linear(5), 2), X).at["base"].apply(lambda b: b.to("bf16"))
    layer = layer.map(lambda b: b * 1e-4, "lora_b")
    with pytest.warns(UserWarning, match=r"bfloat16 rounds away 100%.*to\('float32'\)\.merged"):
        layer.merged()
    assert_close(call(layer.to("float32").merged(), X), call(layer, X), tolerance=1e-6)


def test_a_subclass_that_takes_other_inputs_is_merged():
    class OfRank(tm.nn.Linear):
        rank = 3

        def __call__(self, x):
            return super().__call__(x.transpose(range(self.rank)))

    layer = randomized(tm.nn.LoRA(OfRank(4), 2), X)
    assert_close(call(layer.merged(), X), call(layer, X))
    OfRank.rank = 4
    with pytest.warns(UserWarning, match="OfRank may change the outputs"):
        assert_close(layer.merged()(X[None]), layer(X[None]))


def test_a_subclass_is_merged_only_if_its_outputs_stay():
    class Scaled(tm.nn.Linear):
        def __call__(self, x):
            return super().__call__(x) * 2

    class Shifted(tm.nn.Linear):
        def __call__(self, x):
            return super().__call__(x) + 1

    scaled = randomized(tm.nn.LoRA(Scaled(4), 2), X)
    for layer in (scaled, scaled.map(lambda b: b * 0.01, "lora_b").to("bf16")):
        with pytest.raises(TypeError, match="LoRA into a Scaled would change the outputs"):
            layer.merged()
    model = randomized(tm.nn.Scan(tm.nn.LoRA(Shifted(4), 2), 2), X)
    assert_close(call(model.at["block"].apply(tm.nn.LoRA.merged), X), call(model, X))
    with pytest.warns(UserWarning, match="merge outside `jax.jit`"):
        jax.eval_shape(tm.nn.LoRA.merged, model.block)


def test_a_layer_that_was_kept_out_of_mixed_precision_stays_out_when_merged():
    head = tm.nn.LoRA(tm.nn.Linear(4), 2, dtype="float32")
    model = randomized(tm.nn.Sequential(head=head), X).setup_mixed_precision()
    assert_close(call(model.at["head"].apply(tm.nn.LoRA.merged), X), call(model, X))


def test_a_meta_model_is_adapted_and_merged():
    model = adapted(tm.nn.MultiHeadAttention(4, 2, device="meta").init(0, X)).init(0)
    assert model.query.lora_a == jax.ShapeDtypeStruct((4, 2), np.float32)
    assert model.query.merged().kernel == jax.ShapeDtypeStruct((4, 4), np.float32)


def test_bad_arguments():
    with pytest.raises(TypeError, match="adapts a Linear, not Conv"):
        tm.nn.LoRA(tm.nn.Conv(4, (3,)), 2)
    with pytest.raises(ValueError, match="positive integer for `rank`"):
        tm.nn.LoRA(tm.nn.Linear(4), 0)
    with pytest.raises(RuntimeError, match="not initialized"):
        tm.nn.LoRA(tm.nn.Linear(4), 2).merged()
