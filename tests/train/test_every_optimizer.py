"""Every optimizer that Optax has takes the steps that it takes on a plain dict, or on a list."""

import functools
import inspect

import jax
import numpy as np
import optax
import pytest

import treemod as tm
from treemod import nn
from treemod.core.arrays import strongly_typed
from treemod.core.paths import leaves_by_path

X = np.linspace(-1, 2, 9, dtype="float32").reshape(3, 3)
START = {"kernel": X[:, :2] ** 2 - 0.3, "bias": X[0, :2]}
MOMENTUM = optax.sgd(0.1, momentum=0.9)

# For the arguments that have no default, by name. A new name is a KeyError.
ARGUMENTS = {
    "learning_rate": 0.1,
    **dict.fromkeys(["inner", "opt", "optimizer", "base_optimizer", "fast_optimizer"], MOMENTUM),
    "adv_optimizer": optax.sgd(0.05),
    **dict.fromkeys(["sync_period", "every_k_schedule", "max_consecutive_errors"], 2),
    **dict.fromkeys(["slow_step_size", "l2_norm_clip", "noise_multiplier"], 0.5),
    "mask": lambda params: {path: "kernel" in path for path in params},
    "freeze_mask": {"kernel": False, "bias": True},
    "should_transform_fn": lambda step: step != 1,
    "transforms": {"a": MOMENTUM, "b": optax.sgd(0.2)},
    "param_labels": lambda params: {path: "ab"["bias" in path] for path in params},
}
# Optax's names for what only makes a part of an optimizer, or makes none.
PARTS = ("scale_by_", "hutchinson_", "normalize", "differentially_", "schedule_free_eval_params")


def is_optimizer(home, name, f):
    """Whether it is among Optax's ready-made optimizers, or wraps one."""
    f = getattr(f, "func", f)
    if not (inspect.isfunction(f) or f is optax.MultiSteps) or name.startswith(PARTS):
        return False
    wraps = {"inner", "opt", "optimizer", "fast_optimizer", "transforms"}
    is_wrapper = not wraps.isdisjoint(inspect.signature(f).parameters)
    return home is optax.contrib or f.__module__ == optax.adam.__module__ or is_wrapper


def build(f):
    parameters = inspect.signature(f).parameters
    given = {name: ARGUMENTS[name] for name, p in parameters.items() if p.default is p.empty}
    if "learning_rate" in parameters and parameters["learning_rate"].default is None:
        given["learning_rate"] = 0.1
    return f(**given, **({"key": jax.random.key(0)} if "key" in parameters else {}))


OPTIMIZERS = {
    name: functools.partial(build, f)
    for home in (optax, optax.contrib)
    for name, f in vars(home).items()
    if is_optimizer(home, name, f)
} | {
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.sgd)(jax.numpy.float32(0.1), 0.9),
    "opaque_sam": lambda: optax.contrib.sam(MOMENTUM, optax.sgd(0.05), opaque_mode=True),
}


class Weights(tm.Module):
    kernel: jax.Array = tm.Parameter.node()
    bias: jax.Array = tm.Parameter.node()

    def __call__(self, x):
        return plain_loss({"kernel": self.kernel, "bias": self.bias}, x)


def loss(model, x=1.0):
    return model(x)


@jax.jit
def plain_loss(params, x=1.0):
    return ((params["kernel"] - x) ** 2).sum() + ((params["bias"] + x) ** 2).sum()


def arguments(name, loss, grad, weights):
    """The gradients and the extra arguments, in the same words for a model as for a dict."""
    if name == "dpsgd":
        return jax.vmap(grad(loss), (None, 0))(weights, X[0]), {}
    grads = grad(loss)(weights)
    if name in ("polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"):
        return grads, {"value": loss(weights)}
    if name == "lbfgs":
        return grads, {"value": loss(weights), "grad": grads, "value_fn": loss, "x": 1.0}
    extras = {"sophia": {"obj_fn": loss}, "opaque_sam": {"grad_fn": lambda w, _: grad(loss)(w)}}
    return grads, extras.get(name, {})


def test_the_search_finds_each_sort():
    assert {"adam", "nadamw", "lbfgs", "lookahead", "MultiSteps", "muon", "dog"} <= set(OPTIMIZERS)


@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_three_donated_steps(name):
    tx = OPTIMIZERS[name]()
    if name not in ("lbfgs", "sophia", "opaque_sam", "MultiSteps"):
        tx = tx._replace(update=jax.jit(tx.update))  # so that it is traced once for both sides

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model, opt, params, state):  # both at once, which compiles faster
        grads, extra = arguments(name, plain_loss, jax.grad, getattr(params, "fast", params))
        updates, state = tx.update(grads, state, params, **extra)
        grads, extra = arguments(name, loss, tm.grad, model)
        return *opt.update(grads, model, **extra), optax.apply_updates(params, updates), state

    model, params = Weights(**jax.device_put(START)).init(0), jax.device_put(START)
    params = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
    opt, state = tm.Optimizer(tx).init(model), tx.init(params)
    for _ in range(3):
        state = jax.tree.map(strongly_typed, state)
        model, opt, params, state = step(model, opt, params, state)
    assert step._cache_size() == 1
    if name == "lookahead":
        np.testing.assert_allclose(opt.state.slow["kernel"], params.slow["kernel"], rtol=1e-5)
        params = params.fast
    assert not np.array_equal(params["kernel"], START["kernel"])
    for path, weight in model.state_dict().items():
        np.testing.assert_allclose(weight, params[path], rtol=1e-5, equal_nan=False)


# These draw noise for each leaf in turn, so a stack gets a list's only if a layer has one weight.
RANDOM = ("noisy_sgd", "dpsgd", "sophia")


def loss_of_layers(layers, x=1.0):
    """Each layer has gradients of its own size."""
    return sum(
        (index + 1) ** 2 * ((weight - x) ** 2).sum()
        for index, layer in enumerate(layers)
        for weight in jax.tree.leaves(layer)
    )


@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_a_scan_and_a_stack_train_as_a_list_of_their_layers(name):
    layer = nn.Linear(3, features_in=3, use_bias=name not in RANDOM, bias_init=tm.initializers.ones)
    layers = [layer.init(seed) for seed in range(2)]
    models = [nn.Scan.from_list(layers), nn.Stack.from_list(layers), layers]

    def optimizer(model):
        if name != "selective_transform":
            return tm.Optimizer(OPTIMIZERS[name]()).init(model)
        biases = {path: "bias" in path for path in leaves_by_path(model)}
        return tm.Optimizer(optax.selective_transform(MOMENTUM, freeze_mask=biases)).init(model)

    def of_the_model(model, x=1.0):
        assert not isinstance(model, dict)
        return loss_of_layers(model, x)

    @jax.jit
    def step(model, opt):
        """Gives bare leaves: paths would tell the program of a Scan from that of a Stack."""
        grads, extra = arguments(name, of_the_model, tm.grad, model)
        return jax.tree.structure((model, opt)).flatten_up_to(opt.update(grads, model, **extra))

    def trained(model):
        opt = optimizer(model)
        for _ in range(3):
            model, opt = jax.tree.structure((model, opt)).unflatten(step(model, opt))
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(list(model))])

    start = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(layers)])
    *stacked, listed = (trained(model) - start for model in models)
    assert listed.any()
    np.testing.assert_allclose(stacked, [listed] * 2, atol=1e-3 * abs(listed).max() + 2e-7)
    assert np.isfinite(listed).all()
