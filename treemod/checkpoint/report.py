"""Say how a checkpoint does not fit a tree, and what would make it."""

import collections
import itertools
from collections.abc import Callable

from treemod.checkpoint.matching import Matching, Slot
from treemod.checkpoint.renaming import renamed_if_possible
from treemod.core.kinds import OptState, is_kind
from treemod.core.wording import nearest, printable

_TRIED = 8  # how many of the model's commonest prefixes are tried on the entries


def report(matching: Matching, missing: list[Slot], transformed: bool) -> str:
    """Every fault, one to a line; empty if there is none."""
    entries, noun = matching.contents.entries, matching.contents.noun
    sections = {
        f"Missing from the {noun}": [f"{slot.path}: {slot.form}" for slot in missing],
        f"Unexpected in the {noun}": [
            f"{_shown(path, name)}: {entries[name].describe()}{_tie_note(matching, path)}"
            for path, name in matching.unexpected.items()
        ],
        "Of another shape or type": [
            f"{_shown(path, matching.sources[path])}: {why}"
            for path, why in matching.misfits.items()
        ],
    }
    lines = [
        line
        for title, faults in sections.items()
        if faults
        for line in (f"{title} ({len(faults)}):", *(f"  {printable(fault)}" for fault in faults))
    ]
    if missing and matching.unexpected:
        lines += _hints(matching, missing, transformed)
    return "\n".join(lines)


def _shown(path: str, name: str) -> str:
    return path if path == name else f"{path} (renamed from {name})"


def _tie_note(matching: Matching, path: str) -> str:
    source = matching.ties.get(path)
    return "" if source is None else f" (the model ties it to {source!r}, and stores only that)"


def _hints(matching: Matching, missing: list[Slot], transformed: bool) -> list[str]:
    hints = _stack_hints(matching, missing) or _prefix_hints(matching, missing)
    is_torch = any(path.endswith("weight") for path in matching.unexpected)
    is_ours = any(slot.site.owner and not slot.path.endswith("weight") for slot in missing)
    if is_torch and is_ours and not transformed:  # `from_torch` always gives a `transform`
        hints.append("For PyTorch's names and layouts, pass `**tm.from_torch(model, rename=...)`.")
    stray = next(iter(matching.unexpected))
    if not hints and (close := nearest(stray, [slot.path for slot in missing])):
        hints.append(f"The model has no {stray!r}.{close}")
    return hints


def _stack_hints(matching: Matching, missing: list[Slot]) -> list[str]:
    """Advice for an optimizer's state that has a list where the checkpoint has one array."""
    listed: set[str] = set()
    for site in (slot.site for slot in missing if is_kind(slot.site.kind, OptState)):
        while site.parent is not None and isinstance(site.parent.value, list):
            site = site.parent
        if isinstance(site.value, list):
            listed.add(f".{site.key}")
    if not any(path.endswith(tuple(listed)) for path in matching.unexpected):
        return []
    return [
        "This optimizer keeps state for each layer of a stack, but the saved one took a stack for "
        "one weight. To go on as it did, load into `tm.Optimizer(tx, unstack=False).init(model)`."
    ]


def _prefix_hints(matching: Matching, missing: list[Slot]) -> list[str]:
    """Advice on the prefix that makes the most entries fit, once taken off them or put on."""
    strays = dict.fromkeys(matching.unexpected.values())
    wanted = {s.path for slot in missing for s in (slot, *matching.slices.get(slot.path, ()))}

    def fits(name: str) -> bool:
        return not wanted.isdisjoint(renamed_if_possible(matching.rename, name))

    extra = collections.Counter(
        start for name in strays for start in _starts(name) if fits(name.removeprefix(start))
    )
    lacking = _lacking(list(strays), [slot.path for slot in missing], fits)
    if not (most := max([0, *extra.values(), *lacking.values()])):
        return []
    if not (starts := [start for start, count in extra.items() if count == most]):
        start = lacking.most_common(1)[0][0]
        if f".{matching.contents.prefix}".endswith(f".{start}"):
            return [f"The model's paths start with {start!r} too, so leave it out of `prefix`."]
        return [f"The names lack {start!r}. Have `rename` start with `{start!r} + name`."]
    start = starts[0]
    if any(not name.startswith(start) for name in matching.slots):  # `prefix` would drop these
        fix = f"Have `rename` start with `name.removeprefix({start!r})`."
    else:
        prefixes = (matching.contents.prefix + each[:-1] for each in starts[:3])
        fix = f"Pass {' or '.join(f'`prefix={prefix!r}`' for prefix in prefixes)}."
    return [f"Names start with {start!r}, and the model's paths do not. {fix}"]


def _lacking(
    names: list[str], paths: list[str], fits: Callable[[str], bool]
) -> collections.Counter[str]:
    common = collections.Counter(start for path in paths for start in _starts(path))
    return collections.Counter(
        start for start, _ in common.most_common(_TRIED) for name in names if fits(start + name)
    )


def _starts(name: str) -> list[str]:
    """`a.` and `a.b.` for `a.b.c`."""
    return list(itertools.accumulate(f"{part}." for part in name.split(".")[:-1]))
