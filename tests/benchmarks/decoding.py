"""What one token costs with a key-value cache."""

import jax
import jax.numpy as jnp

import treemod as tm
from tests.benchmarks.dispatch import stepper
from tests.benchmarks.measure import race

WIDTH, HEADS, DEPTH, BATCH, LENGTH = 256, 4, 12, 4, 1024


def decode(weights, caches, x):
    y, model = weights.merge(caches).apply(x)
    return model.caches(), y


def scan_against_list():
    layer = tm.nn.MultiHeadAttention(WIDTH, HEADS, causal=True, rotary=True, features_in=WIDTH)
    scan = tm.nn.Scan(layer, DEPTH).init(0)
    x, contenders, outputs = jnp.ones((BATCH, 1, WIDTH)), {}, []
    for name, model in {"list": tm.nn.Sequential(*scan).init(0), "treemod": scan}.items():
        model = model.at[tm.nn.MultiHeadAttention].apply(lambda a: a.with_cache(BATCH, LENGTH))
        weights, caches = model.parameters(), model.caches()
        size = caches.tabulate().total_bytes
        step = jax.jit(decode, donate_argnums=1).lower(weights, caches, x).compile()
        caches, y = step(weights, caches, x)
        outputs.append(y)
        contenders[name] = stepper(lambda c, f=step, w=weights: f(w, c, x), caches)
        print(name, step.memory_analysis().temp_size_in_bytes / size)
    assert jnp.allclose(*outputs, atol=1e-4), "the two steps should compute the same"
    print(race(contenders, rounds=30))
