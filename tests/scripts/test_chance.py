"""Python's random numbers, counters and clocks are right, by tracing again."""

import itertools
import random
import time
from datetime import datetime
from random import uniform

import numpy as np
import pytest
import torch

import tilegrad
from judges import batched
from tests.scripts.both_ways import as_eager, compare, counts, net, scaled


def count(m):
    m.calls += 1
    return min(1.0, m.calls / 3)


def count_in_a_dict(m):
    m.tally["n"] += 1
    return m.tally["n"]


def count_in_the_class(m):
    type(m).total = getattr(m, "total", 0) + 1
    return m.total


def ramp():
    yield from itertools.count(1)


FACTORS = {
    "random": lambda m: random.random(),
    "imported": lambda m: uniform(0, 1),
    "numpy": lambda m: np.random.beta(2, 2),
    "array": lambda m: torch.tensor(np.random.rand(3)).float().mean(),
    "own": lambda m: m.own.random(),
    "generator": lambda m: m.generator.random(),
    "count": count,
    "dict": count_in_a_dict,
    "class": count_in_the_class,
    "length": lambda m: m.log.append(0) or len(m.log),
    "iterator": lambda m: next(m.numbers),
    "yielded": lambda m: next(m.ramp),
}


def chancy(name):
    generators = {"own": random.Random(1), "generator": np.random.default_rng(1)}
    counters = {"calls": 0, "tally": {"n": 0}, "log": [], "numbers": itertools.count(2)}
    return scaled(FACTORS[name], **generators, **counters, ramp=ramp())


@pytest.mark.parametrize("name", FACTORS)
def test_each_call_has_its_own_number(name):
    def script(wrap, x):
        step = wrap(model := chancy(name))
        getattr(step, "compile", len)(x)
        losses = [step(x / 4).item() for _ in range(4)]
        return losses, model.calls, model.tally, model.own.random(), next(model.numbers)

    assert "test_chance.py" in compare(script, compiles=2).explain().rpartition("latest cause")[2]


@pytest.mark.parametrize("name", FACTORS)
def test_that_is_refused_for_several_micro_batches_and_for_exports(name, tmp_path):
    step, x = tilegrad.trainingModel(model := chancy(name), batched(2)), torch.ones(2, 4)
    for use in (step, lambda x: step.exportTrainingGraph(tmp_path / "step.onnx", x)):
        with pytest.raises(tilegrad.Error, match=r"(?s)a trace of its own.*test_chance.py"):
            use(x)
    assert (model.calls, model.tally, model.log) == (0, {"n": 0}, [])


@as_eager(compiles=2)
def test_a_branch_reuses_its_two_programs(wrap, x):
    step = wrap(net(lambda m, x: m.fc(x if random.random() < 0.5 else x.tanh()).square().mean()))
    return [step(x).item() for _ in range(8)]


@as_eager(compiles=1)
def test_a_draw_that_changes_nothing_compiles_once(wrap, x):
    step = wrap(scaled(lambda m: 0 if random.random() < 0 else 1))
    return [step(x).item() for _ in range(3)]


@as_eager(compiles=2)
def test_mixup(wrap, x):
    def forward(m, x):
        share, order = np.random.beta(1, 1), np.random.permutation(len(x))
        return m.fc(share * x + (1 - share) * x[order]).square().mean()

    step = wrap(net(forward))
    return [step(x).item() for _ in range(4)]


@as_eager(traces=1)
def test_a_generator_that_the_call_seeds_itself_is_no_chance(wrap, x):
    step = wrap(scaled(lambda m: random.Random(1).random() * np.random.default_rng(1).random()))
    return [step(x).item() for _ in range(2)]


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.perf_counter_ns() % 10**7,
        lambda: datetime.now().microsecond,
        lambda: random.SystemRandom().random(),
        lambda: random.Random().random(),
        lambda: np.random.default_rng().random(),
    ],
)
def test_clocks_and_entropy_are_read_in_each_call(read):
    step = tilegrad.inferenceModel(net(lambda m, x: x * read()))
    assert len({step(torch.ones(())).item() for _ in range(4)}) == 4
    assert counts(step) == (2, 4)


def test_verify_gives_both_sides_the_same_draws():
    model = scaled(lambda m: np.random.rand() + random.random())
    assert tilegrad.verify(model, torch.ones(2, 4)).trained


@as_eager(traces=1)
def test_the_names_that_a_checkpoint_draws_are_no_chance(wrap, x):
    checkpoint = torch.utils.checkpoint.checkpoint
    step = wrap(net(lambda m, x: checkpoint(m.fc, x, use_reentrant=False).square().mean()))
    return [step(x).item() for _ in range(3)]
