"""Find the files of a checkpoint: one file, or a Hugging Face folder with or without an index."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from treemod.checkpoint.reading import Contents, read_contents
from treemod.core.wording import brief, listing, nearest

_INDEX = ".safetensors.index.json"


def as_path(path: object, verb: str) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"`tm.{verb}` takes the tree and then a path, but its path is {brief(path)}."
        )
    text = os.fsdecode(path)
    if not text or "://" in text:
        raise ValueError(f"`tm.{verb}` takes the path of a local file, not {text!r}.")
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Contents]:
    """Every entry of a checkpoint, by name, for as long as its files are open."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {str(path)!r}.{_guess(path)}")
    if path.is_dir():
        path = _main_file(path)
    with contextlib.ExitStack() as stack:

        def contents_of(file: Path) -> Contents:
            return read_contents(stack.enter_context(open(file, "rb", buffering=0)), file)

        if not path.name.endswith(_INDEX):
            yield contents_of(path)
            return
        index = _read_index(path)
        parts = {part: contents_of(path.parent / part) for part in dict.fromkeys(index.values())}
        if lost := [f"{n!r} in {p!r}" for n, p in index.items() if n not in parts[p].entries]:
            raise ValueError(
                f"The index {str(path)!r} lists entries that its files lack: {listing(lost, 4)}. "
                "They may be from different versions of the model; download it again."
            )
        entries = {
            name: entry
            for part, contents in parts.items()
            for name, entry in contents.entries.items()
            if index.get(name, part) == part
        }
        yield Contents(entries, all(contents.foreign for contents in parts.values()))


def _guess(path: Path) -> str:
    if path.is_symlink():
        return f" It is a link to {os.readlink(path)!r}, which is gone."
    if path.with_suffix(".safetensors").is_file():
        return f" Did you mean {path.with_suffix('.safetensors').name!r}?"
    with contextlib.suppress(OSError):
        return nearest(path.name, os.listdir(path.parent))
    return " To load from huggingface.co, pass the folder that `snapshot_download(name)` returns."


def _main_file(folder: Path) -> Path:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for ending in ("model.safetensors", f"model{_INDEX}"):
        if ending in names:
            return folder / ending
    for ending in (_INDEX, ".safetensors"):
        found = [name for name in names if name.endswith(ending)]
        if len(found) == 1:
            return folder / found[0]
        if found:
            raise ValueError(
                f"The folder {str(folder)!r} has {listing(map(repr, found))}, and no "
                f"'model{_INDEX}' to join them. Name one file, or download the index."
            )
    raise FileNotFoundError(
        f"The folder {str(folder)!r} has no .safetensors file. It holds "
        f"{listing(map(repr, names)) or 'nothing'}. No other format is read."
    )


def _read_index(path: Path) -> dict[str, str]:
    """The file that holds each entry."""
    try:
        index = json.loads(path.read_bytes())["weight_map"]
    except (ValueError, KeyError, TypeError, RecursionError):
        index = None
    if not isinstance(index, dict) or not all(isinstance(part, str) for part in index.values()):
        raise ValueError(
            f"{str(path)!r} is not an index: expected JSON with a 'weight_map' of names to files."
        )
    parts = dict.fromkeys(index.values())
    # Judged by the name alone: the files of a Hugging Face cache are links that lead out of it.
    for part in parts:
        spelling = PureWindowsPath(part)  # this class parses both kinds of slash, and drives
        if spelling.anchor or ".." in spelling.parts:
            raise ValueError(
                f"The index {str(path)!r} names {part!r}, which is outside its folder, and will "
                "not be read. Put the file beside the index, and list it by its name."
            )
    if absent := [repr(part) for part in parts if not (path.parent / part).is_file()]:
        raise FileNotFoundError(
            f"The folder {str(path.parent)!r} lacks {listing(absent)}, which its index lists. "
            "Download or copy the whole folder."
        )
    return index
