"""Layers in plain JAX, over weights by path, to check the programs' gradients against."""

import jax.numpy as jnp
import numpy as np


def linear(weights, path, x):
    y = x @ weights[f"{path}.kernel"]
    return y + jnp.broadcast_to(weights[f"{path}.bias"], y.shape)


def mlp(weights, path, x, activation, depth):
    for i in range(depth - 1):
        x = activation(linear(weights, f"{path}layers.{i}", x))
    return linear(weights, f"{path}layers.{depth - 1}", x)


def weights_of(model):
    return dict(model.trainable_parameters().state_dict())


def assert_gradients(grads, expected, tolerance=1e-4):
    """The same paths, and each gradient within `tolerance` times the norm of the expected one."""
    grads = grads.state_dict()
    assert grads.keys() == expected.keys()
    for path, grad in grads.items():
        error = np.linalg.norm(np.subtract(grad, expected[path]))
        assert error <= tolerance * np.linalg.norm(expected[path]) + 1e-6, path
