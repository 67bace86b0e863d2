"""One entry of a PyTorch `state_dict`, described once for both directions."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from treemod.checkpoint.format import HostArray
from treemod.checkpoint.pytorch.layouts import SAME, Convert, Layout
from treemod.checkpoint.pytorch.places import Place

Fetch = Callable[[str], HostArray]  # gives the array at a path


class Entry(NamedTuple):
    names: Sequence[str]  # all are read, and the first is written
    place: Place  # the entry is written if the model has this leaf
    layout: Layout
    reads: Mapping[str, Convert]  # by the path of each leaf that it fills
    write: Callable[[Fetch], HostArray] | None
    unreadable: str = ""  # the error for a file that has it
    parametrized: bool = False


def entry(place: Place, names: Sequence[str], layout: Layout = SAME) -> Entry:
    """The entry that holds one leaf."""
    path = place.path
    return Entry(names, place, layout, {path: layout.read}, lambda at: layout.write(at(path)))


def unwritable(place: Place, why: str) -> Callable[[Fetch], NoReturn]:
    """The `write` of an entry that PyTorch cannot hold."""

    def refuse(_: Fetch) -> NoReturn:
        raise ValueError(f"`to_torch` cannot express {place.described()}: {why}")

    return refuse
