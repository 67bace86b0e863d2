"""Long attention, one block of scores at a time, so that memory grows linearly with the length.

One loop visits the blocks that causality and the window leave visible, and keeps a running softmax.
A derivative is a second loop over the same blocks, which forms their scores again. It is given to
JAX as a `custom_jvp`, from which JAX derives the backward pass and all higher derivatives.

The lengths are the last axes here, which makes the products faster for narrow heads. In the
formulas, `h` is a head of keys and `g` is one of the query heads that it serves.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from treemod.core.jaxprs import lean_scope
from treemod.nn.arithmetic import widen
from treemod.nn.dropout import Noise, varying_axes
from treemod.nn.masks import KeyView, both, shown_by_order, shown_in
from treemod.nn.products import wide_product
from treemod.placement.dtypes import widened
from treemod.placement.explicit import explicit_spec

_LONGEST_WHOLE = 1024
_SCORES_IN_A_BLOCK = 2**22  # for all examples and heads together
_SHORTEST_SIDE = 256


def is_long(query: jax.Array, key: jax.Array) -> bool:
    """Whether to work in blocks. A symbolic length may be long, and a split one stays split."""
    return not any(
        explicit_spec(x)[-3] or (isinstance(x.shape[-3], int) and x.shape[-3] <= _LONGEST_WHOLE)
        for x in (query, key)
    )


class Rules(NamedTuple):
    """The static settings of a call."""

    causal: bool
    window: int | None
    scale: float
    precision: jax.lax.PrecisionLike


class Heads(NamedTuple):
    """The arrays of a call, or of one block of it."""

    query: jax.Array  # (batch, h, depth, g, queries)
    key: jax.Array  # (batch, h, depth, keys)
    value: jax.Array
    view: KeyView  # each array is (batch, heads, queries, keys), any of which may be 1
    noise: Noise | None


class Softmax(NamedTuple):
    """What is known of each query. Its weights are `exp(score - highest) / total`."""

    mean: jax.Array  # of the values: (batch, h, depth, g, queries)
    total: jax.Array  # (batch, h, g, queries)
    highest: jax.Array  # counts as a constant, since the weights do not depend on it


def attend_in_blocks(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    view: KeyView,
    noise: Noise | None,
    rules: Rules,
) -> jax.Array:
    """The weighted means, for arrays with the axes `(batch, length, heads, depth)`."""
    batch, length, count, depth = query.shape
    grouped = query.reshape(batch, length, key.shape[2], count // key.shape[2], depth)
    key, value = (x.transpose(0, 2, 3, 1) for x in (key, value))
    heads = Heads(grouped.transpose(0, 2, 4, 3, 1), key, value, view, noise)
    mean = _softmax(rules, _varying_alike(heads)).mean
    return mean.transpose(0, 4, 1, 3, 2).reshape(query.shape)


def _varying_alike(heads: Heads) -> Heads:
    """Under `shard_map`, the loops' carries take their types from the queries."""
    missing = frozenset().union(*map(varying_axes, jax.tree.leaves(heads)))
    missing -= varying_axes(heads.query)
    return heads._replace(query=jax.lax.pcast(heads.query, tuple(missing), to="varying"))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _softmax(rules: Rules, heads: Heads) -> Softmax:
    def add_block(so_far: Softmax, rows: Span, columns: Span) -> Softmax:
        block = _block_of(heads, rows, columns)
        scores, old = _scores(block, rules, rows, columns), Softmax(*map(rows.of, so_far))
        highest = jnp.maximum(old.highest, scores.max(-1))
        weights, shrink = jnp.exp(scores - highest[..., None]), jnp.exp(old.highest - highest)
        mean = old.mean * shrink[:, :, None] + _mixed(weights, block, rules, rows, columns)
        new = mean, old.total * shrink + weights.sum(-1), highest
        return Softmax(*map(rows.replace_in, so_far, new))

    mean, total = _zero_sums(heads.query)
    start = Softmax(mean, total, jnp.full_like(total, jnp.finfo(total.dtype).min))
    mean, total, highest = _loop(add_block, start, heads, rules)
    total = jnp.where(total == 0, 1, total)  # for a query that sees no key
    return Softmax(mean / total[:, :, None], total, highest)


@functools.partial(_softmax.defjvp, symbolic_zeros=True)
def _softmax_jvp(rules: Rules, primals: Sequence[Heads], tangents: Sequence[Heads]) -> Any:
    result = mean, total, highest = _softmax(rules, *primals)
    leaves, treedef = jax.tree.flatten(primals[0])
    changes = {i: x for i, x in enumerate(jax.tree.leaves(tangents)) if type(x) is not SymbolicZero}

    def sums(moved: dict[int, jax.Array]) -> tuple[jax.Array, jax.Array]:
        heads = treedef.unflatten(moved.get(i, leaf) for i, leaf in enumerate(leaves))
        return _sums(rules, heads, total, highest)

    _, (d_values, d_weights) = jax.jvp(sums, ({i: leaves[i] for i in changes},), (changes,))
    d_mean = d_values - mean * d_weights[:, :, None]
    return result, Softmax(d_mean, d_weights * total, jnp.zeros_like(highest))


def _sums(rules: Rules, heads: Heads, total: jax.Array, highest: jax.Array) -> Any:
    """Each query's sum of weighted values, and of weights, with the softmax's terms held fixed."""

    def from_block(wide: Heads, rows: Span, columns: Span) -> tuple[jax.Array, jax.Array]:
        block = _block_of(wide, rows, columns)
        block = Heads(*(x.astype(heads.query.dtype) for x in block[:3]), *block[3:])
        weights = jnp.exp(_scores(block, rules, rows, columns) - rows.of(highest)[..., None])
        weights *= 1 / rows.of(total)[..., None]
        return _mixed(weights, block, rules, rows, columns), weights.sum(-1)

    def from_all(heads: Heads) -> Any:
        wide = Heads(*map(widen, heads[:3]), *heads[3:])  # the gradients are sums over blocks

        def add_block(so_far: Any, rows: Span, columns: Span) -> Any:
            parts = jax.checkpoint(lambda: from_block(wide, rows, columns), prevent_cse=False)()
            return tuple(map(rows.add_to, so_far, parts))

        return _loop(add_block, _zero_sums(heads.query), heads, rules)

    with lean_scope():
        return jax.checkpoint(from_all, prevent_cse=False)(heads)


def _zero_sums(query: jax.Array) -> tuple[jax.Array, jax.Array]:
    zeros = jnp.zeros_like(query, widened(query.dtype))
    return zeros, zeros[:, :, 0]


def _scores(block: Heads, rules: Rules, rows: "Span", columns: "Span") -> jax.Array:
    """A block's logits, with -inf where a key is hidden: `(batch, h, g, queries, keys)`."""
    logits = wide_product("bhdgq,bhdk->bhgqk", block.query, block.key, rules.precision)
    scores = logits.reshape(logits.shape[0], -1, *logits.shape[3:]) * rules.scale
    if block.view.bias is not None:
        scores += block.view.bias.astype(scores.dtype)
    queries, keys = rows.indices(axis=2), columns.indices(axis=3)
    window = rules.window if block.view.key_positions is None else None
    shown = both(
        shown_in(block.view, rules.window), shown_by_order(queries, keys, rules.causal, window)
    )
    shown = both(shown, both(rows.owns(queries), columns.owns(keys)))
    return (scores if shown is None else jnp.where(shown, scores, -jnp.inf)).reshape(logits.shape)


def _mixed(
    weights: jax.Array, block: Heads, rules: Rules, rows: "Span", columns: "Span"
) -> jax.Array:
    """The sums of a block's values with these weights, after any dropout."""
    if block.noise is not None:
        flat = weights.reshape(weights.shape[0], -1, *weights.shape[3:])
        whole = (*flat.shape[:2], rows.length, columns.length)
        weights = block.noise.drop(flat, (0, 0, rows.start, columns.start), whole).reshape(
            weights.shape
        )
    return wide_product(
        "bhdk,bhgqk->bhdgq", block.value, weights.astype(block.value.dtype), rules.precision
    )


# Cut the queries and the keys into spans, and loop over the pairs of them.


class Span(NamedTuple):
    """A run of queries or of keys. The last overlaps the one before it, so nothing is padded."""

    first: jax.Array  # the first index that is its own
    size: int
    length: int  # of all the queries or keys

    @property
    def start(self) -> jax.Array:
        return self.first if self._fits else jnp.minimum(self.first, self.length - self.size)

    @property
    def _fits(self) -> bool:
        return isinstance(self.length, int) and self.length % self.size == 0

    def indices(self, axis: int) -> jax.Array:
        shape = [self.size if each == axis else 1 for each in range(4)]
        return self.start + jax.lax.broadcasted_iota(self.first.dtype, shape, axis)

    def owns(self, indices: jax.Array) -> jax.Array | None:
        return None if self._fits else indices >= self.first

    def of(self, x: jax.Array) -> jax.Array:
        return _take(x, {x.ndim - 1: self})

    def replace_in(self, x: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(
            x, part, self.start, -1, allow_negative_indices=False
        )

    def add_to(self, x: jax.Array, part: jax.Array) -> jax.Array:
        numbers = jax.lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), (x.ndim - 1,))
        return jax.lax.scatter_add(x, self.start[None], part, numbers, **_ONE_INDEX)


_ONE_INDEX: dict[str, Any] = {"unique_indices": True, "mode": "promise_in_bounds"}


def _take(x: jax.Array, spans: dict[int, Span]) -> jax.Array:
    """Slice `x` by a gather. XLA adds its gradient in place, but a `dynamic_slice`'s in full."""
    if not (spans := {axis: span for axis, span in spans.items() if x.shape[axis] != 1}):
        return x
    numbers = jax.lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), tuple(spans))
    sizes = [spans[axis].size if axis in spans else size for axis, size in enumerate(x.shape)]
    starts = jnp.stack([span.start for span in spans.values()])
    return jax.lax.gather(x, starts, numbers, sizes, **_ONE_INDEX)


def _block_of(heads: Heads, rows: Span, columns: Span) -> Heads:
    view = jax.tree.map(lambda x: _take(x, {2: rows, 3: columns}), heads.view)
    key, value = columns.of(heads.key), columns.of(heads.value)
    return Heads(rows.of(heads.query), key, value, view, heads.noise)


def _loop(step: Callable[[Any, Span, Span], Any], carry: Any, heads: Heads, rules: Rules) -> Any:
    """Pass a carry through `step` for each block that may have a visible key."""
    batch, count, _, group, queries = heads.query.shape
    keys = heads.key.shape[-1]
    height, width = (_side(length, batch * count * group) for length in (queries, keys))
    rows, columns = -(-queries // height), -(-keys // width)
    height, width = jax.core.min_dim(height, queries), jax.core.min_dim(width, keys)
    if isinstance(rows * columns, int):
        tops, lefts = np.mgrid[:queries:height, :keys:width].reshape(2, -1).astype("int32")
        is_seen = (lefts < tops + height) | (not rules.causal)
        if rules.window is not None and heads.view.key_positions is None:
            is_seen &= np.maximum(tops - lefts - width, lefts - tops - height) + 1 < rules.window
        firsts = tops[is_seen], lefts[is_seen]
        passes = Fraction(queries * keys, height * width)  # FLOPs are those of whole scores
    else:
        row, column = jnp.divmod(jnp.arange(rows * columns, dtype="int32"), columns)
        firsts, passes = (row * height, column * width), None

    def visit(carry: Any, first: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        return step(carry, Span(first[0], height, queries), Span(first[1], width, keys)), None

    with lean_scope(passes):
        return jax.lax.scan(visit, carry, firsts)[0]


def _side(length: int, heads: int) -> int:
    """How many queries or keys a block has."""
    if not isinstance(length, int):
        return 2 * _SHORTEST_SIDE
    most = math.isqrt(_SCORES_IN_A_BLOCK // max(heads, 1)) if isinstance(heads, int) else 0
    count = -(-length // max(min(most, length // 4), _SHORTEST_SIDE))
    return -(-length // (16 * count)) * 16
