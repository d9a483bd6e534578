"""tilegrad compiles a model's whole training step into one ONNX graph, and runs it."""

from importlib import import_module
from importlib.metadata import version
from typing import Any

from tilegrad.executor import PoplarExecutor, inferenceModel, trainingModel
from tilegrad.operators import register_host_operator, register_operator
from tilegrad.ops import identity_loss, isRunningOnIpu
from tilegrad.options import Options
from tilegrad.verification import MismatchError, Verification, verify
from tilegrad_compiler.errors import Error

__version__ = version("tilegrad")

__all__ = [
    "Error",
    "MismatchError",
    "Options",
    "PoplarExecutor",
    "Verification",
    "identity_loss",
    "inferenceModel",
    "isRunningOnIpu",
    "register_host_operator",
    "register_operator",
    "trainingModel",
    "verify",
]


def __getattr__(name: str) -> Any:
    """The other front ends load on first use."""
    if name in ("eager", "xl"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
