"""Place one array as another is placed, where JAX will not do so itself."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.arrays import is_tracer
from treemod.placement.devices import location
from treemod.placement.explicit import explicit_spec


def on_mesh_of(x: jax.Array, weight: jax.Array) -> jax.Array:
    """The weight, copied over the mesh of a split input. JAX needs that to find its gradient."""
    if any(explicit_spec(x)) and not any(explicit_spec(weight)):
        return jax.sharding.reshard(weight, jax.typeof(x).sharding.update(spec=PartitionSpec()))
    return weight


def convert_like(like: jax.Array, x: jax.Array) -> jax.Array:
    """`x` in the dtype of an array of its rank, and split as that is."""
    if (spec := explicit_spec(like)) != explicit_spec(x):
        mesh = jax.typeof(like if any(spec) else x).sharding.mesh
        x = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))
    return x.astype(like.dtype)


def zeros_in_place_of(old: Any, dtype: jax.typing.DTypeLike) -> jax.Array | jax.ShapeDtypeStruct:
    """Zeros of an array's shape, placed and split as it is."""
    if isinstance(old, jax.ShapeDtypeStruct):
        return old.update(dtype=dtype)
    if is_tracer(old):  # on `Auto` axes, only an operation on the array passes its sharding on
        return jnp.where(False, old, jnp.zeros_like(old)).astype(dtype)
    return jnp.zeros(
        old.shape, dtype, device=old.sharding if getattr(old, "committed", 0) else None
    )


def full_beside(
    weight: Any, shape: tuple[int, ...], value: float, dtype: jax.typing.DTypeLike
) -> jax.Array | jax.ShapeDtypeStruct:
    """A constant array on the device or the mesh of a weight; for a meta weight, only its shape."""
    if isinstance(weight, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, dtype)
    if weight is None or (place := location(weight)) is None or not weight.committed:
        return jnp.full(shape, value, dtype)
    if isinstance(place, NamedSharding):
        place = place.update(spec=PartitionSpec())
    return jnp.full(shape, value, dtype, device=place)
