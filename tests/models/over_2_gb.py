"""Files past protobuf's limit, at their real size. This takes about 12 GB of memory."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import tilegrad
from tests.runtime.interchange.onnx_models import SquaredError, model_of, normal, run
from tilegrad import eager
from tilegrad.storage.onnx_models import write_model

WIDTH = 5000  # 100 MB a layer


def write_layers(path, count):
    nodes = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(count))
    model = model_of(f"g (float[N,{WIDTH}] h0) => (float[N,{WIDTH}] h{count}) {{ {nodes} }}")
    weight = normal(WIDTH, WIDTH) / np.float32(WIDTH**0.5)
    write_model(model, {f"w{i}": np.roll(weight, i) for i in range(count)}, path)


def test_a_model_over_2_gb_loads_and_exports(tmp_path):
    write_layers(source := tmp_path / "source.onnx", 22)
    x = normal(2, WIDTH)
    served = tilegrad.inferenceModel(eager.nn.OnnxModule(source))
    expected = served(eager.tensor(x)).numpy()
    served.exportOnnx(path := tmp_path / "export.onnx")
    assert next(tmp_path.glob("export.onnx.*.data")).stat().st_size > 2**31
    np.testing.assert_allclose(run(path, h0=x)["output"], expected, atol=1e-3)


def test_a_state_over_2_gb_exports_and_reloads(tmp_path):
    write_layers(source := tmp_path / "source.onnx", 8)
    model, x, target = SquaredError(source), normal(2, WIDTH), normal(2, WIDTH, seed=2)
    step = tilegrad.trainingModel(model, optimizer=eager.optim.Adam(model.parameters(), 1e-5))
    batch = eager.tensor(x), eager.tensor(target)
    first = step(*batch).item()
    step.exportTrainingGraph(path := tmp_path / "step.onnx")
    state = tmp_path / "step.safetensors"
    assert state.stat().st_size > 2**31
    second = step(*batch).item()
    assert second < first
    assert run(path, x=x, target=target, **load_file(state))["loss"] == pytest.approx(second, 1e-4)
    step.loadCheckpoint(state)
    assert step(*batch).item() == second
