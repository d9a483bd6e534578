"""`make test-cuda` runs this file."""

import copy

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import tilegrad
from cuda.kernels import *  # noqa: F403
from cuda.random_programs import verdict_on
from cuda.training import *  # noqa: F403
from cuda.training import batch, classifier
from judges import Model, Twins, batched
from tests.models.architectures import SMALL as ARCHITECTURES
from tests.models.following import check_follows_eager
from workloads import SMALL, WORKLOADS


@pytest.fixture
def gpu(monkeypatch):
    """Without TF32, which PyTorch allows for convolutions unless it is told otherwise."""
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    return torch.device("cuda", 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(gpu, dtype):
    twins = Twins(classifier(gpu), rtol=3e-2, atol=3e-2)
    with torch.autocast("cuda", dtype):
        twins.check(*batch(gpu))


def test_a_model_on_the_host_trains_on_the_provider():
    options = tilegrad.Options().useExecutionProviders(["CUDAExecutionProvider"])
    twins = Twins(classifier("cpu"), options=options)
    twins.check(*batch("cpu")), twins.check(*batch("cpu"))


def test_a_step_keeps_its_order_on_other_streams(gpu):
    twins, slow = Twins(classifier(gpu)), torch.randn(4096, 4096, device=gpu)
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 5:
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            x, y = batch(gpu, 4096)
            twins.eager_optimizer.zero_grad(), twins.eager(x, y)[1].backward()
            twins.eager_optimizer.step()
            loss = twins.step(x + (slow @ slow)[:, :4] * 0, y)[1]
            assert loss.isfinite()
            twins.check(x, y)


def calls_of_cuda(step, *inputs):
    """Those of the fourth call."""
    for _ in range(3):
        step(*inputs)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as record:
        step(*inputs)
        torch.cuda.synchronize()
    return [event.name for event in record.events()]


@pytest.mark.parametrize("name", SMALL)
def test_a_step_is_one_launch_and_nothing_runs_on_the_cpu(gpu, name):
    model = (workload := SMALL[name]).model().to(gpu)
    step = tilegrad.trainingModel(model, optimizer=workload.optimizer(model.parameters()))
    calls = calls_of_cuda(step, *(x.to(gpu) for x in workload.batch()))
    assert calls.count("cuGraphLaunch") == 1 and "cuLaunchKernel" not in calls
    assert (
        not any("DtoH" in call or "HtoD" in call for call in calls)
        and "the CPU" not in step.explain()
    )


def test_loops_and_free_sizes_are_replayed_too(gpu):
    step = tilegrad.trainingModel(classifier(gpu), batched(accumulation=2))
    assert "cuGraphLaunch" in calls_of_cuda(step, *batch(gpu))
    step = tilegrad.trainingModel(classifier(gpu))
    for rows in 5, 6, 7:
        assert "cuGraphLaunch" in calls_of_cuda(step, *batch(gpu, rows))


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name != "gpt"])
@pytest.mark.parametrize("narrow", [False, True], ids=["float32", "bfloat16"])
def test_the_benchmarks_models_are_as_near_to_float64_as_pytorchs(gpu, name, narrow):
    """By the whole move of the weights in three steps. `gpt-plain` is `gpt` without dropout."""
    workload = WORKLOADS[name]
    start, (x, y) = workload.model(narrow).to(gpu), (x.to(gpu) for x in workload.batch())

    def moved(compiled, wide=False):
        model = copy.deepcopy(start).double() if wide else copy.deepcopy(start)
        model.autocasts, given = (
            narrow and not wide,
            x.double() if wide and x.is_floating_point() else x,
        )
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        step = tilegrad.trainingModel(model, optimizer=optimizer) if compiled else None
        for _ in range(3):
            if compiled:
                step(given, y)
            else:
                optimizer.zero_grad(), model(given, y).backward(), optimizer.step()
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        return torch.cat([(a.double() - b).flatten() for a, b in pairs]).detach()

    exact = moved(False, wide=True)
    ours, theirs = ((moved(x) - exact).norm() / exact.norm() for x in (True, False))
    assert ours < 2 * theirs + 1e-3, (ours.item(), theirs.item())


@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_tf32_follows_pytorchs_flags(gpu, monkeypatch, kind):
    layers = {"linear": nn.Linear(256, 256), "conv": nn.Conv2d(128, 128, 3)}
    model = Model(lambda m, x, image: (m.linear(x), m.conv(image)), **layers).to(gpu)
    inputs = torch.randn(256, 256, device=gpu), torch.randn(8, 128, 16, 16, device=gpu)
    exact, step = model(*inputs), tilegrad.inferenceModel(model)
    flags = {"matmul": torch.backends.cuda.matmul, "conv": torch.backends.cudnn.conv}
    monkeypatch.setattr(flags[kind], "fp32_precision", "tf32")
    errors = [(a - b).norm() / b.norm() for a, b in zip(step(*inputs), exact, strict=True)]
    assert [bool(1e-5 < x < 1e-3) for x in errors] == [kind == "matmul", kind == "conv"]


def test_a_tensor_of_over_two_billion_elements(gpu):
    x = torch.ones(2**31 + 8, dtype=torch.int8, device=gpu)
    x[-3] = 5
    doubled, total = tilegrad.jit(lambda x: (x + x, x.sum()))(x)
    assert doubled[-4:].tolist() == [2, 10, 2, 2] and total.item() == 2**31 + 12


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_library_models_follow_eager(gpu, name):
    make_model, make_batch = ARCHITECTURES[name]
    on_gpu = lambda: {key: x.to(gpu) for key, x in make_batch().items()}  # noqa: E731
    check_follows_eager(make_model().to(gpu), on_gpu, rate=0.01, steps=4)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(gpu, seed):
    verdict = verdict_on(gpu, seed)
    assert verdict.kind == "agreed", verdict.reason
