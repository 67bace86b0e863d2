"""`to_torch`: a model's leaves as a PyTorch `state_dict`."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray, form_of
from treemod.checkpoint.loading import check_functions
from treemod.checkpoint.matching import Rename, apply_rename
from treemod.core.arrays import is_donated, is_tracer
from treemod.core.kinds import Cache, Log, MetricState, Rng, is_kind
from treemod.core.paths import Role, Site, by_path, lineage, rebuild, relative, walk
from treemod.core.wording import brief, listing
from treemod.edit.selectors import Selector
from treemod.nn.layer import with_values
from treemod.placement.transfers import on_host, require_whole
from treemod.tools.pytorch.entries import TorchEntry, TorchPlace, places_of
from treemod.tools.pytorch.layers import (
    PEFT_PREFIX,
    PROJECTIONS,
    attention_names,
    entries_of,
    walk_model,
)
from treemod.tracebacks import entry_point


@entry_point
def to_torch(
    model: Any, *, rename: Rename | None = None, keep_layout: Selector | None = None
) -> dict[str, HostArray]:
    """A model's weights in PyTorch's names and layouts: the inverse of `from_torch`.

    A `Scan` is written as a list, and a tied leaf under each of its names. Keys, caches, logs and
    metrics are left out, as is what a filter took out. A model with `LoRA` gets the names of a
    `PeftModel`, and its adapters alone get those of PEFT's `adapter_model.safetensors`.

    `rename` sees an attention layer's `query`, `key`, `value` and `out`. If it gives the first
    three one name, they are joined in that order, as in GPT-2. If all four keep their names, and
    `torch.nn.MultiheadAttention` could hold them, they get the names of that layer. Otherwise they
    are written separately, as in BERT and Llama.

    Args:
        model: A module, or a pytree of modules.
        rename: Takes the name that `from_torch` would have read, and gives the name to write, or
            None to leave the entry out. A tuple of names writes it under exactly those.
        keep_layout: Selects the layers whose kernels stay in our layout, as `(in, out)` does in
            Hugging Face's `Conv1D`.

    Returns:
        Contiguous NumPy arrays in the leaves' dtypes, which share no memory with the model.

    Raises:
        ValueError: If a leaf has no value, PyTorch has no form for a layer, or two entries get one
            name.

    Examples:
        >>> model = tm.nn.Scan(tm.nn.Linear(4, features_in=4, use_bias=False), 2).init(0)
        >>> weights = tm.to_torch(model, rename=lambda name: f"layers.{name}")
        >>> list(weights)
        ['layers.0.weight', 'layers.1.weight']
        >>> np.array_equal(weights["layers.1.weight"], model[1].kernel.T)
        True

    **Special cases.**

    - Recurrent layers that fill a list, a `Sequential` or a `Scan` are written as one module of
      several layers. A module that holds just a layer and its reverse is written as a bidirectional
      one. Any other is a module of one layer. For a cell, have `rename` drop `_l0`.
    - For a head that uses `Embed.attend`, have `rename` give both names.
    - For PEFT, `base_model.model.` goes in front after `rename`. Write `adapter_config.json` with
      `peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=names).save_pretrained(folder)`.
    - In PEFT, an embedding's adapter reaches a tied head only if the config has
      `ensure_weight_tying=True`, and `target_modules` has "embed_tokens" or "lm_head". Set both if
      the model uses that adapter's `attend`.
    - A masked convolution is written as a plain one, with the mask applied. So is a `Quantized`
      layer, with the weights of its `dequantized()`. Those are all made at once, so move a model
      that fills its device to the CPU first.
    - PyTorch has no form for `Foreign`, for a norm with several `feature_axes`, or for a
      parametrization that it lacks.
    """
    check_functions(rename, None)
    sites, kept = walk_model(_dequantized(model), keep_layout, "to_torch")
    by_path(sites, "convert")  # raises if two leaves have one path
    values = _HostArrays(sites)
    has_adapters, has_bases = _lora_parts([site for site in sites if values.has(site)])
    places = places_of(sites, peft_model=has_adapters)
    entries = [
        each
        for each in entries_of(places, kept, peft_model=has_adapters and has_bases)
        if each.write is not None and not each.place.stack_axes and values.has(each.place.site)
    ]
    by_name = collections.defaultdict(list)
    for each, names in zip(entries, _choose_names(entries, places, kept, rename), strict=True):
        for name in names:
            by_name[PEFT_PREFIX + name.removeprefix(PEFT_PREFIX) if has_adapters else name].append(
                each
            )

    def array(each: TorchEntry) -> HostArray:
        assert each.write is not None
        return each.write(lambda path: values.fetch(places[path]))

    for name, parts in by_name.items():
        _check_joinable(name, parts)
    return {
        name: np.array(_join_arrays(name, parts, [*map(array, parts)]), order="C")
        for name, parts in by_name.items()
    }


def _dequantized(model: Any) -> Any:
    """The model with plain weights inside each `Quantized`, which stays for selectors to find."""
    sites = walk(model)
    plain = {
        site: with_values(layer, {"layer": layer.dequantized(), "codes": None, "scales": None})
        for site in sites
        if isinstance(layer := site.value, nn.Quantized)
    }
    return rebuild(sites, plain)


class _HostArrays:
    """Copies a model's arrays to the host, each only once. An alias gives its source's array."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites = {site.path: site for site in sites}
        self.fetched: dict[Site, HostArray] = {}

    def has(self, site: Site) -> bool:
        """Whether a site is a leaf to write. An uninitialized one is, and `fetch` raises for it."""
        is_leaf = self._stored(site).role in (Role.LEAF, Role.UNSET)
        return is_leaf and not is_kind(site.kind, (Rng, Cache, Log, MetricState))

    def fetch(self, place: TorchPlace) -> HostArray:
        site = self._stored(place.site)
        if site not in self.fetched:
            self.fetched[site] = on_host(_checked_value(site))
        return self.fetched[site][*place.position, ...]

    def _stored(self, site: Site) -> Site:
        while site.source in self.sites:
            site = self.sites[site.source]
        return site


def _checked_value(site: Site) -> object:
    """The value at a site. Raises if it is not an array that this process can read."""
    value = site.value
    if site.is_waiting:
        fault = "it is not initialized. Call `model = model.init(key, inputs)` first."
    elif site.role is Role.HOLE:
        fault = "a filter took it out, and its layer's other weights need it. Keep it with them."
    elif isinstance(value, jax.ShapeDtypeStruct):
        fault = "it is meta, a shape without values. `load` or `init` the model on a real device."
    elif is_tracer(value):
        fault = "it is traced by a JAX transform, such as `jit`. Call `tm.to_torch` outside."
    elif (form := form_of(value)) is None or form.key:
        fault = f"it is {brief(value)}, not an array of numbers. Have `rename` give None for it."
    elif is_donated(value):
        fault = "its buffer was donated or deleted. Use what the step returned, not what it took."
    else:
        require_whole(value, "convert", site.path)
        return value
    raise ValueError(f"`to_torch` cannot write {site.path!r}: {fault}")


def _lora_parts(leaves: list[Site]) -> tuple[bool, bool]:
    """Whether any of the leaves is in an adapter, and whether any is in an adapter's base.

    An adapter's file may hold the biases of the base, so those do not count.
    """
    fields = set()
    for site in (leaf for leaf in leaves if leaf.field != "bias"):
        while site.owner is not None:
            if isinstance(site.owner.value, nn.LoRA):
                fields.add(site.field)
            site = site.owner
    return not fields.isdisjoint(("lora_a", "lora_b")), "base" in fields


def _choose_names(
    entries: list[TorchEntry],
    places: Mapping[str, TorchPlace],
    kept: set[Site],
    rename: Rename | None,
) -> list[tuple[str, ...]]:
    """The names to write each entry under: those from `rename`, or PyTorch's for attention."""
    given = [each.names[0] if rename is None else rename(each.names[0]) for each in entries]
    beneath = collections.defaultdict(list)  # the positions of the entries at or beneath each path
    for position, each in enumerate(entries):
        for root in lineage(each.place.path):
            beneath[root].append(position)
    for place in places.values():
        if not isinstance(layer := place.site.value, nn.MultiHeadAttention) or place.stack_axes:
            continue
        inside = {relative(entries[i].names[0], place.names[0]): i for i in beneath[place.path]}
        theirs = attention_names(layer, {n: entries[i].place.layer for n, i in inside.items()})
        starts = {_prefix_before(given[position], name) for name, position in inside.items()}
        is_converted = kept.isdisjoint(entries[position].place.site for position in inside.values())
        if theirs and is_converted and len(starts) == 1 and (start := starts.pop()) is not None:
            for name, position in inside.items():
                given[position] = start + theirs[name]
    # `rename` has run already, so `apply_rename` only checks each result and makes it a tuple.
    return [apply_rename(lambda _, n=n: n, e.names[0]) for e, n in zip(entries, given, strict=True)]


def _prefix_before(given: object, name: str) -> str | None:
    """What comes before `name` in the result of `rename`, or None if that does not end with it."""
    keeps_name = isinstance(given, str) and f".{given}".endswith(f".{name}")
    return str(given).removesuffix(name) if keeps_name else None


def _check_joinable(name: str, parts: list[TorchEntry]) -> None:
    """Raise if entries share a name, unless they are one attention layer's three projections."""
    layers, projections = set(), []
    for each in parts:
        site = each.place.site
        while site.owner is not None and not isinstance(site.owner.value, nn.MultiHeadAttention):
            site = site.owner
        layers.add((site.owner, each.place.position, each.place.site.field))
        is_dense = isinstance(each.place.layer, nn.Linear | nn.LoRA) and not each.parametrized
        projections.append(site.field if is_dense else None)
    if len(parts) > 1 and (len(layers) > 1 or tuple(projections) != PROJECTIONS):
        raise ValueError(
            f"{listing((repr(each.names[0]) for each in parts), 4)} would be written under one "
            f"name, {name!r}. Only the query, key and value of one attention layer are joined. "
            "Have `rename` give each a name of its own, or None."
        )


def _join_arrays(name: str, parts: list[TorchEntry], arrays: list[HostArray]) -> HostArray:
    """Join the arrays that share a name. If they have no output axis, they must be equal."""
    layout = parts[0].layout
    if len(parts) > 1 and layout.output_axis is not None:
        return layout.write(np.concatenate([*map(layout.read, arrays)], layout.output_axis))
    if not all(np.array_equal(arrays[0], other) for other in arrays[1:]):
        raise ValueError(
            f"Cannot join {listing(repr(each.names[0]) for each in parts)} as {name!r}: a fused "
            "adapter has one `lora_a`, and these differ. Merge the adapters first: "
            "`model.at[tm.nn.LoRA].apply(lambda layer: layer.merged())`."
        )
    return arrays[0]
