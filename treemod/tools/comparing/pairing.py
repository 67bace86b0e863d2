"""Find each call's partner in the other model, by name."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from treemod.checkpoint.matching import Rename, apply_rename
from treemod.core.paths import join, lineage
from treemod.tools.comparing.calls import ComparedCall, ComparedLayer, Recording
from treemod.tools.pytorch.layers import PEFT_PREFIX

Positions = dict[ComparedLayer, list[int]]  # where each layer's calls are in a recording


class Pair(NamedTuple):
    ours: int
    theirs: int
    columns: slice | None = None  # our layer's share of a fused one's output


class Pairing:
    """Pairs the calls of two recordings, and lists the layers that found no partner.

    `is_sparse` says that, in both models, fewer than half of the innermost layers have a partner.
    """

    def __init__(self, ours: Recording, theirs: Recording, rename: Rename | None) -> None:
        self._our_calls, self._their_calls = ours.calls, theirs.calls
        self._mine, others = _positions(ours.calls), _positions(theirs.calls)
        inner_first = _outermost_first(self._mine)[::-1]
        self._named = {name: layer for layer in inner_first for name in layer.names if name}
        self._renamer = _Renamer(rename, others)
        self._paired = {ours.calls[-1].layer}
        self.uneven: list[tuple[str, int, int]] = []  # a path, and how often each model called it
        pairs = [Pair(len(ours.calls) - 1, len(theirs.calls) - 1)]
        paired = {theirs.calls[-1].layer}
        for layer in _outermost_first(others):
            if found := self._pairs(layer, others[layer]):
                pairs += found
                paired.add(layer)
        self.pairs = sorted(pairs, key=lambda pair: pair.ours)
        self.ours_alone = [*_alone(self._mine, self._paired), *ours.hidden]
        self.theirs_alone = [*_alone(others, paired), *theirs.hidden]
        shares = _share(self._paired, self.ours_alone), _share(paired, self.theirs_alone)
        # One model may do in a single layer what the other does in several.
        self.is_sparse = max(shares) < 0.5

    def _pairs(self, layer: ComparedLayer, positions: list[int]) -> list[Pair]:
        """Pair the calls of one of their layers, under the first name for it that works."""
        for names in self._renamer.answers(layer):
            found = dict.fromkeys(self._named[name] for name in names if name in self._named)
            if not (targets := [target for target in found if target not in self._paired]):
                continue
            if len(layer.names) == 1 and len(names) > 1:
                pairs = self._fused(targets, positions)
            else:  # PyTorch may hold one module under several names
                mine = sorted(at for target in targets for at in self._mine[target])
                if len(mine) != len(positions):
                    self.uneven.append((targets[0].path, len(mine), len(positions)))
                    return []
                pairs = list(map(Pair, mine, positions))
            pairs = [pair for pair in pairs if self._has_arrays(pair)]
            if pairs:
                self._paired.update(targets)
                return pairs
        return []

    def _has_arrays(self, pair: Pair) -> bool:
        return bool(self._our_calls[pair.ours].outputs and self._their_calls[pair.theirs].outputs)

    def _fused(self, targets: list[ComparedLayer], positions: list[int]) -> list[Pair]:
        """Pair a fused layer of theirs with several of ours, which each get a slice of it."""
        widths = [_width(self._our_calls[self._mine[target][0]]) for target in targets]
        if sum(widths) != _width(self._their_calls[positions[0]]):
            return []
        return [
            Pair(ours, theirs, slice(end - width, end))
            for target, width, end in zip(targets, widths, np.cumsum(widths), strict=True)
            if len(self._mine[target]) == len(positions)
            for ours, theirs in zip(self._mine[target], positions, strict=True)
        ]


class _Renamer:
    """Renames layers by the user's `rename`, which may be for weights' names or for modules'."""

    def __init__(self, rename: Rename | None, layers: Iterable[ComparedLayer]) -> None:
        self._rename, self._parents = rename, _parents(layer.path for layer in layers)
        self._errors: list[Exception] = []
        self._knows_modules = any(self._ask(layer.path) for layer in layers)
        names = [join(each.path, entry) for each in layers for entry in ("", *each.entries)]
        names += [name.removeprefix(PEFT_PREFIX) for name in names]
        if names and all(self._ask(name) is None for name in names):
            raise self._errors[0]

    def answers(self, layer: ComparedLayer) -> Iterator[tuple[str, ...]]:
        """What the layer may be called in our model, the likeliest first."""
        yield from self._answers(layer, layer.names)
        if layer.path.startswith(PEFT_PREFIX):
            yield from self._answers(layer, tuple(n.removeprefix(PEFT_PREFIX) for n in layer.names))

    def _answers(self, layer: ComparedLayer, names: tuple[str, ...]) -> list[tuple[str, ...]]:
        if self._knows_modules and self._ask(names[0]) == ():
            return []
        # A weight of a module with children may have become a layer of its own.
        entries = () if layer.path in self._parents else layer.entries
        by_entry = {self._ask_all(names, entry) for entry in entries} - {()}
        answers = [*by_entry] if len(by_entry) == 1 else []
        answers += self._ask_all(names, "weight"), self._ask_all(names, "")
        if len(by_entry) > 1:  # its weights went to several layers, and none has them all
            answers = [answer for answer in answers if answer not in by_entry]
        # A function leaves unchanged the kind of name that it was not written for.
        changed = [answer for answer in answers if answer and answer != names]
        return changed or [answer for answer in answers if answer]

    def _ask_all(self, names: tuple[str, ...], entry: str) -> tuple[str, ...]:
        paths = [path for name in names for path in self._ask(join(name, entry)) or ()]
        return tuple(path.rpartition(".")[0] if entry else path for path in paths)

    def _ask(self, name: str) -> tuple[str, ...] | None:
        """Rename one name. Return None if `rename` raises, as it may on the wrong sort of name."""
        try:
            return apply_rename(self._rename, name)
        except Exception as error:
            self._errors.append(error)
            return None


def _positions(calls: list[ComparedCall]) -> Positions:
    positions = collections.defaultdict(list)
    for position, call in enumerate(calls[:-1]):
        positions[call.layer].append(position)
    return positions


def _outermost_first(layers: Iterable[ComparedLayer]) -> list[ComparedLayer]:
    """Sort layers by depth, to decide between a module and its child that share a name.

    They share one where `rename` or a wrapper leaves a level out of the names.
    """
    return sorted(layers, key=lambda layer: layer.path.count("."))


def _parents(paths: Iterable[str]) -> set[str]:
    return {parent for path in paths for parent in lineage(path)[1:]}


def _alone(layers: Iterable[ComparedLayer], paired: set[ComparedLayer]) -> list[str]:
    """List the layers without a partner. A wrapper's partner counts for what it wraps too."""
    taken = {name for layer in paired for name in layer.names}
    return [layer.path for layer in layers if taken.isdisjoint(layer.names)]


def _share(paired: set[ComparedLayer], alone: list[str]) -> float:
    """Of the layers that have none beneath them, how many have a partner."""
    paths = {*(layer.path for layer in paired), *alone}
    leaves = paths - _parents(paths)
    return len(leaves.difference(alone)) / len(leaves)


def _width(call: ComparedCall) -> int:
    return next((array.shape[-1] for array in call.outputs.values() if array.ndim), 0)
