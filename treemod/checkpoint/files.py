"""Open a checkpoint on disk: a safetensors file, an index of several, or a Hugging Face folder.

An index is a JSON file that says which of several files, its shards, holds each entry.
"""

import contextlib
import io
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from treemod.checkpoint.format import (
    LARGEST_JSON,
    METADATA,
    RESERVED_PREFIX,
    VERSION,
    VERSION_KEY,
    Contents,
    Entry,
    Form,
    HostArray,
    Unreadable,
    decode_header,
    parse_json,
    unreadable_error,
)
from treemod.core.wording import brief, listing, nearest, printable
from treemod.init.sampling import aligned_empty

_OTHER_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".npz")

_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))  # how a pickle starts

# What transformers, diffusers and PEFT call their weights, in order of preference.
_MODELS = ("model", "diffusion_pytorch_model")
_ADAPTERS = ("adapter_model", "pytorch_lora_weights")
# An index's name may have a variant, such as `fp16`, after "index". Older diffusers put it before.
_INDEX = re.compile(r"(.*)\.(?:safetensors|bin)(\.[^.]+)?\.index(\.[^.]+)?\.json")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_PRECISION = re.compile(r"(.*)\.(?:fp|bf)\d+")


def open_checkpoint(path: Path, stack: contextlib.ExitStack) -> Contents:
    """List the entries of a checkpoint without reading their arrays. `stack` closes the files."""
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {str(path)!r}.{_guess_path(path)}")
    opened = stack.enter_context(contextlib.closing(_OpenFile()))
    main = _choose_file(path) if path.is_dir() else path
    contents = (_open_shards if _is_index(main.name) else _open_file)(main, opened)
    # `safetensors.torch.save_model` stores a shared tensor once. Each of its other names is a key
    # of the metadata, whose value is the name that was stored.
    other_names = {
        alias: contents.entries[name]
        for alias, name in contents.metadata.items()
        if contents.is_external and name in contents.entries and alias not in contents.entries
    }
    return contents._replace(title=repr(str(path)), other_names=other_names)


def as_path(path: object, verb: str, takes: str = "the tree and then a path") -> Path:
    """Check the path that was given to `tm.<verb>`. `takes` describes that function's arguments."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"`tm.{verb}` takes {takes}, but its path is {brief(path)}.")
    text = os.fsdecode(path)
    if not text or "://" in text:
        raise ValueError(f"`tm.{verb}` takes the path of a local file, not {text!r}.")
    return Path(os.path.expanduser(text))


def read_json(path: Path, fix: str) -> Any:
    """Read a config or an index. `fix` is the advice to give if it is not valid JSON."""
    try:
        if (size := path.stat().st_size) > LARGEST_JSON:
            raise ValueError(f"it has {size:,} bytes, and the limit is {LARGEST_JSON:,}")
        return parse_json(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"Cannot read {str(path)!r} as JSON: {error}. {fix}") from None


# Reading one safetensors file.


class _OpenFile:
    """Keeps only the latest file open, since there may be more shards than a process can open."""

    def __init__(self) -> None:
        self.file: io.FileIO | None = None
        # Each file's size and modification time when it was first opened, to notice a change.
        self.versions: dict[str, tuple[int, ...]] = {}

    def switch_to(self, path: str) -> io.FileIO:
        if self.file is None or self.file.name != path:
            self.close()
            self.file = io.FileIO(path)
            status = os.fstat(self.file.fileno())
            version = status.st_size, status.st_mtime_ns
            if self.versions.setdefault(path, version) != version:
                self.close()
                raise ValueError(f"{path!r} was changed while it was being read. Load it again.")
        return self.file

    def close(self) -> None:
        if self.file is not None:
            self.file.close()
        self.file = None


class _FileEntry(NamedTuple):
    """An `Entry` of a safetensors file."""

    name: str
    declared: Form | Unreadable
    opened: _OpenFile
    path: str
    start: int

    @property
    def form(self) -> Form:
        if isinstance(self.declared, Unreadable):
            raise unreadable_error(repr(self.path), self.name, self.declared.dtype)
        return self.declared

    def describe(self) -> str:
        return str(self.declared)

    def read(self) -> HostArray:
        """Copy the bytes. A mapped file would count twice in memory, and could change later."""
        array = aligned_empty(self.form.shape, self.form.dtype)
        unread = array.reshape(-1).view(np.uint8).data
        file = self.opened.switch_to(self.path)
        file.seek(self.start)
        while unread:
            if not (count := file.readinto(unread)):
                raise ValueError(f"{self.path!r} was truncated while it was being read.")
            unread = unread[count:]
        return array


def _open_file(path: Path, opened: _OpenFile) -> Contents:
    """List one file's entries in the order of their data. Raises if the file is damaged."""
    file = opened.switch_to(str(path))
    size = os.fstat(file.fileno()).st_size
    header, start = _read_header(file, str(path), size)
    metadata = header.get(METADATA)
    version = metadata.get(VERSION_KEY) if isinstance(metadata, dict) else None
    _check_version(version, str(path))
    try:
        forms, expected_size = decode_header(header, start)
        if size > expected_size:
            raise ValueError(
                f"it has {size:,} bytes, and its header accounts for {expected_size:,}"
            )
    except ValueError as error:
        raise ValueError(f"Cannot read {str(path)!r}: {error}.") from None
    if size < expected_size:
        raise _truncated_error(str(path), size, expected_size)
    entries: dict[str, Entry] = {
        name: _FileEntry(name, form, opened, str(path), start + header[name]["data_offsets"][0])
        for name, form in forms.items()
    }
    own = {
        key: text for key, text in (metadata or {}).items() if not key.startswith(RESERVED_PREFIX)
    }
    return Contents(repr(str(path)), entries, {}, own, version is None, path.parent)


def _read_header(file: io.FileIO, name: str, size: int) -> tuple[dict[str, Any], int]:
    """Return the parsed header, and the offset at which the arrays start."""
    file.seek(0)
    first = file.read(32)
    if not first:
        raise ValueError(f"{name!r} is empty. Save, copy or download it again.")
    length = int.from_bytes(first[:8], "little")
    if first[8:].lstrip()[:1] not in (b"{", b"") or length > max(size, LARGEST_JSON):
        raise ValueError(f"{name!r} is not a safetensors file.{_guess_format(Path(name), first)}")
    if length > LARGEST_JSON:
        raise ValueError(
            f"The header of {name!r} has {length:,} bytes, and the limit is {LARGEST_JSON:,}."
        )
    if size < 8 + length:
        raise _truncated_error(name, size, 8 + length)
    file.seek(8)
    try:
        if not isinstance(header := parse_json(file.read(length).decode()), dict):
            raise ValueError("it is not an object")
    except ValueError as error:
        raise ValueError(
            f"{name!r} is damaged, or is not a safetensors file. In its JSON header: {error}."
        ) from None
    return header, 8 + length


def _check_version(version: object, name: str) -> None:
    """Raise if the file's format is too new to read. Other libraries' files have no version."""
    if version is None or version in [str(n) for n in range(1, VERSION + 1)]:
        return
    raise ValueError(
        f"{name!r} is in format version {printable(str(version))}, and this treemod reads up to "
        f"version {VERSION}. A newer treemod wrote it: upgrade to open it."
    )


def _truncated_error(name: str, size: int, expected_size: int) -> ValueError:
    return ValueError(
        f"{name!r} is truncated: it has {size:,} bytes, and its header needs {expected_size:,}. "
        "Copy or download it again."
    )


# Reading an index.


class _FileIndex(NamedTuple):
    """The contents of an index."""

    files: dict[str, str]  # the file that holds each entry
    metadata: dict[str, str]


def _is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None


def _open_shards(path: Path, opened: _OpenFile) -> Contents:
    """List the entries of all the shards of an index."""
    index, notes = _read_index(path)
    parts = {p: _open_file(path.parent / p, opened) for p in dict.fromkeys(index.values())}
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
    is_external = all(each.is_external for each in parts.values())
    return Contents(repr(str(path)), entries, {}, metadata | notes, is_external, path.parent)


def _read_index(path: Path) -> _FileIndex:
    """Read an index, and check that its shards are safetensors files and are all there."""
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


def _parse_index(path: Path) -> _FileIndex:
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
    return _FileIndex(files, {key: text for key, text in notes if isinstance(text, str)})


def _leads_outside(name: str) -> bool:
    """Whether a relative path could leave its folder.

    Links are not followed, since every file in a Hugging Face cache is a link out of its folder.
    """
    spelling = PureWindowsPath(name)  # this class parses both kinds of slash, and drives
    return bool(spelling.anchor) or ".." in spelling.parts


# Choosing among the files of a folder.


def _choose_file(folder: Path) -> Path:
    """Choose the file or the index to load from a folder, by the rules in `tm.load`'s docstring."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    found = [name for name in names if _is_safetensors(name)]
    if "config.json" in names and (named := _file_named_by_config(folder / "config.json", found)):
        return named
    if not found:
        raise _no_safetensors_error(folder, names)
    usual = _keep_preferred(found)
    if len({*map(_stem, usual)}) > 1:
        raise ValueError(
            f"The folder {str(folder)!r} has {listing(map(repr, usual))}, and no index that joins "
            "them. Name one file, or download the index."
        )
    if len(usual) > 1:  # saving to a folder again may leave an old index whose shards are gone
        usual = [n for n in usual if not _is_index(n) or _has_shards(folder / n, found)] or usual
    if len(usual) > 1:
        raise ValueError(
            f"The folder {str(folder)!r} holds more than one checkpoint: "
            f"{listing(map(repr, usual))}. Name the one to load in place of the folder, or delete "
            "the older one."
        )
    return folder / usual[0]


def _file_named_by_config(path: Path, found: list[str]) -> Path | None:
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


def _keep_preferred(names: list[str]) -> list[str]:
    """Narrow a folder's files to those with the most usual name. More than one may remain."""
    if any(map(_is_index, names)):
        names = [name for name in names if not _SHARD.search(name)]
    stems = {*map(_stem, names)}
    copies = {stem for stem in stems if (found := _PRECISION.fullmatch(stem)) and found[1] in stems}
    names = [name for name in names if _stem(name) not in copies]
    joined = {_stem(name) for name in names if name.endswith(".safetensors.index.json")}
    for wanted in (*({stem} for stem in _MODELS), joined, *({stem} for stem in _ADAPTERS)):
        if usual := [name for name in names if _stem(name) in wanted]:
            return usual
    return names


def _is_safetensors(name: str) -> bool:
    return name.endswith(".safetensors") or (_is_index(name) and ".safetensors." in name)


def _stem(name: str) -> str:
    """What a file and an index of the same weights share, such as `model` or `model.fp16`."""
    index = _INDEX.fullmatch(name)
    return "".join(index.groups("")) if index else name.rpartition(".")[0]


def _has_shards(index: Path, found: list[str]) -> bool:
    """Whether the folder has any shard of an index. If the index is damaged, any shard counts."""
    try:
        parts = {index.parent / part for part in _parse_index(index).files.values()}
    except ValueError:
        return any(map(_SHARD.search, found))
    return any(map(os.path.isfile, parts - {index.with_name(f"{_stem(index.name)}.safetensors")}))


# Advice for a source that is missing, or is in another format.


def _guess_path(path: Path) -> str:
    """Advice for a path that does not exist, after a space."""
    if path.is_symlink():
        return f" It is a link to {os.readlink(path)!r}, which is gone."
    if path.with_suffix(".safetensors").is_file():
        return f" Did you mean {path.with_suffix('.safetensors').name!r}?"
    with contextlib.suppress(OSError):
        return nearest(path.name, os.listdir(path.parent))
    return " To load from huggingface.co, pass the folder that `snapshot_download(name)` returns."


def _no_safetensors_error(folder: Path, names: list[str]) -> FileNotFoundError:
    advice: list[str] = []
    if inner := sorted({file.parent.name for file in folder.glob("[!.]*/*.safetensors")}):
        advice.append(f"Name one of its folders that does: {listing(map(repr, inner))}.")
    if others := [name for name in names if name.endswith(_OTHER_SUFFIXES) or _is_index(name)]:
        # Training leaves other pickles beside the weights, such as `training_args.bin`.
        name = min(others, key=lambda n: ("model" not in n, len(_stem(n)), _is_index(n)))
        advice.append(f"It has {name!r}. {_advice_for(folder / name)}")
    said = " ".join(advice) or f"It holds {listing(map(repr, names)) or 'nothing'}."
    return FileNotFoundError(f"The folder {str(folder)!r} has no .safetensors file. {said}")


def _guess_format(path: Path, start: bytes) -> str:
    """Advice for a file that starts with these bytes, after a space. Empty if they are unknown."""
    if start.startswith(b"version https://git-lfs"):
        return " It looks like a Git LFS pointer. Fetch the weights with `git lfs pull`."
    if start.startswith(b"PK\x03\x04"):
        return f" It looks like a zip archive. {_how_to_load(path)}"
    if start.startswith(_PICKLES):
        return f" It looks like a pickle, which is never loaded by treemod. {_how_to_load(path)}"
    return ""


def _advice_for(file: Path) -> str:
    """How to load a file of another format, or an index of such files."""
    if not _is_index(file.name):
        return _how_to_load(file)
    parts = sorted({*_parse_index(file).files.values()})
    return _how_to_load(*(file.parent / part for part in parts))


def _how_to_load(*files: Path) -> str:
    """Advice with the code that loads a NumPy or PyTorch file, or the shards of one."""
    names = [str(file) for file in files]
    if [file.suffix for file in files] == [".npz"]:
        return f"Have NumPy read it:\n    tm.load(model, numpy.load({names[0]!r}))"
    read = "torch.load({}, map_location='cpu', weights_only=True)"
    source = f"{{k: v for file in {names} for k, v in {read.format('file')}.items()}}"
    if len(names) == 1:
        source = read.format(repr(names[0]))
    if [file.stem for file in files] == ["adapter_model"]:  # a mapping would lose PEFT's config
        converted = str(files[0].with_suffix(".safetensors"))
        line = f"safetensors.torch.save_file({source}, {converted!r})"
        return f"If PEFT saved it, convert it, and then load the folder:\n    {line}"
    line = f"tm.load(model, {source}, **tm.from_torch(model))"
    return f"If PyTorch saved it, have PyTorch read it:\n    {line}"
