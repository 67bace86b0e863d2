"""The training benchmark's models in Flax Linen."""

import functools

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

dense = functools.partial(nn.Dense, use_bias=False)


def transformer(x, words, width, heads, depth, dtype=None):
    mask = nn.make_causal_mask(x, dtype=bool)
    x = nn.Embed(words, width, dtype=dtype)(x)
    for _ in range(depth):
        x += nn.MultiHeadAttention(heads, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x), mask=mask)
        y = nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))
        x += nn.Dense(width, dtype=dtype)(nn.gelu(y))
    return nn.Dense(words, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x))


def rotate(x):
    length, _, depth = x.shape[-3:]
    angles = jnp.arange(length)[:, None, None] * 1e4 ** (-jnp.arange(0, depth, 2) / depth)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def llama(x, words, width, heads, kv_heads, hidden, depth):
    """Flax's attention layer has neither grouped heads nor rotary positions, so this uses JAX's."""
    x = nn.Embed(words, width)(x)
    for _ in range(depth):
        y, counts = nn.RMSNorm()(x), (heads, kv_heads, kv_heads)
        q, k, v = (nn.DenseGeneral((n, width // heads), use_bias=False)(y) for n in counts)
        y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x += dense(width)(y.reshape(x.shape))
        y = nn.RMSNorm()(x)
        x += dense(width)(nn.silu(dense(hidden)(y)) * dense(hidden)(y))
    return dense(words)(nn.RMSNorm()(x))


def cnn(x, widths, classes):
    for width in widths:
        x = nn.relu(nn.BatchNorm(use_running_average=False)(nn.Conv(width, (3, 3))(x)))
    return nn.Dense(classes)(x.mean((1, 2)))


def lstm(x, words, width):
    return nn.Dense(words)(nn.RNN(nn.OptimizedLSTMCell(width))(nn.Embed(words, width)(x)))


def resnet50(x, classes):
    def conv_norm(x, width, size, strides=1):
        x = nn.Conv(width, (size, size), strides, padding=size // 2, use_bias=False)(x)
        return nn.BatchNorm(use_running_average=False, momentum=0.9)(x)

    x = nn.max_pool(nn.relu(conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            width, strides = 64 * 2**stage, 2 if stage and not block else 1
            y = nn.relu(conv_norm(nn.relu(conv_norm(x, width, 1)), width, 3, strides))
            y = conv_norm(y, 4 * width, 1)
            x = nn.relu(y + (x if block else conv_norm(x, 4 * width, 1, strides)))
    return nn.Dense(classes)(x.mean((1, 2)))


def cross_entropy(logits, labels):
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def trainer(row, tx, x):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            dtype = {"dtype": jnp.bfloat16} if row.bfloat16 else {}
            return globals()[row.model](x, **row.sizes, **dtype)

    def init():
        variables = Model().init(jax.random.key(0), x)
        return variables, tx.init(variables["params"])

    def step(variables, opt, x, labels):
        def loss_of(params):
            logits, state = Model().apply(variables | {"params": params}, x, mutable="batch_stats")
            return cross_entropy(logits, labels), state

        params = variables["params"]
        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, opt = tx.update(grads, opt, params)
        return state | {"params": optax.apply_updates(params, updates)}, opt, loss

    return init, step
