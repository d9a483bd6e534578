"""Trains an ONNX file on the arrays of an .npz file, and writes it with its new weights."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import Progress

from tilegrad import Error
from tilegrad_compiler.files import check_writable
from tilegrad_tools.arguments import OPTIMIZERS, add_freezing, number, optimizer_for

if TYPE_CHECKING:
    from tilegrad_tools.training.loop import Trainer

LOSSES = ("cross-entropy", "binary-cross-entropy", "mse", "l1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="the .onnx file, which is left as it is")
    add("data", type=Path, help="an array for each input, under its name, and one of targets")
    add("-o", "--output", type=Path, metavar="FILE", help="default: MODEL.trained.onnx")
    add("--json", action="store_true", help="print the result as JSON, and no progress")

    add = parser.add_argument_group("data and loss").add_argument
    add("--input", action="append", metavar="KEY", help="the array for each input, in their order")
    add("--target", metavar="KEY", help="the array of targets (default: the one that is left)")
    add("--prediction", metavar="OUTPUT", help="the output that is judged (default: the first)")
    add("--loss", choices=LOSSES, help="default: cross-entropy for integer targets, else mse")
    add("--validation", type=number(float, 0, 1), default=0.1, metavar="SHARE",
        help="the share of the samples that is held out (default: 0.1)")  # fmt: skip

    add = (group := parser.add_argument_group("training")).add_argument
    add("--epochs", type=number(int, 1), default=10, help="default: 10")
    add("--batch-size", type=number(int, 1), help="default: 32, or the next that the model allows")
    add("--optimizer", choices=OPTIMIZERS, default="adamw", help="default: adamw")
    add("--lr", type=number(float, 0), default=1e-3, help="the learning rate (default: 0.001)")
    add("--weight-decay", type=number(float, 0), help="default: 0.01 for adamw, else 0")
    add("--momentum", type=number(float, 0), help="for sgd and rmsprop (default: 0)")
    add_freezing(group)
    add("--seed", type=number(int, 0, 2**63), default=0, help="for the split and the order")
    add("--checkpoint", type=Path, metavar="FILE", help="save the state here after each epoch")
    add("--resume", action="store_true", help="continue from --checkpoint, if that exists")


def main(options: argparse.Namespace) -> int:
    output = options.output or options.model.parent / f"{options.model.stem}.trained.onnx"
    _check_flags(options, output)
    trainer, epochs = _trainer(options), []
    resumes, length = options.resume and options.checkpoint.exists(), trainer.steps_per_epoch
    done = trainer.resume(options.checkpoint) if resumes else 0
    console = Console(quiet=options.json, markup=False, highlight=False)
    if resumes:
        console.print(f"Resuming after epoch {done}.")
    is_watched = console.is_terminal and not options.json
    with Progress(console=console, transient=True, disable=not is_watched) as progress:
        bar = progress.add_task("compiling", total=options.epochs * length, completed=done * length)
        for epoch in range(done + 1, options.epochs + 1):
            losses = []
            for loss in trainer.epoch(epoch):
                losses.append(loss)
                progress.update(bar, advance=1, description=f"epoch {epoch}, loss {loss:.4f}")
            scores = {"loss": fmean(losses), **trainer.validate()}
            if options.checkpoint:
                trainer.save(options.checkpoint, epoch)
            epochs.append({"epoch": epoch, **scores})
            figures = (f"{key.replace('_', ' ')} {value:.4f}" for key, value in scores.items())
            console.print(f"epoch {epoch}: {', '.join(figures)}", soft_wrap=True)
    trainer.objective.model.save(output)
    result: dict[str, Any] = {"output": str(output), "resumed_after_epoch": done, "epochs": epochs}
    print(json.dumps(result, indent=2) if options.json else f"Wrote {output}.")
    return 0


def _check_flags(options: argparse.Namespace, output: Path) -> None:
    if options.resume and not options.checkpoint:
        raise Error("--resume needs --checkpoint.")
    if options.momentum is not None and options.optimizer not in ("sgd", "rmsprop"):
        raise Error(f"--momentum is for sgd and rmsprop, not {options.optimizer}.")
    if options.checkpoint and options.checkpoint.exists() and not options.resume:
        raise Error(f"{options.checkpoint} exists. Continue from it with --resume, or remove it.")
    for path in filter(None, (output, options.checkpoint)):  # before the work, not after it
        check_writable(path)
        if os.path.realpath(path) == os.path.realpath(options.data):
            raise Error(f"Writing {path} would destroy the data. Choose another name.")
    if options.checkpoint and os.path.realpath(options.checkpoint) == os.path.realpath(output):
        raise Error(f"The checkpoint and the output are both {output}. Give them different names.")


def _trainer(options: argparse.Namespace) -> Trainer:
    from tilegrad.eager.nn import OnnxModule
    from tilegrad_tools.training import data
    from tilegrad_tools.training.loop import Trainer
    from tilegrad_tools.training.objective import Objective

    model = OnnxModule(options.model)
    inputs = {name: model.file.input_type(name) for name in model.input_names}
    columns = data.columns(options.data, inputs, options.input, options.target)
    fixed = next((n for x in inputs.values() for n in x.shape[:1] if isinstance(n, int)), None)
    size = options.batch_size or 32 + -32 % (fixed or 1)
    if fixed and size % fixed:
        raise Error(f"The model takes {fixed} samples at a time. Make --batch-size a multiple.")
    loss = options.loss or ("mse" if columns[-1].dtype.kind == "f" else "cross-entropy")
    if loss == "binary-cross-entropy" and (columns[-1].min() < 0 or columns[-1].max() > 1):
        raise Error("binary-cross-entropy needs targets from 0 to 1.")
    given = {key: getattr(options, key) for key in ("lr", "weight_decay", "momentum")}
    settings = {key: value for key, value in given.items() if value is not None}
    optimizer = optimizer_for(model, options.optimizer, options.freeze, **settings)
    objective = Objective(model, loss, options.prediction)
    return Trainer(objective, optimizer, columns, options.validation, size, fixed, options.seed)
