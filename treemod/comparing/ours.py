"""Run a private copy of a treemod model, and record its calls."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod import nn
from treemod.checkpoint.pytorch.places import places_of
from treemod.comparing.calls import Call, Layer, Recording, first_array, named_arrays
from treemod.core.paths import Role, Site, join, module_sites, walk
from treemod.core.storage import Node, flags_of, storage, store
from treemod.edit.leaves import clone
from treemod.nn.layer import with_values
from treemod.placement.autocast import UNCHANGED, precision_of
from treemod.placement.meta import is_traceable, split_arrays
from treemod.run import scope
from treemod.run.call import is_call
from treemod.run.hooks import Collector
from treemod.run.inputs import Inputs, Method, resolve_method
from treemod.run.keys import KeySource, Seed
from treemod.run.runs import DryRun
from treemod.run.tags import tagged

_SPATIAL = (nn.Conv, nn.ConvTranspose, nn.BatchNorm, nn.GroupNorm, nn.MaxPool, nn.AvgPool)


def record(model: Node, method: Method, inputs: Inputs) -> Recording:
    recording = _recorded(model, method, inputs)
    if not recording.hidden:
        return recording
    with jax.disable_jit():  # which makes plain Python of `jit`, `scan` and `cond`
        return _recorded(model, method, inputs)


def _recorded(model: Node, method: Method, inputs: Inputs) -> Recording:
    hook = _Outputs()
    root = tagged(_with_functions_as_layers(model), hook.tag)
    sites = walk(root)
    arrays, rebuild = split_arrays(inputs)
    inputs = rebuild(map(jnp.asarray, arrays))
    # By default, accelerators round the factors of a float32 product.
    with (
        jax.default_matmul_precision("highest"),
        UNCHANGED if is_call(root, method) else precision_of(root),
    ):
        output = scope.within(
            lambda: resolve_method(root, method)(root, *inputs.args, **inputs.kwargs),
            root=(root, ""),
            keys=KeySource(Seed(0), "call"),
            hooks=(hook,),
            run=DryRun(sites[0], hook.tag),
        )
    inner = hook.values[:-1] if is_call(root, method) else hook.values
    whole = ("", ""), _kept((inputs.args, inputs.kwargs), output)
    return Recording(_calls(sites, jax.device_get([*inner, whole])), tuple(hook.hidden))


def _with_functions_as_layers(model: Node) -> Node:
    """A copy in which the functions of each `Sequential` make calls, as PyTorch's layers do."""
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


class _Outputs(Collector):
    def __init__(self) -> None:
        super().__init__()
        self.tag = object()
        self.hidden: dict[str, None] = {}

    def exit(self, call: scope.Call, output: Any) -> Any:
        tag = flags_of(call.module).tag
        if tag is None or tag.run is not self.tag:
            return output
        if self.can_collect():
            method = "" if call.name == "__call__" else call.name
            self.values.append(((tag.path, method), _kept((call.args, call.kwargs), output)))
        else:
            self.hidden[tag.path] = None
        return output


def _kept(arguments: Any, output: Any) -> tuple[Any, dict[str, Any]]:
    outputs = collections.OrderedDict(named_arrays(output, _is_array))  # JAX sorts a plain dict
    return first_array(arguments, _is_array), outputs


def _is_array(value: Any) -> bool:
    return is_traceable(value) and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


def _calls(sites: list[Site], values: list[Any]) -> list[Call]:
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
        # A stack is at the copy after those that have returned.
        place = copies[site, tuple(returned[stack.path] % stack.length for stack in site.stacks)]
        returned[path] += not method
        layer = Layer(
            path=join(place.path, method),
            names=tuple(join(name, method) for name in place.names),
            module="function" if isinstance(site.value, nn.Lambda) else type(site.value).__name__,
            entries=tuple(entries[site]),
            training=flags_of(site.value).training,
            is_recurrent=not recurrent.isdisjoint(place.names),
        )
        arrays = {name: np.asarray(array) for name, array in outputs.items()}
        calls.append(Call(layer, given, arrays, isinstance(site.value, _SPATIAL)))
    return calls
