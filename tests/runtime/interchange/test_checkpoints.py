"""Resuming is bit-exact, and a file that does not fit changes nothing."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tilegrad
from tests.runtime.interchange.onnx_models import arrays, assert_same
from tests.runtime.interchange.trainers import adam, losses, trainer
from tilegrad import eager

OPTIMIZERS = {
    "AdamW": adam,
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, dampening=0.5),
    "NAdam": torch.optim.NAdam,
    "Adagrad": lambda p: torch.optim.Adagrad(p, initial_accumulator_value=0.1),
    "PopTorch's SGD": lambda p: tilegrad.optim.SGD(p, 0.1, momentum=0.9, use_combined_accum=False),
    "LAMB": lambda p: tilegrad.optim.LAMB(p, loss_scaling=8.0),
}


@pytest.fixture
def verified_stages():
    """Replaces the check after every pass, which these graphs have had elsewhere."""


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resuming_is_bit_exact_before_and_after_compiling(name, tmp_path):
    step, optimizer = trainer(optimizer=OPTIMIZERS[name])
    step.saveCheckpoint(tmp_path / "start")
    first = losses(step, range(3))
    optimizer.param_groups[0]["lr"] /= 3
    step.saveCheckpoint(tmp_path / "middle")
    second = losses(step, range(3))

    other, its_optimizer = trainer(1, OPTIMIZERS[name])
    other.loadCheckpoint(tmp_path / "middle")
    assert losses(other, range(3)) == second
    assert_same(arrays(other.model), arrays(step.model))
    assert len(its_optimizer.state) == len(optimizer.state)
    for file, expected in (("start", first), ("middle", second)):
        other.loadCheckpoint(tmp_path / file)
        assert losses(other, range(3)) == expected


def test_the_loss_scale_and_the_buffers_of_replicas_resume(tmp_path):
    def make(seed):
        options = tilegrad.Options().replicationFactor(2).broadcastBuffers(False)
        options.Training.setAutomaticLossScaling(True)
        return trainer(seed, options=options)[0]

    step, other = make(0), make(1)
    losses(step, range(2))
    step.saveCheckpoint(tmp_path / "a")
    other.loadCheckpoint(tmp_path / "a")
    for each, name in ((step, "b"), (other, "c")):
        losses(each, range(2))
        each.saveCheckpoint(tmp_path / name)
    assert_same(state := load_file(tmp_path / "b"), load_file(tmp_path / "c"))
    assert {"norm.running_mean.replicas", "optimizer.loss_scale_adaptation"} <= state.keys()


def test_a_file_moves_to_the_simulator_and_back(tmp_path):
    (plain, _), (simulated, _) = trainer(), trainer(1, options=tilegrad.Options().useIpuModel(True))
    for source, target in ((plain, simulated), (simulated, plain)):
        losses(source, range(2))
        source.saveCheckpoint(tmp_path / "state")
        target.loadCheckpoint(tmp_path / "state")
        assert losses(target, range(2)) == pytest.approx(losses(source, range(2)), rel=1e-5)


class Noisy(eager.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = eager.nn.Linear(2, 2, bias=False), eager.nn.BatchNorm1d(2)

    def forward(self, x):
        return eager.nn.functional.dropout(self.norm(self.layer(x)), 0.25).exp().mean()


def noisy_trainer():
    model = Noisy()
    return tilegrad.trainingModel(model, optimizer=eager.optim.AdamW(model.parameters()))


ROWS = [[1.0, 2.0], [0.5, -1.0], [3.0, 0.0], [-2.0, 1.0]]
NEXT_LOSSES = {1: [1.6155951, 1.4672387]}
"""What the run that wrote each version's file went on to give."""


@pytest.mark.parametrize("version", range(1, 1 + max(NEXT_LOSSES)))
def test_a_file_of_every_version_resumes(version):
    step = noisy_trainer()
    step.loadCheckpoint(Path(__file__).with_name(f"checkpoint_{version}.safetensors"))
    found = [step(eager.tensor(ROWS)).item() for _ in range(2)]
    assert found == pytest.approx(NEXT_LOSSES[version], rel=1e-5)


def test_the_present_version_has_a_file_with_the_same_layout(tmp_path):
    noisy_trainer().saveCheckpoint(new := tmp_path / "new")
    kept = Path(__file__).with_name(f"checkpoint_{max(NEXT_LOSSES)}.safetensors")
    assert safe_open(new, "np").metadata() == safe_open(kept, "np").metadata()
    layouts = [{k: (x.shape, x.dtype) for k, x in load_file(p).items()} for p in (new, kept)]
    assert layouts[0] == layouts[1]


def test_half_types_and_inference(tmp_path):
    source, target = (torch.nn.Linear(2, 2).bfloat16() for _ in range(2))
    tilegrad.trainingModel(source, optimizer=adam(source.parameters())).saveCheckpoint(
        tmp_path / "a"
    )
    tilegrad.inferenceModel(target).loadCheckpoint(tmp_path / "a")
    assert target.weight.equal(source.weight)


def test_a_bad_file_is_refused_by_cause_and_changes_nothing(tmp_path):
    (source, _), (step, _), (twin, _) = trainer(), trainer(1), trainer(1)
    for each in (source, step, twin):
        losses(each, range(2))
    source.saveCheckpoint(good := tmp_path / "good")
    state, bad = load_file(good) | {"optimizer.0.lr": np.array(0.5)}, tmp_path / "bad"
    moment = "optimizer.head.weight.exp_avg"

    def edited(changes, **header):
        save_file(
            {k: x for k, x in (state | changes).items() if x is not None}, bad, header or None
        )

    for write, cause in [
        (lambda: None, "No such file"),
        (lambda: bad.write_bytes(good.read_bytes()[:-4]), "truncated"),
        (lambda: edited({}, format="tilegrad", version="2"), "format version 2"),
        (lambda: edited({}, optimizer="adam"), "for the optimizer 'adam'"),
        (lambda: edited({"head.bias": np.zeros(5, np.float32)}), r"head.bias is float32\[5\]"),
        (lambda: edited({moment: state[moment].astype(float)}), "exp_avg is float64"),
        (lambda: edited({moment: None}), f"missing are {moment}"),
        (lambda: edited({"tail": np.zeros(1)}), "unexpected are tail"),
        (lambda: edited({"optimizer.max_grad_norm": np.array(1.0)}), "sets max_grad_norm"),
    ]:
        write()
        with pytest.raises(tilegrad.Error, match=cause):
            step.loadCheckpoint(bad)
    assert losses(step, range(2)) == losses(twin, range(2))


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (step, _), path, plain = trainer(), tmp_path / "state", tmp_path / "plain"
    step.saveCheckpoint(path)
    plain.write_bytes(path.read_bytes())
    assert path.stat().st_mode == plain.stat().st_mode
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tilegrad.Error, match="No space left"):
        trainer(1)[0].saveCheckpoint(path)
    assert path.read_bytes() == plain.read_bytes() and len(list(tmp_path.iterdir())) == 2
