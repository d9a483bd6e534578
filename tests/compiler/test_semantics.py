"""Number types, validation inside `forward`, and PyTorch's function transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilegrad
from judges import Model, Twins, check_training


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.AvgPool2d(2))
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.memory, self.head = nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x, labels):
        y = self.memory(self.encoder(self.stem(x).flatten(2).mT))[0]
        return y, F.cross_entropy(self.head(y.mean(1)), labels)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float16, 5e-3), (torch.bfloat16, 4e-2)]
)
def test_models_of_other_types(dtype, tolerance):
    batch = torch.randn(4, 2, 6, 6, dtype=dtype), torch.randint(3, (4,))
    check_training(Mixed().to(dtype), *batch, rtol=tolerance, atol=tolerance)


def test_float16_overflows_where_pytorchs_does():
    model = Model(lambda m, x: ((m.w * x).square() / 300).float().sum(), w=torch.ones(1).half())
    assert tilegrad.inferenceModel(model)(torch.tensor([300.0]).half()).isinf()


@pytest.mark.parametrize("inside", [True, False])
def test_autocast(inside):
    def forward(m, *batch):
        with torch.autocast("cpu", torch.bfloat16) if inside else torch.enable_grad():
            return m.body(*batch)

    twins = Twins(Model(forward, body=Mixed()), rtol=4e-2, atol=4e-2)
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
            y, loss = twins.check(torch.randn(4, 2, 6, 6), torch.randint(3, (4,)))
    assert (y.dtype, loss.dtype) == (torch.bfloat16, torch.float32)


def asserted(m, x):
    assert (x > 0).all(), "positive, please"
    return (m.w * x).sum()


def raised(m, x):
    if x.ndim and (x <= 0).any().item():
        raise ValueError(f"{x} is not positive")
    return (m.w * x).sum()


def distribution(m, x):
    return -torch.distributions.Normal(m.w, x).log_prob(x * 2).sum()


def gaussian_loss(m, x):
    return F.gaussian_nll_loss(m.w, x * 2, x)


@pytest.mark.parametrize("forward", [asserted, raised, distribution, gaussian_loss])
def test_a_check_of_values_runs_in_every_step(forward):
    twins = check_training(Model(forward, w=torch.randn(2)), torch.tensor([1.0, 2]))
    with pytest.raises(tilegrad.Error, match="own check failed") as caught:
        twins.step(torch.tensor([1.0, -2]))
    assert "test_semantics.py" in caught.value.location
    twins.check(torch.tensor([3.0, 2]))


def test_nan_to_num_stops_the_gradient_where_it_replaces():
    def forward(m, x, y):
        error = (m.w + x).nan_to_num(0, 5, -5) - y.nan_to_num()
        return (error.square() * ~y.isnan()).sum()

    x, y = (
        torch.tensor([torch.nan, torch.inf, -torch.inf, 1, 2]),
        torch.tensor([1, 1, 1, torch.nan, 1]),
    )
    model = check_training(Model(forward, w=torch.zeros(5)), x, y).model
    assert model.w.nonzero().tolist() == [[4]]


def test_many_lookups_of_one_row_add_up_exactly():
    model = Model(lambda m, ids: m.table(ids).sum(), table=nn.Embedding(3, 64))
    for native in (True, False):
        options, sgd = (
            tilegrad.Options().useNativeKernels(native),
            torch.optim.SGD(model.parameters(), 1),
        )
        step = tilegrad.trainingModel(model, options, sgd)
        for _ in range(10):
            nn.init.zeros_(model.table.weight)
            step(torch.zeros(32768, dtype=torch.int64))
            assert (model.table.weight[0] == -32768).all()
        step.destroy()


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.vmap,
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        lambda f: torch.func.vmap(torch.func.jacrev(f)),
        lambda f: lambda x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
    ],
)
def test_function_transforms(transform):
    body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2), nn.Softplus())
    model = Model(lambda m, x: transform(m.body)(x).square().sum(), body=body)
    check_training(model, torch.randn(5, 3))


def test_as_strided_refuses_an_input_that_lies_otherwise():
    model = Model(lambda m, x: (x.as_strided((2, 2), (1, 2), 1) * m.w).sum(), w=torch.randn(2, 2))
    twins = check_training(model, torch.randn(3, 3))
    with pytest.raises(tilegrad.Error, match="must be contiguous"):
        twins.step(torch.randn(3, 3).T)


def test_each_layer_keeps_its_own_mode():
    body = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Dropout().eval(), nn.BatchNorm1d(3))
    twins = check_training(Model(lambda m, x: m.body(x).sin().sum(), body=body), torch.randn(5, 3))
    twins.both(lambda m: (m.body[0].train(), m.body[2].eval()))
    twins.check(torch.randn(5, 3))


def test_a_profiler_range_is_harmless():
    def forward(m, x):
        with torch.profiler.record_function("product"):
            return (m.w * x).sum()

    check_training(Model(forward, w=torch.randn(2)), torch.randn(2))
