"""Compute with split weights on `Explicit` mesh axes, where JAX wants every choice spelt out.

On `Auto` axes the compiler decides, and these functions change nothing.
"""

import contextlib
from collections.abc import Hashable
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec


def axis_names(entry: Hashable) -> tuple[Hashable, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def explicit_spec(array: Any) -> tuple[Hashable, ...]:
    """For each axis of an array, the `Explicit` mesh axes that it is split along, or None."""
    return tuple(jax.typeof(array).sharding.spec)


def product_sharding(
    x: jax.Array, weight: jax.Array, x_axes: int, weight_axes: int = 1
) -> NamedSharding | None:
    """The `out_sharding` of a product, convolution or lookup; None if nothing is split.

    The result has the first `x_axes` axes of `x`, then the last `weight_axes` of `weight`, and
    each stays split as it was. Where both use one mesh axis the batch keeps it, as in FSDP.
    """
    left, right = explicit_spec(x), explicit_spec(weight)
    if not any(left) and not any(right):
        return None
    taken = {name for entry in left[:x_axes] for name in axis_names(entry)}
    features = [
        tuple(name for name in axis_names(entry) if name not in taken) or None
        for entry in right[len(right) - weight_axes :]
    ]
    mesh = jax.typeof(weight if any(right) else x).sharding.mesh
    return NamedSharding(mesh, PartitionSpec(*left[:x_axes], *features))


def product(x: jax.Array, kernel: jax.Array, precision: jax.lax.PrecisionLike = None) -> jax.Array:
    """`x @ kernel`, for a matrix `kernel`, however the two are split."""
    sharding = product_sharding(x, kernel, x.ndim - 1)
    return jax.numpy.matmul(x, kernel, precision=precision, out_sharding=sharding)


def whole(array: Any, keep: int = 0) -> Any:
    """An array that is no longer split along any `Explicit` axis, but for its first `keep` axes."""
    if not isinstance(array, jax.Array) or not any((spec := explicit_spec(array))[keep:]):
        return array
    sharding = jax.typeof(array).sharding.update(spec=PartitionSpec(*spec[:keep]))
    return jax.sharding.reshard(array, sharding)


def resplit(array: Any, axis: int, split: Hashable, mesh: AbstractMesh | None = None) -> Any:
    """An array with one axis split along these `Explicit` mesh axes, or whole for None."""
    sharding = jax.typeof(array).sharding
    if sharding.spec[axis] == split:
        return array
    taken = axis_names(split)
    spec: list[Hashable] = [
        tuple(name for name in axis_names(entry) if name not in taken) or None
        for entry in sharding.spec
    ]
    spec[axis] = split
    return jax.sharding.reshard(array, NamedSharding(mesh or sharding.mesh, PartitionSpec(*spec)))


def drawing_split() -> contextlib.AbstractContextManager[object]:
    """A context for making an array that will be split.

    Under `jax.set_mesh`, a new array is typed as whole on `Explicit` axes, so every device would
    make all of it. With no mesh set, the compiler works back from the sharding of the result.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes or mesh.manual_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
