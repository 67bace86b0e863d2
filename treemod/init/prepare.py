"""The first step of `init`: copy and tag the model, run its `Initializer`s, and call `rng_init`.

A value that is assigned later, during the call, goes through the same step. That is how its
parent's device, dtype and mode reach it.
"""

import enum
import numbers
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.core

from treemod.core import MISSING
from treemod.core.arrays import is_array, strongly_typed
from treemod.core.kinds import Initializer, MetricState, is_kind
from treemod.core.paths import Role, Site, module_sites, rebuild, relative, swap_children, walk_from
from treemod.core.spec import Flags, Layout, Stage, Tag
from treemod.core.storage import (
    Node,
    Sealed,
    fields_of,
    flags_of,
    holds_modules,
    is_initialized,
    map_flags,
    set_flags,
    storage,
    store,
    with_fields,
)
from treemod.core.tracing import current_trace, under
from treemod.define.values import has_arrays, identity_of, seal, shared_module_error
from treemod.edit.leaves import clone
from treemod.edit.modes import inherited_history
from treemod.init.leaves import InitOptions, LeafMaker
from treemod.placement.autocast import mixed_dtype_beneath
from treemod.placement.declared import inherited, is_meta_device
from treemod.placement.dtypes import cast_leaves
from treemod.placement.explicit import vmap_alike
from treemod.placement.meta import shape_of, split_arrays, unknown
from treemod.run.arguments import Inputs
from treemod.run.keys import KeySource
from treemod.run.runs import ApplyRun
from treemod.run.scope import describe, within


class Phase(enum.Enum):
    """Where a module is within one `init`. Only its `Stage` lasts from one `init` to the next."""

    SEEDING = enum.auto()  # its `rng_init` is running
    WAITING = enum.auto()  # before that, and after it until the module is called
    CREATING = enum.auto()  # `initializing()` has answered True, so it may assign any field
    CALLED = enum.auto()  # its first `__call__` has returned


class Record:
    """What `init` knows of one module of the private copy.

    An inner transform, such as `jax.vmap`, calls its own copy of the module, whose treedef must not
    change. So a new field is at first only pending here, where every copy can read it. It is stored
    in the module once no inner transform is running.
    """

    def __init__(self, site: Site, other_path: str | None) -> None:
        self.site = site
        self.other_path = other_path  # another path at which the model held the same object
        self.phase = Phase.WAITING
        self.is_building = False  # whether more fields are about to come, so storing can wait
        self.pending: dict[str, Sealed] = {}  # new fields that are not stored yet
        self.made_in_call: set[str] = set()  # fields that the call created, and not `rng_init`
        self.used: set[str] = set()  # the state that the call has read or assigned
        self.unplaced: set[str] = set()  # fields that were given arrays, and not Initializers
        self.from_constructor: set[str] = set()  # the paths of leaves that it was built with
        self._stored: dict[str, Sealed] = {}
        self._outdated: set[Layout] = set()  # of copies that were made before a field was stored

    def lacking(self, module: Node) -> dict[str, Sealed]:
        """The new fields that this copy of the module does not have."""
        layout = storage(module)[1].layout
        if layout in self._outdated:
            return self._stored | self.pending
        if not self.pending:
            return self.pending
        # A copy that has caught up may have been edited since, so its own values stand.
        gained = layout.index.keys() - storage(self.site.value)[1].layout.keys
        return {name: field for name, field in self.pending.items() if name not in gained}

    def caught_up(self, module: Node) -> Node:
        """This copy of the module, with the new fields that it lacks."""
        lacking = self.lacking(module)
        return with_fields(module, lacking) if lacking else module

    def field(self, name: str) -> Site:
        """The place of a field, with its latest value."""
        return self.site.child(name, fields_of(self.caught_up(self.site.value)).get(name, MISSING))

    def store_pending(self) -> None:
        module = self.site.value
        self._outdated.add(storage(module)[1].layout)
        store(module, storage(with_fields(module, self.pending)))
        self._outdated.discard(storage(module)[1].layout)
        self._stored |= self.pending
        self.pending = {}


class Preparer:
    """Does all that needs no inputs, for the model and for each field that is assigned later.

    It is made inside the trace of `init`.
    """

    def __init__(self, options: InitOptions, run: ApplyRun) -> None:
        self.options = options
        self.run: ApplyRun = weakref.proxy(run)  # a cycle would keep tracers until a collection
        self.trace = current_trace()  # only what new fields need of it is ever computed
        self.in_call = False  # whether the second step has begun
        self.records: dict[str, Record] = {}  # by path
        # By its id, each tracer that stands in for a meta leaf, and that leaf.
        self.stand_ins: dict[int, tuple[Any, jax.ShapeDtypeStruct]] = {}
        # The paths of tied leaves whose alias was needed before they had been made.
        self.early_sources: set[str] = set()
        # The paths of state that had a value, and that the call assigned before reading it. Each
        # says whether `initializing()` had answered True by then.
        self.overwritten: dict[str, bool] = {}
        self._first_paths: dict[object, str] = {}

    def record_of(self, module: Node) -> Record:
        tag = flags_of(module).tag
        assert tag is not None
        return self.records[tag.path]

    def prepare(self, given: Site, assigned: bool = False) -> Any:
        """A tagged copy of a site's value, initialized as far as it can be without inputs.

        A value that was `assigned` during `init` takes its parent's mode, freezing and precision,
        since it was not there when those were set.
        """
        if type(given.value) is Initializer:
            return self._make(given, {})
        start, new = self._tagged(given, assigned)
        sites = walk_from(start)
        # A stack that starts beneath here is initialized whole, by `make_stack`.
        depth = len(start.parent.stacks) if start.parent else 0
        own = [site for site in sites if len(site.stacks) == depth]
        made = {s: self._stand_in(s.value) for s in sites if type(s.value) is jax.ShapeDtypeStruct}
        for site in sites:
            if site.owner is not None and site.owner.path in new and site.role is Role.LEAF:
                is_new = flags_of(site.owner.value).stage is Stage.NEW
                # A metric is ready when it is built, but its arrays are the constructor's too.
                is_from_constructor = is_new or is_kind(site.kind, MetricState)
                if is_from_constructor and isinstance(site.value, jax.Array):
                    self.records[site.owner.path].from_constructor.add(site.path)
                if _needs_dtype(site, is_new, assigned) and (assigned or len(site.stacks) == depth):
                    made[site] = self.to_declared_dtype(site, self.in_call)
        # Sources go first, so that their aliases can take their values.
        waiting = [site for site in own if type(site.value) is Initializer]
        known = {site.path: made.get(site, site.value) for site in sites if site.facts.sources}
        for site in sorted(waiting, key=lambda site: site.source is not None):
            made[site] = known[site.path] = self._make(site, known)
        value = rebuild(sites, made, swap=_swap_in_place) if made else start.value
        stacks = [s for s in sites if s.starts_stack and len(s.stacks) == depth + 1]
        for site in _children_first([site for site in own if site.role is Role.MODULE]):
            record = self.records[site.path]
            for stack in stacks:
                if stack.owner is site:
                    self.make_stack(record, stack.field, None)
            self._rng_init(record)
        return value

    def _tagged(self, given: Site, assigned: bool) -> tuple[Site, set[str]]:
        """The private copy, with a record for each module; and the paths of the new records."""
        start = given.holding(clone(given.value))
        sites, new, maker = walk_from(start), set(), given.owner if assigned else None
        originals = {site.path: site.value for site in module_sites(given)}
        for site in sites:
            if site.role is not Role.MODULE:
                continue
            module, tag = site.value, Tag(self.run.tag, site.path)
            if (old := flags_of(module).tag) and old._replace(marks=()) == tag:
                # A child that comes back from an inner transform lacks the fields made there.
                record = self.records[site.path]
                store(module, storage(record.caught_up(module)))
                record.site, record.pending = site, {}
            else:
                self.records[site.path] = Record(
                    site, self._other_path(originals[site.path], site.path)
                )
                set_flags(module, _inherited_flags(site, maker)._replace(tag=tag))
                new.add(site.path)
            self.run.sites[id(module)] = site
        return start, new

    def _other_path(self, module: Node, path: str) -> str | None:
        """Another path at which the model holds this very module, which raises if it has arrays."""
        first = self._first_paths.setdefault(identity_of(module), path)
        if (site := self.run.sites.get(id(module))) is not None:
            first = site.path
        if first != path and has_arrays(module):
            raise shared_module_error("The model", module, first, path)
        return None if first == path else first

    def _make(self, site: Site, known: Mapping[str, Any]) -> Any:
        """The value for a site that holds an `Initializer`."""
        if (source := self._source_of(site, known)) is not None:
            return source
        value = self._run(LeafMaker(site, self.options, site.source or site.path))
        if is_array(value):
            return self._stand_in(value)
        assert site.owner is not None
        if holds_modules(value) and site.kind is None:
            return self.prepare(site.holding(value), assigned=True)
        return jax.tree.map(self._stand_in, seal(type(site.owner.value), site.field, value).value)

    def _run(self, leaf: LeafMaker) -> Any:
        try:
            if self.options.abstract or leaf.is_meta:
                return leaf.shapes()
            return leaf.run(self.trace if self.in_call else None)
        except Exception as error:
            note = f"While running the Initializer at {leaf.site.path!r}."
            if isinstance(error, jax.errors.UnexpectedTracerError):
                note += " In an inner transform, it may use the inputs' shapes but no values."
            error.add_note(note)
            raise

    def _source_of(self, alias: Site, known: Mapping[str, Any]) -> jax.Array | None:
        """The array that an alias is tied to, so that what is computed from it sees the tie."""
        if alias.source is None:
            return None
        source = self.options.sources.get(alias.source, known.get(alias.source))
        source = self._leaf_at(alias.source) if source is None else source
        if (
            isinstance(source, jax.Array)
            and getattr(alias.value, "shape", source.shape) == source.shape
        ):
            return source
        self.early_sources.add(alias.source)
        return None

    def _leaf_at(self, path: str) -> Any:
        owner = path
        while owner and owner not in self.records:
            owner = owner.rpartition(".")[0]
        field = self.records[owner].field(relative(path, owner).partition(".")[0])
        return next((site.value for site in walk_from(field) if site.path == path), None)

    def with_sources(self, stack: Site) -> Site:
        """A part of the model, with its aliases filled in from ties that are declared above it."""
        if not stack.facts.sources:
            return stack
        sites = walk_from(stack)
        known = {site.path: site.value for site in sites}
        aliases = [s for s in sites if s.source_in(stack.facts.sources) and not s.is_waiting]
        sources = {alias: self._source_of(alias, known) for alias in aliases}
        return stack.holding(rebuild(sites, {a: s for a, s in sources.items() if s is not None}))

    def _stand_in(self, leaf: Any) -> Any:
        """A tracer in place of a meta leaf, so that the call can compute with it."""
        if type(leaf) is not jax.ShapeDtypeStruct:
            return leaf
        with under(self.trace):
            tracer = unknown(leaf, self.options.abstract)
        self.stand_ins[id(tracer)] = tracer, leaf
        return tracer

    def _trace_for(self, module: Node) -> jax.core.Trace:
        """Where a module's weights are made. In the trace of `init`, nothing gets computed."""
        is_abstract = self.options.abstract or is_meta_device(flags_of(module).device)
        return self.trace if is_abstract else self.options.outer

    def to_declared_dtype(self, site: Site, traced: bool) -> Any:
        """A leaf that no `Initializer` made, as an array of the dtype that its module declares."""
        assert site.owner is not None
        self.records[site.owner.path].unplaced.add(site.field)
        with under(self.trace if traced else self._trace_for(site.owner.value)):
            with jax.ensure_compile_time_eval():  # a number stays known, so its cast is checked
                typed = site.holding(strongly_typed(site.value))
            return cast_leaves([typed], [flags_of(site.owner.value).dtype])[0]

    def make_stack(self, record: Record, name: str, inputs: Inputs | None) -> None:
        """Initialize each copy in a stacked field, on the shapes of one copy's inputs if given."""
        site = record.field(name)
        if not is_initialized(site.value):
            site = site if inputs is None else self.with_sources(site)
            initializer = _stack_initializer(site, inputs, self.options.init_copy)
            stack = site.holding(
                self._run(LeafMaker(site.holding(initializer), self.options, site.path))
            )
            stack = stack if inputs is None else self.with_sources(stack)
            record.pending[name] = Sealed(True, self.prepare(stack))
            if inputs is None:
                record.store_pending()

    def _rng_init(self, record: Record) -> None:
        module, flags = record.site.value, flags_of(record.site.value)
        if flags.stage is not Stage.NEW:
            return
        set_flags(module, flags._replace(stage=Stage.SEEDED))
        method = type(module).rng_init
        if getattr(method, "does_nothing", None) is method:  # `Module`'s own
            return
        record.phase = Phase.SEEDING
        with under(self._trace_for(module)):
            keys = KeySource(self.options.seed, "rng_init")  # it belongs to the trace it is made in
            within(module.rng_init, root=(module, record.site.path), keys=keys)
        record.phase = Phase.WAITING


def _inherited_flags(site: Site, maker: Site | None) -> Flags:
    """A module's flags, with what its parent declares. Its `maker` assigned it during `init`."""
    flags = flags_of(site.value)
    if site.owner is None:
        return flags
    parent = flags_of(site.owner.value)
    flags = inherited(flags, parent)
    if maker is None:
        return flags
    if flags.mixed_dtype is None:
        flags = flags._replace(mixed_dtype=mixed_dtype_beneath(site.value, parent.mixed_dtype))
    return flags._replace(
        training=flags.training and parent.training,
        frozen=flags.frozen or parent.frozen,
        freeze_history=inherited_history(site, maker),
    )


def _needs_dtype(site: Site, is_new: bool, assigned: bool) -> bool:
    """Whether no constructor and no `to` has given a leaf the dtype that its module declares."""
    is_weak = isinstance(site.value, numbers.Number) or getattr(site.value, "weak_type", False)
    return site.kind is not None and (
        (is_new and is_weak) or (assigned and isinstance(site.value, jax.Array))
    )


def _swap_in_place(site: Site, changes: dict[Any, Any]) -> Any:
    """Modules of the private copy keep their identity, since the records hold them."""
    swapped = swap_children(site.value, changes)
    if site.role is not Role.MODULE:
        return swapped
    store(site.value, storage(swapped))
    return site.value


def _children_first(modules: list[Site]) -> Iterator[Site]:
    """Sites that are listed parents first, with each moved to just after its last descendant."""
    waiting: list[Site] = []
    for site in modules:
        while waiting and waiting[-1] is not site.owner:
            yield waiting.pop()
        waiting.append(site)
    yield from reversed(waiting)


def _stack_initializer(site: Site, inputs: Inputs | None, init: Callable[..., Any]) -> Initializer:
    """An `Initializer` for a stacked field, which maps `init` over the copies that it holds."""
    assert site.owner is not None
    shapes: Any = MISSING
    if inputs is not None:
        arrays, rebuild_inputs = split_arrays(inputs)
        shapes = rebuild_inputs(map(shape_of, arrays))
    device, length = flags_of(site.owner.value).device, site.stacks[-1].length
    _check_one_device(site.owner, site)

    def one(copy: Node, key: jax.Array) -> Node:
        return init(copy, key, shapes, finish=inputs is not None, path=site.path)

    def initialized(key: jax.Array) -> Node:
        # One copy is not what gets placed: the outer `init` places the whole stack.
        copies = map_flags(
            lambda f: f._replace(device=None, own_device=False, tag=None), site.value
        )
        stack = vmap_alike(one)(copies, jax.random.split(key, length))
        return map_flags(lambda flags: flags._replace(device=device), stack)

    return Initializer(initialized)


def _check_one_device(owner: Site, stack: Site) -> None:
    for site in module_sites(stack):
        if flags_of(site.value).device != flags_of(owner.value).device:
            raise ValueError(
                f"{describe(site.value, site.path)} names its own device, but the copies in "
                f"{describe(owner.value)} are created together and run in one loop. Give the "
                f"device to the {type(owner.value).__name__}, or shard that."
            )
