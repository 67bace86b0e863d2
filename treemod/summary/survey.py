"""Turn a model's leaves and calls into the rows of a report."""

import collections
import functools
import math
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, Sharding

from treemod.core import kinds
from treemod.core.arrays import is_donated
from treemod.core.containers import Container as ReadOnly
from treemod.core.fields import schema_of
from treemod.core.fingerprints import fingerprint
from treemod.core.paths import Role, Site, relative
from treemod.core.spec import Layout
from treemod.core.storage import flags_of, storage
from treemod.core.wording import printable
from treemod.placement.declared import declared_device, destination, is_meta_device
from treemod.placement.devices import (
    META,
    Device,
    Location,
    default_device,
    device_name,
    location,
    members,
)
from treemod.summary.backward import Gradients
from treemod.summary.flops import FREE, Cost
from treemod.summary.recording import Recorded
from treemod.summary.rows import (
    DONATED,
    FAILED,
    NOT_BUILT,
    NOT_CALLED,
    ROOT,
    Leaf,
    Report,
    Row,
    RowCall,
    Stats,
)
from treemod.summary.stats import Fault, worst
from treemod.summary.table import TIMES
from treemod.summary.values import (
    SHAPED,
    ShownSettings,
    array_bytes,
    result_text,
    scalar_text,
    value_text,
)
from treemod.transforms.grad import is_gradient

# The order of the columns.
_KINDS = (
    *(kinds.Parameter, kinds.Buffer, kinds.BatchStat, kinds.Cache, kinds.ModelState, kinds.Rng),
    *(kinds.OptState, kinds.MetricState, kinds.State, kinds.LossLog, kinds.MetricLog, kinds.Log),
    object,
)


class Evidence(NamedTuple):
    """What running the model showed."""

    calls: list[Recorded] | None = None  # None if it was not run
    costs: Mapping[str, Cost] | None = None
    stats: Mapping[Recorded, tuple[Stats, ...]] = {}
    fault: Fault | None = None
    failed: bool = False  # whether the forward pass raised
    existing: Container[str] | None = None  # the leaves it had before an abstract `init`, if any
    unfinished: Container[str] = ()  # the modules that were uninitialized
    find_read: Callable[[], list[Site]] = list  # gives the leaves that the pass used; it is slow
    leaf_stats: Mapping[str, Stats] = {}
    gradients: Gradients | None = None
    read_scalars: bool = False  # whether to fetch the values of scalar leaves and metrics


def survey(sites: list[Site], depth: int, evidence: Evidence) -> Report:
    """Make a row for each module down to `depth`, from a model's sites and what its run showed."""
    return _Survey(sites, depth, evidence).report()


class _ModuleFacts:
    """All that is known of one module."""

    def __init__(self, site: Site, parent: "_ModuleFacts | None", limit: int) -> None:
        self.site, self.parent = site, parent
        self.depth: int = 0 if parent is None else parent.depth + 1
        beyond = parent is not None and 0 <= limit <= parent.depth
        # The module whose row counts this one: itself, or beyond the depth limit an ancestor.
        self.shown: _ModuleFacts = parent.shown if parent and beyond else self
        self.leaves: list[Leaf] = []
        self.calls: list[RowCall] = []
        self.marks: list[str] = []
        self.cost: Cost | None = None
        self.reached = False  # whether it, or a module beneath it, was called
        self.is_closed = False  # whether the depth limit hides a module beneath it
        self.traits: list[Hashable] = []  # what else must match for two modules to be folded
        self.likeness = 0  # a number that modules share if they can be folded


class _Survey:
    def __init__(self, sites: list[Site], depth: int, evidence: Evidence) -> None:
        self.sites, self.evidence = sites, evidence
        self.entries: dict[str, _ModuleFacts] = {}
        self.places = LeafPlaces(evidence.existing)
        self.kinds: dict[type | None, None] = {}
        self.unbuilt: dict[str, _ModuleFacts] = {}  # each path, and its module
        self.numbers: dict[Hashable, int] = {}
        self.settings_number = functools.cache(lambda layout: self._number(_settings(layout)))
        self.dtype_name = functools.cache(str)
        for site in sites:
            owner = None if site.owner is None else self.entries[site.owner.path]
            if site.role is Role.MODULE:
                self._add_module(site, _ModuleFacts(site, owner, depth))
            elif owner is not None:
                self._add_part(site, owner)
        for call in evidence.calls or ():
            self._add_call(call)

    def _number(self, key: Hashable) -> int:
        """Return a small integer that is the same for equal keys."""
        return self.numbers.setdefault(key, len(self.numbers))

    def _add_module(self, site: Site, entry: _ModuleFacts) -> None:
        self.entries[site.path] = entry
        flags = flags_of(site.value)
        if flags.frozen:
            entry.marks.append("frozen")
        if flags.training != (entry.parent is None or flags_of(entry.parent.site.value).training):
            entry.marks.append("training" if flags.training else "eval")
        if entry.parent is None and is_gradient(site.value):
            entry.marks.append("gradients")
        if self.evidence.read_scalars and (result := result_text(site.value)):
            entry.marks.append(result)
        entry.shown.is_closed |= entry.shown is not entry
        if site.starts_stack and entry.parent is not None:
            entry.parent.marks.append(f"{TIMES}{site.stacks[-1].length} stacked")
        layout = storage(site.value)[1].layout
        entry.traits += self.settings_number(layout), flags.name, flags.training, flags.mixed_dtype

    def _add_part(self, site: Site, owner: _ModuleFacts) -> None:
        if site.role is Role.BRANCH:
            if isinstance(site.value, ReadOnly) and site.value._node[1].statics:
                owner.traits.append(self.settings_number(site.value._node[1]))
            return
        leaf = self._leaf(site, relative(site.path, owner.shown.site.path))
        owner.shown.leaves.append(leaf)
        if leaf.shape is not None:
            self.kinds[kinds.Parameter if _counted(site) is not None else site.kind] = None
        if leaf.note == NOT_BUILT:
            self.unbuilt[site.path] = owner

    def _leaf(self, site: Site, name: str) -> Leaf:
        value = site.value
        kind = "Other" if site.kind is None else site.kind.__name__
        if isinstance(value, SHAPED):
            shape, dtype = value.shape, value.dtype
        elif isinstance(value, bool | int | float | complex | jnp.generic):
            shape, dtype = (), jnp.result_type(value)
        elif site.source is not None:
            return Leaf(name, kind, None, note=f"tied to {site.source}")
        else:
            return Leaf(name, kind, None, note=NOT_BUILT if site.is_waiting else value_text(value))
        nbytes, is_parameter = array_bytes(dtype, shape), kinds.is_kind(site.kind, kinds.Parameter)
        device = "" if self.evidence.failed else self.places.add(site, nbytes)
        about = shape, self.dtype_name(dtype), math.prod(shape), nbytes
        evidence = self.evidence
        note = DONATED if is_donated(value) else scalar_text(value) if evidence.read_scalars else ""
        gradient = evidence.gradients and evidence.gradients.stats.get(site.path)
        values = note, evidence.leaf_stats.get(site.path), gradient
        leaf = Leaf(name, kind, *about, is_parameter, is_parameter and site.frozen, device, *values)
        if (size := _counted(site)) is None:
            return leaf
        return leaf._replace(kind="Parameter", size=size, is_parameter=True, frozen=True)

    def _is_loss(self, call: Recorded) -> bool:
        """Whether this is the call of `loss`, which is recorded as if it were the model's."""
        return self.evidence.gradients is not None and call.parent is None

    def _add_call(self, call: Recorded) -> None:
        entry = self.entries.get(call.path)
        if entry is None:  # the forward pass made this child and then failed, so it has no row
            return
        (output,), shapes, nbytes, types = call.output or ((None,), (), 0, ())
        stats = self.evidence.stats.get(call, ())
        about = output, shapes, nbytes, call.repeats, stats, types if stats else ()
        if not self._is_loss(call):
            entry.calls.append(RowCall(call.inputs.texts, *about))
        while entry is not None and not entry.reached:
            entry.reached = True
            if self.evidence.costs is not None:
                entry.cost = self.evidence.costs.get(entry.site.path, FREE)
            entry = entry.parent

    def _mark(self) -> None:
        """Add the marks `not built`, `not called`, `weights read` and `failed`."""
        evidence, idle = self.evidence, []
        for path, entry in self.entries.items():
            schema = schema_of(type(entry.site.value))
            # The module may add arrays in its first call, though it declares no field for them.
            grows = schema.may_grow and not schema.kinds and path in evidence.unfinished
            if grows and not entry.reached:
                entry.shown.marks.append(NOT_BUILT)
                self.unbuilt[path or ROOT] = entry
            if evidence.calls is not None and not entry.reached and callable(entry.site.value):
                idle.append(entry)
        read = set()
        for site in evidence.find_read() if idle else ():
            while site := site.owner:
                read.add(site)
        for entry in idle:
            entry.marks.append("weights read" if entry.site in read else NOT_CALLED)
        if evidence.failed and (culprit := _find_failed(evidence.calls or [], self.entries)):
            culprit.shown.marks.append(FAILED)

    def _blame(self, fault: Fault | None, is_backward: bool) -> str:
        """Mark the module that made a pass's first NaN or infinity, and return a line on it."""
        if fault is None:
            return ""
        what, call, step, may_be_inside = fault
        start = f"First {what} in the backward pass" if is_backward else f"First {what}"
        if call is None:
            return f"{start}: in the inputs"
        doubt = ", or by a module that it calls inside a JAX transform" if may_be_inside else ""
        if self._is_loss(call):
            return f"{start}: made by the loss{doubt}"
        entry = self.entries[call.path]
        entry.shown.marks.append(f"first {what}{', backward' if is_backward else ''}")
        line = f"{start}: made by {type(entry.site.value).__name__} at {call.path or ROOT}"
        if not is_backward:
            line += f", at step {step} of {call.repeats} (from 0)" if call.repeats > 1 else ""
            line += self._bad_leaf(call.path)
        return printable(line + doubt)

    def _bad_leaf(self, path: str) -> str:
        """Name a leaf of the module at this path that is not finite, if there is one."""
        for site in self.sites:
            stats = self.evidence.leaf_stats.get(site.source or site.path)
            if stats and stats.non_finite and (not path or site.path.startswith(f"{path}.")):
                return f", whose {relative(site.path, path)} holds {worst([stats])}"
        return ""

    def _find_identical(self) -> None:
        """Give identical subtrees the same `likeness`, working up from the innermost modules."""
        for entry in reversed(self.entries.values()):
            leaves = (leaf if leaf.shape else _without_source(leaf) for leaf in entry.leaves)
            key = *entry.traits, *leaves, *entry.calls, *entry.marks, entry.cost
            entry.likeness = self._number(key)
            if entry.parent is not None:
                entry.parent.traits.append((entry.site.local_path, entry.likeness))

    def report(self) -> Report:
        self._mark()
        evidence, settings = self.evidence, ShownSettings()
        backward = evidence.gradients and evidence.gradients.fault
        findings = self._blame(evidence.fault, False), self._blame(backward, True)
        cost = self.entries[""].cost
        self._find_identical()
        shown = [entry for entry in self.entries.values() if entry.shown is entry]
        if self.evidence.failed:
            shown = [entry for entry in shown if entry.reached or entry.parent is None]
        names = (kind.__name__ if kind else "Other" for kind in sorted(self.kinds, key=_rank))
        return Report(
            rows=tuple(_row(entry, settings) for entry in shown),
            likeness=tuple(entry.likeness for entry in shown),
            kinds=tuple(dict.fromkeys(names)),
            unbuilt=tuple(self.unbuilt),
            home=self.places.home,
            held=self.places.held(),
            flops=None if cost is None else cost.flops,
            uncounted=() if cost is None else tuple(sorted(cost.uncounted)),
            finding="\n".join(filter(None, findings)),
            lazy=tuple(dict.fromkeys(type(e.site.value).__name__ for e in self.unbuilt.values())),
            loss=None if evidence.gradients is None else evidence.gradients.loss,
        )


def _counted(site: Site) -> int | None:
    """How many frozen parameters a leaf stands for, if its layer stores them in another form."""
    layer = site.owner and site.owner.value
    count = getattr(type(layer), "_parameters_in", None)
    return None if count is None else count(layer, site.field)


def _row(entry: _ModuleFacts, settings: ShownSettings) -> Row:
    module, cost = entry.site.value, entry.cost
    spec = storage(module)[1]
    return Row(
        entry.site.path or ROOT,
        type(module).__name__,
        spec.flags.name,
        entry.depth,
        settings.arguments(spec.layout),
        tuple(entry.leaves),
        tuple(entry.calls),
        None if cost is None or cost.uncounted else cost.flops,
        () if cost is None else tuple(sorted(cost.uncounted)),
        tuple(dict.fromkeys(entry.marks)),
        entry.is_closed,
    )


def _find_failed(calls: list[Recorded], entries: dict[str, _ModuleFacts]) -> _ModuleFacts | None:
    """Find the module of the innermost call that was running when the pass failed."""
    call = calls[-1] if calls else None
    while call is not None and (call.output is not None or call.path not in entries):
        call = call.parent
    return None if call is None else entries[call.path]


def _without_source(leaf: Leaf) -> Leaf:
    """Drop the path from a tie's note, so that blocks with the same ties can be folded.

    The path differs in each block. The settings of `Tied` are compared instead.
    """
    return leaf._replace(note="tied") if leaf.note.startswith("tied to ") else leaf


def _rank(kind: type | None) -> tuple[int, bool, str]:
    """Sort kinds for their columns. A user's kind follows the built-in one that it comes from."""
    if kind is None:
        return len(_KINDS), False, ""
    base = next(base for base in kind.__mro__ if base in _KINDS)
    return _KINDS.index(base), kind is not base, kind.__name__


def _settings(layout: Layout) -> Hashable:
    statics = layout.statics.items()
    return layout.cls, tuple((name, _setting(value)) for name, value in statics)


def _setting(value: Any) -> Hashable:
    """Return a key that is equal for equal settings, even for a lambda that each block defines."""
    if type(value) is tuple:
        return tuple(map(_setting, value))
    code = getattr(value, "__code__", None)
    if code is None:
        return fingerprint(value)
    try:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return code, fingerprint([cells, value.__defaults__, value.__kwdefaults__])
    except (TypeError, ValueError):
        return id(value)


class LeafPlaces:
    """Names the device of each leaf, and adds up the bytes on each device.

    After an abstract `init`, `existing` has the paths of the leaves that the model already had. The
    others count as being where a real `init` would put them.
    """

    def __init__(self, existing: Container[str] | None) -> None:
        self._existing = existing
        self._default = default_device()
        self._name = functools.cache(device_name)
        self._bytes: collections.Counter[Location] = collections.Counter()
        self.home = self._name(self._default)

    def add(self, site: Site, nbytes: int) -> str:
        """Count a leaf's bytes, and return the name of its device or sharding."""
        value = site.value
        place, meta = self._place(site)
        if isinstance(place, Sharding):
            nbytes = array_bytes(value.dtype, place.shard_shape(value.shape))
        self._bytes[place] += nbytes
        return f"{META} {self._name(place)}" if meta and place != META else self._name(place)

    def _place(self, site: Site) -> tuple[Location, bool]:
        """Find where a leaf is or will be, and whether it is a meta array, which has no values."""
        value = site.value
        if type(value) is not jax.ShapeDtypeStruct and (place := location(value)) is not None:
            return place, False
        declared = declared_device(site)
        meta = type(value) is jax.ShapeDtypeStruct and (
            self._existing is None or site.path in self._existing or is_meta_device(declared)
        )
        if meta:
            return (value.sharding if isinstance(value.sharding, NamedSharding) else META), True
        return destination(declared, site, getattr(value, "shape", ())) or self._default, False

    def held(self) -> tuple[tuple[str, int], ...]:
        """The bytes that each device holds, or would hold."""
        held: collections.Counter[Device | str] = collections.Counter()
        for place, nbytes in self._bytes.items():
            for device in members(place):
                held[device] += nbytes
        order = sorted(held, key=_place_order)
        with_host = len({device.process_index for device in held if isinstance(device, Device)}) > 1
        return tuple((device_name(device, with_host), held[device]) for device in order)


def _place_order(device: Device | str) -> tuple[str, int, str]:
    """Real devices come first, and "device 9" before "device 10"."""
    return (
        ("~", len(device), device) if isinstance(device, str) else (device.platform, device.id, "")
    )
