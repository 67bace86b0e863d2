"""A dense layer or an embedding whose weights are stored in 8 or 4 bits."""

from __future__ import annotations

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from numpy.typing import DTypeLike

from treemod.core import Nothing
from treemod.core.arrays import is_tracer
from treemod.core.kinds import Buffer
from treemod.core.storage import fields_of, flags_of, storage
from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.checks import check_shape, positive
from treemod.nn.embed import Embed
from treemod.nn.layer import Shapes, with_values
from treemod.nn.linear import Linear
from treemod.nn.packed import Packed, pack, unpack, with_size
from treemod.nn.wrapper import Wrapper
from treemod.placement.devices import DeviceLike
from treemod.placement.dtypes import is_floating
from treemod.placement.meta import is_meta
from treemod.placement.sharding import as_jit_spells, axis_names
from treemod.run.runs import edited
from treemod.run.scope import describe
from treemod.tracebacks import entry_point

# These methods compute with a `Packed` weight. Any other is given a plain array.
_TAKE_PACKED = (Linear.__call__, Embed.__call__, Embed.attend)


class Quantized(Wrapper):
    """A `Linear` or an `Embed` with its weights rounded to 8 or 4 bits.

    Write `model.at[tm.nn.Linear].apply(tm.nn.Quantized)`, in a `Scan` too. To load a quantized
    checkpoint, do the same to a meta model. The rounded weights are never trained: put `LoRA` on
    top. Inputs and outputs have the dtypes that they had with the plain layer.

    A weight is `code / 127 * scale`, or `code / 7 * scale` with 4 bits, where `scale` is the
    largest magnitude in its group. The buffers `codes` and `scales` have the axes of the weight,
    and the bias stays in `layer`. Four-bit codes are packed two to a byte, the first in the low
    half. In rules for `shard`, name `"**.codes"` in place of the kernel.

    The backward pass unpacks the weights again, so it saves no wide copy, except for the methods
    that a subclass of the layer defines. To quantize layers that share only a kernel through a
    tie, start from `Tied.resolved()`.

    Args:
        layer: An initialized `Linear` or `Embed`.
        bits: 8 or 4.
        group_size: How many of the weights of one output feature, or of one id, share a scale. By
            default all do. With 4 bits, give a small one, such as 32.

    Raises:
        ValueError: If a weight is not finite. Under `jit`, the layer gives NaN instead.

    Examples:
        >>> layer = tm.nn.Linear(3, features_in=4).init(0)
        >>> small = tm.nn.Quantized(layer)
        >>> small.codes.dtype.name, small.codes.shape, small.scales.shape
        ('int8', (4, 3), (1, 3))
        >>> np.allclose(small(jnp.ones(4)), layer(jnp.ones(4)), atol=0.02)
        True
    """

    codes: jax.Array = Buffer.node(init=False)
    scales: jax.Array = Buffer.node(init=False)

    _wraps = "layer"
    _init_adds_layers = False
    _replaceable = ("bits", "group_size")  # so that `_after_replace` can give the fix

    def __init__(
        self,
        layer: Linear | Embed,
        bits: int = 8,
        group_size: int | None = None,
        *,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        weight = _weight_to_pack(layer)
        # It takes the place of a layer that is ready, in that layer's mode and on its device.
        draft, flags = storage(self)[1], flags_of(layer)
        inherited = ("training", "stage", "frozen", "device", "dtype", "mixed_dtype")
        draft.flags = draft.flags._replace(**{key: getattr(flags, key) for key in inherited})
        super().__init__(name=name, device=device, dtype=dtype)
        self.layer: Any = with_values(layer, {weight_name(layer): None})
        self.bits = positive(self, "bits", bits)
        if self.bits not in (8, 4):
            raise ValueError(f"Quantized stores a weight in 8 or 4 `bits`, not in {bits}.")
        self.group_size = None if group_size is None else positive(self, "group_size", group_size)
        if self.features_in % (self.group_size or 1):
            raise ValueError(
                f"Cannot cut the {self.features_in} features of this {type(layer).__name__} into "
                f"groups of {group_size}. Give a `group_size` that divides them, such as "
                f"{math.gcd(self.features_in, self.group_size or 1)}, or leave this layer out."
            )
        self.codes, self.scales = self._rounded(weight)

    @property
    def features_in(self) -> int:
        """The width of what a product takes, along which the groups run."""
        return self.layer.features if isinstance(self.layer, Embed) else self.layer.features_in

    @property
    def _axis(self) -> int:
        return -1 if isinstance(self.layer, Embed) else -2

    def _shapes(self, features_in: int) -> Shapes:
        shape, groups = _weight_shape(self.layer), features_in // (self.group_size or features_in)
        return {
            "codes": with_size(shape, self._axis, math.ceil(features_in * self.bits / 8)),
            "scales": with_size(shape, self._axis, groups),
        }

    def _parameters_in(self, name: str) -> int | None:
        """How many frozen parameters a summary counts for a leaf; None to count it as it is."""
        if name != "codes":
            return 0 if name == "scales" else None
        return math.prod(fields_of(self)[name].shape[:-2] + _weight_shape(self.layer))

    def _rounded(self, weight: Any) -> tuple[Any, Any]:
        if isinstance(weight, Nothing):  # a layer that is tied whole gets both from its source
            return weight, weight
        size = self.group_size or self.features_in
        packer = functools.partial(pack, bits=self.bits, axis=self._axis, group_size=size)
        packed = jax.eval_shape(packer, weight) if is_meta(weight) else packer(weight)
        is_known = not is_meta(weight) and not is_tracer(packed.scales)
        if is_known and not jnp.isfinite(packed.scales).all():
            raise ValueError(
                f"Cannot quantize this {type(self.layer).__name__}: its "
                f"{weight_name(self.layer)} holds NaN or infinity. Find where they come from with "
                "`model.tabulate(stats=True)`, or leave this layer out."
            )
        return _placed_like(weight, packed.codes), _placed_like(weight, packed.scales)

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        if any(fields_of(self)[name] != fields_of(old)[name] for name in self._replaceable):
            raise ValueError(
                "Cannot replace the `bits` or the `group_size` of weights that are rounded "
                "already. Quantize the original layer again, or else `layer.dequantized()`."
            )
        layer = self.layer
        if (
            not isinstance(layer, Linear | Embed)
            or fields_of(layer)[weight_name(layer)] is not None
        ):
            raise TypeError(
                f"Cannot put {brief(layer)} inside a Quantized, whose `layer` has no weight of its "
                "own. Wrap or replace the whole: `model.at[tm.nn.Quantized].apply(f)`."
            )
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run("__call__", *args, **kwargs)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        weight = packed = self._packed()
        if getattr(type(self.layer), method) not in _TAKE_PACKED:
            weight = unpack(packed).astype(packed.dtype)
        return getattr(self._holding(weight), method)(*args, **kwargs)

    def _packed(self, stack: tuple[int, ...] = ()) -> Packed:
        for name, shape in self._shapes(self.features_in).items():
            check_shape(self, name, getattr(self, name), stack + shape)
        if self.codes.dtype != (dtype := "int8" if self.bits == 8 else "uint8"):
            raise TypeError(
                f"{describe(self)} needs its `codes` in {dtype}, not in {self.codes.dtype}. Cast a "
                "model with `to`, and do arithmetic on the weights of `dequantized()`."
            )
        return Packed(self.codes, self.scales, self.bits, self._axis, self.features_in)

    def _holding(self, weight: Any) -> Any:
        return edited(self.layer, with_values(self.layer, {weight_name(self.layer): weight}))

    @entry_point
    def dequantized(self) -> Any:
        """The plain layer, with the rounded weights. They are in float32, which 16 bits would blur.

        Examples:
            >>> layer = tm.nn.Linear(1, features_in=3).init(0)
            >>> layer = layer.replace(kernel=jnp.array([[7.0], [2.2], [-0.6]]))
            >>> tm.nn.Quantized(layer, bits=4).dequantized().kernel.ravel().tolist()
            [7.0, 2.0, -1.0]
        """
        codes = self.codes
        if isinstance(codes, Nothing) and isinstance(self.scales, Nothing):  # tied, or filtered out
            return self._holding(codes)
        packed = self._packed(getattr(codes, "shape", ())[:-2])
        weight = jax.eval_shape(unpack, packed) if is_meta(packed) else unpack(packed)
        return self._holding(_placed_like(codes, weight))


def weight_name(layer: object) -> str:
    return "embedding" if isinstance(layer, Embed) else "kernel"


def _weight_shape(layer: Any) -> tuple[int, int]:
    if isinstance(layer, Embed):
        return layer.num_embeddings, layer.features
    return layer.features_in, layer.features_out


def _weight_to_pack(layer: object) -> Any:
    if not isinstance(layer, Linear | Embed):
        raise TypeError(
            f"Quantized holds a Linear or an Embed, not {brief(layer)}. Select those layers, as in "
            "`model.at[tm.nn.Linear]`."
        )
    cls, name = type(layer).__name__, weight_name(layer)
    if not layer.initialized:
        raise RuntimeError(
            f"Cannot quantize this {cls}: it is not initialized. Call `model.init(key, inputs)` "
            "first, on the meta device if you will load the weights."
        )
    weight = fields_of(layer).get(name)
    if weight is None:
        raise TypeError(
            f"This {cls} is inside a Quantized already. To quantize it in another way, start from "
            "the original model, or from `model.at[tm.nn.Quantized].apply(lambda layer: "
            "layer.dequantized())`."
        )
    shape = _weight_shape(layer)
    if not isinstance(weight, Nothing) and not (is_floating(weight) and weight.shape[-2:] == shape):
        raise TypeError(
            f"Cannot quantize this {cls}: its {name} must be floating, and of shape {shape}, but "
            f"it is {brief(weight)}."
        )
    return weight


def _placed_like(old: Any, new: Any) -> Any:
    """`new`, split as `old` is along each axis where the mesh divides it."""
    sharding = None if is_tracer(new) else getattr(old, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return new
    sizes = sharding.mesh.shape
    spec = [
        None if size % math.prod(sizes[name] for name in axis_names(entry)) else entry
        for size, entry in zip(new.shape, sharding.spec, strict=False)
    ]
    sharding = as_jit_spells(sharding.update(spec=jax.P(*spec)), new.ndim)
    return new.update(sharding=sharding) if is_meta(new) else jax.device_put(new, sharding)
