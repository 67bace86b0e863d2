"""Runs that the second release stored midway, and how each of them goes on.

The recorded pickles name `ByName`, `Rotation`, `Scored`, `Growing`, `LinenNet` and `haiku_net`, and
the keys of `TRANSFORMATIONS`, so those must stay here.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

import treemod as tm
from tests.release.cases import MOMENTUM, X
from treemod import nn

try:
    from flax import nnx
except ImportError:  # Flax has releases in which NNX does not import with the newest JAX
    nnx = None

# Each step has its own batch, so that an optimizer that has lost its state takes another step.
BATCHES = np.sin(np.arange(5 * X.size, dtype=np.float32) ** 2).reshape(5, *X.shape)
EARLIER, LATER = BATCHES[:3], BATCHES[3:]


@dataclasses.dataclass(frozen=True)
class Case:
    """A run. Its state is a dict of modules."""

    build: Callable  # makes a new state from a seed
    start: Callable  # takes a new state to the one that was stored
    go_on: Callable  # takes the stored state to the results that were recorded
    tolerance: float = 1e-5  # of those results
    # The paths beneath these may be float32 where the release had 16 bits.
    may_widen: tuple[str, ...] = ()
    # A checkpoint holds no settings, so `build` is given these to open one.
    options_to_load: dict = dataclasses.field(default_factory=dict)


def leaves(state):
    return {name: part.state_dict() for name, part in state.items()}


def one_rounding(dtype):
    return float(jnp.finfo(dtype).eps)


def conjugated(grads):
    return jax.tree.map(jnp.conj, grads)


TRANSFORMATIONS = {
    "adamw": optax.adamw(0.1, weight_decay=0.1),
    "clipped adamw": optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1)),
    "lamb": optax.lamb(0.1),
    "conjugating adam": optax.chain(
        optax.stateless(lambda grads, _: conjugated(grads)), optax.adam(0.1)
    ),
}


@dataclasses.dataclass(frozen=True)
class ByName:
    """A function of one of `TRANSFORMATIONS`. Pickle stores this, where it refuses the closure."""

    name: str
    function: str

    def __call__(self, *args):
        return getattr(TRANSFORMATIONS[self.name], self.function)(*args)


def named(name):
    return optax.GradientTransformation(ByName(name, "init"), ByName(name, "update"))


def loss(model, x):
    y, model = model.apply(x)
    error = y - jnp.broadcast_to(x[::-1], y.shape)
    return (error * error.conj()).real.mean(), model


@jax.jit
def step(state, x):
    grads, model = tm.grad(loss, has_aux=True)(state["model"], x)
    model, opt = state["opt"].update(grads, model)
    return {"model": model, "opt": opt}


def training(make_model, tx, options=None, *, step=step, later=LATER, **settings):
    """Three steps, and then the model's leaves after one more for each batch in `later`."""

    def build(seed, **overrides):
        model = make_model(seed)
        return {"model": model, "opt": tm.Optimizer(tx, **(options or {}) | overrides).init(model)}

    def go_on(state):
        return functools.reduce(step, later, state)["model"].state_dict()

    return Case(build, lambda state: functools.reduce(step, EARLIER, state), go_on, **settings)


def seeded(make_model):
    """A function from a seed to the initialized model."""
    return functools.cache(lambda seed: make_model().init(seed, X))


linear = seeded(lambda: nn.Linear(2))


def training_in_16_bits(dtype, **options):
    return training(
        lambda seed: linear(seed).to(dtype),
        named("adamw"),
        options,
        later=LATER[:1],
        tolerance=one_rounding(dtype),
        may_widen=("opt/",),
    )


@seeded
def stacks():
    return nn.Sequential(
        deep=nn.Scan(nn.Sequential(nn.Linear(2), jnp.tanh), 2), wide=nn.Stack(nn.Linear(2), 3)
    )


class Rotation(tm.Module):
    weight: jax.Array = tm.Parameter.node(init=False)

    def rng_init(self):
        self.weight = jax.random.normal(tm.next_key(), (2,), jnp.complex64)

    def __call__(self, x):
        return x * self.weight[None, None]


rotation = seeded(Rotation)


@jax.jit
def step_conjugating_by_hand(state, x):
    grads, model = tm.grad(loss, has_aux=True)(state["model"], x)
    model, opt = state["opt"].update(conjugated(grads), model)
    return {"model": model, "opt": opt}


def scaled_training():
    """Stored after a skipped step and two good ones. The next good one raises the scale."""

    def build(seed):
        model = linear(seed).setup_mixed_precision(True, "float16")
        scale = tm.LossScale(256.0, factor=4.0, period=3)
        return {"model": model, "opt": tm.Optimizer(MOMENTUM).init(model), "scale": scale}

    @jax.jit
    def scaled_step(state, x):
        (_, model), grads = state["scale"].value_and_grad(loss, has_aux=True)(state["model"], x)
        model, opt, scale = state["scale"].update(state["opt"], grads, model)
        return {"model": model, "opt": opt, "scale": scale}

    def start(state):
        return functools.reduce(scaled_step, [1e4 * EARLIER[0], *EARLIER[1:]], state)

    def go_on(state):
        state = functools.reduce(scaled_step, LATER, state)
        return leaves({name: state[name] for name in ("model", "scale")})

    return Case(build, start, go_on, one_rounding("float16"))


def averaging(dtype):
    """An average in `dtype` of a bfloat16 model."""

    def build(seed):
        return {"model": linear(seed).to("bfloat16"), "average": linear(seed).to(dtype).eval()}

    @jax.jit
    def follow(state, x):
        model = state["model"].replace(kernel=x[0, :2].astype("bfloat16"))
        return {"model": model, "average": tm.moving_average(state["average"], model, 0.75)}

    return Case(
        build,
        lambda state: functools.reduce(follow, EARLIER, state),
        lambda state: leaves(follow(state, LATER[0])),
        max(one_rounding(dtype), 1e-5),
        may_widen=("average/",),
    )


def decoding(wrap):
    """Stored one token after its prompts, which are padded on the left, the right, or not."""
    real = np.array([[0, 0, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1]], bool)
    apply = jax.jit(lambda model, x, mask=None: model.apply(x, mask=mask))

    def build(seed):
        model = wrap(nn.MultiHeadAttention(2, 1, causal=True, rotary=True)).init(seed, X)
        return {"model": model.at[nn.MultiHeadAttention].apply(lambda a: a.with_cache(3, 7))}

    def start(state):
        _, model = apply(state["model"], X, real[:, None, None])
        return {"model": apply(model, EARLIER[1][:, :1])[1]}

    def go_on(state):
        model, outputs = state["model"], []
        for x in LATER:
            y, model = apply(model, x[:, :1])
            outputs.append(y)
        return outputs

    return Case(build, start, go_on)


def spectral_norm():
    """Trained, and then called until its estimate of the singular vector has settled."""
    trained = training(seeded(lambda: nn.SpectralNorm(nn.Linear(2))), MOMENTUM)

    def start(state):
        state = trained.start(state)
        for _ in range(100):
            state["model"] = state["model"].apply(X)[1]
        return state

    @jax.jit
    def go_on(state):
        model = state["model"]
        return {"training": model.apply(X)[0], "eval": model.eval()(X)}

    return Case(trained.build, start, go_on)


class Scored(tm.Module):
    """Has a metric as a child."""

    def __init__(self):
        self.size = tm.metrics.Mean()

    def __call__(self, x):
        if self.applying:
            self.size = self.size.update(jnp.abs(x))
        return x


def counting():
    labels = np.array([[0, 1, 1, 0], [1, -100, 0, 0], [1, 1, 0, -100]], np.int32)

    def build(seed):
        model = Scored().init(seed)
        return {"mean": tm.metrics.Mean(), "accuracy": tm.metrics.Accuracy(), "model": model}

    @jax.jit
    def count(state, x):
        return {
            "mean": state["mean"].update(x, weights=jnp.abs(x)),
            "accuracy": state["accuracy"].update(x, labels, weights=labels >= 0),
            "model": state["model"].apply(x)[1],
        }

    def go_on(state):
        return [
            [metric.compute() for metric in (each["mean"], each["accuracy"], each["model"].size)]
            for each in (state, functools.reduce(count, LATER, state))
        ]

    return Case(build, lambda state: functools.reduce(count, EARLIER, state), go_on)


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return linen.Dense(2)(linen.Dropout(0.25, deterministic=not train)(x))


def haiku_net(x, is_training):
    x = hk.BatchNorm(True, True, 0.5)(x, is_training)
    return hk.Linear(2)(hk.dropout(hk.next_rng_key(), 0.25, x) if is_training else x)


def equinox_net(seed):
    # To this convolution, a batch is one example with three channels.
    layers = [eqx.nn.Dropout(0.25), eqx.nn.Conv(2, 3, 3, 1, key=jax.random.key(seed))]
    return eqx.nn.Sequential(layers)


def nnx_net(seed):
    rngs = nnx.Rngs(seed)
    norm = nnx.BatchNorm(2, momentum=0.5, rngs=rngs)
    return nnx.Sequential(norm, nnx.Dropout(0.25, rngs=rngs), nnx.Linear(2, 2, rngs=rngs))


def foreign(make_module):
    return training(lambda seed: nn.Foreign(make_module(seed)).init(seed, X), MOMENTUM)


CASES = {
    "bfloat16": training_in_16_bits("bfloat16"),
    "bfloat16_allowed": training_in_16_bits("bfloat16", allow_low_precision=True),
    "float16": training_in_16_bits("float16"),
    "float16_allowed": training_in_16_bits("float16", allow_low_precision=True),
    "stacks_adamw": training(stacks, named("clipped adamw")),
    "stacks_adamw_unstacked": training(stacks, named("clipped adamw"), {"unstack": True}),
    # The release took a stack for one weight by default.
    "stacks_lamb": training(stacks, named("lamb"), options_to_load={"unstack": False}),
    "stacks_lamb_whole": training(stacks, named("lamb"), {"unstack": False}),
    "stacks_lamb_unstacked": training(stacks, named("lamb"), {"unstack": True}),
    # By default the release conjugated, unless the transformation did.
    "complex": training(rotation, named("adamw"), options_to_load={"conjugate": True}),
    "complex_conjugated_in_tx": training(
        rotation, named("conjugating adam"), options_to_load={"conjugate": False}
    ),
    "complex_conjugated_in_update": training(rotation, named("adamw"), {"conjugate": True}),
    "complex_conjugated_by_hand": training(
        rotation, named("adamw"), {"conjugate": False}, step=step_conjugating_by_hand
    ),
    "loss_scale": scaled_training(),
    "average_in_bfloat16": averaging("bfloat16"),
    "average_in_float32": averaging("float32"),
    "padded_cache": decoding(nn.Sequential),
    "padded_cache_in_scan": decoding(lambda layer: nn.Scan(layer, 2)),
    "stack": training(
        seeded(
            lambda: nn.Stack(
                nn.Sequential(nn.BatchNorm(momentum=0.5), nn.Dropout(0.25), nn.Linear(2)),
                3,
                in_axes=0,
            )
        ),
        MOMENTUM,
    ),
    "weight_norm": training(seeded(lambda: nn.WeightNorm(nn.Linear(2))), MOMENTUM),
    "spectral_norm": spectral_norm(),
    "parametrized": training(
        seeded(lambda: nn.Parametrized(nn.Linear(2), kernel=jnp.tanh)), MOMENTUM
    ),
    "metrics": counting(),
    "linen": foreign(lambda _: LinenNet()),
    "haiku": foreign(lambda _: hk.transform_with_state(haiku_net)),
    "equinox": foreign(equinox_net),
    "nnx": foreign(nnx_net),
}


class Growing(tm.Module):
    """Makes a weight and its children in its first call."""

    shift: jax.Array = tm.Parameter.node(init=False)
    children: Any = tm.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.shift = jnp.ones(x.shape[-1])
            self.children = {"norm": nn.BatchNorm(momentum=0.5), "dense": nn.Linear(x.shape[-1])}
        return self.children["dense"](self.children["norm"](x + self.shift[None, None]))


def unfinished():
    return nn.Sequential(
        declared=nn.Linear(2, features_in=2),
        norm=nn.BatchNorm(momentum=0.5),
        lazy=Growing(),
        head=nn.Linear(2),
    )


# Models that were frozen before `init`, or between its two parts. Only a pickle holds freezing.
FROZEN = {
    "frozen_by_class": lambda: unfinished().freeze(nn.BatchNorm),
    "frozen_by_glob": lambda: unfinished().freeze("**.bias", "lazy.children"),
    "frozen_by_kind": lambda: unfinished().freeze(tm.Parameter).unfreeze("**.kernel"),
    "frozen_whole": lambda: unfinished().freeze().unfreeze("head", "**.scale"),
    "frozen_around_an_init": lambda: (
        unfinished()
        .freeze(tm.not_("head"))
        .init(0)
        .unfreeze(tm.all_of(nn.Linear, tm.not_("**.bias")))
    ),
    "frozen_in_a_scan": lambda: (
        nn.Scan(unfinished(), 2).freeze(nn.Linear).unfreeze("**.bias").init(0)
    ),
}


def finish_init(model):
    """The leaves after `init`, the frozen paths, and the modules that are frozen whole."""
    model = model.init(1, X)
    trainable = model.trainable_parameters().state_dict()
    return {
        "leaves": model.state_dict(),
        "frozen": {
            path: np.bool_(path not in trainable) for path in model.parameters().state_dict()
        },
        "frozen whole": {
            path: np.bool_(part.frozen) for path, part in model.named_modules().items()
        },
    }
