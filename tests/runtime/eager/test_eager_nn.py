"""Layers, modules and optimizers against PyTorch's."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch

import tilegrad
from runtime.eager.eager_judge import Model, leaves, listed, same, weighted_sum
from tilegrad import eager

random = np.random.default_rng(0)


def real(*shape):
    return random.normal(size=shape)


FLAT, LINE, PLANE, CUBE = real(3, 4), real(2, 4, 5), real(2, 4, 3, 3), real(1, 4, 2, 3, 2)
LABELS, CHANCES = np.array([3, 0, 1]), random.uniform(0.1, 0.9, (3, 4))
WORDS = real(3, 2, 4)
PADDING, FUTURE = np.array([[False, False, True], [False] * 3]), ~np.tri(3, dtype=bool)
PLAIN = (
    "ReLU ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Sigmoid LogSigmoid Tanh Hardtanh Hardswish"
)

LAYERS = [
    *((f"{name}()", FLAT) for name in f"{PLAIN} Softplus GLU PReLU Identity".split()),
    *(
        (f"Dropout{rank}(1.0)", x)
        for rank, x in [("", FLAT), ("1d", LINE), ("2d", PLANE), ("3d", CUBE)]
    ),
    ("Hardsigmoid()", np.array([-4.0, 4])),
    ("Threshold(0.2, 3)", FLAT),
    ("Softmax(0)", FLAT),
    ("LogSoftmax(dim=-1)", FLAT),
    ("Flatten()", PLANE),
    ("Unflatten(1, (2, 2))", FLAT),
    ("Upsample(scale_factor=2)", PLANE),
    ("Linear(4, 2)", FLAT),
    (
        "Sequential(nn.Linear(4, 2, bias=False), nn.ELU(2, True), nn.Linear(2, 2), nn.ReLU(True))",
        FLAT,
    ),
    ("Conv1d(4, 2, 3, 2, 1, groups=2)", LINE),
    ("Conv1d(4, 2, 2, padding='same', padding_mode='circular')", LINE),
    ("Conv2d(4, 2, (2, 3), padding=(0, 1), bias=False, padding_mode='reflect')", PLANE),
    ("Conv3d(4, 1, 2)", CUBE),
    ("ConvTranspose1d(4, 2, 2, 3, 1, 1, 2, dilation=2)", LINE),
    ("ConvTranspose2d(4, 1, 2, 2)", PLANE),
    ("ConvTranspose3d(4, 1, 1)", CUBE),
    ("MaxPool1d(2, 2, 0, 1, True, True)", LINE),
    ("AvgPool1d(3, 2, 1, False, False)", LINE),
    *((f"{name}Pool2d(2)", PLANE) for name in ("Max", "Avg", "AdaptiveAvg", "AdaptiveMax")),
    *((f"{name}Pool3d(2)", CUBE) for name in ("Max", "Avg", "AdaptiveAvg")),
    ("AdaptiveAvgPool1d(3)", LINE),
    ("Embedding(4, 2, padding_idx=-1)", LABELS),
    ("Embedding(4, 2, max_norm=0.5)", LABELS),
    ("BatchNorm1d(4, momentum=None)", LINE),
    ("BatchNorm2d(4)", PLANE),
    ("BatchNorm3d(4, affine=False, track_running_stats=False)", CUBE),
    ("InstanceNorm1d(4, affine=True, track_running_stats=True)", LINE),
    ("InstanceNorm2d(4)", PLANE[0]),
    ("InstanceNorm3d(4)", CUBE),
    ("LayerNorm((4, 5), bias=False)", LINE),
    ("GroupNorm(2, 4)", PLANE),
    ("RMSNorm(4)", FLAT),
    ("MultiheadAttention(4, 2)", WORDS, WORDS, WORDS, PADDING),
    ("MultiheadAttention(4, 2, batch_first=True, kdim=5, vdim=5)", real(2, 3, 4), LINE, LINE),
    ("MultiheadAttention(4, 1, bias=False)", FLAT, FLAT, FLAT, PADDING[0]),
    ("TransformerEncoderLayer(4, 2, 3, 0.0)", WORDS, FUTURE, PADDING),
    (
        "TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 3, 0.0, 'gelu', norm_first=True), 2, "
        "nn.LayerNorm(4), False)",
        WORDS,
    ),
    *((f"{name}Loss()", FLAT, CHANCES) for name in ("MSE", "L1", "Huber", "BCEWithLogits")),
    ("SmoothL1Loss(beta=0.5, reduction='sum')", FLAT, CHANCES),
    ("KLDivLoss(reduction='batchmean')", FLAT, CHANCES),
    ("BCELoss()", CHANCES, CHANCES[::-1].copy()),
    ("NLLLoss(ignore_index=0)", FLAT, LABELS),
    ("CrossEntropyLoss(T.arange(1.0, 5), label_smoothing=0.1)", FLAT, LABELS),
]


def twins(text):
    """The layer in both libraries, with the same random weights."""
    ours, theirs = (eval(f"nn.{text}", {"nn": T.nn, "T": T}).double() for T in (eager, torch))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    return ours, theirs


def train_then_evaluate(T, layer, arrays):
    for training in (True, True, False):
        inputs = leaves(T, arrays)
        results = listed(layer.train(training)(*inputs))
        weighted_sum(T, results).backward()
        yield copy.deepcopy([[y.detach() for y in results], [x.grad for x in inputs]])
    yield layer.state_dict(), [p.grad for p in layer.parameters()]


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case[0])
def test_layer(case):
    text, *arrays = case
    ours, theirs = twins(text)
    same(
        list(train_then_evaluate(eager, ours, arrays)),
        list(train_then_evaluate(torch, theirs, arrays)),
    )


@pytest.mark.parametrize(
    "case", [c for c in LAYERS if list(twins(c[0])[0].parameters())], ids=lambda case: case[0]
)
def test_compiled_layer(case):
    text, *arrays = case
    model = Model(lambda m, *x: weighted_sum(eager, listed(m.layer(*x))), layer=twins(text)[0])
    reference, inputs = copy.deepcopy(model), [eager.tensor(a) for a in arrays]
    step, optimizer = tilegrad.trainingModel(model), eager.optim.SGD(reference.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := reference(*inputs)).backward()
        optimizer.step()
        same(step(*inputs), loss)
    same(model.state_dict(), reference.state_dict())


def test_every_layer_has_a_case():
    containers = {
        "Module",
        "Parameter",
        "ModuleList",
        "ModuleDict",
        "ParameterList",
        "ParameterDict",
    }
    layers = {name for name in eager.nn.__all__ if name[0].isupper()} - containers
    layers.remove("OnnxModule")  # PyTorch lacks it, and it has tests of its own
    assert layers == {case[0].partition("(")[0] for case in LAYERS}


def family(T):
    nn, shared = T.nn, T.nn.Linear(1, 1)
    model = nn.Module()
    model.scale = nn.Parameter(T.ones(1))
    model.register_buffer("count", T.zeros(1).long())
    model.register_buffer("scratch", T.zeros(1), persistent=False)
    model.stack = nn.Sequential(OrderedDict(first=shared, norm=nn.BatchNorm1d(1)))
    model.listed = nn.ModuleList([nn.ReLU()]).append(shared)
    model.listed.insert(0, nn.PReLU())
    del model.listed[1]
    model.named = nn.ModuleDict({"a": nn.Linear(1, 1, bias=False), "b": nn.Tanh()})
    model.named.pop("b")
    model.weights = nn.ParameterList([T.ones(1), nn.Parameter(T.ones(2))])
    model.table = nn.ParameterDict({"w": T.ones(1)})
    return model


def test_members_are_found_in_pytorchs_order():
    def names(model):
        kinds = model.named_parameters, model.named_buffers, model.named_modules
        found = [[name for name, _ in members()] for members in (*kinds, model.named_children)]
        return (
            found,
            list(model.state_dict()),
            list(model.stack[1:].state_dict()),
            list(model.named),
        )

    assert names(family(eager)) == names(family(torch))


def test_modules_copy_convert_and_freeze(T):
    model = family(T)
    scale = model.scale
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.listed[-1] is twin.get_submodule("stack.first") is not model.listed[-1]
        assert isinstance(twin.scale, T.nn.Parameter)
        same(twin.state_dict(), model.state_dict())
    model.half().eval().requires_grad_(False).apply(lambda m: setattr(m, "seen", True))
    assert model.scale is scale and (scale.dtype, model.count.dtype) == (T.half, T.long)
    assert not (scale.requires_grad or model.stack.norm.training) and model.named["a"].seen
    with pytest.raises(TypeError):
        model.scale = T.ones(1)
    assert "(first): Linear(in_features=1, out_features=1, bias=True)" in repr(model)


def test_a_refused_state_dict_changes_nothing():
    layer = eager.nn.Linear(1, 1)
    before = copy.deepcopy(layer.state_dict())
    for message, state in [
        ("size mismatch for bias", {"weight": eager.ones(1, 1), "bias": eager.ones(2)}),
        ("Missing key.*bias", {"weight": eager.ones(1, 1)}),
        ("Unexpected key.*extra", {**before, "extra": eager.ones(1)}),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
    same(layer.state_dict(), before)
    assert layer.load_state_dict({}, strict=False).missing_keys == ["weight", "bias"]


def test_module_hooks(T):
    layer, x, seen = T.nn.Linear(1, 1, bias=False), T.ones(1, requires_grad=True), []
    T.nn.init.constant_(layer.weight, 2)
    handles = [
        layer.register_forward_pre_hook(lambda m, args: args[0] * 3),
        layer.register_forward_hook(lambda m, args, kwargs, y: y + 1, with_kwargs=True),
        layer.register_forward_hook(lambda m, args, y: y * 10, prepend=True),
        layer.register_full_backward_pre_hook(lambda m, out: (out[0] * 5,)),
        layer.register_full_backward_hook(lambda m, into, out: seen.extend([*into, *out])),
        layer.register_full_backward_hook(lambda m, into, out: (-into[0],)),
    ]
    (y := layer(x)).backward()
    assert (y.item(), x.grad.item(), [g.item() for g in seen]) == (61, -300, [100, 5])
    for handle in handles:
        handle.remove()
    assert layer(x).item() == 2


def test_gradient_clipping():
    def clipped(T):
        a, b = leaves(T, [FLAT, LINE])
        (a.square().sum() + b.sum()).backward()
        norm = T.nn.utils.clip_grad_norm_([a, b], 2)
        T.nn.utils.clip_grad_value_(a, 0.2)
        return norm, a.grad, b.grad

    same(clipped(eager), clipped(torch))
