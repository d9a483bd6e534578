"""Epochs of training and validation. Their order depends on the seed alone, so they resume."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tilegrad
from tilegrad import eager
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_tools.training.objective import Objective

_ADVICE = "Lower --lr, or check the data."


class Trainer:
    def __init__(
        self,
        objective: Objective,
        optimizer: eager.optim.Optimizer,
        columns: Sequence[NDArray],
        validation: float,
        batch_size: int,
        fixed: int | None,
        seed: int,
    ) -> None:
        """A model whose batch size is `fixed` accumulates gradients up to `batch_size`."""
        self.objective, self.optimizer, self.columns = objective, optimizer, columns
        self.batch_size, self.fixed, self.seed = batch_size, fixed, seed
        order = np.random.default_rng(seed).permutation(len(columns[0]))
        self.held_out, self.samples = np.split(order, [math.ceil(validation * len(order))])
        self._split = f"--seed {seed} and --validation {validation} on {len(order)} samples"
        self.steps_per_epoch = (math.floor if fixed else math.ceil)(len(self.samples) / batch_size)
        if not self.steps_per_epoch:
            raise tilegrad.Error(f"{len(self.samples)} training samples are too few for one batch.")
        options = tilegrad.Options().randomSeed(seed).outputMode(tilegrad.OutputMode.All)
        options.Training.gradientAccumulation(batch_size // (fixed or batch_size))
        self.step = tilegrad.trainingModel(objective, options, optimizer)
        self._predict = tilegrad.inferenceModel(objective.model)

    def save(self, path: Path, epochs: int) -> None:
        self.step.saveCheckpoint(path, {"epochs": str(epochs), "split": self._split})

    def resume(self, path: Path) -> int:
        """Gives the count of epochs that are done."""
        notes = self.step.loadCheckpoint(path)
        done, split = notes.get("epochs", ""), notes.get("split", self._split)
        if split != self._split and len(self.held_out):
            warning = f"{path} is from {split}, so it may have trained on what is held out now."
            print(f"tilegrad train: {warning}", file=sys.stderr)
        self.optimizer.param_groups[0].update(self.optimizer.defaults)  # the flags count
        return int(done) if done.isdecimal() and len(done) < 20 else 0

    def epoch(self, number: int) -> Iterator[float]:
        """The loss of each step."""
        self.objective.train()
        order = np.random.default_rng([self.seed, number]).permutation(self.samples)
        for i in range(self.steps_per_epoch):
            rows = order[i * self.batch_size :][: self.batch_size]
            loss = self.step(*(eager.from_numpy(x[rows]) for x in self.columns)).mean().item()
            if not math.isfinite(loss):
                raise tilegrad.Error(f"The loss became {loss} in epoch {number}. {_ADVICE}")
            yield loss
        if not all(weight.isfinite().all() for weight in self.optimizer.param_groups[0]["params"]):
            raise tilegrad.Error(f"A weight overflowed at the end of epoch {number}. {_ADVICE}")

    def validate(self) -> dict[str, Any]:
        if not len(self.held_out):
            return {}
        objective, losses, hits = self.objective.eval(), [], []
        size = self.fixed or self.batch_size
        for start in range(0, len(self.held_out), size):
            rows = self.held_out[start:][:size]
            padded = np.resize(rows, size) if self.fixed else rows
            inputs = (eager.from_numpy(x[padded]) for x in self.columns[:-1])
            prediction = objective.prediction_in(self._predict(*inputs))[: len(rows)]
            target = eager.from_numpy(self.columns[-1][rows])
            losses.append(objective.loss(prediction, target).item() * len(rows))
            if objective.kind == "cross-entropy" and not target.is_floating_point():
                scores, labels = objective.for_classes(prediction, target)
                hits += (scores.argmax(1) == labels)[labels != -100].tolist()
        if not math.isfinite(loss := sum(losses) / len(self.held_out)):
            raise tilegrad.Error(f"The validation loss became {loss}. {_ADVICE}")
        accuracy = {"validation_accuracy": sum(hits) / len(hits)} if hits else {}
        return {"validation_loss": loss, **accuracy}
