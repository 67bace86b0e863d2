"""Set the flags of selected modules: training or eval, and frozen or trainable."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jax

from treemod.core.arrays import is_tracer
from treemod.core.fields import schema_of
from treemod.core.kinds import Log, Parameter, State, is_kind
from treemod.core.paths import Role, Site, join, rebuild, relative, walk, walk_from
from treemod.core.spec import Flags, Freeze, History
from treemod.core.storage import (
    Node,
    fields_of,
    flags_of,
    holds_modules,
    is_unfinished,
    map_flags,
    modules_in,
    waiting_fields,
    with_flags,
)
from treemod.core.wording import brief, listing
from treemod.edit.leaves import refuse_unmade
from treemod.edit.selectors import (
    Match,
    Selector,
    any_of,
    atoms,
    dotted,
    for_subtree,
    is_selector,
    match,
    matcher,
    no_match_error,
    pattern,
    select,
    select_any,
    unmatched_globs,
)

N = TypeVar("N", bound=Node)


# Training mode.


def set_training(tree: N, selectors: Sequence[Selector], training: bool) -> N:
    """Set `training` in the selected modules and beneath them, or in all.

    Only a module has a mode, so a kind, a predicate, or a selection with no module in it is an
    error. A child that `init` creates takes its parent's mode. So while a module may yet create
    children, a selector that might treat them differently from it is refused.
    """
    if not selectors:
        return map_flags(lambda flags: flags._replace(training=training), tree)
    sites, selector = walk(tree), any_of(selectors)
    modules = [site for site in sites if site.role is Role.MODULE]
    for atom in atoms(selector):
        _check_selects_modules(atom, modules)
    # Each module is asked alone, so `not_(child)` chooses the parent too. `select` would not.
    answer = matcher(selector)
    chosen = [site for site in modules if answer(site) >= Match.BENEATH]
    growing = [site for site in modules if _may_add_children(site.value)]
    # Skip the checks inside `init`, where modules have tags. A selected child may not exist yet,
    # and the edit lasts only for the call.
    if not growing or flags_of(tree).tag is None:
        _check_new_children(selector, growing, training)
        _check_matches(selector, sites, modules, chosen)
    flags = {site: flags_of(site.value)._replace(training=training) for site in chosen}
    return rebuild(sites, flags=flags)


def parse_arguments(given: tuple[Any, ...], mode: Any) -> tuple[Sequence[Selector], bool]:
    """The selectors and the mode that `train` was given. `train(False)` gives only a mode."""
    if len(given) == 1 and mode is True and not is_selector(given[0]):
        given, mode = (), given[0]
    if mode not in (True, False):
        raise TypeError(f"`train` takes True or False, or selectors, not {brief(mode)}.")
    return given, bool(mode)


def _adds_layers(cls: type) -> bool:
    """Whether `init` may give a class's modules new children, as any code that it runs might.

    A class rules that out with `_init_adds_layers = False`. This is not inherited, since a subclass
    may add layers of its own.
    """
    return vars(cls).get("_init_adds_layers", True)


def _may_add_children(module: Node) -> bool:
    """Whether `init` may yet give a module a child that could need a mode of its own."""
    cls = type(module)
    if not is_unfinished(module) or not _adds_layers(cls):
        return False
    schema = schema_of(cls)
    return schema.may_grow or any(schema.kinds[name] is None for name in waiting_fields(module))


def _check_selects_modules(atom: Selector, modules: list[Site]) -> None:
    if not isinstance(atom, str) and not (isinstance(atom, type) and issubclass(atom, Node)):
        raise TypeError(
            f"{brief(atom)} is neither a module class nor a glob. Kinds and functions select "
            "leaves, and only a module has a mode. Write `model.eval(tm.nn.BatchNorm)` or "
            f"`model.eval('blocks.*.norm')`. {_list_classes(modules)}"
        )


def _check_matches(
    selector: Selector, sites: list[Site], modules: list[Site], chosen: list[Site]
) -> None:
    """Refuse a glob that matches no module, and a selector that chooses none."""
    if unmatched := unmatched_globs(selector, modules):
        glob = unmatched[0]
        leaf = next((site for site in sites if match(glob, site) >= Match.BENEATH), None)
        if leaf is None or leaf.owner is None:
            raise no_match_error(glob, [s for s in sites if s.role in (Role.MODULE, Role.BRANCH)])
        raise ValueError(
            f"{glob!r} matches {leaf.path!r}, which is not a module, and only a module has a "
            f"mode. The nearest module is {leaf.owner.path!r}."
        )
    if not chosen:
        name = type(sites[0].value).__name__
        raise ValueError(f"{brief(selector)} matches no module in {name}. {_list_classes(modules)}")


def _list_classes(modules: list[Site]) -> str:
    first = {type(site.value): site.path for site in reversed(modules)}
    classes = dict.fromkeys(type(site.value) for site in modules)
    return f"The model has {listing(f'{cls.__name__} at {first[cls]!r}' for cls in classes)}."


def _check_new_children(selector: Selector, growing: list[Site], training: bool) -> None:
    """Refuse a selector that may choose a future child, but not the module that will create it."""
    for site in growing:
        if flags_of(site.value).training != training and any(
            _may_tell_apart(atom, site) for atom in atoms(selector)
        ):
            maker = repr(site.path) if site.path else type(site.value).__name__
            raise ValueError(
                f"`init` may still give children to {maker}, and they would take its mode, "
                f"whatever {brief(selector)} says of them. Choose the mode afterwards, as in "
                "`model.init(key, inputs).eval(selector)`."
            )


def _may_tell_apart(atom: Selector, maker: Site) -> bool:
    """Whether a class or a glob could match something in a new field, but not the field's owner."""
    if match(atom, maker) >= Match.BENEATH:
        return False
    if not isinstance(atom, str):
        return True
    parts, fields = atom.split("."), fields_of(maker.value)
    for index, part in enumerate(parts):
        start = ".".join(parts[: index + 1] if part == "**" else parts[:index])
        ends_here = pattern(start).fullmatch(dotted(maker.path))
        if ends_here and not holds_modules(fields.get(part)):
            return True
    return False


# Freezing.
#
# A module's flags say either that it is `frozen` whole, or which of its own leaves are frozen.


_LEAF_LIKE = (Role.LEAF, Role.HOLE, Role.UNSET)


def set_frozen(tree: N, selectors: Sequence[Selector], frozen: bool) -> N:
    """Freeze or unfreeze the selected leaves, or all.

    A module becomes `frozen` if a glob or a class selects it whole, also through `not_`. Kinds and
    predicates select only leaves. A tied weight is frozen if its source is, so freezing only an
    alias is an error, and so is unfreezing only one side of a tie.

    A module that `init` has not finished also records the call in its history: see below.
    """
    if not selectors:
        whole = {"frozen": frozen, "frozen_leaves": frozenset(), "freeze_history": None}
        if frozen:
            sites = walk(tree)
            tree = rebuild(sites, _stop_gradients(sites))
        return map_flags(lambda flags: flags._replace(**whole), tree)
    sites, selector = walk(tree), any_of(selectors)
    chosen = select(selectors, sites)
    # Refuse a predicate that needs the value of an unset field, since `init` will not ask it again.
    unset = (site for site in sites if site.role is Role.UNSET)
    refuse_unmade([site for site in unset if match(selector, site) is Match.SILENT])
    for alias, source in _ties(sites):
        sides = [frozen if site in chosen else site.frozen for site in (alias, source)]
        if sides == [True, False] or (alias in chosen and sides == [False, True]):
            raise _one_side_error(alias, source)
    leaves = _own_leaves(sites)
    flags = _flags_after(sites, leaves, chosen, frozen)
    for site in leaves:
        if _keeps_history(site.value):
            answers = tuple((leaf.local_path, leaf in chosen) for leaf in leaves[site])
            seen = for_subtree(selector, _classes_above(site))  # pyright: ignore[reportArgumentType]
            call = Freeze(seen, frozen, site.path, answers)
            old = _history_of(site.value)
            history = old._replace(calls=(*old.calls, call))
            flags[site] = flags.get(site, flags_of(site.value))._replace(freeze_history=history)
    return rebuild(sites, _stop_gradients(s for s in sites if frozen and s in chosen), flags)


def _stop_gradients(sites: Iterable[Site]) -> dict[Site, Any]:
    """`stop_gradient` of each traced array, so that freezing works inside a loss.

    State and logs are left as the same objects, by which `apply` passes their updates back.
    """
    traced = [s for s in sites if is_tracer(s.value) and not is_kind(s.kind, (State, Log))]
    return {site: jax.lax.stop_gradient(site.value) for site in traced}


def check_frozen_ties(sites: list[Site]) -> None:
    """Refuse a tied weight that is frozen under one of its paths, and would be trained anyway."""
    for alias, source in _ties(sites):
        if alias.frozen and not source.frozen:
            raise _one_side_error(alias, source)


def _ties(sites: list[Site]) -> list[tuple[Site, Site]]:
    """Each weight that is an alias, with its source."""
    aliases = [s for s in sites if s.facts.sources and is_kind(s.kind, Parameter) and s.source]
    places = {site.path: site for site in sites} if aliases else {}
    return [(site, places[path]) for site in aliases if (path := site.source) in places]


def _one_side_error(alias: Site, source: Site) -> ValueError:
    return ValueError(
        f"{alias.path!r} is tied to {source.path!r}. They are one weight, so one cannot be frozen "
        f"while the other is trained. Give `freeze` or `unfreeze` both at once: "
        f"`model.freeze({alias.path!r}, {source.path!r})`."
    )


def _own_leaves(sites: list[Site]) -> dict[Site, list[Site]]:
    """Each module, parents first, with the leaves that are not in a child."""
    leaves: dict[Site, list[Site]] = {}
    for site in sites:
        if site.role is Role.MODULE:
            leaves[site] = []
        elif site.role in _LEAF_LIKE and site.owner is not None:
            leaves[site.owner].append(site)
    return leaves


def _flags_after(
    sites: list[Site], modules: dict[Site, list[Site]], chosen: set[Site], frozen: bool
) -> dict[Site, Flags]:
    """The new flags of each of `modules` that changes. They are given with their own leaves."""
    partly_unfrozen: set[Site | None] = set()  # modules with something unfrozen beneath them
    for site in () if frozen else reversed(sites):
        if site in chosen or site in partly_unfrozen:
            partly_unfrozen.add(site.owner)
    flags: dict[Site, Flags] = {}
    for site, leaves in modules.items():
        old = flags_of(site.value)
        whole = frozen if site in chosen else old.frozen and site not in partly_unfrozen
        own = [] if whole else leaves
        named = [leaf.local_path for leaf in own if (frozen if leaf in chosen else leaf.frozen)]
        if (whole, frozenset(named)) != (old.frozen, old.frozen_leaves):
            flags[site] = old._replace(frozen=whole, frozen_leaves=frozenset(named))
    return flags


def frozen_by_leaf(module: Node) -> Flags:
    """The flags for a frozen module that has been given a child that is not frozen.

    It is no longer frozen whole, so its own leaves are listed as frozen one by one.
    """
    sites = walk(module)
    own = frozenset(leaf.local_path for leaf in _own_leaves(sites)[sites[0]])
    history = _history_of(module) if _keeps_history(module) else None
    return flags_of(module)._replace(frozen=False, frozen_leaves=own, freeze_history=history)


# Freezing before `init`.
#
# A selector cannot see what `init` has yet to create. So a module that `init` has not finished
# keeps a `History` of the calls to `freeze` and `unfreeze`. Each child that it creates gets a copy,
# and `init` ends by replaying them all. The history holds the selectors, so one that is a `lambda`
# keeps the model from being pickled until then.


def with_freezes_replayed(model: N) -> N:
    """The model as if `init` had come before each `freeze` and `unfreeze`."""
    if not any(flags_of(module).freeze_history for module in modules_in(model)):
        return model
    sites = walk(model)
    flags: dict[Site, Flags] = {}
    partly_frozen: set[Site | None] = set()  # modules with a child that is not frozen whole
    for site in reversed(sites):
        if site.role is Role.MODULE:
            flags[site] = _replay_history(site.value)
            if flags[site].frozen and site in partly_frozen:
                flags[site] = frozen_by_leaf(with_flags(site.value, flags[site]))
            if not flags[site].frozen:
                partly_frozen.add(site.owner)
    return rebuild(sites, flags=flags)


def _replay_history(module: Any) -> Flags:
    """A module's flags after the calls in its history, which stays if a later `init` needs it."""
    flags = flags_of(module)
    if (history := flags.freeze_history) is None:
        return flags
    flags = flags._replace(frozen=history.frozen, frozen_leaves=history.frozen_leaves)
    is_needed = _may_gain_paths(module)
    for call in history.calls:
        sites = walk_from(Site(call.path, with_flags(module, flags)))
        root, leaves = sites[0], _own_leaves(sites)[sites[0]]
        chosen, answers = select_any(call.selector, sites), dict(call.answers)
        # A predicate may answer differently now, so a leaf that it has seen keeps its old answer.
        for leaf in leaves:
            if leaf.local_path in answers:
                (chosen.add if answers[leaf.local_path] else chosen.discard)(leaf)
            elif leaf.role is Role.UNSET and match(call.selector, leaf) is Match.SILENT:
                is_needed = True
        flags = _flags_after(sites, {root: leaves}, chosen, call.frozen).get(root, flags)
    return flags if is_needed else flags._replace(freeze_history=None)


def inherited_history(new: Site, maker: Site) -> History | None:
    """The history of a module that `maker` creates in `init`: its own, and then the maker's."""
    flags = flags_of(maker.value)
    # A maker that was frozen whole freezes the new module whole, whatever that was told before.
    if flags.freeze_history is None:
        return None if flags.frozen else flags_of(new.value).freeze_history
    own = History(True, frozenset(), ()) if flags.freeze_history.frozen else _history_of(new.value)
    step, classes = relative(new.path, maker.path), _classes_above(new, maker)
    calls = [
        Freeze(for_subtree(call.selector, classes), call.frozen, join(call.path, step))
        for call in flags.freeze_history.calls
    ]
    return own._replace(calls=(*own.calls, *calls))


def _history_of(module: Node) -> History:
    """A module's history, or an empty one that starts from how it is frozen now."""
    flags = flags_of(module)
    return flags.freeze_history or History(flags.frozen, flags.frozen_leaves, ())


def _keeps_history(module: Node) -> bool:
    return flags_of(module).freeze_history is not None or _may_gain_paths(module)


def _may_gain_paths(module: Node) -> bool:
    """Whether `init` may add fields. If it only fills declared ones, no history is needed."""
    cls = type(module)
    return is_unfinished(module) and (_adds_layers(cls) or schema_of(cls).may_grow)


def _classes_above(site: Site, top: Site | None = None) -> frozenset[type]:
    """The classes of all that holds a site, as far up as `top`."""
    classes: set[type] = set()
    while site is not top and site.parent is not None:
        site = site.parent
        classes.add(type(site.value))
    return frozenset(classes)
