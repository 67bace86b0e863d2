"""`save` and `metadata`: write a tree's leaves to one file, and read back the text saved there."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from treemod.checkpoint.files import as_path, open_checkpoint
from treemod.checkpoint.format import (
    METADATA,
    RESERVED_PREFIX,
    Form,
    HostArray,
    checked_form,
    encode_header,
)
from treemod.core.arrays import is_donated
from treemod.core.paths import Site, by_path, walk
from treemod.core.wording import brief, listing
from treemod.placement.transfers import on_host, require_whole
from treemod.tracebacks import entry_point


@entry_point
def save(
    tree: Any, path: str | os.PathLike[str], *, metadata: Mapping[str, str] | None = None
) -> None:
    """Write a tree's leaves to one safetensors file, each under its path.

    Static fields are not saved, nor leaves that a filter took out. Arrays are written one at a
    time, so there is no second copy of the model in memory.

    The file is replaced atomically: if the save fails or is killed, the old one stays whole. Its
    permissions are kept, and symlinks are followed. Only a killed process leaves something behind:
    a hidden `.NAME.*.tmp`, which you can delete.

    Args:
        tree: A module, or any pytree of modules, arrays and Python numbers, such as
            `{"model": model, "opt": opt, "step": 7}`.
        path: The file to write, in a folder that exists.
        metadata: Your own text to keep in the file, by name. `tm.metadata` reads it.

    Raises:
        ValueError: If a leaf has no value in this process (it is uninitialized, meta, donated or
            split over several hosts), two leaves have one path, or a key of `metadata` starts with
            `treemod.`.
        TypeError: If a leaf is traced, or is not an array or a number, or `metadata` is not text.

    Examples:
        Any safetensors reader can open the file.

        >>> from safetensors.numpy import load_file
        >>> model = tm.nn.Linear(3, features_in=4).init(0)
        >>> tm.save({"model": model, "step": 7}, "run.safetensors")
        >>> sorted(load_file("run.safetensors"))
        ['model.bias', 'model.kernel', 'step']

    **The format, version 1.** A checkpoint is an ordinary safetensors file with one entry for each
    leaf, named by its path. A Python number is a scalar of `BOOL`, `I64` or `F64`. `None`,
    `Nothing` and the aliases of a tie have no entry. In the metadata, `treemod.format` is `1`, and
    `treemod.dtypes` is a JSON object with the true dtype of each entry that is stored as another.

    - `bool`, integers of 8 to 64 bits, `float16`, `bfloat16`, `float32`, `float64`,
      `float8_e4m3fn` and `float8_e5m2` are stored as themselves.
    - A typed key, such as `key<fry>`, is stored as `U32`: its `jax.random.key_data`, which has one
      more axis.
    - Any other dtype, such as `int4` or `complex64`, is stored as `U8`: the bytes of each element
      as NumPy holds them, little-endian, along one more axis.

    Every later release will open version 1. A file of a newer version is refused, with a message
    that says to upgrade.
    """
    file_path = as_path(path, "save")
    metadata = {} if metadata is None else metadata
    _check_metadata(metadata, file_path)
    sites = walk(tree)
    if waiting := [repr(site.path) for site in sites if site.is_waiting]:
        raise ValueError(
            f"Cannot save a model that is not initialized: there is no value at "
            f"{listing(waiting, 4)}. Call `model = model.init(key, inputs)` first."
        )
    leaves = by_path(sites, "save")
    forms = {name: _saved_form(site) for name, site in leaves.items()}
    # The widest dtypes go first, so that every array is aligned for readers that map the file.
    forms = dict(sorted(forms.items(), key=lambda item: -item[1].dtype.itemsize))
    header = encode_header(forms, metadata)
    with _replace_atomically(file_path) as file:
        file.write(header)
        for name, form in forms.items():
            file.write(_on_host(leaves[name].value, form).reshape(-1).view(np.uint8).data)


@entry_point
def metadata(path: str | os.PathLike[str]) -> dict[str, str]:
    """The text that was saved with a checkpoint, without treemod's own keys. No array is read.

    Args:
        path: A safetensors file from any library, or a folder, as for `load`.

    Examples:
        Keep what is needed to build the model again.

        >>> model = tm.nn.Linear(3, features_in=4).init(0)
        >>> tm.save(model, "model.safetensors", metadata={"features": "3"})
        >>> tm.metadata("model.safetensors")
        {'features': '3'}
    """
    with contextlib.ExitStack() as stack:
        return open_checkpoint(as_path(path, "metadata", "a checkpoint's path"), stack).metadata


def _check_metadata(metadata: object, path: Path) -> None:
    start = f"Cannot save to {str(path)!r}"
    if not isinstance(metadata, Mapping):
        raise TypeError(f"{start}: `metadata` is a dict of text by name, not {brief(metadata)}.")
    for key, text in metadata.items():
        if not isinstance(key, str) or not isinstance(text, str):
            raise TypeError(
                f"{start}: `metadata` holds only text, but has {brief(key)}: {brief(text)}. "
                "Convert it with `str` or `json.dumps`."
            )
        if key.startswith(RESERVED_PREFIX):
            raise ValueError(
                f"{start}: the `metadata` key {key!r} starts with {RESERVED_PREFIX!r}, which is "
                "kept for treemod's own. Choose another name."
            )


def _saved_form(site: Site) -> Form:
    """The form of a leaf. Raises if this process does not have its values."""
    form, value = checked_form(site, "save"), site.value
    if site.path == METADATA:
        fault = "safetensors keeps that name for itself. Rename it."
    elif isinstance(value, jax.ShapeDtypeStruct):
        fault = "it is meta, a shape without values. `init` the model on a real device."
    elif is_donated(value):
        fault = "its buffer was donated or deleted. Save what the step returned, not what it took."
    else:
        require_whole(value, "save", site.path)
        return form
    raise ValueError(f"Cannot save {site.path!r}: {fault}")


def _on_host(leaf: Any, form: Form) -> HostArray:
    return on_host(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf, form.dtype, order="C")


# Replacing a file atomically.


@contextlib.contextmanager
def _replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file, which replaces `path` only if the `with` block does not raise."""
    target = Path(os.path.realpath(path))  # write to a symlink's target, and keep the link
    mode = _permissions(path, target)
    temporary = target.with_name(f".{target.name[:32]}.{secrets.token_hex(4)}.tmp")

    def create(name: str, flags: int) -> int:
        return os.open(name, flags, 0o666 if mode is None else mode)

    try:
        with open(temporary, "xb", opener=create) as file:
            if mode is not None:
                with contextlib.suppress(OSError):  # some mounted stores have no permissions
                    os.chmod(temporary, mode)  # the umask may have cleared some bits
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        error.add_note(f"While saving {str(path)!r}, which has not been changed.")
        raise
    _sync_folder(target.parent)


def _permissions(path: Path, target: Path) -> int | None:
    """The permissions of the file to replace, or None if it is new. Raises if it is unwritable."""
    start = f"Cannot save to {str(path)!r}"
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{start}: there is no folder {str(target.parent)!r}. Create it.")
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        example = str(path / "model.safetensors")
        raise IsADirectoryError(f"{start}: it is a folder. Name a file, such as {example!r}.")
    if not stat.S_ISREG(mode):
        raise OSError(f"{start}: it is a device or a pipe, which cannot be replaced. Name a file.")
    if not os.access(target, os.W_OK):
        raise PermissionError(f"{start}: the file is read-only. Choose another name.")
    return stat.S_IMODE(mode)


def _sync_folder(folder: Path) -> None:
    """Make the rename survive a power cut, where the system has a way to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
