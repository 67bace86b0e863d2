"""Replace a file whole, or not at all."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` only if the block ends well."""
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
    """Those of the file to be replaced; None if there is none."""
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
