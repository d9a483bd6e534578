"""Operators and gradients that users add from Python."""

import numpy as np
import pytest
import torch

import tilegrad
from judges import Model, check_training
from tilegrad_compiler.capture.pytorch import decompositions, host_operators


@pytest.fixture(autouse=True)
def forgetting_registrations():
    yield
    decompositions.USER_DEFINED.clear()
    host_operators.ON_HOST.clear()


@torch.library.custom_op("tilegrad_test::waves", mutates_args=())
def waves(x: torch.Tensor, speed: float) -> tuple[torch.Tensor, torch.Tensor]:
    if x.isnan().any():
        raise ValueError("no NaN, please")
    array = x.numpy(force=True)
    return torch.from_numpy(np.sin(array * speed)), torch.from_numpy(array.argsort())


@waves.register_fake
def _(x, speed):
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)


def remember(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.speed = inputs[1]


waves.register_autograd(
    lambda ctx, g, _: (g * (ctx.saved_tensors[0] * ctx.speed).cos() * ctx.speed, None),
    setup_context=remember,
)


def wavy():
    def forward(m, x):
        heights, order = waves(m.w * x, 3.0)
        return (heights * order).sum()

    return Model(forward, w=torch.randn(5))


def test_an_operator_written_in_numpy_trains():
    check_training(wavy(), torch.randn(5))


def test_its_exception_reaches_the_caller_and_changes_nothing():
    twins = check_training(wavy(), torch.randn(5))
    with pytest.raises(tilegrad.Error, match="no NaN, please") as caught:
        twins.step(torch.full((5,), torch.nan))
    assert isinstance(caught.value.__cause__, ValueError)
    twins.check(torch.randn(5))


def test_a_missing_operator_can_be_said_in_others():
    model = Model(lambda m, x: torch.special.i0e(m.w * x).sum(), w=torch.rand(3))
    with pytest.raises(tilegrad.Error, match=r"(?s)aten::special_i0e.*register_operator"):
        tilegrad.trainingModel(model)(torch.rand(3))

    def series(x):
        k = torch.arange(12)
        return ((x[..., None] / 2) ** k / torch.lgamma(k + 1).exp()).square().sum(
            -1
        ) / x.abs().exp()

    tilegrad.register_operator("aten::special_i0e", series)
    check_training(model, torch.rand(3))


def test_a_missing_operator_can_run_on_the_host_to_any_order():
    def forward(m, x):
        values = torch.linalg.eigvalsh((m.w * x) @ m.w.T).square().sum()
        (slope,) = torch.autograd.grad(values, m.w, create_graph=True)
        return values + slope.square().sum() / 100

    tilegrad.register_host_operator("aten::_linalg_eigh")
    check_training(Model(forward, w=torch.randn(3, 3) / 3), torch.rand(3))


def test_an_unknown_name_is_refused():
    with pytest.raises(tilegrad.Error, match="no operator 'aten::nothing'"):
        tilegrad.register_host_operator("aten::nothing")
