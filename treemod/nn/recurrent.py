"""Recurrent layers, which run over a whole sequence."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.kinds import Parameter
from treemod.core.wording import brief
from treemod.nn.arithmetic import add_bias, at_least_float32, compiled, widen
from treemod.nn.checks import ArrayInput, as_array, concrete_values, positive
from treemod.nn.layer import ABSENT, Init, Shapes, Weighted
from treemod.nn.linear import KERNEL_INIT
from treemod.placement.autocast import autocast_input
from treemod.placement.devices import DeviceLike
from treemod.placement.explicit import whole
from treemod.run.scope import describe

RECURRENT_KERNEL_INIT = initializers.orthogonal()

_Carry = tuple[jax.Array, ...]  # the last array is also the step's output
_CarryInput = ArrayInput | Sequence[ArrayInput]


class _Recurrent(Weighted):
    """Runs a subclass's `_cell` over the steps of a sequence."""

    _is_base = True
    _gates: ClassVar[int]  # how many gates lie side by side in each weight
    _carried: ClassVar[tuple[str, ...]]  # the names of the parts of the carry
    _added_fields = (("precision", "reverse"),)

    kernel: jax.Array = Parameter.node(init=False)
    recurrent_kernel: jax.Array = Parameter.node(init=False)
    bias: jax.Array | None = Parameter.node(init=False)

    def __init__(
        self,
        features_out: int,
        *,
        reverse: bool = False,
        features_in: int | None = None,
        use_bias: bool = True,
        kernel_init: Init = KERNEL_INIT,
        recurrent_kernel_init: Init = RECURRENT_KERNEL_INIT,
        bias_init: Init = initializers.zeros,
        precision: jax.lax.PrecisionLike = None,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.features_out = positive(self, "features_out", features_out)
        self.reverse = bool(reverse)
        self.precision = precision
        inits = {"kernel": kernel_init, "recurrent_kernel": recurrent_kernel_init}
        biases = bias_init if use_bias else ABSENT
        self._declare(features_in, **{leaf: inits.get(leaf, biases) for leaf in self._shapes(1)})

    def _shapes(self, features_in: int) -> Shapes:
        width = self._gates * self.features_out
        return {
            "kernel": (features_in, width),
            "recurrent_kernel": (self.features_out, width),
            "bias": (width,),
        }

    @staticmethod
    def _cell(carry: _Carry, from_x: jax.Array, from_h: jax.Array, *weights: jax.Array) -> _Carry:
        """The next carry, given the gates' inputs and any weights after the first three."""
        raise NotImplementedError

    def __call__(
        self,
        x: ArrayInput,
        initial_carry: _CarryInput | None = None,
        *,
        seq_lengths: ArrayInput | None = None,
        return_carry: bool = False,
    ) -> Any:
        """The output at every step, of shape `(*batch, time, features_out)`.

        Args:
            x: The input, of shape `(*batch, time, features_in)`.
            initial_carry: The carry to start from; by default zeros.
            seq_lengths: The length of each sequence, of shape `batch`. Later steps are padding:
                they leave the carry as it is, and their outputs are zeros.
            return_carry: Return `(carry, outputs)`, with the carry after the last step. It is
                float32 even when the outputs are in lower precision.
        """
        x = as_array(self, x, min_rank=2)
        weights = self._weights(x)
        carry, outputs = _run_sequence(
            autocast_input(self, x),
            weights,
            self._checked_lengths(x, seq_lengths),
            self._checked_carry(x, initial_carry),
            cell=self._cell,
            reverse=self.reverse,
            precision=self.precision,
        )
        return (carry[0] if len(carry) == 1 else carry, outputs) if return_carry else outputs

    def _checked_carry(
        self, x: jax.Array, given: _CarryInput | None
    ) -> tuple[jax.Array | None, ...]:
        """Each part of the initial carry; None stands for zeros."""
        count, shape = len(self._carried), (*x.shape[:-2], self.features_out)
        if given is None:
            return (None,) * count
        parts = given if count > 1 and isinstance(given, tuple | list) else [given]
        if [getattr(part, "shape", None) for part in parts] != [shape] * count:
            what = f"a pair ({', '.join(self._carried)}) of arrays" if count > 1 else "an array"
            raise ValueError(
                f"{describe(self)} expected {what} of shape {shape} for `initial_carry`, "
                f"but got {brief(given)}."
            )
        return tuple(map(jnp.asarray, parts))

    def _checked_lengths(self, x: jax.Array, seq_lengths: ArrayInput | None) -> jax.Array | None:
        if seq_lengths is None:
            return None
        lengths, time = as_array(self, seq_lengths, min_rank=0), x.shape[-2]
        if lengths.shape != x.shape[:-2] or not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise ValueError(
                f"{describe(self)} expected integers of shape {x.shape[:-2]} for `seq_lengths`, "
                f"but got {brief(lengths)}."
            )
        values = concrete_values(seq_lengths)
        if values is not None and ((values < 0) | (values > time)).any():
            raise ValueError(
                f"{describe(self)} got {time} steps, so `seq_lengths` must be from 0 to {time}, "
                f"but they run from {values.min()} to {values.max()}."
            )
        return lengths


class GRU(_Recurrent):
    """A gated recurrent unit, over inputs of shape `(*batch, time, features_in)`.

    The carry is `h`, of shape `(*batch, features_out)`. The gates `r`, `z` and `n` lie side by
    side in the weights. With `a = x @ kernel + bias` and `b = h @ recurrent_kernel`:

        r, z = sigmoid(a_r + b_r), sigmoid(a_z + b_z)
        n = tanh(a_n + r * (b_n + recurrent_bias))
        h = (1 - z) * n + z * h

    For a bidirectional layer, concatenate the outputs of two layers, one with `reverse=True`. Flax
    would reverse that one's outputs unless given `keep_order`, and computes the outputs past
    `seq_lengths` from the padding.

    Args:
        features_out: The width of the carry and the output.
        reverse: Run from the last step to the first. Outputs stay in the order of the inputs.
        features_in: The width of the input; by default `init` infers it.
        use_bias: Whether to add the two biases.
        kernel_init: Draws the kernel, of shape `(features_in, 3 * features_out)`.
        recurrent_kernel_init: Draws the recurrent kernel, `(features_out, 3 * features_out)`.
            It is orthogonal by default, and the kernel is `lecun_normal`.
        bias_init: Draws both biases.
        precision: The precision of the products, as in `jax.numpy.matmul`.

    Examples:
        The second sequence ends after one step, so its later outputs are zeros.

        >>> x = jnp.ones((2, 3, 4))
        >>> outputs = tm.nn.GRU(4).init(0, x)(x, seq_lengths=np.array([3, 1]))
        >>> outputs.any(axis=-1).tolist()
        [[True, True, True], [True, False, False]]
    """

    _gates = 3
    _carried = ("h",)

    recurrent_bias: jax.Array | None = Parameter.node(init=False)

    def _shapes(self, features_in: int) -> Shapes:
        return super()._shapes(features_in) | {"recurrent_bias": (self.features_out,)}

    @staticmethod
    def _cell(carry: _Carry, from_x: jax.Array, from_h: jax.Array, *weights: jax.Array) -> _Carry:
        (h,), (recurrent_bias,) = carry, weights
        x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
        h_r, h_z, h_n = jnp.split(from_h, 3, axis=-1)
        r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
        n = jnp.tanh(x_n + r * add_bias(h_n, recurrent_bias))
        return ((1 - z) * n + z * h,)


class LSTM(_Recurrent):
    """A long short-term memory, over inputs of shape `(*batch, time, features_in)`.

    The carry is `(c, h)`, in Flax's order, each of shape `(*batch, features_out)`. The gates lie
    side by side in the weights:

        i, f, g, o = split(x @ kernel + h @ recurrent_kernel + bias)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    `GRU` says how to make a bidirectional layer, and how both differ from Flax's.

    Args:
        features_out: The width of the carry and the output.
        reverse: Run from the last step to the first. Outputs stay in the order of the inputs.
        features_in: The width of the input; by default `init` infers it.
        use_bias: Whether to add a bias.
        kernel_init: Draws the kernel, of shape `(features_in, 4 * features_out)`.
        recurrent_kernel_init: Draws the recurrent kernel, `(features_out, 4 * features_out)`.
            It is orthogonal by default, and the kernel is `lecun_normal`.
        bias_init: Draws the bias.
        precision: The precision of the products, as in `jax.numpy.matmul`.

    Examples:
        To go on with a sequence, pass the carry as the next call's `initial_carry`.

        >>> x = jnp.ones((2, 3, 4))
        >>> (c, h), outputs = tm.nn.LSTM(4).init(0, x)(x, return_carry=True)
        >>> outputs.shape, np.array_equal(h, outputs[:, -1])
        ((2, 3, 4), True)
    """

    _gates = 4
    _carried = ("c", "h")

    @staticmethod
    def _cell(carry: _Carry, from_x: jax.Array, from_h: jax.Array, *weights: jax.Array) -> _Carry:
        i, f, g, o = jnp.split(from_x + from_h, 4, axis=-1)
        c = jax.nn.sigmoid(f) * carry[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return c, jax.nn.sigmoid(o) * jnp.tanh(c)


# Inlined, the loop of an eager gradient would be compiled again at each call.
@functools.partial(compiled, inline=False)
def _run_sequence(
    x: jax.Array,
    weights: list[jax.Array],
    lengths: jax.Array | None,
    initial_carry: tuple[jax.Array | None, ...],
    *,
    cell: Callable[..., _Carry],
    reverse: bool,
    precision: jax.lax.PrecisionLike,
) -> tuple[_Carry, jax.Array]:
    """The last carry, and the output at every step."""
    kernel, recurrent_kernel, bias, *cell_weights = jax.tree.map(whole, weights)
    x = whole(x, keep=x.ndim - 2)
    live = None  # or booleans of shape `(*batch, time, 1)`, False for padding
    if lengths is not None:
        steps = jax.lax.broadcast_to_rank(jnp.arange(x.shape[-2])[:, None], x.ndim)
        live = steps < lengths[..., None, None]
        x = jnp.where(live, x, 0)  # padding may hold anything, and a NaN would reach the gradients
    from_x = add_bias(jnp.matmul(x, kernel, precision=precision), bias)
    dtype, from_x = from_x.dtype, at_least_float32(from_x)
    # The loop works in float32, so that it sums the weights' gradients over the steps in float32.
    # A cast back inside it would not do: under a second derivative, JAX lifts that out of the loop.
    recurrent_kernel, *cell_weights = jax.tree.map(widen, (recurrent_kernel, *cell_weights))

    def step(carry: _Carry, inputs: tuple[jax.Array, jax.Array | None]) -> tuple[_Carry, jax.Array]:
        from_x, live = inputs
        from_h = jnp.matmul(carry[-1], recurrent_kernel, precision=precision)
        new = cell(carry, from_x, from_h, *cell_weights)
        if live is None:
            return new, new[-1]
        kept = tuple(jnp.where(live, a, b) for a, b in zip(new, carry, strict=True))
        return kept, jnp.where(live, new[-1], 0)

    # Made like the input, so that it is split over a mesh as the input is.
    zeros = jnp.zeros_like(from_x.sum(-2)[..., : recurrent_kernel.shape[0]])
    start = tuple(
        zeros if part is None else zeros + part.astype(zeros.dtype) for part in initial_carry
    )
    by_time = jax.tree.map(lambda array: jnp.moveaxis(array, -2, 0), (from_x, live))
    carry, outputs = jax.lax.scan(step, start, by_time, reverse=reverse)
    return carry, jnp.moveaxis(outputs, 0, -2).astype(dtype)
