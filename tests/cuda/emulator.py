"""CUDA's driver, cuBLAS and cuDNN, as far as tilegrad uses them, on the host's memory."""

import ctypes
import re
import subprocess
import tempfile
from contextlib import nullcontext
from functools import cache, partial
from itertools import count
from pathlib import Path

import torch
from torch.nn import grad

from tilegrad.backends.cuda.driver import SOURCES

HERE = Path(__file__).parent
FLAGS = "-std=c++20 -O0 -fPIC -fno-gnu-unique -ffp-contract=off -w -pipe".split()  # noqa: SIM905
_numbers = count()


@cache
def _folder():
    """With the emulator's header, which is compiled once."""
    folder = tempfile.TemporaryDirectory()
    header = Path(folder.name, "emulator.h")
    header.write_text((HERE / "emulator.h").read_text())
    subprocess.run(["c++", *FLAGS, header], check=True)
    return folder


def _included(match):
    name = match[1]
    return "" if name == "halves.cuh" else _whole((SOURCES / name).read_text())


def _whole(source):
    return re.sub(r'#include "(.*)"', _included, source)


def _unit(i, source):
    runner = f'extern "C" void run{i}(int b, int t, void* w) {{ run_grid(kernel{i}, b, t, w); }}'
    ending = "".join(f"#undef {name}\n" for name in ("NAME", "INDEX", "ALIGNMENT"))
    return f"namespace unit{i} {{\n#define NAME kernel{i}\n{_whole(source)}\n{runner}\n{ending}}}\n"


class Driver:
    stream, current = 0, nullcontext

    def __init__(self, *_):
        self._recording = None

    def library(self, name):
        return {"cublas": Blas, "cudnn": Dnn}[name](self._enqueue)

    def compile(self, sources):
        folder = _folder().name
        path = f"{folder}/{next(_numbers)}.so"
        text = '#include "emulator.h"\n' + "".join(map(_unit, count(), sources))
        command = ["c++", *FLAGS, "-shared", "-I", folder, "-xc++", "-", "-o", path]
        subprocess.run(command, input=text.encode(), check=True)
        return [getattr(ctypes.CDLL(path), f"run{i}") for i in range(len(sources))]

    def _enqueue(self, work):
        work() if self._recording is None else self._recording.append(work)

    def launch(self, function, blocks, threads, words):
        assert 0 < threads <= 1024 and len(words) * 8 <= 4096
        self._enqueue(partial(function, blocks, threads, (ctypes.c_int64 * len(words))(*words)))

    def clear(self, address, size):
        self._enqueue(partial(ctypes.memset, address, 0, size))

    def wait(self):
        pass

    def recorded(self, run):
        self._recording = launches = []
        try:
            run()
        finally:
            self._recording = None
        return lambda _: [work() for work in launches]


def _tensor(pointer, dtype, shape, strides=None):
    strides = strides or torch.empty(shape, device="meta").stride()
    reach = 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (reach * dtype.itemsize)).from_address(pointer.value)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class Library:
    """What it does not define succeeds, and does nothing."""

    def __init__(self, enqueue):
        self._enqueue = enqueue

    def __getattr__(self, name):
        return lambda *_: 0

    def _later(self, result, compute):
        def work():
            with torch.autocast("cpu", enabled=False):
                result.copy_(compute())

        self._enqueue(work)
        return 0


class Blas(Library):
    def cublasGemmStridedBatchedEx(self, _, flip_a, flip_b, m, n, k, one, *rest):
        def matrices(rows, columns, flip, pointer, number, lead, apart):
            dtype = {0: torch.float32, 1: torch.float64, 2: torch.float16, 14: torch.bfloat16}
            steps = (lead, 1) if flip else (1, lead)
            assert lead >= (columns if flip else rows)
            return _tensor(pointer, dtype[number], (rest[13], rows, columns), (apart.value, *steps))

        a, b = matrices(m, k, flip_a, *rest[:4]), matrices(k, n, flip_b, *rest[4:8])
        assert a.dtype == b.dtype
        return self._later(matrices(m, n, 0, *rest[9:13]), lambda: a.double() @ b.double())


class Dnn(Library):
    def __init__(self, enqueue):
        super().__init__(enqueue)
        self._described = {}
        for kind in "Tensor", "Filter", "Convolution":
            setattr(self, f"cudnnCreate{kind}Descriptor", self._create)
        for name in "Forward", "BackwardData", "BackwardFilter":
            setattr(self, f"cudnnGetConvolution{name}Algorithm_v7", self._suggest)
            setattr(self, f"cudnnConvolution{name}", partial(self._convolve, name))

    def _create(self, descriptor):
        descriptor._obj.value = next(_numbers) + 1
        return 0

    def _suggest(self, *arguments):
        arguments[-2]._obj.value = 1
        return 0

    def cudnnSetTensorNdDescriptorEx(self, descriptor, layout, number, rank, shape):
        dtype = {0: torch.float32, 1: torch.float64, 2: torch.float16, 9: torch.bfloat16}[number]
        self._described[descriptor.value] = dtype, tuple(shape[:rank])
        return rank < 4 or layout

    def cudnnSetFilterNdDescriptor(self, descriptor, number, layout, rank, shape):
        return self.cudnnSetTensorNdDescriptorEx(descriptor, layout, number, rank, shape)

    def cudnnSetConvolutionNdDescriptor(self, descriptor, rank, pads, strides, dilations, *_):
        self._described[descriptor.value] = [strides[:rank], pads[:rank], dilations[:rank]]
        return 0

    def cudnnSetConvolutionGroupCount(self, descriptor, groups):
        self._described[descriptor.value].append(groups)
        return 0

    def _convolve(self, name, _, one, first, a, second, b, windows, *rest):
        pairs = (first, a), (second, b), rest[-2:]
        a, b, y = (_tensor(pointer, *self._described[x.value]) for x, pointer in pairs)
        settings, rank = self._described[windows.value], y.ndim - 2
        ways = {
            "Forward": lambda a, b: getattr(torch, f"conv{rank}d")(a, b, None, *settings),
            "BackwardData": lambda w, g: getattr(grad, f"conv{rank}d_input")(
                y.shape, w, g, *settings
            ),
            "BackwardFilter": lambda x, g: getattr(grad, f"conv{rank}d_weight")(
                x, y.shape, g, *settings
            ),
        }
        return self._later(y, lambda: ways[name](a.double(), b.double()))
