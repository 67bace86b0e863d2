"""The wrapper around every module's `__call__`."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax

from treemod.core.paths import Role, join, walk
from treemod.core.storage import Draft, Node, flags_of, storage, waiting_fields
from treemod.placement.autocast import context_for
from treemod.placement.clashes import checking_devices, clash_note
from treemod.placement.devices import MOCK
from treemod.placement.meta import abstractly, is_meta
from treemod.run.frames import FRAME, Frame, describe, path_of
from treemod.run.inputs import arguments_text
from treemod.run.lazy import not_initialized, pass_of
from treemod.run.listening import listener_of
from treemod.run.state import note_call
from treemod.run.tracing import is_eager

_NOTE = "While calling "


def wrap_call(cls: type) -> None:
    """Wrap a class's `__call__`, its own or a mixin's, unless that has been done."""
    method = next((vars(b)["__call__"] for b in cls.__mro__ if "__call__" in vars(b)), None)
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
    parent = FRAME.get()
    if parent is None:
        if type(storage(module)[1]) is not Draft and is_meta((module, args, kwargs)):
            return abstractly(lambda m, a, k: wrapper(m, *a, **k), module, args, kwargs)
    elif parent.calling and parent.module is module and type(module).__call__ is not wrapper:
        return function(module, *args, **kwargs)  # super().__call__ is not a second call
    with _Calling(module, args, kwargs) as calling:
        return calling.returns(function(module, *args, **kwargs))


def default_name(cls: type) -> str:
    return _snake_case(cls.__name__)


@functools.lru_cache(maxsize=1024)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()


class _Calling:
    """Everything that happens around one call."""

    def __init__(self, module: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs
        self.frame = Frame(module, path_of(module), calling=True)
        self.init = pass_of(module)
        self.listener = listener_of(module)
        self.contexts = contextlib.ExitStack()

    def __enter__(self) -> "_Calling":
        module, contexts = self.module, self.contexts
        try:
            contexts.callback(FRAME.reset, FRAME.set(self.frame))
            note_call(self.frame)
            if self.listener is not None:
                self.call = self.listener.enter(self.frame.path, self.args, self.kwargs)
                contexts.callback(self.listener.leave)
                contexts.enter_context(jax.named_scope(self.call.scope))
            elif not is_eager():
                contexts.enter_context(jax.named_scope(self._scope_name()))
            if self.init is None:
                require_initialized(module)
                contexts.enter_context(context_for(module))
            if MOCK.get() is not None:
                name = functools.partial(describe, module, self.frame.path)
                contexts.enter_context(checking_devices(module, (self.args, self.kwargs), name))
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def returns(self, output: Any) -> Any:
        if self.init is not None:
            self.init.called.add(self.frame.path)
        if self.listener is not None:
            self.listener.returned(self.call, self.module, output)
        return output

    def __exit__(self, _type: Any, error: BaseException | None, _traceback: Any) -> None:
        self.contexts.close()
        if isinstance(error, Exception):
            notes = getattr(error, "__notes__", ())
            if not any(note.startswith(_NOTE) for note in notes):
                error.add_note(self._note())

    def _scope_name(self) -> str:
        """`blocks.0[block]`: the path from the calling module, and the module's name."""
        name = flags_of(self.module).name or default_name(type(self.module))
        above = self.frame.parent
        while above is not None and above.path == self.frame.path:
            above = above.parent
        step = self.frame.path.removeprefix(f"{above.path}.") if above else ""
        return f"{step}[{name}]" if step else name

    def _note(self) -> str:
        path = self.frame.path
        inputs = arguments_text(self.args, self.kwargs) or "no arguments"
        note = f"{_NOTE}{describe(self.module, path)} with {inputs}."
        if type(storage(self.module)[1]) is Draft:
            return note
        note += clash_note(self.module, (self.args, self.kwargs))
        sites = walk(self.module)
        holes = [s.path for s in sites if s.role is Role.HOLE and s.owner is sites[0]]
        if holes:
            note += f" Its leaf {join(path, holes[0])!r} is Nothing: filtered out, or tied."
        return note


def require_initialized(module: Node) -> None:
    if pass_of(module) is None and waiting_fields(module):
        raise not_initialized(module)
