"""`replace` and `at`."""

from typing import Any, ClassVar

import jax
import numpy as np
import pytest

import treemod as tm
from tests.core.zoo import Gain, Holder, Layer, Lazy, Weights, X, filled, network, paths
from tests.trees import assert_same


class Block(tm.Module):
    version: ClassVar[Any] = None
    width: int = 2
    rate: float = tm.static(0.1, replaceable=True)
    extra = None

    def __post_init__(self):
        self.dense = Gain()
        self.label = "a"


def test_replace_changes_fields_in_a_new_module():
    model = Block()
    changed = model.replace(rate=0.5, label=["b"], extra=Gain(), dense=None, name="mine")
    assert (changed.rate, changed.label, changed.name) == (0.5, ["b"], "mine")
    assert paths(changed) == ["extra.gain"]
    assert (model.rate, model.name, paths(model)) == (0.1, "block", ["dense.gain"])
    with pytest.raises(tm.MutabilityError):
        changed.label.append("c")


def test_a_glob_reaches_a_placeholder_only_if_it_matches_nothing_else():
    model = Holder(a=Block(), b=Block()).at["a.extra"].set(1)
    assert (model.a.extra, model.b.extra) == (1, None)
    assert model.at["*.extra"].set(2).b.extra is None
    with pytest.raises(ValueError, match="matches no"):
        model.at["*.version"].set(2)


def test_replace_refuses_an_argument_that_children_were_built_from():
    class Narrow(Block):
        def __init__(self):
            super().__init__(width=1)

    for edit in (
        lambda: Block().replace(width=3),
        lambda: Narrow().replace(width=3),
        lambda: Holder(block=Block()).at["block.width"].set(3),
    ):
        with pytest.raises(ValueError, match=r"width: it is a constructor arg.*replaceable=True"):
            edit()
    assert Block().replace(width=2).width == 2
    assert Block().replace(dense=None).replace(width=3).width == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lable": 1}, "no field 'lable'. Did you mean 'label'"),
        ({"version": 1}, "no field 'version'"),
        ({"autocast": False}, "no field 'autocast'"),
        ({"training": False}, r"`model = model.train\(\)` or `model.eval\(\)`"),
        ({"dtype": "float16"}, r"Use `model = model.to\(dtype\)`"),
        ({"name": 3}, "name is a string"),
        ({"label": X}, "holds an array"),
        ({"label": {1}}, "must be hashable"),
    ],
)
def test_replace_keeps_the_rules(fields, message):
    with pytest.raises(TypeError, match=message):
        Block().replace(**fields)


def test_edits_keep_the_one_place_rule():
    model, layer = Block(), Gain()
    for edit in (
        lambda: model.replace(extra=model.dense),
        lambda: network().at[Gain].apply(lambda _: layer),
        lambda: network().at["blocks"].set([layer, layer]),
    ):
        with pytest.raises(ValueError, match="holds the same Gain"):
            edit()


def test_an_array_is_not_replaced_by_a_number_or_a_list():
    with pytest.raises(ValueError, match=r"'head\.bias' has shape \(2,\).*shape \(\)"):
        network().at["head.bias"].set(0.0)
    with pytest.raises(TypeError, match=r"jnp\.asarray"):
        Layer().replace(bias=[0.0, 0.0])
    assert Layer().replace(bias=None).bias is None
    assert isinstance(Layer().replace(bias=np.zeros(2)).bias, jax.Array)


def test_a_lazy_field_cannot_be_set_only_for_init_to_overwrite_it():
    for edit in (lambda: Lazy().replace(kernel=X), lambda: Lazy().at["kernel"].set(X)):
        with pytest.raises(ValueError, match="has yet to create 'kernel'"):
            edit()

    class Later(tm.Module):
        w: Any = tm.Parameter.node(init=False)

    assert Later().replace(w=X).init(0).initialized


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (Layer, ["blocks.0.attn", "blocks.1.attn", "head"]),
        (Holder, [""]),
        ("blocks", ["blocks"]),
        ("blocks.*", ["blocks.0", "blocks.1"]),
        (("head.bias", "blocks.1.norm"), ["blocks.1.norm", "head.bias"]),
        (tm.all_of("head", tm.Parameter), ["head.kernel", "head.bias"]),
        (tm.all_of("blocks.1", Layer), ["blocks.1.attn"]),
        (tm.not_("blocks.0"), ["blocks.1", "head"]),
        (tm.Cache, []),
    ],
)
def test_get_gives_the_outermost_matches_by_path(selector, expected):
    assert list(network().at[selector].get()) == expected


def test_set_copies_its_value_for_each_match():
    new = Gain(filled(5))
    model = network().at[Layer].set(new)
    gains = [model.head.gain, model.blocks[0].attn.gain, new.gain]
    assert [gain[0] for gain in gains] == [5, 5, 5]
    assert len({gain.unsafe_buffer_pointer() for gain in gains}) == 3


def test_set_keeps_the_order_of_a_dict():
    model = network().at["head"].set({"z": Gain(), 1: Gain(), "a": abs})
    assert list(model.head) == ["z", 1, "a"]


def test_an_edit_that_changes_nothing_keeps_the_treedef():
    model = Holder(parts=[abs, (Gain(), 1), {"z": Layer(), "a": None}])
    for selector in (Gain, Layer, tm.Parameter, "parts", "parts.0", "**"):
        assert_same(model.at[selector].apply(lambda part: part), model)


def test_modules_and_functions_can_swap_places():
    model = Holder(parts=[Gain(), abs]).at["parts.1"].set(Gain()).at["parts.0"].set(max)
    assert (paths(model), model.parts[0]) == (["parts.1.gain"], max)


def test_a_glob_passes_over_none_unless_it_can_mean_nothing_else():
    model = Holder(a=Layer(), b=Layer(bias=None))
    assert list(model.at["*.bias"].get()) == ["a.bias"]
    assert model.at["b.bias"].set(X).b.bias[0] == 1


def test_labels_can_be_set_in_a_tree_of_labels():
    labels = Holder(a=Gain(), b=Gain()).map(lambda _: "adam").at["b.gain"].set("sgd")
    assert jax.tree.leaves(labels) == ["adam", "sgd"]


def test_an_edit_must_change_something_and_leave_a_module():
    with pytest.raises(ValueError, match="Cache selects nothing in Holder"):
        network().at[tm.Cache].set(X)
    with pytest.raises(TypeError, match="selects the whole Holder"):
        network().at["**"].set(X)
    with pytest.raises(TypeError, match="not iterable"):
        list(network().at)


def test_a_later_init_fills_only_what_is_new():
    recipe = tm.Initializer(tm.initializers.normal(), 2)
    model = tm.nn.Sequential(Gain(recipe), Gain(recipe)).init(0)
    edited = model.at["1"].set(Lazy())
    assert not edited.initialized
    done = edited.init(1, X)
    assert done.initialized and paths(done) == ["0.gain", "1.kernel", "1.bias"]
    assert_same(done[0], model[0])


def test_surgery_on_a_meta_model_allocates_nothing():
    huge = Weights(tm.Initializer(tm.initializers.zeros, (10**6, 10**6)))
    model = Holder(a=huge, b=Gain(), device="meta").init(0).at["b"].set(huge).init(1)
    assert [type(leaf) for leaf in jax.tree.leaves(model)] == [jax.ShapeDtypeStruct] * 2
    assert model.b.value.shape == (10**6, 10**6)


def training(model):
    return [path for path, module in model.named_modules().items() if module.training]


def dropout():
    return tm.nn.Dropout(0.5)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.at["body"].apply(lambda body: tm.nn.Sequential(body, dropout())),
        lambda model: model.at[""].apply(lambda whole: tm.nn.Sequential(whole, dropout())),
        lambda model: model.at["last"].set(dropout()),
        lambda model: model.replace(last=tm.nn.Scan(tm.nn.Remat(dropout()), 2)),
        lambda model: model.at["body.block"].apply(lambda b: tm.nn.Sequential(dropout(), b)),
    ],
)
def test_a_new_module_in_an_eval_model_is_eval(edit):
    model = tm.nn.Sequential(body=tm.nn.Scan(tm.nn.Linear(2), 2), last=abs).init(0, X)
    model = model.replace(last=tm.nn.Dropout(0.0)).init(0)
    edited = edit(model.eval()).init(1, X)
    assert training(edited) == []
    np.testing.assert_allclose(edited(X), model(X), rtol=1e-6)
    assert_same(edited.train(), edit(model).init(1, X))


def test_what_stays_in_training_in_an_eval_model():
    model = Holder(parts=[Gain()], drop=dropout()).eval()
    assert training(model.replace(parts=[dropout(), {"a": dropout().init(0)}])) == ["parts.1.a"]
    chosen = model.train("drop")
    assert training(chosen.at["drop"].apply(lambda drop: drop.replace(rate=0.1))) == ["drop"]
    assert training(chosen.at["drop"].apply(tm.nn.Remat)) == ["drop.module"]
    assert training(model.at["drop"].set(model.drop.train())) == ["drop"]
    assert training(model.at["drop"].set(dropout())) == []
    assert training(Holder(a=model, b=dropout())) == ["", "b"]
    layer = Gain()
    with pytest.raises(ValueError, match="holds the same Gain"):
        model.replace(parts=layer, drop=layer)
