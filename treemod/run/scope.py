"""The scope: all that is known of the running model, in one context variable.

A module does not know its parent, its path, or whether it is inside `apply`. Code that needs to
know asks the scope. It holds the running `Call`, the source of `tm.next_key()`'s keys, the `Hook`s
that see each call, and the open `Run`s, which decide what a module may assign.
"""

import contextlib
import contextvars
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar

import jax

from treemod.core import MISSING
from treemod.core.paths import Site, join, module_sites
from treemod.core.storage import Node, flags_of, storage
from treemod.core.tracing import trace_state
from treemod.core.wording import printable

T = TypeVar("T")

# `jit` and other transforms reuse a cached trace without running its Python again. This number is
# part of their cache keys, so a new value makes them trace anew. The outermost run resets it.
_VERSION = jax.make_user_context(0)
_UNUSED_VERSIONS = itertools.count(1 << 32, 1 << 32)  # far apart, since a run counts on from each


class Call:
    """One running method of one module."""

    trace: object = None  # its `trace_state()`; None if it is eager and outside any run or hook
    label: str | None = None  # its name in JAX's name stack, if a hook chooses one
    asked_for_mode = False  # whether it has read its module's `training`
    _path: str | None = None
    _beneath: "_Beneath | None" = None

    # `run_call` sets these one by one, which is quicker than a constructor.
    module: Node
    name: str | None = None  # of the method; None for a module that `within` has entered
    parent: "Call | None"
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = MappingProxyType({})

    @functools.cached_property
    def notes(self) -> dict[object, Any]:
        """A place for hooks and layers to keep values until the call ends, under their own keys."""
        return {}

    def and_callers(self) -> "Iterator[Call]":
        """This call and those around it, innermost first."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent

    @property
    def path(self) -> str:
        """The module's path. It is worked out on demand, since a plain call rarely needs it."""
        if self._path is None:
            unknown = itertools.takewhile(lambda call: call._path is None, self.and_callers())
            for call in reversed(list(unknown)):
                call._path = _path_from(call.parent, call.module)
        return self._path or ""

    def find(self, module: Node) -> str | None:
        """The path of a module, if it is this call's module or is beneath it."""
        if module is self.module:
            return self.path
        children, spec = storage(self.module)
        if len(children) <= 16:  # a quick look first, which spares most calls a walk
            for name, child in zip(spec.layout.dynamic, children, strict=True):
                if child is module:
                    return join(self.path, name)
        site = self._modules().by_id.get(id(module))
        return None if site is None else site.path

    def find_rebuilt(self, module: Node) -> str | None:
        """The path of a module that a JAX transform has copied, if only one here has its spec."""
        spec = storage(module)[1]
        paths = [site.path for site in self._modules().all if storage(site.value)[1] == spec]
        return paths[0] if len(paths) == 1 else None

    def _modules(self) -> "_Beneath":
        if self._beneath is None:
            sites = module_sites(Site(self.path, self.module))
            self._beneath = _Beneath(sites, {id(site.value): site for site in reversed(sites)})
        return self._beneath


class _Beneath(NamedTuple):
    """The sites of all the modules at and beneath a call's module."""

    all: list[Site]
    by_id: dict[int, Site]


class Passes(NamedTuple):
    """How often a transform, such as a scan, runs the call that it traces once."""

    times: int
    is_loop: bool = False  # one after another, as opposed to side by side


ONCE = Passes(1)


class Hook:
    """Sees each call of a module that is made while it is in the scope."""

    def enter(self, call: Call) -> None:
        pass

    def exit(self, call: Call, output: Any) -> Any:
        """The output that the caller gets. Not called if the call raises."""
        return output

    def through(self, passes: Passes) -> Callable[[Any], "Hook"]:
        """A function that gives the hook to use inside a transform.

        `call_through` calls this before it enters the transform. Inside, it calls the result with
        the index of the loop's step, or with None if there is no loop.
        """
        return lambda index: self


class Keys(Protocol):
    """Where `tm.next_key()` draws from."""

    trace: object  # the `trace_state()` that it was made in, and the only one that it serves
    root: str  # keys are derived from paths that start here
    reseeds: bool  # whether its seed also set the model's `Rng` leaves, as in `apply(rng=...)`

    def next(self, path: str) -> jax.Array: ...


class Run:
    """One `apply`, `init` or dry run, which works on a private copy of a model.

    This is what the scope needs of it. Its subclasses, in `runs.py`, say what each may assign.
    `tm.grad` and `update` open a bare `Run`, which has no modules and serves `dropped.py`.
    """

    tag: object = None  # if not None, modules that are tagged with this belong to it too
    is_dry = False  # whether its updates are thrown away
    creates = False  # whether its modules may gain fields
    has_state = False  # whether its model has state or logs
    has_cache = False  # whether its model has a `Cache`, which needs `report_update`

    def __init__(self) -> None:
        self.trace = trace_state()  # an assignment under any other transform would be lost
        # The thread that it is open in. Another may get a copy of the scope, but not the run.
        self.thread: int | None = None
        self.sites: dict[int, Site] = {}  # the modules of its private copy, by id
        self.token = object()  # names it in stamps, so that JAX's caches don't keep it alive
        self.advanced: set[str] = set()  # the paths of its state that an inner `apply` advanced

    def has(self, module: Node) -> bool:
        return id(module) in self.sites

    def read(self, module: Node, name: str) -> Any:
        """The value that this run gives a field in place of the stored one, or else MISSING."""
        return MISSING


class Scope(NamedTuple):
    call: Call | None = None  # the innermost
    keys: Keys | None = None
    hooks: tuple[Hook, ...] = ()
    runs: tuple[Run, ...] = ()  # innermost first


# The parts of a `Scope`. Every call sets this, and a plain tuple takes a tenth of the time to make.
SCOPE = contextvars.ContextVar[tuple[Call | None, Keys | None, tuple[Hook, ...], tuple[Run, ...]]](
    "treemod_scope", default=(None, None, (), ())
)


def current_scope() -> Scope:
    return tuple.__new__(Scope, SCOPE.get())


def within(
    f: Callable[[], T],
    *,
    root: tuple[Node, str] | None = None,
    keys: Keys | None = None,
    hooks: tuple[Hook, ...] | None = None,
    run: Run | None = None,
) -> T:
    """Call `f` in a scope that has these parts, and the present scope's for the rest.

    `root` is a module and its path, which the paths of the calls inside start from. This is not a
    context manager, because Ctrl-C can land between a manager's `__enter__` and its block.
    """
    outer = current_scope()
    call = outer.call
    if root is not None:
        call = Call()
        (call.module, call._path), call.parent, call.trace = root, outer.call, trace_state()
    runs = outer.runs if run is None else (run, *outer.runs)
    scope = Scope(call, keys or outer.keys, outer.hooks if hooks is None else hooks, runs)
    is_outermost = run is not None and not open_runs()
    with _VERSION(_VERSION.value) if is_outermost else contextlib.nullcontext():
        try:
            SCOPE.set(scope)
            if run is not None:
                run.thread = threading.get_ident()
                if run.has_state and not _VERSION.value:
                    # A trace cached by a plain call has skipped the code under `if self.applying:`.
                    invalidate_traces()
            return f()
        finally:
            if run is not None:
                run.thread = None
            SCOPE.set(outer)


@contextlib.contextmanager
def scope_with(**parts: Any) -> Iterator[None]:
    """`within`, for the `with` blocks that users write."""
    token = SCOPE.set(current_scope()._replace(**parts))
    try:
        yield
    finally:
        SCOPE.reset(token)


def as_if_traced(f: Callable[[], T]) -> T:
    """Call `f` while the open runs refuse assignments, as they do inside a JAX transform."""
    traces = {run: run.trace for run in open_runs()}
    try:
        for run in traces:
            run.trace = None  # which equals no trace
        return f()
    finally:
        for run, trace in traces.items():
            run.trace = trace


def invalidate_traces() -> None:
    """Make JAX trace each function anew, until the outermost run ends."""
    _VERSION(_VERSION.value + 1).__enter__()  # `within` puts the old version back


def reusing_traces() -> contextlib.AbstractContextManager[object]:
    """A context in which `invalidate_traces` has had no effect, for work that reads no module."""
    return _VERSION(0)


def with_own_traces() -> contextlib.AbstractContextManager[object]:
    """A context that neither uses nor leaves a cached trace that another call could find."""
    return _VERSION(next(_UNUSED_VERSIONS))


def open_runs() -> list[Run]:
    """The runs that are open in this thread, innermost first."""
    thread = threading.get_ident()
    return [run for run in current_scope().runs if run.thread == thread]


def open_run_of(module: Node) -> Run | None:
    """The open run that a module belongs to."""
    thread, tag, by_tag = threading.get_ident(), storage(module)[1].flags.tag, None
    for run in SCOPE.get()[-1]:
        if run.thread == thread:
            if run.has(module):
                return run
            if by_tag is None and tag is not None and tag.run is run.tag:
                by_tag = run
    return by_tag


def stamping_run(module: Node, copies: bool = True) -> Run | None:
    """The open run that stamped a module, or the module that it was copied from.

    Without `copies`, a module that came from `Module.copy()` counts as having no such run.
    """
    stamp = flags_of(module).stamp
    if stamp is None or (stamp.made_by == "copy" and not copies):
        return None
    return next((run for run in open_runs() if run.token is stamp.run), None)


def is_training(module: Node) -> bool:
    """`Module.training`. A call remembers that it asked, so that an error can advise `eval()`."""
    if (call := SCOPE.get()[0]) is not None and call.module is module:
        call.asked_for_mode = True
    return flags_of(module).training


def start_call(call: Call) -> None:
    """Set a call's trace and path, which runs and hooks need. A simple eager call skips this."""
    call.trace, call._path = trace_state(), _path_from(call.parent, call.module)


def path_of(module: Node) -> str:
    """A module's path from the outermost running module; `<Class>` stands for an unknown part."""
    return _path_from(current_scope().call, module)


def _path_from(innermost: Call | None, module: Node) -> str:
    if (tag := flags_of(module).tag) is not None:
        return tag.path
    if innermost is None:
        return ""
    for run in current_scope().runs:
        if (site := run.sites.get(id(module))) is not None:
            return site.path
    for call in innermost.and_callers():
        if (path := call.find(module)) is not None:
            return path
    path = innermost.find_rebuilt(module)
    return join(innermost.path, f"<{type(module).__name__}>") if path is None else path


def describe(module: Node, path: str | None = None) -> str:
    """`Linear at 'blocks.2.dense'`, to begin an error message."""
    path = path_of(module) if path is None else path
    name = printable(type(module).__name__)
    return f"{name} at {path!r}" if path else name
