"""Short recipes for training and serving. Each is one function, which checks its own result.

They use the two small language models below. The last two need `pip install diffrax flatbuffers`.
"""

import jax
import jax.numpy as jnp
import optax
from jax import export

import treemod as tm


class Language(tm.Module):
    """Predicts the next token from one token. `attend` ties its head to its embedding."""

    def __init__(self):
        self.embed = tm.nn.Embed(10, 4)
        self.body = tm.nn.Linear(4)

    def __call__(self, ids):
        return self.embed.attend(jnp.tanh(self.body(self.embed(ids))))


class Decoder(tm.Module):
    """Causal attention over tokens, of which 0 is padding."""

    def __init__(self):
        self.embed = tm.nn.Embed(10, 8)
        self.layers = tm.nn.Scan(tm.nn.MultiHeadAttention(8, 2, causal=True, rotary=True), 3)

    def __call__(self, ids):
        return self.embed.attend(self.layers(self.embed(ids), mask=(ids > 0)[:, None, None, :]))


def loss(model, ids):
    logits, model = model.apply(ids[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean(), model


gradients = jax.jit(tm.grad(loss, has_aux=True))


@jax.jit
def step(model, opt, ids):
    grads, model = gradients(model, ids)
    return opt.update(grads, model)


def close(a, b):
    return jax.tree.all(jax.tree.map(lambda a, b: jnp.allclose(a, b, atol=1e-5), a, b))


def start():
    """A model, and a batch of eight sequences."""
    ids = jax.random.randint(jax.random.key(0), (8, 5), 0, 10)
    return Language().init(0, ids), ids


def accumulate_gradients():
    """Take one step on a batch that is too large to run at once, in two ways.

    Both weigh the parts equally. If padding gives them different numbers of tokens, sum each
    part's loss, and divide by the tokens of the whole batch. `BatchNorm` normalizes each part
    alone, so with it the result is not that of one large batch.
    """
    model, ids = start()
    parts = ids.reshape(4, 2, 5)
    opt = tm.Optimizer(optax.sgd(0.1)).init(model)
    at_once, _ = step(model, opt, ids)

    # Scan over the parts. The model is in the carry, so that each part gets its own dropout
    # masks and updates the running statistics.
    @jax.jit
    def accumulating_step(model, opt, parts):
        def add(carry, ids):
            total, model = carry
            grads, model = gradients(model, ids)
            return (jax.tree.map(jnp.add, total, grads), model), None

        zeros = model.trainable_parameters().map(jnp.zeros_like)
        (total, model), _ = jax.lax.scan(add, (zeros, model), parts)
        return opt.update(total.map(lambda grad: grad / len(parts)), model)

    assert close(accumulating_step(model, opt, parts)[0], at_once)

    # Or keep the usual step, and let Optax update the weights on every fourth call.
    opt = tm.Optimizer(optax.MultiSteps(optax.sgd(0.1), 4)).init(model)
    for part in parts:
        model, opt = step(model, opt, part)
    assert close(model, at_once)


def clip_gradients():
    """Put the clip ahead of the optimizer.

    The norm covers the trainable weights, and counts a tied one once. `tm.LossScale` unscales the
    gradients first, so the same limit holds in float16.
    """
    model, ids = start()
    tx = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0))
    clipped, _ = step(model, tm.Optimizer(tx).init(model), ids)

    grads, _ = gradients(model, ids)
    assert optax.tree.norm(grads) > 0.1  # the figure to log
    moved = jax.tree.map(jnp.subtract, clipped, model)
    assert jnp.isclose(optax.tree.norm(moved), 0.01, rtol=1e-3)


def group_the_weights():
    """Give one group of weights its own learning rate, or its own weight decay.

    A selector gives the paths of a group. Unlike a test on strings, a misspelt glob raises. For a
    rate of zero, freeze the group. The layers of a `Scan` share one path and so one label, unless
    the optimizer has `unstack=True`.
    """
    model, ids = start()
    grads, _ = gradients(model, ids)
    slow = set(model.parameters("embed").state_dict())

    def labels(params):
        return {path: "slow" if path in slow else "fast" for path in params}

    tx = optax.partition({"slow": optax.sgd(0.01), "fast": optax.sgd(0.1)}, labels)
    grouped, _ = step(model, tm.Optimizer(tx).init(model), ids)
    assert close(grouped.embed.embedding, model.embed.embedding - 0.01 * grads.embed.embedding)
    assert close(grouped.body.kernel, model.body.kernel - 0.1 * grads.body.kernel)

    # A mask is made in the same way. With zero gradients, only the decay moves a weight.
    kernels = set(model.parameters("**.kernel").state_dict())
    tx = optax.adamw(0.1, weight_decay=0.5, mask=lambda params: {p: p in kernels for p in params})
    decayed, _ = tm.Optimizer(tx).init(model).update(grads.map(jnp.zeros_like), model)
    assert close(decayed.body.kernel, 0.95 * model.body.kernel)
    assert close(decayed.embed, model.embed)


def grow_a_vocabulary():
    """Add two tokens to a model in training, and keep the optimizer's state.

    Grow a model before you `shard` it. If `tm.nn.Tied` joins two `Embed`s, select both with
    `at[tm.nn.Embed]`. For a separate `Linear` head, pad the last axis of its arrays, and replace
    `features_out`.
    """
    model, ids = start()
    model, opt = step(model, tm.Optimizer(optax.adam(0.1)).init(model), ids)

    def add_rows(table):
        # With the mean of the old rows, a new token's logit is never above all the old tokens'.
        return jnp.pad(table, ((0, 2), (0, 0)), mode="mean")

    # `map` resizes the table, and `replace` tells the layer its new size.
    grown = model.at["embed"].apply(lambda embed: embed.map(add_rows).replace(num_embeddings=12))
    assert grown(ids).shape == (8, 5, 12)
    assert close(grown(ids)[..., :10], model(ids))

    # The optimizer's state has the old shape, so `opt.update` would refuse the model. `opt.init`
    # alone would forget every weight's moments, and the step count of any schedule.
    grown_opt = opt.init(grown).merge(opt.map(add_rows, "**.embed.embedding"))

    grads, _ = gradients(model, ids)  # for the same gradients, it takes the same step
    expected, _ = opt.update(grads, model)
    after, _ = grown_opt.update(grads.map(add_rows, "embed"), grown)
    assert close(after.embed.embedding[:10], expected.embed.embedding)
    assert close(after.body, expected.body)


def take_a_gradient_for_each_example():
    """Map `tm.grad` over the batch, as differential privacy needs.

    One model comes out, whose keys have advanced once. Dropout gives each example its own mask.
    """
    model, ids = start()
    noisy = tm.nn.Sequential(model, tm.nn.Dropout(0.5)).init(0)
    each = jax.vmap(tm.grad(loss, has_aux=True), in_axes=(None, 0), out_axes=(0, None))
    grads, advanced = jax.jit(each)(noisy, jnp.stack([ids[:1], ids[:1]]))
    assert not close(*grads[0].body.kernel)  # the same example, with two masks

    opt = tm.Optimizer(optax.contrib.dpsgd(0.1, 1.0, 0.0, jax.random.key(0))).init(noisy)
    private, opt = opt.update(grads, advanced)
    assert private[1].key != noisy[1].key


def take_an_inner_step():
    """Differentiate through a step of training, as MAML does."""
    model, ids = start()

    def meta_loss(model, support, query):
        # Choose the inner weights with a filter. `freeze` would stop the outer gradient too.
        fast = model.parameters("body")
        grads, _ = tm.grad(lambda fast: loss(model.merge(fast), support), has_aux=True)(fast)
        fast = jax.tree.map(lambda w, g: w - 0.1 * g, fast, grads)
        value, adapted = loss(model.merge(fast), query)
        # Return the new state but not the new weights, or the inner step would be kept.
        return value, model.merge(adapted.states())

    grads, after = jax.jit(tm.grad(meta_loss, has_aux=True))(model, ids[:4], ids[4:])
    assert grads.embed.embedding.any()
    assert close(after, model)


def train_an_ensemble():
    """Map `init` and the step, for members that each have their own optimizer.

    For an ensemble that is one model with one optimizer, use `tm.nn.Stack`.
    """
    _, ids = start()
    create = jax.vmap(lambda key: Language().init(key, ids))
    keys = jax.random.split(jax.random.key(0), 5)
    ensemble = create(keys)
    opt = tm.Optimizer(optax.sgd(0.1))
    trained, _ = jax.vmap(step, in_axes=(0, 0, None))(ensemble, jax.vmap(opt.init)(ensemble), ids)

    third = ensemble.map(lambda leaf: leaf[2])
    assert close(trained.map(lambda leaf: leaf[2]), step(third, opt.init(third), ids)[0])

    # `vmap` cannot return a meta model, so get the shapes to pass to `tm.load` like this.
    assert jax.eval_shape(create, keys).body.kernel.shape == (5, 4, 4)


def decode_with_a_relative_bias():
    """Build a bias such as ALiBi or T5's for the call's queries and all the keys of the cache."""
    attention = tm.nn.MultiHeadAttention(8, 2, causal=True, features_in=8).init(0)
    x = jax.random.normal(jax.random.key(0), (1, 4, 8))

    def alibi(queries, keys):
        return jnp.array([0.5, 0.25])[None, :, None, None] * (keys - queries[:, None])

    @jax.jit
    def add(layer, chunk, is_token):
        queries = layer.cache_index + jnp.arange(chunk.shape[1])
        return layer.apply(chunk, mask=is_token[:, None, None], bias=alibi(queries, jnp.arange(16)))

    _, layer = add(attention.with_cache(1, 16), x[:, :3], jnp.array([[False, True, True]]))
    y, layer = add(layer, x[:, 3:], jnp.array([[True]]))

    unpadded = jax.jit(attention)(x[:, 1:], bias=alibi(jnp.arange(3), jnp.arange(3)))
    assert close(y, unpadded[:, -1:])


def export_a_decoder():
    """Turn a model into bytes that run without treemod or your classes.

    The batch, the length and the size of the cache are all symbolic. The caches pass as a
    `state_dict()`, since the bytes can describe only plain containers. Weights that a function
    closes over become part of the program. For a large model, make `model.state_dict()` an
    argument too, and `merge` it into a meta model.
    """
    prompts = jnp.array([[5, 8, 2], [0, 0, 7]])
    model = Decoder().init(0, prompts)

    def with_caches(batch, length):
        return model.at[tm.nn.MultiHeadAttention].apply(lambda a: a.with_cache(batch, length))

    def prefill(ids):
        batch, length = ids.shape
        logits, after = with_caches(batch, length + 64).apply(ids)
        return logits[:, -1], after.caches().state_dict()

    def decode(ids, caches):
        _, batch, room, _, _ = caches["layers.block.cached_key"].shape
        logits, after = with_caches(batch, room).merge(caches).apply(ids)
        return logits[:, -1], after.caches().state_dict()

    batch, length, room = export.symbolic_shape("batch, length, room")
    any_ids = jax.ShapeDtypeStruct((batch, length), "int32")
    any_caches = jax.eval_shape(lambda: with_caches(batch, room).caches().state_dict())
    programs = [
        export.export(jax.jit(prefill))(any_ids).serialize(),
        export.export(jax.jit(decode))(any_ids, any_caches).serialize(),
    ]

    first, later = (export.deserialize(program).call for program in programs)
    logits, _ = later(jnp.array([[4], [9]]), first(prompts)[1])
    assert close(logits[1], jax.jit(model)(jnp.array([[7, 9]]))[0, -1])


def solve_a_neural_ode():
    """Give Diffrax a module, which it takes as it takes any pytree.

    Pass the vector field as `args`, or as `diffrax.ODETerm(self.field)` if its call takes
    `(t, y, args)`. `init` infers shapes through the solver, and frozen parts, `apply` and
    `tabulate` work as usual. Don't close over the field, as `lambda t, y, _: self.field(y)` and
    `ODETerm(self.method)` do, or `BacksolveAdjoint` raises JAX's `CustomVJPException`.

    A solver cannot bring state or logs out, so a field that updates them raises: use
    `model.eval("field")`. For batch statistics, or one dropout mask for the whole solve, call
    `field.copy().apply(y, rng=key)[0]` with a key from `args`. The running statistics then stand
    still.
    """
    import diffrax

    class NeuralODE(tm.Module):
        field: tm.Module

        def __call__(self, y):
            term = diffrax.ODETerm(lambda t, y, field: field(y))
            solved = diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.25, y, args=self.field)
            return solved.ys[-1]

    y = jnp.ones((3, 4))
    ode = NeuralODE(tm.nn.MLP([8, 4])).init(0, y)

    def by_hand(ode):
        return jax.lax.fori_loop(0, 4, lambda _, y: y + 0.25 * ode.field(y), y).mean()

    assert close(tm.grad(lambda ode: ode(y).mean())(ode), tm.grad(by_hand)(ode))


RECIPES = [
    accumulate_gradients,
    clip_gradients,
    group_the_weights,
    grow_a_vocabulary,
    take_a_gradient_for_each_example,
    take_an_inner_step,
    train_an_ensemble,
    decode_with_a_relative_bias,
    export_a_decoder,
    solve_a_neural_ode,
]

if __name__ == "__main__":
    for recipe in RECIPES:
        recipe()
        print(f"{recipe.__name__}: checked")
