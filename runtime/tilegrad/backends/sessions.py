"""How every onnxruntime session is opened, and what becomes of it in a fork."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias
from weakref import WeakSet

import onnxruntime

from tilegrad.backends import builds
from tilegrad_compiler.errors import Error, UsageError

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Choice = tuple[str, Mapping[str, Any]]
"""A provider's name and settings."""
_USUAL: dict[str, dict[str, Any]] = {CUDA: {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}}
"""Full precision, and the same algorithms each time that a step is loaded."""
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


@cache
def require_provider(name: str) -> None:
    builds.require_one(name, onnxruntime.get_available_providers())
    if name == CUDA:
        onnxruntime.preload_dlls()  # finds NVIDIA's libraries among Python's packages


def open_on(
    providers: Sequence[Choice],
    model: bytes,
    options: onnxruntime.SessionOptions,
    opener: Callable[..., Session] = open_session,
) -> Session:
    """It is an error unless all of them start, and the first takes some node."""
    names = [name for name, _ in providers]
    for name, given in providers:
        require_provider(name)
        if str(given.get("enable_cuda_graph", 0)).lower() not in ("0", "false"):
            raise UsageError(
                "enable_cuda_graph would replay a step on stale addresses. Leave it out."
            )
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        session = opener(model, options, [(k, _USUAL.get(k, {}) | dict(x)) for k, x in providers])
    except Exception as error:  # onnxruntime's errors share no base
        raise Error(f"{names[0]} cannot load this step: {error}") from None
    if lost := [name for name in names if name not in session.get_providers()]:
        raise Error(f"{lost[0]} did not start, and onnxruntime would use the CPU in its place.")
    working = {part.ep_name for part in session.get_provider_graph_assignment_info()}
    if names[0] != CPU and working == {CPU}:
        raise Error(f"{names[0]} takes no node of this step, so the CPU would run all of it.")
    return session


def left_to_the_cpu(session: Session) -> dict[str, str]:
    """The operators of the nodes that a session's first provider does not take, by name."""
    parts = (
        session.get_provider_graph_assignment_info() if session.get_providers()[0] != CPU else ()
    )
    return {x.name: x.op_type for part in parts if part.ep_name == CPU for x in part.get_nodes()}


def _abandon_all() -> None:
    """In a forked child a session's threads are gone, so using or freeing it would hang."""
    for session in _OPEN:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))
        session.is_usable = False


os.register_at_fork(after_in_child=_abandon_all)
