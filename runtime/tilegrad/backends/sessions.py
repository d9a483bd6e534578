"""How every onnxruntime session is opened, and what becomes of it in a fork."""

from __future__ import annotations

import ctypes
import os
from typing import TypeAlias
from weakref import WeakSet

import onnxruntime

CPU = "CPUExecutionProvider"
Session: TypeAlias = onnxruntime.InferenceSession
_OPEN: WeakSet[Session] = WeakSet()


def allowed_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def session_options(threads: int = 1) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Our passes have done its optimizers' work, and in-place writes must know what it aliases.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # This keeps the graph's own order. The default puts off nodes, whose inputs then pile up.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    options.intra_op_num_threads = min(threads, allowed_cpus())
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 4  # failures become exceptions
    return options


def open_session(model: bytes, options: object, providers: object = (CPU,)) -> Session:
    """It has one more attribute, `is_usable`."""
    session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
    session.is_usable = True
    _OPEN.add(session)
    return session


def _abandon_all() -> None:
    """In a forked child a session's threads are gone, so using or freeing it would hang."""
    for session in _OPEN:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
        session.is_usable = False


os.register_at_fork(after_in_child=_abandon_all)
