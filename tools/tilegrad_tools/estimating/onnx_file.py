"""The program of an ONNX file."""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping

import numpy as np

import tilegrad
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import Symbol
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.memory import require_memory
from tilegrad_tools.arguments import optimizer_for


def report_of(options: argparse.Namespace) -> tilegrad.Report:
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
    return tilegrad.estimate(
        AnyLoss(model) if optimizer else model.eval(),
        *inputs,
        options=tilegrad.Options().ipuTarget(options.target or "mk2"),
        optimizer=optimizer,
    )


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
