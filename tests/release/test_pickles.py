"""What the release pickled still opens, and works."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import treemod as tm
from tests.release import cases
from tests.release.cases import X
from tests.release.recorded import PICKLES, assert_as_released, unpickle
from tests.trees import assert_close
from treemod import nn


def test_initialized_layers_run():
    assert_as_released("layers", cases.run_layers(unpickle("initialized layers")), 1e-5)


def test_new_layers_initialize():
    layers = cases.initialized(unpickle("new layers"))
    assert_as_released("layers", cases.run_layers(layers), 1e-5)


@pytest.mark.parametrize("name", ["MultiHeadAttention", "GRU", "LSTM"])
def test_a_layer_gets_the_fields_that_were_added_since(name):
    loaded, today = unpickle("initialized layers")[name], cases.layers()[name]
    assert jax.tree.structure(loaded) == jax.tree.structure(today.init(0, X))
    assert loaded.precision is None


@pytest.mark.parametrize("name", ["Conv", "ConvTranspose", "LayerNorm", "RMSNorm", "GroupNorm"])
def test_a_layer_that_has_gained_options_is_the_layer_of_today(name):
    loaded, today = unpickle("initialized layers")[name], cases.layers()[name]
    assert jax.tree.structure(loaded) == jax.tree.structure(today.init(0, X))


def test_a_model_that_waits_for_inputs_finishes_its_init():
    loaded = unpickle("seeded")
    assert not loaded.initialized
    fresh = nn.Sequential(nn.Dropout(0.5), nn.Scan(nn.Linear(2), 2)).init(0)
    assert_close(loaded.init(1, X).state_dict(), fresh.init(1, X).state_dict())


def test_attention_goes_on_from_its_cache():
    @jax.jit
    def last_token(cached):
        return cached.apply(X[:, 3:])[0], cached.without_cache()(X)[:, 3:]

    assert_close(*last_token(unpickle("cached attention")))


def test_flags_are_kept():
    model = unpickle("flagged")
    assert tm.diff(model, cases.flagged()) == []
    assert (model.first.name, model.first.frozen, model.training) == ("in", True, False)
    trainable = ["norm.scale", "norm.bias", "last.kernel"]
    assert list(model.trainable_parameters().state_dict()) == trainable
    assert jax.eval_shape(model.first, X.astype("float16")).dtype == "float16"
    assert jax.eval_shape(model, X).dtype == "bfloat16"


def test_the_static_part_of_a_treedef():
    assert unpickle("node data") == jax.tree.structure(cases.flagged().last).node_data()


@pytest.mark.parametrize("name", ["new sharded", "sharded"])
def test_sharding_rules_are_kept(name):
    leaves = unpickle(name).init(0, X).state_dict()
    assert {path: leaf.sharding.shard_shape(leaf.shape) for path, leaf in leaves.items()} == {
        "dense.kernel": (2, 1),
        "dense.bias": (2,),
        "norm.scale": (1,),
        "norm.bias": (1,),
    }


def test_a_declared_sharding_is_kept():
    assert unpickle("replicated").kernel.devices() == set(jax.devices()[:2])


def test_an_optimizer_and_a_loss_scale_take_their_next_step():
    assert_as_released("optimizer", cases.scaled_step(*unpickle("training")), 1e-5)


def test_a_new_optimizer_initializes():
    model, *_ = unpickle("training")
    opt = unpickle("new optimizer").init(model)
    assert tm.diff(opt, tm.Optimizer(cases.MOMENTUM).init(model)) == []


def test_containers_keep_their_order_and_stay_read_only():
    loaded = a_list, a_dict, a_tuple, pair = unpickle("containers")
    assert jax.tree.structure(loaded) == jax.tree.structure(cases.containers())
    assert (a_list[1], list(a_dict), a_tuple[1], pair.right) == ("a", ["z", "a"], 2, "b")
    for change in (a_list.clear, a_dict.clear):
        with pytest.raises(tm.MutabilityError):
            change()


def test_inputs():
    inputs = unpickle("inputs")
    assert type(inputs) is tm.Inputs and inputs.kwargs == {"mask": None}
    np.testing.assert_array_equal(*inputs.args, X)


def test_initializers():
    assert unpickle("initializers") == cases.initializers()


def test_a_selector():
    assert list(unpickle("flagged").filter(unpickle("selector")).state_dict()) == ["last.kernel"]


def test_a_summary_has_its_data_and_draws_itself():
    summary = unpickle("summary")
    assert type(summary) is tm.Summary and summary.complete
    assert (summary.total_parameters, summary.total_bytes, summary.total_flops) == (9, 36, 144)
    assert [leaf.shape for leaf in summary.rows[1].leaves] == [(2, 3), (3,)]
    records = json.dumps(summary.to_records())
    for text in (str(summary), summary.to_html(), summary.to_markdown(), records):
        assert "dense" in text


def test_public_names_are_the_same_objects():
    loaded, today = unpickle("public names"), cases.public_names()
    assert [name for name in loaded if loaded[name] != today[name]] == []


def test_methods_and_errors():
    assert unpickle("methods") == cases.methods()
    assert type(unpickle("error")) is tm.MutabilityError


@pytest.mark.slow
def test_a_pickle_with_old_names_opens_before_treemod_is_imported():
    program = f"import pickle; pickle.loads(pickle.load(open({str(PICKLES)!r}, 'rb'))['selector'])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
