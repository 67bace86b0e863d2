"""The package's imports keep to the rules in docs/architecture.md."""

import ast
import collections
import functools
import graphlib
import pathlib
import subprocess
import sys

import pytest

PACKAGE = pathlib.Path(__file__).parents[1] / "treemod"
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in sorted(PACKAGE.rglob("*.py"))
}
TREES = {name: ast.parse(file.read_text(encoding="utf-8")) for name, file in FILES.items()}
LEVELS = [
    ["on_use", "tracebacks"],
    *(["core"], ["define"], ["edit"], ["placement"], ["run"], ["init"]),  # the kernel
    *(["transforms"], ["summary", "pickling"], ["module"]),
    *(["initializers", "key_seq", "metrics", "testing"], ["nn"], ["train"], ["checkpoint"]),
    *(["tools"], ["old_names"], [""]),
]


@functools.cache
def nodes(tree):
    return list(ast.walk(tree))


@functools.cache
def imports(tree):
    found = []
    for node in nodes(tree):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                found.append(inner if inner in FILES else node.module)
    return found


def level(name):
    part = [*name.split("."), ""][1]
    return next(number for number, parts in enumerate(LEVELS) if part in parts)


def test_imports_point_down():
    upward = [
        (name, other)
        for name, tree in TREES.items()
        for other in imports(tree)
        if other in FILES and level(other) > level(name)
    ]
    assert upward == []


def test_nothing_is_imported_by_an_old_name():
    imported = {other for tree in TREES.values() for other in imports(tree)}
    assert {name for name in imported if name.startswith("treemod")} <= FILES.keys()


def test_only_the_front_imports_the_tools():
    found = {
        name
        for name, tree in TREES.items()
        if any(other.startswith("treemod.tools") for other in imports(tree))
    }
    assert {name for name in found if not name.startswith("treemod.tools")} == {"treemod"}


def test_there_is_no_cycle_and_none_is_dodged():
    graph = {name: set(imports(tree)) & FILES.keys() for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)
    late = [
        (name, other)
        for name, tree in TREES.items()
        for node in nodes(tree)
        if isinstance(node, ast.FunctionDef)
        for other in imports(node)
        if other in FILES
    ]
    assert late == []


@pytest.mark.parametrize(
    ("package", "importers"),
    [
        ("treeo", {"treemod.core"}),
        ("flax", {"treemod.nn.foreign.linen"}),
        ("equinox", {"treemod.nn.foreign.equinox"}),
        ("haiku", {"treemod.nn.foreign.haiku"}),
        *[(name, set()) for name in ("jax._src", "optax", "torch")],
    ],
)
def test_who_imports(package, importers):
    found = {
        name
        for name, tree in TREES.items()
        if any(f"{other}.".startswith(f"{package}.") for other in imports(tree))
    }
    assert found == importers


def test_nothing_beneath_the_layers_names_a_wrapper():
    """Prose may. Code reads a site's facts instead."""
    names = {
        (name, getattr(node, "id", None) or getattr(node, "attr", None) or node.value)
        for name, tree in TREES.items()
        if level(name) <= level("treemod.module")
        for node in nodes(tree)
        if isinstance(node, ast.Name | ast.Attribute | ast.Constant)
    }
    assert [pair for pair in names if pair[1] in ("Scan", "Tied", "Remat")] == []


def test_jaxprs_are_walked_in_one_place():
    """The FLOP counter has a loop of its own, which skips most equations and caches the rest."""
    found = {
        name
        for name, tree in TREES.items()
        for node in nodes(tree)
        if isinstance(node, ast.For | ast.comprehension) and ".eqns" in ast.unparse(node.iter)
    }
    assert found == {"treemod.core.jaxprs", "treemod.summary.flops"}


def test_no_two_classes_have_one_name():
    names = collections.Counter(
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_no_file_is_long():
    assert [name for name, tree in TREES.items() if tree.body[-1].end_lineno > 550] == []


def test_every_file_says_its_job():
    assert [name for name, tree in TREES.items() if not ast.get_docstring(tree)] == []


@pytest.mark.slow
def test_importing_starts_no_backend_and_loads_nothing_heavy():
    program = """
import sys, jax, treemod
assert not {"safetensors", "treescope", "pytest", "treemod.testing"} & sys.modules.keys()
assert not {"flax", "equinox", "haiku"} & sys.modules.keys()
assert not [name for name in sys.modules if name.startswith("treemod.nn.foreign.")]
assert "treemod.tools" not in sys.modules and "plan" in dir(treemod)
assert "treemod.metrics" not in sys.modules and treemod.metrics.Mean
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
