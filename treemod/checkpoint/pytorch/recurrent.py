"""The entries of recurrent layers, several of which PyTorch keeps in one module."""

import collections
import re
from collections.abc import Iterator, Mapping

import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray
from treemod.checkpoint.pytorch import layouts
from treemod.checkpoint.pytorch.entry import Entry, entry
from treemod.checkpoint.pytorch.places import Place
from treemod.checkpoint.renaming import Term
from treemod.core.kinds import Parameter, is_kind
from treemod.core.paths import Role, Site, join, lineage


class HiddenTerm(Term):
    """The path of a bias, as `bias_hh` adds to it."""


def recurrent_entries(places: Mapping[str, Place]) -> dict[str, list[Entry]]:
    """By the path of the leaf that each is written for.

    `rnn.weight_ih_l1_reverse` is of the second reversed layer at or beneath `rnn`.
    """
    layers = [
        p for p in places.values() if isinstance(p.site.value, nn.GRU | nn.LSTM) and not p.stacked
    ]
    modules = _modules(layers, places) if layers else {}
    counts = collections.Counter[tuple[str, bool]]()
    entries = collections.defaultdict(list)
    for layer in layers:
        reverse, endings = layer.site.value.reverse, {}
        for root in {root for name in layer.names for root in lineage(name)}:
            endings[root] = f"_l{counts[root, reverse]}{'_reverse' if reverse else ''}"
            counts[root, reverse] += 1
        first = modules[layer.path]
        cells = [(name, "") for name in layer.names]
        for each in _gate_entries(
            layer, [(first, endings[first]), *endings.items(), *cells], places
        ):
            entries[each.place.path].append(each)
    return entries


def _gate_entries(
    layer: Place, spellings: list[tuple[str, str]], places: Mapping[str, Place]
) -> Iterator[Entry]:
    def named(name: str) -> list[str]:
        return [join(root, name + ending) for root, ending in spellings]

    kernel, recurrent_kernel, bias, recurrent_bias = (
        places.get(join(layer.path, field))
        for field in ("kernel", "recurrent_kernel", "bias", "recurrent_bias")
    )
    if kernel is None or recurrent_kernel is None:  # a subclass with weights of its own
        return
    yield entry(kernel, named("weight_ih"), layouts.matrix(0))
    yield entry(recurrent_kernel, named("weight_hh"), layouts.matrix(0))
    yield entry(kernel, named("weight_hr"))._replace(
        write=None,
        unreadable=f"it is the projection of PyTorch's `proj_size`, which {kernel.described()} "
        "does not have. Write that layer as a module of your own, with `tm.scan`.",
    )
    if bias is None:
        return
    yield entry(bias, named("bias_ih"))._replace(reads={Term(bias.path): layouts.unchanged})
    if recurrent_bias is None:
        yield entry(bias, named("bias_hh"))._replace(
            reads={HiddenTerm(bias.path): layouts.unchanged},
            write=lambda at: np.zeros_like(at(bias.path)),
        )
        return
    # A GRU multiplies the last third of `bias_hh` by its reset gate, so that is not in the sum.
    start = 2 * layer.site.value.features_out

    def summed(hidden: HostArray) -> HostArray:
        return np.where(np.arange(hidden.size).reshape(hidden.shape) < start, hidden, hidden * 0)

    yield entry(recurrent_bias, named("bias_hh"))._replace(
        reads={HiddenTerm(bias.path): summed, recurrent_bias.path: lambda b: b.ravel()[start:]},
        write=lambda at: np.pad(at(recurrent_bias.path), (start, 0)),
    )


def _modules(layers: list[Place], places: Mapping[str, Place]) -> dict[str, str]:
    """For each layer's path, the name of the PyTorch module that it is written as part of."""
    members = collections.defaultdict(list)
    for layer in layers:
        for root in lineage(layer.names[0]):
            members[root].append(layer)
    own = {layer.names[0] for layer in layers}
    mixed = {  # the paths that hold other weights too
        root
        for place in places.values()
        if is_kind(place.site.kind, Parameter) and place.site.role is not Role.BRANCH
        if not place.stacked and own.isdisjoint(roots := lineage(place.names[0]))
        for root in roots
    }
    whole = own | {r for r, each in members.items() if r not in mixed and _are_one_module(each)}
    return {
        layer.path: max(
            (root for root in lineage(layer.names[0]) if root in whole),
            key=lambda root: len(members[root]),
        )
        for layer in layers
    }


def _are_one_module(layers: list[Place]) -> bool:
    """Whether they are alike and numbered, and each level is as wide as the next one takes."""
    forward = [layer for layer in layers if not layer.site.value.reverse]
    backward = [layer for layer in layers if layer.site.value.reverse]
    if not forward or len(backward) not in (0, len(forward)):
        return False
    owners = [(a.site.owner, b.site.owner) for a, b in zip(forward, backward, strict=False)]
    if any(a and a is b and isinstance(a.value, nn.Sequential) for a, b in owners):
        return False  # the two directions run in turn
    first = forward[0].site.value
    directions = [forward, backward] if backward else [forward]
    widths = [first.features_in, *[first.features_out * len(directions)] * (len(forward) - 1)]
    return (
        len({(type(p.site.value), p.site.value.features_out) for p in layers}) == 1
        and len({re.sub(r"\b\d+\b", "0", p.names[0]) for p in forward}) == 1
        and len({_members(p) for p in layers}) == 1
        and all([p.site.value.features_in for p in each] == widths for each in directions)
    )


def _members(layer: Place) -> tuple[int, ...]:
    """Its position in each `Stack`, whose members run side by side and not in turn."""
    above: dict[str, Site] = {}
    site = layer.site
    while site.parent is not None:
        above[site.path], site = site.parent, site.parent
    copies = zip(layer.site.stacks, layer.position, strict=True)
    return tuple(i for stack, i in copies if isinstance(above[stack.path].value, nn.Stack))
