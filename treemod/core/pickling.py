"""Pickle a module as a flat list of plain records, however deep it is."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import jax

from treemod.core.containers import Container, container_of
from treemod.core.paths import Role, walk
from treemod.core.spec import Flags, Stage, layout_of, spec_of
from treemod.core.storage import Node, make, storage

# Functions of these modules are often wrappers that pickle cannot find again by themselves.
_HOMES = ("jax.nn", "jax.numpy", "jax.lax", "jax.scipy.special", "jax.nn.initializers")


class Rebuilt:
    """Unpickles as `f(*args)`."""

    def __init__(self, f: Callable[..., Any], *args: Any) -> None:
        self.recipe = f, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe


def to_records(module: Node, portable_device: Callable[[Any], Any]) -> list[tuple[Any, ...]]:
    """One record for each module and container, children first, and one for each other value."""
    sites = walk(module, statics=True)
    ours = {None, *(site for site in sites if isinstance(site.value, Node | Container))}
    inside: set[Any] = {None}  # the sites reached without passing through a foreign pytree
    records: list[tuple[Any, ...]] = []
    for site in sites:
        if site.parent not in inside or site.role is Role.UNSET:
            continue
        if site.role is Role.STATIC or site not in ours:
            records.append(("value", _portable(site.value)))
            continue
        inside.add(site)
        if site.role is Role.MODULE:
            spec = storage(site.value)[1]
            layout = spec.layout
            flags = spec.flags._replace(device=portable_device(spec.flags.device), tag=None)
            settings = flags._asdict() | {"stage": int(flags.stage)}
        else:
            layout, settings = site.value._node[1], None
        records.append(("node", layout.cls, layout.keys, tuple(layout.statics), settings))
    return records[::-1]


def from_records(records: list[tuple[Any, ...]]) -> Any:
    stack: list[Any] = []
    for form, *record in records:
        if form == "value":
            stack.append(record[0])
            continue
        cls, keys, static_keys, settings = record
        items = {key: stack.pop() for key in keys}
        statics = {key: items[key] for key in static_keys}
        if settings is None:
            stack.append(container_of(cls, items, statics))
        else:
            layout = layout_of(cls, keys, statics)
            flags = Flags(**settings | {"stage": Stage(settings["stage"])})
            stack.append(make(tuple(items[key] for key in layout.dynamic), spec_of(layout, flags)))
    return stack.pop()


def public_function(home: str, name: str) -> Any:
    return getattr(importlib.import_module(home), name)


def _portable(value: Any) -> Any:
    """`value`, with each of JAX's functions replaced by its public name."""
    if isinstance(value, Container):
        children, layout = value._node
        items = dict(zip(layout.keys, map(_portable, layout.values(children)), strict=True))
        return Rebuilt(container_of, layout.cls, items, {k: items[k] for k in layout.statics})
    if type(value) is tuple:
        return tuple(map(_portable, value))
    if type(value) is functools.partial:
        keywords = {name: _portable(item) for name, item in value.keywords.items()}
        return Rebuilt(partial_of, _portable(value.func), _portable(value.args), keywords)
    if isinstance(value, Node | jax.Array) or not callable(value):
        return value
    for home in _HOMES:
        for name, member in vars(sys.modules.get(home, functools)).items():
            if member is value and home in sys.modules and not name.startswith("_"):
                return Rebuilt(public_function, home, name)
    return value


def partial_of(f: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return functools.partial(f, *args, **keywords)
