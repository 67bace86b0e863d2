"""Rewrite a graph's operations as XLA's CPU compiler does, where that changes their memory."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from treemod.train.planning.graph import REORDER, Graph, Operation, Value


def rewrite(graph: Graph) -> None:
    for each in graph.and_bodies():
        operations: list[Operation] = []
        copies: dict[Hashable, Value] = {}
        for operation in each.operations:
            for position, order in _orders(operation):
                value = operation.inputs[position]
                if (value, order) not in copies:
                    copies[value, order] = dataclasses.replace(value, made_by=None)
                    operations.append(
                        Operation(REORDER, [value], [copies[value, order]], operation.origin)
                    )
                operation.inputs[position] = copies[value, order]
            _adjust(operation)
            operations.append(operation)
        each.operations[:] = operations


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


def _adjust(operation: Operation) -> None:
    if operation.name == "reduce_sum":
        product = operation.inputs[0].made_by
        if product is not None and product.name in ("mul", "square", "integer_pow"):
            # It multiplies as it sums, and fuses no more.
            operation.inputs = list(map(_before_broadcast, product.inputs))
    elif operation.name == "random_bits":
        # Threefry makes two words for each element, and whatever reads them combines them.
        operation.outputs[0].dtype = np.dtype(np.uint64)
    elif operation.name == "select_and_scatter_add":
        # The gradient of max pooling finds each maximum's place, with an index for each axis.
        pooled, image = operation.inputs
        rank = len(image.shape)
        indices, places = (
            dataclasses.replace(v, dtype=np.dtype(np.int32)) for v in (image, pooled)
        )
        # The result is made after the indices have gone, so it stands for one of them.
        operation.scratch = (rank - 1) * indices.nbytes + rank * places.nbytes + pooled.nbytes


def _before_broadcast(value: Value) -> Value:
    maker = value.made_by
    return maker.inputs[0] if maker is not None and maker.name == "broadcast_in_dim" else value
