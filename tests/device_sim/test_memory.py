"""Tile memory, the overflow error, and the executor's side of the simulator."""

import pickle

import numpy as np
import pytest
import torch

import tilegrad
from tests.device_sim.simulated import SMALL, Calling, Stack, held, inferred, simulator, trained
from tilegrad import xl


def test_weights_and_moments_are_always_live():
    report, share = trained(Stack(1024, 2)), 4 * 4 * 1024**2 / 1472
    assert held(report, "weights") == pytest.approx(share, rel=0.1)
    assert held(report, "optimizer state") == pytest.approx(2 * share, rel=0.1)
    assert sum(report.memory[0].bytes_by_role.values()) == report.peak_tile_bytes


def test_a_gradient_is_freed_by_its_update_unless_it_is_accumulated():
    at_once, later = (trained(Stack(1024, 8), simulator(accumulation=n)) for n in (1, 2))
    assert held(at_once, "gradients") < held(at_once, "weights") / 8
    assert held(later, "gradient accumulators") == pytest.approx(held(later, "weights"), rel=0.1)


def test_repeated_layers_share_their_code():
    one, eight = (held(trained(Stack(depth=depth)), "code and stacks") for depth in (1, 8))
    assert one < eight < 1.25 * one


def test_checkpoints_trade_cycles_for_memory():
    plain, marked = (trained(Stack(256, 8, marks), rows=16384) for marks in (False, True))
    assert held(marked, "activations") < 0.7 * held(plain, "activations")
    assert marked.cycles_by_phase["recompute"] > 0 and marked.cycles > plain.cycles


@pytest.mark.parametrize("how", ["option", "tensor", "serialized"])
def test_scratch_can_be_traded_for_cycles(how):
    mode = tilegrad.MatMulSerializationMode.OutputChannels
    function, options = {
        "option": (torch.matmul, simulator().setAvailableMemoryProportion({"IPU0": 0.1})),
        "tensor": (lambda a, b: tilegrad.set_available_memory(a @ b, 0.1), None),
        "serialized": (lambda a, b: tilegrad.serializedMatMul(a, b, mode, 16), None),
    }[how]
    ample = inferred(torch.matmul, *[(2048, 2048)] * 2)
    tight = inferred(function, *[(2048, 2048)] * 2, options=options)
    assert held(tight, "scratch") < held(ample, "scratch") / 2 and tight.cycles > ample.cycles


@pytest.mark.parametrize(
    ("rows", "inner", "fits"), [(900, 600, True), (9000, 6000, False), (9000, 7500, False)]
)
def test_the_verdicts_of_graphcores_profiling_tutorial(rows, inner, fits):
    assert inferred(lambda a, b, c: a @ b @ c, (rows, inner), (inner, 300), (300, 200)).fits == fits


def test_overflow_names_the_tile_the_step_the_tensors_and_a_remedy(tmp_path):
    model, x = Stack(), torch.zeros(64, 256)
    options = simulator(SMALL).enableProfiling(tmp_path / "profile")
    step = tilegrad.trainingModel(model, options, torch.optim.Adam(model.parameters()))
    with pytest.raises(tilegrad.OutOfMemoryError) as caught:
        step.compile(x)
    report, text = caught.value.report, str(caught.value)
    assert not report.fits and f"needs {report.peak_tile_bytes:,} of its 131,072 bytes" in text
    for part in ("tile 0 of IPU 0", "at step", "layers.", "simulated.py:", "setOptimizerLocation"):
        assert part in text
    assert str(pickle.loads(pickle.dumps(caught.value))) == text
    assert {p.name for p in (tmp_path / "profile").iterdir()} == {"report.html", "trace.json"}
    assert tilegrad.trainingModel(model)(x).isfinite()  # onnxruntime has no such limit


def test_an_executor_reports_what_estimate_does():
    model, options = Stack(16, 2), simulator(accumulation=3).deviceIterations(2).logCycleCount(True)
    expected = trained(model, options, rows=4)
    step = tilegrad.trainingModel(model, options, torch.optim.Adam(model.parameters()))
    step(torch.zeros(24, 16))
    assert step.report().to_dict() == expected.to_dict()
    assert step.cycleCount() == expected.cycles and expected.samples == 24
    with pytest.raises(tilegrad.Error, match="Shape mismatch"):
        step(torch.zeros(48, 16))


def test_onnxruntime_has_no_report():
    model = tilegrad.inferenceModel(Calling(torch.exp))
    model(torch.zeros(1))
    with pytest.raises(tilegrad.Error, match="useIpuModel"):
        model.report()


@pytest.mark.parametrize(
    ("variables", "tiles"),
    [
        ({"POPTORCH_IPU_MODEL": "1"}, 1472),
        ({"POPTORCH_IPU_MODEL": "1", "POPTORCH_IPU_MODEL_VERSION": "ipu1"}, 1216),
        ({"POPTORCH_SMALL_IPU_MODEL": "1"}, 4),
    ],
)
def test_environment_variables_choose_the_simulator(monkeypatch, variables, tiles):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    model = tilegrad.inferenceModel(Calling(torch.exp))
    model(torch.zeros(1))
    assert len(model.report().memory[0].tile_peaks) == tiles


def test_estimate_takes_keywords_and_eager_models_and_leaves_them_alone():
    from tilegrad import eager

    model = torch.nn.BatchNorm1d(4)
    assert tilegrad.estimate(model, input=torch.randn(8, 4)).samples == 8
    assert model.num_batches_tracked == 0
    ours = tilegrad.estimate(eager.nn.Linear(64, 64), eager.zeros(8, 64))
    assert ours.cycles == tilegrad.estimate(torch.nn.Linear(64, 64), torch.zeros(8, 64)).cycles


@pytest.mark.parametrize(("rows", "fits"), [(2**8, True), (2**15, False)])
def test_xl_ipu_devices_hold_one_replica_and_one_transfer(rows, fits):
    program = xl.Ir(replication=2)
    program.num_host_transfers = 1000
    with program.main_graph:
        source, sink = (
            xl.h2d_stream((rows, 2**13), xl.float32),
            xl.d2h_stream((rows, 2**13), xl.float32),
        )
        scale = xl.variable(np.ones(2**13, np.float32))
        body = program.create_graph(
            lambda s: xl.ops.host_store(sink, xl.ops.host_load(source) * s), scale
        )
        xl.ops.repeat(body, 1000, scale)
    if fits:
        xl.Session(program, "ipu_model")
    else:
        with pytest.raises(tilegrad.OutOfMemoryError):
            xl.Session(program, "ipu_model")
