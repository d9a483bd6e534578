"""Eager modules under `trainingModel` and `inferenceModel`."""

import copy
import queue

import numpy as np
import pytest

import tilegrad
from runtime.eager.eager_judge import Model, check_against_pytorch, check_compiled, same
from tilegrad import eager
from tilegrad.eager import nn


def function_of(T, forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (T.autograd.Function,), methods).apply


def reversed_gradient(T, x, w):
    return function_of(T, lambda ctx, x: x, lambda ctx, g: -2 * g)(x * w) + x


def saved_tensors_and_several_outputs(T, x, w):
    def forward(ctx, a, scale, b):
        ctx.save_for_backward(y := (a * b).exp(), a)
        ctx.mark_non_differentiable(rounded := a.round())
        return rounded, a * scale, y

    def backward(ctx, rounded, unused, g):
        y, a = ctx.saved_tensors
        return (g * y).clamp(-1, 1) + unused + rounded, None, g * a

    rounded, _, y = function_of(T, forward, backward)(x, 3, w[:1])
    return y * rounded


def dirty_input(T, x, w):
    def forward(ctx, a):
        ctx.mark_dirty(a.mul_(2))
        return a

    hidden = x * w
    function_of(T, forward, lambda ctx, g: g * 7)(hidden[1:])
    return hidden


def tensor_hooks(T, x, w):
    hidden = x * w
    copied = hidden.clone()
    copied.register_hook(lambda g: g * 3)
    hidden.register_hook(lambda g: g.clamp(min=0))
    hidden.register_hook(lambda g: g * 100).remove()
    hidden.mul_(2)
    return hidden.sin() + copied


def detached(T, x, w):
    hidden = x * w
    early = hidden + 1
    with T.no_grad():
        scale = x.sum()
        hidden += 1
    hidden.detach()[0] = 5
    hidden.data.mul_(2)
    return early * scale + hidden * x.detach() + (w * 2).detach_() * w


def gradient_penalty(T, x, w):
    def forward(ctx, a):
        ctx.save_for_backward(y := a.tanh())
        return y

    tanh = function_of(T, forward, lambda ctx, g: g * (1 - ctx.saved_tensors[0] ** 2))
    point = x.detach().requires_grad_()
    (slope,) = T.autograd.grad(tanh(tanh(point * w)).sum(), point, create_graph=True)
    (constant,) = T.autograd.grad((w**3).sum(), w)
    return slope * slope + constant * x


def module_hooks(T, x, w):
    layer = T.nn.Tanh()
    layer.register_forward_pre_hook(lambda m, args: args[0] * 2)
    layer.register_full_backward_pre_hook(lambda m, out: (out[0] + 1,))
    layer.register_full_backward_hook(lambda m, into, out: (into[0] * out[0],))
    return layer(x * w)


def write_below_a_detached_expansion(T, x, w):
    hidden = x * w
    cut = hidden.expand(2, 3).detach()
    with T.no_grad():
        cut[0, 1:].mul_(3)
    other = (x * 2).detach()
    other[1:][:1] += w[0]
    return hidden * hidden + cut * w + other


def index_from_the_data(T, x, w):
    y = x * 1
    y[w.argmax()] += w[x.argmin()]
    y[y < 0] = 0.5
    table = x.outer(w).repeat(2, 1, 1)
    table[1, x.argmin()].mul_(y)
    return y, table[w.argmin() - 3, :, [1, 0]], table


@pytest.mark.parametrize(
    "function",
    [
        reversed_gradient,
        saved_tensors_and_several_outputs,
        dirty_input,
        tensor_hooks,
        detached,
        gradient_penalty,
        module_hooks,
        write_below_a_detached_expansion,
        index_from_the_data,
    ],
)
def test_what_users_add_to_autograd_survives_compilation(function):
    arrays = [np.array([0.7, -1.2, 2.0]), np.array([0.3, 0.9, -0.4])]
    check_against_pytorch(function, arrays)
    check_compiled(function, arrays)


def regression():
    body = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1))
    return Model(lambda m, x, y: (m.body(x), m.loss(m.body(x), y)), body=body, loss=nn.MSELoss())


def test_host_edits_hooks_modes_and_new_shapes_reach_the_next_call():
    model = regression().double()
    reference = copy.deepcopy(model)
    step, optimizer = tilegrad.trainingModel(model), eager.optim.SGD(reference.parameters(), 0.01)
    for size, edit in [
        (4, lambda m: None),
        (3, lambda m: m.body[0].weight.register_hook(lambda g: g * 5)),
        (3, lambda m: nn.init.constant_(m.body[3].weight, 0.5)),
        (3, lambda m: setattr(m.body[0].bias, "data", eager.ones(3).double())),
        (3, lambda m: m.body[0].requires_grad_(False)),
        (3, lambda m: m.eval()),
        (3, lambda m: m.body.append(nn.Sigmoid())),
    ]:
        edit(model), edit(reference)
        x, y = eager.randn(size, 2).double(), eager.randn(size, 1).double()
        reference.zero_grad()
        (expected := reference(x, y))[1].backward()
        optimizer.step()
        same([step(x, y), model.state_dict()], [expected, reference.state_dict()])
    same(tilegrad.inferenceModel(model)(x, y), reference(x, y))


def test_a_step_spoils_older_graphs_and_its_loss_has_no_backward():
    model, x, y = regression(), eager.randn(4, 2), eager.randn(4, 1)
    _, old = model(x, y)
    _, loss = tilegrad.trainingModel(model)(x, y)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        old.backward()
    with pytest.raises(tilegrad.Error, match="already runs the backward pass"):
        loss.backward()


def test_writes_to_arguments_buffers_and_captured_tensors_last():
    outside = eager.zeros(1)

    def forward(m, x):
        fresh = eager.tensor([1.0])
        outside.add_(fresh.add_(1))
        m.total = m.total + x.mul_(2).sum()
        return fresh

    model, x = Model(forward), eager.ones(2)
    model.register_buffer("total", eager.zeros(()))
    run = tilegrad.inferenceModel(model)
    assert [run(x).item() for _ in range(2)] == [2, 2]
    assert (x.tolist(), model.total.item(), outside.item()) == ([4, 4], 12, 4)


def test_dropout_differs_by_step_and_follows_the_seed():
    def masks(seed):
        eager.manual_seed(seed)
        run = tilegrad.inferenceModel(nn.Dropout())
        return [run(eager.ones(64)).tolist() for _ in range(2)]

    first, second = masks(1)
    assert set(first) == {0, 2} and first != second and masks(1) == [first, second] != masks(2)


def test_verify_compares_a_step_with_eager():
    model = regression()
    model.body.insert(1, nn.Dropout())
    model.body[0].register_forward_hook(lambda m, args, y: y + eager.randn_like(y))
    x, y = eager.randn(4, 2), eager.randn(4, 1)
    tilegrad.verify(model, x, y, optimizer=eager.optim.SGD(model.parameters(), lr=0.1))
    model.body.append(Model(lambda m, x: x + tilegrad.isRunningOnIpu()))
    with pytest.raises(tilegrad.MismatchError, match=r"body\.5"):
        tilegrad.verify(model, x, y)


def test_the_models_own_checks_hold_at_every_step():
    def forward(m, x):
        if (x < 0).any():
            raise ValueError("negative")
        return x.sqrt()

    run = tilegrad.inferenceModel(Model(forward))
    assert run(eager.tensor([4.0])).item() == 2
    with pytest.raises(tilegrad.Error, match="check failed"):
        run(eager.tensor([-4.0]))


def test_threads():
    before = eager.get_num_threads()
    eager.set_num_threads(1)
    try:
        assert tilegrad.frontends.frontend_of(nn.ReLU()).threads() == 1
    finally:
        eager.set_num_threads(before)


OUTSIDE = eager.ones(2, requires_grad=True) * 2


@pytest.mark.parametrize(
    ("message", "body"),
    [
        ("cannot be called explicitly", lambda w: w.sum().backward()),
        ("outside `forward`", lambda w: w * OUTSIDE),
        ("cannot be compiled", lambda w: (w * 2).grad_fn.register_hook(print)),
        ("cannot be compiled", lambda w: eager.rand(1, generator=eager.Generator())),
    ],
)
def test_what_cannot_be_compiled_is_refused_at_its_line(message, body):
    model = Model(lambda m: body(m.w).sum(), w=eager.ones(2))
    weight = model.w
    with pytest.raises(tilegrad.Error, match=message) as caught:
        tilegrad.trainingModel(model)()
    assert "lambda w:" in caught.value.location
    assert model.w is weight and (weight * 2).tolist() == [2, 2]


def test_a_tensor_that_outlives_its_trace_is_refused():
    hidden = queue.SimpleQueue()  # which is written in C
    tilegrad.inferenceModel(Model(lambda m, x: hidden.put(x * 2) or x))(eager.ones(1))
    for use in ((kept := hidden.get()).item, kept.exp, lambda: kept[0], kept.zero_):
        with pytest.raises(tilegrad.Error, match="earlier trace"):
            use()
