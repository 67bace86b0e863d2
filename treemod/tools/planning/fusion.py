"""Rewrite and fuse operations as XLA does, to find which arrays are ever in memory."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from treemod.tools.planning.cudnn import BACKWARD
from treemod.tools.planning.graph import (
    BARRIER,
    READ_STEP,
    REORDER,
    WRITE_STEP,
    Graph,
    Operation,
    Value,
)

# Rewriting: what XLA's CPU compiler does to single operations, where that changes their memory.


def rewrite(graph: Graph) -> None:
    """Add the copies and reshapes that XLA makes, and merge multiplications into sums."""
    for each in graph.and_bodies():
        edit = _Rewriter()
        readers = collections.Counter(value for op in each.operations for value in op.inputs)
        for operation in each.operations:
            for position, order in _reordered_operands(operation):
                edit.put_before(operation, position, REORDER, order)
            for position in _reshaped_operands(operation):
                edit.put_before(operation, position, "reshape")
            if operation.name == "reduce_sum" and readers[operation.inputs[0]] == 1:
                _multiply_in_sum(operation)
            elif operation.name == "scan":
                _store_transposes(operation)
            elif operation.name == BACKWARD:
                # cuDNN sums the queries' gradient in float32. It is as large as the first input.
                operation.scratch = operation.inputs[0].like(np.dtype(np.float32)).nbytes
            edit.operations.append(operation)
        each.operations[:] = edit.operations


def add_cpu_scratch(graph: Graph) -> None:
    """Add the large arrays that only a CPU makes."""
    for operation in graph.all_operations():
        _add_scratch(operation)


def widen(graph: Graph) -> bool:
    """Make narrow floats float32, as a CPU does, and say whether there were any."""
    wide = {value: value.like() for value in filter(_is_narrow_float, graph.inputs)}
    casts = []
    for operation in graph.all_operations():
        for position, value in enumerate(operation.inputs):
            if value in wide:
                operation.inputs[position] = wide[value]
                if wide[value].made_by is None:
                    name = "convert_element_type"
                    casts.append(Operation(name, [value], [wide[value]], operation.origin))
    graph.operations[:0] = casts
    narrow = [v for each in graph.all_operations() for v in each.outputs if _is_narrow_float(v)]
    for value in narrow:
        value.dtype = np.dtype(np.float32)
    return bool(narrow)


def _is_narrow_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < 4


class _Rewriter:
    """A graph's operations so far. Those that need the same form of an array share it."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self._made: dict[Hashable, Value] = {}

    def put_before(
        self, operation: Operation, position: int, name: str, order: tuple[int, ...] = ()
    ) -> None:
        """Pass one of an operation's inputs through a new operation."""
        value = operation.inputs[position]
        if (key := (value, name, order)) not in self._made:
            self._made[key] = value.like()
            self.operations.append(Operation(name, [value], [self._made[key]], operation.origin))
        operation.inputs[position] = self._made[key]


def _reshaped_operands(operation: Operation) -> list[int]:
    """The operands that a product reshapes to matrices.

    A reshape can be fused, so what makes such an operand may be computed again for another reader.
    """
    if operation.name != "dot_general":
        return []
    _, (batch, _) = operation.params["dimension_numbers"]
    return [at for at, value in enumerate(operation.inputs) if len(value.shape) > len(batch) + 2]


def _reordered_operands(operation: Operation) -> list[tuple[int, tuple[int, ...]]]:
    """The operands that a product copies, each with the order that it needs their axes in.

    So the gradient of a convolution's kernel copies both, and attention copies its weights.
    """
    if operation.name == "conv_general_dilated":
        image, kernel, _ = operation.params["dimension_numbers"]
        orders = (image[0], *image[2:], image[1]), (*kernel[2:], kernel[1], kernel[0])
    elif operation.name == "dot_general":
        summed, batch = operation.params["dimension_numbers"]
        left, right = (
            [axis for axis in range(len(value.shape)) if axis not in (*summed[side], *batch[side])]
            for side, value in enumerate(operation.inputs)
        )
        orders = (*batch[0], *left, *summed[0]), (*batch[1], *summed[1], *right)
    else:
        return []
    found = []
    for position, (value, order) in enumerate(zip(operation.inputs, orders, strict=True)):
        long = [axis for axis in order if value.shape[axis] > 1]
        if len(long) > 2 and long != sorted(long):  # a matrix can be read either way
            found.append((position, order))
    return found


def _store_transposes(scan: Operation) -> None:
    """Make a copy of each transpose that moves another axis first for a scan to step along."""
    for value in scan.inputs:
        if (made := value.made_by) and made.name == "transpose" and made.params["permutation"][0]:
            made.name = REORDER


def _multiply_in_sum(operation: Operation) -> None:
    """Let a sum read the factors of a product that nothing else reads.

    XLA multiplies as it sums, so the product is never stored. It fuses nothing further back.
    """
    product = operation.inputs[0].made_by
    if product is not None and product.name in ("mul", "square", "integer_pow"):
        operation.inputs = list(map(_before_broadcast, product.inputs))


def _add_scratch(operation: Operation) -> None:
    if operation.name == "random_bits":
        # Threefry makes two words for each element, and whatever reads them combines them.
        operation.outputs[0].dtype = np.dtype(np.uint64)
    elif operation.name == "select_and_scatter_add":
        # The gradient of max pooling finds each maximum's place, with an index for each axis.
        pooled, image = operation.inputs
        rank = len(image.shape)
        indices, places = (value.like(np.dtype(np.int32)) for value in (image, pooled))
        # The result is made after the indices have gone, so it stands for one of them.
        operation.scratch = (rank - 1) * indices.nbytes + rank * places.nbytes + pooled.nbytes


def _before_broadcast(value: Value) -> Value:
    maker = value.made_by
    return maker.inputs[0] if maker is not None and maker.name == "broadcast_in_dim" else value


# Fusing: group operations into kernels, each of which XLA runs as one.
#
# An elementwise operation is computed inside the kernels that read it, and stores nothing. A cheap
# one is computed again in each of them, so its own inputs stay in memory in its place.


# Each gives its input's memory another shape or type, unless that changes its size on a device.
_VIEWS = frozenset(
    """copy device_put layout_constraint name pvary random_unwrap random_wrap relayout reshape
    reshard shard_map sharding_constraint squeeze stage stop_gradient transpose xla_metadata_value
    """.split()  # noqa: SIM905
) | {BARRIER, READ_STEP}
# These are fused, and XLA will compute one again for each kernel that reads it.
_CHEAP = frozenset(
    """abs add add_any and bitcast_convert_type broadcast_in_dim ceil clamp clz complex concatenate
    conj convert_element_type cos dynamic_slice empty empty2 eq eq_to floor fma fmuladd ge gt imag
    integer_pow iota is_finite le le_to lt lt_to max min mul mulhi ne neg nextafter not
    one_minus_square or polynomial population_count real reduce_precision rev round select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin slice split square stack sub tile
    unstack xor
    """.split()  # noqa: SIM905
) | {REORDER, READ_STEP, WRITE_STEP}
# These are fused too, but the result is stored if several kernels read it.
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


def fuse(graph: Graph) -> tuple[list[Kernel], list[Value]]:
    """Return a graph's kernels, and the array in memory behind each of its outputs."""
    stored, inlined = _choose_stored(graph)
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


def _choose_stored(graph: Graph) -> tuple[set[Value], set[Operation]]:
    """Choose the values that are stored, and the operations computed inside their readers.

    An operation can be computed inside one reader and have its value stored for another.
    """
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
            is_shared and not _is_repeatable(operation, crossing, is_stored)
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


def _is_repeatable(operation: Operation, crossing: set[Value], is_stored: bool) -> bool:
    """Whether computing it again for each reader is cheaper than storing it."""
    size = operation.outputs[0].size
    large = {value for value in operation.inputs if value.size >= size and not _is_broadcast(value)}
    is_scaling = operation.name == "div" and operation.inputs[1] not in large and not is_stored
    is_cheap = operation.name in _CHEAP or is_scaling
    return is_cheap and (len(large) < 2 or operation.outputs[0] not in crossing)


def _joins_pads(operation: Operation) -> bool:
    """Whether this interleaves two padded halves. XLA stores those, and not their sum."""
    return all(each.made_by is not None and each.made_by.name == "pad" for each in operation.inputs)


def _is_broadcast(value: Value) -> bool:
    return value.made_by is not None and value.made_by.name in ("broadcast_in_dim", "iota")


def _read_across_kernels(graph: Graph) -> set[Value]:
    """Find the outputs, and the values that an unfusible operation reads or that outlast one."""
    depths: dict[Value, int] = collections.defaultdict(int)  # unfusible operations on the way here
    found = set(graph.outputs)
    for operation in graph.operations:
        depth = max(map(depths.__getitem__, operation.inputs), default=0)
        depth += not _is_fusible(operation)
        found.update(value for value in operation.inputs if depths[value] < depth)
        depths.update(dict.fromkeys(operation.outputs, depth))
    return found
