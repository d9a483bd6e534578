"""tilegrad compiles a model's whole training step into one ONNX graph, and runs it."""

from importlib.metadata import version

from tilegrad.executor import PoplarExecutor, inferenceModel, trainingModel
from tilegrad.ops import identity_loss, isRunningOnIpu
from tilegrad.options import Options
from tilegrad_compiler.errors import Error

__version__ = version("tilegrad")

__all__ = [
    "Error",
    "Options",
    "PoplarExecutor",
    "identity_loss",
    "inferenceModel",
    "isRunningOnIpu",
    "trainingModel",
]
