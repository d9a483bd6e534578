"""An ONNX file as a module."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from tilegrad.eager._core.context import no_grad
from tilegrad.eager._core.dispatch import call
from tilegrad.eager._core.tensor import Tensor, over
from tilegrad.eager._core.types import DTYPES
from tilegrad.eager._ops.interchange import as_tensor
from tilegrad.eager.nn._module import Module
from tilegrad.eager.nn._parameter import Parameter
from tilegrad.storage.onnx_models import write_model
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import StrPath
from tilegrad_compiler.memory import require_memory

if TYPE_CHECKING:
    from tilegrad_compiler.capture.onnx_files.file import OnnxFile, Source

_LARGE = 2**14  # elements; a larger constant is a buffer, so that compiled graphs stay small


class OnnxModule(Module):
    """Computes what an ONNX file does, with the file's weights as parameters under their names.

    Takes the file's inputs by position or by name, and returns its output, or a tuple of several.
    `parameters` lists the initializers to train, where the usual choice is not the right one.
    """

    def __init__(self, path: Source, *, parameters: Iterable[str] | None = None) -> None:
        from tilegrad_compiler.capture.onnx_files import roles  # these bring in onnx
        from tilegrad_compiler.capture.onnx_files.file import OnnxFile

        super().__init__()
        self._file = file = OnnxFile(path)
        self.input_names, self.output_names = tuple(file.inputs), tuple(file.outputs)
        chosen = set(file.weights() if parameters is None else parameters)
        statistics = roles.statistics(file.nodes)
        if unknown := chosen - {name for name, x in file.tensors.items() if x.dtype in FLOATS}:
            raise Error(f"{file.name} has no float initializer named '{min(unknown)}'.")
        frozen = roles.cut_off(file.nodes, file.opsets, chosen, file.outputs)
        for name, x in file.tensors.items():  # straight into the tables, since names have dots
            if name in chosen:
                self._parameters[name] = Parameter(over(x), requires_grad=name not in frozen)
            elif name in statistics or (x.size > _LARGE and x.dtype in DTYPES):
                self._buffers[name] = over(x)
        self._updates = tuple(
            (old, new)
            for node in file.nodes
            if node.op_type == "BatchNormalization"
            for old, new in zip(node.input[3:], node.output[1:], strict=False)
            if new and old in self._buffers
        )

    @property
    def forward(self) -> Callable[..., Any]:  # type: ignore[override]
        """Has the file's inputs as its signature, with `_` for what no identifier may contain."""
        arguments = dict(zip(self.input_names, _identifiers(self.input_names), strict=True))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [inspect.Parameter(name, kind) for name in arguments.values()]
        )

        def forward(*args: Any, **kwargs: Any) -> Any:
            named = {arguments.get(name, name): x for name, x in kwargs.items()}
            return self._compute(signature.bind(*args, **named).args)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        return forward

    @property
    def file(self) -> OnnxFile:
        """The file as it was read, for tilegrad's own tools."""
        return self._file

    def save(self, path: StrPath) -> None:
        """Writes the original graph with the present weights."""
        stored = self._file.tensors
        new = {k: x._array.astype(stored[k].dtype, copy=False) for k, x in self._members().items()}
        write_model(*self._file.with_tensors(new), path)

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"

    def _members(self) -> dict[str, Tensor]:
        members = {**self._parameters, **self._buffers}
        return {k: x for k, x in members.items() if x is not None and k in self._file.tensors}

    def _compute(self, inputs: Sequence[Any]) -> Any:
        file, training = self._file, self.training
        given = dict(zip(self.input_names, map(as_tensor, inputs), strict=True))
        for name, x in given.items():
            file.check_input(name, x._type)
        given |= self._members()
        updates = dict(self._updates if training else ())

        def run(*values: Value) -> list[Value]:
            wanted = [*file.outputs, *updates.values()]
            results = file.run(dict(zip(given, values, strict=True)), wanted, training)
            require_memory(sum(typical(y.size) * y.dtype.itemsize for y in results), "The outputs")
            return results

        results, count = call("onnx", run, *given.values()), len(file.outputs)
        for name, y in zip(file.outputs, results, strict=False):
            if y._type.dtype not in DTYPES:
                raise Error(f"The output '{name}' is {y._type.dtype}, which no tensor can be.")
        with no_grad():
            for name, new in zip(updates, results[count:], strict=True):
                given[name].copy_(new)
        return results[0] if count == 1 else tuple(results[:count])


def _identifiers(names: Iterable[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        identifier = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while not identifier or keyword.iskeyword(identifier) or identifier in found:
            identifier += "_"
        found.append(identifier)
    return found
