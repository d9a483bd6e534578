"""An ONNX file as a module."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import translate
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegrad.eager._core.context import no_grad
from tilegrad.eager._core.dispatch import call
from tilegrad.eager._core.tensor import Tensor, over
from tilegrad.eager._core.types import DTYPES
from tilegrad.eager._ops.interchange import as_tensor
from tilegrad.eager.nn._module import Module
from tilegrad.eager.nn._parameter import Parameter
from tilegrad.storage.onnx_models import write_model
from tilegrad_compiler.core.dtypes import FLOATS, DType, widened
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
    `parameters` lists the tensors to train, where the usual choice is not the right one, and
    `outputs` any of the graph's values to return. A file with 16-bit weights is held and computed
    in float32, unless `master_weights` is off.
    """

    _narrowed: Mapping[str, DType] = MappingProxyType({})

    def __init__(
        self,
        path: Source | OnnxFile,
        *,
        parameters: Iterable[str] | None = None,
        outputs: Iterable[str] | None = None,
        master_weights: bool = True,
    ) -> None:
        from tilegrad_compiler.capture.onnx_files import roles, weights  # these bring in onnx
        from tilegrad_compiler.capture.onnx_files.file import OnnxFile

        super().__init__()
        self._file = file = path if isinstance(path, OnnxFile) else OnnxFile(path)
        self.input_names = tuple(file.inputs)
        self.output_names = tuple(file.outputs if outputs is None else outputs)
        chosen = set(file.weights() if parameters is None else parameters)
        if unknown := chosen - {name for name, x in file.tensors.items() if x.dtype in FLOATS}:
            raise Error(f"{file.name} has no float initializer named '{min(unknown)}'.")
        if master_weights and any(file.tensors[name].itemsize == 2 for name in chosen):
            file.widen()
            self._narrowed = file.narrow_outputs() if outputs is None else {}
        frozen = roles.cut_off(file.nodes, file.opsets, chosen, self.output_names)
        kept = weights.statistics(file.nodes)
        if parameters is None:  # a checkpoint may have other values for them
            kept |= set(file.usage().operands()).difference(file.embedded)
            kept -= weights.exporters_verdicts(file.model.graph).keys() - weights.statistics(
                file.nodes
            )
        for name, x in file.tensors.items():  # straight into the tables, since names have dots
            if name in chosen:
                master = x.astype(widened(x.dtype), copy=False) if master_weights else x
                self._parameters[name] = Parameter(over(master), requires_grad=name not in frozen)
            elif name in kept or (x.size > _LARGE and x.dtype in DTYPES):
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
        names = (*self.input_names, *self._file.optional_inputs)
        arguments, formal = dict(zip(names, _identifiers(names), strict=True)), inspect.Parameter
        signature = inspect.Signature(
            [
                formal(identifier, formal.POSITIONAL_OR_KEYWORD)
                if name in self.input_names
                else formal(identifier, formal.KEYWORD_ONLY, default=None)
                for name, identifier in arguments.items()
            ]
        )

        def forward(*args: Any, **kwargs: Any) -> Any:
            named = {arguments.get(name, name): x for name, x in kwargs.items()}
            bound = signature.bind(*args, **named).arguments
            given = {k: bound[key] for k, key in arguments.items() if bound.get(key) is not None}
            results = self.compute(given, self.output_names)
            return results[0] if len(results) == 1 else tuple(results)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        return forward

    @property
    def file(self) -> OnnxFile:
        """The file as it was read, for tilegrad's own tools."""
        return self._file

    def matching(self, *patterns: str) -> dict[str, Parameter]:
        """The weights whose own or layer's name matches a pattern, such as `encoder.*`."""
        usage, found = self._file.usage(), dict[str, Parameter]()
        members = {name: x for name, x in self._parameters.items() if x is not None}
        aliases = {name: usage.aliases(name) for name in members}
        for pattern in patterns:
            matches = re.compile(f"{translate(pattern)}|{translate(pattern + '.*')}").match
            if not (names := [k for k in members if pattern == k or any(map(matches, aliases[k]))]):
                raise Error(f"'{pattern}' matches no weight. `tilegrad ops --json` lists them.")
            found |= {name: members[name] for name in names}
        return found

    def changing(self) -> dict[str, Tensor]:
        """What training moves: the weights that are not frozen, and running statistics."""
        updated = dict(self._updates)
        return {k: x for k, x in self._members().items() if x.requires_grad or k in updated}

    def save(self, path: StrPath) -> None:
        """Writes the original graph with the present weights."""
        stored = self._file.tensors
        with np.errstate(over="ignore"):
            new = {
                k: x._array.astype(stored[k].dtype, copy=False) for k, x in self._members().items()
            }
        for name, x in self._members().items():
            if (
                new[name].dtype != x._array.dtype
                and (np.isinf(new[name]) > np.isinf(x._array)).any()
            ):
                raise Error(f"'{name}' has grown too large for the file's {new[name].dtype}.")
        model, tensors = self._file.with_tensors(new)
        write_model(model, tensors, path)

    def extra_repr(self) -> str:
        return f"{', '.join(self.input_names)} -> {', '.join(self.output_names)}"

    def _members(self) -> dict[str, Tensor]:
        members = {**self._parameters, **self._buffers}
        return {k: x for k, x in members.items() if x is not None and k in self._file.tensors}

    def compute(self, values: Mapping[str, Any], outputs: Sequence[str]) -> list[Tensor]:
        """Any of the graph's values, from its inputs and any others that are to be replaced."""
        file, training = self._file, self.training
        given = self._members()
        given = {name: as_tensor(values[name]) for name in self.input_names} | given
        given |= {name: as_tensor(x) for name, x in values.items() if name not in self.input_names}
        for name in self.input_names:
            file.check_input(name, given[name]._type)
        updates = dict(self._updates if training else ())

        def run(*tensors: Value) -> list[Value]:
            wanted = [*outputs, *updates.values()]
            results = file.run(dict(zip(given, tensors, strict=True)), wanted, training)
            require_memory(sum(typical(y.size) * y.dtype.itemsize for y in results), "The outputs")
            pairs = zip(wanted, results, strict=True)
            return [y.cast(self._narrowed.get(name, y.dtype)) for name, y in pairs]

        results, count = call("onnx", run, *given.values()), len(outputs)
        for name, y in zip(outputs, results, strict=False):
            if y._type.dtype not in DTYPES:
                raise Error(f"The output '{name}' is {y._type.dtype}, which no tensor can be.")
        with no_grad():
            for name, new in zip(updates, results[count:], strict=True):
                given[name].copy_(new)
        return list(results[:count])


def _identifiers(names: Iterable[str]) -> list[str]:
    found: list[str] = []
    for name in names:
        identifier = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
        while not identifier or keyword.iskeyword(identifier) or identifier in found:
            identifier += "_"
        found.append(identifier)
    return found
