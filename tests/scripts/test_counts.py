"""Results whose size comes from the data match eager PyTorch's, from one trace for all data."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tilegrad
from scripts.both_ways import counts, net

DATA = [[3, 1, 3, 0, 1, 1], [0, 0, 0, 0, 0, 0], [5, 4, 3, 2, 1, 0], [0, 0, 0, 2, 0, 0]]


def assigned(x):
    y = torch.zeros(3, 2, 2)
    y[x.view(3, 2) > 1] = torch.stack([x, -x], 1)[x > 1].float()
    return y


FUNCTIONS = {
    "nonzero": lambda x: x.view(3, 1, 2).nonzero(),
    "where": lambda x: torch.where(x.view(2, 3) > 1),
    "two masks": lambda x: torch.outer(x, x)[x > 1, x.flip(0) > 1],
    "assignment": assigned,
    "unique": lambda x: torch.unique(x.view(2, 3), return_inverse=True, return_counts=True),
    "unique of none": lambda x: x[x > 3].unique(return_counts=True),
    "unique booleans": lambda x: (x > 1).unique(return_inverse=True),
    "unique halves": lambda x: x.half().unique(),
    "unique with NaN": lambda x: x.float().where(x != 1, math.nan).unique(return_counts=True),
    "unique rows": lambda x: (x.view(3, 2) % 2).unique(True, True, True, dim=0),
    "runs": lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
    "bincount": lambda x: (x[x > 0].bincount(), x.bincount(x / 2, minlength=3)),
    "repeat_interleave": lambda x: x.view(2, 3).repeat_interleave(x[:3], 1),
    "one_hot": F.one_hot,
    "histc": lambda x: x.float().histc(4),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_trace_serves_all_data(name):
    run = tilegrad.inferenceModel(net(lambda m, x: FUNCTIONS[name](x)))
    for x in map(torch.tensor, DATA):
        assert_close(run(x), FUNCTIONS[name](x), equal_nan=True)
    assert counts(run) == (1, 1), run.explain()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (torch.bincount, "non-negative"),
        (F.one_hot, "out of"),
        (torch.repeat_interleave, "can not be negative"),
        (lambda x: (x + 1).log().histc(), "must be finite"),
    ],
)
def test_data_that_pytorch_refuses_is_an_error(function, cause):
    run = tilegrad.inferenceModel(net(lambda m, x: function(x)))
    run(torch.tensor([1, 2]))
    with pytest.raises(tilegrad.Error, match=cause):
        run(torch.tensor([-1, 2]))
