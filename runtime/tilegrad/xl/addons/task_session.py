"""A session that keeps its streams and variables by name, and can save them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

from safetensors import numpy as safetensors

from tilegrad.xl import dtypes
from tilegrad.xl.addons.named_tensors import NamedTensors
from tilegrad.xl.errors import check
from tilegrad.xl.session import Session
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream, d2h_stream, h2d_stream
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.files import StrPath, write_whole

Stream = TypeVar("Stream")
Spec = tuple[Iterable[int], dtypes.dtype]
_FILE = "state.safetensors"


class _Streams(Generic[Stream]):
    def __getitem__(self, key: str | int) -> Stream:
        found: Stream = vars(self)[key] if isinstance(key, str) else list(self)[key]
        return found

    def __iter__(self) -> Iterator[Stream]:
        return iter(vars(self).values())


class InputStreams(_Streams[HostToDeviceStream]):
    """A stream for each `name=(shape, dtype)`, which is read by attribute, name or position."""

    def __init__(self, **specs: Spec) -> None:
        vars(self).update({name: h2d_stream(*spec, name) for name, spec in specs.items()})


class OutputStreams(_Streams[DeviceToHostStream]):
    """Like `InputStreams`, to the host."""

    def __init__(self, **specs: Spec) -> None:
        vars(self).update({name: d2h_stream(*spec, name) for name, spec in specs.items()})


class TaskSession(Session):
    """`state` names the variables of a checkpoint. None is deleted, whatever `max_checkpoints`."""

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        state: NamedTensors,
        max_checkpoints: int = 1,
        **session: Any,
    ) -> None:
        super().__init__(**session)
        self.inputs, self.outputs, self.state = inputs, outputs, state

    def save_checkpoint(self, checkpoint_dir: StrPath) -> None:
        """Writes `state.safetensors` there, with the variables by dotted name."""
        Path(checkpoint_dir).mkdir(parents=True, exist_ok=True)
        write_whole(Path(checkpoint_dir, _FILE), safetensors.save(self._arrays()))

    def load_checkpoint(self, checkpoint_dir: StrPath) -> None:
        """Sets every variable of `state`, or none."""
        self._take(safetensors.load_file(Path(checkpoint_dir, _FILE)))

    def load_from_session(self, source: TaskSession) -> None:
        """`load_checkpoint`, from the variables of the same names in another session."""
        self._take(source._arrays())

    def _arrays(self) -> dict[str, NDArray]:
        return {name: self.get_tensor_data(t) for name, t in self.state.to_dict().items()}

    def _take(self, arrays: dict[str, NDArray]) -> None:
        ours = self.state.to_dict()
        check(ours.keys() <= arrays.keys(), f"There is no {sorted(ours - arrays.keys())} to load.")
        self.write_variables_data({t: arrays[name] for name, t in ours.items()})
