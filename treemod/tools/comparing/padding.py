"""Find the values that come from padding which sees no key, so that `compare` can pass over them.

Our attention gives zeros for such a query. Other code gives the mean of some values, or NaN, so
even a correct port differs there, in that layer and in all after it. To find those places, the
model is run again with noise added to what attention gives for the padding.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod import nn
from treemod.core.arrays import is_array
from treemod.core.paths import join, lineage
from treemod.run.scope import Call, Hook, within
from treemod.tools.comparing.calls import Padded, Recording
from treemod.transforms.through import Collector

PASSED_OVER = (
    "Not compared: {:,} of {:,} tokens, which see no key and were taken for padding. Libraries "
    "give different values there."
)
IN_DOUBT = (
    "Some queries see no key. Our attention gives them zeros, and other code may not. Check the "
    "mask, and if they are padding, compare on inputs without any."
)


def without_padding(mine: Recording, record: Callable[[Hook], Recording]) -> tuple[Recording, str]:
    """A recording with the values of padding marked, and a sentence about that, if there is any.

    Nothing is marked if the padding changes the model's output in places other than its own, as it
    does in a mean over all tokens. The models' results then really differ.
    """
    if not any(call.layer.is_attention for call in mine.calls):
        return mine, ""
    hook = _AddNoise()
    noisy, found = record(hook), jax.device_get([value for _, value in hook.values])
    if not any(is_blind for is_blind, _ in found):
        return mine, ""
    paddings = [padding for _, padding in found if padding.any()]
    if not paddings or _shapes(mine) != _shapes(noisy):
        return mine, IN_DOUBT
    for name, array in mine.calls[-1].outputs.items():
        changed = _changed(array, noisy.calls[-1].outputs[name])
        if changed.any() and _tokens(changed, paddings) is None:
            return mine, IN_DOUBT

    def marked(array: Any, other: Any) -> Any:
        if array is None or not (changed := _changed(array, other)).any():
            return array
        # Mark whole vectors, since a ReLU may give 0 in both runs, but not in the other model.
        array, tokens = np.asarray(array).view(Padded), _tokens(changed, paddings)
        vectors = changed.any(-1, keepdims=True) if changed.ndim > 1 else changed
        array.padding = vectors if tokens is None else tokens
        return array

    calls = [
        call._replace(
            given=marked(call.given, other.given),
            outputs={name: marked(x, other.outputs[name]) for name, x in call.outputs.items()},
        )
        for call, other in zip(mine.calls, noisy.calls, strict=True)
    ]
    is_settled = all(padding.any() for is_blind, padding in found if is_blind)
    note = PASSED_OVER.format(paddings[0].sum(), paddings[0].size)
    return mine._replace(calls=calls), note if is_settled else f"{note} {IN_DOUBT}"


def _shapes(recording: Recording) -> list[Any]:
    return [jax.tree.map(np.shape, (call.given, call.outputs)) for call in recording.calls]


def _changed(array: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray((array != other) & ~(np.isnan(array) & np.isnan(other)))


def _tokens(changed: np.ndarray, paddings: list[np.ndarray]) -> np.ndarray | None:
    """The padding that covers all the changes in an array, with that array's rank, if one does."""
    for padding in paddings:
        if changed.shape[: padding.ndim] == padding.shape and not changed[~padding].any():
            return np.expand_dims(padding, tuple(range(padding.ndim, changed.ndim)))
    return None


class _AddNoise(Collector):
    """Adds noise to the padding's rows in the `out` projection of each attention.

    For each call of attention, it collects whether some query sees no key, and the padding.
    """

    def enter(self, call: Call) -> None:
        layer: Any = call.module
        # The arguments of a subclass's own call may mean anything.
        if call.name != "__call__" or type(layer).__call__ is not nn.MultiHeadAttention.__call__:
            return
        if not self.can_collect():
            return
        weigh = nn.MultiHeadAttention.attention_weights  # a subclass may have its own
        weights = within(lambda: weigh(layer, *call.args, **call.kwargs), hooks=())
        sees = (weights != 0).any(-3)
        inputs = dict(zip(("inputs_q", "inputs_k"), call.args, strict=False)) | dict(call.kwargs)
        context = inputs.get("inputs_k")
        is_self = layer.cached_key is None and (context is None or context is inputs["inputs_q"])
        call.notes[_AddNoise] = padding = _padding(sees) if is_self else jnp.zeros((), bool)
        self.values.append((call.path, (~sees.any(-1).all(), padding)))

    def exit(self, call: Call, output: Any) -> Any:
        attention = next((each for each in call.and_callers() if _AddNoise in each.notes), None)
        if attention is None or join(attention.path, "out") not in lineage(call.path):
            return output
        padding = attention.notes[_AddNoise]
        if not is_array(output) or output.shape[:-1] != padding.shape:
            return output
        noise = np.random.default_rng(0).normal(size=output.shape).astype(output.dtype)
        return jnp.where(padding[..., None], output + noise * (1 + abs(output)), output)


def _padding(sees: jax.Array) -> jax.Array:
    """The tokens that see none and that none sees, given which keys each query sees.

    A wrong mask may hide a real token, and then the others may not show it. So only two patterns
    count: padding on the left, and any padding where all the real tokens see each other.
    """
    is_real = sees.any(-1) | sees.any(-2)
    is_left = (jnp.cumsum(is_real, -1) == 0) & is_real.any(-1, keepdims=True)
    is_encoder = (sees == (is_real[..., None] & is_real[..., None, :])).all((-2, -1))
    return ~is_real & (is_left | (is_encoder & (is_real.sum(-1) > 1))[..., None])
