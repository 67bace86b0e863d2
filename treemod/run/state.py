"""What a call may assign to a field: state, of the structure, shapes and dtypes that it had."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod.checks.values import seal
from treemod.core.arrays import can_hold, is_array, is_tracer, is_typed_key
from treemod.core.containers import Container
from treemod.core.fields import schema_of
from treemod.core.fingerprints import fingerprint
from treemod.core.kinds import BatchStat, Log, State, is_kind
from treemod.core.paths import Role, Site, rebuild, walk_from
from treemod.core.storage import Node, holds_modules, static_data
from treemod.core.vocabulary import MISSING, MutabilityError
from treemod.core.wording import brief, listing
from treemod.edit.diff import diff
from treemod.placement.constraints import sharded_like
from treemod.run.scope import describe, path_of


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


def report_update(module: Node, before: dict[str, Any]) -> None:
    """Give a layer that has `_after_update` its fields from before a copy of it was applied."""
    if (check := getattr(type(module), "_after_update", None)) is not None:
        check(module, before)


def conformed(module: Node, name: str, old: Any, value: Any) -> Any:
    """`value` with the structure and dtypes of `old`, whose shapes it must have."""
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
