"""One entry of a PyTorch `state_dict`: its place in our model, and the order of its axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray
from treemod.core.paths import Site, join, slices_of
from treemod.run.scope import describe

# A model's places as PyTorch counts them: a stack is a list, and a wrapper adds no level.


# What becomes of the level that a wrapper adds to a path. None leaves it out.
_Levels = Mapping[tuple[type, str], str | None]
_SAME_WEIGHTS: _Levels = dict.fromkeys(
    [(nn.Tied, "module"), (nn.Remat, "module"), (nn.LoRA, "base")]
)
_TORCH: _Levels = {**_SAME_WEIGHTS, (nn.Parametrized, "layer"): None}
_PEFT: _Levels = {**_TORCH, (nn.LoRA, "base"): "base_layer"}


class TorchPlace(NamedTuple):
    """A site, or one copy of a site that is in a stack."""

    site: Site
    path: str  # as `load` takes it
    position: tuple[int, ...]  # of the copy
    names: tuple[str, ...]  # the ways to spell the path, with the one to write first
    own_names: tuple[str, ...]  # those that can stand for the leaf as it is stored

    @property
    def stacked(self) -> int:
        """The number of leading axes that stacks give its arrays."""
        return len(self.site.stacks) - len(self.position)

    @property
    def layer(self) -> Any:
        """The nearest module above."""
        return self.site.owner.value if self.site.owner else None

    def beside(self, name: str) -> str:
        """The path of another field of this leaf's layer."""
        return self.path.removesuffix(self.site.local_path) + name

    def named(self, *names: str) -> list[str]:
        """The spellings of this leaf, if its layer had these names for it."""
        return [own.removesuffix(self.site.local_path) + new for own in self.names for new in names]

    def beneath(self, name: str) -> list[str]:
        return [join(own, name) for own in self.names]

    def described(self) -> str:
        """The layer of this leaf, for an error."""
        owner = self.site.owner
        return describe(owner.value, owner.path) if owner else repr(self.path)


def places_of(sites: list[Site], peft_model: bool) -> dict[str, TorchPlace]:
    """By path, in the order that they would have if each stack were a list."""
    order = {site.path: position for position, site in enumerate(sites)}

    def in_list(place: TorchPlace) -> list[int]:
        copies = zip(place.site.stacks, place.position, strict=False)
        return [*(n for stack, i in copies for n in (order[stack.path], i)), order[place.site.path]]

    places = []
    for site in sites:
        for path, position in {site.path: (), **slices_of(site)}.items():
            own = (_spelled(site, path, _SAME_WEIGHTS), path)
            theirs = [_spelled(site, path, levels) for levels in (_PEFT, _TORCH)[not peft_model :]]
            places.append(
                TorchPlace(site, path, position, tuple(dict.fromkeys((*theirs, *own))), own)
            )
    return {place.path: place for place in sorted(places, key=in_list)}


def _spelled(site: Site, path: str, levels: _Levels) -> str:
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


# How PyTorch orders the axes of each kind of weight. Any leading axes of a stack stay first.


Convert = Callable[[HostArray], HostArray]


class TorchLayout(NamedTuple):
    read: Convert  # from PyTorch's to ours
    write: Convert
    outputs: int | None  # our axis of the output features, if there is one


def unchanged(array: HostArray) -> HostArray:
    return array


SAME = TorchLayout(unchanged, unchanged, 0)


def kept_layout(layout: TorchLayout) -> TorchLayout:
    """For an entry that is in our layout already."""
    return SAME._replace(outputs=layout.outputs)


def matrix(stacked: int) -> TorchLayout:
    """PyTorch's is `(out, in)`."""
    return _outputs_first(0, stacked)


def kernel_layout(layer: nn.Linear | nn.Conv | nn.ConvTranspose, stacked: int) -> TorchLayout:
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

    return TorchLayout(read, lambda ours: plain.write(_transposed(ours, rank, layer._groups())), -1)


def _outputs_first(rank: int, stacked: int) -> TorchLayout:
    theirs, ours = (stacked, stacked + 1), (-1, -2)

    def read(weight: HostArray) -> HostArray:
        # `load` reports an entry of another rank, with the other faults.
        return np.moveaxis(weight, theirs, ours) if weight.ndim == stacked + 2 + rank else weight

    return TorchLayout(read, lambda array: np.moveaxis(array, ours, theirs), -1)


def _transposed(array: HostArray, rank: int, groups: int) -> HostArray:
    """The window flipped, and in each group the input and output channels swapped."""
    *rest, rows, columns = array.shape
    by_group = np.flip(array, tuple(range(-rank - 2, -2))).reshape(*rest, rows, groups, -1)
    return by_group.swapaxes(-1, -3).reshape(*rest, columns // groups, groups * rows)


# One entry of a PyTorch `state_dict`, described once for both directions.


Fetch = Callable[[str], HostArray]  # gives the array at a path


class TorchEntry(NamedTuple):
    names: Sequence[str]  # all are read, and the first is written
    place: TorchPlace  # the entry is written if the model has this leaf
    layout: TorchLayout
    reads: Mapping[str, Convert]  # by the path of each leaf that it fills
    write: Callable[[Fetch], HostArray] | None
    unreadable: str = ""  # the error for a file that has it
    parametrized: bool = False


def entry(place: TorchPlace, names: Sequence[str], layout: TorchLayout = SAME) -> TorchEntry:
    """The entry that holds one leaf."""
    path = place.path
    return TorchEntry(names, place, layout, {path: layout.read}, lambda at: layout.write(at(path)))


def unwritable(place: TorchPlace, why: str) -> Callable[[Fetch], NoReturn]:
    """The `write` of an entry that PyTorch cannot hold."""

    def refuse(_: Fetch) -> NoReturn:
        raise ValueError(f"`to_torch` cannot express {place.described()}: {why}")

    return refuse
