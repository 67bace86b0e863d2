"""Which file of a Hugging Face folder is the checkpoint, and which files its index joins."""

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from treemod.checkpoint.format import LARGEST_JSON, parse_json
from treemod.checkpoint.other_formats import SUFFIXES, how_to_load
from treemod.core.wording import brief, listing

# What transformers, diffusers and PEFT call their weights, in order of preference.
_MODELS = ("model", "diffusion_pytorch_model")
_ADAPTERS = ("adapter_model", "pytorch_lora_weights")
# A variant, such as `fp16`, comes after "index", or in older folders of diffusers, before it.
_INDEX = re.compile(r"(.*)\.(?:safetensors|bin)(\.[^.]+)?\.index(\.[^.]+)?\.json")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_PRECISION = re.compile(r"(.*)\.(?:fp|bf)\d+")


class Index(NamedTuple):
    files: dict[str, str]  # the file that holds each entry
    metadata: dict[str, str]


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def read_json(path: Path, fix: str) -> Any:
    """What a config or an index holds. `fix` is the advice if that cannot be told."""
    try:
        if (size := path.stat().st_size) > LARGEST_JSON:
            raise ValueError(f"it has {size:,} bytes, and the limit is {LARGEST_JSON:,}")
        return parse_json(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot read {str(path)!r} as JSON: {error}. {fix}") from None


def main_file(folder: Path) -> Path:
    """The one file, or the index, that stands for a folder."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    found = [name for name in names if _is_safetensors(name)]
    if "config.json" in names and (named := _configured(folder / "config.json", found)):
        return named
    if not found:
        raise _no_safetensors(folder, names)
    usual = _preferred(found)
    if len({*map(_stem, usual)}) > 1:
        raise ValueError(
            f"The folder {str(folder)!r} has {listing(map(repr, usual))}, and no index that joins "
            "them. Name one file, or download the index."
        )
    if len(usual) > 1:  # saving to a folder again leaves the old file, or the old index
        usual = [n for n in usual if not is_index(n) or _has_shards(folder / n, found)] or usual
    if len(usual) > 1:
        raise ValueError(
            f"The folder {str(folder)!r} holds more than one checkpoint: "
            f"{listing(map(repr, usual))}. Name the one to load in place of the folder, or delete "
            "the older one."
        )
    return folder / usual[0]


def _is_safetensors(name: str) -> bool:
    return name.endswith(".safetensors") or (is_index(name) and ".safetensors." in name)


def _stem(name: str) -> str:
    """What a file and an index of the same weights share, such as `model` or `model.fp16`."""
    index = _INDEX.fullmatch(name)
    return "".join(index.groups("")) if index else name.rpartition(".")[0]


def _configured(path: Path, found: list[str]) -> Path | None:
    """The file that a config tells transformers to load in place of the usual one, if any."""
    fix = "Correct it, or name the file to load in place of the folder"
    fix += f": {listing(map(repr, found))}." if found else "."
    config = read_json(path, fix)
    if (name := config.get("transformers_weights") if isinstance(config, dict) else None) is None:
        return None
    if not isinstance(name, str) or _leads_outside(name):
        raise ValueError(
            f"The 'transformers_weights' of {str(path)!r} is {brief(name)}, which is not a path "
            f"within its folder. {fix}"
        )
    if not os.path.isfile(path.parent / name):
        raise FileNotFoundError(
            f"The 'transformers_weights' of {str(path)!r} is {name!r}, which is not there. {fix}"
        )
    return path.parent / name


def _leads_outside(name: str) -> bool:
    """Judged by the name alone: the files of a Hugging Face cache are links that lead out of it."""
    spelling = PureWindowsPath(name)  # this class parses both kinds of slash, and drives
    return bool(spelling.anchor) or ".." in spelling.parts


def _preferred(names: list[str]) -> list[str]:
    if any(map(is_index, names)):
        names = [name for name in names if not _SHARD.search(name)]
    stems = {*map(_stem, names)}
    copies = {stem for stem in stems if (found := _PRECISION.fullmatch(stem)) and found[1] in stems}
    names = [name for name in names if _stem(name) not in copies]
    joined = {_stem(name) for name in names if name.endswith(".safetensors.index.json")}
    for wanted in (*({stem} for stem in _MODELS), joined, *({stem} for stem in _ADAPTERS)):
        if usual := [name for name in names if _stem(name) in wanted]:
            return usual
    return names


def _has_shards(index: Path, found: list[str]) -> bool:
    """Whether a folder has any shard of an index. One that is damaged may mean any shard."""
    try:
        parts = {index.parent / part for part in _parse_index(index).files.values()}
    except ValueError:
        return any(map(_SHARD.search, found))
    return any(map(os.path.isfile, parts - {index.with_name(f"{_stem(index.name)}.safetensors")}))


def _no_safetensors(folder: Path, names: list[str]) -> FileNotFoundError:
    advice: list[str] = []
    if inner := sorted({file.parent.name for file in folder.glob("[!.]*/*.safetensors")}):
        advice.append(f"Name one of its folders that does: {listing(map(repr, inner))}.")
    if others := [name for name in names if name.endswith(SUFFIXES) or is_index(name)]:
        # Training leaves other pickles beside the weights, such as `training_args.bin`.
        name = min(others, key=lambda n: ("model" not in n, len(_stem(n)), is_index(n)))
        advice.append(f"It has {name!r}. {_advice_for(folder / name)}")
    said = " ".join(advice) or f"It holds {listing(map(repr, names)) or 'nothing'}."
    return FileNotFoundError(f"The folder {str(folder)!r} has no .safetensors file. {said}")


def _advice_for(file: Path) -> str:
    """How to load a file of another format, or an index of such files."""
    if not is_index(file.name):
        return how_to_load(file)
    parts = sorted({*_parse_index(file).files.values()})
    return how_to_load(*(file.parent / part for part in parts))


def read_index(path: Path) -> Index:
    """An index of safetensors files that are all there."""
    index = _parse_index(path)
    parts = dict.fromkeys(index.files.values())
    if absent := [repr(part) for part in parts if not os.path.isfile(path.parent / part)]:
        raise FileNotFoundError(
            f"The folder {str(path.parent)!r} lacks {listing(absent)}, which its index lists. "
            "Download or copy the whole folder."
        )
    if not _is_safetensors(path.name):
        raise ValueError(f"{str(path)!r} is an index of pickles. {_advice_for(path)}")
    return index


def _parse_index(path: Path) -> Index:
    index = read_json(path, "Correct it, or download it again.")
    index = index if isinstance(index, dict) else {}
    files, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(files, dict) or not all(isinstance(part, str) for part in files.values()):
        raise ValueError(
            f"{str(path)!r} is not an index: expected JSON with a 'weight_map' of names to files."
        )
    for part in dict.fromkeys(files.values()):
        if _leads_outside(part):
            raise ValueError(
                f"The index {str(path)!r} names {part!r}, which is outside its folder, and will "
                "not be read. Put the file beside the index, and list it by its name."
            )
    notes = metadata.items() if isinstance(metadata, dict) else ()
    return Index(files, {key: text for key, text in notes if isinstance(text, str)})
