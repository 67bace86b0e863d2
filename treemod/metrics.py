"""`Mean` and `Accuracy`: running averages over batches, as modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from treemod.core.arrays import is_tracer
from treemod.core.fields import schema_of
from treemod.core.kinds import MetricState
from treemod.core.spec import Stage
from treemod.core.storage import storage
from treemod.core.wording import brief
from treemod.module import Module
from treemod.run.scope import describe
from treemod.tracebacks import entry_points

__all__ = ["Accuracy", "Mean"]

# A running sum, and what rounding has left out of it.
_Sum = tuple[jax.Array, jax.Array]

_FIELDS = ("total", "total_error", "count", "count_error")


class _Average(Module):
    """A weighted mean. Each leaf is a sum, so two metrics combine by adding their leaves."""

    _shows_result = True

    total: jax.Array = MetricState.node(init=False)
    total_error: jax.Array = MetricState.node(init=False)
    count: jax.Array = MetricState.node(init=False)
    count_error: jax.Array = MetricState.node(init=False)

    def __post_init__(self) -> None:
        for name in _FIELDS:
            setattr(self, name, np.zeros(()))  # NumPy's, so that it is no tracer under `jit`
        # The sums need no `init`. A subclass does if it has, or may make, other arrays.
        schema = schema_of(type(self))
        if schema.kinds.keys() == set(_FIELDS) and not schema.may_grow:
            draft = storage(self)[1]
            draft.flags = draft.flags._replace(stage=Stage.READY)

    def compute(self) -> jax.Array:
        """The result for all that was given since the last `reset`; NaN if that is nothing."""
        return (self.total + self.total_error) / (self.count + self.count_error)

    def reset(self) -> Self:
        """An empty metric, with this one's mode and place."""
        return self._apply_change(_Average._clear)

    def _apply_change(self, change: Callable[..., None], *args: Any) -> Self:
        """Run a method that assigns the sums, and return the new metric.

        It goes through `apply`, so that `init` drops the change, and the sums keep their sharding.
        """
        return self.apply(*args, call_method=change)[1]

    def _clear(self) -> None:
        for name in _FIELDS:
            setattr(self, name, jnp.zeros_like(getattr(self, name)))

    def _add(self, values: Any, weights: Any) -> None:
        values = self._as_real_array("values", values)
        sums = (self.total, self.total_error), (self.count, self.count_error)
        (self.total, self.total_error), (self.count, self.count_error) = _add_batch(
            *sums, values, self._weights(weights, "values", values.shape)
        )

    def _as_real_array(self, name: str, given: Any) -> jax.Array:
        try:
            array = jnp.asarray(jax.tree.map(lambda leaf: self._avoid_overflow(name, leaf), given))
        except (TypeError, ValueError):
            array = None
        if array is None or not jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
            raise TypeError(
                f"{describe(self)} takes one array of real numbers as `{name}`, not {brief(given)}."
            )
        return array

    def _avoid_overflow(self, name: str, given: Any) -> Any:
        """Convert NumPy's or Python's integers if they would wrap around in JAX's 32 bits."""
        if isinstance(given, jax.Array) or (array := np.asarray(given)).dtype.kind not in "iu":
            return given
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if np.array_equal(array.astype(dtype), array):
            return given
        if name == "labels":  # such a label is invalid, and is still so after clipping
            return np.asarray(array.clip(np.iinfo(dtype).min, np.iinfo(dtype).max))
        if name == "logits":  # as floats, two of them could become equal
            raise OverflowError(
                f"{describe(self)} got integer logits that do not fit in {dtype}. Give "
                "`logits == logits.max(-1, keepdims=True)`."
            )
        return array.astype(float)

    def _weights(self, given: Any, of: str, shape: tuple[int, ...]) -> jax.Array:
        weights = self._as_real_array("weights", 1 if given is None else given)
        fits = weights.ndim == len(shape) and all(
            size in (1, full) for size, full in zip(weights.shape, shape, strict=True)
        )
        if weights.ndim and not fits:
            fix = f"Give one weight for each of the {of}, or one number for all."
            if weights.shape == shape[: weights.ndim]:
                new_axes = ", None" * (len(shape) - weights.ndim)
                fix = f"For one weight in each row, give `weights[...{new_axes}]`."
            raise ValueError(
                f"{describe(self)} got weights of shape {weights.shape} for {of} of shape {shape}. "
                + fix
            )
        return weights


@jax.jit
def _add_batch(
    total: _Sum, count: _Sum, values: jax.Array, weights: jax.Array
) -> tuple[_Sum, _Sum]:
    values, weights = values.astype(total[0].dtype), weights.astype(total[0].dtype)
    values = jnp.where(weights == 0, 0, values)  # padding may hold NaN, which a product would keep
    each = weights * jnp.ones_like(values)
    return _add_term(total, (values * weights).sum()), _add_term(count, each.sum())


def _add_term(running: _Sum, term: jax.Array) -> _Sum:
    """Add with twice the dtype's precision. Alone, float32 stops counting at 2**24."""
    total, error = _exact_sum(running[0], term)
    return _exact_sum(total, error + running[1])


def _exact_sum(a: jax.Array, b: jax.Array) -> _Sum:
    """Knuth's two-sum: the rounded sum, and exactly what it lacks."""
    total = a + b
    from_b = total - a
    error = (a - (total - from_b)) + (b - from_b)
    return total, jnp.where(jnp.isfinite(total), error, 0)


@entry_points
class Mean(_Average):
    """The weighted mean of every element that `update` has been given. It needs no `init`.

    `update` and `reset` return a new metric, so one can pass through `jit`, be the carry of a
    `scan`, or be saved. A NaN that counts makes the result NaN until `reset`. For sharded inputs,
    start from `metric.shard(mesh)`, or the step compiles twice.

    The result is right for 16-bit values, and for more than `2**24` of them, because each batch is
    summed in float32 and the totals keep their rounding errors. It is right for NumPy's 64-bit
    integers, unless they are an argument of `jit`, which cuts them to 32 bits.

    A metric may be a child of a model. Write `self.mean = self.mean.update(values)` under
    `if self.applying:`. `init` and `tabulate` count nothing. Every leaf is a sum, so
    `model.map(jnp.zeros_like, tm.MetricState)` resets all of a model's metrics, and `jax.lax.psum`
    of a metric combines those of several shards.

    Attributes:
        total: The weighted sum of the values.
        count: The sum of the weights.

    Examples:
        Each value counts once, whatever the size of its batch. A weight of 0 leaves one out.

        >>> mean = tm.metrics.Mean().update(np.array([1.0, 2.0]))
        >>> mean = mean.update(np.array([6.0, np.nan]), weights=np.array([1, 0]))
        >>> float(mean.compute())
        3.0
    """

    def update(self, values: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """The metric with one more batch.

        Args:
            values: An array of any shape. For a batch's mean, give the batch's size as its weight.
            weights: A mask or weights, with the axes of `values`, each of its size or of size 1.
                One number is the weight of every element.
        """
        return self._apply_change(_Average._add, values, weights)


@entry_points
class Accuracy(_Average):
    """The weighted share of examples whose largest logit is at their label. It needs no `init`.

    Of equal logits the first wins. An example that counts makes the result NaN if it has a NaN
    logit. So does a label that is out of range, under `jit`; outside, that is an error. All that
    `Mean` says of precision, sharding and use in a model holds here too.

    Attributes:
        total: The sum of the weights of the right answers.
        count: The sum of all weights.

    Examples:
        The last example is padding.

        >>> logits, labels = np.array([[2.0, 1.0], [0.0, 3.0], [0.0, 0.0]]), np.array([0, 0, -100])
        >>> float(tm.metrics.Accuracy().update(logits, labels, weights=labels >= 0).compute())
        0.5
    """

    def update(
        self, logits: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
    ) -> Self:
        """The metric with one more batch.

        One-hot labels, labels of shape `(n, 1)`, a single logit, and weights of another shape are
        errors that give the fix.

        Args:
            logits: Scores or probabilities of shape `(..., classes)`.
            labels: Integers of shape `(...)`.
            weights: A mask or weights for the labels, as in `Mean.update`.
        """
        return self._apply_change(Accuracy._score, logits, labels, weights)

    def _score(self, logits: Any, given: Any, weights: Any) -> None:
        logits, labels = self._as_real_array("logits", logits), self._as_real_array("labels", given)
        if fix := _fix_for(logits, labels):
            raise ValueError(
                f"{describe(self)} needs logits of shape (..., classes), with at least 2 classes, "
                f"and integer labels of shape (...), but got {brief(logits)} and {brief(labels)}. "
                + fix
            )
        weights = self._weights(weights, "labels", labels.shape)
        scores, has_invalid_label = _scores(logits, labels, weights)
        if not is_tracer(has_invalid_label) and has_invalid_label:
            raise ValueError(
                f"{describe(self)} got labels from {np.min(given)} to {np.max(given)}, but the "
                f"classes are 0 to {logits.shape[-1] - 1}. Leave padding out with a mask, such as "
                "`weights=labels >= 0`."
            )
        self._add(scores, weights)


def _fix_for(logits: jax.Array, labels: jax.Array) -> str | None:
    """What to do about logits and labels that do not fit; None if they do."""
    binary = (
        "For one logit, use `tm.metrics.Mean().update((logits.ravel() > 0) == labels.ravel())`."
    )
    if logits.shape[-1:] == (1,) or (logits.shape == labels.shape and logits.ndim < 2):
        return binary
    if logits.shape == labels.shape:
        return f"For one-hot labels, give `labels.argmax(-1)`. {binary}"
    if labels.shape == (*logits.shape[:-1], 1):
        return "Give `labels[..., 0]`."
    if logits.shape[-1:] in ((), (0,)) or labels.shape != logits.shape[:-1]:
        return "Put the classes last, and give one label for each example."
    if jnp.issubdtype(labels.dtype, jnp.floating):
        return "Give `labels.astype(int)`."
    return None


@jax.jit
def _scores(
    logits: jax.Array, labels: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """1, 0 or NaN for each example; and whether any with a weight has an invalid label."""
    labels = labels.astype(int)  # a narrow type may not hold the number of classes
    is_invalid = (labels < 0) | (labels >= logits.shape[-1])
    is_right = (logits.argmax(-1) == labels).astype(float)
    scores = jnp.where(is_invalid | jnp.isnan(logits).any(-1), jnp.nan, is_right)
    return scores, (is_invalid & weights.astype(bool)).any()
