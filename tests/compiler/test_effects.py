"""Effects of `forward` that a compiled step cannot repeat get an error."""

import pytest
import torch
from torch import nn

import tilegrad
from judges import Model

STATE = torch.get_rng_state()


@pytest.mark.parametrize(
    "change",
    [
        lambda m, y: y.data.mul_(2),
        lambda m, y: m.w.data[0].zero_(),
        lambda m, y: y.unsafe_chunk(2)[0].sigmoid_(),
        lambda m, y: torch.ops.aten._unsafe_view(y, (2, 1)).mul_(2),
        lambda m, y: setattr(m.w, "data", m.w.data * 2),
    ],
)
@pytest.mark.parametrize("mark", [lambda y: y, lambda y: tilegrad.identity_loss(y, "none")])
def test_a_hidden_change_to_a_saved_tensor_is_refused(change, mark):
    def forward(m):
        y = (m.w * m.w).exp()
        change(m, y)
        return mark(y.sum())

    with pytest.raises(tilegrad.Error, match=r"unseen by autograd, a tensor that \w+Backward"):
        tilegrad.trainingModel(Model(forward, w=torch.ones(2)))()


@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.unfold(0, 2, 1).mul_(2),
        lambda y: y.as_strided((2, 2), (1, 1)).add_(1),
        lambda y: y.expand(2, 3).masked_fill_(torch.eye(2, 3) > 0, 0),
    ],
)
def test_a_write_to_elements_that_share_memory_is_refused(write):
    model = Model(lambda m, x: write(x * 2))
    with pytest.raises(tilegrad.Error, match="a view whose elements share memory"):
        tilegrad.inferenceModel(model)(torch.ones(3))


def changed_after_assigning(m):
    y, other = m.w * 1, torch.ones(2)
    y.data = other
    other.add_(1)


@pytest.mark.parametrize(
    ("share", "phrase"),
    [
        (lambda m: setattr(m, "last", m.w.detach()), "last is assigned the memory of w"),
        (lambda m: setattr(m.last, "data", m.w.data), "last is assigned the memory of w"),
        (lambda m: setattr(m.w, "data", m.last), "w is assigned the memory of last"),
        (changed_after_assigning, "Assign a clone"),
        (lambda m: torch.utils.swap_tensors(*[-m.last for _ in range(3)][1:]), "swap_tensors"),
    ],
)
def test_memory_that_the_graph_cannot_share_is_refused(share, phrase):
    model = Model(lambda m: share(m) or m.w.sum(), {"last": torch.ones(2)}, w=torch.ones(2))
    with pytest.raises(tilegrad.Error, match=phrase):
        tilegrad.trainingModel(model)()


@pytest.mark.parametrize(
    ("act", "phrase"),
    [
        (lambda m: torch.set_rng_state(STATE), "the very tensor"),
        (lambda m: torch.default_generator.manual_seed(5), "Call torch.manual_seed"),
        (lambda m: torch.seed(), "each step draws new numbers"),
        (lambda m: torch.rand(2, generator=torch.Generator()), "of type Generator"),
        (lambda m: setattr(m.w, "grad", torch.ones(2)), "Assigning to `.grad`"),
        (lambda m: setattr(m, "head", nn.Linear(2, 2)), "creates the parameter head.weight"),
        (lambda m: m.double(), "converts a layer's parameters"),
    ],
)
def test_an_effect_that_a_step_cannot_repeat_is_refused(act, phrase):
    model = Model(lambda m: (act(m), m.w.sum())[1], w=torch.ones(2))
    with pytest.raises(tilegrad.Error, match=phrase):
        tilegrad.trainingModel(model)()


@pytest.mark.parametrize("comes_later", [False, True])
def test_reading_a_gradient_that_the_host_has_is_refused(comes_later):
    model = Model(lambda m: m.w.sum() * (1 if m.w.grad is None else 2), w=torch.ones(2))
    step = tilegrad.trainingModel(model)
    if comes_later:
        assert step() == 2
    model.w.grad = torch.ones(2)
    with pytest.raises(tilegrad.Error, match=r"(?s)reads w\.grad.*test_effects\.py"):
        step()
