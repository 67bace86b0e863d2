"""Find and read the files of a checkpoint: one file, an index of several, or a folder."""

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
    OUR_KEYS,
    VERSION,
    VERSION_KEY,
    Contents,
    Entry,
    Form,
    HostArray,
    Unreadable,
    decode_forms,
    parse_json,
    unreadable,
)
from treemod.core.wording import brief, listing, nearest, printable
from treemod.init.sampling import aligned_empty

# What to say of a file that is not safetensors.


SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".npz")

_PICKLES = tuple(bytes([0x80, protocol]) for protocol in range(2, 6))


def guess_format(path: Path, start: bytes) -> str:
    """Sentences, with a leading space, on a file that starts with these bytes; empty if unknown."""
    if start.startswith(b"version https://git-lfs"):
        return " It looks like a Git LFS pointer. Fetch the weights with `git lfs pull`."
    if start.startswith(b"PK\x03\x04"):
        return f" It looks like a zip archive. {how_to_load(path)}"
    if start.startswith(_PICKLES):
        return f" It looks like a pickle, which is never loaded by treemod. {how_to_load(path)}"
    return ""


def how_to_load(*files: Path) -> str:
    """The line that loads a file of NumPy's or PyTorch's, or the shards of one."""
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


# Which file of a Hugging Face folder is the checkpoint, and which files its index joins.


# What transformers, diffusers and PEFT call their weights, in order of preference.
_MODELS = ("model", "diffusion_pytorch_model")
_ADAPTERS = ("adapter_model", "pytorch_lora_weights")
# A variant, such as `fp16`, comes after "index", or in older folders of diffusers, before it.
_INDEX = re.compile(r"(.*)\.(?:safetensors|bin)(\.[^.]+)?\.index(\.[^.]+)?\.json")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_PRECISION = re.compile(r"(.*)\.(?:fp|bf)\d+")


class FileIndex(NamedTuple):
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


def read_index(path: Path) -> FileIndex:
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


def _parse_index(path: Path) -> FileIndex:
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
    return FileIndex(files, {key: text for key, text in notes if isinstance(text, str)})


# Read safetensors files, an array at a time, with one file open and none mapped.


class OpenFile:
    """Holds the file that was last read. A checkpoint may have more than a process can open."""

    def __init__(self) -> None:
        self.file: io.FileIO | None = None
        self.versions: dict[str, tuple[int, ...]] = {}  # of each file, as it was first opened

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


class _Stored(NamedTuple):
    """One array of a file."""

    name: str
    declared: Form | Unreadable
    opened: OpenFile
    path: str
    start: int

    @property
    def form(self) -> Form:
        if isinstance(self.declared, Unreadable):
            raise unreadable(repr(self.path), self.name, self.declared.dtype)
        return self.declared

    def describe(self) -> str:
        return str(self.declared)

    def read(self) -> HostArray:
        """A copy: a mapped file would count twice in memory, and could change."""
        array = aligned_empty(self.form.shape, self.form.dtype)
        unread = array.reshape(-1).view(np.uint8).data
        file = self.opened.switch_to(self.path)
        file.seek(self.start)
        while unread:
            if not (count := file.readinto(unread)):
                raise ValueError(f"{self.path!r} was truncated while it was being read.")
            unread = unread[count:]
        return array


def read_contents(path: Path, opened: OpenFile) -> Contents:
    """A file's entries, in the order of their data, once it is known to be whole and readable."""
    file = opened.switch_to(str(path))
    size = os.fstat(file.fileno()).st_size
    header, start = _read_header(file, str(path), size)
    metadata = header.get(METADATA)
    native = isinstance(metadata, dict) and _check_version(metadata.get(VERSION_KEY), str(path))
    try:
        forms, whole = _checked_forms(header, start)
        if size > whole:
            raise ValueError(f"it has {size:,} bytes, and its header accounts for {whole:,}")
    except ValueError as error:
        raise ValueError(f"Cannot read {str(path)!r}: {error}.") from None
    if size < whole:
        raise _truncated(str(path), size, whole)
    entries: dict[str, Entry] = {
        name: _Stored(name, form, opened, str(path), start + header[name]["data_offsets"][0])
        for name, form in forms.items()
    }
    own = {key: text for key, text in (metadata or {}).items() if not key.startswith(OUR_KEYS)}
    return Contents(repr(str(path)), entries, {}, own, not native, path.parent)


def _read_header(file: io.FileIO, name: str, size: int) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts."""
    file.seek(0)
    first = file.read(32)
    if not first:
        raise ValueError(f"{name!r} is empty. Save, copy or download it again.")
    length = int.from_bytes(first[:8], "little")
    if first[8:].lstrip()[:1] not in (b"{", b"") or length > max(size, LARGEST_JSON):
        raise ValueError(f"{name!r} is not a safetensors file.{guess_format(Path(name), first)}")
    if length > LARGEST_JSON:
        raise ValueError(
            f"The header of {name!r} has {length:,} bytes, and the limit is {LARGEST_JSON:,}."
        )
    if size < 8 + length:
        raise _truncated(name, size, 8 + length)
    file.seek(8)
    try:
        if not isinstance(header := parse_json(file.read(length).decode()), dict):
            raise ValueError("it is not an object")
    except ValueError as error:
        raise ValueError(
            f"{name!r} is damaged, or is not a safetensors file. In its JSON header: {error}."
        ) from None
    return header, 8 + length


def _checked_forms(header: dict[str, Any], start: int) -> tuple[dict[str, Form | Unreadable], int]:
    """The forms in the order of their data, and the size that the file should have.

    safetensors makes these checks too, but only of a file that it has mapped whole.
    """
    metadata = header.get(METADATA) or {}
    if not isinstance(metadata, dict) or any(type(text) is not str for text in metadata.values()):
        raise ValueError("its metadata is not text by name")
    offsets = {name: _offsets(name, entry) for name, entry in header.items() if name != METADATA}
    forms, end = decode_forms(header), 0
    forms = {name: forms[name] for name in sorted(offsets, key=offsets.__getitem__)}
    for name, form in forms.items():
        first, last = offsets[name]
        if first != end or (isinstance(form, Form) and last - first != form.nbytes):
            raise ValueError(f"the offsets of {name!r} do not fit its shape, or the other entries")
        end = last
    return forms, start + end


def _offsets(name: str, entry: Any) -> tuple[int, int]:
    if isinstance(entry, dict) and isinstance(entry.get("dtype"), str):
        shape, offsets = entry.get("shape"), entry.get("data_offsets")
        if isinstance(shape, list) and isinstance(offsets, list) and len(offsets) == 2:
            are_sizes = all(type(n) is int and 0 <= n < 2**63 for n in shape + offsets)
            if are_sizes and offsets[0] <= offsets[1] and len(shape) <= 64:  # NumPy's limit
                return offsets[0], offsets[1]
    raise ValueError(f"{name!r} lacks a valid dtype, shape or pair of offsets")


def _check_version(version: object, name: str) -> bool:
    """Whether the file has a format version, which must be one that can be read."""
    if version is None or version in [str(n) for n in range(1, VERSION + 1)]:
        return version is not None
    raise ValueError(
        f"{name!r} is in format version {printable(str(version))}, and this treemod reads up to "
        f"version {VERSION}. A newer treemod wrote it: upgrade to open it."
    )


def _truncated(name: str, size: int, whole: int) -> ValueError:
    return ValueError(
        f"{name!r} is truncated: it has {size:,} bytes, and its header needs {whole:,}. "
        "Copy or download it again."
    )


# Open the files of a checkpoint: one file, an index of several, or a folder with either.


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
