"""Open the files of a checkpoint: one file, an index of several, or a folder with either."""

import contextlib
import os
from pathlib import Path

from treemod.checkpoint.contents import Contents
from treemod.checkpoint.folders import is_index, main_file, read_index
from treemod.checkpoint.reading import OpenFile, read_contents
from treemod.core.wording import brief, listing, nearest


def as_path(path: object, verb: str, takes: str = "the tree and then a path") -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"`tm.{verb}` takes {takes}, but its path is {brief(path)}.")
    text = os.fsdecode(path)
    if not text or "://" in text:
        raise ValueError(f"`tm.{verb}` takes the path of a local file, not {text!r}.")
    return Path(os.path.expanduser(text))


def file_contents(path: Path, stack: contextlib.ExitStack) -> Contents:
    """Every entry of a checkpoint, by name. `stack` closes its files."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {str(path)!r}.{_guess(path)}")
    opened = stack.enter_context(contextlib.closing(OpenFile()))
    main = main_file(path) if path.is_dir() else path
    contents = (_joined if is_index(main.name) else read_contents)(main, opened)
    # `safetensors.torch.save_model` stores a shared tensor once, and notes its other names so.
    aliases = {
        alias: contents.entries[name]
        for alias, name in contents.metadata.items()
        if contents.foreign and name in contents.entries and alias not in contents.entries
    }
    return contents._replace(title=repr(str(path)), aliases=aliases)


def _joined(path: Path, opened: OpenFile) -> Contents:
    index, notes = read_index(path)
    parts = {p: read_contents(path.parent / p, opened) for p in dict.fromkeys(index.values())}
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
    metadata = {key: text for each in parts.values() for key, text in each.metadata.items()}
    foreign = all(each.foreign for each in parts.values())
    return Contents(repr(str(path)), entries, {}, metadata | notes, foreign, path.parent)


def _guess(path: Path) -> str:
    if path.is_symlink():
        return f" It is a link to {os.readlink(path)!r}, which is gone."
    if path.with_suffix(".safetensors").is_file():
        return f" Did you mean {path.with_suffix('.safetensors').name!r}?"
    with contextlib.suppress(OSError):
        return nearest(path.name, os.listdir(path.parent))
    return " To load from huggingface.co, pass the folder that `snapshot_download(name)` returns."
