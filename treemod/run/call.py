"""The wrapper around every module's `__call__`.

Classes that cloudpickle stored by value call `run_call` by name, so its place and its arguments
are a saved format.
"""

import contextlib
import functools
import inspect
import re
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import find_top_trace

from treemod.core.arrays import ARRAY_TYPES, CONCRETE_TYPES
from treemod.core.fields import schema_of
from treemod.core.kinds import Log, State, is_kind
from treemod.core.paths import Role, Site, walk_from
from treemod.core.spec import Stage
from treemod.core.storage import Draft, Node, fields_of, flags_of, is_fresh, storage
from treemod.core.tracing import EAGER, is_eager
from treemod.placement.autocast import UNCHANGED
from treemod.placement.clashes import clash_note
from treemod.placement.meta import is_meta
from treemod.run.arguments import on_shapes
from treemod.run.inputs import arguments_text
from treemod.run.mutation import Watched, watching_variables
from treemod.run.runs import run_for
from treemod.run.scope import SCOPE, Call, describe, start_call

_NOTE = "While calling "

# By id, the uninitialized modules that a trace has called. `init(inplace=True)` outdates it.
TRACED_BEFORE_INIT: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()

# Models that hold no meta leaf, by the id of their children.
_without_shapes: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()


def wrap_call(cls: type) -> None:
    """Wrap a class's `__call__`, its own or a mixin's, unless that has been done."""
    method = next((vars(b)["__call__"] for b in cls.__mro__ if "__call__" in vars(b)), None)
    # A wrapper names itself, since `functools.wraps` would copy a plain mark to a decorator.
    if method is None or getattr(method, "_wrapper", None) is method:
        return

    def bound(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = method.__get__(self, type(self)) if hasattr(method, "__get__") else method
        return function(*args, **kwargs)

    function: Callable[..., Any] = method if inspect.isfunction(method) else bound

    @functools.wraps(method)
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # cloudpickle copies this function with every global it names, so it names only one.
        return run_call(__call__, function, self, args, kwargs)

    __call__._wrapper = __call__  # pyright: ignore[reportAttributeAccessIssue]
    cls.__call__ = __call__


def run_call(
    wrapper: Callable[..., Any],
    function: Callable[..., Any],
    module: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `function`. All of it is in one Python frame, since a deep model has one per level."""
    outer = parent, keys, hooks, runs = SCOPE.get()
    children, spec = storage(module)
    if parent is None:
        may_be_meta = children or kwargs or len(args) != 1 or type(args[0]) not in CONCRETE_TYPES
        if may_be_meta and type(spec) is not Draft and _is_meta_call(module, args, kwargs):
            return on_shapes(functools.partial(_call_with, wrapper), module, args, kwargs)
    elif parent.module is module and parent.method and type(module).__call__ is not wrapper:
        return function(module, *args, **kwargs)  # super().__call__ is not a second call
    call, layout, flags = Call(), spec.layout, spec.flags
    call.module, call.method, call.parent = module, function, parent
    call.args, call.kwargs = args, kwargs
    if layout.is_watched:
        function = watching_variables(function, weights=True)
    try:
        SCOPE.set((call, keys, hooks, runs))
        # A simple module has an array or None in each declared field, so it needs no checks.
        is_simple = layout.is_complete
        for position in layout.declared:
            if type(value := children[position]) not in ARRAY_TYPES and value is not None:
                is_simple = False
        sets_precision = (
            flags.mixed_dtype is not None or flags.keeps_precision or not layout.cls.autocast
        )
        if is_simple and not (hooks or runs or sets_precision) and find_top_trace(()) is EAGER:
            return function(module, *args, **kwargs)
        start_call(call)
        run = run_for(module)
        run.note_call(module)
        if flags.stage is not Stage.READY and is_fresh(module) and not is_eager():
            TRACED_BEFORE_INIT[id(module)] = module
        for hook in hooks:
            hook.enter(call)
        state = {} if is_simple else _watched_state(module)
        if not is_simple:
            run.check_initialized(module)
        with _named_scope(call), run.precision(module):
            output = function(module, *args, **kwargs)
        for name, watched in state.items():
            _assign_if_changed(module, name, watched)
        for hook in reversed(hooks):
            output = hook.exit(call, output)
        run.note_return(module)
        return output
    except Exception as error:
        _add_note(error, call)
        raise
    finally:
        SCOPE.set(outer)


def _is_meta_call(module: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A model is searched once, since that takes a twentieth as long as an eager call."""
    children = storage(module)[0]
    if _without_shapes.get(id(children)) is not module:
        if is_meta(children):
            return True
        _without_shapes[id(children)] = module
    return is_meta(args, kwargs)


def _call_with(f: Callable[..., Any], module: Node, args: Any, kwargs: Any) -> Any:
    return f(module, *args, **kwargs)


def _watched_state(module: Node) -> dict[str, Watched]:
    kinds = schema_of(type(module)).kinds
    fields = fields_of(module).items()
    return {
        name: Watched(value) for name, value in fields if is_kind(kinds.get(name), (State, Log))
    }


def _assign_if_changed(module: Node, name: str, watched: Watched) -> None:
    """Treat `self.stats.total += 1` as the assignment to `self.stats` that it amounts to."""
    if watched.changed():
        changed = jax.tree.map(lambda leaf: leaf, fields_of(module)[name])
        watched.undo()
        setattr(module, name, changed)


def _named_scope(call: Call) -> contextlib.AbstractContextManager[object]:
    """`blocks.0[block]`: the path from the calling module, and the module's name."""
    if call.label is not None:
        return jax.named_scope(call.label)
    if is_eager():
        return UNCHANGED
    name = flags_of(call.module).name or default_name(type(call.module))
    above = call.parent
    while above is not None and above.path == call.path:
        above = above.parent
    step = call.path.removeprefix(f"{above.path}.") if above else ""
    return jax.named_scope(f"{step}[{name}]" if step else name)


def default_name(cls: type) -> str:
    return _snake_case(cls.__name__)


@functools.lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()


def _add_note(error: Exception, call: Call) -> None:
    """Say which call raised, unless one inside it has."""
    if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        error.add_note(_note(call))


def _note(call: Call) -> str:
    inputs = arguments_text(call.args, call.kwargs) or "no arguments"
    note = f"{_NOTE}{describe(call.module, call.path)} with {inputs}."
    if type(storage(call.module)[1]) is Draft:
        return note
    note += clash_note(call.module, (call.args, call.kwargs))
    sites = walk_from(Site(call.path, call.module))
    holes = [site.path for site in sites if site.role is Role.HOLE and site.owner is sites[0]]
    return f"{note} Its leaf {holes[0]!r} is Nothing: filtered out, or tied." if holes else note
