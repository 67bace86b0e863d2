"""Dropout, and the keys that give each row of `vmap` and each shard a mask of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.extend.random import threefry2x32_p

from treemod.core.arrays import is_typed_key
from treemod.core.kinds import Rng
from treemod.core.storage import flags_of
from treemod.key_seq import is_seeded
from treemod.module import Module
from treemod.nn.arithmetic import compiled, to_input_dtype, widen
from treemod.nn.checks import ArrayInput, as_array, axis_of, number_between
from treemod.nn.layer import Layer
from treemod.placement.explicit import explicit_spec, resplit
from treemod.run.keys import next_key
from treemod.run.runs import is_dry_run
from treemod.run.scope import describe


class Dropout(Layer):
    """Zeroes each element with probability `rate`, and scales the rest by `1 / (1 - rate)`.

    In training it advances its key, so call it through `apply`. In `eval()` mode, or frozen, it
    does nothing. Under `jax.vmap`, `jax.pmap` and `jax.shard_map`, each row or shard of the input
    gets a mask of its own. With `apply(rng=...)` inside the map, equal keys give equal masks.

    Under `jax.vmap` the masks differ only if the input is mapped, and under `jax.shard_map` along
    the axes where the input varies. They differ even along `broadcast_dims`. Under `jax.pmap`, or
    `shard_map` with `check_vma=False`, a map over several axes is an error without `rng`.
    `jax.linear_transpose` needs `rng` too.

    Args:
        rate: The probability of dropping an element.
        broadcast_dims: Axes along which the mask is shared.

    Examples:
        >>> x = jnp.ones(100)
        >>> y, dropout = tm.nn.Dropout(0.5).init(0).apply(x)
        >>> np.unique(y).tolist(), np.unique(dropout.eval()(x)).tolist()
        ([0.0, 2.0], [1.0])
    """

    rate: float
    broadcast_dims: Sequence[int] = ()
    key: jax.Array = Rng.node(init=False)

    def __post_init__(self) -> None:
        self.rate = number_between(self, "rate", self.rate, 0, 1)
        self.broadcast_dims = tuple(self.broadcast_dims)

    def rng_init(self) -> None:
        self.key = next_key()

    def __call__(self, x: ArrayInput) -> jax.Array:
        x = as_array(self, x, min_rank=0)
        if not self.training or self.frozen or self.rate == 0:
            return x
        if self.rate == 1:
            self.key, _ = jax.random.split(self.key)
            return jnp.zeros_like(x)
        shape = list(x.shape)
        for axis in self.broadcast_dims:
            shape[axis_of(self, x, axis)] = 1
        seeded = is_seeded()  # whether `rng=` was given
        self.key, y = _drop(
            self.key,
            x,
            1 - self.rate,
            mask_shape=tuple(shape),
            shard_axes=shard_axes_of(self, x, seeded),
            # `tm.plan` reads the jaxpr, where a mask that depends on `x` seems to need its value.
            by_row=not seeded and not is_dry_run(self),
        )
        return y


def has_noise(layer: Module) -> bool:
    """Whether `noise_of` may stand for a call: it is Dropout's own, and no hook has selected it."""
    tag = flags_of(layer).tag
    return type(layer).__call__ is Dropout.__call__ and not (tag and tag.marks)


def noise_of(layer: Dropout, *sources: Any) -> Noise | None:
    """Stand for a call on the weights that attention forms from `sources`, block by block."""
    if layer.rate == 0:
        return None
    zero = sum(jnp.sum(x[None][:0], dtype=float) for x in jax.tree.leaves(sources))
    empty = jnp.broadcast_to(zero, (0, 0, 0, 0))  # which is mapped if any source is
    key, seeded = layer.key, is_seeded()
    axes, by_row = shard_axes_of(layer, empty, seeded), not seeded and not is_dry_run(layer)
    words = _mask_words(key, layer(empty), shard_axes=axes, by_row=by_row)  # the call advances it
    shared = tuple(axis_of(layer, empty, axis) % 4 for axis in layer.broadcast_dims)
    return Noise(words, 1 - layer.rate, shared)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """The mask of one call of a `Dropout`, any block of which can be drawn on its own.

    JAX's default generator hashes each element's index, and so does this. With JAX's default
    settings, it therefore gives the mask that a call on the whole array would.
    """

    words: jax.Array  # the key
    keep_rate: float
    shared: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def drop(self, block: jax.Array, starts: Sequence[Any], whole: Sequence[int]) -> jax.Array:
        """Apply the mask to a block that begins at `starts` in an array of the shape `whole`."""
        shape = tuple(1 if axis in self.shared else n for axis, n in enumerate(block.shape))
        sizes = [jnp.uint32(1 if axis in self.shared else n) for axis, n in enumerate(whole)]
        *indices, index = (
            jax.lax.broadcasted_iota("uint32", shape, axis, out_sharding=_split_like(block, shape))
            + jnp.uint32(0 if axis in self.shared else start)
            for axis, start in enumerate(starts)
        )
        row, size = (indices[0] * sizes[1] + indices[1]) * sizes[2] + indices[2], sizes[3]
        # The hash takes two words. The high one counts the runs of rows that fill the low one.
        high, low = jnp.divmod(row, np.uint32(2**32 - 1) // size)
        first, second = threefry2x32_p.bind(*self.words, high, low * size + index)
        uniform = ((first ^ second) >> 9).astype("float32") * 2.0**-23
        scale = jnp.where(self.keep_rate > 0, self.keep_rate, 1)
        return jnp.where(uniform < self.keep_rate, block / scale, 0)


def shard_axes_of(layer: Any, x: jax.Array, seeded: bool) -> tuple[Hashable, ...]:
    """The axes of `shard_map` along which the input may differ, unless `rng=` differs too."""
    mesh = jax.sharding.get_abstract_mesh()
    if not (axes := mesh.manual_axes):
        return ()
    if not varying_axes(jax.lax.axis_index(axes)):  # JAX is not tracking this, as under `pmap`
        if not seeded and sum(mesh.shape[axis] > 1 for axis in axes) > 1 and not is_dry_run(layer):
            raise RuntimeError(
                f"{describe(layer)} cannot tell along which of {axes} its input differs, under "
                "`pmap` or `check_vma=False`, and shards with one input need one mask. Give each "
                "its key, for the axes that split the input: `model.apply(x, "
                "rng=jax.random.fold_in(key, jax.lax.axis_index(axes)))`."
            )
        return () if seeded else axes
    # JAX marks the values that differ by shard. A stored key may be marked so though it is equal on
    # all shards, since users `pcast` whole models. So the key's mark counts only with `rng=`.
    differing = varying_axes(x) - varying_axes(layer.key) if seeded else varying_axes(x)
    return tuple(axis for axis in axes if axis in differing)


def varying_axes(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


@compiled
def _drop(
    key: jax.Array,
    x: jax.Array,
    keep_rate: float,
    *,
    mask_shape: tuple[int, ...],
    shard_axes: tuple[Hashable, ...],
    by_row: bool,
) -> tuple[jax.Array, jax.Array]:
    later, now = _keys(key, x, shard_axes, by_row)
    kept = jax.random.bernoulli(now, keep_rate, mask_shape, out_sharding=_split_like(x, mask_shape))
    return later, jnp.where(kept, to_input_dtype(widen(x) / keep_rate, x), 0)


@compiled
def _mask_words(
    key: jax.Array, x: jax.Array, *, shard_axes: tuple[Hashable, ...], by_row: bool
) -> jax.Array:
    """The key from which `_drop` would draw its mask, as two words. `x` is empty."""
    _, now = _keys(jax.random.clone(key), x, shard_axes, by_row)
    is_default = jax.random.key_impl(now) == "threefry2x32"
    words = jax.random.key_data(now) if is_default else jax.random.bits(now, (2,), "uint32")
    return words + jax.lax.stop_gradient(x).sum().astype("uint32")  # 0, but `flow` sees the link


def _keys(
    key: jax.Array, x: jax.Array, shard_axes: tuple[Hashable, ...], by_row: bool
) -> tuple[jax.Array, jax.Array]:
    """The key for the next call, which is the same for every row and shard, and this call's."""
    later, now = jax.random.split(key)
    if shard_axes:
        now = jax.random.fold_in(now, jax.lax.axis_index(shard_axes))
    return later, key_for_rows(now, x) if by_row else now


def key_for_rows(key: jax.Array, x: jax.Array) -> jax.Array:
    """`key`, with the row's number folded in for each `jax.vmap` whose rows of `x` share it."""
    key = key if is_typed_key(key) else jax.random.wrap_key_data(key)
    if (mesh := jax.typeof(x).sharding.mesh).explicit_axes:  # the rows may be split over it
        key = jax.sharding.reshard(key, jax.NamedSharding(mesh, jax.P()))
    key = _same_key(key, jax.lax.stop_gradient(x))  # `jacfwd` maps only the tangent of `x`
    return jax.random.clone(key)  # or `jax_debug_key_reuse` would report it as used twice


@custom_vmap
def _same_key(key: jax.Array, x: jax.Array) -> jax.Array:
    """Returns `key`. Under `jax.vmap`, JAX calls `_key_of_each_row` in its place."""
    return key


@_same_key.def_vmap
def _key_of_each_row(
    size: int, is_mapped: Sequence[bool], key: jax.Array, x: jax.Array
) -> tuple[jax.Array, bool]:
    key = _same_key(key, x)  # for any `vmap` around this one
    if is_mapped[0] and (size in (0, 1) or not is_mapped[1]):
        return key, True
    fold_in = jax.random.fold_in
    for _ in key.shape[is_mapped[0] :]:  # the axes of any `vmap` inside this one
        fold_in = jax.vmap(fold_in, (0, None))
    rows = jnp.arange(size, dtype=jnp.uint32)
    rows = resplit(rows, 0, explicit_spec(x)[0], jax.typeof(x).sharding.mesh)
    folded = jax.vmap(fold_in, (0 if is_mapped[0] else None, 0))(key, rows)
    if not is_mapped[0]:
        return folded, True
    # JAX maps one key by repeating it, for `out_axes=0` and in a `cond` that differs by row.
    given = jax.random.key_data(jax.random.clone(key))
    is_shared = (given.min(0) == given.max(0)).all() & (jnp.asarray(size) > 1)  # may be symbolic
    words = jnp.where(is_shared, jax.random.key_data(folded), given)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key)), True


def _split_like(x: jax.Array, mask_shape: tuple[int, ...]) -> jax.NamedSharding | None:
    """On `Explicit` axes, each device would otherwise draw the whole mask."""
    spec = [None if n == 1 else axes for n, axes in zip(mask_shape, explicit_spec(x), strict=True)]
    return jax.typeof(x).sharding.update(spec=jax.P(*spec)) if any(spec) else None
