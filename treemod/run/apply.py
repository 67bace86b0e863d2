"""`apply`: run a method on a private copy, which may update its state, and return that copy."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from treemod.core.arrays import is_legacy_key, is_typed_key
from treemod.core.fields import read_signature
from treemod.core.kinds import Log, Rng, is_kind
from treemod.core.paths import Role, Site, modules_by_path, rebuild, walk
from treemod.core.storage import Node, fields_of, flags_of
from treemod.core.tracing import is_eager
from treemod.edit.leaves import clone
from treemod.placement.declared import sharded_like, with_state_sharded
from treemod.placement.meta import is_meta
from treemod.run.arguments import Method, on_shapes, resolve_method
from treemod.run.dropped import check_and_report, unstamped
from treemod.run.keys import KeyLike, KeySource, Seed
from treemod.run.runs import ApplyRun, report_update, require_initialized, run_for
from treemod.run.scope import current_scope, describe, open_runs, path_of, within

N = TypeVar("N", bound=Node)


def apply(
    module: N, args: tuple[Any, ...], kwargs: dict[str, Any], rng: "KeyLike | None", method: Method
) -> tuple[Any, N]:
    """`Module.apply`: the method's output, and the copy of the module that it ran on."""
    function, path = resolve_method(module, method), path_of(module)
    if rng is not None:
        _refuse_own_rng(module, method)
    require_initialized(module)

    def run(module: N, args: tuple[Any, ...], kwargs: dict[str, Any], rng: Any) -> tuple[Any, N]:
        seed = None if rng is None else Seed(rng)
        keys = None if seed is None else KeySource(seed, "call", path, reseeds=True)
        before = _prepared(module, seed)
        return run_copy(before, path, lambda m: function(m, *args, **kwargs), keys)

    is_outermost = current_scope().call is None
    if is_outermost and is_meta(module, args, kwargs):
        return on_shapes(run, module, args, kwargs, rng)
    output, after = run(module, args, kwargs, rng)
    if any(outer.has_cache for outer in open_runs()):
        before = modules_by_path(module)
        for place, new in modules_by_path(after).items():
            report_update(new, fields_of(before.get(place, new)))
    return output, with_state_sharded(after) if is_outermost and not is_eager() else after


def run_copy(
    module: N, path: str, f: Callable[[N], Any], keys: KeySource | None = None
) -> tuple[Any, N]:
    """Call `f` on a private copy of a module, and give its output and that copy."""
    private = clone(module)
    run = run_for(module).nested(private, path)
    with run.precision(module):
        output = within(lambda: f(private), root=(private, path), keys=keys, run=run)
    if run.has_state:
        run.restore_stamps()
        source = keys or current_scope().keys
        check_and_report(run, module, Site(path, private), bool(source and source.reseeds))
        if not open_runs():
            output = unstamped(output)
    return output, private


def _refuse_own_rng(module: Node, method: Method) -> None:
    function = getattr(module, method) if isinstance(method, str) else method
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        if "rng" in read_signature(function).parameters:
            raise TypeError(
                f"`apply(rng=...)` is ambiguous: the method of {describe(module)} has its own "
                "`rng` parameter. Pass the method's key by position, or rename it to `key`."
            )


def _prepared(module: N, seed: Seed | None) -> N:
    """The module with its logs zeroed and, given a seed, new values for its `Rng` leaves.

    An `apply` directly inside another leaves the outer one's logs alone, so that they go on adding
    up. It accepts the stamp of any `apply`, not only the open one's, because a cached `jit` returns
    modules that an earlier run stamped.
    """
    is_inner = isinstance(next(iter(open_runs()), None), ApplyRun)
    sites = walk(module)
    values: dict[Site, Any] = {}
    for site in sites:
        if site.role is not Role.LEAF:
            continue
        if is_kind(site.kind, Log):
            stamp = site.owner and flags_of(site.owner.value).stamp
            if not (is_inner and stamp and stamp.made_by == "apply"):
                values[site] = jnp.zeros_like(site.value)
        elif seed is not None and is_kind(site.kind, Rng):
            values[site] = _reseeded(site.value, seed.key(f"{site.path}..reseed"))
    return rebuild(sites, values) if values else module


def _reseeded(old: Any, key: jax.Array) -> Any:
    """Keys in the form of `old`: typed or legacy, single or stacked, and in the same place."""
    typed = is_typed_key(old)
    if not typed and not is_legacy_key(old):  # a counter kept beside a key
        return jnp.zeros_like(old)
    like = old if typed else jax.random.wrap_key_data(old)
    if like.dtype != key.dtype:  # another generator
        data = jax.eval_shape(jax.random.key_data, like)
        bits = jax.random.bits(key, data.shape, data.dtype)
        key = jax.random.wrap_key_data(bits, impl=jax.random.key_impl(like))
    elif like.shape:
        key = jax.random.split(key, like.shape)
    new = key if typed else jax.random.key_data(key)
    return sharded_like(new, old)
