"""numpy tensors with autograd, `nn` and `optim`, under PyTorch's names and without PyTorch."""

import math as _math
import typing as _typing

from tilegrad.eager import _ops, autograd, cuda, linalg, nn, optim
from tilegrad.eager._core import types as _types
from tilegrad.eager._core.context import (
    enable_grad,
    inference_mode,
    is_anomaly_enabled,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)
from tilegrad.eager._core.generator import (
    Generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._core.types import (
    Size,
    device,
    dtype,
    finfo,
    get_default_dtype,
    get_num_threads,
    iinfo,
    promote_types,
    set_default_dtype,
    set_num_threads,
)

bool = _types.as_dtype("bool")
uint8 = _types.as_dtype("uint8")
int8 = _types.as_dtype("int8")
int16 = short = _types.as_dtype("int16")
int32 = int = _types.as_dtype("int32")
int64 = long = _types.as_dtype("int64")
bfloat16 = _types.as_dtype("bfloat16")
float16 = half = _types.as_dtype("float16")
float32 = float = _types.as_dtype("float32")
float64 = double = _types.as_dtype("float64")
e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi

__all__ = [
    "Generator",
    "Size",
    "Tensor",
    "autograd",
    "cuda",
    "device",
    "dtype",
    "enable_grad",
    "finfo",
    "get_default_dtype",
    "get_num_threads",
    "get_rng_state",
    "iinfo",
    "inference_mode",
    "initial_seed",
    "is_anomaly_enabled",
    "is_grad_enabled",
    "linalg",
    "manual_seed",
    "nn",
    "no_grad",
    "optim",
    "promote_types",
    "seed",
    "set_default_dtype",
    "set_grad_enabled",
    "set_num_threads",
    "set_rng_state",
]

if _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> _typing.Callable[..., _typing.Any]: ...

else:
    globals().update(_ops.registry.PUBLIC, **_ops.conversion.TENSOR_TYPES)
    __all__ += [*_ops.registry.PUBLIC, *_ops.conversion.TENSOR_TYPES]
