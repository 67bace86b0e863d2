"""Read one safetensors file, an array at a time."""

import io
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treemod.checkpoint.contents import Contents, Entry, unreadable
from treemod.checkpoint.format import (
    LARGEST_HEADER,
    METADATA,
    OUR_KEYS,
    VERSION,
    VERSION_KEY,
    Form,
    HostArray,
    Unreadable,
    decode_forms,
)
from treemod.checkpoint.other_formats import guess_format
from treemod.run.sampling import aligned_empty


class _Stored(NamedTuple):
    """One array of an open file."""

    name: str
    declared: Form | Unreadable
    file: io.FileIO
    start: int

    @property
    def form(self) -> Form:
        if isinstance(self.declared, Unreadable):
            raise unreadable(repr(str(self.file.name)), self.name, self.declared.dtype)
        return self.declared

    def describe(self) -> str:
        return str(self.declared)

    def read(self) -> HostArray:
        """A copy: a mapped file would count twice in memory, and could change."""
        array = aligned_empty(self.form.shape, self.form.dtype)
        unread = array.reshape(-1).view(np.uint8).data
        self.file.seek(self.start)
        while unread:
            if not (count := self.file.readinto(unread)):
                raise ValueError(f"{str(self.file.name)!r} was truncated while it was being read.")
            unread = unread[count:]
        return array


def read_contents(file: io.FileIO, path: Path) -> Contents:
    """A file's entries, in the order of their data, once it is known to be whole and readable."""
    from safetensors import SafetensorError, safe_open

    size = os.fstat(file.fileno()).st_size
    header, start = _read_header(file, str(path), size)
    metadata = header.get(METADATA)
    native = isinstance(metadata, dict) and _check_version(metadata.get(VERSION_KEY), str(path))
    if size < (whole := start + _data_size(header)):
        raise _truncated(str(path), size, whole)
    try:
        with safe_open(path, "numpy"):  # checks every offset against the shapes and the size
            forms = decode_forms(header)
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"Cannot read {str(path)!r}: {error}.") from None
    starts = {name: start + header[name]["data_offsets"][0] for name in forms}
    entries: dict[str, Entry] = {
        name: _Stored(name, forms[name], file, starts[name])
        for name in sorted(forms, key=starts.__getitem__)
    }
    own = {key: text for key, text in (metadata or {}).items() if not key.startswith(OUR_KEYS)}
    return Contents(repr(str(path)), entries, {}, own, not native)


def _read_header(file: io.FileIO, name: str, size: int) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts."""
    first = file.read(32)
    if not first:
        raise ValueError(f"{name!r} is empty. Save, copy or download it again.")
    length = int.from_bytes(first[:8], "little")
    if length > LARGEST_HEADER or first[8:9] not in (b"{", b""):
        raise ValueError(f"{name!r} is not a safetensors file.{guess_format(Path(name), first)}")
    if size < 8 + length:
        raise _truncated(name, size, 8 + length)
    file.seek(8)
    try:
        return json.loads(file.read(length).decode()), 8 + length
    except (ValueError, RecursionError):
        raise ValueError(
            f"{name!r} is damaged, or is not a safetensors file: its header is not JSON."
        ) from None


def _check_version(version: object, name: str) -> bool:
    """Whether the file has a format version, which must be one that can be read."""
    if version is None or version in [str(n) for n in range(1, VERSION + 1)]:
        return version is not None
    raise ValueError(
        f"{name!r} is in format version {version}, and this treemod reads up to version {VERSION}. "
        "A newer treemod wrote it: upgrade to open it."
    )


def _data_size(header: dict[str, Any]) -> int:
    try:
        return max(int(v["data_offsets"][1]) for k, v in header.items() if k != METADATA)
    except (LookupError, TypeError, ValueError, OverflowError):
        return 0  # there are no entries, or safetensors will say what is wrong with them


def _truncated(name: str, size: int, whole: int) -> ValueError:
    return ValueError(
        f"{name!r} is truncated: it has {size:,} bytes, and its header needs {whole:,}. "
        "Copy or download it again."
    )
