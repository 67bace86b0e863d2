"""Describe an entry of a PyTorch `state_dict`, for both reading and writing.

A `TorchEntry` has a place, which is where it belongs in our model, and a layout, which is the order
of its axes. In this folder, "ours" is treemod's and "theirs" is PyTorch's.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray
from treemod.core.paths import Site, join, slices_of
from treemod.run.scope import describe

# A wrapper adds a level to the paths beneath it, which PyTorch's names lack. Each of these maps a
# wrapper's class and field to the name that takes that level's place, or to None to leave it out.
_Levels = Mapping[tuple[type, str], str | None]
_PLAIN_WRAPPERS: _Levels = dict.fromkeys(
    [(nn.Tied, "module"), (nn.Remat, "module"), (nn.LoRA, "base"), (nn.Quantized, "layer")]
)
# `Parametrized` is not above, since its layer holds the raw weight and not the one that is used.
_TORCH: _Levels = {**_PLAIN_WRAPPERS, (nn.Parametrized, "layer"): None}
_PEFT: _Levels = {**_TORCH, (nn.LoRA, "base"): "base_layer"}


class TorchPlace(NamedTuple):
    """A site of our model, with the names that PyTorch may have for it.

    PyTorch has a list of layers where we have a stack, so each copy in a stack has a place too.
    """

    site: Site
    path: str  # as `load` takes it
    position: tuple[int, ...]  # the index of the copy; empty for the site as a whole
    names: tuple[str, ...]  # the spellings of the path that are read; the first is written
    own_names: tuple[str, ...]  # the spellings that mean the raw leaf, even in a `Parametrized`

    @property
    def stack_axes(self) -> int:
        """The number of leading axes that stacks add to its arrays. One copy has none."""
        return len(self.site.stacks) - len(self.position)

    @property
    def layer(self) -> Any:
        """The nearest module above."""
        return self.site.owner.value if self.site.owner else None

    def sibling_path(self, name: str) -> str:
        """The path of another field of this leaf's layer."""
        return self.path.removesuffix(self.site.local_path) + name

    def names_for(self, *names: str) -> list[str]:
        """The spellings of this leaf, if its layer had these names for it."""
        return [own.removesuffix(self.site.local_path) + new for own in self.names for new in names]

    def names_beneath(self, name: str) -> list[str]:
        """The spellings of `name`, as a child of this place."""
        return [join(own, name) for own in self.names]

    def describe_layer(self) -> str:
        """The class and path of this leaf's layer, for an error message."""
        owner = self.site.owner
        return describe(owner.value, owner.path) if owner else repr(self.path)


def places_of(sites: list[Site], peft_model: bool) -> dict[str, TorchPlace]:
    """The places of these sites by path, in the order that they would have if stacks were lists.

    With `peft_model`, the base of a `LoRA` is first spelled `base_layer`, as in a `PeftModel`.
    """
    order = {site.path: position for position, site in enumerate(sites)}

    def position_in_list(place: TorchPlace) -> list[int]:
        copies = zip(place.site.stacks, place.position, strict=False)
        return [*(n for stack, i in copies for n in (order[stack.path], i)), order[place.site.path]]

    conventions = (_PEFT, _TORCH) if peft_model else (_TORCH,)
    places = []
    for site in sites:
        for path, position in {site.path: (), **slices_of(site)}.items():
            own = (_respell(site, path, _PLAIN_WRAPPERS), path)
            theirs = [_respell(site, path, levels) for levels in conventions]
            places.append(
                TorchPlace(site, path, position, tuple(dict.fromkeys((*theirs, *own))), own)
            )
    return {place.path: place for place in sorted(places, key=position_in_list)}


def _respell(site: Site, path: str, levels: _Levels) -> str:
    """Spell a path with the levels that wrappers added renamed or left out, as `levels` says."""
    parts = path.split(".")
    while (parent := site.parent) is not None:
        for (cls, key), name in levels.items():
            if site.key == key and isinstance(parent.value, cls):
                depth = site.path.count(".")
                parts[depth : depth + 1] = [name] if name else []
        site = parent
    return ".".join(parts)


def is_within(path: str, root: str) -> bool:
    return not root or f"{path}.".startswith(f"{root}.")


# Layouts. The argument `stack_axes` counts the leading axes that stacks add, which stay first.


ConvertArray = Callable[[HostArray], HostArray]


class TorchLayout(NamedTuple):
    """How to convert one weight between PyTorch's order of axes and ours."""

    read: ConvertArray  # from PyTorch's layout to ours
    write: ConvertArray  # from ours to PyTorch's
    output_axis: int | None  # in our layout. Fused entries are split and joined along it.


def unchanged(array: HostArray) -> HostArray:
    return array


SAME_LAYOUT = TorchLayout(unchanged, unchanged, 0)  # for a weight that both libraries store alike


def without_reordering(layout: TorchLayout) -> TorchLayout:
    """The layout for `keep_layout`: no axis moves, but fused entries split as in `layout`."""
    return SAME_LAYOUT._replace(output_axis=layout.output_axis)


def matrix_layout(stack_axes: int) -> TorchLayout:
    """The layout of a matrix that PyTorch stores as `(out, in)`."""
    return _outputs_first_layout(0, stack_axes)


def kernel_layout(layer: nn.Linear | nn.Conv | nn.ConvTranspose, stack_axes: int) -> TorchLayout:
    """The layout of a layer's kernel.

    PyTorch's is `(out, in / groups, *window)`, or `(in, out / groups, *window)` for a transposed
    convolution.
    """
    rank = len(getattr(layer, "kernel_size", ()))
    plain = _outputs_first_layout(rank, stack_axes)
    if not isinstance(layer, nn.ConvTranspose):
        return plain
    if layer.transpose_kernel:
        return plain._replace(output_axis=-2)

    def read(weight: HostArray) -> HostArray:
        if weight.ndim != stack_axes + 2 + rank or weight.shape[stack_axes] % layer._groups():
            return weight  # `load` reports its shape
        return _flip_and_swap(plain.read(weight), rank, layer._groups())

    def write(kernel: HostArray) -> HostArray:
        return plain.write(_flip_and_swap(kernel, rank, layer._groups()))

    return TorchLayout(read, write, -1)


def _outputs_first_layout(rank: int, stack_axes: int) -> TorchLayout:
    """PyTorch's `(out, in, *window)` against our `(*window, in, out)`, for a window of `rank`."""
    theirs, ours = (stack_axes, stack_axes + 1), (-1, -2)

    def read(weight: HostArray) -> HostArray:
        # An entry of the wrong rank is left as it is, for `load` to report with the others.
        return np.moveaxis(weight, theirs, ours) if weight.ndim == stack_axes + 2 + rank else weight

    return TorchLayout(read, lambda array: np.moveaxis(array, ours, theirs), -1)


def _flip_and_swap(array: HostArray, rank: int, groups: int) -> HostArray:
    """Flip the window, and swap the input and output channels within each group."""
    *rest, rows, columns = array.shape
    by_group = np.flip(array, tuple(range(-rank - 2, -2))).reshape(*rest, rows, groups, -1)
    return by_group.swapaxes(-1, -3).reshape(*rest, columns // groups, groups * rows)


# Entries.


FetchArray = Callable[[str], HostArray]  # gives the array at a path of our model


class TorchEntry(NamedTuple):
    """One entry of a `state_dict`: its names, and how to read it and write it."""

    names: Sequence[str]  # all are read, and the first is written
    place: TorchPlace  # the entry is written if the model has this leaf
    layout: TorchLayout
    reads: Mapping[str, ConvertArray]  # how to make each leaf that it fills, by the leaf's path
    write: Callable[[FetchArray], HostArray] | None  # makes its array; None if it is only read
    read_error: str = ""  # if it cannot be loaded, the reason
    parametrized: bool = False  # whether it is a part of a parametrized weight


def make_entry(
    place: TorchPlace, names: Sequence[str], layout: TorchLayout = SAME_LAYOUT
) -> TorchEntry:
    """Make an entry that holds exactly the leaf at `place`."""
    path = place.path
    return TorchEntry(
        names, place, layout, {path: layout.read}, lambda fetch: layout.write(fetch(path))
    )


def refuse_writing(place: TorchPlace, why: str) -> Callable[[FetchArray], NoReturn]:
    """Make a `write` that raises, for a leaf that PyTorch has no form for."""

    def refuse(_: FetchArray) -> NoReturn:
        raise ValueError(f"`to_torch` cannot express {place.describe_layer()}: {why}")

    return refuse
