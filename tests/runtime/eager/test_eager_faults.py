"""Mistakes give a clear `tilegrad.Error` and lose nothing. Models can be copied."""

import builtins
import copy
import pickle

import numpy as np
import pytest
import torch

import tilegrad
from runtime.eager.eager_judge import Model, same
from tilegrad import eager
from tilegrad.eager import nn

MISTAKES = {
    "nn.Linear(5, 2)(x)": r"takes 5 features, but its input has the size \[3, 4\]",
    "nn.Linear(4, 2)(None)": r"linear cannot take \(None, float32\[2, 4\]",
    "nn.BatchNorm1d(3)(x)": "for 3 channels",
    "nn.GroupNorm(1, 1)(x)": "for 1 channels",
    "nn.MaxPool1d(9)(x)": "kernel is larger",
    "nn.Embedding(5, 3)(i > 0)": "integer indices",
    "nn.ReLU(1, 2)": r"ReLU\(inplace\): too many",
    "nn.Sequential(nn.ReLU)": "not the class ReLU",
    "nn.Module()()": "missing the required `forward`",
    "nn.Linear(4, 2).load_state_dict('weights.pt')": "a dict of tensors",
    "nn.Linear(4, 2).get_parameter('training')": "not an nn.Parameter",
    "nn.Linear(4, 2).add_module('a.b', None)": "has a dot",
    "F.cross_entropy(x, i, T.ones(3))": "there are 4 classes",
    "F.nll_loss(x, i, T.ones(5))": "there are 4 classes",
    "F.cross_entropy(x, i, label_smoothing=2.0)": "not from 0 to 1",
    "F.cross_entropy(x, i, reduction='average')": r"Use \['none'",
    "T.optim.SGD(nn.Linear(4, 2))": r"model.parameters\(\)",
    "T.optim.SGD([x], lr=-1)": "Invalid lr",
    "T.tensor([300], dtype=T.uint8)": "do not fit uint8",
    "T.tensor([[1, 2], [3]])": "not a rectangular array",
    "T.zeros(-1)": "zeros cannot take",
    "T.zeros(2.5)": "must be integers",
    "T.randn(2, dtype=T.int64)": "use randint",
    "T.stack([1, 2])": "Only tensors can be joined",
    "T.stack([x, i])": r"the sizes \[\[3, 4\], \[3\]\]",
    "x.view(5, -1)": r"shape \[5, -1\] is invalid",
    "x.repeat_interleave(i, 1)": "one count or 4",
    "x[::-1]": "greater than zero",
    "x.requires_grad_().sum().backward(1.0)": "must be tensors",
}


def made(T, mistake):
    names = {"T": T, "nn": T.nn, "F": T.nn.functional, "x": T.ones(3, 4), "i": T.arange(3)}
    return eval(mistake, names)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_has_the_built_in_type_that_pytorch_raises(mistake):
    with pytest.raises(Exception) as theirs:
        made(torch, mistake)
    kind = next(kind for kind in theirs.type.__mro__ if kind in vars(builtins).values())
    with pytest.raises(tilegrad.Error, match=MISTAKES[mistake]) as ours:
        made(eager, mistake)
    # For an operator without a kernel, PyTorch raises a subclass of RuntimeError.
    assert isinstance(ours.value, RuntimeError if kind is NotImplementedError else kind)


def test_what_only_pytorch_can_do_is_refused_with_a_way_out():
    with pytest.raises(tilegrad.Error, match="from_dlpack"):
        eager.mul(eager.ones(2), torch.ones(2))
    with pytest.raises(tilegrad.Error, match="vector_norm"):
        eager.linalg.norm(eager.ones(2, 2), 2)
    with pytest.raises(tilegrad.Error, match="wraps a tensor"):
        nn.Parameter(np.ones(2))
    with pytest.raises(tilegrad.Error, match="not one of the 5 embeddings"):
        nn.Embedding(5, 3, padding_idx=5)


def test_a_list_of_floats_is_not_truncated_to_the_integers_it_meets():
    same(eager.arange(2).add([1, 2.5]), torch.arange(2) + torch.tensor([1, 2.5]))


def test_the_usual_opening_and_evaluation_of_a_script(T):
    assert T.cuda.is_available() == (T.cuda.device_count() > 0)
    layer = T.nn.Sequential(T.nn.Linear(2, 2))
    assert layer.get_parameter("0.bias") is layer[0].bias and "bias" in dir(layer[0])
    for mode in (True, False):
        with T.inference_mode(mode):
            assert layer(T.ones(2)).requires_grad != mode
    assert not T.inference_mode(lambda: layer(T.ones(2)))().requires_grad


def test_a_shallow_copy_shares_storage(T):
    x = T.zeros(2)
    copy.copy(x).add_(1)
    assert x.tolist() == [1, 1] and copy.copy(x.requires_grad_()).requires_grad


def test_a_tensor_type_can_be_pickled():
    assert pickle.loads(pickle.dumps(eager.LongTensor)) is eager.LongTensor


def classify(model, tokens, labels):
    return nn.functional.cross_entropy(model.layers(tokens), labels)


def trainer():
    eager.manual_seed(0)
    layers = nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)
    model = Model(classify, layers=nn.Sequential(*layers))
    optimizer = eager.optim.Adam(model.parameters(), lr=0.1)
    return tilegrad.trainingModel(model, tilegrad.Options().randomSeed(1), optimizer)


def batch(tokens=(0, 1, 4), labels=(2, 0, 1)):
    return eager.tensor(tokens), eager.tensor(labels)


def test_a_failed_step_leaves_no_trace():
    step, undisturbed = trainer(), trainer()
    for bad in [batch((0, 1, 5)), batch((0, -1, 2)), batch(labels=(0, 3, 0)), batch(labels=[0])]:
        same(step(*batch()), undisturbed(*batch()), 0, 0)
        with pytest.raises(tilegrad.Error, match=r"out of range|do not match"):
            step(*bad)
        same(step.model.state_dict(), undisturbed.model.state_dict(), 0, 0)
    same(step(*batch()), undisturbed(*batch()), 0, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_executor_goes_on_from_the_same_state_and_shares_none(duplicate):
    step = trainer()
    step.model.layers[2].eval()
    step(*batch())
    twin, halfway = duplicate(step), copy.deepcopy(step.model.state_dict())
    step(*batch())
    same(twin.model.state_dict(), halfway, 0, 0)
    twin(*batch())
    same(twin.model.state_dict(), step.model.state_dict(), 0, 0)
    assert not twin.model.layers[0].weight.equal(halfway["layers.0.weight"])
