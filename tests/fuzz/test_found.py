"""The faults that random programs have found, each at its smallest."""

import pytest
import torch

import tilegrad
from judges import Model, check_training


def decaying(parameters):
    return torch.optim.SGD(parameters, lr=0.1, weight_decay=0.5)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_weight_that_a_loop_keeps_from_the_loss_does_not_decay(turns):
    """Each turn moves the carries along by one, and the last carry never reaches the loss."""

    def forward(m, x):
        def turn(a, b, c, aside):
            return b * m.near, c * m.far, c, aside * m.aside

        return tilegrad.for_loop(turns, turn, [x, x + 1, m.start * 1, x + 2])[0].sum()

    weights = dict.fromkeys(("near", "far", "start", "aside"), torch.tensor([0.5, 1.5]))
    check_training(Model(forward, **weights), torch.randn(2), make_optimizer=decaying)
