"""Which file of a Hugging Face folder is the checkpoint, and which files its index joins."""

import contextlib
import json
import os
import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from treemod.checkpoint.other_formats import SUFFIXES, how_to_load
from treemod.core.wording import listing, warn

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


def main_file(folder: Path) -> Path:
    """The one file, or the index, that stands for a folder."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    found = [name for name in names if _is_safetensors(name)]
    if (configured := _configured(folder)) in found:
        return folder / configured
    if not found:
        raise _no_safetensors(folder, names)
    found = _preferred(found)
    if len({*map(_stem, found)}) > 1:
        raise ValueError(
            f"The folder {str(folder)!r} has {listing(map(repr, found))}, and no index that joins "
            "them. Name one file, or download the index."
        )
    return _latest([folder / name for name in found])


def _is_safetensors(name: str) -> bool:
    return name.endswith(".safetensors") or (is_index(name) and ".safetensors." in name)


def _stem(name: str) -> str:
    """What a file and an index of the same weights share, such as `model` or `model.fp16`."""
    index = _INDEX.fullmatch(name)
    return "".join(index.groups("")) if index else name.rpartition(".")[0]


def _configured(folder: Path) -> str:
    """The file that transformers is told to load in place of the usual one, if any."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((folder / "config.json").read_bytes())["transformers_weights"]
    return ""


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


def _latest(files: list[Path]) -> Path:
    """Saving to a folder again leaves the old single file, or the old index without its shards."""
    indexes = [file for file in files if is_index(file.name)]
    singles = [file for file in files if file not in indexes]
    if len(files) == 1:
        return files[0]
    present = {index: _shards_present(index, singles) for index in indexes}
    whole = [index for index, each in present.items() if each and all(each)] + singles
    chosen = max(whole or indexes, key=lambda file: file.stat().st_mtime_ns)
    if others := [repr(f.name) for f in files if f != chosen and any(present.get(f, [True]))]:
        warn(
            f"The folder {str(chosen.parent)!r} was saved to more than once. Reading "
            f"{chosen.name!r}, the newest whole checkpoint by its file's time, and not "
            f"{listing(others)}. To choose, name the file in place of the folder."
        )
    return chosen


def _shards_present(index: Path, singles: list[Path]) -> list[bool]:
    """Whether each shard is there. An index that is damaged, or lists the single file, has none."""
    with contextlib.suppress(ValueError):
        shards = {index.parent / part for part in _parse_index(index).files.values()}
        if shards.isdisjoint(singles):
            return [shard.is_file() for shard in shards]
    return []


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
    if absent := [repr(part) for part in parts if not (path.parent / part).is_file()]:
        raise FileNotFoundError(
            f"The folder {str(path.parent)!r} lacks {listing(absent)}, which its index lists. "
            "Download or copy the whole folder."
        )
    if not _is_safetensors(path.name):
        raise ValueError(f"{str(path)!r} is an index of pickles. {_advice_for(path)}")
    return index


def _parse_index(path: Path) -> Index:
    try:
        index = json.loads(path.read_bytes())
        files, metadata = index["weight_map"], index.get("metadata")
    except (ValueError, KeyError, TypeError, RecursionError):
        files = metadata = None
    if not isinstance(files, dict) or not all(isinstance(part, str) for part in files.values()):
        raise ValueError(
            f"{str(path)!r} is not an index: expected JSON with a 'weight_map' of names to files."
        )
    # Judged by the name alone: the files of a Hugging Face cache are links that lead out of it.
    for part in dict.fromkeys(files.values()):
        spelling = PureWindowsPath(part)  # this class parses both kinds of slash, and drives
        if spelling.anchor or ".." in spelling.parts:
            raise ValueError(
                f"The index {str(path)!r} names {part!r}, which is outside its folder, and will "
                "not be read. Put the file beside the index, and list it by its name."
            )
    notes = metadata.items() if isinstance(metadata, dict) else ()
    return Index(files, {key: text for key, text in notes if isinstance(text, str)})
