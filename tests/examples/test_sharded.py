"""The sharded example gives the same loss in two real processes as in one."""

import contextlib
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from examples import sharded

STEPS = 10


def test_two_processes_match_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # A proxy would be handed even a connection to this machine.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env["PYTHONPATH"] = str(Path(sharded.__file__).parents[1])
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    command = [sys.executable, sharded.__file__, f"--steps={STEPS}", "--fake-devices=2"]
    command += [f"--coordinator={address}", "--processes=2"]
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
        _, losses = sharded.train(STEPS)
        codes = [worker.wait(timeout=240) for worker in workers]
    report, other = (log.read_text() for log in logs)
    assert codes == [0, 0], report + other
    assert "4 devices in 2 process(es)" in report
    assert 25 <= int(re.search(r"holds (\d+)%", report)[1]) <= 28
    first, last = map(float, re.search(r"loss (\S+) at the first step, (\S+)", report).groups())
    assert (first, last) == pytest.approx((losses[0], losses[-1]), abs=1e-5)
    assert last < first - 0.5
