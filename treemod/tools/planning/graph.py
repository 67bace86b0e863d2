"""A step as arrays and the operations that make them, read from its jaxpr."""

import dataclasses
import enum
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.arrays import DType
from treemod.core.jaxprs import (
    RECOMPUTED,
    TRANSPOSED,
    Names,
    names_of,
    nested_in,
    propagate,
    split_at_lean_scope,
)
from treemod.placement.sharding import axis_names
from treemod.summary.flops import is_transparent
from treemod.summary.values import array_bytes
from treemod.tools.planning.cudnn import BACKWARD_WITH_BIAS, KERNELS

UPDATE_SCOPE = "treemod_update"  # the named scope around the optimizer's update

# The paths of the rows for what no module does.
LOSS, OPTIMIZER = "(loss)", "(optimizer)"


class Pass(enum.Enum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    RECOMPUTED = enum.auto()
    UPDATE = enum.auto()


class Origin(NamedTuple):
    path: str
    phase: Pass


class Origins:
    """Tells from an equation's name stack which module made it, and in which pass."""

    def __init__(self, paths: Mapping[str, str]) -> None:
        """`paths` has the path of the module for each named scope of a call."""
        self._paths = paths

    def of(self, names: Names) -> Origin:
        if names[:1] == (UPDATE_SCOPE,):
            return Origin(OPTIMIZER, Pass.UPDATE)
        path = next((self._paths[name] for name in reversed(names) if name in self._paths), LOSS)
        if names[:1] != (TRANSPOSED,):  # a gradient that the model takes is part of its own work
            return Origin(path, Pass.FORWARD)
        is_recomputed = RECOMPUTED in split_at_lean_scope(names)[0]
        return Origin(path, Pass.RECOMPUTED if is_recomputed else Pass.BACKWARD)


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
    """One array of the step."""

    shape: tuple[int, ...]
    dtype: DType
    split: Split
    typed_axes: tuple[
        Hashable, ...
    ] = ()  # `Explicit` and `Manual` axes, whose split its type gives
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
    """One equation of the step, or one of our own operations above."""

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
        """Return the first and the last value of each array that a loop carries.

        The carried arrays are the last ones that the body reads and writes whole. They are found
        that way because JAX's versions count them in different parameters.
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


def build_graph(jaxpr: core.Jaxpr, origins: Origins) -> Graph:
    """Make a graph of a jaxpr, with its calls inlined and equal operations merged."""
    builder, inputs = _Builder(origins), _values(jaxpr.invars)
    return Graph(inputs, builder.operations, builder.inline(jaxpr, inputs, ()))


def _values(variables: Sequence[Any]) -> list[Value]:
    return [_value(var.aval) for var in variables]


def _value(aval: Any) -> Value:
    if not hasattr(aval, "shape"):  # a token
        return Value((0,), np.dtype(bool), {})
    mesh, is_on_host = aval.sharding.mesh, aval.memory_space is jax.memory.Space.Host
    typed_axes = *mesh.explicit_axes, *mesh.manual_axes
    return Value(aval.shape, aval.dtype, split_of(aval.sharding), typed_axes, is_on_host)


class _Builder:
    def __init__(self, origins: Origins) -> None:
        self.origins = origins
        self.operations: list[Operation] = []
        self._known: dict[Hashable, list[Value]] = {}  # the results of literals and equations

    def inline(self, jaxpr: core.Jaxpr, inputs: list[Value], around: Names) -> list[Value]:
        def add(equation: core.JaxprEqn, operands: list[Value]) -> list[Value]:
            return self._add(equation, operands, around + names_of(equation))

        def literal(var: core.Literal) -> Value:
            return self._known.setdefault((str(var.val), var.aval), _values([var]))[0]

        return propagate(jaxpr, inputs, add, literal, consts=_values(jaxpr.constvars))

    def _add(self, equation: core.JaxprEqn, inputs: list[Value], names: Names) -> list[Value]:
        name, params, origin = equation.primitive.name, equation.params, self.origins.of(names)
        if name in ("optimization_barrier", "device_put"):
            name = name if name == "device_put" else BARRIER
            return self.add_each(name, inputs, _values(equation.outvars), origin)
        operation = Operation(name, inputs, _values(equation.outvars), origin, params)
        if is_transparent(name):
            key = name, tuple(params.items()), tuple(inputs)
            if key in self._known and not equation.effects:
                return self._known[key]
            self._known[key] = operation.outputs
        else:
            operation.name, jaxprs, times = nested_in(equation)
            if operation.name in ("cond", "scan", "while"):
                operation.bodies = [
                    self._body(operation, jaxpr, names) for jaxpr in _bodies(operation, jaxprs)
                ]
            elif kernel := next((each for each in names if each in KERNELS), None):
                operation.name, operation.params = kernel, {}
                operation.scratch = None if kernel == BACKWARD_WITH_BIAS else 0
            elif times is None:
                operation.scratch = None
            else:
                return self._call(operation, jaxprs[0], names)
        self.operations.append(operation)
        return operation.outputs

    def _call(self, call: Operation, jaxpr: core.Jaxpr, names: Names) -> list[Value]:
        """Inline a call, such as a `jit`, a `checkpoint` or a `shard_map`."""
        inputs, params = call.inputs, call.params
        if params.get("differentiated") and params.get("prevent_cse"):
            inputs = self.add_each(BARRIER, inputs, _values(jaxpr.invars), call.origin)
        if call.name != "shard_map":
            return self.inline(jaxpr, inputs, names)
        inputs = self.add_each(call.name, inputs, _values(jaxpr.invars), call.origin)
        for output, spec in zip(call.outputs, params["out_specs"], strict=True):
            output.split, output.made_by = split_of(NamedSharding(params["mesh"], spec)), None
        return self.add_each(
            call.name, self.inline(jaxpr, inputs, names), call.outputs, call.origin
        )

    def add_each(
        self, name: str, inputs: list[Value], outputs: list[Value], origin: Origin
    ) -> list[Value]:
        """Add an operation from each input to its output."""
        pairs = zip(inputs, outputs, strict=True)
        self.operations += [Operation(name, [source], [result], origin) for source, result in pairs]
        return outputs

    def _body(self, outer: Operation, jaxpr: core.Jaxpr, names: Names) -> Graph:
        """Make the graph of a loop's body or of a branch, joined to the arrays outside it."""
        builder, given = (
            _Builder(self.origins),
            outer.inputs[len(outer.inputs) - len(jaxpr.invars) :],
        )
        inputs = builder.add_each(READ_STEP, given, _values(jaxpr.invars), outer.origin)
        builder.add_each(
            WRITE_STEP, builder.inline(jaxpr, inputs, names), outer.outputs, outer.origin
        )
        return Graph(given, builder.operations, outer.outputs)


def _bodies(operation: Operation, jaxprs: list[core.Jaxpr]) -> list[core.Jaxpr]:
    """Return the jaxprs of a loop or a `cond`, but for the condition of a `while_loop`."""
    return [operation.params["body_jaxpr"].jaxpr] if operation.name == "while" else jaxprs
