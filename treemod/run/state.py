"""The scope of an `apply`: which modules may be assigned to, and what they may be given."""

import contextlib
import contextvars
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
from treemod.core.storage import Node, fields_of, flags_of, modules_in, storage, store
from treemod.core.vocabulary import MutabilityError
from treemod.core.wording import brief, listing
from treemod.placement.holding import sharded_like
from treemod.run.frames import FRAME, describe, frames, path_of
from treemod.run.tracing import trace_state


class Scope:
    """The private copy that one `apply` is running, which alone may change."""

    def __init__(self, root: Node, discards: bool) -> None:
        self.parent = SCOPE.get()
        self.trace = trace_state()
        self.modules = {id(module): module for module in modules_in(root)}
        # Set for `init` and `tabulate`, which throw updates away and so cannot lose one.
        self.discards = discards
        self.scratch: dict[tuple[int, str], Any] = {}


SCOPE: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("treemod_scope", default=None)


@contextlib.contextmanager
def writable(root: Node, discards: bool = False) -> Iterator[None]:
    token = SCOPE.set(Scope(root, discards))
    try:
        yield
    finally:
        SCOPE.reset(token)


def _scopes() -> Iterator[Scope]:
    scope = SCOPE.get()
    while scope is not None:
        yield scope
        scope = scope.parent


def scope_of(module: Node) -> Scope | None:
    return next((scope for scope in _scopes() if id(module) in scope.modules), None)


def is_discarded(module: Node) -> bool:
    """Whether a module is running in `init` or `tabulate`, which drop its updates."""
    return flags_of(module).tag is not None and any(scope.discards for scope in _scopes())


def is_applying(module: Node) -> bool:
    return scope_of(module) is not None or is_discarded(module)


def holds_modules(value: Any) -> bool:
    return next(modules_in(value), None) is not None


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
        for frame in frames():
            frame.stale = True
    store(module, storage(swap_children(module, {name: new})))


def _lost_update(module: Node, name: str, scope: Scope | None) -> MutabilityError:
    start = f"{describe(module)} tried to update {name!r}"
    if scope is None and SCOPE.get() is None:
        return MutabilityError(
            f"{start} in a plain call, where the new value would be lost.\n"
            "Use `output, model = model.apply(x)` to keep it, or `model.eval()(x)` to predict."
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
        "`apply(x, rng=key)`. Or use `model.eval()`."
    )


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
        raise ValueError(
            f"{site.path!r} is {brief(before)} and cannot be updated to {brief(after)}. State "
            "keeps its shape and dtype, so that each step has the same treedef. Create it with "
            "the shape and dtype that it will need."
        )
    if not jnp.issubdtype(before.dtype, jax.dtypes.prng_key):
        firm = isinstance(new, jax.Array) and after.dtype == before.dtype and not after.weak_type
        new = new if firm else jnp.asarray(new, before.dtype)
    return sharded_like(new, old)


def _can_hold(old: Any, new: Any) -> bool:
    """Whether a cast to `old` loses no more than precision."""
    ladder = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    ranks = [[jnp.issubdtype(dtype, rung) for rung in ladder] for dtype in (old, new)]
    return old == new or (all(map(any, ranks)) and ranks[0].index(True) >= ranks[1].index(True))
