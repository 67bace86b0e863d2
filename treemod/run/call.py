"""The wrapper around every module's `__call__`, and around `tm.forward` methods.

The wrapper calls `run_call`, which puts the call in the scope, tells the hooks, and adds the
module's path to any error. Classes that cloudpickle stored by value name `run_call`, so its
arguments are a saved format.
"""

import contextlib
import functools
import inspect
import re
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import find_top_trace

from treemod.core.arrays import ARRAY_TYPES, CONCRETE_TYPES
from treemod.core.paths import Role, Site, walk_from
from treemod.core.spec import Stage
from treemod.core.storage import Draft, Node, flags_of, is_fresh, storage
from treemod.core.tracing import EAGER, is_eager
from treemod.core.wording import brief
from treemod.define.hidden_modules import unbound_linen_note
from treemod.placement.autocast import UNCHANGED
from treemod.placement.declared import clash_note
from treemod.placement.explicit import refuse_split
from treemod.placement.meta import is_meta
from treemod.run.arguments import Method, arguments_text, on_shapes
from treemod.run.mutation import watching
from treemod.run.runs import run_for
from treemod.run.scope import SCOPE, Call, describe, start_call
from treemod.tracebacks import entry_point, tidy

F = TypeVar("F", bound=Callable[..., Any])

_NOTE = "While calling "

# By id, the uninitialized modules that a trace has called. `init(inplace=True)` changes such a
# module, and so must clear JAX's caches.
TRACED_BEFORE_INIT: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()

# Models that are known to hold no meta leaf, by the id of their tuple of children.
_without_shapes: weakref.WeakValueDictionary[int, Node] = weakref.WeakValueDictionary()


def wrap_call(cls: type) -> None:
    """Wrap a class's `__call__`, its own or a mixin's, unless that has been done."""
    method = next((vars(b)["__call__"] for b in cls.__mro__ if "__call__" in vars(b)), None)
    if method is None or (is_forward(method) and _name_of(method) == "__call__"):
        return

    def bound(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = method.__get__(self, type(self)) if hasattr(method, "__get__") else method
        return function(*args, **kwargs)

    function = inspect.unwrap(method, stop=lambda f: not is_forward(f))  # as in `__call__ = run`
    cls.__call__ = _wrapped(method, function if inspect.isfunction(function) else bound, "__call__")


def forward(method: F) -> F:
    """Make a method a call like `__call__`.

    It gets a row in summaries and a note on its errors, runs in the model's precision, and works on
    a meta model.

    Selecting a module in `tm.capture` or `tm.intervene` selects only its `__call__`, so that a
    change to an embedding does not also reach the logits of `Embed.attend`. To select this method,
    end a glob with its name. If a module has no `__call__`, selecting it selects all such methods.

    Examples:
        >>> class Coder(tm.Module):
        ...     dense: tm.Module
        ...     @tm.forward
        ...     def encode(self, x):
        ...         return self.dense(x)
        >>> x = np.ones(4, "float32")
        >>> model = Coder(tm.nn.Linear(3), device="meta").init(0, x, call_method="encode")
        >>> model.setup_mixed_precision(True).encode(x)
        ShapeDtypeStruct(shape=(3,), dtype=bfloat16)
    """
    if not inspect.isfunction(method):
        raise TypeError(
            f"`tm.forward` decorates a plain method, not {brief(method)}. Put it beneath any "
            "decorator that gives something else."
        )
    return cast(F, method if is_forward(method) else _wrapped(method, method, method.__name__))


@functools.cache
def passing_on(name: str) -> Callable[..., Any]:
    """A `tm.forward` method for a wrapper, whose `_run` calls that method of what it wraps."""

    def method(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper._run(name, *args, **kwargs)

    method.__name__ = name  # by which `pickle` finds a bound method again
    return _wrapped(method, method, name)


def _wrapped(method: Any, function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # cloudpickle copies this function with every global it names, so it names only one.
        __tracebackhide__ = True
        return run_call(__call__, function, self, args, kwargs)

    # The mark is the wrapper itself, not True, since `functools.wraps` copies marks to decorators.
    vars(__call__).update(_wrapper=__call__, _name=name)
    return __call__


def is_forward(member: object) -> bool:
    """Whether a class's attribute is `__call__` or a `tm.forward` method."""
    return member is not None and getattr(member, "_wrapper", None) is member


def has_forward(module: Node, name: str) -> bool:
    """Whether a module has a `tm.forward` method of this name, or passes one on from a child."""
    own = getattr(type(module), name, None)
    return is_forward(
        getattr(getattr(module, name, None), "__func__", None) if own is None else own
    )


def is_call(module: Node, method: Method) -> bool:
    """Whether a `call_method` is `__call__` or a `tm.forward` method."""
    if not isinstance(method, str):
        return is_forward(method)
    return method == "__call__" or has_forward(module, method)


def _name_of(wrapper: Callable[..., Any]) -> str:
    return vars(wrapper).get("_name", "__call__")  # a wrapper from an old pickle has none


def run_call(
    wrapper: Callable[..., Any],
    function: Callable[..., Any],
    module: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `function`, the user's method, as one call of `module`.

    This is one long function because each Python frame would be paid for at every level of a model.
    """
    outer = parent, keys, hooks, runs = SCOPE.get()
    children, spec = storage(module)
    name = wrapper.__dict__.get("_name", "__call__")
    if parent is None:  # the outermost call of a meta model computes only shapes
        may_be_meta = children or kwargs or len(args) != 1 or type(args[0]) not in CONCRETE_TYPES
        if may_be_meta and type(spec) is not Draft and _is_meta_call(module, args, kwargs):
            return on_shapes(functools.partial(_call_with, wrapper), module, args, kwargs)
    elif parent.module is module and parent.name == name and _is_inherited(wrapper, module):
        return function(module, *args, **kwargs)  # super().__call__ is not a second call
    call, layout, flags = Call(), spec.layout, spec.flags
    call.module, call.name, call.parent = module, name, parent
    call.args, call.kwargs = args, kwargs
    if layout.is_watched:
        function = watching(function, is_call=True)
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
            return function(module, *args, **kwargs)  # the quick way: nothing below applies
        start_call(call)
        run = run_for(module)
        run.note_call(module)
        if flags.stage is not Stage.READY and is_fresh(module) and not is_eager():
            TRACED_BEFORE_INIT[id(module)] = module
        for hook in hooks:
            hook.enter(call)
        if not is_simple:
            run.check_initialized(module)
        with _named_scope(call), run.precision(module):
            output = function(module, *args, **kwargs)
        for hook in reversed(hooks):
            output = hook.exit(call, output)
        if name == "__call__":
            run.note_return(module)
        return output
    except Exception as error:
        _explain(error, call)
        raise
    finally:
        SCOPE.set(outer)


def _is_inherited(wrapper: Callable[..., Any], module: Node) -> bool:
    return getattr(type(module), _name_of(wrapper), wrapper) is not wrapper


def _is_meta_call(module: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call has meta leaves. The model's answer is kept, to save 5% of an eager call."""
    children = storage(module)[0]
    if _without_shapes.get(id(children)) is not module:
        if is_meta(children):
            return True
        _without_shapes[id(children)] = module
    return is_meta(args, kwargs)


def _call_with(f: Callable[..., Any], module: Node, args: Any, kwargs: Any) -> Any:
    return f(module, *args, **kwargs)


def _named_scope(call: Call) -> contextlib.AbstractContextManager[object]:
    """A name for profiles, as in `blocks.0[block]`: the path from the caller, and a name."""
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


@entry_point
def _explain(error: Exception, call: Call) -> None:
    """Say which call raised, unless one inside it has, and shorten the traceback on the way out."""
    if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        error.add_note(_note(call))
    refuse_split(error, describe(call.module, call.path))
    if call.parent is None:
        tidy(error)


def _note(call: Call) -> str:
    inputs = arguments_text(call.args, call.kwargs) or "no arguments"
    method = "" if call.name == "__call__" else f"`{call.name}` of "
    note = f"{_NOTE}{method}{describe(call.module, call.path)} with {inputs}."
    if type(storage(call.module)[1]) is Draft:
        return note
    note += clash_note(call.module, (call.args, call.kwargs)) + unbound_linen_note(call.module)
    sites = walk_from(Site(call.path, call.module))
    holes = [site.path for site in sites if site.role is Role.HOLE and site.owner is sites[0]]
    return f"{note} Its leaf {holes[0]!r} is Nothing: filtered out, or tied." if holes else note
