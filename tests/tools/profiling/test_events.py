"""How events become each label's time, on programs and events that are written by hand."""

from types import SimpleNamespace

import pytest

from treemod.tools.profiling.events import RUN, Event, Program, read_runs, time_by_label


def named(number, primitive):
    return f'metadata={{op_name="jit(f)/treemod_account_0/treemod_account_{number}/{primitive}"}}'


PROGRAM = Program(f"""HloModule jit_f, is_scheduled=true

%body (state: f32[8]) -> f32[8] {{
  %state = f32[8] parameter(0)
  %count = s32[] add(%state, %state), {named(3, "add")}
  ROOT %work = f32[8] sine(%state), {named(4, "sin")}
}}

ENTRY %main (x: f32[8]) -> f32[8] {{
  %x = f32[8] parameter(0)
  %first = f32[8] sine(%x), {named(1, "sin")}
  %nameless = f32[8] copy(%first)
  %barrier = f32[8] opt-barrier(%nameless), {named(1, "optimization_barrier")}
  %turned = f32[8] transpose(%barrier), {named(1, "optimization_barrier")}
  %second = f32[8] dot(%turned, %x), {named(2, "dot_general")}
  ROOT %loop = f32[8] while(%second), body=%body, {named(3, "while")}
}}
""")


def times(*runs, on_cpu=True):
    return time_by_label([[Event(*each) for each in run] for run in runs], PROGRAM, on_cpu)


def test_what_xla_adds_belongs_to_the_module_on_its_side_of_the_barrier():
    assert times([("first", 0, 1), ("nameless", 1, 11), ("turned", 11, 111)]) == {1: 11, 2: 100}


def test_operations_that_overlap_share_that_time():
    assert times([("first", 0, 30), ("second", 20, 60)]) == {1: 25, 2: 35}


def test_a_launch_lasts_until_its_marker_or_its_reader():
    assert times([("second", 0, 1, 0, 40)]) == {2: 40}
    assert times([("second", 0, 1, 0, 90), ("loop", 50, 80)]) == {2: 50, 3: 30}


def test_a_pause_in_one_run_counts_for_nothing():
    assert times(*([("first", 0, end)] for end in (10, 9000, 10))) == {1: 10}


def test_an_operation_that_is_quicker_than_the_clock_still_has_a_time():
    assert times([("first", 5, 5)]) == {1: 1}


def test_the_cost_of_recording_is_taken_off_a_long_loop_on_a_cpu():
    run = [("loop", 0, 5000), ("second", 5000, 6000)]
    for start in range(0, 5000, 50):  # each is followed by a gap of 10
        run += ("count", start, start + 10), ("work", start + 20, start + 40)
    assert times(run, on_cpu=False) == {2: 1000, 3: 100 * 20, 4: 100 * 30}
    assert times(run) == pytest.approx({2: 1000 - 20, 3: 100 * 1, 4: 100 * (30 - 20)})


def test_a_gpu_counts_each_kernel_of_an_operation_and_not_its_launch():
    def plane(name, *events):
        found = [
            SimpleNamespace(name=kernel, start_ns=start, end_ns=end, stats=stats.items())
            for kernel, start, end, operation in events
            for stats in [{"hlo_module": "jit_f", "hlo_op": operation} if operation else {}]
        ]
        return SimpleNamespace(name=name, lines=[SimpleNamespace(events=found)])

    host = plane("/host:CPU", (RUN, 0, 900, None), ("launch", 1, 90, "first"))
    kernels = [("pack", 120, 122), ("product", 130, 630), ("unpack", 640, 643)]
    gpu = plane("/device:GPU:0", ("sine", 100, 110, "first"), *((*k, "second") for k in kernels))
    runs = read_runs(SimpleNamespace(planes=[host, gpu]), "jit_f", on_cpu=False)
    assert time_by_label(runs, PROGRAM, on_cpu=False) == {1: 10, 2: 505}
