"""What an optimizer can be made to do, and a compiled update would not."""

from __future__ import annotations

import linecache
from collections.abc import Iterable, Mapping
from inspect import ismethod
from types import ModuleType
from typing import Any

from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.optimizers import Group, Settings

_LIBRARIES = ("torch.optim.", "torch.utils._contextlib", "torch._dynamo.", "tilegrad.")
_LEAST_FLOAT16_EPS = 1e-4


def check_step(optimizer: Any, hook_tables: Iterable[Mapping[Any, Any]]) -> None:
    """A compiled step never calls `optimizer.step`, so that must do the update and no more."""
    for hook in (hook for table in hook_tables for hook in table.values()):
        raise Error(
            f"An optimizer's step hooks, such as {_name(hook)}, cannot be compiled, whether they "
            "are its own or global. Remove them, and run that code in your loop.",
            _place(hook),
        )
    for step in optimizer.step, type(optimizer).step:  # a scheduler's wrapper hides the class's
        if (foreign := _foreign_part(step, optimizer)) is not None:
            raise Error(
                f"{type(optimizer).__name__}.step has been wrapped or replaced by "
                f"{_name(foreign)}, which a compiled step would never call. Run that code in "
                "your loop. To clip gradients, use max_grad_norm of tilegrad.optim.",
                _place(foreign),
            )


def _foreign_part(step: Any, optimizer: Any) -> Any:
    """`functools.wraps` copies names and marks, so only a function's globals tell whose it is."""
    if ismethod(step):
        return _foreign_part(step.__func__, optimizer) if step.__self__ is optimizer else step
    if not getattr(step, "__globals__", {}).get("__name__", "").startswith(_LIBRARIES):
        return step
    if hasattr(step, "__wrapped__"):
        return _foreign_part(step.__wrapped__, optimizer)
    own = (f"{kind.__qualname__}.step" for kind in type(optimizer).__mro__)
    return None if step.__code__.co_qualname in own else step


def _name(function: Any) -> str:
    code = getattr(function, "__code__", None)
    return str(code.co_qualname) if code else repr(function)[:80]


def _place(function: Any) -> str:
    if (code := getattr(function, "__code__", None)) is None:
        return current_origin({}).source
    text = linecache.getline(code.co_filename, code.co_firstlineno).strip()
    return f"{code.co_filename}:{code.co_firstlineno}: {text}".rstrip(": ")


def check_weights(optimizer: Any, group: Group, settings: Settings, library: ModuleType) -> None:
    name, weights = type(optimizer).__name__, group.parameters
    if len(set(map(id, weights))) < len(weights):
        learning = [id(x) for x in weights if x.requires_grad]
        if len(set(learning)) < len(learning):
            raise Error(
                f"A group of {name} lists a weight twice, as happens with tied weights, and "
                "would update it twice. List each once, as model.parameters() does.",
                current_origin({}).source,
            )
    if group.rule.underflows_in_float16 and settings["eps"] < _LEAST_FLOAT16_EPS:
        half = library.float16
        if any(x.dtype is half and x.requires_grad for x in weights):
            raise Error(
                f"torch.optim's {name} keeps a float16 weight's squared gradients in float16, "
                f"where small ones are zero, and would then divide by eps={settings['eps']} "
                "alone. Use tilegrad.optim's Adam, AdamW or RMSprop, whose moments are float32, "
                f"or float32 weights under autocast, or an eps of at least {_LEAST_FLOAT16_EPS}.",
                current_origin({}).source,
            )
