"""How PyTorch orders the axes of each kind of weight. Any leading axes of a stack stay first."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray

Convert = Callable[[HostArray], HostArray]


class Layout(NamedTuple):
    read: Convert  # from PyTorch's to ours
    write: Convert
    outputs: int | None  # our axis of the output features, if there is one


def unchanged(array: HostArray) -> HostArray:
    return array


SAME = Layout(unchanged, unchanged, 0)


def kept(layout: Layout) -> Layout:
    """For an entry that is in our layout already."""
    return SAME._replace(outputs=layout.outputs)


def matrix(stacked: int) -> Layout:
    """PyTorch's is `(out, in)`."""
    return _outputs_first(0, stacked)


def kernel(layer: nn.Linear | nn.Conv | nn.ConvTranspose, stacked: int) -> Layout:
    """PyTorch's is `(out, in / groups, *window)`; if transposed, `(in, out / groups, *window)`."""
    rank = len(getattr(layer, "kernel_size", ()))
    plain = _outputs_first(rank, stacked)
    if not isinstance(layer, nn.ConvTranspose):
        return plain
    if layer.transpose_kernel:
        return plain._replace(outputs=-2)

    def read(weight: HostArray) -> HostArray:
        fits = weight.ndim == stacked + 2 + rank and weight.shape[stacked] % layer._groups() == 0
        return _transposed(plain.read(weight), rank, layer._groups()) if fits else weight

    return Layout(read, lambda ours: plain.write(_transposed(ours, rank, layer._groups())), -1)


def _outputs_first(rank: int, stacked: int) -> Layout:
    theirs, ours = (stacked, stacked + 1), (-1, -2)

    def read(weight: HostArray) -> HostArray:
        # `load` reports an entry of another rank, with the other faults.
        return np.moveaxis(weight, theirs, ours) if weight.ndim == stacked + 2 + rank else weight

    return Layout(read, lambda array: np.moveaxis(array, ours, theirs), -1)


def _transposed(array: HostArray, rank: int, groups: int) -> HostArray:
    """The window flipped, and in each group the input and output channels swapped."""
    *rest, rows, columns = array.shape
    by_group = np.flip(array, tuple(range(-rank - 2, -2))).reshape(*rest, rows, groups, -1)
    return by_group.swapaxes(-1, -3).reshape(*rest, columns // groups, groups * rows)
