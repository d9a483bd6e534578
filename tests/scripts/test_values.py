"""Python that reads tensors' values, and sizes that come from data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import nn

import tilegrad
from judges import batched
from scripts.both_ways import compare, counts, net
from tilegrad_compiler.capture import reading


def over_data(forward, members=dict, rows=(8,) * 8):
    """The batches' shifts make masks of none, some and all."""

    def script(wrap, _):
        step = wrap(model := net(forward, **members()))
        shifts = (0, 9, -9, 1, -1.5, 9, 0, -9)
        found = [step(torch.randn(n, 4) + shift) for n, shift in zip(rows, shifts, strict=True)]
        return found, dict(model.state_dict())

    return script


def loss(m, x):
    return m.fc(x / 4).tanh().square().sum() / 32


def experts(m, x):
    choice, y = m.fc(x).argmax(1), torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        (rows,) = torch.where(choice == number)
        y = y.index_add(0, rows, expert(x[rows]).tanh())
    return y.square().mean()


def sorted_experts(m, x):
    choice = m.fc(x).argmax(1)
    parts = x[choice.argsort()].split(torch.bincount(choice, minlength=4).tolist())
    return torch.cat([f(part) for f, part in zip(m.experts, parts, strict=True)]).tanh().mean()


def masked_write(m, x):
    y, mask = m.fc(x).clone(), x[:, 0] > 0
    y[mask] = m.experts[0](x[mask])
    return y.tanh().mean()


def with_experts():
    return {"experts": nn.ModuleList(nn.Linear(4, 4) for _ in range(4))}


FLOWING = {
    "a float": lambda m, x: loss(m, x) / (x.abs().max().item() + 1),
    "a count": lambda m, x: loss(m, x[: (x[:, 0] > 0).sum().item()]),
    "an index": lambda m, x: loss(m, x[x[:, 0].argmax()]),
    "returned": lambda m, x: ((x > 0).sum().item(), x.mean().item(), x[0].tolist(), loss(m, x)),
    "a mask": lambda m, x: loss(m, x[x[:, 0] > 0]),
    "its length": lambda m, x: loss(m, y := x[x[:, 0] > 0]) / (len(y) + 1),
    "two masks": lambda m, x: (m.fc(x)[x > 0].tanh() * x[x > 0]).sum() / 100,
    "nonzero": lambda m, x: loss(m, x[(x > 0).nonzero()[:, 0]]),
    "unique": lambda m, x: loss(m, x.round().unique()[:, None].expand(-1, 4)),
    "repeat_interleave": lambda m, x: loss(m, x.repeat_interleave((x > 0).sum(1), 0)),
    "experts": experts,
    "sorted experts": sorted_experts,
    "a masked write": masked_write,
}


@pytest.mark.parametrize("name", FLOWING)
def test_a_value_that_flows_back_needs_one_trace(name):
    compare(over_data(FLOWING[name], with_experts), traces=1)


@pytest.mark.parametrize("name", ["a mask", "experts", "returned"])
def test_sizes_from_data_go_with_free_ones(name):
    compare(over_data(FLOWING[name], with_experts, (8, 5, 3, 1, 9, 2, 6, 8)), traces=2)


def if_any(m, x):
    return loss(m, x) if (x > 5).any() else m.experts[0](x).mean()


BRANCHING = {
    "any": if_any,
    "a float": lambda m, x: loss(m, x) * (2 if x.mean().item() > 0.5 else 1),
    "a count": lambda m, x: loss(m, x) / max((x > 0).sum().item(), 1),
    "an empty mask": lambda m, x: loss(m, y) if len(y := x[x[:, 0] > 0]) else m.fc.bias.sum(),
    "allclose": lambda m, x: loss(m, x) * (1 + torch.allclose(x, x.abs(), atol=0.1)),
    "equal": lambda m, x: loss(m, x) * (1 + torch.equal(x, x.abs())),
}


@pytest.mark.parametrize("name", BRANCHING)
def test_a_branch_that_flips_reuses_its_two_programs(name):
    compare(over_data(BRANCHING[name], with_experts), traces=2)


def matching(m, x):
    boxes = m.fc(x).sigmoid()
    with torch.no_grad():
        rows, columns = linear_sum_assignment(torch.cdist(boxes, x[:3].sigmoid()).cpu())
    return F.l1_loss(boxes[torch.as_tensor(rows)], x[torch.as_tensor(columns)].sigmoid())


def halving(m, x):
    while x.abs().max() > 2:
        x = x / 2
    return loss(m, x)


PLAIN = {
    "float": lambda m, x: loss(m, x) * float(x.sigmoid().mean()),
    "int": lambda m, x: loss(m, x) * int((x > 0).sum()),
    "numpy": lambda m, x: loss(m, x) * float(np.median(x.sigmoid().numpy())),
    "a key": lambda m, x: loss(m, x) * {0: 2, 32: 3}.get((x > 0).sum().item(), 1),
    "a format": lambda m, x: loss(m, x) * len(f"{x.mean().item():.2f}"),
    "a layer": lambda m, x: m.experts[x[0].argmax()](x).tanh().mean(),
    "a name": lambda m, x: loss(m, x) * len({"n0": "a", "n32": "bc"}.get(f"n{(x > 0).sum()}", "")),
    "matching": matching,
    "while": halving,
}


@pytest.mark.parametrize("name", PLAIN)
def test_python_that_needs_a_number_gets_it(name):
    compare(
        over_data(PLAIN[name], with_experts), compiles=None if name in ("a layer", "while") else 2
    )


def test_a_stored_float_is_checked_and_not_traced_for():
    def script(wrap, x):
        model = net(lambda m, x: loss(m, x) * float(m.heat))
        model.register_buffer("heat", torch.tensor(0.5))
        step = wrap(model)
        found = [step(x) for _ in range(3)]
        model.heat.mul_(0.5)
        return found, [step(x) for _ in range(3)]

    compare(script, traces=2)


def test_logged_numbers_are_those_of_each_call():
    def forward(m, x):
        m.history.append((total := loss(m, x)).item())
        return total

    def script(wrap, x):
        step = wrap(model := net(forward, history=[]))
        for _ in range(3):
            step(x)
        assert {type(number) for number in model.history} == {float}
        return model.history

    compare(script, traces=1)


def test_a_trace_that_compile_made_does_not_serve_other_floats():
    step = tilegrad.inferenceModel(net(lambda m, x: x * float(x.sum())))
    step.compile(torch.ones(2))
    assert step(torch.full((2,), 3.0)).tolist() == [18, 18]


def test_a_failed_check_changes_no_buffer_and_skips_no_draw():
    def forward(m, x):
        y = F.dropout(m.norm(x), 0.5)
        return y, loss(m, y) * (2 if x.mean() > 0 else 1)

    batches, results = [torch.randn(8, 4) + shift for shift in (3, -3, 3, -3)], []
    for function in (forward, lambda m, x: (y := F.dropout(m.norm(x), 0.5), loss(m, y))):
        model = net(function, norm=nn.BatchNorm1d(4, affine=False))
        step = tilegrad.trainingModel(model, tilegrad.Options().randomSeed(1))
        results.append(([step(x)[0] for x in batches], model.norm.state_dict()))
    torch.testing.assert_close(*results)


def test_layer_drop_skips_about_its_share_and_their_updates():
    def forward(m, x):
        is_skipped = bool(torch.rand([]) < 0.3)
        return is_skipped, loss(m, x if is_skipped else m.experts[0](x))

    model = net(forward, **with_experts())
    step = tilegrad.trainingModel(model, optimizer=torch.optim.AdamW(model.parameters()))
    skips = 0
    for _ in range(200):
        before = model.experts[0].weight.detach().clone()
        skips += (is_skipped := step(torch.ones(2, 4))[0])
        assert model.experts[0].weight.equal(before) == is_skipped
    assert 35 < skips < 85 and counts(step) == (2, 2)


def test_where_numpy_rounds_otherwise_the_back_end_decides(monkeypatch):
    def contrary(steps, inputs):
        return {y: ~x if x.dtype == bool else x for y, x in with_numpy(steps, inputs).items()}

    with_numpy = reading.with_numpy
    monkeypatch.setattr(reading, "with_numpy", contrary)
    compare(over_data(lambda m, x: loss(m, x) * (2 if x.mean() > 0 else 1)))


def test_an_error_of_the_data_is_not_taken_for_another_branch():
    model = net(lambda m, x, y: F.cross_entropy(m.fc(x), y) * (2 if x.sum() > 0 else 1))
    step, x = tilegrad.trainingModel(model), torch.ones(2, 4)
    step(x, torch.tensor([0, 1]))
    before = model.fc.weight.detach().clone()
    with pytest.raises(tilegrad.Error, match="out of range"):
        step(x, torch.tensor([0, 9]))
    assert model.fc.weight.equal(before)


@pytest.mark.parametrize("name", ["a mask", "experts", "any"])
@pytest.mark.parametrize("batching", [{"iterations": 2}, {"accumulation": 2}])
def test_micro_batches_may_differ_in_sizes_but_agree_in_branches(name, batching):
    def script(wrap, x):
        step = wrap(model := net((FLOWING | BRANCHING)[name], **with_experts()), **batching)
        step(x), step(-x)
        return dict(model.state_dict())

    compare(script, traces=1)


def test_micro_batches_that_branch_apart_are_an_error():
    step = tilegrad.trainingModel(model := net(if_any, **with_experts()), batched(1, 2))
    before = model.fc.weight.detach().clone()
    with pytest.raises(tilegrad.Error, match=r"(?s)not all micro-batches.*\(x > 5\).any\(\)"):
        step(torch.tensor([[9.0] * 4, [0.0] * 4]))
    assert model.fc.weight.equal(before)


@pytest.mark.parametrize("forward", [if_any, FLOWING["a float"], FLOWING["a mask"]])
def test_the_simulator_refuses_as_an_ipu_does(forward):
    options = tilegrad.Options().useIpuModel(True)
    with pytest.raises(tilegrad.Error, match=r"only supported in eager mode|depends on the data"):
        tilegrad.trainingModel(net(forward, **with_experts()), options)(torch.ones(8, 4))
