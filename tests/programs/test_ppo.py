"""Recurrent PPO, all under `lax.scan`, learns to repeat a cue that it saw three steps before."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.programs import plain
from tests.trees import values
from treemod import nn

pytestmark = pytest.mark.slow

ENVS, WIDTH, EPISODE, HORIZON = 32, 8, 4, 8
UPDATES, EPOCHS, MINIBATCHES = 30, 2, 2
DISCOUNT, LAMBDA, CLIP = 0.99, 0.95, 0.2


class Env(NamedTuple):
    """Shows a cue at an episode's first step, and pays 1 if the last action is that cue."""

    cue: jax.Array
    time: jax.Array

    def observe(self):
        return jax.nn.one_hot(self.cue, 2) * (self.time == 0)[:, None]

    def step(self, action, key):
        done = self.time == EPISODE - 1
        reward = (done & (action == self.cue)).astype("float32")
        cue = jnp.where(done, jax.random.randint(key, self.cue.shape, 0, 2), self.cue)
        return Env(cue, (self.time + 1) % EPISODE), reward, done


class Rollout(NamedTuple):
    seen: jax.Array
    first: jax.Array
    action: jax.Array
    log_prob: jax.Array
    advantage: jax.Array
    target: jax.Array


class Agent(tm.Module):
    def __init__(self):
        self.gru, self.actor, self.critic = nn.GRU(WIDTH), nn.Linear(2), nn.Linear(1)
        self.keys = tm.KeySeq()

    def __call__(self, h, inputs):
        seen, first = inputs
        h, _ = self.gru(seen[:, None], jnp.where(first[:, None], 0, h), return_carry=True)
        return h, (self.actor(h), self.critic(h)[:, 0])

    def act(self, h, inputs):
        h, (logits, value) = self(h, inputs)
        action = jax.random.categorical(self.keys(), logits)
        return h, action, log_prob_of(action, logits), value

    def replay(self, h, inputs):
        return tm.scan(self, h, inputs)[1]


def log_prob_of(action, logits):
    return -optax.softmax_cross_entropy_with_integer_labels(logits, action)


def collect(agent, env, h, key):
    def interact(carry, key):
        agent, env, h, score = carry
        inputs = env.observe(), env.time == 0
        (h, action, log_prob, value), agent = agent.apply(h, inputs, call_method="act")
        env, reward, done = env.step(action, key)
        score = score.update(reward, weights=done)
        return (agent, env, h, score), ((*inputs, action, log_prob), (value, reward, done))

    def look_back(carry, inputs):
        (advantage, next_value), (value, reward, done) = carry, inputs
        advantage = reward - value + DISCOUNT * ~done * (next_value + LAMBDA * advantage)
        return (advantage, value), (advantage, advantage + value)

    carry, keys = (agent, env, h, tm.metrics.Mean()), jax.random.split(key, HORIZON)
    (agent, env, h, score), (acted, earned) = jax.lax.scan(interact, carry, keys)
    _, (_, last_value) = agent(h, (env.observe(), env.time == 0))
    _, estimates = jax.lax.scan(look_back, (jnp.zeros(ENVS), last_value), earned, reverse=True)
    return agent, env, h, score, Rollout(*acted, *estimates)


def objective(logits, value, rollout):
    """The clipped loss, and how far the policy has moved from the one that acted."""
    ratio = jnp.exp(log_prob_of(rollout.action, logits) - rollout.log_prob)
    clipped = jnp.clip(ratio, 1 - CLIP, 1 + CLIP)
    gain = jnp.minimum(ratio * rollout.advantage, clipped * rollout.advantage)
    return 0.5 * jnp.square(value - rollout.target).mean() - gain.mean(), abs(ratio - 1).max()


def loss(agent, h, rollout):
    outputs, agent = agent.apply(h, (rollout.seen, rollout.first), call_method="replay")
    value, moved = objective(*outputs, rollout)
    return value, (agent, moved)


def update(carry, key):
    agent, opt, env, start = carry
    env_key, order_key = jax.random.split(key)
    agent, env, h, score, rollout = collect(agent, env, start, env_key)

    def minibatch(carry, envs):
        agent, opt = carry
        part = jax.tree.map(lambda array: array[:, envs], rollout)
        grads, (agent, moved) = tm.grad(loss, has_aux=True)(agent, start[envs], part)
        return opt.update(grads, agent), moved

    def epoch(carry, key):
        order = jax.random.permutation(key, ENVS).reshape(MINIBATCHES, -1)
        return jax.lax.scan(minibatch, carry, order)

    (agent, opt), moved = jax.lax.scan(epoch, (agent, opt), jax.random.split(order_key, EPOCHS))
    report = {"score": score.compute(), "moved": moved, "rngs": agent.rngs()}
    return (agent, opt, env, h), report | {"start": start, "rollout": rollout}


@pytest.fixture(scope="module")
def run():
    """The agent before training, the optimizer after it, and a report of each update."""
    index, h = np.arange(ENVS, dtype="int32"), np.zeros((ENVS, WIDTH), "float32")
    env = Env(index % 2, index // 2 % EPISODE)
    agent = Agent().init(0, (h, (np.zeros((ENVS, 2), "float32"), env.time == 0)))
    opt = tm.Optimizer(optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2e-2))).init(agent)

    @jax.jit
    def train(carry):
        return jax.lax.scan(update, carry, jax.random.split(jax.random.key(0), UPDATES))

    (_, opt, _, _), reports = train((agent, opt, env, h))
    return agent, opt, reports


def test_the_agent_learns_to_remember(run):
    score = np.asarray(run[2]["score"])
    assert score[0] < 0.7 < 0.9 < score[-5:].mean()


def test_replay_gives_the_policy_that_acted_until_the_first_update(run):
    moved = np.asarray(run[2]["moved"]).reshape(UPDATES, -1)
    assert moved[:, 0].max() < 1e-5
    assert moved[0, 1:].min() > 1e-3


def test_the_key_and_the_optimizer_advance(run):
    _, opt, reports = run
    (keys,) = jax.tree.leaves(reports["rngs"])
    assert len(np.unique(values(keys), axis=0)) == UPDATES
    assert optax.tree.get(opt.state, "count") == UPDATES * EPOCHS * MINIBATCHES


def test_the_gradient_is_that_of_plain_jax(run):
    agent, _, reports = run
    h, rollout = jax.tree.map(lambda a: np.asarray(a)[1], (reports["start"], reports["rollout"]))

    def plain_loss(w):
        def cell(h, inputs):
            seen, first = inputs
            h = jnp.where(first[:, None], 0, h)
            r, z, n = jnp.split(plain.linear(w, "gru", seen), 3, -1)
            hr, hz, hn = jnp.split(h @ w["gru.recurrent_kernel"], 3, -1)
            n = jnp.tanh(n + jax.nn.sigmoid(r + hr) * (hn + w["gru.recurrent_bias"][None]))
            h = n + jax.nn.sigmoid(z + hz) * (h - n)
            return h, h

        _, hs = jax.lax.scan(cell, h, (rollout.seen, rollout.first))
        logits, value = plain.linear(w, "actor", hs), plain.linear(w, "critic", hs)[..., 0]
        return objective(logits, value, rollout)[0]

    grads, _ = jax.jit(tm.grad(loss, has_aux=True))(agent, h, rollout)
    plain.assert_gradients(grads, jax.jit(jax.grad(plain_loss))(plain.weights_of(agent)))
