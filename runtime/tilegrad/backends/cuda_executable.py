"""Binds a GPU's arrays to a session by their addresses, and launches its runs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tilegrad.backends.image import Image
from tilegrad.backends.interface import FAILED, UpdateError
from tilegrad.backends.ports import Port, sizes_shown
from tilegrad.backends.sessions import Choice, left_to_the_cpu, open_on, session_options
from tilegrad.backends.timeline import Profile, read_profile
from tilegrad.frontends.interface import Gpu
from tilegrad_compiler.core.dtypes import INT64, NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import RANDOM_STATE
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.training.program import NEXT

FAULT = "<fault>"
Array = Any
"""One of the GPU's."""


class Queue:
    """The one update, of any of a function's programs, that has yet to say whether it failed."""

    def __init__(self) -> None:
        self.updates = 0
        self._waiting: tuple[Array, Image, NDArray | None] | None = None

    def add(self, fault: Array | None, image: Image, random_state: NDArray | None) -> None:
        self.updates += 1
        self._waiting = None if fault is None else (fault, image, random_state)
        if random_state is not None:
            random_state[1] += 1

    def finish(self, is_late: bool = False) -> None:
        waiting, self._waiting = self._waiting, None
        if waiting and (number := int(waiting[0].item())):
            _, image, random_state = waiting
            if random_state is not None:
                random_state[1] -= 1
            location, cause = image.failures[f"{FAULT} {number}"]
            late = f"Update {self.updates}, of the last call, failed and changed nothing"
            message = f"{late}: {cause.rstrip('.')}. This call has not run."
            raise UpdateError(message if is_late else f"{FAILED}: {cause}", location)


class CudaExecutable:
    """State on the host, such as a rate, has a copy on the GPU, which follows its changes."""

    def __init__(self, image: Image, gpu: Gpu, providers: Sequence[Choice], queue: Queue) -> None:
        self._gpu, self._providers, self._queue = gpu, providers, queue
        self._arguments, self._zeros = (
            [Port.of(*x) for x in ports] for ports in (image.arguments, image.zeros)
        )
        ports = (Port.of(name, *like) for name, like in image.outputs.items())
        self._results = [y for y in ports if not y.name.endswith(NEXT)]
        self._new = {
            k.removesuffix(NEXT): Port.of(k, *x)
            for k, x in image.outputs.items()
            if k.endswith(NEXT)
        }
        self._state: dict[str, Array] = {}
        self._on_host: dict[str, NDArray] = {}
        self._uploaded: dict[str, bytes] = {}
        self._latest: list[Array] = []
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.image = image
        if image.outputs:  # onnxruntime cannot load a graph that does nothing
            self._open()
            self.image = image._replace(remarks=image.remarks_on(left_to_the_cpu(self._session)))

    def _open(self, record_in: str = "") -> None:
        options = session_options()
        options.enable_mem_pattern = not self.image.is_symbolic  # it would keep one for each shape
        options.enable_profiling, options.profile_file_prefix = bool(record_in), f"{record_in}/step"
        self._session = open_on(self._providers, self.image.model, options)
        self._binding = self._session.io_binding()
        for name in self.image.outputs:  # which settles their order
            self._binding.bind_output(name, self._gpu.memory, self._gpu.number)
        self._beside = {k: self._gpu.empty(y.shape, y.dtype) for k, y in self._new.items()}
        for name, array in self._beside.items():
            self._bind(
                self._binding.bind_output, self._new[name].name, self._new[name].number, array
            )

    def _bind(self, bind: Callable[..., None], name: str, number: int, array: Array) -> None:
        address = (array if array.size else self._nowhere).address
        bind(name, self._gpu.memory, self._gpu.number, number, array.shape, address)

    @cached_property
    def _nowhere(self) -> Array:
        """onnxruntime takes no null address, even for no elements."""
        return self._gpu.empty((1,), INT64)

    def _bind_input(self, name: str, array: Array) -> None:
        if name in self.image.inputs:
            self._bind(self._binding.bind_input, name, self.image.inputs[name], array)

    def _on_gpu(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return array if array.flags.c_contiguous else array.copy()
        twin = self._gpu.empty(array.shape, array.dtype)
        twin[...] = array
        return twin

    def bind(self, arrays: Mapping[str, NDArray]) -> None:
        for name, array in arrays.items():
            self._on_host.pop(name, None)
            if isinstance(array, np.ndarray):
                self._on_host[name], self._uploaded[name] = array, array.tobytes()
            self._state[name] = self._on_gpu(array)
            self._bind_input(name, self._state[name])

    def finish(self) -> None:
        self._queue.finish()

    def run(self, arguments: list[Any], to_numpy: Callable[[Any], NDArray]) -> dict[str, NDArray]:
        self._queue.finish(is_late=True)
        image, count = self.image, self.image.iterations
        if not image.outputs:
            return {}
        pairs = zip(self._arguments, arguments, strict=True)
        given = [self._on_gpu(to_numpy(x)).astype(port.dtype, copy=False) for port, x in pairs]
        if count == 1:
            return self._update(given, {})
        given = [x.reshape(count, len(x) // count, *x.shape[1:]) for x in given]
        turns: list[dict[str, Array]] = []
        for i in range(count):
            self._queue.finish()
            before = {x: turns[-1][y] for y, x in image.carried.items()} if turns else {}
            turns.append(self._update([x[i] for x in given], before))
        stacked = (name for name in turns[0] if name not in image.carried)
        return turns[-1] | {k: self._gpu.stack([turn[k] for turn in turns]) for k in stacked}

    @holding_ctrl_c()
    def _update(self, given: list[Array], before: dict[str, Array]) -> dict[str, Array]:
        gpu, self._latest = self._gpu, given
        sizes = sizes_shown((x.shape for x in self._arguments), (x.shape for x in given)) or {}
        for port in self._zeros if not before else ():
            if not (sized := port.sized(sizes)):
                raise Error(f"A size of {port.name} depends on the data. Use deviceIterations(1).")
            before[port.name] = self._on_gpu(np.zeros(sized.shape, port.dtype))
        for name, array in (
            *zip((x.name for x in self._arguments), given, strict=True),
            *before.items(),
        ):
            self._bind_input(name, array)
        for name, array in self._on_host.items():
            if (elements := array.tobytes()) != self._uploaded[name]:
                self._state[name][...], self._uploaded[name] = array, elements
        results = self._launch(sizes)
        gpu.copy([self._state[name] for name in self._beside], list(self._beside.values()))
        for name in self._beside.keys() & self._on_host:
            self._on_host[name][...] = np.asarray(self._beside[name])
            self._uploaded[name] = self._on_host[name].tobytes()
        self._queue.add(results.pop(FAULT, None), self.image, self._on_host.get(RANDOM_STATE))
        return results

    def _launch(self, sizes: Mapping[str, int]) -> dict[str, Array]:
        gpu, binding, results = self._gpu, self._binding, {}
        if not self._session.is_usable:
            raise Error("CUDA does not survive a fork. Start the process with spawn.")
        for y in self._results:
            if sized := y.sized(sizes):
                results[y.name] = gpu.empty(sized.shape, y.dtype)
                self._bind(binding.bind_output, y.name, y.number, results[y.name])
            else:
                binding.bind_output(y.name, gpu.memory, gpu.number)
        try:
            with gpu.in_turn():
                self._session.run_with_iobinding(binding, self._options)
        except Exception as error:  # onnxruntime's errors share no base
            location, cause = self.image.explained(error)
            raise UpdateError(f"{FAILED}: {cause}", location) from None
        for y in (y for y in self._results if y.name not in results):
            made = binding._iobinding.get_outputs()[list(self.image.outputs).index(y.name)]
            address = made.data_ptr() if all(made.shape()) else 0
            results[y.name] = gpu.copy_of(address, made.shape(), y.dtype)
        return results

    def profile(self, runs: int = 10) -> Profile:
        """The times are those of launching each kernel."""
        if not self.image.outputs:
            return Profile({}, {})
        twin, nodes = copy.copy(self), onnx.ModelProto.FromString(self.image.model).graph.node
        twin._queue, twin._state, twin._on_host, twin._uploaded = Queue(), {}, {}, {}
        with TemporaryDirectory() as folder:
            twin._open(record_in=folder)
            twin.bind({name: array.copy() for name, array in self._state.items()})
            for _ in range(runs):
                twin._update(self._latest, {})
            kernels = {node.name: node.op_type for node in nodes}
            kernels |= {k: f"{x} (on the CPU)" for k, x in left_to_the_cpu(twin._session).items()}
            layers = {name: self.image.layers[name] for name in kernels.keys() & self.image.layers}
            return read_profile(Path(twin._session.end_profiling()), layers, kernels, runs, 0)
