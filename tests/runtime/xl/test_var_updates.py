"""The in-place updates, against their formulas and PyTorch's AdamW."""

import numpy as np
import pytest
import torch

import tilegrad.xl as xl
from runtime.xl.programs import assert_all_close, evaluate, fed, normal
from tilegrad.xl import ops
from tilegrad.xl.ops import var_updates as updates

CASES = {
    "scaled_add_": (lambda t, x, f: ops.scaled_add_(t, x, f, -2), lambda t, x, f: f * t - 2 * x),
    "scaled_add_ plain": (lambda t, x, f: ops.scaled_add_(t, x), lambda t, x, f: t + x),
    "accumulate_": (updates.accumulate_, lambda t, x, f: t + f * x),
    "accumulate_ plain": (lambda t, x, f: updates.accumulate_(t, x), lambda t, x, f: t + x),
    "mean": (updates.accumulate_mean_, lambda t, x, f: (f * t + x) / (f + 1)),
    "average": (updates.accumulate_moving_average_, lambda t, x, f: f * t + (1 - f) * x),
    "square": (updates.accumulate_moving_average_square_, lambda t, x, f: f * t + (1 - f) * x * x),
    "scale": (lambda t, x, f: updates.accumulator_scale_(t, f), lambda t, x, f: f * t),
    "zero": (lambda t, x, f: updates.accumulator_zero_(t), lambda t, x, f: 0 * t),
    "copy": (lambda t, x, f: updates.copy_var_update_(t, x), lambda t, x, f: x),
}


@pytest.mark.parametrize("name", CASES)
def test_an_update_changes_its_first_operand_by_the_formula(ir, name):
    ours, formula = CASES[name]
    t, x = normal(2, 3), normal(2, 3, seed=1).astype(np.float16)
    targets = [fed(t), fed(t)]
    results = [ours(y, fed(x), f) for y, f in zip(targets, [0.75, xl.variable(0.75)], strict=True)]
    actual = evaluate(*targets, *results)
    assert {y.dtype.name for y in actual} == {"float32"}
    assert_all_close(actual, [formula(t, x.astype(np.float32), 0.75)] * 4)


def test_a_zero_factor_or_step_clears_nan(ir):
    a, b = xl.variable([np.nan, np.inf]), xl.variable([np.nan, np.inf])
    updates.accumulator_scale_(a, 0.0)
    updates.accumulate_mean_(b, xl.variable([1.0, 2.0]), xl.variable(0.0))
    assert_all_close(evaluate(a, b), [[0, 0], [1, 2]])


def test_integers_accumulate_exactly(ir):
    t = xl.variable(2**60, xl.int64)
    assert evaluate(updates.accumulate_(t, xl.variable(1), 3))[0].item() == 2**60 + 3


def test_an_adam_made_of_updates_follows_pytorchs_adamw(ir):
    weight = torch.tensor(normal(5), requires_grad=True)
    optimizer = torch.optim.AdamW([weight], lr=0.1, eps=1e-3, weight_decay=0.2)
    w, m, v, step = xl.variable(weight), *map(xl.variable, [np.zeros(5), np.zeros(5), 0.0])
    g = ops.host_load(stream := xl.h2d_stream((5,), xl.float32))
    updates.accumulate_moving_average_(m, g, 0.9)
    updates.accumulate_moving_average_square_(v, g, 0.999)
    ops.scaled_add_(w, updates.adam_updater(m, v, w, step, 0.2, 0.9, 0.999, 1e-3), b=-0.1)
    with xl.Session(ir) as session:
        for seed in range(6):
            weight.grad = torch.tensor(normal(5, seed=seed))
            optimizer.step()
            session.run({stream: weight.grad})
    assert_all_close(session.get_tensors_data([w, step]).values(), [weight, 6])


def test_adam_without_a_time_step_is_not_corrected(ir):
    m, v = normal(4), np.float32([0, 1e-14, 1, 4])
    assert_all_close(evaluate(updates.adam_updater(fed(m), fed(v))), [m / (np.sqrt(v) + 1e-7)])


def test_updates_that_misfit(ir):
    t, step = fed(normal(2, 3)), xl.variable(0.0)
    with pytest.raises(ValueError, match="Weight decay requires weight"):
        updates.adam_updater(t, t, weight_decay=0.1)
    with pytest.raises(ValueError, match="Bias correction requires both"):
        updates.adam_updater(t, t, time_step=step, beta1=0.9)
    with pytest.raises(ValueError, match="nothing broadcasts"):
        updates.accumulate_(t, fed(normal(3)))
    with pytest.raises(ValueError, match="scalar tensor"):
        updates.accumulate_(t, t, t)
    assert evaluate(step) == [0]
