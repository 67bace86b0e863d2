"""Random PyTorch stacks give the same outputs after `from_torch`, and after `to_torch`."""

import jax
import numpy as np
import pytest

import treemod as tm
from tests.pretrained.stacks import random_pair

pytestmark = pytest.mark.pretrained


@pytest.mark.parametrize("seed", range(24))
def test_outputs_match_both_ways(torch, seed):
    pair, call = random_pair(seed), jax.jit(lambda model, x: model(x))
    ours = pair.ported()
    np.testing.assert_allclose(call(ours, pair.x), pair.their_output(), atol=1e-4)

    # Other weights, so that a fault in one direction cannot undo one in the other.
    numbers = np.random.default_rng(seed)
    ours = jax.tree.map(lambda a: np.float32(a * numbers.uniform(0.5, 1.5, a.shape)), ours)
    weights = {name: torch.from_numpy(array) for name, array in tm.to_torch(ours).items()}
    pair.theirs.load_state_dict(weights, strict=True)
    np.testing.assert_allclose(pair.their_output(), call(ours, pair.x), atol=1e-4)
