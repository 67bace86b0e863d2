"""The entries of `torch.nn.MultiheadAttention`, as those of our `Linear` children."""

from collections.abc import Collection

from treemod import nn

PROJECTIONS = ("query", "key", "value")

_WEIGHTS = {"in_proj_weight": ("query.weight", "key.weight", "value.weight")}
_WEIGHTS_APART = {f"{name[0]}_proj_weight": (f"{name}.weight",) for name in PROJECTIONS}
_OUT = {"out_proj.weight": ("out.weight",)}
_BIASES = {"in_proj_bias": ("query.bias", "key.bias", "value.bias"), "out_proj.bias": ("out.bias",)}

PARTS = _WEIGHTS | _WEIGHTS_APART | _OUT | _BIASES


def torch_names(layer: nn.MultiHeadAttention, names: Collection[str]) -> dict[str, str]:
    """What PyTorch's layer calls each of these entries; nothing if it cannot hold them."""
    children = [getattr(layer, name, None) for name in (*PROJECTIONS, "out")]
    widths = [getattr(_unwrapped(child), "features_in", None) for child in children]
    width = layer.features_out
    if layer.rotary or layer.num_kv_heads != layer.num_heads or {widths[0], widths[3]} != {width}:
        return {}
    weights = (_WEIGHTS if set(widths) == {width} else _WEIGHTS_APART) | _OUT
    for parts in (weights, weights | _BIASES):
        theirs = {part: name for name, each in parts.items() for part in each}
        if theirs.keys() == set(names):
            return theirs
    return {}


def _unwrapped(child: object) -> object:
    return _unwrapped(child.module) if isinstance(child, nn.Remat | nn.Tied) else child
