"""Record the calls of a tagged model, and bring values out of them."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from treemod.core.storage import Node, flags_of
from treemod.placement.meta import shape_of, split_arrays
from treemod.run.frames import describe
from treemod.run.inputs import Inputs
from treemod.run.tracing import trace_state

# A transform that has cached a trace runs no Python the second time, so calls would go unheard.
# This context is part of every such cache's key, and it moves on after each call inside one.
_EPOCH = jax.make_user_context(0)


@dataclasses.dataclass(eq=False)
class Call:
    """One call of one module. Arrays in `inputs` and `output` are reduced to shapes."""

    number: int
    path: str
    parent: "Call | None"
    inputs: Inputs
    repeats: int  # how often it runs for being traced once, as under `nn.Scan`
    output: Any = None
    returned: bool = False

    @property
    def scope(self) -> str:
        """A name that marks this call's equations in a jaxpr's name stacks."""
        return f"call#{self.number}"


Probed = list[tuple[Call, Any]]


@dataclasses.dataclass
class _Level:
    """A trace from which values can reach the listener."""

    trace: Any
    probed: Probed = dataclasses.field(default_factory=list)


class Listener:
    """Hears every call of the modules tagged for `run`.

    `probe(output)` is kept for the calls whose path is `wanted`. Where an inner transform stands
    in the way, the call is an error if `insists` is set, and is passed over if not.
    """

    def __init__(
        self,
        run: int,
        probe: Callable[[Any], Any] | None = None,
        wanted: Callable[[str], bool] = lambda _: True,
        insists: bool = False,
    ) -> None:
        self.run = run
        self.calls: list[Call] = []
        self._probe, self._wanted, self._insists = probe, wanted, insists
        self._open: list[tuple[Call | None, Any]] = [(None, trace_state())]
        self._levels = [_Level(trace_state())]
        self._repeats = 1
        self._epochs = itertools.count(1)

    @property
    def probed(self) -> Probed:
        """What the probe gave for each call that it reached, in the order of returning."""
        return self._levels[0].probed

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        token = LISTENERS.set((*LISTENERS.get(), self))
        try:
            with _EPOCH(_EPOCH.value), contextlib.ExitStack() as self._entered_epochs:
                yield
        finally:
            LISTENERS.reset(token)

    def enter(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        inputs = Inputs(*_shapes(args), **_shapes(kwargs))
        call = Call(len(self.calls), path, self._open[-1][0], inputs, self._repeats)
        self.calls.append(call)
        self._open.append((call, trace_state()))
        return call

    def leave(self) -> None:
        _, trace = self._open.pop()
        if trace != self._open[-1][1]:
            self._entered_epochs.enter_context(_EPOCH(next(self._epochs)))

    def returned(self, call: Call, module: Node, output: Any) -> None:
        call.output, call.returned = _shapes(output), True
        if self._probe is None or not self._wanted(call.path):
            return
        if self._levels[-1].trace == trace_state():
            self._levels[-1].probed.append((call, self._probe(output)))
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
        """Listen inside a transform that will bring out what is probed."""
        self._levels.append(_Level(trace_state() if reachable else None))
        self._repeats, before = self._repeats * repeats, self._repeats
        try:
            yield self._levels[-1].probed
        finally:
            self._repeats = before
            self._levels.pop()

    def receive(self, probed: Probed) -> None:
        self._levels[-1].probed += probed


LISTENERS: contextvars.ContextVar[tuple[Listener, ...]] = contextvars.ContextVar(
    "treemod_listeners", default=()
)


def listener_of(module: Node) -> Listener | None:
    tag = flags_of(module).tag
    return tag and next((each for each in LISTENERS.get() if each.run == tag.run), None)


def _shapes(tree: Any) -> Any:
    arrays, rebuild = split_arrays(tree)
    return rebuild(map(shape_of, arrays))
