"""One pass of `init` over a call: which modules may create fields, and how far each has come."""

import contextlib
import contextvars
import numbers
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.arrays import is_tracer
from treemod.core.fields import COMMON, check_name, schema_of
from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, Site, rebuild, walk_from
from treemod.core.recipe import Initializer
from treemod.core.sealing import seal
from treemod.core.spec import Spec, Stage
from treemod.core.storage import (
    Node,
    Sealed,
    children_of,
    fields_of,
    flags_of,
    holds_modules,
    make,
    map_modules,
    storage,
    store,
    waiting_fields,
    with_fields,
    with_flags,
)
from treemod.core.vocabulary import MISSING, MutabilityError
from treemod.core.wrappers import Stacking, Tying, drop_aliases
from treemod.run.frames import describe
from treemod.run.keys import Seed, keys_from
from treemod.run.ledger import tagged_path
from treemod.run.seeding import Seeder
from treemod.run.state import check_updatable, conform, note_change, scope_of
from treemod.run.tracing import trace_state, under


class InitPass(Seeder):
    """Initializes a private copy of a model, whose modules are tagged with their paths."""

    def __init__(self, seed: Seed, outer: Any, *, abstract: bool, has_inputs: bool) -> None:
        super().__init__(seed, outer, abstract)
        self.has_inputs = has_inputs
        self.called: set[str] = set()
        self._told: set[str] = set()  # modules whose `initializing()` has said True in the call
        self._created: dict[str, set[str]] = {}  # the fields that each module made in the call
        self._top = trace_state()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _PASSES.set({**_PASSES.get(), self.run: self})
        try:
            yield
        finally:
            _PASSES.reset(token)

    @contextlib.contextmanager
    def calling(self, root: Node) -> Iterator[None]:
        self.in_call = True
        with keys_from(self.seed, "init"):
            yield
        self.called.add(tagged_path(root))

    def restart(self, path: str) -> None:
        super().restart(path)
        self.called.discard(path)
        self._told.discard(path)
        self._created.pop(path, None)

    def initializing(self, module: Node) -> bool:
        path = tagged_path(module)
        if path in self.seeding:
            return True
        if flags_of(module).stage is Stage.READY or path in self.called:
            return False
        self._told.add(path)
        return True

    def read(self, module: Node, name: str) -> Any:
        """A field whose value is not the one stored in this copy of the module; else MISSING."""
        if self.ledger.uncommitted and trace_state() == self._top:
            self.ledger.commit_all()
        scope = scope_of(module)
        if scope is not None and (id(module), name) in scope.scratch:
            return scope.scratch[id(module), name]
        return self.ledger.read(module, name)

    def assign(self, module: Node, name: str, value: Any) -> None:
        path = tagged_path(module)
        kind = schema_of(type(module)).kinds.get(name)
        if path in self.seeding:
            self._create(module, name, value)
            return
        first = name not in self._created.setdefault(path, set())
        may_create = path in self._told and path not in self.called
        if is_kind(kind, Log) and first and flags_of(module).stage is not Stage.READY:
            self._create(module, name, jax.tree.map(self._zeros, value), checked=False)
        # The first assignment of a state field creates it; later ones are the call's updates.
        elif may_create and (first or not is_kind(kind, (State, Log))):
            self._create(module, name, value)
            return
        self._update(module, name, value)

    def _zeros(self, like: Any) -> jax.Array:
        with under(self.inner):
            return jnp.zeros(jnp.shape(like), jnp.result_type(like))

    def _update(self, module: Node, name: str, value: Any) -> None:
        """Let the rest of the call see an update, which the result will not have."""
        old = fields_of(self.ledger.caught_up(module)).get(name, MISSING)
        check_updatable(module, name, None if old is MISSING else old)
        if old is MISSING:
            raise MutabilityError(
                f"{describe(module)} tried to update {name!r}, which is not set yet. Create it in "
                "the constructor, in `rng_init` or under `if self.initializing():`."
            )
        scope = scope_of(module)
        if scope is not None and scope.trace == trace_state() and not holds_modules(old):
            scope.scratch[id(module), name] = conform(module, name, old, value)

    def _create(self, module: Node, name: str, value: Any, checked: bool = True) -> None:
        path = tagged_path(module)
        if name in COMMON:
            raise MutabilityError(f"{describe(module)} may only set {name!r} in its constructor.")
        check_name(type(module), name)
        nested = path not in self.seeding and trace_state() != self._top
        if nested and checked and any(map(is_tracer, jax.tree.leaves(value))):
            raise MutabilityError(
                f"{describe(module)} assigned an array to {name!r} inside an inner transform "
                "(vmap, scan, cond, jit, checkpoint), where it would leak a tracer. Assign a "
                f"recipe instead: `self.{name} = tm.Initializer(tm.initializers.zeros, shape)`."
            )
        sealed = self._adopted(module, name, value)
        self.ledger.write(path, name, sealed)
        if path not in self.seeding:
            self._created[path].add(name)
        if not nested:
            note_change(module)
            store(module, storage(self.ledger.caught_up(module)))
            self.ledger.commit(path)

    def _adopted(self, module: Node, name: str, value: Any) -> Sealed:
        path = tagged_path(module)
        stacked = isinstance(module, Stacking) and type(value) is Initializer
        dynamic, value = (True, value) if stacked else seal(type(module), name, value)
        if not dynamic:
            return False, value
        owner = self.ledger.sites[path]
        sites = walk_from(owner.child(name, value))
        own = [site for site in sites if site.role is Role.LEAF and site.owner is owner]
        traced = path not in self.seeding
        if settled := {site: self.settled(site, traced) for site in own if _is_value(site)}:
            value = rebuild(sites, settled)
        return True, self.adopt(owner.child(name, value))

    def result(self, root: Node, finished: bool = True) -> Any:
        """The model with all that was created, untagged, and marked as far as it has come."""

        def complete(children: tuple[Any, ...], spec: Spec) -> Node:
            module = make(children, spec)
            if issubclass(spec.layout.cls, Tying):
                stored = drop_aliases(module.module, module.ties)
                module = with_fields(module, {"module": (True, stored)})
            stage = Stage.READY if finished and self._is_ready(module) else spec.flags.stage
            return with_flags(module, spec.flags._replace(stage=stage, tag=None))

        self.ledger.commit_all()
        return map_modules(complete, root)

    def _is_ready(self, module: Node) -> bool:
        """One that has not run waits with its children, as it may yet need to see inputs."""
        if flags_of(module).stage is Stage.NEW or waiting_fields(module):
            return False
        path = tagged_path(module)
        ran = path in self.called or path in self._told
        return ran or all(flags_of(child).stage is Stage.READY for child in children_of(module))


def _is_value(site: Site) -> bool:
    """Whether a leaf is an array, or a number in a field that is meant for arrays."""
    is_number = isinstance(site.value, numbers.Number) and site.kind is not None
    return is_number or isinstance(site.value, jax.Array)


_PASSES: contextvars.ContextVar[Mapping[int, InitPass]] = contextvars.ContextVar(
    "treemod_init", default=MappingProxyType({})
)


def pass_of(module: Node) -> InitPass | None:
    """The running `init` that a module is part of."""
    tag = flags_of(module).tag
    return None if tag is None else _PASSES.get().get(tag.run)


def initializing(module: Node) -> bool:
    if (init := pass_of(module)) is not None:
        return init.initializing(module)
    if flags_of(module).stage is Stage.READY:
        return False
    raise not_initialized(module)


def not_initialized(module: Node) -> RuntimeError:
    waiting = waiting_fields(module)
    why = f": {', '.join(map(repr, waiting))} {'is' if len(waiting) == 1 else 'are'} not set"
    if _PASSES.get():
        fix = (
            "It is not part of the model being initialized. Assign it to a field, and call that: "
            "`self.layer = layer`, then `self.layer(x)`."
        )
    else:
        fix = (
            "Call `model = model.init(key, inputs)`, and keep the result. A layer that infers its "
            "shapes needs inputs that reach it."
        )
    return RuntimeError(f"{describe(module)} is not initialized{why * bool(waiting)}. {fix}")
