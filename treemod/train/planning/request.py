"""Check the arguments of `plan`, and keep only their shapes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax

from treemod.core.wording import brief
from treemod.module import Module
from treemod.run.call import is_call
from treemod.run.inputs import Inputs, Method, as_inputs, resolve_method
from treemod.summary.forward import Forward
from treemod.summary.rows import View as TableView
from treemod.summary.tabulate import add_table_so_far
from treemod.train.checks import check_trainable
from treemod.train.optimizer import Optimizer
from treemod.train.planning.batch import code_to_resize
from treemod.train.planning.shapes import as_shapes, input_shapes
from treemod.train.state import memory_spaces
from treemod.train.view import View

_ON_FAILURE = functools.partial(add_table_so_far, -1, TableView(calls=True), None)


class Request(NamedTuple):
    model: Module
    inputs: Inputs
    optimizer: Optimizer | None  # without state
    loss: Callable[..., Any] | None
    call_method: Method
    is_offloaded: bool  # whether the optimizer's state is kept in host memory
    code_to_resize: str  # for the inputs as they were given

    @classmethod
    def of(cls, model: Module, inputs: Any, optimizer: Any, loss: Any, call_method: Method) -> Self:
        if not isinstance(model, Module):
            raise TypeError(
                f"`plan` takes a module, not {brief(model)}. Put several in a module of your own."
            )
        if loss is None:
            resolve_method(model, call_method)
        elif not callable(loss):
            raise TypeError(f"`loss` is a function of the model and the inputs, not {brief(loss)}.")
        elif call_method != "__call__":
            raise TypeError(
                "Give `loss` or `call_method`, not both: `loss` calls the model itself."
            )
        given, is_offloaded = as_inputs(inputs), False
        if isinstance(optimizer, Optimizer):
            _check_state(optimizer, model)
            is_offloaded = jax.memory.Space.Host in memory_spaces(optimizer)
            optimizer = for_planning(optimizer, optimizer._tx.unstack)
        elif optimizer is not None:
            optimizer = for_planning(Optimizer(optimizer), None)
        shapes = as_shapes(model), input_shapes(given)
        return cls(*shapes, optimizer, loss, call_method, is_offloaded, code_to_resize(given))

    def forward(self, inputs: Inputs) -> Forward:
        method = self.loss or resolve_method(self.model, self.call_method)
        return Forward(method, inputs, is_call(self.model, self.call_method), _ON_FAILURE)


def for_planning(optimizer: Optimizer, unstack: bool | None) -> Optimizer:
    """A copy without state. Conjugating takes no memory, so a plan does not ask about it."""
    low = bool(optimizer._tx.allow_low_precision)
    return Optimizer(optimizer.tx, unstack=unstack, conjugate=False, allow_low_precision=low)


def _check_state(optimizer: Optimizer, model: Module) -> None:
    """A plan makes the state afresh, so any that is given must be as large. Paths may differ."""
    if optimizer._shapes is not None and model.initialized:
        before, now = dict(optimizer._shapes), View(model).shapes
        if sorted(before.values()) != sorted(now.values()):
            check_trainable(before, now)
