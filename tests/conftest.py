"""Every test runs on four CPU devices, with strict rank promotion and warnings as errors."""

import gc
import os

import jax

from treemod.testing import fake_devices

pytest_plugins = ["treemod.testing", "tests.browser"]

# Tests spend their time compiling tiny programs, not running them.
jax.config.update("jax_disable_most_optimizations", True)
flags = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):  # later ones have only the slower code generator
    flags.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(flags))

fake_devices(4)
jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_collection_finish():
    """Spare the collector the libraries and the tests themselves, which last for the whole run."""
    gc.freeze()
    gc.set_threshold(20_000)
