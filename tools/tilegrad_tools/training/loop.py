"""Epochs and validation, for `tilegrad train`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import tilegrad
from tilegrad import eager
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_tools.training.objective import Objective
from tilegrad_tools.training.task import BINARY, CROSS_ENTROPY, PADDING, Task

_ADVICE = "Lower --lr, or check the data."


class Split:
    """Some rows of the inputs and the targets."""

    def __init__(self, columns: Sequence[NDArray], rows: NDArray, task: Task) -> None:
        self._columns, target = columns, columns[-1]
        is_real = (target != PADDING) | (task.loss not in (BINARY, CROSS_ENTROPY))
        if task.axis and target.dtype.kind == "f":
            is_real = is_real.any(task.axis)
        self.rows, self.terms = rows, is_real.reshape(len(target), -1).sum(1)
        """Each sample adds so many terms to the loss."""

    def batch(self, rows: NDArray, size: int, share: float) -> list[eager.Tensor]:
        """Filled up to `size` with samples that count for nothing."""
        shares, filled = share * (np.arange(size) < len(rows)), np.resize(rows, size)
        return [
            *(eager.from_numpy(np.asarray(x[filled])) for x in self._columns),
            eager.from_numpy(shares),
        ]


class Trainer:
    def __init__(
        self,
        objective: Objective,
        optimizer: eager.optim.Optimizer,
        training: Split,
        held_out: Split,
        batch_size: int,
        fixed: int | None,
        seed: int,
        split: str,
    ) -> None:
        """A model whose batch size is `fixed` accumulates gradients up to `batch_size`."""
        self.objective, self.optimizer = objective, optimizer
        self.training, self.held_out, self.split = training, held_out, split
        self.batch_size, self.fixed, self.seed = batch_size, fixed, seed
        self.steps_per_epoch = math.ceil(len(training.rows) / batch_size)
        if not training.terms[training.rows].any():
            raise tilegrad.Error("No sample with a label is left to train on. Lower --validation.")
        self._pieces = batch_size // (fixed or batch_size)
        options = tilegrad.Options().randomSeed(seed).outputMode(tilegrad.OutputMode.All)
        options.Training.gradientAccumulation(self._pieces)
        self.step = tilegrad.trainingModel(objective, options, optimizer)
        self._judge = tilegrad.inferenceModel(objective)

    def save(self, path: Path, epochs: int) -> None:
        self.step.saveCheckpoint(path, {"epochs": str(epochs), "split": self.split})

    def resume(self, path: Path) -> int:
        """Gives the count of epochs that are done."""
        notes = self.step.loadCheckpoint(path)
        done, split = notes.get("epochs", ""), notes.get("split", self.split)
        if split != self.split and len(self.held_out.rows):
            warning = f"{path} is from {split}, so it may have trained on what is held out now."
            print(f"tilegrad train: {warning}", file=sys.stderr)
        self.optimizer.param_groups[0].update(self.optimizer.defaults)  # the flags count
        return int(done) if done.isdecimal() and len(done) < 20 else 0

    def epoch(self, number: int) -> Iterator[tuple[float, int]]:
        """The loss of each step, and the count of terms of which it is the mean."""
        self.objective.train()
        order = np.random.default_rng([self.seed, number]).permutation(self.training.rows)
        for start in range(0, len(order), self.batch_size):
            rows = order[start:][: self.batch_size]
            if not (terms := int(self.training.terms[rows].sum())):
                continue
            size = self.batch_size if self.fixed else len(rows)
            loss = (
                self.step(*self.training.batch(rows, size, self._pieces / terms))[0].mean().item()
            )
            if not math.isfinite(loss):
                raise tilegrad.Error(f"The loss became {loss} in epoch {number}. {_ADVICE}")
            yield loss, terms
        if not all(weight.isfinite().all() for weight in self.optimizer.param_groups[0]["params"]):
            raise tilegrad.Error(f"A weight overflowed at the end of epoch {number}. {_ADVICE}")

    def validate(self) -> dict[str, float]:
        split, size = self.held_out, self.fixed or self.batch_size
        if not (terms := int(split.terms[split.rows].sum())):
            return {}
        self.objective.eval()
        loss, hits = 0.0, 0
        for start in range(0, len(split.rows), size):
            rows = split.rows[start:][:size]
            part, right = self._judge(*split.batch(rows, self.fixed or len(rows), 1 / terms))
            loss, hits = loss + part.item(), hits + right[: len(rows)].sum().item()
        if not math.isfinite(loss):
            raise tilegrad.Error(f"The validation loss became {loss}. {_ADVICE}")
        has_classes = self.objective.task.loss in (BINARY, CROSS_ENTROPY)
        return {"validation_loss": loss} | (
            {"validation_accuracy": hits / terms} if has_classes else {}
        )
