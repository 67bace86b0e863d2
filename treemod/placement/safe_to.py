"""Move anything: modules, arrays, nests of them, and other libraries' objects."""

import inspect
from typing import Any

import jax

from treemod.core.containers import Container
from treemod.core.paths import Site
from treemod.core.storage import ARRAYS, Node
from treemod.placement.devices import resolve_device
from treemod.placement.dtypes import cast, resolve_dtype
from treemod.placement.moving import move, put


def safe_to(obj: Any, device: Any = None, dtype: Any = None) -> Any:
    """Move and cast whatever can be, and pass the rest through.

    `obj` may be a module, an array, any nest of them, or a foreign object with a `to` method,
    which is given `device` and `dtype` as they were spelt. Only floating arrays are cast.
    """
    if isinstance(obj, (Node, *ARRAYS)):
        to_device = None if device is None else resolve_device(device)
        to_dtype = None if dtype is None else resolve_dtype(dtype)
        if isinstance(obj, Node):
            return move(obj, to_device, to_dtype)
        if obj.dtype.kind in "OSU" if hasattr(obj.dtype, "kind") else False:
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
    given = {name: target for name, target in targets.items() if target is not None}
    try:
        parameters = inspect.signature(obj.to).parameters
    except ValueError:  # written in C, as torch.Tensor.to is
        return obj.to(**given)
    kinds = {name: parameter.kind for name, parameter in parameters.items()}
    by_keyword = {
        name: target
        for name, target in given.items()
        if kinds.get(name) is not inspect.Parameter.POSITIONAL_ONLY
        and (name in kinds or inspect.Parameter.VAR_KEYWORD in kinds.values())
    }
    first = next(iter(kinds), None)
    # A first parameter with another name, such as `target`, takes either; one call for each.
    in_turn = [
        target
        for name, target in given.items()
        if name not in by_keyword and first is not None and (first == name or first not in targets)
    ]
    calls = [((), by_keyword)] * bool(by_keyword) + [((target,), {}) for target in in_turn]
    for args, kwargs in calls:
        moved = obj.to(*args, **kwargs)
        obj = obj if moved is None else moved  # None: it moved in place
    return obj
