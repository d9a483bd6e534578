"""Every layer of `torch.nn`, with the options that PyTorch's own tests construct it with."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing._internal.common_modules import module_db

import tilegrad
from judges import Model, Twins, check_training, tensors_in

RANDOM = ("Dropout", "RReLU")


def detached(nested):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, nested)


def trained_on_everything(layer, sample):
    """The layer's float inputs are weights too, so that their gradients are compared."""
    given = [*sample.args, *sample.kwargs.values()]
    learned = {
        str(i): x.detach() for i, x in enumerate(given) if getattr(x, "requires_grad", False)
    }

    def forward(m, *inputs):
        inputs = [m.learned[str(i)] * 1 if str(i) in learned else x for i, x in enumerate(inputs)]
        keywords = dict(zip(sample.kwargs, inputs[len(sample.args) :], strict=True))
        results = tensors_in(m.layer(*inputs[: len(sample.args)], **keywords))
        total = sum((y.flatten() * torch.arange(y.numel()).sin()).mean() for y in results)
        return results, tilegrad.identity_loss(total * m.scale, "none")

    members = {"layer": layer, "learned": nn.ParameterDict(learned), "scale": torch.ones(())}
    return Model(forward, **members), detached(given)


@pytest.mark.parametrize(
    "info",
    [m for m in module_db if m.module_cls.__module__.startswith("torch.nn")],
    ids=lambda info: info.name,
)
def test_layer(info):
    warnings.simplefilter("ignore")
    samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=True)
    compared = 0
    for sample in samples[:: len(samples) // 8 + 1]:
        args, kwargs = detached((sample.constructor_input.args, sample.constructor_input.kwargs))
        if "_random_samples" in kwargs:
            kwargs["_random_samples"] = kwargs["_random_samples"].float()
        layer = info.module_cls(*args, **kwargs)
        given = (*sample.forward_input.args, *sample.forward_input.kwargs.values())
        if not all(x.numel() for x in tensors_in(given)):
            continue
        with torch.no_grad():  # gives lazy layers their weights
            layer(
                *copy.deepcopy(detached(sample.forward_input.args)), **sample.forward_input.kwargs
            )
        for part in layer.modules():
            part.train(not any(word in type(part).__name__ for word in RANDOM))
            part.__dict__.update(
                {"dropout": 0.0} if isinstance(vars(part).get("dropout"), float) else {}
            )
        if "LPPool" in info.name or "KLDiv" in info.name:  # these are defined for positive numbers
            for x in tensors_in(given):
                x.data.nan_to_num_().abs_().add_(0.1)
        model, inputs = trained_on_everything(layer, sample.forward_input)
        Twins(model, rtol=1e-3, atol=1e-4).check(*inputs)
        compared += 1
    assert compared


def summed(layer):
    def forward(m, x, *rest):
        return sum(y.square().mean() for y in tensors_in(m.layer(x, *rest)))

    return Model(forward, layer=layer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(3, 4, num_layers=2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, proj_size=2),
        lambda: nn.LSTM(3, 4, bias=False, proj_size=2),
        lambda: nn.RNN(3, 4, num_layers=3, nonlinearity="relu", bias=False),
    ],
)
def test_recurrent_layers_give_a_graph_of_one_size(make):
    step = check_training(summed(make()), torch.randn(2, 5, 3)).step
    stages = [step.compilationStages(torch.randn(n, n, 3))[-1][1] for n in (5, 50)]
    assert stages[0].count("\n") == pytest.approx(stages[1].count("\n"), abs=2)
