"""Filter, merge, map, copy, and the listings by path."""

import copy
from typing import Any

import jax
import numpy as np
import pytest

import treemod as tm
from tests.core.zoo import Gain, Holder, Layer, Lazy, Weights, X, filled, network, paths
from tests.trees import assert_same


class Everything(Layer):
    key: Any = tm.Rng.node(X)
    cache: Any = tm.Cache.node(X)
    loss: Any = tm.LossLog.node(X)
    plain: Any = tm.node(X)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("parameters", ["kernel", "bias"]),
        ("trainable_parameters", ["kernel"]),
        ("states", ["mean", "key", "cache"]),
        ("batch_stats", ["mean"]),
        ("rngs", ["key"]),
        ("caches", ["cache"]),
        ("logs", ["loss"]),
    ],
)
def test_named_filters_are_narrowed_by_selectors(method, expected):
    model = Holder(a=Everything(), b=Everything()).freeze("*.bias")
    assert paths(getattr(model, method)()) == [f"{m}.{leaf}" for m in "ab" for leaf in expected]
    assert paths(getattr(model, method)("b")) == [f"b.{leaf}" for leaf in expected]


def test_filter_leaves_nothing_and_keeps_none():
    kept = Layer(bias=None).filter(tm.Parameter)
    assert isinstance(kept.mean, tm.Nothing) and kept.bias is None
    assert len(jax.tree.leaves(kept)) == 1


def test_merging_filters_loses_nothing():
    model = Everything()
    assert paths(model.parameters().merge(model.states())) == [
        *("kernel", "bias", "mean", "key", "cache")
    ]
    assert_same(model.filter(tm.State).merge(model.filter(tm.not_(tm.State))), model)


def test_the_rightmost_leaf_wins_and_static_fields_stay():
    model = Holder(rate=1, layer=Layer()).eval().freeze("layer.bias")
    first = Holder(rate=2, layer=Layer(filled(7), filled(7)))
    second = Holder(rate=3, layer=Layer(bias=filled(8))).filter("**.bias")
    merged = model.merge(first, second)
    assert (merged.layer.kernel[0], merged.layer.bias[0], model.layer.bias[0]) == (7, 8, 2)
    assert jax.tree.structure(merged) == jax.tree.structure(model)


def test_merge_takes_dicts_by_path_and_copies_numpy_arrays():
    array = np.full(2, 7.0)
    merged = network().merge({"head.bias": array}, {"blocks": {0: {"norm.gain": filled(8)}}})
    array[:] = 0
    assert isinstance(merged.head.bias, jax.Array)
    assert (merged.head.bias[0], merged.blocks[0].norm.gain[0]) == (7, 8)


def test_merge_refuses_a_path_that_is_lacking():
    with pytest.raises(ValueError, match=r"no leaf at 'head\.bais'.*Did you mean 'head\.bias'"):
        network().merge({"head.bais": X})
    with pytest.raises(ValueError, match="no leaf at 'bias'"):
        Layer(bias=None).merge(Layer())
    with pytest.raises(ValueError, match=r"Call `init\(key, inputs\)` first"):
        Lazy().merge(Layer().parameters())
    for wrong in (None, X, [Layer()]):
        with pytest.raises(TypeError, match="takes modules, or dicts by path"):
            Layer().merge(wrong)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m, value: m.merge({"head.kernel": value}),
        lambda m, value: m.merge(Holder(head=Layer(value))),
        lambda m, value: m.at["head.kernel"].set(value),
        lambda m, value: m.at["head"].apply(lambda head: head.replace(kernel=value)),
    ],
)
@pytest.mark.parametrize("kind", ["initialized", "meta", "recipe"])
def test_an_array_of_another_shape_is_refused(edit, kind):
    kernel = tm.Initializer(abs, (512, 10)) if kind == "recipe" else filled(0, (512, 10))
    model = Holder(head=Layer(kernel))
    model = model.to("meta") if kind == "meta" else model
    with pytest.raises(ValueError, match=r"kernel' has shape \(512, 10\).*\(1000, 512\)"):
        edit(model, filled(0, (1000, 512)))
    assert edit(model, filled(1, (512, 10))).head.kernel.shape == (512, 10)


def test_masks_can_be_merged():
    model = Layer()
    mask = model.map(lambda _: False).merge(model.parameters().map(lambda _: True))
    assert jax.tree.leaves(mask) == [True, True, False, False]
    with pytest.raises(ValueError, match=r"shape \(2,\).*shape \(\)"):
        model.merge({"bias": 0.0})


def test_map_changes_only_the_selected_leaves():
    model = Layer().map(lambda x: x + 1, "kernel", tm.Buffer)
    assert [leaf[0] for leaf in jax.tree.leaves(model)] == [2, 2, 3, 5]
    assert jax.tree.leaves(Layer().parameters().map(len)) == [2, 2]


def test_map_refuses_a_selection_that_init_has_yet_to_make():
    model = Holder(lazy=Lazy(), recipe=Weights(tm.Initializer(abs)), gain=Gain())
    assert model.map(len).gain.gain == model.map(len, tm.Parameter).gain.gain == 2
    for path in ("lazy", "recipe"):
        with pytest.raises(ValueError, match=f"has yet to create '{path}"):
            model.map(len, path)


def test_filters_work_on_meta_and_uninitialized_models():
    meta = network().to("meta")
    assert paths(meta.batch_stats("head")) == ["head.mean"]
    assert tm.diff(meta.parameters().merge(meta), meta) == tm.diff(meta.copy(), meta) == []
    unmade = Holder(lazy=Lazy(), recipe=Weights(tm.Initializer(tm.initializers.ones, 2)))
    assert paths(unmade.parameters("lazy", "recipe").copy().init(0)) == ["recipe.value"]


@pytest.mark.parametrize("make_copy", [tm.Module.copy, copy.deepcopy])
def test_a_copy_survives_the_deletion_of_the_originals_buffers(make_copy):
    def build():
        leaves = [filled(1), jax.random.key(0), jax.numpy.asarray(1.0)]
        return Holder(token=token, a=Weights(leaves), b=Gain(device="cpu:1"))

    token = tm.Hashable([])
    model = build()
    copied = make_copy(model)
    assert copied.a is not model.a and tm.diff(copied, model) == []
    assert [x.committed for x in jax.tree.leaves(copied)] == [False, False, False, True]
    assert copied.b.gain.unsafe_buffer_pointer() != model.b.gain.unsafe_buffer_pointer()
    for leaf in jax.tree.leaves(model):
        leaf.delete()
    assert_same(copied, build())


def test_a_shallow_copy_shares_buffers_and_not_modules():
    model = network()
    shallow = copy.copy(model)
    assert shallow.head is not model.head and shallow.head.bias is model.head.bias
    assert jax.tree.structure(shallow) == jax.tree.structure(model)


def test_train_and_eval_reach_every_module_and_change_no_other():
    model = network()
    assert not any(m.training for m in model.eval().named_modules().values())
    assert all(m.training for m in model.named_modules().values())
    assert_same(model.eval().train(), model)


def test_listings_are_in_definition_order():
    model = Holder(z=Gain(), a={"y": Gain(), "b": [Gain()]})
    assert list(model.named_modules()) == ["", "z", "a.y", "a.b.0"]
    assert model.named_modules()["a.y"] is model.a["y"]
    assert paths(model) == ["z.gain", "a.y.gain", "a.b.0.gain"]
