"""Training steps whose activations pass 100 MB. Each gives a model, its inputs and its loss."""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import treemod as tm
from examples import gpt2, resnet
from tests.summary.llama import Block as LlamaBlock
from tests.summary.llama import linear
from treemod import nn


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def cross_entropy(model, x, labels):
    logits, model = model.apply(x)
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), model


def perceptron():
    model = nn.MLP([1024] * 8 + [10], jax.nn.relu)
    return model, (floats(8192, 784), integers(8192)), cross_entropy


def cnn():
    def stage(features):
        return nn.Sequential(
            *(nn.Conv(features, (3, 3)), nn.BatchNorm(), jax.nn.relu),
            *(nn.Conv(features, (3, 3)), nn.BatchNorm(), jax.nn.relu),
            nn.MaxPool((2, 2), strides=2),
        )

    model = nn.Sequential(stage(32), stage(64), stage(128), nn.Flatten(), nn.Linear(10))
    return model, (floats(64, 64, 64, 3), integers(64)), cross_entropy


def resnet50():
    return resnet.ResNet(), (floats(16, 224, 224, 3), integers(16)), cross_entropy


class Tagger(tm.Module):
    def __post_init__(self):
        self.embed = nn.Embed(1000, 256)
        self.layers = [nn.LSTM(512), nn.LSTM(512)]
        self.head = nn.Linear(50)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def lstm():
    return Tagger(), (integers(64, 256), integers(64, 256)), cross_entropy


def transformer(remat=False, scan=False, batch=16, length=512):
    def block():
        return nn.Remat(gpt2.Block(512, 8, 0.0)) if remat else gpt2.Block(512, 8, 0.0)

    blocks = nn.Scan(block(), 8) if scan else nn.Sequential(*(block() for _ in range(8)))
    model = nn.Sequential(
        embed=nn.Embed(4096, 512), blocks=blocks, norm=nn.LayerNorm(), head=nn.Linear(4096)
    )
    return model, (integers(batch, length), integers(batch, length)), cross_entropy


def lora():
    model, inputs, loss = transformer()
    return gpt2.with_lora(model.to("meta").init(0, inputs[0])), inputs, loss


def gpt2_small():
    return gpt2.GPT2(), (integers(4, 512), integers(4, 512)), cross_entropy


def llama(mesh, batch):
    model = nn.Sequential(
        embed=nn.Embed(32000, 4096),
        blocks=nn.Scan(nn.Remat(LlamaBlock()), 32),
        norm=nn.RMSNorm(),
        head=nn.Linear(32000, use_bias=False),
    )
    return model.shard(mesh), (integers(batch, 2048), integers(batch, 2048)), cross_entropy


class GatedBlock(tm.Module):
    """Llama's block: RMSNorm, rotary positions, four query heads for each key head, a gated MLP."""

    width: int
    heads: int
    hidden: int

    def __post_init__(self):
        self.norm1, self.norm2 = nn.RMSNorm(), nn.RMSNorm()
        self.attention = nn.MultiHeadAttention(
            self.width,
            self.heads,
            num_kv_heads=self.heads // 4,
            causal=True,
            rotary=True,
            use_bias=False,
        )
        self.gate, self.up, self.down = map(linear, (self.hidden, self.hidden, self.width))

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        y = self.norm2(x)
        return x + self.down(jax.nn.silu(self.gate(y)) * self.up(y))


def small_llama(width=512, heads=8, hidden=1408, batch=8, length=512, words=4096):
    blocks = (GatedBlock(width, heads, hidden) for _ in range(3))
    model = nn.Sequential(nn.Embed(words, width), *blocks, nn.RMSNorm(), linear(words))
    return model, (integers(batch, length), integers(batch, length)), cross_entropy


def in_bfloat16():
    model, inputs, loss = transformer()
    return model.setup_mixed_precision(True), inputs, loss


def narrow_blocks():
    blocks = (nn.Remat(gpt2.Block(384, 6, 0.0)) for _ in range(6))
    model = nn.Sequential(nn.Embed(5000, 384), *blocks, nn.LayerNorm(), nn.Linear(5000))
    return model, (integers(64, 128), integers(64, 128)), cross_entropy


class Looped(tm.Module):
    def __post_init__(self):
        self.block, self.head = nn.MLP([1024, 512], jnp.tanh), nn.Linear(10)

    def __call__(self, x):
        for _ in range(8):
            x += self.block(x)
        return self.head(x)


def looped():
    return Looped(), (floats(8192, 512), integers(8192)), cross_entropy


def state_space():
    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    def recur(x):
        return jax.lax.associative_scan(combine, (jax.nn.sigmoid(x), x), axis=1)[1]

    model = nn.Sequential(nn.Linear(256), recur, nn.Linear(256), recur, nn.Linear(10))
    return model, (floats(32, 1024, 256), integers(32, 1024)), cross_entropy


def second_derivatives():
    def loss(model, points):
        laplacian = jax.vmap(lambda x: jnp.trace(jax.hessian(lambda x: model(x)[0])(x)))
        return (laplacian(points) ** 2).mean(), model

    return nn.MLP([128] * 4 + [1], jnp.tanh, features_in=2), (floats(16384, 2),), loss


def fsdp(devices, axis_type, remat=False):
    model, inputs, loss = transformer(remat, scan=True, batch=(8 if remat else 2) * devices)
    return model.shard(jax.make_mesh((devices,), ("data",), (axis_type,))), inputs, loss


def tensor_parallel():
    columns = "**.query.kernel", "**.key.kernel", "**.value.kernel", "**.layers.0.kernel"
    rules = {columns: P(None, "model"), ("**.out.kernel", "**.layers.1.kernel"): P("model")}
    model, inputs, loss = transformer()
    return model.shard(jax.make_mesh((2, 4), ("data", "model")), rules), inputs, loss


# Each with its number of devices, and whether it must be within 20% of XLA.
ALL = {
    "a perceptron": (perceptron, 1, True),
    "a CNN with BatchNorm": (cnn, 1, True),
    "ResNet-50": (resnet50, 1, True),
    "an LSTM": (lstm, 1, True),
    "a transformer": (transformer, 1, True),
    "a transformer on 2,048 tokens": (lambda: transformer(batch=4, length=2048), 1, True),
    "a transformer with Remat": (lambda: transformer(remat=True), 1, True),
    "a transformer with Scan": (lambda: transformer(scan=True), 1, True),
    "a transformer with both": (lambda: transformer(remat=True, scan=True), 1, True),
    "a transformer with LoRA": (lora, 1, True),
    "three Llama blocks": (small_llama, 1, True),
    "GPT-2 with dropout": (gpt2_small, 1, True),
    "one block called eight times": (looped, 1, True),
    "narrow blocks with Remat, and wide logits": (narrow_blocks, 1, True),
    "a state-space model with associative_scan": (state_space, 1, True),
    "a perceptron trained on its Laplacian": (second_derivatives, 1, True),
    "a transformer in mixed precision": (in_bfloat16, 1, False),
    "FSDP on 8 devices": (lambda: fsdp(8, AxisType.Explicit), 8, False),
    "tensor parallelism on 8 devices": (tensor_parallel, 8, False),
    "Llama-2-7B on 64 devices": (lambda: llama(jax.make_mesh((64,), ("data",)), 64), 64, False),
    "FSDP on 8 devices, Auto axes": (lambda: fsdp(8, AxisType.Auto), 8, False),
    "FSDP on 64 devices with Remat, Auto axes": (lambda: fsdp(64, AxisType.Auto, True), 64, False),
}
