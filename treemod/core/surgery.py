"""Edits that may change a tree's structure: `replace` and `at`."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from treemod.core.classes import constructor_arguments
from treemod.core.containers import MixedTuple, container_of
from treemod.core.edits import check_shape, copy
from treemod.core.fields import schema_of
from treemod.core.freezing import frozen_by_leaf
from treemod.core.paths import (
    Role,
    Site,
    join,
    leaves_by_path,
    rebuild,
    swap_children,
    walk,
)
from treemod.core.sealing import check_tree, items_of, seal
from treemod.core.selectors import Selector, any_of, select, unmatched_glob
from treemod.core.storage import (
    Node,
    children_of,
    fields_of,
    flags_of,
    modules_in,
    storage,
    with_fields,
    with_flags,
)
from treemod.core.wording import brief, listing, nearest

N = TypeVar("N", bound=Node)

_SET_BY = {
    "training": "`train()` or `eval()`",
    "frozen": "`freeze()` or `unfreeze()`",
    "initialized": "`init(key)`",
    "device": "`to(device)`",
    "dtype": "`to(dtype)`",
}


def replace(module: N, changes: dict[str, Any]) -> N:
    cls, fields = type(module), fields_of(module)
    if "name" in changes:
        module = with_flags(module, flags_of(module)._replace(name=checked_name(changes["name"])))
        changes = {name: value for name, value in changes.items() if name != "name"}
    known = [*fields, *schema_of(cls).fields]
    for name, value in changes.items():
        if name in _SET_BY:
            raise TypeError(f"`replace` cannot set {name!r}. Use {_SET_BY[name]}.")
        on_class = getattr(cls, name, ...)
        if name not in known and not (
            on_class is None or type(on_class) in (int, float, bool, str)
        ):
            raise TypeError(
                f"{cls.__name__} has no field {name!r}.{nearest(name, known)} "
                f"Its fields are: {listing(dict.fromkeys(known), 20) or 'none'}."
            )
        _check_shapes(name, fields.get(name), value)
    changed = _change_fields(module, changes)
    check_tree(changed)
    return changed


def checked_name(name: Any) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"A module's name is a string, not {brief(name)}.")
    return name


def _check_shapes(path: str, old: Any, new: Any) -> None:
    """Arrays keep their shapes, unless the module around them is swapped too."""
    if any(True for _ in modules_in((old, new))):
        return
    before = leaves_by_path(old)
    for inner, leaf in leaves_by_path(new).items():
        check_shape(join(path, inner), before.get(inner), leaf)


def _change_fields(module: N, changes: dict[str, Any]) -> N:
    cls = type(module)
    sealed = {name: seal(cls, name, value) for name, value in changes.items()}
    was_dynamic = storage(module)[1].layout.index
    for name, (dynamic, _) in sealed.items():
        if dynamic or name in was_dynamic or name not in constructor_arguments(cls):
            continue
        declared = schema_of(cls).declared.get(name)
        if not (declared and declared.replaceable) and children_of(module):
            raise ValueError(
                f"Cannot replace {cls.__name__}.{name}: it is a constructor argument, and children "
                f"built from it would keep the old value. Construct a new {cls.__name__}, or, if "
                f"no child depends on it, declare `{name}: ... = tm.static(replaceable=True)`."
            )
    changed = with_fields(module, sealed)
    if flags_of(module).frozen and not all(flags_of(c).frozen for c in children_of(changed)):
        return with_flags(changed, frozen_by_leaf(changed))
    return changed


def _change(site: Site, changes: dict[Any, Any]) -> Any:
    """A changed module, or a changed container for its module to seal."""
    value = site.value
    if site.role is Role.MODULE:
        return _change_fields(value, changes)
    items = items_of(value)
    if items is None:
        return swap_children(value, changes)
    items |= changes
    if isinstance(value, MixedTuple):
        return container_of(MixedTuple, items, {})
    if isinstance(value, dict):
        return items
    return getattr(value, "_make", type(value))(items.values())


class Selection(Generic[N]):
    """The parts of a model that `model.at[selector]` chose: the outermost that match whole."""

    def __init__(self, module: N, selector: Selector) -> None:
        self._selector = any_of([selector])
        self._sites = walk(module)
        # Settings and None are reached only by a glob that could mean nothing else, so that
        # "**.bias" passes over the layers that have none.
        if unmatched_glob(self._selector, self._sites) is not None:
            self._sites = walk(module, statics=True)
        chosen = select([self._selector], self._sites)
        self._matches = [s for s in self._sites if s in chosen and s.parent not in chosen]

    def get(self) -> dict[str, Any]:
        """The selected modules or leaves, by path."""
        return {site.path: site.value for site in self._matches if site.role is not Role.UNSET}

    def set(self, value: Any) -> N:
        """The model with a copy of `value` in each selected place."""
        return self.apply(lambda _: copy(value))

    def apply(self, f: Callable[[Any], Any]) -> N:
        """The model with `f(part)` in place of each selected part."""
        matches = [site for site in self._matches if site.role is not Role.UNSET]
        if len(matches) < len(self._matches) or not matches:
            unset = [repr(site.path) for site in self._matches if site.role is Role.UNSET]
            raise ValueError(
                f"`init(key, inputs)` has yet to create {listing(unset)}. Call it first."
                if unset
                else f"{self._selector.parts[0]!r} selects nothing in "  # pyright: ignore
                f"{type(self._sites[0].value).__name__}, so this edit would change nothing."
            )
        values = {site: f(site.value) for site in matches}
        for site, value in values.items():
            if value is None and site.role is Role.MODULE and site.parent is None:
                raise TypeError("The function given to `at[...].apply` must return a module.")
            _check_shapes(site.path, site.value, value)
        changed = rebuild(self._sites, values, swap=_change)
        check_tree(changed)
        return changed


class At(Generic[N]):
    """What `model.at` returns; index it with a selector."""

    def __init__(self, module: N) -> None:
        self._module = module

    def __getitem__(self, selector: Selector) -> Selection[N]:
        return Selection(self._module, selector)
