"""Layers whose options the second release stored only if given. Its pickles name `Tempered`."""

from treemod import nn


class Tempered(nn.MultiHeadAttention):
    """Has a field of its own, with the name of an option."""

    def __init__(self):
        super().__init__(4, 2, features_in=4)
        self.scale = 2.0


def layers():
    every_axis = {"reduction_axes": (1, 2), "feature_axes": 1, "axis_name": "i"}
    return {
        "plain": nn.Sequential(
            nn.LayerNorm(4), nn.GroupNorm(2), nn.ConvTranspose(4, (3,)), nn.MultiHeadAttention(4, 2)
        ),
        "norms": nn.Sequential(
            nn.LayerNorm(4, **every_axis),
            nn.RMSNorm(feature_axes=1),
            nn.GroupNorm(group_size=2, features_in=4),
            nn.GroupNorm(2, axis_name="i"),
        ),
        "transposed": nn.ConvTranspose(4, (3,), feature_group_count=2, features_in=4),
        "attention": nn.Sequential(
            nn.MultiHeadAttention(4, 2, window=2, key_norm=nn.RMSNorm()),
            nn.MultiHeadAttention(4, 2, scale=1, rotary_frequencies=[1], query_norm=abs),
        ),
        "replaced": nn.MultiHeadAttention(4, 2, scale=1).replace(window=2),
        "spectral norm": nn.SpectralNorm(nn.Linear(2), n_steps=2),
    }
