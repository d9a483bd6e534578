"""A large vocabulary's layer and loss as one kernel, against eager PyTorch."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilegrad
from tilegrad.backends.cpu.library import release_memory

CLASSES = 33_001  # so that 600 rows take two turns
assert_close = partial(torch.testing.assert_close, equal_nan=True, check_dtype=False)


class Speller(nn.Module):
    def __init__(self, finish=torch.mean, bias=True, narrow=False, is_tied=False):
        super().__init__()
        self.table, self.head = nn.Embedding(CLASSES, 26), nn.Linear(26, CLASSES, bias)
        self.finish, self.narrow = finish, narrow
        if is_tied:
            self.table.weight = self.head.weight

    def forward(self, words, labels):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.narrow):
            logits = self.head(self.table(words)).to(self.head.weight.dtype).flatten(0, 1)
        return tilegrad.identity_loss(
            self.finish(F.cross_entropy(logits, labels.flatten(), reduction="none")), "none"
        )


def batch(length, ignored=0.1):
    words, labels = torch.randint(CLASSES, (2, 3, length))
    return words, labels.masked_fill(torch.rand(3, length) < ignored, -100)


def check(model, batches, error=1e-5, options=None):
    """Says whether the kernel was used."""
    judge = copy.deepcopy(model).to(torch.float32 if model.narrow else torch.float64)
    step = tilegrad.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=8))
    for given in batches:
        judge.load_state_dict(model.state_dict())
        judge.zero_grad()
        (loss := judge(*given)).backward()
        assert_close(step(*given), loss, rtol=error, atol=0)
        for new, old in zip(model.parameters(), judge.parameters(), strict=True):
            change = torch.zeros_like(old) if old.grad is None else 8 * old.grad
            allowed = error * change.nan_to_num().abs().max().item()
            assert_close(new, old - change, rtol=1e-6, atol=allowed)
    return "OutputLayer" in step.compilationStages(*batches[0])[-1][1]


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("settings", [{}, {"bias": False, "is_tied": True}])
def test_it_trains_as_eager_does_with_any_length_and_any_labels(settings, narrow):
    batches = batch(200), batch(1, ignored=0), batch(40, ignored=0.85), batch(5, ignored=1)
    assert check(Speller(narrow=narrow, **settings), batches, 2**-6 if narrow else 1e-5)


@pytest.mark.parametrize("frozen", ["table", "head"])
def test_it_gives_only_the_gradients_that_are_needed(frozen):
    model = Speller(lambda losses: (losses * torch.arange(len(losses))).mean())
    model.get_submodule(frozen).requires_grad_(False)
    assert check(model, [batch(9)])


def test_a_loss_whose_gradient_depends_on_it_keeps_its_logits():
    assert not check(Speller(lambda losses: losses.square().mean()), [batch(9)])


def test_a_nan_in_an_ignored_row_reaches_the_weights():
    model, (words, labels) = Speller(), batch(9)
    model.table.weight.data[words[1, 4]], labels[1, 4] = torch.nan, -100
    assert check(model, [(words, labels)])
    assert model.head.weight.isnan().all()


def test_a_bad_label_changes_nothing():
    model, (words, labels) = Speller(), batch(9)
    before, labels[2, 3] = copy.deepcopy(model.state_dict()), CLASSES
    with pytest.raises(tilegrad.Error, match="label is out of range"):
        tilegrad.trainingModel(model)(words, labels)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_logits_are_not_stored():
    step, given = tilegrad.trainingModel(Speller()), batch(700, ignored=0)
    step.compile(*given)
    gc.collect()  # a session that goes takes the arena with it
    release_memory()
    step(*given)
    assert 0 < release_memory() < 2100 * CLASSES * 4 / 3
