"""A fixed set of random programs. `python -m tests.fuzz.run` judges any number."""

import pytest

from tests.fuzz.comparison import judge
from tests.fuzz.optimizers import Recipe
from tests.fuzz.programs import LAYERS, LOSSES, Batching, Layer, generate
from tests.fuzz.trainers import TRAINERS, with_jit
from tilegrad_compiler.core.values import OPERATORS, op
from tilegrad_compiler.training import batching

SEEDS = range(60)


@pytest.fixture(autouse=True)
def verified_stages():
    """Leaves out the checks after each pass, to judge twice as many programs in the time."""


@pytest.mark.parametrize("seed", SEEDS)
def test_every_back_end_follows_pytorch(seed):
    verdict = judge(generate(seed))
    assert verdict.kind == "agreed", verdict.reason


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_jit_follows_pytorch(seed):
    verdict = judge(generate(seed), [with_jit])
    assert verdict.kind == "agreed", verdict.reason


def with_layer(name, seed=0):
    return generate(seed)._replace(layers=(Layer(name, seed + 1),), is_scaled=True, frozen_share=0)


def test_no_layer_or_loss_is_always_discarded():
    plain = with_layer("smooth")
    for name in LAYERS:
        assert any(plain._replace(layers=(Layer(name, i),)).is_valid() for i in range(1, 9)), name
    for name in LOSSES:
        assert any(plain._replace(loss=(name, i)).is_valid() for i in range(2, 9)), name


def simple(layer):
    recipe = Recipe("SGD", [{"lr": 0.03}], None)
    program = with_layer(layer)._replace(shape=(4, 6), recipe=recipe, batching=Batching())
    return program._replace(loss=("weighted_mean", 10**6))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_gradient_that_is_off_by_a_hundredth_fails(trainer, monkeypatch):
    def wrong(g, y, x, **attributes):
        return [lambda: op.GeluGrad(g, x, **attributes) * 1.01]

    assert judge(simple("gelu"), [trainer]).kind == "agreed"
    monkeypatch.setattr(OPERATORS["Gelu"], "gradient", wrong)
    assert judge(simple("gelu"), [trainer]).kind == "failed"


def test_another_choice_among_ties_fails(monkeypatch):
    def whole_to_each(g, y, a, b):
        return lambda: op.Where(a < b, 0, g), lambda: op.Where(b < a, 0, g)

    monkeypatch.setitem(LAYERS, "tie", lambda d, x: (y := x * d.weight(6)).maximum(y * 1))
    assert judge(simple("tie"), TRAINERS[:1]).kind == "agreed"
    monkeypatch.setattr(OPERATORS["Max"], "gradient", whole_to_each)
    assert judge(simple("tie"), TRAINERS[:1]).kind == "failed"


def test_a_lost_micro_batch_fails(monkeypatch):
    program = simple("linear")._replace(batching=Batching(accumulation=2))
    assert judge(program, TRAINERS[:1]).kind == "agreed"
    monkeypatch.setattr(batching.MicroBatches, "_accumulated", lambda self, total, g, count: g)
    assert judge(program, TRAINERS[:1]).kind == "failed"


def test_a_step_made_of_rounding_errors_is_unjudged(monkeypatch):
    """A shift changes no softmax, and Adam scales up whatever is left of its gradient."""
    monkeypatch.setitem(LAYERS, "shift", lambda d, x: (x + d.weight(1)).softmax(1))
    program = simple("shift")._replace(recipe=Recipe("Adam", [{"lr": 0.03, "eps": 1e-12}], None))
    assert judge(program, TRAINERS[:1]).kind == "unjudged"
