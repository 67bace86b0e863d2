"""Refuse a PEFT adapter that would give other outputs in this model than it does in PEFT.

The weights alone do not say what an adapter computes. Its scale and its formula are in the
`adapter_config.json` beside them.
"""

import collections
import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from treemod.checkpoint.files import read_json
from treemod.checkpoint.matching import Matching, try_renaming
from treemod.core.paths import Site
from treemod.core.wording import brief, listing
from treemod.nn.embed import Embed
from treemod.nn.lora import LoRA
from treemod.nn.wrapper import unwrapped

_ADAPTER = re.compile(
    r"(?:base_model\.model\.)?(.*)\.lora_(?:[AB](?:\.[^.]+)?\.weight|embedding_[AB](?:\.[^.]+)?)"
)
_HEADS = ("lm_head", "embed_out")  # what transformers calls the head of a language model
_HEAD = re.compile(rf"(?:base_model\.model\.)?((?:.*\.)?(?:{'|'.join(_HEADS)}))\.")
# The values of `init_lora_weights` that leave the base as it is.
_PLAIN_INITS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
# The values that change the base using only its weights, which PEFT can repeat when it loads.
_REPEATABLE_INITS = ("pissa", "olora", "loftq")
# Options that give the layer another formula, but that PEFT can merge into a plain kernel.
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "kasa_config", "lora_bias")
# Options that no merged kernel can reproduce.
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication")
_HOW_TO_SKIP = (
    "If your model allows for this already, load `safetensors.numpy.load_file(file)`, which has "
    "no config."
)


def check_adapter(matching: Matching) -> None:
    """If a PEFT adapter is being loaded and has a config, raise where the model disagrees."""
    folder, prefix = matching.contents.folder, matching.contents.prefix
    if folder is None or not os.path.lexists(path := folder / "adapter_config.json"):
        return
    layers = [
        (found[1], slot.site.owner)
        for name, slots in matching.slots_by_entry.items()
        if (found := _ADAPTER.fullmatch(prefix + name))
        for slot in slots
        if slot.site.owner is not None
    ]
    if not layers:
        return
    config = read_json(path, "It holds the adapter's scale, so correct it, or download it again.")
    if not isinstance(config, dict):
        raise ValueError(f"{str(path)!r} is not a JSON object. Download it again.")
    _check_plain(config, path)
    _check_scales(config, path, [(n, site) for n, site in layers if isinstance(site.value, LoRA)])
    _check_head(config, path, matching)
    if others := [name for name in matching.skipped if not _ADAPTER.fullmatch(prefix + name)]:
        filled = [
            (name, slot.site) for name, slots in matching.slots_by_entry.items() for slot in slots
        ]
        pairs = (*filled, *matching.skipped.items())
        wanted = (site.path for name, site in pairs if not _ADAPTER.fullmatch(prefix + name))
        paths = ", ".join(map(repr, dict.fromkeys(wanted)))
        raise ValueError(
            f"The adapter in {str(folder)!r} also holds {listing(map(repr, others), 4)}, which "
            "PEFT puts in place of the base's, but a filter took those leaves out. Have `rename` "
            "give None for them (`from_torch` passes it names without 'base_model.model.'), or "
            "load into:\n"
            f"    like = model.filter('**.lora_a', '**.lora_b', {paths})"
        )


def _check_head(config: dict[str, Any], path: Path, matching: Matching) -> None:
    """Raise if the adapter changes an embedding that the model may also use as its head.

    In PEFT, a head that was tied to it keeps the old table. `ensure_weight_tying` changes that only
    for the layer names that PEFT knows, and then the file has entries for the head too.
    """
    if not str(config.get("task_type") or "LM").endswith("LM"):
        return
    heads = [head for name in _HEADS for head in try_renaming(matching.rename, f"{name}.weight")]
    if any(head in matching.slots_by_path or head in matching.filtered_out for head in heads):
        return
    of_head = {name: found[1] for name in matching.contents.entries if (found := _HEAD.match(name))}
    for name in _changed_embeddings(config, matching):
        if not (config.get("ensure_weight_tying") and of_head):
            raise ValueError(
                f"By {str(path)!r}, PEFT applies {name!r} to the embedding, but not a head that "
                "was tied to it. If none is, load `safetensors.numpy.load_file(file)`, which has "
                "no config. Otherwise first give the model a `Linear` of its own for "
                "'lm_head.weight', whose kernel is the base's `embedding.T`."
            )
        if found := _ADAPTER.fullmatch(matching.contents.prefix + name):
            layers = [found[1], *of_head.values()]
            alphas = _read_per_layer(config, path, layers, "lora_alpha", "alpha_pattern")
            if len(set(alphas.values())) > 1:
                raise ValueError(
                    f"{str(path)!r} gives {found[1]!r} and its tied head different scales. Give "
                    "the model a head of its own: a `LoRA` of a `Linear`, whose kernel is the "
                    "base's `embedding.T`."
                )
        if copies := [repr(each) for each in matching.unexpected.values() if each in of_head]:
            raise ValueError(
                f"The adapter in {str(path.parent)!r} repeats its embedding's entries for the "
                f"tied head, as {listing(copies, 3)}. If the model's head is that embedding's "
                "`attend`, have `rename` give None for them."
            )


def _changed_embeddings(config: dict[str, Any], matching: Matching) -> Iterator[str]:
    """The entries that adapt an `Embed`, or that replace its table by `modules_to_save`."""
    saved = config.get("modules_to_save")
    endings = tuple(f"{module}.weight" for module in saved) if isinstance(saved, list) else ()
    for name, slots in matching.slots_by_entry.items():
        layers = (slot.site.owner.value for slot in slots if slot.site.owner)
        is_change = name.endswith(endings) or _ADAPTER.fullmatch(matching.contents.prefix + name)
        if is_change and any(isinstance(unwrapped(layer), Embed) for layer in layers):
            yield name


def _check_plain(config: dict[str, Any], path: Path) -> None:
    """Raise if the adapter is not plain LoRA on an unchanged base."""
    init = config.get("init_lora_weights")
    if variant := next(filter(config.get, _VARIANTS + _UNMERGEABLE), None):
        why = f"sets {variant!r}, which `tm.nn.LoRA` does not compute"
        if variant in _UNMERGEABLE:
            raise ValueError(f"{str(path)!r} {why}. {_HOW_TO_SKIP}")
        raise _needs_merging_error(path, why)
    if str(init).lower() not in _PLAIN_INITS:
        why = f"has the 'init_lora_weights' {brief(init)}, so the adapter changed its base"
        if not str(init).lower().startswith(_REPEATABLE_INITS):
            why += ", in a way that PEFT may not repeat on loading: merge the model as trained"
        raise _needs_merging_error(path, why)


def _needs_merging_error(path: Path, why: str) -> ValueError:
    return ValueError(
        f"{str(path)!r} {why}. {_HOW_TO_SKIP} Otherwise have PEFT merge the adapter, and load this "
        "file into the model without `LoRA`, as you would the base's:\n"
        f"    merged = peft.PeftModel.from_pretrained(base, {str(path.parent)!r})"
        ".merge_and_unload()\n"
        "    safetensors.torch.save_model(merged, 'merged.safetensors')"
    )


def _check_scales(config: dict[str, Any], path: Path, layers: list[tuple[str, Site]]) -> None:
    """Raise if a layer's `alpha / rank` is not PEFT's. `layers` has PEFT's name for each site."""
    wanted: dict[Site, tuple[int, float]] = {}  # the rank and `alpha` of each layer
    names = [name for name, _ in layers]
    ranks = _read_per_layer(config, path, names, "r", "rank_pattern")
    alphas = _read_per_layer(config, path, names, "lora_alpha", "alpha_pattern")
    for name, site in layers:
        rank, alpha = ranks[name], alphas[name]
        needs = int(rank), alpha * math.sqrt(rank) if config.get("use_rslora") else alpha
        if wanted.setdefault(site, needs) != needs:
            why = f"gives the copies in a stack at {site.path!r} different ranks or scales"
            raise _needs_merging_error(path, why)
    fixes: dict[str, list[str]] = collections.defaultdict(list)
    for site, (rank, alpha) in wanted.items():
        own = site.value.alpha  # if it is an array, it may be meta or filtered out
        is_known = isinstance(own, int | float | jax.Array)
        if is_known and not np.allclose(np.asarray(own) / site.value.rank, alpha / rank, atol=0):
            same_rank = f"layer.replace(alpha={alpha:.9g}))"
            other_rank = f"tm.nn.LoRA(layer.base, {rank}, alpha={alpha:.9g})).init(0)"
            fix = same_rank if rank == site.value.rank else other_rank
            fixes[fix].append(repr(site.path) if site.path else "tm.nn.LoRA")
    if fixes:
        lines = (
            f"\n    model = model.at[{', '.join(paths)}].apply(lambda layer: {fix}"
            for fix, paths in fixes.items()
        )
        raise ValueError(
            f"{str(path)!r} gives the adapter another scale than the model's `LoRA` layers have. "
            f"{_HOW_TO_SKIP} Otherwise build them with this `alpha`, or before loading write:"
            + "".join(lines)
        )


def _read_per_layer(
    config: dict[str, Any], path: Path, layers: list[str], key: str, patterns: str
) -> dict[str, float]:
    """Read the rank or the alpha of each layer, by PEFT's name for the layer.

    `config[patterns]` has numbers by regular expression, and the first that matches the end of the
    name counts. If none does, the number is `config[key]`.
    """
    default, least = config.get(key, 8), 1 if key == "r" else 0  # 8 is PEFT's default for both
    numbers: dict[str, Any] = dict.fromkeys(layers)
    with contextlib.suppress(re.error, TypeError, ValueError):
        by_pattern = dict(config.get(patterns) or {}).items()
        ends = [(re.compile(rf"(.*\.)?({end})$").match, n) for end, n in by_pattern]
        numbers = {name: next((n for fits, n in ends if fits(name)), default) for name in numbers}
    for layer, number in numbers.items():
        if not isinstance(number, int | float) or not least <= number < 2**31:
            raise ValueError(
                f"Cannot tell the scale of {layer!r} from {str(path)!r}. Its {key!r} should be a "
                f"positive number, and its {patterns!r} should give those by regular expression."
            )
    return numbers
