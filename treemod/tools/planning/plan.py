"""`plan`, and the `Plan` that it gives."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

from rich.console import Group

from treemod.core.paths import walk
from treemod.core.wording import listing
from treemod.module import Module
from treemod.run.arguments import Method
from treemod.summary.rows import Report
from treemod.summary.survey import Evidence, survey
from treemod.summary.table import DEFAULT_WIDTH
from treemod.summary.text import Colored, stdout_options, to_text
from treemod.tools.planning.advice import Advice, advise, largest_batch
from treemod.tools.planning.display import Answer, Layers, to_html
from treemod.tools.planning.estimate import Estimate, PlanRow, estimate, rows_of
from treemod.tools.planning.request import PlanRequest, parse_memory
from treemod.tools.planning.step import Compiled, PlannedStep, compiled


def plan(
    model: Module,
    inputs: Any,
    optimizer: Any = None,
    loss: Callable[..., Any] | None = None,
    memory: float | str | None = None,
    *,
    call_method: Method = "__call__",
) -> "Plan":
    """Will it fit? The memory and the work of one step, with nothing allocated or compiled.

    The step is one `jax.jit` function that donates the model and the optimizer.

    Args:
        model: It may be uninitialized or meta, and sharded over a `jax.sharding.AbstractMesh`.
        inputs: As in `init`; they go to `loss` if there is one. The batch is the first axis that
            most of them share. On a mesh it is split, unless the inputs say how they are.
        optimizer: An Optax transformation or a `tm.Optimizer`. Without one, the step is inference.
        loss: `loss(model, *args, **kwargs)` returns a scalar, or a scalar and anything else. By
            default it is the sum of the model's floating outputs.
        memory: What each device has: bytes, or text such as `"80GB"` or `"40 GiB"`.
        call_method: Without `loss`, what to call: a method's name, or a function of the model and
            the inputs, which may return anything.

    Examples:
        >>> x = jax.ShapeDtypeStruct((512, 1000), "float32")
        >>> plan = tm.plan(tm.nn.MLP([1000, 1000]), x, optax.sgd(0.1, momentum=0.9), memory="1GB")
        >>> plan.weights, plan.gradients, plan.optimizer_state, plan.fits
        (8008000, 8008000, 8008000, True)
    """
    limit = None if memory is None else parse_memory(memory)
    return Plan._of(
        PlannedStep.of(PlanRequest.of(model, inputs, optimizer, loss, call_method)), limit
    )


class Plan:
    """What one step needs, as `tm.plan` returns it. Print it, or show it in a notebook.

    Bytes are for each device. It keeps only the shapes of the model and the inputs.

    Attributes:
        weights: The bytes of all the model's arrays, statistics and caches included. Exact.
        gradients: The bytes of the gradients. Exact. They are seldom all in memory at once.
        optimizer_state: The bytes of the optimizer's state. Exact.
        activations: An estimate of the bytes that are saved for the backward pass.
        peak: An estimate of the bytes in memory at the worst moment.
        flops: The FLOPs of the whole step on all devices, counted as `tabulate` counts them.
            Exact, or None if some work could not be counted.
        memory: The limit, in bytes; None if none was given.
        fits: True if the highest reading of the step fits, and False if the lowest does not. None
            between them, or if `memory` was not given.
        unknown: The operations whose scratch space could not be estimated, and is not in `peak`.
            If there are any, `fits` is never True.

    Examples:
        >>> x = jax.ShapeDtypeStruct((1024, 100), "float32")
        >>> plan = tm.plan(tm.nn.MLP([1000, 10]), x, optax.adam(1e-3), memory="8 MB")
        >>> plan.fits, [row.path for row in plan.rows]
        (False, ['*', 'layers.0', 'layers.1', '(loss)', '(optimizer)'])
        >>> 0 < plan.largest_batch() < 1024
        True
    """

    weights: int
    gradients: int
    optimizer_state: int
    activations: int
    peak: int
    flops: int | None
    memory: int | None
    fits: bool | None
    unknown: tuple[str, ...]
    _step: PlannedStep
    _estimate: Estimate

    @classmethod
    def _of(cls, step: PlannedStep, memory: int | None) -> Self:
        plan, found = cls(), estimate(step)
        plan._step, plan._estimate = step, found
        plan.weights, plan.gradients = found.weights.total(), found.gradients.total()
        plan.optimizer_state = found.optimizer_state.total()
        plan.activations, plan.peak = found.activations.total(), found.peak
        plan.flops, plan.memory, plan.fits = found.flops, memory, found.fits(memory)
        plan.unknown = tuple(dict.fromkeys(name for name, _ in found.unknown))
        return plan

    @functools.cached_property
    def _report(self) -> Report:
        return survey(walk(self._step.model), -1, Evidence())

    @property
    def rows(self) -> tuple[PlanRow, ...]:
        """A named tuple for each module, then for the loss and the optimizer. They add up.

        Each has `path`, `module`, `depth`, `weights`, `gradients`, `optimizer_state`,
        `activations`, `forward_flops`, `backward_flops` and `recomputed_flops`.
        """
        return rows_of(self._report, self._estimate)

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each of `rows`, for pandas or JSON. `estimated` lists the inexact keys."""
        return [row._asdict() | {"estimated": ["activations"]} for row in self.rows]

    def largest_batch(self) -> int:
        """The largest batch for which `fits` is True; 0 if there is none.

        It is a multiple of the number of parts that the batch is split into, and of any number that
        the step needs. The step is traced again, about five times. It raises if anything is
        `unknown`.
        """
        if self.memory is None:
            raise ValueError("`largest_batch` needs a limit: `tm.plan(..., memory='24GB')`.")
        if self._step.batch is None:
            raise ValueError("`largest_batch` needs a batch, but no input has a first axis.")
        if self.unknown:
            raise ValueError(
                f"No batch is known to fit, since the scratch space of {listing(self.unknown)} "
                "cannot be estimated. Plan each batch that you consider, and compare "
                "`plan.compiled().peak` with the memory, on the device that will run it."
            )
        return largest_batch(self._step, self._estimate, self.memory)

    def advice(self) -> Advice:
        """What `Remat`, 16-bit floats and a smaller batch would each save, and the line to write.

        It is a string of Python, in terms of `model` and `inputs`. Its `suggestions` are named
        tuples with `what`, `code`, `saving`, `peak` and `fits`, the largest saving first.
        """
        return advise(self._step, self._estimate, self.memory)

    def compiled(self, compiler_options: Mapping[str, Any] | None = None) -> Compiled:
        """XLA's own `(peak, backend)` on this machine. It compiles the step, but does not run it.

        By default, a CPU's compiler is told to order its work to save memory, as an accelerator's
        does. Pass `{}` for what plain `jax.jit` needs there, which can be several times as much.
        """
        return compiled(self._step, compiler_options)

    def to_html(self) -> str:
        """What a notebook shows: one element with its own styles and no scripts."""
        return to_html(*self._sections())

    def _sections(self) -> tuple[Answer, Layers]:
        answer = Answer(self._step, self._estimate, self.memory)
        return answer, Layers(self._report, self.rows, self._estimate)

    def __repr__(self) -> str:
        options = stdout_options()
        return "\n".join(to_text(each.tables, DEFAULT_WIDTH, options) for each in self._sections())

    def _repr_html_(self) -> str:
        return self.to_html()

    def __rich__(self) -> Group:
        return Group(*(Colored(each.tables, DEFAULT_WIDTH) for each in self._sections()))
