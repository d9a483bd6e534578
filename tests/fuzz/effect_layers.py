"""Layers that write to tensors, keep state, steer gradients or loop."""

import torch

import tilegrad


def some_slice(d, x):
    axis = d.axis(x) % x.ndim
    start = d.randrange(x.shape[axis])
    stop = d.of(None, d.randint(start + 1, x.shape[axis] + 1))
    return (*[slice(None)] * axis, slice(start - x.shape[axis] * d.flag(), stop, d.of(1, 1, 2, 3)))


def some_view(d, x):
    for _ in range(d.randint(1, 3)):
        x = d.of(
            lambda x: x[some_slice(d, x)],
            lambda x: x.transpose(d.axis(x), d.axis(x)),
            lambda x: x.unsqueeze(d.randint(1, x.ndim)),
            lambda x: x.select(d.axis(x), d.of(0, -1)) if x.ndim > 2 else x,
            lambda x: x.diagonal(0, 1, 2) if x.ndim > 2 else x.view_as(x),
            lambda x: x.unflatten(-1, (d.divisor(x.shape[-1]), -1)),
            lambda x: x.narrow(d.axis(x), 0, 1),
        )(x)
    return x


def written(d, x):
    """Writes through views, and reads through a view that was taken before."""
    base = x * 1.5
    before = some_view(d, base)
    for _ in range(d.randint(1, 3)):
        view = some_view(d, base) if d.flag(0.8) else base
        other = d.buffer(*d.broadcast_shape(view)) if d.flag() else d.weight(view.shape[-1])
        d.of(
            *(lambda v, w: v.add_(w, alpha=2), lambda v, w: v.mul_(w), lambda v, w: v.copy_(w)),
            *(lambda v, w: v.zero_(), lambda v, w: v.clamp_(-0.4, 0.7), lambda v, w: v.neg_()),
            *(lambda v, w: v.masked_fill_(w > 0, 0.3), lambda v, w: v.detach().mul_(0.5)),
            *(lambda v, w: v.data.add_(w.data), lambda v, w: v.fill_(w.sum())),
            torch.no_grad()(lambda v, w: v.sub_(w)),
        )(view, other)
    return torch.cat([base.flatten(1), before.flatten(1)], 1) if d.flag() else base


def assigned(d, x):
    y = x.clone() if d.flag() else torch.zeros_like(x)
    key, index = some_slice(d, x), d.indices(x.shape[1], 3)
    match d.randrange(4):
        case 0:
            y[key] = x[key].sin()
        case 1:
            y[key] += d.other(x[key])
        case 2:
            y[x > d.other(x)] = 0.25
        case 3:
            y.index_put_((torch.arange(len(x))[:, None], index), x[:, index].cos(), accumulate=True)
    return y + x * 0.5


def running_mean(d, x):
    mean, count, reads_first = d.buffer(*x.shape[1:]), d.indices(3), d.flag()
    y = x - mean if reads_first else x
    with torch.no_grad():
        count += 1
        mean[..., :: d.of(1, 2)].mul_(0.8)
        mean.lerp_(x.mean(0), 0.3)
    return y + mean / count


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x, w):
        context.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(context, g):
        x, w = context.saved_tensors
        return -g * w, (g * x.tanh()).sum_to_size(w.shape)


def hooked(d, x):
    if (y := x.sin()).requires_grad:
        y.register_hook(lambda g: g * 0.5 + g.mean())
    return y


def reassigned(d, x):
    """Two buffers trade places, and one takes the elements of a weight that is then updated."""
    holder, weight = d.module(Pair, x.shape[-1]), d.weight(x.shape[-1])
    y = x * holder.first + holder.second * weight
    new = d.of(holder.first, weight.detach().clone(), x.detach().flatten(0, -2)[0].clone())
    holder.first, holder.second = holder.second, new
    return y


class Pair(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("first", torch.randn(size))
        self.register_buffer("second", torch.randn(size))


def constrained(d, x):
    weight = d.weight(*d.broadcast_shape(x))
    with torch.no_grad():
        weight.clamp_(-0.5, 0.5)
    return x * weight


def looped(d, x):
    weight = d.weight(*d.broadcast_shape(x))
    results = tilegrad.for_loop(
        d.randint(1, 3), lambda a, b: ((a * weight + b).tanh(), a), [x, x.cos()]
    )
    return d.choice(results)


def branched(d, x):
    """The weight of a way that is not taken gets no update."""
    first, second = d.weight(x.shape[-1]), d.weight(x.shape[-1])
    ways = (lambda x: (x * first).sin(), [x], lambda x: x + second, [x])
    return tilegrad.cond(d.tokens[0, 0] > 1, *ways)[0]


EFFECT_LAYERS = {
    f.__name__: f
    for f in (
        *(some_view, written, assigned, running_mean, hooked, reassigned, constrained, looped),
        branched,
    )
} | {
    "detach": lambda d, x: x * d.of(x.detach(), x.data, torch.no_grad()(torch.cos)(x)),
    "straight_through": lambda d, x: x + (x.round() - x).detach(),
    "custom_gradient": lambda d, x: Reversed.apply(x, d.weight(*d.broadcast_shape(x))),
}
