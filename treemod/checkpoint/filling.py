"""Read the entries that were paired with leaves, an array at a time, and make the new leaves."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np

from treemod.checkpoint.format import HostArray, form_of
from treemod.checkpoint.matching import Matching, Slot
from treemod.checkpoint.placing import as_leaf, stays_on_host, target_of, with_own_memory
from treemod.checkpoint.progress import progress
from treemod.checkpoint.renaming import Term
from treemod.core.arrays import DType
from treemod.core.kinds import Cache, Log, MetricState, Rng, is_kind
from treemod.core.paths import Site
from treemod.core.storage import flags_of
from treemod.core.wording import brief
from treemod.placement.devices import Target
from treemod.placement.transfers import on_host, require_whole, transfer
from treemod.run.sampling import aligned_empty

Transform: TypeAlias = Callable[[str, HostArray], Any]


def can_go_without(site: Site) -> bool:
    """Whether a leaf is state that other libraries do not save, and a value for it is at hand."""
    is_real = not isinstance(site.value, jax.ShapeDtypeStruct)
    return is_kind(site.kind, (Rng, Log, MetricState)) or (is_real and is_kind(site.kind, Cache))


class Filling:
    """The new leaves, as they are read."""

    def __init__(
        self,
        matching: Matching,
        device: Target | None,
        transform: Transform | None,
        strict: bool,
        incomplete: bool,
    ) -> None:
        self.matching = matching
        self.device = device
        self.transform = transform
        self.strict = strict
        self.incomplete = incomplete
        self.values: dict[Site, Any] = {}
        # Each stacked leaf that is partly read, with the positions of the slices read so far.
        self.stacks: dict[Site, tuple[HostArray, set[tuple[int, ...]]]] = {}
        self.first_terms: dict[str, HostArray] = {}

    @property
    def doomed(self) -> bool:
        """Whether the load will raise, so that all that is left to do is to find every fault."""
        matching = self.matching
        return self.strict and bool(self.incomplete or matching.unexpected or matching.misfits)

    def read(self) -> None:
        matching = self.matching
        matching.unexpected = {p: n for p, n in matching.unexpected.items() if not self._is_copy(p)}
        wanted = matching.slots
        if self.transform is None and matching.contents.is_file:  # its header shows what fits
            wanted = {
                name: [slot for slot in slots if matching.fits(slot, matching.entries[name].form)]
                for name, slots in wanted.items()
            }
            if self.doomed:
                return
        # Leaf by leaf, so that only one stack at a time waits on the host for its slices.
        order = {path: position for position, path in enumerate(matching.leaves)}
        sizes = {name: sum(s.form.nbytes for s in slots) for name, slots in wanted.items() if slots}
        with progress(sum(sizes.values())) as advance:
            for name in sorted(sizes, key=lambda name: order[wanted[name][0].site.path]):
                self._read_entry(name, wanted[name])
                advance(sizes[name])

    def _is_copy(self, path: str) -> bool:
        """Whether a tied alias is given the values of its source, as by a `state_dict`."""
        if (source := self.matching.ties.get(path)) in self.matching.sources:
            with contextlib.suppress(Exception):  # `transform` may know only the stored leaves
                return np.array_equal(self._offered(path), self._offered(source))
        return False

    def _offered(self, path: str) -> HostArray:
        arrays = (
            _transformed(self.transform, name, given, self.matching.entries[name].read())
            for name, given in self.matching.offers[path]
        )
        return functools.reduce(np.add, arrays)

    def _read_entry(self, name: str, slots: list[Slot]) -> None:
        entry = self.matching.entries[name]
        stored = entry.read()
        shared = len(slots) > 1
        stored.flags.writeable = not shared
        for slot in slots:
            array = _transformed(self.transform, name, slot.path, stored)
            form = entry.form._replace(dtype=array.dtype, shape=array.shape)
            if not self.matching.fits(slot, form):
                continue
            if isinstance(slot.path, Term):
                if slot.path not in self.first_terms:
                    self.first_terms[slot.path] = array.astype(np.float64)
                    continue
                array = self.first_terms.pop(slot.path) + array.astype(np.float64)
            try:
                array = with_own_memory(array, self._dtype(slot), None if shared else stored)
            except OverflowError as error:
                self.matching.misfits[slot.path] = str(error)
            if not self.doomed and slot.path not in self.matching.misfits:
                self._fill(slot, array)

    def _dtype(self, slot: Slot) -> DType:
        if stays_on_host(slot.site, self.device):
            return slot.form.dtype
        return jax.dtypes.canonicalize_dtype(slot.form.dtype)

    def _fill(self, slot: Slot, array: HostArray) -> None:
        site = slot.site
        if slot.position:
            shape = self.matching.leaves[site.path].form.shape
            if site not in self.stacks:
                self.stacks[site] = aligned_empty(shape, array.dtype), set()
            stack, filled = self.stacks[site]
            stack[slot.position] = array
            filled.add(slot.position)
            if len(filled) < math.prod(shape[: len(slot.position)]):
                return
            array = self.stacks.pop(site)[0]
        self.values[site] = as_leaf(array, site, self.device)

    def finish(self, foreign: bool) -> list[str]:
        """Settle the leaves that the file did not fill; return the paths that are still shapes."""
        shapes: list[str] = []
        for path, slot in self.matching.leaves.items():
            site, like = slot.site, slot.site.value
            if site in self.values or stays_on_host(site, self.device):
                continue
            if isinstance(like, jax.ShapeDtypeStruct):
                if foreign and can_go_without(site):
                    self._fill(slot, fresh_state(slot))
                else:
                    shapes.append(path)
            elif site in self.stacks:
                stack, filled = self.stacks.pop(site)
                require_whole(like, "load only some copies of", path)
                old = on_host(like)
                for index in {part.position for part in self.matching.slices[path]} - filled:
                    stack[index] = old[index]
                self._fill(slot, stack)
            elif self.device is not None:
                self.values[site] = transfer(like, target_of(site, self.device), path)
        return shapes


def _transformed(transform: Transform | None, name: str, path: str, stored: HostArray) -> HostArray:
    if transform is None:
        return stored
    try:
        result = transform(path, stored)
    except Exception as error:
        error.add_note(f"While transforming the entry {name!r}, {brief(stored)}, for {path!r}.")
        raise
    form = form_of(result)
    if form is None or form.key or isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(f"`transform` must give an array, but for {path!r} gave {brief(result)}.")
    return np.asarray(result)


def fresh_state(slot: Slot) -> HostArray:
    """Zeros, or for keys, bits that depend on the path and on the seed of a meta `init`."""
    form = slot.form
    if is_kind(slot.site.kind, Rng) and form.shape and form.dtype == np.uint32:
        seed = slot.site.owner and flags_of(slot.site.owner.value).key_seed
        bits = hashlib.shake_128(slot.path.encode() + (seed or b"")).digest(form.nbytes)
        return np.frombuffer(bits, form.dtype).reshape(form.shape).copy()
    return np.zeros(form.shape, form.dtype)
