"""What a field may hold, and the one-place rule."""

import collections
import enum
import gc
import types
import weakref
from typing import Any

import jax
import numpy as np
import pytest
import treeo

import treemod as tm
from tests.core.zoo import Foreign, Gain, Holder, Lazy, Pair, Weights, X, paths, through_jit


class Static(tm.Module):
    value: Any = tm.static()


class Kindless(tm.Module):
    value: Any = tm.node()


class Tree(treeo.Tree):
    w: Any = treeo.node(kind=tm.Parameter)
    mean: Any = treeo.node(kind=tm.BatchStat)

    def __init__(self):
        self.w = self.mean = X
        self.rate = 0.5


def test_modules_in_any_nest_are_children_and_the_rest_stays_static():
    model = Holder(parts=[Gain(), abs, {"z": (Gain(), 3), 7: Gain(), "off": None}], rate=0.5)
    assert paths(model) == ["parts.0.gain", "parts.2.z.0.gain", "parts.2.7.gain"]
    assert len(jax.tree.leaves(model)) == 3
    parts = through_jit(model).parts
    assert (parts[1], parts[2]["z"][1], parts[2]["off"]) == (abs, 3, None)


def test_the_value_decides_and_not_the_annotation():
    class Model(tm.Module):
        a: int
        b: Gain

    assert paths(Model(Gain(), 3)) == ["a.gain"]


@pytest.mark.parametrize("cls", [Static, Holder])
@pytest.mark.parametrize(
    "value",
    [X, np.ones(2), (1, X), {"a": [X]}, jax.ShapeDtypeStruct((2,), "float32"), tm.Initializer(abs)],
    ids=["jax", "numpy", "tuple", "nest", "shape", "initializer"],
)
def test_an_array_needs_a_declaration(cls, value):
    with pytest.raises(TypeError, match=rf"{cls.__name__}\.value holds an") as raised:
        cls(value=value)
    assert "value: jax.Array = tm.Parameter.node()" in str(raised.value)


@pytest.mark.parametrize("value", [Foreign(X), jax.tree_util.Partial(max, X)])
def test_so_does_an_array_in_a_foreign_pytree(value):
    with pytest.raises(TypeError, match=r"Holder\.value holds an array"):
        Holder(value=value)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: [m], lambda m: Pair(m, m.copy())])
def test_modules_may_not_be_static_or_have_a_kind(wrap):
    with pytest.raises(TypeError, match=r"Static\.value is static but holds a module"):
        Static(wrap(Gain()))
    with pytest.raises(TypeError, match=r"Weights\.value is declared Parameter but holds a module"):
        Weights(wrap(Gain()))
    assert paths(Kindless(wrap(Gain())))


def test_a_field_with_a_kind_refuses_a_setting():
    with pytest.raises(TypeError, match=r"tm\.Initializer\(f\)"):
        Weights(jax.nn.initializers.zeros)
    with pytest.raises(TypeError, match="holds arrays, not 'zeros'"):
        Weights("zeros")
    with pytest.raises(TypeError, match="only takes numbers"):
        Weights(np.array(["a"]))


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: [a], Foreign, lambda a: Pair(a, a)])
def test_a_numpy_array_is_copied(wrap):
    array = np.ones(2)
    model = Weights(wrap(array))
    array[:] = 5
    leaf = jax.tree.leaves(model)[0]
    assert isinstance(leaf, jax.Array) and leaf.tolist() == [1, 1]


@pytest.mark.parametrize("value", [{1}, bytearray(1), [types.SimpleNamespace()], Foreign(1)])
def test_an_unhashable_setting_needs_wrapping(value):
    with pytest.raises(TypeError, match=r"Holder\.value is static.*tm\.Hashable"):
        Holder(value=value)
    assert through_jit(Holder(value=tm.Hashable(value))).value.value is value


@pytest.mark.parametrize("value", [(Gain() for _ in "ab"), map(abs, [1]), iter([1])])
def test_an_iterator_is_refused(value):
    with pytest.raises(TypeError, match="reading would use up"):
        Holder(value=value)


def test_slices_are_settings_in_every_python():
    assert Holder(part=slice(1, 3)).part == slice(1, 3)


@pytest.mark.parametrize(
    "key", ["a.b", "", 1.5, (1, 2), True, None, enum.Enum("Mode", {"a": "a"}, type=str).a]
)
def test_keys_that_lead_to_arrays_must_fit_a_path(key):
    with pytest.raises(ValueError, match="ints or dot-free"):
        Holder(parts={key: Gain()})
    assert Holder(parts={key: 1, "x": Gain()}).parts[key] == 1


def test_keys_must_differ_as_text():
    with pytest.raises(ValueError, match="both read '1'"):
        Weights({1: X, "1": X})


@pytest.mark.parametrize("cls", [collections.OrderedDict, types.MappingProxyType])
def test_other_dicts_are_taken(cls):
    assert paths(Holder(parts=cls({"z": Gain(), "a": Gain()}))) == ["parts.z.gain", "parts.a.gain"]


def test_foreign_pytrees_keep_their_type_and_take_the_kind():
    model = through_jit(Weights(Foreign({"b": X, "a": X})))
    assert type(model.value) is Foreign and type(model.value.inner) is dict
    assert paths(model.parameters()) == ["value.inner.a", "value.inner.b"]
    assert model.at["value.inner.b"].set(X + 1).value.inner["b"][0] == 2


def test_a_callable_pytree_is_seen_in_a_declared_field():
    model = Weights(jax.tree_util.Partial(jax.numpy.add, X))
    assert len(jax.tree.leaves(model.parameters())) == 1


def test_modules_in_a_foreign_pytree_need_a_declaration():
    with pytest.raises(TypeError, match=r"value: Any = tm\.node\(\)"):
        Holder(value=Foreign(Gain()))
    model = Kindless(Foreign(Gain())).eval()
    assert paths(model.parameters()) == ["value.inner.gain"]
    assert not model.value.inner.training
    with pytest.raises(TypeError, match="refers to a module"):
        Kindless(Foreign(X, label=Gain()))


def test_a_treeo_tree_is_a_child_with_kinds():
    model = through_jit(Holder(tree=Tree(), more=[Tree(), abs]).init(0))
    assert paths(model.parameters()) == ["tree.w", "more.0.w"]
    assert tm.diff(model, model.copy()) == []
    assert paths(model.filter(Tree).batch_stats("tree")) == ["tree.mean"]
    assert paths(model.freeze("tree.w").trainable_parameters()) == ["more.0.w"]
    merged = model.merge({"tree.w": X + 1})
    assert (merged.tree.w[0], merged.tree.rate, model.tree.w[0]) == (2, 0.5, 1)


class Grows(tm.Module):
    def __call__(self, x):
        def step():
            if self.initializing():
                self.child = Gain()

        step()


class Seeds(tm.Module):
    def rng_init(self):
        self.child = Gain()


@pytest.mark.parametrize(
    "make",
    [
        Gain,
        Lazy,
        Grows,
        Seeds,
        Tree,
        lambda: Weights(tm.Initializer(abs)),
        lambda: Holder(deep=[Lazy()]),
        lambda: Gain().to("meta"),
    ],
)
def test_weights_may_sit_in_only_one_place(make):
    layer = make()
    with pytest.raises(ValueError, match=r"at 'a' and at 'b\.c\.0'") as raised:
        Holder(a=layer, b=Holder(c=[layer]))
    assert all(fix in str(raised.value) for fix in (".copy()", "call it twice", "Tied"))


def test_copies_recipes_and_weightless_modules_may_be_repeated():
    layer, plain, recipe = Gain(), Holder(rate=1), tm.Initializer(tm.initializers.normal(), 2)
    model = Holder(a=layer, b=layer.copy(), c=[plain, plain], d=Weights([recipe, recipe])).init(0)
    assert paths(model) == ["a.gain", "b.gain", "d.value.0", "d.value.1"]
    assert model.d.value[0].tolist() != model.d.value[1].tolist()


def test_cycles_are_refused():
    class Loop(tm.Module):
        def __init__(self, wrap):
            self.me = wrap(self)

    for wrap in (lambda m: m, lambda m: [{"a": m}], lambda m: Holder(parent=m)):
        with pytest.raises(ValueError, match="That is a cycle"):
            Loop(wrap)
    endless = []
    endless += [endless, endless]
    with pytest.raises(ValueError, match="contains itself"):
        Holder(items=endless)


@pytest.mark.parametrize(
    "declared", [{"dtype": "bfloat16"}, {"device": "cpu:1"}, {"device": "meta"}]
)
@pytest.mark.parametrize("build", [Gain, Lazy, lambda: Gain().init(0)])
def test_one_layer_in_two_parents_that_cast_or_place_it(build, declared):
    def parents(layer, other):
        return Holder(x=layer, **declared), Holder(y=Holder(z=other(layer), **declared), **declared)

    a, b = parents(build(), lambda layer: layer)  # the layer itself is gone by now
    for both in (lambda: Holder(a=a, b=b), lambda: Holder(a=a, b=None).replace(b=b)):
        with pytest.raises(ValueError, match=r"holds the same \w+ at 'a\.x' and at 'b\.y\.z'"):
            both()
    layer = build()
    with pytest.raises(ValueError, match=r"at 'a' and at 'b\.x'.*layer\.copy\(\)"):
        Holder(a=layer, b=Holder(x=layer, **declared))
    a, b = parents(layer, tm.Module.copy)
    assert list(Holder(a=a, b=b).at[type(layer)].get()) == ["a.x", "b.y.z"]


def test_a_parent_that_casts_a_layer_does_not_keep_the_original():
    layer = Gain().init(0)
    original, parent = weakref.ref(layer), Holder(x=layer, dtype="bfloat16")
    del layer
    gc.collect()
    assert original() is None and parent.x.gain.dtype == "bfloat16"


def test_one_layer_in_two_parents_that_init_makes():
    class Late(tm.Module):
        def rng_init(self):
            layer = Gain()
            self.a, self.b = (Holder(x=layer, dtype="bfloat16") for _ in range(2))

    with pytest.raises(ValueError, match=r"same Gain at 'a\.x' and at 'b\.x'"):
        Late().init(0)
