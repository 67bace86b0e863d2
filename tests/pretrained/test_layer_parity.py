"""`from_torch` on PyTorch's own layers, square wherever that could hide a transposition."""

import numpy as np
import pytest

import treemod as tm

pytestmark = pytest.mark.pretrained

# PyTorch's layer and ours, for inputs with four channels.
CHANNELS_FIRST = {
    "conv": (lambda nn: nn.Conv2d(4, 4, 4, padding=1), lambda: tm.nn.Conv(4, (4, 4), padding=1)),
    "grouped": (
        lambda nn: nn.Conv2d(4, 4, (2, 3), groups=2),
        lambda: tm.nn.Conv(4, (2, 3), padding="VALID", feature_group_count=2),
    ),
    "transposed": (
        lambda nn: nn.ConvTranspose2d(4, 4, 4, 2, padding=1),
        lambda: tm.nn.ConvTranspose(4, (4, 4), 2, padding=2),
    ),
    "transposed kernel": (
        lambda nn: nn.ConvTranspose2d(4, 3, (2, 3), 2),
        lambda: tm.nn.ConvTranspose(3, (2, 3), 2, padding=(1, 2), transpose_kernel=True),
    ),
    "transposed, dilated and grouped": (
        lambda nn: nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, groups=2, dilation=2),
        lambda: tm.nn.ConvTranspose(
            4, (3, 3), 2, padding=[(3, 4)] * 2, kernel_dilation=2, feature_group_count=2
        ),
    ),
    "batch norm": (lambda nn: nn.BatchNorm2d(4), tm.nn.BatchNorm),
    "group norm": (lambda nn: nn.GroupNorm(2, 4), lambda: tm.nn.GroupNorm(2, epsilon=1e-5)),
}
CHANNELS_LAST = {
    "linear": (lambda nn: nn.Linear(4, 4), lambda: tm.nn.Linear(4)),
    "layer norm": (lambda nn: nn.LayerNorm(4), lambda: tm.nn.LayerNorm(epsilon=1e-5)),
    "rms norm": (lambda nn: nn.RMSNorm(4, eps=1e-6), tm.nn.RMSNorm),
}
X = np.random.default_rng(0).normal(size=(2, 5, 5, 4)).astype(np.float32)


@pytest.fixture
def ported(torch, tmp_path):
    def port(theirs, ours, inputs):
        from safetensors.torch import save_file

        torch.manual_seed(0)
        for name, tensor in theirs.eval().state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.1 if name == "running_var" else -1, 1)
        save_file(theirs.state_dict(), tmp_path / "model.safetensors")
        ours = ours.to("meta").init(0, inputs).eval()
        return tm.load(ours, tmp_path, **tm.from_torch(ours))

    return port


@pytest.mark.parametrize("name", CHANNELS_FIRST | CHANNELS_LAST)
def test_a_layer(torch, ported, name):
    make_theirs, make_ours = (CHANNELS_FIRST | CHANNELS_LAST)[name]
    theirs, axis = make_theirs(torch.nn), 1 if name in CHANNELS_FIRST else -1
    ours = ported(theirs, make_ours(), X)
    expected = theirs(torch.tensor(X).movedim(-1, axis)).movedim(axis, -1)
    np.testing.assert_allclose(ours(X), expected.numpy(), atol=1e-5)


def test_embed(torch, ported):
    theirs, ids = torch.nn.Embedding(4, 4), np.array([3, 1])
    ours = ported(theirs, tm.nn.Embed(4, 4), ids)
    np.testing.assert_array_equal(ours(ids), theirs(torch.tensor(ids)).numpy())


@pytest.mark.parametrize("width", [4, 3])  # with 3, PyTorch stores three projections, not one
def test_attention(torch, ported, width):
    theirs = torch.nn.MultiheadAttention(4, 2, kdim=width, vdim=width, batch_first=True)
    inputs = (X[0], X[1, ..., :width], X[0, ..., :width])
    ours = ported(theirs, tm.nn.MultiHeadAttention(4, 2), inputs)
    expected, _ = theirs(*map(torch.tensor, inputs))
    np.testing.assert_allclose(ours(*inputs), expected.numpy(), atol=1e-5)
