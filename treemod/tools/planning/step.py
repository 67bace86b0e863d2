"""Trace or compile one step of training or of inference, on shapes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from treemod.core.arrays import leaf_shapes
from treemod.core.fields import read_signature
from treemod.core.jaxprs import pruned
from treemod.core.spec import Flags
from treemod.core.storage import is_module, map_flags
from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.dot_product import CUDNN_KERNEL
from treemod.placement.devices import default_device, platform_of
from treemod.placement.dtypes import is_floating, widened
from treemod.placement.meta import split_arrays
from treemod.placement.sharding import Partitioning
from treemod.run.arguments import Inputs
from treemod.summary.backward import value_and_aux
from treemod.summary.recording import Recorder, dry_run, init_abstractly
from treemod.tools.planning import cudnn
from treemod.tools.planning.graph import UPDATE_SCOPE, Origins
from treemod.tools.planning.request import (
    Batch,
    PlanRequest,
    Shape,
    as_shapes,
    batch_of,
    device_bytes,
    for_planning,
    mesh_of,
    on_mesh,
    shape_of,
    with_batch,
    with_cached_batch,
)
from treemod.train.optimizer import Optimizer
from treemod.transforms.grad import value_and_grad


class TracedStep(NamedTuple):
    """A jaxpr whose first `donated` outputs take the place of as many inputs."""

    jaxpr: core.Jaxpr
    arguments: list[Shape]
    donated: int
    constants: int  # the bytes of the arrays that it closes over
    origins: Origins


@dataclasses.dataclass(frozen=True)
class PlannedStep:
    """A step's arguments, initialized and split over the mesh."""

    request: PlanRequest
    model: Module
    optimizer: Optimizer | None
    inputs: Inputs
    mesh: AbstractMesh
    batch: Batch | None

    @classmethod
    def of(cls, request: PlanRequest) -> Self:
        model, inputs = request.model, request.inputs
        if request.optimizer is None:
            model = model.eval()
        mesh = mesh_of(model, inputs)
        if (batch := batch_of(model, inputs, mesh)) is not None:
            inputs = with_batch(inputs, batch, mesh)
        with on_mesh(mesh):
            if not model.initialized:
                model = as_shapes(init_abstractly(model, request.forward(inputs)))
            optimizer = request.optimizer and request.optimizer.init(model)
            if optimizer and optimizer._tx.in_lists is False:
                # `init` has found that this optimizer need not unstack. That check is slow, so
                # record the answer for the edited steps that `advice` plans.
                whole = for_planning(optimizer, unstack=False)
                request, optimizer = request._replace(optimizer=whole), whole.init(model)
        return cls(request, model, optimizer, inputs, mesh, batch)

    def with_batch(self, size: int) -> Self:
        assert self.batch is not None
        model = with_cached_batch(self.model, self.batch.size, size)
        batch = self.batch._replace(size=size)
        inputs = with_batch(self.inputs, batch, self.mesh)
        return dataclasses.replace(self, model=model, inputs=inputs, batch=batch)

    def arguments(self) -> tuple[list[Shape], list[Shape]]:
        """Return what `run` takes: the leaves of the model and optimizer, and the input arrays."""
        return jax.tree.leaves((self.model, self.optimizer)), split_arrays(self.inputs)[0]

    @jax.disable_jit(False)  # or a scan would be traced step by step
    def traced(self) -> TracedStep:
        recorders: list[Recorder] = []
        donated, given = self.arguments()
        with on_mesh(self.mesh), CUDNN_KERNEL(cudnn.stand_in):
            closed = jax.make_jaxpr(functools.partial(self.run, recorders))(donated, given)
        jaxpr = pruned(closed.jaxpr, [True] * len(closed.out_avals))
        origins = Origins({call.scope: call.path for each in recorders for call in each.calls})
        constants = sum(device_bytes(shape_of(array)) for array in closed.consts)
        return TracedStep(jaxpr, [*donated, *given], len(donated), constants, origins)

    def run(
        self, recorders: list[Recorder], donated: list[Any], given: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        """Take one step, and return the new leaves of the model and optimizer, and the results."""
        model, optimizer = jax.tree.structure((self.model, self.optimizer)).unflatten(donated)
        forward = self.request.forward(split_arrays(self.inputs)[1](given))

        def evaluate(model: Module) -> tuple[Any, tuple[Any, list[Any]]]:
            recorders.append(Recorder(object()))
            output, after = dry_run(model, self.model, forward, forward.inputs, recorders[-1])
            if self.request.loss is not None:
                value, aux = value_and_aux(output)
            else:
                value, aux = (None, output) if optimizer is None else (_sum(output), None)
            parts = jax.tree.leaves(aux, is_module)
            after = next((part for part in parts if _is_like(part, model)), after)
            return value, (after, split_arrays([p for p in parts if p is not after])[0])

        if optimizer is None:
            value, (model, results) = evaluate(model)
        else:
            (value, (model, results)), grads = value_and_grad(evaluate, has_aux=True)(model)
            with jax.named_scope(UPDATE_SCOPE):
                extras = _extra_arguments(optimizer, value, grads, lambda model: evaluate(model)[0])
                model, optimizer = optimizer.update(grads, model, **extras)
        return jax.tree.leaves((model, optimizer)), jax.tree.leaves((value, results))


def _is_like(value: object, model: Module) -> bool:
    """Whether a value that the loss returned is the model with its new state."""
    return type(value) is type(model) and leaf_shapes(value) == leaf_shapes(model)


def _extra_arguments(
    optimizer: Optimizer, value: Any, grads: Module, loss: Callable[[Module], Any]
) -> dict[str, Any]:
    """Make the further arguments, such as `value`, that this optimizer's `update` may take."""

    # A line search refuses any further argument that its `value_fn` does not name.
    def value_fn(model: Module, obj_fn: Any = None, grad_fn: Any = None) -> Any:
        return loss(model)

    extras = {"value": value, "grad": grads, "value_fn": value_fn, "obj_fn": loss}
    extras["grad_fn"] = lambda model, *_: value_and_grad(loss)(model)[1]
    parameters = read_signature(optimizer.tx.update).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return extras
    return {each.name: extras[each.name] for each in parameters if each.name in extras}


def _sum(output: Any) -> Any:
    """Sum the floating outputs, which is the default loss."""
    arrays = [array for array in split_arrays(output)[0] if is_floating(array)]
    if not arrays:
        raise TypeError(
            f"The model returned {brief(output)}, which has no floating array to take a gradient "
            "of. Give `loss=`, a function of the model and the inputs that returns a scalar."
        )
    return sum(jnp.sum(array, dtype=widened(array.dtype)) for array in arrays)


# Ask XLA what a step needs.


# By default the CPU's compiler orders work for speed alone, and may ignore a Remat.
_TO_SAVE_MEMORY = {"cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}}


class Compiled(NamedTuple):
    """The bytes that XLA sets aside on each device, and the name of its backend."""

    peak: int
    backend: str


def compile_step(step: PlannedStep, options: Mapping[str, Any] | None) -> Compiled:
    """Compile the step for this machine's devices, and read XLA's analysis of its memory."""
    mesh, device = _with_devices(step.mesh), default_device()

    def placed(array: Shape) -> Shape:
        spec = PartitionSpec() if array.sharding is None else array.sharding.spec
        return array if mesh is None else array.update(sharding=NamedSharding(mesh, spec))

    def with_mesh(flags: Flags) -> Flags:
        if mesh is None or not isinstance(flags.device, Partitioning):
            return flags
        return flags._replace(device=dataclasses.replace(flags.device, mesh=mesh))

    step = dataclasses.replace(step, model=map_flags(with_mesh, step.model))
    donated, given = (list(map(placed, arrays)) for arrays in step.arguments())
    run = jax.jit(
        functools.partial(step.run, []),
        donate_argnums=0,
        out_shardings=([array.sharding for array in donated], None),
        keep_unused=True,
    )
    with jax.disable_jit(False), jax.set_mesh(mesh), CUDNN_KERNEL(jax.nn.dot_product_attention):
        lowered = run.lower(donated, given)
    options = _TO_SAVE_MEMORY.get(device.platform) if options is None else options
    sizes = lowered.compile(dict(options or {})).memory_analysis()
    if sizes is None:
        raise RuntimeError(f"The {device.platform} backend does not say what memory a step needs.")
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Compiled(held + sizes.temp_size_in_bytes, platform_of(device))


def _with_devices(mesh: AbstractMesh) -> Mesh | None:
    """Fill an abstract mesh with this machine's devices."""
    if mesh.empty:
        return None
    devices = jax.devices(default_device().platform)
    if len(devices) < mesh.size:
        is_cpu = default_device().platform == "cpu"
        raise ValueError(
            f"Compiling for this mesh takes {mesh.size} devices, and there are {len(devices)}. For "
            f"the CPU's figure, start the program with `treemod.testing.fake_devices({mesh.size})`"
            + ("." if is_cpu else ', and call this inside `with jax.default_device("cpu"):`.')
        )
    return Mesh(
        np.array(devices[: mesh.size]).reshape(mesh.axis_sizes), mesh.axis_names, mesh.axis_types
    )
