"""Check the arguments of `plan`, and keep only their shapes."""

import collections
import contextlib
import functools
import math
import numbers
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Self, TypeVar

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from treemod.core.arrays import is_legacy_key, is_tracer, is_typed_key
from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import Role, Site, rebuild, walk
from treemod.core.storage import Node, flags_of, is_module
from treemod.core.wording import brief
from treemod.module import Module
from treemod.placement.declared import declared_sharding
from treemod.placement.meta import is_traceable, split_arrays
from treemod.placement.sharding import Partitioning, axis_names
from treemod.run.arguments import Inputs, Method, as_inputs, resolve_method
from treemod.run.call import is_call
from treemod.summary.backward import check_loss
from treemod.summary.recording import Forward
from treemod.summary.rows import View
from treemod.summary.tabulate import add_table_so_far
from treemod.summary.values import array_bytes
from treemod.train.checks import check_trainable
from treemod.train.optimizer import Optimizer
from treemod.train.view import OptaxView, memory_spaces

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)
_ON_FAILURE = functools.partial(add_table_so_far, -1, View(calls=True), None)


class PlanRequest(NamedTuple):
    """The arguments of `plan`, with shapes in place of arrays."""

    model: Module
    inputs: Inputs
    optimizer: Optimizer | None  # without state
    loss: Callable[..., Any] | None
    call_method: Method
    is_offloaded: bool  # whether the optimizer's state is kept in host memory
    code_to_resize: str  # a line for `advice`, which gives the user's inputs another batch size

    @classmethod
    def of(cls, model: Module, inputs: Any, optimizer: Any, loss: Any, call_method: Method) -> Self:
        if not isinstance(model, Module):
            raise TypeError(
                f"`plan` takes a module, not {brief(model)}. Put several in a module of your own."
            )
        if loss is None:
            resolve_method(model, call_method)
        else:
            check_loss(loss, call_method)
        given, is_offloaded = as_inputs(inputs), False
        if isinstance(optimizer, Optimizer):
            _check_state(optimizer, model)
            is_offloaded = jax.memory.Space.Host in memory_spaces(optimizer)
            optimizer = for_planning(optimizer, optimizer._tx.unstack)
        elif optimizer is not None:
            optimizer = for_planning(Optimizer(optimizer), None)
        shapes = as_shapes(model), input_shapes(given)
        return cls(*shapes, optimizer, loss, call_method, is_offloaded, code_to_resize(given))

    def forward(self, inputs: Inputs) -> Forward:
        method = self.loss or resolve_method(self.model, self.call_method)
        is_plain = is_call(self.model, self.call_method)
        return Forward(method, inputs, is_plain, _ON_FAILURE, self.loss is not None)


def for_planning(optimizer: Optimizer, unstack: bool | None) -> Optimizer:
    """Copy an optimizer without its state.

    Conjugating takes no memory, so the user is not asked to choose `conjugate`.
    """
    low = bool(optimizer._tx.allow_low_precision)
    return Optimizer(optimizer.tx, unstack=unstack, conjugate=False, allow_low_precision=low)


def _check_state(optimizer: Optimizer, model: Module) -> None:
    """Raise if the optimizer's state was made for weights of other shapes.

    A plan makes the state afresh, so it would be of another size. Paths may differ.
    """
    if optimizer._shapes is not None and model.initialized:
        before, now = dict(optimizer._shapes), OptaxView(model).shapes
        if sorted(before.values()) != sorted(now.values()):
            check_trainable(before, now)


def parse_memory(memory: object) -> int:
    """Read a number of bytes, or text with a unit: a GB is 10**9 bytes, and a GiB is 2**30."""
    count = math.nan
    if isinstance(memory, numbers.Real) and not isinstance(memory, bool):
        count = float(memory)
    elif isinstance(memory, str) and (size := _SIZE.fullmatch(memory)):
        power = "kmgtp".index(size[2].lower()) + 1 if size[2] else 0
        count = float(size[1]) * (1024 if size[3] else 1000) ** power
    if not 1 <= count < math.inf:
        raise (ValueError if isinstance(memory, str | numbers.Real) else TypeError)(
            f"Cannot read `memory={brief(memory)}`. Give what one device has: a positive number of "
            "bytes, or text such as '80GB', '40 GiB' or '512 MB'."
        )
    return round(count)


# A model and its inputs as shapes, and the mesh that they are on.


T = TypeVar("T")

Shape = jax.ShapeDtypeStruct


def as_shapes(tree: T) -> T:
    """Replace arrays and numbers with shapes, each with its real or declared sharding."""
    sites = walk(tree)
    leaves = (s for s in sites if s.role is Role.LEAF and _is_numeric(s.value))
    return rebuild(sites, {s: shape_of(s.value, declared_sharding(s)) for s in leaves})


def _is_numeric(value: object) -> bool:
    return is_traceable(value) or isinstance(value, numbers.Number)


def sharding_of(array: Any) -> NamedSharding | None:
    sharding = None if is_tracer(array) else getattr(array, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def shape_of(array: Any, default: NamedSharding | None = None) -> Shape:
    """Return an array's shape, dtype and sharding.

    The mesh is made abstract, so that a real mesh and an abstract one give the same plan.
    """
    if (sharding := sharding_of(array) or default) is not None:
        sharding = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
    aval = jax.typeof(array)
    return Shape(aval.shape, aval.dtype, sharding=sharding)


def device_bytes(array: Shape) -> int:
    """What each device holds of an array."""
    shape = array.shape if array.sharding is None else array.sharding.shard_shape(array.shape)
    return array_bytes(array.dtype, shape)


def placements(model: Node) -> Iterator[tuple[Site, Partitioning | NamedSharding]]:
    """Yield what `shard` or `to` declared, and the shardings of arrays placed in other ways."""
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
    """Set this mesh, in place of any that the user has set."""
    with jax.set_mesh(None), jax.sharding.use_abstract_mesh(mesh):
        yield


# Find the batch among a step's inputs, split it over a mesh, and change its size.


_DATA_AXES = ("batch", "data", "dp", "fsdp")  # these split the batch even if rules name them


class Batch(NamedTuple):
    size: int
    axes: tuple[Hashable, ...]  # the mesh axes that it is split along
    parts: int  # how many that makes


def batched_arrays(inputs: Inputs) -> list[Any]:
    """Pick the arrays of the inputs that have a row for each example.

    The batch is the first axis that most of them share. Vectors and square masks count only if
    there is no other array. In a tie, a size above 1 wins, and then the first array.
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
    """Write a line of code that gives these inputs a batch of `{size}`, to be filled in."""
    rows = batched_arrays(inputs)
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
    """Find the batch's size and how it is split. It is None if no input has a first axis."""
    if not (arrays := batched_arrays(inputs)):
        return None
    given = next(filter(None, map(sharding_of, arrays)), None)
    axes = _free_axes(model, mesh) if given is None else axis_names((*given.spec, None)[0])
    return Batch(arrays[0].shape[0], axes, math.prod(mesh.shape[axis] for axis in axes))


def _free_axes(model: Node, mesh: AbstractMesh) -> tuple[Hashable, ...]:
    """Choose the mesh axes that split a batch which has no sharding of its own.

    They are those that no rule uses for the weights, and those with a name in `_DATA_AXES`.
    """
    specs: list[PartitionSpec] = []
    for site, place in placements(model):
        rules = place.rules if isinstance(place, Partitioning) else [(site.kind, place.spec)]
        specs += (spec for selector, spec in rules or () if selector is not Cache)
    taken = {name for spec in specs for entry in spec for name in axis_names(entry)}
    return tuple(name for name in mesh.axis_names if name in _DATA_AXES or name not in taken)


def with_batch(inputs: Inputs, batch: Batch, mesh: AbstractMesh) -> Inputs:
    """Give the inputs, which are shapes, a batch of this size that is split over the mesh."""
    rows = batched_arrays(inputs)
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
        _resized(array, 0, batch.size, split) if any(array is each for each in rows) else array
        for array in arrays
    )


def cached_batches(sites: list[Site], size: int) -> list[Site]:
    """The caches that have a row for each example of a batch of this size."""
    caches = (s for s in sites if s.role is Role.LEAF and is_kind(s.kind, Cache))
    return [s for s in caches if s.value.shape[len(s.stacks) :][:1] == (size,)]


def with_cached_batch(model: T, old: int, new: int) -> T:
    """Resize the caches of a model of shapes, for a batch of another size."""
    sites, resized = walk(model), {}
    for site in cached_batches(sites, old):
        resized[site] = _resized(site.value, len(site.stacks), new)
    return rebuild(sites, resized)


def _resized(array: Shape, axis: int, size: int, default: NamedSharding | None = None) -> Shape:
    # Not `array.update`, which fails on a shape that an older JAX pickled.
    shape = *array.shape[:axis], size, *array.shape[axis + 1 :]
    return Shape(shape, array.dtype, sharding=array.sharding or default)
