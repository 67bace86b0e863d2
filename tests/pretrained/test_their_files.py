"""Tensors, files and folders as PyTorch, safetensors, transformers and PEFT make them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm

pytestmark = pytest.mark.pretrained


def their_net(torch):
    layers = (
        torch.nn.Linear(4, 4),
        torch.nn.BatchNorm1d(4),
        torch.nn.Dropout(),
        torch.nn.Linear(4, 4),
    )
    net = torch.nn.Sequential(*layers)
    net(torch.randn(8, 4))
    return net.eval()


def our_net():
    layers = tm.nn.Linear(4), tm.nn.BatchNorm(), tm.nn.Dropout(0.5), tm.nn.Linear(4)
    return tm.nn.Sequential(*layers).to("meta").init(0, jnp.ones((2, 4))).eval()


def assert_agree(torch, ours, theirs):
    x = torch.randn(3, 4)
    np.testing.assert_allclose(ours(x.numpy()), theirs(x), atol=1e-5)


def advised_line(torch, model, path):
    with pytest.raises((ValueError, FileNotFoundError)) as caught:
        tm.load(model, path)
    return eval(str(caught.value).splitlines()[-1], {"tm": tm, "torch": torch, "model": model})


def test_a_state_dict_is_copied(torch):
    theirs, like = their_net(torch), our_net()
    ours = tm.load(like, theirs.state_dict(keep_vars=True), **tm.from_torch(like))
    assert_agree(torch, ours, theirs)
    theirs[0].bias.zero_()
    assert ours[0].bias.all()


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_tensors_of_every_dtype_and_layout(torch, dtype):
    values = np.arange(8).reshape(2, 4).astype(dtype)
    tensor = torch.arange(8.0).reshape(2, 4).to(getattr(torch, dtype))
    views = (lambda x: x.T, lambda x: x[:, ::2], lambda x: x[1, 2, ...], lambda x: x[:0])
    expected = [view(values) for view in views]
    loaded = tm.load(expected, {str(i): view(tensor) for i, view in enumerate(views)})
    assert [(x.dtype, x.tolist()) for x in loaded] == [(x.dtype, x.tolist()) for x in expected]


def test_tensors_that_numpy_cannot_view(torch):
    tensors = {
        "grad": torch.nn.Parameter(torch.tensor([1, 2], dtype=torch.bfloat16)),
        "sparse": torch.tensor([0.0, 3]).to_sparse(),
        "conjugate": torch.tensor([1j, 2]).conj(),
    }
    like = {"grad": jnp.zeros(2), "sparse": jnp.zeros(2), "conjugate": jnp.zeros(2, "complex64")}
    loaded = jax.tree.map(lambda leaf: leaf.tolist(), tm.load(like, tensors))
    assert loaded == {"grad": [1, 2], "sparse": [0, 3], "conjugate": [-1j, 2]}
    with pytest.raises(ValueError, match="'grad' from the mapping: it is meta"):
        tm.load(like, tensors | {"grad": torch.ones(2, device="meta")})


def test_a_dtype_that_is_not_read(torch, tmp_path):
    from safetensors.torch import save_file

    packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    tensors = {"w": torch.ones(2), "packed": packed}
    save_file(tensors, tmp_path / "model.safetensors")
    for source in (tensors, tmp_path):
        assert tm.load({"w": jnp.zeros(2)}, source, rename={"w": "w"}.get)["w"].tolist() == [1, 1]
        with pytest.raises(ValueError, match=r"'packed' has the dtype (F4|torch.float4)"):
            tm.load(dict.fromkeys(tensors, jnp.zeros(2)), source)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["net.pt", "pytorch_model.bin"])
def test_the_line_for_a_pickle_loads_it(torch, tmp_path, name, zipped):
    theirs = their_net(torch)
    torch.save(theirs.state_dict(), tmp_path / name, _use_new_zipfile_serialization=zipped)
    torch.save({"rate": 0.1}, tmp_path / "training_args.bin")
    for path in (tmp_path, tmp_path / name):
        assert_agree(torch, advised_line(torch, our_net(), path), theirs)


def test_the_line_for_pickled_shards_loads_them(torch, tmp_path):
    from huggingface_hub import save_torch_model

    theirs = their_net(torch)
    save_torch_model(theirs, tmp_path, safe_serialization=False, max_shard_size=100)
    torch.save({}, tmp_path / "optimizer.pt")
    for path in (tmp_path, tmp_path / "pytorch_model.bin.index.json"):
        assert_agree(torch, advised_line(torch, our_net(), path), theirs)


def test_a_checkpoint_of_a_parallel_training_run(torch, tmp_path):
    theirs, like = their_net(torch), our_net()
    state = torch.nn.DataParallel(theirs).state_dict()
    adam = torch.optim.Adam(theirs.parameters()).state_dict()
    torch.save({"optimizer": adam, "state_dict": state, "epoch": 3}, tmp_path / "run.pt")
    source, options = torch.load(tmp_path / "run.pt", weights_only=True), tm.from_torch(like)
    with pytest.raises(TypeError, match=r"`source\['state_dict'\]`"):
        tm.load(like, source, **options)
    with pytest.raises(ValueError, match="Pass `prefix='module'`"):
        tm.load(like, source["state_dict"], **options)
    assert_agree(torch, tm.load(like, source["state_dict"], prefix="module", **options), theirs)


@pytest.mark.parametrize("ties", [{"0.kernel": "3.kernel"}, {"3.kernel": "0.kernel"}, None])
def test_shared_tensors(torch, tmp_path, ties):
    from huggingface_hub import save_torch_model
    from safetensors.torch import save_model

    theirs, like = their_net(torch), tm.nn.Tied(our_net(), ties) if ties else our_net()
    theirs[3].weight = theirs[0].weight
    save_torch_model(theirs, tmp_path, max_shard_size=100)
    save_model(theirs, str(tmp_path / "one.st"))
    for source in (tmp_path, tmp_path / "one.st", theirs.state_dict()):
        assert_agree(torch, tm.load(like, source, **tm.from_torch(like)), theirs)


def their_llama(transformers):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def assert_holds(folder, tensors):
    like = {name: jax.ShapeDtypeStruct(tuple(x.shape), np.float32) for name, x in tensors.items()}
    np.testing.assert_equal(
        jax.device_get(tm.load(like, folder)), {name: x.numpy() for name, x in tensors.items()}
    )


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("sizes", [["1GB", "2KB"], ["2KB", "1GB"]])
def test_a_folder_that_transformers_saved_to_twice(torch, transformers, tmp_path, sizes, variant):
    for size in sizes:
        theirs = their_llama(transformers)
        theirs.save_pretrained(tmp_path, max_shard_size=size, variant=variant)
    source = tmp_path
    if sizes[-1] == "2KB":  # the single file is still there
        with pytest.raises(ValueError, match="more than one checkpoint"):
            tm.load({}, tmp_path)
        source = next(tmp_path.glob("*.index.*"))
    assert_holds(source, theirs.state_dict())
    assert tm.metadata(next(tmp_path.glob("*.safetensors"))) == {"format": "pt"}


def test_a_folder_of_peft(torch, transformers, tmp_path):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(their_llama(transformers), config)
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_holds(tmp_path, peft.get_peft_model_state_dict(theirs, save_embedding_layers=False))


def test_transformers_loads_what_we_save(torch, transformers, tmp_path):
    theirs = their_llama(transformers)
    theirs.config.save_pretrained(tmp_path)
    arrays = {name: x.numpy() for name, x in theirs.state_dict().items()}
    tm.save(arrays, tmp_path / "model.safetensors", metadata={"format": "pt"})
    again = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(again.state_dict(), theirs.state_dict())


def test_a_tensor_is_not_put_into_a_model(torch):
    layer, tensor = tm.nn.Linear(4, features_in=4).init(0), torch.ones(4, 4)
    for edit in (
        lambda: layer.merge({"kernel": tensor}),
        lambda: layer.replace(kernel=tensor),
        lambda: layer.at["kernel"].set(tensor),
    ):
        with pytest.raises(TypeError, match="kernel"):
            edit()
