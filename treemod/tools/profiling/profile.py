"""`profile`, and the `Profile` that it gives."""

import contextlib
import inspect
import math
import pathlib
import statistics
import tempfile
import threading
import time
import types
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from treemod.core.arrays import is_donated
from treemod.core.jaxprs import pruned, walk_equations
from treemod.core.paths import Site, join
from treemod.core.storage import Node, leaves_of
from treemod.core.tracing import is_eager
from treemod.core.wording import brief
from treemod.edit.leaves import clone
from treemod.placement.meta import is_meta, shape_of, split_arrays
from treemod.run.arguments import Inputs
from treemod.run.keys import KeySource, Seed
from treemod.run.runs import DryRun
from treemod.run.scope import current_scope, within
from treemod.summary.display import Displayed
from treemod.summary.flops import FREE, Cost, tally
from treemod.summary.recording import Forward
from treemod.summary.rows import ROOT, Report
from treemod.summary.table import Tables
from treemod.tools.profiling.display import ProfileRow, ProfileTable
from treemod.tools.profiling.events import RUN, read_runs
from treemod.tools.profiling.labels import PASSES, Account, Labeller
from treemod.tools.profiling.places import ModulePlace, RootRecorder, TracedCalls, trace
from treemod.tools.profiling.program import Program
from treemod.tools.profiling.shares import time_by_label
from treemod.tracebacks import entry_point

OUTSIDE = "(outside)"

_CPU_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"}  # it removes barriers too soon
_GPU_OPTIONS = {"xla_gpu_enable_command_buffer": ""}  # they hide the names of kernels
_UNKNOWN = Account(None, "forward")
_NESTED = "Only one profile can run at a time. Call `tm.profile` outside the other."
_RUNNING = threading.Lock()  # JAX's profiler and options belong to the whole process


class Profile(Displayed):
    """Where the time goes, as `tm.profile` returns it. It keeps no array, and can be pickled."""

    def __init__(
        self, seconds: float, traced: float, rows: Sequence[ProfileRow], of: Mapping[str, Report]
    ) -> None:
        self.seconds, self.traced_seconds, self.rows = seconds, traced, tuple(rows)
        self._reports = of

    def to_records(self) -> list[dict[str, Any]]:
        """A dict for each of `rows`, for pandas or JSON."""
        return [row._asdict() for row in self.rows]

    def _sections(self) -> list[Tables]:
        slow = self.traced_seconds / self.seconds
        return [ProfileTable(self._reports, self.rows, self.seconds, slow).tables]


@entry_point
def profile(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Time `f(*args, **kwargs)` under `jax.jit`, and show which modules take that time.

    The result prints as a table, and has:

    - `seconds`: the median time of one run, as `f` really compiles.
    - `rows`: a named tuple for each module, and a last one, `(outside)`, for the work that no
      module does, such as the loss and the optimizer. Each has `path`, `module`, `depth`, the
      seconds of its `forward`, `backward` and `recomputed` work, its `share` of all the time, and
      its `flops` (None if unknown, as for a call inside a `while_loop` or a `cond`). Unlike in the
      table, a row leaves out its children, so the rows add up to `seconds`. `to_records()` gives
      them as dicts.
    - `traced_seconds`: the time of the quickest run that the shares come from. That is a second
      program, in which XLA fuses nothing across modules, under JAX's profiler. If it takes 1.5
      times as long or more, as a long loop of small steps does, the table says so.

    If several models are called, each path starts with the name of the model's argument. Pass
    models as arguments: one that `f` closes over is compiled as constants, and named after its
    class, as in `<MLP>`. So is one of several alike that has no weights, or whose weights `f`
    has computed.

    Args:
        f: A model, a method of one, or a function that calls modules, jitted or not. A model runs
            in the mode that it is in, and its updates are dropped. `f` is run several times.
        *args: Its arguments. They are never donated: a step that donates gets copies. Unless `f`
            is jitted, all but their arrays are static.
        **kwargs: More of them.

    Examples:
        >>> x = np.ones((64, 32), "float32")
        >>> model = tm.nn.MLP([256, 8]).init(0, x)
        >>> result = tm.profile(tm.grad(lambda model, x: model(x).sum()), model, x)
        >>> [row.path for row in result.rows]
        ['*', 'layers.0', 'layers.1', '(outside)']
        >>> round(sum(row.share for row in result.rows), 6)
        1.0
    """
    _check(f)
    if isinstance(model := getattr(f, "__self__", f), Node):
        method = f.__func__ if isinstance(f, types.MethodType) else type(f).__call__
        f, args = _DryCall(method), (model, *args)
    _check_arrays(_by_name(f, args, kwargs))
    with _RUNNING, jax.disable_jit(False):
        return _profile(f, args, kwargs)


def _profile(f: Callable[..., Any], args: Any, kwargs: Any) -> Profile:
    given, rebuild = split_arrays((args, kwargs))
    shapes = list(map(shape_of, given))  # distinct objects, even if one array is given twice
    named = _by_name(f, *rebuild(shapes))

    def call(arrays: Sequence[Any], f: Callable[..., Any] = f) -> list[Any]:
        """Leave out results that are arguments, such as a model's weights: XLA would copy them."""
        (args, kwargs), known = rebuild(arrays), set(map(id, arrays))
        return [x for x in split_arrays(f(*args, **kwargs))[0] if id(x) not in known]

    try:
        traced = trace(lambda *arrays: call(arrays), given, named, shapes)
    except ValueError as error:
        if "`compiler_options` can only be passed to top-level" not in str(error):
            raise
        traced = trace(lambda *arrays: call(arrays, inspect.unwrap(f)), given, named, shapes)
    if not traced.places:
        raise ValueError(
            f"{brief(f)} calls no module, so there is nothing to share its time among. For the "
            "times of its operations, use `jax.profiler.trace`."
        )
    runner = _Runner(given, _donated(traced.jaxpr.jaxpr))
    if isinstance(f, jax.stages.Wrapped):
        # The trace does not say which arrays an inlined or unwrapped `jit` donates.
        if len(f.trace(*args, **kwargs).donate_argnums) > len(runner.donated):
            runner.donated = list(range(len(given)))
        seconds = runner.seconds(call)
    else:
        compiled = runner.compile(traced.jaxpr, {})
        seconds = runner.seconds(lambda arrays: compiled(*arrays))
    labeller = Labeller(traced.places)
    traced_seconds, times = runner.by_label(labeller.rewrite(traced.jaxpr))
    accounts = {number: account for account, number in labeller.numbers.items()}
    total, shares = sum(times.values()), dict.fromkeys([*accounts.values(), _UNKNOWN], 0.0)
    for number, each in times.items():
        shares[_UNKNOWN if number is None else accounts[number]] += each / total
    needed = pruned(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    costs = tally(needed, lambda names: {labeller.account(names).place})
    for place in labeller.in_branches:  # how often it runs is not known
        if costs.get(place, FREE).flops:
            costs[place] = Cost(0, frozenset(["cond"]))
    rows = list(_rows(traced, seconds, shares, costs))
    return Profile(seconds, traced_seconds, rows, traced.reports)


def _check(f: object) -> None:
    if isinstance(f, jax.stages.Compiled):
        raise TypeError(
            "`profile` must trace the function again, which a compiled one does not allow. Give it "
            "the jitted function, without `.lower(...).compile()`."
        )
    if not callable(f):
        raise TypeError(
            f"`profile` takes a model or a function first, not {brief(f)}: "
            "`tm.profile(model, x)`, or `tm.profile(step, model, optimizer, batch)`."
        )
    if _RUNNING.locked():
        raise RuntimeError(_NESTED)
    if not is_eager() or current_scope().call is not None:
        raise RuntimeError(
            "`profile` runs the function, so it can't be called inside `jax.jit`, another "
            "transform or a module's call. Put it outermost: `tm.profile(jax.jit(f), *args)`."
        )


def _check_arrays(arguments: Mapping[str, Any]) -> None:
    for name, tree in arguments.items():
        if is_meta(tree):
            raise ValueError(
                f"`profile` runs the function, but `{name}` has only shapes. Give it real arrays: "
                "`init` a model without `device='meta'`, or fill it with `tm.load`. `tm.plan` "
                "works on shapes."
            )
        if any(map(is_donated, leaves_of(tree))):
            raise ValueError(
                f"An earlier call has donated the arrays of `{name}`, so `profile` can't run on "
                "them. Give it what that call returned."
            )
        if any(isinstance(leaf, jax.Ref) for leaf in leaves_of(tree)):
            raise TypeError(
                f"`{name}` holds a `jax.Ref`, which each of `profile`'s runs would write to. Give "
                "it the array, `ref[...]`, and call `jax.new_ref` inside the function."
            )


def _by_name(f: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """The arguments by the names of their parameters, or else as `args.0` and so on."""
    if isinstance(f, _DryCall):
        rest = _by_name(types.MethodType(f.method, args[0]), args[1:], kwargs)
        return {"self" if "model" in rest else "model": args[0]} | rest
    try:
        return dict(inspect.signature(f).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args} | kwargs


class _DryCall(NamedTuple):
    """Calls a method on a private copy of a model, which may update its state."""

    method: Callable[..., Any]

    def __call__(self, model: Node, /, *args: Any, **kwargs: Any) -> Any:
        private, recorder = clone(model), current_scope().hooks[-1]
        assert isinstance(recorder, RootRecorder)
        # This records the model's own work in a method that hooks do not see.
        forward = Forward(self.method, Inputs(*args, **kwargs), is_plain=False)
        output = within(
            lambda: forward.call(recorder, private, forward.inputs),
            root=(private, ""),
            keys=KeySource(Seed(0), "call"),
            run=DryRun(Site("", private), object()),
        )
        return output, leaves_of(private)


def _donated(jaxpr: core.Jaxpr) -> list[int]:
    """The positions of the inputs that the function donates to a jitted one."""
    given = {
        var
        for equation, _ in walk_equations(jaxpr)
        for var, is_given in zip(equation.invars, equation.params.get("donated_invars", ()))  # noqa: B905
        if is_given and isinstance(var, core.Var)
    }
    return [at for at, var in enumerate(jaxpr.invars) if var in given]


class _Runner:
    """Compiles and runs functions of these arrays, which get copies of those that they donate."""

    def __init__(self, arrays: list[Any], donated: list[int]) -> None:
        self._arrays = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in arrays]
        self.donated = donated
        self._on_cpu = True  # where the last run's results were

    def compile(self, jaxpr: core.ClosedJaxpr, options: Mapping[str, Any]) -> Any:
        def run(*arrays: Any) -> Any:
            return core.jaxpr_as_fun(jaxpr)(*arrays)

        # The persistent cache ignores labels, but not the program's name.
        run.__name__ = f"profile_{uuid.uuid4().hex}"
        option = "jax_persistent_cache_min_compile_time_secs"
        before = jax.config.values[option]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Some donated buffers")
            lowered = jax.jit(run, donate_argnums=self.donated).lower(*self._arrays)
        try:
            jax.config.update(option, math.inf)  # so that it is not stored there
            return lowered.compile(dict(options))
        finally:
            jax.config.update(option, before)

    def _once(self, f: Callable[[list[Any]], Any]) -> float:
        arrays = list(self._arrays)
        for at in self.donated:
            arrays[at] = jax.device_put(arrays[at], may_alias=False)
        jax.block_until_ready(arrays)
        with jax.profiler.TraceAnnotation(RUN):
            start = time.perf_counter()
            results = jax.block_until_ready(f(arrays))
            seconds = time.perf_counter() - start
        placed = [x for x in results if isinstance(x, jax.Array)]  # a constant may be NumPy's
        self._on_cpu = all(device.platform == "cpu" for x in placed for device in x.devices())
        return seconds

    def _times(self, f: Callable[[list[Any]], Any], most: int) -> list[float]:
        """Run `f` three times, and more while that has taken under a quarter of a second."""
        times: list[float] = []
        while len(times) < 3 or (len(times) < most and sum(times) < 0.25):
            times.append(self._once(f))
        return times

    def seconds(self, f: Callable[[list[Any]], Any]) -> float:
        self._once(f)
        return statistics.median(self._times(f, 25))

    def by_label(self, jaxpr: core.ClosedJaxpr) -> tuple[float, dict[int | None, float]]:
        """The seconds of the quickest traced run, and the time of each label in a run."""
        compiled = self.compile(jaxpr, _CPU_OPTIONS if self._on_cpu else _GPU_OPTIONS)
        self._once(lambda arrays: compiled(*arrays))
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level, options.enable_hlo_proto = 0, False
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.ExitStack() as stack:
                try:
                    stack.enter_context(jax.profiler.trace(folder, profiler_options=options))
                except RuntimeError as error:
                    if "already been started" not in str(error):
                        raise
                    raise RuntimeError(_NESTED) from None
                seconds = min(self._times(lambda arrays: compiled(*arrays), 7))
            (file,) = pathlib.Path(folder).rglob("*.xplane.pb")
            data = jax.profiler.ProfileData.from_serialized_xspace(file.read_bytes())
        program = Program(compiled.as_text())
        if not (runs := read_runs(data, program.name, self._on_cpu)):
            raise RuntimeError(
                "JAX's profiler recorded no operation. Make the function return what it computes, "
                "or XLA leaves that out. On a GPU, the profiler needs NVIDIA's CUPTI library."
            )
        return seconds, time_by_label(runs, program, self._on_cpu)


def _rows(
    traced: TracedCalls,
    seconds: float,
    shares: Mapping[Account, float],
    costs: Mapping[ModulePlace | None, Cost],
) -> Iterator[ProfileRow]:
    def row(place: ModulePlace | None, path: str, module: str, depth: int) -> ProfileRow:
        forward, backward, again = (shares.get(Account(place, name), 0.0) for name in PASSES)
        times = forward * seconds, backward * seconds, again * seconds
        flops = None if (cost := costs.get(place, FREE)).uncounted else cost.flops
        return ProfileRow(path, module, depth, *times, forward + backward + again, flops)

    given = [name for name in traced.reports if not name.startswith("<")]
    for name, report in traced.reports.items():
        is_main = len(traced.reports) == 1 or given == [name]
        for each in report.rows:
            path = each.path if each.depth else ""
            shown = (path or ROOT) if is_main else join(name, path)
            yield row(ModulePlace(name, path), shown, each.module, each.depth)
    yield row(None, OUTSIDE, "", 0)
