"""Layers made of tensor operators. Each keeps the batch as its first axis."""

import torch
import torch.nn.functional as F

SMOOTH = """sin cos tanh sigmoid atan asinh erf erfc neg square sinc"""
KINKED = """abs relu sign floor ceil round trunc frac"""
OF_BOUNDED = """exp expm1 exp2 sinh cosh tan asin acos atanh erfinv log1p"""
OF_POSITIVE = """log log2 log10 sqrt rsqrt reciprocal lgamma digamma"""
ACTIVATIONS = """relu relu6 elu selu celu gelu silu mish softplus softsign hardtanh hardswish
    hardsigmoid leaky_relu logsigmoid tanhshrink softshrink hardshrink"""
BINARY = """add sub mul maximum minimum fmax fmin logaddexp copysign"""
OF_POSITIVE_SECOND = """div atan2 hypot remainder fmod xlogy"""
COMPARISONS = """lt le gt ge eq ne"""


def named(d, names, library=torch):
    return getattr(library, d.choice(names.split()))


def positive(x):
    return x * x + 0.5


def with_features(y):
    return y if y.ndim > 1 else y.unsqueeze(1)


def chain(d, x):
    """Long enough to be fused, with results that are read twice."""
    values = [x]
    for _ in range(d.randint(3, 9)):
        a, b = values[-1], d.choice([*values, d.other(x), d.uniform(-1, 1)])
        choices = (
            *(lambda a, b: a + b, lambda a, b: b - a, lambda a, b: a.tanh() * b),
            *(lambda a, b: b / positive(a).sqrt(), lambda a, b: torch.where(a < b, -a, b)),
            *(lambda a, b: a.relu() + b, lambda a, b: a.sigmoid(), lambda a, b: F.gelu(a)),
            lambda a, b: ((a > 0) & ~(a > b) | (a < -1)) * a,
        )
        values.append(d.choice(choices)(a, b))
    return values[-1]


def reduction(d, x):
    reduce = named(d, "sum mean amax amin logsumexp nansum")
    return with_features(reduce(x, d.axes(x), keepdim=d.flag()))


def spread(d, x):
    axes, keep = d.axes(x), d.flag()
    if d.flag():
        return with_features(sum(torch.var_mean(x, axes, correction=0, keepdim=keep)))
    return with_features(named(d, "var std")(x, axes, correction=d.of(0, 1), keepdim=keep))


def extreme(d, x):
    return with_features(named(d, "max min median")(x, d.axis(x), keepdim=d.flag()).values)


def ordered(d, x):
    """PyTorch leaves the order of ties open, unless the sort is stable."""
    axis = d.axis(x)
    if d.flag():
        return x.sort(dim=axis, descending=d.flag(), stable=True).values
    x, k = x + d.buffer(*x.shape[1:]), d.randint(1, x.shape[axis])
    return x.topk(k, axis, d.flag()).values if d.flag() else x.kthvalue(k, axis, True).values


def pieces(d, x):
    axis = d.axis(x)
    parts = list(d.of(x.split, x.chunk, x.tensor_split)(d.randint(1, 3), axis))
    d.shuffle(parts)
    return torch.cat([part * (i + 1) for i, part in enumerate(parts[: d.randint(1, 4)])], axis)


def padded(d, x):
    mode, rank = d.of("constant", "reflect", "replicate", "circular"), d.randint(1, 3)
    x = d.ranked(x, rank + 2)
    if mode == "constant":
        return F.pad(x, d.ints(2 * rank, -1, 2), value=d.of(0, 0.5))
    return F.pad(x, [d.randint(0, min(n - 1, 2)) for n in x.shape[:1:-1] for _ in "lr"], mode)


def advanced_index(d, x):
    x = d.ranked(x, 4)
    a, b, c = (d.indices(n, *d.of((3,), (2, 1), (1,))) - n * d.flag() for n in x.shape[1:])
    every, rows = slice(None), torch.arange(len(x))
    key = d.of((every, a), (every, a, b), (..., b, c), (every, None, a, b, c), (..., 0, c))
    return x[key] if d.flag(0.8) else x[rows, :, d.tokens[:, 0] % x.shape[2]]


def gathered(d, x):
    axis = d.randrange(1, x.ndim)
    shape = [d.randint(1, n + 2 * (i == axis)) for i, n in enumerate(x.shape[1:], 1)]
    return x.gather(axis, d.positions(x.shape[axis], *shape))


def scattered(d, x):
    axis, source = d.randrange(1, x.ndim), (x * d.other(x)).sin()
    index = d.positions(x.shape[axis], *x.shape[1:])
    how = d.of("add", "value", "sum", "mean", "amax", "amin", "prod")
    if how in ("add", "value"):
        return x.scatter_add(axis, index, source) if how == "add" else x.scatter(axis, index, 0.5)
    return x.scatter_reduce(axis, index, source, how, include_self=d.flag())


def by_index(d, x):
    axis = d.axis(x)
    index = d.indices(x.shape[axis], d.randint(1, 4))
    chosen = x.index_select(axis, index).cos()
    return d.of(chosen, x.index_add(axis, index, chosen, alpha=0.5), x.index_fill(axis, index, 2))


def product(d, x):
    n, k = x.shape[-1], d.size()
    lead = [size if d.flag() else 1 for size in x.shape[1:-2]]
    return (
        d.of(
            lambda: x @ d.weight(*lead, n, k),
            lambda: x @ d.weight(*lead, k, n).mT,
            lambda: with_features(x @ d.weight(n)),
            lambda: d.weight(k, x.shape[-2]) @ x if x.ndim > 2 else x,
            lambda: (y := d.ranked(x, 3)).tanh() @ y.mT,
            lambda: torch.addmm(
                d.weight(k), x.flatten(1)[:, :n], d.weight(n, k), beta=0.5, alpha=2
            ),
            lambda: torch.baddbmm(d.weight(1), (y := d.ranked(x, 3)).mT, y.cos(), alpha=0.5),
        )()
        / n**0.5
    )


def einsum(d, x):
    x = d.ranked(x, 4)
    sizes = dict(zip("ijkl", (*x.shape[1:], d.size()), strict=True))
    second = "".join(d.sample("ijkl", d.randint(1, 3)))
    letters = sorted({*"ijk", *second})
    result = "".join(d.sample(letters, d.randint(1, 3)))
    return torch.einsum(f"bijk,{second}->b{result}", x, d.weight(*map(sizes.get, second))) * 0.5


def linear_system(d, x):
    x = d.ranked(x, 3)[:, :4].tanh()
    square = x @ x.mT / x.shape[2] + torch.eye(x.shape[1], dtype=x.dtype)
    return d.of(
        lambda: torch.linalg.solve(square, x),
        lambda: torch.linalg.cholesky(square),
        lambda: torch.linalg.inv(square),
        lambda: torch.logdet(square)[:, None] + x[:, 0],
    )()


TENSOR_LAYERS = {
    f.__name__: f
    for f in (
        *(chain, reduction, spread, extreme, ordered, pieces, padded, advanced_index, gathered),
        *(scattered, by_index, product, einsum, linear_system),
    )
} | {
    "smooth": lambda d, x: named(d, SMOOTH)(x),
    "kinked": lambda d, x: named(d, KINKED)(x * 2) + x * d.of(0, 0.5),
    "of_bounded": lambda d, x: named(d, OF_BOUNDED)(x.tanh() * 0.8),
    "of_positive": lambda d, x: named(d, OF_POSITIVE)(positive(x)),
    "activation": lambda d, x: named(d, ACTIVATIONS, F)(x * d.of(1, 4)),
    "relu": lambda d, x: F.relu(x + d.other(x), inplace=d.flag()),
    "gelu": lambda d, x: F.gelu(x, approximate=d.of("none", "tanh")),
    "glu": lambda d, x: F.glu(torch.cat([x, x * d.other(x)], axis := d.axis(x)), axis),
    "binary": lambda d, x: named(d, BINARY)(*d.sample([x, d.other(x)], 2)),
    "quotient": lambda d, x: named(d, OF_POSITIVE_SECOND)(x, positive(d.other(x))),
    "power": lambda d, x: positive(x.tanh()) ** d.of(2, 3, 0.5, -1, -0.5, 0, 1, 1.7, d.other(x)),
    "scalars": lambda d, x: d.of(1 - x, x * 1 + 0, x / 1, x * 0, 2 ** x.tanh(), x**2, x - x, x / 3),
    "ternary": lambda d, x: named(d, "lerp addcmul addcdiv")(x, d.other(x), positive(d.other(x))),
    "clamp": lambda d, x: x.clamp(*d.of((0, None), (None, 0), (-0.5, 1), (d.other(x), d.other(x)))),
    "where": lambda d, x: torch.where(d.mask(x), *d.sample([x, d.of(0.5, d.other(x))], 2)),
    "masked_fill": lambda d, x: x.masked_fill(d.mask(x), d.of(0, -2)),
    "comparison": lambda d, x: x + named(d, COMPARISONS)(x, d.of(0, d.other(x))).to(x.dtype),
    "integers": lambda d, x: x + ((x * 3).long() // d.of(2, -3) % d.of(3, -2)).to(x.dtype),
    "softmax": lambda d, x: named(d, "softmax log_softmax softmin", F)(x, d.axis(x)),
    "normalize": lambda d, x: F.normalize(x, d.of(1, 2, 3), d.axis(x), eps=0.01),
    "norm": lambda d, x: x.norm(d.of(1, 2, 3, torch.inf), d.axis(x), keepdim=True),
    "prod": lambda d, x: x.tanh().prod(d.axis(x), keepdim=True),
    "over_batch": lambda d, x: x - named(d, "mean amax sum")(x, d.of(0, (0, -1), ()), True) * 0.3,
    "cumulative": lambda d, x: named(d, "cumsum cumprod logcumsumexp")(x.sin(), d.axis(x)),
    "running_extreme": lambda d, x: named(d, "cummax cummin")(x, d.axis(x)).values,
    "argmax": lambda d, x: x + named(d, "argmax argmin")(x, d.axis(x), keepdim=True) * 0.125,
    "one_hot": lambda d, x: (y := x.flatten(1)) * F.one_hot(y.argmax(1), y.shape[1]) + y,
    "reshape": lambda d, x: d.ranked(x.flatten(1), d.randint(2, 5)),
    "permute": lambda d, x: x.permute(0, *d.sample(range(1, x.ndim), x.ndim - 1)),
    "flip": lambda d, x: x.flip(d.axes(x)),
    "roll": lambda d, x: x.roll(d.randint(-4, 4), d.of(None, 0, d.axis(x))),
    "repeat": lambda d, x: x.repeat(1, *d.ints(x.ndim - 1, 1, 2)),
    "interleave": lambda d, x: x.repeat_interleave(d.randint(1, 3), d.axis(x)),
    "expand": lambda d, x: x.unsqueeze(1).expand(-1, d.randint(1, 3), *x.shape[1:]),
    "join": lambda d, x: named(d, "cat stack")([x, d.other(x).expand_as(x), x], d.axis(x)),
    "triangle": lambda d, x: named(d, "tril triu")(d.ranked(x, 3), d.randint(-1, 1)),
    "unfold": lambda d, x: x.unfold(a := d.axis(x), d.randint(1, x.shape[a]), d.randint(1, 3)),
    "difference": lambda d, x: x.diff(dim=d.axis(x), prepend=x.cos()),
    "distances": lambda d, x: torch.cdist(d.ranked(x, 3)[..., :2], d.weight(3, 2), d.of(1, 2)),
    "similarity": lambda d, x: F.cosine_similarity(x + 1, d.other(x), d.axis(x))[:, None],
}
