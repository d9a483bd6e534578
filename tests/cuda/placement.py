"""Where the real CUDA provider puts each node. `tools/check_cuda_placement.sh` runs this file."""

import onnx
import pytest
import torch

import tilegrad
from cuda.stand_in import standing_in
from scripts.both_ways import net
from tilegrad.backends import builds
from tilegrad.backends.sessions import CUDA
from workloads import WORKLOADS


@pytest.fixture(autouse=True)
def verified_stages(monkeypatch):
    """Also hides the CPU's build, which lends the other packages."""
    monkeypatch.setattr(builds, "installed", lambda: ["onnxruntime-gpu"])
    with standing_in(CUDA):
        yield


def loaded(model, *batch, optimizer=None):
    (step := tilegrad.trainingModel(model, optimizer=optimizer)).compile(*batch)
    image = step._jitted.programs[0].loaded.executable.image
    return step, onnx.shape_inference.infer_shapes(onnx.ModelProto.FromString(image.model)).graph


@pytest.mark.parametrize("name", ["tiny", "mlp", "cnn", "resnet20", "gpt", "lstm"])
def test_no_node_of_the_benchmarks_models_falls_to_the_cpu(name):
    model = (workload := WORKLOADS[name]).model()
    step, _ = loaded(model, *workload.batch(), optimizer=workload.optimizer(model.parameters()))
    assert "on the CPU" not in step.explain()


@pytest.mark.parametrize("name", ["cnn", "distilbert"])
@pytest.mark.parametrize("dtype", ["BFLOAT16", "FLOAT16"])
def test_products_stay_narrow_under_autocast(name, dtype):
    model = (workload := WORKLOADS[name]).model()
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
    types = {x.name: x.type.tensor_type.elem_type for x in graph.value_info}
    products = [x for x in graph.node if x.op_type in ("Conv", "Gemm")]
    assert {types[x.output[0]] for x in products} == {getattr(onnx.TensorProto, dtype)}
    assert "on the CPU" not in step.explain()


def test_a_node_that_does_fall_is_named_with_its_line():
    step, _ = loaded(net(lambda self, x: self.fc(x).atan().sum()), torch.ones(2, 4))
    assert "Atan runs on the CPU, for" in step.explain() and "placement.py" in step.explain()


def test_every_standard_operator_is_lowered():
    """An expansion for the CPU's sake may use the very operator that CUDA lacks."""
    names = "acos acosh asin asinh atan atanh cosh erf lgamma log1p round sinh tan".split()  # noqa: SIM905
    model = net(lambda self, x: sum(getattr(self.fc(x), k)() for k in names).sum())
    for dtype in torch.float32, torch.float64:
        assert loaded(model.to(dtype), torch.ones(2, 4, dtype=dtype))[1].node


def test_dropout_has_no_long_running_sum():
    _, graph = loaded(
        net(lambda self, x: torch.dropout(self.fc(x), 0.5, True).sum()), torch.ones(10**5, 4)
    )
    assert "CumSum" not in {node.op_type for node in graph.node}
