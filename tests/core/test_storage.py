"""A module as JAX sees it: flattening, key paths, interned treedefs, and what is retained."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.core.zoo import Config, Gain, Holder, Layer, Lazy, Pair, Weights, X, network, paths
from treemod.core import spec


def structure(value):
    return jax.tree.structure(Holder(value=value))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda v: v,
        lambda v: (v,),
        lambda v: [Gain(), v],
        lambda v: {"a": v},
        lambda v: {v: "a"},
        lambda v: frozenset([v]),
        lambda v: Pair(v, 1),
        lambda v: functools.partial(max, v),
        lambda v: slice(v),
        Config,
    ],
)
def test_settings_are_told_apart_by_type_and_value(wrap):
    values = [1, 1.0, True, np.int32(1), np.float32(1), 0.0, -0.0, "1"]
    structures = [structure(wrap(value)) for value in values]
    for i, one in enumerate(structures):
        assert [one == other for other in structures] == [i == j for j in range(len(values))]
        assert one == structure(wrap(values[i]))


def test_containers_of_equal_items_are_told_apart():
    values = [[1, 2], (1, 2), Pair(1, 2), {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    structures = list(map(structure, values))
    assert [structures.index(each) for each in structures] == [0, 1, 2, 3, 4]
    assert structure(float("nan")) == structure(float("nan"))


def test_unflatten_runs_no_constructor_and_takes_any_leaf():
    runs = []

    class Checked(tm.Module):
        w: jax.Array = tm.Parameter.node()

        def __post_init__(self):
            runs.append(self.w.shape)

    model = Holder(parts=[Checked(X), abs])
    stacked = jax.eval_shape(jax.vmap(lambda _: model), jnp.arange(3))
    assert stacked.parts[0].w.shape == (3, 2)
    for leaf in (None, "label", 0, jax.P("x"), (1, 2), {"a": object()}):
        mapped = jax.tree.map(lambda _, leaf=leaf: leaf, model)
        assert mapped.parts[0].w == leaf
        assert "Checked" in repr(mapped.eval().freeze())
    assert runs == [(2,)]


def test_key_paths_are_attributes_and_agree_with_dotted_paths():
    model = Holder(a=[abs, Gain()], b={"z": Gain()}, c=Pair(Gain(), 1), d=(Gain(),))
    keys = [path for path, _ in jax.tree.leaves_with_path(model)]
    assert list(map(jax.tree_util.keystr, keys)) == [
        ".a[1].gain",
        ".b['z'].gain",
        ".c.first.gain",
        ".d[0].gain",
    ]
    labelled = jax.tree.map_with_path(
        lambda path, _: jax.tree_util.keystr(path, simple=True, separator="."), model
    )
    assert jax.tree.leaves(labelled) == paths(model)


def test_is_leaf_and_prefixes_stop_at_submodules():
    model = network()

    def is_layer(part):
        return isinstance(part, Layer | Gain)

    kinds = [type(part) for part in jax.tree.leaves(model, is_leaf=is_layer)]
    assert kinds == [Layer, Gain, Layer, Gain, Layer]
    axes = jax.tree.map(lambda m: 0 if type(m) is Gain else None, model, is_leaf=is_layer)
    pick = jax.vmap(lambda m: m.blocks[1].norm.gain + m.head.bias, in_axes=(axes,))
    assert jax.eval_shape(pick, model).shape == (2, 2)


def test_an_uninitialized_model_has_no_leaves():
    assert jax.tree.leaves(Holder(a=Lazy(), b=Weights(tm.Initializer(abs)))) == []


def test_mismatch_errors_stay_short_and_show_the_flag():
    model = Holder(**{f"f{i}": "x" * 200 for i in range(100)}, child=Gain())
    with pytest.raises(ValueError, match="eval") as raised:
        jax.tree.map(max, model, model.eval())
    assert len(str(raised.value)) < 1500


class Token:
    pass


def test_a_failing_constructor_retains_nothing():
    held = []

    class Broken(tm.Module):
        def __init__(self, when):
            self.token, self.child = Token(), Gain()
            held.extend(map(weakref.ref, (self, self.token, self.child)))
            self.again = self.child
            if when == "early":
                raise ValueError

    for when in ("early", "when sealed"):
        with pytest.raises(ValueError):
            Broken(when)
    gc.collect()
    assert [ref() for ref in held] == [None] * 6


def test_dropped_modules_are_freed_without_the_collector():
    gc.collect()
    gc.disable()
    try:
        before, token = len(spec._interned), Token()
        alive = weakref.ref(token)
        for i in range(1000):
            model = Holder(value=i, parts=[Holder(token=token), {i: i}]).eval()
        assert len(spec._interned) > before
        del model, token
        assert alive() is None
        assert len(spec._interned) <= before
    finally:
        gc.enable()
