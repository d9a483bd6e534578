"""A NaN at any position reaches the results and the weights, as it does in PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file
from torch.testing import assert_close

import tilegrad
from judges import Model
from tests.fuzz.optimizers import Recipe
from tests.runtime.interchange.onnx_models import session_of

LENGTH = 40  # two vectors of the widest instruction set, and a remainder
RAMP = torch.linspace(-1, 1, LENGTH)
GROUPS = torch.arange(LENGTH) % 3


def attend(query, key, value, **settings):
    parts = (x.view(1, 1, 20, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(*parts, **settings)


def recur(kind, x, gates, states=1):
    weights = [RAMP.repeat(gates)[: gates * 2 * n].view(-1, n) for n in (10, 2)]
    state = [torch.zeros(1, 2, 2)] * states
    arguments = weights, False, 1, 0.0, True, False, False
    return kind(x.view(2, 2, 10), state if states > 1 else state[0], *arguments)[0]


FAMILIES = {
    "rectifiers": {
        "relu": F.relu,
        "fused relu": lambda x: (x * 2 + 1).relu() * 3,
        "relu of a product": lambda x: F.linear(x.view(20, 2), RAMP[:6].view(3, 2)).relu(),
        **{name: getattr(F, name) for name in ("relu6", "leaky_relu", "elu", "hardtanh")},
        **{name: getattr(F, name) for name in ("hardsigmoid", "hardswish", "softshrink")},
        "hardshrink": F.hardshrink,
        "threshold": lambda x: F.threshold(x, 0.1, 2),
        "prelu": lambda x: F.prelu(x, RAMP[:1]),
    },
    "saturating": {
        **{name: getattr(F, name) for name in ("gelu", "silu", "mish", "softplus", "logsigmoid")},
        **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "erf", "erfc", "exp")},
        **{name: getattr(torch, name) for name in ("expm1", "abs", "sign", "round")},
        "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
        "fused": lambda x: (x.tanh() + 1).sigmoid().sqrt(),
    },
    "bounds": {
        "clamp": lambda x: x.clamp(-0.5, 0.5),
        "clamp_min": lambda x: x.clamp(min=0),
        "clamp_max": lambda x: x.clamp(max=0),
        "as a lower bound": lambda x: RAMP.clamp(min=x),
        "as both bounds": lambda x: RAMP.clamp(x, x + 1),
        "maximum": lambda x: torch.maximum(x, RAMP),
        "maximum, second": lambda x: torch.maximum(RAMP, x),
        "maximum with a scalar": lambda x: torch.maximum(RAMP[20], x),
        "minimum": lambda x: torch.minimum(x, RAMP),
        "minimum, second": lambda x: torch.minimum(RAMP, x),
        "minimum, broadcast": lambda x: torch.minimum(x[:, None], RAMP[:9]),
        "float16": lambda x: torch.maximum(x.half(), RAMP.half()).relu().float(),
        "logaddexp": lambda x: torch.logaddexp(x, RAMP),
        "hypot": lambda x: torch.hypot(x, RAMP),
    },
    "extremes": {
        **{name: getattr(torch, name) for name in ("max", "min", "amax", "amin", "median")},
        "amax of columns": lambda x: x.view(2, 20).amax(0),
        "amin of rows": lambda x: x.view(2, 20).amin(1),
        "max along": lambda x: x.view(2, 20).max(1).values,
        "min along": lambda x: x.view(2, 20).min(0).values,
        "aminmax": lambda x: torch.stack(x.detach().aminmax()) + x[:2],
        "largest magnitude": lambda x: x.norm(torch.inf),
        "logsumexp": lambda x: x.logsumexp(0),
        "scattered": lambda x: RAMP[:3].scatter_reduce(0, GROUPS, x, "amax"),
        "scattered onto": lambda x: x.scatter_reduce(0, GROUPS, RAMP, "amin"),
        "bag": lambda x: F.embedding_bag(torch.arange(20).view(2, 10), x.view(20, 2), mode="max"),
    },
    "orders": {
        "sort": lambda x: x.sort().values,
        "topk": lambda x: x.topk(3).values,
        "topk beside infinity": lambda x: F.pad(x, (1, 1), value=torch.inf).topk(1).values,
        "sort beside infinity": lambda x: F.pad(x, (1, 1), value=torch.inf).sort().values[-1],
        "smallest": lambda x: x.topk(3, largest=False).values,
        "kthvalue": lambda x: x.kthvalue(LENGTH).values,
        "cummax": lambda x: x.cummax(0).values,
        "cummin": lambda x: x.cummin(0).values,
        "argmax": lambda x: x[x.argmax()[None]],
    },
    "pools": {
        "1d": lambda x: F.max_pool1d(x.view(1, 1, -1), 3, 2, 1),
        "2d": lambda x: F.max_pool2d(x.view(1, 1, 2, 20), 2),
        "2d, padded": lambda x: F.max_pool2d(x.view(1, 2, 4, 5), 3, 2, 1, ceil_mode=True),
        "3d": lambda x: F.max_pool3d(x.view(1, 1, 2, 4, 5), 2, 1),
        "beside infinity": lambda x: F.max_pool1d(F.pad(x[None], (1, 1), value=torch.inf), 42),
        "adaptive": lambda x: F.adaptive_max_pool2d(x.view(1, 1, 5, 8), (2, 3)),
        "adaptive 3d": lambda x: F.adaptive_max_pool3d(x.view(1, 1, 2, 4, 5), 1),
        "fractional": lambda x: F.fractional_max_pool2d(
            x.view(1, 1, 5, 8), 2, (3, 4), _random_samples=RAMP[-3:-1].view(1, 1, 2)
        ),
    },
    "softmax": {
        "softmax": lambda x: x.view(2, 20).softmax(1),
        "of columns": lambda x: x.view(2, 20).softmax(0),
        "log_softmax": lambda x: x.log_softmax(0),
        "cross_entropy": lambda x: F.cross_entropy(x.view(2, 20), GROUPS[:2], reduction="none"),
        "ignored": lambda x: F.cross_entropy(x.view(2, 20), GROUPS[:2], ignore_index=0),
        "smoothed": lambda x: F.cross_entropy(x.view(2, 20), GROUPS[:2], label_smoothing=0.1),
        "with logits": lambda x: F.binary_cross_entropy_with_logits(x, RAMP.abs()),
        "huber": lambda x: F.huber_loss(x, RAMP),
        "margin": lambda x: F.multi_margin_loss(x.view(2, 20), GROUPS[:2]),
    },
    "attention": {
        "query": lambda x: attend(x, RAMP, RAMP),
        "key": lambda x: attend(RAMP, x, RAMP),
        "value": lambda x: attend(RAMP, RAMP, x),
        "causal": lambda x: attend(x, x, x, is_causal=True),
        "bias": lambda x: attend(RAMP, RAMP, RAMP, attn_mask=x[:20] + x[20:, None]),
    },
    "layers": {
        "layer_norm": lambda x: F.layer_norm(x.view(2, 20), (20,)),
        "batch_norm": lambda x: F.batch_norm(x.view(2, 2, 10), None, None, training=True),
        "normalize": lambda x: F.normalize(x.view(2, 20)),
        "std": lambda x: x.view(2, 20).std(1),
        "renorm": lambda x: x.view(2, 20).renorm(2, 0, 1),
        "convolution": lambda x: F.conv1d(x.view(1, 1, -1), RAMP[:6].view(2, 1, 3)).relu(),
        "lstm": lambda x: recur(torch.lstm, x, 4, states=2),
        "gru": lambda x: recur(torch.gru, x, 3),
        "rnn": lambda x: recur(torch.rnn_relu, x, 1),
    },
}


PYTORCH_DROPS_IT = {"bag", "margin", "causal"}
OPTIMIZERS = {
    "SGD": Recipe("SGD", [{"lr": 0.1, "momentum": 0.9}], None),
    "AMSGrad": Recipe("Adam", [{"amsgrad": True}], None),
    "centered": Recipe("RMSprop", [{"centered": True}], None),
    **{kind: Recipe(kind, [{}], None) for kind in ("AdamW", "Adamax", "RAdam", "Adadelta")},
    "LAMB": Recipe("LAMB", [{"lr": 0.1, "betas": (0.9, 0.9), "eps": 0.1, "weight_decay": 0}], {}),
    "clipping": Recipe("SGD", [{"lr": 0.1}], {"max_grad_norm": 1}),
}


def compiled(options):
    def wrap(model, optimizer, folder):
        step, first = tilegrad.trainingModel(model, options, optimizer), copy.deepcopy(model)

        def from_the_start(x):
            model.load_state_dict(first.state_dict())
            optimizer.state.clear()
            return step(x)[0], model.state_dict()

        return from_the_start

    return wrap


def exported(model, optimizer, folder):
    step = tilegrad.trainingModel(model, optimizer=optimizer)
    step.exportTrainingGraph(folder / "step.onnx", RAMP)
    session, state = session_of(folder / "step.onnx"), load_file(folder / "step.safetensors")
    names, outputs = list(model.state_dict()), [y.name for y in session.get_outputs()]
    results = [name for name in outputs if name.startswith("output")]

    def from_the_start(x):
        ys = session.run([*results, *(f"{k}.next" for k in names)], {"args.0": x.numpy(), **state})
        tensors = map(torch.tensor, ys)
        return [{name: next(tensors) for name in names} for _ in range(2)]

    return from_the_start


BACK_ENDS = {
    "native": compiled(tilegrad.Options()),
    "standard": compiled(tilegrad.Options().useNativeKernels(False)),
    "simulator": compiled(tilegrad.Options().useIpuModel(True)),
    "export": exported,
}


def forward(m, x):
    """Each function has its own weight, which starts at zero."""
    x = x.view(LENGTH)
    results = {name: f(x + getattr(m, name)) for name, f in m.functions.items()}
    return results, tilegrad.identity_loss(sum(y.sum() for y in results.values()), "none")


def check_every_position(functions, recipe, back_end, folder):
    first = Model(forward, functions=functions, **dict.fromkeys(functions, torch.zeros(LENGTH)))
    model, numbers = copy.deepcopy(first), torch.randn(LENGTH)
    step = BACK_ENDS[back_end](model, recipe.compiled(list(model.parameters())), folder)
    for is_nan in torch.eye(LENGTH, dtype=torch.bool):
        x, eager = numbers.masked_fill(is_nan, torch.nan), copy.deepcopy(first)
        expected, loss = eager(x)
        loss.backward()
        recipe.clip([w.grad for w in eager.parameters()])
        recipe.eager(list(eager.parameters())).step()
        results, weights = step(x)
        for name, weight in eager.state_dict().items():
            assert results[name].isnan()[expected[name].isnan()].all(), name
            assert weights[name].isnan()[weight.isnan()].all(), name
            if name not in PYTORCH_DROPS_IT:
                assert_close(results[name], expected[name], equal_nan=True, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_operators_pass_it_on(family, back_end, tmp_path):
    check_every_position(FAMILIES[family], OPTIMIZERS["SGD"], back_end, tmp_path)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_updates_pass_it_on(optimizer, back_end, tmp_path):
    check_every_position({"square": torch.square}, OPTIMIZERS[optimizer], back_end, tmp_path)
