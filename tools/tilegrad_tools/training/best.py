"""Keeps the weights of the epoch with the lowest validation loss."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tilegrad import Error, eager
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.files import accessing, replacing


class Best:
    def __init__(self, model: eager.nn.OnnxModule, checkpoint: Path | None, split: str) -> None:
        """They are kept beside a `checkpoint`, for a resumed run of the same `split`."""
        self._tensors, self._split = model.changing(), split
        self._path = checkpoint and checkpoint.with_name(f"{checkpoint.name}.best")
        self.epoch, self.loss, self._kept = 0, math.inf, dict[str, NDArray]()

    def offer(self, epoch: int, loss: float) -> None:
        if loss < self.loss:
            self.epoch, self.loss = epoch, loss
            self._kept = {
                k: np.array(x.detach().numpy(), order="C") for k, x in self._tensors.items()
            }
            if self._path:
                with replacing(self._path) as draft:
                    notes = {"epoch": str(epoch), "loss": repr(loss), "split": self._split}
                    try:
                        save_file(self._kept, draft, notes)
                    except SafetensorError as error:
                        raise OSError(str(error)) from None

    def resume(self, done: int) -> None:
        """What another split or choice of weights left cannot be compared."""
        if not (self._path and self._path.exists()):
            return
        try:
            with accessing("read", self._path), safe_open(self._path, "np") as file:
                notes, names = file.metadata(), file.keys()
                shapes = {name: file.get_slice(name).get_shape() for name in names}
                fits = shapes == {k: list(x.shape) for k, x in self._tensors.items()}
                if fits and notes["split"] == self._split and int(notes["epoch"]) <= done + 1:
                    self._kept = {name: file.get_tensor(name) for name in shapes}
                    self.epoch, self.loss = int(notes["epoch"]), float(notes["loss"])
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise Error(f"{self._path} is damaged ({error}). Remove it to go on.") from None

    def restore(self) -> None:
        with eager.no_grad():
            for name, x in self._kept.items():
                self._tensors[name].copy_(eager.from_numpy(x))
