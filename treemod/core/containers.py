"""Read-only lists, dicts and tuples that keep their order, and their static items, through JAX."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from treemod.core import MutabilityError
from treemod.core.spec import Layout, layout_of


def _refuse(self: object, *_args: object, **_kwargs: object) -> NoReturn:
    plain = "dict" if isinstance(self, dict) else "list"
    raise MutabilityError(
        f"This {plain} belongs to a module, so it is read-only. Change a copy, "
        f"`items = {plain}(model.field)`, and store it with `model.replace(field=items)`."
    )


class Container:
    """The base of the read-only containers. `_node` is `(children, layout)`, as in a module."""

    __slots__ = ()
    _node: tuple[tuple[Any, ...], Layout]

    def __reduce__(self) -> tuple[object, ...]:
        children, layout = self._node
        return assemble, (layout, children)


class FrozenList(Container, list[Any]):
    """A list, so that indexing an array with it keeps its meaning, but one that cannot change."""

    __slots__ = ("_node",)
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __new__(cls, items: Any = ()) -> Any:
        # Generic code makes changed copies as `type(old)(items)`; it gets a plain list.
        return list(items)

    def __hash__(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return hash(tuple(self))


class FrozenDict(Container, dict[Any, Any]):
    """A dict that cannot change, and that JAX does not sort."""

    __slots__ = ("_node",)
    clear = pop = popitem = setdefault = update = _refuse
    __setitem__ = __delitem__ = __ior__ = _refuse

    def __new__(cls, items: Any = ()) -> Any:
        return dict(items)

    def __hash__(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return hash(frozenset(self.items()))


class MixedTuple(Container, tuple[Any, ...]):
    """A tuple with static items beside its children."""

    def __new__(cls, items: Any = ()) -> Any:
        return tuple(items)


@functools.cache
def _mixed_version(named: Any) -> type:
    """The subclass of a named tuple that can hold static items beside its children."""
    body = {"__new__": lambda _, *args, **kwargs: named(*args, **kwargs), "_make": named._make}
    mixed = type(named.__name__, (MixedTuple, named), body)
    _register(mixed, _make_tuple)
    return mixed


def _make_list(layout: Layout, children: tuple[Any, ...]) -> FrozenList:
    made = list.__new__(FrozenList)
    list.extend(made, layout.values(children))
    made._node = children, layout
    return made


def _make_dict(layout: Layout, children: tuple[Any, ...]) -> FrozenDict:
    made = dict.__new__(FrozenDict)
    dict.update(made, zip(layout.keys, layout.values(children), strict=True))
    made._node = children, layout
    return made


def _make_tuple(layout: Layout, children: tuple[Any, ...]) -> MixedTuple:
    cls: Any = MixedTuple if layout.cls is tuple else _mixed_version(layout.cls)
    made = tuple.__new__(cls, layout.values(children))
    made._node = children, layout
    return made


_MAKERS: dict[type, Callable[..., Any]] = {list: _make_list, dict: _make_dict}


def assemble(layout: Layout, children: tuple[Any, ...]) -> Any:
    """The container with this layout and these children."""
    return _MAKERS.get(layout.cls, _make_tuple)(layout, children)


def items_of(value: Any) -> dict[Any, Any] | None:
    """The items of a list, tuple or dict, read-only or not, by key; None for anything else."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(getattr(value, "_fields"), value, strict=True))  # noqa: B009
    if isinstance(value, list | MixedTuple) or type(value) is tuple:
        return dict(enumerate(value))
    return dict(value) if isinstance(value, dict | types.MappingProxyType) else None


def plain_type(container: Any) -> type:
    """`list`, `dict`, `tuple` or a named tuple: what a container is, read-only or not."""
    if isinstance(container, Container):
        return container._node[1].cls
    if isinstance(container, tuple):
        return type(container)
    return list if isinstance(container, list) else dict


def plain_of(cls: Any, items: dict[Any, Any]) -> Any:
    """The ordinary container of this `plain_type`."""
    return items if cls is dict else getattr(cls, "_make", cls)(items.values())


def container_of(cls: type, items: dict[Any, Any], statics: dict[Any, Any]) -> Any:
    """A read-only list, dict or (named) tuple of `items`, with `statics` hidden from JAX."""
    layout = layout_of(cls, tuple(items), statics)
    return assemble(layout, tuple(items[key] for key in layout.dynamic))


def _flatten_with_keys(container: Container) -> tuple[list[tuple[Any, Any]], Layout]:
    children, layout = container._node

    def entry(key: Any) -> object:
        if layout.cls is dict:
            return jax.tree_util.DictKey(key)
        named = isinstance(key, str)
        return jax.tree_util.GetAttrKey(key) if named else jax.tree_util.SequenceKey(key)

    return list(zip(map(entry, layout.dynamic), children, strict=True)), layout


def _register(cls: type, make: Callable[..., Any]) -> None:
    jax.tree_util.register_pytree_node(cls, operator.attrgetter("_node"), make, _flatten_with_keys)


_register(FrozenList, _make_list)
_register(FrozenDict, _make_dict)
_register(MixedTuple, _make_tuple)
