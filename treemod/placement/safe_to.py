"""Move anything: modules, arrays, nests of them, and other libraries' objects."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from treemod.core.arrays import ARRAYS
from treemod.core.containers import Container
from treemod.core.paths import Site
from treemod.core.storage import Node
from treemod.placement.devices import resolve_device
from treemod.placement.dtypes import cast, resolve_dtype
from treemod.placement.moving import move, put


def safe_to(obj: Any, device: Any = None, dtype: Any = None) -> Any:
    """Move and cast whatever can be, and pass the rest through.

    `obj` may be a module, an array, any nest of them, or a foreign object with a `to` method,
    which is given `device` and `dtype` as they were spelt. Only floating arrays are cast.

    Examples:
        >>> batch = {"x": np.ones(2, "float32"), "y": np.array([0, 1], "int32"), "split": "train"}
        >>> batch = tm.safe_to(batch, "cpu", "bf16")
        >>> batch["x"].dtype.name, batch["y"].dtype.name, batch["split"]
        ('bfloat16', 'int32', 'train')
    """
    if isinstance(obj, (Node, *ARRAYS)):
        to_device = None if device is None else resolve_device(device)
        to_dtype = None if dtype is None else resolve_dtype(dtype)
        if isinstance(obj, Node):
            return move(obj, to_device, to_dtype)
        if isinstance(obj, np.ndarray) and obj.dtype.kind in "MOSUm":  # dates, objects, text
            return obj
        return put([Site("", obj)], [cast(obj, to_dtype)], [to_device])[0]
    if callable(getattr(obj, "to", None)) and not isinstance(obj, type):
        return _foreign_to(obj, {"device": device, "dtype": dtype})
    if isinstance(obj, dict) and not isinstance(obj, Container):  # JAX would sort its keys
        moved = obj.copy()
        moved.update({key: safe_to(item, device, dtype) for key, item in obj.items()})
        return moved
    if jax.tree_util.all_leaves([obj]):
        return obj
    return jax.tree.map(lambda x: safe_to(x, device, dtype), obj, is_leaf=lambda x: x is not obj)


def _foreign_to(obj: Any, targets: dict[str, Any]) -> Any:
    if any(target is not None for target in targets.values()):
        for args, kwargs in _calls(obj.to, targets):
            moved = obj.to(*args, **kwargs)
            obj = obj if moved is None else moved  # a `to` that works in place returns None
    return obj


def _calls(
    to: Callable[..., object], targets: dict[str, Any]
) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The arguments of the calls that give a `to` method as much of `targets` as it takes."""
    given = {name: target for name, target in targets.items() if target is not None}
    try:
        parameters = inspect.signature(to).parameters
    except ValueError:  # written in C, as torch.Tensor.to is
        return [((), given)]
    positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if len(positional) > 1 and positional[1].default is inspect.Parameter.empty:
        order = ["dtype", "device"] if positional[0].name == "dtype" else ["device", "dtype"]
        return [(tuple(targets[name] for name in order), {})]
    keywords = [p.name for p in parameters.values() if p.kind > p.POSITIONAL_ONLY]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    first = next((p.name for p in parameters.values() if p.kind <= p.VAR_POSITIONAL), None)
    takes_either = bool(positional) and first not in targets  # such as `to(target)`
    named = {
        name: target
        for name, target in given.items()
        if name in keywords or (takes_any and name != first and not takes_either)
    }
    in_turn = [
        ((target,), {})
        for name, target in given.items()
        if name not in named and first is not None and (first == name or first not in targets)
    ]
    if first in targets and first not in named and in_turn:  # positional only
        return [(in_turn[0][0], named)]
    return [((), named), *in_turn] if named else in_turn
