"""What the second release's pickles name is found, wherever it has moved."""

import importlib.util

import pytest

import treemod as tm
from tests.release import names
from tests.release.recorded import SECOND_NAMES, unpickle
from treemod import old_names


def test_each_file_can_be_imported_as_cloudpickle_may_ask():
    for file in unpickle("files", SECOND_NAMES):
        if not file.startswith("treemod.nn.foreign."):  # these need their libraries
            assert importlib.import_module(file).__name__ == file


@pytest.mark.parametrize("file", ["treemod.nn.mpl", "treemod.checks.nothing", "treemod.nothing"])
def test_no_other_file_can(file):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(file)


def test_each_old_name_leads_somewhere():
    for old, new in old_names._RENAMED.items():
        file, name = f"treemod.{old}".split(":")
        found = getattr(importlib.import_module(file), name)
        assert f"{found.__module__}:{found.__name__}" == f"treemod.{new}"
    assert all(
        importlib.util.find_spec(f"treemod.{new}").origin for new in old_names._MOVED.values()
    )


def test_public_names_and_methods_are_the_same_objects():
    loaded, today = unpickle("public names", SECOND_NAMES), names.public()
    assert [name for name in loaded if loaded[name] != today[name]] == []


def test_a_summary():
    summary = unpickle("summary", SECOND_NAMES)
    assert (summary.total_parameters, summary.total_flops) == (3 * 12, 3 * 2 * 4 * 3 * 3)
    assert summary.rows[1].calls[0].inputs == ("float32[4, 3]",)
    assert "Linear" in str(summary) and "Linear" in summary.to_html()


def test_a_comparison():
    comparison = unpickle("comparison", SECOND_NAMES)
    assert comparison.first == "1.0"
    assert [row.agrees for row in comparison.rows] == [True, False, False, False, False]
    assert "Linear" in str(comparison) and "Linear" in comparison.to_html()


def test_a_plan():
    plan = unpickle("plan", SECOND_NAMES)
    assert plan.weights == 4 * 3 * 12
    assert plan.rows == unpickle("plan's rows", SECOND_NAMES)
    assert "Linear" in str(plan) and "Linear" in plan.to_html()
    exact = plan.peak - plan._estimate.parts.temporaries
    least, most = (exact + int(margin * (plan.peak - exact)) for margin in (0.75, 1.5))
    assert f"between {least} B and {most} B" in str(plan)  # by the margins of that release
    assert plan.advice() == tm.plan(plan._step.model, names.X).advice()
