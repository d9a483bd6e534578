"""Runs a step's updates on a GPU's arrays, without waiting for them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tilegrad.backends.cuda.faults import FAULT, Queue
from tilegrad.backends.cuda.generating.launches import STORED
from tilegrad.backends.cuda.replays import Replays
from tilegrad.backends.cuda.session import Array, GpuSession
from tilegrad.backends.image import Image
from tilegrad.backends.ports import Port, sizes_shown
from tilegrad.backends.sessions import Choice
from tilegrad.backends.timeline import Profile, read_profile
from tilegrad.frontends.interface import Gpu
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import RANDOM_STATE
from tilegrad_compiler.interrupts import holding_ctrl_c

_KEPT_BINDINGS = 64
_OURS = FAULT, STORED


class CudaExecutable:
    """State on the host, such as a rate, has a copy on the GPU, which follows its changes."""

    def __init__(self, image: Image, gpu: Gpu, providers: Sequence[Choice], queue: Queue) -> None:
        self._gpu, self._providers, self._queue, self.image = gpu, providers, queue, image
        self._arguments, self._zeros = (
            [Port.of(*x) for x in ports] for ports in (image.arguments, image.zeros)
        )
        self._state: dict[str, Array] = {}
        self._on_host: dict[str, NDArray] = {}
        self._uploaded: dict[str, bytes] = {}
        self._latest: list[Array] = []
        self._places: dict[bytes, None] = {}
        """The addresses of the state in recent bindings, with the present ones last."""
        if image.outputs:  # onnxruntime cannot load a graph that does nothing
            self._session = session = GpuSession(image, gpu, providers)
            obstacle = "a size in it depends on the data" * image.has_sizes_from_data
            self._replays = Replays(session, gpu, obstacle)
            remarks = image.remarks_on(session.on_the_cpu)
            if obstacle := self._replays.obstacle:
                remarks.append(f"It is launched kernel by kernel, since {obstacle}")
            self.image = image._replace(remarks=remarks)
            self.bind({})

    def _on_gpu(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return array if array.is_contiguous else array.copy()
        twin = self._gpu.empty(array.shape, array.dtype)
        twin[...] = array
        return twin

    def bind(self, arrays: Mapping[str, NDArray]) -> None:
        if not self.image.outputs:
            return
        for name, array in arrays.items():
            has_twin = self._on_host.pop(name, None) is not None
            if isinstance(array, np.ndarray):
                self._on_host[name] = array
                if has_twin and self._state[name].shape == array.shape:
                    continue
                self._uploaded[name] = array.tobytes()
            self._state[name] = self._on_gpu(array)
        self._session.bind(self._state)
        self._written_on_host = (self._on_host.keys() & self.image.written) - {RANDOM_STATE}
        layouts = ((x.address, x.shape) for x in self._state.values())
        self._place = repr(list(layouts)).encode()
        self._places.pop(self._place, None)
        self._places[self._place] = None
        if len(self._places) > _KEPT_BINDINGS:
            del self._places[next(iter(self._places))]
            self._replays.keep_only(lambda key: key[0] in self._places)  # type: ignore[index]

    def finish(self) -> None:
        self._queue.finish()

    def run(self, arguments: list[Any], to_numpy: Callable[[Any], NDArray]) -> dict[str, NDArray]:
        image, count = self.image, self.image.iterations
        if not image.outputs:
            self._queue.finish(is_late=True)
            return {}
        pairs = zip(self._arguments, arguments, strict=True)
        given = [self._on_gpu(to_numpy(x)).astype(port.dtype, copy=False) for port, x in pairs]
        if count == 1:
            return self._update(given, {}, True)
        given = [x.reshape(count, len(x) // count, *x.shape[1:]) for x in given]
        turns: list[dict[str, Array]] = []
        for i in range(count):
            before = {x: turns[-1][y] for y, x in image.carried.items()} if turns else {}
            turns.append(self._update([x[i] for x in given], before, not i))
        stacked = (name for name in turns[0] if name not in image.carried)
        return turns[-1] | {k: self._gpu.stack([turn[k] for turn in turns]) for k in stacked}

    def _sizes_in(self, given: list[Array]) -> dict[str, int]:
        return sizes_shown((x.shape for x in self._arguments), (x.shape for x in given)) or {}

    def _update(
        self, given: list[Array], before: dict[str, Array], is_first: bool
    ) -> dict[str, Array]:
        for port in self._zeros if not before else ():
            if not (sized := port.sized(self._sizes_in(given))):
                raise Error(f"A size of {port.name} depends on the data. Use deviceIterations(1).")
            before[port.name] = self._on_gpu(np.zeros(sized.shape, port.dtype))
        inputs = {x.name: array for x, array in zip(self._arguments, given, strict=True)}
        inputs |= {x.name: before[x.name] for x in self._zeros}
        with holding_ctrl_c(), self._session.device.lock:
            stream = self._gpu.current_stream()
            self._queue.finish(is_late=is_first)
            self._latest = given
            for name, array in self._on_host.items():
                if (elements := array.tobytes()) != self._uploaded[name]:
                    self._state[name][...], self._uploaded[name] = array, elements
            results = self._launch(inputs, stream)
            for name in self._written_on_host:
                self._on_host[name][...] = np.asarray(self._state[name])
                self._uploaded[name] = self._on_host[name].tobytes()
            self._queue.add(self._session.fault, self.image, self._count_draws())
        return results

    def _count_draws(self) -> Callable[[], None]:
        """The host counts the step as the GPU does, and so need not ask. Gives what undoes that."""
        if RANDOM_STATE not in self._on_host:
            return lambda: None
        state, uploaded = self._on_host[RANDOM_STATE], self._uploaded
        state[1] += 1
        if RANDOM_STATE in self.image.written:
            uploaded[RANDOM_STATE] = state.tobytes()

        def undo() -> None:
            state[1] -= 1
            uploaded[RANDOM_STATE] = b""

        return undo

    def _launch(self, inputs: dict[str, Array], stream: int) -> dict[str, Array]:
        key = self._place, *(x.shape for x in inputs.values())
        if not (replay := self._replays.recorded.get(key)):
            sizes = self._sizes_in(self._latest)
            if not (replay := self._replays.record(key, inputs, sizes)):
                self._session.bind(inputs)
                return {k: y for k, y in self._session.run(sizes).items() if k not in _OURS}
        self._gpu.copy(replay.inputs, list(inputs.values()))
        replay.launch(stream)
        return {k: y.copy() for k, y in replay.results.items() if k not in _OURS}

    def profile(self, runs: int = 10) -> Profile:
        """Each kernel is launched and waited for by itself, which its time includes."""
        if not self.image.outputs:
            return Profile({}, {})
        twin = copy.copy(self)
        twin._queue, twin._state, twin._on_host, twin._uploaded = Queue(), {}, {}, {}
        with TemporaryDirectory() as folder:
            twin._session = session = GpuSession(self.image, self._gpu, self._providers, folder)
            twin._replays, twin._places = Replays(session, self._gpu, "it is being timed"), {}
            session.launches.follow_each_with(session.device.driver.wait)
            twin.bind({name: array.copy() for name, array in self._state.items()})
            for _ in range(runs):
                twin._update(self._latest, {}, True)
            kernels = session.launches.kinds
            kernels |= {k: f"{x} (on the CPU)" for k, x in session.on_the_cpu.items()}
            layers = {name: self.image.layers[name] for name in kernels.keys() & self.image.layers}
            return read_profile(Path(session.session.end_profiling()), layers, kernels, runs, 0)
