"""A script is a random model with habits, which the host edits between calls."""

import random
import warnings

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import keystr, tree_leaves_with_path

import tilegrad
from tests.fuzz.comparison import Verdict
from tests.fuzz.habits import HABITS, WIDTH, a_counter, a_recurrent_state, pythons_chance

CALLS, ROWS = 6, 5
ROUNDINGS, MARGIN = 8, 4
"""The error allowed: so many roundings, and so many times PyTorch's own."""
_UNREPEATABLE = {a_counter, a_recurrent_state, pythons_chance}


class Model(nn.Module):
    def __init__(self, dtype, given_draws):
        super().__init__()
        self.members, self.layers, self.dtype = nn.ModuleList(), [], dtype
        self.kept, self.draws, self.given_draws = {}, [], given_draws

    def adopt(self, module):
        """All types hold its weights exactly."""
        self.members.append(module.bfloat16().half().to(self.dtype))
        return module

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return (x - 0.5).square().mean()


class Script:
    def __init__(self, seed):
        self.seed, d = seed, random.Random(seed)
        self.habits = d.sample(HABITS, d.randint(1, 4))
        self.dtype = d.choice([torch.float32] * 3 + [torch.float16, torch.bfloat16])
        self.iterations = d.choice([1, 1, 1, 2])

    def __str__(self):
        return f"{[x.__name__ for x in self.habits]} in {self.dtype} x{self.iterations}"

    def run(self, wrap, dtype, draws=None):
        """Gives all that there is to see after each call, and what PyTorch's operators drew."""
        torch.manual_seed(self.seed), random.seed(self.seed), np.random.seed(self.seed)
        d, model, edits, seen = random.Random(self.seed), Model(dtype, draws), [], []
        for habit in self.habits:
            layer, edit = habit(d, model)
            model.layers += [model.adopt(nn.Linear(WIDTH, WIDTH)), layer]
            edits.append(edit)
        step = wrap(model, torch.optim.SGD(model.parameters(), 0.25), self.iterations)
        for x in torch.randn(CALLS, ROWS * self.iterations, WIDTH).bfloat16().to(dtype):
            leaves = tree_leaves_with_path((step(x), model.state_dict(), model.kept))
            seen.append({keystr(k): torch.as_tensor(y).double().clone() for k, y in leaves})
            for edit in (edit for edit in edits if d.random() < 0.4):
                edit()
        return [
            *seen,
            {"next draws": torch.tensor([random.random(), np.random.rand()])},
        ], model.draws


def _eagerly(model, optimizer, iterations):
    def step(batch):
        for x in batch.chunk(iterations):
            optimizer.zero_grad()
            (loss := model(x)).backward()
            optimizer.step()
        return loss.detach()

    return step


def _compiled(model, optimizer, iterations):
    return tilegrad.trainingModel(model, tilegrad.Options().deviceIterations(iterations), optimizer)


def judge_script(script, wrap=_compiled):
    with warnings.catch_warnings(action="ignore"):
        try:
            found, draws = script.run(wrap, script.dtype)
        except tilegrad.Error as error:
            may_refuse = script.iterations > 1 and _UNREPEATABLE.intersection(script.habits)
            is_fair = may_refuse and "needs a trace of its own" in str(error)
            return Verdict("refused" if is_fair else "failed", f"{script}: {error}")
        truth, eager = (script.run(_eagerly, x, [*draws])[0] for x in (torch.double, script.dtype))
    if len({str(x.tolist()) for x in draws}) < len(draws) / 2:
        return Verdict("failed", f"{script}: its draws repeat")
    for call, (ours, theirs, exact) in enumerate(zip(found, eager, truth, strict=True)):
        if ours.keys() != exact.keys():
            return Verdict("failed", f"{script}: call {call} leaves {ours.keys() ^ exact.keys()}")
        for name, y in exact.items():
            allowed = ROUNDINGS * torch.finfo(script.dtype).eps * y.abs().max().clamp(min=1)
            error = (ours[name] - y).abs().max()
            if not error <= allowed + MARGIN * (theirs[name] - y).abs().max():
                return Verdict("failed", f"{script}: {name} of call {call} is off by {error:.1e}")
    return Verdict("agreed")
