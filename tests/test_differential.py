"""Random nests of wrappers and transforms, edited in any order, against a loop over plain JAX.

Each plan is built twice: as a model, and as a description that follows the same edits. The loop
takes structure, freezing and precision from the description, and only arrays from the model.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import treemod as tm
from tests.run.models import Around
from tests.searching import examples
from tests.trees import values
from treemod import nn

pytestmark = pytest.mark.slow

WIDTH, RANK, ALPHA, RATE, MOMENTUM, EPSILON = 3, 2, 1.0, 0.25, 0.75, 0.1
X, TARGET = np.random.default_rng(0).normal(size=(2, 4, WIDTH)).astype(np.float32)
SHIFTS = np.random.default_rng(1).normal(size=(2, 1, WIDTH)).astype(np.float32)
NORMAL = tm.initializers.normal(0.5)


# Plans.


class Edit(NamedTuple):
    action: str
    target: int = 0  # which of the suitable modules, for an action that needs one


class Plan(NamedTuple):
    kind: str
    parts: tuple["Plan", ...] = ()
    edits: tuple[Edit, ...] = ()  # made before the module is given to its parent
    n: int = 2  # the length of a Scan or a Stack


LAYERS = ["probe", "linear", "declared linear", "float32 linear", "norm", "dropout"]
WRAPPERS = ["scan", "remat", "lazy", "tied", "chain", "twice"]
WRAPPERS += ["stack", "over time", "over examples", "through jit", "jax vmap"]
PASSING = ["passed to remat", "passed to jit", "passed to scan"]
WRAPPERS += PASSING
STACKS = ("scan", "stack")
ACTIONS = [
    *["init", "init with inputs", "mixed", "lora", "freeze path"] * 2,
    *["freeze", "freeze parameters", "freeze statistics", "freeze linears", "freeze biases"],
    *["unfreeze path", "unfreeze parameters", "not mixed", "eval", "train", "remat"],
]
EDITS = st.lists(st.builds(Edit, st.sampled_from(ACTIONS), st.integers(0, 7)), max_size=3)


@st.composite
def plans(draw, depth=3, edited=True, barred=()):
    def edits():
        return tuple(draw(EDITS)) if edited else ()

    kinds = LAYERS if depth == 0 else WRAPPERS if depth == 3 else WRAPPERS * 2 + LAYERS
    kind = draw(st.sampled_from([kind for kind in kinds if kind not in barred]))
    # The statistics of a norm would differ by example, and under `jax.vmap` a log too.
    barred += {"over examples": ("norm",), "jax vmap": ("norm", "probe")}.get(kind, ())
    count = 0 if kind in LAYERS else 2 if kind in ("chain", *PASSING) else 1
    # A lazy child is built during `init`, after its parent's edits, so it has none of its own.
    parts = [draw(plans(depth - 1, edited and kind != "lazy", barred)) for _ in range(count)]
    if kind == "passed to scan":  # whose block may not update its arguments
        parts[1] = Plan("declared linear")
    if kind == "tied":
        ends = [Plan(draw(st.sampled_from(["linear", "declared linear"]))) for _ in range(2)]
        if wrapper := draw(st.sampled_from([None, "scan", "stack", "remat"])):
            ends = [Plan(wrapper, (end,)) for end in ends]
        parts = [ends[0], *parts, ends[1]]
    return Plan(kind, tuple(parts), edits(), draw(st.integers(2, 3)) if kind in STACKS else 2)


# Models.


class Probe(tm.Module):
    """Has state and logs. One log tells the precision that autocast gave its weight."""

    gain: jax.Array = tm.Parameter.node(tm.Initializer(NORMAL, (1, WIDTH)))
    calls: jax.Array = tm.State.node(0)
    penalty: jax.Array = tm.LossLog.node(0.0)
    bits: jax.Array = tm.MetricLog.node(0)

    def __call__(self, x):
        self.calls += 1
        self.penalty += jnp.square(x.astype(jnp.float32)).mean()
        (gain,) = tm.cast_operands(self.gain)
        self.bits = jnp.int32(8 * gain.dtype.itemsize)
        return x + gain * jnp.tanh(x)


class Lazy(tm.Module):
    make: Any
    child: Any = tm.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.child = self.make()
        return self.child(x)


class Twice(tm.Module):
    child: tm.Module

    def __call__(self, x):
        return self.child(self.child(x))


class Rows(tm.Module):
    child: tm.Module

    def __call__(self, x):
        if self.initializing():
            return self.child(x)
        rows = x[None] + SHIFTS.astype(x.dtype)
        ys, self.child = jax.vmap(tm.Module.apply, (None, 0), (0, None))(self.child, rows)
        return ys.mean(0)


class Caller(tm.Module):
    child: tm.Module

    def __call__(self, x, other):
        return other(self.child(other(x)))


class Passing(tm.Module):
    caller: tm.Module
    argument: tm.Module

    def __call__(self, x):
        return self.caller(x, self.argument)


class Averaged(nn.Stack):
    def __call__(self, x):
        return super().__call__(x).mean(0)


def over_time(child, x):
    def step(child, x, shift):
        y = child(x + shift.astype(x.dtype))
        return y, y

    return tm.scan(child, x, SHIFTS, call_method=step)[1].mean(0)


def over_examples(child, x):
    return tm.vmap(child)(x[None] + SHIFTS.astype(x.dtype)).mean(0)


def through_jit(child, *args):
    return tm.through(jax.jit, child)(*args)


TRANSFORMS = {"over time": over_time, "over examples": over_examples, "through jit": through_jit}
CALLERS = dict(zip(PASSING, map(Plan, ["remat", "through jit", "scan"]), strict=True))


def construct(plan, parts):
    linear = functools.partial(nn.Linear, WIDTH, bias_init=NORMAL)
    match plan.kind:
        case "linear":
            return linear()
        case "declared linear":
            return linear(features_in=WIDTH)
        case "float32 linear":
            return linear(dtype="float32")
        case "norm":
            return nn.BatchNorm(momentum=MOMENTUM, epsilon=EPSILON, bias_init=NORMAL)
        case "dropout":
            return nn.Dropout(RATE)
        case "probe":
            return Probe()
        case "scan":
            return nn.Scan(*parts, plan.n)
        case "stack":
            return Averaged(*parts, plan.n)
        case "over time" | "over examples" | "through jit":
            return Around(*parts, TRANSFORMS[plan.kind])
        case "remat":
            return nn.Remat(*parts)
        case "twice":
            return Twice(*parts)
        case "jax vmap":
            return Rows(*parts)
        case kind if kind in PASSING:
            return Passing(construct(CALLERS[kind], [Caller(parts[0])]), parts[1])
        case "chain":
            return nn.Sequential(*parts)
        case "lazy":
            return Lazy(lambda: build(plan.parts[0], None)[0])
        case "tied":
            kernel = {"scan": "block.kernel", "stack": "module.kernel", "remat": "module.kernel"}
            end = kernel.get(plan.parts[0].kind, "kernel")
            return nn.Tied(nn.Sequential(*parts), {f"2.{end}": f"0.{end}"})


# Descriptions.

SQUARE, VECTOR = (WIDTH, WIDTH), (WIDTH,)
SHAPES = {
    "linear": {"kernel": SQUARE, "bias": VECTOR},
    "lora": {"lora_a": (WIDTH, RANK), "lora_b": (RANK, WIDTH)},
    "norm": {"scale": VECTOR, "bias": VECTOR, "mean": VECTOR, "var": VECTOR},
    "dropout": {"key": ()},
    "probe": {"gain": (1, WIDTH), "calls": (), "penalty": (), "bits": ()},
}
PARAMETERS = {"kernel", "bias", "lora_a", "lora_b", "scale", "gain"}
FIELDS = {"scan": "block", "remat": "module", "lora": "base", "twice": "child", "lazy": "child"}
FIELDS |= {"stack": "module", **dict.fromkeys([*TRANSFORMS, "jax vmap"], "child")}


@dataclasses.dataclass(eq=False)
class Node:
    """What one module should be."""

    kind: str
    children: dict[str, "Node"]
    n: int = 2
    frozen: set[str] = dataclasses.field(default_factory=set)  # names of its own leaves
    mixed: bool = False
    training: bool = True
    keeps_float32: bool = False
    tied: bool = False  # its kernel is one side of a tie
    source: "Node | None" = None  # where its kernel is stored, if that is an alias
    has_child: bool = False  # of a lazy node: whether `init` has made the child

    @property
    def shapes(self):
        shapes = SHAPES.get(self.kind, {})
        return {name: shapes[name] for name in shapes if not (self.source and name == "kernel")}


def describe(plan, parts):
    if plan.kind.endswith("linear"):
        return Node("linear", {}, keeps_float32=plan.kind == "float32 linear")
    if plan.kind in FIELDS:
        return Node(plan.kind, {FIELDS[plan.kind]: parts[0]}, plan.n)
    if plan.kind in PASSING:
        caller = describe(CALLERS[plan.kind], [Node("caller", {"child": parts[0]})])
        return Node("passing", {"caller": caller, "argument": parts[1]})
    children = {str(position): part for position, part in enumerate(parts)}
    if plan.kind != "tied":
        return Node(plan.kind, children)
    source, alias = (list(nodes(parts[end]).values())[-1] for end in (0, 2))
    source.tied, alias.tied, alias.source = True, True, source
    return Node("tied", {"module": Node("chain", children)})


def join(path, name):
    return f"{path}.{name}" if path else name


def nodes(node, path="", only_made=False):
    """Each node by path. `only_made` leaves out the lazy children that do not exist yet."""
    found = {path: node}
    if not (only_made and node.kind == "lazy" and not node.has_child):
        for name, child in node.children.items():
            found |= nodes(child, join(path, name), only_made)
    return found


def watched(root):
    """The layers by path, but for those under `jax.vmap`, which no capture or row reaches."""
    mapped = [node for node in nodes(root).values() if node.kind == "jax vmap"]
    hidden = {inner for node in mapped for inner in nodes(node).values()}
    return [path for path, n in nodes(root).items() if n.kind in SHAPES and n not in hidden]


def expected_shapes(node, path="", stack=()):
    shapes = {join(path, name): stack + shape for name, shape in node.shapes.items()}
    for name, child in node.children.items():
        shapes |= expected_shapes(
            child, join(path, name), stack + (node.n,) * (node.kind in STACKS)
        )
    return shapes


def expected_trainable(root):
    return {
        join(path, name)
        for path, node in nodes(root).items()
        for name in (node.shapes.keys() & PARAMETERS) - node.frozen
    }


# Edits, each made to the model and to its description.


def build(plan, seeds):
    built = [build(part, seeds) for part in plan.parts]
    model = construct(plan, [model for model, _ in built])
    root = describe(plan, [node for _, node in built])
    for edit in plan.edits:
        model, root = edited(model, root, edit, seeds)
    return model, root


def edited(model, root, edit, seeds):
    everything = nodes(root).values()
    match edit.action:
        case "init":
            return model.init(next(seeds)), root
        case "init with inputs":
            for node in everything:
                node.has_child = True
            return model.init(next(seeds), X), root
        case "mixed" | "not mixed":
            for node in everything:
                node.mixed = edit.action == "mixed"
            return model.setup_mixed_precision(edit.action == "mixed", "float16"), root
        case "train" | "eval":
            for node in everything:
                node.training = edit.action == "train"
            return model.train(edit.action == "train"), root
        case "lora" | "remat":
            return wrapped(model, root, edit)
    return frozen(model, root, edit), root


def wrapped(model, root, edit):
    """Surgery: wrap one layer where it is. Moving a tied leaf would break its tie."""
    made = nodes(root, only_made=True)
    kinds = ["linear"] if edit.action == "lora" else list(SHAPES)
    paths = [
        path
        for path, node in made.items()
        if node.kind in kinds and not node.tied and not path.endswith("base")
    ]
    if not paths:
        return model, root
    path = paths[edit.target % len(paths)]
    lora = functools.partial(nn.LoRA, rank=RANK, alpha=ALPHA, b_init=NORMAL)
    wrap = lora if edit.action == "lora" else nn.Remat
    wrapper = Node(edit.action, {FIELDS[edit.action]: made[path]})
    if not path:
        return wrap(model), wrapper
    parent, _, name = path.rpartition(".")
    made[parent].children[name] = wrapper
    return model.at[path].apply(wrap), root


def frozen(model, root, edit):
    """Freezing reaches lazy children too, whether or not they exist yet."""
    verb, _, what = edit.action.partition(" ")
    made = nodes(root, only_made=True)
    chosen, names, selectors = nodes(root).values(), None, []
    match what:
        case "parameters":
            names, selectors = PARAMETERS, [tm.Parameter]
        case "statistics":
            names, selectors = {"mean", "var"}, [tm.BatchStat]
        case "linears":
            chosen, selectors = [node for node in chosen if node.kind == "linear"], [nn.Linear]
        case "biases":
            if not any("bias" in node.shapes for node in made.values()):
                return model  # a glob that matches nothing is an error
            names, selectors = {"bias"}, ["**.bias"]
        case "path":
            children = {
                join(path, name): child
                for path, node in made.items()
                for name, child in node.children.items()
            }
            if children:
                path = list(children)[edit.target % len(children)]
                chosen, selectors = nodes(children[path]).values(), [path]
    for node in chosen:
        leaves = set(names or node.shapes)
        node.frozen = node.frozen | leaves if verb == "freeze" else node.frozen - leaves
    return getattr(model, verb)(*selectors)


def initialized(plan):
    seeds = itertools.count()
    model, root = build(plan, seeds)
    return model.init(next(seeds), X), root


# The loop.


class Loop:
    """One call of a described model. `arrays` starts as its leaves, and ends as its new leaves."""

    def __init__(self, root, arrays, half_dtype):
        self.paths = {node: path for path, node in nodes(root).items()}
        self.half_dtype = half_dtype
        self.outputs = {}  # of each layer's calls, by path
        self.rows = ()  # the row of each enclosing `jax.vmap`
        self.arguments = []  # each module that is being passed, with its place in the stacks
        self.arrays = {
            path: jnp.zeros_like(array) if path.endswith(("penalty", "bits")) else array
            for path, array in arrays.items()
        }

    def call(self, node, x, half, index=()):
        """`half` is whether autocast is on, and `index` is the place in each enclosing stack."""
        half = half or node.mixed
        if node.kind in SHAPES:
            y = self.call_layer(node, x, half, index)
            self.outputs.setdefault(self.paths[node], []).append(y)
            return y
        child, ys = next(iter(node.children.values())), []
        match node.kind:
            case "stack":
                ys = [self.call(child, x, half, (*index, member)) for member in range(node.n)]
            case "over time":
                for shift in SHIFTS:
                    ys.append(x := self.call(child, x + shift.astype(x.dtype), half, index))
            case "over examples":
                keys = self.keys_in_use(child, index)
                for number, shift in enumerate(SHIFTS, 1):
                    self.fold_in(keys, number, index)
                    ys.append(self.call(child, x + shift.astype(x.dtype), half, index))
                self.fold_in(keys, 0, index)
            case "jax vmap":
                arrays, rows = self.arrays, self.rows
                for row, shift in enumerate(SHIFTS):
                    self.arrays, self.rows = dict(arrays), (*rows, row)
                    ys.append(self.call(child, x + shift.astype(x.dtype), half, index))
                self.rows = rows
            case "passing":
                self.arguments.append((node.children["argument"], index))
                x = self.call(child, x, half, index)
                self.arguments.pop()
                return x
            case "caller":
                other, place = self.arguments[-1]
                x = self.call(child, self.call(other, x, half, place), half, index)
                return self.call(other, x, half, place)
            case _:
                for step in range(node.n if node.kind in ("scan", "twice") else 1):
                    for child in node.children.values():
                        x = self.call(child, x, half, index + (step,) * (node.kind == "scan"))
                return x
        return jnp.stack(ys).mean(0)

    def keys_in_use(self, root, index):
        paths = [
            join(self.paths[node], "key")
            for node in nodes(root).values()
            if node.kind == "dropout" and node.training and "key" not in node.frozen
        ]
        return {path: self.arrays[path][index] for path in paths}

    def fold_in(self, keys, number, index):
        """Examples cannot wait for each other's keys, so each gets them folded with its number."""
        for path, old in keys.items():
            new = jnp.stack([jax.random.fold_in(key, number) for key in old.ravel()])
            self.arrays[path] = self.arrays[path].at[index].set(new.reshape(old.shape))

    def call_layer(self, node, x, half, index):
        def get(name):
            owner = node.source if node.source and name == "kernel" else node
            return self.arrays[join(self.paths[owner], name)][index]

        def put(name, value):
            path = join(self.paths[node], name)
            self.arrays[path] = self.arrays[path].at[index].set(value)

        def cast(array):
            return array.astype(self.half_dtype) if half and not node.keeps_float32 else array

        match node.kind:
            case "linear":
                return cast(x) @ cast(get("kernel")) + cast(get("bias"))[None]
            case "lora":
                y = self.call(node.children["base"], x, half, index)
                update = cast(x) @ cast(get("lora_a")) @ cast(get("lora_b"))
                return y + (ALPHA / RANK * update).astype(y.dtype)
            case "norm":
                wide, mean, var = x.astype(jnp.float32), get("mean"), get("var")
                if node.training and "mean" not in node.frozen:
                    put("mean", MOMENTUM * mean + (1 - MOMENTUM) * wide.mean(0))
                    put("var", MOMENTUM * var + (1 - MOMENTUM) * wide.var(0))
                    mean, var = wide.mean(0), wide.var(0)
                y = (wide - mean[None]) / jnp.sqrt(var + EPSILON)[None]
                return (y * get("scale")[None] + get("bias")[None]).astype(x.dtype)
            case "dropout":
                if not node.training or "key" in node.frozen:
                    return x
                kept, used = jax.random.split(get("key"))
                put("key", kept)
                used = functools.reduce(jax.random.fold_in, self.rows, used)
                return jnp.where(jax.random.bernoulli(used, 1 - RATE, x.shape), x / (1 - RATE), 0)
            case "probe":
                put("calls", get("calls") + 1)
                put("penalty", get("penalty") + jnp.square(x.astype(jnp.float32)).mean())
                put("bits", 16 if half else 32)
                return x + cast(get("gain")) * jnp.tanh(x)


def loss_of(y, arrays):
    penalties = [array.sum() for path, array in arrays.items() if path.endswith("penalty")]
    return (y.astype(jnp.float32) * TARGET).mean() + 0.1 * sum(penalties)


def numbered(outputs):
    return {f"{path} {n}": y for path, ys in outputs.items() for n, y in enumerate(ys)}


def loop_step(root, arrays, autocast, captures, half_dtype=jnp.float16):
    def loss(trainable, x):
        loop = Loop(root, arrays | trainable, half_dtype)
        y = loop.call(root, x, autocast)
        outputs = {"y": y, **numbered({path: loop.outputs[path] for path in captures})}
        return loss_of(y, loop.arrays), (outputs, loop.arrays)

    trainable = {path: arrays[path] for path in expected_trainable(root)}
    (grads, x_grad), (outputs, after) = jax.grad(loss, (0, 1), has_aux=True)(trainable, X)
    return {"output": outputs, "state": after, "gradients": {"x": x_grad, **grads}}


def model_step(model, x, autocast, captures):
    def call(model, x):
        return tm.capture(model, captures)(x) if captures else (model(x), {})

    def loss(both):
        model, x = both
        with tm.autocast("float16" if autocast else None):
            (y, seen), model = model.apply(x, call_method=call)
        return loss_of(y, model.state_dict()), ({"y": y, **numbered(seen)}, model)

    (grads, x_grad), (outputs, after) = tm.grad(loss, has_aux=True)((model, x))
    gradients = {"x": x_grad, **grads.state_dict()}
    return {"output": outputs, "state": after.state_dict(), "gradients": gradients}, after


def assert_agree(got, want, in_float32):
    """Rounding may differ, by a multiple of what float16 costs the loop itself."""
    for group, arrays in want.items():
        assert got[group].keys() == arrays.keys(), group
        floats = [path for path in arrays if jnp.issubdtype(arrays[path].dtype, jnp.floating)]
        exact = {path: values(in_float32[group][path]) for path in floats}
        size = max([1.0, *(abs(array).max() for array in exact.values())])
        rounding = max([0.0, *(abs(values(arrays[path]) - exact[path]).max() for path in floats)])
        allowed = 1e-4 * size + (10 * rounding + 2e-3 * size if want is not in_float32 else 0)
        for path, array in arrays.items():
            np.testing.assert_allclose(
                values(got[group][path]),
                values(array),
                rtol=0,
                atol=allowed if path in floats else 0,
                err_msg=f"{group}: {path}",
                strict=True,
            )


def nest(kind, *parts, edits=()):
    """A plan written by hand, in which a string stands for a layer with no edits."""
    parts = tuple(Plan(part) if isinstance(part, str) else part for part in parts)
    return Plan(kind, parts, tuple(map(Edit, edits)))


NOISY = nest("chain", "dropout", "probe")


@examples(60)
@given(plans())
@example(nest("remat", nest("scan", nest("chain", "declared linear", "dropout"))))
@example(nest("scan", nest("probe", edits=["mixed"])))
@example(nest("scan", nest("linear", edits=["mixed"])))
@example(nest("chain", "norm", nest("lazy", "linear"), edits=["freeze parameters"]))
@example(nest("lazy", nest("chain", "linear", "norm"), edits=["freeze path"]))
def test_leaves_freezing_rows_and_output_dtype_are_as_described(plan):
    model, root = initialized(plan)
    assert model.initialized
    arrays = model.state_dict()
    assert {path: array.shape for path, array in arrays.items()} == expected_shapes(root)
    assert model.trainable_parameters().state_dict().keys() == expected_trainable(root)
    y, after = jax.eval_shape(model.apply, X)

    def looped():
        loop = Loop(root, arrays, jnp.float16)
        return loop.call(root, X, False), loop.outputs

    expected, outputs = jax.eval_shape(looped)
    assert y.dtype == expected.dtype
    calls = {row["path"]: row["calls"] for row in model.tabulate(X).to_records()}
    assert all(calls[path or "*"] == len(outputs[path]) for path in watched(root))
    assert jax.tree.structure(after) == jax.tree.structure(model)


@examples(10)
@given(plans(), st.booleans(), st.booleans(), st.booleans())
@example(
    nest("twice", nest("scan", nest("remat", nest("chain", "probe", "norm")))), False, False, False
)
@example(
    nest("scan", nest("tied", "linear", "dropout", "linear"), edits=["mixed"]), False, True, False
)
@example(
    nest("chain", "linear", nest("scan", nest("chain", "probe", "float32 linear"))),
    True,
    True,
    False,
)
@example(nest("over examples", nest("stack", nest("over time", NOISY))), False, True, True)
@example(
    nest("over time", nest("remat", nest("over examples", nest("scan", NOISY)))), False, True, True
)
@example(
    nest("passed to remat", "dropout", nest("passed to jit", "norm", NOISY)), False, True, True
)
@example(nest("scan", nest("passed to scan", NOISY, "declared linear")), False, True, True)
@example(
    nest("jax vmap", nest("remat", nest("jax vmap", nest("stack", "dropout")))), False, True, False
)
@example(nest("over examples", nest("jax vmap", nest("scan", "dropout"))), False, False, False)
def test_outputs_state_captures_and_gradients_are_those_of_a_loop(plan, autocast, jit, captured):
    model, root = initialized(plan)
    captures = watched(root) if captured else []
    step = functools.partial(model_step, autocast=autocast, captures=captures)
    step = jax.jit(step) if jit else step
    has_half = autocast or any(node.mixed for node in nodes(root).values())
    for _ in range(2 if jit else 1):  # a second step starts from used state and logs
        arrays = model.state_dict()
        want = loop_step(root, arrays, autocast, captures)
        got, model = step(model, X)
        assert_agree(
            got,
            want,
            loop_step(root, arrays, autocast, captures, jnp.float32) if has_half else want,
        )


def matrices(params):
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


BY_LEAF = {
    "rank": optax.chain(optax.add_decayed_weights(0.5, matrices), optax.sgd(0.1, 0.9)),
    "norms": optax.chain(
        optax.clip_by_block_rms(0.5), optax.clip_by_global_norm(1.0), optax.sgd(0.1)
    ),
    "state": optax.novograd(0.1),
    "none": optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9)),
}


@examples(10)
@given(st.sampled_from(STACKS), plans(2), st.sampled_from(list(BY_LEAF)))
@example("scan", nest("stack", nest("tied", "linear", "norm", "linear")), "norms")
@example("stack", nest("chain", nest("linear", edits=["lora"]), nest("scan", "probe")), "rank")
def test_an_optimizer_steps_each_copy_in_a_stack_as_a_weight_of_its_own(kind, plan, name):
    model, root = initialized(nest("chain", "linear", nest(kind, plan)))
    tx, shapes = BY_LEAF[name], expected_shapes(root)
    ranks = {
        join(path, field): len(shape)
        for path, node in nodes(root).items()
        for field, shape in node.shapes.items()
    }

    def copies(model):
        arrays = model.state_dict()
        return {
            f"{path} {index}": np.asarray(arrays[path])[index]
            for path in expected_trainable(root)
            for index in np.ndindex(shapes[path][: len(shapes[path]) - ranks[path]])
        }

    @jax.jit
    def step(model, opt, params, state):
        updates, state = tx.update(jax.tree.map(jnp.cos, params), state, params)
        model, opt = opt.update(model.trainable_parameters().map(jnp.cos), model)
        return model, opt, optax.apply_updates(params, updates), state

    params = copies(model)
    opt, state = tm.Optimizer(tx).init(model), tx.init(params)
    for _ in range(2):
        model, opt, params, state = step(model, opt, params, state)
    for path, weight in copies(model).items():
        np.testing.assert_allclose(weight, params[path], atol=1e-5, err_msg=path, equal_nan=False)
