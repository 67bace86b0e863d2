"""Whole AdamW steps beside the peers': `python -m tests.benchmarks.training [ROW ...]`.

Each library's models are in a file of their own, `training_flax.py` and so on, as functions of the
same names and arguments. All are trained on cross-entropy.
"""

import argparse
import concurrent.futures
import dataclasses
import importlib
import os
import time

import jax
import numpy as np
import optax

from tests.benchmarks.measure import race
from tests.benchmarks.report import Result, show

PEERS = {"Flax": "flax", "Equinox": "equinox", "PyTorch": "torch"}
TX = optax.adamw(1e-4)
GPU_BATCHES = 16  # a GPU's batch is this many times a CPU's


@dataclasses.dataclass
class Row:
    """A model, the shape of a CPU's batch, and a CPU's targets as multiples of Flax's costs."""

    title: str
    model: str
    sizes: dict
    shape: tuple  # of tokens, or of images with their channels last
    time: float | None = None
    temporaries: float | None = None
    bfloat16: bool = False
    compiling: float | None = None  # a row with this target is only compiled

    def batch(self):
        """The input and the labels."""
        rng, (count, *rest) = np.random.default_rng(0), self.shape
        count *= 1 if jax.default_backend() == "cpu" else GPU_BATCHES
        if len(rest) == 1:
            return tuple(rng.integers(self.sizes["words"], size=(2, count, *rest), dtype=np.int32))
        labels = rng.integers(self.sizes["classes"], size=count, dtype=np.int32)
        return rng.standard_normal((count, *rest), np.float32), labels


SHORT = {"words": 256, "width": 256, "heads": 4, "depth": 4}
LONG = {"words": 256, "width": 128, "heads": 4, "depth": 2}
LLAMA = {"words": 2048, "width": 256, "heads": 8, "kv_heads": 2, "hidden": 704, "depth": 4}
CNN = {"widths": (32, 32, 64, 64), "classes": 10}
ROWS = {
    "short": Row("a transformer on 256 tokens", "transformer", SHORT, (4, 256), 1.0, 1.0),
    "long": Row("a transformer on 2,048 tokens", "transformer", LONG, (2, 2048), 0.5, 0.25),
    "bfloat16": Row("that in bfloat16", "transformer", LONG, (2, 2048), 0.8, 0.35, bfloat16=True),
    "cnn": Row("four convolutions with BatchNorm", "cnn", CNN, (32, 32, 32, 3), 1.0, 1.1),
    "lstm": Row("an LSTM", "lstm", {"words": 256, "width": 256}, (32, 128), 1.0, 1.3),
    "resnet": Row("ResNet-50", "resnet50", {"classes": 1000}, (4, 224, 224, 3)),
    "llama": Row("a Llama on 1,024 tokens", "llama", LLAMA, (2, 1024)),
    "deep": Row(
        "12 layers on 2,048 tokens", "transformer", LONG | {"depth": 12}, (2, 2048), compiling=1.5
    ),
}


class Step:
    """The step of a JAX library, whose `trainer` gives two functions: to start, and to train."""

    def __init__(self, library, row):
        self.batch = row.batch()
        init, step = library.trainer(row, TX, self.batch[0])
        self.model, self.opt = jax.eval_shape(init)
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(self.opt) if leaf.ndim) // 2
        start = time.perf_counter()
        self.lowered = jax.jit(step, donate_argnums=(0, 1)).lower(self.model, self.opt, *self.batch)
        self.compile_seconds = time.perf_counter() - start

    def compile(self):
        start = time.perf_counter()
        self.compiled = self.lowered.compile()
        self.compile_seconds += time.perf_counter() - start
        self.megabytes = self.compiled.memory_analysis().temp_size_in_bytes / 1e6

    def allocate(self):
        """NumPy draws the weights, so that no `init` has to be compiled."""
        rng = np.random.default_rng(0)
        model = jax.tree.map(lambda a: rng.normal(0, 0.05, a.shape).astype(a.dtype), self.model)
        opt = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), self.opt)
        self.model, self.opt, self.batch = jax.device_put((model, opt, self.batch))

    def __call__(self):
        done = self.compiled(self.model, self.opt, *self.batch)
        self.model, self.opt, self.loss = jax.block_until_ready(done)


def libraries(peers):
    found = {}
    for name, file in {"treemod": "treemod", **{peer: PEERS[peer] for peer in peers}}.items():
        try:
            found[name] = importlib.import_module(f"tests.benchmarks.training_{file}")
        except ImportError as error:
            if name in ("treemod", "Flax"):
                raise
            print(f"     {name} is left out: {error}")
    return found


def run(rows=tuple(ROWS), peers=tuple(PEERS)):
    """On a GPU, the steps that will be timed compile side by side, so that is not timed."""
    found, on_cpu = libraries(["Flax", *peers]), jax.default_backend() == "cpu"
    torch, ahead = found.pop("PyTorch", None), {}
    if not on_cpu:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            jobs = []
            for key in (key for key in rows if not ROWS[key].compiling):
                ahead[key] = {name: Step(library, ROWS[key]) for name, library in found.items()}
                jobs += [pool.submit(step.compile) for step in ahead[key].values()]
            for job in jobs:
                job.result()
    for key in rows:
        row, steps = ROWS[key], ahead.pop(key, {})
        if not steps:
            for name in ("treemod", "Flax") if row.compiling else found:
                jax.clear_caches()  # or the first would trace JAX's own functions for the others
                steps[name] = Step(found[name], row)
                steps[name].compile()
            seconds = {name: step.compile_seconds for name, step in steps.items()}
            yield Result(f"{row.title}, compiling", seconds, "Flax", row.compiling)
        if not row.compiling:
            yield from compare(row, steps, torch, on_cpu)


def compare(row, steps, torch, on_cpu):
    megabytes = {name: step.megabytes for name, step in steps.items()}
    for step in steps.values():
        step.allocate()
    if torch:
        steps["PyTorch"] = torch.Step(row)
    counts = {name: step.parameters for name, step in steps.items()}
    assert len(set(counts.values())) == 1, f"the models should be the same, but have {counts}"
    once = max(race(steps, rounds=1).values())
    seconds = race(steps, rounds=int(np.clip(4 / once, 3, 30)))
    assert all(np.isfinite(step.loss.item()) for step in steps.values())
    time, temporaries = (row.time, row.temporaries) if on_cpu else (None, None)
    yield Result(f"{row.title}, a step", seconds, "Flax", time)
    yield Result(f"{row.title}, temporaries", megabytes, "Flax", temporaries, unit="MB")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.training")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS, help="Flax always runs")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no row {min(unknown)!r}; choose from {', '.join(ROWS)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # leave a GPU's memory to PyTorch
    for result in run(options.rows or ROWS, options.peers):
        show(result)


if __name__ == "__main__":
    main()
