"""The update subgraphs and kernels, against `torch.optim`."""

import copy
from contextlib import ExitStack, nullcontext
from functools import partial, wraps
from types import MethodType

import pytest
import torch
from safetensors.numpy import load_file, save_file
from torch import nn, optim
from torch.optim import optimizer as every_optimizer
from torch.testing import assert_close

import tilegrad
from judges import Model, Twins, check_training, regression
from tilegrad import eager

OPTIMIZERS = [
    partial(optim.SGD, lr=0.1),
    partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.1, foreach=True),
    partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, maximize=True, fused=True),
    partial(optim.Adam, lr=0.05, weight_decay=0.1),
    partial(optim.Adam, lr=0.05, betas=(0.5, 0.2), eps=1e-3, amsgrad=True, maximize=True),
    partial(optim.AdamW, lr=0.05, weight_decay=0.3, fused=True),
    partial(optim.RMSprop, alpha=0.8, weight_decay=0.1),
    partial(optim.RMSprop, centered=True, momentum=0.7),
    partial(optim.RMSprop, momentum=0.7, maximize=True),
]


def network():
    return regression(nn.Sequential(nn.Linear(3, 21), nn.Tanh(), nn.Linear(21, 2)))


def batch():
    return torch.randn(8, 3), torch.randn(8, 2)


def train(twins, steps=3):
    for _ in range(steps):
        twins.check(*batch())


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("native", [True, False], ids=["native", "standard"])
def test_weights_and_state_follow_pytorch(make, native):
    train(twins := Twins(network(), make, tilegrad.Options().useNativeKernels(native)), 5)
    ours, theirs = twins.optimizer.state_dict(), twins.eager_optimizer.state_dict()
    assert_close(ours["state"], theirs["state"], rtol=1e-4, atol=1e-6)


def test_groups_have_their_own_options():
    def make(parameters):
        first, *rest = parameters
        groups = [{"params": [first], "lr": 0.3, "momentum": 0.5}, {"params": rest}]
        return optim.SGD(groups, lr=0.01, weight_decay=0.2)

    train(Twins(network(), make))


@pytest.mark.parametrize("rate", [0.05, torch.tensor(0.05)])
def test_a_scheduler_never_recompiles(rate):
    twins = Twins(network(), lambda parameters: optim.Adam(parameters, lr=copy.deepcopy(rate)))
    pair = twins.optimizer, twins.eager_optimizer
    schedulers = [optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=8) for each in pair]
    for _ in range(6):
        train(twins, 1)
        for scheduler in schedulers:
            scheduler.step()
    assert len(twins.step._jitted.programs) == 1


def test_momentum_and_groups_can_be_added_later():
    twins = Twins(network(), lambda parameters: optim.SGD(list(parameters)[:2], lr=0.1))
    with pytest.warns(UserWarning, match="no optimizer group.*body.2.weight, body.2.bias"):
        train(twins)
    for optimizer, model in (twins.optimizer, twins.model), (twins.eager_optimizer, twins.eager):
        optimizer.param_groups[0].update(momentum=0.9, dampening=0.5)
        optimizer.add_param_group({"params": model.body[2].parameters(), "lr": 0.2})
    train(twins)


@pytest.mark.parametrize("make", [OPTIMIZERS[1], OPTIMIZERS[3]])
@pytest.mark.parametrize("compiled_first", [False, True])
def test_loaded_state_resumes(make, compiled_first):
    train(saved := Twins(network(), make))
    twins = Twins(network(), make)
    train(twins, compiled_first)
    twins.both(lambda model: model.load_state_dict(saved.model.state_dict()))
    twins.optimizer.load_state_dict(copy.deepcopy(saved.optimizer.state_dict()))
    twins.eager_optimizer.load_state_dict(saved.eager_optimizer.state_dict())
    train(twins)


def test_set_optimizer_keeps_state_of_the_same_kind_only():
    train(twins := Twins(network(), optim.Adam))
    twins.step.setOptimizer(optim.Adam(twins.model.parameters(), lr=0.1))
    twins.eager_optimizer.param_groups[0]["lr"] = 0.1
    train(twins)
    twins.step.setOptimizer(OPTIMIZERS[1](twins.model.parameters()))
    twins.eager_optimizer = OPTIMIZERS[1](twins.eager.parameters())
    train(twins)


def test_frozen_weights_neither_move_nor_get_state():
    def forward(m):
        return (m.off * m.detached.detach() * m.normal).sum()

    model = Model(
        forward, **{name: torch.randn(3) for name in ("off", "detached", "unused", "normal")}
    )
    model.off.requires_grad = False
    before = copy.deepcopy(model.state_dict())
    twins = check_training(model, make_optimizer=partial(optim.AdamW, weight_decay=0.1))
    assert [n for n, p in model.named_parameters() if not torch.equal(p, before[n])] == ["normal"]
    assert [p is model.normal for p in twins.optimizer.state] == [True]


def test_freezing_takes_effect_at_the_next_call_and_keeps_state():
    train(twins := Twins(network(), optim.Adam))
    for trainable in (False, True):
        twins.both(lambda model, on=trainable: model.body[0].requires_grad_(on))
        train(twins)


def test_a_gradient_that_is_another_weight_is_read_before_the_update():
    model = Model(lambda m: (m.a * m.b.view(2, 3)).sum(), a=torch.randn(2, 3), b=torch.randn(6))
    check_training(model)


def test_an_infinite_weight_stays_infinite():
    model = Model(lambda m: m.w.softmax(0)[0], w=torch.tensor([0.0, 1.0, -torch.inf]))
    check_training(model, make_optimizer=optim.Adam)


class Renamed(optim.AdamW):
    pass


def test_a_subclass_that_keeps_step_is_accepted():
    train(Twins(network(), Renamed))


def test_an_optimizer_that_needs_a_closure_is_refused_by_name():
    model = network()
    with pytest.raises(AssertionError, match="Unsupported optimizer type LBFGS"):
        tilegrad.trainingModel(model, optimizer=optim.LBFGS(model.parameters()))


def clipping(plain):
    def clip_first(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        return plain(self)

    return clip_first


def halve(optimizer, *_):
    for weight in optimizer.param_groups[0]["params"]:
        weight.data.mul_(0.5)


def disguised(plain):
    return wraps(plain)(clipping(plain))


def under_a_scheduler(optimizer, patch):
    optimizer.step = MethodType(disguised(optim.SGD.step), optimizer)
    optim.lr_scheduler.StepLR(optimizer, 1)


def over_a_scheduler(optimizer, patch):
    optim.lr_scheduler.StepLR(optimizer, 1)
    scheduled = optimizer.step
    optimizer.step = wraps(scheduled)(lambda: clipping(lambda _: scheduled())(optimizer))


ADDITIONS = {
    "instance": lambda x, patch: setattr(x, "step", MethodType(clipping(optim.SGD.step), x)),
    "class": lambda x, patch: patch.setattr(optim.SGD, "step", clipping(optim.SGD.step)),
    "class, disguised": lambda x, patch: patch.setattr(
        optim.SGD, "step", disguised(optim.SGD.step)
    ),
    "under a scheduler": under_a_scheduler,
    "over a scheduler": over_a_scheduler,
    "hook before": lambda x, patch: every_optimizer.register_optimizer_step_pre_hook(halve),
    "hook after": lambda x, patch: every_optimizer.register_optimizer_step_post_hook(halve),
}


@pytest.mark.parametrize("add", ADDITIONS.values(), ids=ADDITIONS)
def test_code_around_the_step_runs_whenever_it_appears(add, monkeypatch):
    train(twins := Twins(network()), 2)
    with ExitStack() as stack:
        patch = stack.enter_context(monkeypatch.context())
        for optimizer in twins.optimizer, twins.eager_optimizer:
            stack.enter_context(add(optimizer, patch) or nullcontext())
        train(twins, 2)
    for optimizer in twins.optimizer, twins.eager_optimizer:
        vars(optimizer).pop("step", None)
    train(twins, 1)


def test_the_step_of_another_optimizer_is_refused():
    train(twins := Twins(network()), 1)
    twins.optimizer.step = twins.eager_optimizer.step
    with pytest.raises(tilegrad.Error, match="of no weight of its own"):
        twins.step(*batch())


def test_a_weight_that_is_listed_twice_is_refused():
    with pytest.warns(UserWarning, match="duplicate"):
        twins = Twins(network(), lambda weights: optim.SGD(list(weights) * 2))
    with pytest.raises(tilegrad.Error, match="lists a weight twice"):
        twins.step(*batch())


def test_adagrad_starts_a_later_group_from_the_constructors_value():
    def make(weights):
        optimizer = optim.Adagrad([next(weights)], 0.1, initial_accumulator_value=0.5)
        optimizer.add_param_group({"params": list(weights), "initial_accumulator_value": 9})
        return optimizer

    train(Twins(network(), make))


@pytest.mark.parametrize("kind", [optim.Adam, optim.NAdam])
def test_counts_follow_the_default_type(kind, tmp_path):
    twins = Twins(network(), kind)
    twins.step.saveCheckpoint(tmp_path / "with float32 counts")
    data = batch()
    torch.set_default_dtype(torch.float64)
    try:
        twins.step.loadCheckpoint(tmp_path / "with float32 counts")
        twins.check(*data), twins.check(*data)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(twins.optimizer.state_dict()["state"], twins.eager_optimizer.state_dict()["state"])


def table(library):
    """Its gradients' squares are zero in float16."""

    class Table(library.nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = library.nn.Parameter(library.zeros(4, 2).half())

        def forward(self, row):
            return self.rows[row].float().sum() * 1e-4

    return Table()


@pytest.mark.parametrize(
    "kind", [optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad]
)
def test_float16_moments_need_an_eps_that_bounds_the_move(kind):
    twins = Twins(table(torch), partial(kind, lr=1, eps=1e-4), rtol=0.02, atol=0)
    for row in torch.arange(8)[:, None] % 4:
        twins.check(row)
    twins.optimizer.param_groups[0]["eps"] = 1e-8
    with pytest.raises(tilegrad.Error, match=r"squared gradients in float16.*tilegrad.optim"):
        twins.step(row)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_our_eager_adam_keeps_float32_moments_for_float16_weights(is_compiled, tmp_path):
    ours, theirs = table(eager), table(torch).float()
    optimizer, judge = eager.optim.Adam(ours.parameters()), optim.Adam(theirs.parameters())
    step = tilegrad.trainingModel(ours, optimizer=optimizer)
    for row in range(4):
        judge.zero_grad(), theirs(torch.tensor([row])).backward(), judge.step()
        if is_compiled:
            step(eager.tensor([row]))
        else:
            optimizer.zero_grad(), ours(eager.tensor([row])).backward(), optimizer.step()
    assert_close(torch.from_dlpack(ours.rows.detach()), theirs.rows.half(), rtol=3e-3, atol=0)

    step.saveCheckpoint(path := tmp_path / "state")
    narrowed = {k: x.astype("e") if "exp_avg" in k else x for k, x in load_file(path).items()}
    save_file(narrowed, path)  # as earlier releases wrote it
    step.loadCheckpoint(path), step(eager.tensor([0]))
    assert ours.rows.abs().max() < 5e-3


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        (torch.optim.Adadelta, {"rho": 0.5, "maximize": True}),
        (torch.optim.Adamax, {"betas": (0.8, 0.9)}),
        (torch.optim.NAdam, {"momentum_decay": 0.5}),
        (torch.optim.NAdam, {"decoupled_weight_decay": True}),
        (torch.optim.RAdam, {"betas": (0.8, 0.9)}),
        (torch.optim.RAdam, {"decoupled_weight_decay": True}),
    ],
)
def test_the_optimizers_without_a_native_kernel(kind, settings):
    twins = Twins(regression(nn.Linear(3, 2)), lambda p: kind(p, 0.1, weight_decay=0.1, **settings))
    for _ in range(9):
        twins.check(torch.randn(4, 3), torch.randn(4, 2))
    assert_close(twins.optimizer.state_dict()["state"], twins.eager_optimizer.state_dict()["state"])
