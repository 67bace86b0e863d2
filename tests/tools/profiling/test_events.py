"""How events become each label's time, on programs and events that are written by hand."""

import os
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import treemod as tm
from treemod.tools.profiling import profile
from treemod.tools.profiling.events import RUN, Event, read_runs
from treemod.tools.profiling.program import Program
from treemod.tools.profiling.shares import time_by_label


def named(number, primitive):
    return f'metadata={{op_name="jit(f)/treemod_account_0/treemod_account_{number}/{primitive}"}}'


TEXT = f"""HloModule jit_f, is_scheduled=true

%body (state: f32[8]) -> f32[8] {{
  %state = f32[8] parameter(0)
  %count = s32[] add(%state, %state), {named(3, "add")}
  ROOT %work = f32[8] sine(%state), {named(4, "sin")}
}}

%other_body (inner: f32[8]) -> f32[8] {{
  %inner = f32[8] parameter(0)
  %other_count = s32[] add(%inner, %inner), {named(5, "add")}
  ROOT %other_work = f32[8] sine(%inner), {named(6, "sin")}
}}

ENTRY %main (x: f32[8]) -> f32[8] {{
  %x = f32[8] parameter(0)
  %first = f32[8] sine(%x), {named(1, "sin")}
  %nameless = f32[8] copy(%first)
  %barrier = f32[8] opt-barrier(%nameless), {named(1, "optimization_barrier")}
  %turned = f32[8] transpose(%barrier), {named(1, "optimization_barrier")}
  %second = f32[8] dot(%turned, %x), {named(2, "dot_general")}
  %sum = f32[8] all-reduce(%second), {named(7, "psum")}
  %merged = (f32[8], f32[8]) all-reduce(%first, %second), {named(7, "psum")}
  %other_loop = f32[8] while(%sum), body=%other_body, {named(5, "while")}
  ROOT %loop = f32[8] while(%second), body=%body, {named(3, "while")}
}}
"""
PROGRAM = Program(TEXT)


def times(*runs, on_cpu=True):
    return time_by_label([[Event(*each) for each in run] for run in runs], PROGRAM, on_cpu)


def test_what_xla_adds_belongs_to_the_module_on_its_side_of_the_barrier():
    assert times([("first", 0, 1), ("nameless", 1, 11), ("turned", 11, 111)]) == {1: 11, 2: 100}


def test_operations_that_overlap_share_that_time():
    assert times([("first", 0, 30), ("second", 20, 60)]) == {1: 25, 2: 35}


@pytest.mark.parametrize(
    "kind", ["all-reduce", "all-gather", "all-to-all", "collective-permute", "reduce-scatter"]
)
def test_waiting_for_another_device_takes_no_share_of_its_work(kind):
    run = [Event("sum", 0, 115, 0), Event("second", 5, 105, 1)]
    program = Program(TEXT.replace("all-reduce", kind))
    assert time_by_label([run], program, on_cpu=True) == {2: 100, 7: 15}


def test_a_collective_that_serves_several_modules_belongs_to_none():
    assert times([("merged", 0, 9)]) == {None: 9}


def plane(name, *threads):
    """Each thread is a list of `(name, start, end, stats)`."""

    def event(name, start, end, stats):
        return SimpleNamespace(name=name, start_ns=start, end_ns=end, stats=stats.items())

    lines = [SimpleNamespace(events=[event(*each) for each in thread]) for thread in threads]
    return SimpleNamespace(name=name, lines=lines)


def operation(name, start, end, kernel=None):
    return kernel or name, start, end, {"hlo_module": "jit_f", "hlo_op": name, "_p": name}


def queued(task, time):
    return "ThreadpoolListener::Record", time, time, {"_p": task}


def worked(task, start, end):
    yield "ThreadpoolListener::StartRegion", start, start, {"_c": task}
    yield "ThreadpoolListener::StopRegion", end, end, {}


def ended(name, time):
    return f"end: {name}", time, time, {"_c": name}


def on_threads(*threads):
    data = SimpleNamespace(planes=[plane("/host:CPU", [(RUN, 0, 900, {})], *threads)])
    return time_by_label(read_runs(data, "jit_f", on_cpu=True), PROGRAM, on_cpu=True)


LAUNCH = operation("second", 10, 12), queued(1, 11)


def test_a_launch_gets_the_time_of_its_tasks_and_not_that_of_waiting_for_them():
    main = [*LAUNCH, operation("first", 12, 100), *worked(1, 100, 130), ended("second", 500)]
    assert on_threads(main) == {1: 88, 2: 2 + 30}


def test_time_is_shared_by_threads_and_a_task_may_queue_another():
    helpers = [*worked(1, 20, 50), queued(2, 21)], list(worked(2, 30, 50))
    main = [*LAUNCH, operation("first", 20, 50)]
    expected = {1: 10 / 2 + 20 / 3, 2: 2 + 10 / 2 + 2 * 20 / 3}
    assert on_threads(main, *helpers) == pytest.approx(expected)


def test_a_task_stops_counting_when_its_thread_goes_on_or_its_operation_has_ended():
    goes_on = [*worked(1, 20, 200), operation("first", 50, 150)]
    assert on_threads(LAUNCH, goes_on) == {1: 100, 2: 2 + 30}
    assert on_threads([*LAUNCH, ended("second", 40)], worked(1, 20, 200)) == {2: 2 + 20}


def test_a_task_that_is_queued_between_operations_belongs_to_none():
    assert on_threads([operation("first", 10, 20), queued(1, 21)], worked(1, 30, 90)) == {1: 10}


@pytest.mark.skipif(jax.default_backend() != "cpu" or os.cpu_count() == 1, reason="no thread pool")
def test_jax_records_the_tasks_of_a_large_step():
    """Without them, a product that is only launched would seem to take no time."""
    x = jnp.ones((512, 512))
    with mock.patch.object(profile, "time_by_label", wraps=time_by_label) as spy:
        tm.profile(tm.grad(lambda model: model(x).var()), tm.nn.Linear(512).init(0, x))
    assert any(event.tasks for run in spy.call_args.args[0] for event in run)


def test_a_short_pause_in_one_run_counts_for_nothing():
    runs = [[("first", 0, end), ("second", end, end + 100)] for end in (10, 30, 10)]
    assert times(*runs) == {1: 10, 2: 100}


def test_slow_runs_count_for_nothing_even_if_they_are_most():
    assert times(*([("first", 0, end)] for end in (9000, 10, 8000))) == {1: 10}


def test_a_run_that_was_recorded_in_part_is_not_taken_for_the_quickest():
    assert times([("first", 0, 10), ("second", 10, 90)], [("first", 0, 10)]) == {1: 10, 2: 80}


def test_an_operation_that_is_quicker_than_the_clock_still_has_a_time():
    assert times([("first", 5, 5)]) == {1: 1}


def test_the_cost_of_recording_is_taken_off_a_long_loop_on_a_cpu():
    run = [("loop", 0, 5000), ("second", 5000, 6000)]
    for start in range(0, 5000, 50):  # each is followed by a gap of 10
        run += ("count", start, start + 10), ("work", start + 20, start + 40)
    assert times(run, on_cpu=False) == {2: 1000, 3: 100 * 20, 4: 100 * 30}
    assert times(run) == pytest.approx({2: 1000, 3: 100 * 1, 4: 100 * (30 - 20)})


def test_each_loop_has_its_own_cost_of_recording():
    run = []
    for at in range(0, 10_000, 100):
        run += ("count", at, at + 10), ("work", at + 10, at + 40)
        run += ("other_count", at + 40, at + 60), ("other_work", at + 60, at + 100)
    assert times(run) == pytest.approx({3: 50, 4: 100 * 20, 5: 100, 6: 100 * 20})


def test_real_work_is_not_taken_for_that_cost_in_a_loop_without_a_counter():
    run = [("work", start, start + 10**6) for start in range(0, 10**8, 10**6)]
    assert times(run) == pytest.approx({4: 10**8}, rel=0.01)


def test_a_gpu_counts_each_kernel_of_an_operation_and_not_its_launch():
    host = plane("/host:CPU", [(RUN, 0, 900, {}), operation("first", 1, 90, "launch")])
    kernels = [(120, 122, "pack"), (130, 630, "product"), (640, 643, "unpack")]
    stream = [operation("first", 100, 110, "sine"), *(operation("second", *k) for k in kernels)]
    gpu = plane("/device:GPU:0", stream)
    runs = read_runs(SimpleNamespace(planes=[host, gpu]), "jit_f", on_cpu=False)
    assert time_by_label(runs, PROGRAM, on_cpu=False) == {1: 10, 2: 505}
