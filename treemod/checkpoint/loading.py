"""`load`: fill a tree from a checkpoint, an array at a time."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from treemod.checkpoint.files import as_path, file_contents
from treemod.checkpoint.filling import (
    Filling,
    Transform,
    as_leaf,
    can_go_without,
    fresh_state,
    redeclared,
    stays_on_host,
    target_of,
)
from treemod.checkpoint.format import Contents, HostArray
from treemod.checkpoint.mappings import mapping_contents
from treemod.checkpoint.matching import Matching, Rename, TorchRename, report
from treemod.checkpoint.peft import check_adapter
from treemod.core.kinds import Rng, is_kind
from treemod.core.paths import Site, rebuild, walk
from treemod.core.storage import flags_of
from treemod.core.wording import brief, listing, printable
from treemod.init.steps import init
from treemod.placement.devices import META, DeviceLike, Target, resolve_device
from treemod.placement.transfers import require_same_on_hosts

T = TypeVar("T")


def load(
    like: T,
    source: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    prefix: str | None = None,
    device: DeviceLike | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    transform: Transform | None = None,
    path: str | os.PathLike[str] | None = None,
) -> T:
    """A copy of `like` with its leaves read from a checkpoint, by path.

    Structure, static fields and dtypes are those of `like`. Entries at paths that a filter took
    out of it are passed over, and a path may gain or lose the level that `Remat` adds. A source
    that treemod did not write need not have keys, caches, logs or metrics: they keep their values,
    and meta keys are made from their paths and the seed that `init` was given.

    Args:
        like: A module or any pytree. It may be meta, or uninitialized if it needs no inputs to
            know its shapes.
        source: A safetensors file, an index of several, or a Hugging Face folder. Or a mapping of
            names to NumPy arrays, JAX arrays or PyTorch tensors, which are copied.
        prefix: Load only the entries beneath this name. It is taken off before `rename` runs.
        device: A device or sharding for every array. By default each goes where `like` is or is
            sharded, and a meta one to JAX's default device.
        strict: If False, load the entries that fit, and warn with a list of the rest.
        rename: Takes an entry's name and gives its path, or None to skip it, or a tuple of paths
            for `transform` to cut it into. `layers.3.kernel` is slice 3 of a `Scan`'s
            `layers.block.kernel`.
        transform: Takes that path and the entry as a NumPy array, and gives the array to load.
        path: Another name for `source`.

    Raises:
        FileNotFoundError: If the checkpoint, or one of its files, is not there.
        ValueError: If a file is damaged, foreign or of a newer format, or if entries are missing,
            unexpected or misshapen. The message lists them all. Also if a PEFT adapter's config
            asks for what the model's `LoRA` layers would not compute.
        TypeError: If a mapping holds something other than arrays, and it is not skipped.

    Examples:
        `like` needs no weights of its own.

        >>> model = tm.nn.Linear(3, features_in=4).init(0)
        >>> tm.save(model, "model.safetensors")
        >>> loaded = tm.load(tm.nn.Linear(3, features_in=4), "model.safetensors")
        >>> np.array_equal(loaded.kernel, model.kernel)
        True

        Take one part of a mapping.

        >>> arrays = {"head.kernel": np.ones((4, 3)), "head.bias": np.ones(3), "step": 7}
        >>> tm.load(model, arrays, prefix="head").bias.tolist()
        [1.0, 1.0, 1.0]
    """
    if (source is None) == (path is None):
        raise TypeError("`tm.load` takes the tree and then one source: a path or a mapping.")
    check_functions(rename, transform)
    device = None if device is None else resolve_device(device)
    if device == META:
        raise ValueError("Cannot load onto meta, which holds no values. Name a real device.")
    with contextlib.ExitStack() as stack:
        contents = _contents(path if source is None else source, stack)
        if prefix is not None:
            contents = contents.beneath(prefix)
        sites = walk(redeclared(_with_shapes(like), device))
        matching = Matching(sites, contents, rename)
        _require_same_checkpoint(matching, device)
        check_adapter(matching)
        if isinstance(rename, TorchRename):
            _require_torch_layout(matching, rename)
        # What `to_torch` gives is foreign too, even once `save` has written it.
        foreign = contents.foreign or isinstance(rename, TorchRename)
        newer = matching.newer_than_file()
        missing = matching.missing(lambda s: s in newer or (foreign and can_go_without(s)))
        filling = Filling(matching, device, transform, strict, bool(missing))
        filling.read()
    faults = report(matching, missing, transform is not None)
    title = contents.title[0].upper() + contents.title[1:]
    if faults and strict:
        verb = "Use" if rename is None and transform is None else "Adjust"
        raise ValueError(
            f"{title} does not fit {brief(like)}.\n{faults}\n{verb} `rename` and `transform` "
            "to adapt entries, or pass `strict=False` to load only those that fit."
        )
    for slot in newer.values():
        filling.values[slot.site] = as_leaf(fresh_state(slot), slot.site, device)
    shapes = filling.finish(foreign)
    if faults:
        if shapes:
            faults += (
                "\nThese are still only shapes, so the model cannot compute yet: "
                f"{printable(listing(shapes))}. Load them from another file, or load into a model "
                "that was initialized for real."
            )
        warnings.warn(f"{title} was loaded in part.\n{faults}", stacklevel=2)
    filled = {site.owner for site in filling.values if site.owner and is_kind(site.kind, Rng)}
    flags = {site: flags_of(site.value)._replace(key_seed=None) for site in filled}
    return rebuild(sites, filling.values, flags)


def _contents(source: object, stack: contextlib.ExitStack) -> Contents:
    if isinstance(source, Mapping):
        return mapping_contents(source)
    takes = "the tree and then a path, or a mapping such as a `state_dict()`"
    return file_contents(as_path(source, "load", takes), stack)


def check_functions(rename: object, transform: object) -> None:
    for name, function in (("rename", rename), ("transform", transform)):
        if function is not None and not callable(function):
            raise TypeError(f"`{name}` is a function, not {brief(function)}.")


def _require_same_checkpoint(matching: Matching, device: Target | None) -> None:
    """Compare, among hosts, the entries and the new keys for the leaves that they share."""

    def targets() -> Iterator[tuple[str, Target | None]]:
        for path, leaf in matching.leaves.items():
            if not stays_on_host(leaf.site, device):
                yield path, target_of(leaf.site, device)

    def entries(paths: list[str]) -> Iterator[HostArray]:
        for path in paths:
            for slot in (matching.leaves[path], *matching.slices[path]):
                for name in sorted(name for name, _ in matching.offers.get(slot.path, ())):
                    yield matching.entries[name].read()

    def new_keys(paths: list[str]) -> Iterator[HostArray]:
        for slot in (matching.leaves[path] for path in paths if path not in matching.offers):
            if is_kind(slot.site.kind, Rng):
                yield fresh_state(slot)

    require_same_on_hosts(targets, entries, "checkpoint")
    require_same_on_hosts(targets, new_keys, "seed")


def _require_torch_layout(matching: Matching, rename: TorchRename) -> None:
    """Refuse entries under treemod's own name for a leaf, which are in its layout already."""
    contents = matching.contents
    if contents.is_file and contents.foreign:
        return
    if ours := [
        repr(name)
        for name, slots in matching.slots.items()
        if any(s.path in rename.relaid and name.rpartition(".")[2] == s.site.field for s in slots)
    ]:
        raise ValueError(
            f"Cannot load {contents.title}: it has {listing(ours, 4)} in treemod's own layout, "
            "which `from_torch` would take for PyTorch's. Load it without `from_torch`."
        )


def _with_shapes(like: T) -> T:
    """`like`, with shapes wherever `init` has yet to put arrays."""
    sites = walk(like)
    roots: dict[Site, None] = {}
    for site in (site for site in sites if site.is_waiting):
        while site.owner is not None:
            site = site.owner
        roots[site] = None
    if not roots:
        return like
    like = rebuild(sites, {s: init(s.value, 0, abstract=True, path=s.path) for s in roots})
    if waiting := [repr(site.path) for site in walk(like) if site.is_waiting]:
        raise ValueError(
            f"Cannot load into {listing(waiting, 4)}, whose shapes are not known yet. Use "
            "`model.to('meta').init(0, inputs)`, which allocates nothing, and for an optimizer "
            "`tm.Optimizer(tx).init(model)`."
        )
    return like
