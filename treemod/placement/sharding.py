"""Split arrays over a mesh: how each leaf is split, and how a layer computes with it.

`jax.sharding.Mesh` makes `Auto` axes, on which the compiler decides where to gather weights and how
to split products. `jax.make_mesh` makes `Explicit` axes, on which the code must say. Both work with
or without `jax.set_mesh`.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from treemod.core.arrays import ARRAYS
from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import Site, relative
from treemod.core.storage import flags_of
from treemod.core.tracing import is_eager, is_staged
from treemod.core.wording import brief
from treemod.edit.selectors import Selector, any_of, first_matcher
from treemod.placement.devices import META, axes_text

# Below this many elements, gathering an array costs more than keeping a copy on each device.
SMALLEST_SPLIT = 1024

# The keys are selectors, but a `dict[str, ...]` is no `Mapping[Selector, ...]` to a type checker.
Rules: TypeAlias = Mapping[Any, PartitionSpec]


@dataclasses.dataclass(frozen=True, repr=False)
class Partitioning:
    """What `shard` declares as a module's device: a mesh, and how to split each leaf over it.

    Without rules, each array of `SMALLEST_SPLIT` elements or more is split along its longest axis
    that the mesh divides. One with no such axis is replicated, with a warning. The leading axis of
    a stack is never split by default, and does not count towards the size. A module that was
    sharded before it was stacked keeps its splits.

    A rule with a glob that matches nothing or an axis that the mesh lacks is an error. So are a
    spec that is longer than the array's shape and a size that does not divide, which `init` raises
    if the model has no shapes yet.
    """

    mesh: Mesh | AbstractMesh  # an abstract one has no devices, so it is always `meta`
    rules: tuple[tuple[Selector, PartitionSpec], ...] | None  # None: split every large array
    meta: bool = False

    def __repr__(self) -> str:
        how = "default" if self.rules is None else f"{len(self.rules)} rules"
        text = f"mesh({axes_text(self.mesh)}; {how})"
        return f"{META} {text}" if self.meta else text

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def gathers(self) -> bool:
        """Whether `gathered` has anything to do. On `Auto` axes the compiler does it all."""
        return bool(self.mesh.explicit_axes)

    def sharding(self, site: Site, shape: tuple[int, ...]) -> NamedSharding:
        return fitted(NamedSharding(self.mesh, self._spec(site, shape)), site, shape)

    def _spec(self, site: Site, shape: tuple[int, ...]) -> PartitionSpec:
        if self.rules is None:
            return self._default_spec(site, shape)
        local = copy.copy(site)
        local.path = relative(site.path, rules_root(site).path)
        # While `init` is still making the array, a predicate gets its shape and dtype.
        if not isinstance(site.value, ARRAYS):
            asked = getattr(site.value, "dtype", None)
            declared = flags_of(site.owner.value).dtype if site.owner else None
            dtype = next(each for each in (asked, declared, "float32") if each is not None)
            local.value = jax.ShapeDtypeStruct(shape, dtype)
        position = self._first_rule(local)
        spec = PartitionSpec() if position is None else self.rules[position][1]
        # A rule for all `Cache` leaves also matches attention's padding, whose last axis has length
        # 1 and cannot be split.
        if is_kind(site.kind, Cache) and shape[-1:] == (1,) and len(spec) == len(shape):
            return PartitionSpec(*spec[:-1])
        return spec

    @functools.cached_property
    def _first_rule(self) -> Callable[[Site], int | None]:
        return first_matcher([selector for selector, _ in self.rules or ()])

    def _default_spec(self, site: Site, shape: tuple[int, ...]) -> PartitionSpec:
        """Split one axis over as many devices as possible: the longest axis that they divide."""
        sizes = {name: size for name, size in self.mesh.shape.items() if size > 1}
        # A stack's leading axes are never split, since a scan takes one slice of them at a time.
        usable = range(len(site.stacks), len(shape))
        if math.prod(shape[axis] for axis in usable) < SMALLEST_SPLIT or not sizes:
            return PartitionSpec()
        groups = [g for n in range(len(sizes)) for g in itertools.combinations(sizes, n + 1)]
        for names in sorted(groups, key=lambda names: -math.prod(map(sizes.__getitem__, names))):
            parts = math.prod(map(sizes.__getitem__, names))
            if axes := [axis for axis in usable if shape[axis] % parts == 0]:
                axis = max(axes, key=shape.__getitem__)
                return PartitionSpec(*[None] * axis, names)
        warnings.warn(
            f"{site.path!r}, of shape {shape}, has no axis that the mesh {sizes} divides, so "
            "every device holds all of it. Pad one axis, or pass `rules` if this is meant.",
            stacklevel=2,
        )
        return PartitionSpec()


def make_partitioning(mesh: Mesh | AbstractMesh, rules: Rules | None, meta: bool) -> Partitioning:
    """Check the arguments of `shard`, and make its declaration."""
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise TypeError(
            f"`shard` takes a mesh, such as `jax.make_mesh((4,), ('data',))`, not {brief(mesh)}."
        )
    meta = meta or isinstance(mesh, AbstractMesh)
    if rules is None:
        return Partitioning(mesh, None, meta)
    if not isinstance(rules, Mapping):
        raise TypeError(f"`rules` is a dict of {{selector: PartitionSpec}}, not {brief(rules)}.")
    for selector, spec in rules.items():
        any_of([selector])  # refuses what is not a selector
        if not isinstance(spec, PartitionSpec):
            raise TypeError(
                f"The rule for {brief(selector)} must be a `jax.sharding.PartitionSpec`, "
                f"not {brief(spec)}."
            )
        names = [name for entry in spec for name in axis_names(entry)]
        for name in names:
            if name not in mesh.axis_names or names.count(name) > 1:
                fault = "twice" if name in mesh.axis_names else "that the mesh lacks"
                raise ValueError(
                    f"The rule for {brief(selector)} names an axis {name!r} {fault}. "
                    f"The mesh has {dict(mesh.shape)}."
                )
    return Partitioning(mesh, tuple(rules.items()), meta)


def rules_root(site: Site) -> Site:
    """The module that `shard` was called on, which is where its rules' paths start."""
    root = site.owner or site
    while not flags_of(root.value).own_device and root.owner is not None:
        root = root.owner
    return root


def fitted(sharding: NamedSharding, site: Site, shape: tuple[int, ...]) -> NamedSharding:
    """A sharding for an array of this shape, or an error if it does not fit.

    A scalar takes only those entries of the spec that are for the axes of its stacks.
    """
    if len(shape) <= len(site.stacks):
        sharding = sharding.update(spec=PartitionSpec(*sharding.spec[: len(shape)]))
    spec, path = tuple(sharding.spec), site.path
    if len(spec) > len(shape):
        raise ValueError(
            f"{path!r} has shape {shape}, which is too few axes for {sharding.spec}. Use "
            "`model.shard(mesh, rules)` with a selector that leaves it out, such as '**.kernel'."
        )
    for axis, entry in enumerate(spec):
        parts = math.prod(sharding.mesh.shape[name] for name in axis_names(entry))
        if shape[axis] % parts:
            raise ValueError(
                f"{path!r} has shape {shape}, and axis {axis} ({shape[axis]}) does not divide "
                f"into the {parts} parts of mesh axis {entry!r}. Split another axis, pad this "
                "one, or leave it replicated."
            )
    return as_jit_spells(sharding, len(shape))


def as_jit_spells(sharding: NamedSharding, rank: int) -> NamedSharding:
    """A sharding, written as `jit` writes it for its outputs.

    `P("x")` and `P("x", None)` mean the same. But a step that is given one and returns the other
    compiles a second time.
    """
    spec = [*sharding.spec, *[None] * (rank - len(sharding.spec))]
    # `jit` keeps trailing Nones only if the mesh has `Explicit` axes and no `Auto` one is used.
    named, mesh = {name for entry in spec for name in axis_names(entry)}, sharding.mesh
    typed = mesh.explicit_axes and named.isdisjoint(mesh.auto_axes)
    while spec and spec[-1] is None and not typed:
        spec.pop()
    return sharding.update(spec=PartitionSpec(*spec))


def axis_names(entry: Hashable) -> tuple[Hashable, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


# Compute with split weights on `Explicit` axes. On `Auto` axes these functions change nothing.
#
# A call gathers each array as it reads it, except that under rules, matrices stay split. JAX then
# wants an `out_sharding` for a product over a split axis, and for a lookup with split indices. The
# layers of `tm.nn` pass one, except that `ConvTranspose`, `GRU` and `LSTM` gather their weights,
# and attention gathers heads that the mesh does not divide.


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
