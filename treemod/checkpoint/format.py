"""The saved format: one safetensors entry for each leaf, and a version."""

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

# The saved format: safetensors, with a version and a way to hold the dtypes that it lacks.


HostArray: TypeAlias = np.ndarray[Any, Any]

VERSION = 1
METADATA = "__metadata__"
OUR_KEYS = "treemod."  # the start of every key of the metadata that is not the user's
VERSION_KEY = "treemod.format"
DTYPES_KEY = "treemod.dtypes"
LARGEST_JSON = 100_000_000  # bytes of a header, an index or a config; safetensors has this limit
DEEPEST_JSON = 64

# Only the codes that every supported release of safetensors knows are written.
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
    """An array as it is on the host. Keys are their `uint32` data, with one more axis."""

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
    """An array of a dtype that is not read."""

    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return shape_text(self.dtype, self.shape)


def form_of(leaf: Any) -> Form | None:
    """The form of an array, a shape or a Python number. None for anything else."""
    if isinstance(leaf, int | float | complex | np.generic):
        leaf = np.asarray(leaf)
    if not isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return None
    dtype, shape = leaf.dtype, tuple(leaf.shape)
    if not isinstance(dtype, np.dtype):
        is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
        return Form(np.dtype("uint32"), shape + _key_shape(dtype), str(dtype)) if is_key else None
    return Form(dtype.newbyteorder("="), shape) if category(dtype) else None


@functools.cache
def _key_shape(dtype: DType) -> tuple[int, ...]:
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype)).shape


@functools.cache
def category(dtype: DType) -> type | None:
    """The sort of number that a dtype holds, if it holds numbers."""
    sorts = (np.bool_, np.integer, np.floating, np.complexfloating)
    found = (sort for sort in sorts if dtype.kind != "m" and jnp.issubdtype(dtype, sort))
    return next(found, None)


def encode_header(forms: Mapping[str, Form], metadata: Mapping[str, str]) -> bytes:
    """All that comes before the data, for arrays that follow in this order."""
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


def parse_json(text: str | bytes) -> Any:
    """Raises a `ValueError` that says where the text is wrong, or that it nests too deeply."""
    with contextlib.suppress(RecursionError):
        level = [value := json.loads(text)]
        for _ in range(DEEPEST_JSON + 1):
            nests = [each for each in level if isinstance(each, dict | list)]
            if not nests:
                return value
            level = [x for nest in nests for x in (nest.values() if type(nest) is dict else nest)]
    raise ValueError(f"it is nested deeper than the limit of {DEEPEST_JSON} levels")


def decode_forms(header: Mapping[str, Any]) -> dict[str, Form | Unreadable]:
    """The form of each entry of a valid safetensors header."""
    dtypes = parse_json((header.get(METADATA) or {}).get(DTYPES_KEY, "{}"))
    if not isinstance(dtypes, dict):
        raise ValueError(f"its {DTYPES_KEY!r} is not a JSON object")
    return {
        name: _decode(entry["dtype"], tuple(entry["shape"]), dtypes.get(name))
        for name, entry in header.items()
        if name != METADATA
    }


def _decode(code: str, shape: tuple[int, ...], true: Any) -> Form | Unreadable:
    if true is None and code in READABLE:
        return Form(np.dtype(READABLE[code]), shape)
    if code == "U32" and shape and str(true).startswith("key<"):
        return Form(np.dtype("uint32"), shape, true)
    if code == "U8" and isinstance(true, str) and true in np.sctypeDict:
        dtype = np.dtype(true)
        if category(dtype) and shape[-1:] == (dtype.itemsize,):
            return Form(dtype, shape[:-1])
    return Unreadable(str(true or code), shape)


# What `load` reads from, be it files or a mapping: entries by name.


class Entry(Protocol):
    @property
    def form(self) -> Form:
        """Raises if the entry's dtype cannot be read, so ask only of one that is wanted."""
        ...

    def describe(self) -> str:
        """The dtype and shape, even of an array that cannot be read."""
        ...

    def read(self) -> HostArray:
        """The array, in memory of its own."""
        ...


class Contents(NamedTuple):
    title: str  # for messages
    entries: dict[str, Entry]
    aliases: dict[str, Entry]  # the other names of entries that were shared when they were saved
    metadata: dict[str, str]
    foreign: bool  # whether something other than `save` made them
    folder: Path | None  # that of the files; None for a mapping
    prefix: str = ""  # what has been taken off every name

    @property
    def is_file(self) -> bool:
        return self.folder is not None

    @property
    def noun(self) -> str:
        return "file" if self.is_file else "mapping"

    def beneath(self, prefix: str) -> "Contents":
        """Only what is at or beneath a name, as seen from there."""
        if not isinstance(prefix, str):
            raise TypeError(f"`prefix` is a name, such as 'model', not {brief(prefix)}.")
        if not (prefix := prefix.removesuffix(".")):
            return self
        entries, aliases = (
            {n[len(prefix) + 1 :]: e for n, e in each.items() if f"{n}.".startswith(f"{prefix}.")}
            for each in (self.entries, self.aliases)
        )
        if not entries and not aliases:
            depth = prefix.count(".") + 1
            starts = dict.fromkeys(".".join(name.split(".")[:depth]) for name in self.entries)
            raise ValueError(
                f"`prefix={prefix!r}` matches no entry of {self.title}. Give one of the names that "
                f"it has, or no prefix: {listing(map(repr, starts)) or 'it is empty'}."
            )
        return self._replace(entries=entries, aliases=aliases, prefix=f"{prefix}.")


def unreadable(title: str, name: str, dtype: object) -> ValueError:
    return ValueError(
        f"Cannot read {title}: {name!r} has the dtype {printable(str(dtype))}, which treemod does "
        "not read. Convert it with the library that made it, or have `rename` give None to skip it."
    )


# What saving and loading both ask of a tree's leaves.


def checked_form(site: Site, verb: str) -> Form:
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
