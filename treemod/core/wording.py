"""Phrases that error messages share."""

import difflib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


def shape_text(array: Any) -> str:
    """`float32[2, 3]`, for anything with a shape and a dtype."""
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"


def brief(value: Any, limit: int = 60) -> str:
    """A value on one short line, with arrays as their shapes."""
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct | jax.core.ShapedArray):
        return shape_text(value)
    if isinstance(value, tuple | list):
        inside = listing((brief(item, limit) for item in value), most=6)
        return f"[{inside}]" if isinstance(value, list) else f"({inside})"
    if isinstance(value, dict):
        return "{" + listing((f"{k!r}: {brief(v, limit)}" for k, v in value.items()), most=6) + "}"
    if jax.tree_util.is_tree_node(type(value)) and jax.tree.leaves(value):
        return type(value).__name__
    if hasattr(type(value), "_schema"):  # a module, whose repr runs to many lines
        return type(value).__name__
    text = getattr(value, "__name__", None) or " ".join(repr(value).split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listing(items: Iterable[str], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    items = list(items)
    shown = ", ".join(items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def nearest(word: str, candidates: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest spellings; empty if none is."""
    close = difflib.get_close_matches(word, set(candidates), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
