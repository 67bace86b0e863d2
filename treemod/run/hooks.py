"""Hooks that take values out of calls, and the hook that checks devices."""

import copy
from collections.abc import Callable
from typing import Any, Self

from treemod.core.tracing import trace_state
from treemod.placement.clashes import device_clash, has_unmoved
from treemod.run.scope import Call, Hook, Passes, describe


class Collector(Hook):
    """Takes values out of calls.

    A value can only leave the trace that the collector began in, or one that `call_through`
    entered from there.
    """

    def __init__(self) -> None:
        self.trace: object = trace_state()
        self.values: list[tuple[Any, Any]] = []  # a label and a pytree for each

    def can_collect(self) -> bool:
        return self.trace == trace_state()

    def through(self, passes: Passes) -> Callable[[Any], Self]:
        can_collect = self.can_collect()

        def inside(index: Any) -> Self:
            inner = copy.copy(self)
            inner.trace, inner.values = trace_state() if can_collect else None, []
            return inner

        return inside


class DeviceCheck(Hook):
    """Under `mock_devices`, refuses an input that JAX would copy without a word."""

    def enter(self, call: Call) -> None:
        # An unmoved array that the outermost call was not given was made on the way, as by
        # `jnp.arange`, so nobody forgot to move it.
        inputs = call.args, call.kwargs
        answers = (outer.notes[self] for outer in call.and_callers() if self in outer.notes)
        if (given_unmoved := next(answers, None)) is None:
            given_unmoved = has_unmoved(inputs)
        call.notes[self] = given_unmoved
        if clash := device_clash(call.module, inputs, given_unmoved):
            raise ValueError(
                f"{describe(call.module, call.path)} is on {clash[0]}, but was called with an "
                f"input on {clash[1]}. Move the input with `x = tm.safe_to(x, layer.device)`, or "
                "the model with `model.to(...)`."
            )
