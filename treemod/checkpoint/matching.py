"""Pair a checkpoint's entries with a tree's leaves, and say what does not pair."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, TypeAlias

import numpy as np

from treemod.checkpoint.format import Contents, Form, category, checked_form
from treemod.core.kinds import OptState, State, is_kind
from treemod.core.paths import Role, Site, by_path, lineage, slices_of
from treemod.core.wording import brief, nearest, printable
from treemod.nn.remat import Remat
from treemod.pickling import added_fields

# What a `rename` gives, and what `from_torch` tells `load` through it.


Rename: TypeAlias = Callable[[str], str | Sequence[str] | None]


class Term(str):
    """The path of a leaf that is the sum of two entries, as PyTorch's recurrent biases are."""


class TorchRename(NamedTuple):
    """The `rename` of `from_torch`."""

    function: Rename
    relaid: Set[str]  # the paths whose arrays its `transform` lays out anew

    def __call__(self, name: str) -> str | Sequence[str] | None:
        return self.function(name)


def renamed(rename: Rename | None, name: str) -> tuple[str, ...]:
    """The paths that an entry is meant for."""
    paths = name if rename is None else rename(name)
    paths = () if paths is None else (paths,) if isinstance(paths, str) else paths
    if not isinstance(paths, tuple | list) or not all(isinstance(path, str) for path in paths):
        raise TypeError(
            f"`rename` must give a path, a tuple of paths or None, but for {name!r} it gave "
            f"{brief(paths)}."
        )
    return tuple(paths)


def renamed_if_possible(rename: Rename | None, name: str) -> tuple[str, ...]:
    """The same, for a name that is not stored, which `rename` may not have been written for."""
    try:
        return renamed(rename, name)
    except Exception:
        return ()


# Pair a checkpoint's entries with a tree's leaves, and note all that does not pair.


class Slot(NamedTuple):
    """What one array may fill: a leaf, or one slice of a stacked leaf."""

    path: str
    site: Site
    form: Form
    position: tuple[int, ...] = ()  # of the slice


class Matching:
    """The slots that each entry fills, and the faults found so far."""

    def __init__(self, sites: list[Site], contents: Contents, rename: Rename | None) -> None:
        self.sites, self.contents, self.rename = sites, contents, rename
        self.entries = contents.entries | contents.aliases
        leaves = by_path(sites, "load").items()
        self.leaves = {path: Slot(path, site, checked_form(site, "load")) for path, site in leaves}
        self.slices = {path: _sliced(leaf) for path, leaf in self.leaves.items()}
        self.known = {s.path: s for each in self.slices.values() for s in each} | self.leaves
        self.ties = self._ties(sites)
        self.with_leaves = {(s.owner, s.field) for s in sites if s.role in (Role.LEAF, Role.HOLE)}
        self.slots: dict[str, list[Slot]] = collections.defaultdict(list)
        self.sources: dict[str, str] = {}  # the name of the entry for each path
        self.lone_terms: dict[str, str] = {}  # the same, for a sum that has only one of its two
        # The entries that are meant for each path, with the path as `rename` gave it for them.
        self.offers: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        self.unexpected: dict[str, str] = {}
        self.misfits: dict[str, str] = {}
        # Skip the entries of filtered-out leaves. An entry for a tied alias is still reported.
        holes = [s for s in sites if s.role is Role.HOLE and s.path not in self.ties]
        self.unwanted = {path: site for site in holes for path in (site.path, *slices_of(site))}
        self.skipped: dict[str, Site] = {}  # by the name of the entry
        given = [(name, path) for name in contents.entries for path in renamed(rename, name)]
        taken = {path for _, path in given}
        for name, path in given:
            is_placed = path in self.known or self._hole(path)
            if not is_placed and (own := self._through_remat(path)) not in taken:
                taken.add(path := own)
            if path in self.known:
                self._pair(name, path)
            elif hole := self._hole(path):
                self.skipped[name] = hole
            else:
                self.unexpected[path] = name
                self.offers[path].append((name, path))
        self._pair_aliases()
        for path, name in self.lone_terms.items():
            self.misfits[path] = f"it is the sum of two entries, and the {contents.noun} has one"
            self.slots[name] = [slot for slot in self.slots[name] if slot.path != path]

    def _ties(self, sites: list[Site]) -> dict[str, str]:
        """The source of each tied leaf, and of each of its slices."""
        ties: dict[str, str] = {}
        for site in sites:
            if (source := site.source) is not None:
                slices = (slot.path for slot in self.slices.get(source, ()))
                ties |= {site.path: source, **dict(zip(slices_of(site), slices, strict=False))}
        return ties

    def _hole(self, path: str) -> Site | None:
        """The filtered-out place at or above a path, if any."""
        return next(filter(None, map(self.unwanted.get, lineage(path))), None)

    def _through_remat(self, path: str) -> str:
        """The model's own spelling of a path that has other `Remat` levels; else that path."""
        # `from_torch` has its own spellings, and PyTorch's `DataParallel` puts `module` in front.
        is_theirs = self.contents.foreign and path.startswith("module.")
        if is_theirs or isinstance(self.rename, TorchRename):
            return path
        if len(found := self._by_bare_path.get(_bare(path), {})) == 1:
            ((own, site),) = found.items()
            rest = iter(path.split("."))  # each `in` goes on from the last, so the order counts
            if site.owner is not None and all(part in rest for part in _required(own, site)):
                return own
        return path

    @functools.cached_property
    def _by_bare_path(self) -> dict[str, dict[str, Site]]:
        found: dict[str, dict[str, Site]] = collections.defaultdict(dict)
        for site in (site for site in self.sites if site.role in (Role.LEAF, Role.HOLE)):
            for path in (site.path, *slices_of(site)):
                found[_bare(path)][path] = site
        return found

    def _rival(self, path: str) -> str | None:
        """The entry that leaves no room for another at this path."""
        if isinstance(path, Term) and path in self.lone_terms:
            return None
        slot = self.known[path]
        overlaps = [slot.site.path] if slot.position else [s.path for s in self.slices[path]]
        return next((self.sources[p] for p in (path, *overlaps) if p in self.sources), None)

    def _pair(self, name: str, path: str) -> None:
        if (rival := self._rival(path)) is not None:
            raise ValueError(
                f"The entries {rival!r} and {name!r} would both fill {path!r}. Have `rename` give "
                "None for one of them."
            )
        self.slots[name].append(self.known[path]._replace(path=path))  # `path` may be a `Term`
        self.offers[path].append((name, path))
        if path in self.lone_terms:
            name = f"{self.lone_terms.pop(path)} + {name}"
        elif isinstance(path, Term):
            self.lone_terms[path] = name
        self.sources[path] = name

    def _pair_aliases(self) -> None:
        """An entry's other names fill only what is still empty. It is then not unexpected."""
        for alias, entry in self.contents.aliases.items():
            for path in renamed_if_possible(self.rename, alias):
                if path in self.known and self._rival(path) is None:
                    self._pair(alias, path)
                    self.unexpected = {
                        stray: name
                        for stray, name in self.unexpected.items()
                        if self.entries[name] is not entry or stray in self.ties
                    }

    def fits(self, slot: Slot, given: Form) -> bool:
        """Whether an array of this form can fill the slot. If not, that is noted."""
        wanted, sorts = slot.form, (category(given.dtype), category(slot.form.dtype))
        if given.key or wanted.key:  # a legacy key and a typed one have the same data
            alike = given.dtype == wanted.dtype and len({given.key, wanted.key} - {None}) == 1
        else:  # `0` may stand for `0.0`, but an array of integers may be quantized weights
            alike = sorts[0] is sorts[1] or (not given.shape and sorts == (np.integer, np.floating))
        if alike and given.shape == wanted.shape:
            return True
        self.misfits[slot.path] = f"{given} in the {self.contents.noun}, {wanted} in the model"
        return False

    def newer_than_file(self) -> dict[Site, Slot]:
        """The state that a layer has gained since it was saved.

        Nothing fills it, though the field before it is filled, or has nothing to fill.
        """
        slots = [slot for each in self.slots.values() for slot in each]
        filled = {(slot.site.owner, slot.site.field) for slot in slots}
        return {
            site: leaf
            for leaf in self.leaves.values()
            if (owner := (site := leaf.site).owner) is not None
            and is_kind(site.kind, State)
            and (owner, site.field) not in filled
            and (before := added_fields(type(owner.value)).get(site.field)) is not None
            and ((owner, before) in filled or (owner, before) not in self.with_leaves)
        }

    def missing(self, excused: Callable[[Site], bool]) -> list[Slot]:
        """The leaves that no entry fills; of one that is filled in part, the other slices."""
        missing: list[Slot] = []
        for path, leaf in self.leaves.items():
            if path not in self.sources and not excused(leaf.site):
                absent = [slot for slot in self.slices[path] if slot.path not in self.sources]
                missing += [leaf] if len(absent) == len(self.slices[path]) else absent
        return missing


def _bare(path: str) -> str:
    """A path without any level that a `Remat` could have added."""
    *levels, name = path.split(".")
    return ".".join([*(level for level in levels if level != "module"), name])


def _required(path: str, site: Site) -> list[str]:
    """The levels of a leaf's path, or of a slice's, but for those that a `Remat` did add."""
    if is_kind(site.kind, OptState):  # an optimizer knows the model's paths only as text
        return _bare(path).split(".")
    levels = path.split(".")
    while site.parent is not None:
        if site.key == "module" and isinstance(site.parent.value, Remat):
            del levels[site.path.count(".")]
        site = site.parent
    return levels


def _sliced(leaf: Slot) -> list[Slot]:
    return [
        Slot(path, leaf.site, leaf.form._replace(shape=leaf.form.shape[len(index) :]), index)
        for path, index in slices_of(leaf.site).items()
    ]


# Say how a checkpoint does not fit a tree, and what would make it.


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
