"""Rewrite a graph's operations as XLA's CPU compiler does, where that changes their memory."""

import collections
from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np

from treemod.train.planning.cudnn import BACKWARD
from treemod.train.planning.graph import REORDER, Graph, Operation, Value


def rewrite(graph: Graph) -> None:
    """Give products their operands in the form that they need, and let sums multiply."""
    for each in graph.and_bodies():
        edit = _Edit()
        readers = collections.Counter(value for op in each.operations for value in op.inputs)
        for operation in each.operations:
            for position, order in _orders(operation):
                edit.put_before(operation, position, REORDER, order)
            for position in _flattened(operation):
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


class _Edit:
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


def _flattened(operation: Operation) -> list[int]:
    """The operands that a product reshapes to matrices.

    A reshape can be fused, so what makes such an operand may be computed again for another reader.
    """
    if operation.name != "dot_general":
        return []
    _, (batch, _) = operation.params["dimension_numbers"]
    return [at for at, value in enumerate(operation.inputs) if len(value.shape) > len(batch) + 2]


def _orders(operation: Operation) -> list[tuple[int, tuple[int, ...]]]:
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
    """A scan steps along the first axis in memory, so moving another one there makes a copy."""
    for value in scan.inputs:
        if (made := value.made_by) and made.name == "transpose" and made.params["permutation"][0]:
            made.name = REORDER


def _multiply_in_sum(operation: Operation) -> None:
    """A sum of products that nothing else reads multiplies as it sums, and fuses no more."""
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
