"""What a checkpoint needs to know about the ONNX files inside a model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tilegrad.eager.nn import OnnxModule
from tilegrad_compiler.core.dtypes import FLOAT32, FLOATS
from tilegrad_compiler.core.values import Value


def _files_tensors(model: Any, tensors: Mapping[str, Any]) -> Iterator[tuple[str, OnnxModule, str]]:
    """Each one's name in the checkpoint, its module, and its name in the file."""
    names = {id(x): name for name, x in tensors.items()}
    for module in model.modules():
        if isinstance(module, OnnxModule):
            for key, x in (*module._parameters.items(), *module._buffers.items()):
                if x is not None and key in module.file.tensors:
                    yield names[id(x)], module, key


def constants(model: Any, tensors: Mapping[str, Any]) -> set[str]:
    """Those that training does not move, such as quantised matrices."""
    found = list(_files_tensors(model, tensors))
    changing = {module: module.changing() for module in {module for _, module, _ in found}}
    return {name for name, module, key in found if key not in changing[module]}


def migrated(
    model: Any, tensors: Mapping[str, Any], found: Mapping[str, Value]
) -> tuple[dict[str, Value], Collection[str]]:
    """The first release trained other tensors of a file, and had no master weights.

    Gives the types to read the checkpoint in, less the moments of what is now a constant, and the
    tensors that it may lack, which were constants then.
    """
    from tilegrad_compiler.capture.onnx_files.weights import STARTS, formal_name

    types, new, usages = dict(found), [], {}
    for name, module, key in _files_tensors(model, tensors):
        if name not in found:
            if module not in usages:
                usages[module] = module.file.usage()
            uses = usages[module].uses.get(key, ())
            is_start = any(node and formal_name(node, i) in STARTS for node, i, _ in uses)
            new += [name] * (is_start or key in module.file.embedded)
        elif key in module._buffers:
            types = {k: x for k, x in types.items() if k.rpartition(".")[0] != f"optimizer.{name}"}
        elif module.file.is_widened:
            for k, x in types.items():
                is_own = k == name or k.rpartition(".")[0] == f"optimizer.{name}"
                if is_own and x.dtype in FLOATS and x.dtype.itemsize == 2:
                    types[k] = Value(x.shape, FLOAT32)
    return types, new
