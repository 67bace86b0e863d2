"""The sharded example gives the same model in two real processes as in one.

The pair goes on to run the checks in two_hosts.py.
"""

import contextlib
import os
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import treemod as tm
from examples import sharded
from tests.examples import two_hosts

STEPS = 10


@pytest.mark.slow
@pytest.mark.cpu_only
def test_two_processes_match_one(tmp_path, monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would be handed even a connection to this machine.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env["PYTHONPATH"] = str(Path(sharded.__file__).parents[1])
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [sys.executable, "-m", two_hosts.__name__, str(tmp_path), f"--steps={STEPS}"]
    command += ["--fake-devices=2", f"--coordinator={address}", "--processes=2"]
    logs = [tmp_path / f"{number}.log" for number in range(2)]
    with contextlib.ExitStack() as stack:
        workers = []
        for number, log in enumerate(logs):
            output = stack.enter_context(log.open("w"))
            worker = subprocess.Popen(
                [*command, f"--process-id={number}"], env=env, stdout=output, stderr=output
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        monkeypatch.setattr(sharded, "Block", two_hosts.Block)
        model, losses = sharded.train(STEPS)
        codes = [worker.wait(timeout=240) for worker in workers]
    report, other = (log.read_text() for log in logs)
    assert codes == [0, 0], report + other
    assert "4 devices in 2 process(es)" in report
    assert 25 <= int(re.search(r"holds (\d+)%", report)[1]) <= 28
    first, last = map(float, re.search(r"loss (\S+) at the first step, (\S+)", report).groups())
    assert (first, last) == pytest.approx((losses[0], losses[-1]), abs=1e-5)
    assert last < first - 0.5
    for number in range(2):
        saved = tm.load(model, tmp_path / f"trained{number}")
        for theirs, ours in zip(jax.tree.leaves(saved), jax.tree.leaves(model), strict=True):
            np.testing.assert_allclose(two_hosts.data(theirs), two_hosts.data(ours), 0, 1e-4)
    assert np.any(model[1].mlp_norm.mean)
    with pytest.warns(UserWarning, match=r"absent.*Move it with `\.to"):
        opened = pickle.loads((tmp_path / "local1").read_bytes()).to("cpu:1")
    assert opened.device == jax.devices()[1]
    two_hosts.assert_parts_match(opened, two_hosts.RECIPE.init(0))
