"""The rules for what a field may hold: class each value, make it read-only, or refuse it."""

import dataclasses
import numbers
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.containers import FrozenDict, FrozenList, MixedTuple, container_of
from treemod.core.fields import Declaration, schema_of
from treemod.core.hiding import hidden_module
from treemod.core.paths import walk
from treemod.core.recipe import Initializer
from treemod.core.spec import Stage, fingerprint
from treemod.core.storage import (
    ARRAYS,
    Draft,
    Node,
    Sealed,
    children_of,
    flags_of,
    is_module,
    mark_fresh,
    modules_in,
    storage,
    waiting_fields,
)
from treemod.core.vocabulary import Nothing, Tree
from treemod.core.wording import brief

# Both leave room under Python's default recursion limit for a call through every level.
MAX_DEPTH = 128
MAX_NESTING = 256  # modules and containers together

_SCALARS = (int, float, bool, str, type(None))


def seal(cls: type, name: str, value: Any) -> Sealed:
    """Whether JAX sees this value of the field `name`, and its read-only form."""
    declared = schema_of(cls).declared.get(name)
    if declared is None and type(value) in _SCALARS:
        return False, value
    return _Field(cls, name, declared).seal(value, 0)


def items_of(value: Any) -> dict[Any, Any] | None:
    """The items of a list, tuple or dict by key; None for anything else."""
    if isinstance(value, MixedTuple):
        return dict(zip(value._node[1].keys, value, strict=True))
    if isinstance(value, dict | types.MappingProxyType):
        return dict(value)
    if isinstance(value, list) or type(value) is tuple:
        return dict(enumerate(value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))  # pyright: ignore[reportAttributeAccessIssue]
    return None


@dataclasses.dataclass
class _Field:
    cls: type
    name: str
    declared: Declaration | None

    def __str__(self) -> str:
        return f"{self.cls.__name__}.{self.name}"

    @property
    def is_node(self) -> bool:
        return self.declared is not None and self.declared.node

    def seal(self, value: Any, depth: int) -> Sealed:
        if isinstance(value, Node | Tree):
            self._check_child(value)
            return True, value
        if isinstance(value, (*ARRAYS, Initializer)):
            return True, self._leaf(value)
        if isinstance(value, Nothing) and (self.is_node or self.declared is None):
            return True, value
        if self.is_node and (value is None or isinstance(value, numbers.Number | np.bool_)):
            return True, value
        if (items := items_of(value)) is not None:
            if depth > MAX_NESTING:
                raise ValueError(
                    f"{self} contains itself, or nests more than {MAX_NESTING} containers deep. "
                    "A module must be a tree: flatten the container."
                )
            if self.is_node and hasattr(value, "_fields") and not any(map(callable, value)):
                return True, self._foreign(value)  # such as Optax's states, which expect dicts
            sealed = {key: self.seal(item, depth + 1) for key, item in items.items()}
            return self._container(value, sealed)
        if self.is_node and not callable(value) and not jax.tree_util.all_leaves([value]):
            return True, self._foreign(value)
        self._check_static(value)
        return False, value

    def _container(self, value: Any, sealed: dict[Any, Sealed]) -> Sealed:
        items = {key: item for key, (_, item) in sealed.items()}
        dynamic = self.is_node or any(seen for seen, _ in sealed.values())
        # A wholly static container lives in the spec. Taken out, it is a pytree like any other.
        statics = {key: item for key, (seen, item) in sealed.items() if dynamic and not seen}
        if isinstance(value, list):
            return dynamic, container_of(FrozenList, items, statics)
        if not isinstance(value, tuple):
            self._check_keys(items, [key for key in items if dynamic and key not in statics])
            return dynamic, container_of(FrozenDict, items, statics)
        if statics or isinstance(value, MixedTuple):
            return dynamic, container_of(MixedTuple, items, statics)
        return dynamic, getattr(value, "_make", tuple)(items.values())

    def _foreign(self, value: Any) -> Any:
        for module in filter(is_module, jax.tree.leaves(value, is_leaf=is_module)):
            self._check_child(module)
        return value

    def _leaf(self, value: Any) -> Any:
        if not self.is_node:
            what = "an Initializer" if isinstance(value, Initializer) else "an array"
            why = "is static" if self.declared else "has no declaration"
            raise TypeError(
                f"{self} holds {what}, but the field {why}, so JAX would not see it. Declare it "
                f"in the body of {self.cls.__name__}:\n"
                f"    {self.name}: jax.Array = tm.Parameter.node()\n"
                "or use tm.Buffer for a constant, and tm.State for an array that calls update."
            )
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
            raise TypeError(f"{self} holds an array of {value.dtype}; JAX only takes numbers.")
        if isinstance(value, np.ndarray):  # a copy, since its owner could still write to it
            with jax.core.eval_context():
                return jax.device_put(np.array(value, jnp.result_type(value)))
        return value

    def _check_child(self, child: Any) -> None:
        what = type(child).__name__
        if isinstance(child, Node) and type(storage(child)[1]) is Draft:
            raise ValueError(
                f"{self} holds a {what} that is still being constructed: itself or a parent. "
                "That is a cycle, and a module must be a tree. Pass it to the call instead."
            )
        if self.declared and not self.declared.node:
            raise TypeError(
                f"{self} is static but holds a module ({what}), whose weights would never be "
                "trained. Remove the `tm.static()` declaration."
            )
        if self.declared and self.declared.kind and isinstance(child, Node):
            raise TypeError(
                f"{self} is declared {self.declared.kind.__name__} but holds a module ({what}), "
                "whose leaves have kinds of their own. Remove the declaration."
            )

    def _check_static(self, value: Any) -> None:
        if type(value) in _SCALARS:
            return
        if (hidden := hidden_module(value)) is not None:
            raise TypeError(
                f"{self} holds a {type(value).__name__} that refers to a module "
                f"({type(hidden).__name__}). JAX cannot see into it, so those weights would "
                "never be trained. Store the module itself, and wrap it where it is used, in a "
                "method: `jax.vmap(self.layer)(x)`, `self.layer.method(x)`. A function that only "
                "needs a setting can take it from a local variable instead of `self`."
            )
        try:
            fingerprint(value)
        except TypeError as error:
            raise TypeError(
                f"{self} is static, so its value must be hashable, but {brief(value)} is not "
                f"({error}). Use a tuple, a frozenset or a frozen dataclass; or wrap it as "
                "`tm.Hashable(value)`; or, if it is a pytree of arrays, declare the field:\n"
                f"    {self.name}: Any = tm.Parameter.node()"
            ) from None

    def _check_keys(self, items: dict[Any, Any], in_paths: list[Any]) -> None:
        for key in items:
            self._check_static(key)
        for key in in_paths:
            is_int = isinstance(key, int | np.integer) and not isinstance(key, bool)
            if not is_int and not (isinstance(key, str) and key and "." not in key):
                raise ValueError(
                    f"{self} has the key {key!r}. Keys that lead to arrays become parts of dotted "
                    "paths, so they must be ints or dot-free, non-empty strings."
                )
        texts = [str(key) for key in in_paths]
        if len(set(texts)) < len(texts):
            twice = next(text for text in texts if texts.count(text) > 1)
            raise ValueError(
                f"{self} has two keys that both read {twice!r} in a path. Rename one of them."
            )


def check_tree(root: Node) -> None:
    """Refuse a tree that is too deep, or that has the same weights in two places."""
    seen: set[int] = set()
    level, depth = children_of(root), 1
    for child in level:
        mark_fresh(child, False)
    while level:
        if (depth := depth + 1) > MAX_DEPTH:
            raise ValueError(
                f"{type(root).__name__} nests modules more than {MAX_DEPTH} deep, which is the "
                "limit. Keep long chains of layers in a list or a Sequential."
            )
        below: list[Node] = []
        for module in level:
            if id(module) not in seen:
                seen.add(id(module))
                below += children_of(module)
            elif any(map(has_arrays, modules_in(module))):
                paths = [site.path for site in walk(root) if site.value is module]
                raise shared_module_error(type(root).__name__, module, *paths[:2])
        level = below
    if depth > 8 and any(site.path.count(".") >= MAX_NESTING for site in walk(root)):
        raise ValueError(
            f"{type(root).__name__} nests modules and containers more than {MAX_NESTING} deep, "
            "which is the limit. Keep long chains of layers in one flat list."
        )


def shared_module_error(parent: str, module: Node, first: str, second: str) -> ValueError:
    return ValueError(
        f"{parent} holds the same {type(module).__name__} at {first!r} and at {second!r}. A "
        "pytree would treat them as two, and they would drift apart in training. For separate "
        "weights use `layer.copy()`; to share them, store the layer once and call it twice, or "
        "tie them with `tm.nn.Tied`."
    )


def has_arrays(module: Node) -> bool:
    """Whether a module has arrays of its own, or may have after `init`."""
    if schema_of(type(module)).may_grow and flags_of(module).stage is not Stage.READY:
        return True
    own = jax.tree.leaves(storage(module)[0], is_leaf=is_module)
    return bool(waiting_fields(module)) or not all(map(is_module, own))
