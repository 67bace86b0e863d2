"""A step as arrays, and the operations that make them."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.arrays import DType
from treemod.placement.explicit import axis_names
from treemod.summary.values import array_bytes
from treemod.train.planning.origins import Origin

PRODUCTS = "conv_general_dilated", "dot_general"

# Operations of our own, for what a jaxpr leaves unsaid. Each has one input and one output.
BARRIER = "barrier"  # the same array, across which nothing is fused or merged
REORDER = "reorder"  # a copy with its axes in another order in memory
READ_STEP = "read_step"  # what a body gets of an outer array: all of it, or a scan's slice
WRITE_STEP = "write_step"  # what a body gives to an outer array: all of it, or a slice

# For each mesh axis that splits an array, by its name and size, the axis of the array.
Split: TypeAlias = dict[tuple[Hashable, int], int]


def split_of(sharding: NamedSharding) -> Split:
    return {
        (name, sharding.mesh.shape[name]): axis
        for axis, entry in enumerate(sharding.spec)
        if entry is not PartitionSpec.UNCONSTRAINED
        for name in axis_names(entry)
    }


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: DType
    split: Split
    typed_axes: tuple[Hashable, ...] = ()  # the mesh axes on which its type settles the split
    is_on_host: bool = False
    made_by: "Operation | None" = None

    def like(self, dtype: DType | None = None) -> "Value":
        """A new array of this shape and place."""
        dtype = self.dtype if dtype is None else dtype
        return Value(self.shape, dtype, self.split, self.typed_axes, self.is_on_host)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """On each device."""
        shape = list(self.shape)
        for (_, parts), axis in self.split.items():
            shape[axis] = -(-shape[axis] // parts)
        return 0 if self.is_on_host else array_bytes(self.dtype, tuple(shape))


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    name: str
    inputs: list[Value]
    outputs: list[Value]
    origin: Origin
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    bodies: Sequence["Graph"] = ()  # of a loop or a `cond`, from its inputs to its outputs
    scratch: int | None = 0  # the bytes that it needs while it runs; None if they are not known

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.made_by = output.made_by or self

    def carried(self) -> list[tuple[Value, Value]]:
        """For each array that a loop carries, its first value and its last.

        They are the last that its body reads and writes whole. JAX's versions count them in
        different parameters.
        """
        if self.name == "cond" or not self.bodies:
            return []
        reads, writes = (
            [
                each
                for each in reversed(self.bodies[-1].operations)
                if each.name == name and each.inputs[0].shape == each.outputs[0].shape
            ]
            for name in (READ_STEP, WRITE_STEP)
        )
        return [
            (read.inputs[0], write.outputs[0]) for read, write in zip(reads, writes, strict=False)
        ]


class Graph(NamedTuple):
    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]

    def and_bodies(self) -> Iterator["Graph"]:
        yield self
        for operation in self.operations:
            for body in operation.bodies:
                yield from body.and_bodies()

    def all_operations(self) -> Iterator[Operation]:
        return (operation for graph in self.and_bodies() for operation in graph.operations)
