"""From Python 3.14 on, an annotation needs no quotes to name what is not defined yet."""

# ruff: noqa: F821

import dataclasses
import inspect
import pickle
import sys
import typing

import cloudpickle
import jax
import numpy as np
import pytest

import treemod as tm

if typing.TYPE_CHECKING:
    from dataclasses import InitVar
    from typing import ClassVar

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")

X = np.ones((2, 3), "float32")


@pytest.mark.parametrize("decorate", [lambda cls: cls, dataclasses.dataclass(slots=True)])
def test_in_fields(decorate):
    @decorate
    class Link(tm.Module):
        gain: Array = tm.Parameter.node(2.0)
        following: Link | None = None
        others: tuple[Link, ...] = ()
        extra: InitVar[Later] = 0
        version: ClassVar[Later] = 7

        def __post_init__(self, extra):
            object.__setattr__(self, "seen", extra)

    assert list(inspect.signature(Link).parameters)[:4] == ["gain", "following", "others", "extra"]
    chain = pickle.loads(cloudpickle.dumps(Link(1.0, Link(), extra=5)))
    assert (jax.tree.leaves(chain), chain.seen, chain.version) == ([1.0, 2.0], 5, 7)
    assert "following" in repr(chain)


def test_of_a_module_that_is_still_being_imported():
    class Net(tm.Module):
        gain: np.NotYet = tm.Parameter.node(2.0)

        def __call__(self, x: np.NotYet) -> np.NotYet:
            return self.gain * x

    assert Net().init(0, X)(X).sum() == 12 and "Net" in str(Net().tabulate(X))


def test_in_methods():
    class Net(tm.Module):
        def __init__(self, width: Width, rate: Rate = 0.0) -> None:
            self.rate, self.dense = rate, tm.nn.Linear(width)

        def __call__(self, x: Array) -> Array:
            return self.encode(x)

        @tm.forward
        def encode(self, x: Array) -> Array:
            return self.dense(x)

    model = Net(3).init(0, X)
    assert model.apply(X, rng=0)[0].shape == tm.nn.Scan(Net(3), 2).init(0, X)(X).shape == (2, 3)
    assert "Net" in str(model.tabulate(X)) and "Net" in repr(model)
    with pytest.raises(ValueError, match="Construct a new Net"):
        model.replace(rate=0.5)
