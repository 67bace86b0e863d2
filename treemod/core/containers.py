"""Read-only lists, dicts and tuples that keep their order, and their static items, through JAX."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax

from treemod.core.spec import Layout, layout_of
from treemod.core.vocabulary import MutabilityError


def _refuse(container: Any, *_args: Any, **_kwargs: Any) -> NoReturn:
    plain = "dict" if isinstance(container, dict) else "list"
    raise MutabilityError(
        f"This {plain} belongs to a module, so it is read-only. Change a copy, "
        f"`items = {plain}(model.field)`, and store it with `model.replace(field=items)`."
    )


class Container:
    """The base of the read-only containers. `_node` is `(children, layout)`, as in a module."""

    __slots__ = ()
    _node: tuple[tuple[Any, ...], Layout]

    def __reduce__(self) -> tuple[Any, ...]:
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
    """A tuple, plain or named, with static items beside its children."""

    def __getattr__(self, name: str) -> Any:
        keys = self._node[1].keys
        if name not in keys:
            raise AttributeError(f"'tuple' object has no attribute {name!r}")
        return self[keys.index(name)]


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
    made = MixedTuple(layout.values(children))
    made._node = children, layout
    return made


_MAKERS: dict[type, Callable[..., Any]] = {
    FrozenList: _make_list,
    FrozenDict: _make_dict,
    MixedTuple: _make_tuple,
}


def assemble(layout: Layout, children: tuple[Any, ...]) -> Any:
    """The container with this layout and these children."""
    return _MAKERS[layout.cls](layout, children)


def container_of(cls: type, items: dict[Any, Any], statics: dict[Any, Any]) -> Any:
    """A container of `items`, of which `statics` are hidden from JAX."""
    layout = layout_of(cls, tuple(items), statics)
    return assemble(layout, tuple(items[key] for key in layout.dynamic))


def _flatten_with_keys(container: Container) -> tuple[list[tuple[Any, Any]], Layout]:
    children, layout = container._node

    def entry(key: Any) -> Any:
        if layout.cls is FrozenDict:
            return jax.tree_util.DictKey(key)
        named = isinstance(key, str)
        return jax.tree_util.GetAttrKey(key) if named else jax.tree_util.SequenceKey(key)

    return list(zip(map(entry, layout.dynamic), children, strict=True)), layout


for _cls, _make in _MAKERS.items():
    jax.tree_util.register_pytree_node(
        _cls, operator.attrgetter("_node"), _make, _flatten_with_keys
    )
