"""The functions that an executor's exports compile, and the examples that they take."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilegrad.backends.cpu.backend import Cpu
from tilegrad.compiled.arguments import bind_call
from tilegrad.compiled.function import Function, Jitted
from tilegrad.interchange import exports
from tilegrad.interchange.exports import Request
from tilegrad.interchange.free_sizes import DynamicAxes
from tilegrad.poptorch.lowering import ModelStep
from tilegrad.poptorch.options import Options, with_values
from tilegrad_compiler.capture.trees import with_tensors
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.files import StrPath
from tilegrad_compiler.training.batching import Batching, first_piece

Given = tuple[tuple[Any, ...], dict[str, Any]]


def export_model(
    jitted: Jitted,
    options: Options,
    path: StrPath,
    given: Given,
    axes: DynamicAxes | None,
    names: tuple[Sequence[str], Sequence[str]],
) -> None:
    state, call = jitted.function.state, _example(jitted, given, jitted.batching.call_pieces)
    forward = ModelStep(replace(state, link=None), with_values(options, anchored_tensors={}))
    exports.write_prediction(
        Jitted(forward, Cpu(), Batching()), Request(call, path, axes, *names), bool(state.link)
    )


def export_step(
    jitted: Jitted, options: Options, path: StrPath, given: Given, axes: DynamicAxes | None
) -> None:
    if not (state := jitted.function.state).link:
        raise Error("An inferenceModel has no training graph. Use exportOnnx, or trainingModel.")
    export_function(jitted, ModelStep(state, options), path, given, axes)


def export_function(
    jitted: Jitted, function: Function, path: StrPath, given: Given, axes: DynamicAxes | None
) -> None:
    update = Jitted(
        function, Cpu(), jitted.batching._replace(iterations=1, peers=None, stores=False)
    )
    exports.write_update(
        update, Request(_example(jitted, given, jitted.batching.iterations), path, axes)
    )


def _example(jitted: Jitted, given: Given, pieces: int) -> inspect.BoundArguments:
    """Unless any is given, the first piece of the latest call."""
    if any(given):
        return bind_call(jitted.function.signature, *given)
    if not jitted.history.seconds:
        raise UsageError("An export needs example inputs. Give them, or call the model first.")
    tensor_type = jitted.function.state.frontend.library.Tensor
    return with_tensors(jitted.arguments.bound(), tensor_type, partial(first_piece, pieces=pieces))
