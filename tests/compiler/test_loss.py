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
        (lambda w: 0.5 * mse(w), 3),
        (lambda w: {"part": (a := mse(w)), "total": 0.5 * a - w}, 2),
        (lambda w: ((a := w * w), (b := w * 4), (total := a + b), total.sqrt(), b / 2), 10),
        (lambda w: ((a := mse(w)).exp(), a, a.view(1)), 6),
        (lambda w: (w * w * 2, l1(w).detach()), 12),
        (lambda w: (w * w * 2, [l1(w), 0][1]), 12),
        (lambda w: (w.expand(2), mse(w).detach()), 6),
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


@pytest.mark.parametrize(
    "forward",
    [
        lambda w: identity_loss(w * 2, "sum") + w * w,
        lambda w: (identity_loss(w * w, "sum"), identity_loss(w * 2, "sum")),
    ],
)
def test_terms_beside_the_last_identity_loss_draw_a_warning(forward):
    with pytest.warns(UserWarning, match="not trained on"):
        assert gradient(forward) == 2


def test_a_statistic_that_follows_the_loss_is_no_candidate():
    def forward(m):
        loss = m.w * m.w
        with torch.no_grad():
            m.total += loss * m.w
        return loss, m.total

    model = Model(forward, {"total": torch.zeros(())}, w=torch.tensor(3.0))
    tilegrad.trainingModel(model, optimizer=sgd(model.parameters()))()
    assert model.w.item() == pytest.approx(2.4)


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
