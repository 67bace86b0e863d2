"""Recurrent layers, which run over a whole sequence or one step at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.kinds import Parameter
from treemod.core.wording import brief
from treemod.nn.checks import ArrayInput, as_array, concrete_values, positive
from treemod.nn.layer import ABSENT, Init, Shapes, Weighted
from treemod.nn.linear import KERNEL_INIT
from treemod.nn.recurrence import GRU_CELL, LSTM_CELL, Cell, run_sequence, run_step, zero_carry
from treemod.placement.autocast import autocast_input
from treemod.placement.devices import DeviceLike
from treemod.run.call import forward
from treemod.run.scope import describe

RECURRENT_KERNEL_INIT = initializers.orthogonal()

_CarryInput = ArrayInput | Sequence[ArrayInput]


class _Recurrent(Weighted):
    """Runs a subclass's `_cell` over the steps of a sequence."""

    _is_base = True
    _cell: ClassVar[Cell]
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
        carry, outputs = run_sequence(
            autocast_input(self, x),
            weights,
            self._checked_lengths(x, seq_lengths),
            self._checked_carry(initial_carry, "initial_carry", x, x.shape[:-2]),
            cell=self._cell,
            reverse=self.reverse,
            precision=self.precision,
        )
        return (_unpacked(carry), outputs) if return_carry else outputs

    @forward
    def step(self, carry: _CarryInput | None, x: ArrayInput) -> tuple[Any, jax.Array]:
        """The next carry, and the output of one step, of shape `(*batch, features_out)`.

        Args:
            carry: The carry of the step before, or None for zeros. A `scan` needs arrays from the
                start, which `initial_carry` gives. It stays float32 under mixed precision.
            x: One step's input, of shape `(*batch, features_in)`.

        Examples:
            A loop of steps gives the outputs of a call. `scan` takes time on the first axis.

            >>> xs = jnp.ones((5, 2, 4))
            >>> gru = tm.nn.GRU(3).init(0, (None, xs[0]), call_method="step")
            >>> carry, ys = jax.lax.scan(lambda h, x: gru.step(h, x), gru.initial_carry(xs[0]), xs)
            >>> np.allclose(ys[:, 0], gru(xs[:, 0]), atol=1e-6)
            True
        """
        if self.reverse:
            raise ValueError(
                f"{describe(self)} has `reverse=True`, so its output at one step depends on the "
                "later steps. Call it on the whole sequence, or give the steps from last to first "
                "to `layer.replace(reverse=False).step`."
            )
        x = as_array(self, x)
        parts = self._checked_carry(carry, "carry", x, x.shape[:-1])
        weights = self._weights(x)
        new, y = run_step(
            autocast_input(self, x), weights, parts, cell=self._cell, precision=self.precision
        )
        return _unpacked(new), y

    @forward
    def initial_carry(self, x: ArrayInput) -> Any:
        """The carry of zeros to start `step` from, with the dtype and sharding that it returns.

        Args:
            x: One step's input, of shape `(*batch, features_in)`. Its values are not used.

        Examples:
            >>> x = jnp.ones((2, 4))
            >>> c, h = tm.nn.LSTM(3, features_in=4).init(0).initial_carry(x)
            >>> h.tolist()
            [[0.0, 0.0, 0.0], [0.0, 0.0, 0.0]]
        """
        x = as_array(self, x)
        weights = self._weights(x)
        return _unpacked(zero_carry(autocast_input(self, x), weights, parts=len(self._carried)))

    def _checked_carry(
        self, given: _CarryInput | None, name: str, x: jax.Array, batch: tuple[int, ...]
    ) -> tuple[jax.Array | None, ...]:
        """Each part of a carry; None stands for zeros."""
        count, shape = len(self._carried), (*batch, self.features_out)
        if given is None:
            return (None,) * count
        parts = given if count > 1 and isinstance(given, tuple | list) else [given]
        if [getattr(part, "shape", None) for part in parts] != [shape] * count:
            what = f"a pair ({', '.join(self._carried)}) of arrays" if count > 1 else "an array"
            raise ValueError(
                f"{describe(self)} expected {what} of shape {shape} for `{name}`, to go with an "
                f"input of shape {x.shape}, but got {brief(given)}. Give the carry that it "
                "returned, or None for zeros."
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


def _unpacked(carry: tuple[jax.Array, ...]) -> Any:
    return carry[0] if len(carry) == 1 else carry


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

    _cell = GRU_CELL
    _gates = 3
    _carried = ("h",)

    recurrent_bias: jax.Array | None = Parameter.node(init=False)

    def _shapes(self, features_in: int) -> Shapes:
        return super()._shapes(features_in) | {"recurrent_bias": (self.features_out,)}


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

    _cell = LSTM_CELL
    _gates = 4
    _carried = ("c", "h")
