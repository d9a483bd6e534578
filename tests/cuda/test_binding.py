"""The back end for GPUs, with the CPU's provider and memory in the place of CUDA's."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import tilegrad
from cuda.stand_in import CUDA, standing_in
from cuda.training import *  # noqa: F403
from cuda.training import batch, classifier
from scripts.both_ways import counts
from tilegrad.backends import builds, cuda_kernels, kernels
from tilegrad.backends.sessions import CPU
from tilegrad_compiler.capture.pytorch import devices
from tilegrad_compiler.core.dtypes import FLOAT16


@pytest.fixture
def gpu(monkeypatch):
    def is_on_cuda(step):
        is_half = {x.dtype for x in step.inputs if x} == {FLOAT16}
        return kernels.has_standard_kernel(step) or (
            is_half and step.operator.name in ("Conv", "Gemm")
        )

    monkeypatch.setattr(cuda_kernels, "is_on_cuda", is_on_cuda)
    monkeypatch.setattr(cuda_kernels, "opset_for", lambda _: 22)
    with standing_in(CPU):
        yield devices.HOST


def test_the_function_sees_where_its_tensors_are(gpu):
    def places(x):
        made, host = torch.ones(4, device=x.device), torch.ones(4)
        tensors = (
            x * 2,
            made,
            x.cpu() + 1,
            host,
            host.to(x),
            host.cuda(0),
            x.cpu().data,
            x.new_ones(1),
        )
        return [y.device for y in tensors], x.is_cuda, x.to("cuda") is x, x.cpu() is x

    host = devices.HOST
    expected = [CUDA, CUDA, host, host, CUDA, CUDA, host, CUDA], True, True, False
    assert tilegrad.jit(places)(torch.ones(4)) == expected
    with pytest.raises(tilegrad.Error, match="one CUDA device"):
        tilegrad.jit(lambda x: x.to("cuda:1"))(torch.ones(4))


def called(name, x):
    others = {
        "cumprod": [0],
        "cumsum": [0],
        "group_norm": [1],
        "layer_norm": [(4,)],
        "renorm": [2, 0, 1],
    }
    others |= {k: [1] for k in ("log_softmax", "logsumexp", "softmax", "softmin")}
    others |= {k: [x] for k in ("cosine_similarity", "dist", "linear", "add", "mse_loss")}
    others |= {k: [2] for k in ("__pow__", "__rdiv__", "__rpow__", "__rtruediv__", "pow")}
    return (getattr(F, name, None) or getattr(torch.Tensor, name))(x, *others.get(name, ()))


def test_autocast_gives_the_types_that_it_gives_on_cuda(gpu):
    def types(x):
        names = *sorted(devices.IN_FLOAT32), "linear", "add", "relu", "gelu", "mean", "mse_loss"
        return {k: called(k, x.half()).dtype for k in names}, F.linear(x, x).dtype

    with warnings.catch_warnings(action="ignore"):
        torch.set_autocast_enabled("cuda", True)
        try:
            with FakeTensorMode():
                expected = types(torch.ones(4, 4, device=CUDA))
            assert tilegrad.jit(types)(torch.ones(4, 4)) == expected
        finally:
            torch.set_autocast_enabled("cuda", False)


def test_allowing_tf32_loads_the_step_again(gpu):
    step, data = tilegrad.trainingModel(classifier(gpu)), batch(gpu)
    step(*data), step(*data)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        step(*data)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert counts(step) == (2, 2) and "TF32" in step.explain()


def test_a_missing_build_and_a_clash_of_builds_name_the_command(monkeypatch):
    options = tilegrad.Options().useExecutionProviders(["CUDAExecutionProvider"])
    for found, cause in (["onnxruntime"], "has no CUDA"), (["a", "b"], "a and b have overwritten"):
        monkeypatch.setattr(builds, "installed", found.copy)
        with pytest.raises(tilegrad.Error, match=f"{cause}.*`tilegrad runtime cuda`"):
            tilegrad.trainingModel(classifier("cpu"), options)(*batch("cpu"))
