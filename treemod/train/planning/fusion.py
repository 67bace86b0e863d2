"""Group operations into kernels as XLA does, to find which arrays are ever in memory.

An elementwise operation is computed inside the kernels that read it, and stores nothing. A cheap
one is computed again in each of them, so its own inputs stay in memory in its place.
"""

import collections
from typing import NamedTuple

from treemod.train.planning.graph import (
    BARRIER,
    READ_STEP,
    REORDER,
    WRITE_STEP,
    Graph,
    Operation,
    Value,
)

# Each gives its input's memory another shape or type, unless that changes its size on a device.
_VIEWS = frozenset(
    """copy device_put layout_constraint name pvary random_unwrap random_wrap relayout reshape
    reshard shard_map sharding_constraint squeeze stage stop_gradient transpose xla_metadata_value
    """.split()  # noqa: SIM905
) | {BARRIER, READ_STEP}
_CHEAP = frozenset(
    """abs add add_any and bitcast_convert_type broadcast_in_dim ceil clamp clz complex concatenate
    conj convert_element_type cos dynamic_slice empty empty2 eq eq_to floor fma fmuladd ge gt imag
    integer_pow iota is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter not
    one_minus_square or polynomial population_count real reduce_precision rev round select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin slice split square stack sub tile
    unstack xor
    """.split()  # noqa: SIM905
) | {REORDER, READ_STEP, WRITE_STEP}
_DEAR = frozenset(
    """acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 gather lgamma log log1p log2
    log2p1 logistic pad pow rem rsqrt sinh sinpi sqrt tan tanh tanpi
    """.split()  # noqa: SIM905
)


class Kernel(NamedTuple):
    operation: Operation  # the last of those in it
    reads: list[Value]
    is_fusion: bool


def fused(graph: Graph) -> tuple[list[Kernel], list[Value]]:
    """A graph's kernels, and for each of its outputs, the array in memory that it is a view of."""
    stored, inlined = _decided(graph)
    bases: dict[Value, Value] = {}  # of views
    sources: dict[Value, dict[Value, None]] = {}  # what a fusion reads to compute an inlined value
    kernels = []
    for operation in graph.operations:
        inputs, outputs, is_fusion = operation.inputs, operation.outputs, _is_fusible(operation)
        reads: dict[Value, None] = {}
        for value in inputs:
            reads |= (
                sources[value]
                if is_fusion and value in sources
                else {bases.get(value, value): None}
            )
        if operation in inlined:
            sources |= dict.fromkeys(outputs, reads)
        if _is_view(operation):
            bases[outputs[0]] = bases.get(inputs[0], inputs[0])
        elif not is_fusion or not stored.isdisjoint(outputs):
            kernels.append(Kernel(operation, list(reads), is_fusion))
    return kernels, [bases.get(value, value) for value in graph.outputs]


def _decided(graph: Graph) -> tuple[set[Value], set[Operation]]:
    """The values that are stored, and the operations that their readers compute. Some are both."""
    stored, inlined, crossing = set(graph.outputs), set[Operation](), _read_across_kernels(graph)
    readers: dict[Value, set[Operation]] = collections.defaultdict(set)  # the fusions that read it
    # What is sliced in several ways would be computed once for each, as in an associative scan.
    shifted = (each for each in graph.operations if each.name in ("slice", "pad"))
    shifts = collections.Counter(each.inputs[0] for each in shifted)
    for operation in reversed(graph.operations):
        outputs = operation.outputs
        if not _is_fusible(operation):
            stored.update(operation.inputs)
            continue
        fusions = {fusion for value in outputs for fusion in readers[value]}
        is_stored = not stored.isdisjoint(outputs)
        is_shared = len(fusions) + is_stored > 1
        if _is_view(operation):
            inlined.add(operation)
            stored.update(operation.inputs if is_stored else ())
        elif (shifts[outputs[0]] > 1 and not _joins_pads(operation)) or (
            is_shared and not _is_repeatable(operation, crossing)
        ):
            stored.update(outputs)
            fusions = {operation}
        else:
            inlined.add(operation)
            fusions |= {operation} if is_stored else set()
        for value in operation.inputs:
            if len(readers[value]) < 2:  # more make no difference
                readers[value] |= fusions
    return stored, inlined


def _is_view(operation: Operation) -> bool:
    return operation.name in _VIEWS and operation.inputs[0].nbytes == operation.outputs[0].nbytes


def _is_fusible(operation: Operation) -> bool:
    name = operation.name
    return name in _CHEAP or name in _DEAR or (name != BARRIER and _is_view(operation))


def _is_repeatable(operation: Operation, crossing: set[Value]) -> bool:
    """Whether computing it again for each reader is cheaper than storing it."""
    size = operation.outputs[0].size
    large = {value for value in operation.inputs if value.size >= size and not _is_spread(value)}
    is_scaling = operation.name == "div" and operation.inputs[1] not in large
    is_cheap = operation.name in _CHEAP or is_scaling
    return is_cheap and (len(large) < 2 or operation.outputs[0] not in crossing)


def _joins_pads(operation: Operation) -> bool:
    """XLA stores the two padded halves that are interleaved, and not their sum."""
    return all(each.made_by is not None and each.made_by.name == "pad" for each in operation.inputs)


def _is_spread(value: Value) -> bool:
    return value.made_by is not None and value.made_by.name in ("broadcast_in_dim", "iota")


def _read_across_kernels(graph: Graph) -> set[Value]:
    """The outputs, and the values that an unfusible operation reads or that outlast one."""
    depths: dict[Value, int] = collections.defaultdict(int)  # unfusible operations on the way here
    found = set(graph.outputs)
    for operation in graph.operations:
        depth = max(map(depths.__getitem__, operation.inputs), default=0)
        depth += not _is_fusible(operation)
        found.update(value for value in operation.inputs if depths[value] < depth)
        depths.update(dict.fromkeys(operation.outputs, depth))
    return found
