"""`tilegrad.optim`, compiled and eager, against its formulas written out in PyTorch."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, Summed, batched, regression
from tilegrad import optim


def sgd(w, g, s, t, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, **_):
    g = g + weight_decay * w
    s["v"] = momentum * s.get("v", 0) + (1 - dampening) * g
    return w - lr * (g + momentum * s["v"] if nesterov else s["v"])


def adam_direction(g, s, t, betas=(0.9, 0.999), eps=1e-8, bias_correction=True, **_):
    s["m"] = betas[0] * s.get("m", 0) + (1 - betas[0]) * g
    s["v"] = betas[1] * s.get("v", 0) + (1 - betas[1]) * g * g
    first, second = (1 - beta**t if bias_correction else 1 for beta in betas)
    return s["m"] / first / ((s["v"] / second).sqrt() + eps)


def adam(w, g, s, t, lr, weight_decay=0, **rest):
    return w - lr * adam_direction(g + weight_decay * w, s, t, **rest)


def adamw(w, g, s, t, lr, weight_decay=0.01, **rest):
    return w - lr * (adam_direction(g, s, t, **rest) + weight_decay * w)


def lamb(w, g, s, t, lr, weight_decay=0.01, max_weight_norm=65500, **rest):
    x = adam_direction(g, s, t, **rest) + weight_decay * w
    limited = min(w.norm(), max_weight_norm)
    return w - lr * (limited / x.norm() if limited else 1) * x


def rms_prop(w, g, s, t, lr, momentum=0, centered=False, use_tf_variant=False, eps=1e-8, **_):
    s["s"], s["a"] = (
        0.99 * s.get("s", int(use_tf_variant)) + 0.01 * g * g,
        0.99 * s.get("a", 0) + 0.01 * g,
    )
    q = s["s"] - centered * s["a"] ** 2
    s["p"] = momentum * s.get("p", 0) + (
        lr * g / (q + eps).sqrt() if use_tf_variant else g / (q.sqrt() + eps)
    )
    return w - (1 if use_tf_variant else lr) * s["p"]


FORMULAS = {
    optim.SGD: sgd,
    optim.Adam: adam,
    optim.AdamW: adamw,
    optim.LAMB: lamb,
    optim.RMSprop: rms_prop,
}
CASES = [
    (optim.SGD, {}),
    (optim.SGD, {"dampening": 0.3, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.3, "loss_scaling": 64}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "max_grad_norm": 0.1, "loss_scaling": 8}),
    (optim.SGD, {"momentum": 0.5, "use_combined_accum": True, "velocity_scaling": 32}),
    (optim.Adam, {"weight_decay": 0.1, "betas": (0.8, 0.9), "max_grad_norm": 0.2, "eps": 0.01}),
    (optim.AdamW, {"loss_scaling": 1000}),
    (optim.AdamW, {"bias_correction": False}),
    (optim.LAMB, {}),
    (optim.LAMB, {"max_weight_norm": 0.5, "bias_correction": False}),
    (optim.LAMB, {"max_weight_norm": 0}),
    (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    (optim.RMSprop, {"use_tf_variant": True, "eps": 0.1}),
    (optim.RMSprop, {"use_tf_variant": True, "momentum": 0.5, "centered": True}),
]


def network():
    return regression(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)))


def batch(rows=6):
    return torch.randn(rows, 3), torch.randn(rows, 2)


@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_compiled_and_eager_steps_follow_the_formula(kind, settings):
    model = network()
    eager, judge, states = copy.deepcopy(model), copy.deepcopy(model), [{} for _ in range(4)]
    optimizers = [kind(m.parameters(), lr=0.05, **settings) for m in (model, eager)]
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in optimizers]
    step = tilegrad.trainingModel(model, optimizer=optimizers[0])
    for t in range(1, 4):
        loss = step(*(inputs := batch()))
        optimizers[1].zero_grad()
        eager(*inputs).backward()
        optimizers[1].step()
        gradients = torch.autograd.grad(expected := judge(*inputs), list(judge.parameters()))
        norm, limit = (
            torch.cat([g.flatten() for g in gradients]).norm(),
            settings.get("max_grad_norm", 1e9),
        )
        for w, g, state in zip(judge.parameters(), gradients, states, strict=True):
            w.data = FORMULAS[kind](
                w.data, g * limit / max(limit, norm), state, t, 0.1 * 0.5**t, **settings
            )
        for scheduler in schedulers:
            scheduler.step()
        assert_close(loss, expected.detach())
        for trained in (model, eager):
            assert_close(trained.state_dict(), judge.state_dict(), rtol=1e-4, atol=1e-5)


def tiny_gradients():
    return Model(lambda m, x: ((m.w * x) * 2**-14).sum() * 2**-12, w=torch.zeros(2).half())


@pytest.mark.filterwarnings("ignore:Training on the scalar")
@pytest.mark.parametrize(("scale", "expected"), [(1, 0), (4096, -1)])
def test_loss_scaling_saves_small_float16_gradients(scale, expected):
    model = tiny_gradients()
    tilegrad.trainingModel(model, optimizer=optim.SGD([model.w], 2**26, loss_scaling=scale))(
        torch.ones(2).half()
    )
    assert model.w.tolist() == [expected] * 2


def test_automatic_scaling_grows_and_skips_what_overflows():
    (options := tilegrad.Options()).Training.setAutomaticLossScaling(True)
    options.anchorTensor("scaled", "Gradient___w")
    model = Model(lambda m, x: (m.w * x).sum(), w=torch.zeros(1).half())
    step, seen = tilegrad.trainingModel(model, options, optim.SGD([model.w], 2**-12)), []
    for _ in range(8):
        step(torch.tensor([4096.0]).half())
        seen.append((step.getAnchoredTensor("scaled").item() / 4096, -model.w.item()))
    assert seen == [(1, 1), (2, 2), (4, 3), (8, 4), (torch.inf, 4), (8, 5), (8, 6), (8, 7)]


def test_state_has_the_types_that_are_asked_for():
    model = network().half()
    optimizer = optim.AdamW(model.parameters(), first_order_momentum_accum_type=torch.float16)
    tilegrad.trainingModel(model, optimizer=optimizer)(*(x.half() for x in batch()))
    optimizer.load_state_dict(optimizer.state_dict())
    state = optimizer.state[model.body[0].weight]
    assert (state["exp_avg"].dtype, state["exp_avg_sq"].dtype) == (torch.float16, torch.float32)
    with pytest.raises(AssertionError, match="float16 or float32"):
        optim.Adam(model.parameters(), accum_type=torch.int32)


def test_a_float16_accumulator_keeps_a_running_mean():
    model = Model(lambda m, x: (m.w * x).sum(), w=torch.zeros(1))
    optimizer = optim.SGD([model.w], 1, accum_type=torch.float16)
    tilegrad.trainingModel(model, batched(1, 4), optimizer)(torch.full((4,), 40001.0))
    assert model.w.item() == -40000  # rounded, where the sum would have overflowed


@pytest.mark.parametrize("kind", list(FORMULAS))
@pytest.mark.parametrize("route", ["before compiling", "after compiling", "by name", "pickle"])
def test_loaded_state_resumes(kind, route):
    def wrapped(model):
        settings = {"momentum": 0.9} if kind in (optim.SGD, optim.RMSprop) else {}
        optimizer = kind(model.parameters(), lr=0.05, loss_scaling=4, **settings)
        return optimizer, tilegrad.trainingModel(model, optimizer=optimizer)

    batches, (optimizer, step) = [batch() for _ in range(4)], wrapped(model := network())
    assert optimizer.state_dict()["ipu_state"] is None
    step(*batches[0]), step(*batches[1])
    saved, (later, resumed) = copy.deepcopy(optimizer.state_dict()), wrapped(network())
    assert any(
        name.startswith("Accl") and name.endswith("___body.0.weight") for name in saved["ipu_state"]
    )
    assert saved["ipu_param"]["learningRate___specific___body.0.bias"] == pytest.approx(0.05)
    if route == "after compiling":
        resumed.compile(*batches[0])
    resumed.load_state_dict(model.state_dict())
    later.load_state_dict(saved | ({"state": {}} if route == "by name" else {}))
    resumed = (
        pickle.loads(pickle.dumps(step_with_plain_model(step))) if route == "pickle" else resumed
    )
    for inputs in batches[2:]:
        assert step(*inputs).equal(resumed(*inputs))
    assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


def squared_error(m, x, y):
    return nn.functional.mse_loss(m.body(x), y)


def step_with_plain_model(step):
    step.model.function = squared_error  # which, unlike a lambda, can be pickled
    return step


def test_pytorchs_state_is_refused():
    parameters = list(network().parameters())
    with pytest.raises(RuntimeError, match="Only IPU optimizer states can be loaded"):
        optim.Adam(parameters).load_state_dict(torch.optim.Adam(parameters).state_dict())


def test_every_setting_may_change_whatever_it_is_marked():
    model = Model(lambda m, x: (m.w * x).sum(), w=torch.ones(1))
    optimizer = optim.SGD([model.w], lr=0.5)
    attributes, step = optimizer.variable_attrs, tilegrad.trainingModel(model, optimizer=optimizer)
    assert attributes.isConstant("weight_decay") and not attributes.isConstant("lr")
    attributes.markAsConstant("lr"), attributes.markAsVariable("momentum")
    assert attributes.isConstant("lr") and not attributes.isConstant("momentum")
    with pytest.raises(AssertionError, match="Unknown attribute"):
        attributes.markAsVariable("speed")
    step(torch.ones(1))
    optimizer.param_groups[0].update(lr=0.25, weight_decay=2)
    optimizer.loss_scaling, optimizer.max_grad_norm = 8, 0.5
    step(torch.ones(1))
    assert model.w.item() == 0.5 - 0.25 * (0.5 + 2 * 0.5)


def test_a_replaced_layer_draws_a_warning_by_name():
    optimizer = optim.AdamW((model := network()).parameters())
    model.body[2] = nn.Linear(4, 2)
    with pytest.warns(UserWarning, match=r"stay frozen: body\.2\.weight, body\.2\.bias"):
        tilegrad.trainingModel(model, optimizer=optimizer)(*batch())


MOMENTS = "accum_type first_order_momentum_accum_type second_order_momentum_accum_type"
ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}


@pytest.mark.parametrize(
    ("kind", "arguments", "defaults"),
    [
        (
            optim.SGD,
            "lr momentum dampening weight_decay nesterov maximize foreach differentiable "
            "loss_scaling velocity_scaling use_combined_accum accum_type velocity_accum_type "
            "max_grad_norm",
            {"momentum": 0, "dampening": 0, "weight_decay": 0, "velocity_scaling": 1},
        ),
        (
            optim.AdamW,
            "lr betas eps weight_decay amsgrad maximize foreach capturable differentiable fused "
            f"loss_scaling bias_correction {MOMENTS} max_grad_norm",
            {**ADAM, "weight_decay": 0.01},
        ),
        (
            optim.Adam,
            "lr betas eps weight_decay amsgrad foreach maximize capturable differentiable fused "
            f"loss_scaling {MOMENTS} max_grad_norm",
            {**ADAM, "weight_decay": 0},
        ),
        (
            optim.LAMB,
            f"lr betas eps weight_decay bias_correction loss_scaling max_weight_norm {MOMENTS}",
            {**ADAM, "weight_decay": 0.01, "max_weight_norm": 65500},
        ),
        (
            optim.RMSprop,
            "lr alpha eps weight_decay momentum centered foreach maximize differentiable "
            f"loss_scaling {MOMENTS} use_tf_variant",
            {"lr": 0.01, "alpha": 0.99, "eps": 1e-8, "weight_decay": 0, "momentum": 0},
        ),
    ],
)
def test_arguments_have_poptorchs_order_and_defaults(kind, arguments, defaults):
    assert list(inspect.signature(kind).parameters) == ["params", *arguments.split()]
    optimizer = kind([torch.ones(1)], *[0.1] * (kind is optim.SGD))
    assert optimizer.param_groups[0].items() >= defaults.items()
    assert (optimizer.loss_scaling, optimizer.accum_type) == (1, torch.float32)
    assert isinstance(optimizer, getattr(torch.optim, kind.__name__, torch.optim.Optimizer))
    assert optimizer.variable_attrs.isConstant("lr") == (kind is not optim.SGD)


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        (optim.SGD, {"momentum": 0.5, "nesterov": True, "weight_decay": 0.1}),
        (optim.LAMB, {"betas": (0.5, 0.6), "eps": 0.1, "max_weight_norm": 0.2}),
        (optim.RMSprop, {"momentum": 0.5, "centered": True}),
    ],
)
def test_a_group_has_its_own_settings(kind, own):
    model = Model(lambda m: (m.a.square() + m.b.square()).sum(), a=torch.ones(2), b=torch.ones(2))
    optimizer = kind([{"params": [model.a], **own}, {"params": [model.b]}], lr=0.05)
    step, expected, states = tilegrad.trainingModel(model, None, optimizer), [model.a.data] * 2, {}
    for t in (1, 2):
        expected = [
            FORMULAS[kind](w, 2 * w, states.setdefault(i, {}), t, 0.05, **settings)
            for i, (w, settings) in enumerate(zip(expected, (own, {}), strict=True))
        ]
        step()
    assert_close([model.a.data, model.b.data], expected)


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        (optim.SGD, {"momentum": 0.5}, {"Accl___w": 3 * 4}),
        (
            optim.SGD,
            {"momentum": 0.5, "use_combined_accum": True, "velocity_scaling": 8},
            {"Accl___w": 3 * 8},
        ),
        (optim.Adam, {"betas": (0.5, 0.5)}, {"Accl1___w": 1.5, "Accl2___w": 4.5, "Step___w": 1}),
    ],
)
def test_the_state_has_poptorchs_names_and_scales(kind, settings, expected):
    model, options = Summed(), tilegrad.Options()
    options.anchorTensor("gradient", "Gradient___w")
    optimizer = kind([model.w], lr=0.1, loss_scaling=4, **settings)
    step = tilegrad.trainingModel(model, options, optimizer)
    assert step(torch.tensor([3.0])) == 3 and step.getAnchoredTensor("gradient") == 3 * 4
    saved = optimizer.state_dict()
    assert {name: x.item() for name, x in saved["ipu_state"].items()} == expected
    assert saved["ipu_param"]["lossScaling_FLOAT"] == 4


def test_the_algorithm_and_the_accumulators_type_may_change_after_compiling():
    model, x = Summed(), torch.tensor([2049.0, 2049.0])
    step = tilegrad.trainingModel(model, batched(1, 2), optim.Adam([model.w], lr=1))
    step(x)
    step.setOptimizer(optim.SGD([model.w], lr=1, accum_type=torch.float16))
    step(x)
    assert model.w.item() == pytest.approx(-2048, abs=1e-3)


def test_amsgrad_needs_bias_correction():
    model = Summed()
    optimizer = optim.AdamW([model.w], amsgrad=True, bias_correction=False)
    with pytest.raises(ValueError, match="non-amsgrad"):
        tilegrad.trainingModel(model, optimizer=optimizer)(torch.ones(1))


def test_a_new_optimizer_of_the_same_kind_goes_on_with_the_old_state():
    model, x = Summed(), torch.ones(1)
    step = tilegrad.trainingModel(model, optimizer=optim.SGD([model.w], 1, momentum=0.5))
    step(x)
    step.setOptimizer(later := optim.SGD([model.w], 2, momentum=0.5))
    step(x)
    assert model.w == 1 - 1 - 2 * 1.5 and later.state_dict()["ipu_state"]["Accl___w"] == 1.5
