"""Recognize the modules of other libraries, and find the NNX variables that a call could change.

No library is imported here: if it has not been, no value is one of its objects.
"""

import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from treemod.checks.hidden_modules import hidden
from treemod.core.arrays import ARRAY_TYPES
from treemod.core.containers import Container
from treemod.core.paths import Role, Site, join, walk_from
from treemod.core.spec import Layout
from treemod.core.storage import Node, fields_of, is_mutable, parts_of, storage

# Each library's package, and those of its classes that `tm.nn.Foreign` wraps.
_LIBRARIES = {
    "flax.linen": ["Module"],
    "flax.nnx": ["Module"],
    "equinox": ["Module"],
    "haiku": ["Transformed", "TransformedWithState"],
}

USE_FOREIGN = "Store `tm.nn.Foreign(module)` instead, in a field with no declaration."

_in_settings: weakref.WeakKeyDictionary[Layout, bool] = weakref.WeakKeyDictionary()


def library_of(value: object) -> str | None:
    """The package of which a value is a module."""
    for package, names in _LIBRARIES.items():
        library = sys.modules.get(package)
        if library and isinstance(value, tuple(getattr(library, name) for name in names)):
            return package
    return None


def wrapping_fix(value: object, otherwise: str) -> str:
    """What to do about a value that stands where a treemod module is needed."""
    if (library := library_of(value)) is None:
        return otherwise
    return f"It is a module of {library}: wrap it in `tm.nn.Foreign` first."


def unbound_linen_note(module: Node) -> str:
    """For an error in a module's call: a field of its own that could not have been called."""
    for name, value in fields_of(module).items():
        if library_of(value) == "flax.linen" and value.scope is None:
            return f" Its field {name!r} is a Linen module: to call it, use `tm.nn.Foreign`."
    return ""


class Held(NamedTuple):
    """An NNX variable in an ordinary field."""

    path: str
    variable: Any
    is_weight: bool
    is_in_setting: bool  # so that every copy of the model has this very object


def held_variables(start: Site) -> Iterator[Held]:
    """The NNX variables at and beneath a site, but for those that only record a call's values."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return
    for site in walk_from(start, statics=True):
        is_setting = site.role is Role.STATIC
        found = _hidden_variables(nnx, site.value) if is_setting else [("", site.value)]
        for path, value in found:
            if isinstance(value, nnx.Variable) and not isinstance(value, nnx.Intermediate):
                yield Held(join(site.path, path), value, isinstance(value, nnx.Param), is_setting)


def _hidden_variables(nnx: Any, setting: object) -> list[tuple[str, Any]]:
    return [
        (".".join(map(str, path)), value)
        for graph in hidden(setting, (nnx.Pytree, nnx.Variable))
        for path, value in nnx.iter_graph(graph)
        if isinstance(value, nnx.Variable)
    ]


def mark_holders(root: Node) -> None:
    """Mark each module above a mutable pytree or an NNX variable, so that it is watched."""
    nnx = sys.modules.get("flax.nnx")
    stack: list[tuple[Any, tuple[Layout, ...]]] = [(root, ())]  # each with the modules above it
    while stack:
        value, above = stack.pop()
        if isinstance(value, Node):
            above = (*above, layout := storage(value)[1].layout)
            holds = _has_hidden_variables(nnx, layout)
        elif isinstance(value, Container):
            holds = _has_hidden_variables(nnx, value._node[1])
        else:
            holds = is_mutable(value) or (nnx is not None and isinstance(value, nnx.Variable))
        for layout in above if holds else ():
            layout.is_watched = True
        stack += [(part, above) for part in parts_of(value) if type(part) not in ARRAY_TYPES]


def _has_hidden_variables(nnx: Any, layout: Layout) -> bool:
    if nnx is None:
        return False
    if (known := _in_settings.get(layout)) is None:
        known = _in_settings[layout] = bool(_hidden_variables(nnx, layout.statics))
    return known
