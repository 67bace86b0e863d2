"""Bring a value into a pass of `init`: tag it, run its `Initializer`s, and call `rng_init`."""

import numbers
from collections.abc import Iterator
from typing import Any

import jax

from treemod.core.arrays import ARRAYS, strongly_typed
from treemod.core.paths import Role, Site, join, rebuild, swap_children, walk_from
from treemod.core.recipe import Initializer
from treemod.core.sealing import has_arrays, seal, shared_module_error
from treemod.core.spec import Flags, Stage, Tag
from treemod.core.storage import (
    Node,
    fields_of,
    flags_of,
    holds_modules,
    is_initialized,
    make,
    map_modules,
    storage,
    store,
    with_flags,
)
from treemod.core.wrappers import Stacking, Tying
from treemod.placement.autocast import mixed_dtype_beneath
from treemod.placement.declared import inherited, is_meta_device
from treemod.placement.dtypes import cast
from treemod.placement.meta import unknown
from treemod.run.frames import entered, new_run
from treemod.run.keys import Seed, keys_from
from treemod.run.ledger import Ledger
from treemod.run.recipes import Job
from treemod.run.tracing import current_trace, under


class Seeder:
    """The part of a pass that needs no inputs. It is made inside the trace of the pass."""

    def __init__(self, seed: Seed, outer: Any, abstract: bool) -> None:
        self.run = new_run()
        self.seed = seed
        self.abstract = abstract
        self.outer = outer  # the trace that `init` began in, where weights are made
        self.inner = current_trace()  # the trace of the pass, which is never computed whole
        self.ledger = Ledger()
        self.in_call = False
        self.seeding: set[str] = set()  # modules whose `rng_init` is running
        self.unplaced: set[str] = set()  # fields that were given arrays, and not recipes
        self.borrowed: set[str] = set()  # leaves that came from a constructor
        self.shapes: dict[int, tuple[Any, Any]] = {}  # each meta leaf's stand-in, and the leaf
        self._first_paths: dict[int, tuple[Node, str]] = {}
        self._sources: dict[str, str] = {}  # the path that each tied alias will read from

    def adopt(self, start: Site) -> Any:
        """A tagged copy of the value at `start`, initialized as far as it can be without inputs."""
        start = Site(start.path, self._tagged(start), start.parent, start.key)
        sites = walk_from(start)
        self._register(sites)
        own = [site for site in sites if not _is_stacked(site)]
        own = sites if type(start.value) is Initializer else own
        made = {s: self._make(s) for s in own if type(s.value) is Initializer}
        made |= {s: self._stand_in(s.value) for s in sites if type(s.value) is jax.ShapeDtypeStruct}
        late = start.parent is not None  # so no constructor or `to` has cast its arrays
        made |= {s: self.settled(s, self.in_call) for s in own if _is_loose(s, late)}
        value = rebuild(sites, made, swap=_swap_in_place)
        for site in _children_first([site for site in own if site.role is Role.MODULE]):
            self._rng_init(site)
        return value

    def _register(self, sites: list[Site]) -> None:
        for site in sites:
            if site.role is Role.MODULE:
                self.ledger.sites[site.path] = site
                if isinstance(site.value, Tying):
                    base = join(site.path, "module")
                    for alias, source in site.value.ties.items():
                        self._sources[join(base, alias)] = join(base, source)
            elif isinstance(site.value, jax.Array) and _is_new(site):
                self.borrowed.add(site.path)

    def restart(self, path: str) -> None:
        """Note that a module new to the pass has been put at `path`."""
        self.ledger.forget(path)

    def _tagged(self, start: Site) -> Any:
        sites = walk_from(start)
        flags: dict[Site, Flags] = {}
        for site in sites:
            if site.role is Role.MODULE:
                owner = site.owner and (flags.get(site.owner) or flags_of(site.owner.value))
                flags[site] = self._flags(site, owner, late=start.parent is not None)
        tagged = rebuild(sites, flags=flags)
        if start.parent is None:
            return tagged
        # A child that comes back from an inner transform lacks the fields it created there.
        return map_modules(lambda *parts: self.ledger.caught_up(make(*parts)), tagged)

    def _flags(self, site: Site, parent: Flags | None, late: bool) -> Flags:
        flags, tag = flags_of(site.value), Tag(self.run, site.path)
        if flags.tag == tag:
            return flags
        self._check_single(site)
        self.restart(site.path)
        if parent is not None:
            flags = inherited(flags, parent)
        if parent is not None and late:  # made during the pass, so after any `eval` or `freeze`
            flags = flags._replace(
                training=flags.training and parent.training,
                frozen=flags.frozen or parent.frozen,
                mixed_dtype=mixed_dtype_beneath(site.value, parent.mixed_dtype),
            )
        if issubclass(type(site.value), Stacking) and not is_initialized(site.value):
            flags = flags._replace(stage=Stage.NEW)
        return flags._replace(tag=tag)

    def _check_single(self, site: Site) -> None:
        module, tag = site.value, flags_of(site.value).tag
        first = self._first_paths.setdefault(id(module), (module, site.path))[1]
        if tag and tag.run == self.run and self.ledger.sites[tag.path].value is module:
            first = tag.path
        if first != site.path and has_arrays(module):
            raise shared_module_error("The model", module, first, site.path)

    def _make(self, site: Site) -> Any:
        # What a later weight computes from the data must come from the model as it will be: tied.
        source = self._sources.get(site.path)
        if source is not None:
            made = self._leaf_at(source)
            if isinstance(made, jax.Array) and made.shape == site.value.shape:
                return made
        job = Job(site, self.seed, source or site.path)
        try:
            if self.abstract or job.is_meta:
                value = job.shapes()
            else:
                value = job.run(self.outer, self.inner if self.in_call else None)
        except Exception as error:
            leaked = isinstance(error, jax.errors.UnexpectedTracerError)
            hint = " Inside an inner transform, it may use the inputs' shapes but not their values."
            error.add_note(f"While running the Initializer at {site.path!r}.{hint * leaked}")
            raise
        if isinstance(value, ARRAYS):
            return self._stand_in(value)
        assert site.owner is not None
        if holds_modules(value) and site.kind is None:
            return self.adopt(Site(site.path, value, site.parent, site.key))
        return jax.tree.map(self._stand_in, seal(type(site.owner.value), site.field, value)[1])

    def _leaf_at(self, path: str) -> Any:
        owner, _, name = path.rpartition(".")
        site = self.ledger.sites.get(owner)
        return site and fields_of(self.ledger.caught_up(site.value)).get(name)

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

    def settled(self, site: Site, traced: bool) -> Any:
        """A leaf that no recipe made, as an array of the dtype that its module declares."""
        assert site.owner is not None
        self.unplaced.add(join(site.owner.path, site.field))
        with under(self.inner if traced else self._trace_for(site.owner.value)):
            return cast(strongly_typed(site.value), flags_of(site.owner.value).dtype, site.kind)

    def _rng_init(self, site: Site) -> None:
        module, flags = site.value, flags_of(site.value)
        if flags.stage is not Stage.NEW:
            return
        store(module, storage(with_flags(module, flags._replace(stage=Stage.SEEDED))))
        if getattr(type(module).rng_init, "does_nothing", False):
            return
        self.seeding.add(site.path)
        trace = self._trace_for(module)
        with under(trace), entered(module, site.path), keys_from(self.seed, "rng_init"):
            module.rng_init()
        self.seeding.remove(site.path)


def _is_stacked(site: Site) -> bool:
    """Whether a site is beneath a stacking module, which will initialize it with its own axis."""
    owner = site.owner
    while owner is not None and not isinstance(owner.value, Stacking):
        owner = owner.owner
    return owner is not None


def _is_new(site: Site) -> bool:
    return site.owner is not None and flags_of(site.owner.value).stage is Stage.NEW


def _is_loose(site: Site, late: bool) -> bool:
    """Whether a leaf of a module that is new to `init` has yet to be given its dtype."""
    if site.role is not Role.LEAF or site.kind is None:
        return False
    loose = isinstance(site.value, numbers.Number) or getattr(site.value, "weak_type", False)
    return (loose or (late and isinstance(site.value, jax.Array))) and _is_new(site)


def _swap_in_place(site: Site, changes: dict[Any, Any]) -> Any:
    """Modules of the private copy keep their identity, since the ledger holds them."""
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
