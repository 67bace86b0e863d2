"""How a module is stored: one slot holding `(children, spec)`, which is also its flattened form.

`children` is a tuple of the fields that JAX sees. So flattening a module only reads the slot, which
runs no Python, and unflattening only sets it.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import jax

from treemod.core import Nothing, Tree
from treemod.core.arrays import ARRAY_TYPES, is_array
from treemod.core.containers import Container, assemble
from treemod.core.fields import schema_of
from treemod.core.kinds import Initializer
from treemod.core.spec import Fingerprints, Flags, Spec, Stage, layout_of, spec_of

T = TypeVar("T")
N = TypeVar("N", bound="Node")


class Node:
    """The base of `Module`, which holds its storage. The kernel names this, not `Module`."""

    __slots__ = ("__weakref__", "_fresh", "_node")

    @staticmethod
    def __treemod_fields__(settings: Mapping[str, Any], /) -> Mapping[str, "Stacked | Aliased"]:
        """The fields that a wrapper stores in a special way, given its static fields."""
        return {}


class Stacked(NamedTuple):
    """Each leaf in the field has a leading axis, with one entry for each copy of a module."""

    length: int


class Aliased(NamedTuple):
    """Some leaves in the field are not stored, and are read from others."""

    sources: Mapping[str, str]  # by alias; both are paths within the field


# Read and write the slots directly, which is fast and skips `Module`'s attribute hooks.
storage: Callable[[Node], tuple[Any, Any]] = vars(Node)["_node"].__get__
store: Callable[[Node, tuple[Any, Any]], None] = vars(Node)["_node"].__set__
_freshness: Callable[[Node], bool] = vars(Node)["_fresh"].__get__
mark_fresh: Callable[[Node, bool], None] = vars(Node)["_fresh"].__set__


class Draft:
    """Stands for both halves of a module's storage while its constructor runs."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.fields: dict[str, Any] = {}
        self.flags = Flags()

    def _refuse(self) -> NoReturn:
        raise RuntimeError(
            f"This {self.cls.__name__} is still being constructed, so it is not a tree yet. "
            "Use it once its constructor has returned."
        )

    __iter__ = __reversed__ = _refuse
    layout = property(_refuse)


def register(cls: type[Node]) -> None:
    """Make a module class a pytree node."""
    new, put = object.__new__, store

    def unflatten(spec: Spec, children: Any) -> Node:
        module = new(cls)
        put(module, (children, spec))
        return module

    jax.tree_util.register_pytree_node(cls, storage, unflatten, _flatten_with_keys)


def _flatten_with_keys(module: Node) -> tuple[list[tuple[Any, Any]], Spec]:
    children, spec = storage(module)
    keys = map(jax.tree_util.GetAttrKey, spec.layout.dynamic)
    return list(zip(keys, children, strict=True)), spec


def make(children: tuple[Any, ...], spec: Spec) -> Any:
    """A module with this storage. No constructor or check runs."""
    module = object.__new__(spec.layout.cls)
    store(module, (children, spec))
    return module


def is_module(value: object) -> bool:
    return isinstance(value, Node)


def is_fresh(module: Node) -> bool:
    """Whether this very object came from a constructor and has not been made a child."""
    try:
        return _freshness(module)
    except AttributeError:
        return False


def flags_of(module: Node) -> Flags:
    return storage(module)[1].flags


def with_flags(module: N, flags: Flags) -> N:
    children, spec = storage(module)
    return make(children, spec_of(spec.layout, flags))


def set_flags(module: Node, flags: Flags) -> None:
    """Change a private copy's flags in place."""
    children, spec = storage(module)
    store(module, (children, spec_of(spec.layout, flags)))


def fields_of(module: Node) -> dict[str, Any]:
    """The fields that are set, in order, as they are stored."""
    children, spec = storage(module)
    if type(spec) is Draft:
        return dict(spec.fields)
    return dict(zip(spec.layout.keys, spec.layout.values(children), strict=True))


class Sealed(NamedTuple):
    """A field's value, once it has been checked and made read-only."""

    is_dynamic: bool  # whether JAX sees it
    value: Any


def pack(
    cls: type, fields: dict[str, Sealed], flags: Flags, known: Fingerprints | None = None
) -> tuple[tuple[Any, ...], Spec]:
    """The storage for these fields.

    Annotated leaves and settings go first, in the class's order, so that it makes no difference
    whether the constructor or `init` set them. Children follow as they were assigned.
    """
    schema = schema_of(cls)
    first = [
        name
        for name in schema.fields
        if name in fields and (not fields[name].is_dynamic or schema.kinds.get(name) is not None)
    ]
    keys = tuple(dict.fromkeys([*first, *fields]))
    statics = {k: v for k, (dynamic, v) in fields.items() if not dynamic}
    layout = layout_of(cls, keys, statics, known)
    return tuple([fields[key].value for key in layout.dynamic]), spec_of(layout, flags)


def with_fields(module: N, changes: dict[str, Sealed]) -> N:
    """A module with these fields added or replaced, unchecked."""
    spec = storage(module)[1]
    fields = {k: Sealed(k in spec.layout.index, v) for k, v in fields_of(module).items()}
    # Reuse the fingerprints of unchanged settings, so that a cache filled since does not count.
    known = {k: v for k, v in spec.layout.fingerprints.items() if k not in changes}
    return make(*pack(type(module), fields | changes, spec.flags, known))


# A node's keys, the children that JAX sees under them, and a function that builds it from others.
Opened = tuple[Iterable[Any], Sequence[Any], Callable[[tuple[Any, ...]], Any]]


def open_node(value: Any) -> Opened | None:
    """Take one level of any pytree apart, in JAX's order. None for a leaf."""
    cls = type(value)
    if issubclass(cls, Node):
        children, spec = storage(value)
        return spec.layout.dynamic, children, lambda new: make(new, spec)
    if issubclass(cls, Container):
        children, layout = value._node
        return layout.dynamic, children, functools.partial(assemble, layout)
    if cls is tuple or cls is list:
        return range(len(value)), value, cls
    if value is None or cls is Initializer or not jax.tree_util.is_tree_node(cls):
        return None
    if issubclass(cls, Tree):
        (fields,), statics = value.tree_flatten()
        names = sorted(fields)

        def close(new: tuple[Any, ...]) -> Any:
            return value.tree_unflatten(statics, (dict(zip(names, new, strict=True)),))

        return names, [fields[name] for name in names], close
    pairs, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda part: part is not value)
    return [_key_of(path[0]) for path, _ in pairs], [part for _, part in pairs], treedef.unflatten


def _key_of(entry: Any) -> Any:
    for name in ("key", "idx", "name"):
        if hasattr(entry, name):
            return getattr(entry, name)
    return str(entry)


def parts_of(value: Any) -> Sequence[Any]:
    """What JAX sees directly beneath any value. A plain dict's keys need not be sortable."""
    if isinstance(value, Node):
        return storage(value)[0]
    if type(value) is dict:
        return list(value.values())
    opened = open_node(value)
    return () if opened is None else opened[1]


def is_mutable(value: Any) -> bool:
    """Whether a value is a branch that can be changed in place, such as a dataclass of arrays."""
    is_fixed = isinstance(value, Node | Container | tuple | Nothing | Initializer | None)
    return not is_fixed and jax.tree_util.is_tree_node(type(value))


def leaves_of(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """The leaves of any arguments, even of a dict whose keys JAX cannot sort."""
    try:
        return jax.tree_util.tree_leaves(tree, is_leaf)
    except (TypeError, ValueError):
        return [leaf for part in parts_of(tree) for leaf in leaves_of(part, is_leaf)]


def static_data(branch: Any) -> object:
    """What another library's pytree node keeps beside its children."""
    data = jax.tree.structure(branch, is_leaf=lambda part: part is not branch).node_data()
    return data and data[1]


def map_modules(f: Callable[[tuple[Any, ...], Spec], Any], tree: T) -> T:
    """Rebuild every module as `f(children, spec)`, children first. `f=make` copies the tree."""
    value: Any = tree
    cls = type(value)
    if cls in ARRAY_TYPES or cls is Initializer or value is None:
        return tree
    if issubclass(cls, Node) and ARRAY_TYPES.issuperset(map(type, storage(value)[0])):
        return f(*storage(value))  # it holds only arrays, so its tuple of children is reused
    if issubclass(cls, (Node, Container)) or cls is tuple:
        parts = []
        for part in parts_of(value):  # a comprehension would double the depth of recursion
            parts.append(part if type(part) in ARRAY_TYPES else map_modules(f, part))
        if issubclass(cls, Node):
            return f(tuple(parts), storage(value)[1])
        return cast(T, tuple(parts) if cls is tuple else assemble(value._node[1], tuple(parts)))
    if is_array(value):
        return tree
    return jax.tree.map(lambda v: map_modules(f, v) if is_module(v) else v, tree, is_leaf=is_module)


def map_flags(f: Callable[[Flags], Flags], tree: T) -> T:
    """Change the flags of every module."""
    changed: dict[int, Spec] = {}  # by id, since equal specs may have different stamps

    def change(children: tuple[Any, ...], spec: Spec) -> Any:
        if id(spec) not in changed:
            changed[id(spec)] = spec_of(spec.layout, f(spec.flags))
        return make(children, changed[id(spec)])

    return map_modules(change, tree)


def _outermost(cls: type, values: Sequence[Any]) -> list[Any]:
    """The instances of `cls` among and beneath `values`, in order, without entering a module."""
    found, stack = [], list(reversed(values))
    while stack:
        value = stack.pop()
        if issubclass(type(value), cls):
            found.append(value)
        elif type(value) not in ARRAY_TYPES and not isinstance(value, Node):
            stack += reversed(parts_of(value))
    return found


def children_of(module: Node) -> list[Node]:
    """The modules directly beneath a module, through any containers."""
    return _outermost(Node, storage(module)[0])


def modules_in(tree: Any) -> Iterator[Node]:
    """Every module of a tree, in no particular order."""
    stack = [tree]
    while stack:
        value = stack.pop()
        if isinstance(value, Node):
            yield value
        if type(value) not in ARRAY_TYPES:
            stack += parts_of(value)


def holds_modules(value: Any) -> bool:
    return next(modules_in(value), None) is not None


def holds_initializer(value: Any) -> bool:
    """Whether a field's value has an `Initializer` in it, other than inside a module."""
    return type(value) not in ARRAY_TYPES and bool(_outermost(Initializer, (value,)))


def waiting_fields(module: Node) -> list[str]:
    """The declared fields that are unset, or that still hold an `Initializer`."""
    children, spec = storage(module)
    index, statics = spec.layout.index, spec.layout.statics
    return [
        name
        for name in schema_of(type(module)).kinds
        if (holds_initializer(children[index[name]]) if name in index else name not in statics)
    ]


def is_unfinished(module: Node) -> bool:
    """Whether `init` has anything left to do in this module itself."""
    return flags_of(module).stage is not Stage.READY or bool(waiting_fields(module))


def is_initialized(module: Node) -> bool:
    """Whether `init` has nothing left to do, here or beneath."""
    return not any(map(is_unfinished, modules_in(module)))
