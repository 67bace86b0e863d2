"""`load`: fill a tree with the arrays of a checkpoint."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from treemod.checkpoint.files import as_path, open_checkpoint
from treemod.checkpoint.filling import (
    Filling,
    Transform,
    declare_real_devices,
    is_optional_state,
    make_fresh_state,
    make_leaf,
    stays_on_host,
    target_of,
)
from treemod.checkpoint.format import Contents, HostArray
from treemod.checkpoint.mappings import open_mapping
from treemod.checkpoint.matching import Matching, Rename, TorchRename, describe_mismatches
from treemod.checkpoint.peft import check_adapter
from treemod.core.kinds import Parameter, Rng, is_kind
from treemod.core.paths import Role, Site, pass_down, rebuild, walk
from treemod.core.storage import flags_of
from treemod.core.wording import brief, listing, printable, warn
from treemod.init.steps import init
from treemod.placement.devices import META, DeviceLike, Target, resolve_device
from treemod.placement.transfers import require_same_on_hosts
from treemod.tracebacks import entry_point

T = TypeVar("T")


@entry_point
def load(
    like: T,
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    prefix: str | None = None,
    device: DeviceLike | None = None,
    strict: bool = True,
    rename: Rename | None = None,
    transform: Transform | None = None,
) -> T:
    """A copy of `like` with its leaves read from a checkpoint, by path.

    Structure, static fields and dtypes are those of `like`. Arrays are read one at a time, so
    there is no second copy of the model in memory. A load that takes over a second shows a progress
    bar in a terminal or a notebook.

    Args:
        like: A module or any pytree. It may be meta, or uninitialized if it needs no inputs to
            know its shapes.
        source: A safetensors file, an index of several, or a Hugging Face folder. Or a flat mapping
            of names to NumPy arrays, JAX arrays, PyTorch tensors or Python numbers, which are
            copied. For a `.npz`, `.pt` or `.bin` file, the error gives the line that opens it as a
            mapping, such as `tm.load(model, numpy.load("head.npz"))`.
        prefix: Load only the entries beneath this name, which must match some. It is taken off
            before `rename` runs. If the names differ by a prefix, the error says what to pass.
        device: A device or sharding for every array. By default each goes where `like` is or is
            sharded, a meta one to JAX's default device, and that of an uninitialized model where
            `init` would put it.
        strict: If False, load the entries that fit, and warn with a list of the rest. The other
            leaves stay as they are in `like`. If that was meta or uninitialized, they are still
            shapes, and the warning names them.
        rename: Takes an entry's name and gives its path, or a tuple of paths for `transform` to
            cut it into. None skips the entry, even one whose dtype cannot be read.
            `layers.3.kernel` is slice 3 of a `Scan`'s `layers.block.kernel`.
        transform: Takes that path and the entry as a NumPy array, and gives the array to load.

    Raises:
        FileNotFoundError: If the checkpoint, or one of its files, is not there.
        ValueError: If a file is damaged, is not safetensors or is of a newer format, or if entries
            are missing, unexpected or misshapen. The message lists them all. Also if a PEFT
            adapter's config asks for what the model's `LoRA` layers would not compute.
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

    **Which leaf an entry fills.**

    - Entries are skipped where a filter took leaves out of `like`. `tm.Nothing()` in `like` skips
      a whole subtree. But if the filter keeps just the trainable weights, it is an error if a file
      that `tm.save` wrote has some frozen weights and not others, unless you give `rename` or
      `strict=False`.
    - An entry that matches no path fills the one leaf whose path differs only by the `module`
      levels that `Remat` adds. But in a source that treemod did not write, a leading `module.`
      needs `prefix`.
    - An entry for the alias of a tie is accepted if it equals the entry for the tie's source, after
      `transform` has run on both. Otherwise it is unexpected.
    - `safetensors.torch.save_model` stores a shared tensor once, and notes its other names in the
      metadata. Those names fill the leaves that no entry fills.
    - A source that treemod did not write need not have keys, caches, logs or metrics, which then
      keep their values. In a meta model, keys are made from their paths and the seed that `init`
      was given, and logs and metrics become zeros. Add its cache after loading.

    **Hugging Face folders.** From a folder, such as `huggingface_hub.snapshot_download` returns,
    the first of these that is there is read:

    1. The file that `transformers_weights` names in `config.json`. It is an error if that file is
       missing, or if the config is not JSON.
    2. `model.safetensors` or its index, and then the same for `diffusion_pytorch_model`.
    3. The only other `*.safetensors.index.json`.
    4. `adapter_model.safetensors`, and then `pytorch_lora_weights.safetensors`.
    5. The only other file or index. A copy at another precision, such as `vae.fp16.safetensors`
       beside `vae.safetensors`, does not count.

    If that leaves a choice, it is an error, as in a folder that holds both a file and shards. To
    choose, or to load a variant or an adapter beside its base, name the file or its index.

    **Limits.** An index may name only files inside its folder. A file's header, an index or a
    config may have up to 100,000,000 bytes, nested 64 levels deep. One file is open at a time, and
    none is mapped into memory.

    **Several hosts.** The entries of arrays that hosts share are read a second time, for a checksum
    that shows they all have the same values. To load on one host alone, give `device="cpu"`.
    """
    check_functions(rename, transform)
    device = None if device is None else resolve_device(device)
    if device == META:
        raise ValueError("Cannot load onto meta, which holds no values. Name a real device.")
    with contextlib.ExitStack() as stack:
        contents = _open_source(source, stack)
        if prefix is not None:
            contents = contents.beneath(prefix)
        sites = walk(declare_real_devices(_with_shapes(like), device))
        matching = Matching(sites, contents, rename)
        _require_same_checkpoint(matching, device)
        check_adapter(matching)
        if strict and rename is None and not contents.is_external:
            _require_same_freezing(matching)
        if isinstance(rename, TorchRename):
            _require_torch_layout(matching, rename)
        # PyTorch's entries count as external even in a file that `tm.save` wrote.
        is_external = contents.is_external or isinstance(rename, TorchRename)
        added = matching.find_added_state()
        missing = matching.find_missing(
            lambda s: s in added or (is_external and is_optional_state(s))
        )
        filling = Filling(matching, device, transform, strict, bool(missing))
        filling.read()
    faults = describe_mismatches(matching, missing, transform is not None)
    title = contents.title[0].upper() + contents.title[1:]
    if faults and strict:
        verb = "Use" if rename is None and transform is None else "Adjust"
        raise ValueError(
            f"{title} does not fit {brief(like)}.\n{faults}\n{verb} `rename` and `transform` "
            "to adapt entries, or pass `strict=False` to load only those that fit."
        )
    for slot in added.values():
        filling.values[slot.site] = make_leaf(make_fresh_state(slot), slot.site, device)
    still_meta = filling.finish(is_external)
    if faults:
        if still_meta:
            faults += (
                "\nThese are still only shapes, so the model cannot compute yet: "
                f"{printable(listing(still_meta))}. Load them from another file, or load into a "
                "model that was initialized for real."
            )
        warn(f"{title} was loaded in part.\n{faults}")
    # A meta `init` left its seed on each module with keys. Drop it where the keys now have values.
    filled = {site.owner for site in filling.values if site.owner and is_kind(site.kind, Rng)}
    flags = {site: flags_of(site.value)._replace(key_seed=None) for site in filled}
    return rebuild(sites, filling.values, flags)


def _open_source(source: object, stack: contextlib.ExitStack) -> Contents:
    if isinstance(source, Mapping):
        return open_mapping(source)
    takes = "the tree and then a path, or a mapping such as a `state_dict()`"
    return open_checkpoint(as_path(source, "load", takes), stack)


def check_functions(rename: object, transform: object) -> None:
    """Raise unless `rename` and `transform` are each a function or None."""
    for name, function in (("rename", rename), ("transform", transform)):
        if function is not None and not callable(function):
            raise TypeError(f"`{name}` is a function, not {brief(function)}.")


def _require_same_checkpoint(matching: Matching, device: Target | None) -> None:
    """Raise if hosts that share a leaf have different entries for it, or would make other keys."""

    def targets() -> Iterator[tuple[str, Target | None]]:
        for path, leaf in matching.leaves.items():
            if not stays_on_host(leaf.site, device):
                yield path, target_of(leaf.site, device)

    def entries(paths: list[str]) -> Iterator[HostArray]:
        for path in paths:
            for slot in (matching.leaves[path], *matching.slices[path]):
                for name in sorted(name for name, _ in matching.entries_for.get(slot.path, ())):
                    yield matching.entries[name].read()

    def new_keys(paths: list[str]) -> Iterator[HostArray]:
        for slot in (matching.leaves[path] for path in paths if path not in matching.entries_for):
            if is_kind(slot.site.kind, Rng):
                yield make_fresh_state(slot)

    require_same_on_hosts(targets, entries, "checkpoint")
    require_same_on_hosts(targets, new_keys, "seed")


def _require_same_freezing(matching: Matching) -> None:
    """Refuse to load a file of trained weights into `trainable_parameters()` that lack some."""
    root = matching.sites[0]
    outermost = pass_down(matching.sites, root, lambda site, above: above if site.owner else site)
    weights: dict[Site, list[Site]] = collections.defaultdict(list)  # by that module
    for site in matching.sites:
        is_weight = site.role in (Role.LEAF, Role.HOLE) and is_kind(site.kind, Parameter)
        if is_weight and site.path not in matching.ties:
            weights[outermost[site.owner]].append(site)
    in_file = set(matching.skipped.values())
    for sites in weights.values():
        if any(site.frozen != (site.role is Role.HOLE) for site in sites):
            continue  # the user chose these weights by some other filter
        skipped = [repr(site.path) for site in sites if site in in_file]
        absent = [site.path for site in sites if site.frozen and site not in in_file]
        if skipped and absent:
            raise ValueError(
                f"Cannot load {matching.contents.title}: it lacks the frozen {absent[0]!r}, so it "
                f"may hold only what was trained, but {listing(skipped, 4)} would be skipped for "
                "being frozen. Freeze the model as it was for training, or have `rename` give None "
                "for the entries to skip."
            )


def _require_torch_layout(matching: Matching, rename: TorchRename) -> None:
    """Refuse entries that treemod saved, whose axes `from_torch` would reorder by mistake.

    They are known by their names, which end in our own field, such as `kernel`.
    """
    contents = matching.contents
    if contents.is_file and contents.is_external:
        return
    if ours := [
        repr(name)
        for name, slots in matching.slots_by_entry.items()
        if any(
            s.path in rename.converted_paths and name.rpartition(".")[2] == s.site.field
            for s in slots
        )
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
