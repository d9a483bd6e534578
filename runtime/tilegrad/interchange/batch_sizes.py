"""Traces a model at several batch sizes, and trusts a graph for all only after trying it."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from tilegrad.backends.sessions import Session, open_session, session_options
from tilegrad.backends.standard import lower_to_standard
from tilegrad.frontends.interface import Frontend
from tilegrad.interchange import standard
from tilegrad.interchange.free_batch import generalized, require_same_steps
from tilegrad_compiler.capture.trees import flatten, with_tensors
from tilegrad_compiler.core.dtypes import FLOAT64, NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import RANDOM_STATE
from tilegrad_compiler.passes.cleanup import remove_dead_code

TRACED_SIZES = (13, 22, 257)
"""Odd, even and large, and unlike the other sizes in most models."""
_SAMPLE = 2**16  # elements of each result that are kept to compare


class Recording(NamedTuple):
    graph: ir.Graph
    """Not yet lowered."""
    state: dict[str, NDArray]
    """The values of its inputs, apart from the arguments."""


Recorder = Callable[[inspect.BoundArguments], Recording]


def for_any_batch(
    record: Recorder, call: inspect.BoundArguments, frontend: Frontend
) -> tuple[Recording, str]:
    """A recording with a free batch dimension, or else that of `call` and the reason why."""
    batches = _Batches(record, call, frontend)
    fixed = batches.recording(batches.size)
    if not batches.size:
        return fixed, ""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the first trace has given them
        try:
            return Recording(batches.free_graph(), fixed.state), ""
        except Exception as error:  # the model's own code may refuse a size in any way
            return fixed, str(error)


class _Batches:
    """The batch is the first dimension of the first tensor, and of all that agree with it."""

    def __init__(self, record: Recorder, call: inspect.BoundArguments, frontend: Frontend) -> None:
        self._record, self._call, self._frontend = record, call, frontend
        flatten(call.arguments, frontend.library.Tensor, tensors := list[Any]())
        self._tensors = tensors
        self.size = next((len(x) for x in self._tensors if x.ndim), 0)

    def recording(self, size: int) -> Recording:
        tensors, kind = iter(self._resized(size)), self._frontend.library.Tensor
        recording = self._record(with_tensors(self._call, kind, lambda *_: next(tensors)))
        remove_dead_code(recording.graph)
        return recording

    def free_graph(self) -> ir.Graph:
        traces: dict[int, ir.Graph] = {}
        for size in TRACED_SIZES:
            traces[size] = self.recording(size).graph
            require_same_steps(traces.values())  # before a loop over a large batch is traced
        free = _session(generalized(traces))
        for size in sorted({1, self.size}):
            try:
                recording = self.recording(size)
            except Exception:  # as batch norm refuses to train on one sample
                continue
            arrays = (self._frontend.to_numpy(x) for x in self._resized(size))
            known = {RANDOM_STATE: np.zeros(2, np.int64), **recording.state}
            names = [str(x.name) for x in recording.graph.inputs if x.name not in known]
            feed = known | dict(zip(names, arrays, strict=True))
            pairs = zip(_run(free, feed), _run(_session(recording.graph), feed), strict=True)
            if not all(
                a[0] == b[0] and np.allclose(a[1], b[1], 1e-5, 1e-6, True) for a, b in pairs
            ):
                raise Error(f"The model computes something else for a batch of {size}.")
        return generalized(traces)

    def _resized(self, size: int) -> list[Any]:
        frontend, rows = self._frontend, np.arange(size) % max(self.size, 1)
        return [
            frontend.from_numpy(frontend.to_numpy(x)[rows]).requires_grad_(x.requires_grad)
            if x.ndim and len(x) == self.size != size
            else x
            for x in self._tensors
        ]


def _session(graph: ir.Graph) -> Session:
    lower_to_standard(graph)
    options = session_options()
    options.enable_cpu_mem_arena = False
    model = standard.as_model(graph).SerializeToString()
    return open_session(model, options)


def _run(session: Session, feed: Mapping[str, NDArray]) -> list[tuple[list[int], NDArray]]:
    """The shape of each result, less what `squeeze` would drop, and a sample of its elements."""
    given = {x.name: np.asarray(feed[x.name], order="C") for x in session.get_inputs()}
    return [
        ([n for n in y.shape if n != 1], y.ravel()[:: y.size // _SAMPLE | 1].astype(FLOAT64))
        for y in session.run(None, given)
    ]
