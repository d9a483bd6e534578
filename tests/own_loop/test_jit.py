"""`tilegrad.jit` leaves weights, gradients and optimizer state as the plain function does."""

import copy
import math
import pickle
import random
from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilegrad
from own_loop.with_and_without import as_eager, batches, compare, gradients, network
from tilegrad import eager


def usual_step(model, optimizer, after=lambda: None):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        return loss.detach(), norm, after()

    return step


def usual_script(make_optimizer, make_scheduler=None, inside=False, count=4):
    def script(jit):
        optimizer = make_optimizer((model := network(nn.BatchNorm1d(8))).parameters())
        advance = make_scheduler(optimizer).step if make_scheduler else lambda: None
        scheduler = getattr(advance, "__self__", None)
        step = jit(usual_step(model, optimizer, lambda: scheduler.step() if inside else None))
        results = [(step(*batch), inside or advance()) for batch in batches(count)]
        rates = [group["lr"] for group in optimizer.param_groups]
        return results, model.state_dict(), gradients(model), optimizer.state_dict()["state"], rates

    return script


def adam(parameters):
    return optim.AdamW(parameters, 0.01, eps=1e-3)


def momentum(parameters):
    return optim.SGD(parameters, 0.1, 0.9, dampening=0.5)


@pytest.mark.parametrize(
    ("optimizer", "kernel"), [(adam, "AdamUpdateInPlace"), (momentum, "SgdUpdateInPlace")]
)
def test_the_usual_step_is_one_trace_with_fused_updates(optimizer, kernel):
    assert kernel in str(compare(usual_script(optimizer), 1, 1).profile())


SCHEDULERS = {
    "cosine": lambda x: lr_scheduler.CosineAnnealingLR(x, 5),
    "one cycle": lambda x: lr_scheduler.OneCycleLR(x, 0.1, 10),
    "lambda": lambda x: lr_scheduler.LambdaLR(x, lambda i: float(i + 1) / float(max(1, 7))),
}


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_costs_no_trace(scheduler, inside):
    compare(usual_script(adam, scheduler, inside), 1, 1)


@as_eager(compiles=2, traces=4)
def test_a_scheduler_that_the_function_looks_at(jit):
    optimizer = adam((model := network()).parameters())
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 20)
    step = jit(usual_step(model, optimizer, lambda: (scheduler.step(), scheduler.get_last_lr())))
    return [step(*batch) for batch in batches(8)], model.state_dict()


@as_eager()
def test_a_scheduler_before_the_step_and_a_group_that_is_held(jit):
    optimizer = momentum((model := network()).parameters())
    group, scheduler = optimizer.param_groups[0], lr_scheduler.ExponentialLR(optimizer, 0.5)
    plain = usual_step(model, optimizer)
    first = jit(lambda x, y: (scheduler.step(), plain(x, y)))
    second = jit(lambda x, y: (plain(x, y), scheduler.step(), group["lr"]))
    return [step(*x) for step in (second, first) for x in batches(3)], model.state_dict()


@as_eager(compiles=2, traces=3)
def test_a_rate_and_a_count_that_the_function_keeps_itself(jit):
    optimizer, clock = adam((model := network()).parameters()), {"steps": 0}
    plain = usual_step(model, optimizer)

    @jit
    def step(x, y):
        clock["steps"] += 1
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * (1 + math.cos(clock["steps"] / 9))
        return plain(x, y), clock["steps"]

    results = [step(*batch) for batch in batches(8)]
    return results, model.state_dict(), clock, optimizer.param_groups[0]["lr"]


@as_eager(compiles=3, traces=3)
def test_accumulation_across_calls(jit):
    optimizer = adam((model := network()).parameters())

    @jit
    def step(x, y, updates):
        (F.cross_entropy(model(x), y) / 3).backward()
        if updates:
            optimizer.step()
            model.zero_grad()

    seen = []
    for i, batch in enumerate(batches(8)):
        step(*batch, i % 3 == 2)
        seen.append(model[0].weight.grad)  # which the next call adds to in place
    return seen, model.state_dict()


@pytest.mark.parametrize("to_none", [True, False])
def test_the_update_may_be_outside(to_none):
    def script(jit):
        model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        optimizer = optim.Adam(model.parameters(), 0.1, fused=True)
        backward = jit(lambda x: model(x).square().mean().backward())
        for x in torch.randn(3, 2, 2, 2, 4, 4):
            backward(x[0]), backward(x[1])
            optimizer.step()
            optimizer.zero_grad(to_none)
        return model.state_dict()

    compare(script, 2, 2)


@as_eager(1, 1)
def test_gradients_that_are_kept_stay_as_they_were(jit):
    step = jit(usual_step(model := network(), adam(model.parameters())))
    return [(step(*batch), gradients(model)) for batch in batches()]


@as_eager(1, 1)
def test_a_gan_with_a_gradient_penalty(jit):
    maker, critic = nn.Linear(4, 4), network()
    average = copy.deepcopy(maker).requires_grad_(False)
    first, second = optim.RMSprop(critic.parameters(), 0.01, eps=1e-3), adam(maker.parameters())

    @jit
    def step(real, noise):
        fake, real = maker(noise), real.detach().requires_grad_()
        (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        first.zero_grad()
        (critic(fake.detach()).mean() + slope.square().mean()).backward()
        first.step()
        second.zero_grad()
        critic.requires_grad_(False)
        (loss := -critic(fake).mean()).backward()
        critic.requires_grad_(True)
        second.step()
        with torch.no_grad():
            average.weight.lerp_(maker.weight, 0.1)
            average.bias.copy_(maker.bias)
        return loss.detach(), real.grad

    results = [step(*torch.randn(2, 8, 4)) for _ in range(3)]
    return results, [x.state_dict() for x in (maker, critic, average)], gradients(maker, critic)


@as_eager(compiles=2)
def test_averaged_models(jit):
    model = network()
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    step = jit(
        usual_step(model, adam(model.parameters()), lambda: average.update_parameters(model))
    )
    return [step(*batch) for batch in batches()], average.state_dict()


@as_eager(1, 2)
def test_several_passes_and_updates_in_one_call(jit):
    optimizer = momentum((model := network()).parameters())

    @jit
    def step(x, y):
        for _ in range(2):
            optimizer.zero_grad()
            hidden = model[0](x)
            hidden.retain_grad()
            F.cross_entropy(model[1:](hidden), y).backward(retain_graph=True)
            torch.autograd.backward([hidden], [x.repeat(1, 2)], inputs=[model[0].bias])
            model[2].weight.grad = model[2].weight.grad.sign()
            optimizer.step()
        return hidden.grad, optimizer.state[model[0].bias]["momentum_buffer"] * 1

    return [step(*batch) for batch in batches(3)], model.state_dict(), gradients(model)


@as_eager(compiles=2)
def test_an_argument_gets_its_gradient(jit):
    model, (x, y), seen = network(), batches(1)[0], []
    attack = jit(
        lambda x, y: (F.cross_entropy(model(x.requires_grad_()), y).backward(), x.grad.sign())[1]
    )
    for given in (x, x, x.detach()):
        model.zero_grad()
        seen.append((attack(given, y), given.grad.clone(), given.requires_grad))
    return seen


@as_eager()
def test_a_hook_on_an_argument_changes_its_gradient(jit):
    model, seen = network(), []
    step = jit(lambda x: model(x).square().sum().backward())
    for factor in (None, 2, 3):
        x = torch.randn(8, 4, requires_grad=True)
        if factor:
            x.register_hook(lambda g, factor=factor: g * factor)
        step(x)
        seen.append(x.grad)
    return seen


@as_eager(compiles=2)
def test_models_and_optimizers_as_arguments_and_methods(jit):
    class Loop:
        def __init__(self):
            self.model = network()
            self.optimizer = adam(self.model.parameters())

        @jit
        def step(self, batch):
            return usual_step(self.model, self.optimizer)(**batch)

    loops = Loop(), Loop()
    results = [loop.step({"x": x, "y": y}) for x, y in batches(3) for loop in loops]
    step = jit(lambda model, x, y, optimizer: usual_step(model, optimizer)(x, y))
    results += [step(x.model, *b, optimizer=x.optimizer) for b in batches(2) for x in loops]
    return results, [loop.model.state_dict() for loop in loops]


@as_eager(compiles=2, traces=2)
def test_batches_of_any_size(jit):
    step = jit(usual_step(model := network(), adam(model.parameters())))
    return [step(*batches(1, rows)[0]) for rows in (8, 5, 9, 2)], gradients(model)


@as_eager()
def test_a_step_that_is_skipped_for_a_value(jit):
    optimizer = adam((model := network()).parameters())

    @jit
    def step(x, y):
        (loss := F.cross_entropy(model(x), y)).backward()
        if loss.isfinite():
            optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    (x, y), *others = batches()
    step(x, y), step(x * math.nan, y)
    return [step(*batch) for batch in others], model.state_dict()


@as_eager(compiles=1)
def test_state_that_the_host_replaces(jit):
    optimizer = momentum((model := network()).parameters())
    step, data = jit(usual_step(model, optimizer)), batches(5)
    step(*data[0])
    saved = copy.deepcopy(optimizer.state_dict())
    step(*data[1]), optimizer.load_state_dict(saved), step(*data[2])
    usual_step(model, optimizer)(*data[3]), optimizer.state.clear(), step(*data[4])
    return model.state_dict(), optimizer.state_dict()["state"]


@as_eager(compiles=1)
def test_a_closure_and_an_optimizer_of_the_functions_own(jit):
    optimizer = optim.LBFGS((model := network()).parameters(), 0.5, max_iter=3)
    x, y = batches(1)[0]

    @jit
    def closure():
        optimizer.zero_grad()
        shift = torch.zeros(4, requires_grad=True)
        inner = optim.SGD([shift], 0.1, 0.9)
        for _ in range(2):
            model(x + shift).sum().backward(inputs=[shift])
            inner.step()
        (loss := F.cross_entropy(model(x + shift.detach()), y)).backward()
        return loss

    return optimizer.step(closure).detach(), model.state_dict()


@as_eager()
def test_a_function_that_draws_and_takes_from_an_iterator(jit):
    optimizer = optim.ASGD((model := network()).parameters())
    data, scheduler = iter(batches()), lr_scheduler.StepLR(optimizer, 1)
    plain = usual_step(model, optimizer)
    step = jit(lambda: (plain(*next(data))[0] * random.random(), scheduler.step()))
    return [step() for _ in range(4)], model.state_dict()


@as_eager(1, 1)
def test_a_weight_that_is_first_used_in_a_checkpoint(jit):
    model = network()
    rest = partial(checkpoint, model[1:], use_reentrant=True)
    backward = jit(lambda x: (model.zero_grad(), rest(model[0](x)).square().sum().backward()))
    return backward(torch.randn(8, 4)), gradients(model)


@as_eager(3, 3)
def test_a_gradient_scaler_skips_and_grows(jit):
    optimizer = adam((model := network()).parameters())
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    @jit
    def step(x, y):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()

    factors = [1, 1, math.inf, 1, 1, 1]
    pairs = zip(batches(6), factors, strict=True)
    return [(step(x * k, y), scaler.get_scale()) for (x, y), k in pairs], model.state_dict()


@as_eager(1, 1)
def test_an_optimizers_step_by_itself(jit):
    step = jit((optimizer := adam((model := network()).parameters())).step)
    for x, y in batches():
        optimizer.zero_grad(), F.cross_entropy(model(x), y).backward(), step()
        optimizer.param_groups[0]["lr"] /= 2
    return model.state_dict()


def test_dropout_follows_the_hosts_generator():
    drop, x = tilegrad.jit(lambda x: F.dropout(x, 0.5)), torch.ones(64)
    first, second, again = [(i == 1 or torch.manual_seed(0), drop(x))[1] for i in range(3)]
    assert first.equal(again) and not first.equal(second)


def test_a_failed_call_changes_no_weight_and_makes_no_state():
    optimizer = adam((model := network()).parameters())
    before, (x, y) = copy.deepcopy(model.state_dict()), batches(1)[0]
    with pytest.raises(tilegrad.Error, match="changed nothing"):
        tilegrad.jit(usual_step(model, optimizer))(x, y + 3)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def test_no_gradient_is_lost_at_the_edges():
    model, x = network(), torch.randn(8, 4)
    with pytest.raises(tilegrad.Error, match=r"backward\(\) inside the function"):
        (tilegrad.jit(model)(x).sum() + model(x).sum()).backward()
    backward = tilegrad.jit(lambda x: model[1:](x).sum().backward())
    backward(torch.randn(8, 8, requires_grad=True))
    model.zero_grad()
    with pytest.raises(tilegrad.Error, match="computed from weights outside"):
        backward(model[0](x))
    sgd = optim.SGD([x.requires_grad_()])
    with pytest.raises(tilegrad.Error, match="reaches it in another way"):
        tilegrad.jit(lambda x: (x.sum().backward(), sgd.step()))(x)


def test_what_cannot_be_one_program_is_refused_by_name():
    optimizer = optim.LBFGS((model := network()).parameters())
    with pytest.raises(tilegrad.Error, match="LBFGS: it needs a closure"):
        tilegrad.jit(lambda x: optimizer.step(lambda: model(x).sum()))(torch.ones(4))
    with pytest.raises(tilegrad.Error, match="write the loop in the function"):
        tilegrad.jit(model, tilegrad.Options().deviceIterations(2))


@tilegrad.jit(options=tilegrad.Options().useIpuModel(True))
def doubled(x):
    """Its own text."""
    return 2 * x


def test_a_decorated_function_keeps_its_name_and_can_be_called_in_another():
    assert (doubled.__doc__, pickle.loads(pickle.dumps(doubled))) == ("Its own text.", doubled)
    assert tilegrad.jit(lambda x: doubled(x) + 1)(torch.ones(())) == 3


@pytest.mark.parametrize("optimizer", [adam, optim.Adafactor])
def test_it_runs_on_the_simulator(optimizer):
    def script(jit):
        step = jit(usual_step(model := network(), optimizer(model.parameters())))
        return [step(*batch) for batch in batches(2)], model.state_dict(), gradients(model)

    report = compare(script, 1, 1, tilegrad.Options().useIpuModel(True)).report()
    assert report.fits and report.cycles > 0


@pytest.mark.parametrize("make", [adam, optim.Adafactor])
def test_its_export_trains_on_stock_onnxruntime(make, tmp_path):
    model, data = network(), batches(1) + batches(2, 5)
    optimizer = make(model.parameters())
    step = tilegrad.jit(usual_step(model, optimizer))
    step.exportTrainingGraph(tmp_path / "step.onnx", *data[0])
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    state, names = load_file(tmp_path / "step.safetensors"), [y.name for y in session.get_outputs()]
    state["optimizer.0.lr"], optimizer.param_groups[0]["lr"] = np.array(0.05), 0.05
    for x, y in data:
        given = {**state, "x": x.numpy(), "y": y.numpy()}
        results = dict(zip(names, session.run(None, given), strict=True))
        state = {name: results[f"{name}.next"] for name in state}
        usual_step(model, optimizer)(x, y)
    assert_close(torch.tensor(state["model.0.weight"]), model[0].weight.detach())


def test_an_export_that_would_not_accumulate_is_refused(tmp_path):
    model = network()
    step = tilegrad.jit(lambda x: model(x).sum().backward())
    with pytest.raises(tilegrad.Error, match="zero_grad"):
        step.exportTrainingGraph(tmp_path / "step.onnx", torch.ones(2, 4))


def test_it_works_for_tilegrad_eager():
    found = []
    for jit in lambda function: function, tilegrad.jit:
        eager.manual_seed(0)
        model = eager.nn.Sequential(eager.nn.Linear(4, 8), eager.nn.Tanh(), eager.nn.Linear(8, 1))
        optimizer = eager.optim.Adam(model.parameters(), 0.01)
        scheduler = eager.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        @jit
        def step(x, model=model, optimizer=optimizer, scheduler=scheduler):
            optimizer.zero_grad()
            x = x.detach().requires_grad_()
            model(x).square().mean().backward()
            eager.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            scheduler.step()
            return x.grad

        results = [step(eager.randn(8, 4)) for _ in range(3)]
        tensors = *results, *model.parameters(), *gradients(model)
        found.append([x.detach().numpy() for x in tensors])
    assert_close(found[1], found[0])
    assert step.explain().count("\n") == 0
