"""Record the calls of a treemod model, in the form that `compare` uses for both models."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treemod import nn
from treemod.core.paths import Role, Site, join, module_sites, walk
from treemod.core.storage import Node, flags_of, is_module, storage, store
from treemod.edit.leaves import clone
from treemod.nn.layer import with_values
from treemod.placement.meta import is_traceable
from treemod.run.arguments import Inputs, Method, resolve_method
from treemod.run.call import is_call
from treemod.run.scope import Hook, current_scope, within
from treemod.summary.recording import Forward, run_for_real
from treemod.tools.pytorch.entries import places_of

LAST = -1  # the axis of the features in PyTorch's dense layers


class ComparedLayer(NamedTuple):
    path: str  # as in a list: `layers.3.norm` for a copy in a `Scan`
    names: tuple[str, ...]  # all that it may be matched by
    module: str  # the name of its class
    entries: tuple[str, ...] = ()  # the names of its own weights
    training: bool = False
    is_recurrent: bool = False  # our `GRU` or `LSTM`, or a wrapper of one
    is_attention: bool = False  # our `MultiHeadAttention`

    def is_within(self, other: "ComparedLayer") -> bool:
        return not other.path or self.path.startswith(f"{other.path}.")


class Padded(np.ndarray):
    """An array of ours that is not compared where `padding` is True."""

    padding: Any = False


class ComparedCall(NamedTuple):
    layer: ComparedLayer
    given: np.ndarray | None  # the first array among its arguments
    outputs: dict[str, np.ndarray]
    is_spatial: bool  # a convolution, or another layer that PyTorch has channels first
    axis: int | None = None  # of a PyTorch layer's channels or features, if its type says


class Recording(NamedTuple):
    calls: list[ComparedCall]  # in the order in which they returned, so the whole model is last
    hidden: tuple[str, ...] = ()  # the layers that ran where their values could not be read
    is_torch: bool = False
    has_time_first: bool = False  # some layer has `batch_first=False`


def named_arrays(value: Any, is_array: Callable[[Any], bool], name: str = "") -> dict[str, Any]:
    """The arrays in a value, in order, by their keys, fields and positions."""
    if is_array(value):
        return {name: value}
    return {
        inner: array
        for key, part in _parts(value).items()
        for inner, array in named_arrays(part, is_array, join(name, key)).items()
    }


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if is_module(value):
        return {}
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if jax.tree_util.is_tree_node(type(value)):
        return dict(enumerate(jax.tree.leaves(value, is_leaf=lambda part: part is not value)))
    return {}


def first_array(arguments: Any, is_array: Callable[[Any], bool]) -> Any:
    return next(iter(named_arrays(arguments, is_array).values()), None)


# Recording a treemod model. `pytorch.py` does the same for PyTorch.


_SPATIAL = (nn.Conv, nn.ConvTranspose, nn.BatchNorm, nn.GroupNorm, nn.MaxPool, nn.AvgPool)


def record(model: Node, method: Method, inputs: Inputs, *hooks: Hook) -> Recording:
    """Run a model and record its calls. If JAX's transforms hide some, run it again without.

    What `hooks` make of an output is recorded in its place.
    """
    recording = _record_once(model, method, inputs, hooks)
    if not recording.hidden:
        return recording
    with jax.disable_jit():  # which makes plain Python of `jit`, `scan` and `cond`
        return _record_once(model, method, inputs, hooks)


def _record_once(model: Node, method: Method, inputs: Inputs, hooks: tuple[Hook, ...]) -> Recording:
    model = _with_functions_as_layers(model)
    function = resolve_method(model, method)

    def with_hooks(*args: Any, **kwargs: Any) -> Any:
        return within(lambda: function(*args, **kwargs), hooks=(*current_scope().hooks, *hooks))

    forward = Forward(with_hooks, inputs, is_call(model, method))
    # By default, accelerators round the factors of a float32 product.
    with jax.default_matmul_precision("highest"):
        recorder = within(lambda: run_for_real(model, forward, _probe), hooks=())
    *inner, (_, whole) = recorder.values
    values = [
        ((call.path, "" if call.method == "__call__" else call.method), x) for call, x in inner
    ]
    hidden = tuple(dict.fromkeys(call.path for call in recorder.unprobed))
    return Recording(_calls(walk(model), jax.device_get([*values, (("", ""), whole)])), hidden)


def _with_functions_as_layers(model: Node) -> Node:
    """Copy a model, and wrap each function of a `Sequential` so that its calls are recorded.

    In PyTorch such functions are layers, so they have partners.
    """
    model = clone(model)
    for site in module_sites(Site("", model)):
        if isinstance(chain := site.value, nn.Sequential):
            layers = {
                key: nn.Lambda(entry).eval()
                for key, entry in zip(chain._order, chain, strict=True)
                if not jax.tree_util.is_tree_node(type(entry))
            }
            store(chain, storage(with_values(chain, layers)))
    return model


def _probe(arguments: Any, output: Any) -> tuple[Any, dict[str, Any]]:
    """Keep a call's first input array and all of its output arrays."""
    outputs = collections.OrderedDict(named_arrays(output, _is_array))  # JAX sorts a plain dict
    return first_array(arguments, _is_array), outputs


def _is_array(value: Any) -> bool:
    return is_traceable(value) and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


def _calls(sites: list[Site], values: list[Any]) -> list[ComparedCall]:
    """Name each recorded call as its layer would be named in a list, outside any stack."""
    modules = {site.path: site for site in sites if site.role is Role.MODULE}
    entries = collections.defaultdict(list)
    for site in sites:
        if site.role is Role.LEAF:
            entries[site.owner].append(site.local_path)
    places = places_of(list(modules.values()), peft_model=True).values()
    copies = {(place.site, place.position): place for place in places}
    recurrent = {
        name for p in places if isinstance(p.site.value, nn.GRU | nn.LSTM) for name in p.names
    }
    calls, returned = [], collections.Counter[str]()
    for (path, method), (given, outputs) in values:
        site = modules[path]
        # The copy of a stack that is running is the one after those that have returned.
        place = copies[site, tuple(returned[stack.path] % stack.length for stack in site.stacks)]
        returned[path] += not method
        layer = ComparedLayer(
            path=join(place.path, method),
            names=tuple(join(name, method) for name in place.names),
            module="function" if isinstance(site.value, nn.Lambda) else type(site.value).__name__,
            entries=tuple(entries[site]),
            training=flags_of(site.value).training,
            is_recurrent=not recurrent.isdisjoint(place.names),
            is_attention=isinstance(site.value, nn.MultiHeadAttention),
        )
        arrays = {name: np.asarray(array) for name, array in outputs.items()}
        calls.append(ComparedCall(layer, given, arrays, isinstance(site.value, _SPATIAL)))
    return calls
