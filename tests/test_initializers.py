import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers as theirs

import treemod as tm
from tests.trees import assert_same
from treemod import initializers as ours
from treemod.init import sampling
from treemod.run import keys

pytestmark = pytest.mark.slow

SHAPE = (3, 3, 23, 29)  # more than one row of the sampler
CASES = [
    *[(name, ()) for name in ours.__all__ if name.endswith(("_normal", "_uniform"))],
    ("normal", (0.02,)),
    ("uniform", (0.3,)),
    ("constant", (0.1,)),
    ("orthogonal", (2.0,)),
    ("variance_scaling", (0.7, "fan_out", "normal")),
    ("variance_scaling", (0.7, "fan_geo_avg", "uniform", (1, 2), 3, 0)),
]


@pytest.fixture(scope="module", autouse=True)
def compiled_as_for_users():
    """Last bits depend on the optimizations that the other tests turn off for speed."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    yield
    jax.config.update("jax_disable_most_optimizations", before)
    jax.clear_caches()


@pytest.fixture(scope="module")
def key():
    return jax.random.key(7)


@pytest.mark.parametrize(("name", "args"), CASES)
def test_the_same_bits_as_jax(name, args, key):
    f = getattr(ours, name)(*args)
    assert_same(f(key, SHAPE, jnp.float32), getattr(theirs, name)(*args)(key, SHAPE, jnp.float32))
    assert pickle.loads(pickle.dumps(f)) == f == getattr(ours, name)(*args)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((521, 509), "float32"), (SHAPE, "bfloat16"), (SHAPE, "float16")],
)
def test_the_same_bits_over_several_blocks_and_in_other_dtypes(shape, dtype, key):
    assert_same(ours.he_normal()(key, shape, dtype), theirs.he_normal()(key, shape, dtype))


@pytest.mark.parametrize("name", ["he_normal", "normal"])
def test_the_same_bits_in_the_long_row_of_an_accelerator(name, key, monkeypatch):
    monkeypatch.setattr(sampling, "_is_on_cpu", lambda: False)
    assert_same(getattr(ours, name)()(key, SHAPE), getattr(theirs, name)()(key, SHAPE))


def test_the_same_bits_from_a_legacy_key_and_under_jit(key):
    expected = theirs.normal(0.02)(key, SHAPE)
    assert_same(ours.normal(0.02)(jax.random.PRNGKey(7), SHAPE), expected)
    assert_same(jax.jit(lambda key: ours.normal(0.02)(key, SHAPE))(key), expected)


def test_the_same_bits_with_the_older_counting_of_threefry(key):
    with jax.threefry_partitionable(False):
        assert_same(ours.uniform()(key, (5, 3)), theirs.uniform()(key, (5, 3)))


def test_zeros_and_ones(key):
    assert_same(ours.zeros(key, (2,), jnp.int32), jnp.zeros(2, jnp.int32))
    assert_same(ours.ones(key, (2,)), jnp.ones(2))


def test_init_gives_what_jaxs_initializer_gives():
    def build(module):
        conv_like = tm.Initializer(module.lecun_normal(), SHAPE)
        return type("Holder", (tm.Module,), {"w": tm.Parameter.node(conv_like)})().init(3).w

    assert_same(build(ours), build(theirs))


def test_new_shapes_compile_nothing(caplog):
    def build(width):
        return tm.nn.Linear(width).init(0, np.ones((1, width), np.float32))

    build(40)
    with jax.log_compiles():
        build(41)
        assert not [message for message in caplog.messages if message.startswith("Compiling")]
        theirs.ones(None, (41, 43, 2))
        assert [message for message in caplog.messages if message.startswith("Compiling")]


def test_fold_in_on_the_host_matches_jax():
    for high, low, data in np.random.default_rng(0).integers(0, 2**32, (20, 3)).tolist():
        expected = jax.random.fold_in(keys.key_of((high, low)), np.uint32(data))
        assert list(keys.fold_in((high, low), data)) == jax.random.key_data(expected).tolist()


def test_a_misspelt_mode_is_refused_at_once():
    with pytest.raises(ValueError, match="'fan_in'"):
        ours.variance_scaling(1.0, "fanin", "normal")
