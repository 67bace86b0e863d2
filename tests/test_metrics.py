import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import treemod as tm
from tests.core.zoo import Holder
from tests.trees import assert_same
from treemod.metrics import Accuracy, Mean

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(8, 4)).astype("f4")
LABELS = np.where(np.arange(8) % 3, LOGITS.argmax(-1), LOGITS.argmin(-1)).astype("i4")
RIGHT = LOGITS.argmax(-1) == LABELS
WEIGHTS = RANDOM.uniform(size=8).astype("f4")


def close(metric, expected):
    np.testing.assert_allclose(metric.compute(), expected, rtol=1e-6)


class Classifier(tm.Module):
    def __init__(self):
        self.accuracy = Accuracy()

    def __call__(self, logits, labels):
        if self.initializing():  # from here on, `init` keeps what is assigned
            self.norm = tm.nn.RMSNorm()
            self.size = Mean()
        if self.applying:
            self.accuracy = self.accuracy.update(self.norm(logits), labels)
            self.size = self.size.update(len(labels))
        return self.accuracy.compute()


def test_they_are_ready_and_empty():
    assert (tm.metrics.Mean, tm.metrics.Accuracy) == (Mean, Accuracy)
    assert Mean().initialized and np.isnan(Mean().compute())
    assert_same(Accuracy().init(0), Accuracy().states(tm.MetricState))
    assert np.isnan(Mean().update(1.0, weights=0).compute())
    close(Mean().update(np.zeros(0)).update(3), 3)


@pytest.mark.slow
def test_uneven_batches():
    mean, accuracy = Mean(), Accuracy()
    for part in (slice(5), slice(5, 8)):
        mean = mean.update(LOGITS[part], WEIGHTS[part, None])
        accuracy = accuracy.update(LOGITS[part], LABELS[part], WEIGHTS[part])
    close(mean, np.average(LOGITS.mean(1), weights=WEIGHTS))
    close(accuracy, np.average(RIGHT, weights=WEIGHTS))
    close(Mean().update(1.0, weights=3).update([5.0]), 2)
    close(Mean().update([1.0, 2.0], weights=2).update(6.5), 2.5)
    assert_same(mean.reset(), Mean())


def test_padding_may_hold_anything():
    mask = np.arange(8) < 5
    logits, labels = np.where(mask[:, None], LOGITS, np.nan), np.where(mask, LABELS, -100)
    close(Accuracy().update(logits, labels, mask), RIGHT[:5].mean())
    close(Mean().update(logits, mask[:, None]), LOGITS[:5].mean())
    gradient = jax.jit(jax.grad(lambda x: Mean().update(x, mask).compute()))(logits[:, 0])
    np.testing.assert_allclose(gradient, mask / 5)


def test_what_is_not_padding_shows():
    assert np.isnan(Mean().update([1.0, np.nan]).compute())
    assert Mean().update([1.0, np.inf]).update(1.0).compute() == np.inf
    # `argmax` picks a NaN, which would count as right here.
    logits = np.where(np.eye(4)[LABELS], np.nan, LOGITS)
    assert np.isnan(Accuracy().update(logits, LABELS).compute())


@pytest.mark.parametrize("label", [-100, 4])
def test_a_label_that_is_no_class(label):
    labels = np.where(np.arange(8) == 7, label, LABELS)
    with pytest.raises(ValueError, match=r"classes are 0 to 3.*weights=labels >= 0"):
        Accuracy().update(LOGITS, labels)
    assert np.isnan(jax.jit(Accuracy.update)(Accuracy(), LOGITS, labels).compute())


def test_narrow_types():
    close(Mean().update(jnp.full(1000, 1000, "float16"), jnp.full(1000, 100, "float16")), 1000)
    close(Mean().update(np.full(1001, 3, jnp.bfloat16)).update(np.int8(100), 99), 12903 / 1100)
    close(Accuracy().update(np.eye(300, dtype=jnp.bfloat16)[[7, 200]], np.uint8([7, 200])), 1)


@pytest.mark.parametrize("form", [np.array, np.uint64, list, lambda n: list(map(np.int64, n))])
def test_values_and_weights_beyond_32_bits(form):
    close(Mean().update(form([5 * 10**9, 10**9])), 3e9)
    close(Mean().update([1.0, 5.0], form([3 * 2**32, 2**32])), 2)
    close(Mean().update(-3 * 10**9, 2**32), -3e9)
    close(Accuracy().update(np.eye(2), [0, 0], form([3 * 2**32, 2**32])), 0.75)


def test_labels_and_logits_beyond_32_bits():
    labels = np.array([0, 2**32 + 1])
    with pytest.raises(ValueError, match="labels from 0 to 4294967297"):
        Accuracy().update(np.eye(2), labels)
    assert np.isnan(jax.jit(lambda x: Accuracy().update(x, labels))(np.eye(2)).compute())
    close(Accuracy().update(np.eye(2), labels, [1, 0]), 1)
    logits = np.array([[2**32 - 1, 2**32]])
    with pytest.raises(OverflowError, match=r"`logits == logits.max\(-1, keepdims=True\)`"):
        Accuracy().update(logits, [1])
    close(Accuracy().update(logits == logits.max(-1, keepdims=True), [1]), 1)


def test_a_long_run_in_a_scan():
    def run(mean):
        return jax.lax.scan(lambda mean, x: (mean.update(x), None), mean, values)[0]

    values = RANDOM.uniform(size=2**16).astype("f4")
    mean = jax.jit(run)(Mean().update(1.0, weights=2**25))  # float32 now has steps of 4
    assert float(mean.count) + float(mean.count_error) == 2**25 + 2**16
    close(mean, (2**25 + values.sum(dtype="f8")) / (2**25 + 2**16))


def test_one_trace_with_donation():
    traces = []

    def step(accuracy, labels):
        traces.append(1)
        return accuracy.update(LOGITS, labels)

    step = jax.jit(step, donate_argnums=0)
    accuracy = step(step(Accuracy(), LABELS), LOGITS.argmax(-1))
    close(accuracy, (RIGHT.sum() + 8) / 16)
    close(step(accuracy.reset(), LABELS), RIGHT.mean())
    assert len(traces) == 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_inputs(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(axis_type,) * 2)
    logits = jax.device_put(LOGITS, NamedSharding(mesh, jax.P("data", "model")))
    labels = jax.device_put(LABELS, NamedSharding(mesh, jax.P("data")))
    traces = []

    @jax.jit
    def step(accuracy, logits, labels):
        traces.append(1)
        return accuracy.update(logits, labels, WEIGHTS)

    accuracy = step(Accuracy().shard(mesh), logits, labels)
    accuracy = step(step(accuracy, logits, labels).reset(), logits, labels)
    assert len(traces) == 1
    close(accuracy, np.average(RIGHT, weights=WEIGHTS))
    close(Mean().update(logits), LOGITS.mean())
    combined = jax.shard_map(
        lambda logits: jax.lax.psum(Mean().update(logits), ("data", "model")),
        mesh=mesh,
        in_specs=jax.P("data", "model"),
        out_specs=jax.P(),
    )
    close(jax.jit(combined)(logits), LOGITS.mean())


def test_metrics_combine_by_adding_their_leaves():
    each = jax.vmap(Mean().update)(LOGITS)
    close(each, LOGITS.mean(1))
    close(jax.tree.map(jnp.sum, each), LOGITS.mean())


def test_as_a_child():
    model = Classifier().init(0, (LOGITS, LABELS))
    assert model.accuracy.count == model.size.count == 0
    assert "accuracy" in str(model.tabulate((LOGITS, LABELS)))
    assert "size" in str(Classifier().tabulate((LOGITS, LABELS)))
    step = jax.jit(lambda model: model.apply(LOGITS, LABELS))
    value, after = step(step(model.freeze().eval().to("bf16"))[1])
    assert (value, after.accuracy.count, after.size.compute()) == (RIGHT.mean(), 16, 8)
    assert after.accuracy.total.dtype == "float32"
    assert after.map(jnp.zeros_like, tm.MetricState).accuracy.count == 0
    with pytest.raises(ValueError, match="Accuracy at 'accuracy' needs logits"):
        model.apply(LOGITS, LABELS[:, None])


def test_in_a_lazy_block_under_scan_and_remat():
    class Block(tm.Module):
        def __init__(self):
            self.mean = Mean()

        def __call__(self, x):
            if self.initializing():
                self.double = tm.nn.Lambda(lambda x: 2 * x)
            self.mean = self.mean.update(x)
            return self.double(x)

    x = np.float32([1, 3])
    model = tm.nn.Scan(tm.nn.Remat(Block()), 3).init(0, x)
    _, model = jax.jit(lambda model: model.apply(x))(model)
    close(model.block.module.mean, [2, 4, 8])
    assert model.block.module.mean.count.tolist() == [2, 2, 2]


def test_a_subclass_needs_init_only_for_arrays_of_its_own():
    class Doubled(Mean):
        def compute(self):
            return 2 * super().compute()

    class Seeded(Mean):
        def rng_init(self):
            self.total = jnp.ones(())

    assert Doubled().update(3.0).compute() == 6
    assert not Seeded().initialized
    assert Seeded().init(0).total == 1


def test_a_model_can_be_initialized_again_after_donation():
    template = Holder(mean=Mean())
    step = jax.jit(lambda model: model.mean.update(2.0), donate_argnums=0)
    for seed in range(2):
        close(step(template.init(seed)), 2)


def test_an_update_that_a_parent_drops_is_refused():
    class Forgets(tm.Module):
        mean: Mean

        def __call__(self, x):
            self.mean.update(x)

    with pytest.raises(tm.MutabilityError, match=r"'mean.total'"):
        Forgets(Mean()).apply(1.0)


def test_moved_and_saved(tmp_path):
    mean, device = Mean().update(1.0, 2**25).update(3.0), jax.devices()[1]
    tm.save(mean, tmp_path / "mean.safetensors")
    assert_same(tm.load(Mean(), tmp_path / "mean.safetensors"), mean)
    assert_same(pickle.loads(pickle.dumps(mean)), mean)
    assert mean.to(device).reset().update(1.0).count.devices() == {device}
    shapes = Accuracy(device="meta").update(jax.ShapeDtypeStruct((8, 4), "f4"), LABELS).reset()
    assert shapes.count.shape == () and shapes.device == "meta"


@pytest.mark.parametrize(
    ("logits", "labels", "advice", "fixed"),
    [
        (LOGITS, LABELS[:, None], r"labels\[..., 0\]", lambda labels: labels[..., 0]),
        (LOGITS, np.eye(4)[LABELS], r"labels.argmax\(-1\)", lambda labels: labels.argmax(-1)),
        (LOGITS, LABELS * 1.0, r"labels.astype\(int\)", lambda labels: labels.astype(int)),
        (LOGITS, LABELS[:1], "one label for each example", lambda _: LABELS),
    ],
)
def test_labels_of_the_wrong_form(logits, labels, advice, fixed):
    with pytest.raises(ValueError, match=advice):
        Accuracy().update(logits, labels)
    close(Accuracy().update(logits, fixed(labels)), RIGHT.mean())


@pytest.mark.parametrize("shapes", [[(3,), (3,)], [(3, 1), (3,)], [(3, 1), (3, 1)]], ids=str)
def test_a_single_logit(shapes):
    logits, labels = np.reshape([2.0, -1, 3], shapes[0]), np.reshape([1, 0, 0], shapes[1])
    with pytest.raises(ValueError, match=r"Mean\(\).update\(\(logits.ravel\(\) > 0\) == labels.r"):
        Accuracy().update(logits, labels)
    close(Mean().update((logits.ravel() > 0) == labels.ravel()), 2 / 3)


@pytest.mark.parametrize(
    ("values", "weights", "message"),
    [
        ((4, 4), (4,), r"weights\[..., None\]"),
        ((4,), (4, 1), "one weight for each"),
        ((4, 1), (4, 4), "one weight for each"),
        ((), (4,), "one weight for each"),
    ],
)
def test_weights_of_the_wrong_shape(values, weights, message):
    with pytest.raises(ValueError, match=message):
        Mean().update(np.ones(values), np.ones(weights))


@pytest.mark.parametrize("values", [{"loss": 1.0}, None, "1", 1j], ids=repr)
def test_values_that_are_not_real_numbers(values):
    with pytest.raises(TypeError, match="one array of real numbers as `values`"):
        Mean().update(values)
