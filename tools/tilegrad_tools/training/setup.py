"""From the flags of `tilegrad train` to a trainer, and an account of what it will do."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

from tilegrad import Error
from tilegrad.eager.nn import OnnxModule
from tilegrad_compiler.capture.onnx_files.file import OnnxFile
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_tools.arguments import optimizer_for
from tilegrad_tools.training import data, head, prediction, task
from tilegrad_tools.training.images import Preparation
from tilegrad_tools.training.loop import Split, Trainer
from tilegrad_tools.training.objective import Objective


def trainer_for(options: argparse.Namespace) -> tuple[Trainer, dict[str, Any]]:
    file = OnnxFile(options.model)
    if not (inputs := {name: file.input_type(name) for name in file.inputs}):
        raise Error("The model has no input to give the data to.")
    how = Preparation(options.image_size, options.mean, options.std)
    samples = data.read(options.data, inputs, options.input or (), options.target, how)
    fixed = next((n for x in inputs.values() for n in x.shape[:1] if isinstance(n, int)), None)
    size = options.batch_size or 32 + -32 % (fixed or 1)
    if fixed and size % fixed:
        raise Error(f"The model takes {fixed} samples at a time. Make --batch-size a multiple.")
    few = [x[np.arange(fixed or 2) % len(x)] for x in samples.inputs]
    choose = head.features_of if options.head else prediction.output_of
    output, known, pooling = choose(file, options.prediction), prediction.classes_of(file), None
    if options.head:
        (features,) = prediction.example(OnnxModule(file, outputs=[output]), few, output)
        pooling = head.add(file, output, features.shape, options.head, options.seed)
        output, known = file.outputs[0], []
    model = OnnxModule(file, outputs=[output])
    given = {key: getattr(options, key) for key in ("lr", "weight_decay", "momentum")}
    settings = {key: value for key, value in given.items() if value is not None}
    optimizer = optimizer_for(model, options.optimizer, options.freeze, options.only, **settings)

    def answers(rows: NDArray) -> NDArray:
        batches = np.resize(rows, (math.ceil(len(rows) / (fixed or size)), fixed or size))
        each = (
            prediction.example(model, [x[at] for x in samples.inputs], output) for at in batches
        )
        return np.concatenate([y for (y,) in each])[: len(rows)]

    job = task.chosen(options.loss, prediction.examined(model, few), samples.target, known, answers)
    if options.head or (job.classes and job.classes is not known):
        prediction.note_classes(file, job.classes)

    columns = [*samples.inputs, job.encoded(samples.target)]
    order = np.random.default_rng(options.seed).permutation(len(columns[0]))
    split = f"--seed {options.seed} and --validation {options.validation} on {len(order)} samples"
    if isinstance(options.validation, Path):
        if samples.target.name.endswith(".npy"):
            raise Error("With a --validation file, keep the targets in the data, not in --target.")
        own = data.read(options.validation, inputs, samples.keys, samples.target.name, how)
        checked = job._replace(prediction=_shaped_for(own, model, job, fixed))
        rows = np.arange(len(own.target.values))
        training = Split(columns, order, job)
        held_out = Split([*own.inputs, checked.encoded(own.target)], rows, job)
    else:
        rows, order = np.split(order, [math.ceil(options.validation * len(order))])
        training, held_out = Split(columns, order, job), Split(columns, rows, job)
    trainer = Trainer(
        Objective(model, job), optimizer, training, held_out, size, fixed, options.seed, split
    )
    weights = dict(model.named_parameters())
    return trainer, {
        "trained": {name: x.numel() for name, x in weights.items() if x.requires_grad},
        "frozen": {name: x.numel() for name, x in weights.items() if not x.requires_grad},
        "head_on": pooling,
        "prediction": output,
        "prediction_is": job.prediction.kind,
        "inputs": samples.keys,
        "target": samples.target.name,
        "loss": job.loss,
        "classes": list(job.classes),
        "samples": len(training.rows),
        "validation_samples": len(held_out.rows),
    }


def _shaped_for(
    samples: data.Samples, model: OnnxModule, job: task.Task, fixed: int | None
) -> prediction.Prediction:
    """Other data may have sequences of another length."""
    few = [x[np.arange(fixed or 1) % len(x)] for x in samples.inputs]
    return job.prediction._replace(
        shape=prediction.example(model, few, job.prediction.name)[0].shape[1:]
    )
