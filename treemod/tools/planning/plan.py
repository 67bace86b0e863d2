"""`plan`, and the `Plan` that it gives."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

from treemod.core.paths import walk
from treemod.core.wording import listing
from treemod.module import Module
from treemod.run.arguments import Method
from treemod.summary.display import Displayed
from treemod.summary.rows import Report
from treemod.summary.survey import Evidence, survey
from treemod.summary.table import Tables
from treemod.tools.planning.advice import Advice, advise, largest_batch
from treemod.tools.planning.display import ModuleTable, PeakTable, plan_html
from treemod.tools.planning.estimate import Estimate, PlanRow, estimate, rows_of
from treemod.tools.planning.request import PlanRequest, parse_memory
from treemod.tools.planning.step import Compiled, PlannedStep, compile_step
from treemod.tracebacks import entry_point, entry_points


@entry_point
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

    The step is one `jax.jit` function that donates the model and the optimizer. A step that does
    not donate needs `weights + optimizer_state` more.

    **On a mesh,** an input with a `sharding` is split as that says. Otherwise the batch is split
    along each mesh axis that no rule names, and along any that is called `data`, `batch`, `dp` or
    `fsdp`. On `Auto` axes, the plan assumes that the batch stays split and that weights are
    gathered. Under FSDP the compiler may choose otherwise and need three times as much, so the plan
    says so and widens its margin.

    **Attention** with `implementation="cudnn"` is planned as that kernel on any machine, so it
    holds no scores unless its dropout is active. Training it with a bias makes its workspace
    `unknown`. Before JAX 0.12.2 so does a mask, or whatever is given to the kernel as one, such as
    an odd length without `causal`.

    Args:
        model: It may be uninitialized or meta, and sharded over a `jax.sharding.AbstractMesh`.
        inputs: As in `init`. They go to `loss` if there is one, and then include the labels. The
            batch is the first axis that most of them share, not counting vectors and square masks.
            Its size is on the plan's second line.
        optimizer: An Optax transformation or a `tm.Optimizer`. Without one, the step is inference,
            in `eval()` mode and with the model's caches.
        loss: `loss(model, *args, **kwargs)` returns a scalar, or a scalar and anything else. By
            default it is the sum of the model's floating outputs. Arrays that it closes over count
            as inputs.
        memory: What each device has: bytes, or text such as `"80GB"` or `"40 GiB"`. A GB is 10⁹
            bytes.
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


@entry_points
class Plan(Displayed):
    """What one step needs, as `tm.plan` returns it. Print it, or show it in a notebook.

    Bytes are for each device. It keeps only the shapes of the model and the inputs.

    The estimate follows the step's operations as XLA would fuse and order them. `fits` does not go
    by `peak`, but by two other readings of the step, which are printed as the likely range.

    - The **lowest** assumes that each gradient is used at once, and that Dropout and max pooling
      need none of a CPU's scratch space. Its estimated parts are then multiplied by 0.65.
    - The **highest** assumes that the weights' gradients wait until last, and that memory has a gap
      as large as the largest array outside a loop's saved stacks. 16-bit floats are computed in
      float32, as on a CPU, unless the step uses cuDNN. Its estimated parts are then multiplied by
      1.25, or by 3 for FSDP on `Auto` axes. On a mesh, it adds room to sum all gradients outside a
      `Scan` at once.

    The range is wide for a `Remat` outside a `Scan`, since XLA may keep what each block recomputed
    until the end. `Scan(Remat(block), n)` narrows it. An accelerator also needs workspace for its
    libraries.

    The range is an estimate too. With `optax.MultiSteps` on JAX 0.10, XLA needs up to 11% more than
    its top. XLA can need less than its bottom with L-BFGS, with a large `Embed` under FSDP on
    `Auto` axes, and for inference with convolutions on a CPU.

    Attributes:
        weights: The bytes of all the model's arrays, statistics and caches included. Exact.
        gradients: The bytes of the gradients. Exact. Each is freed once its weight is updated, so
            they are seldom all in memory at once, but clipping by the global norm keeps them all.
        optimizer_state: The bytes of the optimizer's state. Exact. State that is offloaded to the
            host counts too, since `update` fetches it.
        activations: An estimate of the bytes that are saved for the backward pass. They include any
            weights that the forward pass cast or gathered. A row has those that its layer makes.
        peak: An estimate of the bytes in memory at the worst moment.
        flops: The FLOPs of the whole step on all devices, counted as `tabulate` counts them.
            Exact, or None if some work could not be counted.
        memory: The limit, in bytes; None if none was given.
        fits: True if the highest reading of the step fits, and False if the lowest does not. None
            between them, or if `memory` was not given.
        unknown: The operations whose scratch space could not be estimated, and is not in `peak`:
            Pallas and FFI kernels, callbacks, FFTs, decompositions, and cuDNN's gradient of a bias.
            The printed plan names them. If there are any, `fits` is never True.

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
        """A named tuple for each module, then for the loss and the optimizer.

        Unlike in the printed table, a row leaves out its children, so the rows add up. Each has
        `path`, `module`, `depth`, `weights`, `gradients`, `optimizer_state`, `activations`,
        `forward_flops`, `backward_flops` and `recomputed_flops`.
        """
        return rows_of(self._report, self._estimate)

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each of `rows`, for pandas or JSON. `estimated` lists the inexact keys."""
        return [row._asdict() | {"estimated": ["activations"]} for row in self.rows]

    def largest_batch(self) -> int:
        """The largest batch for which `fits` is True; 0 if there is none.

        It is a multiple of the number of parts that the batch is split into, and of any number that
        the step needs. Caches grow with the batch. The step is traced again, about five times. It
        raises if anything is `unknown`.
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
        return largest_batch(self._step, self._baseline(), self.memory)

    def advice(self) -> Advice:
        """What `Remat`, 16-bit floats and a smaller batch would each save, and the line to write.

        It is a string of Python, in terms of `model` and `inputs`. Its `suggestions` are named
        tuples with `what`, `code`, `saving`, `peak` and `fits`, the largest saving first.

        `Remat` adds `.module` to the paths beneath it, so load a checkpoint first, and write ties
        and sharding rules for the new paths. Advice that would break those is left as a comment.
        """
        return advise(self._step, self._baseline(), self.memory)

    def compiled(self, compiler_options: Mapping[str, Any] | None = None) -> Compiled:
        """XLA's own `(peak, backend)` on this machine. It compiles the step, but does not run it.

        By default, a CPU's compiler is told to order its work to save memory, as an accelerator's
        does. Pass `{}` for what plain `jax.jit` needs there, which can be several times as much. A
        step with cuDNN needs a GPU.

        To train on a CPU within the plan, use float32, and give `jax.jit` the same option:
        `compiler_options={"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}`. On JAX
        0.10, the CPU's compiler ignores a `Remat` outside a `Scan` by default, and may ignore part
        of one with that option.
        """
        return compile_step(self._step, compiler_options)

    def to_html(self) -> str:
        """What a notebook shows: one element with its own styles and no scripts."""
        return plan_html(*self._tables())

    def _sections(self) -> list[Tables]:
        return [each.tables for each in self._tables()]

    def _tables(self) -> tuple[PeakTable, ModuleTable]:
        peak = PeakTable(self._step, self._estimate, self.memory)
        return peak, ModuleTable(self._report, self.rows, self._estimate)

    def _baseline(self) -> Estimate:
        """Return the estimate that edited steps are compared with.

        A plan that 0.1.0 pickled shows the figures that it had then. Those came from
        other rules than an edited step's would, so it is estimated again for this.
        """
        return estimate(self._step) if self._estimate.readings is None else self._estimate
