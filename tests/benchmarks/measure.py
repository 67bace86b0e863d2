"""Time contenders side by side, so that the machine's moods fall on all alike."""

import functools
import json
import os
import pathlib
import resource
import statistics
import subprocess
import sys
import tempfile
import time

ROOT = pathlib.Path(__file__).parents[2]

# Installed packages come with bytecode. Child processes keep theirs here, whatever the settings.
_BYTECODE = tempfile.TemporaryDirectory()


@functools.cache
def has_nnx():
    try:
        from flax import nnx  # noqa: F401
    except ImportError as error:
        print(f"     Flax NNX is left out, since it does not import here: {error}")
        return False
    return True


def available(contenders):
    return {name: each for name, each in contenders.items() if name != "Flax NNX" or has_nnx()}


def race(contenders, rounds=15, calls=1):
    """The median seconds for one call of each function. They take turns, after one warm-up."""
    times = {name: [] for name in contenders}
    for turn in range(rounds + 1):
        for name, f in list(contenders.items())[:: -1 if turn % 2 else 1]:
            start = time.perf_counter()
            for _ in range(calls):
                f()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def race_in_new_processes(programs, rounds=3):
    """The median of each figure that each program prints as JSON, as {figure: {name: value}}."""
    env = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    env["PYTHONPYCACHEPREFIX"] = _BYTECODE.name
    figures = {}
    for _ in range(rounds):
        for name, program in programs.items():
            done = subprocess.run(
                [sys.executable, "-c", program],
                cwd=ROOT,
                env=env,
                stdout=subprocess.PIPE,
                check=True,
            )
            for figure, value in json.loads(done.stdout.splitlines()[-1]).items():
                figures.setdefault(figure, {}).setdefault(name, []).append(value)
    return {
        figure: {name: statistics.median(values) for name, values in by_name.items()}
        for figure, by_name in figures.items()
    }


def call_of(f, *args):
    """A program that calls a function of this package."""
    return f"from {f.__module__} import {f.__name__} as f; f(*{args!r})"


def first_time(f):
    """Print the time and the added peak memory of `f()`, once JAX itself is up and has compiled."""
    import jax

    jax.jit(lambda x: x + 1)(1.0).block_until_ready()
    before = _peak_megabytes()
    start = time.perf_counter()
    jax.block_until_ready(f())
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "megabytes": _peak_megabytes() - before}))


def _peak_megabytes():
    """The most memory that the default device has held, which for a CPU is the process's."""
    import jax

    if jax.default_backend() != "cpu":
        return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"] / 1e6
    status = pathlib.Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would include the peak of the parent process
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
