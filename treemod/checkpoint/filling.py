"""Read the entries that were matched with leaves, and make each new leaf on its device."""

import contextlib
import functools
import hashlib
import math
import sys
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding

from treemod.checkpoint.format import HostArray, form_of, number_class
from treemod.checkpoint.matching import Matching, Slot, Term
from treemod.core.arrays import DType
from treemod.core.kinds import Cache, Log, MetricState, Rng, is_kind
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.spec import Flags
from treemod.core.storage import flags_of
from treemod.core.wording import brief
from treemod.init.sampling import aligned_empty
from treemod.placement.declared import declared_device, destination, inherited, is_meta_device
from treemod.placement.devices import Target, is_abstract, simplest
from treemod.placement.dtypes import overflowed
from treemod.placement.sharding import Partitioning
from treemod.placement.transfers import on_host, require_whole, transfer
from treemod.run.scope import describe

Transform: TypeAlias = Callable[[str, HostArray], Any]

_BAR_DELAY = 1.0  # seconds before the progress bar first shows
_BAR_INTERVAL = 0.1
_BAR_WIDTH = 24


class Filling:
    """Reads the entries of a `Matching`, and collects the new leaves in `values`."""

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
        self.incomplete = incomplete  # whether some leaf has no entry
        self.values: dict[Site, Any] = {}
        # Each stacked leaf that is partly read, with the positions of the slices read so far.
        self.stacks: dict[Site, tuple[HostArray, set[tuple[int, ...]]]] = {}
        self.first_terms: dict[str, HostArray] = {}  # of the sums that wait for their second

    @property
    def will_raise(self) -> bool:
        """Whether the load is sure to raise. Entries are then only checked, to list them all."""
        matching = self.matching
        return self.strict and bool(self.incomplete or matching.unexpected or matching.mismatched)

    def read(self) -> None:
        """Read every entry that has a slot, and record in the matching those that do not fit."""
        matching = self.matching
        matching.unexpected = {
            p: n for p, n in matching.unexpected.items() if not self._repeats_its_source(p)
        }
        wanted = matching.slots_by_entry
        if self.transform is None and matching.contents.is_file:
            # The header gives every shape, so mismatches are found without reading any array.
            wanted = {
                name: [
                    slot for slot in slots if matching.check_fit(slot, matching.entries[name].form)
                ]
                for name, slots in wanted.items()
            }
            if self.will_raise:
                return
        # Read in the tree's order, so that only one stack at a time is partly built on the host.
        order = {path: position for position, path in enumerate(matching.leaves)}
        sizes = {name: sum(s.form.nbytes for s in slots) for name, slots in wanted.items() if slots}
        with _show_progress(sum(sizes.values())) as advance:
            for name in sorted(sizes, key=lambda name: order[wanted[name][0].site.path]):
                self._read_entry(name, wanted[name])
                advance(sizes[name])

    def _repeats_its_source(self, path: str) -> bool:
        """Whether `path` is a tie's alias whose entry equals its source's, as in a `state_dict`."""
        source = self.matching.ties.get(path)
        if source is None or source not in self.matching.filled_by:
            return False
        copy, original = self._read_terms(path), self._read_terms(source)
        if len({array.shape for array in copy + original}) > 1:
            return False
        return np.array_equal(functools.reduce(np.add, copy), functools.reduce(np.add, original))

    def _read_terms(self, path: str) -> list[HostArray]:
        """Read and transform the entries for a path. There is one, unless the leaf is a sum."""
        return [
            _call_transform(self.transform, name, given, self.matching.entries[name].read())
            for name, given in self.matching.entries_for[path]
        ]

    def _read_entry(self, name: str, slots: list[Slot]) -> None:
        entry = self.matching.entries[name]
        stored = entry.read()
        shared = len(slots) > 1
        stored.flags.writeable = not shared  # `transform` must not change it for the next slot
        for slot in slots:
            array = _call_transform(self.transform, name, slot.path, stored)
            form = entry.form._replace(dtype=array.dtype, shape=array.shape)
            if not self.matching.check_fit(slot, form):
                continue
            if isinstance(slot.path, Term):
                if slot.path not in self.first_terms:
                    self.first_terms[slot.path] = array.astype(np.float64)
                    continue
                array = self.first_terms.pop(slot.path) + array.astype(np.float64)
            try:
                array = _cast_aligned(array, self._dtype(slot), None if shared else stored)
            except OverflowError as error:
                self.matching.mismatched[slot.path] = str(error)
            if not self.will_raise and slot.path not in self.matching.mismatched:
                self._fill(slot, array)

    def _dtype(self, slot: Slot) -> DType:
        if stays_on_host(slot.site, self.device):
            return slot.form.dtype
        return jax.dtypes.canonicalize_dtype(slot.form.dtype)

    def _fill(self, slot: Slot, array: HostArray) -> None:
        """Make the slot's leaf. The slices of a stack are kept on the host until all are read."""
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
        self.values[site] = make_leaf(array, site, self.device)

    def finish(self, is_external: bool) -> list[str]:
        """Handle the leaves that no entry filled, and return the paths of those still meta.

        Optional state is made afresh, a partly read stack keeps its other slices, and any other
        array is moved to `device` if one was given.
        """
        shapes: list[str] = []
        for path, slot in self.matching.leaves.items():
            site, like = slot.site, slot.site.value
            if site in self.values or stays_on_host(site, self.device):
                continue
            if isinstance(like, jax.ShapeDtypeStruct):
                if is_external and is_optional_state(site):
                    self._fill(slot, make_fresh_state(slot))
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


def _call_transform(
    transform: Transform | None, name: str, path: str, stored: HostArray
) -> HostArray:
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


def is_optional_state(site: Site) -> bool:
    """Whether an external source may lack this leaf, as state that other libraries do not save.

    Keys, logs and metrics can be made afresh. A cache cannot, so it must have values already.
    """
    is_real = not isinstance(site.value, jax.ShapeDtypeStruct)
    return is_kind(site.kind, (Rng, Log, MetricState)) or (is_real and is_kind(site.kind, Cache))


def make_fresh_state(slot: Slot) -> HostArray:
    """A value for state that has no entry: zeros, or a key made from its path and `init`'s seed."""
    form = slot.form
    if is_kind(slot.site.kind, Rng) and form.shape and form.dtype == np.uint32:
        seed = slot.site.owner and flags_of(slot.site.owner.value).key_seed
        bits = hashlib.shake_128(slot.path.encode() + (seed or b"")).digest(form.nbytes)
        return np.frombuffer(bits, form.dtype).reshape(form.shape).copy()
    return np.zeros(form.shape, form.dtype)


# Turning an array on the host into a leaf, with the right dtype and on the right device.


def make_leaf(array: HostArray, site: Site, device: Target | None) -> Any:
    """Make a leaf of the same type as the one at `site`. It may keep the memory of `array`."""
    like = site.value
    if stays_on_host(site, device):
        if isinstance(like, np.ndarray | np.generic):
            return array if isinstance(like, np.ndarray) else array[()]
        return array.item()
    target = target_of(site, device)
    is_weak = getattr(like, "weak_type", False) and not array.shape  # as `jnp.asarray(0)` is
    if is_weak and jnp.result_type(array.item()) == array.dtype:
        return jax.device_put(array.item(), target)
    if isinstance(target, Sharding):  # each device, and each process, takes only its own parts
        leaf = jax.make_array_from_callback(array.shape, target, array.__getitem__, array.dtype)
    elif target is None and isinstance(like, jax.Array):
        with jax.default_device(next(iter(like.sharding.device_set))):
            leaf = jax.device_put(array)
    else:
        leaf = jax.device_put(array, target)
    jax.block_until_ready(leaf)  # else every array could wait in host memory to be sent
    dtype = site.value.dtype
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(leaf, dtype=dtype) if is_key else leaf


def target_of(site: Site, device: Target | None) -> Target | None:
    """The device or sharding to commit a leaf to. None leaves it uncommitted, as `init` would."""
    like = site.value
    if device is not None:
        return destination(device, site, like.shape)
    if isinstance(like, jax.Array):
        return simplest(like.sharding) if like.committed else None
    sharding = like.sharding
    if isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh):
        # `jax.eval_shape` knows a mesh only by its axes.
        mesh = jax.sharding.get_mesh()
        is_current = not mesh.empty and mesh.abstract_mesh == sharding.mesh
        sharding = NamedSharding(mesh, sharding.spec) if is_current else None
    return sharding or destination(declared_device(site), site, like.shape)


def stays_on_host(site: Site, device: Target | None) -> bool:
    """Whether a leaf stays a Python or NumPy value. `device` moves a module's NumPy arrays."""
    if isinstance(site.value, np.ndarray):
        return device is None or site.owner is None
    return not isinstance(site.value, jax.Array | jax.ShapeDtypeStruct)


def declare_real_devices(tree: Any, device: Target | None) -> Any:
    """Set the device that each module of `tree` will declare once it is loaded.

    That is `device`, if one is given. Otherwise only meta modules change: a sharded one keeps its
    mesh and rules, and any other takes the device of its parent.
    """
    sites = walk(tree)
    flags: dict[Site, Flags] = {}
    for site in sites:
        if site.role is not Role.MODULE:
            continue
        old = flags_of(site.value)
        if device is not None:
            flags[site] = old._replace(device=device, own_device=site.owner is None)
        elif isinstance(old.device, Partitioning) and old.device.meta:
            if is_abstract(old.device):
                raise ValueError(
                    f"Cannot load into {describe(site.value, site.path)}: its mesh is abstract, "
                    "and has no devices. `shard` it over a real mesh, or give `device`."
                )
            flags[site] = old._replace(device=Partitioning(old.device.mesh, old.device.rules))
        elif is_meta_device(old.device):
            flags[site] = old._replace(device=None, own_device=False)
            if site.owner is not None:
                parent = flags.get(site.owner) or flags_of(site.owner.value)
                flags[site] = flags[site]._replace(device=inherited(flags[site], parent).device)
    return rebuild(sites, flags=flags)


def _cast_aligned(array: HostArray, dtype: DType, scratch: HostArray | None = None) -> HostArray:
    """Cast `array` to `dtype`, in aligned memory that JAX can use without copying it again.

    `scratch` is the buffer that the entry was read into, if nothing else needs it. No copy is made
    if `array` is that whole buffer. Raises `OverflowError` if `dtype` cannot hold a value.
    """
    if scratch is not None and array.dtype == dtype and array.flags.c_contiguous:
        is_whole = array.nbytes == scratch.nbytes
        if is_whole and array.ctypes.data == scratch.ctypes.data:
            return array
    result = aligned_empty(array.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(result, array, casting="unsafe")
    if _overflowed(array, result):
        raise OverflowError(f"{array.dtype}, with values that {dtype} cannot hold")
    return result


def _overflowed(before: HostArray, after: HostArray) -> bool:
    if before.dtype == after.dtype or not before.size:
        return False
    if number_class(after.dtype) is np.integer:
        limits = jnp.iinfo(after.dtype)
        return int(before.min()) < limits.min or int(before.max()) > limits.max
    return not np.isfinite(after).all() and bool(overflowed(before, after))


# The progress bar.


@contextlib.contextmanager
def _show_progress(total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar if a load is slow. Yields a function to call with each count of bytes.

    The bar is one line, redrawn after a carriage return. A notebook understands that as a terminal
    does, whereas Rich's bar would need ipywidgets there.
    """
    stream = sys.stderr
    in_notebook = type(stream).__module__.startswith("ipykernel")
    is_visible = total > 0 and (in_notebook or getattr(stream, "isatty", bool)())
    done, due, shown = 0, monotonic() + _BAR_DELAY, False

    def draw(end: str) -> None:
        bar = ("#" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, "-")
        line = f"Loading [{bar}] {done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
        print(f"\r{line}", end=end, file=stream, flush=True)

    def advance(count: int) -> None:
        nonlocal done, due, shown
        done += count
        if is_visible and monotonic() >= due:
            due, shown = monotonic() + _BAR_INTERVAL, True
            draw("")

    try:
        yield advance
    finally:
        if shown:
            draw("\n")
