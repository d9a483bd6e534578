"""Copies, and changes of element type."""

from __future__ import annotations

from typing import Any

from tilegrad.eager._core import types
from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.dispatch import aten, in_place
from tilegrad.eager._core.numbers import converted
from tilegrad.eager._core.tape import Tape
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.creation import from_data_or_size
from tilegrad.eager._ops.registry import Operand, function, method, operator
from tilegrad_compiler.core.dtypes import BY_NAME
from tilegrad_compiler.core.values import interpreting
from tilegrad_compiler.functions import promotion
from tilegrad_compiler.operators.table import require


@operator()
def clone(input: Tensor) -> Tensor:
    """A contiguous copy, through which gradients flow."""
    return aten("clone", input)


@method()
def contiguous(self: Tensor) -> Tensor:
    """This tensor if it lies in row-major order, and a copy that does if not."""
    x = mode().local(self)
    return mode().viewed_or_copied(x, self if x._array.flags.c_contiguous else clone(self))


def requested_dtype(*args: Any, dtype: Any = None, device: Any = None) -> types.dtype | None:
    """Reads the arguments of `to`, each of which is a tensor, a type or a device."""
    for given in args:
        is_type = not isinstance(given, str) or given in BY_NAME or given in types.OTHER_NAMES
        if isinstance(given, Tensor):
            dtype = given.dtype
        elif isinstance(given, types.device) or not is_type:
            device = given
        elif not isinstance(given, bool | None):
            dtype = given
    types.device(device)
    return None if dtype is None else types.as_dtype(dtype)


@method()
def to(
    self: Tensor, *args: Any, non_blocking: bool = False, copy: bool = False, **keywords: Any
) -> Tensor:
    """Converts to a type, or to that of another tensor. The only device is the CPU."""
    dtype = requested_dtype(*args, **keywords) or self.dtype
    return aten("_to_copy", self, dtype._numpy) if copy or dtype is not self.dtype else self


@method()
def cpu(self: Tensor) -> Tensor:
    """This tensor, which is there already."""
    return self


@method()
def type_as(self: Tensor, other: Tensor) -> Tensor:
    """Converts to the type of `other`."""
    return to(self, other.dtype)


class _TensorType(type):
    """`LongTensor` and its like, which make and recognise the tensors of one element type."""

    dtype: types.dtype

    def __call__(cls, *data_or_size: Any) -> Tensor:
        return from_data_or_size(data_or_size, cls.dtype)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is cls.dtype


def _tensor_type(prefix: str, name: str) -> _TensorType:
    dtype = types.as_dtype(name)

    def convert(self: Tensor) -> Tensor:
        return to(self, dtype)

    convert.__doc__ = f"This tensor as {name}. A copy, unless it has that type already."
    setattr(Tensor, prefix.lower(), convert)
    doc = f"Makes {name} tensors of data or of a size, and recognises them in `isinstance`."
    members = {"dtype": dtype, "__doc__": doc, "__module__": "tilegrad.eager"}
    return _TensorType(f"{prefix}Tensor", (), members)


_PREFIXES = {
    "Bool": "bool",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Float": "float32",
    "Double": "float64",
}
TENSOR_TYPES = {f"{prefix}Tensor": _tensor_type(prefix, name) for prefix, name in _PREFIXES.items()}


def _type(self: Tensor, dtype: Any = None) -> Any:
    """Converts to a type, or else gives PyTorch's name for the present one."""
    if dtype is None:
        return next(f"torch.{n}" for n, kind in TENSOR_TYPES.items() if isinstance(self, kind))
    if isinstance(dtype, str):
        dtype = TENSOR_TYPES.get(dtype.removeprefix("torch."), dtype)
    return to(self, dtype=dtype.dtype if isinstance(dtype, _TensorType) else dtype)


Tensor.type = _type  # type: ignore[attr-defined]


@method()
def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrites the elements with `src`, which is broadcast and converted."""
    return in_place(lambda old, new: aten("copy", old, new), self, src)


@method()
def fill_(self: Tensor, value: Operand) -> Tensor:
    """Sets every element to one value."""
    require(not getattr(value, "ndim", 0), "fill_ takes one value. For a whole tensor use copy_.")
    return copy_(self, value)


@operator()
def zero_(input: Tensor) -> Tensor:
    """Sets every element to zero."""
    return copy_(input, 0)


@function()
def result_type(tensor: Operand, other: Operand) -> types.dtype:
    """The type that arithmetic on these two gives."""
    operands = [x._type if isinstance(x, Tensor) else converted(x) for x in (tensor, other)]
    with interpreting(Tape()):
        return types.DTYPES[promotion.result_type(*operands)]


@function()
def is_tensor(obj: Any) -> bool:
    """Whether this is a tensor of `tilegrad.eager`."""
    return isinstance(obj, Tensor)


function()(Tensor.numel)
function()(Tensor.is_floating_point)
