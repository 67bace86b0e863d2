"""Defining module classes: constructors, inheritance, and the standard library's class tools."""

import abc
import dataclasses
import functools
import inspect
import pprint
import typing
import weakref
from dataclasses import KW_ONLY, InitVar
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import jax
import numpy as np
import pytest
import treeo

import treemod as tm
from tests.core.zoo import Gain, Holder, X, filled, paths, through_jit
from treemod.core.fields import RESERVED

if typing.TYPE_CHECKING:
    from decimal import Decimal

T = TypeVar("T")


class Settings(tm.Module):
    width: int
    rate: float = 0.1
    sizes: list = dataclasses.field(default_factory=lambda: [1, 2])
    double: int = dataclasses.field(init=False)
    mode: str = dataclasses.field(default="a", kw_only=True)

    def __post_init__(self):
        self.double = 2 * self.width


def names(cls):
    return [field.name for field in dataclasses.fields(cls)]


def test_annotations_give_a_dataclass_constructor():
    model = Settings(3, 0.5, mode="b", name="mine")
    assert (model.width, model.rate, model.sizes, model.double) == (3, 0.5, [1, 2], 6)
    assert (model.mode, model.name) == ("b", "mine")
    parameters = inspect.signature(Settings).parameters
    assert list(parameters) == ["width", "rate", "sizes", "mode", "name", "device", "dtype"]
    assert [p.kind is p.KEYWORD_ONLY for p in parameters.values()] == [False] * 3 + [True] * 4


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "missing.*'width'"),
        ((1, 2, [], "b"), {}, "too many positional"),
        ((1,), {"double": 2}, "unexpected keyword.*'double'"),
        ((1,), {"width": 2}, "multiple values"),
    ],
)
def test_wrong_arguments_show_the_signature(args, kwargs, message):
    with pytest.raises(TypeError, match=rf"Settings\(width, rate=0.1.*{message}"):
        Settings(*args, **kwargs)


def test_a_field_that_post_init_sets_is_told_to_leave_the_constructor():
    class Model(tm.Module):
        w: jax.Array = tm.Parameter.node()

    with pytest.raises(TypeError, match=r"\.node\(init=False\)"):
        Model()


def test_every_module_has_the_common_fields():
    class HTTPServer2D(tm.Module):
        pass

    model = HTTPServer2D()
    assert (model.training, model.initialized, model.frozen) == (True, False, False)
    assert (model.device, model.dtype) == (jax.local_devices()[0], np.float32)
    assert Settings(1).name == "settings"


def test_class_vars_and_init_vars_are_not_fields():
    class Model(tm.Module):
        registry: ClassVar[list] = []
        table: ClassVar[np.ndarray] = np.arange(2)
        width: int
        scale: InitVar[int]
        shift: InitVar[int] = 5
        _: KW_ONLY
        late: int = 0

        def __post_init__(self, scale, shift):
            self.total = self.width * scale + shift

    assert names(Model) == ["width", "late"]
    assert (Model(2, 3).total, Model(2, 3, 1, late=4).total) == (11, 7)
    assert Model(2, 3).registry is Model.registry
    assert not hasattr(Model(2, 3), "scale")
    with pytest.raises(TypeError, match="too many positional"):
        Model(2, 3, 1, 4)


def test_string_annotations_behave_the_same():
    class Model(tm.Module):
        registry: "typing.ClassVar[list[Decimal]]" = []
        width: "Decimal"
        scale: "dataclasses.InitVar[Decimal]" = 2
        _: "KW_ONLY"
        w: "Decimal | None" = tm.Parameter.node(None)

        def __post_init__(self, scale):
            self.w = filled(scale)

    assert names(Model) == ["width", "w"]
    assert Model(1, 7).parameters().w[0] == 7


def test_markers_imported_only_for_checkers_are_recognised():
    annotations = {"registry": "ClassVar[list]", "scale": "InitVar[int]", "width": "int"}
    body = {"__annotations__": annotations, "registry": [], "__module__": "os"}
    assert names(type(tm.Module)("Model", (tm.Module,), body)) == ["width"]


def test_a_required_field_may_follow_an_inherited_default():
    class Child(Settings):
        depth: int

    assert Child(3, depth=2).depth == 2
    with pytest.raises(TypeError, match=r"missing.*'depth'"):
        Child(3)


def test_a_subclass_may_change_a_default_and_keeps_the_kind():
    class Slow(Settings):
        rate = 0.5

    class Triple(Gain):
        gain: jax.Array = filled(3)

    assert (Slow(1).rate, Slow(1, 0.2).rate, Settings(1).rate) == (0.5, 0.2, 0.1)
    assert Triple().parameters().gain[0] == 3


@pytest.mark.parametrize("calls_super", [True, False])
def test_a_written_constructor_is_inherited_with_or_without_super(calls_super):
    class Base(tm.Module):
        w: jax.Array = tm.Parameter.node()
        rate: float = 0.1

        def __init__(self, value):
            if calls_super:
                super().__init__()
            self.w = filled(value)

    class Child(Base):
        extra: int = 1

    model = Child(3, name="mine")
    assert (model.w[0], model.rate, model.extra, model.name) == (3, 0.1, 1, "mine")


def test_a_written_constructor_may_call_a_generated_one():
    class Wide(Settings):
        def __init__(self, factor):
            super().__init__(4 * factor, name="wide")

    assert (Wide(2).double, Wide(2).name) == (16, "wide")


FORMS = [
    {},
    {"frozen": True},
    {"slots": True},
    {"kw_only": True},
    {"eq": False},
    {"init": False, "repr": False},
    {"order": True, "unsafe_hash": True},
    {"frozen": True, "slots": True, "weakref_slot": True},
]


@pytest.mark.parametrize("child_form", FORMS[:3], ids=str)
@pytest.mark.parametrize("base_form", FORMS, ids=str)
def test_the_dataclass_decorator_changes_nothing(base_form, child_form):
    @dataclasses.dataclass(**base_form)
    class Base(tm.Module):
        width: int
        rate: float = 0.1
        w: jax.Array = tm.Parameter.node(init=False)  # noqa: RUF009
        mean = tm.BatchStat.node(None, init=False)

        def __post_init__(self):
            self.w = self.mean = X

    @dataclasses.dataclass(**child_form)
    class Child(Base):
        depth: int
        rate = 0.5

        def __post_init__(self):
            super().__post_init__()
            self.child = Gain()

    model = Child(3, depth=2, name="mine")
    assert (model.width, model.rate, model.depth, model.name) == (3, 0.5, 2, "mine")
    assert names(Child) == ["width", "rate", "w", "mean", "depth"]
    assert paths(through_jit(model).parameters()) == ["w", "child.gain"]
    assert paths(model.batch_stats()) == ["mean"]
    assert model != Child(3, depth=2, name="mine") and hash(model) == object.__hash__(model)
    assert Child.__repr__ is tm.Module.__repr__
    assert list(inspect.get_annotations(Child)) == ["depth"]
    with pytest.raises(tm.MutabilityError):
        model.width = 4


def test_the_dataclass_decorator_keeps_a_class_abstract():
    @dataclasses.dataclass
    class Base(tm.Module, abc.ABC):
        @abc.abstractmethod
        def __call__(self, x): ...

    class Concrete(Base):
        def __call__(self, x):
            return x + 1

    with pytest.raises(TypeError, match="abstract"):
        Base()
    assert Concrete()(1) == 2


def test_the_functions_of_dataclasses_work():
    class Outer(tm.Module):
        inner: Settings
        steps: tuple = ()
        options: dict = dataclasses.field(default_factory=lambda: {"z": 1})

    model = Outer(Settings(3), (Settings(1), abs))
    assert dataclasses.is_dataclass(model)
    assert dataclasses.replace(model.inner, width=5).double == 10
    plain = dataclasses.asdict(model)
    assert plain["inner"] == {"width": 3, "rate": 0.1, "sizes": [1, 2], "double": 6, "mode": "a"}
    assert [type(plain[name]) for name in ("steps", "options")] == [tuple, dict]
    assert pprint.pformat(model, width=5) == repr(model)


def test_match_statements_take_constructor_arguments_in_order():
    match Settings(3, 0.5):
        case Settings(width, rate, double=double):
            assert (width, rate, double) == (3, 0.5, 6)
        case _:
            pytest.fail("no match")


def test_generics():
    class Box(tm.Module, Generic[T]):
        item: T

    class GainBox(Box[Gain]):
        pass

    assert paths(Box[Gain](Gain())) == paths(GainBox(Gain())) == ["item.gain"]


@pytest.mark.parametrize("order", [1, -1])
def test_protocols(order):
    @typing.runtime_checkable
    class Sized(Protocol):
        def size(self) -> int: ...

    class Model(*(tm.Module, Sized)[::order]):
        width: int

        def size(self):
            return self.width

    assert Model(3).size() == 3
    assert isinstance(Model(3), Sized) and not isinstance(Gain(), Model)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "decorate", [lambda cls: cls, dataclasses.dataclass, dataclasses.dataclass(frozen=True)]
)
def test_mixins_lend_their_fields(decorate, order):
    @decorate
    class Biased:
        bias: Any = tm.Parameter.node(None)

        def __call__(self, x):
            return x + self.bias

    class Model(*(tm.Module, Biased)[::order]):
        def __post_init__(self):
            self.child = Gain()

    model = Model(bias=X)
    assert paths(model.parameters()) == ["bias", "child.gain"]
    assert model != Model(bias=X) and {model: 1}[model] == 1
    with pytest.raises(tm.MutabilityError):
        model.bias = X


def test_a_property_with_a_setter_works_in_the_constructor_only():
    class Model(tm.Module):
        celsius: float

        @property
        def celsius(self):
            return self.kelvin - 273

        @celsius.setter
        def celsius(self, value):
            self.kelvin = value + 273

    model = Model(20)
    assert (model.kelvin, model.celsius) == (293, 20)
    with pytest.raises(tm.MutabilityError):
        model.celsius = 0
    with pytest.raises(TypeError, match=r"missing.*'celsius'"):
        Model()


def test_a_misspelling_in_a_property_is_named():
    class Model(Settings):
        @property
        def area(self):
            return self.widht**2

    with pytest.raises(AttributeError, match="widht"):
        _ = Model(1).area


def test_fields_named_name_dtype_and_device_are_the_common_ones():
    class Model(tm.Module):
        name: str
        dtype: Any = np.float16
        device: str = "cpu:1"
        w: Any = tm.Parameter.node(tm.Initializer(tm.initializers.ones, 2))

    model = Model("mine").init(0)
    assert (model.name, model.dtype, model.device) == ("mine", np.float16, jax.devices()[1])
    assert (model.w.dtype, model.w.device) == (np.float16, jax.devices()[1])
    assert Model("mine", "float32").dtype == np.float32
    assert model.to("cpu:2").device == jax.devices()[2]


def test_a_bare_dtype_on_the_class_is_a_keyword_default():
    class Half(tm.Module):
        dtype = np.float16

    class Child(Half):
        width: int

    assert (Child(3).dtype, Child(3).width) == (np.float16, 3)
    assert Child(3, dtype="float32").dtype == np.float32


@pytest.mark.parametrize("name", ["init", "filter", "to", "training"])
def test_a_field_may_not_hide_a_method(name):
    for annotation in (int, InitVar[int]):
        with pytest.raises(TypeError, match=f"field named '{name}'"):
            type(tm.Module)("Model", (tm.Module,), {"__annotations__": {name: annotation}})
    with pytest.raises(TypeError, match=f"field named '{name}'"):
        Holder(**{name: 1})


def test_the_reserved_names_are_those_of_module():
    assert set(dir(tm.Module)) >= RESERVED


def test_a_method_added_later_yields_to_a_field():
    class Newer(tm.Module):
        def export(self):
            return "method"

    class Model(Newer):
        export: str

    assert Model("field").export == "field"


@pytest.mark.parametrize("annotations", [{}, {"head": Any}, {"head": "Decimal | None"}])
@pytest.mark.parametrize("constructor", ["__init__", "__post_init__"])
def test_the_instance_always_wins(annotations, constructor):
    def build(self):
        self.head = Gain()

    body = {"__annotations__": annotations, "head": None, constructor: build}
    model = through_jit(type(tm.Module)("Model", (tm.Module,), body)())
    assert isinstance(model.head, Gain)
    assert paths(model.trainable_parameters()) == ["head.gain"]
    assert model.tabulate().total_parameters == 2


def test_cached_property_is_refused_in_a_mixin_too():
    class Mixin:
        @functools.cached_property
        def total(self): ...

    with pytest.raises(TypeError, match=r"Model\.total is a cached_property"):

        class Model(tm.Module, Mixin):
            pass


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: [m], lambda m: {1: (m,), "a": 2}])
def test_weights_on_the_class_are_refused(wrap):
    with pytest.raises(TypeError, match=r"Model\.head holds a module on the class"):

        class Model(tm.Module):
            head = wrap(Holder(inner=Gain()))


def test_a_module_as_a_default_is_copied_for_each_instance():
    class Model(tm.Module):
        head: Gain = Gain()

    class Other(Model):
        head = Holder(inner=Gain())

    assert paths(Holder(a=Model(), b=Model(), c=Other())) == [
        "a.head.gain",
        "b.head.gain",
        "c.head.inner.gain",
    ]


def test_kinds_form_the_documented_tree():
    parents = {
        tm.TreePart: {tm.Parameter, tm.Buffer, tm.State, tm.Log},
        tm.State: {tm.Rng, tm.OptState, tm.MetricState, tm.ModelState},
        tm.ModelState: {tm.BatchStat, tm.Cache},
        tm.Log: {tm.LossLog, tm.MetricLog},
    }
    for parent, children in parents.items():
        assert all(child.__bases__ == (parent,) for child in children)
    with pytest.raises(TypeError, match="A kind is a class"):
        tm.node(kind="parameter")


def test_treeo_fields_and_kinds_of_any_class():
    class Mine(tm.Parameter):
        pass

    class Bare:
        pass

    class Model(tm.Module):
        a: Any = treeo.node(kind=tm.Parameter)
        b: Any = Mine.node()
        c: Any = treeo.node(kind=Bare)
        d: Any = tm.field(node=True)
        e: int = treeo.static(1)

    model = Model(X, X, X, X)
    assert paths(model) == ["a", "b", "c", "d"]
    assert paths(model.parameters()) == ["a", "b"]
    assert paths(model.filter(Mine, Bare)) == ["b", "c"]


def test_modules_hash_by_identity_even_with_their_own_equality():
    class Model(Gain):
        def __eq__(self, other):
            return isinstance(other, Model)

    model = Model()
    assert hash(model) == object.__hash__(model)
    assert weakref.ref(model)() is model
    np.testing.assert_array_equal(jax.jit(model)(X), [2, 2])


def test_a_field_fulfils_an_abstract_property():
    class Base(tm.Module):
        @property
        @abc.abstractmethod
        def width(self): ...

    class Model(Base):
        width: int

    class Child(Model):
        pass

    assert Model(3).width == Child(3).width == 3


def test_init_subclass_must_call_super():
    class Base(tm.Module):
        def __init_subclass__(cls): ...

    with pytest.raises(TypeError, match=r"super\(\)\.__init_subclass__"):

        class Model(Base):
            pass


def rated(written):
    """A new base class, with a generated constructor or a written one that calls it."""

    class Base(tm.Module):
        rate: float = 0.1

    class Written(Base):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

    return Written if written else Base


both_constructors = pytest.mark.parametrize("written", [False, True])


@both_constructors
@pytest.mark.parametrize("mixin_base", [object, tm.Module])
def test_a_mixin_overrides_a_default_if_it_comes_first(mixin_base, written):
    class Heavy(mixin_base):
        rate = 0.5

    class Model(Heavy, rated(written)):
        pass

    class Child(Model):
        rate: float

    class Light(rated(written), Heavy):
        pass

    assert (Model().rate, Child().rate, Model(rate=0.2).rate, Light().rate) == (0.5, 0.5, 0.2, 0.1)
    assert dataclasses.fields(Model)[0].default == 0.5


def test_a_default_from_a_mixin_moves_no_argument():
    class Base(tm.Module):
        width: int
        depth: int

    class Wide:
        width = 8

    class Model(Wide, Base):
        pass

    assert (Model(1, 2).width, Model(1, 2).depth, Model(depth=2).width) == (1, 2, 8)
    with pytest.raises(TypeError, match=r"missing.*'depth'"):
        Model()


@both_constructors
def test_a_property_overrides_a_default(written):
    class Scheduled:
        @property
        def rate(self):
            return 0.5 if self.training else 0.0

    class Mixed(Scheduled, rated(written)):
        pass

    class Child(rated(written)):
        rate = Scheduled.rate

    late = rated(written)
    late.rate = Scheduled.rate
    for cls in (Mixed, Child, late):
        assert (cls().rate, cls().eval().rate, cls(rate=0.2).rate) == (0.5, 0.0, 0.2)


@pytest.mark.parametrize("interface", [Protocol, abc.ABC])
def test_a_property_of_an_interface_is_no_override(interface):
    declare = abc.abstractmethod if interface is abc.ABC else lambda f: f

    class HasRate(interface):
        @property
        @declare
        def rate(self): ...

    class Model(HasRate, rated(False)):
        pass

    assert Model().rate == 0.1


def test_a_property_may_not_override_arrays():
    class Model(Gain):
        gain = property(lambda self: 1)

    with pytest.raises(TypeError, match=r"Model\.gain is a property.*another name"):
        Model()


def test_a_mixin_overrides_a_function_with_a_function_or_a_method():
    class Base(tm.Module):
        f: Any = abs

    class WithFunction:
        f = jax.nn.relu

    class WithMethod:
        def f(self, x):
            return x - self.training

    results = [type(Base)("Model", (m, Base), {})().f(-2) for m in (WithFunction, WithMethod)]
    assert results == [0, -3]


def test_module_and_a_property_leave_other_defaults_alone():
    @dataclasses.dataclass
    class Options:
        name: str = "mine"
        scale: InitVar[int] = 2

    class Base(tm.Module, Options):
        def __post_init__(self, scale):
            self.double = 2 * scale

    class Model(Base):
        scale = property(lambda self: self.double // 2)

    assert (Model().name, Model().scale) == ("mine", 2)


@both_constructors
def test_assigning_to_the_class_changes_the_default(written, monkeypatch):
    cls = rated(written)

    class Child(cls):
        depth: int = 1

    class Own(cls):
        rate = 0.3

    before = cls()
    monkeypatch.setattr(cls, "rate", 0.5)
    assert (before.rate, cls().rate, Child().rate, Own().rate) == (0.1, 0.5, 0.5, 0.3)
    assert written or inspect.signature(Child).parameters["rate"].default == 0.5
    monkeypatch.undo()
    assert (cls().rate, Child().rate) == (0.1, 0.1)
    with pytest.raises(TypeError, match=r"rate cannot be declared again.*plain value"):
        cls.rate = tm.static(default=0.5)


def test_assigning_an_array_to_the_class_keeps_the_kind():
    class Model(Gain):
        pass

    Model.gain = filled(7)
    assert Model().parameters().gain[0] == 7


@pytest.mark.parametrize("wraps", [functools.wraps, lambda _: lambda f: f])
def test_constructors_may_be_assigned_late(wraps):
    cls = rated(False)

    class Before(cls):
        rate = 0.25

    inner = cls.__init__
    Before()

    @wraps(inner)
    def __init__(self, *args, **kwargs):
        inner(self, *args, **kwargs)
        self.triple = 3 * self.rate

    cls.__init__ = __init__
    cls.__post_init__ = lambda self: setattr(self, "double", 2 * self.rate)

    class After(cls):
        rate = 0.25

    for model in (cls(0.25), Before(), After(name="mine")):
        assert (model.double, model.triple) == (0.5, 0.75)


def test_a_schema_from_an_old_pickle_takes_overrides():
    cls = rated(False)
    newer = ("written", "computed", "reannotated", "optional")
    state = {k: v for k, v in vars(cls._schema).items() if k not in newer}
    restored = object.__new__(type(cls._schema))
    restored.__setstate__(state)
    cls._schema = restored
    assert cls().rate == 0.1
    cls.rate = 0.5
    assert cls().rate == 0.5
