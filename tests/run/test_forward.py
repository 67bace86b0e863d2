"""`tm.forward` makes another method a call."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.run.models import Around, rows
from tests.trees import full_text
from treemod import nn

X, IDS = np.ones((2, 4), "float32"), np.arange(3)


class Coder(tm.Module):
    @tm.forward
    def encode(self, x):
        if self.initializing():
            self.encoder = nn.Linear(2)
        return self.encoder(x)

    @tm.forward
    def decode(self, z):
        if self.initializing():
            self.decoder = nn.Linear(4)
        return self.decoder(z)

    def __call__(self, x):
        return self.decode(self.encode(x))


@pytest.fixture(scope="module")
def coder():
    return Coder().init(0, X)


@pytest.fixture(scope="module")
def tied():
    return Around(nn.Embed(5, 4), lambda embed, ids: embed.attend(embed(ids))).init(0, IDS)


def test_a_row(coder, tied):
    assert rows(tied, IDS)["child"] == (2, ((3, 4),), 2 * 3 * 4 * 5)
    assert rows(coder, X)["*"] == (3, ((2, 4),), 64)
    for method in ("encode", Coder.encode):
        assert len(coder.tabulate(X, call_method=method).rows[0].calls) == 1


def test_an_error_note(tied):
    with pytest.raises(ValueError, match="expected 4 input features") as raised:
        Around(tied.child, lambda embed: embed.attend(X[:, :2]))()
    assert "While calling `attend` of Embed at 'child' with float32[2, 2]." in full_text(raised)


def test_precision_and_meta(tied):
    embed = tied.child.setup_mixed_precision(True)
    assert embed.attend(X).dtype == jnp.bfloat16
    assert embed.to("meta").attend(X) == jax.ShapeDtypeStruct((2, 5), jnp.bfloat16)
    with pytest.raises(RuntimeError, match="not initialized"):
        nn.Embed(5, 4).attend(X)


def test_super_is_no_second_call_and_a_method_may_be_the_call():
    class Louder(Coder):
        @tm.forward
        def encode(self, x):
            return 2 * super().encode(x)

        __call__ = encode

    model = Louder().init(0, X)
    assert len(model.tabulate(X, call_method="encode").rows[0].calls) == 1
    assert len(tm.capture(model, "")(X)[1][""]) == 1
    assert (cloudpickle.loads(cloudpickle.dumps(model)).encode(X) == model(X)).all()


def test_capture_and_intervene_reach_it_by_its_name_alone(tied):
    shapes = lambda seen: {name: [y.shape for y in ys] for name, ys in seen.items()}  # noqa: E731
    assert shapes(tm.capture(tied, nn.Embed)(IDS)[1]) == {"child": [(3, 4)]}
    both = tm.capture(tied, ("**.attend", "child"))(IDS)[1]
    assert list(shapes(both).items()) == [("child", [(3, 4)]), ("child.attend", [(3, 5)])]
    for name in ("child", "child.attend"):
        assert (tm.intervene(tied, {name: lambda y, call: 2 * y})(IDS) == 2 * tied(IDS)).all()


def test_or_by_a_module_that_has_no_other_call():
    class Parts(tm.Module):
        @tm.forward
        def first(self, x):
            return x[0]

    assert len(tm.capture(Around(Parts(), lambda m, x: m.first(x)), Parts)(X)[1]["child"]) == 1


def test_only_a_plain_method():
    with pytest.raises(TypeError, match="decorates a plain method"):
        tm.forward(staticmethod(jnp.sin))


def test_a_child_of_that_name_wins_and_a_plain_method_is_explained(tied):
    model = nn.Sequential(first=tied, attend=nn.Lambda(jnp.sin))
    assert list(tm.capture(model, "**.attend")(IDS)[1]) == ["attend"]
    with pytest.raises(ValueError, match=r"Decorate `LoRA\.merged` with `@tm\.forward`"):
        tm.capture(nn.Sequential(nn.LoRA(nn.Linear(2), 1)), "0.merged")
