"""Check the arguments of `generate` and `stream`, and give them the form that is compiled for."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.arrays import is_tracer
from treemod.core.paths import modules_by_path
from treemod.core.wording import brief
from treemod.module import Module
from treemod.placement.meta import is_meta
from treemod.run.arguments import Method, resolve_method
from treemod.run.keys import as_key
from treemod.run.runs import require_initialized
from treemod.tools.generating.faults import Faults, raise_first
from treemod.tools.generating.sampling import Sampling

_MOST = np.iinfo(np.int32).max
_STOP_SLOTS = 8  # stop tokens are padded to a multiple of this, so that few sizes are compiled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prompts:
    """All the arguments but the model."""

    ids: jax.Array
    mask: jax.Array | None
    sampling: Sampling
    stop: jax.Array  # padded with -1
    is_refused: jax.Array  # for each row, whether a traced argument has a value that would raise
    max_new_tokens: int = dataclasses.field(metadata={"static": True})
    call_method: Method = dataclasses.field(metadata={"static": True})


def checked_prompts(
    model: Module,
    ids: Any,
    max_new_tokens: Any,
    mask: Any,
    temperature: Any,
    top_k: Any,
    top_p: Any,
    rng: Any,
    stop: Any,
    call_method: Method,
) -> Prompts:
    _check_model(model, call_method)
    if isinstance(max_new_tokens, bool) or not isinstance(max_new_tokens, numbers.Integral):
        raise TypeError(
            f"`max_new_tokens` sets the shape of the result, so it is a Python integer, not "
            f"{brief(max_new_tokens)}."
        )
    if max_new_tokens < 1:
        raise ValueError(f"`max_new_tokens` must be at least 1, not {max_new_tokens}.")
    ids = _array("ids", ids, "iu", "integers")
    if ids.ndim != 2 or 0 in ids.shape:
        raise ValueError(
            f"`ids` has the axes (batch, length), with at least one token, but got the shape "
            f"{ids.shape}. For a single prompt, write `ids[None]`."
        )
    mask, mask_faults = (None, {}) if mask is None else _checked_mask(mask, ids.shape)
    sampling, sampling_faults = _checked_sampling(temperature, top_k, top_p, rng)
    stop, stop_faults = _checked_stop(stop)
    is_refused = raise_first(mask_faults | sampling_faults | stop_faults, len(ids))
    count = int(max_new_tokens)
    return Prompts(ids.astype("int32"), mask, sampling, stop, is_refused, count, call_method)


def _check_model(model: Any, call_method: Method) -> None:
    if not isinstance(model, Module):
        raise TypeError(
            f"Expected a module to generate with, not {brief(model)}. For one of its methods, "
            "pass the module, and name the method in `call_method`."
        )
    if not model.initialized:
        for module in modules_by_path(model).values():
            require_initialized(module)
    if is_meta(model):
        raise ValueError(
            f"{type(model).__name__} is on the meta device, so it has no weights to generate with. "
            "Load them first: `model = tm.load(model, path)`."
        )
    resolve_method(model, call_method)


def _array(name: str, value: Any, kinds: str, what: str) -> Any:
    """An argument as an array, whose dtype is of one of these kinds of NumPy's."""
    is_traced = any(map(is_tracer, jax.tree.leaves(value)))
    try:
        array = (jnp if is_traced or isinstance(value, jax.Array) else np).asarray(value)
    except ValueError:
        raise ValueError(
            f"The rows of `{name}` differ in length. Pad the prompts to one length, and pass a "
            "`mask` that is True for their real tokens."
        ) from None
    kind = "f" if jnp.issubdtype(array.dtype, jnp.floating) else getattr(array.dtype, "kind", "O")
    if array.size and kind not in kinds:
        raise TypeError(f"`{name}` takes {what}, not {brief(value)}.")
    return array


def _number(name: str, value: Any, kinds: str, what: str) -> Any:
    array = _array(name, value, kinds, what)
    if array.shape:
        raise TypeError(f"`{name}` takes {what} for all the rows, not {brief(value)}.")
    return array if is_tracer(array) else np.asarray(array)


def _checked_mask(given: Any, shape: tuple[int, ...]) -> tuple[Any, Faults]:
    given = _array("mask", given, "biu", "booleans, or the integers 0 and 1")
    if given.shape != shape:
        raise ValueError(f"`mask` must have the shape of `ids`, {shape}, not {given.shape}.")
    mask = given != 0
    starts = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(-1)  # of runs of real tokens
    return mask, {
        "`mask` has values other than 0 and 1. It is True, or 1, for real tokens.": (
            (given != mask).any(-1)
        ),
        "The prompt is all padding, so there is nothing to go on from. `mask` is True for real "
        "tokens. For an empty text, give the model's start token.": starts == 0,
        "`mask` has padding between real tokens, where it would take up positions. Move it to "
        "either end of the row.": starts > 1,
    }


def _checked_sampling(temperature: Any, top_k: Any, top_p: Any, rng: Any) -> tuple[Any, Faults]:
    heat = _number("temperature", temperature, "iuf", "one number")
    k = _number("top_k", _MOST if top_k is None else top_k, "iu", "one integer")
    p = _number("top_p", 1 if top_p is None else top_p, "iuf", "one number")
    if rng is None and (is_tracer(heat) or heat > 0):
        raise ValueError(
            "A `temperature` above 0 draws tokens at random, so it needs `rng`. Pass a seed or a "
            "key, such as `rng=0`, or leave `temperature` out to take the likeliest tokens."
        )
    limits = np.finfo(np.float32)
    faults = {
        f"`temperature` must be finite and at least 0, not {_text(heat)}.": (
            ~((heat >= 0) & (heat <= limits.max))
        ),
        f"`top_k` must be at least 1, not {_text(k)}. None keeps all tokens.": k < 1,
        f"`top_p` must be above 0 and at most 1, not {_text(p)}. None keeps all tokens.": (
            ~((p > 0) & (p <= 1))
        ),
    }
    raise_first({text: bad for text, bad in faults.items() if not is_tracer(bad)}, 1)
    k = k.astype("int32") if is_tracer(k) else np.int32(min(int(k), _MOST))
    p = p.astype("float32").clip(limits.tiny)
    return Sampling(heat.astype("float32"), k, p, as_key(0 if rng is None else rng)), faults


def _text(number: Any) -> str:
    return brief(number if is_tracer(number) else number.item())


def _checked_stop(given: Any) -> tuple[Any, Faults]:
    given = sorted(given) if isinstance(given, set | frozenset) else given
    what = "the ids of single tokens, such as `stop=[2]`"
    if isinstance(given, list | tuple) and any(np.ndim(each) for each in given):
        raise TypeError(f"`stop` takes {what}, not {brief(given)}.")
    stop = _array("stop", given, "iu", what)
    if stop.ndim > 1:
        raise TypeError(f"`stop` takes {what}, not {brief(given)}.")
    faults = {f"`stop` has a negative id: {brief(given)}.": (stop < 0).any()}
    library: Any = jnp if is_tracer(stop) else np
    stop = library.asarray(stop).reshape(-1).astype("int32")
    spare = -stop.size % _STOP_SLOTS if stop.size else _STOP_SLOTS
    return library.pad(stop, (0, spare), constant_values=-1), faults
