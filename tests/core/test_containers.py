"""Modules and their lists and dicts are read-only, and keep their meaning and order."""

import copy
import json
import operator
import pickle

import jax
import numpy as np
import pytest

import treemod as tm
from tests.core.zoo import Gain, Holder, Pair, Weights, X, filled, paths, through_jit

CHANGES = {
    "assign": lambda m: setattr(m, "rate", 2),
    "assign new": lambda m: setattr(m, "other", 2),
    "assign flag": lambda m: setattr(m, "training", False),
    "assign name": lambda m: setattr(m, "name", "other"),
    "assign in child": lambda m: setattr(m.head, "gain", X),
    "delete": lambda m: delattr(m, "head"),
    "append": lambda m: m.sizes.append(3),
    "sort": lambda m: m.sizes.sort(),
    "+=": lambda m: operator.iadd(m.sizes, [3]),
    "slice": lambda m: operator.setitem(m.sizes, slice(None), []),
    "pop a child": lambda m: m.layers.pop(),
    "set item": lambda m: operator.setitem(m.options, "b", 1),
    "delete item": lambda m: operator.delitem(m.options, "a"),
    "|=": lambda m: operator.ior(m.options, {"b": 1}),
    "nested": lambda m: m.options["a"][0].clear(),
}
ROUTES = {
    "built": lambda m: m,
    "jit": through_jit,
    "pickled": lambda m: pickle.loads(pickle.dumps(m)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_nothing_can_be_changed(route):
    def build():
        return Holder(rate=1, head=Gain(), sizes=[2, 1], layers=[Gain()], options={"a": ([1],)})

    model = route(build())
    for change in CHANGES.values():
        with pytest.raises(tm.MutabilityError):
            change(model)
    assert tm.diff(model, build()) == []


def test_the_callers_list_is_not_shared():
    sizes = [1]
    model = Holder(sizes=sizes)
    sizes.append(2)
    assert model.sizes == [1]


def test_lists_and_dicts_keep_their_meaning():
    model = through_jit(Holder(index=[2, 0], options={"z": 1, "a": 2}))
    assert np.arange(9).reshape(3, 3)[model.index].tolist() == [[6, 7, 8], [0, 1, 2]]
    assert json.dumps([model.index, model.options]) == '[[2, 0], {"z": 1, "a": 2}]'
    for changed in (model.index.copy(), model.index[:], operator.add(model.index, [])):
        changed.append(1)
    assert dict(**model.options) | {"b": 3} == {"z": 1, "a": 2, "b": 3}
    assert Holder(index=model.index).index == [2, 0]


@pytest.mark.parametrize("wrap", [lambda v: v, lambda v: filled(v, ())], ids=["static", "arrays"])
def test_a_dict_keeps_its_order_under_jit(wrap):
    values = {"z": wrap(1), "a": wrap(5)}
    model = Holder(value=values) if isinstance(values["z"], int) else Weights(values)

    def fold(model):
        total = 0
        for value in model.value.values():
            total = 2 * total + value
        return total

    assert fold(model) == jax.jit(fold)(model) == 7


def test_a_named_tuple_with_static_items_is_still_that_named_tuple():
    model = through_jit(Holder(pair=Pair(Gain(), 3)))
    pair = model.pair
    assert paths(model) == ["pair.first.gain"]
    assert isinstance(pair, Pair) and pair.count == 3 and pair.swapped().first == 3
    assert type(pair._replace(count=4)) is Pair
    assert jax.tree.structure(Holder(pair=pair)) == jax.tree.structure(model)
    assert model.at["pair.count"].set(4).pair.count == 4
    assert pickle.loads(pickle.dumps(pair)).count == 3
