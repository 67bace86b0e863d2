"""What `save` writes, and what it refuses."""

import collections
import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import treemod as tm
from tests.checkpoint.models import Net, X, assert_same, shapes

DTYPES = [
    *("bool", "uint8", "int8", "int16", "uint32", "int4", "float16", "bfloat16", "float32"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3b11fnuz", "float4_e2m1fn", "complex64"),
]


def test_safetensors_reads_the_file(model, saved):
    arrays = safetensors.numpy.load_file(saved)
    assert set(arrays) == {"body.kernel", "body.bias", "drop.key", "head.kernel", "head.bias"}
    np.testing.assert_array_equal(arrays["head.kernel"], model.head.kernel)
    np.testing.assert_array_equal(arrays["drop.key"], jax.random.key_data(model.drop.key))
    with safetensors.safe_open(saved, "numpy") as file:
        assert file.metadata() == {
            "treemod.format": "1",
            "treemod.dtypes": '{"drop.key": "key<fry>"}',
        }


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_comes_back_exactly(path, shape):
    values = np.arange(1, 1 + np.prod(shape)).reshape(shape)
    tree = {name: jax.device_put(values.astype(name)) for name in DTYPES}
    tm.save(tree, path)
    assert_same(tm.load(shapes(tree), path), tree)


def test_every_bfloat16_comes_back_nans_included(path):
    every = jax.device_put(np.arange(2**16, dtype=np.uint16).view(jnp.bfloat16))
    tm.save(every, path)
    assert_same(tm.load(shapes(every), path), every)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_keys_keep_their_generator(path, impl):
    width = 2 if impl == "threefry2x32" else 4
    data = np.arange(3 * width, dtype=np.uint32).reshape(3, width)
    keys = [jax.random.wrap_key_data(jnp.asarray(part), impl=impl) for part in (data, data[1])]
    tm.save(keys, path)
    assert_same(tm.load(shapes(keys), path), keys)


def test_python_and_numpy_values_keep_their_types_and_all_64_bits(path):
    tree = [2**40 + 1, 0.1, True, 1 + 2j, np.float32(0.5), np.array([0.1, 1e300]), None]
    tm.save(tree, path)
    loaded = tm.load([0, 0.0, False, 0j, np.float32(0), np.zeros(2), None], path)
    assert_same(loaded, tree)
    assert [*map(type, loaded)] == [*map(type, tree)]
    assert loaded[5].flags.writeable


def test_arrays_in_any_memory_layout(path):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    tree = [grid.T, grid[::-1, ::2], np.broadcast_to(grid[0], (3, 4)), grid.astype(">f4")]
    tm.save(tree, path)
    arrays = safetensors.numpy.load_file(path)
    for position, expected in enumerate(tree):
        np.testing.assert_array_equal(arrays[str(position)], expected)


def test_any_nest_of_modules(model, other, path):
    Pair = collections.namedtuple("Pair", "online target")
    tm.save({"nets": Pair(model, other), "层 é": [(7,)]}, path)
    assert {"nets.target.head.bias", "层 é.0.0"} < set(safetensors.numpy.load_file(path))
    loaded = tm.load({"nets": Pair(other, model), "层 é": [(0,)]}, path)
    assert_same(loaded, {"nets": Pair(model, other), "层 é": [(7,)]})


def test_every_array_is_aligned(path):
    tm.save([np.zeros(3, np.int8), np.zeros(3, np.float16), 1.0, np.zeros(1, np.float32)], path)
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    starts = [8 + length + header[name]["data_offsets"][0] for name in "0123"]
    assert [start % size for start, size in zip(starts, (1, 2, 8, 4), strict=True)] == [0] * 4


def test_sharded_arrays_are_gathered_one_at_a_time_and_not_kept(path):
    sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec(None, "data"))
    block = np.arange(2**18, dtype=np.float32).reshape(512, 512)
    tree = [jax.device_put(block + position, sharding) for position in range(16)]
    tracemalloc.start()
    try:
        tm.save(tree, path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * block.nbytes
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["15"], block + 15)


def donated():
    array = jax.device_put(X)
    array.delete()
    return {"x": array}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (Net, ValueError, r"not initialized.*'body.kernel'.*init"),
        (lambda: {"net": tm.nn.Linear(3).init(0)}, ValueError, r"not initialized.*'net.kernel'"),
        (lambda: Net(device="meta").init(0), ValueError, r"'body.kernel': it is meta"),
        (lambda: {"a.b": X, "a": {"b": X}}, ValueError, r"two leaves have the path 'a.b'"),
        (lambda: {"__metadata__": X}, ValueError, r"keeps that name"),
        (donated, ValueError, r"'x': its buffer was donated"),
        (lambda: {"run": "first"}, TypeError, r"'run': it is 'first'"),
        (lambda: {"n": 2**70}, TypeError, r"'n'.*64 bits"),
        (lambda: {"o": np.array([{}])}, TypeError, r"'o'.*only arrays of numbers"),
    ],
)
def test_refusals_leave_the_old_file(saved, make, error, message):
    before = saved.read_bytes()
    with pytest.raises(error, match=message):
        tm.save(make(), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_tracers_are_refused(model, saved):
    for use in (tm.save, tm.load):
        with pytest.raises(TypeError, match=r"'body.kernel': it is traced"):
            jax.eval_shape(lambda model, use=use: use(model, saved), model)


def test_swapped_arguments(model, path):
    with pytest.raises(TypeError, match="the tree and then a path, but its path is Net"):
        tm.save(path, model)
