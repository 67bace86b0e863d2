"""`Module`, the base class. Its methods hold the documentation, and call functions elsewhere."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np
from numpy.typing import DTypeLike

from treemod import pickling
from treemod.core import MISSING, kinds, paths, storage
from treemod.core.fields import Schema
from treemod.define import classes
from treemod.edit import leaves, modes, surgery
from treemod.edit.selectors import Selector
from treemod.init.steps import init, init_in_place
from treemod.placement import autocast, declared, moving
from treemod.placement.devices import DeviceLike
from treemod.placement.moving import safe_to
from treemod.placement.sharding import Rules
from treemod.run import attributes, call
from treemod.run.apply import apply
from treemod.run.arguments import Method
from treemod.run.attributes import construct
from treemod.run.keys import KeyLike
from treemod.run.runs import edited, run_for
from treemod.run.scope import is_training
from treemod.summary import outline
from treemod.summary.summary import Summary
from treemod.summary.tabulate import notebook_html, tabulate
from treemod.tracebacks import entry_points


@dataclass_transform(
    eq_default=False,
    field_specifiers=(dataclasses.field, kinds.node, kinds.static, kinds.TreePart.node),
)
class _ModuleMeta(classes.NodeMeta):
    if not TYPE_CHECKING:

        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return construct(cls, args, kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "__call__":  # from a class decorator, or a patch
            call.wrap_call(cls)


# `Module` has no `__slots__`, so that it provides the `__dict__`. If a subclass provided it, Python
# 3.14's `dataclass(slots=True)` would take it away.
@entry_points
class Module(storage.Node, metaclass=_ModuleMeta):
    """An immutable pytree of arrays, settings and other modules.

    Annotate fields to get a dataclass's constructor, or write `__init__`. Declare the fields that
    hold arrays with a kind, such as `tm.Parameter.node()`. Every constructor also takes the
    keywords `name`, `device` and `dtype`, and a field of such a name sets the same thing.

    An unpickled model goes back to its declared device. If the machine lacks that device, it warns
    and uses the default one. On several hosts, a model that was declared on another host's device,
    or on a mesh within that host, opens on this host's devices with the same indices.

    Attributes:
        name: A label for profiles and summaries; by default the class name in snake case.
        device: Where the parameters are, else the other arrays, else the declared device, else
            JAX's default. A sharding if the model is sharded; the declared device under a trace.
            If the parameters are on several devices, that of the first.
        dtype: The dtype of the first floating parameter, else of another floating array, else the
            declared dtype, else float32.
        autocast: Set it to False on a class to keep its calls out of mixed precision.

    Examples:
        A module is a pytree. Its arrays are the leaves, and its settings are in the treedef.

        >>> class Block(tm.Module):
        ...     features: int
        ...     def __post_init__(self):
        ...         self.dense = tm.nn.Linear(self.features)
        ...     def __call__(self, x):
        ...         return jax.nn.relu(self.dense(x))
        >>> model = Block(3).init(0, np.ones(4))
        >>> [leaf.shape for leaf in jax.tree.leaves(model)]
        [(4, 3), (3,)]
    """

    autocast: ClassVar[bool] = True

    if TYPE_CHECKING:
        # `Any`, so that `model.device.platform` needs no narrowing and a subclass may retype these.
        name: Any = dataclasses.field(default=None, kw_only=True)
        device: Any = dataclasses.field(default=None, kw_only=True)
        dtype: Any = dataclasses.field(default=None, kw_only=True)
        # Lets a field typed `Module` be called. Unlike a method, `Any` accepts every override.
        __call__: Any = dataclasses.field(init=False, kw_only=True)
    else:
        # Hidden from type checkers, which would otherwise accept any misspelt attribute.
        __getattribute__ = attributes.read
        __setattr__ = attributes.write
        __delattr__ = attributes.delete
        name = property(lambda self: storage.flags_of(self).name or call.default_name(type(self)))
        device = property(declared.device_of)
        dtype = property(declared.dtype_of)

    @classes.generated
    def __init__(
        self,
        *,
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.name, self.device, self.dtype = name, device, dtype

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        classes.define(cls)
        call.wrap_call(cls)

    # Flags

    @property
    def training(self) -> bool:
        """True until `eval()`."""
        return is_training(self)

    @property
    def initialized(self) -> bool:
        """Whether `init` has nothing left to do, in this module or beneath it."""
        return storage.is_initialized(self)

    @property
    def frozen(self) -> bool:
        """Whether the module was frozen whole, which makes BatchNorm and Dropout act as in eval."""
        return storage.flags_of(self).frozen

    def train(self, *selectors: Selector | bool, mode: bool = True) -> Self:
        """A copy with `training` set to `mode` in the selected modules and beneath, or in all.

        Selectors are module classes and globs, alone or combined. `train(False)` is `eval()`.
        A kind, a predicate, or a selection with no module in it is an error.

        Examples:
            Predict with dropout on, and with the running statistics.

            >>> model = tm.nn.Sequential(norm=tm.nn.BatchNorm(), drop=tm.nn.Dropout(0.5))
            >>> model = model.eval().train(tm.nn.Dropout)
            >>> model.norm.training, model.drop.training
            (False, True)
        """
        return edited(self, modes.set_training(self, *modes.parse_arguments(selectors, mode)))

    def eval(self, *selectors: Selector) -> Self:
        """A copy with `training` off in the selected modules and beneath, or in all."""
        if not selectors:
            return self.train(False)  # which a subclass may override
        return edited(self, modes.set_training(self, selectors, False))

    def freeze(self, *selectors: Selector) -> Self:
        """A copy in which the selected leaves, or all, are left out of gradients and updates.

        Inside a loss it stops the gradients of the arrays that are there now, but not of any put in
        later. Before `init` it reaches all that `init` makes, but a predicate cannot read a value
        that does not exist yet. To freeze a tied weight, select its source.

        Examples:
            >>> layer = tm.nn.Linear(3, features_in=4).init(0).freeze("kernel")
            >>> list(layer.trainable_parameters().state_dict())
            ['bias']
        """
        return edited(self, modes.set_frozen(self, selectors, True))

    def unfreeze(self, *selectors: Selector) -> Self:
        """A copy in which the selected leaves, or all, are no longer frozen."""
        return edited(self, modes.set_frozen(self, selectors, False))

    # Running

    def init(
        self,
        key: KeyLike,
        inputs: Any = MISSING,
        call_method: Method = "__call__",
        *,
        inplace: bool = False,
    ) -> Self:
        """An initialized copy. What is already initialized stays as it is.

        Runs every `Initializer`, then each `rng_init` (children first), then traces the method on
        `inputs`, if given, so that layers can infer their shapes. Freezing, mode, dtype, device and
        mixed precision reach all that it creates. `init(k).init(k, x)` equals `init(k, x)`.

        Each new leaf has its own buffer, even if you passed the array in, so it can be donated. A
        random key that repeats another, as that of a copied `Dropout` does, is replaced.

        `jax.vmap` over keys makes an ensemble. Under `jit` it is slow, as it compiles a sampler for
        each weight. A meta model initializes only eagerly or under `jax.eval_shape`.

        Args:
            key: An integer, a typed key or a legacy `PRNGKey`. All give the same weights for one
                seed, on any number of devices. A weight's key comes from it and the weight's path.
            inputs: A plain tuple is `*args`, a dict is `**kwargs`, `tm.Inputs` is both, and
                anything else is one argument. A `jax.ShapeDtypeStruct` can stand for any array.
            call_method: A method's name, or a function of the module and the inputs.
            inplace: Store the result in this object too. Only for a module that is fresh from its
                constructor, nobody's child, and outside any transform.

        Examples:
            The inputs give the layer its input width. The original is left as it was.

            >>> layer = tm.nn.Linear(3)
            >>> layer.init(0, np.ones((8, 4))).kernel.shape
            (4, 3)
            >>> layer.initialized
            False
        """
        return (init_in_place if inplace else init)(self, key, inputs, call_method)

    def rng_init(self) -> None:
        """Override this to assign fields from `tm.next_key()`. `init` calls it once.

        The module's children are seeded by then, so it can edit them too.
        """

    # Lets `init` skip this. The mark is not True, which `functools.wraps` would copy to overrides.
    rng_init.does_nothing = rng_init  # pyright: ignore[reportFunctionMemberAccess]

    def initializing(self) -> bool:
        """True inside `init`, until this module's first `__call__` has returned.

        Once told True, a module may assign `Initializer`s, arrays, settings and children, and
        `init` keeps them. Only what they depend on is computed. Inputs other than numeric arrays,
        such as flags and Python numbers, are not traced.

        The first assignment to an unset `State` field creates it, so declare state that is made
        from the inputs with `init=False`. A default is replaced only if it is assigned before it is
        read, and not by an update that every call makes, which `init` drops.

        A module stays uninitialized while a declared field is unset. So if it makes only children
        from its inputs, declare one with `tm.node(init=False)`, or an `init` without inputs marks
        it as finished, and no later `init` makes them.

        Inside JAX's `vmap`, `scan`, `cond`, `jit` or `checkpoint`, assigning an array raises. Under
        `tm.scan`, `tm.vmap` and `tm.through` it works, from the inputs of the first call. `tm.grad`
        of a child that infers its shapes raises until that child has been called.

        Raises:
            RuntimeError: If the module is uninitialized, and this is not inside `init`.
        """
        return run_for(self).is_initializing(self)

    def apply(
        self,
        /,
        *args: Any,
        rng: KeyLike | None = None,
        call_method: Method = "__call__",
        **kwargs: Any,
    ) -> tuple[Any, Self]:
        """Call a private copy that may update its state; return the output and that copy.

        The original never changes, even if the call raises, and threads or tasks may initialize and
        apply models at once. A module may edit a child for one call, as in `self.child.eval()(x)`
        or with `replace`: its state and logs are kept, and the edit is not. But what `copy()` or
        `jax.tree.map` made is another module, whose plain call raises if it has any to keep.

        A loss that applies a model several times need return only one new model, or its `states()`.
        A module may assign the new child back. [Limits](limits.md) lists what may be dropped.

        Args:
            *args: Passed to the method.
            rng: A seed or key that reseeds every `Rng` leaf by its path, and feeds `tm.next_key()`.
                Rows or shards with equal keys get equal noise, except that Dropout's masks still
                differ where `shard_map` knows that its input varies.
            call_method: A method's name, or a function of the module and the arguments.
            **kwargs: Passed to the method.

        Examples:
            Keep the copy, or the next call drops the same elements again.

            >>> x = np.ones(32, "float32")
            >>> dropout = tm.nn.Dropout(0.5).init(0)
            >>> first, advanced = dropout.apply(x)
            >>> np.array_equal(first, dropout.apply(x)[0])
            True
            >>> np.array_equal(first, advanced.apply(x)[0])
            False
        """
        return apply(self, args, kwargs, rng, call_method)

    @property
    def applying(self) -> bool:
        """Whether this module may assign its state now: inside `apply`, `init` or `tabulate`."""
        return run_for(self).is_applying(self)

    # Edits

    def replace(self, /, **fields: Any) -> Self:
        """A copy with these fields changed. The constructor does not run.

        So a module with children refuses a static constructor argument, unless that is declared
        `tm.static(replaceable=True)`. An array keeps its shape, and the rules for fields hold.
        """
        return edited(self, surgery.replace(self, fields))

    def copy(self) -> Self:
        """A distinct module with its own buffers, safe to donate or to store beside this one."""
        return leaves.copy(self)

    def filter(self, *selectors: Selector) -> Self:
        """A copy with `Nothing` in place of each leaf that no selector selects."""
        return edited(self, leaves.keep(self, selectors))

    def parameters(self, *selectors: Selector) -> Self:
        """`filter` for `Parameter` leaves, narrowed by any selectors."""
        return edited(self, leaves.keep_kind(self, selectors, kinds.Parameter))

    def trainable_parameters(self, *selectors: Selector) -> Self:
        """`filter` for `Parameter` leaves that are not frozen, narrowed by any selectors."""
        return edited(self, leaves.keep(self, selectors, lambda site: site.trainable))

    def states(self, *selectors: Selector) -> Self:
        """`filter` for `State` leaves, narrowed by any selectors."""
        return edited(self, leaves.keep_kind(self, selectors, kinds.State))

    def batch_stats(self, *selectors: Selector) -> Self:
        """`filter` for `BatchStat` leaves, narrowed by any selectors."""
        return edited(self, leaves.keep_kind(self, selectors, kinds.BatchStat))

    def rngs(self, *selectors: Selector) -> Self:
        """`filter` for `Rng` leaves, narrowed by any selectors."""
        return edited(self, leaves.keep_kind(self, selectors, kinds.Rng))

    def caches(self, *selectors: Selector) -> Self:
        """`filter` for `Cache` leaves, narrowed by any selectors."""
        return edited(self, leaves.keep_kind(self, selectors, kinds.Cache))

    def logs(self, *selectors: Selector) -> Self:
        """`filter` for `Log` leaves, narrowed by any selectors."""
        return edited(self, leaves.keep_kind(self, selectors, kinds.Log))

    def merge(self, *others: Any) -> Self:
        """A copy that takes each leaf from the last of `others` in which it is not `Nothing`.

        `others` are modules or dicts by path. Static fields stay those of this module. A path
        that it lacks, or an array of another shape, is an error.
        """
        return edited(self, leaves.merge(self, others))

    def map(self, f: Callable[[Any], Any], *selectors: Selector) -> Self:
        """A copy with `f(leaf)` in place of the selected leaves, or of all.

        Like `jax.tree.map`, it does not check the results. It skips what `init` has yet to create.
        On a meta model, `f` gets `jax.ShapeDtypeStruct`s.
        """
        return edited(self, leaves.map_leaves(self, f, selectors))

    @property
    def at(self) -> surgery.At[Self]:
        """Read or replace parts: `model.at[selector].get()`, `.set(value)` and `.apply(f)`.

        `get` gives a dict by path. `set` copies its value for each match. Setting or applying with
        no match is an error. The result must keep the rules for fields. A later `init` fills only
        what is new.

        Examples:
            Give a model a new head, and keep the other weights.

            >>> x = np.ones(4)
            >>> model = tm.nn.Sequential(body=tm.nn.Linear(3), head=tm.nn.Linear(3)).init(0, x)
            >>> tuned = model.at["head"].set(tm.nn.Linear(2)).init(1, x)
            >>> {path: kernel.shape for path, kernel in tuned.at["**.kernel"].get().items()}
            {'body.kernel': (4, 3), 'head.kernel': (3, 2)}
            >>> np.array_equal(tuned.body.kernel, model.body.kernel)
            True
        """
        return surgery.At(self, edited)

    def named_modules(self) -> dict[str, Module]:
        """Every module by path, in definition order. This one comes first, with the path `""`."""
        return paths.modules_by_path(self)

    def state_dict(self) -> dict[str, Any]:
        """Every leaf by path, in definition order."""
        return paths.leaves_by_path(self)

    # Placement

    def to(
        self,
        *targets: DeviceLike | DTypeLike | jax.Array | np.ndarray | jax.ShapeDtypeStruct | None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> Self:
        """A copy on another device, in another dtype, or both.

        A target is a device (`"cpu"`, `"cuda:1"`, `"meta"`, a `jax.Device`), a sharding, a floating
        dtype (`"bf16"`, `jnp.float16`), or an array whose device and dtype to take. Before `init`,
        this says where and how arrays will be created, for all children that name no device or
        dtype themselves. Arrays that need no change are shared, so donation deletes them in both.

        A cast narrows only `Parameter`, `Cache` and `Buffer` leaves, and no `Constant`. It raises
        `OverflowError` for a value that float16 or float8 cannot hold, unless the value is traced.

        With `"float8_e4m3fn"`, each layer of `tm.nn` casts its weights to its input's dtype, and
        `Embed` returns float32. No scale is applied, so a weight under about 0.001 becomes 0, and
        one over 464 is refused. Calling a layer with an integer or 4-bit kernel is an error, unless
        it is a subclass with its own `__call__`.
        """
        return edited(self, moving.move(self, *moving.parse_targets(targets, device, dtype)))

    safe_to = staticmethod(safe_to)

    def shard(
        self,
        mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh,
        rules: Rules | None = None,
    ) -> Self:
        """A copy split over a mesh. Before `init` or `tm.load`, its arrays are created in parts.

        As in `to`, an array that is already split as asked is shared with the original.

        Args:
            mesh: The devices. An abstract mesh has none, and gives a meta model for `init`,
                `tabulate`, `Optimizer.init` and `tm.plan`. To load it, shard it over a real mesh.
            rules: `{selector: PartitionSpec}`. The first match wins, and other leaves are
                replicated. Paths start at this module. Beneath a `Scan`, a spec starts with `None`
                for the stacked axis. Before `init`, a predicate sees shapes but no values. By
                default, each array of 1,024 elements or more is split along its longest axis that
                the mesh divides (FSDP).
        """
        return edited(self, moving.shard(self, mesh, rules))

    def setup_mixed_precision(
        self,
        enabled: bool = True,
        dtype: DTypeLike | None = None,
        *,
        use_mixed_precision: bool = True,
    ) -> Self:
        """A copy whose products run in `dtype` (bfloat16 by default), from float32 weights.

        That is those of `tm.nn`'s layers, and your own that use `tm.cast_operands`. `tm.autocast`
        lists what is cast. `use_mixed_precision` is another name for `enabled`: False for either
        turns it off.

        If the model's present device cannot compute in `dtype`, this warns and leaves mixed
        precision off, so move the model first. A TPU cannot compute in float16, nor an NVIDIA GPU
        before Ampere in bfloat16.
        """
        switches = {"enabled": enabled, "use_mixed_precision": use_mixed_precision}
        return edited(self, autocast.set_mixed_precision(self, switches, dtype))

    @property
    def use_mixed_precision(self) -> bool:
        """Whether `setup_mixed_precision` has turned it on."""
        return storage.flags_of(self).mixed_dtype is not None

    @property
    def autocast_available(self) -> bool:
        """Whether this module's device can compute in its mixed-precision dtype, or in bfloat16."""
        dtype = storage.flags_of(self).mixed_dtype
        return autocast.can_compute(self.device, autocast.BFLOAT16 if dtype is None else dtype)

    def autocast_context(self) -> contextlib.AbstractContextManager[None]:
        """The precision of this module's calls, for its other methods. Does nothing when off."""
        return autocast.precision_of(self) if self.use_mixed_precision else contextlib.nullcontext()

    # Seeing

    def tabulate(
        self,
        inputs: Any = MISSING,
        depth: int = -1,
        signature: bool = False,
        param_types: bool = True,
        *,
        call_method: Method = "__call__",
        flops: bool = False,
        stats: bool = False,
        loss: Callable[..., Any] | None = None,
        fold: bool = True,
        width: float | None = None,
    ) -> Summary:
        """A table of this model's modules, leaves and calls, made without computing anything.

        The model may be uninitialized or on the meta device, and is left as it is. If the forward
        pass fails, its exception is raised with the table so far in a note.

        Args:
            inputs: As in `init`. With them, the table shows every call's inputs and outputs.
            depth: How many levels of modules to show; -1 for all. A row at the limit counts all
                that is beneath it.
            signature: Show each module's constructor arguments.
            param_types: Show each leaf's kind.
            call_method: A method's name, or a function of the module and the inputs.
            flops: Add forward FLOPs (two for each multiply-add in matrix products and
                convolutions) and output bytes. A row's FLOPs include the modules that it calls.
            stats: Show values instead: each leaf's mean, deviation, range, zeros and histogram.
                With inputs, run the model, show each output's too, and find the first NaN.
            loss: With `stats`, add the gradients of `loss(model, *args, **kwargs)`, which gets the
                inputs, labels and all. It returns a scalar, or a scalar and anything else.
            fold: Show a run of identical, numbered blocks once.
            width: The most characters in a line; by default 100, and `math.inf` for no limit. A
                table that would be wider is tightened, in text and in HTML.
        """
        flags = {"signature": signature, "param_types": param_types, "flops": flops, "fold": fold}
        return tabulate(self, inputs, depth, call_method, loss, width, stats=stats, **flags)

    def __repr__(self) -> str:
        return outline.outline(self, Module.__repr__)

    def _repr_html_(self) -> str:
        return notebook_html(self)

    def __treescope_repr__(self, path: Any, subtree_renderer: Any) -> Any:
        return outline.for_treescope(self, path, subtree_renderer)

    # Python's protocols

    def __dir__(self) -> list[str]:
        return list({*dir(type(self)), *storage.fields_of(self)})

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.reduce_module(self)

    def __copy__(self) -> Self:
        return edited(self, leaves.clone(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return leaves.copy(self)


Module._schema = Schema(object)  # pyright: ignore[reportAttributeAccessIssue]
storage.register(Module)
