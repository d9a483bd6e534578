"""Records `tilegrad.CPU`: a module or function that the host runs eagerly in each step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.aliases import Alias
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.host_operators import call_pytorch, checksum
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns
from tilegrad_compiler.capture.pytorch.types import from_numpy
from tilegrad_compiler.capture.pytorch.views import places_in
from tilegrad_compiler.capture.trees import Tree, flatten, unflatten
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Value, constant
from tilegrad_compiler.errors import Error
from tilegrad_compiler.functions.scattering import take


def record_layer_on_host(recorder: StandIns, name: str, layer: Any, args: Any, kwargs: Any) -> Any:
    """A module's weights and buffers become operands, and what it writes to becomes a result."""
    is_module = isinstance(layer, torch.nn.Module)
    weights = dict(layer.named_parameters()) if is_module else {}
    buffers = dict(layer.named_buffers()) if is_module else {}
    tree = flatten((args, kwargs, weights), Tensor, tensors := list[Tensor]())

    def call(inputs: Sequence[Tensor]) -> tuple[Tree, list[Tensor]]:
        """All buffers count as written, since batch normalisation does not say so."""
        args, kwargs, state = unflatten(tree, rest := iter(inputs))
        state |= {key: x.detach() for key, x in zip(buffers, rest, strict=True)}
        if is_module:
            returned = torch.func.functional_call(layer, state, args, kwargs)
        else:
            returned = layer(*args, **kwargs)
        results = [state[key] for key in buffers]
        return flatten(returned, Tensor, results), results

    def in_step(*inputs: Tensor) -> list[Tensor]:
        only_read = [x for x, written in zip(inputs, is_written, strict=False) if not written]
        before, results = list(map(checksum, only_read)), call(inputs)[1]
        if before != list(map(checksum, only_read)):
            raise Error(
                f"The CPU operator {name} wrote to an argument through numpy or `.data`, or only "
                "for some values. Let it write to a clone(), and return that."
            )
        return [*compress(inputs, is_written), *results]

    recorder.locate()
    values = list(map(recorder.read, operands := (*tensors, *buffers.values())))
    with (
        recorder.watcher.running(False),
        _outside_the_trace(),
        (guard := _OnlyOwnTensors(name, recorder)),
    ):
        result_tree, examples = call(zeros := list(map(_zeros, values)))
        guard.check(examples)
        is_written = [private.version_of(x) > 0 for x in zeros[: len(tensors)]]
        types = [recorder.type_of(y) for y in (*compress(zeros, is_written), *examples)]
    if not values or len(examples) == len(buffers):
        raise Error(f"The CPU operator {name} must take a tensor and return one.")
    results = map(recorder.differentiable, call_pytorch(name, in_step, values, types))
    for x in compress(tensors, is_written):
        with torch.no_grad() if x.is_leaf and x.requires_grad else nullcontext():
            x.copy_(next(results))
    for x in buffers.values():
        x.data.copy_(next(results).detach())
    returned = list(results)
    pairs = list(zip((*zeros, *examples[len(buffers) :]), (*operands, *returned), strict=True))
    for i in range(len(zeros), len(pairs)):
        _keep_view(recorder, *pairs[i], pairs[:i])
    return unflatten(result_tree, iter(returned))


def _keep_view(
    recorder: StandIns, example: Tensor, y: Tensor, earlier: Sequence[tuple[Tensor, Tensor]]
) -> None:
    """A result that shows an operand or another result passes later writes on, in both ways."""
    with _outside_the_trace():
        bases = [pair for pair in earlier if private.share_storage(pair[0], example)]
        if not (bases and example.numel()):
            return
        layout = example.shape, example.stride(), int(example.storage_offset())
        places = constant(places_in(bases[0][0], *layout))
    parent = recorder.alias_of(bases[0][1])
    recorder.bind(y, Alias(recorder.read(y), parent, lambda whole: take(whole, places)))


def _zeros(like: Value) -> Tensor:
    return from_numpy(np.zeros(fixed_shape(like.shape), like.dtype))


@contextmanager
def _outside_the_trace() -> Iterator[None]:
    with private.without_dispatch_modes(), private.without_function_modes():
        token = active_recorder.set(None)
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            active_recorder.reset(token)


class _OnlyOwnTensors(private.TorchDispatchMode):
    """A weight that a closure holds would get no gradient."""

    supports_higher_order_operators = True

    def __init__(self, name: str, recorder: StandIns) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._name, self._state = name, recorder.state

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.check((args, kwargs))
        return func(*args, **kwargs or {})

    def _is_of_the_step(self, x: Tensor) -> bool:
        if source := self._state.get(id(x)):
            return x.requires_grad or source.alias.version > 0
        return isinstance(x, private.FakeTensor)

    def check(self, nested: Any) -> None:
        flatten(nested, Tensor, tensors := list[Tensor]())
        if any(map(self._is_of_the_step, tensors)):
            raise Error(
                f"The CPU operator {self._name} uses a tensor of the step that it was not given. "
                "Pass it as an argument, or give `CPU` a module that has it as a parameter."
            )
