"""`jax.lax.scan`, with the freedom of a Python loop: the carry's type may change after one step."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.arrays import can_hold, leaf_shapes
from treemod.core.tracing import is_eager, is_staged
from treemod.placement.constraints import sharded_like
from treemod.placement.dtypes import cast, is_floating
from treemod.placement.explicit import on_set_mesh, resplit
from treemod.run.mutation import same_leaves

Body = Callable[[Any, Any], tuple[Any, Any]]

_LONGEST_PYTHON_LOOP = 128  # past this, compiling `jax.lax.scan` is quicker


class _NeedsWiderCarry(Exception):
    """Its arguments are the type that each leaf of the carry needs."""


def loop(
    body: Body, carry: Any, xs: Any, length: int, *, reverse: bool = False, unroll: int | bool = 1
) -> tuple[Any, Any]:
    """The last carry and the stacked outputs. `body` must keep to `carry_misfit`.

    The loop carries the wider of the body's input and output dtypes, so that nothing is rounded,
    and gives back the body's.
    """
    types: list[Any] = []

    def step(before: Any, x: Any) -> tuple[Any, Any]:
        after, y = body(before, x)
        after = jax.tree.map(jnp.asarray, after)
        types[:] = map(jax.typeof, jax.tree.leaves(after))
        given = list(map(jax.typeof, leaves := jax.tree.leaves(before)))
        # JAX promotes a weakly typed carry by itself.
        needed = [
            a.update(weak_type=True) if b.weak_type else a
            for a, b in zip(types, given, strict=True)
        ]
        if not same_leaves(_widened(leaves, needed), leaves):
            raise _NeedsWiderCarry(*needed)
        after = _widened(after, given)
        return jax.tree.map(sharded_like, after, before), y

    while True:  # the body's types are only known once it has run
        try:
            carry, ys = _scan(step, carry, xs, length, reverse, unroll)
            break
        except _NeedsWiderCarry as wider:
            carry = _widened(carry, wider.args)
    leaves, treedef = jax.tree.flatten(carry)
    dtypes = [None if each.weak_type else each.dtype for each in types]
    return treedef.unflatten(map(cast, leaves, dtypes)) if length else carry, ys


def carry_misfit(before: Any, after: Any, shape_fix: str) -> str | None:
    """The fix, if a loop cannot carry `after` in the place of `before`."""
    same_structure = jax.tree.structure(before) == jax.tree.structure(after)
    if not same_structure or leaf_shapes(before) != leaf_shapes(after):
        return shape_fix
    for x, y in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        old, new = jax.typeof(x), jax.typeof(y)
        is_free = old.weak_type or (new.weak_type and can_hold(old.dtype, new.dtype))
        if old.dtype != new.dtype and not is_free and not (is_floating(x) and is_floating(y)):
            return f"Cast the input to {new.dtype} first."
    return None


def _widened(tree: Any, types: Sequence[Any]) -> Any:
    """The tree, with each leaf in a type that can also hold a value of the given one."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef.unflatten(map(_holding, leaves, types))


def _holding(leaf: Any, other: Any) -> Any:
    own = jax.typeof(leaf)
    if own.dtype != other.dtype and not other.weak_type:
        dtype = jnp.result_type(leaf, other.dtype)
        leaf = leaf if dtype == own.dtype else jnp.asarray(leaf, dtype)
    # Inside `shard_map`, a value that differs by device has a type of its own.
    axes = other.manual_axis_type.varying - own.manual_axis_type.varying
    return jax.lax.pcast(leaf, tuple(axes), to="varying") if axes else leaf


def _scan(
    body: Body, carry: Any, xs: Any, length: int, reverse: bool, unroll: int | bool
) -> tuple[Any, Any]:
    """Outside `jit` a short one is a Python loop, as `jax.lax.scan` would compile at every call."""
    if is_staged() or not 0 < length <= _LONGEST_PYTHON_LOOP:
        steps = None if jax.tree.leaves(xs) else length  # JAX only infers a length that is symbolic
        xs = jax.tree.map(lambda x: resplit(x, 0, None), xs)  # JAX scans over no `Explicit` axis
        # Under a `vmap` over such an axis, JAX fails on a carry that is on no mesh.
        carry = jax.tree.map(on_set_mesh, carry)
        return jax.lax.scan(body, carry, xs, steps, reverse=reverse, unroll=unroll)
    carry, ys, order = jax.tree.map(jnp.asarray, carry), [], -1 if reverse else 1
    leaves, treedef = jax.tree.flatten(xs)
    for parts in unstacked(leaves, range(length)[::order]):
        carry, y = body(carry, treedef.unflatten(parts))
        ys.append(y)
    return carry, jax.tree.map(lambda *steps: jnp.stack(steps), *ys[::order])


def unstacked(arrays: list[Any], indices: range) -> Iterable[list[jax.Array]]:
    """For each index, every array's slice along its first axis."""
    arrays = [resplit(array, 0, None) for array in arrays]
    if is_eager():  # one at a time, so that a stack is never in memory twice
        return (_sliced(arrays, jax.device_put(np.int32(index))) for index in indices)
    parts = [jnp.unstack(array) for array in arrays]  # so that their gradients are stacked once
    return ([part[index] for part in parts] for index in indices)


@jax.jit
def _sliced(leaves: list[jax.Array], index: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False) for leaf in leaves]
