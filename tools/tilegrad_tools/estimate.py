"""Estimates whether an ONNX file fits an IPU, and its speed there. Exits with 1 if it does not."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import tilegrad
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import Symbol
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.memory import require_memory
from tilegrad_tools.arguments import OPTIMIZERS, add_freezing, number, optimizer_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="the .onnx file")
    add("--target", default="mk2", help="mk1, mk2 (the default), bow, c600, or a TOML file")
    add("--batch-size", type=number(int, 1), help="for a free first dimension (default: 1)")
    add("--dim", action="append", default=[], type=_named_size, metavar="NAME=SIZE",
        help="the size of another free dimension; may be repeated")  # fmt: skip
    add("--optimizer", choices=OPTIMIZERS, help="estimate training with this, not inference")
    add_freezing(parser)
    add("--report", type=Path, metavar="FILE", help="also write the report, as .html or .json")
    add("--json", action="store_true", help="print the report as JSON")


def _named_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not (name and size.isdecimal() and int(size)):
        raise argparse.ArgumentTypeError(f"{text} is not like sequence=128")
    return name, int(size)


def main(options: argparse.Namespace) -> int:
    from tilegrad import eager
    from tilegrad_tools.training.objective import AnyLoss

    if (options.freeze or options.only) and not options.optimizer:
        raise tilegrad.Error("--freeze and --only are for training. Add --optimizer.")
    model = eager.nn.OnnxModule(options.model, master_weights=False)
    types = {name: model.file.input_type(name) for name in model.input_names}
    inputs = map(eager.from_numpy, _examples(types, options.batch_size, dict(options.dim)))
    optimizer = options.optimizer and optimizer_for(
        model, options.optimizer, options.freeze, options.only
    )
    report = tilegrad.estimate(
        AnyLoss(model) if optimizer else model.eval(),
        *inputs,
        options=tilegrad.Options().ipuTarget(options.target),
        optimizer=optimizer,
    )
    if options.report:
        report.save(options.report)
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    return 0 if report.fits else 1


def _examples(
    types: Mapping[str, Value], batch: int | None, given: dict[str, int]
) -> list[NDArray]:
    free = {str(n) for x in types.values() for n in x.shape if isinstance(n, Symbol)}
    first = {str(x.shape[0]) for x in types.values() if x.ndim} & free
    if unknown := given.keys() - free:
        known = ", ".join(sorted(free)) or "none"
        raise tilegrad.Error(f"No free dimension is named '{min(unknown)}'. The model has {known}.")
    if batch and not first and any(x.shape[:1] not in ((), (batch,)) for x in types.values()):
        raise tilegrad.Error("The model fixes its batch size. Leave out --batch-size.")
    sizes = dict.fromkeys(first, batch or 1) | given
    if missing := free - sizes.keys():
        raise tilegrad.Error(f"A dimension is free. Give its size with --dim {min(missing)}=SIZE.")
    examples = []
    for name, x in types.items():
        shape = [n if isinstance(n, int) else sizes[str(n)] for n in x.shape]
        require_memory(math.prod(filter(None, shape)) * x.dtype.itemsize, f"The input '{name}'")
        examples.append(np.zeros(shape, x.dtype))
    return examples
