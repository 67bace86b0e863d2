"""Copy a setting, so that a later change to the user's object reaches no module."""

import contextlib
import copy
import functools
import itertools
import types
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from treemod.core.containers import Container
from treemod.core.fingerprints import (
    MAX_ARRAY_BYTES,
    ORIGINALS,
    attributes_of,
    contents_of,
    is_plain_object,
    set_attribute,
)

_IMMUTABLE = (tuple, functools.partial, types.MethodType, slice)  # but their parts may change
_READ_ONLY = (Container, frozenset, types.MappingProxyType)

# By their contents, so that the many layers that are given one config share one copy of it.
_copies: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def own_copy(setting: Any) -> Any:
    """A copy of all that a setting is compared by. One that cannot change is given as it is."""
    opened: dict[int, list[Any]] = {}
    contents = contents_of(setting, opened=opened)
    if (made := _copies.get(contents)) is not None and contents_of(made) == contents:
        return made
    parts = [setting, *itertools.chain(*opened.values())]
    own = {id(x): x for x in parts if _is_copied(x, id(x) in opened)}
    if id(setting) not in own or not any(map(_can_change, own.values())):
        return setting
    made = _copied(setting, own, parts)
    if contents_of(made) != contents:
        raise ValueError("its copy holds something else")
    with contextlib.suppress(TypeError):  # not every object has weak references
        _copies[contents] = made
    return made


def _is_copied(value: Any, is_opened: bool) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes <= MAX_ARRAY_BYTES and not value.dtype.hasobject
    return is_opened and not isinstance(value, _READ_ONLY)


def _can_change(value: Any) -> bool:
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return not is_frozen and not isinstance(value, _IMMUTABLE)


def _copied(setting: Any, own: dict[int, Any], parts: list[Any]) -> Any:
    """`copy.deepcopy` of the objects in `own` alone, without the copying methods of plain ones."""
    plain = [value for value in own.values() if is_plain_object(value)]
    cached = [part for value in plain for part in attributes_of(value).values()]
    memo = {id(part): part for part in (*parts, *cached) if id(part) not in own}
    memo |= {id(value): object.__new__(type(value)) for value in plain}
    # A key is hashed as it is put in its container, perhaps before its own copy has been filled.
    memo |= {id(key): key for x in own.values() if isinstance(x, dict | set) for key in x}
    for value in (value for value in plain if memo[id(value)] is not value):
        made = memo[id(value)]
        for name, part in attributes_of(value).items():
            set_attribute(made, name, copy.deepcopy(part, memo))
        if type(made).__weakrefoffset__:
            ORIGINALS[id(made)] = ORIGINALS.get(id(value), value)
            weakref.finalize(made, ORIGINALS.pop, id(made))
    for value in own.values():
        if isinstance(value, dict) and getattr(value, "__dict__", None) is value:
            made = copy.deepcopy(value, memo)  # a dict whose items are its attributes
            made.__dict__ = made
    return copy.deepcopy(setting, memo)
