"""Random models: `edges` and `unused` against nudging each layer and watching the others."""

import collections
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm

SHAPE = 3, 2
LAYERS = tm.nn.Linear, tm.nn.Dropout, tm.nn.BatchNorm
NATURAL, HELD, HELD_AND_NUDGED, NUDGED = range(4)


def call(child, a, b):
    if isinstance(child, tm.nn.Stack):
        return child(a, b).mean(0)
    return child(a) if isinstance(child, LAYERS) else child(a, b)


def scanned(child, a, b):
    """The child's output gets out only by way of the carry, and the next step."""
    step = lambda child, carry, x: (call(child, carry, x), jnp.sin(carry))  # noqa: E731
    return [tm.scan(child, a, jnp.stack([b, 0.5 * b]), call_method=step)[1].sum(0)]


def mapped(child, a, b):
    return [tm.vmap(child, call_method=call)(jnp.stack([a, 2 * a]), jnp.stack([b, 0.5 * b])).sum(0)]


def branched(child, a, b):
    def choose(flag):
        return jax.lax.cond(flag, lambda: (call(child, a, a), a), lambda: (b, jnp.cos(a)))

    return [each.sum(0) for each in jax.lax.map(choose, jnp.array([True, False]))]


def looped(child, a, b):
    def step(carry):
        count, a, b = carry
        return count + 1, a + jnp.sin(b), b + call(child, a, a)

    return jax.lax.while_loop(lambda carry: carry[0] < 3, step, (0, a, b))[1:]


@jax.jit
def jitted(child, a, b):
    return call(child, a, a), jnp.sin(b)


@jax.jit
def apart(a, b):
    return jnp.sin(a), jnp.cos(b)


WAYS = {
    "plain": lambda child, a, b: [call(child, a, b)],
    "scan": scanned,
    "vmap": mapped,
    "cond": branched,
    "while": looped,
    "jit": jitted,
}
KEEPS_UPDATES = "plain", "scan", "vmap"


class Net(tm.Module):
    """Each step of `program` makes new values from two earlier ones."""

    children: list
    program: tuple
    total: jax.Array = tm.LossLog.node(default=0.0)

    def __call__(self, x, y):
        values = [x, y]
        for way, child, first, second in self.program:
            a, b = values[-1 - first % len(values)], values[-1 - second % len(values)]
            if way == "log":
                self.total += jnp.sin(a).sum()
            elif way == "mix":
                values.append(jnp.sin(a) + 0.7 * b)
            elif way == "apart":
                values += apart(a, b)
            else:
                values += WAYS[way](self.children[child], a, b)
        return values[-1]


def random_net(rng, levels, may_log=True, may_average=True):
    children, program = [], []

    def add(way, child=None):
        program.append((way, child, rng.choice([0, 0, 1, 2]), rng.randrange(6)))

    for _ in range(rng.randint(2, 4) if levels == 2 else rng.randint(1, 2)):
        way = rng.choice(["plain", "plain", *WAYS])
        logs = may_log and way in KEEPS_UPDATES
        children.append(random_child(rng, levels, logs, may_average and logs and way != "vmap"))
        add(way, len(children) - 1)
        if rng.random() < 0.25:  # a shared layer
            add(rng.choice([way, "plain"]), len(children) - 1)
        while rng.random() < 0.5:
            add(rng.choice(["mix", "mix", "apart", *["log"] * may_log]))
    return Net(children, tuple(program))


def random_child(rng, levels, may_log, may_average):
    if levels and rng.random() < 0.45:
        net = random_net(rng, levels - 1, may_log, may_average)
        return rng.choice([net, tm.nn.Scan(net, 2), tm.nn.Stack(net, 2), tm.nn.Remat(net)])
    chance = rng.random()
    if chance < 0.2:
        return tm.nn.Dropout(0.0)  # it computes nothing
    return tm.nn.BatchNorm(2) if chance < 0.4 and may_average else tm.nn.Linear(2, features_in=2)


def by_nudging(model, x, y):
    """The edges and the unused modules, from real runs."""
    modules = {path: module for path, module in model.named_modules().items() if path}
    layers = [path for path, module in modules.items() if isinstance(module, LAYERS)]
    held, nudge = np.random.default_rng(0).normal(size=(2, *SHAPE)).astype("float32")
    seen = collections.defaultdict(list)

    @jax.jit
    def run(model, x, y, modes):
        def change(output, call):
            if call.path in layers:
                jax.debug.callback(lambda x: seen[call.path].append(x.tobytes()), output)
            mode, spread = modes[call.path], lambda x: jnp.broadcast_to(x, output.shape)
            output = jnp.where((mode == HELD) | (mode == HELD_AND_NUDGED), spread(held), output)
            return jnp.where(mode >= HELD_AND_NUDGED, output + spread(nudge), output)

        changed = lambda model, x, y: tm.intervene(model, dict.fromkeys(modules, change))(x, y)  # noqa: E731
        return model.apply(x, y, call_method=changed)

    def watch(modes, shift=0):
        seen.clear()
        output, after = run(model, x + shift, y - shift, dict.fromkeys(modules, NATURAL) | modes)
        ends = jax.tree.leaves((output, after.filter(tm.BatchStat), after.filter(tm.Log)))
        ends = [np.asarray(each).tobytes() for each in ends]
        jax.effects_barrier()
        return {path: sorted(seen[path]) for path in layers} | {"(output)": ends[0]}, ends

    # With every layer's output held, a nudge reaches only those that read it directly.
    holding = dict.fromkeys(layers, HELD)
    before = watch(holding)[0]
    afters = {path: watch(holding | {path: HELD_AND_NUDGED})[0] for path in layers}
    afters["(input)"] = watch(holding, nudge)[0]
    edges = {(a, b) for a, after in afters.items() for b in before if after[b] != before[b]}
    ends = watch({})[1]
    return edges, {path for path in modules if watch({path: NUDGED})[1] == ends}


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_edges_and_unused_agree_with_nudging(seed):
    model = random_net(random.Random(seed), levels=2).init(seed)
    x, y = np.random.default_rng(seed + 1).normal(size=(2, *SHAPE)).astype("float32")
    wiring = tm.flow(model, (x, y))
    edges, unused = by_nudging(model, x, y)
    assert wiring.edges == edges
    assert sorted(wiring.unused) == sorted(unused)
    assert str(wiring) and wiring.to_html()
