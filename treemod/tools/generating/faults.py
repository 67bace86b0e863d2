"""Find the models and prompts for which decoding token by token would give wrong tokens."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from treemod.core.paths import modules_by_path
from treemod.module import Module
from treemod.nn.attention import MultiHeadAttention
from treemod.nn.cache import padding_in
from treemod.nn.checks import concrete_values
from treemod.nn.conv import Conv, ConvTranspose
from treemod.nn.pooling import AvgPool, MaxPool
from treemod.nn.recurrent import GRU, LSTM
from treemod.run.scope import Call, Hook, describe

# Faults that only values can show. Each message has a flag, or one for each row.
Faults = dict[str, Any]

BAD_LOGITS = (
    "The model gave NaN, +inf or no finite logit, so there is no token to choose. `Embed` gives "
    "NaN for an id past its table: check the prompt's ids, and that a table of positions has room "
    "for the prompt and `max_new_tokens`. Otherwise `model.tabulate(ids, stats=True)` finds the "
    "first NaN."
)
BAD_STOP = "`stop` has an id that the model has no logit for, so it would never end a row."
BIAS_OVER_PADDING = (
    "The model gives its attention a `bias` for each slot of the cache, so padding on the right "
    "would count as distance between the prompt and the new tokens. Pad on the left."
)
WRONG_POSITIONS = (
    "A token reaches the first causal attention differently in a step than in one pass over its "
    "row. Most often its position starts again in each call, or counts padding. Write "
    "`positions = mask.cumsum(-1) - mask`, or `jnp.arange(length)[None]` with no mask, and add the "
    "attention's `cache_lengths[:, None]` unless that is None; from outside a `Scan`, "
    "`cache_lengths[0, :, None]`. Anything else that reads earlier tokens needs a `tm.Cache` "
    "field. Store any other input for each token without padding, and read it at those positions."
)
LOST_UPDATE = (
    "A causal attention layer's cache stayed empty, so it does not see the earlier tokens. Most "
    "often the model that an inner `apply` returned was dropped. Call the layers directly, with no "
    "`apply` or `jax.jit` of your own around them."
)


def raise_first(faults: Mapping[str, Any], batch: int) -> Any:
    """Raise for the first fault that is there. Give the rows that have one whose flag is traced."""
    rows = np.zeros(batch, bool)
    for message, flags in faults.items():
        if (known := concrete_values(flags)) is None:
            rows = rows | flags
        elif known.any():
            raise ValueError(f"Row {known.argmax()}: {message}" if known.ndim else message)
    return rows


def attention_layers(model: Module, causal: bool) -> dict[str, Any]:
    """By path, the attention layers that are causal, or those that are not."""
    return {
        path: module
        for path, module in modules_by_path(model).items()
        if isinstance(module, MultiHeadAttention) and module.causal == causal
    }


def cache_faults(
    given: Module, after: Module, real: jax.Array, steps: Any, failed: Any, layers_run: Any
) -> Faults:
    """What the caches show, `steps` tokens after a prompt whose slots with a token are `real`."""
    faults: Faults = {}
    for path, layer in attention_layers(given, causal=True).items():
        if layer.cache_index is not None:
            faults[
                f"{describe(layer, path)} already has tokens in its cache, which would be lost. "
                "Pass all the tokens in `ids`, and a model whose causal layers have no cache."
            ] = (layer.cache_index != 0).any()
    for path, layer in attention_layers(given, causal=False).items():
        if layer.cache_index is not None:
            faults[
                f"{describe(layer, path)} has a cache for a context, and it is empty. Fill it "
                "first, as in `_, model = model.apply(ids, context)`, and generate with that model."
            ] = (layer.cache_index == 0).any() & failed.any()
    batch, length = real.shape
    filled = 0
    for path, layer in attention_layers(after, causal=True).items():
        name, has_run = describe(layer, path), (layer.cache_index != 0).any()
        filled += has_run.astype("int32")
        is_token, is_padding = (x.reshape(-1, batch, length) for x in padding_in(layer, length))
        faults[
            f"{name} ran twice for each token, so its cache mixes both visits. To share its "
            "weights, store a layer for each visit and tie them: "
            "`tm.nn.Tied(model, {'second': 'first'})`."
        ] = (layer.cache_index > length - 1 + steps).any()
        faults[
            f"{name} saw the padding, so the model did not pass `mask` on. Call the layer as "
            "`attention(x, mask=mask[:, None, None, :])`."
        ] = has_run & (is_token.any(0) & ~real).any(-1)
        faults[
            f"{name} was told that the prompt's last token is padding. Pad on the left, or pass "
            "`mask=`, so that the row goes on from its last real token."
        ] = is_padding[..., -1].any(0)
    faults[LOST_UPDATE] = filled < layers_run
    return faults


class StepCheck(Hook):
    """In a step of one token, refuses a layer that should see the earlier tokens and cannot."""

    def __init__(self) -> None:
        self.causal: set[str] = set()  # the paths of the causal layers that ran
        self.saw_bias = False  # whether one of those was given a bias

    def enter(self, call: Call) -> None:
        layer, inputs = call.module, [*call.args, *call.kwargs.values()]
        if call.name != "__call__" or not inputs or getattr(inputs[0], "shape", ())[-2:-1] != (1,):
            return
        fix = "Keep what it needs of them in a `tm.Cache` field, and pass that to it."
        if isinstance(layer, MultiHeadAttention):
            context = call.args[1] if len(call.args) > 1 else call.kwargs.get("inputs_k")
            if layer.causal:
                self.causal.add(call.path)
                self.saw_bias |= call.kwargs.get("bias") is not None
            is_self = not layer.cross and (context is None or context is inputs[0])
            forgets = is_self and layer.cached_key is None
            fix = "Construct it with `causal=True`, which a causal mask does not replace."
        elif isinstance(layer, GRU | LSTM):
            carry = call.args[1] if len(call.args) > 1 else call.kwargs.get("initial_carry")
            forgets = carry is None
        elif isinstance(layer, Conv | ConvTranspose | MaxPool | AvgPool):
            is_pool = isinstance(layer, MaxPool | AvgPool)
            window = layer.window_shape if is_pool else layer.kernel_size
            forgets = len(window) == 1 and window[0] > 1
        else:
            return
        if forgets:
            raise ValueError(
                f"{describe(layer, call.path)} mixes the tokens of a sequence, but has no cache. "
                f"Generating gives the model one token at a time, so this layer would not see the "
                f"earlier ones. {fix}"
            )
