"""`replace` of a layer's setting gives what the constructor would, or is refused."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.nn.reference import assert_close, data
from treemod import nn
from treemod.nn.layer import Weighted

X, IDS = data(2, 5, 4), np.array([0, 1, 2])
ONES = tm.initializers.ones

CONV = {"features_out": 4, "kernel_size": (3,)}
WINDOW = {"strides": 2, "padding": "valid", "kernel_dilation": [2], "use_bias": False}
NORM = {"epsilon": 1, "use_scale": 0, "use_bias": False}
POOL = {"window_shape": [2, 2], "strides": 2, "padding": 1}
RECURRENT = ({"features_out": 4}, {"reverse": 1}, {"features_out": 2})

# The constructor's arguments; changes that any layer takes; and changes of a weight's shape.
LAYERS = {
    nn.Linear: (
        {"features_out": 4},
        {"use_bias": False, "precision": "highest"},
        {"features_out": np.int32(2)},
    ),
    nn.Conv: (
        CONV,
        WINDOW | {"padding": "causal"},
        {"features_out": 2, "kernel_size": [2, 2], "feature_group_count": 2},
    ),
    nn.ConvTranspose: (CONV, WINDOW | {"transpose_kernel": 1}, {"kernel_size": [2, 2]}),
    nn.BatchNorm: ({}, NORM | {"momentum": 0, "axis": np.int32(2)}, {"axis": 1}),
    nn.LayerNorm: ({}, NORM | {"reduction_axes": [1, 2], "feature_axes": 2, "axis_name": "i"}, {}),
    nn.RMSNorm: ({"axis_name": "i"}, {"epsilon": 1, "reduction_axes": 1, "axis_name": None}, {}),
    nn.GroupNorm: (
        {"num_groups": 2},
        NORM | {"num_groups": 4, "reduction_axes": [-1], "axis_name": ["i"]},
        {},
    ),
    nn.GRU: RECURRENT,
    nn.LSTM: RECURRENT,
    nn.Embed: ({"num_embeddings": 3, "features": 4}, {}, {"num_embeddings": 5, "features": 2}),
    nn.Dropout: ({"rate": 0.5}, {"rate": 1, "broadcast_dims": [0]}, {}),
    nn.MaxPool: ({"window_shape": (2,)}, POOL, {}),
    nn.AvgPool: ({"window_shape": (2,)}, POOL | {"count_include_pad": False}, {}),
    nn.Flatten: ({}, {"start_axis": np.int32(-1)}, {}),
}


def cases(*columns):
    return pytest.mark.parametrize(
        ("cls", "arguments", "change"),
        [
            pytest.param(cls, row[0], {name: value}, id=f"{cls.__name__}-{name}")
            for cls, row in LAYERS.items()
            for column in columns
            for name, value in row[column].items()
        ],
    )


def shapes(layer):
    """The layer after `init`, without allocating it."""
    return jax.eval_shape(lambda: layer.init(0, IDS if isinstance(layer, nn.Embed) else X))


@cases(1, 2)
def test_before_init_it_is_the_layer_that_the_constructor_gives(cls, arguments, change):
    widths = [{}, {"features_in": 4}] if hasattr(cls(**arguments), "features_in") else [{}]
    for width in widths:
        changed = cls(**arguments, **width).replace(**change)
        assert jax.tree.structure(changed) == jax.tree.structure(cls(**arguments | change, **width))


@cases(1)
def test_after_init_it_is_the_layer_that_the_constructor_gives(cls, arguments, change):
    changed, expected = (
        shapes(cls(**arguments)).replace(**change),
        shapes(cls(**arguments | change)),
    )
    assert jax.tree.flatten(changed) == jax.tree.flatten(expected)


@cases(2)
def test_weights_that_no_longer_fit_refuse_the_call(cls, arguments, change):
    changed = shapes(cls(**arguments)).replace(**change)
    with pytest.raises(ValueError, match=r"make a new layer|expected 4 features on axis 1"):
        changed.apply(IDS if cls is nn.Embed else X)


ARGUMENTS = {cls: row[0] for cls, row in LAYERS.items()} | {
    nn.Lambda: {"f": jnp.tanh},
    nn.Sequential: {"head": jnp.tanh},
    nn.MLP: {"features": [4]},
    nn.MultiHeadAttention: {"features_out": 4, "num_heads": 2},
    nn.LoRA: {"base": nn.Linear(4), "rank": 2},
}


def test_no_layer_is_left_out():
    wrappers = {"Foreign", "Remat", "Scan", "Stack", "Tied"}
    wrappers |= {"Parametrized", "Quantized", "SpectralNorm", "WeightNorm"}
    assert {*nn.__all__} - {cls.__name__ for cls in ARGUMENTS} == wrappers


@pytest.mark.parametrize("cls", ARGUMENTS, ids=lambda cls: cls.__name__)
def test_any_value_of_any_setting_is_refused_or_gives_the_constructors_layer(cls):
    arguments = ARGUMENTS[cls]
    layer = cls(**arguments)
    # LoRA's base may be swapped for any module that stands in for a Linear.
    names = {*inspect.signature(cls).parameters, *arguments} - {"name", "device", "dtype", "base"}
    for name in sorted(names):
        for value in (None, False, -1, 2, 0.5, "same", [2], jnp.sin):
            try:
                changed = layer.replace(**{name: value})
            except (TypeError, ValueError):
                continue
            expected = cls(**arguments | {name: value})
            assert jax.tree.structure(changed) == jax.tree.structure(expected), (name, value)


def test_a_layer_can_be_pruned_in_either_order():
    layer = nn.Linear(4).init(0, X)

    def prune(layer):
        return layer.map(lambda weight: weight[..., :2])

    for pruned in (prune(layer).replace(features_out=2), prune(layer.replace(features_out=2))):
        assert_close(pruned(X), layer(X)[..., :2])


@pytest.mark.parametrize(
    ("layer", "change", "message"),
    [
        (nn.Dropout(0.1), {"rate": 1.5}, "from 0 to 1 for `rate`"),
        (nn.Linear(4), {"features_out": 0}, "positive integer for `features_out`"),
        (nn.Linear(4), {"features_in": 2.5}, "positive integer for `features_in`"),
        (nn.Conv(4, (3,)), {"kernel_size": 3}, "one size for each spatial axis"),
        (nn.Conv(4, (3,)), {"padding": "full"}, "cannot pad with 'full'"),
        (nn.Conv(4, (3,)), {"input_dilation": 2}, "padding for a dilated input"),
        (nn.Conv(4, (3,)), {"feature_group_count": 3}, "cannot split 4 output channels"),
        (nn.Conv(4, (3, 3), (1, 2)), {"kernel_size": (3,)}, "`strides` is one integer"),
        (nn.BatchNorm(), {"momentum": 2}, "from 0 to 1 for `momentum`"),
        (nn.LayerNorm(), {"epsilon": -1}, "at least 0 for `epsilon`"),
        (nn.GroupNorm(2, features_in=4), {"num_groups": 3}, "cannot split 4 channels"),
        (nn.MaxPool((2,)), {"strides": 0}, "positive integer for `strides`"),
        (nn.Lambda(jnp.tanh), {"f": 3}, "takes a function"),
        (nn.Sequential(head=nn.Linear(4)), {"head": 3}, "must be a module or a function"),
        (nn.MLP([4]), {"features": (2,)}, "Construct a new MLP"),
        (nn.MultiHeadAttention(4, 2), {"num_heads": 3}, "Construct a new MultiHeadAttention"),
        (nn.MultiHeadAttention(6, 2), {"rotary": True}, "heads of even width"),
        (nn.MultiHeadAttention(4, 2), {"rotary_base": 0}, "at least 1 for `rotary_base`"),
        (nn.MLP([4]), {"activation": "relu"}, "needs a function"),
        (nn.LoRA(nn.Linear(4), 2), {"alpha": -1}, "at least 0 for `alpha`"),
        (nn.LoRA(nn.Linear(4), 2), {"rank": 3}, "Construct a new LoRA"),
        (nn.LoRA(nn.Linear(4), 2), {"features_out": 1}, "that of the base, 4"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_the_constructor_refuses_is_refused(layer, change, message):
    ((name, value),) = change.items()
    with pytest.raises((TypeError, ValueError), match=message):
        layer.replace(**change)
    if not isinstance(value, tuple):
        with pytest.raises((TypeError, ValueError), match=message):
            nn.Sequential(part=layer).at[f"part.{name}"].set(value)


@pytest.mark.parametrize("seeded", [False, True])
def test_the_input_width_can_be_given_and_taken_back(seeded):
    lazy, declared = nn.Linear(3, bias_init=ONES), nn.Linear(3, features_in=4, bias_init=ONES)
    given = (lazy.init(0) if seeded else lazy).replace(features_in=4)
    assert_close(given.init(0), declared.init(0), tolerance=0)
    assert_close(declared.replace(features_in=None).init(0, X[..., :2]), lazy.init(0, X[..., :2]))


def test_turning_the_bias_off_removes_it():
    layer = nn.Linear(3, bias_init=ONES).init(0, X).replace(use_bias=False)
    assert layer.bias is None
    assert not layer(0 * X).any()


@pytest.mark.parametrize("stage", ["lazy", "declared", "initialized", "stacked", "bf16"])
@pytest.mark.parametrize(
    ("cls", "setting"),
    [
        (nn.Linear, "use_bias"),
        (nn.Conv, "use_bias"),
        (nn.BatchNorm, "use_scale"),
        (nn.LayerNorm, "use_scale"),
    ],
)
def test_a_weight_that_is_turned_on_starts_at_its_default(cls, setting, stage):
    def build(on):
        width = {"features_in": 4} if stage == "declared" else {}
        layer = cls(**LAYERS[cls][0], **width, **{setting: on})
        model = nn.Scan(layer, 2) if stage == "stacked" else nn.Sequential(block=layer)
        model = model if stage in ("lazy", "declared") else model.init(0, X)
        return model.to("bf16") if stage == "bf16" else model

    changed, expected = build(False).at[f"block.{setting}"].set(True), build(True)
    assert_close(changed, expected, tolerance=0)


@pytest.mark.parametrize("stage", ["lazy", "declared", "initialized", "turned off"])
@pytest.mark.parametrize(
    ("cls", "name"),
    [
        *((cls, "bias") for cls in (nn.Linear, nn.Conv, nn.ConvTranspose, nn.LayerNorm)),
        *((cls, "scale") for cls in (nn.BatchNorm, nn.GroupNorm, nn.RMSNorm)),
    ],
)
def test_a_weight_whose_initializer_was_not_kept_is_turned_on_only_with_one(cls, name, stage):
    threes, switch = tm.initializers.constant(3), f"use_{name}"
    width = {"features_in": 4} if stage == "declared" else {}
    layer = cls(
        **LAYERS[cls][0], **width, **{switch: stage == "turned off", f"{name}_init": threes}
    )
    layer = layer.init(0, X) if stage == "initialized" else layer.replace(**{switch: False})
    with pytest.raises(ValueError, match=rf"{switch}=True, {name}=tm.Initializer\({name}_init"):
        layer.replace(**{switch: True})
    layer = layer.replace(**{switch: True, name: tm.Initializer(threes, (4,))}).init(0, X)
    assert getattr(layer, name).tolist() == [3] * 4
    expected = shapes(cls(**LAYERS[cls][0], **{f"{name}_init": threes}))
    assert layer.state_dict().keys() == expected.state_dict().keys()


def test_the_children_of_a_layer_know_that_it_was_given_an_initializer():
    with pytest.raises(ValueError, match="`bias_init`"):
        nn.MLP([2], use_bias=False, bias_init=ONES).at["**.use_bias"].set(True)
    layer = nn.Linear(2, use_bias=False, bias_init=jax.nn.initializers.zeros)
    assert layer.replace(use_bias=True).init(0, X).bias.tolist() == [0, 0]


def test_a_new_weight_is_placed_with_the_others():
    device = jax.devices()[1]
    layer = nn.Linear(3, use_bias=False, device=device).init(0, X)
    assert layer.replace(use_bias=True).bias.devices() == {device}


def test_a_weight_may_come_with_its_setting_or_after_it():
    layer, bias = nn.Linear(3, use_bias=False).init(0, X), jnp.ones(3)
    assert layer.replace(use_bias=True, bias=bias)(0 * X).all()
    assert layer.replace(use_bias=True).replace(bias=bias)(0 * X).all()


def test_a_norm_without_weights_needs_its_width_to_gain_one():
    assert nn.RMSNorm(use_scale=False).replace(use_scale=True).init(0, X).scale.shape == (4,)
    bare = nn.RMSNorm(use_scale=False).init(0, X)
    with pytest.raises(ValueError, match="Replace `features_in` too"):
        bare.replace(use_scale=True)
    layer = bare.replace(use_scale=True, features_in=4).init(0)
    assert_close(layer, nn.RMSNorm().init(0, X), tolerance=0)


def test_lora_follows_the_widths_of_its_base():
    for width in (None, 4):
        adapted = nn.LoRA(nn.Linear(3, features_in=width), 2).at["base.features_out"].set(1)
        assert_close(adapted.init(0, X), nn.LoRA(nn.Linear(1), 2).init(0, X), tolerance=0)


ATTENTION = {"features_out": 4, "num_heads": 2, "rotary": True}


@pytest.mark.parametrize(
    ("cls", "arguments", "name", "value"),
    [
        (nn.MultiHeadAttention, ATTENTION, "causal", 1),
        (nn.MultiHeadAttention, ATTENTION, "rotary", False),
        (nn.MultiHeadAttention, ATTENTION, "rotary_base", 500),
        (nn.MultiHeadAttention, ATTENTION, "implementation", "cudnn"),
        (nn.MLP, {"features": [3, 4]}, "activation", jnp.tanh),
        (nn.MLP, {"features": [3, 4], "activation": nn.Lambda(jnp.sin)}, "activation", jnp.tanh),
        (nn.LoRA, {"base": nn.Linear(4), "rank": 2}, "alpha", 8),
        (nn.LoRA, {"base": nn.Linear(4), "rank": 2, "alpha": 8}, "alpha", None),
    ],
)
def test_a_setting_that_no_child_depends_on_can_be_set(cls, arguments, name, value):
    before, after = (nn.Scan(cls(**arguments | change), 2) for change in ({}, {name: value}))
    changed = shapes(before).at[f"**.{name}"].set(value)
    assert jax.tree.flatten(changed) == jax.tree.flatten(shapes(after))
    assert jax.tree.structure(changed) != jax.tree.structure(shapes(before))


def test_a_refused_setting_names_the_layer_and_what_can_be_set():
    model = nn.Sequential(part=nn.MultiHeadAttention(4, 2))
    with pytest.raises(ValueError, match=r"replaced are: causal, rotary.*\n.* at 'part'"):
        model.at["part.precision"].set("highest")
    with pytest.raises(ValueError, match="While editing MultiHeadAttention at 'part'"):
        model.at["**.implementation"].set("flash")


@pytest.mark.parametrize("change", [{"causal": False}, {"rotary": False}, {"rotary_base": 50.0}])
def test_a_setting_that_a_cache_depends_on_waits_until_that_is_gone(change):
    cached = shapes(nn.MultiHeadAttention(**ATTENTION, causal=True)).with_cache(2, 5)
    assert cached.replace(implementation="cudnn", causal=True).cached_key is not None
    with pytest.raises(ValueError, match=r"has a cache.*`without_cache\(\)` first"):
        cached.replace(**change)
    expected = shapes(nn.MultiHeadAttention(**ATTENTION | {"causal": True} | change))
    assert tm.diff(cached.without_cache().replace(**change), expected) == []


def test_a_subclass_may_have_built_a_child_from_a_setting():
    class Gated(nn.MLP):
        def __init__(self, activation, **options):
            super().__init__([4], activation, **options)
            self.gate = nn.Lambda(activation)

    class Narrow(nn.MLP):
        def __init__(self, **options):
            super().__init__([1], **options)

    assert Narrow().replace(activation=jnp.tanh).activation is jnp.tanh
    with pytest.raises(ValueError, match=r"Gated.activation: .*replaceable=True"):
        Gated(jnp.sin).replace(activation=jnp.tanh)


def test_a_subclass_with_another_constructor():
    class Square(nn.Conv):
        def __init__(self, size, gain):
            super().__init__(4, (size, size), bias_init=ONES)
            self.gain = gain

    layer = Square(2, 3.0).replace(strides=2, features_out=3, gain=1.0).init(0, X)
    assert (type(layer), layer.strides, layer.gain) == (Square, (2, 2), 1.0)
    assert_close(layer(X), nn.Conv(3, (2, 2), 2, bias_init=ONES).init(0, X)(X))
    assert layer.replace(use_bias=False).bias is None
    with pytest.raises(ValueError, match="positive integer"):
        layer.replace(strides=0)


def test_a_subclass_may_give_a_setting_its_own_meaning():
    class Scheduled(nn.Dropout):
        def __post_init__(self):
            pass

    class Learned(nn.LayerNorm):
        epsilon: jax.Array = tm.Parameter.node(init=False)

        def __init__(self):
            super().__init__()
            self.epsilon = jnp.float32(1)

    class Strided(nn.Conv):
        def __init__(self):
            super().__init__(4, (3,))
            self.strides = 2

    class Bare(nn.Linear):
        def __init__(self):
            self.features_out = 4

    assert Strided().replace(precision="highest").strides == 2
    assert Bare().replace(features_out=2).features_out == 2
    assert Scheduled("cosine").replace(rate="linear").rate == "linear"
    layer = Learned().init(0, X).replace(use_bias=False)
    assert_close(layer(X), nn.LayerNorm(epsilon=1).init(0, X)(X))


def test_a_copy_of_a_layer_in_another_file_behaves_as_the_original():
    class Copy(Weighted):
        kernel: jax.Array = tm.Parameter.node(init=False)
        bias: jax.Array | None = tm.Parameter.node(init=False)

        def __init__(self, features_out, features_in=None, use_bias=True):
            self.features_out, self.use_bias = features_out, bool(use_bias)
            self._declare(features_in, kernel=ONES, bias=ONES)

        _shapes = nn.Linear._shapes

        def __call__(self, x):
            return x @ self._weights(x)[0]

    layer = Copy(3).init(0, X)
    assert layer.replace(use_bias=0).bias is None
    with pytest.raises(TypeError, match="no scale to read it by"):
        layer.map(lambda weight: weight.astype("int8"), "kernel")(X)


def test_a_lost_initializer_leaves_the_fields_in_the_constructors_order():
    changed = nn.LayerNorm(bias_init=ONES).replace(use_bias=False)
    expected = nn.LayerNorm(bias_init=ONES, use_bias=False)
    assert jax.tree.structure(changed) == jax.tree.structure(expected)


def attention(**options):
    return nn.MultiHeadAttention(4, 2, **options)


@pytest.mark.parametrize(
    ("given", "not_given", "name", "value"),
    [
        (attention(window=2), attention(), "window", 3),
        (attention(scale=1), attention(), "scale", 0.5),
        (nn.GroupNorm(2), nn.RMSNorm(), "reduction_axes", (-2, -1)),
        (nn.Conv(4, (3,)), nn.ConvTranspose(4, (3,)), "feature_group_count", 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_glob_cannot_mix_settings_with_options_that_were_not_given(given, not_given, name, value):
    model = nn.Sequential(*(nn.Sequential(a=given.copy(), b=not_given.copy()) for _ in range(2)))
    with pytest.raises(ValueError, match=rf"write `model.at\['\*.a.{name}'\]`") as error:
        model.at[f"**.{name}"]
    lines = re.findall(r"`(model\.at\[.*?\])`", str(error.value))
    for line, part in zip(lines, "ab", strict=True):
        changed = eval(line, {"model": model}).set(value)
        expected = model.at[f"*.{part}"].apply(lambda layer: layer.replace(**{name: value}))
        assert tm.diff(changed, expected) == [] != tm.diff(changed, model)


def test_a_glob_that_can_mean_only_one_thing_is_not_refused():
    model = nn.Sequential(attention(), nn.LayerNorm(4), nn.RMSNorm(4), nn.Conv(4, (3,)))
    assert list(model.at["**.scale"].get()) == ["1.scale", "2.scale"]
    assert list(model.at["**.axis_name"].get()) == ["1.axis_name", "2.axis_name"]
    assert list(model.at["0.window", "1.epsilon"].get()) == ["0.window", "1.epsilon"]
    dense = nn.Sequential(nn.Linear(4), nn.Conv(4, (3,), precision="high"))
    assert [part.precision for part in dense.at["**.precision"].set("highest")] == ["highest"] * 2


@pytest.mark.parametrize("how", ["before", "after", "init", "class attribute", "property"])
@pytest.mark.parametrize(
    ("base", "args", "name", "value"),
    [
        (nn.MultiHeadAttention, (4, 2), "scale", 2.0),
        (nn.LayerNorm, (), "axis_name", "batch"),
        (nn.GroupNorm, (2,), "axis_name", "batch"),
        (nn.ConvTranspose, (4, (3,)), "feature_group_count", 2),
    ],
)
def test_a_subclass_cannot_set_an_option_by_using_its_name(base, args, name, value, how):
    class Own(base):
        def __init__(self):
            if how == "before":
                setattr(self, name, value)
            super().__init__(*args)
            if how == "after":
                setattr(self, name, value)

        def rng_init(self):
            if how == "init":
                setattr(self, name, value)

    if how in ("class attribute", "property"):
        setattr(Own, name, property(lambda _: value) if how == "property" else value)
    with pytest.raises(TypeError, match=rf"its own '{name}'.*__init__\(\.\.\., {name}="):
        Own().init(0)

    class Advised(base):
        def __init__(self):
            super().__init__(*args, **{name: value})

    assert getattr(Advised(), name) == value


def test_a_subclass_may_edit_a_child_that_an_option_was_given():
    class Fixed(nn.MultiHeadAttention):
        def rng_init(self):
            self.query_norm = self.query_norm.freeze()

    assert Fixed(4, 2, query_norm=nn.RMSNorm(), device="meta").init(0).query_norm.frozen
