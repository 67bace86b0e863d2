"""Read the entries that were paired with leaves, and make the new leaves in the right place."""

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

from treemod.checkpoint.format import HostArray, category, form_of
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

# A progress bar for long loads, where someone is there to see it.


_QUIET = 1.0  # seconds before the bar first shows
_REDRAW = 0.1
_WIDTH = 24


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each count of bytes read.

    The bar is one line, redrawn after a carriage return. A notebook understands that as a terminal
    does, whereas Rich's bar would need ipywidgets there.
    """
    stream = sys.stderr
    in_notebook = type(stream).__module__.startswith("ipykernel")
    watched = total > 0 and (in_notebook or getattr(stream, "isatty", bool)())
    done, due, shown = 0, monotonic() + _QUIET, False

    def draw(end: str) -> None:
        bar = ("#" * (_WIDTH * done // total)).ljust(_WIDTH, "-")
        line = f"Loading [{bar}] {done / 1e6:,.0f} of {total / 1e6:,.0f} MB"
        print(f"\r{line}", end=end, file=stream, flush=True)

    def advance(count: int) -> None:
        nonlocal done, due, shown
        done += count
        if watched and monotonic() >= due:
            due, shown = monotonic() + _REDRAW, True
            draw("")

    try:
        yield advance
    finally:
        if shown:
            draw("\n")


# Turn an array on the host into a leaf like the one that it replaces, in the right place.


def redeclared(tree: Any, device: Target | None) -> Any:
    """`tree`, declaring `device` if one is given, else whatever it would if it were not meta."""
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


def stays_on_host(site: Site, device: Target | None) -> bool:
    """Python numbers do, and NumPy arrays unless their module is being moved."""
    if isinstance(site.value, np.ndarray):
        return device is None or site.owner is None
    return not isinstance(site.value, jax.Array | jax.ShapeDtypeStruct)


def with_own_memory(array: HostArray, dtype: DType, scratch: HostArray | None = None) -> HostArray:
    """`array` in `dtype`, in memory that JAX can adopt: `scratch` itself, if it is all of that."""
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
    if category(after.dtype) is np.integer:
        limits = jnp.iinfo(after.dtype)
        return int(before.min()) < limits.min or int(before.max()) > limits.max
    return not np.isfinite(after).all() and bool(overflowed(before, after))


def as_leaf(array: HostArray, site: Site, device: Target | None) -> Any:
    """The new value of `site`, which takes over the memory of `array`."""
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
    jax.block_until_ready(leaf)  # or the whole model could queue up in host memory
    dtype = site.value.dtype
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(leaf, dtype=dtype) if is_key else leaf


def target_of(site: Site, device: Target | None) -> Target | None:
    """Where a leaf is to be committed. None leaves it uncommitted, as `init` would."""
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


# Read the entries that were paired with leaves, an array at a time, and make the new leaves.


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
