"""Find the batch among a step's inputs, split it over a mesh, and change its size."""

import collections
import math
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from treemod.core.arrays import is_legacy_key, is_typed_key
from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.storage import Node, is_module
from treemod.core.wording import brief
from treemod.placement.explicit import axis_names
from treemod.placement.meta import is_traceable, split_arrays
from treemod.placement.sharding import Partitioning
from treemod.run.inputs import Inputs
from treemod.train.planning.shapes import Shape, placements, sharding_of

T = TypeVar("T")

_DATA_AXES = ("batch", "data", "dp", "fsdp")  # these split the batch even if rules name them


class Batch(NamedTuple):
    size: int
    axes: tuple[Hashable, ...]  # the mesh axes that it is split along
    parts: int  # how many that makes


def batched(inputs: Inputs) -> list[Any]:
    """The arrays of the inputs that have a row for each example.

    The batch is the first axis that most of them share, but vectors and square masks give way to
    any other array. In a tie, an axis of size 1 gives way, and then the first wins.
    """
    leaves = filter(is_traceable, jax.tree.leaves((inputs.args, inputs.kwargs), is_module))
    arrays = [
        a for a in leaves if a.shape and a.size and not (len(a.shape) == 1 and is_legacy_key(a))
    ]
    counts = collections.Counter(array.shape[0] for array in arrays)

    def likelihood(array: Any) -> tuple[bool, int, bool]:
        size, *rest = array.shape
        return rest not in ([], [size]), counts[size], size > 1

    best = max((array for array in arrays if not is_typed_key(array)), key=likelihood, default=None)
    return [array for array in arrays if best is not None and array.shape[0] == best.shape[0]]


def code_to_resize(inputs: Inputs) -> str:
    """A line that gives these inputs a batch of `{size}`."""
    rows = batched(inputs)
    if all(type(array) is Shape for array in rows):
        code = "x.update(shape=({size}, *x.shape[1:]))"
    elif not any(type(array) is Shape or sharding_of(array) for array in rows):
        code = "x[:{size}]"
    else:  # JAX does not slice along an `Explicit` axis
        about = "jax.typeof(x).dtype, sharding=getattr(x, 'sharding', None)"
        code = f"jax.ShapeDtypeStruct(({{size}}, *x.shape[1:]), {about})"
    if rows and len(rows) < len(jax.tree.leaves(inputs, is_module)):
        code += f" if getattr(x, 'shape', ())[:1] == ({rows[0].shape[0]},) else x"
    has_modules = any(map(is_module, jax.tree.leaves(inputs, is_module)))
    keep_modules = ", is_leaf=lambda x: isinstance(x, tm.Module)" if has_modules else ""
    return f"inputs = jax.tree.map(lambda x: {code}, inputs{keep_modules})"


def batch_of(model: Node, inputs: Inputs, mesh: AbstractMesh) -> Batch | None:
    """None if no input has a first axis."""
    if not (arrays := batched(inputs)):
        return None
    given = next(filter(None, map(sharding_of, arrays)), None)
    axes = _free_axes(model, mesh) if given is None else axis_names((*given.spec, None)[0])
    return Batch(arrays[0].shape[0], axes, math.prod(mesh.shape[axis] for axis in axes))


def _free_axes(model: Node, mesh: AbstractMesh) -> tuple[Hashable, ...]:
    """The axes for a batch that names none: all but those that rules use for the weights."""
    specs: list[PartitionSpec] = []
    for site, place in placements(model):
        rules = place.rules if isinstance(place, Partitioning) else [(site.kind, place.spec)]
        specs += (spec for selector, spec in rules or () if selector is not Cache)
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
