"""The second step of `init`: the run that decides which assignments create a field.

Once `initializing()` has answered True, an assignment creates a field. Any other assignment is an
update of state, as in `apply`: the rest of the call sees it, and then it is dropped.
"""

import contextlib
import numbers
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from treemod.core import MISSING, MutabilityError
from treemod.core.arrays import is_tracer, leaf_shapes
from treemod.core.fields import COMMON, check_name, schema_of
from treemod.core.kinds import Initializer, Log, State, is_kind
from treemod.core.paths import Role, Site, join, rebuild, walk_from
from treemod.core.spec import Spec, Stage
from treemod.core.storage import (
    Node,
    Sealed,
    children_of,
    fields_of,
    flags_of,
    holds_modules,
    is_module,
    make,
    map_modules,
    set_flags,
    storage,
    store,
    waiting_fields,
)
from treemod.core.tracing import current_trace, trace_state, under
from treemod.define.values import seal, shared_module_error
from treemod.edit.leaves import drop_aliases
from treemod.init.leaves import InitOptions
from treemod.init.prepare import Phase, Preparer, Record
from treemod.placement.autocast import UNCHANGED
from treemod.run.arguments import Inputs
from treemod.run.errors import NeedsPlainCall
from treemod.run.keys import KeySource
from treemod.run.mutation import MutableParts, same_leaves
from treemod.run.runs import DryRun, check_updatable, conformed, run_for
from treemod.run.scope import describe, open_run_of, within

N = TypeVar("N", bound=Node)


class InitRun(DryRun):
    """The run of `init`'s private copy. It knows modules by their tags, even inside transforms."""

    creates = True

    def __init__(self, options: InitOptions) -> None:
        super().__init__(None, object())
        self.preparer = Preparer(options, self)
        self._top = self.trace  # of `init` itself, where no inner transform is running
        self._unstored: set[Record] = set()  # those with pending fields
        self._updates: dict[tuple[int, str], Any] = {}  # by the module's id and the field's name

    def nested(self, private: Node, path: str) -> Self:
        inner = object.__new__(type(self))
        vars(inner).update(vars(self), _updates={})
        DryRun.__init__(inner, Site(path, private), self.tag)
        return inner

    def precision(self, module: Node) -> contextlib.AbstractContextManager[object]:
        return UNCHANGED  # off, so that weights computed from the data are exact

    def is_in_transform(self) -> bool:
        """`rng_init` and initializers run in another trace too, but it is the one around `init`."""
        return super().is_in_transform() and current_trace() is not self.preparer.options.outer

    def check_initialized(self, module: Node) -> None:
        pass

    def is_initializing(self, module: Node) -> bool:
        record = self.preparer.record_of(module)
        if record.phase is Phase.WAITING and flags_of(module).stage is not Stage.READY:
            record.phase = Phase.CREATING
        return record.phase in (Phase.SEEDING, Phase.CREATING)

    def note_return(self, module: Node) -> None:
        record = self.preparer.record_of(module)
        if record.phase is not Phase.SEEDING:
            record.phase = Phase.CALLED

    def read(self, module: Node, name: str) -> Any:
        if self._unstored and trace_state() == self._top:
            self._store_pending()
        super().read(module, name)
        if (id(module), name) in self._updates:
            return self._updates[id(module), name]
        record = self.preparer.record_of(module)
        if (field := record.lacking(module).get(name)) is not None:
            return field.value
        kind = schema_of(type(module)).kinds.get(name)
        if kind is not None and is_kind(kind, (State, Log)):
            value = fields_of(module).get(name)
            if record.phase is not Phase.SEEDING:
                record.used.add(name)
            # The call gets a copy of mutable state, so that what it changes there is dropped too.
            if record.phase is not Phase.SEEDING and MutableParts(value).branches:
                self.commit(module, name, value := jax.tree.map(lambda leaf: leaf, value))
                return value
        return MISSING

    def assign(self, module: Node, name: str, value: Any) -> None:
        record = self.preparer.record_of(module)
        kind = schema_of(type(module)).kinds.get(name)
        is_first = name not in record.made_in_call
        if record.phase is Phase.SEEDING:
            return self._create(record, module, name, value)
        # The first assignment to a log gives it its shape, and it starts as zeros.
        if is_kind(kind, Log) and is_first and flags_of(module).stage is not Stage.READY:
            with under(self.preparer.trace):
                zeros = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.result_type(x)), value)
            self._create(record, module, name, zeros)
        elif self._creates(record, module, name, value):
            if trace_state() != self._top and _is_same_child(fields_of(module).get(name), value):
                return None  # it is back from its own `apply`, whose updates were dropped
            self._check_no_tracer(module, name, value)
            return self._create(record, module, name, value)
        old = fields_of(record.caught_up(module)).get(name, MISSING)
        check_updatable(module, name, old)
        if old is MISSING:
            raise MutabilityError(
                f"{describe(module)} tried to update {name!r}, which is not set yet. Create it in "
                "the constructor, in `rng_init` or under `if self.initializing():`."
            )
        if self.can_keep(module) and not holds_modules(old):
            self.commit(module, name, conformed(module, name, old, value))

    def _creates(self, record: Record, module: Node, name: str, value: Any) -> bool:
        """Whether an assignment creates a field. If not, it is one of the call's updates."""
        is_creating = record.phase is Phase.CREATING
        if not is_kind(schema_of(type(module)).kinds.get(name), (State, Log)):
            return is_creating
        if name in record.made_in_call:
            return False
        shapes = leaf_shapes(fields_of(module).get(name))
        if record.is_building or not shapes:
            return is_creating
        if name in record.used:  # as in `self.count += 1`
            return False
        if shapes != leaf_shapes(value):  # no update has another shape
            return is_creating
        # It could be either. `init` tells by tracing a second call, and fills in `updated`.
        record.used.add(name)
        path = join(record.site.path, name)
        self.preparer.overwritten[path] = is_creating
        return is_creating and path not in self.preparer.options.updated

    def commit(self, module: Node, name: str, value: Any) -> None:
        if self.can_keep(module) and not holds_modules(value):
            self.note_change(module)
            self._updates[id(module), name] = value

    def _check_no_tracer(self, module: Node, name: str, value: Any) -> None:
        if trace_state() != self._top and any(map(is_tracer, jax.tree.leaves(value))):
            raise NeedsPlainCall(
                f"{describe(module)} assigned an array to {name!r} inside an inner transform "
                "(vmap, scan, cond, jit, checkpoint), where it would leak a tracer. Write "
                f"`self.{name} = tm.Initializer(tm.initializers.zeros, shape)` instead."
            )

    def _create(self, record: Record, module: Node, name: str, value: Any) -> None:
        if name in COMMON:
            raise MutabilityError(f"{describe(module)} may only set {name!r} in its constructor.")
        check_name(type(module), name)
        is_seeding = record.phase is Phase.SEEDING
        dynamic, value = seal(type(module), name, value)
        if dynamic:
            value = self._prepared(record, record.site.child(name, value), not is_seeding)
        record.pending[name] = Sealed(dynamic, value)
        self._updates.pop((id(module), name), None)
        if not is_seeding:
            record.made_in_call.add(name)
        if not record.is_building:
            self._store_if_able(record, module)

    def _prepared(self, record: Record, site: Site, traced: bool) -> Any:
        sites = [] if type(site.value) is Initializer else walk_from(site)
        own = [s for s in sites if s.role is Role.LEAF and s.owner is record.site and _is_value(s)]
        if own:
            cast = {leaf: self.preparer.to_declared_dtype(leaf, traced) for leaf in own}
            site = site.holding(rebuild(sites, cast))
        value = self.preparer.prepare(site, assigned=True)
        if record.other_path is not None and (jax.tree.leaves(value) or holds_modules(value)):
            raise shared_module_error(
                "The model", record.site.value, record.other_path, record.site.path
            )
        if record.site.stacks and jax.tree.leaves(value):
            raise MutabilityError(
                f"{describe(record.site.value)} created {site.field!r} for one copy, but it is in "
                f"the stack at {record.site.stacks[-1].path!r}. Call the whole stack first, as in "
                "`if self.initializing(): self.stack(x)`."
            )
        return value

    def _store_if_able(self, record: Record, module: Node) -> None:
        """Store a module's pending fields, unless an inner transform is running."""
        if record.phase is not Phase.SEEDING and trace_state() != self._top:
            self._unstored.add(record)
            return
        self.note_change(module)
        if module is not record.site.value:
            store(module, storage(record.caught_up(module)))
        record.store_pending()

    def _store_pending(self) -> None:
        while self._unstored:
            self._unstored.pop().store_pending()

    def create_fields(self, module: Node, create: Callable[[], None]) -> None:
        record = self.preparer.record_of(module)
        before = record.phase
        if self.is_initializing(module):
            record.is_building = True
            try:
                create()
            finally:
                record.phase, record.is_building = before, False
            self._store_if_able(record, module)

    def add_fields(self, module: Node, create: Callable[[], None]) -> None:
        record = self.preparer.record_of(module)
        before, record.phase = record.phase, Phase.WAITING
        record.made_in_call.clear()
        try:
            self.create_fields(module, create)
        finally:
            record.phase = before

    def init_stack(self, module: Node, name: str, inputs: Inputs) -> None:
        record = self.preparer.record_of(module)
        if not record.site.stacks:  # else the stack around it has initialized it
            self.preparer.make_stack(record, name, inputs)
            self._store_if_able(record, module)

    def result(self, root: Node, finished: bool = True) -> Any:
        """The model with all that was created, untagged, and marked as far as it has come."""

        def complete(children: tuple[Any, ...], spec: Spec) -> Node:
            module = make(children, spec)
            stage = Stage.READY if finished and self._is_ready(module) else spec.flags.stage
            set_flags(module, spec.flags._replace(stage=stage, tag=None))
            return module

        self._store_pending()
        return map_modules(complete, drop_aliases(root))

    def _is_ready(self, module: Node) -> bool:
        """An uncalled module is ready once its fields and its children are."""
        if flags_of(module).stage is Stage.NEW or waiting_fields(module):
            return False
        has_run = self.preparer.record_of(module).phase in (Phase.CREATING, Phase.CALLED)
        return has_run or all(flags_of(c).stage is Stage.READY for c in children_of(module))


def _is_same_child(old: Any, new: Any) -> bool:
    same_structure = holds_modules(new) and jax.tree.structure(old) == jax.tree.structure(new)
    return same_structure and same_leaves(old, new)


def _is_value(site: Site) -> bool:
    """Whether a leaf is an array, or a number in a field that is meant for arrays."""
    is_number = isinstance(site.value, numbers.Number) and site.kind is not None
    return is_number or isinstance(site.value, jax.Array)


def init_stack(module: Node, name: str, inputs: Callable[[], Inputs]) -> None:
    """In `init`, let the copies in a stacked field see one copy's inputs. Elsewhere, nothing."""
    if isinstance(run := open_run_of(module), InitRun):
        run.init_stack(module, name, inputs())


def with_new_fields(module: N) -> N:
    """In `init`, a copy with the fields that an inner transform kept pending, here and beneath."""
    if not isinstance(run := open_run_of(module), InitRun):
        return module
    children, spec = storage(run.preparer.record_of(module).caught_up(module))
    children = jax.tree.map(
        lambda part: with_new_fields(part) if is_module(part) else part, children, is_leaf=is_module
    )
    return make(children, spec)


def with_sources(module: N) -> N:
    """From `rng_init`, a copy of a module with arrays at its aliases, where their sources exist."""
    run = open_run_of(module)
    assert isinstance(run, InitRun)
    return run.preparer.with_sources(run.preparer.record_of(module).site).value


def as_init_call(module: Node, call: Callable[[], object]) -> None:
    """From a module's `rng_init`, trace `call` as `init` traces the model's call."""
    run = open_run_of(module)
    assert isinstance(run, InitRun)
    before, run.preparer.in_call = run.preparer.in_call, True
    try:
        with under(run.preparer.trace):
            keys = KeySource(run.preparer.options.seed, "init")
            within(call, keys=keys, hooks=())
    finally:
        run.preparer.in_call = before


def create_fields(module: Node, create: Callable[[], None]) -> None:
    """`if module.initializing(): create()`, after which assignments are updates again.

    A base class makes its weights this way, so that a subclass's `self.count += 1` creates nothing.
    """
    if isinstance(run := run_for(module), InitRun):
        run.create_fields(module, create)
    else:
        run.is_initializing(module)  # raises if the module is uninitialized


def add_fields(module: Node, create: Callable[[], None]) -> None:
    """`create_fields` at every call within the `init` that finishes a module. Elsewhere, nothing.

    `create` may assign a state field again, for a module whose methods each bring more state.
    """
    if isinstance(run := run_for(module), InitRun):
        run.add_fields(module, create)
