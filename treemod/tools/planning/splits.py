"""Work out how each array is split along `Auto` mesh axes, which types do not tell.

Each operation gives one label to the axes of its arrays that run together, as an einsum does. A
mesh axis spreads along the labels: from the batch first, and then from the weights.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import jax

from treemod.tools.planning.graph import (
    PRODUCTS,
    READ_STEP,
    WRITE_STEP,
    Graph,
    Operation,
    Value,
    split_of,
)

_Labels: TypeAlias = Sequence[Hashable]  # one for each axis; None matches no other
_MeshAxis: TypeAlias = tuple[Hashable, int]


@dataclasses.dataclass(eq=False)
class _Link:
    """Some arrays with their labels, and the label that each mesh axis has reached first."""

    labels: list[tuple[Value, _Labels]]
    taken: dict[_MeshAxis, Hashable] = dataclasses.field(default_factory=dict)

    def computed_as(self, position: int) -> Value:
        """One of the arrays, split as the operation needs it or makes it."""
        value, labels = self.labels[position]
        split = {name: axis for name, axis in value.split.items() if name not in self.taken}
        split |= {
            name: labels.index(label) for name, label in self.taken.items() if label in labels
        }
        return Value(value.shape, value.dtype, split)


def propagate_splits(graph: Graph, sources: list[Value]) -> bool:
    """Give each value its split, and say whether any product has to gather an operand.

    `sources` are the graph's inputs, with their splits, in the order in which they spread.
    """
    links: dict[Operation, _Link] = {}
    around: dict[Value, list[_Link]] = collections.defaultdict(list)
    fixed = set(sources)
    for operation in graph.all_operations():
        if operation.name == "sharding_constraint":
            operation.outputs[0].split |= split_of(operation.params["sharding"])
        if operation.name in ("sharding_constraint", "shard_map"):
            fixed.add(operation.outputs[0])
        for link in _links(operation):
            links[operation] = link
            for value, _ in link.labels:
                around[value].append(link)
    for source in [*sources, *(value for value in around if value.split)]:
        for name in list(source.split):
            _spread(name, source, around, fixed)
    gathers = False
    for each in graph.and_bodies():
        operations = _with_gathers(each.operations, links)
        gathers |= len(operations) > len(each.operations)
        each.operations[:] = operations
    return gathers


def _spread(
    name: _MeshAxis, source: Value, around: dict[Value, list[_Link]], fixed: set[Value]
) -> None:
    """Pass the split along one mesh axis from `source` to every array that its label reaches."""
    waiting = collections.deque([source])
    while waiting:
        value = waiting.popleft()
        for link in around[value]:
            if name in link.taken or all(name[0] in each.typed_axes for each, _ in link.labels):
                continue
            label = next(labels for each, labels in link.labels if each is value)[value.split[name]]
            if label is None:
                continue
            link.taken[name] = label
            for other, labels in (pair for pair in link.labels if label in pair[1]):
                if other not in fixed and name[0] not in other.typed_axes:
                    other.split.setdefault(name, labels.index(label))
                if other.split.get(name) == labels.index(label):
                    waiting.append(other)


def _with_gathers(operations: list[Operation], links: dict[Operation, _Link]) -> list[Operation]:
    """Add the operations that gather a split operand before a product or a scan.

    A product gathers a weight that is split along the batch's mesh axis, as in FSDP.
    """
    result: list[Operation] = []
    gathered: dict[Hashable, Value] = {}
    for operation in operations:
        if operation.name in PRODUCTS:
            *needed, made = map(links[operation].computed_as, range(3))
            for position, (value, whole) in enumerate(zip(operation.inputs, needed, strict=True)):
                if whole.nbytes > value.nbytes:
                    if (key := (value, *whole.split.items())) not in gathered:
                        result.append(Operation("reshard", [value], [whole], operation.origin))
                    operation.inputs[position] = gathered.setdefault(key, whole)
            if made.nbytes > operation.outputs[0].nbytes:  # partial sums, before they are scattered
                operation.scratch = made.nbytes
        elif operation.name == "scan":
            result += _gathered_steps(operation)
        result.append(operation)
    return result


def _gathered_steps(scan: Operation) -> Iterator[Operation]:
    """A scan gathers an array that is split along the axis of its steps."""
    for read in (each for each in scan.bodies[0].operations if each.name == READ_STEP):
        (value,), (step,) = read.inputs, read.outputs
        if value.shape != step.shape and 0 in value.split.values():
            whole = value.like()
            whole.split = {name: axis for name, axis in value.split.items() if axis}
            read.inputs[0] = scan.inputs[scan.inputs.index(value)] = whole
            yield Operation("reshard", [value], [whole], scan.origin)


def _links(operation: Operation) -> Iterator[_Link]:
    """Yield the groups of arrays whose splits an operation ties together."""
    for first, last in operation.carried():
        yield _Link([(value, range(len(value.shape))) for value in (first, last)])
    if operation.bodies or operation.name == "shard_map":
        return
    values, labelled = [*operation.inputs, *operation.outputs], []
    every = _labels(operation.name, operation.params, [value.shape for value in values])
    for value, labels in zip(values, every, strict=True):
        axes = zip(value.shape, labels, strict=True)  # one of size 1 is broadcast, and gets none
        labelled.append((value, [label if size > 1 else None for size, label in axes]))
    yield _Link(labelled)


def _labels(name: str, params: Any, shapes: list[tuple[int, ...]]) -> list[_Labels]:
    """The labels of an operation's inputs, and then of its outputs."""
    ranks = list(map(len, shapes))
    if name == "dot_general":
        return _of_dot(params["dimension_numbers"], ranks)
    if name == "conv_general_dilated":
        spatial = range(ranks[0] - 2)
        roles = (
            ["batch", "in", *spatial],
            ["out", "in", *[None] * len(spatial)],
            ["batch", "out", *spatial],
        )
        orders = params["dimension_numbers"]
        return [
            [each[order.index(axis)] for axis in range(len(order))]
            for each, order in zip(roles, orders, strict=True)
        ]
    if name == "broadcast_in_dim":
        return [params["broadcast_dimensions"], range(ranks[-1])]
    if name == "transpose":
        return [range(ranks[0]), params["permutation"]]
    if name in ("reshape", "squeeze"):  # axes match if the sizes before them have one product
        return [[math.prod(shape[:axis]) for axis in range(len(shape))] for shape in shapes]
    if name.startswith(("reduce_", "argm")) and "axes" in params:
        return [range(ranks[0]), [axis for axis in range(ranks[0]) if axis not in params["axes"]]]
    keeps_axes = len(set(ranks) - {0}) == 1 and not name.startswith(("gather", "scatter"))
    if keeps_axes or name in (READ_STEP, WRITE_STEP):
        return [range(-rank, 0) for rank in ranks]
    # For any other operation, take axes of one size to match, in order.
    return [
        [(size, shape[:axis].count(size)) for axis, size in enumerate(shape)] for shape in shapes
    ]


def _of_dot(numbers: jax.lax.DotDimensionNumbers, ranks: list[int]) -> list[_Labels]:
    contracted, batch = numbers
    operands, result = [], [("batch", number) for number in range(len(batch[0]))]
    for side in (0, 1):
        labels = {axis: ("batch", number) for number, axis in enumerate(batch[side])}
        labels |= {axis: ("summed", number) for number, axis in enumerate(contracted[side])}
        free = {axis: (f"free {side}", axis) for axis in range(ranks[side]) if axis not in labels}
        operands.append([(labels | free)[axis] for axis in range(ranks[side])])
        result += free.values()
    return [*operands, result]
