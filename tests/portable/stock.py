"""Trains the exported digits graph with nothing but onnxruntime, numpy and safetensors."""

import importlib.util
import math
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from safetensors.numpy import load_file, save_file

assert not importlib.util.find_spec("tilegrad"), "tilegrad is installed here"
EPOCHS, BATCH = 20, 32

folder = Path(sys.argv[1])
data, state = load_file(folder / "digits.safetensors"), load_file(folder / "step.safetensors")
session = onnxruntime.InferenceSession(folder / "step.onnx")
rate, outputs = state["optimizer.0.lr"], [f"{name}.next" for name in state]
for epoch in range(EPOCHS):
    state["optimizer.0.lr"] = np.array(rate * (1 + math.cos(math.pi * epoch / EPOCHS)) / 2)
    for start in range(0, len(data["labels"]), BATCH):
        batch = {key: data[key][start : start + BATCH] for key in ("images", "labels")}
        state = dict(zip(state, session.run(outputs, batch | state), strict=True))
save_file(state, folder / "stock.safetensors")
