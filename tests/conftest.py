"""Tests run on four CPU devices, with strict rank promotion and warnings as errors.

With `JAX_PLATFORMS=cuda` the GPU is the default device, and meshes are made of those four.
"""

import atexit
import functools
import gc
import os
import shutil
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

# Many tests compile the same program, so the workers share one cache, and so do CI's runs. JAX
# takes no lock: a worker that reads a half-written entry fails its checksum and compiles instead.
if "TREEMOD_TEST_CACHE" not in os.environ:
    os.environ["TREEMOD_TEST_CACHE"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["TREEMOD_TEST_CACHE"], ignore_errors=True)
CACHE = os.path.join(os.environ["TREEMOD_TEST_CACHE"], jax.__version__)
jax.config.update("jax_compilation_cache_dir", CACHE)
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


# These files start a run, and the others follow by name.
FIRST = [
    # They clear JAX's caches, which costs least while those are empty.
    *["test_initializers.py", "nn/test_cudnn.py", "run/test_dropped.py", "run/test_state.py"],
    "test_metrics.py",
    # They are long, and would leave a worker idle if they came last.
    *["train/test_every_optimizer.py", "summary/test_jupyterlab.py", "test_differential.py"],
    *["tools/wiring/test_nudging.py", "test_docs.py"],
]


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would order files by their number of tests
    config.addinivalue_line("filterwarnings", "ignore:Error reading persistent compilation cache")


def pytest_runtest_setup(item):
    if ON_GPU and (mark := item.get_closest_marker("cpu_only")):
        pytest.skip(mark.args[0] if mark.args else "expects the default device to be a CPU")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # the libraries and the tests themselves last for the whole run
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    def rank(item):
        file = item.nodeid.partition("::")[0].removeprefix("tests/")
        return FIRST.index(file) if file in FIRST else len(FIRST)

    items.sort(key=rank)


@pytest.fixture(scope="module", autouse=True)
def freeze_survivors():
    """Hide what outlives a file, mostly JAX's caches, from the collector's later passes."""
    yield
    gc.collect()
    gc.freeze()
