"""List the entries that PyTorch has for each of our layers. `entries_of` is the place to start."""

import collections
import re
from collections.abc import Iterator, Mapping

import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray
from treemod.checkpoint.matching import Term
from treemod.core.kinds import Parameter, is_kind
from treemod.core.paths import Role, Site, join, lineage, walk
from treemod.core.storage import is_module
from treemod.core.wording import brief
from treemod.edit.selectors import Selector, select
from treemod.nn.wrapper import unwrapped
from treemod.tools.pytorch.entries import (
    SAME_LAYOUT,
    FetchArray,
    TorchEntry,
    TorchPlace,
    kernel_layout,
    make_entry,
    matrix_layout,
    refuse_writing,
    unchanged,
    without_reordering,
)
from treemod.tools.pytorch.parametrized import rewrite_parametrized

KERNEL_LAYERS = (nn.Linear, nn.Conv, nn.ConvTranspose)
PEFT_PREFIX = "base_model.model."  # a `PeftModel` puts this before every name

# Attention. Each name in `torch.nn.MultiheadAttention` holds these entries of our `Linear`s.
PROJECTIONS = ("query", "key", "value")

_WEIGHTS = {"in_proj_weight": ("query.weight", "key.weight", "value.weight")}
_WEIGHTS_APART = {f"{name[0]}_proj_weight": (f"{name}.weight",) for name in PROJECTIONS}
_OUT = {"out_proj.weight": ("out.weight",)}
_BIASES = {"in_proj_bias": ("query.bias", "key.bias", "value.bias"), "out_proj.bias": ("out.bias",)}

ATTENTION_PARTS = _WEIGHTS | _WEIGHTS_APART | _OUT | _BIASES


def attention_names(layer: nn.MultiHeadAttention, owners: Mapping[str, object]) -> dict[str, str]:
    """What `torch.nn.MultiheadAttention` calls each entry, or nothing if it could not hold them.

    `owners` has the layer of each entry beneath `layer`, by a name such as "query.weight".
    """
    is_plain = not layer.rotary and layer.scale is None
    if not is_plain or layer.num_kv_heads != layer.num_heads:
        return {}
    query, key, value, out = (
        child.features_in if isinstance(child := owners.get(f"{name}.weight"), nn.Linear) else None
        for name in (*PROJECTIONS, "out")
    )
    weights = (_WEIGHTS if query == key == value else _WEIGHTS_APART) | _OUT
    for parts in (weights, weights | _BIASES):
        theirs = {part: name for name, each in parts.items() for part in each}
        if theirs.keys() == owners.keys() and query == out == layer.features_out:
            return theirs
    return {}


# Recurrent layers. One PyTorch module, such as `nn.LSTM(num_layers=2)`, may hold several of ours.


class HiddenTerm(Term):
    """The `Term` for `bias_hh`. Its type tells it from the one for `bias_ih`, at the same path."""


def recurrent_entries(places: Mapping[str, TorchPlace]) -> dict[str, list[TorchEntry]]:
    """The entries of every GRU and LSTM, by the path of the leaf that each is written for.

    `rnn.weight_ih_l1_reverse` belongs to the second reversed layer at or beneath `rnn`.
    """
    layers = [
        p
        for p in places.values()
        if isinstance(p.site.value, nn.GRU | nn.LSTM) and not p.stack_axes
    ]
    modules = _group_into_modules(layers, places) if layers else {}
    counts = collections.Counter[tuple[str, bool]]()
    entries = collections.defaultdict(list)
    for layer in layers:
        # A file may count this layer within any module above it, or hold it as a cell.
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
    layer: TorchPlace, spellings: list[tuple[str, str]], places: Mapping[str, TorchPlace]
) -> Iterator[TorchEntry]:
    """The entries of one layer. Each spelling is a module's name and an ending, such as `_l0`."""

    def names_for(name: str) -> list[str]:
        return [join(root, name + ending) for root, ending in spellings]

    kernel, recurrent_kernel, bias, recurrent_bias = (
        places.get(join(layer.path, field))
        for field in ("kernel", "recurrent_kernel", "bias", "recurrent_bias")
    )
    if kernel is None or recurrent_kernel is None:  # a subclass with weights of its own
        return
    yield make_entry(kernel, names_for("weight_ih"), matrix_layout(0))
    yield make_entry(recurrent_kernel, names_for("weight_hh"), matrix_layout(0))
    yield make_entry(kernel, names_for("weight_hr"))._replace(
        write=None,
        read_error="it is the projection of PyTorch's `proj_size`, which "
        f"{kernel.describe_layer()} does not have. Write that layer as a module of your own, with "
        "`tm.scan`.",
    )
    if bias is None:
        return
    yield make_entry(bias, names_for("bias_ih"))._replace(reads={Term(bias.path): unchanged})
    if recurrent_bias is None:
        yield make_entry(bias, names_for("bias_hh"))._replace(
            reads={HiddenTerm(bias.path): unchanged},
            write=lambda fetch: np.zeros_like(fetch(bias.path)),
        )
        return
    # A GRU multiplies the last third of `bias_hh` by its reset gate, so that is not in the sum.
    start = 2 * layer.site.value.features_out

    def summed(hidden: HostArray) -> HostArray:
        return np.where(np.arange(hidden.size).reshape(hidden.shape) < start, hidden, hidden * 0)

    yield make_entry(recurrent_bias, names_for("bias_hh"))._replace(
        reads={HiddenTerm(bias.path): summed, recurrent_bias.path: lambda b: b.ravel()[start:]},
        write=lambda fetch: np.pad(fetch(recurrent_bias.path), (start, 0)),
    )


def _group_into_modules(
    layers: list[TorchPlace], places: Mapping[str, TorchPlace]
) -> dict[str, str]:
    """For each layer's path, the name of the PyTorch module that it is written as part of."""
    members = collections.defaultdict(list)
    for layer in layers:
        for root in lineage(layer.names[0]):
            members[root].append(layer)
    own = {layer.names[0] for layer in layers}
    mixed = {  # the names that also have parameters of other layers beneath them
        root
        for place in places.values()
        if is_kind(place.site.kind, Parameter) and place.site.role is not Role.BRANCH
        if not place.stack_axes and own.isdisjoint(roots := lineage(place.names[0]))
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


def _are_one_module(layers: list[TorchPlace]) -> bool:
    """Whether one PyTorch module could hold these layers.

    They must be of one type and width, have paths that differ only in their numbers, and each take
    as many features as the one before gives.
    """
    forward = [layer for layer in layers if not layer.site.value.reverse]
    backward = [layer for layer in layers if layer.site.value.reverse]
    if not forward or len(backward) not in (0, len(forward)):
        return False
    owners = [(a.site.owner, b.site.owner) for a, b in zip(forward, backward, strict=False)]
    if any(a and a is b and isinstance(a.value, nn.Sequential) for a, b in owners):
        return False  # one direction feeds the other, so they are not a bidirectional pair
    first = forward[0].site.value
    directions = [forward, backward] if backward else [forward]
    widths = [first.features_in, *[first.features_out * len(directions)] * (len(forward) - 1)]
    return (
        len({(type(p.site.value), p.site.value.features_out) for p in layers}) == 1
        and len({re.sub(r"\b\d+\b", "0", p.names[0]) for p in forward}) == 1
        and len({_stack_indices(p) for p in layers}) == 1
        and all([p.site.value.features_in for p in each] == widths for each in directions)
    )


def _stack_indices(layer: TorchPlace) -> tuple[int, ...]:
    """A layer's index in each `Stack`. Its members run side by side, so are not one module."""
    above: dict[str, Site] = {}
    site = layer.site
    while site.parent is not None:
        above[site.path], site = site.parent, site.parent
    copies = zip(layer.site.stacks, layer.position, strict=True)
    return tuple(i for stack, i in copies if isinstance(above[stack.path].value, nn.Stack))


# The entries of a whole model.


def walk_model(
    model: object, keep_layout: "Selector | None", caller: str
) -> tuple[list[Site], set[Site]]:
    """Return the model's sites, and the set of those that `keep_layout` selects."""
    sites = walk(model)
    if not any(is_module(site.value) for site in sites):
        raise TypeError(f"`{caller}` takes the treemod model, not {brief(model)}.")
    return sites, set() if keep_layout is None else select([keep_layout], sites)


def entries_of(
    places: Mapping[str, TorchPlace], kept: set[Site], peft_model: bool
) -> list[TorchEntry]:
    """List PyTorch's entries for a model. `kept` has the sites that stay in our layout.

    With `peft_model`, adapters are named as in a `PeftModel`, and not as in an adapter's file.
    """
    recurrent, entries = recurrent_entries(places), []
    for path, place in places.items():
        if place.site.role not in (Role.MODULE, Role.BRANCH):
            entries += recurrent.get(path) or _leaf_entries(place, places, kept, peft_model)
    return rewrite_parametrized(entries, places)


def _leaf_entries(
    place: TorchPlace, places: Mapping[str, TorchPlace], kept: set[Site], peft_model: bool
) -> Iterator[TorchEntry]:
    """The entries for one leaf, by the type of its layer and the name of its field."""
    match layer := place.layer, place.site.local_path:
        case nn.Linear() | nn.Conv() | nn.ConvTranspose(), "kernel" | "kernel_multiplier" as name:
            layout = kernel_layout(layer, place.stack_axes)
            if place.site in kept:
                layout = without_reordering(layout)
            if name == "kernel_multiplier":
                yield make_entry(place, place.names_for("mask"), layout)._replace(write=None)
            else:
                weight = make_entry(place, place.names_for("weight"), layout)
                is_masked = place.sibling_path("kernel_multiplier") in places
                yield _with_mask_applied(weight) if is_masked else weight
        case nn.Embed(), "embedding":
            yield make_entry(place, place.names_for("weight"))
        case nn.LayerNorm() | nn.RMSNorm(), "scale" | "bias" as name if _has_several_axes(layer):
            why = (
                "PyTorch's weights have all the `feature_axes`, and this layer knows only their "
                "product. Have `rename` give None for them, and reshape its own."
            )
            names = place.names_for("weight" if name == "scale" else name)
            yield make_entry(place, names)._replace(write=refuse_writing(place, why))
        case nn.BatchNorm() | nn.LayerNorm() | nn.RMSNorm() | nn.GroupNorm(), "scale":
            yield make_entry(place, place.names_for("weight"))
        case nn.BatchNorm(), "mean":
            yield make_entry(place, place.names_for("running_mean"))
        case nn.BatchNorm(), "var":
            yield make_entry(place, place.names_for("running_var"))
            count = make_entry(place, place.names_for("num_batches_tracked"))
            yield count._replace(reads={}, write=lambda _: np.zeros((), np.int64))
        case nn.LoRA(), "lora_a" | "lora_b" as name:
            plain, letter = unwrapped(layer.base), name[-1].upper()
            form = "lora_embedding_{}{}" if isinstance(plain, nn.Embed) else "lora_{}{}.weight"
            names = [form.format(letter, ".default")] if peft_model else []
            names.append(form.format(letter, ""))
            layout = matrix_layout(place.stack_axes)
            if isinstance(plain, nn.Conv):
                layout = kernel_layout(plain, place.stack_axes)
            # Selecting a whole `LoRA` keeps only its base's layout, since PEFT stores the adapter
            # in the same way whatever the base is.
            if place.site in kept and place.site.owner not in kept:
                layout = SAME_LAYOUT
            layout = layout._replace(output_axis=None if name == "lora_a" else -1)
            yield make_entry(place, place.names_for(*names), layout)
        case nn.Quantized(), "codes":
            yield make_entry(place, place.names_for("weight"))._replace(
                read_error=f"{place.describe_layer()} holds rounded weights. Load the plain model, "
                "and quantize it afterwards. If it has these already, have `rename` give None."
            )
        case nn.Foreign(), _:
            why = (
                "its weights are in another library's layouts. Leave it out with "
                "`model.filter(tm.not_(tm.nn.Foreign))`, and convert its `state_dict()` yourself."
            )
            yield make_entry(place, place.names)._replace(write=refuse_writing(place, why))
        case _:
            yield make_entry(place, place.names)


def _has_several_axes(norm: nn.LayerNorm | nn.RMSNorm) -> bool:
    return len(norm.feature_axes or ()) > 1


def _with_mask_applied(weight: TorchEntry) -> TorchEntry:
    """PyTorch's convolutions have no mask, so the kernel is written as the layer uses it."""

    def write(fetch: FetchArray) -> HostArray:
        kernel = fetch(weight.place.path)
        mask = fetch(weight.place.sibling_path("kernel_multiplier"))
        return weight.layout.write(kernel * mask.astype(kernel.dtype))

    return weight._replace(write=write)
