import jax
import numpy as np
import pytest

from examples import experts


@pytest.mark.slow
def test_balancing_spreads_the_load_and_makes_specialists(tmp_path):
    collapsed, balanced, alone = experts.main(tmp_path / "experts.png", steps=300).values()
    assert collapsed.mean(1).max() > 0.6 and balanced.mean(1).max() < 0.4
    assert alone[balanced > 0.8].mean() > 0.9 and alone[balanced == 0].mean() < 0.3
    assert (tmp_path / "experts.png").read_bytes().startswith(b"\x89PNG")


def test_its_output_and_loss_are_those_of_numpy():
    x = np.random.default_rng(0).normal(size=(16, 8)).astype("float32")
    logits, model = jax.device_get(jax.jit(experts.Mixture().init(0, x).eval().apply)(x))
    scores = np.exp(x @ model.router.kernel + model.router.bias)
    gates = scores / scores.sum(1, keepdims=True)
    first, _, _, last = model.experts.module
    for row, e in enumerate(gates.argmax(1)):
        hidden = np.maximum(x[row] @ first.kernel[e] + first.bias[e], 0)
        want = gates[row, e] * (hidden @ last.kernel[e] + last.bias[e])
        np.testing.assert_allclose(logits[row], want, atol=1e-5)
    load = np.bincount(gates.argmax(1), minlength=4) / 16
    np.testing.assert_allclose(model.imbalance, 4 * load @ gates.mean(0), rtol=1e-5)
