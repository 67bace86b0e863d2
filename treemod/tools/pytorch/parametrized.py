"""List PyTorch's entries for the weights in a `Parametrized`, a `WeightNorm` or a `SpectralNorm`.

Such a layer stores a raw weight, and uses the result of a function of it. PyTorch has two ways to
name the parts: `parametrizations.weight.original`, and the older `weight_orig` or `weight_v`.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping

import jax.numpy as jnp
import numpy as np

from treemod import nn
from treemod.checkpoint.format import HostArray
from treemod.core.paths import join, lineage
from treemod.nn.checks import as_axes
from treemod.nn.parametrized import function_field
from treemod.nn.weight_norms import LearnedNorm, PowerIteration, top_vector
from treemod.tools.pytorch.entries import (
    FetchArray,
    TorchEntry,
    TorchPlace,
    is_within,
    make_entry,
    refuse_writing,
    unchanged,
)

_MERGE = "Take each wrapper off: `model.at[tm.nn.Parametrized].apply(lambda w: w.merged())`."
_LOAD_PLAIN = (
    "Load plain weights into the layer alone, and then wrap it. In PyTorch, "
    "`parametrize.remove_parametrizations` makes them plain."
)


def rewrite_parametrized(
    entries: list[TorchEntry], places: Mapping[str, TorchPlace]
) -> list[TorchEntry]:
    """Replace the entries of each raw weight and of its function with those that PyTorch has."""
    functions = collections.defaultdict(list)  # their paths, by the path of the weight
    for path, place in places.items():
        if isinstance(wrapper := place.site.value, nn.Parametrized):
            for name in wrapper._paths:
                functions[join(path, f"layer.{name}")].append(join(path, function_field(name)))
    if not functions:
        return entries
    kept: dict[int, TorchEntry] = {}
    beneath = collections.defaultdict(list)  # the numbers of the entries at or beneath each path
    numbers = itertools.count()

    def add(each: TorchEntry) -> None:
        kept[number := next(numbers)] = each
        for root in lineage(each.place.path):
            beneath[root].append(number)

    for each in entries:
        add(each)
    for path, paths in reversed(functions.items()):  # inner first: a function may hold a wrapper
        wrapper = places[paths[0].rpartition(".")[0]]
        here = [n for n in beneath[path] if n in kept and kept[n].place.path == path]
        weights = [kept.pop(n) for n in here if not kept[n].read_error]
        inner = [kept.pop(n) for n in beneath[paths[0]] if n in kept]
        for weight in weights:
            plain = _refuse_plain_names(weight, wrapper)
            for new in (*plain, *_function_entries(weight, paths, inner, places)):
                add(new._replace(parametrized=True))
    return list(kept.values())


def _refuse_plain_names(weight: TorchEntry, wrapper: TorchPlace) -> Iterator[TorchEntry]:
    """Entries that refuse a plain name, such as `fc.weight`, which holds the function's result.

    A name that goes through the wrapper's `layer` field does mean the raw weight, and is read.
    """
    raw = [
        n
        for n in weight.names
        if any(is_within(n, root) for root in wrapper.names_beneath("layer"))
    ]
    why = (
        f"it is a plain weight, but {weight.place.describe_layer()} is inside a "
        f"{type(wrapper.site.value).__name__}, which would change it. {_LOAD_PLAIN}"
    )
    for name in weight.names:
        yield weight._replace(names=[name], write=None, read_error="" if name in raw else why)


def _format_names(weight: TorchEntry, *forms: str) -> list[str]:
    """The weight's names, with the last level of each put into each of these format strings."""
    parts = (name.rpartition(".") for name in weight.names)
    return [join(layer, form.format(name)) for layer, _, name in parts for form in forms]


def _function_entries(
    weight: TorchEntry,
    functions: list[str],
    inner: list[TorchEntry],
    places: Mapping[str, TorchPlace],
) -> list[TorchEntry]:
    """The entries of one raw weight and its function. `inner` has the function's own entries."""
    place, function = weight.place, functions[0]
    f = places[function].site.value if function in places else None
    if isinstance(f, LearnedNorm):
        entries = _weight_norm_entries(weight, f, places[join(function, "scale")])
    elif isinstance(f, PowerIteration):
        entries = _spectral_norm_entries(weight, places[join(function, "u")])
    else:
        entries = [weight._replace(names=_format_names(weight, "parametrizations.{}.original"))]
        for each in inner:
            name = each.names[0].removeprefix(places[function].names[0])
            names = [old + name for old in _format_names(weight, "parametrizations.{}.0")]
            entries.append(each._replace(names=[*names, *each.names]))
    if why := _why_torch_differs(weight, functions, f):
        return [
            each._replace(
                write=refuse_writing(place, f"{why}. {_MERGE}"),
                read_error=f"{place.describe_layer()} differs from PyTorch's: {why}. {_LOAD_PLAIN}",
            )
            for each in entries
        ]
    if place.sibling_path("kernel_multiplier") in places:
        refuse = refuse_writing(place, f"its mask comes after its weight's function. {_MERGE}")
        return [each._replace(write=refuse) for each in entries]
    return entries


def _why_torch_differs(weight: TorchEntry, functions: list[str], f: object) -> str:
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
    """The axes of the weight that have a norm for each index."""
    return as_axes(norm, "feature_axes", norm.feature_axes) or ()


def _weight_norm_entries(
    weight: TorchEntry, norm: LearnedNorm, scale: TorchPlace
) -> list[TorchEntry]:
    """The entries of a weight norm: its scale, and its raw weight.

    PyTorch's scale has as many axes as the weight, all but one of length 1, or else is a scalar.
    """
    axis = next(iter(_axes(norm)), None)

    def read(theirs: HostArray) -> HostArray:
        if axis is None or theirs.ndim <= scale.stack_axes:
            return theirs
        ours = weight.layout.read(theirs)
        shape = (*ours.shape[: scale.stack_axes], ours.shape[scale.stack_axes :][axis])
        if np.prod(shape) != ours.size:
            raise ValueError(
                f"The WeightNorm of {weight.place.describe_layer()} has a norm for each index of "
                f"axis {axis}, but PyTorch's scale has the shape {ours.shape} in this layout. Give "
                f"it `feature_axes={int(np.argmax(ours.shape[scale.stack_axes :]))}`."
            )
        return ours.reshape(shape)

    def write(fetch: FetchArray) -> HostArray:
        if axis is None:
            return fetch(scale.path)
        shape = [1] * fetch(weight.place.path).ndim
        shape[axis] = -1
        return weight.layout.write(fetch(scale.path).reshape(shape))

    magnitude = make_entry(scale, _format_names(weight, "parametrizations.{}.original0", "{}_g"))
    return [
        magnitude._replace(reads={scale.path: read}, write=write),
        weight._replace(names=_format_names(weight, "parametrizations.{}.original1", "{}_v")),
    ]


def _spectral_norm_entries(weight: TorchEntry, u: TorchPlace) -> list[TorchEntry]:
    """The entries of a spectral norm: its raw weight, and two singular vectors.

    PyTorch does not refine the vectors in `eval()` mode, so we write the kernel's true ones.
    """

    def vectors(fetch: FetchArray) -> tuple[HostArray, HostArray]:
        raw, ours = fetch(weight.place.path), fetch(u.path)
        matrix = raw.reshape(-1, len(ours)).astype(np.float32)
        last = np.asarray(top_vector(jnp.asarray(matrix), jnp.asarray(ours)))
        other = matrix.astype(np.float64) @ last
        other /= np.linalg.norm(other) or 1
        other = weight.layout.write(other.reshape(*raw.shape[:-1], 1)).ravel()
        return last.astype(ours.dtype), other.astype(ours.dtype)

    # Our `u` runs along the last axis. That is PyTorch's first, unless the layouts are the same.
    ours, other = "vu" if weight.layout.write is unchanged else "uv"
    stored, derived = (
        make_entry(u, _format_names(weight, f"parametrizations.{{}}.0._{name}", f"{{}}_{name}"))
        for name in (ours, other)
    )
    return [
        weight._replace(names=_format_names(weight, "parametrizations.{}.original", "{}_orig")),
        stored._replace(write=lambda fetch: vectors(fetch)[0]),
        derived._replace(reads={}, write=lambda fetch: vectors(fetch)[1]),
    ]
