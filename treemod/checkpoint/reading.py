"""Read safetensors files, an array at a time, with one file open and none mapped."""

import io
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treemod.checkpoint.contents import Contents, Entry, unreadable
from treemod.checkpoint.format import (
    LARGEST_JSON,
    METADATA,
    OUR_KEYS,
    VERSION,
    VERSION_KEY,
    Form,
    HostArray,
    Unreadable,
    decode_forms,
    parse_json,
)
from treemod.checkpoint.other_formats import guess_format
from treemod.core.wording import printable
from treemod.run.sampling import aligned_empty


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
