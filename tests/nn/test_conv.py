"""Conv and ConvTranspose."""

import flax.linen as fnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, assert_matches, data, flax, randomized

IMAGES = data(2, 5, 6, 4)


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((2, 5, 6, 4), (3, 2), {}),
        ((5, 6, 4), (3, 3), {"strides": 2, "padding": 1, "use_bias": False}),
        ((2, 3, 5, 4), (3,), {"padding": "CAUSAL", "kernel_dilation": 2}),
        ((2, 5, 6, 4), (2, 3), {"padding": "CIRCULAR", "kernel_dilation": (1, 2)}),
        ((2, 5, 4), (4,), {"padding": "REFLECT", "feature_group_count": 2}),
        ((2, 5, 6, 4), (2, 2), {"padding": [(2, 0), 1], "input_dilation": 2, "strides": (1, 2)}),
        ((3, 3, 3, 4), (2, 2, 2), {"padding": "VALID"}),
    ],
)
def test_conv_matches_flax(shape, size, options):
    reference = flax(fnn.Conv(6, size, **options))
    assert_matches(tm.nn.Conv(6, size, **options), reference, data(*shape))


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((2, 5, 6, 4), (3, 2), {"strides": (2, 2)}),
        ((5, 4), (3,), {"strides": (2,), "padding": "VALID", "transpose_kernel": True}),
        ((2, 3, 5, 4), (3,), {"padding": [(1, 2)], "kernel_dilation": (2,), "use_bias": False}),
        ((2, 3, 2, 4), (3, 7), {"strides": (2, 1), "padding": "CIRCULAR"}),
        (
            (2, 3, 2, 4),
            (3, 6),
            {"strides": (2, 1), "padding": "CIRCULAR", "transpose_kernel": True},
        ),
    ],
)
def test_conv_transpose_matches_flax(shape, size, options):
    reference = flax(fnn.ConvTranspose(6, size, **options))
    assert_matches(tm.nn.ConvTranspose(6, size, **options), reference, data(*shape))


@pytest.mark.parametrize(
    "options", [{"padding": "CIRCULAR"}, {"transpose_kernel": True, "kernel_dilation": (1, 2)}]
)
def test_the_groups_of_a_conv_transpose_are_layers_side_by_side(options):
    def halves(weights, x):
        half = flax(fnn.ConvTranspose(3, (3, 2), (2, 1), **options))
        parts = (jnp.split(a, 2, -1) for a in (weights["kernel"], weights["bias"], x))
        outputs = [half({"kernel": k, "bias": b}, x) for k, b, x in zip(*parts, strict=True)]
        return jnp.concatenate(outputs, -1)

    layer = tm.nn.ConvTranspose(6, (3, 2), (2, 1), feature_group_count=2, **options)
    assert_matches(layer, halves, IMAGES)


@pytest.mark.parametrize("strides", [1, 2])
def test_groups_divide_the_flops_of_a_conv_transpose(strides):
    layer = tm.nn.ConvTranspose(6, (3, 3), strides, padding="VALID", feature_group_count=2)
    assert layer.tabulate(IMAGES, flops=True).total_flops == 2 * (2 * 5 * 6) * 9 * (2 * 6)


def test_a_grouped_conv_transpose_on_a_mesh():
    layer = randomized(tm.nn.ConvTranspose(4, (3, 3), 2, feature_group_count=4), IMAGES)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
    expected = layer(IMAGES)
    with jax.set_mesh(mesh):
        split = layer.shard(mesh, {"kernel": jax.P(None, None, None, "model")})
        x = jax.device_put(IMAGES, jax.P("data"))
        assert_close(split(x), expected)
        assert tm.grad(lambda layer: layer(x).sum())(split).kernel.shape == (3, 3, 1, 4)


def test_the_groups_of_a_conv_transpose_are_checked_and_can_be_replaced():
    def build(**options):
        return tm.nn.ConvTranspose(6, (3, 3), features_in=4, **options)

    assert_close(
        build().replace(feature_group_count=2).init(0), build(feature_group_count=2).init(0)
    )
    assert "group" not in repr(build())
    with pytest.raises(ValueError, match="6 output channels into 4 groups"):
        build(feature_group_count=4)
    with pytest.raises(ValueError, match="4 input channels into 3 groups"):
        build(feature_group_count=3)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("Conv", (3, 2, 4, 6)), ("Conv", (3, 2, 1, 1)), ("ConvTranspose", (3, 2, 4, 6))],
)
def test_a_mask_matches_flax(name, shape):
    mask = data(*shape) > 0
    layer = getattr(tm.nn, name)(6, (3, 2), mask=mask)
    layer = randomized(layer.replace(kernel_multiplier=None), IMAGES).replace(
        kernel_multiplier=layer.kernel_multiplier
    )
    theirs = getattr(fnn, name)(6, (3, 2), mask=np.broadcast_to(mask, (3, 2, 4, 6)))
    assert_matches(layer, flax(theirs), IMAGES)


def test_a_mask_is_a_buffer_that_a_checkpoint_must_hold(tmp_path):
    plain = tm.nn.Conv(6, (3, 3)).init(0, IMAGES)
    masked = tm.nn.Conv(6, (3, 3), mask=np.ones((3, 3, 1, 1))).init(0, IMAGES)
    assert list(masked.filter(tm.Buffer).state_dict()) == ["kernel_multiplier"]
    assert "kernel_multiplier" in masked.tabulate() and "mask" not in repr(plain) + str(
        plain.tabulate()
    )
    assert jax.eval_shape(masked.setup_mixed_precision(), IMAGES).dtype == "bfloat16"
    tm.save(plain, tmp_path / "plain.safetensors")
    with pytest.raises(ValueError, match="kernel_multiplier"):
        tm.load(masked, tmp_path / "plain.safetensors")
    with pytest.raises(TypeError, match="needs an array for `mask`"):
        tm.nn.Conv(6, (3,), mask=[[[1]]])


def test_a_subclass_keeps_a_mask_of_its_own():
    class Causal(tm.nn.Conv):
        def __init__(self):
            self.mask = "A"
            super().__init__(6, (3, 3))

    layer = Causal(device="meta").init(0, IMAGES)
    assert (layer.mask, layer(IMAGES).shape) == ("A", (2, 5, 6, 6))


def test_integer_pixels_are_promoted():
    pixels = np.arange(240, dtype=np.uint8).reshape(IMAGES.shape)
    layer = randomized(tm.nn.Conv(6, (3, 3)), pixels)
    assert_close(layer(pixels), layer(pixels.astype(np.float32)))


def test_an_empty_batch_passes():
    layer = randomized(tm.nn.Conv(6, (3, 3)), IMAGES)
    assert jax.eval_shape(layer, IMAGES[:0]).shape == (0, 5, 6, 6)


@pytest.mark.parametrize("cls", [tm.nn.Conv, tm.nn.ConvTranspose])
def test_a_bare_kernel_size_is_refused(cls):
    with pytest.raises(TypeError, match=r"`\(5, 5\)` for images, or `\(5,\)` for sequences"):
        cls(6, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strides": (1, 1, 1)}, "2-D window, so `strides`"),
        ({"strides": 0}, "positive integer for `strides`"),
        ({"padding": "CAUSAL"}, "cannot pad with 'CAUSAL'"),
        ({"padding": [1]}, r"cannot pad with \[1\]"),
        ({"padding": 1.5}, "cannot pad with 1.5"),
        ({"input_dilation": 2}, "'SAME' padding for a dilated input"),
        ({"feature_group_count": 4}, "6 output channels into 4 groups"),
        ({"feature_group_count": 3}, "Conv at 'conv' cannot split 4 input channels into 3"),
        ({"feature_group_count": 3, "features_in": 4}, "Conv cannot split 4 input channels"),
        ({"mask": np.ones((4, 6))}, r"Conv at 'conv' has a kernel of shape \(3, 3, 4, 6\)"),
        ({"mask": np.ones((3, 3, 6, 4))}, "Give `mask` all the kernel's axes"),
        ({"features_in": 3}, "Conv at 'conv' expected 3 input features, but got 4"),
        ({"padding": "VALID", "kernel_dilation": 3}, r"\(7, 7\), which does not fit .* \(5, 6\)"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        tm.nn.Sequential(conv=tm.nn.Conv(6, (3, 3), **options), device="meta").init(0, IMAGES)


def test_an_input_without_the_spatial_axes_is_refused():
    with pytest.raises(ValueError, match=r"at least 3 axes, but got shape \(6, 4\)"):
        tm.nn.Conv(6, (3, 3)).init(0, IMAGES[0, 0])


@pytest.mark.parametrize(
    "options", [{"strides": (2, 3)}, {"padding": 1}, {"feature_group_count": 2}]
)
def test_a_kernel_of_one_point_matches_flax(options):
    """Without padding or groups, a CPU runs it as a product."""
    reference = flax(fnn.Conv(4, (1, 1), **options))
    assert_matches(tm.nn.Conv(4, (1, 1), **options), reference, data(2, 2, 5, 4, 2))


def test_a_kernel_of_one_point_is_a_convolution_off_the_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    layer, x = tm.nn.Conv(4, (1, 1), 2), data(2, 7, 3, 2)  # a shape that has no cached trace
    assert_matches(layer, flax(fnn.Conv(4, (1, 1), 2)), x)
    assert "conv_general_dilated" in str(jax.make_jaxpr(lambda x: layer.init(0, x)(x))(x))
