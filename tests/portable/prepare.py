"""Writes the files that the other environments start from. This alone needs PyTorch."""

import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

import tilegrad
from models import digits, digits_data

folder = Path(sys.argv[1])
training, held_out = digits_data.load()
np.savez(folder / "digits.npz", **training._asdict())
arrays = {f"held_out_{key}": x for key, x in held_out._asdict().items()} | training._asdict()
save_file(arrays, folder / "digits.safetensors")

torch.manual_seed(0)
model = digits.DigitClassifier()
example = [torch.from_numpy(x[:32]) for x in training]
step = tilegrad.trainingModel(model, optimizer=torch.optim.AdamW(model.parameters(), lr=3e-3))
step.exportTrainingGraph(folder / "step.onnx", *example)
step.exportOnnx(folder / "model.onnx", *example)
with warnings.catch_warnings(action="ignore"):
    free = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}}
    torch.onnx.export(model.layers, example[0], folder / "torch.onnx", dynamo=False, **free)
