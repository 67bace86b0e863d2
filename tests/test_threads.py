"""No call's scope is seen by another thread, or outlives the call."""

import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import treemod as tm
from tests.trees import assert_same
from treemod.nn import Dropout, Linear, Sequential

X = np.arange(12, dtype=np.float32).reshape(3, 4) / 10


def work(seed, meet=lambda: None):
    """A mix of everything that has a scope, which `meet` interrupts in the middle of each call."""
    pause = tm.Hashable(meet)

    class Pause(tm.Module):
        def __call__(self, x):
            pause.value()
            return x

    model = Sequential(Linear(4), Pause(), Dropout(0.5), Linear(4)).init(seed, X)
    with tm.autocast() if seed % 2 else contextlib.nullcontext():
        output, after = model.apply(X, rng=seed)
        table = str(model.tabulate(X[: 1 + seed % 3]))
    return (output, after.state_dict()), table


def test_eight_threads_get_what_they_would_get_alone():
    alone = [work(seed) for seed in range(8)]
    barrier = threading.Barrier(8, timeout=120)
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda seed: work(seed, barrier.wait), range(8)))
    assert_same([arrays for arrays, _ in together], [arrays for arrays, _ in alone])
    assert [table for _, table in together] == [table for _, table in alone]


def test_another_thread_cannot_write_to_a_module_being_applied():
    def meddle(model):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(model, X).exception()

    error, _ = Dropout(0.5).init(0).apply(call_method=meddle)
    assert isinstance(error, tm.MutabilityError)


def test_nor_can_a_thread_that_was_given_the_context():
    def meddle(model):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, model, X).exception()

    error, _ = Dropout(0.5).init(0).apply(call_method=meddle)
    assert isinstance(error, tm.MutabilityError)


def test_a_task_that_outlives_apply_cannot_change_its_result():
    async def later(model):
        model(X)

    async def main():
        task, _ = Dropout(0.5).init(0).apply(call_method=lambda m: asyncio.create_task(later(m)))
        await task

    with pytest.raises(tm.MutabilityError, match="would be lost"):
        asyncio.run(main())


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize(
    "action",
    [
        lambda model: model.init(0, X),
        lambda model: model.apply(X, rng=0),
        lambda model: model.tabulate(X, flops=True),
        lambda model: tm.capture(model, "**")(X),
        lambda model: model.setup_mixed_precision(True)(X),
    ],
)
def test_an_interruption_leaves_no_scope_open(action, error):
    escaped = []

    class Stops(tm.Module):
        count: jax.Array = tm.State.node(0)

        def __call__(self, x):
            escaped.append(self)
            raise error

    with pytest.raises(error):
        action(Sequential(Stops()))
    assert not escaped[0].applying
    with pytest.raises(tm.MutabilityError, match="immutable once constructed"):
        escaped[0].count = 1
    with pytest.raises(RuntimeError, match="no seed"):
        tm.next_key()
    with pytest.raises(RuntimeError, match=r"^Linear is not initialized.*model\.init"):
        Linear(4)(X)
    assert Linear(4).init(0, X)(X).dtype == np.float32
