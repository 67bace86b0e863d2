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


def test_a_low_precision_base_keeps_its_dtype():
    layer = tm.nn.LoRA(randomized(tm.nn.Linear(4), X).to("bf16"), 2).init(0)
    y, merged = jax.eval_shape(lambda: (layer(X.astype(jnp.bfloat16)), layer.merged()))
    assert (layer.lora_a.dtype, y.dtype, merged.dtype) == (np.float32, jnp.bfloat16, jnp.bfloat16)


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
