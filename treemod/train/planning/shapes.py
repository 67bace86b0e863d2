"""A model and its inputs as shapes, split over their mesh as a step would get them."""

import math
import numbers
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from treemod.core.arrays import is_legacy_key, is_tracer, is_typed_key
from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import Role, Site, leaf_sites, rebuild, walk
from treemod.core.storage import Node, flags_of
from treemod.core.wording import brief
from treemod.placement.constraints import declared_sharding
from treemod.placement.explicit import axis_names
from treemod.placement.meta import is_traceable, split_arrays
from treemod.placement.sharding import Partitioning
from treemod.run.inputs import Inputs
from treemod.summary.values import array_bytes

T = TypeVar("T")

Shape = jax.ShapeDtypeStruct

_DATA_AXES = ("batch", "data", "dp", "fsdp")  # these split the batch even if rules name them


def as_shapes(tree: T) -> T:
    """A module with shapes for its arrays and numbers, each split as it is or is declared to be."""
    sites = walk(tree)
    leaves = (s for s in sites if s.role is Role.LEAF and _is_numeric(s.value))
    return rebuild(sites, {s: shape_of(s.value, declared_sharding(s)) for s in leaves})


def _is_numeric(value: object) -> bool:
    return is_traceable(value) or isinstance(value, numbers.Number)


def _split_of(array: Any) -> NamedSharding | None:
    sharding = None if is_tracer(array) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def shape_of(array: Any, default: NamedSharding | None = None) -> Shape:
    """Its mesh is abstract, so that a real one and its axes alone give the same plan."""
    if (sharding := _split_of(array) or default) is not None:
        sharding = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
    aval = jax.typeof(array)
    return Shape(aval.shape, aval.dtype, sharding=sharding)


def device_bytes(array: Shape) -> int:
    """What each device holds of an array."""
    shape = array.shape if array.sharding is None else array.sharding.shard_shape(array.shape)
    return array_bytes(array.dtype, shape)


def _placements(model: Node) -> Iterator[tuple[Site, Partitioning | NamedSharding]]:
    """What `shard` or `to` declared, and the shardings of arrays that were placed otherwise."""
    for site in walk(model):
        if site.role is Role.MODULE:
            if isinstance(declared := flags_of(site.value).device, Partitioning | NamedSharding):
                yield site, declared
        elif (split := _split_of(site.value)) and declared_sharding(site) is None:
            yield site, split


def mesh_of(model: Node, inputs: Inputs) -> AbstractMesh:
    """The one mesh that the model and the inputs are on. It is empty for one device."""
    places = [(repr(s.path) if s.path else "the model", place) for s, place in _placements(model)]
    places += [("an input", each) for each in map(_split_of, split_arrays(inputs)[0]) if each]
    meshes: dict[AbstractMesh, str] = {}
    for name, place in places:
        meshes.setdefault(place.mesh.abstract_mesh, name)
    if len(meshes) > 1:
        found = ", and ".join(f"{name} is on {mesh}" for mesh, name in meshes.items())
        raise ValueError(f"One step runs on one mesh, but {found}. Put them on the same mesh.")
    return next(iter(meshes), jax.sharding.get_abstract_mesh())


class Batch(NamedTuple):
    """The first axis of the first input, which all inputs with that many rows share."""

    size: int
    axes: tuple[Hashable, ...]  # the mesh axes that it is split along
    parts: int  # how many that makes


def batched(inputs: Inputs) -> list[Any]:
    """The arrays of the inputs that have a row for each example."""
    in_modules = {id(site.value) for site in leaf_sites(inputs) if site.owner is not None}
    arrays = [
        array for array in split_arrays(inputs)[0] if array.shape and id(array) not in in_modules
    ]
    first = next((a for a in arrays if not (is_typed_key(a) or _is_one_key(a))), None)
    return [
        a
        for a in arrays
        if first is not None and a.shape[0] == first.shape[0] and not _is_one_key(a)
    ]


def _is_one_key(array: Any) -> bool:
    return len(array.shape) == 1 and is_legacy_key(array)


def code_to_cut(inputs: Inputs) -> str:
    """An expression for a leaf `x` of these inputs, in a batch of `{size}` rows."""
    rows = batched(inputs)
    if all(type(array) is Shape for array in rows):
        code = "x.update(shape=({size}, *x.shape[1:]))"
    elif not any(type(array) is Shape or _split_of(array) for array in rows):
        code = "x[:{size}]"
    else:  # JAX does not slice along an `Explicit` axis
        sharding = "sharding=getattr(x, 'sharding', None)"
        code = f"jax.ShapeDtypeStruct(({{size}}, *x.shape[1:]), jax.typeof(x).dtype, {sharding})"
    if rows and len(rows) < len(jax.tree.leaves(inputs)):
        code += f" if getattr(x, 'shape', ())[:1] == ({rows[0].shape[0]},) else x"
    return code


def input_shapes(inputs: Inputs) -> Inputs:
    """The inputs with shapes for their arrays."""
    arrays, rebuild_inputs = split_arrays(inputs)
    return rebuild_inputs(map(shape_of, arrays))


def batch_of(model: Node, inputs: Inputs, mesh: AbstractMesh) -> Batch | None:
    """None if no input has a first axis."""
    if not (arrays := batched(inputs)):
        return None
    given = next(filter(None, map(_split_of, arrays)), None)
    axes = _free_axes(model, mesh) if given is None else axis_names((*given.spec, None)[0])
    return Batch(arrays[0].shape[0], axes, math.prod(mesh.shape[axis] for axis in axes))


def _free_axes(model: Node, mesh: AbstractMesh) -> tuple[Hashable, ...]:
    """The axes for a batch that names none: all but those that rules use for the weights."""
    specs: list[PartitionSpec] = []
    for site, place in _placements(model):
        rules = (
            (place.rules or ()) if isinstance(place, Partitioning) else [(site.kind, place.spec)]
        )
        specs += (spec for selector, spec in rules if selector is not Cache)
    taken = {name for spec in specs for entry in spec for name in axis_names(entry)}
    return tuple(name for name in mesh.axis_names if name in _DATA_AXES or name not in taken)


def with_batch(inputs: Inputs, batch: Batch, mesh: AbstractMesh) -> Inputs:
    """Inputs that are shapes, with a batch of this size, split over the mesh."""
    rows = batched(inputs)
    if batch.size % batch.parts:
        more = batch.size + -batch.size % batch.parts
        raise ValueError(
            f"The batch of {batch.size} in {brief(rows[0])} does not divide into the {batch.parts} "
            f"parts of the mesh axes {batch.axes}. Use a multiple of {batch.parts}, such as "
            f"{more}; or say how the inputs are split, with `jax.ShapeDtypeStruct(shape, dtype, "
            "sharding=jax.NamedSharding(mesh, jax.P(...)))`."
        )
    split = NamedSharding(mesh, PartitionSpec(batch.axes)) if batch.axes else None
    arrays, rebuild_inputs = split_arrays(inputs)
    return rebuild_inputs(
        array.update(shape=(batch.size, *array.shape[1:]), sharding=array.sharding or split)
        if any(array is each for each in rows)
        else array
        for array in arrays
    )


def cached_batches(sites: list[Site], size: int) -> list[Site]:
    """The caches that have a row for each example of a batch of this size."""
    caches = (s for s in sites if s.role is Role.LEAF and is_kind(s.kind, Cache))
    return [s for s in caches if s.value.shape[len(s.stacks) :][:1] == (size,)]


def with_cached_batch(model: T, old: int, new: int) -> T:
    """A model of shapes, whose caches are for a batch of another size."""
    sites, resized = walk(model), {}
    for site in cached_batches(sites, old):
        shape, axis = site.value.shape, len(site.stacks)
        resized[site] = site.value.update(shape=(*shape[:axis], new, *shape[axis + 1 :]))
    return rebuild(sites, resized)
