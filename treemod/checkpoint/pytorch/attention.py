"""The entries of `torch.nn.MultiheadAttention`, as those of our `Linear` children."""

from collections.abc import Mapping

from treemod import nn

PROJECTIONS = ("query", "key", "value")

_WEIGHTS = {"in_proj_weight": ("query.weight", "key.weight", "value.weight")}
_WEIGHTS_APART = {f"{name[0]}_proj_weight": (f"{name}.weight",) for name in PROJECTIONS}
_OUT = {"out_proj.weight": ("out.weight",)}
_BIASES = {"in_proj_bias": ("query.bias", "key.bias", "value.bias"), "out_proj.bias": ("out.bias",)}

PARTS = _WEIGHTS | _WEIGHTS_APART | _OUT | _BIASES


def torch_names(layer: nn.MultiHeadAttention, owners: Mapping[str, object]) -> dict[str, str]:
    """What PyTorch's layer calls each entry, given with its layer; nothing if it has no such."""
    is_plain = not layer.rotary and layer._option("scale") is None
    if not is_plain or layer.num_kv_heads != layer.num_heads:
        return {}
    query, key, value, out = (
        child.features_in if isinstance(child := owners.get(f"{name}.weight"), nn.Linear) else None
        for name in (*PROJECTIONS, "out")
    )
    weights = (_WEIGHTS if query == key == value else _WEIGHTS_APART) | _OUT
    for parts in (weights, weights | _BIASES):
        theirs = {part: name for name, each in parts.items() for part in each}
        if theirs.keys() == owners.keys() and query == out == layer.features_out:
            return theirs
    return {}
