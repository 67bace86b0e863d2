"""`from_torch`: the `rename` and `transform` that read PyTorch's entries."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from treemod import nn
from treemod.checkpoint.loading import Transform, check_functions
from treemod.checkpoint.matching import Rename, TorchRename, renamed
from treemod.core.paths import Site
from treemod.edit.selectors import Selector
from treemod.tools.pytorch.entries import (
    SAME,
    Convert,
    TorchEntry,
    entry,
    kept_layout,
    places_of,
    unchanged,
)
from treemod.tools.pytorch.layers import ATTENTION_PARTS, KERNELS, PEFT_PREFIX, entries_of, surveyed

_ADAPTER_NAME = re.compile(r"(?<=\blora_[AB]\.)[^.]+\.(?=weight$)")


class _LoadOptions(TypedDict):
    rename: Rename
    transform: Transform


def from_torch(
    model: Any,
    *,
    rename: Rename | None = None,
    transform: Transform | None = None,
    keep_layout: "Selector | None" = None,
) -> _LoadOptions:
    """The `rename` and `transform` that load PyTorch's weights into `model`.

    Use it as `tm.load(model, source, **tm.from_torch(model))`. By the type of each layer, `weight`
    becomes `kernel`, `scale` or `embedding`, kernels get our order of axes, and a recurrent layer's
    two biases are added. Names may leave out the level that a wrapper such as `Tied` adds, count
    the copies in a `Scan` as in a list, and be those of PEFT.

    Args:
        model: The tree to be loaded. It may be meta or uninitialized.
        rename: Runs first, to match the layers up: `"fc.weight"` to `"head.weight"`. It may give
            None to skip an entry, or a tuple of names to split a fused one among those layers, in
            order, by their output widths.
        transform: Runs first, on a leaf's path and the whole entry in PyTorch's layout.
        keep_layout: Selects the layers whose kernels the file holds in our layout already, as
            with `(in, out)` in Hugging Face's `Conv1D`. PEFT lays out its adapters of those as
            any other, so for an adapter in our layout, select its leaves, `lora_a` and `lora_b`.

    Examples:
        PyTorch stores a dense layer's `weight` as `(out, in)`.

        >>> from safetensors.numpy import save_file
        >>> save_file({"weight": np.float32([[1, 2]]), "bias": np.float32([0])}, "fc.safetensors")
        >>> layer = tm.nn.Linear(1, features_in=2)
        >>> tm.load(layer, "fc.safetensors", **tm.from_torch(layer)).kernel.tolist()
        [[1.0], [2.0]]
    """
    check_functions(rename, transform)
    reader = _Reader(*surveyed(model, keep_layout, "from_torch"), rename, transform)
    return {"rename": TorchRename(reader.rename, reader.relaid), "transform": reader.transform}


class _ArraySource(NamedTuple):
    """How the array for one path is made."""

    convert: Convert = unchanged
    outputs: int | None = 0  # the axis along which a fused entry is cut
    widths: Sequence[int] = ()  # of its parts
    part: int = 0


class _Reader:
    def __init__(
        self, sites: list[Site], kept: set[Site], rename: Rename | None, transform: Transform | None
    ) -> None:
        self.own_rename, self.own_transform = rename, transform
        places = places_of(sites, peft_model=True)
        entries = entries_of(places, kept, peft_model=True)
        self.theirs = {name: each for each in entries for name in each.names}
        self.theirs |= {e.place.path: e for e in entries if e.place.path in e.names}
        found = {e.place.path: e.layout for e in entries if e.layout is not SAME}
        found |= {path: kept_layout(found[path]) for path in found if places[path].site in kept}
        self.ours = {
            name: entry(place, (), found.get(place.path, SAME))
            for place in (each.place for each in entries)
            for name in place.own_names
        }
        self.parts = {
            fused: [fused.removesuffix(name) + part for part in parts]
            for place in places.values()
            if isinstance(place.site.value, nn.MultiHeadAttention)
            for name, parts in ATTENTION_PARTS.items()
            for fused in place.beneath(name)
        }
        kernels = [each for each in self.ours.values() if _is_kernel(each)]
        self.relaid = {path for path in found if found[path].read is not unchanged}
        # By a path and its type, which tells the two terms of a sum apart.
        self.readings: dict[tuple[str, type], _ArraySource] = {
            (each.place.path, str): _ArraySource(each.layout.read) for each in kernels
        }

    def rename(self, name: str) -> tuple[str, ...]:
        names = self._names(name)
        if name.startswith(PEFT_PREFIX) and not all(map(self._find, names)):
            shorter = self._names(name.removeprefix(PEFT_PREFIX))
            names = shorter if all(map(self._find, shorter)) else names
        entries = [self._find(each) for each in names]
        widths = [getattr(each and each.place.layer, "features_out", None) or 1 for each in entries]
        paths: list[str] = []
        for part, (given, found) in enumerate(zip(names, entries, strict=True)):
            if found is None:
                self.readings[given, str] = _ArraySource(widths=widths, part=part)
                paths.append(given)
                continue
            _check_readable(name, found, len(names) > 1)
            for path, convert in found.reads.items():
                reading = _ArraySource(convert, found.layout.outputs, widths, part)
                self.readings[path, type(path)] = reading
                paths.append(path)
        return tuple(paths)

    def _names(self, name: str) -> list[str]:
        given = renamed(self.own_rename, name)
        return [part for each in given for part in self.parts.get(each, [each])]

    def _find(self, name: str) -> TorchEntry | None:
        found = self.theirs.get(name) or self.ours.get(name)
        return found or self.theirs.get(_ADAPTER_NAME.sub("", name))

    def transform(self, path: str, array: Any) -> Any:
        reading = self.readings.get((path, type(path)), _ArraySource())
        if self.own_transform is not None and (array := self.own_transform(path, array)) is None:
            return None  # `load` raises the error for this
        array, axis, widths = reading.convert(np.asarray(array)), reading.outputs, reading.widths
        if len(widths) < 2 or axis is None or array.ndim < max(1, -axis):
            return array
        # Cut in proportion to the widths. If the entry's size is wrong, `load` reports the parts.
        cuts = np.cumsum(widths)[:-1] * array.shape[axis] // sum(widths)
        return np.split(array, cuts, axis)[reading.part]


def _is_kernel(found: TorchEntry) -> bool:
    return found.place.site.field == "kernel" and isinstance(found.place.layer, KERNELS)


def _check_readable(name: str, found: TorchEntry, is_fused: bool) -> None:
    if found.unreadable:
        raise ValueError(f"Cannot load {name!r}: {found.unreadable}")
    if is_fused and found.parametrized:
        raise ValueError(
            f"Cannot split {name!r}: it is a part of a parametrized weight, whose function sees "
            f"all of it. Load it into one layer, in place of {found.place.described()} and the "
            "others."
        )
