"""`generate` and `stream`, which share their start and their step.

The start gives the model each prompt without its last token, only to fill the caches. Its logits
are dropped, so the compiler leaves out the output head, which would be the largest array. Each step
then gives the model one token, beginning with that last one.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from treemod.core.arrays import is_tracer
from treemod.core.jaxprs import needed_equations
from treemod.core.kinds import Cache, State, is_kind
from treemod.core.paths import leaf_sites
from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.attention import MultiHeadAttention
from treemod.placement.explicit import whole
from treemod.run.arguments import Method
from treemod.run.keys import KeyLike
from treemod.run.scope import current_scope, with_own_traces, within
from treemod.tools.generating.faults import (
    BAD_LOGITS,
    BAD_STOP,
    BIAS_OVER_PADDING,
    WRONG_POSITIONS,
    Faults,
    StepCheck,
    attention_layers,
    cache_faults,
    raise_first,
)
from treemod.tools.generating.positions import has_own_cache, last_slots, rows_that_differ
from treemod.tools.generating.request import Prompts, checked_prompts
from treemod.tools.generating.sampling import choose
from treemod.tracebacks import entry_point

Integers = jax.typing.ArrayLike | Iterable[Any]  # an array, or nested lists
_State = dict[str, jax.Array]  # by path, the leaves that a step may update


@entry_point
def generate(
    model: Module,
    ids: Integers,
    max_new_tokens: int,
    mask: Integers | None = None,
    temperature: jax.typing.ArrayLike = 0.0,
    top_k: jax.typing.ArrayLike | None = None,
    top_p: jax.typing.ArrayLike | None = None,
    rng: KeyLike | None = None,
    stop: Integers = (),
    call_method: Method = "__call__",
) -> tuple[jax.Array, jax.Array]:
    """Continue a batch of prompts, in one compiled loop that ends when every row has stopped.

    The model is called in eval mode as `model(ids, mask)`, or as `model(ids)` if no mask is given,
    and returns logits of shape `(batch, length, vocabulary)`. A logit of `-inf` suppresses a token.
    Each causal `MultiHeadAttention` gets a cache of the right size, and cross caches are left as
    they are. The model then sees one token at a time, so positions of its own must go on from
    `cache_lengths`.

    It compiles once for a model and the shapes, whatever the key, `temperature`, `top_k`, `top_p`
    and up to eight `stop` tokens.

    Args:
        model: The model, which is left as it is. If a causal layer has an empty cache, the new one
            takes its dtype.
        ids: The prompts, of shape `(batch, length)`.
        max_new_tokens: The most tokens to add to each row.
        mask: True or 1 for the real tokens of `ids`. Padding may be on either side, but
            only on the left if the model gives its causal attention a `bias`.
        temperature: Divides the logits. At 0 the likeliest token is taken, whatever `top_k`,
            `top_p` and `rng` are.
        top_k: Draw only from this many of the likeliest tokens, and any that tie with the last.
        top_p: Of those, draw only from the fewest whose probabilities add up to this.
        rng: A seed or a key, which a temperature above 0 needs.
        stop: The id of a token that ends a row, or several.
        call_method: A method's name, or a function of the model and the arguments. Each new
            function compiles anew.

    Returns:
        The new tokens, of shape `(batch, max_new_tokens)`, and their number in each row. That
        counts a row's stop token, which fills the rest of the row.

    Raises:
        ValueError: If a row that has not stopped gets NaN, `+inf` or no finite logit; if a prompt
            is all padding; or if the model has no causal attention, runs such a layer twice, hides
            the mask from it, drops its update, or mixes tokens in a layer of `tm.nn` that has no
            cache. Also if positions before the first one start again or count padding, unless the
            model has a `tm.Cache` field of its own. Under `jit`, where values cannot raise, such a
            row has -1 for its length and all its tokens.

    Examples:
        >>> model = nn.Sequential(nn.Embed(9, 8), nn.MultiHeadAttention(8, 2, causal=True))
        >>> ids = np.array([[3, 1, 4], [1, 5, 8]])
        >>> model = nn.Sequential(model, nn.Linear(9)).init(0, ids)
        >>> tokens, lengths = tm.generate(model, ids, 5, temperature=0.8, top_p=0.9, rng=0)
        >>> tokens.shape, lengths.tolist()
        ((2, 5), [5, 5])
    """
    options = mask, temperature, top_k, top_p, rng, stop, call_method
    prompts = checked_prompts(model, ids, max_new_tokens, *options)
    tokens, lengths, faults = _generate(model, prompts)
    raise_first(faults, len(lengths))
    return tokens, lengths


@entry_point
def stream(
    model: Module,
    ids: Integers,
    max_new_tokens: int,
    mask: Integers | None = None,
    temperature: jax.typing.ArrayLike = 0.0,
    top_k: jax.typing.ArrayLike | None = None,
    top_p: jax.typing.ArrayLike | None = None,
    rng: KeyLike | None = None,
    stop: Integers = (),
    call_method: Method = "__call__",
) -> Iterator[jax.Array]:
    """Yield the tokens of `generate` as they come, in arrays of shape `(batch,)`.

    It takes the same arguments, and ends when every row has stopped. The call itself reads the
    prompts and makes the first tokens. The loop is in Python, so it cannot be used under `jit`.

    Examples:
        >>> model = nn.Sequential(nn.Embed(9, 8), nn.MultiHeadAttention(8, 2, causal=True))
        >>> ids = np.array([[3, 1, 4], [1, 5, 8]])
        >>> model = nn.Sequential(model, nn.Linear(9)).init(0, ids)
        >>> [tokens.shape for tokens in tm.stream(model, ids, 3)]
        [(2,), (2,), (2,)]
    """
    options = mask, temperature, top_k, top_p, rng, stop, call_method
    prompts = checked_prompts(model, ids, max_new_tokens, *options)
    state, progress = _compiled_start(model, prompts)
    if is_tracer(progress.token):
        raise TypeError(
            "`tm.stream` reads each step's tokens in Python, so it cannot run under a JAX "
            "transform such as `jit`. Call it outside, or use `tm.generate`."
        )
    state, progress = _compiled_step(model, prompts, state, progress)
    raise_first(_compiled_faults(model, prompts, state, progress), len(progress.token))
    return _later_steps(model, prompts, state, progress)


class _Progress(NamedTuple):
    """How far the rows have got."""

    steps: jax.Array
    token: jax.Array  # each row's latest
    lengths: jax.Array
    is_live: jax.Array
    has_failed: jax.Array
    # What the start and a step have shown of the model.
    vocabulary_size: jax.Array
    causal_layers: jax.Array  # how many ran
    has_bias: jax.Array
    is_misplaced: jax.Array  # for each row


def _later_steps(
    model: Module, prompts: Prompts, state: _State, progress: _Progress
) -> Iterator[jax.Array]:
    yield progress.token
    for _ in range(prompts.max_new_tokens - 1):
        if not np.asarray(progress.is_live).any():
            return
        state, progress = _compiled_step(model, prompts, state, progress)
        raise_first({BAD_LOGITS: progress.has_failed}, len(progress.token))
        yield progress.token


@jax.jit
def _generate(given: Module, prompts: Prompts) -> tuple[jax.Array, jax.Array, Faults]:
    model, count = _with_caches(given, prompts), prompts.max_new_tokens

    def goes_on(carry: tuple[_State, _Progress, jax.Array]) -> jax.Array:
        return (carry[1].steps < count) & carry[1].is_live.any()

    def body(carry: tuple[_State, _Progress, jax.Array]) -> tuple[_State, _Progress, jax.Array]:
        state, progress = _step(model, prompts, *carry[:2])
        return state, progress, carry[2].at[:, carry[1].steps].set(progress.token)

    state, progress = _start(model, prompts)
    tokens = jnp.repeat(progress.token[:, None], count, 1)
    state, progress, tokens = jax.lax.while_loop(goes_on, body, (state, progress, tokens))
    tokens = jnp.where(jnp.arange(count)[None] < progress.steps, tokens, progress.token[:, None])
    faults = _faults(given, model, prompts, state, progress)
    is_bad = functools.reduce(jnp.logical_or, faults.values(), prompts.is_refused)
    return jnp.where(is_bad[:, None], -1, tokens), jnp.where(is_bad, -1, progress.lengths), faults


# `stream` passes the user's model each time. The empty caches that these add are never computed.


@jax.jit
def _compiled_start(given: Module, prompts: Prompts) -> tuple[_State, _Progress]:
    return _start(_with_caches(given, prompts), prompts)


@functools.partial(jax.jit, donate_argnames="state")
def _compiled_step(
    given: Module, prompts: Prompts, state: _State, progress: _Progress
) -> tuple[_State, _Progress]:
    return _step(_with_caches(given, prompts), prompts, state, progress)


@jax.jit
def _compiled_faults(given: Module, prompts: Prompts, state: _State, progress: _Progress) -> Faults:
    return _faults(given, _with_caches(given, prompts), prompts, state, progress)


def _with_caches(model: Module, prompts: Prompts) -> Module:
    """The model in eval mode, with an empty cache in each causal layer."""
    if not attention_layers(model, causal=True):
        raise ValueError(
            f"{type(model).__name__} has no causal MultiHeadAttention, so there is no cache to "
            "add, and each token would not see those before it. Construct its self-attention with "
            "`causal=True`. For a recurrent model, loop over its `step` with `tm.scan`."
        )
    batch, length = prompts.ids.shape

    def with_cache(layer: MultiHeadAttention) -> MultiHeadAttention:
        dtype = None if layer.cached_key is None else layer.cached_key.dtype
        room = length + prompts.max_new_tokens  # one slot is spare, and shows a second visit
        return layer.with_cache(batch, room, dtype) if layer.causal else layer

    return jax.lax.stop_gradient(model).eval().at[MultiHeadAttention].apply(with_cache)


def _state_of(model: Module) -> _State:
    """All the state but the cross caches, which a loop would copy and a step would donate."""
    cross = attention_layers(model, causal=False)
    return {
        site.path: site.value
        for site in leaf_sites(model)
        if is_kind(site.kind, State)
        and not (is_kind(site.kind, Cache) and site.owner and site.owner.path in cross)
    }


def _split_prompts(prompts: Prompts) -> tuple[jax.Array, jax.Array]:
    """Each row's last real token, and which slots hold a real token once that is at the end."""
    ids = whole(prompts.ids)
    real = jnp.ones(ids.shape, bool) if prompts.mask is None else whole(prompts.mask)
    is_last = last_slots(real)
    return ids.sum(-1, "int32", where=is_last), (real & ~is_last).at[:, -1].set(True)


def _call(model: Module, prompts: Prompts, ids: jax.Array, real: jax.Array) -> tuple[Any, _State]:
    inputs = (ids,) if prompts.mask is None else (ids, real)
    logits, model = model.apply(*inputs, call_method=prompts.call_method)
    is_float = isinstance(logits, jax.Array) and jnp.issubdtype(logits.dtype, jnp.floating)
    if not is_float or logits.shape[:-1] != ids.shape:
        raise ValueError(
            f"To generate, {type(model).__name__} must return floating logits with the axes "
            f"(batch, length, vocabulary), but for ids of shape {ids.shape} it gave "
            f"{brief(logits)}. To pick them out of its output, pass a function such as "
            "`call_method=lambda model, *inputs: model(*inputs)[0]`."
        )
    return logits, _state_of(model)


def _filled(model: Module, prompts: Prompts) -> _State:
    """The state after each prompt without its last token."""
    ids, real = whole(prompts.ids)[:, :-1], _split_prompts(prompts)[1][:, :-1]
    return _call(model, prompts, ids, real)[1] if ids.size else _state_of(model)


def _start(model: Module, prompts: Prompts) -> tuple[_State, _Progress]:
    last, state = _split_prompts(prompts)[0], _filled(model, prompts)
    zero, no = jnp.int32(0), jnp.zeros_like(last, bool)
    return state, _Progress(
        steps=zero,
        token=last,
        lengths=jnp.zeros_like(last),
        is_live=~no,
        has_failed=no,
        vocabulary_size=zero,
        causal_layers=zero,
        has_bias=jnp.bool(False),
        is_misplaced=_misplaced(model, prompts, state),
    )


def _misplaced(model: Module, prompts: Prompts, state: _State) -> jax.Array:
    """The rows whose last token is not given to the attention in a step as it is in one pass."""
    batch, length = prompts.ids.shape
    if length + prompts.max_new_tokens == 2 or has_own_cache(model):
        return jnp.zeros(batch, bool)

    def compare(prompts: Prompts = prompts, state: _State = state) -> jax.Array:
        ids, mask = jax.tree.map(whole, (prompts.ids, prompts.mask))
        if length == 1:  # positions show only from a second token on
            ids, mask = jax.tree.map(lambda x: x.repeat(2, 1), (ids, mask))
            prompts = dataclasses.replace(prompts, ids=ids, mask=mask)
            state = _filled(model, prompts)
        last = _split_prompts(prompts)[0]
        return rows_that_differ(model, model.merge(state), prompts.call_method, ids, mask, last)

    traced = within(jax.make_jaxpr(compare), hooks=())
    quiet = traced.jaxpr.replace(eqns=needed_equations(traced.jaxpr))  # no prints of the model's
    return jaxpr_as_fun(ClosedJaxpr(quiet, traced.consts))()[0]


def _step(
    model: Module, prompts: Prompts, state: _State, progress: _Progress
) -> tuple[_State, _Progress]:
    steps, token, lengths, is_live, has_failed, *_ = progress
    ids, check = token[:, None], StepCheck()
    with with_own_traces():  # a cached trace would pass over the hook
        logits, state = within(
            lambda: _call(model.merge(state), prompts, ids, jnp.ones(ids.shape, bool)),
            hooks=(*current_scope().hooks, check),
        )
    logits = whole(logits[:, 0].astype("float32"))
    # The highest logit is not enough: a compiled `max` may pass over a NaN.
    fails = is_live & ~((logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1))
    token = jnp.where(is_live, choose(logits, prompts.sampling, steps), token)
    goes_on = is_live & ~fails & (token[:, None] != prompts.stop[None]).all(-1)
    return state, progress._replace(
        steps=steps + 1,
        token=token,
        lengths=lengths + is_live,
        is_live=goes_on,
        has_failed=has_failed | fails,
        vocabulary_size=jnp.int32(logits.shape[-1]),
        causal_layers=jnp.int32(len(check.causal)),
        has_bias=jnp.bool(check.saw_bias),
    )


def _faults(
    given: Module, model: Module, prompts: Prompts, state: _State, progress: _Progress
) -> Faults:
    """What went wrong so far. Causes come before their effects, in a dict that `jit` won't sort."""
    real, failed = _split_prompts(prompts)[1], progress.has_failed
    after = model.merge(state)
    faults = cache_faults(given, after, real, progress.steps, failed, progress.causal_layers)
    if prompts.mask is not None:
        faults[BIAS_OVER_PADDING] = progress.has_bias & ~whole(prompts.mask)[:, -1]
    faults[WRONG_POSITIONS] = progress.is_misplaced
    faults |= {BAD_STOP: (prompts.stop >= progress.vocabulary_size).any(), BAD_LOGITS: failed}
    return collections.OrderedDict(faults)
