"""Nothing in a field may hide weights, and ordinary functions raise no alarm."""

import dataclasses
import enum
import functools
import logging
import types
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest

import treemod as tm
from tests.core.zoo import Config, Gain, Holder, Weights, X

layer = Gain()


class Plain:
    def __init__(self, value):
        self.value = value

    def method(self, x):
        return x


class Slotted:
    __slots__ = ("__hidden", "empty")

    def __init__(self, value):
        self.__hidden = value


class SlottedChild(Slotted):
    __slots__ = ()


def with_keyword_default(m):
    def f(x, *, m=m):
        return m(x)

    return f


HIDING = {
    "closure": lambda m: lambda x: m(x),
    "nested closure": lambda m: (lambda f: lambda x: f(x))(lambda x: m(x)),
    "default": lambda m: lambda x, m=m: m(x),
    "keyword default": with_keyword_default,
    "bound method": lambda m: m.__call__,
    "partial": functools.partial,
    "partial argument": lambda m: functools.partial(print, m),
    "partial keyword": lambda m: functools.partial(print, file=[m]),
    "jit": jax.jit,
    "vmap": jax.vmap,
    "grad": jax.grad,
    "checkpoint": jax.checkpoint,
    "custom_vjp": jax.custom_vjp,
    "jit of vmap": lambda m: jax.jit(jax.vmap(m.__call__)),
    "Partial": jax.tree_util.Partial,
    "lru_cache": lambda m: functools.lru_cache(lambda x: m(x)),
    "in a list": lambda m: [1, {"f": m.__call__}],
    "beside a child": lambda m: [Gain(), m.__call__],
    "dict key": lambda m: {m: 1},
    "frozenset": lambda m: frozenset([m]),
    "dict values": lambda m: {"a": m}.values(),
    "config": lambda m: Config(Config(m)),
    "object": Plain,
    "nested objects": lambda m: Plain(Plain([m])),
    "method of an object": lambda m: Plain(m).method,
    "slots": SlottedChild,
    "namespace": lambda m: tm.Hashable(types.SimpleNamespace(m=m)),
    "weak reference": weakref.ref,
    "global": lambda _: lambda x: layer(x),
    "global, further in": lambda _: lambda xs: (layer(x) for x in xs),
}


@pytest.mark.parametrize("hide", HIDING.values(), ids=HIDING)
def test_a_hidden_module_is_refused(hide):
    module = Gain()
    with pytest.raises(TypeError, match=r"Holder\.f holds a .* refers to a module \(Gain\)"):
        Holder(f=hide(module))
    with pytest.raises(TypeError, match="refers to a module"):
        Holder(f=None).replace(f=hide(module))


def test_a_declared_field_cannot_hide_one_either():
    with pytest.raises(TypeError, match="refers to a module"):
        Weights(jax.tree_util.Partial(Gain()))


@pytest.mark.parametrize("hide", [lambda m: lambda x: m.dense(x), lambda m: [m.step], jax.jit])
def test_self_may_not_be_hidden(hide):
    class Model(tm.Module):
        def __init__(self):
            self.dense = Gain()
            self.f = hide(self)

        def __call__(self, x): ...

        def step(self, x): ...

    with pytest.raises(TypeError, match=r"refers to a module .*self\.layer\.method"):
        Model()


def recursive():
    def f(n):
        return f(n - 1) if n else later

    value = Holder(f=f)
    later = 1
    return value.f


def logged():
    logger = logging.Logger("quiet")
    logger.addFilter(lambda record, seen=layer: True)
    return lambda x: logger.info(x)


@dataclasses.dataclass(frozen=True)
class Hostile:
    def __getattr__(self, name):
        raise RuntimeError(name)


ORDINARY = {
    "relu": lambda: jax.nn.relu,
    "ufunc": lambda: jnp.add,
    "partial": lambda: functools.partial(jax.nn.gelu, approximate=False),
    "jit": lambda: jax.jit(jax.vmap(jnp.sin)),
    "module class": lambda: Gain,
    "factory": lambda: functools.partial(tm.nn.Linear, 3),
    "builds a module": lambda: lambda: Gain(),
    "attribute named as a global module": lambda: lambda config: config.layer,
    "closure over an array": lambda: jax.nn.initializers.constant(X),
    "optimizer": lambda: optax.adamw(optax.cosine_decay_schedule(0.1, 10)),
    "config": Config,
    "enum": lambda: enum.Enum("Mode", "a b").a,
    "mesh": lambda: jax.sharding.Mesh(jax.devices(), ("x",)),
    "recursive": recursive,
    "logger": logged,
    "raises on lookup": Hostile,
}


@pytest.mark.parametrize("make", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_values_are_kept(make):
    value = make()
    kept = Holder(f=value).f
    assert kept is value or kept == value or repr(kept) == repr(value)
