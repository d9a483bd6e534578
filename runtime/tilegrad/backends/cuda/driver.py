"""All that is asked of CUDA itself: compiling and launching kernels, and recording launches."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from tilegrad.backends.sessions import allowed_cpus
from tilegrad_compiler.errors import Error

SOURCES = Path(__file__).with_name("sources")
Function = Any


def _from_cuda_python(name: str) -> Any:
    try:
        return import_module(f"cuda.{name}")
    except ImportError:
        raise Error("Run `pip install cuda-bindings`. It usually comes with PyTorch.") from None


def _checked(answer: tuple[Any, ...]) -> Any:
    """CUDA's functions give a status, and then their results."""
    status, *results = answer
    if status:
        raise Error(f"CUDA has failed with {status.name}.")
    return results[0] if len(results) == 1 else results


def machine_code(source: str, architecture: int) -> bytes:
    nvrtc, headers = _from_cuda_python("bindings.nvrtc"), sorted(SOURCES.glob("*.cuh"))
    texts, names = [x.read_bytes() for x in headers], [x.name.encode() for x in headers]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"step", len(names), texts, names))
    # Without fused multiplications a value that is computed twice is the same both times.
    options = [b"--gpu-architecture=sm_%d" % architecture, b"--std=c++17", b"--fmad=false"]
    options.append(b"-DNAME=kernel")
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise Error(f"NVRTC cannot compile a kernel: {log[:-1].decode()}")
        code = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Driver:
    """Of one GPU, and the stream that onnxruntime launches on."""

    def __init__(self, number: int, stream: int) -> None:
        self._cuda = cuda = _from_cuda_python("bindings.driver")
        self.stream, device = stream, _checked(cuda.cuDeviceGet(number))
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain(device))
        names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{x}" for x in ("MAJOR", "MINOR"))
        major, minor = (
            _checked(cuda.cuDeviceGetAttribute(getattr(cuda.CUdevice_attribute, name), device))
            for name in names
        )
        self._architecture = 10 * major + minor

    @contextmanager
    def current(self) -> Iterator[None]:
        _checked(self._cuda.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._cuda.cuCtxPopCurrent()

    def library(self, name: str) -> Any:
        return ctypes.CDLL(_from_cuda_python("pathfinder").load_nvidia_dynamic_lib(name).abs_path)

    def compile(self, sources: Sequence[str]) -> list[Function]:
        with ThreadPoolExecutor(allowed_cpus()) as pool:
            codes = list(pool.map(machine_code, sources, [self._architecture] * len(sources)))
        with self.current():
            modules = [_checked(self._cuda.cuModuleLoadData(code)) for code in codes]
            return [_checked(self._cuda.cuModuleGetFunction(x, b"kernel")) for x in modules]

    def launch(self, function: Function, blocks: int, threads: int, words: Sequence[int]) -> None:
        parameter = (ctypes.c_int64 * len(words))(*words)
        parameters = ctypes.c_void_p(ctypes.addressof(parameter))
        shape, where = (blocks, 1, 1, threads, 1, 1), ctypes.addressof(parameters)
        _checked(self._cuda.cuLaunchKernel(function, *shape, 0, self.stream, where, 0))

    def clear(self, address: int, size: int) -> None:
        _checked(self._cuda.cuMemsetD8Async(address, 0, size, self.stream))

    def wait(self) -> None:
        _checked(self._cuda.cuStreamSynchronize(self.stream))

    def recorded(self, run: Callable[[], object]) -> Callable[[int], None] | None:
        """Gives what launches on any stream all that `run` would have. Nothing is computed now.

        None if that involves the host's memory, which will hold something else by then.
        """
        cuda = self._cuda
        with self.current():
            mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            _checked(cuda.cuStreamBeginCapture(self.stream, mode))
            try:
                run()
            finally:
                ending = cuda.cuStreamEndCapture(self.stream)
            graph = _checked(ending)
            try:
                count = _checked(cuda.cuGraphGetNodes(graph, 0))[1]
                if any(
                    map(self._involves_the_host, _checked(cuda.cuGraphGetNodes(graph, count))[0])
                ):
                    return None
                ready = _checked(cuda.cuGraphInstantiate(graph, 0))
            finally:
                cuda.cuGraphDestroy(graph)

        def replay(stream: int) -> None:
            cuda.cuCtxPushCurrent(self._context)
            answer = cuda.cuGraphLaunch(ready, stream)
            cuda.cuCtxPopCurrent()
            _checked(answer)

        weakref.finalize(replay, cuda.cuGraphExecDestroy, ready).atexit = False
        return replay

    def _involves_the_host(self, node: Any) -> bool:
        kind = _checked(self._cuda.cuGraphNodeGetType(node)).name.rpartition("_")[2]
        if kind != "MEMCPY":
            return bool(kind == "HOST")
        copy = _checked(self._cuda.cuGraphMemcpyNodeGetParams(node))
        device = self._cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        return not copy.srcMemoryType == copy.dstMemoryType == device
