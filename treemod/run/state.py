"""The scope of an `apply`: which modules may be assigned to, and what they may be given."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.diff import diff
from treemod.core.edits import clone
from treemod.core.fields import schema_of
from treemod.core.kinds import BatchStat, Log, State, is_kind
from treemod.core.paths import Role, Site, join, leaves_by_path, rebuild, swap_children, walk_from
from treemod.core.sealing import seal
from treemod.core.spec import Spec
from treemod.core.storage import (
    Node,
    fields_of,
    flags_of,
    holds_modules,
    modules_in,
    storage,
    store,
)
from treemod.core.vocabulary import MutabilityError
from treemod.core.wording import brief, listing
from treemod.placement.holding import sharded_like
from treemod.run.frames import FRAME, Frame, describe, frames, path_of
from treemod.run.tracing import trace_state

# JAX caches a trace by the identity of its function, so `jax.jit(self.child)` would go on using
# the child's old state. This context is part of every such cache's key.
_VERSION = jax.make_user_context(0)


class Scope:
    """The private copy that one `apply` is running, which alone may change."""

    def __init__(self, root: Node, discards: bool) -> None:
        self.parent = SCOPE.get()
        self.trace = trace_state()
        self.modules = {id(module): module for module in modules_in(root)}
        # Set for `init` and `tabulate`, which throw updates away and so cannot lose one.
        self.discards = discards
        self.scratch: dict[tuple[int, str], Any] = {}
        # A task or thread may be given a copy of the context, and may outlive the call.
        self.thread: int | None = threading.get_ident()
        self.versions = contextlib.ExitStack()
        self.closed_over: set[int] = set()  # modules whose values an inner transform has seen

    @functools.cached_property
    def specs(self) -> set[Spec]:
        return {storage(module)[1] for module in self.modules.values()}


SCOPE: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("treemod_scope", default=None)


@contextlib.contextmanager
def writable(root: Node, discards: bool = False) -> Iterator[None]:
    scope = Scope(root, discards)
    token = SCOPE.set(scope)
    try:
        with scope.versions:
            yield
    finally:
        scope.thread = None
        SCOPE.reset(token)


def _scopes() -> Iterator[Scope]:
    """The scopes that are open in this thread, innermost first."""
    scope = SCOPE.get()
    while scope is not None and scope.thread == threading.get_ident():
        yield scope
        scope = scope.parent


def scope_of(module: Node) -> Scope | None:
    return next((scope for scope in _scopes() if id(module) in scope.modules), None)


def is_discarded(module: Node) -> bool:
    """Whether a module is running in `init` or `tabulate`, which drop its updates."""
    return flags_of(module).tag is not None and any(scope.discards for scope in _scopes())


def is_applying(module: Node) -> bool:
    return scope_of(module) is not None or is_discarded(module) or _is_rebuilt(module)


def _is_rebuilt(module: Node) -> bool:
    """Whether a module is, or is run by, an inner transform's copy of one that is being applied.

    Were it told that it is not applying, it would skip its logs without a word.
    """
    scope, trace = next(_scopes(), None), trace_state()
    if scope is None:
        return False
    for frame in frames():
        if id(frame.module) in scope.modules:
            break
        module, trace = frame.module, frame.trace
    return trace != scope.trace and storage(module)[1] in scope.specs


def note_call(frame: Frame) -> None:
    """Remember the modules that an inner transform calls without taking them as arguments."""
    scope = scope_of(frame.module)
    if scope and scope.trace != frame.trace and id(frame.module) not in scope.closed_over:
        scope.closed_over.update(map(id, modules_in(frame.module)))


def note_change(module: Node) -> None:
    """Retire any cached trace that holds the values which a module is about to lose."""
    scope = scope_of(module)
    if scope and id(module) in scope.closed_over:
        scope.closed_over.clear()
        scope.versions.enter_context(_VERSION(_VERSION.value + 1))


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


def update(module: Node, name: str, value: Any) -> None:
    """Assign to a module that has been constructed."""
    scope = scope_of(module)
    if scope is None and FRAME.get() is None:
        raise MutabilityError(
            f"Cannot assign {name!r}: a {type(module).__name__} is immutable once constructed. "
            f"Use `model = model.replace({name}=...)` or `model.at[path].set(...)`. For a method "
            "that updates state, use `output, model = model.apply(..., call_method=name)`."
        )
    fields = fields_of(module)
    check_updatable(module, name, fields.get(name))
    if scope is None or scope.trace != trace_state():
        if is_discarded(module):
            return
        raise _lost_update(module, name, scope)
    if name not in fields:
        raise MutabilityError(
            f"{describe(module)} tried to update {name!r}, which `init` never saw assigned, so it "
            "has no shape. Give `init` inputs that reach it, or give the field a default of zeros."
        )
    new = conform(module, name, fields[name], value)
    if holds_modules(new):
        new = clone(new)
        for stale in modules_in(fields[name]):
            scope.modules.pop(id(stale), None)
        scope.modules.update({id(child): child for child in modules_in(new)})
        sites = walk_from(Site(join(path_of(module), name), new))
        for frame in frames():
            if frame.trace == scope.trace:  # one from further out would keep the tracers alive
                frame.learn(sites)
    note_change(module)
    store(module, storage(swap_children(module, {name: new})))


def _lost_update(module: Node, name: str, scope: Scope | None) -> MutabilityError:
    start = f"{describe(module)} tried to update {name!r}"
    if next(_scopes(), None) is None:
        return MutabilityError(
            f"{start} in a plain call, where the new value would be lost.\n"
            f"Use `output, model = model.apply(x)` to keep it{_other_fix(module, name)}."
        )
    where = (
        "inside a transform (vmap, scan, cond, jit, checkpoint, grad) that `apply` is outside of"
        if scope
        else "on a copy that `apply` will not return (a transform or an edit made it)"
    )
    return MutabilityError(
        f"{start} {where}, so the new value would be lost.\n"
        "Call `output, child = child.apply(x)` there, bring `child` out as a result, and assign "
        "it back; `tm.nn.Scan` and `tm.nn.Remat` do so. Under `vmap`, give each example its own "
        f"`apply(x, rng=key)`.{' Or use `model.eval()`.' * flags_of(module).training}"
    )


def _other_fix(module: Node, name: str) -> str:
    if is_kind(schema_of(type(module)).kinds.get(name), Log):
        return ", or assign the log under `if self.applying:`"
    if flags_of(module).training:
        return ", or `model.eval()(x)` to predict"
    return "; for another method, add `call_method=name`"


def conform(module: Node, name: str, old: Any, value: Any) -> Any:
    """`value` with the structure and dtypes of `old`, whose shapes it must have."""
    path = path_of(module)
    if holds_modules(old):
        new = seal(type(module), name, value)[1]
        same = jax.tree.structure(new) == jax.tree.structure(old) and all(
            jnp.shape(a) == jnp.shape(b) and getattr(a, "dtype", 0) == getattr(b, "dtype", 0)
            for a, b in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
        )
        if not same:
            raise MutabilityError(
                f"{describe(module, path)} tried to swap {name!r} for something of another "
                f"structure ({listing(diff(old, new), 4)}). Inside `apply`, a child may only be "
                "replaced by the result of its own `apply`. For surgery, use `model.at[...]`."
            )
        return new
    owner = Site(path, module)
    owner.role = Role.MODULE
    sites = walk_from(owner.child(name, old))
    leaves = [site for site in sites if site.role is Role.LEAF]
    given = {join(join(path, name), inner): leaf for inner, leaf in leaves_by_path(value).items()}
    if given.keys() != {site.path for site in leaves}:
        raise ValueError(
            f"{describe(module, path)} tried to change {name!r} from {brief(old)} to "
            f"{brief(value)}. State keeps its structure, so that each step has the same treedef. "
            "Create it in full in the constructor, or under `if self.initializing():`."
        )
    return rebuild(sites, {site: _conform_leaf(site, given[site.path]) for site in leaves})


def _conform_leaf(site: Site, new: Any) -> Any:
    old = site.value
    if is_kind(site.kind, BatchStat) and site.frozen:
        return old
    before, after = jax.typeof(old), jax.typeof(new)
    if before.shape != after.shape or not _can_hold(before.dtype, after.dtype):
        what, fix = "State", "Create it with the shape and dtype that it will need."
        if is_kind(site.kind, Log):
            what, fix = "A log", "For a value per example, reduce over the batch, or return it."
        raise ValueError(
            f"{site.path!r} is {brief(before)} and cannot be updated to {brief(after)}. {what} "
            f"keeps its shape and dtype, so that each step has the same treedef. {fix}"
        )
    if not jnp.issubdtype(before.dtype, jax.dtypes.prng_key):
        firm = isinstance(new, jax.Array) and after.dtype == before.dtype and not after.weak_type
        new = new if firm else jnp.array(new, before.dtype)  # a NumPy array may be written to later
    return sharded_like(new, old)


def _can_hold(old: Any, new: Any) -> bool:
    """Whether a cast to `old` loses no more than precision."""
    ladder = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    ranks = [[jnp.issubdtype(dtype, rung) for rung in ladder] for dtype in (old, new)]
    return old == new or (all(map(any, ranks)) and ranks[0].index(True) >= ranks[1].index(True))
