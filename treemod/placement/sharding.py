"""Decide how each leaf is split over a mesh.

`jax.sharding.Mesh` makes `Auto` axes, on which the compiler decides where to gather weights and how
to split products. `jax.make_mesh` makes `Explicit` axes, on which the code must say. Both work with
or without `jax.set_mesh`. `explicit.py` has what the second sort needs.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from treemod.core.arrays import ARRAYS
from treemod.core.kinds import Cache, is_kind
from treemod.core.paths import Site, relative
from treemod.core.storage import flags_of
from treemod.core.wording import brief, warn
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
        warn(
            f"{site.path!r}, of shape {shape}, has no axis that the mesh {sizes} divides, so "
            "every device holds all of it. Pad one axis, or pass `rules` if this is meant."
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
