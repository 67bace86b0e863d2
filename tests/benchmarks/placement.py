"""What a move costs."""

import jax

from tests.benchmarks import towers
from tests.benchmarks.measure import race
from tests.benchmarks.report import Result


def run():
    tower = towers.Tower().init(0, towers.inputs())
    arrays, target = towers.as_dict(tower), jax.devices("cpu")[1]
    moves = {
        "treemod": lambda: jax.block_until_ready(tower.to(target)),
        "jax.device_put": lambda: jax.block_until_ready(jax.device_put(arrays, target)),
    }
    yield Result("moving 512 arrays", race(moves, rounds=40, calls=2), "jax.device_put", 1.3)
