"""Match two arrays on `Explicit` mesh axes, where JAX will not do so itself."""

import jax
from jax.sharding import NamedSharding, PartitionSpec

from treemod.placement.explicit import explicit_spec


def on_mesh_of(x: jax.Array, weight: jax.Array) -> jax.Array:
    """A weight that is on the mesh of a split input, or JAX could not find its gradient."""
    if any(explicit_spec(x)) and not any(explicit_spec(weight)):
        return jax.sharding.reshard(weight, jax.typeof(x).sharding.update(spec=PartitionSpec()))
    return weight


def converted_to(like: jax.Array, x: jax.Array) -> jax.Array:
    """`x` in the dtype of an array of its rank, and split as that is."""
    if (spec := explicit_spec(like)) != explicit_spec(x):
        mesh = jax.typeof(like if any(spec) else x).sharding.mesh
        x = jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*spec)))
    return x.astype(like.dtype)
