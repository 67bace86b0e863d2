"""A model and its inputs as shapes, and the mesh that they are on."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
from jax.sharding import AbstractMesh, NamedSharding

from treemod.core.arrays import is_tracer
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.storage import Node, flags_of
from treemod.placement.constraints import declared_sharding
from treemod.placement.meta import is_traceable, split_arrays
from treemod.placement.sharding import Partitioning
from treemod.run.inputs import Inputs
from treemod.summary.values import array_bytes

T = TypeVar("T")

Shape = jax.ShapeDtypeStruct


def as_shapes(tree: T) -> T:
    """A module with shapes for its arrays and numbers, each split as it is or is declared to be."""
    sites = walk(tree)
    leaves = (s for s in sites if s.role is Role.LEAF and _is_numeric(s.value))
    return rebuild(sites, {s: shape_of(s.value, declared_sharding(s)) for s in leaves})


def _is_numeric(value: object) -> bool:
    return is_traceable(value) or isinstance(value, numbers.Number)


def sharding_of(array: Any) -> NamedSharding | None:
    sharding = None if is_tracer(array) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def shape_of(array: Any, default: NamedSharding | None = None) -> Shape:
    """Its mesh is abstract, so that a real one and its axes alone give the same plan."""
    if (sharding := sharding_of(array) or default) is not None:
        sharding = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
    aval = jax.typeof(array)
    return Shape(aval.shape, aval.dtype, sharding=sharding)


def device_bytes(array: Shape) -> int:
    """What each device holds of an array."""
    shape = array.shape if array.sharding is None else array.sharding.shard_shape(array.shape)
    return array_bytes(array.dtype, shape)


def placements(model: Node) -> Iterator[tuple[Site, Partitioning | NamedSharding]]:
    """What `shard` or `to` declared, and the shardings of arrays that were placed otherwise."""
    for site in walk(model):
        if site.role is Role.MODULE:
            if isinstance(declared := flags_of(site.value).device, Partitioning | NamedSharding):
                yield site, declared
        elif (split := sharding_of(site.value)) and declared_sharding(site) is None:
            yield site, split


def mesh_of(model: Node, inputs: Inputs) -> AbstractMesh:
    """The one mesh that the model and the inputs are on. It is empty for one device."""
    places = [(repr(s.path) if s.path else "the model", place) for s, place in placements(model)]
    places += [("an input", each) for each in map(sharding_of, split_arrays(inputs)[0]) if each]
    meshes: dict[AbstractMesh, str] = {}
    for name, place in places:
        meshes.setdefault(place.mesh.abstract_mesh, name)
    if len(meshes) > 1:
        found = ", and ".join(f"{name} is on {mesh}" for mesh, name in meshes.items())
        raise ValueError(f"One step runs on one mesh, but {found}. Put them on the same mesh.")
    return next(iter(meshes), jax.sharding.get_abstract_mesh())


def input_shapes(inputs: Inputs) -> Inputs:
    """The inputs with shapes for their arrays."""
    arrays, rebuild_inputs = split_arrays(inputs)
    return rebuild_inputs(map(shape_of, arrays))


@contextlib.contextmanager
def on_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """With this mesh set, in place of any that the user has."""
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh):
        yield
