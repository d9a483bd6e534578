"""A tiny step repeats its bundle's latest call, while everything lies where it did."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilegrad
from own_loop.with_and_without import compare, gradients
from tilegrad.backends.cpu.executable import CpuExecutable


class Classifier(nn.Linear):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x), labels)


@pytest.fixture
def session_runs(monkeypatch):
    runs, run = [], CpuExecutable._run_session
    monkeypatch.setattr(CpuExecutable, "_run_session", lambda self: runs.append(1) or run(self))
    return runs


def test_it_follows_eager_through_new_storage_and_a_failure(session_runs):
    model = Classifier(5, 3)
    twin, step = copy.deepcopy(model), tilegrad.trainingModel(model)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.01)

    def runs_in_three_steps():
        session_runs.clear()
        for _ in range(3):
            batch = torch.randn(4, 5), torch.randint(3, (4,))
            optimizer.zero_grad()
            (loss := twin(*batch)).backward()
            optimizer.step()
            assert step(*batch).item() == pytest.approx(loss.item(), rel=1e-5)
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
        return len(session_runs)

    assert runs_in_three_steps() == 1
    model.weight.data = model.weight.data.clone()
    assert runs_in_three_steps() == 1
    with pytest.raises(tilegrad.Error, match="a label is out of range"):
        step(torch.randn(4, 5), torch.tensor([0, 1, 2, 3]))
    assert runs_in_three_steps() == 0


def test_a_result_that_no_node_makes_is_fresh_too():
    class Echo(nn.Linear):
        def forward(self, x):
            return super().forward(x), x

    step = tilegrad.inferenceModel(model := Echo(5, 3))
    for x in torch.randn(3, 4, 5):
        torch.testing.assert_close(step(x), model(x))


def test_a_step_that_clips_its_gradients_is_repeated_too(session_runs):
    def script(jit):
        optimizer = torch.optim.AdamW((model := Classifier(5, 3)).parameters())

        @jit
        def step(x, labels):
            optimizer.zero_grad()
            model(x, labels).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return norm

        norms = [step(torch.randn(4, 5), torch.randint(3, (4,))) for _ in range(5)]
        return norms, model.state_dict(), gradients(model)

    compare(script)
    assert len(session_runs) == 1
