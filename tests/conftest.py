"""Every test runs on four CPU devices, with strict rank promotion and warnings as errors."""

import jax

from treemod.testing import fake_devices

pytest_plugins = ["treemod.testing"]

fake_devices(4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tests spend their time compiling tiny programs, not running them.
jax.config.update("jax_disable_most_optimizations", True)
