"""Advice on names, memory and scheduling. None of it changes a value."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Self

from tilegrad.frontends import is_tensor
from tilegrad.poptorch.enums import MatMulSerializationMode, MultiConvPlanType, OverlapMode
from tilegrad.poptorch.in_forward.context import Hinting, Trace, current_trace
from tilegrad.poptorch.settings.base import half_or_single, proportion, typed
from tilegrad_compiler.capture.trees import flatten, unflatten
from tilegrad_compiler.core.values import op
from tilegrad_compiler.errors import Error, InvalidValueError, UsageError

Tensor = Any


class NameScope(Hinting):
    """Puts `name/` before the names of the tensors that are computed inside `with`."""

    def __init__(self, name: str) -> None:
        super().__init__(scope=typed("name", name, str))

    def _merged(self, outer: dict[str, Any]) -> dict[str, Any]:
        return outer | {"scope": f"{outer.get('scope', '')}/{self._hints['scope']}".lstrip("/")}


class Attribute(Hinting):
    """Attaches hints for PopTorch's compiler, without effect, to the operators inside `with`."""

    def __init__(self, **attributes: Mapping[str, str]) -> None:
        super().__init__(**{f"attribute.{k}": tuple(x.items()) for k, x in attributes.items()})


class MultiConv(Hinting):
    """Says that the convolutions inside `with` are independent, and may run together."""

    def __enter__(self) -> Self:
        if trace := current_trace.get():
            if "multi_conv" in dict(trace.hints):
                raise Error("Nested poptorch.MultiConv is not supported.")
            self._start = self._hints["multi_conv"] = len(trace.recorder.builder.graph)
        return super().__enter__()

    def __exit__(self, *failure: object) -> None:
        super().__exit__()
        if (trace := current_trace.get()) and not any(failure):
            nodes = list(trace.recorder.builder.graph)[self._start :]
            convolutions = [node for node in nodes if node.op_type.startswith("Conv")]
            if not convolutions:
                raise Error("Unexpected end_multi_conv: a MultiConv must hold a convolution.")
            for key, hint in self._hints.items():
                if isinstance(hint, tuple):
                    if len(hint) != len(convolutions):
                        raise Error(
                            f"{key} has {len(hint)} values for {len(convolutions)} convolutions."
                        )
                    for node, one in zip(convolutions, hint, strict=True):
                        _add_hint(node, key, one)

    def _each(self, key: str, value: Any, convert: Any) -> Self:
        is_many = isinstance(value, (list, tuple))
        self._hints[key] = tuple(map(convert, value)) if is_many else convert(value)
        return self

    def availableMemoryProportions(self, value: float | Sequence[float]) -> Self:
        """The share of memory for scratch space, for all convolutions or for each."""
        return self._each("available_memory", value, lambda x: proportion("value", x))

    def partialsTypes(self, value: Any) -> Self:
        """The type to add up in, for all convolutions or for each."""
        return self._each("partials_type", value, half_or_single)

    def enableConvDithering(self, value: bool | Sequence[bool]) -> Self:
        """Whether to stagger the first tile, for all convolutions or for each."""
        return self._each("dithering", value, lambda x: typed("value", x, bool))

    def planType(self, value: MultiConvPlanType) -> Self:
        """Whether the convolutions share the tiles or take turns."""
        return self._each("plan_type", typed("value", value, MultiConvPlanType), MultiConvPlanType)

    def perConvReservedTiles(self, value: int) -> Self:
        """The fewest tiles for one convolution."""
        return self._each("reserved_tiles", typed("value", value, int), int)

    def cycleBackOff(self, value: float) -> Self:
        """The share of cycles that may be given up to use fewer tiles."""
        return self._each("cycle_back_off", typed("value", value, Real), float)


def nop(tensor: Tensor) -> Tensor:
    """Gives the tensor back."""
    return tensor


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Keeps these for the backward pass, which computes again what lies between checkpoints."""
    if len(tensors) == 1 and isinstance(tensors[0], (list, tuple)):
        marked = map(_checkpoint, tensors[0])
        return getattr(tensors[0], "_make", type(tensors[0]))(marked)
    return _checkpoint(tensors[0]) if len(tensors) == 1 else tuple(map(_checkpoint, tensors))


def _checkpoint(tensor: Tensor) -> Tensor:
    if not is_tensor(tensor):
        raise InvalidValueError("All inputs of recomputationCheckpoint must be tensors.")
    if trace := current_trace.get():
        with trace.outside_blocks():
            trace.recorder.locate()
        alias = trace.recorder.alias_of(tensor)
        alias.value = op.Checkpoint(alias.read())
    return tensor


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """Sets the share of memory for the scratch space of the operator that made `tensor`."""
    if not is_tensor(tensor):
        raise UsageError("You may only set available memory for tensors.")
    share = proportion("available_memory_proportion", available_memory_proportion)
    source = (trace := current_trace.get()) and getattr(trace.recorder.read(tensor), "source", None)
    waiting, seen = deque([source] if source else []), set()
    while waiting:  # for the nearest product, convolution or lookup before it
        if node := waiting.popleft().producer():
            if node.op_type.startswith(("Conv", "Gemm", "MatMul", "Gather", "Scatter")):
                _add_hint(node, "available_memory", share)
                break
            waiting += (new := [x for x in node.inputs if x and x not in seen])
            seen.update(new)
    return tensor


def _add_hint(node: Any, key: str, value: Any) -> None:
    origin = node.meta["origin"]
    node.meta["origin"] = origin._replace(hints=tuple({**dict(origin.hints), key: value}.items()))


def serializedMatMul(
    lhs: Tensor,
    rhs: Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> Tensor:
    """`lhs @ rhs`, which an IPU computes in `factor` pieces to save memory."""
    modes = MatMulSerializationMode
    typed("keep_precision", keep_precision, bool)
    if typed("mode", mode, modes) == modes.Disabled or typed("factor", factor, int) < 2:
        return lhs @ rhs
    rows, columns = (1, *lhs.shape)[-2], rhs.shape[-1] if rhs.ndim > 1 else 1
    size = {modes.InputChannels: rows, modes.ReducingDim: lhs.shape[-1]}.get(mode, columns)
    if size % factor:
        raise Error(f"The factor {factor} must divide the size {size} that {mode.name} splits.")
    with Hinting(serialization=(mode.value, factor, keep_precision)):
        return lhs @ rhs


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    """Lets the transfer of these inputs overlap with compute. Use only what it returns."""
    if not (trace := _overlapping(mode)):
        return input_tensors
    recorder, tensors = trace.recorder, list[Tensor]()
    tree = flatten(input_tensors, recorder.tensor_type, tensors)
    trace.overlapped_inputs += map(recorder.read, tensors)
    with trace.outside_blocks():
        views = [x.view(x.shape) for x in tensors]
    for alias in map(recorder.alias_of, views):  # so that other uses of the inputs can be told
        alias.value = op.Identity(alias.read())
    return unflatten(tree, iter(views))


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    """Lets the transfer of these results overlap with compute. Return each of them once."""
    if trace := _overlapping(mode):
        tensors: list[Tensor] = []
        flatten(output_tensors, trace.recorder.tensor_type, tensors)
        trace.overlapped_outputs += map(trace.recorder.read, tensors)
    return output_tensors


def _overlapping(mode: OverlapMode) -> Trace | None:
    is_wanted = typed("mode", mode, OverlapMode) != OverlapMode.NoOverlap
    return current_trace.get() if is_wanted else None
