"""`load`: fill a tree from a checkpoint, an array at a time."""

import hashlib
import math
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from treemod.checkpoint.files import as_path, opened
from treemod.checkpoint.format import HostArray, form_of
from treemod.checkpoint.matching import Matching, Slot
from treemod.checkpoint.placing import (
    as_leaf,
    redeclared,
    stays_on_host,
    target_of,
    with_own_memory,
)
from treemod.checkpoint.progress import progress
from treemod.checkpoint.reading import Entry
from treemod.checkpoint.renaming import Rename, Term, TorchRename
from treemod.core.arrays import DType
from treemod.core.kinds import Cache, Log, Rng, is_kind
from treemod.core.paths import Site, rebuild, walk
from treemod.core.wording import brief, listing
from treemod.init.steps import init
from treemod.placement.devices import META, DeviceLike, Target, resolve_device
from treemod.placement.transfers import on_host, require_whole, transfer
from treemod.run.sampling import aligned_empty

T = TypeVar("T")
Transform: TypeAlias = Callable[[str, HostArray], Any]


def load(
    like: T,
    path: str | os.PathLike[str],
    *,
    device: DeviceLike | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    transform: Transform | None = None,
) -> T:
    """A copy of `like` with its leaves read from a checkpoint, by path.

    Structure, static fields and dtypes are those of `like`. Entries at paths that a filter took
    out of it are passed over. A file that treemod did not write need not have `Rng`, `Log` or
    `Cache` leaves: they keep their values, and meta keys are seeded from their paths.

    Args:
        like: A module or any pytree. It may be meta, or uninitialized if it needs no inputs to
            know its shapes.
        path: A safetensors file, or a Hugging Face folder with one file or an index of several.
        device: A device or sharding for every array. By default each goes where `like` is or is
            sharded, and a meta one to JAX's default device.
        strict: If False, load the entries that fit, and warn with a list of the rest.
        rename: Takes an entry's name and gives its path, or None to skip it, or a tuple of paths
            for `transform` to cut it into. `layers.3.kernel` is slice 3 of a `Scan`'s
            `layers.block.kernel`.
        transform: Takes that path and the entry as a NumPy array, and gives the array to load.

    Raises:
        FileNotFoundError: If the checkpoint, or one of its files, is not there.
        ValueError: If a file is damaged, foreign or of a newer format, or if entries are missing,
            unexpected or misshapen. The message lists them all.

    Examples:
        `like` needs no weights of its own.

        >>> model = tm.nn.Linear(3, features_in=4).init(0)
        >>> tm.save(model, "model.safetensors")
        >>> loaded = tm.load(tm.nn.Linear(3, features_in=4), "model.safetensors")
        >>> np.array_equal(loaded.kernel, model.kernel)
        True
    """
    source = as_path(path, "load")
    check_functions(rename, transform)
    device = None if device is None else resolve_device(device)
    if device == META:
        raise ValueError("Cannot load onto meta, which holds no values. Name a real device.")
    with opened(source) as (entries, foreign):
        sites = walk(redeclared(_with_shapes(like), device))
        matching = Matching(sites, entries, rename)
        if isinstance(rename, TorchRename) and not foreign:
            _require_torch_layout(matching, rename, repr(str(source)))
            foreign = True  # `to_torch` leaves out the state that PyTorch does not save
        newer = matching.newer_than_file()
        missing = matching.missing(lambda s: s in newer or (foreign and _can_go_without(s)))
        filling = _Filling(matching, device, transform, strict, bool(missing))
        filling.read(entries)
    report = matching.report(missing, entries)
    if report and strict:
        raise ValueError(
            f"{str(source)!r} does not fit {brief(like)}.\n{report}\nUse `rename` and `transform` "
            "to adapt entries, or `strict=False` to load only those that fit."
        )
    for slot in newer.values():
        filling.values[slot.site] = as_leaf(_fresh_state(slot), slot.site, device)
    shapes = filling.finish(foreign)
    if report:
        if shapes:
            report += (
                "\nThese are still only shapes, so the model cannot compute yet: "
                f"{listing(shapes)}. Load them from another file, or load into a model that was "
                "initialized for real."
            )
        warnings.warn(f"{str(source)!r} was loaded in part.\n{report}", stacklevel=2)
    return rebuild(sites, filling.values)


def check_functions(rename: object, transform: object) -> None:
    for name, function in (("rename", rename), ("transform", transform)):
        if function is not None and not callable(function):
            raise TypeError(f"`{name}` is a function, not {brief(function)}.")


def _require_torch_layout(matching: Matching, rename: TorchRename, source: str) -> None:
    """Refuse the entries that treemod saved under its own name for a leaf, and so in its layout."""
    if ours := [
        repr(name)
        for name, slots in matching.slots.items()
        if any(s.path in rename.relaid and name.rpartition(".")[2] == s.site.field for s in slots)
    ]:
        raise ValueError(
            f"{source} holds {listing(ours, 4)} in treemod's own layout, which `from_torch` would "
            "take for PyTorch's and rearrange. Load it without `from_torch`."
        )


def _with_shapes(like: T) -> T:
    """`like`, with shapes wherever `init` has yet to put arrays."""
    sites = walk(like)
    roots: dict[Site, None] = {}
    for site in (site for site in sites if site.is_waiting):
        while site.owner is not None:
            site = site.owner
        roots[site] = None
    if not roots:
        return like
    like = rebuild(sites, {s: init(s.value, 0, abstract=True, path=s.path) for s in roots})
    if waiting := [repr(site.path) for site in walk(like) if site.is_waiting]:
        raise ValueError(
            f"Cannot load into {listing(waiting, 4)}, whose shapes are not known yet. Use "
            "`model.to('meta').init(0, inputs)`, which allocates nothing, and for an optimizer "
            "`tm.Optimizer(tx).init(model)`."
        )
    return like


def _can_go_without(site: Site) -> bool:
    """Whether a leaf is state that other libraries do not save, and a value for it is at hand."""
    is_real = not isinstance(site.value, jax.ShapeDtypeStruct)
    return is_kind(site.kind, (Rng, Log, Cache) if is_real else (Rng, Log))


class _Filling:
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

    def read(self, entries: dict[str, Entry]) -> None:
        wanted = self.matching.slots
        if self.transform is None:  # the header alone then shows which entries fit
            wanted = {
                name: fitting
                for name, slots in wanted.items()
                if (fitting := [s for s in slots if self.matching.fits(s, entries[name].form)])
            }
            if self.doomed:
                return
        # Leaf by leaf, so that only one stack at a time waits on the host for its slices.
        order = {path: position for position, path in enumerate(self.matching.leaves)}
        names = sorted(filter(wanted.get, wanted), key=lambda n: order[wanted[n][0].site.path])
        with progress(sum(entries[name].form.nbytes for name in names)) as advance:
            for name in names:
                self._read_entry(name, entries[name], wanted[name])
                advance(entries[name].form.nbytes)

    def _read_entry(self, name: str, entry: Entry, slots: list[Slot]) -> None:
        stored = entry.read()
        shared = len(slots) > 1
        stored.flags.writeable = not shared
        for slot in slots:
            array = stored
            if self.transform is not None:
                array = _transformed(self.transform, name, slot.path, stored)
                form = entry.form._replace(dtype=array.dtype, shape=array.shape)
                if not self.matching.fits(slot, form) or self.doomed:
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
            else:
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
                if foreign and _can_go_without(site):
                    self._fill(slot, _fresh_state(slot))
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


def _transformed(transform: Transform, name: str, path: str, stored: HostArray) -> HostArray:
    try:
        result = transform(path, stored)
    except Exception as error:
        error.add_note(f"While transforming the entry {name!r}, {brief(stored)}, for {path!r}.")
        raise
    form = form_of(result)
    if form is None or form.key or isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(f"`transform` must give an array, but for {path!r} gave {brief(result)}.")
    return np.asarray(result)


def _fresh_state(slot: Slot) -> HostArray:
    """Zeros, or for keys, bits that depend only on the path."""
    form = slot.form
    if is_kind(slot.site.kind, Rng) and form.shape and form.dtype == np.uint32:
        bits = hashlib.shake_128(slot.path.encode()).digest(form.nbytes)
        return np.frombuffer(bits, form.dtype).reshape(form.shape).copy()
    return np.zeros(form.shape, form.dtype)
