"""The entries of a parametrized weight, in PyTorch's present spelling and its old one."""

import collections
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray
from treemod.core.paths import join
from treemod.nn.checks import as_axes
from treemod.nn.parametrized import function_field
from treemod.nn.weight_norms import LearnedNorm, PowerIteration, top_vector
from treemod.tools.pytorch.entries import (
    Fetch,
    TorchEntry,
    TorchPlace,
    entry,
    is_within,
    unchanged,
    unwritable,
)

_MERGE = "Take each wrapper off: `model.at[tm.nn.Parametrized].apply(lambda w: w.merged())`."
_LOAD_PLAIN = (
    "Load plain weights into the layer alone, and then wrap it. In PyTorch, "
    "`parametrize.remove_parametrizations` makes them plain."
)


def with_parametrizations(
    entries: list[TorchEntry], places: Mapping[str, TorchPlace]
) -> list[TorchEntry]:
    """`entries`, with those of each raw weight and of its function as PyTorch has them."""
    functions = collections.defaultdict(list)  # the paths of those of each weight
    for path, place in places.items():
        if isinstance(wrapper := place.site.value, nn.Parametrized):
            for name in wrapper._paths:
                functions[join(path, f"layer.{name}")].append(join(path, function_field(name)))
    for path, paths in reversed(functions.items()):  # a function may hold another wrapper
        wrapper, inner, weights, others = places[paths[0].rpartition(".")[0]], [], [], []
        for each in entries:
            is_weight = each.place.path == path and not each.unreadable
            is_inner = is_within(each.place.path, paths[0])
            (weights if is_weight else inner if is_inner else others).append(each)
        entries = others + [
            new._replace(parametrized=True)
            for weight in weights
            for new in (*_plain(weight, wrapper), *_entries(weight, paths, inner, places))
        ]
    return entries


def _plain(weight: TorchEntry, wrapper: TorchPlace) -> Iterator[TorchEntry]:
    """A plain weight is the function's result. Only a name with `layer` in it is the raw one."""
    raw = [n for n in weight.names if any(is_within(n, at) for at in wrapper.beneath("layer"))]
    why = (
        f"it is a plain weight, but {weight.place.described()} is inside a "
        f"{type(wrapper.site.value).__name__}, which would change it. {_LOAD_PLAIN}"
    )
    for name in weight.names:
        yield weight._replace(names=[name], write=None, unreadable="" if name in raw else why)


def _names(weight: TorchEntry, *forms: str) -> list[str]:
    parts = (name.rpartition(".") for name in weight.names)
    return [join(layer, form.format(name)) for layer, _, name in parts for form in forms]


def _entries(
    weight: TorchEntry,
    functions: list[str],
    inner: list[TorchEntry],
    places: Mapping[str, TorchPlace],
) -> list[TorchEntry]:
    place, function = weight.place, functions[0]
    f = places[function].site.value if function in places else None
    if isinstance(f, LearnedNorm):
        entries = _weight_norm(weight, f, places[join(function, "scale")])
    elif isinstance(f, PowerIteration):
        entries = _spectral_norm(weight, places[join(function, "u")])
    else:
        entries = [weight._replace(names=_names(weight, "parametrizations.{}.original"))]
        for each in inner:
            name = each.names[0].removeprefix(places[function].names[0])
            names = [old + name for old in _names(weight, "parametrizations.{}.0")]
            entries.append(each._replace(names=[*names, *each.names]))
    if why := _difference(weight, functions, f):
        return [
            each._replace(
                write=unwritable(place, f"{why}. {_MERGE}"),
                unreadable=f"{place.described()} differs from PyTorch's: {why}. {_LOAD_PLAIN}",
            )
            for each in entries
        ]
    if place.beside("kernel_multiplier") in places:
        refuse = unwritable(place, f"its mask comes after its weight's function. {_MERGE}")
        return [each._replace(write=refuse) for each in entries]
    return entries


def _difference(weight: TorchEntry, functions: list[str], f: object) -> str:
    """Why PyTorch has no such parametrization, if it has none."""
    place, layer = weight.place, weight.place.layer
    if len(functions) > 1:
        return f"{place.site.local_path!r} goes through several functions"
    if isinstance(layer, nn.GRU | nn.LSTM) and place.site.field.endswith("bias"):
        return "its function works on a bias, which PyTorch keeps in two parts"
    if place.site.field == "kernel_multiplier":
        return "its function works on a mask"
    if isinstance(f, LearnedNorm) and len(_axes(f)) > 1:
        return "its norm keeps several `feature_axes`, and PyTorch's keeps one"
    if isinstance(layer, nn.ConvTranspose) and place.site.field == "kernel":
        regrouped = layer._groups() > 1 and not layer.transpose_kernel
        if isinstance(f, LearnedNorm) and regrouped:
            return "without `transpose_kernel`, its norms are of other parts of a grouped kernel"
        if isinstance(f, PowerIteration) and (regrouped or layer.transpose_kernel):
            return "with groups or `transpose_kernel`, its spectral norm is of another matrix"
    rank = len(getattr(place.site.value, "shape", None) or ()) - len(place.site.stacks)
    if isinstance(f, PowerIteration) and weight.layout.write is unchanged and rank > 2:
        return "its spectral norm keeps the weight's last axis, and PyTorch's the first"
    return ""


def _axes(norm: LearnedNorm) -> tuple[int, ...]:
    return as_axes(norm, "feature_axes", norm.feature_axes) or ()


def _weight_norm(weight: TorchEntry, norm: LearnedNorm, scale: TorchPlace) -> list[TorchEntry]:
    """PyTorch's scale has the weight's axes, of length 1 but for one; or it has none."""
    axis = next(iter(_axes(norm)), None)

    def read(theirs: HostArray) -> HostArray:
        if axis is None or theirs.ndim <= scale.stacked:
            return theirs
        ours = weight.layout.read(theirs)
        shape = (*ours.shape[: scale.stacked], ours.shape[scale.stacked :][axis])
        if np.prod(shape) != ours.size:
            raise ValueError(
                f"The WeightNorm of {weight.place.described()} has a norm for each index of axis "
                f"{axis}, but PyTorch's scale has the shape {ours.shape} in this layout. Give it "
                f"`feature_axes={int(np.argmax(ours.shape[scale.stacked :]))}`."
            )
        return ours.reshape(shape)

    def write(at: Fetch) -> HostArray:
        if axis is None:
            return at(scale.path)
        shape = [1] * at(weight.place.path).ndim
        shape[axis] = -1
        return weight.layout.write(at(scale.path).reshape(shape))

    magnitude = entry(scale, _names(weight, "parametrizations.{}.original0", "{}_g"))
    return [
        magnitude._replace(reads={scale.path: read}, write=write),
        weight._replace(names=_names(weight, "parametrizations.{}.original1", "{}_v")),
    ]


def _spectral_norm(weight: TorchEntry, u: TorchPlace) -> list[TorchEntry]:
    """PyTorch takes no step in `eval()` mode, so it is given the kernel's own singular vectors."""

    def vectors(at: Fetch) -> tuple[HostArray, HostArray]:
        raw, ours = at(weight.place.path), at(u.path)
        matrix = raw.reshape(-1, len(ours)).astype(np.float32)
        last = np.asarray(top_vector(jnp.asarray(matrix), jnp.asarray(ours)))
        other = matrix.astype(np.float64) @ last
        other /= np.linalg.norm(other) or 1
        other = weight.layout.write(other.reshape(*raw.shape[:-1], 1)).ravel()
        return last.astype(ours.dtype), other.astype(ours.dtype)

    # Our `u` runs along the last axis. That is PyTorch's first, unless the layouts are the same.
    ours, other = "vu" if weight.layout.write is unchanged else "uv"
    stored, derived = (
        entry(u, _names(weight, f"parametrizations.{{}}.0._{name}", f"{{}}_{name}"))
        for name in (ours, other)
    )
    return [
        weight._replace(names=_names(weight, "parametrizations.{}.original", "{}_orig")),
        stored._replace(write=lambda at: vectors(at)[0]),
        derived._replace(reads={}, write=lambda at: vectors(at)[1]),
    ]
