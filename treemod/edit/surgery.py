"""Edits that may change a tree's structure: `replace` and `at`."""

import functools
import numbers
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from treemod.core import MISSING
from treemod.core.arrays import is_array
from treemod.core.containers import Container, items_of, plain_of, plain_type
from treemod.core.fields import read_signature, schema_of
from treemod.core.fingerprints import fingerprint
from treemod.core.kinds import Initializer
from treemod.core.paths import (
    Role,
    Site,
    join,
    leaf_sites,
    module_sites,
    rebuild,
    swap_children,
    walk,
    walk_from,
)
from treemod.core.spec import Flags, Stage
from treemod.core.storage import (
    Node,
    Sealed,
    children_of,
    fields_of,
    flags_of,
    holds_modules,
    is_fresh,
    is_initialized,
    mark_fresh,
    storage,
    with_fields,
    with_flags,
)
from treemod.core.wording import brief, listing, nearest
from treemod.define.values import MAX_DEPTH, check_tree, identity_of, seal, with_identities
from treemod.edit.leaves import check_shape, copy, like_array, refuse_unmade
from treemod.edit.modes import frozen_by_leaf
from treemod.edit.selectors import Selector, any_of, select, select_any, unmatched_globs
from treemod.edit.stacks import Edit, fitted_to_stack, with_distinct_keys
from treemod.tracebacks import entry_point, entry_points

N = TypeVar("N", bound=Node)

# The properties of every module, and the calls that change them.
SET_BY = {
    "training": "`model = model.train()` or `model.eval()`",
    "frozen": "`model = model.freeze()` or `model.unfreeze()`",
    "initialized": "`model = model.init(key)`",
    "device": "`model = model.to(device)`",
    "dtype": "`model = model.to(dtype)`",
    "use_mixed_precision": "`model = model.setup_mixed_precision(enabled)`",
}


def replace(module: N, changes: dict[str, Any]) -> N:
    """A copy of a module with these fields changed, and checked as `Module.replace` describes."""
    changes = dict(changes)
    if "name" in changes:
        name = checked_name(changes.pop("name"))
        module = with_flags(module, flags_of(module)._replace(name=name))
    for name in changes:
        _check_exists(module, name)
    root = Site("", module)
    root.role = Role.MODULE
    fields = fields_of(module)
    changes = {n: _fitted(root.child(n, fields.get(n)), new) for n, new in changes.items()}
    changed = _change_fields(module, "", changes)
    check_tree(changed)
    return changed


def _fitted(old: Site, new: Any, edit: Edit | None = None) -> Any:
    """A new value with the mode, the stack axes and the kind of array that its place needs."""
    return like_array(old.value, fitted_to_stack(old, _in_mode_of_parent(old, new), edit))


def _in_mode_of_parent(old: Site, new: Any) -> Any:
    """A new value, with its uninitialized modules in eval mode if it goes into an eval module."""
    parent = (old.owner or old).value
    if not holds_modules(new) or flags_of(parent).training:
        return new
    # A module that was here already, or an edited copy of it, keeps the mode that `train` gave it.
    before = [s for s in module_sites(old.holding(old.value)) if not is_initialized(s.value)]
    moved = {identity_of(site.value) for site in before}
    classes = {site.path: type(site.value) for site in before if site.owner is old.owner}

    def is_new(site: Site) -> bool:
        module = site.value
        is_edited = classes.get(site.path) is type(module) and not is_fresh(module)
        return not (is_edited or is_initialized(module) or identity_of(module) in moved)

    sites = walk_from(old.holding(new))
    flags: dict[Site, Flags] = {}
    for site in sites:
        is_reached = site.role is Role.MODULE and (site.owner is old.owner or site.owner in flags)
        if is_reached and flags_of(site.value).training and is_new(site):
            flags[site] = flags_of(site.value)._replace(training=False)
    return with_identities(new, rebuild(sites, flags=flags)) if flags else new


def _check_exists(module: Node, name: str) -> None:
    cls, fields = type(module), fields_of(module)
    schema = schema_of(cls)
    if name in SET_BY:
        raise TypeError(f"`replace` cannot set {name!r}. Use {SET_BY[name]}.")
    if name in schema.kinds and name not in fields:
        if schema.may_grow and flags_of(module).stage is not Stage.READY:
            refuse_unmade([Site(name, MISSING)])
        return
    known = list(dict.fromkeys([*fields, *schema.fields]))
    if name not in known and not _is_placeholder(cls, name):
        raise TypeError(
            f"{cls.__name__} has no field {name!r}.{nearest(name, known)} "
            f"Its fields are: {listing(known, 20) or 'none'}."
        )


def checked_name(name: object) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"A module's name is a string, not {brief(name)}.")
    return name


def _change_fields(module: N, path: str, changes: dict[str, Any]) -> N:
    cls, fields = type(module), fields_of(module)
    sealed = {name: seal(cls, name, value) for name, value in changes.items()}
    for name, new in sealed.items():
        if name in schema_of(cls).kinds:
            _check_shapes(join(path, name), fields.get(name), new.value)
        elif name not in storage(module)[1].layout.index:
            _check_not_stale(module, name, fields.get(name, MISSING), new)
    changed = with_fields(module, sealed)
    if (check := getattr(cls, "_after_replace", None)) is not None:
        changed = check(changed, module, frozenset(changes))
    if flags_of(module).frozen and not all(flags_of(c).frozen for c in children_of(changed)):
        return with_flags(changed, frozen_by_leaf(changed))
    return changed


def _check_shapes(path: str, old: Any, new: Any) -> None:
    """Arrays keep their shapes, unless the module around them is swapped too."""
    before, after = (
        {site.path: site.value for site in leaf_sites(value) if site.owner is None}
        for value in (old, new)
    )
    for inner, leaf in after.items():
        check_shape(join(path, inner), before.get(inner), leaf)
    numbers_only = all(isinstance(leaf, numbers.Number) for leaf in after.values())
    if is_array(old) and isinstance(new, list | tuple) and numbers_only:
        raise TypeError(f"{path!r} is an array, not a list. Give it `jnp.asarray(value)`.")


def _check_not_stale(module: Node, name: str, old: Any, new: Sealed) -> None:
    """Refuse a new setting that a constructor may have built children from.

    A class may list in `_replaceable` the arguments that its own constructor only stores.
    """
    cls, (dynamic, value) = type(module), new
    declared = schema_of(cls).declared.get(name)
    if dynamic or (declared and declared.replaceable) or fingerprint(value) == fingerprint(old):
        return
    if not children_of(module) or not any(_may_build_from(base, name) for base in cls.__mro__):
        return
    other_fix = (
        f", or, if no child depends on it, declare `{name}: ... = tm.static(replaceable=True)`"
    )
    if free := vars(cls).get("_replaceable"):
        other_fix = f". The settings that can be replaced are: {listing(free)}"
    raise ValueError(
        f"Cannot replace {cls.__name__}.{name}: it is a constructor argument, and children "
        f"built from it would keep the old value. Construct a new {cls.__name__}{other_fix}."
    )


def _may_build_from(cls: type, name: str) -> bool:
    members = vars(cls)
    if "__init__" not in members or name in members.get("_replaceable", ()):
        return False
    return name in read_signature(members["__init__"]).parameters


def _change(site: Site, changes: dict[Any, Any]) -> Any:
    """A changed module, or a changed container for its module to seal."""
    value = site.value
    if site.role is Role.MODULE:
        try:
            return _change_fields(value, site.path, changes)
        except (TypeError, ValueError) as error:
            if site.path:
                error.add_note(f"While editing {type(value).__name__} at {site.path!r}.")
            raise
    if isinstance(value, Container):
        return plain_of(plain_type(value), (items_of(value) or {}) | changes)
    return swap_children(value, changes)


def _copied(value: Any, copies: dict[int, Any], depth: int = 0) -> Any:
    """A copy in which dicts keep their order, and a module held twice is still held twice."""
    if id(value) in copies or depth > MAX_DEPTH:  # a later check refuses cycles and deep nesting
        return copies.get(id(value), value)
    if (items := items_of(value)) is not None:
        copies[id(value)] = value
        items = {key: _copied(item, copies, depth + 1) for key, item in items.items()}
        del copies[id(value)]
        return plain_of(plain_type(value), items)
    copied = copy(value)
    if isinstance(value, Node):
        copies[id(value)] = copied
        mark_fresh(copied, is_fresh(value))  # `_in_mode_of_parent` reads this
    return copied


def _is_label(site: Site) -> bool:
    """Whether a map has left something other than an array here: a string, an axis, a sharding."""
    value = site.value
    return site.role is Role.LEAF and not is_array(value) and type(value) is not Initializer


@entry_points
class Selection(Generic[N]):
    """The parts of a model that `model.at[selector]` chose: the outermost that match whole."""

    def __init__(self, module: N, selector: Selector, finish: Callable[[N, N], N]) -> None:
        self._finish = finish
        self._selector = any_of([selector])
        self._sites = walk(module)
        # Search settings and None only if a glob matches nothing else, so that "**.bias" skips the
        # layers whose bias is None.
        if unmatched_globs(self._selector, self._sites):
            self._sites = _sites_with_settings(module, self._selector)
        self._matches = _outermost_matches(self._selector, self._sites)

    def get(self) -> dict[str, Any]:
        """The selected modules or leaves, by path."""
        return {site.path: site.value for site in self._matches if site.role is not Role.UNSET}

    def set(self, value: Any) -> N:
        """The model with a copy of `value` in each selected place."""
        changed = self._changed(lambda _: _copied(value, {}))
        changed = with_distinct_keys(changed) if holds_modules(value) else changed
        return self._finish(self._sites[0].value, changed)

    def apply(self, f: Callable[[Any], Any]) -> N:
        """The model with `f(part)` in place of each selected part."""
        return self._finish(self._sites[0].value, self._changed(f))

    def _changed(self, f: Callable[[Any], Any]) -> N:
        root = self._sites[0]
        # Skip aliases: they hold no value, and a change to their source reaches them.
        matches = [site for site in self._matches if site.source is None or site.role is Role.LEAF]
        refuse_unmade([site for site in matches if site.role is Role.UNSET])
        if self._matches and not matches:
            alias = self._matches[0]
            raise ValueError(f"{alias.path!r} is tied to {alias.source!r}. Select that instead.")
        if not matches:
            raise ValueError(
                f"{brief(self._selector)} selects nothing in {type(root.value).__name__}, so "
                "this edit would change nothing."
            )
        made = {site: _replacement(site, f) for site in matches}  # before `_fitted` may call `f`
        values = {site: _fitted(site, new, f) for site, new in made.items()}
        if root in values and not isinstance(values[root], Node):
            raise TypeError(
                f"{brief(self._selector)} selects the whole {type(root.value).__name__}, so its "
                f"replacement must be a module, not {brief(values[root])}. To change every leaf, "
                "use `model.map(f)`."
            )
        relabelled = all(
            _is_label(site) and type(new) is type(site.value) for site, new in values.items()
        )
        changed = rebuild(self._sites, values, swap=None if relabelled else _change)
        check_tree(changed)
        return changed


def _replacement(site: Site, f: Callable[[Any], Any]) -> Any:
    try:
        return f(site.value)
    except Exception as error:
        if site.path:
            error.add_note(f"While replacing {brief(site.value)} at {site.path!r}.")
        raise


class At(Generic[N]):
    """What `model.at` returns; index it with a selector."""

    def __init__(self, module: N, finish: Callable[[N, N], N]) -> None:
        """`finish` gets the module and each edit of it, and gives what the edit returns."""
        self._module, self._finish = module, finish

    @entry_point
    def __getitem__(self, selector: Selector) -> Selection[N]:
        return Selection(self._module, selector, self._finish)

    __iter__ = None  # else Python would try to iterate by index


def _outermost_matches(selector: Selector, sites: list[Site]) -> list[Site]:
    chosen = select([selector], sites)
    return [site for site in sites if site in chosen and site.parent not in chosen]


def _sites_with_settings(module: Node, selector: Selector) -> list[Site]:
    """The sites to search when a glob matches no module or leaf.

    A field whose class declares it as `name = None`, and that still holds None, is an option that
    is turned off. A glob may not match both such options and other settings, since it could be
    meant either to turn them on or to leave them alone.
    """
    sites = walk(module, statics=True)
    others = [site for site in sites if not _is_turned_off(site)]
    if unmatched_globs(selector, others):  # so it can only mean the options
        return sites + _unassigned_placeholders(sites)
    matches = _outermost_matches(selector, sites)
    off = [site for site in matches if _is_turned_off(site)]
    rest = [site for site in matches if not _is_turned_off(site)]
    if off and rest:
        owner = type(off[0].owner and off[0].owner.value).__name__
        raise ValueError(
            f"{brief(selector)} matches {rest[0].path!r}, but also {off[0].path!r}, an option that "
            f"its {owner} was not given. To leave such options alone, write "
            f"`model.at[{_globs_for(rest, sites)}]`. To turn them on, select them by themselves: "
            f"`model.at[{_globs_for(off, sites)}]`."
        )
    return sites


def _is_placeholder(cls: type, name: str) -> bool:
    """A class attribute such as `head = None` counts as a field, even if it was never assigned."""
    return getattr(cls, name, MISSING) is None and name not in schema_of(cls).entries


def _is_turned_off(site: Site) -> bool:
    if site.value is not None or site.owner is None or site.owner is not site.parent:
        return False
    return _is_placeholder(type(site.owner.value), site.field)


def _unassigned_placeholders(sites: list[Site]) -> list[Site]:
    """A site for each placeholder that these modules have not assigned."""
    modules = [site for site in sites if site.role is Role.MODULE]
    names = {
        cls: [name for name in dir(cls) if name[0] != "_" and _is_placeholder(cls, name)]
        for cls in {type(site.value) for site in modules}
    }
    return [
        site.child(name, None, Role.STATIC)
        for site in modules
        for name in names[type(site.value)]
        if name not in fields_of(site.value)
    ]


def _globs_for(wanted: list[Site], sites: list[Site]) -> str:
    """The text of a selector for just these sites, with `*` for numbers where that adds no site."""
    allowed = set(wanted)
    is_exact = functools.cache(lambda glob: select_any(glob, sites) <= allowed)
    globs = []
    for site in wanted:
        glob = ".".join("*" if part.isdigit() else part for part in site.path.split("."))
        globs.append(glob if is_exact(glob) else site.path)
    return ", ".join(map(repr, dict.fromkeys(globs)))
