"""Pair a file's entries with a tree's leaves, and account for all that does not pair."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from treemod.checkpoint.format import Form, category
from treemod.checkpoint.leaves import by_path, checked_form, slices_of
from treemod.checkpoint.reading import Entry
from treemod.checkpoint.renaming import Rename, Term, TorchRename, renamed
from treemod.core.kinds import State, is_kind
from treemod.core.paths import Role, Site
from treemod.core.wording import nearest
from treemod.placement.pickling import added_fields


class Slot(NamedTuple):
    """What one array may fill: a leaf, or one slice of a stacked leaf."""

    path: str
    site: Site
    form: Form
    position: tuple[int, ...] = ()  # of the slice


class Matching:
    """The slots that each entry fills, and the faults found so far."""

    def __init__(self, sites: list[Site], names: Iterable[str], rename: Rename | None) -> None:
        leaves = by_path(sites, "load").items()
        self.leaves = {path: Slot(path, site, checked_form(site, "load")) for path, site in leaves}
        self.slices = {path: _sliced(leaf) for path, leaf in self.leaves.items()}
        self.slots: dict[str, list[Slot]] = collections.defaultdict(list)
        self.sources: dict[str, str] = {}  # the name of the entry for each path
        self.lone_terms: dict[str, str] = {}  # the same, for a sum that has only one of its two
        self.from_torch = isinstance(rename, TorchRename)
        self.unexpected: dict[str, str] = {}
        self.misfits: dict[str, str] = {}
        self.aliases = {site.path: site.source for site in sites if site.source is not None}
        # Skip the entries of filtered-out leaves. An entry for a tied alias is still reported.
        holes = [s for s in sites if s.role is Role.HOLE and s.path not in self.aliases]
        unwanted = {path for site in holes for path in (site.path, *slices_of(site))}
        known = {s.path: s for each in self.slices.values() for s in each} | self.leaves
        for name in names:
            for path in renamed(rename, name):
                if path in known:
                    self._pair(name, known[path]._replace(path=path))  # `path` may be a `Term`
                elif not _is_beneath(path, unwanted):
                    self.unexpected[path] = name
        for path, name in self.lone_terms.items():
            self.misfits[path] = "it is the sum of two entries, and the file lacks the other"
            self.slots[name] = [slot for slot in self.slots[name] if slot.path != path]

    def _pair(self, name: str, slot: Slot) -> None:
        self.slots[name].append(slot)
        if isinstance(slot.path, Term) and slot.path in self.lone_terms:
            self.sources[slot.path] = f"{self.lone_terms.pop(slot.path)} + {name}"
            return
        rivals = [slot.site.path] if slot.position else [s.path for s in self.slices[slot.path]]
        for path in (slot.path, *rivals):
            if path in self.sources:
                raise ValueError(
                    f"The entries {self.sources[path]!r} and {name!r} would both fill "
                    f"{slot.path!r}. Have `rename` give None for one of them."
                )
        self.sources[slot.path] = name
        if isinstance(slot.path, Term):
            self.lone_terms[slot.path] = name

    def fits(self, slot: Slot, given: Form) -> bool:
        """Whether an array of this form can fill the slot. If not, that is noted."""
        wanted, sorts = slot.form, (category(given.dtype), category(slot.form.dtype))
        if given.key or wanted.key:  # a legacy key and a typed one have the same data
            alike = given.dtype == wanted.dtype and len({given.key, wanted.key} - {None}) == 1
        else:  # `0` may stand for `0.0`, but an array of integers may be quantized weights
            alike = sorts[0] is sorts[1] or (not given.shape and sorts == (np.integer, np.floating))
        if alike and given.shape == wanted.shape:
            return True
        self.misfits[slot.path] = f"{given} in the file, {wanted} in the model"
        return False

    def newer_than_file(self) -> dict[Site, Slot]:
        """The state that a layer has gained since it was saved: only the one before is filled."""
        slots = [slot for each in self.slots.values() for slot in each]
        filled = {(slot.site.owner, slot.site.field) for slot in slots}
        return {
            site: leaf
            for leaf in self.leaves.values()
            if (owner := (site := leaf.site).owner) is not None
            and is_kind(site.kind, State)
            and (owner, site.field) not in filled
            and (owner, added_fields(type(owner.value)).get(site.field)) in filled
        }

    def missing(self, excused: Callable[[Site], bool]) -> list[Slot]:
        """The leaves that no entry fills; of one that is filled in part, the other slices."""
        missing: list[Slot] = []
        for path, leaf in self.leaves.items():
            if path not in self.sources and not excused(leaf.site):
                absent = [slot for slot in self.slices[path] if slot.path not in self.sources]
                missing += [leaf] if len(absent) == len(self.slices[path]) else absent
        return missing

    def report(self, missing: list[Slot], entries: Mapping[str, Entry]) -> str:
        """Every fault, one to a line; empty if there is none."""
        sections = {
            "Missing from the file": [f"{slot.path}: {slot.form}" for slot in missing],
            "Unexpected in the file": [
                f"{_shown(path, name)}: {entries[name].form}{self._tie_note(path)}"
                for path, name in self.unexpected.items()
            ],
            "Of another shape or type": [
                f"{_shown(path, self.sources[path])}: {why}" for path, why in self.misfits.items()
            ],
        }
        lines = [
            line
            for title, faults in sections.items()
            if faults
            for line in (f"{title} ({len(faults)}):", *(f"  {fault}" for fault in faults))
        ]
        return "\n".join([*lines, *self._hints([slot.path for slot in missing])])

    def _tie_note(self, path: str) -> str:
        source = self.aliases.get(path)
        return "" if source is None else f" (the model ties it to {source!r}, and stores only that)"

    def _hints(self, missing: list[str]) -> list[str]:
        stray = next(iter(self.unexpected), None)
        if stray is None or not missing:
            return []
        if not self.from_torch and any(path.endswith("weight") for path in self.unexpected):
            return ["For PyTorch's names and layouts, pass `**tm.from_torch(model, rename=...)`."]
        close = nearest(stray, missing)
        return [f"The model has no {stray!r}.{close}"] if close else []


def _sliced(leaf: Slot) -> list[Slot]:
    return [
        Slot(path, leaf.site, leaf.form._replace(shape=leaf.form.shape[len(index) :]), index)
        for path, index in slices_of(leaf.site).items()
    ]


def _is_beneath(path: str, roots: set[str]) -> bool:
    while path and path not in roots:
        path = path.rpartition(".")[0]
    return path in roots


def _shown(path: str, name: str) -> str:
    return path if path == name else f"{path} (renamed from {name})"
