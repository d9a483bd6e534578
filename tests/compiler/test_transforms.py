"""`torch.func`, forward mode, and custom functions that write to their inputs."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

from judges import Model, check_training


class Odd(torch.autograd.Function):
    """No derivative of it is that of its forward."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)
        ctx.save_for_forward(*inputs, output)

    @staticmethod
    def backward(ctx, g):
        x, y = ctx.saved_tensors
        return g * x.cos() * (2 + y)

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0].sin()


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.mark_dirty(x)
        return x.mul_(0.5).add_(factor)

    @staticmethod
    def backward(ctx, g):
        return g * -3, g.sum() * 2


odd, halve = Odd.apply, Halve.apply  # bound before any trace


def custom(m, v):
    return odd(m.fc(v))


def stopped(m, v):
    with torch.no_grad():
        factor = m.fc(v)
    return (h := m.fc(v)).sin() * h.detach() * factor * m.fc.bias.detach()


def hooked(m, v):
    m.fc.bias.register_hook(lambda g: g * 0 + 1)
    if (h := m.fc(v)).requires_grad:
        h.register_hook(lambda g: g * 3)
    return h.sin()


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def by_autograd(f, x):
    return torch.autograd.grad(f(x := x.clone().requires_grad_()).sum(), x, create_graph=True)[0]


TRANSFORMS = {
    "grad": lambda f, x: func.grad(lambda v: f(v).sum())(x),
    "vjp": lambda f, x: func.vjp(f, x)[1](x.cos())[0],
    "jacrev": lambda f, x: func.jacrev(f)(x[0]),
    "vmap": lambda f, x: func.vmap(f)(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "vmap of grad": lambda f, x: func.vmap(func.grad(lambda v: f(v).sum()))(x),
    "hessian": lambda f, x: func.hessian(lambda v: f(v).sum())(x[0]),
    "dual": dual,
    "autograd": by_autograd,
}


@pytest.mark.parametrize("body", [custom, stopped, hooked])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, body):
    def forward(m, x):
        y = TRANSFORMS[name](lambda v: body(m, v), x)
        return y, y.sin().sum()

    check_training(Model(forward, fc=nn.Linear(3, 3)), torch.randn(2, 3), steps=1)


def test_learning_to_learn():
    def forward(m, x, labels):
        def loss(weights):
            return F.cross_entropy(odd(func.functional_call(m.net, weights, x)), labels)

        slopes = func.grad(loss)(weights := dict(m.net.named_parameters()))
        return loss({name: w - 0.1 * slopes[name] for name, w in weights.items()})

    net = nn.Sequential(
        *(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3, track_running_stats=False), nn.AvgPool2d(2, 1)),
        *(nn.ReplicationPad2d(1), nn.Upsample(5, mode="bilinear"), nn.LogSigmoid()),
        *(nn.AdaptiveMaxPool2d(3), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.LayerNorm(12)),
    )
    model = Model(forward, net=net)
    check_training(model, torch.randn(4, 2, 6, 6), torch.randint(2, (4,)), steps=1)


def test_tangents_pass_a_norm_whose_weights_have_none():
    def forward(m):
        return (
            func.jvp(lambda x: F.layer_norm(x, (3,), m.v * 1), (m.w,), (m.w.cos(),))[1].sin().sum()
        )

    check_training(Model(forward, w=torch.randn(2, 3), v=torch.randn(3)), steps=1)


def test_a_transform_meets_attention_and_a_tensor_from_outside():
    def forward(m):
        def attend(x):
            return F.scaled_dot_product_attention(x, keys, x * 2, is_causal=True).sin().sum()

        return func.grad(attend)(m.w.detach()), m.w.sum()

    keys = torch.randn(1, 2, 3, 4)
    check_training(Model(forward, w=torch.randn(1, 2, 3, 4)), steps=1)


@pytest.mark.parametrize(
    "part", [lambda h: h, lambda h: h[:, 1:], lambda h: h.t()[0], lambda h: h.view(-1)[::2]]
)
@pytest.mark.parametrize("learns", [True, False])
def test_a_function_writes_to_a_view(part, learns):
    def forward(m, x):
        h = m.w * x if learns else x * 1
        row = h[0]
        written = halve(part(h), m.w[0, 0])
        return h, (h * row).sin().sum() + written.square().sum()

    check_training(Model(forward, w=torch.randn(2, 3)), torch.randn(2, 3), steps=2)
