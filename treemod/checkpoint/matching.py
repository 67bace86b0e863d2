"""Decide which leaf each entry of a checkpoint fills, and describe what does not match."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, TypeAlias

import numpy as np

from treemod.checkpoint.format import Contents, Form, checked_form, number_class
from treemod.core.kinds import OptState, State, is_kind
from treemod.core.paths import Role, Site, by_path, lineage, slices_of
from treemod.core.wording import brief, nearest, printable
from treemod.nn.remat import Remat
from treemod.pickling import added_fields

Rename: TypeAlias = Callable[[str], str | Sequence[str] | None]

_PREFIXES_TRIED = 8  # how many of the model's commonest prefixes a hint tries to add


class Term(str):
    """A path that `rename` gives for each of two entries, whose sum is to fill the leaf there.

    PyTorch's recurrent layers have two biases where ours have one.
    """


class TorchRename(NamedTuple):
    """The `rename` that `from_torch` returns. By this type, `load` knows to expect PyTorch's."""

    function: Rename
    converted_paths: Set[str]  # the paths of the leaves whose axes its `transform` reorders

    def __call__(self, name: str) -> str | Sequence[str] | None:
        return self.function(name)


def apply_rename(rename: Rename | None, name: str) -> tuple[str, ...]:
    """Call `rename`, and return the paths that it gives for an entry as a tuple."""
    paths = name if rename is None else rename(name)
    paths = () if paths is None else (paths,) if isinstance(paths, str) else paths
    if not isinstance(paths, tuple | list) or not all(isinstance(path, str) for path in paths):
        raise TypeError(
            f"`rename` must give a path, a tuple of paths or None, but for {name!r} it gave "
            f"{brief(paths)}."
        )
    return tuple(paths)


def try_renaming(rename: Rename | None, name: str) -> tuple[str, ...]:
    """Like `apply_rename`, for a name that is not an entry's. Gives no paths if `rename` raises.

    A `rename` has to know only the names of entries, and may be a dict's `__getitem__`. treemod
    also asks it about other names: those of a shared tensor, PEFT's head, and guesses for a hint.
    """
    try:
        return apply_rename(rename, name)
    except Exception:
        return ()


class Slot(NamedTuple):
    """A target for one array: a leaf, or one slice of a stacked leaf."""

    path: str
    site: Site
    form: Form
    position: tuple[int, ...] = ()  # the index of the slice; empty for a whole leaf


class Matching:
    """The slots that each entry fills, and the mismatches found so far.

    The constructor pairs entries with slots by name, and reads no array. Shapes and dtypes are
    checked later, by `check_fit`, since `transform` may change them.
    """

    def __init__(self, sites: list[Site], contents: Contents, rename: Rename | None) -> None:
        self.sites, self.contents, self.rename = sites, contents, rename
        self.entries = contents.entries | contents.other_names

        # What the tree has, by path.
        leaves = by_path(sites, "load").items()
        self.leaves = {path: Slot(path, site, checked_form(site, "load")) for path, site in leaves}
        self.slices = {path: _slice_slots(leaf) for path, leaf in self.leaves.items()}
        self.slots_by_path = {s.path: s for each in self.slices.values() for s in each}
        self.slots_by_path |= self.leaves
        self.ties = self._ties(sites)
        self.leaf_fields = {(s.owner, s.field) for s in sites if s.role in (Role.LEAF, Role.HOLE)}
        # Entries for filtered-out leaves are skipped. A tie's alias is a hole too, but is checked.
        holes = [s for s in sites if s.role is Role.HOLE and s.path not in self.ties]
        self.filtered_out = {path: site for site in holes for path in (site.path, *slices_of(site))}

        # By the name of an entry: the slots that it fills, or the filtered-out site that it is for.
        self.slots_by_entry: dict[str, list[Slot]] = collections.defaultdict(list)
        self.skipped: dict[str, Site] = {}

        # By path: the name of the entry that fills it, or that is the only term of its sum so far.
        self.filled_by: dict[str, str] = {}
        self.lone_terms: dict[str, str] = {}
        # By path, even one that the tree lacks: each entry's name, and the path as `rename` gave
        # it. `transform` must get that very object, which may be a `Term`.
        self.entries_for: dict[str, list[tuple[str, str]]] = collections.defaultdict(list)
        # By path: the name of an entry that has no slot, and why an entry does not fit its slot.
        self.unexpected: dict[str, str] = {}
        self.mismatched: dict[str, str] = {}

        self._pair_entries()
        self._pair_other_names()
        for path, name in self.lone_terms.items():
            self.mismatched[path] = f"it is the sum of two entries, and the {contents.noun} has one"
            self.slots_by_entry[name] = [
                slot for slot in self.slots_by_entry[name] if slot.path != path
            ]

    def _pair_entries(self) -> None:
        """Give each entry its slots, or else record it as skipped or unexpected."""
        names = self.contents.entries
        given = [(name, path) for name in names for path in apply_rename(self.rename, name)]
        taken = {path for _, path in given}
        for name, path in given:
            is_placed = path in self.slots_by_path or self._find_hole(path)
            if not is_placed and (own := self._respell_for_remat(path)) not in taken:
                taken.add(path := own)
            if path in self.slots_by_path:
                self._pair(name, path)
            elif hole := self._find_hole(path):
                self.skipped[name] = hole
            else:
                self.unexpected[path] = name
                self.entries_for[path].append((name, path))

    def _ties(self, sites: list[Site]) -> dict[str, str]:
        """The path of each alias's source, by the alias's path. Slices of a stack are included."""
        ties: dict[str, str] = {}
        for site in sites:
            if (source := site.source) is not None:
                slices = (slot.path for slot in self.slices.get(source, ()))
                ties |= {site.path: source, **dict(zip(slices_of(site), slices, strict=False))}
        return ties

    def _find_hole(self, path: str) -> Site | None:
        """The site at or above a path that a filter took out, if there is one."""
        return next(filter(None, map(self.filtered_out.get, lineage(path))), None)

    def _respell_for_remat(self, path: str) -> str:
        """The tree's one path that differs from `path` only by `Remat`s, or else `path` itself."""
        # `from_torch` deals with wrappers itself. In another library's file, a leading `module.`
        # is more likely from PyTorch's `DataParallel` than from a `Remat`.
        may_be_data_parallel = self.contents.is_external and path.startswith("module.")
        if may_be_data_parallel or isinstance(self.rename, TorchRename):
            return path
        if len(found := self._by_bare_path.get(_bare(path), {})) == 1:
            ((own, site),) = found.items()
            # `in` consumes the iterator, so this checks that the levels appear in this order.
            rest = iter(path.split("."))
            if site.owner is not None and all(x in rest for x in _levels_without_remat(own, site)):
                return own
        return path

    @functools.cached_property
    def _by_bare_path(self) -> dict[str, dict[str, Site]]:
        found: dict[str, dict[str, Site]] = collections.defaultdict(dict)
        for site in (site for site in self.sites if site.role in (Role.LEAF, Role.HOLE)):
            for path in (site.path, *slices_of(site)):
                found[_bare(path)][path] = site
        return found

    def _find_conflict(self, path: str) -> str | None:
        """The name of an entry that already fills this path, its whole stack, or a slice of it."""
        if isinstance(path, Term) and path in self.lone_terms:
            return None
        slot = self.slots_by_path[path]
        overlaps = [slot.site.path] if slot.position else [s.path for s in self.slices[path]]
        return next((self.filled_by[p] for p in (path, *overlaps) if p in self.filled_by), None)

    def _pair(self, name: str, path: str) -> None:
        if (conflict := self._find_conflict(path)) is not None:
            raise ValueError(
                f"The entries {conflict!r} and {name!r} would both fill {path!r}. Have `rename` "
                "give None for one of them."
            )
        slot = self.slots_by_path[path]._replace(path=path)  # an equal path, but it may be a `Term`
        self.slots_by_entry[name].append(slot)
        self.entries_for[path].append((name, path))
        if path in self.lone_terms:
            name = f"{self.lone_terms.pop(path)} + {name}"
        elif isinstance(path, Term):
            self.lone_terms[path] = name
        self.filled_by[path] = name

    def _pair_other_names(self) -> None:
        """Fill the slots that are still empty from the other names of shared entries.

        An entry that is used under another name no longer counts as unexpected.
        """
        for alias, entry in self.contents.other_names.items():
            for path in try_renaming(self.rename, alias):
                if path in self.slots_by_path and self._find_conflict(path) is None:
                    self._pair(alias, path)
                    self.unexpected = {
                        unmatched: name
                        for unmatched, name in self.unexpected.items()
                        if self.entries[name] is not entry or unmatched in self.ties
                    }

    def check_fit(self, slot: Slot, given: Form) -> bool:
        """Return whether an array of this form can fill the slot. If not, record the mismatch."""
        wanted, classes = slot.form, (number_class(given.dtype), number_class(slot.form.dtype))
        if given.key or wanted.key:  # a legacy key and a typed one have the same data
            alike = given.dtype == wanted.dtype and len({given.key, wanted.key} - {None}) == 1
        else:  # an integer scalar may fill a float, but an array of them may be quantized weights
            is_int_for_float = classes == (np.integer, np.floating)
            alike = classes[0] is classes[1] or (is_int_for_float and not given.shape)
        if alike and given.shape == wanted.shape:
            return True
        self.mismatched[slot.path] = f"{given} in the {self.contents.noun}, {wanted} in the model"
        return False

    def find_added_state(self) -> dict[Site, Slot]:
        """The state that a layer gained in a later release than the one that saved the file.

        A layer lists such fields in `_added_fields`, each with the field before it. One counts as
        added if no entry fills it, while the field before it is filled or has no leaves.
        """
        slots = [slot for each in self.slots_by_entry.values() for slot in each]
        filled = {(slot.site.owner, slot.site.field) for slot in slots}
        return {
            site: leaf
            for leaf in self.leaves.values()
            if (owner := (site := leaf.site).owner) is not None
            and is_kind(site.kind, State)
            and (owner, site.field) not in filled
            and (before := added_fields(type(owner.value)).get(site.field)) is not None
            and ((owner, before) in filled or (owner, before) not in self.leaf_fields)
        }

    def find_missing(self, is_optional: Callable[[Site], bool]) -> list[Slot]:
        """The leaves that no entry fills. For a stack that is filled in part, its empty slices."""
        missing: list[Slot] = []
        for path, leaf in self.leaves.items():
            if path not in self.filled_by and not is_optional(leaf.site):
                absent = [slot for slot in self.slices[path] if slot.path not in self.filled_by]
                missing += [leaf] if len(absent) == len(self.slices[path]) else absent
        return missing


def _bare(path: str) -> str:
    """A path without any level that a `Remat` could have added."""
    *levels, name = path.split(".")
    return ".".join([*(level for level in levels if level != "module"), name])


def _levels_without_remat(path: str, site: Site) -> list[str]:
    """The levels of the path of a leaf or a slice, without those that a `Remat` really added."""
    if is_kind(site.kind, OptState):  # an optimizer knows the model's paths only as text
        return _bare(path).split(".")
    levels = path.split(".")
    while site.parent is not None:
        if site.key == "module" and isinstance(site.parent.value, Remat):
            del levels[site.path.count(".")]
        site = site.parent
    return levels


def _slice_slots(leaf: Slot) -> list[Slot]:
    """A slot for each slice of a stacked leaf. Any other leaf has none."""
    return [
        Slot(path, leaf.site, leaf.form._replace(shape=leaf.form.shape[len(index) :]), index)
        for path, index in slices_of(leaf.site).items()
    ]


# The text of the error or the warning, with hints.


def describe_mismatches(matching: Matching, missing: list[Slot], transformed: bool) -> str:
    """List every missing, unexpected or mismatched entry on a line. Empty if all of them fit."""
    entries, noun = matching.contents.entries, matching.contents.noun
    sections = {
        f"Missing from the {noun}": [f"{slot.path}: {slot.form}" for slot in missing],
        f"Unexpected in the {noun}": [
            f"{_shown(path, name)}: {entries[name].describe()}{_tie_note(matching, path)}"
            for path, name in matching.unexpected.items()
        ],
        "Of another shape or type": [
            f"{_shown(path, matching.filled_by[path])}: {why}"
            for path, why in matching.mismatched.items()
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
    """Guess why entries are missing while others are unexpected, and say what to change."""
    hints = _stack_hints(matching, missing) or _prefix_hints(matching, missing)
    adapted = [
        path.removesuffix(".lora_a") for path in matching.unexpected if path.endswith(".lora_a")
    ]
    if adapted and not hints:
        hints.append(
            f"The file has an adapter for {adapted[0]!r}. Wrap that in `tm.nn.LoRA` first."
        )
    unpaired = (*matching.unexpected, *(slot.path for slot in missing))
    if {"codes", "scales"} <= {path.rpartition(".")[2] for path in unpaired} and not hints:
        hints.append(
            "Wrap the same layers in `tm.nn.Quantized` as in the model that was saved. To quantize "
            "others, do so after loading."
        )
    is_torch = any(path.endswith("weight") for path in matching.unexpected)
    is_ours = any(slot.site.owner and not slot.path.endswith("weight") for slot in missing)
    if is_torch and is_ours and not transformed:  # with a `transform`, it may be in use already
        hints.append("For PyTorch's names and layouts, pass `**tm.from_torch(model, rename=...)`.")
    unmatched = next(iter(matching.unexpected))
    if not hints and (close := nearest(unmatched, [slot.path for slot in missing])):
        hints.append(f"The model has no {unmatched!r}.{close}")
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
    """Advice on the prefix that makes the most names match, if it is removed or added."""
    unexpected = dict.fromkeys(matching.unexpected.values())
    wanted = {s.path for slot in missing for s in (slot, *matching.slices.get(slot.path, ()))}

    def fits(name: str) -> bool:
        return not wanted.isdisjoint(try_renaming(matching.rename, name))

    extra = collections.Counter(
        start
        for name in unexpected
        for start in _prefixes_of(name)
        if fits(name.removeprefix(start))
    )
    lacking = _count_lacking_prefixes(list(unexpected), [slot.path for slot in missing], fits)
    if not (most := max([0, *extra.values(), *lacking.values()])):
        return []
    if not (starts := [start for start, count in extra.items() if count == most]):
        start = lacking.most_common(1)[0][0]
        if f".{matching.contents.prefix}".endswith(f".{start}"):
            return [f"The model's paths start with {start!r} too, so leave it out of `prefix`."]
        return [f"The names lack {start!r}. Have `rename` start with `{start!r} + name`."]
    start = starts[0]
    if any(not name.startswith(start) for name in matching.slots_by_entry):
        # `prefix` would drop the entries that match already.
        fix = f"Have `rename` start with `name.removeprefix({start!r})`."
    else:
        prefixes = (matching.contents.prefix + each[:-1] for each in starts[:3])
        fix = f"Pass {' or '.join(f'`prefix={prefix!r}`' for prefix in prefixes)}."
    return [f"Names start with {start!r}, and the model's paths do not. {fix}"]


def _count_lacking_prefixes(
    names: list[str], paths: list[str], fits: Callable[[str], bool]
) -> collections.Counter[str]:
    """For each common prefix of the paths, count the names that would match with it added."""
    common = collections.Counter(start for path in paths for start in _prefixes_of(path))
    return collections.Counter(
        start
        for start, _ in common.most_common(_PREFIXES_TRIED)
        for name in names
        if fits(start + name)
    )


def _prefixes_of(name: str) -> list[str]:
    """`a.` and `a.b.` for `a.b.c`."""
    return list(itertools.accumulate(f"{part}." for part in name.split(".")[:-1]))
