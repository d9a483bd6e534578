"""One session of the CUDA provider, to which a GPU's arrays are bound by their addresses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import onnxruntime

from tilegrad.backends.cuda.device import device_of
from tilegrad.backends.cuda.faults import FAULT
from tilegrad.backends.cuda.launching import LIBRARY, Launches
from tilegrad.backends.image import Image
from tilegrad.backends.interface import FAILED, UpdateError
from tilegrad.backends.ports import Port
from tilegrad.backends.sessions import Choice, left_to_the_cpu, open_on, session_options
from tilegrad.frontends.interface import Gpu
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.errors import Error

Array = Any
"""One of the GPU's."""


class GpuSession:
    def __init__(
        self, image: Image, gpu: Gpu, providers: Sequence[Choice], record_in: str = ""
    ) -> None:
        self._image, self._gpu, self.device = image, gpu, device_of(gpu)
        self.results = [Port.of(name, *like) for name, like in image.outputs.items()]
        self.fault = gpu.flag() if FAULT in image.outputs else None
        self.launches = Launches(image.model, self.device, gpu.allows_tf32())
        options = session_options()
        options.enable_mem_pattern = False  # it would take a second block beside the first run's
        options.enable_profiling, options.profile_file_prefix = bool(record_in), f"{record_in}/step"
        options.register_custom_ops_library(LIBRARY)
        with self.device.lock:
            self.session = open_on(providers, self.launches.model, options)
        self.on_the_cpu = left_to_the_cpu(self.session)
        self._binding, self._options = self.session.io_binding(), onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        for name in image.outputs:  # which settles their order
            self._binding.bind_output(name, gpu.memory, gpu.number)

    def _bind(self, bind: Callable[..., None], name: str, number: int, array: Array) -> None:
        address = (array if array.size else self._nowhere).address
        bind(name, self._gpu.memory, self._gpu.number, number, array.shape, address)

    @cached_property
    def _nowhere(self) -> Array:
        """onnxruntime takes no null address, even for no elements."""
        return self._gpu.empty((1,), INT64)

    def bind(self, arrays: Mapping[str, Array]) -> None:
        for name in arrays.keys() & self._image.inputs:
            self._bind(self._binding.bind_input, name, self._image.inputs[name], arrays[name])

    def new_results(self, sizes: Mapping[str, int]) -> dict[str, Array]:
        """Those whose sizes are known before the run."""
        ports = filter(None, (y.sized(sizes) for y in self.results))
        results = {y.name: self._gpu.empty(y.shape, y.dtype) for y in ports}
        return results | ({FAULT: self.fault.array} if self.fault else {})

    def launch(self, results: Mapping[str, Array]) -> None:
        """On the session's own stream."""
        if not self.session.is_usable:
            raise Error("CUDA does not survive a fork. Start the process with spawn.")
        for y in self.results:
            if y.name in results:
                self._bind(self._binding.bind_output, y.name, y.number, results[y.name])
            else:
                self._binding.bind_output(y.name, self._gpu.memory, self._gpu.number)
        try:
            with self.device.driver.current():
                self.session.run_with_iobinding(self._binding, self._options)
        except Exception as error:  # onnxruntime's errors share no base
            if isinstance(ours := self.launches.failure(), KeyboardInterrupt):
                raise ours from None
            location, cause = self._image.explained(error, str(ours or ""))
            raise UpdateError(f"{FAILED}: {cause}", location) from ours

    def run(self, sizes: Mapping[str, int]) -> dict[str, Array]:
        results = self.new_results(sizes)
        with self._gpu.in_turn():
            self.launch(results)
        for i, y in enumerate(self.results):
            if y.name not in results:
                made = self._binding._iobinding.get_outputs()[i]
                address = made.data_ptr() if all(made.shape()) else 0
                results[y.name] = self._gpu.copy_of(address, made.shape(), y.dtype)
        return results
