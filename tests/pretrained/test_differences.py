"""Each row of the table in docs/porting.md: the plain port differs, and the advice mends it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.pretrained.stacks import randomize
from treemod import nn

pytestmark = pytest.mark.pretrained

X = np.random.default_rng(0).normal(size=(2, 6, 4)).astype(np.float32)


def ported(ours, theirs, x=X):
    like = ours.to("meta").init(0, x)
    return tm.load(like, theirs.state_dict(), **tm.from_torch(like))


def check(theirs, plain, mended):
    np.testing.assert_allclose(mended, theirs.detach().numpy(), atol=2e-5)
    assert np.shape(plain) != np.shape(mended) or not np.allclose(plain, mended, atol=1e-4)


def test_masks(torch):
    theirs, x = randomize(torch.nn.MultiheadAttention(4, 2), 0), torch.tensor(X).swapaxes(0, 1)
    ours = ported(nn.MultiHeadAttention(4, 2), theirs)
    pairs, padding = ~np.tri(6, dtype=bool), np.arange(6) > np.array([[3], [4]])
    y = theirs(x, x, x, attn_mask=torch.tensor(pairs))[0].swapaxes(0, 1)
    check(y, ours(X, mask=pairs), ours(X, mask=~pairs))
    y = theirs(x, x, x, key_padding_mask=torch.tensor(padding))[0].swapaxes(0, 1)
    check(y, ours(X, mask=padding[:, None, None]), ours(X, mask=~padding[:, None, None]))
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, *[x[:, 0]] * 3)
    check(attend(is_causal=True), attend(torch.tensor(pairs)), attend(torch.tensor(~pairs)))


def test_functions(torch):
    x = torch.tensor(X)
    check(torch.nn.functional.gelu(x), jax.nn.gelu(X), jax.nn.gelu(X, approximate=False))
    check(x.var(), jnp.var(X), jnp.var(X, ddof=1))
    check(x.mT.flatten(1), nn.Flatten()(X), nn.Flatten()(jnp.moveaxis(X, -1, 1)))
    check(torch.nn.MaxPool1d(2)(x.mT).mT, nn.MaxPool((2,))(X), nn.MaxPool((2,), strides=2)(X))


def test_epsilons(torch):
    x = X[0] / 300
    for theirs, ours, epsilon in [
        (torch.nn.LayerNorm(4), nn.LayerNorm(), 1e-5),
        (torch.nn.GroupNorm(1, 4), nn.GroupNorm(1), 1e-5),
        (torch.nn.RMSNorm(4), nn.RMSNorm(), 1.192e-7),
    ]:
        ours = ours.init(0, x)
        check(theirs(torch.tensor(x)), ours(x), ours.replace(epsilon=epsilon)(x))


def test_running_statistics(torch):
    theirs, x = torch.nn.BatchNorm1d(4), X[0]
    theirs(torch.tensor(x))
    plain, mended = (n.init(0, x).apply(x)[1] for n in (nn.BatchNorm(), nn.BatchNorm(momentum=0.9)))
    check(theirs.running_mean, plain.mean, mended.mean)
    check(theirs.running_var, mended.var, 0.9 + (mended.var - 0.9) * 6 / 5)


def test_an_lstms_carry_and_axes(torch):
    theirs, (h, c) = randomize(torch.nn.LSTM(4, 4), 0), (X[:, 0], X[:, 1])
    ours = ported(nn.LSTM(4), theirs)
    y, _ = theirs(torch.tensor(X).swapaxes(0, 1), (torch.tensor(h[None]), torch.tensor(c[None])))
    check(y.swapaxes(0, 1), ours(X, (h, c)), ours(X, (c, h)))


def test_padding(torch):
    x = torch.tensor(X).mT
    theirs = randomize(torch.nn.Conv1d(4, 4, 3, 2, padding=1), 0)
    ours = ported(nn.Conv(4, (3,), 2), theirs)
    check(theirs(x).mT, ours(X), ours.replace(padding=1)(X))
    theirs = randomize(torch.nn.ConvTranspose1d(4, 4, 3, 2, 1, output_padding=1, dilation=3), 0)
    ours = ported(nn.ConvTranspose(4, (3,), 2, padding=[(1, 2)], kernel_dilation=3), theirs)
    check(theirs(x).mT, ours(X), ours.replace(padding=[(6 - 1, 6 - 1 + 1)])(X))


@pytest.mark.parametrize(("options", "alpha"), [({}, 8), ({"use_rslora": True}, 8 * 2**0.5)])
def test_loras_alpha(torch, options, alpha):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], **options)
    theirs = randomize(peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config), 0)
    ours = ported(nn.Sequential(nn.LoRA(nn.Linear(4), 2)), theirs)
    check(theirs(torch.tensor(X)), ours(X), ours.at["0.alpha"].set(alpha)(X))


def test_bfloat16_goes_through_a_file(torch, tmp_path):
    from safetensors.torch import load_file

    ours, path = nn.Linear(3, dtype="bf16").init(0, X), tmp_path / "model.safetensors"
    tm.save(tm.to_torch(ours), path, metadata={"format": "pt"})
    weight = load_file(path)["weight"]
    assert weight.dtype == torch.bfloat16
    np.testing.assert_array_equal(weight.float().numpy(), np.float32(ours.kernel).T)
