"""Train a small transformer with its weights split over every device (FSDP).

    python examples/sharded.py                   # on four fake CPU devices
    python examples/sharded.py --fake-devices 0  # on this machine's accelerators

For several hosts, run the same command on each, with its own --process-id:

    python examples/sharded.py --coordinator host0:1234 --processes 2 --process-id 0

The task is to continue sequences that count up in steps of 1, 2 or 3.
"""

import argparse
import functools

import jax
import numpy as np
import optax

import treemod as tm
from treemod.testing import fake_devices

TOKENS, LENGTH, WIDTH, BATCH = 32, 8, 32, 32


class Block(tm.Module):
    def __post_init__(self):
        self.attention_norm = tm.nn.RMSNorm()
        self.attention = tm.nn.MultiHeadAttention(WIDTH, 4, causal=True, rotary=True)
        self.mlp_norm = tm.nn.RMSNorm()
        self.mlp = tm.nn.MLP([4 * WIDTH, WIDTH])
        self.dropout = tm.nn.Dropout(0.1)

    def __call__(self, x):
        x += self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


def batch_of(step, mesh):
    """Every process makes the same batch, and keeps the rows of its own devices."""
    rng = np.random.default_rng(step)
    starts, strides = rng.integers(TOKENS, size=(BATCH, 1)), rng.integers(1, 4, size=(BATCH, 1))
    tokens = ((starts + strides * np.arange(LENGTH + 1)) % TOKENS).astype(np.int32)
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    return jax.make_array_from_callback(tokens.shape, sharding, tokens.__getitem__)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train_step(model, opt, tokens):
    def loss(model):
        logits, model = model.apply(tokens[:, :-1])
        targets = jax.nn.one_hot(tokens[:, 1:], TOKENS)
        return optax.softmax_cross_entropy(logits, targets).mean(), model

    (value, model), grads = tm.value_and_grad(loss, has_aux=True)(model)
    model, opt = opt.update(grads, model)
    return model, opt, value


def train(steps):
    """The trained model, and the loss at each step."""
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    model = tm.nn.Sequential(tm.nn.Embed(TOKENS, WIDTH), Block(), tm.nn.Linear(TOKENS))
    # Sharded before `init`, so the weights are born split, and Adam's moments follow them.
    model = model.shard(mesh).init(0, jax.ShapeDtypeStruct((BATCH, LENGTH), np.int32))
    opt = tm.Optimizer(optax.adam(1e-2)).init(model)
    losses = []
    for step in range(steps):
        model, opt, loss = train_step(model, opt, batch_of(step, mesh))
        losses.append(float(loss))
    return model, losses


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--fake-devices", type=int, default=4, help="for each process; 0 for none")
    parser.add_argument("--coordinator", help="host:port of process 0")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    if args.coordinator:
        # By default the coordinator listens on every interface, which one machine has no need of.
        is_local = args.coordinator.startswith(("localhost:", "127."))
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator if is_local else None,
            cluster_detection_method="deactivate" if is_local else None,
        )
    if args.fake_devices:
        jax.config.update("jax_platforms", "cpu")
        fake_devices(args.fake_devices)

    model, losses = train(args.steps)
    if jax.process_index() == 0:
        weights = jax.tree.leaves(model.parameters())
        held = sum(weight.addressable_shards[0].data.nbytes for weight in weights)
        share = held / sum(weight.nbytes for weight in weights)
        print(f"{jax.device_count()} devices in {jax.process_count()} process(es)")
        print(f"each device holds {share:.0%} of the weights")
        print(f"loss {losses[0]:.6f} at the first step, {losses[-1]:.6f} at the last")
    return model


if __name__ == "__main__":
    main()
