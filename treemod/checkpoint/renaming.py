"""What a `rename` gives, and what `from_torch` tells `load` through it."""

from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, TypeAlias

from treemod.core.wording import brief

Rename: TypeAlias = Callable[[str], str | Sequence[str] | None]


class Term(str):
    """The path of a leaf that is the sum of two entries, as PyTorch's recurrent biases are."""


class TorchRename(NamedTuple):
    """The `rename` of `from_torch`."""

    function: Rename
    relaid: Set[str]  # the paths whose arrays its `transform` lays out anew

    def __call__(self, name: str) -> str | Sequence[str] | None:
        return self.function(name)


def renamed(rename: Rename | None, name: str) -> tuple[str, ...]:
    """The paths that an entry is meant for."""
    paths = name if rename is None else rename(name)
    paths = () if paths is None else (paths,) if isinstance(paths, str) else paths
    if not isinstance(paths, tuple | list) or not all(isinstance(path, str) for path in paths):
        raise TypeError(
            f"`rename` must give a path, a tuple of paths or None, but for {name!r} it gave "
            f"{brief(paths)}."
        )
    return tuple(paths)


def renamed_if_possible(rename: Rename | None, name: str) -> tuple[str, ...]:
    """The same, for a name that is not stored, which `rename` may not have been written for."""
    try:
        return renamed(rename, name)
    except Exception:
        return ()
