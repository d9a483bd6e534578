"""Forks and exits neither hang nor corrupt."""

import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import tilegrad
from judges import Model, Summed, check_training, regression

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.mark.parametrize("on_simulator", [False, True])
def test_forked_workers_use_an_executor_while_the_parent_trains(on_simulator, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    options, x = tilegrad.Options().useIpuModel(on_simulator), torch.randn(4, 64, 300)
    teacher = nn.Linear(300, 300).requires_grad_(False)
    (labeller := tilegrad.inferenceModel(teacher, options))(x[0])
    twins = check_training(regression(nn.Linear(300, 300)), x[0], x[0], options=options, steps=1)
    loader = torch.utils.data.DataLoader(
        x,
        batch_size=None,
        collate_fn=lambda row: (row, labeller(row)),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    for row, labels in loader:
        torch.testing.assert_close(labels, teacher(row))
        twins.check(row, labels)


def test_a_fork_while_another_thread_is_in_a_step():
    inside, forked, parent = threading.Event(), threading.Event(), os.getpid()

    class Waiting(nn.Module):
        def forward(self, x):
            if x.item() and os.getpid() == parent:
                inside.set()
                forked.wait(60)
            return x

    model = Model(lambda m, x: m.body(m.wait(x)), body=Summed(), wait=tilegrad.CPU(Waiting(), "w"))
    (step := tilegrad.trainingModel(model))(torch.zeros(1))
    (thread := threading.Thread(target=step, args=[torch.ones(1)])).start()
    assert inside.wait(60)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(0 if step(torch.full((1,), 3.0)) == 3 else 1)
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0 and model.body.w.item() == pytest.approx(0.99)


PROGRAM = """
import threading, tilegrad
from tilegrad import eager

class Model(eager.nn.Linear):
    def forward(self, x):
        return super().forward(x).sum()

options = [tilegrad.Options().useIpuModel(i == 1).deviceIterations(50) for i in range(3)]
steps = [tilegrad.trainingModel(Model(300, 300), each) for each in options]
x = eager.ones(50, 300)
for step in steps:
    step(x)

def for_ever():
    while True:
        steps[-1](x)

threading.Thread(target=for_ever, daemon=True).start()
steps[0](x)
print("done")
"""


def test_exit_without_destroy_even_in_the_middle_of_a_step():
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=120)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"done\n", b"")
