"""Set the training mode of the modules that a selector chooses."""

from collections.abc import Sequence
from typing import Any, TypeVar

from treemod.core.fields import schema_of
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.storage import (
    Node,
    fields_of,
    flags_of,
    holds_modules,
    is_unfinished,
    map_flags,
    waiting_fields,
)
from treemod.core.wording import brief, listing
from treemod.edit import globs
from treemod.edit.selectors import Match, Selector, any_of, atoms, is_selector, match, matcher

N = TypeVar("N", bound=Node)


def parse_arguments(given: tuple[Any, ...], mode: Any) -> tuple[Sequence[Selector], bool]:
    """The selectors and the mode that `train` was given. A mode may come alone, by position."""
    if len(given) == 1 and mode is True and not is_selector(given[0]):
        given, mode = (), given[0]
    if mode not in (True, False):
        raise TypeError(f"`train` takes True or False, or selectors, not {brief(mode)}.")
    return given, bool(mode)


def set_training(tree: N, selectors: Sequence[Selector], training: bool) -> N:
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
    # Inside `init`, a child may be yet to come, and the edit lasts only for the call.
    if not growing or flags_of(tree).tag is None:
        _check_new_children(selector, growing, training)
        _check_matches(selector, sites, modules, chosen)
    flags = {site: flags_of(site.value)._replace(training=training) for site in chosen}
    return rebuild(sites, flags=flags)


def _may_add_children(module: Node) -> bool:
    cls = type(module)
    if not is_unfinished(module) or cls.__module__.startswith("treemod."):
        return False
    schema = schema_of(cls)
    return schema.may_grow or any(schema.kinds[name] is None for name in waiting_fields(module))


def _check_selects_modules(atom: Selector, modules: list[Site]) -> None:
    if not isinstance(atom, str) and not (isinstance(atom, type) and issubclass(atom, Node)):
        raise TypeError(
            f"{brief(atom)} is neither a module class nor a glob. Kinds and functions select "
            "leaves, and only a module has a mode. Write `model.eval(tm.nn.BatchNorm)` or "
            f"`model.eval('blocks.*.norm')`. {_classes(modules)}"
        )


def _check_matches(
    selector: Selector, sites: list[Site], modules: list[Site], chosen: list[Site]
) -> None:
    written = [atom for atom in atoms(selector) if isinstance(atom, str)]
    if (glob := globs.first_unmatched(written, modules)) is not None:
        leaf = next((site for site in sites if match(glob, site) >= Match.BENEATH), None)
        if leaf is None or leaf.owner is None:
            raise globs.no_match(glob, [s for s in sites if s.role in (Role.MODULE, Role.BRANCH)])
        raise ValueError(
            f"{glob!r} matches {leaf.path!r}, which is not a module, and only a module has a "
            f"mode. The nearest module is {leaf.owner.path!r}."
        )
    if not chosen:
        name = type(sites[0].value).__name__
        raise ValueError(f"{brief(selector)} matches no module in {name}. {_classes(modules)}")


def _classes(modules: list[Site]) -> str:
    first = {type(site.value): site.path for site in reversed(modules)}
    classes = dict.fromkeys(type(site.value) for site in modules)
    return f"The model has {listing(f'{cls.__name__} at {first[cls]!r}' for cls in classes)}."


def _check_new_children(selector: Selector, growing: list[Site], training: bool) -> None:
    """A child that `init` makes gets its maker's mode, so the selector must treat them alike."""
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
        ends_here = globs.pattern(start).fullmatch(globs.dotted(maker.path))
        if ends_here and not holds_modules(fields.get(part)):
            return True
    return False
