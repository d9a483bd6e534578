"""Holds every trainer against PyTorch in float64, as tightly as the program's conditioning allows.

A tensor may be off by `ROUNDING` of its largest element. Beyond that, PyTorch itself must show that
rounding matters so much: the allowance grows by `MARGIN` times the furthest that its float32 runs
stray, the first as it is and the others with rounding errors added. A program that passes only
with an error above `MEANINGFUL` proves little, and is counted as unjudged.
"""

import re
import traceback
import warnings
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.fuzz.programs import simpler
from tests.fuzz.trainers import TRAINERS, as_far_as_taken, eagerly

ROUNDING, MARGIN, MEANINGFUL = 4e-6, 4, 1e-3
_SMALLEST_SCALE = 0.1  # a smaller tensor comes from cancelling numbers of about this size
_NOISY_RUNS = 12
_SUMS = re.compile("mm|mv|dot|conv|norm|sum|mean|var|std|softmax|attention|rnn|linear|cubic|avg")


class Rounding(TorchDispatchMode):
    """Changes the last bits of results, as another order of arithmetic would.

    Sums get independent errors. Elsewhere equal values stay equal and zeros stay zero, so that what
    PyTorch does at an exact tie or kink must still be matched.
    """

    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results, unit = function(*args, **kwargs or {}), torch.finfo().eps
        for y in tree_leaves(results):
            if not (isinstance(y, torch.Tensor) and y.is_floating_point() and y.numel()):
                continue
            if _SUMS.search(function.__name__):
                noise = torch.randn(y.shape, generator=self._generator)
                y.add_(noise * unit * y.nan_to_num(0, 0, 0).abs().mean())
            elif torch.Tag.pointwise in function.tags:
                phase = torch.rand((), generator=self._generator) * 1e6
                y.mul_(1 + (y * phase).sin().nan_to_num() * unit * (y != y.round()))
        return results


class Verdict(NamedTuple):
    kind: str
    """agreed, unjudged, refused or failed."""
    reason: str = ""


def _errors(record, truth):
    def error(x, exact):
        if x.shape != exact.shape:
            return torch.inf
        if not x.numel():
            return 0
        scale = max(exact.abs().max().item(), _SMALLEST_SCALE)
        return (x - exact).abs().nan_to_num(torch.inf, torch.inf).max().item() / scale

    return {name: error(record[name], exact) for name, exact in truth.items()}


def _gaps(program, model, truth):
    yield _errors(eagerly(program, model, torch.float32), truth)
    for seed in range(_NOISY_RUNS):
        with Rounding(seed):
            record = eagerly(program, model, torch.float32)
        yield _errors(record, truth)


def judge(program, trainers=TRAINERS):
    with warnings.catch_warnings(action="ignore"):
        groups = {}
        for trainer in trainers:
            taken = as_far_as_taken(program, trainer)
            groups.setdefault((taken.rows, taken.layers, taken.batching), (taken, []))[1].append(
                trainer
            )
        verdicts = [_judge(*group) for group in groups.values()]
    return min(verdicts, key=lambda x: ["failed", "unjudged", "agreed"].index(x.kind))


def _judge(program, trainers):
    model, errors = program.model(), {}
    try:
        truth = eagerly(program, model, torch.float64)
    except RuntimeError as error:
        return Verdict("unjudged", f"PyTorch refuses it: {error}")
    if not all(x.isfinite().all() for x in truth.values()):
        return Verdict("unjudged", "PyTorch's own values are not finite")
    for trainer in trainers:
        try:
            found = _errors(trainer(program, model), truth)
        except Exception:
            return Verdict("failed", f"{trainer.__name__}: {traceback.format_exc(-4)}")
        errors |= {(trainer.__name__, k): x for k, x in found.items() if x > ROUNDING}
    worst, gaps = max(errors.values(), default=0), _gaps(program, model, truth)
    while errors and (gap := next(gaps, None)):
        errors = {k: x for k, x in errors.items() if x > ROUNDING + MARGIN * gap[k[1]]}
    if errors:
        first = {trainer: f"{name} by {x:.1e}" for (trainer, name), x in reversed(errors.items())}
        return Verdict("failed", "; ".join(f"{k}: {x}" for k, x in reversed(first.items())))
    if worst > MEANINGFUL:
        return Verdict("unjudged", f"rounding explains an error of {worst:.1e}")
    return Verdict("agreed")


def minimised(program):
    """The simplest program found that fails too."""
    for candidate in simpler(program):
        if candidate != program and candidate.is_valid() and judge(candidate).kind == "failed":
            return minimised(candidate)
    return program
