"""Each piece of advice comes when it applies, and following it helps."""

import re

import pytest
import torch

import tilegrad
from tests.device_sim.simulated import SMALL, Stack, inferred, simulator, trained
from tilegrad import TensorLocationSettings


def report(ipus=(0, 0), width=256, rows=4, half=False, setters="", accum_type=None, **given):
    with torch.device("meta"):
        model = Stack(width, len(ipus), given.pop("checkpoints", False)).on_ipus(*ipus)
    options = simulator(**given)
    exec(setters and f"options.{setters}", {**vars(tilegrad), "options": options, "torch": torch})

    def optimizer(weights):
        return tilegrad.optim.Adam(weights, accum_type=accum_type)

    return trained(model.half() if half else model, options, rows, optimizer)


OFF_CHIP = "TensorLocations.setOptimizerLocation(TensorLocationSettings().useOnChipStorage(False))"
HALF_PARTIALS = "Precision.setPartialsType(torch.float16)"


@pytest.mark.parametrize(
    ("given", "phrase", "change"),
    [
        ({}, OFF_CHIP, {"setters": OFF_CHIP}),
        ({}, "model.half()", {"half": True}),
        ({}, "over more IPUs", {"ipus": (0, 1)}),
        ({"accumulation": 2}, "accum_type=torch.float16", {"accum_type": torch.float16}),
        ({"width": 32, "rows": 2048}, "Halve the micro-batch", {"rows": 1024}),
        ({"width": 32, "rows": 2048, "ipus": [0] * 4}, "Checkpoint", {"checkpoints": True}),
    ],
)
def test_advice_on_memory(given, phrase, change):
    before, after = (report(target=SMALL, **x) for x in (given, given | change))
    assert not before.fits and phrase in " ".join(before.advice)
    assert after.peak_tile_bytes < 0.95 * before.peak_tile_bytes


def test_the_advised_memory_proportion_helps():
    shapes, options = [(768, 768)] * 2, simulator(SMALL.replace(tiles=64))
    before = inferred(torch.matmul, *shapes, options=options)
    share = float(re.search(r'Proportion\(\{"IPU0": (.*?)\}', " ".join(before.advice))[1])
    options.setAvailableMemoryProportion({"IPU0": share})
    after = inferred(torch.matmul, *shapes, options=options)
    assert after.peak_tile_bytes < 0.95 * before.peak_tile_bytes


SHARDED = "setExecutionStrategy(ShardedExecution())"


@pytest.mark.parametrize(
    ("given", "phrase", "change"),
    [
        ({}, "larger micro-batch", {"rows": 64}),
        ({"width": 1024, "rows": 512}, "model.half()", {"half": True}),
        ({"width": 1024, "rows": 512, "half": True}, HALF_PARTIALS, {"setters": HALF_PARTIALS}),
        ({"ipus": (0, 1), "accumulation": 3}, "fills or drains", {"accumulation": 64}),
        ({"ipus": (0, 0, 0, 1), "accumulation": 64}, "Move layers", {"ipus": (0, 0, 1, 1)}),
        ({"ipus": (0, 1), "accumulation": 64, "setters": SHARDED}, "take turns", {"setters": ""}),
        ({"setters": OFF_CHIP}, "Streaming memory takes", {"accumulation": 8}),
        ({"setters": "replicationFactor(8)"}, "Links take", {"accumulation": 8}),
    ],
)
def test_advice_on_speed(given, phrase, change):
    before, after = report(**given), report(**given | change)
    assert before.fits and phrase in " ".join(before.advice)
    assert after.samples_per_second > 1.05 * before.samples_per_second


def test_full_streaming_memory_is_given_as_the_reason(tmp_path):
    options = simulator(tilegrad.Target.load("mk2").replace(streaming_bytes=1000))
    options.TensorLocations.setWeightLocation(TensorLocationSettings().useOnChipStorage(False))
    (full := trained(Stack(16, 1), options)).save(tmp_path / "report.html")
    reason = "IPU 0 needs 2.2 kB of its 1.0 kB of streaming memory"  # 2 x (16 x 16 + 16) x 4
    assert str(full).startswith(f"Does not fit on 1 mk2 IPU: {reason}")
    assert reason in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert reason in str(tilegrad.OutOfMemoryError(full))
