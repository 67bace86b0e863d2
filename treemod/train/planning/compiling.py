"""Ask XLA what a step needs."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from treemod.core.spec import Flags
from treemod.core.storage import map_flags
from treemod.placement.devices import default_device, platform_of
from treemod.placement.sharding import Partitioning
from treemod.summary.kernels import CUDNN_KERNEL
from treemod.train.planning.shapes import Shape
from treemod.train.planning.step import Step

# By default the CPU's compiler orders work for speed alone, and may ignore a Remat.
_TO_SAVE_MEMORY = {"cpu": {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}}


class Compiled(NamedTuple):
    """The bytes that XLA sets aside on each device, and the name of its backend."""

    peak: int
    backend: str


def compiled(step: Step, options: Mapping[str, Any] | None) -> Compiled:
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
