"""A module as a compact outline, for `repr` and for treescope."""

from collections.abc import Callable, Iterable
from typing import Any

from treemod.core.paths import Role, Site, walk
from treemod.core.spec import Flags, Stage
from treemod.core.storage import Draft, Node, fields_of, flags_of, storage
from treemod.core.wording import printable
from treemod.placement.devices import device_name
from treemod.summary.rows import follows
from treemod.summary.table import TIMES
from treemod.summary.text import encodable, stdout_options
from treemod.summary.values import ShownSettings, contents_text, is_hidden, result_text, value_text

_WIDTH = 88
_Lines = list[str]


def outline(module: Node, generic_repr: Callable[..., str]) -> str:
    """Write a module's `repr`. A child whose `__repr__` is not `generic_repr` gives its own."""
    if type(storage(module)[1]) is Draft:
        return f"{type(module).__name__}(<under construction>)"
    sites, settings = walk(module, statics=True), ShownSettings()
    items: dict[Site, list[tuple[Any, _Lines]]] = {}  # each site's children, the last first
    holders: set[Site] = set()  # the sites with a module beneath them
    for site in reversed(sites):
        parent, value = site.parent, site.value
        inside = items.pop(site, [])[::-1]
        if parent is not None and not _is_shown(site, parent, settings):
            continue
        if site.role is Role.MODULE and parent and type(value).__repr__ is not generic_repr:
            lines = repr(value).splitlines() or [""]
        elif site.role is Role.MODULE:
            lines = _module(site, inside, site in holders)
        elif site.role is Role.BRANCH and site in holders:
            lines = _container(value, inside)
        else:
            lines = [value_text(value) if site.role is Role.STATIC else contents_text(value)]
        if parent is None:
            text = "\n".join(map(printable, lines))
            return text if text.isascii() else encodable(text, stdout_options())
        if site.role is Role.MODULE or site in holders:
            holders.add(parent)
        items.setdefault(parent, []).append((site.key, lines))
    raise AssertionError("The first site is the root.")


def _is_shown(site: Site, parent: Site, settings: ShownSettings) -> bool:
    if parent.role is not Role.MODULE:
        return True
    layout = storage(parent.value)[1].layout
    if site.key in layout.statics:
        return site.key in settings.shown(layout)
    return site.role is not Role.UNSET and not is_hidden(layout.cls, site.key)


def _module(site: Site, inside: list[tuple[Any, _Lines]], has_children: bool) -> _Lines:
    """Write settings, then arrays and children. In a `Sequential`, functions keep their place."""
    statics = storage(site.value)[1].layout.statics
    is_chain = has_children and issubclass(type(site.value), Iterable)
    settings = [item for item in inside if item[0] in statics and not is_chain]
    rest = [item for item in inside if item[0] not in statics or is_chain]
    flags = _flags(flags_of(site.value), site.owner and flags_of(site.owner.value))
    short = [f"{key}={lines[0]}" for key, lines in settings]
    short += [f"{name}={value_text(value)}" for name, value in flags.items()]
    short += filter(None, [result_text(site.value)])
    start = f"{type(site.value).__name__}("
    if has_children:
        return _bracket(start, [*_pack(short), *_fold(rest, "{}=")], ")")
    arrays = [f"{key}={lines[0]}" for key, lines in rest]
    line = f"{start}{', '.join(short + arrays)})"
    return [line] if len(line) <= _WIDTH else _bracket(start, _pack(short) + _pack(arrays), ")")


def _flags(flags: Flags, above: Flags | None) -> dict[str, object]:
    """Pick the flags that differ from the parent's, or for the root from a ready model's."""
    above = above or Flags(stage=Stage.READY)
    shown: dict[str, object] = {} if flags.name is None else {"name": flags.name}
    if flags.device is not None and flags.device != above.device:
        shown["device"] = device_name(flags.device)
    if flags.dtype is not None and (above.dtype is None or flags.dtype != above.dtype):
        shown["dtype"] = flags.dtype
    for name in ("training", "frozen"):
        if getattr(flags, name) != getattr(above, name):
            shown[name] = getattr(flags, name)
    if flags.frozen_leaves:
        shown["frozen"] = sorted(flags.frozen_leaves)
    if flags.stage is not Stage.READY and above.stage is Stage.READY:
        shown["initialized"] = False
    return shown


def _container(value: Any, inside: list[tuple[Any, _Lines]]) -> _Lines:
    if isinstance(value, dict):
        return _bracket("{", _fold(inside, "{!r}: "), "}")
    if isinstance(value, list | tuple):
        brackets = "[]" if isinstance(value, list) else "()"
        return _bracket(brackets[0], _fold(inside, ""), brackets[1])
    return _bracket(f"{type(value).__name__}(", _fold(inside, "{}="), ")")


def _fold(items: list[tuple[Any, _Lines]], label: str) -> list[_Lines]:
    """Label each item, and write a run of identical, numbered modules once."""
    runs: list[tuple[list[Any], _Lines]] = []
    for key, lines in items:
        alike = runs and lines == runs[-1][1] and lines[-1].endswith(")")
        if alike and follows(str(runs[-1][0][-1]), str(key)):
            runs[-1][0].append(key)
        else:
            runs.append(([key], lines))
    parts = []
    for keys, lines in runs:
        start = label.format(keys[0] if len(keys) == 1 else f"{keys[0]}..{keys[-1]}")
        count = f"{len(keys)} {TIMES} " if len(keys) > 1 else ""
        parts.append([start + count + lines[0], *lines[1:]])
    return parts


def _pack(texts: list[str]) -> list[_Lines]:
    """Put as many short items on a line as fit."""
    lines: list[str] = []
    for text in texts:
        if lines and len(lines[-1]) + len(text) + 2 <= _WIDTH:
            lines[-1] += f", {text}"
        else:
            lines.append(text)
    return [[line] for line in lines]


def _bracket(start: str, parts: list[_Lines], end: str) -> _Lines:
    lines = [start]
    for part in parts:
        lines += [f"  {line}" for line in part]
        lines[-1] += ","
    return [*lines, end]


def _plain(value: Any) -> Any:
    """Convert to plain lists and dicts, which treescope knows only by their exact type."""
    if isinstance(value, list):
        return list(map(_plain, value))
    return {k: _plain(item) for k, item in value.items()} if isinstance(value, dict) else value


def for_treescope(module: Node, path: Any, subtree_renderer: Any) -> Any:
    """Give treescope a module's fields, leaving out the same ones as `outline`."""
    import treescope

    cls, settings = type(module), ShownSettings()
    layout = storage(module)[1].layout
    attributes = {
        name: _plain(value)
        for name, value in fields_of(module).items()
        if (name in settings.shown(layout) if name in layout.statics else not is_hidden(cls, name))
    }
    return treescope.repr_lib.render_object_constructor(
        object_type=cls,
        attributes=attributes | _flags(flags_of(module), None),
        path=path,
        subtree_renderer=subtree_renderer,
        color=treescope.formatting_util.color_from_string(cls.__qualname__),
    )
