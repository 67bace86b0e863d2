"""Dropout."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp

from treemod.core.kinds import Rng
from treemod.core.wording import warn
from treemod.nn.checks import ArrayInput, as_array, axis_of, number_between
from treemod.nn.compiling import compiled
from treemod.nn.layer import Layer
from treemod.nn.precision import to_input_dtype, widen
from treemod.placement.explicit import explicit_spec
from treemod.run.keys import next_key
from treemod.run.scope import current_scope, describe


class Dropout(Layer):
    """Zeroes each element with probability `rate`, and scales the rest by `1 / (1 - rate)`.

    In training it advances its key, so call it through `apply`. In `eval()` mode, or frozen, it
    does nothing. Under `jax.shard_map`, each shard of the input gets a mask of its own.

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
        self.key, y = _drop(
            self.key, x, 1 - self.rate, mask_shape=tuple(shape), shard_axes=self._shard_axes(x)
        )
        return y

    def _shard_axes(self, x: jax.Array) -> tuple[Hashable, ...]:
        """The axes of `shard_map` along which the input differs, unless `rng=` differs too."""
        axes = jax.sharding.get_abstract_mesh().manual_axes
        if not axes:
            return ()
        is_seeded = current_scope().keys is not None
        if not _varying(jax.lax.axis_index(axes)) and not is_seeded:
            warn(
                f"{describe(self)} cannot tell whether its input differs by shard, under `pmap` or "
                "`shard_map(check_vma=False)`, so shards with one key drop the same elements. Say "
                "which key each gets: `model.apply(x, rng=jax.random.fold_in(key, "
                f"jax.lax.axis_index({axes[0]!r})))`, or `rng=key` for the same mask."
            )
        # A stored key may only be typed as varying, by a `pcast` of the whole model.
        seeded = _varying(self.key) if is_seeded else frozenset()
        return tuple(axis for axis in axes if axis in _varying(x) - seeded)


def _varying(x: jax.Array) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


@compiled
def _drop(
    key: jax.Array,
    x: jax.Array,
    keep_rate: float,
    *,
    mask_shape: tuple[int, ...],
    shard_axes: tuple[Hashable, ...],
) -> tuple[jax.Array, jax.Array]:
    """The key for the next call, which is the same on every shard, and the output."""
    later, now = jax.random.split(key)
    if shard_axes:
        now = jax.random.fold_in(now, jax.lax.axis_index(shard_axes))
    kept = jax.random.bernoulli(now, keep_rate, mask_shape, out_sharding=_split_like(x, mask_shape))
    return later, jnp.where(kept, to_input_dtype(widen(x) / keep_rate, x), 0)


def _split_like(x: jax.Array, mask_shape: tuple[int, ...]) -> jax.NamedSharding | None:
    """On `Explicit` axes, each device would otherwise draw the whole mask."""
    spec = [None if n == 1 else axes for n, axes in zip(mask_shape, explicit_spec(x), strict=True)]
    return jax.typeof(x).sharding.update(spec=jax.P(*spec)) if any(spec) else None
