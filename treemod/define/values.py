"""The rules for what a module may hold.

`seal` takes the value of one field. It decides whether JAX sees the value or it is a setting, makes
it read-only, and refuses what would train wrongly. `check_tree` then checks the whole model.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import numbers
import types
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from treemod.core import Nothing, Tree
from treemod.core.arrays import ARRAY_TYPES, is_array
from treemod.core.containers import Container, container_of, items_of, plain_of, plain_type
from treemod.core.fields import Declaration, schema_of
from treemod.core.fingerprints import (
    MAX_ARRAY_BYTES,
    ORIGINALS,
    Opaque,
    attributes_of,
    check_hashable,
    contents_of,
    is_plain_object,
    set_attribute,
)
from treemod.core.kinds import Initializer
from treemod.core.paths import walk
from treemod.core.spec import Layout, Stage
from treemod.core.storage import (
    Draft,
    Node,
    Sealed,
    flags_of,
    is_module,
    is_mutable,
    mark_fresh,
    modules_in,
    parts_of,
    storage,
    waiting_fields,
)
from treemod.core.wording import brief, listing
from treemod.define.hidden_modules import USE_FOREIGN, hidden_modules, library_of, nnx_state

T = TypeVar("T")

# Both leave room under Python's default recursion limit for a call through every level.
MAX_DEPTH = 128  # modules within modules, or containers within one field
MAX_NESTING = 256  # modules and containers together

_SCALARS = frozenset({int, float, bool, str, type(None)})


def seal(cls: type, name: str, value: Any) -> Sealed:
    """Check a value for the field `name`. Return whether JAX sees it, and its read-only form.

    JAX sees modules, the contents of declared fields, and the containers that hold either. Anything
    else is a setting. In a container that holds modules, the functions and numbers beside them stay
    static. NumPy arrays become JAX arrays, lists and dicts become read-only, and a mutable setting
    is copied.
    """
    declared = schema_of(cls).declared.get(name)
    if declared is None and type(value) in _SCALARS:
        return Sealed(False, value)
    field = _FieldSealer(cls, name, declared, declared is not None and declared.node)
    dynamic, sealed = field.seal(value, 1)
    if not dynamic and declared is not None and declared.kind is not None and declared.node:
        hint = " Wrap a function of a key: `tm.Initializer(f)`." if callable(value) else ""
        if library_of(value):
            hint = f" {USE_FOREIGN}"
        raise TypeError(
            f"{field} is declared {declared.kind.__name__}, so it holds arrays, not "
            f"{brief(value)}.{hint} For a setting, remove the declaration."
        )
    return Sealed(dynamic, sealed)


@dataclasses.dataclass(slots=True)
class _FieldSealer:
    """Seals the value of one field, and each item inside it. Errors print it as `Class.field`."""

    cls: type
    name: str
    declared: Declaration | None
    is_node: bool  # whether the field is declared with a kind or `tm.node()`

    def __str__(self) -> str:
        return f"{self.cls.__name__}.{self.name}"

    def seal(self, value: Any, depth: int) -> Sealed:
        if isinstance(value, Node) or Tree in type(value).__mro__:
            self._check_child(value)
            return Sealed(True, value)
        if type(value) in _SCALARS:
            return Sealed(self.is_node and type(value) is not str, value)
        if isinstance(value, Opaque):
            return Sealed(False, value)
        if type(value) is Initializer or is_array(value):
            return Sealed(True, self._seal_leaf(value))
        if isinstance(value, Nothing) and (self.is_node or self.declared is None):
            return Sealed(True, value)
        if self.is_node and isinstance(value, numbers.Number | np.bool_):
            return Sealed(True, value)
        if self.is_node and _is_foreign_pytree(value):
            return Sealed(True, self._seal_foreign_pytree(value))
        if (items := items_of(value)) is not None:
            return self._seal_container(plain_type(value), items, depth)
        self._check_static(value)
        try:
            return Sealed(False, _copy_setting(value))
        except Exception as error:  # a subclass of `dict` or `list` can fail in any way
            raise TypeError(
                f"{self} holds a {type(value).__name__} that cannot be copied ({error!r}), so a "
                "later change to it would reach the model. To share it, store `tm.Hashable(value)`."
            ) from error

    def _seal_container(self, cls: type, given: dict[Any, Any], depth: int) -> Sealed:
        if depth > MAX_DEPTH:
            raise ValueError(
                f"{self} contains itself, or nests containers more than {MAX_DEPTH} deep, which "
                "is the limit. A module must be a tree: flatten the container."
            )
        items, statics = {}, {}
        for key, item in given.items():
            is_dynamic, items[key] = self.seal(item, depth + 1)
            if not is_dynamic:
                statics[key] = items[key]
        dynamic = self.is_node or len(statics) < len(items)
        if cls is dict:
            self._check_keys(items, [key for key in items if key not in statics])
        # A container must hide its static items from JAX, unless it is a setting as a whole.
        statics = statics if dynamic else {}
        if statics or cls in (list, dict):
            return Sealed(dynamic, container_of(cls, items, statics))
        return Sealed(dynamic, plain_of(cls, items))

    def _seal_foreign_pytree(self, value: Any) -> Any:
        """Check another library's pytree, and keep it as it is, but for its NumPy arrays."""
        leaves, treedef = jax.tree.flatten(value, is_leaf=is_module)
        treedefs = [treedef]
        for inner in treedefs:
            treedefs += inner.children()
            self._check_hides_nothing(inner.node_data(), value)
        for leaf in leaves:
            if isinstance(leaf, Node):
                self._check_child(leaf)
            elif not is_array(leaf):
                self._check_hides_nothing(leaf, value)
        self._check_has_no_nnx_state(value)
        if not any(type(leaf) is np.ndarray for leaf in leaves):
            return value
        return treedef.unflatten(self._seal_leaf(x) if type(x) is np.ndarray else x for x in leaves)

    def _check_has_no_nnx_state(self, value: Any) -> None:
        if paths := nnx_state(value):
            raise TypeError(
                f"{self} holds a {type(value).__name__} with NNX state "
                f"({listing(map(repr, paths), 4)}). NNX changes that in place, but a model is "
                f"immutable, so it would be lost, or trained as weights. {USE_FOREIGN}"
            )

    def _seal_leaf(self, value: Any) -> Any:
        if not self.is_node:
            what = "an Initializer" if isinstance(value, Initializer) else "an array"
            why = "is static" if self.declared else "has no declaration"
            raise TypeError(
                f"{self} holds {what}, but the field {why}, so JAX would not see it. Declare it "
                f"in the body of {self.cls.__name__}:\n"
                f"    {self.name}: jax.Array = tm.Parameter.node()\n"
                "or use tm.Buffer for a constant, and tm.State for an array that calls update."
            )
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSUMm":
            raise TypeError(f"{self} holds an array of {value.dtype}; JAX only takes numbers.")
        return as_jax_array(value) if isinstance(value, np.ndarray) else value

    def _check_child(self, child: Node) -> None:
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

    def _check_hides_nothing(self, part: Any, value: Any) -> None:
        """Refuse a value if this part of it refers to a module that JAX cannot see."""
        if (hidden := next(hidden_modules(part), None)) is None:
            return
        fix = (
            "Store the module itself, and wrap it where it is used, in a method: "
            "`tm.vmap(self.layer)(x)`, `self.layer.method(x)`. A function that only needs a "
            "setting can take it from a local variable instead of `self`."
        )
        if not callable(value):
            fix = "Store the module in a field of its own, or in a list, tuple or dict."
        if part is value and list(modules_in(value)):
            fix = f"It is a pytree, so declare the field:\n    {self.name}: Any = tm.node()"
        raise TypeError(
            f"{self} holds a {type(value).__name__} that refers to a module "
            f"({type(hidden).__name__}). JAX cannot see it there, so those weights would never "
            f"be trained. {fix}"
        )

    def _check_static(self, value: Any) -> None:
        if type(value) in _SCALARS or isinstance(value, Opaque):
            return
        self._check_hides_nothing(value, value)
        self._check_has_no_nnx_state(value)
        if not self.is_node and jax.tree_util.is_tree_node(type(value)):
            for leaf in filter(is_array, jax.tree.leaves(value)):
                if library := library_of(value):
                    raise TypeError(
                        f"{self} holds a {type(value).__name__} of {library} as a setting, so JAX "
                        f"would not see its arrays. {USE_FOREIGN}"
                    )
                self._seal_leaf(leaf)
        if isinstance(value, Iterator):
            raise TypeError(
                f"{self} holds a {type(value).__name__}, which reading would use up. "
                "Store `list(...)` of it."
            )
        try:
            check_hashable(value)
        except TypeError as error:
            raise TypeError(
                f"{self} is static, so its value must be hashable, but {brief(value)} is not "
                f"({error}). Use a tuple, a frozenset or a frozen dataclass; or wrap it as "
                "`tm.Hashable(value)`; or, if it is a pytree of arrays, declare the field:\n"
                f"    {self.name}: Any = tm.Parameter.node()"
            ) from None

    def _check_keys(self, items: dict[Any, Any], in_paths: list[Any]) -> None:
        """Check a dict's keys. Those `in_paths` lead to modules or arrays, so paths hold them."""
        for key in items:
            self._check_static(key)
        for key in in_paths:
            is_int = isinstance(key, int | np.integer) and not isinstance(key, bool)
            if not is_int and not (isinstance(key, str) and key and "." not in str(key)):
                raise ValueError(
                    f"{self} has the key {key!r}. Keys that lead to arrays become parts of dotted "
                    "paths, so they must be ints or dot-free, non-empty strings."
                )
        texts: set[str] = set()
        for text in map(str, in_paths):
            if text in texts:
                raise ValueError(
                    f"{self} has two keys that both read {text!r} in a path. Rename one of them."
                )
            texts.add(text)


def _is_foreign_pytree(value: Any) -> bool:
    """Whether a value is another library's pytree, to be kept as it is."""
    if not isinstance(value, tuple) or not hasattr(value, "_fields"):
        return items_of(value) is None and jax.tree_util.is_tree_node(type(value))
    # Keep a named tuple of arrays as it is: Optax expects the dicts in its states to stay plain.
    return all(map(is_array, jax.tree.leaves(value, is_leaf=is_module)))


# Copy a setting, so that a later change to the user's object reaches no module.


_IMMUTABLE = (tuple, functools.partial, types.MethodType, slice)  # but their parts may change
_READ_ONLY = (Container, frozenset, types.MappingProxyType)

# The copies, keyed by their contents, so that layers that are given one config share one copy.
_copies: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def _copy_setting(setting: Any) -> Any:
    """A copy of a setting, as deep as settings are compared. An immutable one is not copied."""
    opened: dict[int, list[Any]] = {}  # the parts of each object that is compared by its parts
    contents = contents_of(setting, opened=opened)
    if (made := _copies.get(contents)) is not None and contents_of(made) == contents:
        return made
    parts = [setting, *itertools.chain(*opened.values())]
    own = {id(x): x for x in parts if _is_copied(x, id(x) in opened)}
    if id(setting) not in own or not any(map(_can_change, own.values())):
        return setting
    made = _copy_objects(setting, own, parts)
    if contents_of(made) != contents:
        raise ValueError("its copy holds something else")
    with contextlib.suppress(TypeError):  # not every object has weak references
        _copies[contents] = made
    return made


def _is_copied(value: Any, is_opened: bool) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes <= MAX_ARRAY_BYTES and not value.dtype.hasobject
    return is_opened and not isinstance(value, _READ_ONLY)


def _can_change(value: Any) -> bool:
    is_frozen = getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False)
    return not is_frozen and not isinstance(value, _IMMUTABLE)


def _copy_objects(setting: Any, own: dict[int, Any], parts: list[Any]) -> Any:
    """`copy.deepcopy`, but only of the objects in `own`. All other `parts` are shared.

    A plain object is copied attribute by attribute, so its own copying methods do not run.
    """
    plain = [value for value in own.values() if is_plain_object(value)]
    cached = [part for value in plain for part in attributes_of(value).values()]
    memo = {id(part): part for part in (*parts, *cached) if id(part) not in own}
    memo |= {id(value): object.__new__(type(value)) for value in plain}
    # A key is hashed as it is put in its container, perhaps before its own copy has been filled.
    memo |= {id(key): key for x in own.values() if isinstance(x, dict | set) for key in x}
    for value in (value for value in plain if memo[id(value)] is not value):
        made = memo[id(value)]
        for name, part in attributes_of(value).items():
            set_attribute(made, name, copy.deepcopy(part, memo))
        if type(made).__weakrefoffset__:
            ORIGINALS[id(made)] = ORIGINALS.get(id(value), value)
            weakref.finalize(made, ORIGINALS.pop, id(made))
    for value in own.values():
        if isinstance(value, dict) and getattr(value, "__dict__", None) is value:
            made = copy.deepcopy(value, memo)  # a dict whose items are its attributes
            made.__dict__ = made
    return copy.deepcopy(setting, memo)


def as_jax_array(array: np.ndarray[Any, Any]) -> jax.Array:
    """A NumPy array as a JAX array with its own memory, which is concrete even under `jit`."""
    with jax.core.eval_context():
        return jax.device_put(np.array(array, jnp.result_type(array)))


# Check a whole model.


def check_tree(root: Node) -> None:
    """Refuse a tree that is too deep, or that has the same module with weights in two places.

    Every new or edited model is checked here, so this is also where `mark_holders` is called.
    """
    seen: set[object] = set()
    level: list[tuple[Any, int]] = [(root, 1)]  # each with the number of modules down to it
    has_mutable = False
    for _ in range(MAX_NESTING):
        below = []
        for value, depth in level:
            for part in parts_of(value):
                cls = type(part)
                if cls in ARRAY_TYPES or cls is Initializer or part is None:
                    continue
                if issubclass(cls, Node) or Tree in cls.__mro__:
                    _check_depth_and_sharing(root, part, depth + 1, seen)
                    below.append((part, depth + 1))
                elif parts_of(part):
                    below.append((part, depth))
                has_mutable = has_mutable or is_mutable(part)
        if not (level := below):
            return mark_holders(root) if has_mutable else None
    raise ValueError(
        f"{type(root).__name__} nests modules and containers more than {MAX_NESTING} deep, "
        "which is the limit. Keep long chains of layers in one flat list."
    )


def mark_holders(root: Node) -> None:
    """Mark each module that has a mutable pytree beneath it, such as a dataclass of arrays.

    Such a pytree cannot be made read-only. So each call of a marked module checks whether it was
    changed in place: see `run/mutation.py`.
    """
    stack: list[tuple[Any, tuple[Layout, ...]]] = [(root, ())]  # each with the modules above it
    while stack:
        value, above = stack.pop()
        if isinstance(value, Node):
            above = (*above, storage(value)[1].layout)
        for layout in above if is_mutable(value) else ():
            layout.is_watched = True
        stack += [(part, above) for part in parts_of(value) if type(part) not in ARRAY_TYPES]


def _check_depth_and_sharing(root: Node, module: Node, depth: int, seen: set[object]) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"{type(root).__name__} nests modules more than {MAX_DEPTH} deep, which is the "
            "limit. Keep long chains of layers in a list or a Sequential."
        )
    same = _known_identity(module)
    if same in seen and (jax.tree.leaves(module) or any(map(has_arrays, modules_in(module)))):
        first, second, *_ = (s.path for s in walk(root) if _known_identity(s.value) == same)
        raise shared_module_error(type(root).__name__, module, first, second)
    seen.add(same)
    if isinstance(module, Node):
        mark_fresh(module, False)  # it is a child now, so `init(inplace=True)` must refuse it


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


# Remember which modules are the same one.
#
# treemod sometimes rebuilds a module that the user has not copied, as when it passes a parent's
# `dtype=` on. The rebuilt module keeps the identity of the original, so that `check_tree` still
# notices one layer in two places.

# For the `id` of a living module: its identity, and a weak reference that deletes this entry.
_IDENTITIES: dict[int, tuple[object, weakref.ref[Node]]] = {}


def with_identities(original: T, copy: T) -> T:
    """Give each module of `copy` the identity of its counterpart in `original`; return `copy`."""
    for old, new in zip(modules_in(original), modules_in(copy), strict=True):
        _set_identity(new, identity_of(old))
    return copy


def identity_of(module: Node) -> object:
    """An object that is the same for a module and for its copies from `with_identities`."""
    if id(module) not in _IDENTITIES:
        _set_identity(module, object())
    return _known_identity(module)


def _set_identity(module: Node, identity: object) -> None:
    key, forget = id(module), _IDENTITIES.pop
    _IDENTITIES[key] = identity, weakref.ref(module, lambda _: forget(key, None))


def _known_identity(value: object) -> object:
    """As `identity_of`, but it adds no entry, so the result is valid only while the value lives."""
    return _IDENTITIES[id(value)][0] if id(value) in _IDENTITIES else id(value)
