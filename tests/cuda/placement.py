"""What the real CUDA provider and NVRTC make of our steps, which needs no GPU.

`tools/check_cuda_placement.sh` runs this file.
"""

import onnx
import pytest
import torch

import tilegrad
from cuda import emulator
from cuda.stand_in import standing_in
from cuda.training import gpu_off
from scripts.both_ways import net
from tilegrad.backends import builds
from tilegrad.backends.cuda import calls, driver
from tilegrad.backends.cuda.recipes import Recipe
from tilegrad.backends.sessions import CUDA
from workloads import WORKLOADS


class Idle(emulator.Driver):
    def compile(self, sources):
        return [None] * len(sources)


@pytest.fixture(autouse=True)
def verified_stages(monkeypatch):
    """Also hides the CPU's build, which lends the other packages."""
    monkeypatch.setattr(builds, "installed", lambda: ["onnxruntime-gpu"])
    with standing_in(CUDA, Idle):
        yield


def loaded(model, *batch, optimizer=None):
    (step := tilegrad.trainingModel(model, optimizer=optimizer)).compile(*batch)
    image = step._jitted.programs[0].loaded.executable.image
    return step, onnx.ModelProto.FromString(image.model).graph


def recipes_in(graph):
    return [Recipe.from_text(x.attribute[0].s) for x in graph.node if x.op_type == "Launch"]


@pytest.mark.parametrize("name", ["tiny", "mlp", "cnn", "resnet20", "gpt", "lstm"])
def test_no_node_of_the_benchmarks_models_falls_to_the_cpu(name):
    model = (workload := WORKLOADS[name]).model()
    step, _ = loaded(model, *workload.batch(), optimizer=workload.optimizer(model.parameters()))
    assert "on the CPU" not in step.explain() and "kernel by kernel" not in step.explain()


@pytest.mark.parametrize("architecture", [75, 90])
def test_nvrtc_compiles_the_kernels(architecture):
    def forward(self, x):
        y = self.fc(x)[0] * torch.rand_like(x)
        y = torch.max_pool1d(y.half().erf() + y.bfloat16().softmax(1), 2)
        return y.sum(0).gather(0, y.argmax(0) % 2).square().mean()

    _, graph = loaded(net(forward, fc=torch.nn.GRU(4, 4)), torch.ones(64, 32, 4))
    for source in {*filter(None, map(calls.usual_source, recipes_in(graph)))}:
        assert driver.machine_code(source, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", ["cnn", "distilbert"])
@pytest.mark.parametrize("dtype", ["BFLOAT16", "FLOAT16"])
def test_products_stay_narrow_under_autocast(name, dtype):
    def forward(self, x, _):
        return getattr(y := self.fc(x), "logits", y).float().square().mean()

    model = net(forward, fc=(workload := WORKLOADS[name]).body())
    for module in model.modules():
        if hasattr(module, "layer"):
            del module.layer[1:]
    (
        torch.set_autocast_enabled("cuda", True),
        torch.set_autocast_dtype("cuda", getattr(torch, dtype.lower())),
    )
    try:
        step, graph = loaded(model, *workload.batch())
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert {kind for x in recipes_in(graph) for kind, _ in x.operands} == {dtype.lower()}
    assert "on the CPU" not in step.explain()


def test_a_node_that_does_fall_is_named_with_its_line():
    model = net(lambda self, x: (self.fc(x) * (x.long() @ x.long())).sum())
    text = loaded(model, torch.ones(4, 4))[0].explain()
    assert "MatMul runs on the CPU, for" in text and "placement.py" in text
    assert "kernel by kernel" in text


def on_the_host(model, *batch):
    options = tilegrad.Options().useExecutionProviders([CUDA])
    with gpu_off():
        (step := tilegrad.trainingModel(model, options)).compile(*batch)
    return step


def test_every_standard_operator_is_lowered_for_a_model_on_the_host():
    """An expansion for the CPU's sake may use the very operator that CUDA lacks."""
    names = "acos acosh asin asinh atan atanh cosh erf lgamma log1p round sinh tan".split()  # noqa: SIM905
    model = net(lambda self, x: sum(getattr(self.fc(x), k)() for k in names).sum())
    for dtype in torch.float32, torch.float64:
        step = on_the_host(model.to(dtype), torch.ones(2, 4, dtype=dtype))
        assert "Atan runs on the CPU" in step.explain()


@pytest.mark.parametrize("name", ["cnn", "gpt"])
def test_no_node_of_a_model_on_the_host_falls_to_the_cpu(name):
    assert (
        "on the CPU" not in on_the_host(WORKLOADS[name].model(), *WORKLOADS[name].batch()).explain()
    )
