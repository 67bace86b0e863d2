"""Freezing, by leaf and by module."""

import jax
import numpy as np
import optax
import pytest

import treemod as tm
from tests.core.zoo import Gain, Holder, Layer, Lazy, Weights, X, network, paths
from tests.run.models import Cell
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
    model = network().init(0).freeze(*selectors)
    assert frozen(model) == frozen(model.eval().train()) == expected
    assert_same(model.unfreeze(*selectors), network().init(0))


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


class TestInsideALoss:
    @pytest.mark.parametrize(
        ("selectors", "moved"),
        [([], []), (["kernel"], ["critic.bias"]), ([tm.nn.Linear], []), ([tm.Parameter], [])],
    )
    @pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
    def test_freeze_stops_gradients(self, selectors, moved, transform):
        model = tm.nn.Sequential(actor=tm.nn.Linear(2), critic=tm.nn.Linear(1)).init(0, X)
        loss = transform(lambda m: m.critic.freeze(*selectors)(m.actor(X)).sum())
        grads = tm.grad(loss)(model).state_dict()
        assert [path for path in grads if grads[path].any()] == [
            "actor.kernel",
            "actor.bias",
            *moved,
        ]
        np.testing.assert_allclose(grads["actor.bias"], model.critic.kernel[:, 0])

    def test_its_state_and_logs_still_reach_apply(self):
        def loss(model):
            (_, y), model = model.apply(call_method=lambda m: m.freeze(tm.Parameter)(h, X))
            return y.sum() + model.penalty, model

        h = np.ones(3, np.float32)
        grads, after = jax.jit(tm.grad(loss, has_aux=True))(Cell().init(0, (h, X)))
        assert not grads.dense.kernel.any() and after.calls == 1 and after.penalty > 0

    def test_arrays_that_are_put_in_later_pass_theirs(self):
        model = tm.nn.Linear(1).init(0, X)
        grads = tm.grad(lambda m: m.freeze().replace(bias=3 * m.bias)(X).sum())(model)
        assert (grads.bias, grads.kernel.any()) == (3, False)

    def test_maml_chooses_its_inner_weights_with_a_filter(self):
        def loss(model):
            return model(X).sum() ** 2

        def adapted_loss(model):
            head = model.parameters("head")
            grads = tm.grad(lambda head: loss(model.merge(head)))(head)
            return loss(model.merge(jax.tree.map(lambda w, g: w - 0.1 * g, head, grads)))

        def by_hand(body, head):
            def loss(head):
                return (X * body * head).sum() ** 2

            return loss(head - 0.1 * jax.grad(loss)(head))

        model = tm.nn.Sequential(body=Gain(), head=Gain()).init(0)
        grads = tm.grad(adapted_loss)(model)
        wanted = jax.grad(by_hand, (0, 1))(model.body.gain, model.head.gain)
        np.testing.assert_allclose((grads.body.gain, grads.head.gain), wanted, rtol=1e-5)


class TestBeforeInit:
    def test_it_reaches_a_child_that_a_function_makes(self):
        def dense_of(module):
            if module.initializing():
                module.dense = tm.nn.Linear(2)
            return module.dense

        class Head(tm.Module):
            def __call__(self, x):
                return dense_of(self)(x)

        model = tm.nn.Sequential(tm.nn.Linear(2), Head())
        assert trainable(model.freeze(tm.nn.Linear).init(0, X)) == []
        assert trainable(model.freeze("**.bias").init(0, X)) == ["0.kernel", "1.dense.kernel"]

    @pytest.mark.parametrize(
        "selector", ["**.bias", tm.not_("**.kernel"), lambda f: f.path.endswith("bias")]
    )
    def test_it_reaches_the_parts_of_an_initializers_dict(self, selector):
        parts = tm.Initializer(lambda key: {"kernel": X, "bias": X})
        model = Holder(a=Layer(), b=Weights([parts])).freeze(selector).init(0)
        assert trainable(model) == ["a.kernel", "b.value.0.kernel"]


class TestTies:
    @pytest.fixture
    def tied(self):
        return tm.nn.Tied(Holder(a=Layer(), b=Layer()), {"b.kernel": "a.kernel"}).init(0)

    @pytest.mark.parametrize(
        "edit",
        [
            lambda m: m.freeze("module.b"),
            lambda m: m.freeze(tm.not_("module.a")),
            lambda m: m.freeze().unfreeze("module.b"),
            lambda m: m.freeze().unfreeze("module.a"),
            lambda m: tm.grad(lambda m: 0.0)(m.at["module.b"].apply(tm.Module.freeze)),
        ],
    )
    def test_one_side_alone_is_refused(self, tied, edit):
        with pytest.raises(ValueError, match=r"'module.b.kernel' is tied to 'module.a.kernel'"):
            edit(tied)

    @pytest.mark.parametrize("selectors", [["module.b.kernel", "module.a.kernel"], ["**.a.kernel"]])
    def test_both_or_the_source_freezes_the_weight(self, tied, selectors):
        assert trainable(tied.freeze(*selectors)) == ["module.a.bias", "module.b.bias"]
