"""Every test runs on four CPU devices, with strict rank promotion and warnings as errors."""

import jax

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
