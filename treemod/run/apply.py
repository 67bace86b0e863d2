"""`apply`: run a method on a private copy, which may update its state, and return that copy."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from treemod.core.arrays import is_legacy_key, is_typed_key
from treemod.core.edits import clone
from treemod.core.kinds import Log, Rng, is_kind
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.storage import Node
from treemod.placement.autocast import context_for
from treemod.placement.holding import sharded_like, with_state_held
from treemod.placement.meta import abstractly, is_meta
from treemod.run.call import require_initialized
from treemod.run.frames import FRAME, describe, entered, path_of
from treemod.run.inputs import resolve_method
from treemod.run.keys import Seed, keys_from
from treemod.run.lazy import pass_of
from treemod.run.state import writable
from treemod.run.tracing import is_eager

N = TypeVar("N", bound=Node)


def apply(
    module: N, args: tuple[Any, ...], kwargs: dict[str, Any], rng: Any, method: Any
) -> tuple[Any, N]:
    call = resolve_method(module, method)
    if rng is not None:
        _refuse_own_rng(module, method)
    path = path_of(module)
    require_initialized(module)

    def run(module: N, args: tuple[Any, ...], kwargs: dict[str, Any], rng: Any) -> tuple[Any, N]:
        seed = None if rng is None else Seed(rng)
        with contextlib.nullcontext() if seed is None else keys_from(seed):
            return run_on_copy(_prepared(module, seed), path, call, args, kwargs)

    outermost = FRAME.get() is None
    if outermost and is_meta((module, args, kwargs)):
        return abstractly(run, module, args, kwargs, rng)
    output, after = run(module, args, kwargs, rng)
    return output, with_state_held(after) if outermost and not is_eager() else after


def run_on_copy(
    module: N, path: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, N]:
    private = clone(module)
    precision = contextlib.nullcontext() if pass_of(module) else context_for(module)
    with writable(private), entered(private, path), precision:
        return call(private, *args, **kwargs), private


def _refuse_own_rng(module: Node, method: Any) -> None:
    function = getattr(module, method) if isinstance(method, str) else method
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        if "rng" in inspect.signature(function).parameters:
            raise TypeError(
                f"`apply(rng=...)` is ambiguous: the method of {describe(module)} has its own "
                "`rng` parameter. Pass the method's key by position, or rename it to `key`."
            )


def _prepared(module: N, seed: Seed | None) -> N:
    """The module with its logs zeroed and, given a seed, its streams reseeded."""
    sites = walk(module)
    values: dict[Site, Any] = {}
    for site in sites:
        if site.role is not Role.LEAF:
            continue
        if is_kind(site.kind, Log):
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
