"""Optimizers without a formula here are traced, in `trainingModel` and in `jit`."""

import copy
import math

import pytest
import torch
import transformers
from onnxruntime import InferenceSession
from safetensors.numpy import load_file
from torch import nn, optim
from torch.testing import assert_close

import tilegrad
from judges import batched
from own_loop import with_and_without
from scripts import both_ways
from scripts.both_ways import net
from tilegrad import eager


class Counting(optim.Optimizer):
    """Adam, as papers' code has it: state made on first use, a Python count, and `math`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "betas": (0.9, 0.99), "calls": 0})

    def start(self, p):
        self.state[p]["count"] = 0
        self.state[p].update(mean=torch.zeros_like(p), square=torch.zeros_like(p))

    def average(self, state, key, new, beta):
        return state[key].mul_(beta).add_(new, alpha=1 - beta)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (first, second), group["calls"] = group["betas"], group["calls"] + 1
            for p in (p for p in group["params"] if p.grad is not None):
                if not self.state.get(p):
                    self.start(p)
                (state := self.state[p])["count"] += 1
                mean = self.average(state, "mean", p.grad, first)
                square = self.average(state, "square", p.grad**2, second)
                rate = group["lr"] * math.sqrt(1 - second ** state["count"])
                rate *= min(1, group["calls"] / 3) / (1 - first ** state["count"])
                p.addcdiv_(mean, square.sqrt() + 1e-3, value=-rate)


class Rebinding(Counting):
    def start(self, p):
        self.state[p] = {"count": 0, "mean": torch.zeros_like(p), "square": torch.ones_like(p)}

    def average(self, state, key, new, beta):
        state[key] = beta * state[key] + (1 - beta) * new
        return state[key]


class StartingFromGradients(Counting):
    def start(self, p):
        self.state[p].update(count=0, mean=p.grad.clone(), square=p.grad**2)


class Lookahead(optim.Optimizer):
    """A wrapper that shares another's groups, and branches on its count."""

    def __init__(self, parameters):
        self.inner, self.calls = optim.SGD(parameters, 0.1, 0.9), 0
        self.param_groups = self.inner.param_groups
        self.state = {p: {"slow": p.detach().clone()} for p in self.param_groups[0]["params"]}

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.calls += 1
        for p, state in self.state.items() if self.calls % 2 == 0 else ():
            p.copy_(state["slow"].lerp_(p, 0.5))


def centralized(base, **settings):
    class Centralized(base):
        def step(self, closure=None):
            for p in self.param_groups[0]["params"]:
                p.grad.sub_(p.grad.mean())
            return super().step(closure)

    return lambda parameters: Centralized(parameters, 0.01, eps=1e-3, **settings)


def hooked(parameters):
    optimizer = optim.Adam(parameters := list(parameters), 0.01, eps=1e-3)
    optimizer.norms = norms = []

    def clip(*_):
        norms.append(nn.utils.clip_grad_norm_(parameters, 0.1).item())

    optimizer.register_step_pre_hook(clip)
    optimizer.register_step_post_hook(lambda *_: parameters[0].data.clamp_(-0.3, 0.3).size())
    return optimizer


ONE_PROGRAM = {
    "Adafactor": optim.Adafactor,
    "ASGD": lambda x: optim.ASGD(x, weight_decay=0.1),
    "Rprop": optim.Rprop,
    "counting": Counting,
    "rebinding": Rebinding,
    "hooks": hooked,
    "a subclass": centralized(optim.AdamW, fused=True),
    "a subclass of ours": centralized(tilegrad.optim.AdamW, max_grad_norm=0.1),
}
MORE_PROGRAMS = {
    "from gradients": StartingFromGradients,
    "lookahead": Lookahead,
    "transformers' Adafactor": lambda x: transformers.Adafactor(x, 0.01, relative_step=False),
}


def model_with_a_norm():
    forward = lambda self, x: self.fc(self.norm(x)).sin().square().mean()  # noqa: E731
    return net(forward, norm=nn.BatchNorm1d(4))


def trained(make, wrap, count=5):
    optimizer = make((model := model_with_a_norm()).parameters())
    step, losses = wrap(model, optimizer), []
    for x in torch.randn(count, 8, 4):
        losses.append(step(x).detach().reshape(-1)[-1])
        optimizer.param_groups[0]["lr"] *= 0.9
    numbers = {k: x for k, x in optimizer.param_groups[0].items() if k == "calls"}
    state = [optimizer.state[p] for p in model.parameters()]
    return losses, model.state_dict(), state, numbers, getattr(optimizer, "norms", None)


def in_an_executor(make, *batching):
    return lambda wrap, _: trained(make, lambda model, x: wrap(model, *batching, optimizer=x))


def in_jit(make):
    def whole(model, optimizer):
        def step(x):
            optimizer.zero_grad()
            (loss := model(x)).backward()
            optimizer.step()
            return loss.detach()

        return step

    return lambda jit: trained(make, lambda *both: jit(whole(*both)))


@pytest.mark.parametrize("make", ONE_PROGRAM.values(), ids=ONE_PROGRAM)
def test_neither_a_count_nor_the_rate_compiles_again(make):
    both_ways.compare(in_an_executor(make), 1, 1)
    with_and_without.compare(in_jit(make), 1, 1)


@pytest.mark.parametrize("make", MORE_PROGRAMS.values(), ids=MORE_PROGRAMS)
def test_steps_that_differ_have_a_program_each(make):
    both_ways.compare(in_an_executor(make, 1, 2), 3, 4)
    with_and_without.compare(in_jit(make), 3, 4)


@pytest.mark.parametrize("name", ["ASGD", "counting", "rebinding", "hooks"])
def test_with_device_iterations_and_accumulation(name):
    both_ways.compare(in_an_executor(ONE_PROGRAM[name], 2, 2), 1, 1)


def test_muon():
    def script(wrap, x):
        model = net(lambda self, x: self.fc(x).sin().mean(), fc=nn.Linear(4, 4, bias=False))
        step = wrap(model, optimizer=optim.Muon(model.parameters()))
        return [step(x).item() for _ in range(3)], model.state_dict()

    both_ways.compare(script, 1, 1)


@both_ways.as_eager(compiles=2, traces=2)
def test_another_setting_becomes_an_input_when_it_changes(wrap, x):
    optimizer = Counting((model := model_with_a_norm()).parameters())
    step = wrap(model, optimizer=optimizer)
    for beta in (0.9, 0.8, 0.7, 0.6):
        optimizer.param_groups[0]["betas"] = beta, 0.99
        step(x)
    return model.state_dict()


@both_ways.as_eager()
def test_forward_may_read_the_rate(wrap, x):
    model = both_ways.scaled(lambda _: optimizer.param_groups[0]["lr"])
    step = wrap(model, optimizer=(optimizer := Counting(model.parameters())))
    return [(step(x).item(), optimizer.param_groups[0].update(lr=lr)) for lr in (0.2, 0.3, 0.4, 0)]


def test_a_first_step_of_its_own_is_refused_among_device_iterations():
    optimizer = StartingFromGradients((model := model_with_a_norm()).parameters())
    with pytest.raises(tilegrad.Error, match="first step of StartingFromGradients"):
        tilegrad.trainingModel(model, batched(2, 1), optimizer)(torch.randn(8, 4))
    assert not any(optimizer.state.values())


def test_state_that_compiling_made_follows_a_rate_that_then_changes():
    model, x = model_with_a_norm(), torch.randn(8, 4)
    twin, optimizer = copy.deepcopy(model), optim.ASGD(model.parameters(), 0.5)
    (step := tilegrad.trainingModel(model, optimizer=optimizer)).compile(x)
    optimizer.param_groups[0]["lr"] = 0.1
    step(x), both_ways.eagerly(twin, optimizer=optim.ASGD(twin.parameters(), 0.1))(x)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("make", [Counting, optim.Adafactor])
def test_a_checkpoint_resumes(make, tmp_path):
    models, x = (model_with_a_norm(), model_with_a_norm()), torch.randn(8, 4)
    optimizers = [make(model.parameters()) for model in models]
    first, second = map(tilegrad.trainingModel, models, (None, None), optimizers)
    first(x), optimizers[0].param_groups[0].update(lr=0.05)
    first.saveCheckpoint(tmp_path / "state"), second.loadCheckpoint(tmp_path / "state")
    first(x), second(x)
    assert_close(models[1].state_dict(), models[0].state_dict(), rtol=0, atol=0)
    theirs, ours = (x.state_dict() for x in optimizers)
    assert_close(ours["state"], theirs["state"], rtol=0, atol=0)
    assert ours["param_groups"] == theirs["param_groups"]
    with pytest.raises(tilegrad.Error, match="is for the optimizer"):
        tilegrad.trainingModel(model_with_a_norm()).loadCheckpoint(tmp_path / "state")


def test_an_optimizer_of_tilegrad_eager():
    class Signs(eager.optim.Optimizer):
        @eager.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                state = self.state[p]
                state["count"] = state.setdefault("count", 0) + 1
                p -= p.grad.tanh() * (self.param_groups[0]["lr"] / math.sqrt(state["count"]))

    class Model(eager.nn.Linear):
        def forward(self, x):
            return super().forward(x).square().mean()

    model, x = Model(4, 2), eager.randn(8, 4)
    twin = copy.deepcopy(model)
    ours, theirs = (Signs(m.parameters(), {"lr": 0.1}) for m in (model, twin))
    step = tilegrad.trainingModel(model, optimizer=ours)
    for _ in range(4):
        step(x), theirs.zero_grad(), twin(x).backward(), theirs.step()
    assert_close(model.weight.detach().numpy(), twin.weight.detach().numpy())
    assert both_ways.counts(step) == (1, 1)


def test_verify_estimate_and_an_export_take_a_traced_optimizer(tmp_path):
    model, x = model_with_a_norm(), torch.randn(8, 4)
    twin = copy.deepcopy(model)
    assert tilegrad.verify(model, x, optimizer=Counting(model.parameters())).trained
    with_it, with_sgd = (
        tilegrad.estimate(model, x, optimizer=make(model.parameters())).cycles
        for make in (Counting, optim.SGD)
    )
    assert with_it > with_sgd
    step = tilegrad.trainingModel(model, optimizer=Counting(model.parameters()))
    step.exportTrainingGraph(tmp_path / "step.onnx", x)
    session, state = (
        InferenceSession(tmp_path / "step.onnx"),
        load_file(tmp_path / "step.safetensors"),
    )
    in_eager = both_ways.eagerly(twin, optimizer=Counting(twin.parameters()))
    for _ in range(3):
        new = session.run([f"{name}.next" for name in state], {**state, "x": x.numpy()})
        state, _ = dict(zip(state, new, strict=True)), in_eager(x)
    assert_close(torch.tensor(state["fc.weight"]), twin.fc.weight.detach())
    assert state["optimizer.fc.weight.count"] == 3
