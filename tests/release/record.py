"""Write the files in `fixtures/` with a released treemod. Every later treemod must agree with them.

Run it against a checkout of the first release, commit 6d9908c, once for each version of Python:

    git worktree add ../release 6d9908c
    PYTHONPATH=../release python3.11 tests/release/record.py
    PYTHONPATH=../release python3.12 tests/release/record.py

The second release, commit dae14db, writes `fixtures/second/`. Run that once, with JAX 0.10, so that
every supported JAX opens the pickles:

    git worktree add ../second dae14db
    PYTHONPATH=../second python3.11 tests/release/record.py

It writes only the files that are missing. To add a case, delete the file that will hold it, and
record again with the release. Never record with later code to make a test pass.
"""

import functools
import io
import json
import pickle
import subprocess
import sys
import types
from pathlib import Path

import cloudpickle
import jax

import treemod as tm
from treemod.testing import fake_devices

HERE = Path(__file__).resolve().parent
CHECKOUT = Path(tm.__file__).resolve().parents[1]


class PortablePickler(cloudpickle.Pickler):
    """Leaves out what belongs to this machine or to this version of JAX."""

    def reducer_override(self, value):
        if value is jax.Array:
            # With JAX 0.10 this annotation would be copied, and would name JAX's private functions.
            return getattr, (jax, "Array")
        if isinstance(value, types.CodeType):
            name = value.co_filename.removeprefix(f"{CHECKOUT}/")
            return self.dispatch_table[types.CodeType](value.replace(co_filename=name))
        return super().reducer_override(value)


def by_value(value):
    file = io.BytesIO()
    PortablePickler(file, protocol=4).dump(value)
    return file.getvalue()


def by_reference(value):
    return pickle.dumps(value, protocol=4)


def write_pickles(path, values, dumps):
    """Each value is pickled alone, so that one that no longer loads fails only its own test."""
    path.write_bytes(by_reference({name: dumps(value) for name, value in values.items()}))


def write_values(path, groups):
    lines = [f"{json.dumps(name)}: {json.dumps(group)}" for name, group in groups.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def run_script():
    """The globals of `script.py`, run as `__main__`."""
    names = {"__name__": "__main__"}
    exec(compile((HERE / "script.py").read_text(), "script.py", "exec"), names)
    return names


def cache_writers(release):
    from tests.release import caches, recorded

    def stored():
        return {name: caches.stored(name) for name in getattr(caches, release.upper())}

    stem = recorded.DECODING / release
    return {
        stem.with_suffix(".pickle"): lambda path: write_pickles(path, stored(), by_reference),
        stem.with_suffix(".safetensors"): lambda path: tm.save(stored(), path),
    }


def first_writers():
    from tests.release import cases, recorded, seeds

    # cloudpickle stores the `__file__` of each function that it copies.
    for name, module in sys.modules.items():
        if name.startswith("treemod."):
            module.__file__ = str(Path(module.__file__).resolve().relative_to(CHECKOUT))

    def write_script_pickles(path):
        script = run_script()
        new = script["build"]()
        values = {
            "models": {"new": new, "initialized": new.init(0, cases.X), "build": script["build"]},
            "function": script["gather"],
            "treedef": cases.treedef(),
            "jax version": jax.__version__,
        }
        write_pickles(path, values, by_value)

    def write_results(path):
        groups = {name: compute() for name, compute in (seeds.WEIGHTS | seeds.KEYS).items()}
        groups["layers"] = cases.run_layers(cases.initialized(cases.layers()))
        groups["optimizer"] = cases.scaled_step(*cases.pickled()["training"])
        groups["script"] = cases.init_and_train(run_script()["build"]())
        resumed = cases.train(cases.train(cases.training_state(0)))
        groups["resumed"] = {name: part.state_dict() for name, part in resumed.items()}
        write_values(path, {name: recorded.as_lists(tree) for name, tree in groups.items()})

    return {
        recorded.PICKLES: lambda path: write_pickles(path, cases.pickled(), by_reference),
        recorded.CLOUDPICKLES: write_script_pickles,
        recorded.CHECKPOINT: lambda path: tm.save(cases.train(cases.training_state(0)), path),
        recorded.CACHES: lambda path: tm.save(cases.decoder(0).apply(cases.X[:, :3])[1], path),
        recorded.VALUES: write_results,
    } | cache_writers("first")


def second_writers():
    from tests.release import names, options, recorded
    from tests.release.second_cases import CASES, FROZEN, finish_init, leaves

    @functools.cache
    def stored(name):
        return CASES[name].start(CASES[name].build(0))

    def write_states(path):
        frozen = {name: build() for name, build in FROZEN.items()}
        write_pickles(path, {name: stored(name) for name in CASES} | frozen, by_reference)

    def write_checkpoint(name, path):
        tm.save(stored(name), path)

    def write_results(path):
        groups = {name: finish_init(build()) for name, build in FROZEN.items()}
        for name, case in CASES.items():
            groups[f"{name} stored"] = leaves(stored(name))
            groups[f"{name} next"] = case.go_on(stored(name))
        write_values(path, {name: recorded.as_lists(tree) for name, tree in groups.items()})

    def write_names(path):
        files = [".".join(f.relative_to(CHECKOUT).parts) for f in CHECKOUT.glob("treemod/**/*.py")]
        files = sorted(file.removesuffix(".py").removesuffix(".__init__") for file in files)
        values = {"files": files, "public names": names.public(), **names.results()}
        write_pickles(path, values, by_reference)

    def write_options(path):
        subclass = options.Tempered().init(0)
        write_pickles(path, options.layers() | {"subclass": subclass}, by_reference)

    writers = {recorded.SECOND_PICKLES: write_states, recorded.SECOND_VALUES: write_results}
    writers[recorded.SECOND_NAMES] = write_names
    writers[recorded.SECOND_OPTIONS] = write_options
    for name in CASES:
        writers[recorded.second_checkpoint(name)] = functools.partial(write_checkpoint, name)
    return writers | cache_writers("second")


RELEASES = {"6d9908c": first_writers, "dae14db": second_writers}


def main():
    # Both releases call themselves 0.1.0, so only the commit tells them apart.
    head = subprocess.run(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], capture_output=True)
    commit = head.stdout.decode()[:7]
    if HERE.parents[1] == CHECKOUT or commit not in RELEASES:
        sys.exit(
            f"Put a checkout of {' or '.join(RELEASES)} on PYTHONPATH: only a release records."
        )
    fake_devices(4)
    # These tests come before those of the checkout. Its treemod is imported already.
    sys.path.insert(0, str(HERE.parents[1]))
    for path, write in RELEASES[commit]().items():
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write(path)
            print("Wrote", path.name)


if __name__ == "__main__":
    main()
