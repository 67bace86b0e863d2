"""What real models cost in a new process: loading GPT-2, and building ResNet-50."""

import pathlib
import tempfile

import jax
import numpy as np
import safetensors.flax
import safetensors.numpy

import treemod as tm
from examples import gpt2, resnet
from tests.benchmarks.measure import call_of, first_time, has_nnx, race_in_new_processes
from tests.benchmarks.report import Result


def run():
    with tempfile.TemporaryDirectory() as folder:
        file = str(pathlib.Path(folder, "model.safetensors"))
        weights = write_gpt2(file)
        readers = {"treemod": load_gpt2, "safe_open": read_entries, "load_file": read_file}
        figures = race_in_new_processes({k: call_of(f, file) for k, f in readers.items()}, rounds=5)
    costs = figures["seconds"]
    yield Result("loading GPT-2", costs, min(("safe_open", "load_file"), key=costs.get), 1.15)
    memory = figures["megabytes"] | {"the weights": weights}
    yield Result("its peak memory", memory, "the weights", 1.3, unit="MB")

    if not has_nnx():
        return
    builders = {"treemod": build_resnet, "Flax NNX": build_flax_resnet}
    costs = race_in_new_processes({name: call_of(f) for name, f in builders.items()})["seconds"]
    yield Result("ResNet-50, from construction to initialized", costs, "Flax NNX", sooner=4)


def write_gpt2(file):
    """Random weights with the published names and shapes, so that nothing is downloaded."""
    kernels = {
        "attn.c_attn": (768, 2304),
        "attn.c_proj": (768, 768),
        "mlp.c_fc": (768, 3072),
        "mlp.c_proj": (3072, 768),
        "ln_1": (768,),
        "ln_2": (768,),
    }
    layers = {f"h.{i}.{name}": shape for i in range(12) for name, shape in kernels.items()}
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    for name, shape in (layers | {"ln_f": (768,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    arrays = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(arrays, file)
    return sum(array.nbytes for array in arrays.values()) / 1e6


def load_gpt2(file):
    model = gpt2.GPT2(device="meta").init(0)
    options = tm.from_torch(model, rename=gpt2.rename, keep_layout=tm.nn.Linear)
    first_time(lambda: tm.load(model, file, **options))


def read_file(file):
    first_time(lambda: safetensors.flax.load_file(file))


def read_entries(file):
    def read():
        with safetensors.safe_open(file, "numpy") as entries:
            return [jax.device_put(entries.get_tensor(name)) for name in entries.keys()]  # noqa: SIM118

    first_time(read)


def build_resnet():
    key = jax.random.key(0)
    first_time(lambda: resnet.ResNet().init(key, resnet.IMAGES))


def build_flax_resnet():
    from flax import nnx

    rngs = nnx.Rngs(0)

    def conv_norm(inputs, outputs, size):
        conv = nnx.Conv(inputs, outputs, (size, size), use_bias=False, rngs=rngs)
        return [conv, nnx.BatchNorm(outputs, rngs=rngs)]

    def build():
        layers, inputs = conv_norm(3, 64, 7), 64
        for outputs, depth in zip((256, 512, 1024, 2048), (3, 4, 6, 3), strict=True):
            layers += conv_norm(inputs, outputs, 1)  # the stage's shortcut
            for _ in range(depth):
                inner = outputs // 4
                layers += conv_norm(inputs, inner, 1) + conv_norm(inner, inner, 3)
                layers += conv_norm(inner, outputs, 1)
                inputs = outputs
        model = nnx.List([*layers, nnx.Linear(inputs, 1000, rngs=rngs)])
        assert sum(w.size for w in jax.tree.leaves(nnx.state(model, nnx.Param))) == 25_557_032
        return model

    first_time(build)
