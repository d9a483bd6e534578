"""Reads a model's tensors, from the file itself or from external data beside it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from tilegrad_compiler.capture.onnx_files import limits, structure
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import accessing
from tilegrad_compiler.memory import require_memory


def take_tensors(model: onnx.ModelProto, source: Path | None, name: str) -> dict[str, NDArray]:
    """Moves the initializers out of the model, and all other external data into it."""
    tensors = [x for x in structure.parts_of(model) if isinstance(x, onnx.TensorProto)]
    require_memory(_external_bytes(tensors, name), f"The tensors of {name}")
    arrays = {}
    for x in model.graph.initializer:
        try:
            arrays[x.name] = _array(x, source, name)
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged(x, name, error) from None
        x.CopyFrom(onnx.TensorProto(name=x.name, dims=x.dims, data_type=x.data_type))
    limits.at_most(limits.FILE_BYTES, _external_bytes(tensors, name), "bytes of attributes")
    for x in filter(uses_external_data, tensors):
        x.raw_data = _external_data(x, source, name).tobytes()
        del x.external_data[:]
        x.ClearField("data_location")
    return arrays


def _damaged(tensor: onnx.TensorProto, name: str, cause: object) -> Error:
    return Error(f"The tensor '{tensor.name}' of {name} is damaged: {str(cause)[:200]}")


def _array(tensor: onnx.TensorProto, source: Path | None, name: str) -> NDArray:
    _count(tensor, name)  # numpy would take a size of -1
    if uses_external_data(tensor):
        data = _external_data(tensor, source, name)
        if ir.DataType(tensor.data_type).bitwidth >= 8:  # others are packed
            return data.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)
        tensor = onnx.TensorProto(
            dims=tensor.dims, data_type=tensor.data_type, raw_data=data.tobytes()
        )
    return np.array(numpy_helper.to_array(tensor))


def _count(tensor: onnx.TensorProto, name: str) -> int:
    if len(tensor.dims) > limits.RANK or min(tensor.dims, default=0) < 0:
        raise _damaged(tensor, name, f"it has the shape {tensor.dims[: limits.RANK]}")
    return math.prod(tensor.dims)


def _external_bytes(tensors: Sequence[onnx.TensorProto], name: str) -> int:
    """Of them all, since any number of tensors may point to the same bytes."""
    total = 0
    for x in filter(uses_external_data, tensors):
        try:
            total += -(-_count(x, name) * ir.DataType(x.data_type).bitwidth // 8)
        except (TypeError, ValueError) as error:
            raise _damaged(x, name, error) from None
    return total


def _external_data(tensor: onnx.TensorProto, source: Path | None, name: str) -> NDArray:
    if source is None:
        raise Error(f"{name} has external data that is not loaded. Give its path instead.")
    entries, size = {e.key: e.value for e in tensor.external_data}, _external_bytes([tensor], name)
    location = entries.get("location", "")
    try:
        path, offset = (source.parent / location).resolve(), int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or size
    except (OSError, RuntimeError, TypeError, ValueError) as error:  # also for a cycle of links
        raise _damaged(tensor, name, error) from None
    # In the Hugging Face cache, the model and its data are links into one other folder.
    if not any(map(path.is_relative_to, (source.parent.resolve(), source.resolve().parent))):
        raise Error(
            f"{name} keeps '{tensor.name}' in {location}, which leads outside the model's folder. "
            "Data is read only from inside it."
        )
    if length != size:
        raise _damaged(
            tensor, name, f"its shape takes {size:,} bytes, but its data has {length:,}."
        )
    with accessing("read", f"{path}, the external data of {name}"):
        held = path.stat().st_size
        if not (path.is_file() and 0 <= offset <= held - size):
            where = f"{size:,} bytes from {offset:,} on"
            raise _damaged(tensor, name, f"it is to be {where}, but {location} has {held:,}.")
        return np.fromfile(path, np.uint8, size, offset=offset)
