"""Print treemod's costs as ratios to its peers: `python -m tests.benchmarks [GROUP ...]`."""

import argparse
import importlib
import os
import platform

import jax

from tests.benchmarks.report import plot, show

GROUPS = ("dispatch", "transforms", "eager", "startup", "summary", "placement", "pretrained")
GROUPS += ("decoding", "rounding", "training", "scale", "planning", "flow", "profile")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("--plot", metavar="FILE", help="also draw the comparisons with peers")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"no group {min(unknown)!r}; choose from {', '.join(GROUPS)}")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # leave a GPU's memory to child processes
    jax.config.update("jax_num_cpu_devices", 2)
    print(
        f"Python {platform.python_version()}, JAX {jax.__version__}, "
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    )
    results = []
    for group in options.groups or GROUPS:
        for result in importlib.import_module(f"tests.benchmarks.{group}").run():
            show(result)
            results.append(result)
    if options.plot:
        plot(results, options.plot)


main()
