"""What a checkpoint holds, and how the header of a safetensors file describes it.

A file is the length of its header in 8 bytes, the header as JSON, and then the bytes of each array.
The docstring of `tm.save` specifies what treemod adds to that.

treemod reads and writes this format itself, and does not import the `safetensors` package, so that
neither direction holds a second copy of the model. That package's writer needs every array on the
host at once, and its reader maps the whole file into memory.
"""

import contextlib
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.arrays import DType, is_tracer
from treemod.core.paths import Site
from treemod.core.wording import brief, listing, printable, shape_text

HostArray: TypeAlias = np.ndarray[Any, Any]

VERSION = 1
METADATA = "__metadata__"
RESERVED_PREFIX = "treemod."  # metadata keys that start with this are not the user's
VERSION_KEY = "treemod.format"
DTYPES_KEY = "treemod.dtypes"
LARGEST_JSON = 100_000_000  # bytes of a header, an index or a config; safetensors has this limit
DEEPEST_JSON = 64

# safetensors' code for each dtype. We write only codes that all its supported releases can read.
_WRITTEN = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
READABLE = {code: name for name, code in _WRITTEN.items()} | {
    "C64": "complex64",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
}


class Form(NamedTuple):
    """The dtype and shape of an array as NumPy holds it.

    NumPy has no random keys, so those are held as their `uint32` data, which has one more axis.
    """

    dtype: DType
    shape: tuple[int, ...]
    key: str | None = None  # the dtype of the keys, such as "key<fry>"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        dtype, shape = (self.key, self.shape[:-1]) if self.key else (self.dtype, self.shape)
        return shape_text(dtype, shape)


class Unreadable(NamedTuple):
    """Stands in for the `Form` of an entry whose dtype treemod cannot read."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return shape_text(self.dtype, self.shape)


def form_of(leaf: Any) -> Form | None:
    """The form of an array, a `ShapeDtypeStruct` or a Python number. None for anything else."""
    if isinstance(leaf, int | float | complex | np.generic):
        leaf = np.asarray(leaf)
    if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return None
    dtype, shape = leaf.dtype, tuple(leaf.shape)
    if not isinstance(dtype, np.dtype):
        is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
        return Form(np.dtype("uint32"), shape + _key_shape(dtype), str(dtype)) if is_key else None
    return Form(dtype.newbyteorder("="), shape) if number_class(dtype) else None


def checked_form(site: Site, verb: str) -> Form:
    """The form of a leaf. Raises if a checkpoint cannot hold it. `verb` is "save" or "load"."""
    start = f"Cannot {verb} {site.path!r}" if site.path else f"Cannot {verb} this tree"
    if is_tracer(site.value):
        raise TypeError(
            f"{start}: it is traced by a JAX transform, such as `jit`. Call `tm.{verb}` outside."
        )
    if (form := form_of(site.value)) is None:
        raise TypeError(
            f"{start}: it is {brief(site.value)}, and a checkpoint holds only arrays of numbers, "
            "keys, and Python numbers of up to 64 bits. Keep other values in a file of their own."
        )
    return form


@functools.cache
def _key_shape(dtype: DType) -> tuple[int, ...]:
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype)).shape


@functools.cache
def number_class(dtype: DType) -> type | None:
    """Whether a dtype is boolean, integer, floating or complex, as NumPy's class; else None."""
    classes = (np.bool_, np.integer, np.floating, np.complexfloating)
    found = (cls for cls in classes if dtype.kind != "m" and jnp.issubdtype(dtype, cls))
    return next(found, None)


class Entry(Protocol):
    """One array of a file or a mapping, which has not been read yet."""

    @property
    def form(self) -> Form:
        """Raises if the dtype cannot be read, so use it only for an entry that is to be loaded."""
        ...

    def describe(self) -> str:
        """The dtype and shape, even of an array that cannot be read."""
        ...

    def read(self) -> HostArray:
        """Read the array into new memory, which the caller may keep or change."""
        ...


class Contents(NamedTuple):
    """The entries of a checkpoint by name, whether it is on disk or is a mapping."""

    title: str  # what error messages call the source
    entries: dict[str, Entry]
    other_names: dict[str, Entry]  # more names for entries that PyTorch shared and stored only once
    metadata: dict[str, str]
    is_external: bool  # whether the source is anything but a file that `tm.save` wrote
    folder: Path | None  # the folder that holds the files, or None for a mapping
    prefix: str = ""  # what has been taken off every name

    @property
    def is_file(self) -> bool:
        return self.folder is not None

    @property
    def noun(self) -> str:
        return "file" if self.is_file else "mapping"

    def beneath(self, prefix: str) -> "Contents":
        """Keep only the entries at or beneath `prefix`, and take it off their names."""
        if not isinstance(prefix, str):
            raise TypeError(f"`prefix` is a name, such as 'model', not {brief(prefix)}.")
        if not (prefix := prefix.removesuffix(".")):
            return self
        entries, other_names = (
            {n[len(prefix) + 1 :]: e for n, e in each.items() if f"{n}.".startswith(f"{prefix}.")}
            for each in (self.entries, self.other_names)
        )
        if not entries and not other_names:
            depth = prefix.count(".") + 1
            starts = dict.fromkeys(".".join(name.split(".")[:depth]) for name in self.entries)
            raise ValueError(
                f"`prefix={prefix!r}` matches no entry of {self.title}. Give one of the names that "
                f"it has, or no prefix: {listing(map(repr, starts)) or 'it is empty'}."
            )
        return self._replace(entries=entries, other_names=other_names, prefix=f"{prefix}.")


def unreadable_error(title: str, name: str, dtype: object) -> ValueError:
    return ValueError(
        f"Cannot read {title}: {name!r} has the dtype {printable(str(dtype))}, which treemod does "
        "not read. Convert it with the library that made it, or have `rename` give None to skip it."
    )


# Writing and reading the header.


def encode_header(forms: Mapping[str, Form], metadata: Mapping[str, str]) -> bytes:
    """The bytes that start a file whose arrays have these forms, and follow in this order."""
    entries: dict[str, object] = {}
    dtypes: dict[str, str] = {}
    start = 0
    for name, form in forms.items():
        code, shape = _WRITTEN.get(form.dtype.name), form.shape
        if form.key or code is None:
            dtypes[name] = form.key or form.dtype.name
        if code is None:
            code, shape = "U8", (*shape, form.dtype.itemsize)
        end = start + form.nbytes
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
        start = end
    ours = {VERSION_KEY: str(VERSION), DTYPES_KEY: json.dumps(dtypes, ensure_ascii=False)}
    entries = {METADATA: {**ours, **metadata}, **entries}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > LARGEST_JSON:
        raise ValueError(
            f"The paths of these {len(forms):,} leaves, with the metadata, are more than one "
            "safetensors file can list. Save the tree in parts, or with less metadata."
        )
    return len(header).to_bytes(8, "little") + header


def decode_header(header: dict[str, Any], start: int) -> tuple[dict[str, Form | Unreadable], int]:
    """Check a header. Return its forms in file order, and the size that the file should have.

    `start` is where the arrays begin. They must follow one another, with no gap or overlap.
    safetensors makes these checks too, but only on a file that it has mapped whole.
    """
    metadata = header.get(METADATA) or {}
    if not isinstance(metadata, dict) or any(type(text) is not str for text in metadata.values()):
        raise ValueError("its metadata is not text by name")
    offsets = {
        name: _checked_offsets(name, entry) for name, entry in header.items() if name != METADATA
    }
    forms, end = _decode_forms(header), 0
    forms = {name: forms[name] for name in sorted(offsets, key=offsets.__getitem__)}
    for name, form in forms.items():
        first, last = offsets[name]
        if first != end or (isinstance(form, Form) and last - first != form.nbytes):
            raise ValueError(f"the offsets of {name!r} do not fit its shape, or the other entries")
        end = last
    return forms, start + end


def _checked_offsets(name: str, entry: Any) -> tuple[int, int]:
    if isinstance(entry, dict) and isinstance(entry.get("dtype"), str):
        shape, offsets = entry.get("shape"), entry.get("data_offsets")
        if isinstance(shape, list) and isinstance(offsets, list) and len(offsets) == 2:
            are_sizes = all(type(n) is int and 0 <= n < 2**63 for n in shape + offsets)
            if are_sizes and offsets[0] <= offsets[1] and len(shape) <= 64:  # NumPy's limit
                return offsets[0], offsets[1]
    raise ValueError(f"{name!r} lacks a valid dtype, shape or pair of offsets")


def _decode_forms(header: Mapping[str, Any]) -> dict[str, Form | Unreadable]:
    """The form of each entry of a header whose fields have the right types."""
    dtypes = parse_json((header.get(METADATA) or {}).get(DTYPES_KEY, "{}"))
    if not isinstance(dtypes, dict):
        raise ValueError(f"its {DTYPES_KEY!r} is not a JSON object")
    return {
        name: _decode_form(entry["dtype"], tuple(entry["shape"]), dtypes.get(name))
        for name, entry in header.items()
        if name != METADATA
    }


def _decode_form(code: str, shape: tuple[int, ...], true_dtype: Any) -> Form | Unreadable:
    """`true_dtype` is what our metadata notes for an entry that is stored as another dtype."""
    if true_dtype is None and code in READABLE:
        return Form(np.dtype(READABLE[code]), shape)
    if code == "U32" and shape and str(true_dtype).startswith("key<"):
        return Form(np.dtype("uint32"), shape, true_dtype)
    if code == "U8" and isinstance(true_dtype, str) and true_dtype in np.sctypeDict:
        dtype = np.dtype(true_dtype)
        if number_class(dtype) and shape[-1:] == (dtype.itemsize,):
            return Form(dtype, shape[:-1])
    return Unreadable(str(true_dtype or code), shape)


def parse_json(text: str | bytes) -> Any:
    """Parse untrusted JSON. Raises `ValueError` if it is malformed, or is nested too deeply."""
    with contextlib.suppress(RecursionError):
        level = [value := json.loads(text)]
        for _ in range(DEEPEST_JSON + 1):
            containers = [each for each in level if isinstance(each, dict | list)]
            if not containers:
                return value
            level = [
                x
                for container in containers
                for x in (container.values() if type(container) is dict else container)
            ]
    raise ValueError(f"it is nested deeper than the limit of {DEEPEST_JSON} levels")
