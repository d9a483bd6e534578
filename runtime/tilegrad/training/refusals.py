"""What an optimizer can be made to do, and its formula would not."""

from __future__ import annotations

from inspect import ismethod, signature
from types import ModuleType
from typing import Any

from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.training.optimizers import Group, Settings

_LIBRARIES = ("torch.optim.", "torch.utils._contextlib", "torch._dynamo.", "tilegrad.")
_LEAST_FLOAT16_EPS = 1e-4


def is_wrapped(optimizer: Any) -> bool:
    """Whether `step` may do more than its library's does."""
    steps = optimizer.step, type(optimizer).step  # a scheduler's wrapper hides the class's
    return any(_foreign_part(step, optimizer) is not None for step in steps)


def check_step(optimizer: Any) -> None:
    name = type(optimizer).__name__
    if not all(hasattr(optimizer, x) for x in ("param_groups", "state", "step")):
        raise UsageError(f"Unsupported optimizer type {name}. Use a subclass of optim.Optimizer.")
    closure = signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(
            f"Unsupported optimizer type {name}: it needs a closure, and decides in Python how "
            "often to call that. Leave its step outside, and compile the closure with "
            'tilegrad.jit, or the model with torch.compile(model, backend="tilegrad").'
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
