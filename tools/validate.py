"""Predicts published runs of whole models through `tilegrad.estimate`.

    python tools/validate.py FILE.csv [--all]

docs/simulator-accuracy.md describes the columns, and what is assumed where a row is silent.
"""

from __future__ import annotations

import argparse
import csv
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

import tilegrad
from tilegrad_sim.settings import MERGING

sys.path.insert(0, str(Path(__file__).parents[1]))
from models import bert, gpt2, resnet, vit

Row = dict[str, str]
RUNS = (
    "bert_base_128_popart_pod16",
    "bert_base_128_pytorch_pod16",
    "bert_large_128_popart_pod16",
    "bert_large_128_packed_pytorch_pod64",
    "bert_large_512_packed_pytorch_pod16",
    "bert_large_512_packed_pytorch_pod64",
    "gpt2_small_alcf_pod16",
    "resnet50_alcf_16ipu",
    "resnet50_tf1_pod16",
    "resnet50_tf1_pod64",
    "resnet50_tf1_pod256",
)


class TwoProducts(nn.Module):
    """The program of Graphcore's profiling tutorial."""

    def forward(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """Multiplies from the left."""
        return a @ b @ c


def options_of(row: Row, ipus: int) -> tilegrad.Options:
    """The row's chip and memory proportions."""
    shares = json.loads(row["available_memory_proportion"] or "[0.15]")
    options = tilegrad.Options().ipuTarget(row["chip"])
    return options.setAvailableMemoryProportion(
        {f"IPU{i}": shares[i % len(shares)] for i in range(ipus)}
    )


def predict_fit(row: Row) -> tilegrad.Report:
    """The report for a row that says only whether a program fits."""
    with torch.device("meta"):
        if row["model"].startswith("resnext50"):
            model: nn.Module = resnet.ResNet50(groups=32, checkpoints=()).eval()
            inputs = [torch.zeros(int(row["micro_batch"]), 3, 224, 224)]
        else:
            model, inputs = TwoProducts(), [*map(torch.zeros, json.loads(row["options"]).values())]
    return tilegrad.estimate(model, *inputs, options=options_of(row, 1))


@cache
def _inferred(model: str, chip: str, precision: str, size: int, length: int) -> tilegrad.Report:
    depth, width, heads, hidden = map(int, re.findall(r"\d+", model))
    options = tilegrad.Options().ipuTarget(chip).enableSyntheticData(True)
    options.Precision.setPartialsType(torch.float16)
    options.Precision.setFloat8("products" if "float8 matmuls" in precision else "weights")
    with torch.device("meta"):
        network, side = vit.Vit(depth, width, heads, hidden, length), math.isqrt(length) * vit.PATCH
        images = torch.zeros(size, 3, side, side).half()
    return tilegrad.estimate(network.half().eval(), images, options=options)


def predict_inference(row: Row) -> tuple[tilegrad.Report, float]:
    """The report, and the row's metric. All tiles have the same code here."""
    sizes = int(row["micro_batch"]), int(row["seq_len"])
    report = _inferred(row["model"], row["chip"], row["precision"], *sizes)
    return report, {
        "device_cycles": report.cycles,
        "mean_tile_memory": fmean(report.fullest.tile_peaks) - report.fullest.bytes_by_role["gaps"],
        "max_tile_memory": report.peak_tile_bytes,
        "mean_tile_exchange_code": report.fullest.exchange_code_bytes,
        "max_tile_exchange_code": report.fullest.exchange_code_bytes,
    }[row["metric"]]


def training_run(row: Row) -> tuple[nn.Module, Sequence[Tensor], tilegrad.Options, Any]:
    """The model, one micro-batch, the options and the optimizer."""
    given, split = json.loads(row["options"]), json.loads(row["pipeline_split"])
    size, (family, _, variant) = int(row["micro_batch"]), row["model"].partition("-")
    layers = split.get("layers_per_ipu")
    options = options_of(row, len(layers or [0])).replicationFactor(int(row["replicas"]))
    options.deviceIterations(given.get("device_iterations", 1))
    options.Training.gradientAccumulation(int(row["grad_accum"]))
    options.Precision.setPartialsType(given.get("partials", "float16"))
    options._Popart.set(MERGING, "TensorFlow" in row.get("software", ""))  # which does by itself
    on_chip = given.get("optimizer_state", "off_chip" if layers else "on_chip") == "on_chip"
    location = tilegrad.TensorLocationSettings().useOnChipStorage(on_chip)
    location.useReplicatedTensorSharding(given.get("replica_sharded_state", False))
    options.TensorLocations.setOptimizerLocation(location)
    model: nn.Module
    with torch.device("meta"):
        if family.startswith("resnet50"):
            model, inputs = resnet.ResNet50().half(), resnet.micro_batch(size)
            halves = {"accum_type": torch.float16, "velocity_accum_type": torch.float16}
            return (
                model,
                inputs,
                options,
                tilegrad.optim.SGD(model.parameters(), 0.1, 0.9, **halves),
            )
        module, kind = {"bert": (bert, bert.Bert), "gpt2": (gpt2, gpt2.Gpt2)}[family]
        sizes = getattr(module, variant.upper())
        model = kind(*sizes, *([given["vocab"]] if "vocab" in given else [])).half()
        inputs = module.micro_batch(size, int(row["seq_len"]))
    model.split(layers, options)
    rule = tilegrad.optim.AdamW if given.get("optimizer") == "adamw" else tilegrad.optim.LAMB
    return model, inputs, options, rule(model.parameters(), accum_type=torch.float16)


def predict_training(row: Row) -> tuple[tilegrad.Report, float]:
    """The report, and the throughput as it is published: packed rows hold several sequences."""
    model, inputs, options, optimizer = training_run(row)
    report = tilegrad.estimate(model, *inputs, options=options, optimizer=optimizer)
    return report, report.samples_per_second * json.loads(row["options"]).get("packing_factor", 1)


def _fullness(report: tilegrad.Report) -> str:
    return f"{report.peak_tile_bytes / report.tile_bytes:14.0%}  {report.verdict}"


def compare(
    rows: Sequence[Row], predict: Callable[[Row], tuple[tilegrad.Report, float]]
) -> tuple[list[float], list[tilegrad.Report]]:
    """Prints a line for each row. Gives the sizes of the errors, and the reports."""
    errors, reports = [], []
    for row in rows:
        (report, predicted), published = predict(row), float(row["value"])
        figures = f"{published:12,.0f}{predicted:12,.0f}{predicted / published - 1:+8.1%}"
        print(f"{row['name']:40}{figures}{_fullness(report)}", flush=True)
        errors.append(abs(predicted / published - 1))
        reports.append(report)
    return errors, reports


def main(arguments: Sequence[str] | None = None) -> None:
    """Prints published beside predicted, and last a summary as JSON."""
    parser = argparse.ArgumentParser(description="Predicts published runs of whole models.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--all", action="store_true", help="every run, not the manual's eleven")
    given = parser.parse_args(arguments)
    with given.file.open(newline="") as file:
        rows = list(csv.DictReader(file))
    runs = [row for row in rows if row["kind"] == "training" and row["grad_accum"]]
    if not given.all:
        runs = [row for row in runs if row["name"] in RUNS] or runs
    inferences = [row for row in rows if row["kind"] == "inference"]
    print(f"{'run':40}{'published':>12}{'predicted':>12}{'error':>8}{'fullest tile':>14}  verdict")
    errors, reports = compare(runs, predict_training)
    inference_errors, others = compare(inferences, predict_inference)
    outcomes = [(report, True) for report in (*reports, *{id(x): x for x in others}.values())]
    verdicts = []
    for row in (row for row in rows if row["kind"] == "fit"):
        report, fits = predict_fit(row), row["fits"] == "true"
        outcomes.append((report, fits))
        verdicts.append(report.fits == fits)
        words = "".join(f"{'fits' if x else 'overflows':>12}" for x in (fits, report.fits))
        print(f"{row['name']:40}{words}{'':8}{_fullness(report)}")
    summary = {
        "runs": len(runs),
        "mean_error": fmean(errors or [0]),
        "worst_error": max(errors, default=0),
        "fit": sum(report.fits for report in reports),
        "verdicts": len(verdicts),
        "right": sum(verdicts),
        "undecided": sum(report.verdict == "undecided" for report, _ in outcomes),
        "wrong_definite": sum(x.verdict == ("overflows" if ran else "fits") for x, ran in outcomes),
        "inference_error": fmean(inference_errors or [0]),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
