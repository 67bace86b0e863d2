"""What a move costs."""

import jax

from tests.benchmarks import towers
from tests.benchmarks.measure import race
from tests.benchmarks.report import Result


def run():
    """From a CPU device to the accelerator, or with none, to a second CPU device."""
    source, target = jax.devices("cpu")[:2]
    if jax.default_backend() != "cpu":
        target = jax.devices()[0]
    with jax.default_device(source):
        tower = towers.Tower().init(0, towers.inputs())
    arrays = towers.as_dict(tower)
    moves = {
        "treemod": lambda: jax.block_until_ready(tower.to(target)),
        "jax.device_put": lambda: jax.block_until_ready(jax.device_put(arrays, target)),
    }
    yield Result("moving 512 arrays", race(moves, rounds=40, calls=2), "jax.device_put", 1.3)
