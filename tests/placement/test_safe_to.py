"""`safe_to` moves what can be moved, and passes the rest through."""

import collections

import jax
import numpy as np
import pytest

import treemod as tm

X = np.ones((2, 4), np.float32)
Pair = collections.namedtuple("Pair", "left right")


def test_a_nest_keeps_its_form_and_order():
    words = np.array(["a", "b"])
    layer = tm.nn.Linear(4).init(0, X)
    batch = {"z": [X, np.arange(2)], "a": Pair(layer, "text"), "words": words, "n": (3, None)}
    moved = tm.safe_to(batch, "cpu:1", "half")
    assert list(moved) == ["z", "a", "words", "n"]
    assert [(x.device.id, x.dtype) for x in [*moved["z"], moved["a"].left]] == [
        (1, "float16"),
        (1, "int32"),
        (1, "float16"),
    ]
    assert (moved["a"].right, moved["n"]) == ("text", (3, None))
    assert moved["words"] is words
    assert batch["z"][0] is X


def test_it_is_a_method_too_and_takes_what_a_module_reports():
    layer = tm.nn.Linear(4, device="cpu:2")
    assert layer.safe_to(X, layer.device).device == jax.devices()[2]
    assert tm.safe_to(X, "meta") == jax.ShapeDtypeStruct(X.shape, X.dtype)
    with pytest.raises(ValueError, match="no device 'cuda'"):
        tm.safe_to([X], "cuda")


@pytest.mark.parametrize("given", [{"device": "D", "dtype": "T"}, {"device": "D"}, {"dtype": "T"}])
def test_a_foreign_to_gets_the_keywords_that_were_given(given):
    class Foreign:
        def to(self, **keywords):
            return keywords

    assert tm.safe_to([Foreign()], **given) == [given]


def test_a_foreign_to_may_work_in_place():
    class Foreign:
        def to(self, device):
            self.device = device

    foreign = Foreign()
    assert tm.safe_to(foreign) is foreign and not hasattr(foreign, "device")
    assert tm.safe_to(foreign, "D") is foreign and foreign.device == "D"


def test_a_foreign_error_is_not_swallowed():
    class Broken:
        def to(self, device):
            raise TypeError("out of order")

    with pytest.raises(TypeError, match="out of order"):
        tm.safe_to(Broken(), "cpu")
