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


# The first host is in no mesh with the others, and makes none of their calls.
THREE_HOSTS = """
import sys, jax, numpy as np, pytest, treemod as tm
address, host = sys.argv[1], int(sys.argv[2][-1])
options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
jax.distributed.initialize(address, 3, host, **options)
mesh = jax.sharding.Mesh([d for d in jax.devices() if d.process_index], ("data",))
if host:
    layer = tm.nn.Linear(64, features_in=64, use_bias=False).shard(mesh)
    loaded = tm.load(layer.init(0), {"kernel": np.ones((64, 64))})
    assert loaded.kernel.addressable_data(0).min() == 1
    with pytest.raises(ValueError, match="seed of host 2 differs from that of host 1"):
        layer.init(host)
    with pytest.raises(ValueError, match="checkpoint of host 2 differs from that of host 1"):
        tm.load(layer, {"kernel": host * np.ones((64, 64))})
"""


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def started(arguments, logs):
    """A Python process for each log, with its `--process-id` after `arguments`."""
    # A proxy would be handed even a connection to this machine.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env["PYTHONPATH"] = str(Path(sharded.__file__).parents[1])
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    with contextlib.ExitStack() as stack:
        workers = []
        for number, log in enumerate(logs):
            output = stack.enter_context(log.open("w"))
            command = [sys.executable, *arguments, f"--process-id={number}"]
            worker = subprocess.Popen(command, env=env, stdout=output, stderr=output)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        yield workers


@pytest.mark.slow
@pytest.mark.cpu_only
def test_only_the_hosts_of_a_mesh_compare_their_seeds_and_checkpoints(tmp_path):
    logs = [tmp_path / f"{number}.log" for number in range(3)]
    with started(["-c", THREE_HOSTS, free_address()], logs) as workers:
        codes = [worker.wait(timeout=240) for worker in workers]
    assert codes == [0, 0, 0], "".join(log.read_text() for log in logs)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_two_processes_match_one(tmp_path, monkeypatch):
    arguments = ["-m", two_hosts.__name__, str(tmp_path), f"--steps={STEPS}", "--fake-devices=2"]
    arguments += [f"--coordinator={free_address()}", "--processes=2"]
    logs = [tmp_path / f"{number}.log" for number in range(2)]
    with started(arguments, logs) as workers:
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
