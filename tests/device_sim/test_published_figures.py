"""The two tools that hold the simulator against files of figures."""

import csv
import json

import pytest

from models import gpt2
from tilegrad import Target
from tools import calibrate, validate

MK2 = Target.load("mk2")
KERNEL = {"passes": "fwd", "target": "mk2", "tiles": "1472", "dtype": "float16"}
KERNEL |= {"partials_dtype": "float32", "available_memory_proportion": "0.6", "macs": ""}
KERNEL |= {"cycles_include": "", "memory_includes_code": "false", "total_memory_bytes": ""}
KERNEL |= {"provenance": "made up", "family": "one"}


def kernel(op, sizes, **columns):
    return {**KERNEL, "op": op, "params": json.dumps(sizes), **columns}


@pytest.fixture
def printed(tmp_path, capsys):
    """The lines that a tool prints for some rows."""

    def printed(tool, rows, *flags):
        with (path := tmp_path / "rows.csv").open("w", newline="") as file:
            (writer := csv.DictWriter(file, rows[0])).writeheader()
            writer.writerows(rows)
        tool.main([str(path), *flags])
        return capsys.readouterr().out.splitlines()

    return printed


def test_calibration_scores_what_it_has_a_benchmark_of(printed):
    add = kernel("tile_add", {"elements": 100}, target="bow", dtype="float32")  # 420 cycles
    rows = [{**add, "cycles": 420}, {**add, "cycles": 840}, {**add, "op": "build", "cycles": 1}]
    lines = printed(calibrate, rows)
    assert json.loads(lines[-1]) == {"rows": 2, "cycles_error": 0.25, "memory_error": None}
    assert lines[0] == "Not scored, for there is no benchmark of it: build"


def test_tuning_finds_the_figures_that_made_the_rows(printed):
    chip, rows = MK2.replace(kernel_code_bytes=1000), []
    for size in (16, 32):
        sizes = {"groups": 1, "m": size, "k": size, "n": size}
        row = kernel("matmul", sizes, memory_includes_code="true", family=str(size))
        cycles, memory = calibrate.predict(row, chip)
        rows.append({**row, "cycles": cycles, "total_memory_bytes": memory})
    lines = printed(calibrate, rows, "--leave-out")
    assert "each family when left out: cycles 0.0%, memory 0.0%" in lines
    assert lines[0].endswith("1000)") and json.loads(lines[-1])["memory_error"] > 0.1


def test_the_baseline_fits_a_straight_line():
    rows = [kernel("matmul", {}, macs=str(n), cycles=str(3 * n + 50)) for n in (10, 200, 3000)]
    assert list(calibrate.baseline_errors(rows).values()) == pytest.approx([0] * 3, abs=1e-9)


VGG = {"batch": 4, "field": [56, 56], "kernel": [3, 3], "stride": [1, 1], "groups": 1}
VGG |= {"padding_lower": [1, 1], "padding_upper": [1, 1]}
VGG |= {"in_channels_per_group": 256, "out_channels_per_group": 256}
THIN = {"groups": 1, "batch": 80, "in_features": 1324, "out_features": 100}
POOL = {**VGG, "pool": "max", "batch": 1, "channels": 768, "field": [17, 17]}
TABLE = {"table_rows": 100_000, "row_width": 200, "indices": 1440}
SUM = {"shape": [4, 12544, 8], "reduce_dims": [1], "operation": "add"}
GRU = {"batch": 16, "steps": 25, "in_features": 1024, "hidden": 1024}


@pytest.mark.parametrize(
    ("row", "cycles", "memory"),
    [
        (kernel("conv", VGG, passes="fwd+bwd+wu", memory_includes_code="true"), 789_468, 436.5e6),
        (kernel("fully_connected", THIN, passes="fwd+bwd+wu"), 15_177, 7.0e6),
        (kernel("pool", POOL, passes="fwd+bwd"), 12_162, 4.86e6),
        (kernel("embedding", TABLE, passes="fwd+wu", memory_includes_code="true"), 155_289, 60.3e6),
        (kernel("reduce", SUM), 3357, 0.98e6),
        (kernel("lstm", GRU), 334_603, 36.1e6),
        (kernel("gru", GRU), 432_853, 30.4e6),
        (kernel("gru", GRU, passes="fwd+bwd+wu"), 1_356_482, 50.7e6),
    ],
    ids=["VGG-16", "thin", "pooling", "embedding", "sum", "LSTM", "GRU", "GRU in training"],
)
def test_a_layer_is_near_the_estimate_of_graphcores_poplibs(row, cycles, memory):
    found = calibrate.predict(row, MK2)
    assert found == (pytest.approx(cycles, rel=0.15), pytest.approx(memory, rel=0.25))


RUN = {"name": "a", "kind": "training", "chip": "bow", "seq_len": 8, "micro_batch": 2, "fits": ""}
RUN |= {"grad_accum": 5, "replicas": 2, "available_memory_proportion": "", "options": "{}"}
RUN |= {"pipeline_split": '{"layers_per_ipu": [1, 1]}', "value": 1, "model": "gpt2-small"}


def test_validation_compares_throughputs_and_verdicts(printed, monkeypatch):
    monkeypatch.setattr(gpt2, "SMALL", (8, 2, 2))
    report, speed = validate.predict_training(RUN)
    assert (report.target, report.ipus, report.stages, report.samples) == ("bow", 4, 3, 2 * 5 * 2)
    packed = {**RUN, "options": '{"packing_factor": 3}', "value": 2 * speed}
    shapes = json.dumps({"a": [9, 6], "b": [6, 3], "c": [3, 2]})
    fits = [{**RUN, "kind": "fit", "options": shapes, "fits": fits} for fits in ("true", "false")]
    assert json.loads(printed(validate, [packed, *fits])[-1]) == pytest.approx(
        {"runs": 1, "mean_error": 0.5, "worst_error": 0.5, "fit": 1, "verdicts": 2, "right": 1}
        | {"undecided": 0, "wrong_definite": 1, "inference_error": 0}
    )


def test_validation_reads_an_inference_row():
    row = {**RUN, "chip": "c600", "seq_len": 4, "metric": "device_cycles"}
    row["model"] = "vit: 2 blocks, width 32, 2 heads, MLP 64, attention pooling"
    (narrow, cycles), (wide, _) = (
        validate.predict_inference({**row, "precision": precision})
        for precision in ("float8 matmuls", "float8 weights")
    )
    assert cycles == narrow.cycles != wide.cycles and not narrow.cycles_by_kind["host"]
    assert "blocks.1.qkv" in narrow.cycles_by_layer and "blocks.2.qkv" not in narrow.cycles_by_layer
