"""Python that runs in the middle of every step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilegrad.custom_operators import custom_operator
from tilegrad.poptorch.in_forward.context import current_trace
from tilegrad.poptorch.in_forward.graphcore_operators import PLAIN
from tilegrad_compiler.capture.active import around_host_calls
from tilegrad_compiler.core.dtypes import FLOATS, NDArray
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.errors import Error, InvalidValueError
from tilegrad_compiler.operators.host import HostFunction, call_host

Tensor = Any
_FORMATS = {"auto": "g", "fixed": "f", "scientific": "e", "none": "g"}


def ipu_print_tensor(
    tensor: Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Tensor:
    """Gives the tensor back, and prints it to stderr in every step that uses the result."""
    if float_format not in _FORMATS:
        raise InvalidValueError(f"float_format must be one of {', '.join(_FORMATS)}.")
    if not (trace := current_trace.get()):
        return tensor
    number = str if float_format == "none" else f"{{:.{digits}{_FORMATS[float_format]}}}".format

    def show(label: str, array: NDArray) -> list[NDArray]:
        text = np.array2string(
            array.astype(np.float64) if array.dtype in FLOATS else array,
            max_line_width=max_line_width or sys.maxsize,
            threshold=summarise_threshold or sys.maxsize,
            edgeitems=edge_items,
            separator=separator,
            formatter={"float_kind": number},
        )
        text = text.translate({ord("["): open_bracket, ord("]"): close_bracket})
        print(f"{label}: {text}" if label else text, file=sys.stderr)
        return [array]

    def printed(label: str, x: Value, backward: Any = None) -> Value:
        return call_host(HostFunction(title, partial(show, label), [x], backward), x)[0]

    def backward(g: Sequence[Value], *_: object) -> list[Value]:
        return [printed(f"{title}_gradient", g[0]) if print_gradient else op.Identity(g[0])]

    trace.recorder.locate()
    return trace.recorder.differentiable(printed(title, trace.recorder.read(tensor), backward))


class CPU:
    """A PyTorch module or function that the host runs eagerly, in the middle of each step.

    While tracing, it is called once on zeros, for the shapes of its results and to see which
    arguments it writes to or gives views of. A write to any other fails the step.
    """

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self.layer, self.ID = layer_to_call, ID

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        if not (trace := current_trace.get()):
            with around_host_calls.get()():
                return self.layer(*inputs, **keywords)
        return trace.frontend.call_on_host(trace.recorder, self.ID, self.layer, inputs, keywords)


def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[Tensor],
    attributes: Mapping[str, Any] | None = None,
) -> list[Tensor]:
    """Calls the operator `domain::name`, with the attributes as keywords."""
    for key, value in (attributes or {}).items():
        kinds = {type(x) for x in (value if isinstance(value, (list, tuple)) else [value])}
        if not (isinstance(key, str) and key.isascii()):
            raise InvalidValueError(f"The attribute name {key!r} must be an ASCII string.")
        if len(kinds) > 1 or not kinds <= {float, int, str}:
            raise InvalidValueError(
                f"{key} must be a float, int or str, or a list of one of these."
            )
    results = custom_operator(domain, name, PLAIN.get((domain, name)))(*inputs, **attributes or {})
    results = list(results) if isinstance(results, (list, tuple)) else [results]
    found, declared = ([(tuple(y.shape), y.dtype) for y in ys] for ys in (results, example_outputs))
    if found != declared:
        raise Error(f"{domain}::{name} gave {found}, but its example outputs are {declared}.")
    return results
