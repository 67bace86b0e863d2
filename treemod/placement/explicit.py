"""Compute with split weights on `Explicit` axes. On `Auto` axes these functions change nothing.

A call gathers each array as it reads it, except that under rules, matrices stay split. JAX then
wants an `out_sharding` for a product over a split axis, and for a lookup with split indices. The
layers of `tm.nn` pass one, except that `ConvTranspose`, `GRU` and `LSTM` gather their weights,
and attention gathers heads that the mesh does not divide.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from treemod.core.tracing import is_eager, is_staged
from treemod.placement.sharding import Partitioning, axis_names


def gathered(value: Any, partitioning: Partitioning) -> Any:
    """A field's value as a call needs it, on `Explicit` axes.

    JAX refuses to combine a batch and a weight that are split along the same mesh axis. So by
    default every leaf is made whole as it is used, which is FSDP. Under rules, matrices stay
    split for their products, and only vectors, such as biases, are made whole.
    """
    return jax.tree.map(
        lambda leaf: (
            whole(leaf) if partitioning.rules is None or jax.numpy.ndim(leaf) < 2 else leaf
        ),
        value,
    )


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


def on_set_mesh(array: Any) -> Any:
    """Replicate an array that is on no mesh over the current one, if that has `Explicit` axes."""
    if jax.sharding.get_abstract_mesh().explicit_axes and jax.typeof(array).sharding.mesh.empty:
        return jax.sharding.reshard(array, PartitionSpec())
    return array


def whole(array: Any, keep: int = 0) -> Any:
    """Gather an array along its `Explicit` mesh axes. Its first `keep` axes stay split."""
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


def vmap_alike(
    f: Callable[..., Any], axes: Sequence[int] | None = None, **options: Any
) -> Callable[..., Any]:
    """`jax.vmap` for arrays that may be split. It maps `axes`, or the first axis of every leaf.

    If one mapped axis is split, JAX needs all of them split in the same way, and the mesh set.
    """
    mapped = jax.vmap(f, 0 if axes is None else tuple(axes), **options)

    def call(*args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        pairs = list(zip(leaves, axes or [0] * len(leaves), strict=True))
        for array, axis in pairs:
            if split := explicit_spec(array)[axis]:
                mesh = jax.typeof(array).sharding.mesh
                with _setting_mesh_of(array):
                    return mapped(*treedef.unflatten(resplit(*pair, split, mesh) for pair in pairs))
        return mapped(*args)

    return call


def _setting_mesh_of(array: Any) -> contextlib.AbstractContextManager[object]:
    """Set a split array's mesh if none is set. Under an eager `grad` or `vmap`, JAX cannot."""
    if jax.sharding.get_abstract_mesh().empty:
        if is_staged():
            return jax.sharding.use_abstract_mesh(jax.typeof(array).sharding.mesh)
        if is_eager():
            return jax.set_mesh(array.sharding.mesh)
    return contextlib.nullcontext()


def refuse_split(error: Exception, who: str, first_fix: str = "") -> None:
    """If JAX raised `error` for how arrays are split on `Explicit` axes, raise one with the fix.

    JAX exports no class for these errors, so they are known by their names and first words.
    """
    name, text = type(error).__name__, str(error)
    if text.startswith("Length of device assignment") and "jax.set_mesh" in text:
        message = (
            f"{who} needs the devices of a mesh with `Explicit` axes, which JAX cannot see from "
            "here. Put `with jax.set_mesh(mesh):` around the outermost call or transform."
        )
    elif (
        name == "ShardingTypeError"
        or (name == "DuplicateSpecError" and jax.sharding.get_abstract_mesh().explicit_axes)
        or (text.startswith("Sharding spec") and "Explicit" in text)
    ):
        message = (
            f"{who} cannot compute with arrays that are split in this way on `Explicit` mesh axes. "
            f"JAX says: {text}\n{first_fix}If that operation is yours, give it the sharding that "
            "JAX asks for. Otherwise let the compiler choose: put the model and its inputs on "
            "`Auto` axes, with `mesh = jax.sharding.Mesh(mesh.devices, mesh.axis_names)`."
        )
    else:
        return
    refusal = ValueError(message)
    refusal.__notes__ = list(getattr(error, "__notes__", ()))
    raise refusal from error


def drawing_split() -> contextlib.AbstractContextManager[object]:
    """A context for making an array that will be split.

    Under `jax.set_mesh`, a new array is typed as whole on `Explicit` axes, so every device would
    make all of it. With no mesh set, the compiler works back from the sharding of the result.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.explicit_axes or mesh.manual_axes:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))
