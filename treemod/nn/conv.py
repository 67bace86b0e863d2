"""Convolutions over any number of spatial axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from treemod import initializers
from treemod.core.arrays import is_array
from treemod.core.kinds import Buffer, Parameter
from treemod.core.wording import brief
from treemod.nn.arithmetic import add_bias, compiled, dense, is_on_one_cpu, on_mesh_of, widen
from treemod.nn.checks import (
    ArrayInput,
    PaddingLike,
    Pairs,
    Steps,
    as_array,
    as_padding,
    as_steps,
    as_window,
    check_fits,
    collapse_equal_axes,
    positive,
)
from treemod.nn.layer import Init, Settings, Shapes, Weighted, assign_options_once
from treemod.nn.linear import KERNEL_INIT
from treemod.placement.autocast import autocast_input
from treemod.placement.devices import DeviceLike
from treemod.placement.explicit import explicit_spec, product_sharding, whole
from treemod.run.scope import describe

_PADDING_MODES = ("SAME", "VALID", "CIRCULAR", "REFLECT")


class _Convolution(Weighted):
    """The weights and the mask that both kinds of convolution have."""

    _is_base = True

    kernel: jax.Array = Parameter.node(init=False)
    bias: jax.Array | None = Parameter.node(init=False)
    # Not named `mask`, which subclasses use for masks of their own.
    kernel_multiplier: jax.Array | None = Buffer.node(None, init=False, repr=False)

    _added_fields = cast("tuple[tuple[str, str], ...]", (("kernel_multiplier", "bias"),))

    def _set_mask(self, mask: jax.Array | np.ndarray | None) -> None:
        if mask is not None and not is_array(mask):
            raise TypeError(
                f"{type(self).__name__} needs an array for `mask`, not {brief(mask)}. Give it "
                "`jnp.asarray(mask)`."
            )
        self.kernel_multiplier = cast("jax.Array | None", mask)

    def _masked(self, kernel: jax.Array, mask: jax.Array) -> jax.Array:
        shape = getattr(mask, "shape", ())
        pairs = zip(shape, kernel.shape, strict=False)
        if len(shape) != kernel.ndim or any(size not in (1, full) for size, full in pairs):
            raise ValueError(
                f"{describe(self)} has a kernel of shape {kernel.shape}, but {brief(mask)} for "
                "its mask. Give `mask` all the kernel's axes, any of which may be 1."
            )
        return _multiply(kernel, mask)

    def _as_arguments(self, settings: Settings, changed: frozenset[str]) -> Settings:
        return collapse_equal_axes(settings, changed)


class Conv(_Convolution):
    """A convolution of an input of shape `(*batch, *spatial, features_in)`.

    A window that is larger than its input is an error, where Flax gives an empty output.

    Args:
        features_out: The number of output channels.
        kernel_size: One size for each spatial axis: `(3, 3)` for images, `(3,)` for sequences.
            A bare integer is refused, since it would not say which axes are spatial. Flax would
            read `3` as a 1-D convolution along each row of an image.
        strides: The step between windows, for all axes or for each.
        padding: `"SAME"` pads with zeros, so that only the stride changes the size. `"VALID"` does
            not pad, `"CIRCULAR"` wraps around, `"REFLECT"` mirrors the edge, and `"CAUSAL"` (1-D
            only) puts zeros only before the start. One integer pads every side. Or give, for each
            axis, an integer or a `(before, after)` pair.
        input_dilation: The spacing of the input's elements, for all axes or for each. It needs
            numbers for `padding`.
        kernel_dilation: The spacing of the kernel's elements, for all axes or for each.
        feature_group_count: Splits the channels into this many independent groups, as PyTorch's
            `groups` does.
        mask: Multiplies the kernel in each call, so the weights that it zeroes get no gradient. It
            has the kernel's axes, any of which may be 1, and is the buffer `kernel_multiplier`.
        features_in: The number of input channels; by default `init` infers it.
        use_bias: Whether to add a bias.
        kernel_init: Draws the kernel, of shape
            `(*kernel_size, features_in // feature_group_count, features_out)`.
        bias_init: Draws the bias.
        precision: The precision of the products, as in `jax.lax.conv_general_dilated`.

    Examples:
        >>> images = jnp.ones((2, 4, 4, 3))
        >>> conv = tm.nn.Conv(8, (3, 3), strides=2).init(0, images)
        >>> conv.kernel.shape, conv(images).shape
        ((3, 3, 3, 8), (2, 2, 2, 8))
    """

    def __init__(
        self,
        features_out: int,
        kernel_size: Sequence[int],
        strides: Steps = 1,
        *,
        padding: PaddingLike = "SAME",
        input_dilation: Steps = 1,
        kernel_dilation: Steps = 1,
        feature_group_count: int = 1,
        mask: jax.Array | np.ndarray | None = None,
        features_in: int | None = None,
        use_bias: bool = True,
        kernel_init: Init = KERNEL_INIT,
        bias_init: Init = initializers.zeros,
        precision: jax.lax.PrecisionLike = None,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.features_out = positive(self, "features_out", features_out)
        self.kernel_size = as_window(self, "kernel_size", kernel_size)
        rank = len(self.kernel_size)
        modes = (*_PADDING_MODES, "CAUSAL") if rank == 1 else _PADDING_MODES
        self.strides = as_steps(self, "strides", strides, rank)
        self.padding = as_padding(self, padding, rank, modes)
        self.input_dilation = as_steps(self, "input_dilation", input_dilation, rank)
        self.kernel_dilation = as_steps(self, "kernel_dilation", kernel_dilation, rank)
        self.feature_group_count = positive(self, "feature_group_count", feature_group_count)
        self.use_bias = bool(use_bias)
        self.precision = precision
        if max(self.input_dilation) > 1 and isinstance(self.padding, str):
            raise ValueError(
                f"Conv cannot work out {self.padding!r} padding for a dilated input. Give "
                "`padding` as numbers, or use `tm.nn.ConvTranspose`."
            )
        _per_group(self, "output", self.features_out, self.feature_group_count)
        self._set_mask(mask)
        self._declare(features_in, kernel=kernel_init, bias=bias_init)

    def _shapes(self, features_in: int) -> Shapes:
        rows = _per_group(self, "input", features_in, self.feature_group_count)
        return {
            "kernel": (*self.kernel_size, rows, self.features_out),
            "bias": (self.features_out,),
        }

    def __call__(self, x: ArrayInput) -> jax.Array:
        rank = len(self.kernel_size)
        x = as_array(self, x, min_rank=rank + 1)
        kernel, bias = self._weights(x)
        if (mask := self.kernel_multiplier) is not None:
            kernel = self._masked(kernel, mask)
        y = convolve_as(self, autocast_input(self, x), kernel, bias, self.feature_group_count)
        check_fits(self, x, y, _spans(self.kernel_size, self.kernel_dilation))
        return y


class ConvTranspose(_Convolution):
    """A transposed convolution, which with `"SAME"` padding makes each axis `strides` times longer.

    Args:
        features_out: The number of output channels.
        kernel_size: One size for each spatial axis, as in `Conv`.
        strides: The factor of upsampling, for all axes or for each.
        padding: `"SAME"`, `"VALID"`, `"CIRCULAR"`, or numbers as in `Conv`. Numbers pad the
            upsampled input, as in Flax. PyTorch's `padding=p, output_padding=q` is the pair
            `(r - p, r - p + q)`, where `r = kernel_dilation * (kernel_size - 1)`.
        kernel_dilation: The spacing of the kernel's elements.
        feature_group_count: Splits the channels into this many independent groups, and divides
            the length of the kernel's next to last axis.
        transpose_kernel: Store the kernel of the `Conv` whose gradient this is, as PyTorch does:
            flipped, and of shape `(*kernel_size, features_out, features_in)`.
        mask: Multiplies the kernel in each call, as in `Conv`.
        features_in: The number of input channels; by default `init` infers it.
        use_bias: Whether to add a bias.
        kernel_init: Draws the kernel, of shape `(*kernel_size, features_in, features_out)`.
        bias_init: Draws the bias.
        precision: The precision of the products, as in `jax.lax.conv_transpose`.

    Examples:
        >>> image = jnp.ones((4, 4, 3))  # no batch axis is needed
        >>> tm.nn.ConvTranspose(1, (3, 3), strides=2).init(0, image)(image).shape
        (8, 8, 1)
    """

    feature_group_count = cast("int | None", None)
    _added_fields = (*_Convolution._added_fields, ("feature_group_count", "_inits"))
    _removed_fields = ("_options",)
    __setattr__ = assign_options_once

    def __init__(
        self,
        features_out: int,
        kernel_size: Sequence[int],
        strides: Steps = 1,
        *,
        padding: PaddingLike = "SAME",
        kernel_dilation: Steps = 1,
        feature_group_count: int | None = None,
        transpose_kernel: bool = False,
        mask: jax.Array | np.ndarray | None = None,
        features_in: int | None = None,
        use_bias: bool = True,
        kernel_init: Init = KERNEL_INIT,
        bias_init: Init = initializers.zeros,
        precision: jax.lax.PrecisionLike = None,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        self.features_out = positive(self, "features_out", features_out)
        self.kernel_size = as_window(self, "kernel_size", kernel_size)
        rank = len(self.kernel_size)
        self.strides = as_steps(self, "strides", strides, rank)
        self.padding = as_padding(self, padding, rank, ("SAME", "VALID", "CIRCULAR"))
        self.kernel_dilation = as_steps(self, "kernel_dilation", kernel_dilation, rank)
        self.transpose_kernel = bool(transpose_kernel)
        self.use_bias = bool(use_bias)
        self.precision = precision
        self._set_mask(mask)
        groups = feature_group_count
        if groups is not None:
            groups = positive(self, "feature_group_count", groups)
            _per_group(self, "output", self.features_out, groups)
        self.feature_group_count = groups
        self._declare(features_in, kernel=kernel_init, bias=bias_init)
        del self.feature_group_count  # it goes last in the order of fields, as in pickles
        self.feature_group_count = groups

    def _groups(self) -> int:
        return self.feature_group_count or 1

    def _shapes(self, features_in: int) -> Shapes:
        out, groups = self.features_out, self._groups()
        rows = _per_group(self, "input", features_in, groups)
        channels = (out // groups, features_in) if self.transpose_kernel else (rows, out)
        return {"kernel": (*self.kernel_size, *channels), "bias": (self.features_out,)}

    def __call__(self, x: ArrayInput) -> jax.Array:
        rank = len(self.kernel_size)
        x = as_array(self, x, min_rank=rank + 1)
        kernel, bias = self._weights(x)
        if (mask := self.kernel_multiplier) is not None:
            kernel = self._masked(kernel, mask)
        y = _convolve_transposed(
            autocast_input(self, x),
            kernel,
            bias,
            strides=self.strides,
            padding=self.padding,
            kernel_dilation=self.kernel_dilation,
            groups=self._groups(),
            transpose_kernel=self.transpose_kernel,
            precision=self.precision,
        )
        check_fits(self, x, y, self.kernel_size)
        return y


def convolve_as(
    layer: Conv, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, groups: int
) -> jax.Array:
    """Convolve with a layer's strides, padding, dilations and precision."""
    return _convolve(
        x,
        kernel,
        bias,
        strides=layer.strides,
        padding=layer.padding,
        input_dilation=layer.input_dilation,
        kernel_dilation=layer.kernel_dilation,
        groups=groups,
        precision=layer.precision,
    )


def convolve_points(layer: Conv, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolve with a window of one point, and with a layer's groups and precision."""
    ones = (1,) * len(layer.kernel_size)
    return _convolve(
        x,
        kernel,
        None,
        strides=ones,
        padding="VALID",
        input_dilation=ones,
        kernel_dilation=ones,
        groups=layer.feature_group_count,
        precision=layer.precision,
    )


def _per_group(layer: _Convolution, side: str, channels: int, groups: int) -> int:
    if channels % groups:
        raise ValueError(
            f"{describe(layer)} cannot split {channels} {side} channels into {groups} groups. "
            "`feature_group_count` must divide them."
        )
    return channels // groups


@compiled
def _multiply(kernel: jax.Array, mask: jax.Array) -> jax.Array:
    return kernel * whole(mask).astype(kernel.dtype)


@compiled
def _convolve(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    *,
    strides: Sequence[int],
    padding: str | Pairs,
    input_dilation: Sequence[int],
    kernel_dilation: Sequence[int],
    groups: int,
    precision: jax.lax.PrecisionLike,
) -> jax.Array:
    rank, spans = kernel.ndim - 2, _spans(kernel.shape[:-2], kernel_dilation)
    batch, kernel = _operands(x, kernel)
    is_padded = not isinstance(padding, str) and any(map(any, padding))
    if max(*spans, *input_dilation, groups) == 1 and not is_padded and is_on_one_cpu(x, kernel):
        # A CPU is faster at a product than at the same convolution, above all for its gradients.
        points = jax.lax.slice(batch, (0,) * batch.ndim, batch.shape, (1, *strides, 1))
        y = dense(points, kernel.reshape(kernel.shape[-2:]), bias, precision)
        return y.reshape(x.shape[: -rank - 1] + y.shape[1:])
    if padding == "CAUSAL":
        padding = ((spans[0] - 1, 0),)
    elif padding in ("CIRCULAR", "REFLECT"):
        edges = [(0, 0), *(((span - 1) // 2, span // 2) for span in spans), (0, 0)]
        batch = jnp.pad(batch, edges, "wrap" if padding == "CIRCULAR" else "reflect")
        padding = "VALID"
    # A split batch needs no `out_sharding`, on which `vmap` of groups fails with no message.
    is_split = any(explicit_spec(batch)[1:] + explicit_spec(kernel))
    y = jax.lax.conv_general_dilated(
        batch,
        kernel,
        strides,
        padding,
        input_dilation,
        kernel_dilation,
        _channels_last(rank),
        groups,
        precision=precision,
        out_sharding=product_sharding(batch, kernel, batch.ndim - 1) if is_split else None,
    )
    return add_bias(y.reshape(x.shape[: -rank - 1] + y.shape[1:]), bias)


# A summary tells a transposed convolution by its equation's traceback, which inlining replaces.
@functools.partial(compiled, inline=False)
def _convolve_transposed(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    *,
    strides: Sequence[int],
    padding: str | Pairs,
    kernel_dilation: Sequence[int],
    groups: int,
    transpose_kernel: bool,
    precision: jax.lax.PrecisionLike,
) -> jax.Array:
    rank = kernel.ndim - 2
    batch, kernel = _operands(x, kernel)
    convolve = functools.partial(
        jax.lax.conv_transpose,
        strides=strides,
        padding="VALID" if padding == "CIRCULAR" else padding,
        rhs_dilation=kernel_dilation,
        dimension_numbers=_channels_last(rank),
        transpose_kernel=transpose_kernel,
        precision=precision,
    )
    operands = whole(batch, keep=1), whole(kernel)
    if groups == 1:
        y = convolve(*operands)
    else:  # `conv_transpose` takes no groups, but JAX maps it to one grouped convolution
        split = (a.reshape(*a.shape[:-1], groups, a.shape[-1] // groups) for a in operands)
        y = jax.lax.collapse(jax.vmap(convolve, in_axes=-2, out_axes=-2)(*split), -2)
    if padding == "CIRCULAR":
        for axis, stride in enumerate(strides, start=1):
            y = _wrap_around(y, axis, batch.shape[axis] * stride, round_up=transpose_kernel)
    return add_bias(y.reshape(x.shape[: -rank - 1] + y.shape[1:]), bias)


def _wrap_around(y: jax.Array, axis: int, period: int, round_up: bool) -> jax.Array:
    """Centre an axis on one period, and add what hangs over each end to the other."""
    overhang = (y.shape[axis] - period + (1 if round_up else 0)) // 2
    targets = (np.arange(y.shape[axis]) - overhang) % period
    total = jnp.zeros_like(widen(y), shape=(*y.shape[:axis], period, *y.shape[axis + 1 :]))
    return total.at[(slice(None),) * axis + (targets,)].add(whole(widen(y))).astype(y.dtype)


def _spans(kernel_size: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """How far a dilated kernel reaches along each axis."""
    return [(size - 1) * step + 1 for size, step in zip(kernel_size, dilation, strict=True)]


def _operands(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The input with exactly one batch axis, and the kernel, in one dtype."""
    split, dtype = x.ndim - kernel.ndim + 1, jnp.result_type(x, kernel)
    batch = x.reshape(math.prod(x.shape[:split]), *x.shape[split:])
    return batch.astype(dtype), on_mesh_of(batch, kernel.astype(dtype))


def _channels_last(rank: int) -> jax.lax.ConvDimensionNumbers:
    data = (0, rank + 1, *range(1, rank + 1))
    return jax.lax.ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data)
