"""Compare a layer with another implementation on the same weights, in a single compilation."""

import jax
import jax.numpy as jnp
import numpy as np


def data(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def randomized(layer, *inputs):
    """Initialized, with no zeros or ones in its weights to hide a mistake."""
    rng = np.random.default_rng(1)

    def fill(path, leaf):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return jax.random.key(0)
        low = 0.5 if path[-1].name == "var" else -0.6
        return jax.device_put(rng.uniform(low, low + 1.2, leaf.shape).astype(leaf.dtype))

    return jax.tree.map_with_path(fill, jax.eval_shape(lambda: layer.init(0, inputs)))


def assert_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False, strict=True)


def assert_matches(layer, reference, x, call=lambda layer, x: layer(x)):
    """`reference(weights by path, x)` gives the same outputs, and the same gradients of both."""
    layer = randomized(layer, x) if not layer.initialized else layer

    def with_gradients(f, weights, x):
        output, pull = jax.vjp(f, weights, x)
        return output, pull(jax.tree.map(lambda y: data(*y.shape, seed=2), output))

    @jax.jit
    def both(layer, x):
        weights = layer.parameters().state_dict()
        ours = with_gradients(lambda w, x: call(layer.merge(w), x), weights, x)
        with jax.numpy_rank_promotion("allow"):
            return ours, with_gradients(reference, weights, x)

    assert_close(*both(layer, x))


def assert_same_derivatives(f, reference, args, tolerance=2e-4):
    """The same tangents, and second derivatives forward over reverse and reverse over reverse."""
    moves = jax.tree.map(lambda a: data(*a.shape, seed=3).astype(a.dtype), args)

    def total(tree):
        return sum(jnp.sin(leaf).real.sum() for leaf in jax.tree.leaves(tree))

    def derivatives(f, args):
        gradient = jax.grad(lambda args: total(f(*args)))
        twice = jax.grad(lambda args: total(gradient(args)))
        return jax.jvp(f, args, moves), jax.jvp(gradient, (args,), (moves,)), twice(args)

    both = jax.jit(lambda args: (derivatives(f, args), derivatives(reference, args)))
    assert_close(*both(args), tolerance)


def flax(module):
    """A Flax module whose parameters have the layer's names, as a reference."""
    return lambda weights, x: module.apply({"params": weights}, x)
