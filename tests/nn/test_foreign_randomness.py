"""What a `Foreign` may draw in eval mode, and what each row and shard draws."""

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.foreign_nets import KEY, NnxModule, assert_close, needs_nnx, nnx
from treemod.nn import Foreign

ROWS = np.ones((4, 32), np.float32)


# Each module calls `f(draw, x, testing)`, where `draw()` gives a key. Foreign knows no `testing`.


def in_linen(f, stream="dropout"):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, testing=False):
            return f(lambda: self.make_rng(stream), x, testing)

    return Net()


def in_nnx(f, stream="default"):
    class Net(NnxModule):
        def __init__(self):
            self.rngs = nnx.Rngs(**{stream: 0})

        @nnx.jit(static_argnums=2)  # which gives back a new array for the key too
        def run(self, x, testing):
            return f(self.rngs[stream], x, testing)

        def __call__(self, x, testing=False):
            return self.run(x, testing)

    return Net()


def in_equinox(f):
    class Net(eqx.Module):
        def __call__(self, x, testing=False, *, key):
            return f(lambda: key, x, testing)

    return Net()


def in_haiku(f):
    return hk.transform(lambda x, testing=False: f(hk.next_rng_key, x, testing))


NNX = pytest.param(in_nnx, marks=needs_nnx)
each_library = pytest.mark.parametrize("library", [in_linen, NNX, in_equinox, in_haiku])


def drop(draw, x, testing):
    key = draw()  # a key that is drawn and not used is no dropout
    return x if testing else hk.dropout(key, 0.5, x)


def sample(draw, x, testing):
    return jax.nn.leaky_relu(x + jax.random.normal(draw(), x.shape))


def ready(net):
    return Foreign(net).init(0, ROWS)


def distinct(rows):
    return len(np.unique(np.asarray(rows), axis=0))


class Parent(tm.Module):
    net: Foreign

    def __call__(self, x):
        return self.net(x, testing=not self.net.training or self.net.frozen)


@each_library
def test_dropping_out_in_eval_is_refused_until_the_flag_is_passed(library):
    model = Parent(ready(library(drop))).init(0)
    for resting in (model.eval(), model.freeze("net")):
        with pytest.raises(RuntimeError, match=r"still drops out.*testing=not self\.net\.training"):
            resting.net.apply(ROWS)
        assert_close(resting(ROWS), ROWS)


NOISE = {
    "mask": lambda key, x: hk.dropout(key, 0.5, x),
    "gaussian": lambda key, x: x * (1 + jax.random.normal(key, x.shape)),
    "integers": lambda key, x: x * jax.random.randint(key, x.shape, 0, 2),
}


@pytest.mark.parametrize("library", [NNX, in_equinox, in_haiku])
@pytest.mark.parametrize("name", NOISE)
def test_a_key_with_no_name_is_refused_whatever_it_draws(library, name):
    model = ready(library(lambda draw, x, _: NOISE[name](draw(), x))).eval()
    with pytest.raises(RuntimeError, match=r"could be for dropout.*takes `is_training`"):
        model.apply(ROWS)


def test_a_flag_that_does_not_tell_the_mode_allows_no_draw():
    class LeftAtNone(eqx.Module):
        drop: eqx.nn.Dropout

        def __call__(self, x, *, key, inference=None):
            return x if inference else hk.dropout(key, 0.5, x)

    def positional(x, is_training=True, /):
        return hk.dropout(hk.next_rng_key(), 0.5, x) if is_training else x

    def for_statistics(x, use_running_average):
        return hk.dropout(hk.next_rng_key(), 0.5, x)

    for net in (LeftAtNone(eqx.nn.Dropout()), *map(hk.transform, (positional, for_statistics))):
        with pytest.raises(RuntimeError, match="could be for dropout"):
            ready(net).eval().apply(ROWS)


def test_a_module_that_is_told_its_mode_may_draw_from_it():
    def net(x, is_training):
        return x * jax.random.bernoulli(hk.next_rng_key(), 0.5 if is_training else 1.0, x.shape)

    assert_close(ready(hk.transform(net)).eval().apply(ROWS)[0], ROWS)


@needs_nnx
def test_an_nnx_dropout_that_is_told_to_go_on_is_refused():
    class Net(nnx.Module):
        def __call__(self, x, rngs):
            return nnx.Dropout(0.5)(x, rngs=rngs)

    for net in (Net(), in_nnx(sample, "dropout"), nnx.bridge.to_linen(nnx.Dropout, 0.5)):
        with pytest.raises(RuntimeError, match="still drops out"):
            ready(net).eval().apply(ROWS)


@pytest.mark.slow
def test_dropout_that_linen_would_draw_from_params_is_refused():
    class Net(linen.Module):
        def __call__(self, x):
            return x + jax.random.normal(self.make_rng()) + self.rest(x)

        def rest(self, x):
            return drop(lambda: self.make_rng("dropout"), x, False)

    lifted = linen.vmap(type(in_linen(drop)), split_rngs={"params": False})()
    for net in (Net(), lifted):
        with pytest.raises(RuntimeError, match="still drops out"):
            ready(net).eval().apply(ROWS)


def test_statistics_that_move_in_eval_are_refused_until_the_flag_is_passed():
    model = Parent(ready(in_linen(lambda _, x, testing: linen.BatchNorm()(x, testing)))).init(0)
    with pytest.raises(RuntimeError, match=r"still updates 'stats\.BatchNorm_0\.mean'"):
        model.net.freeze().apply(ROWS)
    assert_close(model.freeze()(ROWS), ROWS)


class EquinoxSampler(eqx.Module):
    def __call__(self, x, is_training, *, key):
        return sample(lambda: key, x, False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: in_linen(sample, "z"),
        pytest.param(lambda: in_nnx(sample, "noise"), marks=needs_nnx),
        EquinoxSampler,
        lambda: hk.transform(lambda x, is_training: sample(hk.next_rng_key, x, False)),
    ],
)
def test_other_noise_is_drawn_in_eval(make):
    first, model = ready(make()).eval().apply(ROWS)
    assert distinct([*first, *model.apply(ROWS)[0]]) == 8


@pytest.mark.parametrize("library", [in_linen, NNX])
def test_a_stream_of_another_name_may_make_a_mask_in_eval(library):
    assert np.unique(ready(library(drop, "mask")).eval().apply(ROWS)[0]).tolist() == [0, 2]


def test_so_may_a_key_that_the_caller_passes():
    assert_close(ready(in_equinox(drop)).eval()(ROWS, key=KEY), hk.dropout(KEY, 0.5, ROWS))


class Asks(linen.Module):
    stream: str

    @linen.compact
    def __call__(self, x):
        if not self.has_rng(self.stream):
            return x
        scale = self.param("scale", linen.initializers.ones, ())
        return x + scale * jax.random.normal(self.make_rng(self.stream), x.shape)


@pytest.mark.parametrize("stream", ["noise", "dropout"])
@pytest.mark.parametrize("cls", [Asks, pytest.param(linen.jit(Asks), marks=pytest.mark.slow)])
def test_has_rng_is_true_in_training_alone(cls, stream):
    net = linen.Sequential([cls(stream)])
    model = ready(net)
    variables = {"params": model.params}
    net.apply(variables, ROWS, rngs={"dropout": KEY})  # which leaves a trace in `linen.jit`
    assert_close(model.eval()(ROWS), ROWS)
    key = jax.random.fold_in(jax.random.split(model.key)[1], stream != "dropout")
    assert_close(model.apply(ROWS)[0], net.apply(variables, ROWS, rngs={stream: key}))


def by_shard(f, *args, specs=None, **options):
    """`f` with one row on each device. It gives a row, and what all the shards must agree on."""
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": specs or P("data"), "out_specs": (P("data"), P())}
    return jax.jit(jax.shard_map(f, mesh=mesh, **specs, **options))(*args)


MAPS = {
    "vmap": lambda f: jax.vmap(f, out_axes=(0, None))(ROWS),
    "shard_map": lambda f: by_shard(f, ROWS),
    "vmap of jit": lambda f: jax.vmap(jax.jit(f), out_axes=(0, None))(ROWS),
    "unchecked shard_map": lambda f: by_shard(f, ROWS, check_vma=False),
    "pmap": lambda f: jax.pmap(f, out_axes=(0, None), devices=jax.devices())(ROWS),
}


@each_library
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (n > 1)) for n, name in enumerate(MAPS)]
)
def test_each_row_and_shard_has_its_own_mask_and_the_keys_advance_as_one(library, name):
    model = ready(library(drop))
    y, after = MAPS[name](model.apply)
    assert distinct(y) == 4
    assert jax.tree.all(jax.tree.map(np.array_equal, *map(bits, (after, model.apply(ROWS)[1]))))


def bits(model):
    keys = model.state_dict().items()
    return {path: x if x.dtype == np.int32 else jax.random.key_data(x) for path, x in keys}


@pytest.mark.slow
def test_a_seed_gives_rows_one_mask_and_an_input_that_is_not_mapped_keeps_its_own():
    model = ready(in_haiku(drop))
    seeded = jax.vmap(lambda x: model.apply(x, rng=1)[0])(ROWS)
    assert_close(seeded, np.tile(model.apply(ROWS[0], rng=1)[0], (4, 1)))
    jacobian = jax.jacfwd(lambda x: model.apply(x)[0])(ROWS[0])
    assert_close(jacobian, np.diag(model.apply(ROWS[0])[0]))


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [(), (ROWS[0],)], ids=["no input", "split weights"])
def test_shards_that_no_input_tells_apart_need_a_seed(inputs):
    def net(x=1.0):
        w = hk.get_parameter("w", (1, 32), init=jnp.ones)
        return hk.dropout(hk.next_rng_key(), 0.5, x * w[0])[None]

    model = Foreign(hk.transform(net), {"~": {"w": ROWS[:1]}}).init(0)

    def run(seed):
        def shard(w):
            return model.at["**.w"].set(w).apply(*inputs, rng=seed())[0], ()

        return by_shard(shard, ROWS)[0]

    with pytest.raises(RuntimeError, match=r"do not show which shards.*rng=jax\.random\.fold_in"):
        run(lambda: None)
    assert distinct(run(lambda: jax.random.fold_in(KEY, jax.lax.axis_index("data")))) == 4
    assert distinct(run(lambda: KEY)) == 1
