"""Paths: list every place in a tree, and rebuild the tree with some places changed.

Nearly every edit is `walk`, which gives a `Site` for each place, and then `rebuild`, which takes
new values for some of them. Neither recurses, so a model may be of any depth.
"""

import enum
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from treemod.core import MISSING, Nothing, Tree
from treemod.core.arrays import ARRAY_TYPES, is_array
from treemod.core.containers import Container
from treemod.core.fields import schema_of
from treemod.core.kinds import Initializer, Log, Parameter, State, is_kind
from treemod.core.spec import Flags, Layout, spec_of
from treemod.core.storage import (
    Aliased,
    Node,
    Stacked,
    flags_of,
    is_unfinished,
    make,
    open_node,
    storage,
)


class Role(enum.Enum):
    """What a site holds."""

    MODULE = enum.auto()
    BRANCH = enum.auto()  # a container, or another library's pytree
    LEAF = enum.auto()  # an array, whatever a map left in its place, or an Initializer
    HOLE = enum.auto()  # Nothing: a leaf that was filtered out
    UNSET = enum.auto()  # a declared field that `init` has yet to fill
    STATIC = enum.auto()  # a static value, or None


# `Role.LEAF` is a slow lookup, so walks use these names for the members.
_MODULE, _BRANCH, _LEAF, _HOLE, _UNSET, _STATIC = Role


_NO_SPECIAL_FIELDS = Node.__treemod_fields__

T = TypeVar("T")


class StackInfo(NamedTuple):
    """A stacked field, and its number of copies."""

    path: str
    length: int


class Facts(NamedTuple):
    """The stacks and ties that a site is in, as the modules above it declare them."""

    stacks: tuple[StackInfo, ...] = ()
    sources: Mapping[str, str] = {}  # by alias; both are full paths, of leaves or of layers

    def beneath(self, path: str, description: Stacked | Aliased | None) -> "Facts":
        if description is None:
            return self
        if isinstance(description, Stacked):
            return self._replace(stacks=(*self.stacks, StackInfo(path, description.length)))
        ties = {join(path, a): join(path, b) for a, b in description.sources.items()}
        return self._replace(sources={**self.sources, **ties})


_NO_FACTS = Facts()


class Site:
    """One place in a tree: its path, the value there, and the site above it."""

    __slots__ = ("facts", "field", "key", "kind", "owner", "parent", "path", "role", "value")
    facts: Facts
    owner: "Site | None"  # the nearest module above
    field: str  # the field of the owner that this place is in
    kind: type | None  # that field's

    def __init__(
        self, path: str, value: Any, parent: "Site | None" = None, key: Any = None
    ) -> None:
        self.path = path
        self.value = value
        self.parent = parent
        self.key = key
        self.role: Role = _LEAF  # a walk sets the real role when it gets here
        if parent is None:
            self.owner, self.field, self.kind, self.facts = None, "", None, _NO_FACTS
            return
        self.facts = parent.facts
        if parent.role is _MODULE:
            self.owner, self.field = parent, key
            self.kind = type(parent.value)._schema.kinds.get(key)
        else:
            self.owner, self.field, self.kind = parent.owner, parent.field, parent.kind
            if Tree in type(parent.value).__mro__:
                self.kind = _kind_in_tree(parent.value, key) or self.kind

    def child(self, key: Any, value: Any, role: Role = _LEAF) -> "Site":
        """The site directly beneath this one, under `key`."""
        site = Site(join(self.path, key), value, self, key)
        site.role = role
        if self.role is _MODULE:
            layout = storage(self.value)[1].layout
            description = layout.cls.__treemod_fields__(layout.statics).get(key)
            site.facts = self.facts.beneath(site.path, description)
        return site

    def holding(self, value: Any) -> "Site":
        """The same place with another value in it."""
        site = Site(self.path, value, self.parent, self.key)
        site.facts = self.facts
        return site

    @property
    def stacks(self) -> tuple[StackInfo, ...]:
        """The stacks that this place is in, outermost first. Each gives a leaf a leading axis."""
        return self.facts.stacks

    @property
    def starts_stack(self) -> bool:
        """Whether this place is a stacked field itself."""
        return bool(self.stacks) and self.stacks[-1].path == self.path

    @property
    def source(self) -> str | None:
        """For an alias, the path of the leaf that it is read from."""
        return self.source_in(self.facts.sources)

    def source_in(self, sources: Mapping[str, str]) -> str | None:
        """The path of this leaf's source, if these ties name it or a layer above it."""
        place: Site | None = self
        if not sources or self.role in (_MODULE, _BRANCH, _STATIC):
            return None
        while place is not None and place.path not in sources:
            place = place.parent
        # A layer that is tied whole keeps its own state.
        if place is None or (place is not self and is_kind(self.kind, (State, Log))):
            return None
        return join(sources[place.path], relative(self.path, place.path))

    @property
    def is_waiting(self) -> bool:
        """Whether `init` has yet to put a value here."""
        return self.role is _UNSET or type(self.value) is Initializer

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


def lineage(path: str) -> list[str]:
    """A path and all those above it, innermost first."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts), -1, -1)]


def relative(path: str, base: str) -> str:
    """`path`, which is at or beneath `base`, as seen from there."""
    return path[len(base) + 1 :] if base else path


def walk(tree: Any, *, statics: bool = False) -> list[Site]:
    """Every place in a tree, parents first, in definition order. Settings only with `statics`."""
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


def module_sites(start: Site) -> list[Site]:
    return [site for site in walk_from(start) if site.role is _MODULE]


def modules_by_path(tree: Any) -> dict[str, Any]:
    return {site.path: site.value for site in walk(tree) if site.role is _MODULE}


def may_come(path: str, sites: Mapping[str, Site]) -> bool:
    """Whether `init` may yet create a place that a tree lacks. Its sites are given by path."""
    while path not in sites:
        path = path.rpartition(".")[0]
    site = sites[path]
    if site.role is not _MODULE:
        return site.is_waiting
    return schema_of(type(site.value)).may_grow and is_unfinished(site.value)


def _open(site: Site, statics: bool) -> list[Site]:
    """Set a site's role, and return the sites directly beneath it."""
    value = site.value
    if isinstance(value, Node):
        site.role = _MODULE
        children, spec = storage(value)
        layout = spec.layout
        below = _laid_out(site, layout, children, statics)
        if layout.cls.__treemod_fields__ is not _NO_SPECIAL_FIELDS:
            below = [site.child(child.key, child.value, child.role) for child in below]
        for name in schema_of(layout.cls).kinds:
            if name not in layout.index and name not in layout.statics:
                below.append(site.child(name, MISSING, _UNSET))
        return below
    if value is None or type(value) is Nothing:
        site.role = _STATIC if value is None else _HOLE
        return []
    if isinstance(value, Container):
        site.role = _BRANCH
        children, layout = value._node
        return _laid_out(site, layout, children, statics)
    if is_array(value) or (opened := open_node(value)) is None:
        return []
    site.role = _BRANCH
    return list(map(site.child, *opened[:2]))


def _laid_out(site: Site, layout: Layout, children: tuple[Any, ...], statics: bool) -> list[Site]:
    start = f"{site.path}." if site.path else ""
    if not statics:
        pairs = zip(layout.dynamic, children, strict=True)
        return [Site(f"{start}{key}", child, site, key) for key, child in pairs]
    pairs = zip(layout.keys, layout.values(children), strict=True)
    below = [Site(join(site.path, key), value, site, key) for key, value in pairs]
    for child in below:
        if child.key in layout.statics:
            child.role = _STATIC
    return below


def swap_children(value: Any, changes: Mapping[Any, Any]) -> Any:
    """A module or branch with new values under some of its dynamic keys, unchecked."""
    opened = open_node(value)
    assert opened is not None
    keys, children, close = opened
    return close(tuple(map(changes.get, keys, children)))


def pass_down(sites: list[Site], top: T, f: Callable[[Site, T], T]) -> dict[Site | None, T]:
    """A value for each module: `f(site, its parent's value)`. The root's parent has `top`."""
    passed: dict[Site | None, T] = {sites[0].owner: top}
    for site in sites:
        if site.role is _MODULE:
            passed[site] = f(site, passed[site.owner])
    return passed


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


def by_path(sites: Iterable[Site], verb: str) -> dict[str, Site]:
    """The leaves among `sites`, which must have distinct paths."""
    leaves: dict[str, Site] = {}
    for site in sites:
        if site.role is Role.LEAF and leaves.setdefault(site.path, site) is not site:
            raise ValueError(
                f"Cannot {verb} this tree: two leaves have the path {site.path!r}, so one would "
                "get the other's value. Rename a key; a dot in one reads as a level of nesting."
            )
    return leaves


def slices_of(site: Site) -> dict[str, tuple[int, ...]]:
    """The index of each slice of a stacked leaf, by the path that it would have in a list.

    Slice 3 of `layers.block.kernel` is `layers.3.kernel`. A leaf outside any `Scan` has none.
    """
    stacks = site.stacks
    slices: dict[str, tuple[int, ...]] = {}
    for index in itertools.product(*(range(stack.length) for stack in stacks)) if stacks else ():
        path = site.path
        for stack, position in reversed([*zip(stacks, index, strict=True)]):
            wrapper = stack.path.rpartition(".")[0]
            path = join(join(wrapper, position), relative(path, stack.path))
        slices[path] = index
    return slices
