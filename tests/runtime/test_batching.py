"""Device iterations, accumulation and replicas, against the plain PyTorch loop."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi import _pybind_state
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, batched, sgd
from tilegrad import CommGroupType, OutputMode, ReductionType


def classifier():
    def forward(m, x, labels):
        logits = m.body(x)
        return logits, F.cross_entropy(logits, labels)

    return Model(
        forward, body=nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.BatchNorm1d(6), nn.Linear(6, 3))
    )


def plain_loop(model, optimizer, batch, counts, share):
    """Each result as [iteration, accumulation, replica, ...]. The first replica's buffers count."""
    pieces, results = (
        zip(*(x.chunk(counts[0] * counts[1] * counts[2]) for x in batch), strict=True),
        [],
    )
    for _ in range(counts[0]):
        optimizer.zero_grad()
        for _ in range(counts[1]):
            for replica in range(counts[2]):
                buffers = {k: x.clone() for k, x in model.named_buffers()} if replica else {}
                results.append(torch.func.functional_call(model, buffers, next(pieces)))
                (results[-1][-1] * share).backward()
        optimizer.step()
    return [torch.stack(ys).detach().unflatten(0, counts) for ys in zip(*results, strict=True)]


def kept(y, mode, period):
    y = {
        OutputMode.All: y,
        OutputMode.EveryN: y[period - 1 :: period],
        OutputMode.Final: y[-1:, -1:],
        OutputMode.Sum: y.sum((0, 1), keepdim=True),
    }[mode].flatten(0, 2)
    return y.flatten(0, 1) if y.ndim > 1 else y.squeeze(0)


@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_the_counts_equals_the_plain_loop(seed):
    choose = random.Random(seed).choice
    counts, rows = [choose([1, 1, 2, 3]) for _ in range(3)], choose([3, 5])
    mode, period = choose(list(OutputMode)[:4]), choose(range(1, counts[0] + 1))
    options, reduction = batched(*counts).outputMode(mode, period), choose(list(ReductionType)[:2])
    options.Training.accumulationAndReplicationReductionType(reduction)
    strategy = choose(list(tilegrad.MeanReductionStrategy))
    options.Training.setMeanAccumulationAndReplicationReductionStrategy(strategy)
    options.useNativeKernels(choose([True, False])).broadcastBuffers(choose([True, False]))
    kind, settings = choose(
        [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {"eps": 1e-3})]
    )
    eager = copy.deepcopy(model := classifier())
    optimizers = [kind(m.parameters(), lr=0.02, **settings) for m in (model, eager)]
    step, pieces = tilegrad.trainingModel(model, options, optimizers[0]), counts[1] * counts[2]
    for _ in range(2):
        batch = (
            torch.randn(rows * pieces * counts[0], 4),
            torch.randint(3, (rows * pieces * counts[0],)),
        )
        expected = plain_loop(eager, optimizers[1], batch, counts, 1 / pieces if reduction else 1)
        assert_close(
            list(step(*batch)), [kept(y, mode, period) for y in expected], rtol=1e-4, atol=1e-4
        )
        assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-4)


def test_the_graph_does_not_grow_with_the_counts_and_a_call_is_one_run(monkeypatch):
    runs, run = [], _pybind_state.InferenceSession.run_with_iobinding
    monkeypatch.setattr(
        _pybind_state.InferenceSession, "run_with_iobinding", lambda *a: runs.append(run(*a))
    )

    def size(count):
        step = tilegrad.trainingModel(classifier(), batched(count, count, count))
        step(torch.randn(2 * count**3, 4), torch.zeros(2 * count**3, dtype=torch.int64))
        return len(step._jitted.programs[0].loaded.executable.image.failures)

    assert size(2) == size(12) and len(runs) == 2


def test_inference_returns_every_micro_batch_by_default():
    model, x = nn.Linear(3, 2), torch.randn(12, 3)
    step = tilegrad.inferenceModel(model, batched(3, 1, 2))
    assert_close(step(x), model(x).detach())
    assert step.options.output_mode == OutputMode.All and not step.options.defaultOutputMode()
    with pytest.raises(tilegrad.Error, match="gradientAccumulation to 1"):
        tilegrad.inferenceModel(model, batched(1, 2))


def test_inputs_may_have_micro_batches_of_different_sizes():
    step = tilegrad.inferenceModel(Model(lambda m, a, b: a.sum() * b), batched(2))
    assert step(torch.arange(6.0), torch.tensor([1.0, 10])).tolist() == [3, 120]


@pytest.mark.parametrize("bad", [torch.ones(5), torch.ones(())])
def test_a_batch_must_divide(bad):
    with pytest.raises(AssertionError, match="Invalid batch dimension"):
        tilegrad.inferenceModel(nn.Identity(), batched(2))(bad)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (CommGroupType.Consecutive, [0, 0, 1, 1, 2, 2, 3, 3]),
        (CommGroupType.Orthogonal, [0, 1, 0, 1, 2, 3, 2, 3]),
    ],
)
def test_replicas_in_a_group_share_an_input(kind, expected):
    options, x = batched(2, 1, 4).inputReplicaGrouping(2, kind), torch.arange(4)
    assert (
        tilegrad.inferenceModel(Model(lambda m, x: x.add_(1) - 1), options)(x).tolist() == expected
    )
    assert x.tolist() == [1, 2, 3, 4]


def test_buffers_carry_over_between_iterations():
    def forward(m, x):
        m.count += 1
        m.queue = torch.cat([m.queue[2:], x])
        return (m.w * m.queue).sum()

    model = Model(forward, {"count": torch.tensor(0), "queue": torch.zeros(4)}, w=torch.ones(4))
    step = tilegrad.trainingModel(model, batched(2))
    for _ in range(3):
        step(x := torch.randn(4))
    assert model.count == 6 and model.queue.equal(x)


@pytest.mark.parametrize(("shared", "expected"), [(True, [2, 11]), (False, [2, 20])])
def test_each_replica_may_keep_its_own_buffers(shared, expected):
    model = Model(lambda m, x: m.total.add_(x).clone(), {"total": torch.zeros(1)})
    step = tilegrad.inferenceModel(model, batched(1, 1, 2).broadcastBuffers(shared))
    step(torch.tensor([1.0, 10]))
    assert step(torch.tensor([1.0, 10])).tolist() == expected and model.total == 2


def test_every_micro_batch_has_its_own_dropout_mask():
    model = Model(lambda m, x: (y := F.dropout(m.w * x), y.sum()), w=torch.ones(1, 200))
    options = batched(2, 2, 2).outputMode(OutputMode.All)
    masks, _ = tilegrad.trainingModel(model, options, torch.optim.SGD([model.w], 0))(
        torch.ones(8, 1)
    )
    assert len(masks.unique(dim=0)) == 8 and masks.mean().item() == pytest.approx(1, abs=0.1)


def test_a_failure_leaves_the_updates_before_it():
    eager, batch = copy.deepcopy(model := classifier()), (torch.randn(9, 4), torch.arange(9) // 2)
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-3)
    with pytest.raises(tilegrad.Error, match="label is out of range") as caught:
        tilegrad.trainingModel(model, batched(3), optimizer)(*batch)
    plain_loop(
        eager, torch.optim.Adam(eager.parameters(), eps=1e-3), [x[:6] for x in batch], (2, 1, 1), 1
    )
    assert_close(model.state_dict(), eager.state_dict())
    assert (
        "cross_entropy" in caught.value.location
        and optimizer.state[model.body[0].bias]["step"] == 2
    )


def test_anchored_tensors():
    model = Model(lambda m, x: m.layer(x).square().sum(), layer=nn.Linear(2, 1, bias=False))
    first, x, options = model.layer.weight.detach().clone(), torch.randn(4, 2), batched(2, 2)
    options.anchorTensor("gradient", "Gradient___layer.weight", OutputMode.All)
    options.anchorTensor("weight", "UpdatedVar___layer.weight")
    options.anchorTensor("inner", "layer/Gemm:0", OutputMode.EveryN, 2)
    options.anchorTensor("slope", "Gradient___layer/Gemm:0", OutputMode.All)
    options.anchorTensor("x", "input", OutputMode.Sum)
    step = tilegrad.trainingModel(model, options, sgd(model.parameters()))
    for too_early in (step.getTensorNames, lambda: step.getAnchoredTensor("x")):
        with pytest.raises(AssertionError):
            too_early()
    step(x)
    fetch = step.getAnchoredTensor
    assert {"layer.weight", "Gradient___layer.weight"} <= set(step.getTensorNames())
    assert_close(fetch("gradient")[:2], 2 * (x[:2] @ first.T) * x[:2])
    assert_close(fetch("weight"), model.layer.weight.detach())
    assert_close(fetch("slope")[2:], 2 * fetch("inner"))
    assert_close(fetch("x"), x.sum(0, keepdim=True))
    with pytest.raises(AssertionError, match="No tensor 'other'"):
        fetch("other")


def test_an_unknown_anchor_is_refused():
    (options := tilegrad.Options()).anchorTensor("a", "nothing")
    with pytest.raises(tilegrad.Error, match="no tensor 'nothing'"):
        tilegrad.inferenceModel(nn.ReLU(), options)(torch.ones(1))


def test_synthetic_data_is_noise():
    step = tilegrad.inferenceModel(nn.Identity(), batched(2).enableSyntheticData(True))
    noise = step(torch.zeros(2, 4000))
    assert noise.std().item() == pytest.approx(1, abs=0.05) and not noise[0].equal(noise[1])


def test_verify_takes_the_first_micro_batch():
    batch = torch.randn(16, 4), torch.randint(3, (16,))
    assert tilegrad.verify(classifier(), *batch, options=batched(2, 2)).trained
