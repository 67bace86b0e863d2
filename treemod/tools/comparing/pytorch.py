"""Run a PyTorch model, record its calls, and leave it as it was.

Whoever has such a model has imported torch, so this file only looks it up.
"""

import contextlib
import functools
import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod.checkpoint.mappings import is_tensor, tensor_to_numpy
from treemod.core.paths import join
from treemod.placement.meta import is_traceable
from treemod.run.arguments import Inputs
from treemod.tools.comparing.calls import (
    LAST,
    ComparedCall,
    ComparedLayer,
    Recording,
    first_array,
    named_arrays,
)

_FEATURES_LAST = {"Linear", "Embedding", "MultiheadAttention", "RNNBase", "RNNCellBase"}
_CHANNELS_SECOND = re.compile(r".*BatchNorm.*|GroupNorm|Upsample|Pixel(S|Uns)huffle")
_WINDOWED = re.compile(r".*([123])d")


def _torch() -> Any:
    return sys.modules.get("torch")


def is_torch_module(value: object) -> bool:
    return _torch() is not None and isinstance(value, _torch().nn.Module)


def _is_dense(value: Any) -> bool:
    return is_tensor(value) and not (value.is_nested or value.is_sparse)


def as_arrays(inputs: Inputs) -> Inputs:
    return jax.tree.map(lambda x: _to_numpy(x) if _is_dense(x) else x, inputs)


def _to_numpy(tensor: Any) -> np.ndarray:
    """Copy a tensor, since a later layer may overwrite it."""
    return tensor_to_numpy(tensor).copy(order="K")


def _to_tensor(model: Any, value: Any) -> Any:
    """Convert an array to a tensor, on the device and in the dtype that the model expects."""
    torch = _torch()
    if _is_dense(value):
        return value.detach().clone()
    if not is_traceable(value):
        return value
    weights = (weight for weight in model.parameters() if weight.is_floating_point())
    like = next(weights, torch.zeros(()))
    if jnp.issubdtype(value.dtype, jnp.floating):
        return torch.from_numpy(np.array(value, np.float64, order="C")).to(like)
    dtype = np.int64 if value.dtype == np.int32 else None
    return torch.from_numpy(np.array(value, dtype, order="C")).to(like.device)


def check_can_record(model: Any) -> None:
    torch = _torch()
    if isinstance(model, torch.nn.DataParallel):
        raise TypeError("`compare` cannot see inside `DataParallel`. Pass its `module`.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise TypeError("`compare` cannot see inside TorchScript. Pass the model it was made from.")
    for name, tensor in _state(model).items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"The PyTorch model has no values for {name!r}. Load its weights first."
            )


def _state(model: Any) -> dict[str, Any]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def record(model: Any, inputs: Inputs) -> Recording:
    """Run a PyTorch model with hooks on its layers, then restore its state and the random seed."""
    torch, state = _torch(), _state(model)
    names: dict[Any, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    # The call may write to these, so it gets copies.
    written = [name for name, _ in model.named_buffers()]
    written += [join(each[0], "weight") for m, each in names.items() if _renormalizes(m)]
    copies = {name: state[name].detach().clone() for name in written if name in state}
    inputs = jax.tree.map(functools.partial(_to_tensor, model), inputs)
    gpus = {tensor.device.index for tensor in state.values() if tensor.is_cuda}
    hooks = _Hooks()
    with contextlib.ExitStack() as undo, torch.no_grad(), torch.random.fork_rng(gpus):
        for module, each in names.items():
            undo.callback(_restore, module, dict(vars(module)))
            if module is not model and "parametrizations" not in each[0].split("."):
                leave = functools.partial(hooks.leave, _layer(module, each))
                undo.enter_context(module.register_forward_pre_hook(hooks.enter, with_kwargs=True))
                undo.enter_context(module.register_forward_hook(leave))
        hooks.enter(model, inputs.args, inputs.kwargs)
        output = torch.func.functional_call(model, copies, inputs.args, inputs.kwargs)
        hooks.leave(_layer(model, [""]), model, inputs.args, output)
    has_time_first = not all(getattr(module, "batch_first", True) for module in names)
    return Recording(hooks.calls, is_torch=True, has_time_first=has_time_first)


def _renormalizes(module: Any) -> bool:
    """Whether a layer rewrites its weight in a call, as `Embedding` with `max_norm` does."""
    return getattr(module, "max_norm", None) is not None


def _restore(module: Any, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


def _layer(module: Any, names: list[str]) -> ComparedLayer:
    entries = tuple(name for name, _ in module.named_parameters(recurse=False))
    return ComparedLayer(names[0], tuple(names), type(module).__name__, entries, module.training)


class _Hooks:
    def __init__(self) -> None:
        self.calls: list[ComparedCall] = []
        self.given: dict[Any, np.ndarray | None] = {}
        self.latest: np.ndarray | None = None

    def enter(self, module: Any, args: Any, kwargs: Any) -> None:
        given = first_array((args, kwargs), _is_dense)
        self.given[module] = None if given is None else self._copy(given)

    def leave(self, layer: ComparedLayer, module: Any, args: Any, output: Any) -> None:
        if type(output) is tuple:
            output = tuple(_padded(module, part) for part in output)
        outputs = {name: self._copy(x) for name, x in named_arrays(output, _is_dense).items()}
        axis = _axis(module, next((array.ndim for array in outputs.values()), 0))
        self.calls.append(
            ComparedCall(layer, self.given[module], outputs, axis not in (None, LAST), axis)
        )

    def _copy(self, tensor: Any) -> np.ndarray:
        """Copy a tensor, or reuse the last copy if a layer only passed that value on."""
        array, latest = _to_numpy(tensor), self.latest
        if latest is None or latest.dtype != array.dtype or not np.array_equal(latest, array):
            self.latest = latest = array
        return latest


def _padded(module: Any, value: Any) -> Any:
    """Turn a `PackedSequence` into a padded tensor, as our recurrent layers return."""
    rnn = _torch().nn.utils.rnn
    if not isinstance(value, rnn.PackedSequence):
        return value
    return rnn.pad_packed_sequence(value, getattr(module, "batch_first", True))[0]


def _axis(module: Any, rank: int) -> int | None:
    """Return the axis of a layer's channels or features, if its class settles that."""
    for cls in type(module).__mro__:
        if cls.__module__.startswith("torch.nn."):
            if cls.__name__ in _FEATURES_LAST:
                return LAST
            if _CHANNELS_SECOND.fullmatch(cls.__name__):
                return 1
            if found := _WINDOWED.fullmatch(cls.__name__):
                return max(rank - 1 - int(found[1]), 0)
    return None
