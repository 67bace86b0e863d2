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


def got(self, *args, **kwargs):
    self.calls.append((*args, *kwargs.values()))
    return self


@pytest.mark.parametrize(
    ("to", "both", "device_only"),
    [
        (lambda s, device=None, dtype=None: got(s, device, dtype), [("D", "T")], [("D", None)]),
        (lambda s, dtype, device: got(s, device, dtype), [("D", "T")], [("D", None)]),
        (lambda s, dev, dt: got(s, dev, dt), [("D", "T")], [("D", None)]),
        (lambda s, *, device, dtype=None: got(s, device, dtype), [("D", "T")], [("D", None)]),
        (lambda s, device, /, dtype=None: got(s, device, dtype), [("D", "T")], [("D", None)]),
        (lambda s, device, wait=False: got(s, device, wait), [("D", False)], [("D", False)]),
        (lambda s, dtype: got(s, dtype), [("T",)], []),
        (lambda s, target: got(s, target), [("D",), ("T",)], [("D",)]),
        (lambda s, target, **kw: got(s, target, **kw), [("D",), ("T",)], [("D",)]),
        (lambda s, *args: got(s, *args), [("D",), ("T",)], [("D",)]),
        (got, [("D", "T")], [("D",)]),
        (lambda s, device: got(s, device) and None, [("D",)], [("D",)]),
    ],
)
def test_foreign_signatures(to, both, device_only):
    for targets, expected in ((("D", "T"), both), (("D",), device_only), ((), [])):
        foreign = type("Foreign", (), {"to": to, "calls": []})()
        assert tm.safe_to([foreign], *targets)[0] is foreign
        assert foreign.calls == expected


def test_a_foreign_error_is_not_swallowed():
    class Broken:
        def to(self, device):
            raise TypeError("out of order")

    with pytest.raises(TypeError, match="out of order"):
        tm.safe_to(Broken(), "cpu")
