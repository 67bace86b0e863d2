"""Settings for property tests. `TREEMOD_EXAMPLES_FACTOR=20 pytest ...` searches for longer."""

import os

from hypothesis import HealthCheck, Phase, settings


def examples(count):
    return settings(
        max_examples=count * int(os.environ.get("TREEMOD_EXAMPLES_FACTOR", "1")),
        derandomize=True,
        phases=[Phase.explicit, Phase.generate],  # shrinking compiles for many minutes
        report_multiple_bugs=False,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
