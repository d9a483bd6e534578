"""The back end for other providers, here on the CPU's. `make test-portable` runs OpenVINO."""

import copy
import gc
import multiprocessing
import pickle

import onnx
import onnx_ir
import onnxruntime
import pytest
import torch

import tilegrad
from judges import check_training, regression
from tests.runtime.interchange.onnx_models import arrays, assert_same
from tests.runtime.interchange.test_checkpoints import ROWS, Noisy
from tests.runtime.interchange.trainers import batch, losses, trainer
from tilegrad import eager
from tilegrad.backends import kernels
from tilegrad.backends.provider import Provider
from tilegrad_compiler.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT64
from tilegrad_compiler.core.values import OPERATORS, Step, Value
from tilegrad_compiler.graph.nodes import OPSET

KERNELS = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()


def standard():
    """With settings, even none, the CPU counts as any other provider."""
    return tilegrad.Options().useExecutionProviders([("CPUExecutionProvider", {})])


@pytest.fixture
def pair():
    (step, optimizer), (twin, its_optimizer) = trainer(options=standard()), trainer()
    assert losses(step, range(3)) == pytest.approx(losses(twin, range(3)), rel=1e-5)
    return step, twin, optimizer, its_optimizer


def test_the_host_is_never_stale_and_its_tensors_keep_their_class(pair):
    step, twin, optimizer, its_optimizer = pair
    views = step.model.state_dict()
    for size in (6, 5, 6):  # two programs on one state
        assert losses(step, [0], size) == pytest.approx(losses(twin, [0], size), rel=1e-5)
        assert type(step.model.head.weight) is torch.nn.Parameter
        torch.testing.assert_close(views, twin.model.state_dict())
    assert not step.copyWeightsToHostIfNeeded()
    torch.testing.assert_close(optimizer.state_dict()["state"], its_optimizer.state_dict()["state"])


def test_a_write_through_an_earlier_state_dict_keeps_the_training(pair):
    for each in pair[:2]:
        views = each.model.state_dict()
        losses(each, range(2))
        views["head.weight"][0] = 1
        losses(each, range(2))
    torch.testing.assert_close(pair[0].state_dict(), pair[1].state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_arguments_and_results(dtype):
    model, x = regression(torch.nn.Linear(3, 3)).to(dtype), torch.randn(4, 3, dtype=dtype)
    check_training(model, x, x, options=standard(), rtol=2e-2, atol=1e-2)


def test_a_provider_keeps_the_16_bit_arithmetic_that_it_has(monkeypatch):
    def has_kernel(provider, name):
        x = Value((2, 2), FLOAT16)
        return Provider([(provider, {})], int).has_kernel(Step(OPERATORS[name], [x, x], {}, [x]))

    monkeypatch.setattr(kernels, "loads", lambda name, *_: name == "MatMul")
    assert has_kernel("CUDAExecutionProvider", "MatMul")
    assert not has_kernel("CUDAExecutionProvider", "Add")
    assert not has_kernel("CPUExecutionProvider", "MatMul")


def test_every_reader_sees_the_trained_weights(pair):
    step, twin, *_ = pair
    evaluation = tilegrad.inferenceModel(step.model.eval())
    evaluation(*batch(0))
    for read in (
        lambda: evaluation(*batch(0)),
        lambda: step.model(*batch(0)),
        lambda: copy.deepcopy(step.model)(*batch(0)),
        lambda: pickle.loads(pickle.dumps(step.model))(*batch(0)),
    ):
        for each in (step, twin):
            each.model.train()
            losses(each, [1])
            each.model.eval()
        torch.testing.assert_close(read()[0], twin.model(*batch(0))[0], rtol=1e-4, atol=1e-4)


def test_the_weights_outlive_the_executor():
    (step, _), (twin, _) = trainer(options=standard()), trainer()
    losses(step, range(2)), losses(twin, range(2))
    model = step.model
    del step
    gc.collect()
    assert_same(arrays(model), arrays(twin.model), 1e-5)


def test_host_edits_reach_the_next_call(pair):
    step, twin, optimizer, its_optimizer = pair
    results = []
    for each, owner in ((step, optimizer), (twin, its_optimizer)):
        view = each.model.norm.bias.detach()
        losses(each, [0])
        with torch.no_grad():
            each.model.conv.weight.mul_(0.5)
        each.model.head.bias.data = torch.ones(4)
        owner.param_groups[0]["lr"] = 0.1
        results.append(losses(each, range(2)))
        view.fill_(1)
        each.copyWeightsToDevice()
        results[-1] += losses(each, range(2))
    assert results[0] == pytest.approx(results[1], rel=1e-4)


def test_checkpoints_move_between_back_ends(pair, tmp_path):
    for source, options in ((pair[0], None), (pair[1], standard())):
        target, _ = trainer(1, options=options)
        losses(target, [0])
        source.saveCheckpoint(tmp_path / "state")
        target.loadCheckpoint(tmp_path / "state")
        assert losses(target, range(2)) == pytest.approx(losses(source, range(2)), rel=1e-5)


@pytest.mark.parametrize("mode", ["All", "Sum", "Final"])
def test_iterations_of_an_eager_model(mode):
    found = []
    for options in (standard(), tilegrad.Options()):
        options.deviceIterations(2).outputMode(tilegrad.OutputMode[mode]).randomSeed(0)
        step = tilegrad.trainingModel(Noisy(), options)
        results = [step(eager.tensor(ROWS * 2)).numpy() for _ in range(2)]
        found.append(dict(enumerate(results)) | arrays(step.model))
    assert_same(*found, 1e-5)


def test_a_failed_step_changes_nothing(pair):
    step, twin, *_ = pair
    images, labels = batch(0)
    with pytest.raises(tilegrad.Error, match="changed nothing"):
        step(images, labels + 9)
    assert losses(step, range(2)) == pytest.approx(losses(twin, range(2)), rel=1e-5)


def test_a_forked_child_is_refused_and_exits(pair):
    def child():
        with pytest.raises(tilegrad.Error, match="fork"):
            losses(pair[0], [0])
        pair[0].destroy()
        gc.collect()

    (process := multiprocessing.get_context("fork").Process(target=child, daemon=True)).start()
    process.join(20)
    assert process.exitcode == 0


def test_a_provider_that_is_missing_or_idle_is_an_error(monkeypatch):
    def train(name):
        losses(trainer(options=tilegrad.Options().useExecutionProviders([name]))[0], [0])

    with pytest.raises(tilegrad.Error, match="has no AbsentExecutionProvider, only"):
        train("AbsentExecutionProvider")
    with pytest.raises(tilegrad.Error, match="takes no node"):
        train("AzureExecutionProvider")  # is in every build, for operators of its own
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: [])
    with pytest.raises(tilegrad.Error, match="did not start"):
        train("AzureExecutionProvider")
    with pytest.raises(tilegrad.Error, match="providers"):
        tilegrad.Options().useExecutionProviders([])


def is_listed(schema, types):
    spelled = [f"tensor({onnx_ir.DataType.from_numpy(t).name.lower()})" for t in types]
    pairs = list(zip(schema.inputs, spelled, strict=False))
    return all(t in formal.types for formal, t in pairs) and any(
        all(t in kernel.type_constraints.get(formal.type_str, [t]) for formal, t in pairs)
        for kernel in KERNELS
        if (kernel.op_name, kernel.domain, kernel.provider)
        == (schema.name, "", "CPUExecutionProvider")
        and kernel.version_range[0] <= OPSET <= kernel.version_range[1]
    )


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, INT64, BOOL], ids=str)
def test_probing_finds_the_kernels_that_the_list_has(dtype):
    for name, operator in OPERATORS.items():
        if operator.is_standard:
            schema = onnx.defs.get_schema(name, OPSET)
            formal = schema.inputs[: max(schema.min_input, 1)]
            own = [x.type_str == formal[-1 if name == "Where" else 0].type_str for x in formal]
            types = tuple(dtype if same else BOOL if name == "Where" else INT64 for same in own)
            loads = kernels.loads(name, types, schema.min_output, "CPUExecutionProvider")
            assert loads == is_listed(schema, types), name
