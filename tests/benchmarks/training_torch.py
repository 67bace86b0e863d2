"""The training benchmark's models in eager PyTorch, with its fused attention and AdamW."""

import functools

import jax
import torch
from torch import nn
from torch.nn import functional

DEVICE = "cpu" if jax.default_backend() == "cpu" else "cuda"
if DEVICE == "cuda" and not torch.cuda.is_available():
    raise ImportError("this build of it cannot use the GPU")
torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True  # as in JAX

linear = functools.partial(nn.Linear, bias=False)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Attention(nn.Module):
    def __init__(self, width, heads, kv_heads, is_llama):
        super().__init__()
        self.depth, self.is_llama = width // heads, is_llama
        widths = (n * self.depth for n in (heads, kv_heads, kv_heads, heads))
        self.projections = nn.ModuleList(nn.Linear(width, n, bias=not is_llama) for n in widths)

    def forward(self, x):
        *inputs, out = self.projections
        q, k, v = (project(x).unflatten(-1, (-1, self.depth)).transpose(1, 2) for project in inputs)
        if self.is_llama:
            q, k = rotate(q), rotate(k)
            k, v = (a.repeat_interleave(q.shape[1] // a.shape[1], 1) for a in (k, v))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return out(y.transpose(1, 2).flatten(2))


def rotate(x):
    (length, depth), count = x.shape[-2:], functools.partial(torch.arange, device=x.device)
    angles = count(length)[:, None] * 1e4 ** (-count(0, depth, 2) / depth)
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Gated(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


class Bottleneck(nn.Module):
    def __init__(self, path, shortcut):
        super().__init__()
        self.path, self.shortcut = nn.Sequential(*path), nn.Sequential(*shortcut)

    def forward(self, x):
        return functional.relu(self.path(x) + self.shortcut(x))


def transformer(words, width, heads, depth):
    layers = [nn.Embedding(words, width)]
    for _ in range(depth):
        mlp = nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        layers.append(Residual(nn.LayerNorm(width), Attention(width, heads, heads, False)))
        layers.append(Residual(nn.LayerNorm(width), *mlp))
    return nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, words))


def llama(words, width, heads, kv_heads, hidden, depth):
    layers = [nn.Embedding(words, width)]
    for _ in range(depth):
        layers.append(Residual(nn.RMSNorm(width), Attention(width, heads, kv_heads, True)))
        layers.append(Residual(nn.RMSNorm(width), Gated(width, hidden)))
    return nn.Sequential(*layers, nn.RMSNorm(width), linear(width, words))


def lstm(words, width):
    layer = Recurrent(width, width, batch_first=True)
    layer.bias_hh_l0.requires_grad = False  # the others have one bias
    return nn.Sequential(nn.Embedding(words, width), layer, nn.Linear(width, words))


def conv_norm(before, width, size, stride=1, bias=False, relu=True):
    conv = nn.Conv2d(before, width, size, stride, size // 2, bias=bias)
    return [conv, nn.BatchNorm2d(width), nn.ReLU(inplace=True) if relu else nn.Identity()]


def classifier(layers, width, classes):
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))
    return model.to(memory_format=torch.channels_last)


def cnn(widths, classes):
    layers = []
    for before, width in zip((3, *widths), widths, strict=False):
        layers += conv_norm(before, width, 3, bias=True)
    return classifier(layers, widths[-1], classes)


def resnet50(classes):
    before, layers = 64, [*conv_norm(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            width, stride = 64 * 2**stage, 2 if stage and not block else 1
            path = conv_norm(before, width, 1) + conv_norm(width, width, 3, stride)
            path += conv_norm(width, 4 * width, 1, relu=False)
            shortcut = [] if block else conv_norm(before, 4 * width, 1, stride, relu=False)
            layers.append(Bottleneck(path, shortcut))
            before = 4 * width
    return classifier(layers, before, classes)


class Step:
    def __init__(self, row):
        self.model, self.bfloat16 = globals()[row.model](**row.sizes).to(DEVICE), row.bfloat16
        x, labels = (torch.tensor(array, device=DEVICE) for array in row.batch())
        self.x, self.labels = x.permute(0, 3, 1, 2) if x.ndim == 4 else x, labels.long().flatten()
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.parameters = sum(weight.numel() for weight in trained)
        self.opt = torch.optim.AdamW(trained, 1e-4, fused=True)

    def __call__(self):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.bfloat16):
            self.loss = functional.cross_entropy(self.model(self.x).flatten(0, -2), self.labels)
        self.loss.backward()
        self.opt.step()
        self.opt.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
