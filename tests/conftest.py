"""Tests run on four CPU devices, with strict rank promotion and warnings as errors.

With `JAX_PLATFORMS=cuda` the GPU is the default device, and meshes are made of those four.
"""

import atexit
import functools
import gc
import os
import tempfile

import jax
import pytest

from treemod.testing import fake_devices

pytest_plugins = ["treemod.testing", "tests.browser"]


def configure(name, value):
    """Set one of JAX's options, here and in the processes that tests start."""
    os.environ[name.upper()] = value
    jax.config.update(name, value)


PLATFORM = os.environ.get("JAX_PLATFORMS", "").partition(",")[0] or "cpu"
ON_GPU = PLATFORM != "cpu"
configure("jax_platforms", f"{PLATFORM},cpu" if ON_GPU else "cpu")

# Tests spend their time compiling tiny programs, not running them.
flags = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # later ones have only the slower code generator
    flags.append("--xla_cpu_use_fusion_emitters=false")
if ON_GPU:
    flags.append("--xla_gpu_autotune_level=0")
else:
    jax.config.update("jax_disable_most_optimizations", True)
os.environ.setdefault("XLA_FLAGS", " ".join(flags))

# Many tests compile the same program. Each worker has its own folder, since JAX takes no lock.
CACHE = tempfile.TemporaryDirectory()
atexit.register(CACHE.cleanup)
cache = os.environ.get("TREEMOD_TEST_CACHE", CACHE.name)  # CI's runs share one
worker = os.environ.get("PYTEST_XDIST_WORKER", "gw0")
jax.config.update("jax_compilation_cache_dir", os.path.join(cache, jax.__version__, worker))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

if ON_GPU:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # processes share the GPU
    configure("jax_default_matmul_precision", "highest")  # tolerances are for float32, not TF32

CPUS = fake_devices(4)
jax.config.update("jax_numpy_rank_promotion", "raise")

if ON_GPU:  # tests take several devices from these two; treemod itself always names a platform
    all_devices = jax.devices
    jax.devices = lambda backend="cpu": all_devices(backend)
    jax.make_mesh = functools.partial(jax.make_mesh, devices=CPUS)


def pytest_runtest_setup(item):
    if ON_GPU and (mark := item.get_closest_marker("cpu_only")):
        pytest.skip(mark.args[0] if mark.args else "expects the default device to be a CPU")


def pytest_collection_finish():
    """Spare the collector the libraries and the tests themselves, which last for the whole run."""
    gc.freeze()
    gc.set_threshold(20_000)
