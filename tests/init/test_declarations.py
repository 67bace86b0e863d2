"""What was declared before `init` reaches whatever it creates, and JAX's debug modes work."""

import functools
import pickle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.trees import assert_close, assert_same, values
from treemod.nn import BatchNorm, Dropout, Linear, LoRA, Remat, Scan, Sequential

X = np.arange(8, dtype=np.float32).reshape(2, 4)


def child():
    return Sequential(Linear(4, features_in=4), BatchNorm(features_in=4))


class MadeInCall(tm.Module):
    child: Any = tm.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.child = child()
        return self.child(x)


class MadeInRngInit(tm.Module):
    child: Any = tm.node(init=False)

    def rng_init(self):
        self.child = child().init(tm.next_key())

    def __call__(self, x):
        return self.child(x)


class MadeByAnInitializer(tm.Module):
    child: Any = tm.node(tm.Initializer(lambda key: child().init(key)))

    def __call__(self, x):
        return self.child(x)


def trainable(model):
    return list(model.trainable_parameters().state_dict())


@pytest.fixture(params=[MadeInCall, MadeInRngInit, MadeByAnInitializer], scope="module")
def model(request):
    return Sequential(first=Linear(4), late=request.param())


@pytest.mark.parametrize(
    ("edit", "left"),
    [
        (lambda m: m.freeze(), []),
        (lambda m: m.freeze(tm.Parameter), []),
        (lambda m: m.freeze("late.child"), ["first.kernel", "first.bias"]),
        (lambda m: m.freeze(Linear), ["late.child.1.scale", "late.child.1.bias"]),
        (lambda m: m.freeze("**.bias", Linear), ["late.child.1.scale"]),
        (lambda m: m.freeze().unfreeze("**.kernel"), ["first.kernel", "late.child.0.kernel"]),
        (lambda m: m.freeze(tm.not_(BatchNorm)), ["late.child.1.scale", "late.child.1.bias"]),
        (lambda m: m.freeze(tm.not_("**.kernel")), ["first.kernel", "late.child.0.kernel"]),
        (lambda m: m.unfreeze("late").freeze("late"), ["first.kernel", "first.bias"]),
    ],
)
def test_freezing(model, edit, left):
    before, after = edit(model).init(0, X), edit(model.init(0, X))
    assert trainable(before) == left
    assert jax.tree.structure(before) == jax.tree.structure(after)


class HalfLazy(tm.Module):
    def __post_init__(self):
        self.head = Linear(4)

    def __call__(self, x):
        if self.initializing():
            self.body = Scan(MadeInCall(), 2)
        return self.head(self.body(x))


@pytest.mark.parametrize(
    ("edit", "left"),
    [
        (lambda m: m.unfreeze("head"), ["head.kernel", "head.bias"]),
        (lambda m: m.replace(head=Linear(3)), ["head.kernel", "head.bias"]),
        (lambda m: m.at["head"].apply(lambda h: LoRA(h, 2)), ["head.lora_a", "head.lora_b"]),
        (lambda m: m.unfreeze("**.kernel"), ["head.kernel", "body.block.child.0.kernel"]),
    ],
)
def test_a_lazy_child_stays_frozen_when_its_sibling_thaws(edit, left):
    frozen = pickle.loads(pickle.dumps(edit(HalfLazy().freeze())))
    assert trainable(frozen.init(0, X)) == left


def test_a_predicate_is_asked_once_about_each_leaf_and_not_before_it_has_a_value():
    class Scaled(MadeInRngInit):
        scale: jax.Array = tm.Parameter.node(default_factory=lambda: jnp.ones(4))

        def rng_init(self):
            self.child = Linear(4)

    def is_vector(info):
        return info.kind is tm.Parameter and info.value.ndim == 1

    model = Scaled().freeze(is_vector)
    assert trainable(model.init(0).init(0, X)) == ["child.kernel"]
    assert "block.scale" not in trainable(Scan(model, 2).init(0, X))


def test_an_initialized_model_keeps_no_selector():
    class Spare(tm.Module):
        def __call__(self, x):
            if self.initializing():
                self.used, self.spare = Linear(4), Linear(4)
            return self.used(x)

    before, after = Spare().freeze(Linear).init(0, X), Spare().init(0, X).freeze(Linear)
    assert tm.diff(before.spare, after.spare) == []


def test_a_freeze_inside_init_reaches_lazy_children_too():
    class Outer(tm.Module):
        def __call__(self, x):
            if self.initializing():
                self.inner = MadeInCall().freeze(tm.not_(BatchNorm))
            return self.inner(x)

    assert trainable(Outer().init(0, X)) == ["inner.child.1.scale", "inner.child.1.bias"]
    assert trainable(Outer().freeze(BatchNorm).init(0, X)) == []


def test_freezing_stays_with_a_lazy_module_through_later_edits():
    base = Sequential(body=MadeInCall(), head=MadeInCall()).freeze(tm.Parameter)
    head = [f"head.child.{leaf}" for leaf in ("0.kernel", "0.bias", "1.scale", "1.bias")]
    assert trainable(base.at["head"].set(MadeInCall()).init(0, X)) == head
    assert trainable(base.at["head"].apply(lambda h: h.unfreeze()).init(0, X)) == head
    assert trainable(base.at["head"].apply(lambda h: h.unfreeze("child")).init(0, X)) == head
    assert trainable(base.head.init(0, X)) == trainable(Scan(base, 2).init(0).init(0, X)) == []
    moved = Sequential(body=MadeInCall()).freeze("**.child").body
    assert trainable(Sequential(other=moved).init(0, X)) == []
    by_class = Remat(MadeInCall()).freeze(Remat).module
    assert trainable(by_class.init(0, X)) == []


def test_dtype_device_mode_and_precision(model):
    declared = model.to("cpu:1", "bf16").eval().setup_mixed_precision(True, "float16")
    late = declared.init(0, X).late.child
    assert (late[0].kernel.dtype, late[1].mean.dtype) == (jnp.bfloat16, jnp.float32)
    assert {leaf.device for leaf in jax.tree.leaves(late)} == {jax.devices()[1]}
    assert not late[1].training
    assert jax.eval_shape(late[0], X).dtype == jnp.float16


def test_meta(model):
    leaves = jax.tree.leaves(model.to("meta").init(0, X))
    assert set(map(type, leaves)) == {jax.ShapeDtypeStruct}


def test_a_layer_that_a_helper_makes_lazy_is_not_untied():
    def dense(module):
        if module.initializing():
            module.dense = Linear(4)
        return module.dense

    class Lazy(tm.Module):
        def __call__(self, x):
            return dense(self)(x)

    layer = Lazy()
    with pytest.raises(ValueError, match="the same Lazy at '0' and at '1'"):
        Sequential(layer, layer).init(0, X)


def test_copies_of_a_dropout_get_keys_of_their_own():
    drop = Dropout(0.5).init(0)
    for model in (
        Sequential(drop, drop.copy()).init(1),
        Sequential(Dropout(0.1), Dropout(0.1)).at[Dropout].set(drop),
    ):
        assert (values(model[0].key) != values(model[1].key)).any()


def test_rng_init_under_functools_wraps():
    class Model(tm.Module):
        w: jax.Array = tm.Parameter.node(default=0.0)

        @functools.wraps(tm.Module.rng_init)
        def rng_init(self):
            self.w = jnp.ones(())

    assert Model().init(0).w == 1


@pytest.mark.parametrize("mode", [jax.disable_jit, lambda: jax.debug_key_reuse(True)])
@pytest.mark.slow
def test_jaxs_debugging_modes_change_nothing(mode):
    def run():
        model = Sequential(Linear(4), Scan(Sequential(Linear(4), Dropout(0.5)), 2), Dropout(0.5))
        model = model.init(jax.random.key(0), X)
        return model.apply(X, rng=jax.random.key(1))[0], model.parameters(), model.apply(X)[0]

    with mode():
        got = run()
    assert_close(got, run())


def test_a_shape_that_a_model_has_many_times_gets_the_same_weights():
    def layers(count):
        return Sequential(*(Linear(7, features_in=3) for _ in range(count))).init(0)

    few, many = layers(2), layers(60)
    assert_same(list(few), list(layers(2)))
    assert_same(list(few), list(many)[:2])
    assert not any(leaf.committed for leaf in jax.tree.leaves(many))
    buffers = {leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(many)}
    assert len(buffers) == 120
    with jax.default_device(jax.devices()[1]):
        assert {leaf.device for leaf in jax.tree.leaves(layers(2))} == {jax.devices()[1]}
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        assert not any(leaf.committed for leaf in jax.tree.leaves(layers(2)))
