"""A module keeps its own settings, equal ones share a trace, and a changed one does not."""

import collections.abc
import dataclasses
import functools
import logging
import pathlib
import threading
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.core.test_scale import steps
from tests.core.zoo import Gain, Holder, X

structure = jax.tree.structure


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def __call__(self, x):
        return x * self.scale


class AlwaysEqual(Plain):
    def __eq__(self, other):
        return type(other) is type(self)

    def __hash__(self):
        return 0


class Slotted:
    __slots__ = ("_scale", "empty")
    __eq__, __hash__ = AlwaysEqual.__eq__, AlwaysEqual.__hash__

    def __init__(self, scale):
        self._scale = scale


class Table(collections.abc.Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)

    def __hash__(self):
        return hash(frozenset(self))


class Labelled(tuple):
    pass


@dataclasses.dataclass(frozen=True)
class Derived:
    given: dataclasses.InitVar[Any]
    note: Any = dataclasses.field(default=None, compare=False)

    def __post_init__(self, given):
        object.__setattr__(self, "scale", given)

    @functools.cached_property
    def double(self):
        return 2 * self.scale


def labelled(value):
    made = Labelled()
    made.label = value
    return made


def cyclic(value):
    made = AlwaysEqual(scale=value, parts=[])
    made.parts.append(made)
    made.method = made.__call__
    return made


BUILDERS = {
    "mapping": lambda v: Table(a=v),
    "derived attribute": Derived,
    "compare=False": lambda v: Derived(0, [v]),
    "ignored by ==": lambda v: AlwaysEqual(scale=v),
    "slots": Slotted,
    "nested": lambda v: (AlwaysEqual(inner={"a": [Slotted(v)]}),),
    "set": lambda v: AlwaysEqual(inner={v, "a"}),
    "deque": lambda v: AlwaysEqual(inner=collections.deque([v])),
    "tuple with an attribute": labelled,
    "NumPy array": lambda v: Derived(np.array([v])),
    "JAX array": lambda v: Derived(jnp.asarray(np.array([v]))),
    "cycle": cyclic,
    "method": lambda v: AlwaysEqual(scale=v).__call__,
    "partial": lambda v: functools.partial(max, Slotted(v)),
    "lock, logger and path": lambda v: AlwaysEqual(
        scale=v, lock=threading.Lock(), log=logging.getLogger("a"), path=pathlib.Path("a")
    ),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_only_settings_with_the_same_contents_share_a_treedef(build):
    values = [1, 1.0, True, 2]
    models = [Holder(config=build(value)) for value in values]
    assert len(set(map(structure, models))) == len(values)
    for model, value in zip(models, values, strict=True):
        assert structure(Holder(config=build(value))) == structure(model)
        assert bool(tm.diff(model, models[0])) == (model is not models[0])


def test_a_mapping_keeps_its_order():
    first, second = Holder(config=Table(a=1, b=2)), Holder(config=Table(b=2, a=1))
    assert (list(first.config), list(second.config)) == (["a", "b"], ["b", "a"])


def test_one_part_used_twice_equals_two_equal_parts():
    part = Derived(1)
    models = Holder(c=Derived(part, part)), Holder(c=Derived(Derived(1), Derived(1)))
    assert structure(models[0]) == structure(models[1])


class Scaled(tm.Module):
    f: Any

    def __call__(self, x):
        return self.f(x)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda config: config,
        lambda config: config.__call__,
        functools.partial,
        lambda config: functools.partial(lambda c, x: c.a[0](x), types.SimpleNamespace(a=[config])),
    ],
)
@pytest.mark.parametrize("cls", [Plain, AlwaysEqual])
def test_a_model_rebuilt_from_a_changed_config_is_traced_again(cls, wrap):
    config, run = cls(scale=1.0), jax.jit(lambda model: model(1.0))
    setting = wrap(config)
    assert run(Scaled(setting)) == 1
    config.scale = 2.0
    assert run(Scaled(setting)) == 2


def call_the_note(config, x):
    return config.note[0](x)


class TestAModuleKeepsItsOwnCopy:
    @pytest.mark.parametrize("cls", [Plain, AlwaysEqual])
    @pytest.mark.parametrize(
        "wrap",
        [
            lambda config: config,
            lambda config: config.__call__,
            functools.partial,
            lambda config: functools.partial(call_the_note, Derived(0, (config,))),
        ],
    )
    def test_in_a_sweep_that_edits_one_config(self, cls, wrap):
        config, models, in_lists = cls(), [], []
        for scale in (1.0, 2.0, 1.0):
            config.scale = scale
            models.append(Scaled(wrap(config)))
            in_lists.append(tm.nn.Sequential(wrap(config)))
        config.scale = 4.0
        assert [model(1.0) for model in models + in_lists] == [1, 2, 1] * 2
        assert structure(models[0]) == structure(models[2]) != structure(models[1])

    def test_of_nested_parts(self):
        config = Plain(a=[{"b": Slotted(1)}], c=np.ones(2), d=types.SimpleNamespace(e={1}))
        model = Holder(config=config)
        config.a[0]["b"]._scale = config.c[0] = 2
        config.d.e.add(2)
        own = model.config
        assert (own.a[0]["b"]._scale, own.c[0], own.d.e) == (1, 1, {1})

    def test_of_an_object_that_has_only_the_defaults_of_its_class(self):
        config = type("Config", (Plain,), {"scale": 1.0})()
        model, config.scale = Scaled(config), 2.0
        assert model(1.0) == 1

    def test_so_an_equal_config_of_another_model_cannot_change_it(self):
        configs = AlwaysEqual(scale=1.0), AlwaysEqual(scale=1.0)
        _, second = models = list(map(Scaled, configs))
        configs[0].scale = 2.0
        assert second(1.0) == 1
        assert structure(Scaled(configs[1])) == structure(Scaled(second.f)) == structure(models[0])

    def test_one_for_all_the_layers_that_are_given_the_config(self):
        config = Plain(scale=1.0)
        assert Holder(config=config, n=1).config is Holder(config=config, n=2).config

    def test_but_two_objects_with_no_equality_stay_two(self):
        first, second = (Scaled(Plain(scale=1.0)) for _ in range(2))
        first.f.scale = 5.0
        assert second(1.0) == 1

    def test_of_a_dict_whose_items_are_its_attributes(self):
        class Dotted(dict):
            def __init__(self, **items):
                super().__init__(items)
                self.__dict__ = self

        config = Plain(inner=Dotted(scale=1))
        model, config.inner.scale = Holder(config=config), 2
        assert model.config.inner.scale == model.config.inner["scale"] == 1

    def test_with_the_values_of_its_cached_properties(self):
        class Doubling(Plain):
            double = functools.cached_property(lambda self: 2 * self.scale)

        config = Doubling(scale=1)
        config.double = 100
        assert Holder(c=config).c.double == 100

    def test_but_shares_what_cannot_be_copied_or_need_not_be(self):
        class Closes(Plain):
            def __del__(self):
                self.open = False

        shared = {
            "lock": threading.Lock(),
            "function": lambda: None,
            "mesh": jax.make_mesh((1,), ("data",)),
            "hashable": tm.Hashable(Plain(calls=0)),
            "marker": type("Missing", (), {})(),
            "resource": Closes(open=True),
            "array": jnp.ones(2),
        }
        own = Holder(config=Plain(**shared)).config
        assert [name for name in shared if getattr(own, name) is not shared[name]] == []
        other = shared | {"lock": threading.Lock()}
        assert Holder(config=Plain(**other)).config.lock is other["lock"]
        frozen = Derived(1, (2, "a"))
        assert Holder(config=frozen).config is frozen

    def test_or_says_that_it_cannot(self):
        class Dotted(dict):
            def __reduce_ex__(self, protocol):
                raise KeyError(protocol)

        config = Plain(inner=Dotted(a=1))
        with pytest.raises(TypeError, match=r"Holder.config .* cannot be copied.*tm.Hashable"):
            Holder(config=config)
        assert Holder(config=tm.Hashable(config)).config.value is config


def test_a_config_that_has_changed_does_not_stand_in_for_a_new_one():
    first = Scaled(AlwaysEqual(scale=1))
    first.f.scale = 2
    assert Scaled(AlwaysEqual(scale=1))(1) == 1


def test_equal_configs_share_a_treedef_whatever_the_first_has_cached():
    first = Holder(a=Derived(1), b=AlwaysEqual(_cache={}))
    first.b._cache["double"] = first.a.double
    assert structure(Holder(a=Derived(1), b=AlwaysEqual(_cache={}))) == structure(first)
    assert structure(Holder(a=first.a)) == structure(Holder(a=Derived(1)))


def test_edits_do_not_read_a_setting_again():
    def build(size):
        return Holder(child=Gain(), config=Plain(table=[[i] for i in range(size)], cache={}))

    def edit(model):
        return model.replace(child=Gain()).at["child.gain"].set(X).eval().train()

    small, large = build(1), build(1000)
    large.config.cache["a"] = 1
    assert tm.diff(large, large) == []
    assert structure(edit(large)) == structure(large)
    assert steps(edit, large) < 1.1 * steps(edit, small)


def test_an_edit_keeps_the_treedef_after_another_model_is_built_from_the_changed_config():
    config = Plain(calls=0)
    first = Holder(child=Gain(), config=config)
    config.calls += 1
    second = Holder(child=Gain(), config=config)
    assert structure(first.replace(child=Gain())) == structure(first) != structure(second)
    assert structure(first.replace(config=config)) == structure(second)


def test_diff_passes_over_a_list_that_holds_itself():
    def build(z):
        loop = []
        loop.append(loop)
        return Holder(c=Plain(loop=loop, z=z))

    assert tm.diff(build(1), build(2)) == ["c.z: 1 != 2"]


def test_hashable_is_compared_by_identity_alone():
    wrapped = tm.Hashable([1])
    first = Holder(value=wrapped)
    assert structure(Holder(value=tm.Hashable([1]))) != structure(first)
    wrapped.value.append(2)
    assert structure(Holder(value=wrapped)) == structure(first)


@pytest.mark.slow
def test_a_huge_or_tangled_object_is_still_told_apart_by_its_own_attributes():
    chain = functools.reduce(lambda inner, _: Plain(inner=inner), range(5000), None)
    tangle = [[] for _ in range(20)]
    for part in tangle:
        part += tangle
    config = Plain(chain=chain, tangle=tangle, big=np.zeros(2**21), key=jax.random.key(0), z=1)
    first = Holder(config=config)
    assert structure(Holder(config=config)) == structure(first)
    config.z = 2
    assert structure(Holder(config=config)) != structure(first)


@pytest.mark.parametrize(
    ("build", "line"),
    [
        (Derived, "c.scale: 1 != 2"),
        (Slotted, "c._scale: 1 != 2"),
        (lambda v: Table(a=v), "c.a: 1 != 2"),
        (lambda v: Plain(inner=types.SimpleNamespace(rate=v)), "c.inner.rate: 1 != 2"),
    ],
)
def test_diff_names_the_attribute(build, line):
    assert tm.diff(Holder(c=build(1)), Holder(c=build(2))) == [line]
