"""`from_torch`: PyTorch's names and layouts, worked out from the type of each layer."""

from typing import Any, TypedDict

import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray
from treemod.checkpoint.leaves import slices_of
from treemod.checkpoint.loading import Transform, check_functions
from treemod.checkpoint.renaming import Rename, renamed
from treemod.core.paths import Role, Site, join, walk
from treemod.core.storage import is_module
from treemod.core.wording import brief
from treemod.edit.selectors import Selector, select

_KERNELS = (nn.Linear, nn.Conv, nn.ConvTranspose)
_NORMS = (nn.BatchNorm, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)

# For each type of layer, what PyTorch calls its leaves.
_NAMES: list[tuple[type | tuple[type, ...], dict[str, str]]] = [
    (_KERNELS, {"kernel": "weight"}),
    (nn.Embed, {"embedding": "weight"}),
    (_NORMS, {"scale": "weight"}),
    (nn.BatchNorm, {"mean": "running_mean", "var": "running_var"}),
]

# The entries of `torch.nn.MultiheadAttention`, as those of our `Linear` children.
_ATTENTION = {
    "in_proj_weight": ("query.weight", "key.weight", "value.weight"),
    "in_proj_bias": ("query.bias", "key.bias", "value.bias"),
    "q_proj_weight": ("query.weight",),
    "k_proj_weight": ("key.weight",),
    "v_proj_weight": ("value.weight",),
    "out_proj.weight": ("out.weight",),
    "out_proj.bias": ("out.bias",),
}

# The children that add a level to a path, where PyTorch's has none.
_WRAPPED = ((nn.Tied, "module"), (nn.Remat, "module"), (nn.LoRA, "base"))


class _Options(TypedDict):
    rename: Rename
    transform: Transform


def from_torch(
    model: Any,
    *,
    rename: Rename | None = None,
    transform: Transform | None = None,
    keep_layout: "Selector | None" = None,
) -> _Options:
    """The `rename` and `transform` that load PyTorch's weights into `model`.

    Use it as `tm.load(model, path, **tm.from_torch(model))`. By the type of each layer, `weight`
    becomes `kernel`, `scale` or `embedding`, kernels get our order of axes, and `running_mean` and
    `running_var` become `mean` and `var`. Names may leave out the level that `Tied`, `Remat` and
    `LoRA` add, and count the copies in a `Scan` as in a list.

    Args:
        model: The tree to be loaded. It may be meta or uninitialized.
        rename: Runs first, to match the layers up: `"fc.weight"` to `"head.weight"`. It may give
            None to skip an entry, or a tuple of names to split a fused one among those layers, in
            order, by their output widths.
        transform: Runs first, on a leaf's path and the whole entry in PyTorch's layout.
        keep_layout: Selects the layers whose kernels the file holds in our layout already, as
            with `(in, out)` in Hugging Face's `Conv1D`.

    Examples:
        PyTorch stores a dense layer's `weight` as `(out, in)`.

        >>> from safetensors.numpy import save_file
        >>> save_file({"weight": np.float32([[1, 2]]), "bias": np.float32([0])}, "fc.safetensors")
        >>> layer = tm.nn.Linear(1, features_in=2)
        >>> tm.load(layer, "fc.safetensors", **tm.from_torch(layer)).kernel.tolist()
        [[1.0], [2.0]]
    """
    check_functions(rename, transform)
    sites = walk(model)
    if not any(is_module(site.value) for site in sites):
        raise TypeError(f"`from_torch` takes the model to be loaded, not {brief(model)}.")
    kept = set() if keep_layout is None else select([keep_layout], sites)
    converter = _Converter(sites, kept, rename, transform)
    return {"rename": converter.rename, "transform": converter.transform}


class _Converter:
    def __init__(
        self, sites: list[Site], kept: set[Site], rename: Rename | None, transform: Transform | None
    ) -> None:
        self.kept = kept
        self.own_rename, self.own_transform = rename, transform
        self.sites: dict[str, Site] = {}  # by the path of each leaf and slice
        self.paths: dict[str, str] = {}  # by each name that may stand for it
        self.expansions: dict[str, tuple[str, ...]] = {}
        self.fused: dict[str, tuple[str, ...]] = {}  # all the paths that share a path's entry
        for site in sites:
            if site.role is not Role.BRANCH:
                for path in (site.path, *slices_of(site)):
                    self._learn(site, path)

    def _learn(self, site: Site, path: str) -> None:
        spellings = (path, _unwrapped(site, path))
        if site.role is not Role.MODULE:
            self.sites[path] = site
            for spelling in spellings:
                self.paths[_torch_name(site, spelling)] = self.paths[spelling] = path
        elif isinstance(site.value, nn.BatchNorm):
            self.expansions |= {join(layer, "num_batches_tracked"): () for layer in spellings}
        elif isinstance(site.value, nn.MultiHeadAttention):
            self.expansions |= {
                join(layer, name): tuple(join(layer, part) for part in parts)
                for layer in spellings
                for name, parts in _ATTENTION.items()
            }

    def rename(self, name: str) -> tuple[str, ...]:
        paths = tuple(
            self.paths.get(part, part)
            for given in renamed(self.own_rename, name)
            for part in self.expansions.get(given, (given,))
        )
        self.fused |= dict.fromkeys(paths, paths)
        return paths

    def transform(self, path: str, array: Any) -> Any:
        if self.own_transform is not None and (array := self.own_transform(path, array)) is None:
            return None  # `load` raises the error for this
        array, site = np.asarray(array), self.sites.get(path)
        layer = _layer(site)
        axis = 0  # the axis of the output features
        if site is not None and site.field == "kernel" and isinstance(layer, _KERNELS):
            stacked = len(site.stacks) if path == site.path else 0
            array = array if site in self.kept else _kernel(layer, array, stacked)
            axis = -2 if getattr(layer, "transpose_kernel", False) else -1
        siblings = self.fused.get(path, ())
        if len(siblings) < 2 or array.ndim < max(1, -axis):
            return array
        # Cut in proportion to the widths. If the entry's size is wrong, `load` reports the parts.
        widths = [getattr(_layer(self.sites.get(each)), "features_out", 1) for each in siblings]
        cuts = np.cumsum(widths)[:-1] * array.shape[axis] // sum(widths)
        return np.split(array, cuts, axis)[siblings.index(path)]


def _layer(site: Site | None) -> Any:
    return site.owner.value if site and site.owner else None


def _torch_name(site: Site, path: str) -> str:
    for types, names in _NAMES:
        if isinstance(_layer(site), types) and site.local_path in names:
            return path.removesuffix(site.local_path) + names[site.local_path]
    return path


def _unwrapped(site: Site, path: str) -> str:
    """The path of `site`, or of one of its slices, without the levels that wrappers add."""
    parts = path.split(".")
    while (parent := site.parent) is not None:
        if any(site.key == key and isinstance(parent.value, cls) for cls, key in _WRAPPED):
            del parts[site.path.count(".")]
        site = parent
    return ".".join(parts)


def _kernel(layer: Any, weight: HostArray, stacked: int) -> HostArray:
    """From `(out, in, *window)`, or a transposed convolution's `(in, out, *window)`."""
    rank = len(getattr(layer, "kernel_size", ()))
    if weight.ndim != stacked + 2 + rank:
        return weight  # its rank is wrong, which `load` reports with the other faults
    kernel = np.moveaxis(weight, (stacked, stacked + 1), (-1, -2))
    if isinstance(layer, nn.ConvTranspose) and not layer.transpose_kernel:
        return np.flip(kernel, tuple(range(stacked, stacked + rank))).swapaxes(-1, -2)
    return kernel
