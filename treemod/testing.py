"""Test code that is written for accelerators, on a machine that has none.

With `pytest_plugins = ["treemod.testing"]` in `conftest.py`, tests get the fixtures `mock_cuda`
and `cpu_mesh`. PYTEST_DONT_REWRITE lets that file import this module too, without a warning.
"""

import contextlib
import operator
import os
from collections.abc import Iterator, Set
from typing import Any

import jax
import jax.core
import numpy as np

from treemod.core.arrays import ARRAYS
from treemod.core.paths import leaves_by_path
from treemod.core.wording import brief, listing
from treemod.placement.declared import device_clash, has_unmoved
from treemod.placement.devices import (
    MOCK,
    DeviceLike,
    Location,
    Mock,
    device_name,
    location,
    resolve_device,
)
from treemod.run.scope import Call, Hook, current_scope, describe, scope_with

__all__ = ["assert_on_device", "fake_devices", "mock_devices"]

_PLATFORMS = ("cuda", "gpu", "rocm", "tpu")
_DEFAULT_COUNT = 8


def fake_devices(n: int) -> list[Any]:
    """Split the CPU into `n` devices that hold real data, and return them.

    They are named `"cpu:0"` and on. Call it before JAX first computes or lists its devices: at the
    top of a script, or of `conftest.py`. After that the number is fixed. Asking for the same one
    again is fine, and asking for another is a `RuntimeError`.

    Examples:
        >>> from treemod.testing import fake_devices
        >>> mesh = jax.sharding.Mesh(fake_devices(4), ("data",))
        >>> dict(mesh.shape)
        {'data': 4}
    """
    n = _check_count(n)
    with contextlib.suppress(RuntimeError):  # JAX has started, perhaps with this very number
        jax.config.update("jax_num_cpu_devices", n)
    devices = jax.local_devices(backend="cpu")
    if len(devices) != n:
        raise RuntimeError(
            f"Cannot make {n} CPU devices: JAX has already started, with {len(devices)}. "
            + _advise_starting_earlier(n)
        )
    return devices


@contextlib.contextmanager
def mock_devices(platform: str = "cuda", n: int = 1) -> Iterator[list[Any]]:
    """A context in which names such as `"cuda:0"` and `"gpu"` stand for `n` fake devices.

    They are CPU devices other than `"cpu"`, so `n + 1` are needed. If JAX has not started and no
    number has been chosen, this makes eight, or more if it needs them.

    Calling a module there on an input that is on another device, or that was never moved, raises.
    So does calling a model that was never moved on an array that is on a mocked device. Scalars,
    keys, and arrays that are made during the call are not checked.

    JAX itself is not changed: `jax.devices("gpu")` still fails, and the default device is still
    `"cpu"`. The mock holds only for the current thread.

    Args:
        platform: `"cuda"`, `"gpu"`, `"rocm"` or `"tpu"`.
        n: The number of devices.

    Yields:
        The devices.

    Examples:
        >>> from treemod.testing import mock_devices
        >>> with mock_devices("cuda"):
        ...     layer = tm.nn.Linear(3, features_in=4).init(0).to("cuda")
        ...     try:
        ...         layer(np.ones(4))
        ...     except ValueError as error:
        ...         print(error)
        Linear is on cuda:0, but was called with an input on cpu:0 (in NumPy). ...
    """
    name, n = str(platform).strip().lower(), _check_count(n)
    if name not in _PLATFORMS:
        raise ValueError(f"Cannot mock {brief(platform)}. Choose from {', '.join(_PLATFORMS)}.")
    _default_to(max(n + 1, _DEFAULT_COUNT))
    devices = jax.local_devices(backend="cpu")
    if len(devices) <= n:
        raise RuntimeError(
            f"Mocking {n} {name} devices takes {n + 1} CPU devices, since one stays 'cpu', but JAX "
            f"has started with {len(devices)}. " + _advise_starting_earlier(n + 1)
        )
    token = MOCK.set(Mock(name, tuple(devices[1 : n + 1])))
    try:
        with scope_with(hooks=(*current_scope().hooks, DeviceCheck())):
            yield devices[1 : n + 1]
    finally:
        MOCK.reset(token)


def assert_on_device(tree: Any, device: DeviceLike | jax.sharding.Mesh) -> None:
    """Raise `AssertionError`, naming the paths at fault, unless every array is on `device`.

    Args:
        tree: A module, an array or any nest of them. One with no arrays fails, since an
            uninitialized model would otherwise pass.
        device: Anything that `Module.to` takes as a device, or a mesh. For a mesh or a sharding,
            each array must be spread over exactly its devices, however it is split.

    Examples:
        >>> from treemod.testing import assert_on_device
        >>> batch = {"x": tm.safe_to(np.ones(2), "cpu"), "y": np.ones(2)}
        >>> assert_on_device(batch, "cpu")
        Traceback (most recent call last):
        AssertionError: Expected every array on cpu:0, but 'y' is on the host (NumPy).
    """
    __tracebackhide__ = True
    if isinstance(device, jax.sharding.Mesh):
        device = jax.NamedSharding(device, jax.sharding.PartitionSpec())
    wanted = resolve_device(device)
    arrays = {path: x for path, x in leaves_by_path(tree).items() if isinstance(x, ARRAYS)}
    if not arrays:
        raise AssertionError(f"{brief(tree)} holds no arrays to check. Has it been initialized?")
    if any(isinstance(array, jax.core.Tracer) for array in arrays.values()):
        raise TypeError("A traced array has no device. Check the results, outside the transform.")
    misplaced = [
        f"{repr(path) if path else 'it'} is on {device_name(place or 'the host (NumPy)')}"
        for path, array in arrays.items()
        if _device_set(place := location(array)) != _device_set(wanted)
    ]
    if misplaced:
        raise AssertionError(
            f"Expected every array on {device_name(wanted)}, but {listing(misplaced, most=20)}."
        )


def pytest_configure(config: Any) -> None:
    """Add the fixtures. Pytest calls this before it imports any test, which might start JAX."""
    import pytest

    class Fixtures:
        @pytest.fixture
        def mock_cuda(self) -> Iterator[list[Any]]:
            """Run the test with "cuda:0" and "cuda:1" mocked; gives the two devices."""
            with mock_devices("cuda", 2) as devices:
                yield devices

        @pytest.fixture
        def cpu_mesh(self) -> jax.sharding.Mesh:
            """A mesh over every CPU device, with one `Auto` axis named "data"."""
            return jax.sharding.Mesh(np.array(jax.devices("cpu")), ("data",))

    _default_to(_DEFAULT_COUNT)
    config.pluginmanager.register(Fixtures(), "treemod-fixtures")


class DeviceCheck(Hook):
    """Under `mock_devices`, refuses an input that JAX would copy without a word."""

    def enter(self, call: Call) -> None:
        # Arrays that were never placed count only if the outermost call was given one. Otherwise
        # the model made them itself, as with `jnp.arange`, and nobody forgot to move them.
        inputs = call.args, call.kwargs
        answers = (outer.notes[self] for outer in call.and_callers() if self in outer.notes)
        if (given_unmoved := next(answers, None)) is None:
            given_unmoved = has_unmoved(inputs)
        call.notes[self] = given_unmoved
        if clash := device_clash(call.module, inputs, given_unmoved):
            raise ValueError(
                f"{describe(call.module, call.path)} is on {clash[0]}, but was called with an "
                f"input on {clash[1]}. Move the input with `x = tm.safe_to(x, layer.device)`, or "
                "the model with `model.to(...)`."
            )


def _device_set(place: Location | None) -> Set[Location | None]:
    return place.device_set if isinstance(place, jax.sharding.Sharding) else {place}


def _check_count(n: object) -> int:
    if isinstance(n, bool) or not isinstance(n, int | np.integer):
        raise TypeError(f"The number of devices is an integer, not {brief(n)}.")
    if n < 1:
        raise ValueError(f"The number of devices must be at least 1, not {n}.")
    return operator.index(n)


def _advise_starting_earlier(n: int) -> str:
    return (
        f"Call `treemod.testing.fake_devices({n})` before anything computes or lists devices: at "
        f"the top of the script or of conftest.py. Or set JAX_NUM_CPU_DEVICES={n}."
    )


def _default_to(n: int) -> None:
    """Have JAX make `n` CPU devices, unless a number has been chosen or JAX has started."""
    flagged = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not flagged:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", n)
