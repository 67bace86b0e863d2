"""Fake and mocked devices, and `assert_on_device`."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from treemod import nn
from treemod.testing import assert_on_device, fake_devices, mock_devices

X = np.ones((2, 4), np.float32)


class Pipeline(tm.Module):
    """Written for two GPUs."""

    hands_over: bool = True

    def __post_init__(self):
        self.first = nn.Linear(4, device="cuda:0")
        self.second = nn.Linear(4, device="cuda:1")

    def __call__(self, x):
        x = self.first(x)
        return self.second(tm.safe_to(x, "cuda:1") if self.hands_over else x)


def python(tmp_path, *args):
    env = {k: v for k, v in os.environ.items() if k not in ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES")}
    env["PYTHONPATH"] = str(Path(tm.__file__).parents[1])
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = subprocess.run(
        [sys.executable, *args], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_code_for_two_gpus_runs_and_its_values_can_be_read(mock_cuda):
    model = Pipeline().init(0, X)
    y = model(tm.safe_to(X, "gpu"))
    assert [model.first.device, y.device] == mock_cuda
    assert jax.devices("cpu")[0] not in mock_cuda
    np.testing.assert_allclose(y, X @ np.asarray(model.first.kernel) @ model.second.kernel, 1e-5)


@pytest.mark.parametrize("forgotten", [np.asarray, jnp.asarray, lambda x: tm.safe_to(x, "cpu")])
@pytest.mark.cpu_only
def test_an_input_that_was_not_moved_raises(mock_cuda, forgotten):
    model = nn.Sequential(lambda x: x * 2, Pipeline()).init(0, X)
    for call in (model, model.apply):
        with pytest.raises(
            ValueError, match=r"Linear at '1.first' is on cuda:0, .* input on cpu:0"
        ):
            call(forgotten(X))


def test_it_raises_under_grad_too(mock_cuda):
    with pytest.raises(ValueError, match=r"'first' is on cuda:0, .* input on cpu:0"):
        tm.grad(lambda model: model(X).sum())(Pipeline().init(0, X))


def test_mixing_two_gpus_raises(mock_cuda):
    with pytest.raises(ValueError, match=r"'second' is on cuda:1, .* input on cuda:0"):
        Pipeline(hands_over=False).init(0, X)(tm.safe_to(X, "cuda:0"))


@pytest.mark.cpu_only
def test_a_model_that_was_not_moved_raises(mock_cuda):
    layer = nn.Linear(4).init(0, X)
    assert layer(X).shape == (2, 4)
    with pytest.raises(ValueError, match=r"Linear is on cpu:0, .* input on cuda:1"):
        layer(tm.safe_to(X, "cuda:1"))


def test_scalars_keys_and_arrays_made_on_the_way_need_no_moving(mock_cuda):
    class Positions(tm.Module):
        gain: jax.Array = tm.Parameter.node()

        def __post_init__(self):
            self.dense = nn.Linear(4)

        def __call__(self, x, *others):
            return x + self.dense(jnp.asarray(X))

    model = Positions(X).init(0, X).to("cuda:1")
    others = jnp.float32(2), jax.random.key(0), jax.random.PRNGKey(0), "text"
    assert_on_device(model(tm.safe_to(X, "cuda:1"), *others), "cuda:1")


@pytest.mark.cpu_only
def test_a_mock_has_only_its_own_names_and_ends_with_its_context():
    with mock_devices(" CUDA", 2):
        with pytest.raises(ValueError, match="Present: cpu:0, cuda:0, cuda:1, cpu:3, meta"):
            tm.safe_to(X, "cuda:2")
        with mock_devices("tpu"), pytest.raises(ValueError, match="no device 'cuda'"):
            tm.safe_to(X, "cuda")
    with pytest.raises(ValueError, match="no device 'cuda'"):
        tm.safe_to(X, "cuda")


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (("cuda", 4), RuntimeError, r"takes 5 CPU devices.*fake_devices\(5\)"),
        (("cpu", 1), ValueError, "Choose from cuda"),
        (("cuda", 0), ValueError, "at least 1"),
        (("cuda", 2.0), TypeError, "an integer"),
    ],
)
def test_bad_mocks(args, error, message):
    with pytest.raises(error, match=message), mock_devices(*args):
        pass


def test_fake_devices_after_jax_has_started():
    assert fake_devices(4) == jax.devices("cpu")
    with pytest.raises(RuntimeError, match=r"already started, with 4.*fake_devices\(6\)` before"):
        fake_devices(6)


def test_assert_on_device_names_the_strays(mock_cuda, cpu_mesh):
    model = Pipeline().init(0, X)
    assert_on_device(model.first, "cuda:0")
    assert_on_device(model.to("meta"), "meta")
    assert_on_device(model.shard(cpu_mesh), cpu_mesh)
    with pytest.raises(AssertionError) as caught:
        assert_on_device({"model": model, "x": X, "step": 3}, "cuda:0")
    assert str(caught.value) == (
        "Expected every array on cuda:0, but 'model.second.kernel' is on cuda:1, "
        "'model.second.bias' is on cuda:1, 'x' is on the host (NumPy)."
    )
    with pytest.raises(AssertionError, match=r"'first.kernel' is on cuda:0"):
        assert_on_device(model, cpu_mesh)
    with pytest.raises(AssertionError, match="no arrays"):
        assert_on_device(Pipeline(), "cuda:0")


@pytest.mark.slow
def test_in_a_fresh_process_a_mock_makes_its_own_devices_without_pytest(tmp_path):
    script = """
import sys
sys.modules["pytest"] = None
import numpy, treemod
assert "treemod.testing" not in sys.modules
import treemod.testing
with treemod.testing.mock_devices("cuda", 8):
    print(treemod.safe_to(numpy.ones(2), "cuda:7").device.id)
"""
    assert python(tmp_path, "-c", script) == "8\n"


@pytest.mark.slow
def test_the_plugin_makes_devices_before_a_test_module_starts_jax(tmp_path):
    (tmp_path / "conftest.py").write_text(
        'import treemod.testing\npytest_plugins = ["treemod.testing"]\n'
    )
    (tmp_path / "test_user.py").write_text(
        "import jax\njax.devices()\n"
        "def test(mock_cuda, cpu_mesh):\n    assert (len(mock_cuda), cpu_mesh.size) == (2, 8)\n"
    )
    assert "1 passed" in python(tmp_path, "-m", "pytest", "-q", "-W", "error")
