"""How near `tm.plan` comes to XLA's own figure, and what a plan costs."""

import functools
import json
import os
import subprocess
import sys

import jax
import optax
from jax.sharding import AbstractMesh, AxisType

import treemod as tm
from tests.benchmarks import workloads
from tests.benchmarks.measure import ROOT, call_of, first_time, race_in_new_processes
from tests.benchmarks.report import Result

TX = optax.adamw(1e-3)
FOR_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def run():
    wrong = 0
    for name, (_, devices, has_target) in workloads.ALL.items():
        if jax.default_backend() != "cpu" and devices > 1:
            continue
        costs, temporaries = compared(name, on_cpu=jax.default_backend() == "cpu")
        wrong += not costs["False below"] <= costs["XLA"] <= costs["True from"]
        work = f"peak of {name} (beyond the arguments, {temporaries:.2f}x)"
        yield Result(work, costs, "XLA", within=0.2 if has_target else None, unit="MB")
    yield Result("where `fits` can be wrong", {"treemod": wrong}, None, 0, unit="models")
    programs = {"treemod": call_of(plan_llama), "jax.eval_shape": call_of(trace_llama)}
    figures = race_in_new_processes(programs, rounds=7)
    yield Result("planning Llama-2-7B on 64 devices", figures["seconds"], "jax.eval_shape", 3)
    yield Result("its memory", {"treemod": figures["megabytes"]["treemod"]}, None, 300, unit="MB")


def step(loss, model, opt, *batch):
    (value, model), grads = tm.value_and_grad(loss, has_aux=True)(model, *batch)
    return *opt.update(grads, model), value


def arguments(model, inputs):
    """The model's mesh, and the arguments of `step` as shapes."""
    model = model.to("meta").init(0, inputs[0])
    mesh = getattr(jax.tree.leaves(model)[0].sharding, "mesh", None)
    opt = tm.Optimizer(TX, unstack=False).init(model)
    if mesh is not None:
        inputs = [x.update(sharding=jax.NamedSharding(mesh, jax.P("data"))) for x in inputs]
    return mesh, (model, opt, *inputs)


def xla_sizes(model, inputs, loss, options=FOR_MEMORY):
    """The bytes of the arguments and outputs, and of the temporaries, of a step written by hand."""
    mesh, given = arguments(model, inputs)
    jitted = jax.jit(functools.partial(step, loss), donate_argnums=(0, 1))
    with jax.set_mesh(mesh):
        sizes = jitted.lower(*given).compile(options).memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held, sizes.temp_size_in_bytes


def compared(name, on_cpu=True):
    """What `compare` prints, in a process with the devices that it needs and XLA's own flags."""
    env = os.environ | {"XLA_FLAGS": ""} | ({"JAX_PLATFORMS": "cpu"} if on_cpu else {})
    program = [sys.executable, "-c", call_of(compare, name)]
    return json.loads(subprocess.check_output(program, cwd=ROOT, env=env))


def compare(name):
    make, devices, _ = workloads.ALL[name]
    jax.config.update("jax_num_cpu_devices", devices)
    model, inputs, loss = make()
    plan = tm.plan(model, inputs, TX, loss)
    assert plan.activations > 100e6
    held, temporaries = xla_sizes(model, inputs, loss)
    costs = {"treemod": plan.peak / 1e6, "XLA": (held + temporaries) / 1e6}
    least, most = plan._estimate.bounds
    costs |= {"False below": least / 1e6, "True from": most / 1e6}
    if jax.default_backend() == "cpu":
        costs["XLA ordering for speed"] = sum(xla_sizes(model, inputs, loss, {})) / 1e6
    print(json.dumps([costs, (plan.peak - held) / temporaries]))


def llama_on_64():
    return workloads.llama(AbstractMesh((64,), ("data",), (AxisType.Explicit,)), batch=64)


def plan_llama():
    model, inputs, loss = llama_on_64()
    first_time(lambda: str(tm.plan(model, inputs, TX, loss, "80GB")))


def trace_llama():
    """The model is initialized first, and that time does not count."""
    model, inputs, loss = llama_on_64()
    mesh, given = arguments(model, inputs)

    def trace():
        with jax.sharding.use_abstract_mesh(mesh):
            jax.eval_shape(functools.partial(step, loss), *given)

    first_time(trace)
