"""The kernel library, which also holds the arena that all sessions share."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnxruntime

from tilegrad.backends.cpu import host_calls
from tilegrad.backends.sessions import CPU, Session, open_session
from tilegrad.native import _native

_loaded: dict[Path, ctypes.CDLL] = {}


def kernel_library(instruction_set: str | None) -> ctypes.CDLL:
    folder = os.environ.get("TILEGRAD_KERNELS") or Path(_native.__file__).parent  # for test builds
    path = Path(folder, f"kernels_{instruction_set or _native.instruction_sets()[0]}.so")
    if path not in _loaded:
        library = ctypes.CDLL(str(path))
        library.ReleaseMemory.restype = ctypes.c_size_t
        library.SecondsInParallel.restype = ctypes.c_double
        library.RepeatCall.restype = ctypes.c_bool
        library.Borrow.argtypes, library.Borrow.restype = [ctypes.c_size_t], ctypes.c_void_p
        library.GiveBack.argtypes = ctypes.c_void_p, ctypes.c_size_t
        library.SetHostCallback(ctypes.c_void_p(_native.host_callback(host_calls.dispatch)))
        _loaded[path] = library
    return _loaded[path]


def open_with_library(
    model: bytes,
    options: onnxruntime.SessionOptions,
    providers: object = (CPU,),
    instruction_set: str | None = None,
) -> Session:
    """If the options ask for an arena, it is the shared one, which shrinks when a session goes."""
    options.register_custom_ops_library(kernel_library(instruction_set)._name)
    if options.enable_cpu_mem_arena:
        options.add_session_config_entry("session.use_env_allocators", "1")
    session = open_session(model, options, providers)
    weakref.finalize(session._sess, release_memory).atexit = False
    return session


def repeater(key: int, instruction_set: str | None) -> Callable[[], bool]:
    """It runs the node with this key on the memory of its latest call, or says that it has not."""
    return partial(kernel_library(instruction_set).RepeatCall, ctypes.c_int64(key))


def seconds_in_parallel() -> float:
    """What this thread's kernels have spent so far on work that they split into several tasks."""
    return float(sum(library.SecondsInParallel() for library in list(_loaded.values())))


def release_memory() -> int:
    """Returns to the system what no step is using, and says how many bytes that was."""
    return sum(library.ReleaseMemory() for library in list(_loaded.values()))
