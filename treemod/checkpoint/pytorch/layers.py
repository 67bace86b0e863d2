"""The entries that PyTorch has for each of our layers."""

from collections.abc import Iterator, Mapping

import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray
from treemod.checkpoint.pytorch import layouts
from treemod.checkpoint.pytorch.entry import Entry, Fetch, entry, unwritable
from treemod.checkpoint.pytorch.parametrized import with_parametrizations
from treemod.checkpoint.pytorch.places import Place
from treemod.checkpoint.pytorch.recurrent import recurrent_entries
from treemod.core.paths import Role, Site, walk
from treemod.core.storage import is_module
from treemod.core.wording import brief
from treemod.edit.selectors import Selector, select

KERNELS = (nn.Linear, nn.Conv, nn.ConvTranspose)
PEFT_PREFIX = "base_model.model."


def surveyed(
    model: object, keep_layout: "Selector | None", caller: str
) -> tuple[list[Site], set[Site]]:
    """The model's sites, and those that stay in our layout."""
    sites = walk(model)
    if not any(is_module(site.value) for site in sites):
        raise TypeError(f"`{caller}` takes the treemod model, not {brief(model)}.")
    return sites, set() if keep_layout is None else select([keep_layout], sites)


def entries_of(places: Mapping[str, Place], kept: set[Site], peft_model: bool) -> list[Entry]:
    """With `peft_model`, LoRA is named as in a `PeftModel`, and not as in an adapter's file."""
    recurrent, entries = recurrent_entries(places), []
    for path, place in places.items():
        if place.site.role not in (Role.MODULE, Role.BRANCH):
            entries += recurrent.get(path) or _entries(place, places, kept, peft_model)
    return with_parametrizations(entries, places)


def _entries(
    place: Place, places: Mapping[str, Place], kept: set[Site], peft_model: bool
) -> Iterator[Entry]:
    match layer := place.layer, place.site.local_path:
        case nn.Linear() | nn.Conv() | nn.ConvTranspose(), "kernel" | "kernel_multiplier" as name:
            layout = layouts.kernel(layer, place.stacked)
            if place.site in kept:
                layout = layouts.kept(layout)
            if name == "kernel_multiplier":
                yield entry(place, place.named("mask"), layout)._replace(write=None)
            else:
                weight = entry(place, place.named("weight"), layout)
                yield _masked(weight) if place.beside("kernel_multiplier") in places else weight
        case nn.Embed(), "embedding":
            yield entry(place, place.named("weight"))
        case nn.LayerNorm() | nn.RMSNorm(), "scale" | "bias" as name if _has_several_axes(layer):
            why = (
                "PyTorch's weights have all the `feature_axes`, and this layer knows only their "
                "product. Have `rename` give None for them, and reshape its own."
            )
            names = place.named("weight" if name == "scale" else name)
            yield entry(place, names)._replace(write=unwritable(place, why))
        case nn.BatchNorm() | nn.LayerNorm() | nn.RMSNorm() | nn.GroupNorm(), "scale":
            yield entry(place, place.named("weight"))
        case nn.BatchNorm(), "mean":
            yield entry(place, place.named("running_mean"))
        case nn.BatchNorm(), "var":
            yield entry(place, place.named("running_var"))
            count = entry(place, place.named("num_batches_tracked"))
            yield count._replace(reads={}, write=lambda _: np.zeros((), np.int64))
        case nn.LoRA(), "lora_a" | "lora_b" as name:
            peft, layout = f"lora_{name[-1].upper()}", layouts.matrix(place.stacked)
            names = (f"{peft}.default.weight", f"{peft}.weight")[not peft_model :]
            if place.site in kept and place.site.owner not in kept:  # else its base is meant
                layout = layouts.SAME
            outputs = None if name == "lora_a" else -1
            yield entry(place, place.named(*names), layout._replace(outputs=outputs))
        case nn.Foreign(), _:
            why = (
                "its weights are in another library's layouts. Leave it out with "
                "`model.filter(tm.not_(tm.nn.Foreign))`, and convert its `state_dict()` yourself."
            )
            yield entry(place, place.names)._replace(write=unwritable(place, why))
        case _:
            yield entry(place, place.names)


def _has_several_axes(norm: nn.LayerNorm | nn.RMSNorm) -> bool:
    return len(norm._option("feature_axes") or ()) > 1


def _masked(weight: Entry) -> Entry:
    """PyTorch's convolutions have no mask, so the kernel is written as the layer uses it."""

    def write(at: Fetch) -> HostArray:
        kernel, mask = at(weight.place.path), at(weight.place.beside("kernel_multiplier"))
        return weight.layout.write(kernel * mask.astype(kernel.dtype))

    return weight._replace(write=write)
