"""The arithmetic of the recurrent layers, on arrays that the layers have checked.

A step computes `gates = offsets + h @ recurrent_kernel`, and from those the next carry. The offsets
do not depend on the carry, so they are computed for all steps at once. A step works in float32, so
that the weights' gradients are summed over the steps in float32.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from treemod.core.jaxprs import lean_scope
from treemod.nn.arithmetic import at_least_float32, compiled, current_precision, dense, widen
from treemod.placement.explicit import whole

Carry = tuple[jax.Array, ...]  # the last array is `h`, which is also the step's output
_GivenCarry = tuple[jax.Array | None, ...]  # None stands for zeros


class Cell(NamedTuple):
    """What sets one kind of recurrent layer apart."""

    # From `x @ kernel + bias` and any further weights: the offsets, and what else `update` needs.
    prepare: Callable[..., tuple[jax.Array, Any]]
    update: Callable[[Carry, jax.Array, Any], Carry]  # from the carry, the gates, and that


def _prepare_gru(from_x: jax.Array, recurrent_bias: jax.Array | None) -> tuple[jax.Array, Any]:
    """The reset gate multiplies the recurrent bias of `n`, but not its input."""
    x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
    bias = jnp.zeros_like(x_n)
    if recurrent_bias is not None:
        bias += jax.lax.broadcast_to_rank(widen(recurrent_bias), bias.ndim)
    return jnp.concat([x_r, x_z, bias], axis=-1), x_n


def _update_gru(carry: Carry, gates: jax.Array, x_n: jax.Array) -> Carry:
    r, z = jnp.split(jax.nn.sigmoid(gates[..., : 2 * x_n.shape[-1]]), 2, axis=-1)
    n = jnp.tanh(x_n + r * gates[..., 2 * x_n.shape[-1] :])
    return ((1 - z) * n + z * carry[0],)


def _prepare_lstm(from_x: jax.Array) -> tuple[jax.Array, None]:
    return from_x, None


def _update_lstm(carry: Carry, gates: jax.Array, extra: None) -> Carry:
    # A CPU runs one sigmoid of all the gates several times as fast as three that it fuses with `c`.
    i, f, _, o = jnp.split(jax.nn.sigmoid(gates), 4, axis=-1)
    c = f * carry[0] + i * jnp.tanh(jnp.split(gates, 4, axis=-1)[2])
    return c, o * jnp.tanh(c)


GRU_CELL = Cell(_prepare_gru, _update_gru)
LSTM_CELL = Cell(_prepare_lstm, _update_lstm)


@compiled
def zero_carry(x: jax.Array, weights: list[Any], *, parts: int) -> Carry:
    """Zeros of the type that a step's carry has: its dtype, its sharding and its varying axes."""
    kernel, recurrent_kernel, *biases = jax.tree.map(whole, weights)
    like = at_least_float32(whole(x, keep=x.ndim - 1)[..., :1])
    for row in jax.tree.leaves([kernel[0], recurrent_kernel[0], biases]):
        like += jax.lax.broadcast_to_rank(widen(row[: len(recurrent_kernel)]), like.ndim)
    return (jnp.zeros_like(like),) * parts


def _start(given: _GivenCarry, x: jax.Array, weights: list[Any]) -> Carry:
    (zeros,) = zero_carry(x, weights, parts=1)
    return tuple(zeros if part is None else zeros + part.astype(zeros.dtype) for part in given)


@compiled
def run_step(
    x: jax.Array,
    weights: list[Any],
    carry: _GivenCarry,
    *,
    cell: Cell,
    precision: jax.lax.PrecisionLike,
) -> tuple[Carry, jax.Array]:
    """The next carry, and the output."""
    kernel, recurrent_kernel, bias, *others = weights = jax.tree.map(whole, weights)
    from_x = dense(whole(x, keep=x.ndim - 1), kernel, bias, precision)
    offsets, extra = cell.prepare(at_least_float32(from_x), *others)
    old = _start(carry, x, weights)
    gates = offsets + jnp.matmul(old[-1], widen(recurrent_kernel), precision=precision)
    new = cell.update(old, gates, extra)
    return new, new[-1].astype(from_x.dtype)


# Inlined, the loop of an eager gradient would be compiled again at each call.
@functools.partial(compiled, inline=False)
def run_sequence(
    x: jax.Array,
    weights: list[Any],
    lengths: jax.Array | None,
    carry: _GivenCarry,
    *,
    cell: Cell,
    reverse: bool,
    precision: jax.lax.PrecisionLike,
) -> tuple[Carry, jax.Array]:
    """The last carry, and the output at every step."""
    kernel, recurrent_kernel, bias, *others = weights = jax.tree.map(whole, weights)
    x = jnp.moveaxis(whole(x, keep=x.ndim - 2), -2, 0)
    live = None  # or booleans of shape `(time, *batch, 1)`, False for padding
    if lengths is not None:
        steps = jnp.expand_dims(jnp.arange(x.shape[0]), range(1, x.ndim))
        live = steps < lengths[None, ..., None]
        x = jnp.where(live, x, 0)  # padding may hold anything, and a NaN would reach the gradients
    from_x = dense(x, kernel, bias, precision)
    offsets, extra = cell.prepare(at_least_float32(from_x), *others)
    start = _start(carry, x.sum(0, x.dtype), weights)
    loop = _Loop(cell, reverse, current_precision(precision))
    last, outputs = _recur(loop, start, offsets, extra, live, widen(recurrent_kernel))
    return last, jnp.moveaxis(outputs, 0, -2).astype(from_x.dtype)


class _Loop(NamedTuple):
    """The static settings of a loop. Its arrays have time on their first axis."""

    cell: Cell
    reverse: bool
    precision: jax.lax.PrecisionLike

    def advance(
        self, live: jax.Array | None, old: Carry, gates: jax.Array, extra: Any
    ) -> tuple[Carry, jax.Array]:
        """The next carry and the output. Padding keeps the carry, and gives zeros."""
        new = self.cell.update(old, gates, extra)
        if live is None:
            return new, new[-1]
        kept = tuple(jnp.where(live, a, b) for a, b in zip(new, old, strict=True))
        return kept, jnp.where(live, new[-1], 0)

    def run(
        self, start: Carry, offsets: jax.Array, extra: Any, live: Any, kernel: jax.Array
    ) -> tuple[Carry, Any]:
        """The last carry; and for each step its output, the carry before it, and its gates."""

        def step(old: Carry, inputs: Any) -> tuple[Carry, Any]:
            offsets, extra, live = inputs
            gates = offsets + jnp.matmul(old[-1], kernel, precision=self.precision)
            new, output = self.advance(live, old, gates, extra)
            return new, (output, old, gates)

        return jax.lax.scan(step, start, (offsets, extra, live), reverse=self.reverse)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _recur(loop: _Loop, *arrays: Any) -> tuple[Carry, jax.Array]:
    last, (outputs, _, _) = loop.run(*arrays)
    return last, outputs


@functools.partial(_recur.defjvp, symbolic_zeros=True)
def _recur_jvp(loop: _Loop, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The backward pass keeps only gates and carries, and the kernel's gradient is one product.

    By itself, JAX would keep each value in a step, and add a product to that gradient in each step.
    """
    (start, offsets, extra, live, kernel), d_kernel = primals, tangents[-1]
    last, (outputs, carries, gates) = loop.run(*primals)
    d_start, d_offsets, d_extra = jax.tree.map(
        lambda x, dx: jnp.zeros_like(x) if type(dx) is SymbolicZero else dx,
        (start, offsets, extra),
        tuple(tangents[:3]),
    )
    if type(d_kernel) is not SymbolicZero:
        d_offsets += dense(carries[-1], d_kernel, None, loop.precision)
    transposed = kernel.T  # once, in place of once in each step of the backward pass

    def step(d_old: Carry, inputs: Any) -> tuple[Carry, jax.Array]:
        live, values, d_offsets, d_extra = inputs
        d_gates = d_offsets + jnp.inner(d_old[-1], transposed, precision=loop.precision)
        advance = jax.checkpoint(functools.partial(loop.advance, live), prevent_cse=False)
        return jax.jvp(advance, values, (d_old, d_gates, d_extra))[1]

    inputs = live, (carries, gates, extra), d_offsets, d_extra
    with lean_scope():
        return (last, outputs), jax.lax.scan(step, d_start, inputs, reverse=loop.reverse)
