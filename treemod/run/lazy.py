"""One pass of `init`: what each module may still create, and what it has created."""

import contextlib
import contextvars
import numbers
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.fields import COMMON, check_name, schema_of
from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, Site, join, rebuild, swap_children, walk_from
from treemod.core.recipe import Initializer
from treemod.core.sealing import has_arrays, seal, shared_module_error
from treemod.core.spec import Flags, Stage, Tag
from treemod.core.storage import (
    ARRAYS,
    Node,
    Sealed,
    children_of,
    fields_of,
    flags_of,
    is_initialized,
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
from treemod.placement.declared import inherited, is_meta_device
from treemod.placement.dtypes import cast
from treemod.placement.meta import unknown
from treemod.run.frames import describe, entered, new_run
from treemod.run.keys import Seed, keys_from
from treemod.run.recipes import Job, strong
from treemod.run.state import check_updatable, conform, holds_modules, scope_of
from treemod.run.tracing import current_trace, is_tracer, trace_state, under


class InitPass:
    """Initializes a private copy of a model, whose modules are tagged with their paths.

    Fields created during the call are kept here, by path, and not in their modules. So a module
    that an inner transform has rebuilt still finds them, and no treedef changes under that
    transform's feet.
    """

    def __init__(self, seed: Seed, outer: Any, *, abstract: bool, has_inputs: bool) -> None:
        self.run = new_run()
        self.seed = seed
        self.abstract = abstract
        self.has_inputs = has_inputs
        self.outer = outer  # the trace that `init` began in
        self.inner = current_trace()  # the trace of the call, which is never computed whole
        self.inner_state = trace_state()
        self.sites: dict[str, Site] = {}  # of the modules
        self.kept: dict[str, dict[str, Sealed]] = {}
        self.seeding: set[str] = set()  # modules whose `rng_init` is running
        self.told: set[str] = set()  # modules whose `initializing()` has said True in the call
        self.called: set[str] = set()
        self.created: set[str] = set()  # fields given plain arrays, which have yet to be placed
        self.shapes: dict[int, tuple[Any, Any]] = {}  # each meta leaf's stand-in, and the leaf
        self._adopted: dict[int, tuple[Node, str]] = {}
        self._in_call = False

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _PASSES.set({**_PASSES.get(), self.run: self})
        try:
            yield
        finally:
            _PASSES.reset(token)

    @contextlib.contextmanager
    def calling(self, root: Node) -> Iterator[None]:
        self._in_call = True
        with keys_from(self.seed):
            yield
        self.called.add(_path(root))

    def adopt(self, start: Site) -> Any:
        """A tagged copy of a value, with its `Initializer`s and each `rng_init` run."""
        start = Site(start.path, self._tagged(start), start.parent, start.key)
        sites = walk_from(start)
        modules = [site for site in sites if site.role is Role.MODULE]
        self.sites.update({site.path: site for site in modules})
        own = [site for site in sites if not _is_stacked(site, start)]
        made = {s: self._make(s) for s in own if type(s.value) is Initializer}
        made |= {s: self._stand_in(s.value) for s in sites if type(s.value) is jax.ShapeDtypeStruct}
        made |= {s: self._firm(s) for s in own if _is_loose(s)}
        value = rebuild(sites, made, swap=_swap_in_place)
        for site in _children_first([site for site in own if site.role is Role.MODULE]):
            self._seed(site)
        return value

    def _tagged(self, start: Site) -> Any:
        sites = walk_from(start)
        flags: dict[Site, Flags] = {}
        known: dict[Site, Any] = {}
        for site in sites:
            if site.role is not Role.MODULE:
                continue
            old = flags_of(site.value)
            if old.tag and old.tag.run == self.run and old.tag.path == site.path:
                known[site] = self.sites[site.path].value  # as an inner `apply` returned it
                continue
            self._check_single(site)
            if site.owner is not None:
                parent = flags.get(site.owner) or flags_of(site.owner.value)
                old = inherited(old, parent)
                if start.parent is not None:  # made during the pass, after any `eval` or `freeze`
                    old = old._replace(
                        training=old.training and parent.training,
                        frozen=old.frozen or parent.frozen,
                        mixed_dtype=parent.mixed_dtype,
                    )
            if isinstance(site.value, Stacking) and not is_initialized(site.value):
                old = old._replace(stage=Stage.NEW)
            flags[site] = old._replace(tag=Tag(self.run, site.path))
        return rebuild(sites, known, flags)

    def _check_single(self, site: Site) -> None:
        module, tag = site.value, flags_of(site.value).tag
        first = self._adopted.setdefault(id(module), (module, site.path))[1]
        first = tag.path if tag and tag.run == self.run else first
        if first != site.path and has_arrays(module):
            raise shared_module_error("The model", module, first, site.path)

    def _make(self, site: Site) -> Any:
        job = Job(site, self.seed)
        try:
            if self.abstract or job.is_meta:
                value = job.shapes()
            else:
                value = job.run(self.outer, self.inner if self._in_call else None)
        except Exception as error:
            error.add_note(f"While running the Initializer at {site.path!r}.")
            raise
        if isinstance(value, ARRAYS):
            return self._stand_in(value)
        assert site.owner is not None
        if not holds_modules(value) or site.kind is not None:
            value = seal(type(site.owner.value), site.field, value)[1]
            return jax.tree.map(self._stand_in, value)
        made = Site(site.path, value, site.parent, site.key)
        return self.adopt(made)

    def _stand_in(self, leaf: Any) -> Any:
        if type(leaf) is not jax.ShapeDtypeStruct:
            return leaf
        with under(self.inner):
            tracer = unknown(leaf)
        self.shapes[id(tracer)] = tracer, leaf
        return tracer

    def _trace_for(self, module: Node) -> Any:
        abstract = self.abstract or is_meta_device(flags_of(module).device)
        return self.inner if abstract else self.outer

    def _firm(self, site: Site) -> Any:
        assert site.owner is not None
        self.created.add(join(site.owner.path, site.field))
        with under(self._trace_for(site.owner.value)):
            return cast(strong(site.value), flags_of(site.owner.value).dtype, site.kind)

    def _seed(self, site: Site) -> None:
        module: Any = site.value
        if flags_of(module).stage is not Stage.NEW:
            return
        seeded = with_flags(module, flags_of(module)._replace(stage=Stage.SEEDED))
        store(module, storage(seeded))
        if getattr(type(module).rng_init, "does_nothing", False):
            return
        self.seeding.add(site.path)
        with under(self._trace_for(module)), entered(module, site.path):
            with keys_from(self.seed, "rng_init"):
                module.rng_init()
        self.seeding.remove(site.path)

    def initializing(self, module: Node) -> bool:
        path = _path(module)
        if path in self.seeding:
            return True
        if flags_of(module).stage is Stage.READY or path in self.called:
            return False
        self.told.add(path)
        return True

    def read(self, module: Node, name: str) -> Any:
        """A field as this pass has changed it; MISSING if it has not."""
        scope = scope_of(module)
        if scope is not None and (id(module), name) in scope.scratch:
            return scope.scratch[id(module), name]
        return self.kept.get(_path(module), {}).get(name, (False, MISSING))[1]

    def assign(self, module: Node, name: str, value: Any) -> None:
        path = _path(module)
        kind = schema_of(type(module)).kinds.get(name)
        kept = self.kept.setdefault(path, {})
        creating = path in self.told and path not in self.called
        if path in self.seeding:
            created = {name: self._create(module, name, value)}
            store(module, storage(with_fields(module, created)))
            return
        if is_kind(kind, Log) and name not in kept and flags_of(module).stage is not Stage.READY:
            with under(self.inner):
                zeros = jax.tree.map(lambda x: jnp.zeros(jnp.shape(x), jnp.result_type(x)), value)
                kept[name] = self._create(module, name, zeros)
        # The first assignment of a state field creates it; later ones are the call's updates.
        elif creating and not (is_kind(kind, (State, Log)) and name in kept):
            kept[name] = self._create(module, name, value)
            return
        old = kept[name][1] if name in kept else fields_of(module).get(name, MISSING)
        if old is MISSING or not holds_modules(value):
            check_updatable(module, name, None)
        if old is MISSING:
            raise MutabilityError(
                f"{describe(module)} tried to update {name!r}, which is not set yet. Create it in "
                "the constructor, in `rng_init` or under `if self.initializing():`."
            )
        scope = scope_of(module)
        if holds_modules(value):
            check_updatable(module, name, old)
        elif scope is not None and scope.trace == trace_state():
            scope.scratch[id(module), name] = conform(module, name, old, value)

    def _create(self, module: Node, name: str, value: Any) -> Sealed:
        cls, path = type(module), _path(module)
        if name in COMMON:
            raise MutabilityError(f"{describe(module)} may only set {name!r} in its constructor.")
        check_name(cls, name)
        stacked = isinstance(module, Stacking) and type(value) is Initializer
        dynamic, value = (True, value) if stacked else seal(cls, name, value)
        if not dynamic:
            return False, value
        start = self.sites[path].child(name, value)
        sites = walk_from(start)
        fresh = [s for s in sites if s.role is Role.LEAF and not self._is_known(s, path)]
        nested = path not in self.seeding and trace_state() != self.inner_state
        if nested and any(is_tracer(site.value) for site in fresh):
            raise MutabilityError(
                f"{describe(module)} assigned an array to {name!r} inside an inner transform "
                "(vmap, scan, cond, jit, checkpoint), where it would leak a tracer. Assign a "
                f"recipe instead: `self.{name} = tm.Initializer(tm.initializers.zeros, shape)`."
            )
        self.created.add(start.path)
        dtype = flags_of(module).dtype
        own = [s for s in fresh if s.owner is start.owner and isinstance(s.value, jax.Array)]
        with under(self._trace_for(module) if path in self.seeding else self.inner):
            value = rebuild(sites, {s: cast(strong(s.value), dtype, s.kind) for s in own})
        return True, self.adopt(self.sites[path].child(name, value))

    def _is_known(self, leaf: Site, holder: str) -> bool:
        """Whether a leaf is in a child that this pass already has."""
        tag = leaf.owner and leaf.owner.path != holder and flags_of(leaf.owner.value).tag
        return bool(tag and tag.run == self.run)

    def result(self, root: Node, finished: bool = True) -> Any:
        """The model with all that was created, untagged, and marked as far as it has come."""

        def complete(children: tuple[Any, ...], spec: Any) -> Node:
            module = make(children, spec)
            path = _path(module)
            if kept := self.kept.get(path):
                filled = {
                    k: (seen, map_modules(complete, v) if seen else v)
                    for k, (seen, v) in kept.items()
                }
                module = with_fields(module, filled)
            if isinstance(module, Tying) and isinstance(module, Node):
                module = with_fields(
                    module, {"module": (True, drop_aliases(module.module, module.ties))}
                )
            stage = spec.flags.stage
            ran = path in self.called or path in self.told
            below = [flags_of(child).stage for child in children_of(module)]
            if finished and stage is Stage.SEEDED and not waiting_fields(module):
                if ran or all(each is Stage.READY for each in below):
                    stage = Stage.READY
            return with_flags(module, spec.flags._replace(stage=stage, tag=None))

        return map_modules(complete, root)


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


def _path(module: Node) -> str:
    tag = flags_of(module).tag
    assert tag is not None
    return tag.path


def _is_stacked(site: Site, start: Site) -> bool:
    """Whether a site is beneath a stacking module, which will initialize it with its own axis."""
    if site is start:
        return False
    owner = site.owner
    while owner is not None and not isinstance(owner.value, Stacking):
        owner = owner.owner
    return owner is not None


def _is_loose(site: Site) -> bool:
    """Whether a leaf is a Python number or a weakly typed array, in a module new to `init`."""
    if site.role is not Role.LEAF or site.kind is None or site.owner is None:
        return False
    value = site.value
    loose = isinstance(value, numbers.Number) or getattr(value, "weak_type", False)
    return loose and flags_of(site.owner.value).stage is not Stage.READY


def _swap_in_place(site: Site, changes: dict[Any, Any]) -> Any:
    """Modules of the private copy keep their identity, since the pass knows them by it."""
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
