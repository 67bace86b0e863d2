"""Which leaves a cast touches, and the casts that are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from treemod import nn

ZEROS = tm.Initializer(tm.initializers.zeros, (2,))


class Kinds(tm.Module):
    parameter: jax.Array = tm.Parameter.node()
    cache: jax.Array = tm.Cache.node()
    buffer: jax.Array = tm.Buffer.node()
    constant: jax.Array = tm.Constant.node()
    state: jax.Array = tm.State.node()
    model_state: jax.Array = tm.ModelState.node()
    log: jax.Array = tm.LossLog.node()
    no_kind: jax.Array = tm.node()


class Total(tm.Module):
    total: jax.Array = tm.State.node(0.0)

    def __call__(self):
        self.total += 1.0


class Weight(tm.Module):
    w: jax.Array = tm.Parameter.node()

    def __call__(self, x):
        return x * self.w


def narrow_paths(model):
    return [path for path, leaf in model.state_dict().items() if leaf.dtype != np.float32]


def counted(model):
    return jax.lax.fori_loop(0, 1000, lambda _, m: m.apply()[1], model).total


@pytest.mark.parametrize("make", [lambda: jnp.zeros(2), lambda: ZEROS], ids=["given", "drawn"])
def test_every_way_to_cast_narrows_only_parameters_caches_and_buffers(make, tmp_path):
    def build(**options):
        return Kinds(*(make() for _ in range(8)), **options)

    tm.save(build().init(0), tmp_path / "model.safetensors")
    for model in (
        build().init(0).to("bf16"),
        build().to("bf16").init(0),
        build(dtype="bf16").init(0),
        tm.safe_to([build().init(0)], dtype="float16")[0],
        tm.load(build(device="meta", dtype="bf16").init(0), tmp_path / "model.safetensors"),
    ):
        assert narrow_paths(model) == ["parameter", "cache", "buffer"]


def test_a_running_total_goes_on_after_a_cast():
    assert counted(Total().init(0).to("bf16")) == counted(Total(dtype="bf16").init(0)) == 1000


def test_state_that_is_stored_in_16_bits_loads_wide_and_a_cast_widens_it(tmp_path):
    old = Total().init(0).map(lambda x: (x + 256).astype("bfloat16"), tm.State)
    assert old.total.dtype == old.to("float16").total.dtype == jnp.bfloat16
    tm.save(old, tmp_path / "old.safetensors")
    assert counted(tm.load(Total(dtype="bf16").init(0), tmp_path / "old.safetensors")) == 1256
    assert counted(old.to("float32")) == 1256


@pytest.mark.parametrize("array", [np.float32, jnp.array], ids=["numpy", "jax"])
@pytest.mark.parametrize(
    ("dtype", "largest", "too_large"),
    [("float16", 65504, 65520), ("float8_e4m3fn", 448, -465), ("float8_e5m2", 57344, 61440)],
)
def test_a_cast_that_overflows_is_refused(array, dtype, largest, too_large):
    values = array([1.0, too_large])
    model = nn.Sequential(fine=Weight(jnp.ones(2)), large=Weight(values))
    for path, cast in (
        ("large.w", lambda: model.to(dtype)),
        ("large.w", lambda: model.init(0).to(dtype)),
        ("large.w", lambda: nn.Sequential(large=Weight(values), dtype=dtype)),
        ("w", lambda: jax.jit(lambda: Weight(values, dtype=dtype))()),
        ("batch.0", lambda: tm.safe_to({"batch": [values]}, dtype=dtype)),
    ):
        with pytest.raises(
            OverflowError, match=rf"'{path}' to {dtype}.*clip.-{largest}, {largest}"
        ):
            cast()
    clipped = model.map(lambda x: x.clip(-largest, largest)).to(dtype)
    assert clipped.large.w.tolist() == [1, np.sign(too_large) * largest]
    assert float(model.to("bfloat16").large.w[1]) == pytest.approx(too_large, rel=0.01)


def test_a_constant_may_hold_what_a_cast_could_not():
    class Mask(tm.Module):
        hidden: jax.Array = tm.Constant.node(-1e9)

    assert Mask().init(0).to("float16").hidden == -1e9


def test_what_was_not_finite_is_cast_if_it_stays_what_it_was():
    model = Weight(jnp.array([-np.inf, np.nan]))
    np.testing.assert_array_equal(model.to("float16").w, [-np.inf, np.nan])
    with pytest.raises(OverflowError, match="'w'"):
        model.to("float8_e4m3fn")  # it has no infinity


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_cast_is_checked_on_every_device_and_stays_split(kind):
    mesh = jax.make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    model = Weight(jnp.zeros((2048, 2)).at[-1].set(500)).init(0).shard(mesh)
    assert model.to("float16").w.sharding == model.w.sharding
    with pytest.raises(OverflowError, match="'w'"):
        model.to("float8_e4m3fn")


def test_a_traced_cast_is_not_checked():
    model, cast = Weight(jnp.array([1e5])).init(0), jax.jit(lambda model: model.to("float16"))
    assert "is_finite" not in str(cast.trace(model).jaxpr)
    assert cast(model).w.tolist() == [np.inf]


@pytest.mark.parametrize(
    "large",
    [
        1e5,
        jnp.array([1e5]),
        tm.Initializer(lambda _: np.float32([1e5])),
        tm.Initializer(tm.initializers.constant(1e5), (1,)),
        tm.Initializer(tm.initializers.normal(1e9), (1,)),
    ],
    ids=["number", "array", "function", "constant", "drawn"],
)
def test_init_refuses_a_value_that_its_dtype_cannot_hold(large):
    class Late(tm.Module):
        w: jax.Array = tm.Parameter.node(init=False)

        def __call__(self, x):
            if self.initializing():
                self.w = large
            return x

    for make in (lambda: Weight(large), Late):
        with pytest.raises(OverflowError, match=r"'part\.w' to float16"):
            nn.Sequential(part=make()).to("float16").init(0, np.ones(1))
