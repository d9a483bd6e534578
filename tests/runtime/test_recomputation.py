import subprocess
import sys
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, batched


def trained(checkpoint):
    def forward(m, x):
        skip = x = m.stem(x)
        for block in m.blocks:
            x = checkpoint(x + block(x))
        return (x * skip).square().mean()

    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4))
        for _ in range(3)
    ]
    model = Model(forward, stem=nn.Linear(2, 4), blocks=nn.ModuleList(blocks))
    step = tilegrad.trainingModel(model, batched(2).randomSeed(1))
    step(x := torch.randn(12, 2))
    return model.state_dict(), step.compilationStages(x)[-1][1]


def test_it_computes_again_with_the_same_masks_and_counts_statistics_once():
    (plain, plain_graph), (recomputed, graph) = (
        trained(tilegrad.nop),
        trained(tilegrad.recomputationCheckpoint),
    )
    assert_close(recomputed, plain)
    assert graph.count("SeededDropout") == plain_graph.count("SeededDropout") + 3


def test_results_have_the_form_of_the_arguments():
    x, mark = torch.ones(1), tilegrad.recomputationCheckpoint
    assert [mark(x), mark(x, x), mark([x]), mark((x,))] == [x, (x, x), [x], (x,)]


def test_it_lowers_the_peak_memory():
    tool = Path(__file__).parents[2] / "tools" / "recomputation_memory.py"
    lines = subprocess.check_output([sys.executable, tool], text=True).splitlines()
    plain, recomputed = (float(line.split()[-2]) for line in lines)
    assert recomputed < plain / 2
