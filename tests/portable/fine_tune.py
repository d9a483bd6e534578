"""Runs `tilegrad train` on a file from torch.onnx.export, where there is no PyTorch."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import onnxruntime
from safetensors.numpy import load_file

assert not importlib.util.find_spec("torch"), "PyTorch is installed here"
folder, command = Path(sys.argv[1]), Path(sys.executable).with_name("tilegrad")
files = [folder / "torch.onnx", folder / "digits.npz"]
subprocess.run([command, "train", *files, "--epochs", "20", "--lr", "3e-3"], check=True)

data = load_file(folder / "digits.safetensors")
session = onnxruntime.InferenceSession(
    folder / "torch.trained.onnx", None, ["CPUExecutionProvider"]
)
(logits,) = session.run(None, {"images": data["held_out_images"]})
accuracy = (logits.argmax(1) == data["held_out_labels"]).mean()
print(f"tilegrad train: {accuracy:.1%} on held-out digits")
sys.exit(int(accuracy < 0.95))
