"""Kinds, which say what a leaf is for, and the functions that declare fields."""

import dataclasses
from types import MappingProxyType, NoneType
from typing import Any

from treemod.core import vocabulary

_NO_DEFAULT: Any = dataclasses.MISSING


def _declare(default: Any, kw_only: Any, replaceable: bool = False, **options: Any) -> Any:
    declared = vocabulary.field(default, **options)
    declared.kw_only = kw_only
    declared.metadata = MappingProxyType({**declared.metadata, "replaceable": replaceable})
    return declared


def node(
    default: Any = _NO_DEFAULT,
    *,
    kind: type = NoneType,
    default_factory: Any = _NO_DEFAULT,
    init: bool = True,
    repr: bool = True,
    kw_only: bool = _NO_DEFAULT,
) -> Any:
    """Declare a field whose arrays JAX sees, with no kind unless one is given.

    The other arguments are those of `dataclasses.field`. A field that is left unset
    (`init=False` and no default) keeps its module uninitialized until `init` fills it.
    """
    if not isinstance(kind, type):
        raise TypeError(f"A kind is a class, such as tm.Parameter, not {kind!r}.")
    return _declare(
        default,
        kw_only,
        node=True,
        kind=kind,
        default_factory=default_factory,
        init=init,
        repr=repr,
    )


def static(
    default: Any = _NO_DEFAULT,
    *,
    default_factory: Any = _NO_DEFAULT,
    init: bool = True,
    repr: bool = True,
    kw_only: bool = _NO_DEFAULT,
    replaceable: bool = False,
) -> Any:
    """Declare a field that is part of the treedef, so that changing it recompiles.

    `replaceable=True` says that no child was built from the value, so `replace` may change it.
    The other arguments are those of `dataclasses.field`.
    """
    return _declare(
        default,
        kw_only,
        replaceable,
        node=False,
        default_factory=default_factory,
        init=init,
        repr=repr,
    )


class TreePart(vocabulary.KindMixin):
    """The root of all kinds. Subclass a kind to make your own."""

    @classmethod
    def node(  # pyright: ignore[reportIncompatibleMethodOverride]
        cls,
        default: Any = _NO_DEFAULT,
        *,
        default_factory: Any = _NO_DEFAULT,
        init: bool = True,
        repr: bool = True,
        kw_only: bool = _NO_DEFAULT,
    ) -> Any:
        """Declare a field whose leaves have this kind. The arguments are those of `tm.node`."""
        return node(
            default,
            kind=cls,
            default_factory=default_factory,
            init=init,
            repr=repr,
            kw_only=kw_only,
        )


class Parameter(TreePart):
    """A weight that training changes."""


class Buffer(TreePart):
    """A constant array, never trained."""


class State(TreePart):
    """An array that a module may update inside `apply`."""


class Rng(State):
    """A random key, reseeded by `apply(rng=...)`."""


class OptState(State):
    """An optimizer's state. Casts leave it alone."""


class MetricState(State):
    """A metric's running totals. Casts leave it alone."""


class ModelState(State):
    """State that the model's outputs depend on."""


class BatchStat(ModelState):
    """A running statistic. Casts leave it alone, and it stands still when frozen."""


class Cache(ModelState):
    """Results kept between calls, such as attention's keys and values."""


class Log(TreePart):
    """A value reported by one `apply`, which zeroes it on entry."""


class LossLog(Log):
    """An auxiliary loss."""


class MetricLog(Log):
    """A measurement."""


def is_kind(kind: type | None, parents: type | tuple[type, ...]) -> bool:
    """Whether a leaf's kind, which may be absent, is one of `parents` or beneath one."""
    return kind is not None and issubclass(kind, parents)
