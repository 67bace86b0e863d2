"""`from_torch`: the `rename` and `transform` that read PyTorch's entries."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from treemod import nn
from treemod.checkpoint.loading import Transform, check_functions
from treemod.checkpoint.matching import Rename, TorchRename, apply_rename
from treemod.core.paths import Site
from treemod.edit.selectors import Selector
from treemod.tools.pytorch.entries import (
    SAME_LAYOUT,
    ConvertArray,
    TorchEntry,
    make_entry,
    places_of,
    unchanged,
    without_reordering,
)
from treemod.tools.pytorch.layers import (
    ATTENTION_PARTS,
    KERNEL_LAYERS,
    PEFT_PREFIX,
    entries_of,
    walk_model,
)
from treemod.tracebacks import entry_point

# The name that PEFT gives an adapter, as in `lora_A.default.weight` and `lora_embedding_A.default`.
_ADAPTER_NAME = re.compile(
    r"(?<=\blora_[AB])\.[^.]+(?=\.weight$)|(?<=\blora_embedding_[AB])\.[^.]+$"
)


class _LoadOptions(TypedDict):
    rename: Rename
    transform: Transform


@entry_point
def from_torch(
    model: Any,
    *,
    rename: Rename | None = None,
    transform: Transform | None = None,
    keep_layout: Selector | None = None,
) -> _LoadOptions:
    """The `rename` and `transform` that load PyTorch's weights into `model`.

    Use it as `tm.load(model, source, **tm.from_torch(model))`. By the type of each layer, `weight`
    becomes `kernel`, `scale` or `embedding`, kernels get our order of axes, and a recurrent layer's
    two biases are added. Shapes are never used to guess, so a square matrix cannot load transposed
    by accident. Names may leave out the level that a wrapper such as `Tied` adds, count the copies
    in a `Scan` as in a list, and be those of PEFT.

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

        >>> weights = {"weight": np.float32([[1, 2]]), "bias": np.float32([0])}
        >>> layer = tm.nn.Linear(1, features_in=2)
        >>> tm.load(layer, weights, **tm.from_torch(layer)).kernel.tolist()
        [[1.0], [2.0]]

    **Names.**

    | layer | PyTorch's | ours |
    |---|---|---|
    | `Linear`, `Conv` | `weight`, `(out, in, ...)` | `kernel`, `(..., in, out)` |
    | `ConvTranspose` | `weight`, `(in, out, ...)` | `kernel` |
    | `BatchNorm` | `running_mean`, `running_var`, `num_batches_tracked` | `mean`, `var`, nothing |
    | `MultiHeadAttention` | `in_proj_weight`, or `q_proj_weight`, ... | `query`, `key`, `value` |
    | | `out_proj` | `out` |
    | `GRU`, `LSTM` | `weight_ih_l0`, ..., or a cell's `weight_ih`, ... | `kernel`, ... |
    | `LoRA` | PEFT's `lora_A`, `lora_B`, `base_layer` | `lora_a`, `lora_b`, `base` |
    | | `lora_embedding_A`, `lora_embedding_B` | `lora_a`, `lora_b` |
    | your own modules | any name | the same name, unchanged |

    - `rnn.weight_ih_l1_reverse` goes to the second `reverse=True` layer at or beneath `rnn`, in the
      order of the fields. An LSTM with `proj_size` is refused.
    - `WeightNorm`, `SpectralNorm` and `Parametrized` read the raw weight and its function's leaves
      from `parametrizations.weight...`, or from the older `weight_g`, `weight_orig` and so on. A
      `WeightNorm` whose `feature_axes` are not those of PyTorch's weights is refused.
    - A convolution's mask is read from `mask`. If there is no such entry, load into
      `model.filter(tm.not_("**.kernel_multiplier"))`, and `merge` the result.
    - An entry is taken to be in PyTorch's layout even if `rename` gives a leaf's own name, such as
      `lora_a`, unless `keep_layout` selects that leaf or a module above it.

    **PEFT adapters.** If the model has `LoRA` layers, PEFT's `base_model.model.` is taken off each
    name before `rename` runs, unless the model's own paths start with it.

    `tm.load` reads the `adapter_config.json` beside the weights, and refuses an adapter that would
    give other outputs than in PEFT. Nothing is checked for a mapping, or for a file without that
    config. The error says what to do:

    - If `lora_alpha`, `use_rslora`, `alpha_pattern` or `rank_pattern` gives the adapter another
      scale than the layer, it gives the `alpha=` to write.
    - If the adapter has weights that were filtered out of the model, as from `modules_to_save`,
      `bias` or an embedding's `base_layer`, it gives the filter that keeps them.
    - If the adapter adapts or replaces an embedding, which PEFT unties from the head, and the model
      has no `lm_head`, it gives the head to add. If `ensure_weight_tying` kept them tied, `attend`
      is right, and it gives the head's entries to skip.
    - If the adapter changed its base (PiSSA, OLoRA, LoftQ), has another formula (DoRA), or has
      scales that differ within a `Scan`, it gives the lines that have PEFT merge it.
    """
    check_functions(rename, transform)
    reader = _Reader(*walk_model(model, keep_layout, "from_torch"), rename, transform)
    return {
        "rename": TorchRename(reader.rename, reader.converted_paths),
        "transform": reader.transform,
    }


class _ArraySource(NamedTuple):
    """How to make one leaf's array from its entry: convert it, and if it is fused, take a part."""

    convert: ConvertArray = unchanged
    output_axis: int | None = 0  # the axis along which a fused entry is cut
    widths: Sequence[int] = ()  # the output widths of the layers that share the entry
    part: int = 0  # which of those layers this leaf is in


class _Reader:
    """Holds the `rename` and `transform` for one model.

    `load` gives `transform` only a path and an array. So `rename`, which sees the entry's name,
    records in `readings` how that array is to be converted.
    """

    def __init__(
        self, sites: list[Site], kept: set[Site], rename: Rename | None, transform: Transform | None
    ) -> None:
        self.user_rename, self.user_transform = rename, transform
        has_lora = any(isinstance(site.value, nn.LoRA) for site in sites)
        places = places_of(sites, peft_model=True)
        has_prefix = any(place.names[0].startswith(PEFT_PREFIX) for place in places.values())
        self.prefix = PEFT_PREFIX if has_lora and not has_prefix else ""  # to take off each name
        entries = entries_of(places, kept, peft_model=True)
        # The entries by PyTorch's names. Where a name is also a leaf's exact path, that leaf wins.
        self.theirs = {name: each for each in entries for name in each.names}
        self.theirs |= {e.place.path: e for e in entries if e.place.path in e.names}
        layouts = {e.place.path: e.layout for e in entries if e.layout is not SAME_LAYOUT}
        layouts |= {p: without_reordering(layouts[p]) for p in layouts if places[p].site in kept}
        # The entries by our own names, such as `head.kernel`, which the user's `rename` may give.
        self.ours = {
            name: make_entry(place, (), layouts.get(place.path, SAME_LAYOUT))
            for place in (each.place for each in entries)
            for name in place.own_names
        }
        # The names that each entry of an attention layer, such as `in_proj_weight`, stands for.
        self.parts = {
            fused: [fused.removesuffix(name) + part for part in parts]
            for place in places.values()
            if isinstance(place.site.value, nn.MultiHeadAttention)
            for name, parts in ATTENTION_PARTS.items()
            for fused in place.names_beneath(name)
        }
        kernels = [each for each in self.ours.values() if _is_kernel(each)]
        self.converted_paths = {path for path in layouts if layouts[path].read is not unchanged}
        # The key is a path and its type, which tells the two `Term`s of a sum apart. Kernels are
        # here from the start, so `transform` converts them even if `rename` was not used.
        self.readings: dict[tuple[str, type], _ArraySource] = {
            (each.place.path, str): _ArraySource(each.layout.read) for each in kernels
        }

    def rename(self, name: str) -> tuple[str, ...]:
        given_names = apply_rename(self.user_rename, name.removeprefix(self.prefix))
        names = [part for each in given_names for part in self.parts.get(each, [each])]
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
                reading = _ArraySource(convert, found.layout.output_axis, widths, part)
                self.readings[path, type(path)] = reading
                paths.append(path)
        return tuple(paths)

    def _find(self, name: str) -> TorchEntry | None:
        found = self.theirs.get(name) or self.ours.get(name)
        return found or self.theirs.get(_ADAPTER_NAME.sub("", name))

    def transform(self, path: str, array: Any) -> Any:
        reading = self.readings.get((path, type(path)), _ArraySource())
        if self.user_transform is not None and (array := self.user_transform(path, array)) is None:
            return None  # `load` raises the error for this
        array = reading.convert(np.asarray(array))
        axis, widths = reading.output_axis, reading.widths
        if len(widths) < 2 or axis is None or array.ndim < max(1, -axis):
            return array
        # Cut in proportion to the widths. If the entry's size is wrong, `load` reports the parts.
        cuts = np.cumsum(widths)[:-1] * array.shape[axis] // sum(widths)
        return np.split(array, cuts, axis)[reading.part]


def _is_kernel(found: TorchEntry) -> bool:
    return found.place.site.field == "kernel" and isinstance(found.place.layer, KERNEL_LAYERS)


def _check_readable(name: str, found: TorchEntry, is_fused: bool) -> None:
    if found.read_error:
        raise ValueError(f"Cannot load {name!r}: {found.read_error}")
    if is_fused and found.parametrized:
        raise ValueError(
            f"Cannot split {name!r}: it is a part of a parametrized weight, whose function sees "
            f"all of it. Load it into one layer, in place of {found.place.describe_layer()} and "
            "the others."
        )
