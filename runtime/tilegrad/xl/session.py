"""Compiles a program and runs it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tilegrad.backends.cpu.backend import Cpu
from tilegrad.locking import Locked
from tilegrad.xl import devices, dtypes
from tilegrad.xl.errors import check, check_type
from tilegrad.xl.ir import Ir
from tilegrad.xl.lowering import Lowering
from tilegrad.xl.one_replica import program_of
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream
from tilegrad.xl.tensor import Constant, Tensor, Variable
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import InvalidTypeError, InvalidValueError
from tilegrad_compiler.training.program import Program
from tilegrad_sim.report.report import Report


class Session(Locked):
    """The host has one value of each variable, and the device one for each replica."""

    def __init__(
        self, ir: Ir, device_desc: str = "cpu", weights_to_host_on_exit: bool = True
    ) -> None:
        super().__init__()
        check_type(ir, Ir)
        self.ir = ir
        self._download_on_exit = weights_to_host_on_exit
        self._leading = (ir.num_host_transfers, ir.replication_factor)
        self._depth = 0
        backend, program = devices.backend_of(device_desc, ir), Lowering(ir).lower()
        self._loads, self._stores = program.loads, program.stores
        whole = Program(program.builder.graph, micro_batch=partial(program_of, ir))
        self._executable = backend.load(whole)
        self._host = {t: t._value.data for t in ir._variables}  # replaced, never written to
        self._replica_names, self._table_names = program.variables, program.buffers
        self._tables = {
            x: np.zeros((len(names), x.entries, *x.tensor_shape), dtypes.numpy_type(x.tensor_dtype))
            for x, names in program.buffers.items()
        }
        self._allocate()

    def _allocate(self) -> None:
        self._device: dict[Variable, list[NDArray]] = {}
        for buffer, names in self._table_names.items():
            self._executable.bind(dict(zip(names, self._tables[buffer], strict=True)))
        for t, host in self._host.items():
            if t._home:
                self._device[t] = [table[t._home[1], ...] for table in self._tables[t._home[0]]]
            else:
                self._device[t] = [np.empty(t.shape, host.dtype) for _ in self._replica_names[t]]
                names = self._replica_names[t]
                self._executable.bind(dict(zip(names, self._device[t], strict=True)))
            self._upload(t)

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts detached, with the values that `get_tensor_data` gives now."""
        host, image = self.get_tensors_data(self._host), self._executable.image
        kept = {name: x for name, x in vars(self).items() if name not in ("_lock", "_device")}
        with self._lock:
            tables = {buffer: table.copy() for buffer, table in self._tables.items()}
        return {**kept, "_depth": 0, "_host": host, "_executable": image, "_tables": tables}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(state, _executable=Cpu().open(state["_executable"]))
        self._allocate()

    def __enter__(self) -> Session:
        self._depth += 1
        if self._depth == 1:
            self.weights_from_host()
        return self

    def __exit__(self, *_: object) -> None:
        if self._depth == 1 and self._download_on_exit:
            self.weights_to_host()
        self._depth -= 1

    @property
    def is_attached(self) -> bool:
        """Whether this is inside `with session:`."""
        return self._depth > 0

    def expected_inputs(self) -> list[HostToDeviceStream]:
        """The streams that `run` needs data for."""
        return list(self._loads)

    def run(
        self, inputs: Mapping[HostToDeviceStream, Any] | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, NDArray]:
        """Executes the main graph once."""
        self._require_attached("run")
        inputs = inputs or {}
        if inputs.keys() != self._loads.keys():
            raise InvalidValueError(
                "Unexpected/Missing streams in `inputs`."
                f"\n  Unexpected: {[stream for stream in inputs if stream not in self._loads]}"
                f"\n  Missing: {[stream for stream in self._loads if stream not in inputs]}"
            )
        fed = {name: self._fed(s, inputs[s], downcast_inputs) for s, name in self._loads.items()}
        with self._lock:
            self._executable.bind(fed)
            results = self._executable.run([], np.asarray)
        return {
            stream: results[name].reshape(self._full_input_shape(stream.shape))
            for stream, name in self._stores.items()
        }

    def report(self) -> Report:
        """The simulator's findings for one run on one replica."""
        return devices.estimate(self.ir)

    def weights_to_host(self) -> None:
        """Makes the first replica's value of each variable the host's."""
        self._require_attached("weights_to_host")
        for t in self._device:
            self._download(t)

    def weights_from_host(self) -> None:
        """Gives every replica the host's value of each variable."""
        self._require_attached("weights_from_host")
        for t in self._device:
            self._upload(t)

    def get_tensor_data(self, tensor: Tensor) -> NDArray:
        """A copy of a constant, or of a whole variable, from the first replicas of each group."""
        if isinstance(tensor, Constant):
            return tensor._value.data.copy()
        t = self._variable(tensor)
        if self.is_attached:
            self._download(t)
        return self._host[t].copy()

    def get_tensors_data(self, tensors: Iterable[Tensor]) -> dict[Tensor, NDArray]:
        """`get_tensor_data` of each."""
        return {t: self.get_tensor_data(t) for t in tensors}

    def write_variable_data(self, tensor: Tensor, data: Any) -> None:
        """Sets a variable on every replica. The dtype and shape must be its own."""
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Tensor, Any]) -> None:
        """Writes all of them or, if one does not fit, none."""
        arrays = {self._variable(t): dtypes.as_array(data).copy() for t, data in tensors.items()}
        for t, array in arrays.items():
            check(
                (array.shape, array.dtype) == (self._host[t].shape, self._host[t].dtype),
                f"The data, {array.dtype}{list(array.shape)}, does not match {t}, which is "
                f"{list(self._host[t].shape)} on the host.",
            )
        self._host.update(arrays)
        for t in arrays if self.is_attached else ():
            self._upload(t)

    def _full_input_shape(self, shape: Iterable[int]) -> tuple[int, ...]:
        """A stream's shape on the host."""
        return (*(size for size in self._leading if size != 1), *shape)

    def _fed(self, stream: HostToDeviceStream, data: Any, downcast: bool) -> NDArray:
        array, wanted = dtypes.as_array(data), dtypes.numpy_type(stream.dtype)
        if array.shape != (shape := self._full_input_shape(stream.shape)):
            raise InvalidValueError(
                f"Shape mismatch for input stream {stream}: expected {shape}, got {array.shape}. "
                "The host shape is [num_host_transfers, replication_factor, *stream.shape], "
                "without those two where they are 1."
            )
        if array.dtype != wanted:
            same_kind = array.dtype.kind.replace("u", "i") == wanted.kind.replace("u", "i")
            if not (downcast and same_kind):
                raise InvalidTypeError(f"{stream} was given {array.dtype} data. Convert it first.")
            array = dtypes.converted(array, stream.dtype)
        return np.asarray(array, order="C").reshape(*self._leading, *stream.shape)

    def _variable(self, tensor: Tensor) -> Variable:
        t = getattr(tensor, "_storage", None)
        if not isinstance(t, Variable):
            raise InvalidTypeError(f"{tensor} is not a variable. Move it through a stream instead.")
        check(t in self._host, f"{t} is of another Ir, or is newer than this session.")
        return t

    def _download(self, t: Variable) -> None:
        with self._lock:
            self._host[t] = t._spread.collect(self._device[t], self._host[t].shape)

    def _upload(self, t: Variable) -> None:
        with self._lock:
            t._spread.deal(self._host[t], self._device[t])

    def _require_attached(self, action: str) -> None:
        if not self.is_attached:
            raise InvalidValueError(
                f"Must be attached to device before calling `{action}`. Use `with session:`."
            )
