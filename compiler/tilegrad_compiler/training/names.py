"""The names of a step's tensors. Those for anchoring are in PopTorch's style."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tilegrad_compiler.capture.recorder import input_name
from tilegrad_compiler.core.values import Step, Value
from tilegrad_compiler.operators.gradient_flow import PASSING

GRADIENT, UPDATED = "Gradient___", "UpdatedVar___"


def named_values(
    forward: Iterable[Step],
    inputs: Mapping[str, Value],
    arguments: Sequence[Value],
    with_modules: bool,
) -> dict[str, Value]:
    """Inputs keep their names, and are `input`, `input/1`… too. The rest are like `fc/Gemm:0`."""
    names = {f"input/{i}" if i else "input": x for i, x in enumerate(arguments)} | dict(inputs)
    counts: Counter[str] = Counter()
    for step in forward:
        if step.operator.name not in PASSING:
            module = step.origin.module.replace(".", "/") * with_modules
            parts = dict(step.origin.hints).get("scope"), module, step.operator.name
            prefix = "/".join(filter(None, parts))
            for y in step.outputs:
                names[f"{prefix}:{counts[prefix]}"] = y
                counts[prefix] += 1
    return names


def member_names(model: Any) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules():
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield f"{path}.{key}".lstrip("."), tensor


def members(model: Any) -> dict[str, Any]:
    """Parameters and buffers, each by its input's name, which is the first of its own."""
    found: dict[int, tuple[str, Any]] = {}
    for name, tensor in member_names(model):
        found.setdefault(id(tensor), (input_name(name), tensor))
    return dict(found.values())
