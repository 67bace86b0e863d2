"""Let a plan choose what attention calls for cuDNN, which other dry runs leave out."""

import jax

# None, or a function like `jax.nn.dot_product_attention`. It is part of jit's cache key.
CUDNN_KERNEL = jax.make_user_context(None)
