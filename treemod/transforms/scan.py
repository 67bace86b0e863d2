"""`scan`: call one module at each step of a sequence."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.arrays import can_hold, leaf_shapes
from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, rebuild, walk
from treemod.core.storage import Node
from treemod.core.wording import brief
from treemod.placement.declared import sharded_like
from treemod.placement.dtypes import cast, is_floating
from treemod.placement.explicit import on_set_mesh, resplit
from treemod.placement.meta import is_traceable
from treemod.run.arguments import Inputs, Method
from treemod.run.mutation import same_leaves
from treemod.run.scope import Passes, describe
from treemod.tracebacks import entry_point
from treemod.transforms.through import (
    Effects,
    InnerCall,
    bound,
    call_through,
    is_compiled,
    unbound,
    unstacked,
)

Body = Callable[[Any, Any], tuple[Any, Any]]

_LONGEST_PYTHON_LOOP = 128  # past this, compiling `jax.lax.scan` is quicker


@entry_point
def scan(
    module: Any,
    init: Any,
    xs: Any = None,
    *,
    call_method: Method = "__call__",
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """`jax.lax.scan` of `module(carry, x) -> (carry, y)`, with the same weights at every step.

    State, logs, random keys, captures and summary rows are those of a Python loop. To stack
    layers that each have their own weights, use `tm.nn.Scan`.

    The carry keeps its structure and shapes. If a step changes its floating dtype, as under
    autocast, the loop carries the wider dtype and returns the step's. (In a `jax.lax.scan` of your
    own, you must cast the carry back.) Outside `jit` this is a Python loop, so that it does not
    compile at each call. Past 128 steps it uses `jax.lax.scan`, which does.

    Args:
        module: The module, or a method of one. Its state is written back to it.
        init: The first carry.
        xs: Arrays whose first axis is the steps, or None.
        call_method: A method's name, or a function of the module, the carry and one step's `x`.
        length: The number of steps, if `xs` does not give it.
        reverse: Run from the last step to the first. The outputs keep the order of `xs`.
        unroll: As in `jax.lax.scan`.

    Returns:
        The last carry, and each step's `y`, stacked.

    Examples:
        >>> class Cell(tm.Module):
        ...     activity: jax.Array = tm.LossLog.node(0.0)
        ...     def __call__(self, total, x):
        ...         self.activity += x * x
        ...         return total + x, total
        >>> def run(cell, xs):
        ...     return tm.scan(cell, 0.0, xs)
        >>> (total, ys), cell = Cell().init(0).apply(jnp.arange(4.0), call_method=run)
        >>> float(total), ys.tolist(), float(cell.activity)
        (6.0, [0.0, 0.0, 1.0, 3.0], 14.0)
    """
    module, method = unbound("scan", module, call_method)

    def run(module: Node, inputs: Inputs) -> tuple[Any, Any]:
        init, xs = inputs.args
        steps = _steps(module, xs, length)

        def scanned(step: InnerCall, child: Node, key: jax.Array | None) -> tuple[Any, Effects]:
            return _scanned(step, child, key, init, xs, steps, reverse, unroll)

        def first() -> Inputs:
            return Inputs(init, jax.tree.map(lambda x: x[-1 if reverse else 0], xs))

        passes = Passes(steps, is_loop=True)
        return call_through(
            scanned, module, method, passes=passes, is_one_call=False, inputs=inputs, first=first
        )

    return bound(module, run)(init, xs)


def _steps(module: Node, xs: Any, length: int | None) -> int:
    leaves = jax.tree.leaves(xs)
    lengths = {x.shape[0] if is_traceable(x) and x.shape else None for x in leaves}
    lengths |= set() if length is None else {operator.index(length)}
    if len(lengths) != 1 or (steps := lengths.pop()) is None or steps < 0:
        raise ValueError(
            f"Cannot tell over how many steps to scan {describe(module)}: `xs` is {brief(xs)}, and "
            f"`length` is {length}. Give arrays whose first axes all count the steps, or `length`."
        )
    return steps


def loop_inputs(step: InnerCall, key: jax.Array | None, steps: int) -> tuple[Any, Any]:
    """The key of each step, and its index, which only hooks need."""
    keys = None if key is None else jax.random.split(key, steps)
    return keys, jnp.arange(steps, dtype=jnp.int32) if step.hooks else None


class _NeedsToCarry(Exception):
    """Its arguments are the paths of leaves that a step updated, though they are not state."""


def _scanned(
    step: InnerCall,
    child: Node,
    key: jax.Array | None,
    init: Any,
    xs: Any,
    steps: int,
    reverse: bool,
    unroll: int | bool,
) -> tuple[Any, Effects]:
    sites = walk(child)
    leaves = {s.path: s for s in sites if s.role is Role.LEAF and not s.is_waiting}
    carried = [p for p, s in leaves.items() if step.applying and is_kind(s.kind, (State, Log))]
    changed: set[str] = set()

    def body(carry: tuple[Any, dict[str, Any]], x: tuple[Any, Any, Any]) -> tuple[Any, Any]:
        (before, state), (x, key, index) = carry, x
        now = rebuild(sites, {leaves[path]: value for path, value in state.items()})
        output, (updates, collected, _) = step(now, key, Inputs(before, x), index)
        after, y = _checked(child, before, output)
        if missing := updates.keys() - state.keys():  # a child was swapped, with its weights
            raise _NeedsToCarry(*missing)
        changed.update(updates)
        return (after, state | updates), (y, collected)

    sliced = xs, *loop_inputs(step, key, steps)
    while True:
        carry = init, {path: leaves[path].value for path in carried}
        try:
            carry, (ys, collected) = loop(
                body, carry, sliced, steps, reverse=reverse, unroll=unroll
            )
            break
        except _NeedsToCarry as more:
            carried += more.args
    if reverse:
        collected = jax.tree.map(lambda array: array[::-1], collected)
    return (carry[0], ys), Effects({path: carry[1][path] for path in sorted(changed)}, collected)


def _checked(module: Node, before: Any, output: Any) -> tuple[Any, Any]:
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(
            f"Under `tm.scan`, {describe(module)} must return a pair `(carry, y)`, not "
            f"{brief(output)}. If it has no output for each step, return `(carry, None)`."
        )
    if fix := carry_misfit(before, output[0], "Give `init` the form of the carry that it returns."):
        raise ValueError(
            f"`tm.scan` feeds each step's carry to the next, but {describe(module)} turned "
            f"{brief(before)} into {brief(output[0])}. {fix}"
        )
    return output[0], output[1]


class _NeedsWiderCarry(Exception):
    """Its arguments are the type that each leaf of the carry needs."""


def loop(
    body: Body, carry: Any, xs: Any, length: int, *, reverse: bool = False, unroll: int | bool = 1
) -> tuple[Any, Any]:
    """`jax.lax.scan`, but the carry's dtype may change after one step, as in a Python loop.

    The loop carries the wider of the body's input and output dtypes, so that nothing is rounded,
    and gives back the body's. The caller checks the body's carry with `carry_misfit`.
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
    if is_compiled() or not 0 < length <= _LONGEST_PYTHON_LOOP:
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
