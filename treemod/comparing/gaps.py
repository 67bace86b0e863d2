"""How far apart two arrays are, and whether rounding explains it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

_MASKS = 1e4  # where both arrays have one value this large, it is a mask and sets no scale
_GROWTH = 8  # how many times larger one layer may make the rounding errors that reach it
_UNSEEN = 64  # this many calls that were not compared may add one layer's tolerance


class Gap(NamedTuple):
    excess: float  # the largest ratio of a difference to its tolerance
    largest: float | None  # the largest difference; None if the shapes differ
    where: tuple[int, ...] = ()  # the index of the largest excess

    @property
    def agrees(self) -> bool:
        return self.excess <= 1


def epsilon(arrays: Iterable[np.ndarray]) -> float:
    """That of the coarsest dtype among these arrays; 0 if all are exact."""
    inexact = [array.dtype for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]
    return max((float(jnp.finfo(dtype).eps) for dtype in inexact), default=0)


def default_rtol(eps: float, noise: float, unseen: int) -> float:
    """Rounding errors build up with depth, so a real difference is a jump above them.

    Args:
        eps: That of the coarsest dtype so far.
        noise: The largest relative difference among the layers that have agreed.
        unseen: How many calls have been made since the last that was compared.
    """
    least = 1e-9 if eps < 1e-9 else max(1e-4, 8 * eps)
    grown = max(least * (1 + unseen / _UNSEEN), _GROWTH * noise)
    return min(grown, 30 * least, 0.5)


class Tolerance(NamedTuple):
    atol: float | None  # by default, `rtol` times the values' typical size
    rtol: float
    is_default: bool  # if so, integers must be equal

    def gap(self, ours: np.ndarray, theirs: np.ndarray) -> Gap:
        if ours.shape != theirs.shape:
            return Gap(math.inf, None)
        if not ours.size:
            return Gap(0, 0)
        rtol = 0 if self.is_default and not epsilon((ours, theirs)) else self.rtol
        a, b = widened(ours), widened(theirs)
        with np.errstate(all="ignore"):
            same, size = a == b, np.abs(b)
            difference = np.where(same, 0, np.abs(a - b))
            size = np.where(np.isfinite(size) & ~(same & (size >= _MASKS)), size, 0)
            allowed = rtol * size + (rtol * _typical(size) if self.atol is None else self.atol)
            excess = np.nan_to_num(np.where(same, 0, difference / allowed), nan=np.inf)
        where = np.unravel_index(excess.argmax(), excess.shape)
        return Gap(float(excess[where]), float(difference.max()), tuple(map(int, where)))


def widened(array: np.ndarray) -> np.ndarray:
    return np.atleast_1d(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _typical(size: np.ndarray) -> np.ndarray:
    """Each vector's root mean square, since one token's may be a thousand times the others'.

    A small vector may be what is left of a sum of ordinary ones, so it gets the median.
    """
    vectors = np.sqrt(np.square(size).mean(-1, keepdims=True))
    return np.maximum(vectors, np.median(vectors[vectors > 0]) if vectors.any() else 0)
