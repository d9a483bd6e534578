"""Layers made of `torch.nn`'s. Each keeps the batch as its first axis."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.fuzz.draws import VOCABULARY


def spatial(d, x, name):
    """An input with one to three spatial axes, their number, and the class for them."""
    rank = d.of(1, 2, 2, 3)
    return d.ranked(x, rank + 2), rank, getattr(nn, f"{name}{rank}d")


def convolution(d, x):
    x, rank, kind = spatial(d, x, "Conv")
    groups, same = d.of(1, d.divisor(x.shape[1])), d.flag(0.2)
    kernel, dilation = d.ints(rank, 1, 3), d.ints(rank, 1, d.of(1, 2))
    needed = [(k - 1) * s + 1 - n for k, s, n in zip(kernel, dilation, x.shape[2:], strict=True)]
    return d.module(
        kind,
        x.shape[1],
        groups * d.randint(1, 9 if groups == 1 else 2),
        kernel,
        stride=1 if same else d.ints(rank, 1, d.of(1, 3)),
        padding="same" if same else [max((n + 1) // 2, d.randint(0, 2)) for n in needed],
        dilation=dilation,
        groups=groups,
        bias=d.flag(),
        padding_mode=d.of("zeros", "zeros", "zeros", "replicate"),
    )(x)


def transposed_convolution(d, x):
    x, rank, kind = spatial(d, x, "ConvTranspose")
    groups, kernel = d.divisor(x.shape[1]), d.ints(rank, 1, 3)
    stride, dilation = d.ints(rank, 1, 2), d.ints(rank, 1, 2)
    padding = [d.randint(0, k // 2) for k in kernel]
    extra = [d.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    sizes = x.shape[1], groups * d.randint(1, 3)
    return d.module(kind, *sizes, kernel, stride, padding, extra, groups, d.flag(), dilation)(x)


def windows(d, x):
    kernel = [d.randint(1, min(n, 3)) for n in x.shape[2:]]
    return kernel, d.ints(len(kernel), 1, 3), [d.randint(0, k // 2) for k in kernel]


def max_pool(d, x):
    x, _, kind = spatial(d, x, "MaxPool")
    return d.module(kind, *windows(d, x), d.of(1, 1, 2), ceil_mode=d.flag())(x)


def average_pool(d, x):
    x, _, kind = spatial(d, x, "AvgPool")
    return d.module(kind, *windows(d, x), d.flag(), d.flag())(x)


def adaptive_pool(d, x):
    x, rank, kind = spatial(d, x, d.of("AdaptiveAvgPool", "AdaptiveMaxPool"))
    return d.module(kind, d.ints(rank, 1, 4))(x)


def resized(d, x):
    mode, rank = d.of(
        *[(mode, d.randint(1, 3)) for mode in ("nearest", "nearest-exact", "area")],
        *[("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)],
    )
    corners = d.flag() if mode.endswith(("linear", "cubic")) else None
    size = d.of({"size": d.ints(rank, 1, 6)}, {"scale_factor": d.of(1.0, 1.5, 2.0)})
    return F.interpolate(d.ranked(x, rank + 2), mode=mode, align_corners=corners, **size)


def sampled(d, x):
    grid = d.weight(2, 3, 2).expand(len(x), -1, -1, -1) * 1.5
    modes = d.of("bilinear", "nearest", "bicubic"), d.of("zeros", "border", "reflection")
    return F.grid_sample(d.ranked(x, 4), grid, *modes, align_corners=d.flag())


def patches(d, x):
    x = d.ranked(x, 4)
    kernel, stride, padding = windows(d, x)
    columns = F.unfold(x, kernel, 1, padding, stride)
    return F.fold(columns.sin(), x.shape[2:], kernel, 1, padding, stride) if d.flag() else columns


def epsilon(d):
    return d.of(1e-5, 1e-2, 0.1)


def batch_norm(d, x):
    x, _, kind = spatial(d, x, "BatchNorm") if d.flag(0.7) else (x.flatten(1), 0, nn.BatchNorm1d)
    return d.module(kind, x.shape[1], epsilon(d), d.of(0.1, 0.5), d.flag(0.8), d.flag(0.8))(x)


def instance_norm(d, x):
    x, _, kind = spatial(d, x, "InstanceNorm")
    return d.module(kind, x.shape[1], epsilon(d), 0.2, d.flag(), d.flag())(x)


def layer_norm(d, x):
    shape = x.shape[d.randrange(1, x.ndim) :]
    if d.flag(0.3):
        return d.module(nn.RMSNorm, shape, epsilon(d), d.flag(0.8))(x)
    return d.module(nn.LayerNorm, shape, epsilon(d), d.flag(0.8), d.flag(0.8))(x)


def group_norm(d, x):
    return d.module(nn.GroupNorm, d.divisor(x.shape[1]), x.shape[1], epsilon(d), d.flag(0.8))(x)


def attention(d, x):
    query = d.ranked(x, d.of(3, 4, 4))
    *lead, length, width = query.shape
    keys = d.of(length, d.size())
    key = d.weight(keys, length) @ query.cos() / length if d.flag(0.8) else d.weight(keys, width)
    value = key.sin() @ d.weight(width, d.of(width, d.size()))
    shape = d.of((length, keys), (1, keys), (*lead[1:], length, keys), (length, 1))
    mask = d.of(None, None, d.weight(*shape), d.buffer(*shape), d.buffer(*shape) > -0.7)
    causal, scale = mask is None and d.flag(), d.of(None, 0.7)
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale)


def multihead_attention(d, x):
    x = d.ranked(x, 3)[..., :9]
    settings = {"bias": d.flag(), "add_bias_kv": d.flag(0.2), "add_zero_attn": d.flag(0.2)}
    width = x.shape[2]
    layer = d.module(nn.MultiheadAttention, width, d.divisor(width), batch_first=True, **settings)
    memory, is_padding = d.of(x, x.cos()), torch.arange(x.shape[1]) > d.tokens[:, :1]
    y, weights = layer(x, memory, memory, d.of(None, is_padding), need_weights=d.flag())
    return y if weights is None else y + weights[..., :1]


def transformer(d, x):
    x = d.ranked(x, 3)[..., :9]
    sizes, activation = (x.shape[2], d.divisor(x.shape[2]), d.size()), d.of("relu", "gelu")
    return d.module(nn.TransformerEncoderLayer, *sizes, 0, activation, 0.01, True, d.flag())(x)


def recurrent(d, x):
    x, hidden = d.ranked(x, 3)[:, :5], d.size()
    kind, settings = d.of(
        *[(nn.LSTM, {}), (nn.GRU, {})] * 2,
        (nn.LSTM, {"proj_size": hidden // 2}),
        (nn.RNN, {"nonlinearity": d.of("tanh", "relu")}),
    )
    layers, both = d.of(1, 1, 1, 2), d.flag(0.3)
    settings |= {"num_layers": layers, "bias": d.flag(0.8), "bidirectional": both}
    widths = (settings.get("proj_size") or hidden, hidden)[: 1 + (kind is nn.LSTM)]
    first = [d.weight(layers * (1 + both), 1, n).repeat(1, len(x), 1) for n in widths]
    layer = d.module(kind, x.shape[2], hidden, batch_first=True, **settings)
    y, last = layer(x, d.of(None, tuple(first) if kind is nn.LSTM else first[0]))
    last = (d.choice(last) if kind is nn.LSTM else last).transpose(0, 1)
    return d.of(y, y[:, -1], last, torch.cat([y.flatten(1), last.flatten(1)], 1))


def cell(d, x):
    x, kind, state = d.ranked(x, 3), d.of(nn.LSTMCell, nn.GRUCell, nn.RNNCell), None
    layer = d.module(kind, x.shape[2], d.size(), d.flag())
    for row in x.unbind(1)[:2]:
        state = layer(row, state)
    return sum(state) if kind is nn.LSTMCell else state


def embedding(d, x):
    settings = {"padding_idx": d.of(None, 0, -1), "scale_grad_by_freq": d.flag(0.2)}
    table = d.module(nn.Embedding, VOCABULARY, x.shape[-1], **settings)
    y = d.ranked(x.flatten(1, -2) if x.ndim > 2 else x[:, None], 3)[:, :1] + table(d.tokens)
    return y @ table.weight.T * 0.3 if d.flag(0.3) else y


def embedding_bag(d, x):
    x, mode = x.flatten(1), d.of("sum", "mean", "max")
    bag = d.module(nn.EmbeddingBag, VOCABULARY, x.shape[1], mode=mode, padding_idx=d.of(None, 1))
    weights = x[:, :1].cos() * d.weight(d.tokens.shape[1]) if mode == "sum" and d.flag() else None
    return x + bag(d.tokens, per_sample_weights=weights)


def reparametrized(d, x):
    wrap = d.of(nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm)
    return d.module(lambda *sizes: wrap(nn.Linear(*sizes)), x.shape[-1], d.size())(x)


MODULE_LAYERS = {
    f.__name__: f
    for f in (
        *(convolution, transposed_convolution, max_pool, average_pool, adaptive_pool, resized),
        *(sampled, patches, batch_norm, instance_norm, layer_norm, group_norm, attention),
        *(multihead_attention, transformer, recurrent, cell, embedding, embedding_bag),
        reparametrized,
    )
} | {
    "linear": lambda d, x: d.module(nn.Linear, x.shape[-1], d.size(), d.flag(0.7))(x),
    "bilinear": lambda d, x: d.module(nn.Bilinear, *[x.shape[-1]] * 2, 3, d.flag())(x, x.cos()),
    "prelu": lambda d, x: d.module(nn.PReLU, d.of(1, x.shape[1]))(x),
    "response_norm": lambda d, x: F.local_response_norm(d.ranked(x, 4), d.randint(1, 3), 0.5),
    "pixel_shuffle": lambda d, x: F.pixel_shuffle(d.ranked(x, 4).repeat(1, 4, 1, 1), 2),
}
