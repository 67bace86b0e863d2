"""Llama-2-7B, by its shapes."""

import jax

import treemod as tm


def linear(features):
    return tm.nn.Linear(features, use_bias=False)


class Attention(tm.Module):
    def __post_init__(self):
        self.query, self.key, self.value, self.out = (linear(4096) for _ in range(4))

    def __call__(self, x):
        heads = (f(x).reshape(*x.shape[:2], 32, 128) for f in (self.query, self.key, self.value))
        return self.out(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))


class Gated(tm.Module):
    def __post_init__(self):
        self.gate, self.up, self.down = linear(11008), linear(11008), linear(4096)

    def __call__(self, x):
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class Block(tm.Module):
    def __post_init__(self):
        self.norm1, self.attention = tm.nn.RMSNorm(), Attention()
        self.norm2, self.mlp = tm.nn.RMSNorm(), Gated()

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Llama(tm.Module):
    def __post_init__(self):
        self.embed = tm.nn.Embed(32000, 4096)
        self.blocks = [Block() for _ in range(32)]
        self.norm, self.head = tm.nn.RMSNorm(), linear(32000)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))
