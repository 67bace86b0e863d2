"""Record the calls of a tagged model, and bring values out of them."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from treemod.core.storage import Node, flags_of
from treemod.run.frames import describe
from treemod.run.tracing import trace_state

# A transform that has cached a trace runs no Python the second time, so calls would go unheard.
# This context is part of every such cache's key, and it moves on after each call inside one.
_EPOCH = jax.make_user_context(0)


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """One call of one module."""

    path: str
    scope: str  # a name that marks this call's equations in a jaxpr's name stacks
    parent: "Call | None"
    inputs: Any  # what the listener keeps of them
    repeats: int  # how often it runs for being traced once, as under `nn.Scan`
    output: Any = None  # likewise
    returned: bool = False


Probed = list[tuple[Call, Any]]


class _Open(NamedTuple):
    """A call that has yet to return."""

    call: Call | None
    trace: Any
    inputs: Any = None


class _Level(NamedTuple):
    """A trace from which values can reach the listener."""

    trace: Any
    probed: Probed
    repeats: int


class Listener:
    """Hears every call of the modules tagged for `run`, and passes it on to any earlier listener.

    A call's record holds `keep(args, kwargs)` and `keep((output,), {})`, made on the spot.

    `probe(inputs, output)` is kept for the calls whose path is `wanted`. Where an inner transform
    stands in the way, the call is an error if `insists` is set, and is passed over if not.
    """

    def __init__(
        self,
        run: int,
        probe: Callable[[Any, Any], Any] | None = None,
        wanted: Callable[[str], bool] = lambda _: True,
        insists: bool = False,
        keep: Callable[[tuple[Any, ...], dict[str, Any]], Any] = lambda *_: None,
    ) -> None:
        self.run = run
        self.calls: list[Call] = []
        self.outer = _listener_for(run)
        self.transformed: list[Call] = []  # those made directly inside the user's own transforms
        self._probe, self._wanted, self._insists, self._keep = probe, wanted, insists, keep
        self._open = [_Open(None, trace_state())]
        self._levels = [_Level(trace_state(), [], 1)]
        self._numbers = itertools.count()
        self._epochs = contextlib.ExitStack()

    @property
    def probed(self) -> Probed:
        """What the probe gave for each call that it reached, in the order of returning."""
        return self._levels[0].probed

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        token = _LISTENERS.set((self, *_LISTENERS.get()))
        try:
            with self._epochs:
                yield
        finally:
            _LISTENERS.reset(token)

    def enter(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if self.outer is None:
            scope = f"call#{self.run}.{next(self._numbers)}"
        else:
            scope = self.outer.enter(path, args, kwargs).scope
        inputs = self._keep(args, kwargs)
        call = Call(path, scope, self._open[-1].call, inputs, self._levels[-1].repeats)
        self.calls.append(call)
        self._open.append(_Open(call, trace_state(), (args, kwargs)))
        return call

    def leave(self) -> None:
        left = self._open.pop()
        if self.outer is not None:
            self.outer.leave()
        elif left.call is not None and left.trace != self._open[-1].trace:
            self.transformed.append(left.call)
            self._epochs.enter_context(_EPOCH(_EPOCH.value + 1))

    def returned(self, call: Call, module: Node, output: Any) -> None:
        if self.outer is not None and (heard := self.outer._open[-1].call) is not None:
            self.outer.returned(heard, module, output)
        call.output, call.returned = self._keep((output,), {}), True
        if self._probe is None or not self._wanted(call.path):
            return
        if self.is_reachable():
            self._levels[-1].probed.append((call, self._probe(self._open[-1].inputs, output)))
        elif self._insists:
            raise RuntimeError(
                f"Cannot capture {describe(module)}: it is called inside a transform (vmap, scan, "
                "cond, jit, checkpoint) that values cannot leave. Capture a module outside that "
                "transform, or use `tm.nn.Scan` or `tm.nn.Remat`, which pass values out."
            )

    def is_reachable(self) -> bool:
        return self._levels[-1].trace == trace_state()

    @contextlib.contextmanager
    def inside(self, reachable: bool, repeats: int) -> Iterator[Probed]:
        """Listen inside an uncached transform that will bring out what is probed."""
        level = _Level(trace_state() if reachable else None, [], self._levels[-1].repeats * repeats)
        self._levels.append(level)
        self._open.append(_Open(self._open[-1].call, trace_state()))
        try:
            yield level.probed
        finally:
            self._open.pop()
            self._levels.pop()

    def receive(self, probed: Probed) -> None:
        self._levels[-1].probed.extend(probed)


_LISTENERS: contextvars.ContextVar[tuple[Listener, ...]] = contextvars.ContextVar(
    "treemod_listeners", default=()
)


def _listener_for(run: int) -> Listener | None:
    for listener in _LISTENERS.get():
        if listener.run == run:
            return listener
    return None


def listener_of(module: Node) -> Listener | None:
    """The latest listener to a module's calls."""
    tag = flags_of(module).tag
    return None if tag is None else _listener_for(tag.run)
