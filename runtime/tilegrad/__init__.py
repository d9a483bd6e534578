"""tilegrad compiles a model's whole training step into one ONNX graph, and runs it."""

from importlib import import_module
from importlib.metadata import version
from typing import Any

from tilegrad import aliases, enums, ops, options  # noqa: F401
from tilegrad.custom_operators import register_host_operator, register_operator
from tilegrad.interchange.differentiation import differentiate
from tilegrad.logs import setLogLevel
from tilegrad.ops import *
from tilegrad.own_loop.jit import jit
from tilegrad.poptorch.enums import *
from tilegrad.poptorch.executor import PoplarExecutor, inferenceModel, load, trainingModel
from tilegrad.poptorch.extensions import (
    ICustomArgParser,
    registerCustomArgParser,
    registerPostCompileHook,
    registerPreCompileHook,
)
from tilegrad.poptorch.hardware import ipuHardwareIsAvailable, ipuHardwareVersion
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.placement import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from tilegrad.poptorch.settings.groups import TensorLocationSettings
from tilegrad.poptorch_core import RecoverableError, UnrecoverableError
from tilegrad.simulation import Comparison, OutOfMemoryError, Plan, Report, Target, estimate, plan
from tilegrad.verification import MismatchError, Verification, verify
from tilegrad_compiler.errors import Error

__version__ = version("tilegrad")

__all__ = [
    "AutoStage",
    "CommGroupType",
    "Comparison",
    "ConnectionType",
    "DataLoaderMode",
    "Error",
    "HalfFloatCastingBehavior",
    "ICustomArgParser",
    "Liveness",
    "MatMulSerializationMode",
    "MeanReductionStrategy",
    "MismatchError",
    "MultiConvPlanType",
    "Options",
    "OutOfMemoryError",
    "OutputMode",
    "OverlapMode",
    "ParallelPhasedExecution",
    "Phase",
    "PipelinedExecution",
    "Plan",
    "PoplarExecutor",
    "RecoverableError",
    "ReductionType",
    "Report",
    "SerialPhasedExecution",
    "ShardedExecution",
    "SharingStrategy",
    "Stage",
    "SyncPattern",
    "Target",
    "TensorLocationSettings",
    "UnrecoverableError",
    "VariableRetrievalMode",
    "Verification",
    "differentiate",
    "estimate",
    "inferenceModel",
    "ipuHardwareIsAvailable",
    "ipuHardwareVersion",
    "jit",
    "load",
    "plan",
    "registerCustomArgParser",
    "registerPostCompileHook",
    "registerPreCompileHook",
    "register_host_operator",
    "register_operator",
    "setLogLevel",
    "trainingModel",
    "verify",
]
__all__ += ops.__all__


def __getattr__(name: str) -> Any:
    """The other front ends, and what needs PyTorch, load on first use."""
    if name in ("eager", "optim", "popdist", "profiling", "xl"):
        return import_module(f"{__name__}.{name}")
    if name in ("AsynchronousDataAccessor", "DataLoader"):
        return getattr(import_module(f"{__name__}.poptorch.data_loader"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
