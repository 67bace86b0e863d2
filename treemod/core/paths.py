"""Paths: list every place in a tree, and rebuild the tree with some places changed."""

import enum
from collections.abc import Callable, Mapping
from typing import Any

import jax

from treemod.core.containers import Container, assemble
from treemod.core.fields import schema_of
from treemod.core.kinds import Parameter, is_kind
from treemod.core.recipe import Initializer
from treemod.core.spec import Flags, Layout, spec_of
from treemod.core.storage import ARRAY_TYPES, Node, flags_of, is_array, make, storage
from treemod.core.vocabulary import MISSING, Nothing, Tree


class Role(enum.Enum):
    MODULE = enum.auto()
    BRANCH = enum.auto()  # a container, or a foreign pytree
    LEAF = enum.auto()  # an array, whatever a map left in its place, or an Initializer
    HOLE = enum.auto()  # Nothing: a leaf that was filtered out
    UNSET = enum.auto()  # a declared field that `init` has yet to fill
    STATIC = enum.auto()  # a static value, or None


# Looking a member up on its enum takes longer than anything else in a walk.
_MODULE, _BRANCH, _LEAF, _HOLE, _UNSET, _STATIC = Role


class Site:
    """One place in a tree."""

    __slots__ = ("field", "key", "kind", "owner", "parent", "path", "role", "value")
    owner: "Site | None"  # the nearest module above
    field: str  # the field of the owner that this place is in
    kind: type | None

    def __init__(
        self, path: str, value: Any, parent: "Site | None" = None, key: Any = None
    ) -> None:
        self.path = path
        self.value = value
        self.parent = parent
        self.key = key
        self.role: Role = _LEAF  # until a walk settles it
        if parent is None:
            self.owner, self.field, self.kind = None, "", None
        elif parent.role is _MODULE:
            self.owner, self.field = parent, key
            self.kind = type(parent.value)._schema.kinds.get(key)
        else:
            self.owner, self.field, self.kind = parent.owner, parent.field, parent.kind
            if Tree in type(parent.value).__mro__:
                self.kind = _kind_in_tree(parent.value, key) or self.kind

    def child(self, key: Any, value: Any) -> "Site":
        return Site(join(self.path, key), value, self, key)

    @property
    def local_path(self) -> str:
        """The path from the nearest module above."""
        return relative(self.path, self.owner.path) if self.owner else self.path

    @property
    def frozen(self) -> bool:
        if self.owner is None:
            return False
        flags = flags_of(self.owner.value)
        named = flags.frozen_leaves
        return flags.frozen or (bool(named) and (self.field in named or self.local_path in named))

    @property
    def trainable(self) -> bool:
        return is_kind(self.kind, Parameter) and not self.frozen


def _kind_in_tree(tree: Tree, field: str) -> type | None:
    kind = getattr(tree.field_metadata.get(field), "kind", type(None))
    # treeo gives an undeclared child its own class as a kind.
    return None if kind is type(None) or issubclass(kind, Tree) else kind


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path and key != "" else path or str(key)


def relative(path: str, base: str) -> str:
    """`path`, which is at or beneath `base`, as seen from there."""
    return path[len(base) + 1 :] if base else path


def walk(tree: Any, *, statics: bool = False) -> list[Site]:
    """Every place in a tree, parents first, in definition order."""
    return walk_from(Site("", tree), statics=statics)


def walk_from(start: Site, *, statics: bool = False) -> list[Site]:
    """`start` and every place beneath it."""
    sites: list[Site] = []
    stack = [start]
    while stack:
        site = stack.pop()
        if type(site.value) not in ARRAY_TYPES and site.role not in (_UNSET, _STATIC):
            stack += reversed(_open(site, statics))
        if statics or site.role is not _STATIC or site is start:
            sites.append(site)
    return sites


def leaf_sites(tree: Any) -> list[Site]:
    return [site for site in walk(tree) if site.role is _LEAF]


def leaves_by_path(tree: Any) -> dict[str, Any]:
    return {site.path: site.value for site in leaf_sites(tree)}


def modules_by_path(tree: Any) -> dict[str, Any]:
    return {site.path: site.value for site in walk(tree) if site.role is _MODULE}


def _open(site: Site, statics: bool) -> list[Site]:
    """Settle a site's role, and return the sites directly beneath it."""
    value = site.value
    if isinstance(value, Node):
        site.role = _MODULE
        children, spec = storage(value)
        layout = spec.layout
        below = _laid_out(site, layout, children, statics)
        for name in schema_of(layout.cls).kinds:
            if name not in layout.index and name not in layout.statics:
                below.append(site.child(name, MISSING))
                below[-1].role = _UNSET
        return below
    if value is None or type(value) is Nothing:
        site.role = _STATIC if value is None else _HOLE
        return []
    if isinstance(value, Container):
        site.role = _BRANCH
        children, layout = value._node
        return _laid_out(site, layout, children, statics)
    if type(value) is Initializer or is_array(value) or (opened := _open_foreign(value)) is None:
        return []
    site.role = _BRANCH
    return [site.child(key, child) for key, child in opened[0].items()]


def _laid_out(site: Site, layout: Layout, children: tuple[Any, ...], statics: bool) -> list[Site]:
    if not statics:
        start = f"{site.path}." if site.path else ""
        pairs = zip(layout.dynamic, children, strict=True)
        return [Site(f"{start}{key}", child, site, key) for key, child in pairs]
    below = list(map(site.child, layout.keys, layout.values(children)))
    for child in below:
        if child.key in layout.statics:
            child.role = _STATIC
    return below


def _open_foreign(value: Any) -> tuple[dict[Any, Any], Callable[[Any], Any]] | None:
    """Any other pytree's children by key, and the function that rebuilds it. None for a leaf."""
    if type(value) in (tuple, list):
        return dict(enumerate(value)), type(value)
    if isinstance(value, Tree):
        (unsorted,), statics = value.tree_flatten()
        fields = dict(sorted(unsorted.items()))  # as JAX orders them
        return fields, lambda new: value.tree_unflatten(
            statics, (dict(zip(fields, new, strict=True)),)
        )
    if not jax.tree_util.is_tree_node(type(value)):
        return None
    pairs, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda part: part is not value)
    return {_key_of(path[0]): child for path, child in pairs}, treedef.unflatten


def _key_of(entry: Any) -> Any:
    for name in ("key", "idx", "name"):
        if hasattr(entry, name):
            return getattr(entry, name)
    return str(entry)


def swap_children(value: Any, changes: Mapping[Any, Any]) -> Any:
    """A module or branch with new values under some of its dynamic keys, unchecked."""
    if isinstance(value, Node):
        children, spec = storage(value)
        return make(tuple(map(changes.get, spec.layout.dynamic, children)), spec)
    if isinstance(value, Container):
        children, layout = value._node
        return assemble(layout, tuple(map(changes.get, layout.dynamic, children)))
    opened = _open_foreign(value)
    assert opened is not None
    children, unflatten = opened
    return unflatten(list(map(changes.get, children, children.values())))


def rebuild(
    sites: list[Site],
    values: Mapping[Site, Any] | None = None,
    flags: Mapping[Site, Flags] | None = None,
    swap: Callable[[Site, dict[Any, Any]], Any] | None = None,
) -> Any:
    """The tree that `sites` came from, with new `values`, and new `flags` on modules.

    Untouched subtrees are shared with the original. `swap` makes each changed parent, where the
    changes need checking.
    """
    values, flags = values or {}, flags or {}
    root = sites[0]
    changes: dict[Site, dict[Any, Any]] = {root: {}} if root.role is Role.MODULE else {}
    for site in reversed(sites):
        if site in values:
            new = values[site]
        elif site in changes:
            changed = changes.pop(site)
            new = swap(site, changed) if swap else swap_children(site.value, changed)
        elif site in flags:
            new = site.value
        else:
            continue
        if site in flags:
            children, spec = storage(new)
            new = make(children, spec_of(spec.layout, flags[site]))
        if site is root:
            return new
        assert site.parent is not None
        changes.setdefault(site.parent, {})[site.key] = new
    return root.value
