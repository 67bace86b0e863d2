"""Freezing, by leaf and by module."""

import jax
import numpy as np
import optax
import pytest

import treemod as tm
from tests.core.zoo import Gain, Holder, Layer, Lazy, Weights, X, network, paths
from tests.trees import assert_same


def trainable(model):
    return paths(model.trainable_parameters())


def frozen(model):
    return [path for path, module in model.named_modules().items() if module.frozen]


def test_freezing_is_by_leaf():
    model = Holder(a=Layer(), b=Layer()).freeze("**.bias")
    assert (trainable(model), frozen(model)) == (["a.kernel", "b.kernel"], [])
    assert trainable(model.a) == ["kernel"]
    assert trainable(model.freeze("a.kernel").unfreeze("b.bias")) == ["b.kernel", "b.bias"]


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        (["blocks.1"], ["blocks.1", "blocks.1.attn", "blocks.1.norm"]),
        ([Gain], ["blocks.0.norm", "blocks.1.norm"]),
        ([tm.not_("blocks")], ["head"]),
        ([tm.Parameter], []),
        ([], list(network().named_modules())),
    ],
)
def test_a_module_selected_whole_is_frozen(selectors, expected):
    model = network().freeze(*selectors)
    assert frozen(model) == frozen(model.eval().train()) == expected
    assert_same(model.unfreeze(*selectors), network())


def test_unfreezing_a_part_thaws_only_the_modules_above_it():
    model = Holder(a=Layer(), b=Layer()).freeze().unfreeze("b.bias")
    assert (trainable(model), frozen(model)) == (["b.bias"], ["a"])


def test_a_leaf_in_a_container_can_be_frozen():
    model = Weights({"a": X, "b": [X, X]})
    assert trainable(model.freeze("value.b.0")) == ["value.a", "value.b.1"]


@pytest.mark.parametrize("selector", ["**.bias", lambda f: f.name == "bias"])
def test_freezing_before_init_holds_after_it(selector):
    assert trainable(Lazy().freeze(selector).init(0, X)) == ["kernel"]


def test_freezing_by_a_value_that_does_not_exist_yet_is_refused():
    with pytest.raises(ValueError, match="has yet to create 'kernel', 'bias'"):
        Lazy().freeze(lambda f: f.value.ndim == 1)


def test_a_new_part_of_a_frozen_model_is_trainable():
    class Model(Gain):
        head: Gain = Gain()

    model = Holder(inner=Model(), other=Gain()).freeze().at["inner.head"].set(Gain())
    assert (trainable(model), frozen(model)) == (["inner.head.gain"], ["other"])


def test_a_frozen_backbone_and_a_buffer_never_move():
    class Head(Gain):
        table: jax.Array = tm.Buffer.node(X)

        def __call__(self, x):
            return x * self.gain * self.table[0] if x.ndim == 1 else jax.vmap(self)(x)

    x = jax.device_put(np.arange(4, dtype=np.float32).reshape(2, 2))
    backbone = tm.nn.Sequential(tm.nn.BatchNorm(), tm.nn.Dropout(0.5))
    start = tm.nn.Sequential(backbone=backbone, head=Head()).init(0, x).freeze("backbone")
    optimizer = tm.Optimizer(optax.adamw(0.1, weight_decay=0.1)).init(start)

    @jax.jit
    def step(model, optimizer):
        def loss(model):
            y, model = model.apply(x)
            return y.sum(), model

        grads, model = tm.grad(loss, has_aux=True)(model)
        return optimizer.update(grads, model)

    model, optimizer = step(start, optimizer)
    model, optimizer = step(model.eval().train(), optimizer)
    assert_same(model.filter(tm.not_("head.gain")), start.filter(tm.not_("head.gain")))
    assert (np.asarray(model.head.gain) < 2).all()
