"""Shared memory, what a ported loop still does, lifetimes, other threads and signals."""

import copy
import gc
import signal
import threading
import weakref

import pytest
import torch
from safetensors.numpy import load_file
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import tilegrad
from judges import Model, batched
from tests.scripts.both_ways import as_eager, compare, net, scaled

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def autoencoder(tie):
    model = net(lambda m, x: F.mse_loss(m.up(m.fc(x).tanh()), x), up=nn.Linear(4, 4))
    model.up.weight.data = tie(model.fc.weight.data)
    return model


@pytest.mark.parametrize("tie", [torch.t, lambda w: w])
def test_two_trained_weights_in_one_memory_are_refused(tie):
    before = copy.deepcopy((model := autoencoder(tie)).state_dict())
    with pytest.raises(tilegrad.Error, match=r"(?s)shares memory with.*test_surroundings"):
        tilegrad.trainingModel(model)(X)
    assert_close(model.state_dict(), before)


def test_so_is_a_tie_that_comes_later():
    (step := tilegrad.trainingModel(model := autoencoder(torch.clone)))(X)
    model.up.weight.data = model.fc.weight.data
    with pytest.raises(tilegrad.Error, match="shares memory with"):
        step(X)


@as_eager()
def test_a_frozen_twin_follows_its_weight(wrap, x):
    (model := autoencoder(torch.t)).up.weight.requires_grad = False
    step = wrap(model)
    return [step(x).item() for _ in range(3)], model.state_dict()


@as_eager()
def test_weights_may_be_pieces_of_one_buffer(wrap, x):
    model, flat = autoencoder(torch.clone), torch.randn(4, 8) / 4
    model.fc.weight.data, model.up.weight.data = flat[:, ::2], flat[:, 1::2]
    wrap(model)(x)
    return flat


def test_arguments_that_overlap_are_refused_only_if_one_is_written():
    x = torch.ones(4)
    assert tilegrad.inferenceModel(Model(lambda m, a, b: a[1:] + b))(x, x[1:]).sum() == 6
    writer = tilegrad.inferenceModel(Model(lambda m, a, b: a.mul_(2).sum() + b.sum()))
    assert writer(x.clone(), x[1:]) == 11
    with pytest.raises(tilegrad.Error, match=r"args.0 shares memory with args.1"):
        writer(x, x[1:])
    counter = tilegrad.inferenceModel(model := Model(lambda m, a: m.n.add_(1) * a, {"n": x}))
    assert counter(x).sum() == 8
    with pytest.raises(tilegrad.Error, match=r"n shares memory with args.0"):
        counter(model.n[:])


@as_eager(compiles=2)
def test_one_tensor_is_given_twice(wrap, x):
    step = wrap(
        net(lambda m, a, b: m.fc(a.mul_(0.5) if a is b else a + b).square().mean() + b.sum())
    )
    return step(x, x).item(), step(x, x.clone()).item(), step(x, x).item(), x


def test_an_export_keeps_its_examples_apart(tmp_path):
    import onnxruntime

    tilegrad.inferenceModel(Model(lambda m, a, b: a - b)).exportOnnx(tmp_path / "m.onnx", X, X)
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"args.0": X.numpy() * 3, "args.1": X.numpy()}
    )
    assert_close(torch.from_numpy(y), X * 2)


@as_eager()
def test_an_arguments_layout_decides_what_contiguous_copies(wrap, x):
    step = wrap(net(lambda m, x: m.fc(x.contiguous().relu_() + x).square().mean()))
    return step(x.clone()).item(), step(y := x.t().contiguous().t()).item(), y


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_moments_have_their_weights_layout(kind):
    def script(wrap, _):
        model = net(lambda m, x: m.conv(x).square().mean(), conv=nn.Conv2d(3, 4, 3))
        model.to(memory_format=torch.channels_last)
        momentum = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        optimizer, x = (
            kind(model.conv.parameters(), 0.01, fused=True, **momentum),
            torch.randn(2, 3, 6, 6),
        )
        wrap(model, optimizer=optimizer)(x)
        model(x).backward(), optimizer.step()
        return model.state_dict(), [y.stride() for y in optimizer.state[model.conv.weight].values()]

    compare(script)


@pytest.mark.parametrize("through", [lambda x, encoder: x, lambda x, encoder: encoder(x.detach())])
def test_the_optimizer_cannot_train_what_is_outside_the_model(through):
    model, encoder, x = scaled(lambda m: 1), nn.Linear(4, 4), X.clone().requires_grad_()
    optimizer = torch.optim.SGD([*model.parameters(), *encoder.parameters(), x], 0.1)
    step = tilegrad.trainingModel(model, optimizer=optimizer)
    step(nn.Linear(4, 4)(X)), step(X.clone().requires_grad_())
    with pytest.raises(tilegrad.Error, match=r"(?s)trains the argument x.*test_surroundings"):
        step(through(x, encoder))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_does_not_train(mode):
    (step := tilegrad.trainingModel(model := scaled(lambda m: 1)))(X)
    before = copy.deepcopy(model.state_dict())
    with mode(), pytest.raises(tilegrad.Error, match=r"(?s)inferenceModel.*test_surroundings"):
        step(X)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_backward_says_that_clipping_would_do_nothing():
    with pytest.raises(tilegrad.Error, match="Clipping gradients after the call would do nothing"):
        tilegrad.trainingModel(scaled(lambda m: 1))(X).backward()


@as_eager()
def test_a_state_from_an_eager_call_may_be_detached_inside(wrap, x):
    model = scaled(lambda m: m.state.detach().sum())
    model.state = model.fc(x)[0]
    return wrap(model)(x)


@as_eager()
def test_a_model_is_wrapped_again(wrap, x):
    model = scaled(lambda m: 1)
    steps = [wrap(model, optimizer=torch.optim.Adam(model.parameters(), lr)) for lr in (0.1, 0.01)]
    return [step(x).item() for step in steps * 2]


def test_chained_calls_keep_the_executor():
    step = tilegrad.trainingModel(model := scaled(lambda m: 1))
    assert step.to("cpu").double().float().train().eval() is step and not model.training


@pytest.mark.parametrize("options", [batched(), batched(2, 2), batched().useIpuModel(True)])
def test_a_dropped_executor_frees_its_model_without_the_collector(options):
    model = net(lambda m, batch: setattr(m, "last", y := m.fc(batch["x"])) or y.sum())
    gc.disable()
    try:
        step = tilegrad.trainingModel(model, options, torch.optim.Adam(model.parameters()))
        step({"x": X}), step({"x": X})
        alive = weakref.ref(model), weakref.ref(model.fc.weight)
        del step, model
        assert [x() for x in alive] == [None, None]
    finally:
        gc.enable()


def test_another_thread_reads_the_model_during_a_trace():
    seen = []

    def read():
        seen.extend((model.fc(X).detach(), copy.deepcopy(model.state_dict()), repr(model)))

    def in_the_trace(*_):
        (thread := threading.Thread(target=read)).start()
        thread.join()

    model = scaled(lambda m: m.pause() or 1)
    model.pause = in_the_trace
    expected = model.fc(X).detach(), copy.deepcopy(model.state_dict())
    loss = tilegrad.trainingModel(model)(X)
    assert_close(loss.detach(), expected[0].square().mean())
    assert_close(seen[:2], list(expected))


@pytest.fixture
def on_signal():
    old = signal.getsignal(signal.SIGVTALRM)
    yield lambda handler: signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, old)


def test_a_handler_saves_whole_updates_in_a_first_call(on_signal, tmp_path):
    """Each update adds one to each weight."""
    model = Model(
        lambda m, x: -((m.a + m.b) * x).sum(), a=torch.zeros(99, 99), b=torch.zeros(99, 99).t()
    )
    optimizer, x = torch.optim.Adam(model.parameters(), 1, (0.0, 0.0), 0), torch.ones(100_000)
    (step := tilegrad.trainingModel(model, batched(len(x)), optimizer)).compile(x)

    def save_and_stop(*_):
        step.saveCheckpoint(tmp_path / "state")
        raise SystemExit

    on_signal(save_and_stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    with pytest.raises(SystemExit):
        step(x)
    state = load_file(tmp_path / "state")
    assert 0 < (count := state["optimizer.a.step"]) < len(x) and not model.b.is_contiguous()
    assert (state["a"] == count).all() and (state["b"] == count).all()
    assert (state["optimizer.b.exp_avg"] == -1).all()


def test_a_handler_waits_for_the_end_of_a_trace(on_signal):
    seen, model = [], scaled(lambda m: signal.raise_signal(signal.SIGVTALRM) or 1)
    on_signal(lambda *_: seen.append(model.fc.bias.sum().item()))
    expected = model.fc.bias.sum().item()
    tilegrad.trainingModel(model)(X)
    assert seen == [expected]


@pytest.mark.parametrize("name", ["iterations", "random_state"])
@pytest.mark.parametrize("options", [batched(), batched(2), batched(2).useIpuModel(True)])
def test_arguments_and_weights_may_have_our_inputs_names(name, options, tmp_path):
    forward = eval(f"lambda m, {name}: ({name} * m.{name} + 0 * torch.rand(1)).sum()")
    model = net(forward, **{name: nn.Parameter(torch.ones(1))})
    step = tilegrad.trainingModel(model, options, torch.optim.SGD(model.parameters(), 1))
    step(torch.ones(2)), step.saveCheckpoint(tmp_path / "state"), step(torch.ones(2))
    assert getattr(model, name) == -3
    step.loadCheckpoint(tmp_path / "state")
    assert getattr(model, name) == -1 and step.rng_state[1] == options.device_iterations
