"""Which value a model trains on. With w = 3 and SGD at 0.1, each gradient is worked out by hand."""

import pytest
import torch
import torch.nn.functional as F

import tilegrad
from judges import Model, sgd
from tilegrad import identity_loss

ZERO = torch.zeros(())


def mse(w):
    return F.mse_loss(w, ZERO)  # gradient 6


def l1(w):
    return F.l1_loss(w, ZERO)  # gradient 1


def gradient(forward):
    model = Model(lambda m: forward(m.w), w=torch.tensor(3.0))
    tilegrad.trainingModel(model, optimizer=sgd(model.parameters()))()
    return pytest.approx((3 - model.w.item()) / 0.1, rel=1e-5)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda w: (w * 5, mse(w)), 6),
        (lambda w: mse(w) + l1(w), 7),
        (lambda w: ((a := mse(w)), a + 2 * l1(w)), 8),
        (lambda w: (mse(w), identity_loss(w * 4, "sum")), 4),
        (lambda w: identity_loss(mse(w) + identity_loss(w, "none"), "mean"), 7),
        (lambda w: identity_loss(w.expand(4) * 2, "mean"), 2),
        (lambda w: 2 * identity_loss(w * w, "none"), 6),
        (lambda w: (mse(w), w.expand(2))[1], 6),
        (lambda w: (w * 5, w.detach() * 2), 5),
        (lambda w: (mse(w), l1(w.detach())), 6),
        (lambda w: F.mse_loss(w.expand(2), ZERO.expand(2), reduction="none").sum(), 12),
    ],
)
def test_the_loss_is_found(forward, expected):
    assert gradient(forward) == expected


def test_a_scaled_loss_trains_on_what_is_returned_and_says_so():
    with pytest.warns(UserWarning, match="PopTorch would ignore"):
        assert gradient(lambda w: 0.5 * mse(w)) == 3


def test_terms_after_identity_loss_draw_a_warning():
    with pytest.warns(UserWarning, match="not trained on"):
        assert gradient(lambda w: identity_loss(w * 2, "sum") + w * w) == 2


@pytest.mark.parametrize(
    ("forward", "phrase"),
    [
        (lambda w: w.expand(2) * 2, r"(?s)Couldn't find a loss in graph.*judges.py:\d+"),
        (lambda w: (mse(w), l1(w)), r"(?s)Multiple independent losses found in graph.*l1_loss"),
        (lambda w: (w * 2, w * 3), "Multiple independent losses found in graph"),
        (lambda w: identity_loss(w.expand(2), "none"), r"(?s)must be a scalar.*test_loss.py:\d+"),
        (lambda w: identity_loss(w, "max"), "reduction must be"),
    ],
)
def test_an_unclear_loss_is_refused(forward, phrase):
    with pytest.raises(tilegrad.Error, match=phrase):
        gradient(forward)


def test_identity_loss_works_eagerly():
    x = torch.tensor([1.0, 3.0])
    assert [identity_loss(x, how).tolist() for how in ("sum", "mean", "none")] == [4, 2, [1, 3]]
