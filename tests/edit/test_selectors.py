"""Selectors: kinds, classes, globs, predicates and their combinations."""

import itertools

import jax
import pytest

import treemod as tm
from tests.core.zoo import Gain, Holder, Layer, Lazy, Weights, X, network, paths
from treemod.core.paths import leaf_sites
from treemod.edit.selectors import first_matcher

MODEL = network()
LEAVES = ("kernel", "bias", "mean", "table")
ATTN = [f"blocks.{i}.attn.{leaf}" for i in (0, 1) for leaf in LEAVES]
NORMS = ["blocks.0.norm.gain", "blocks.1.norm.gain"]
HEAD = [f"head.{leaf}" for leaf in LEAVES]
MEANS = ["blocks.0.attn.mean", "blocks.1.attn.mean", "head.mean"]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (tm.BatchStat, MEANS),
        (tm.State, MEANS),
        (tm.Cache, []),
        (Gain, NORMS),
        (tm.Module, ATTN + NORMS + HEAD),
        ("head", HEAD),
        ("head.bias", ["head.bias"]),
        ("blocks.*.attn", ATTN),
        ("*.*.norm", NORMS),
        ("**.mean", MEANS),
        ("**.head.**.mean", ["head.mean"]),
        ("blocks.**.gain", NORMS),
        ("h*.?ean", ["head.mean"]),
        ("blocks.[1-5].norm", NORMS[1:]),
        ("blocks.[!1].norm", NORMS[:1]),
        ("**", ATTN + NORMS + HEAD),
        ("", ATTN + NORMS + HEAD),
        (lambda f: f.name == "gain", NORMS),
        (("head", Gain), HEAD + NORMS),
        (["head", [Gain]], HEAD + NORMS),
        (tm.all_of("head", tm.Parameter), HEAD[:2]),
        (tm.all_of(Layer, "blocks"), ATTN),
        (tm.not_("blocks"), HEAD),
        (tm.not_(Layer, "blocks.0"), NORMS[1:]),
        (tm.not_(tm.not_("head")), HEAD),
        (tm.all_of("head", tm.not_(tm.Parameter, tm.Buffer)), ["head.mean"]),
    ],
)
def test_what_is_selected(selector, expected):
    assert sorted(paths(MODEL.filter(selector))) == sorted(expected)


def test_several_selectors_mean_any():
    assert paths(MODEL.filter(Gain, "head.bias")) == [*NORMS, "head.bias"]


def test_a_glob_matches_whole_parts_and_odd_keys():
    model = Holder(parts={key: Gain() for key in ("a", "ab", "[red]", "r", "a+", "层")})
    for key in ("a", "a+", "层"):
        assert paths(model.filter(f"parts.{key}")) == [f"parts.{key}.gain"]
    assert "parts.[red].gain" in paths(model.filter("parts.[red]"))


def test_a_predicate_is_told_about_each_leaf():
    model, seen = Holder(child=Weights({"a": X})), []
    model.filter(seen.append)
    [info] = seen
    assert isinstance(info, tm.FieldInfo)
    assert (info.path, info.name, info.kind) == ("child.value.a", "value", tm.Parameter)
    assert info.value is X and info.module is model.child


def test_an_earlier_selector_guards_a_predicate():
    selector = tm.all_of(Gain, lambda f: f.module.gain is f.value)
    assert paths(MODEL.filter(selector)) == NORMS


def test_a_predicate_on_values_passes_over_unset_fields():
    model = Holder(lazy=Lazy(), gain=Gain())
    assert paths(model.filter(lambda f: f.value.ndim == 1)) == ["gain.gain"]


@pytest.mark.parametrize(
    ("glob", "hint"),
    [
        ("haed", "Did you mean 'head'"),
        ("blocks.*.atn.bias", r"Did you mean 'blocks\.\*\.attn\.bias'"),
        ("**.bais", r"Did you mean '\*\*\.bias'"),
        ("blocks.2", "'blocks' has 0, 1"),
        ("attn", r"'\*\*\.attn' would match blocks\.0\.attn"),
        ("head/bias", r"Did you mean 'head"),
        ("head.bias.x", "has nothing beneath it"),
        ("head.[z-a", "'head' has kernel"),
    ],
)
def test_a_glob_that_matches_nothing_is_an_error_with_a_hint(glob, hint):
    with pytest.raises(ValueError, match=f"matches no path in Holder.*{hint}"):
        MODEL.filter(glob)


@pytest.mark.parametrize(
    "edit",
    [
        lambda s: MODEL.filter("head", s),
        lambda s: MODEL.parameters(tm.not_(s)),
        lambda s: MODEL.freeze(s),
        lambda s: MODEL.unfreeze(tm.all_of(Gain, s)),
        lambda s: MODEL.map(abs, s),
        lambda s: MODEL.at[s].get(),
    ],
)
def test_every_edit_checks_its_selectors(edit):
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        edit("haed")
    for wrong in (3, None, X, MODEL.head, float, jax.Array):
        with pytest.raises(TypeError, match="is not a selector"):
            edit(wrong)
    with pytest.raises(TypeError, match="at least one selector"):
        edit([])


MIXED = [
    *("", "head", "head.bias", "blocks.1", "blocks.*.norm", "**.attn.mean", "*.[0].attn"),
    *(Gain, tm.Buffer, ("head.mean", "blocks.0.norm"), tm.not_("blocks"), tm.not_(tm.State)),
    tm.all_of("blocks.0", tm.Parameter),
]


def test_combinations_agree_with_their_parts():
    alone = [set(paths(MODEL.filter(selector))) for selector in MIXED]
    for (a, one), (b, other) in itertools.product(zip(MIXED, alone, strict=True), repeat=2):
        assert set(paths(MODEL.filter(a, b))) == one | other
        assert set(paths(MODEL.filter(tm.all_of(a, b)))) == one & other
        assert set(paths(MODEL.filter(tm.not_(a, b)))) == set(paths(MODEL)) - one - other


def test_the_first_of_several_selectors_is_found_in_their_order():
    first = first_matcher(["blocks.0.attn.bias", tm.Buffer, "blocks", "**.bias", "blocks.0.attn"])
    found = {site.path: first(site) for site in leaf_sites(MODEL)}
    assert [found[path] for path in ATTN[:4] + HEAD] == [2, 0, 2, 1, None, 3, None, 1]


def run_cell():
    """Each call defines the classes again, as running a notebook's cell does."""

    class Scale(tm.Parameter):
        pass

    class Base(tm.Module):
        gain: jax.Array = Scale.node(1.0)

        def __call__(self, x):
            return self.gain * x

    class Block(Base):
        pass

    return {"kind": Scale, "base": Base, "class": Block}


def sharded_by(model, selector):
    return model.shard(jax.make_mesh((4,), ("data",)), {selector: jax.P()})


@pytest.mark.parametrize(
    ("which", "use"),
    [
        *itertools.product(
            ["kind", "base", "class"],
            [
                tm.Module.freeze,
                tm.Module.filter,
                sharded_by,
                lambda model, cls: model.at[cls].get(),
                lambda model, cls: model.map(abs, tm.not_(cls)),
                lambda model, cls: model.parameters(tm.all_of("body", cls)),
                lambda model, cls: model.freeze((tm.nn.Linear, cls)),
            ],
        ),
        ("class", tm.Module.eval),
        ("class", lambda model, cls: tm.capture(model, cls)(X)),
        ("base", lambda model, cls: tm.intervene(model, {cls: lambda y, call: y})(X)),
    ],
)
def test_a_class_that_was_defined_again_is_refused(which, use):
    first, second = run_cell(), run_cell()
    model = tm.nn.Sequential(body=first["class"](), head=tm.nn.Linear(2, features_in=2)).init(0)
    use(model, first[which])
    with pytest.raises(ValueError, match=r"was defined again.* at 'body"):
        use(model, second[which])


def test_a_model_with_both_definitions_is_selected_by_path():
    old, new = run_cell()["class"], run_cell()["class"]
    model = tm.nn.Sequential(old(), new()).init(0)
    with pytest.raises(ValueError, match=r"Block at '0'.*select by path"):
        model.freeze(new)
    assert paths(model.freeze("0").trainable_parameters()) == ["1.gain"]
    assert paths(MODEL.filter(new)) == []


def test_a_class_of_the_same_name_from_elsewhere_is_another_class():
    class Linear(tm.nn.Linear):
        pass

    model = tm.nn.Sequential(Linear(2, use_bias=False), tm.nn.Linear(2, use_bias=False))
    assert paths(model.init(0, X).filter(Linear)) == ["0.kernel"]
