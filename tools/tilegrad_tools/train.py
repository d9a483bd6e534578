"""Trains an ONNX file on arrays, a table or images, and writes it with its new weights."""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from tilegrad import Error
from tilegrad_compiler.files import check_writable
from tilegrad_tools.arguments import OPTIMIZERS, add_freezing, number

LOSSES = ("cross-entropy", "binary-cross-entropy", "mse", "l1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="the .onnx file, which is left as it is")
    add(
        "data",
        type=Path,
        help=".npz, .npy, .csv, .parquet, or a folder of .npy files or of images by class",
    )
    add("-o", "--output", type=Path, metavar="FILE", help="default: MODEL.trained.onnx")
    add("--json", action="store_true", help="print the result as JSON, and no progress")

    add = parser.add_argument_group("data and loss").add_argument
    add(
        "--input",
        action="append",
        metavar="KEY",
        help="the array for each input in turn, or each column of a table",
    )
    add(
        "--target",
        metavar="KEY",
        help="the array, column or .npy file of targets (default: what is left)",
    )
    add(
        "--prediction",
        metavar="OUTPUT",
        help="the output that is judged (default: the first of floats)",
    )
    add("--loss", choices=LOSSES, help="default: by the output and the targets")
    add("--validation", type=_share_or_path, default=0.1, metavar="SHARE|DATA",
        help="the share of the samples that is held out (default: 0.1), or other data")  # fmt: skip
    add("--head", type=number(int, 1), metavar="N", help="pool the output, and add N new scores")
    add("--image-size", type=number(int, 1), metavar="PIXELS", help="if the model leaves it free")
    add("--mean", type=float, nargs="+", default=[0], help="subtracted from pixels of 0 to 1")
    add("--std", type=float, nargs="+", default=[1], help="divides them after that")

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


def _share_or_path(text: str) -> float | Path:
    try:
        float(text)
    except ValueError:
        return Path(text)
    return float(number(float, 0, 1)(text))


def main(options: argparse.Namespace) -> int:
    from tilegrad_tools.training.best import Best
    from tilegrad_tools.training.setup import trainer_for

    output = options.output or options.model.parent / f"{options.model.stem}.trained.onnx"
    _check_flags(options, output)
    (trainer, plan), epochs = trainer_for(options), []
    console = Console(
        quiet=options.json, markup=False, highlight=False, emoji=False, soft_wrap=True
    )
    console.print(_in_words(plan))
    resumes, length = options.resume and options.checkpoint.exists(), trainer.steps_per_epoch
    done = trainer.resume(options.checkpoint) if resumes else 0
    best = Best(trainer.objective.model, options.checkpoint, trainer.split)
    if before := trainer.validate():
        console.print(f"before training: {_figures(before)}")
    if resumes:
        console.print(f"Resuming after epoch {done}.")
        best.resume(done)
        best.offer(done, before.get("validation_loss", best.loss))
    is_watched = console.is_terminal and not options.json
    with Progress(console=console, transient=True, disable=not is_watched) as progress:
        bar = progress.add_task("compiling", total=options.epochs * length, completed=done * length)
        for epoch in range(done + 1, options.epochs + 1):
            total, count = 0.0, 0
            for loss, terms in trainer.epoch(epoch):
                total, count = total + loss * terms, count + terms
                progress.update(bar, advance=1, description=f"epoch {epoch}, loss {loss:.4f}")
            scores = {"loss": total / count, **trainer.validate()}
            best.offer(epoch, scores.get("validation_loss", best.loss))
            if options.checkpoint:
                trainer.save(options.checkpoint, epoch)
            epochs.append({"epoch": epoch, **scores})
            console.print(f"epoch {epoch}: {_figures(scores)}")
    best.restore()
    trainer.objective.model.save(output)
    kept = best.epoch or max(done, options.epochs)
    if before and best.loss > before["validation_loss"]:
        console.print("No epoch has beaten the model's start. Try a lower --lr.")
    console.print(f"Wrote {output}, with the weights of epoch {kept}.")
    if options.json:
        result = {
            "output": str(output),
            "plan": plan,
            "before": before,
            "resumed_after_epoch": done,
        }
        print(json.dumps(result | {"epochs": epochs, "best_epoch": kept}, indent=2))
    return 0


def _figures(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {value:.4f}" for key, value in scores.items())


def _in_words(plan: Mapping[str, Any]) -> str:
    def some(items: list[Any]) -> str:
        return ", ".join(map(str, items[:6])) + ", …" * (len(items) > 6)

    def counted(weights: Mapping[str, int]) -> str:
        return (
            f"{len(weights)} weights, with {sum(weights.values()):,} elements: {some([*weights])}"
        )

    classes = [f"{i} is {x}" for i, x in enumerate(plan["classes"]) if x != f"(class {i})"]
    judged = f"'{plan['prediction']}' ({plan['prediction_is']})"
    lines = [
        plan["head_on"] and f"A new head reads {plan['head_on']}.",
        f"Training {counted(plan['trained'])}",
        plan["frozen"] and f"Frozen are {counted(plan['frozen'])}",
        f"Inputs, in this order: {some(plan['inputs'])}",
        f"Loss: {plan['loss']} of {judged} against '{plan['target']}'.",
        plan["classes"] and f"Classes: {some(classes)}",
        f"Samples: {plan['samples']:,} to train on, {plan['validation_samples']:,} to validate.",
    ]
    return "\n".join(filter(None, lines))


def _check_flags(options: argparse.Namespace, output: Path) -> None:
    if options.resume and not options.checkpoint:
        raise Error("--resume needs --checkpoint.")
    if options.momentum is not None and options.optimizer not in ("sgd", "rmsprop"):
        raise Error(f"--momentum is for sgd and rmsprop, not {options.optimizer}.")
    if options.checkpoint and options.checkpoint.exists() and not options.resume:
        raise Error(f"{options.checkpoint} exists. Continue from it with --resume, or remove it.")
    for path in filter(None, (output, options.checkpoint)):  # before the work, not after it
        check_writable(path)
        data = (
            x
            for x in (options.data, options.validation, options.target)
            if x and not isinstance(x, float)
        )
        if os.path.realpath(path) in map(os.path.realpath, data):
            raise Error(f"Writing {path} would destroy the data. Choose another name.")
    if options.checkpoint and os.path.realpath(options.checkpoint) == os.path.realpath(output):
        raise Error(f"The checkpoint and the output are both {output}. Give them different names.")
