"""Phrases that error messages share."""

import difflib
import functools
import heapq
import itertools
import operator
import re
import sys
import traceback
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np


@functools.lru_cache(maxsize=4096)  # NumPy is slow to name a dtype
def shape_text(dtype: object, shape: tuple[int, ...]) -> str:
    """An array's dtype and shape, as in `float32[2, 3]`."""
    return f"{dtype}[{', '.join(map(str, shape))}]"


def brief(value: Any, limit: int = 60, depth: int = 6) -> str:
    """A value on one short line, with arrays as their shapes."""
    if hasattr(type(value), "_schema"):  # a module, whose repr runs to many lines
        return type(value).__name__
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct | jax.core.ShapedArray):
        return shape_text(value.dtype, value.shape)
    if isinstance(value, tuple | list | dict):
        return _brief_container(value, limit, depth)
    if jax.tree_util.is_tree_node(type(value)) and jax.tree.leaves(value):
        return type(value).__name__
    name = getattr(value, "__name__", None)
    text = name if isinstance(name, str) else re.sub(r"\s*\n\s*", " ", repr(value))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _brief_container(value: Any, limit: int, depth: int) -> str:
    if depth == 0:
        inside = "..."
    elif isinstance(value, dict):
        inside = listing((f"{k!r}: {brief(v, limit, depth - 1)}" for k, v in value.items()), most=6)
    else:
        inside = listing((brief(item, limit, depth - 1) for item in value), most=6)
    brackets = "{}" if isinstance(value, dict) else "[]" if isinstance(value, list) else "()"
    return inside.join(brackets)


def listing(items: Iterable[str], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    items = list(items)
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def nearest(word: str, candidates: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest spellings; empty if none is."""
    return suggestion(closest(word, candidates))


def suggestion(options: Sequence[str]) -> str:
    return f" Did you mean {' or '.join(map(repr, options))}?" if options else ""


def closest(word: str, candidates: Iterable[str]) -> list[str]:
    """Up to three spellings near `word`, the nearest first."""

    def shared_ends(text: str) -> int:
        return _shared_start(word, text) + _shared_start(word[::-1], text[::-1])

    # difflib takes seconds over all the paths of a large model.
    likely = heapq.nlargest(300, dict.fromkeys(candidates), key=shared_ends)
    return difflib.get_close_matches(word, likely, n=3, cutoff=0.5)


def _shared_start(one: str, other: str) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def warn(message: str) -> None:
    """Issue a `UserWarning` from the user's own line, however deep in treemod or JAX this is."""
    homes = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())
    )
    ours = itertools.takewhile(lambda home: home.startswith(("treemod.", "jax.")), homes)
    warnings.warn(message, stacklevel=1 + len(list(ours)))


def printable(text: str) -> str:
    """Text with line breaks, escape codes and the like spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
