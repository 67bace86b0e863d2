"""Move anything: modules, arrays, nests of them, and other libraries' objects."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from treemod.core.annotations import read_signature
from treemod.core.arrays import ARRAYS
from treemod.core.containers import Container
from treemod.core.paths import Site, join
from treemod.core.storage import Node
from treemod.placement.devices import resolve_device
from treemod.placement.dtypes import cast_array, resolve_dtype
from treemod.placement.moving import move, put


def safe_to(obj: Any, device: Any = None, dtype: Any = None) -> Any:
    """Move and cast whatever can be, and pass the rest through.

    `obj` may be a module, an array, any nest of them, or a foreign object with a `to` method,
    which is given `device` and `dtype` as they were spelt. Only floating arrays are cast, and a
    cast that overflows is refused, as in `Module.to`.

    Examples:
        >>> batch = {"x": np.ones(2, "float32"), "y": np.array([0, 1], "int32"), "split": "train"}
        >>> batch = tm.safe_to(batch, "cpu", "bf16")
        >>> batch["x"].dtype.name, batch["y"].dtype.name, batch["split"]
        ('bfloat16', 'int32', 'train')
    """
    return _safe_to(obj, device, dtype, "")


def _safe_to(obj: Any, device: Any, dtype: Any, path: str) -> Any:
    if isinstance(obj, (Node, *ARRAYS)):
        to_device = None if device is None else resolve_device(device)
        to_dtype = None if dtype is None else resolve_dtype(dtype)
        if isinstance(obj, Node):
            return move(obj, to_device, to_dtype)
        if isinstance(obj, np.ndarray) and obj.dtype.kind in "MOSUm":  # dates, objects, text
            return obj
        return put([Site(path, obj)], [cast_array(obj, to_dtype, path)], [to_device])[0]
    if callable(getattr(obj, "to", None)) and not isinstance(obj, type):
        return _foreign_to(obj, {"device": device, "dtype": dtype})
    if isinstance(obj, dict) and not isinstance(obj, Container):  # JAX would sort its keys
        moved = obj.copy()
        moved.update({k: _safe_to(item, device, dtype, join(path, k)) for k, item in obj.items()})
        return moved
    if jax.tree_util.all_leaves([obj]):
        return obj

    def move_child(keys: jax.tree_util.KeyPath, child: Any) -> Any:
        return _safe_to(child, device, dtype, join(path, jax.tree_util.keystr(keys, simple=True)))

    return jax.tree.map_with_path(move_child, obj, is_leaf=lambda x: x is not obj)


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
        parameters = read_signature(to).parameters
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
