"""What a call may assign: nothing in a plain call, and state in an `apply` or a dry run.

`self.mean = ...` goes to the `assign` of the module's run. `PlainRun` stands in where there is
none, and raises. `ApplyRun` checks the new value and stores it in its private copy of the model.
`DryRun` does the same for a copy that is then thrown away. `init/run.py` adds the run that creates
fields.
"""

import contextlib
import functools
import weakref
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from treemod.core import MISSING, MutabilityError
from treemod.core.arrays import can_hold, is_array, is_tracer, is_typed_key, leaf_shapes
from treemod.core.containers import Container
from treemod.core.fields import schema_of
from treemod.core.fingerprints import fingerprint
from treemod.core.kinds import BatchStat, Cache, Log, State, is_kind
from treemod.core.paths import (
    Role,
    Site,
    leaves_by_path,
    modules_by_path,
    rebuild,
    swap_children,
    walk,
    walk_from,
)
from treemod.core.spec import Spec, Stage, Stamp
from treemod.core.storage import (
    Node,
    fields_of,
    flags_of,
    holds_modules,
    modules_in,
    set_flags,
    static_data,
    storage,
    store,
    waiting_fields,
)
from treemod.core.tracing import trace_state
from treemod.core.wording import brief, listing
from treemod.define.values import seal
from treemod.edit.diff import diff
from treemod.edit.leaves import clone
from treemod.placement.autocast import precision_of
from treemod.placement.declared import sharded_like
from treemod.run.errors import (
    IN_A_TRANSFORM,
    ON_A_COPY,
    diverged_copy_error,
    immutable_error,
    lost_update_error,
    not_initialized_error,
    plain_call_error,
)
from treemod.run.mutation import changed_leaves, same_leaves
from treemod.run.scope import (
    Run,
    current_scope,
    describe,
    invalidate_traces,
    open_run_of,
    open_runs,
    path_of,
    stamping_run,
)

N = TypeVar("N", bound=Node)


class PlainRun(Run):
    """The rules for a module that is in no run: it may assign nothing. Subclasses allow more."""

    def nested(self, private: Node, path: str) -> "ApplyRun":
        """The run for an `apply` of one of this run's modules."""
        return ApplyRun(Site(path, private))

    def assign(self, module: Node, name: str, value: Any) -> None:
        if current_scope().call is None:
            raise immutable_error(module, name)
        check_updatable(module, name, fields_of(module).get(name))
        self.commit(module, name, value)

    def commit(self, module: Node, name: str, value: Any) -> None:
        """Keep a value that has been checked."""
        if any(isinstance(run, ApplyRun) for run in open_runs()):
            # An `apply` is open, but this module is not one of its clones.
            raise lost_update_error(module, name, ON_A_COPY)
        raise plain_call_error(module, name)

    def is_applying(self, module: Node) -> bool:
        """The value of `module.applying`, which here is True only for a copy of an applied module.

        Such a copy then raises when it assigns a log. If this were False, the code under
        `if self.applying:` would be skipped, and the log lost without an error.
        """
        runs = [run for run in open_runs() if isinstance(run, ApplyRun)]
        innermost, trace = current_scope().call, trace_state()
        if not runs or innermost is None:
            return False
        if stamping_run(module) in runs:
            return True
        # `jax.jit(f)(other)` and `jax.jit(f)(self.child)` share a trace if the two have one
        # treedef. So inside a transform, a module that looks like an applied one counts as one.
        # First find the transform's argument: the outermost running module that is in no run.
        for call in innermost.and_callers():
            if any(run.has(call.module) for run in runs):
                break
            module, trace = call.module, call.trace
        return trace != runs[0].trace and any(run.has_one_like(module) for run in runs)

    def is_initializing(self, module: Node) -> bool:
        if flags_of(module).stage is not Stage.READY:
            raise not_initialized_error(module)
        return False

    def note_call(self, module: Node) -> None:
        """The module is about to be called."""

    def note_return(self, module: Node) -> None:
        """The module's `__call__` has returned."""

    def precision(self, module: Node) -> contextlib.AbstractContextManager[object]:
        return precision_of(module)

    def check_initialized(self, module: Node) -> None:
        if waiting_fields(module):
            raise not_initialized_error(module)

    def edited(self, module: Node, result: N) -> N:
        """What to return from an edit, such as `replace`, that made `result` from `module`."""
        return result


class ApplyRun(PlainRun):
    """Lets the modules of a private copy update their state, outside any inner JAX transform.

    It knows those modules by identity. An edit during the call, as in `self.norm.eval()(x)`, makes
    new ones. The run remembers the original of each, and passes their updates back to it.
    """

    def __init__(self, root: Site | None) -> None:
        super().__init__()
        # By the id of each edited copy: that copy, and the module that it was made from.
        self._origins: dict[int, tuple[weakref.ref[Node], Node]] = {}
        # The ids of modules that an inner trace has closed over. A change makes that trace stale.
        self._closed_over: set[int] = set()
        # By path, the stamp that each module had before this run, to be put back at the end.
        self._outer_stamps: dict[str, Stamp | None] = {}
        if root is not None:
            self.add(root)

    def add(self, start: Site) -> None:
        """Take in the modules at and beneath a site, and stamp those that hold state or logs."""
        holders: set[Site | None] = set()
        for site in reversed(walk_from(start)):
            if site.role is Role.MODULE:
                self.sites[id(site.value)] = site
            if not self.is_dry and (site in holders or is_kind(site.kind, (State, Log))):
                self.has_state = True
                self.has_cache |= is_kind(site.kind, Cache)
                holders.add(site.owner)
                if site.role is Role.MODULE:
                    flags = flags_of(site.value)
                    self._outer_stamps.setdefault(site.path, flags.stamp)
                    stamp = Stamp("apply", self.token, site.path)
                    set_flags(site.value, flags._replace(stamp=stamp))

    def restore_stamps(self) -> None:
        for site in self.sites.values():
            if site.path in self._outer_stamps:
                stamp = self._outer_stamps[site.path]
                set_flags(site.value, flags_of(site.value)._replace(stamp=stamp))

    @functools.cached_property
    def _specs(self) -> set[Spec]:
        return {storage(site.value)[1] for site in self.sites.values()}

    def has_one_like(self, module: Node) -> bool:
        """Whether a transform could have rebuilt one of this run's modules into this one."""
        spec, copies = storage(module)[1], (copy() for copy, _ in self._origins.values())
        return spec in self._specs or any(c is not None and storage(c)[1] == spec for c in copies)

    def has(self, module: Node) -> bool:
        return id(module) in self.sites or (
            bool(self._origins) and self._origin(module) is not None
        )

    def is_applying(self, module: Node) -> bool:
        return True

    def is_in_transform(self) -> bool:
        """Whether a JAX transform began inside this run, and may keep what it closes over."""
        return trace_state() != self.trace

    def read(self, module: Node, name: str) -> Any:
        children, spec = storage(module)
        if name in spec.layout.index and self.is_in_transform() and self.has(module):
            beneath = modules_in(children[spec.layout.index[name]])
            self._closed_over.update(map(id, (module, *beneath)))
        return MISSING

    def note_call(self, module: Node) -> None:
        if self.is_in_transform() and id(module) in self.sites:
            self._closed_over.update(map(id, modules_in(module)))
        self._take_logs(module)

    def _take_logs(self, copy: Node) -> None:
        """Give an edited copy its original's logs so far, unless the edit changed their shapes."""
        if (origin := self._origin(copy)) is not None:
            self._take_logs(origin)
            kinds, own = schema_of(type(copy)).kinds, fields_of(copy)
            logs = {
                name: value
                for name, value in fields_of(origin).items()
                if is_kind(kinds.get(name), Log)
                and leaf_shapes(own.get(name)) in ([], leaf_shapes(value))
            }
            store(copy, storage(swap_children(copy, logs)))

    def assign(self, module: Node, name: str, value: Any) -> None:
        old = fields_of(module).get(name, MISSING)
        check_updatable(module, name, old)
        kept = conformed(module, name, old, value) if self.can_keep(module) else value
        self.commit(module, name, kept)
        if self.has_cache and holds_modules(old):
            before, after = modules_by_path(old), modules_by_path(fields_of(module)[name])
            for path, child in modules_by_path(value).items():
                if not self.has(child):  # it comes from an `apply`, and is not an edited copy
                    report_update(after[path], fields_of(before[path]))

    def can_keep(self, module: Node) -> bool:
        """Whether an update of this module would reach the model that `apply` returns."""
        return self.has(module) and trace_state() == self.trace

    def commit(self, module: Node, name: str, value: Any) -> None:
        if not self.can_keep(module):
            raise lost_update_error(module, name, IN_A_TRANSFORM)
        old = fields_of(module)[name]
        if (origin := self._origin(module)) is not None:
            value = self._passed_back(origin, name, old, value)
        elif holds_modules(value):
            value = clone(value)
            for child in modules_in(old):
                self.sites.pop(id(child), None)
            self.add(self.sites[id(module)].child(name, value))
        self.note_change(module)
        store(module, storage(swap_children(module, {name: value})))

    def _passed_back(self, origin: Node, name: str, old: Any, new: Any) -> Any:
        """Store an edited copy's update in its original, without the edit. Return the copy's."""
        theirs = fields_of(origin).get(name)
        if not holds_modules(old):
            if not same_leaves(old, theirs):
                raise diverged_copy_error(origin, name)
            self.commit(origin, name, new)
            return fields_of(origin)[name]
        sites, before, changed = walk(theirs), leaves_by_path(old), changed_leaves(old, new)
        updates = {site: changed[site.path] for site in sites if site.path in changed}
        # Refuse an edit to state, or to a leaf that the update changes too.
        for site in sites:
            is_edited = site.role is Role.LEAF and before.get(site.path) is not site.value
            matters = is_kind(site.kind, State) or (site in updates and not is_kind(site.kind, Log))
            if is_edited and matters:
                raise diverged_copy_error(origin, name)
        self.commit(origin, name, rebuild(sites, updates))
        return self._joined(fields_of(origin)[name], new)

    def note_change(self, module: Node) -> None:
        """Keep JAX from reusing an inner trace that holds the module's old values."""
        if id(module) in self._closed_over:
            self._closed_over.clear()
            invalidate_traces()

    def edited(self, module: Node, result: N) -> N:
        """The edited modules join the run, and pass their updates on to those they came from."""
        return self._joined(module, result) if self.has(module) else result

    def _joined(self, original: Any, result: Any) -> Any:
        """`result`, with each new module registered as a copy of that at its path in `original`."""
        origins, sites = modules_by_path(original), walk(result)
        copies = {
            site.path: site
            for site in sites
            if site.role is Role.MODULE
            and type(origins.get(site.path)) is type(site.value)
            and not self.has(site.value)
        }
        # Each is made anew, since it may be an object that the caller holds.
        result = rebuild(sites, flags={site: flags_of(site.value) for site in copies.values()})
        for path, copy in modules_by_path(result).items():
            if path in copies:
                self._origins[id(copy)] = weakref.ref(copy), origins[path]
        return result

    def _origin(self, module: Node) -> Node | None:
        copy, origin = self._origins.get(id(module), (None, None))
        return origin if copy is not None and copy() is module else None


class DryRun(ApplyRun):
    """Runs a tagged copy only to watch it, as `tabulate` does. No update is kept, or refused."""

    is_dry = True

    def __init__(self, root: Site | None, tag: object) -> None:
        super().__init__(root)
        self.tag = tag  # its tags set its traces apart, so it needs no stamps

    def nested(self, private: Node, path: str) -> ApplyRun:
        return DryRun(Site(path, private), self.tag)

    def commit(self, module: Node, name: str, value: Any) -> None:
        if self.can_keep(module):
            super().commit(module, name, value)

    def edited(self, module: Node, result: N) -> N:
        return result


with jax.core.eval_context():
    _PLAIN = PlainRun()


def run_for(module: Node) -> PlainRun:
    """The run whose rules apply to a module."""
    run = open_run_of(module)
    return run if isinstance(run, PlainRun) else _PLAIN


def require_initialized(module: Node) -> None:
    run_for(module).check_initialized(module)


def is_dry_run(module: Node) -> bool:
    """Whether a module is running in `init` or `tabulate`, which drop its updates."""
    return run_for(module).is_dry


def is_applied(module: Node) -> bool:
    """Whether an `apply` expects the updates of a module, or of any beneath it."""
    return run_for(module).is_applying(module) or bool(applied_modules(module))


def applied_modules(root: Node) -> list[Node]:
    """The modules at and beneath a root that an `apply` will return.

    The root may not be one of them: `Remat(self.layers[:2])` wraps a new `Sequential`.
    """
    if not current_scope().runs:
        return []
    runs = ((module, run_for(module)) for module in modules_in(root))
    return [module for module, run in runs if isinstance(run, ApplyRun) and not run.is_dry]


def edited(module: Node, result: N) -> N:
    """The result of an edit of `module`. Inside `apply`, its updates reach `module`."""
    return run_for(module).edited(module, result) if current_scope().runs else result


def check_updatable(module: Node, name: str, old: Any) -> None:
    """Refuse an assignment that not even `apply` allows."""
    kind = schema_of(type(module)).kinds.get(name)
    if is_kind(kind, (State, Log)) or holds_modules(old):
        return
    what = f"a {kind.__name__}" if kind else "neither State nor Log"
    raise MutabilityError(
        f"{describe(module)} tried to assign {name!r}, which is {what}. A call may only update "
        f"fields declared like `{name}: jax.Array = tm.State.node()`, inside `apply`. To create "
        "a field from the inputs, assign it under `if self.initializing():`."
    )


def conformed(module: Node, name: str, old: Any, value: Any) -> Any:
    """`value`, cast to the dtypes of `old`. Raises unless it has `old`'s structure and shapes."""
    if old is MISSING:
        raise MutabilityError(
            f"{describe(module)} tried to update {name!r}, which `init` never saw assigned, so it "
            "has no shape. Give `init` inputs that reach it, or give the field a default of zeros."
        )
    if holds_modules(old):
        return _conformed_child(module, name, old, value)
    owner = Site(path_of(module), module)
    owner.role = Role.MODULE
    sites = walk_from(owner.child(name, old), statics=True)
    given = {site.path: site for site in walk_from(owner.child(name, value), statics=True)}
    paths = {site.path for site in sites}
    if any(_differs(site, given.get(site.path)) for site in sites) or any(
        site.role is Role.LEAF and path not in paths for path, site in given.items()
    ):
        raise ValueError(
            f"{describe(module)} tried to change {name!r} from {brief(old)} to {brief(value)}. "
            "State keeps its structure and its static parts, so that each step has the same "
            "treedef. Hold all that changes in arrays, and create it in full in the constructor, "
            "or under `if self.initializing():`."
        )
    leaves = [site for site in sites if site.role is Role.LEAF]
    return rebuild(sites, {site: _conformed_leaf(site, given[site.path].value) for site in leaves})


def _differs(old: Site, new: Site | None) -> bool:
    """Whether a place differs in anything but the value of an array."""
    if old.role is Role.LEAF:
        return new is None or new.role is not Role.LEAF
    if new is None:
        return old.role is Role.STATIC and old.value is not None
    if old.role is Role.STATIC:
        return is_array(new.value) or fingerprint(new.value) != fingerprint(old.value)
    if type(old.value) is not type(new.value) or isinstance(old.value, Container | dict):
        return new.role is Role.LEAF
    return static_data(old.value) != static_data(new.value)


def _conformed_child(module: Node, name: str, old: Any, value: Any) -> Any:
    new = seal(type(module), name, value).value
    same = jax.tree.structure(new) == jax.tree.structure(old) and all(
        jnp.shape(a) == jnp.shape(b) and getattr(a, "dtype", 0) == getattr(b, "dtype", 0)
        for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    )
    if not same:
        raise MutabilityError(
            f"{describe(module)} tried to swap {name!r} for something of another "
            f"structure ({listing(diff(old, new), 4)}). Inside `apply`, a child may only be "
            "replaced by the result of its own `apply`. For surgery, use `model.at[...]`."
        )
    return new


def _conformed_leaf(site: Site, new: Any) -> Any:
    old = site.value
    if is_kind(site.kind, BatchStat) and site.frozen:
        return old
    before, after = jax.typeof(old), jax.typeof(new)
    if before.shape != after.shape or not can_hold(before.dtype, after.dtype):
        what, fix = "State", "Create it with the shape and dtype that it will need."
        if is_kind(site.kind, Log):
            what, fix = "A log", "For a value per example, reduce over the batch, or return it."
        raise ValueError(
            f"{site.path!r} is {brief(before)} and cannot be updated to {brief(after)}. {what} "
            f"keeps its shape and dtype, so that each step has the same treedef. {fix}"
        )
    is_exact = isinstance(new, jax.Array) and after.dtype == before.dtype and not after.weak_type
    if not is_exact and not is_typed_key(old):
        if jnp.issubdtype(before.dtype, jnp.integer):
            _check_range(site.path, new, before.dtype)
        new = jnp.array(new, before.dtype)  # a copy, since a NumPy array may be written to later
    return sharded_like(new, old)


def _check_range(path: str, new: Any, dtype: np.dtype[Any]) -> None:
    """Keep an integer from wrapping around in a narrower type."""
    fix = f"Give it a wider dtype, or if this is meant, assign `value.astype('{dtype}')`."
    if not is_tracer(new):
        values, limits = np.asarray(new), jnp.iinfo(dtype)
        for value in map(int, (values.min(initial=0), values.max(initial=0))):
            if not limits.min <= value <= limits.max:
                raise OverflowError(f"{path!r} is {dtype}, which cannot hold {value}. {fix}")
    elif new.dtype.itemsize != dtype.itemsize and not np.can_cast(new.dtype, dtype):
        raise OverflowError(f"{path!r} is {dtype}, so a traced {new.dtype} could wrap in it. {fix}")


def report_update(module: Node, before: dict[str, Any]) -> None:
    """Tell a module that the updates of a copy have come back to it, and what it held before.

    Attention defines `_after_update`, to refuse a cache that is filled twice in one call.
    """
    if (check := getattr(type(module), "_after_update", None)) is not None:
        check(module, before)
