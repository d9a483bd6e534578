"""An ONNX file, read: its graph apart from its tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]
from onnx import external_data_helper, numpy_helper
from onnx_ir.passes.common import InlinePass

from tilegrad_compiler.capture.onnx_files import roles
from tilegrad_compiler.capture.onnx_files.evaluation import Evaluation, opsets_of
from tilegrad_compiler.capture.onnx_files.meanings.table import Fixed, element_type
from tilegrad_compiler.core.dtypes import FLOATS, NDArray
from tilegrad_compiler.core.shapes import Dim, Symbol
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.errors import Error, UnsupportedError

Source = str | os.PathLike[str] | onnx.ModelProto
OLDEST_OPSET = 9


class OnnxFile:
    def __init__(self, source: Source) -> None:
        is_path = not isinstance(source, onnx.ModelProto)
        self.name = str(source) if is_path else "The model"
        self.model = _parsed(source, self.name)
        """As it was read, but with initializers that are mere names."""
        self.opsets = opsets_of(self.model)
        self._check_opset()
        folder = None if isinstance(source, onnx.ModelProto) else Path(source).parent
        self.tensors = _take_tensors(self.model, folder, self.name)
        self.model = onnx.ModelProto.FromString(self.model.SerializeToString())  # frees their bytes
        graph = self._inlined().graph
        self.nodes = list(graph.node)
        self.inputs = {x.name: x for x in graph.input if x.name not in self.tensors}
        self.outputs = [y.name for y in graph.output]
        self.copies = self._untie_equal_tensors()
        """Initializers that the file makes by an `Identity` of another, and that other."""
        self._blocked: dict[str, dict[str, str]] = {}

    @property
    def sources(self) -> list[str]:
        return [*self.inputs, *self.tensors]

    def weights(self) -> list[str]:
        guessed = set(roles.weights(self.nodes, self.tensors, self.inputs, self.outputs))
        verdicts = roles.exporters_verdicts(self.model.graph)
        floats = (name for name, x in self.tensors.items() if x.dtype in FLOATS)
        return [name for name in floats if verdicts.get(name, name in guessed)]

    def input_type(self, name: str) -> Value:
        """A dimension that the file leaves free is a symbol."""
        declared = self.inputs[name].type
        if not declared.HasField("tensor_type"):
            raise UnsupportedError(f"The input '{name}' is not a tensor.")
        shape: list[Dim] = [
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else Symbol((size.dim_param or f"{name}_{axis}",))
            for axis, size in enumerate(declared.tensor_type.shape.dim)
        ]
        return Value(shape, element_type(declared.tensor_type.elem_type))

    def check_input(self, name: str, x: Value) -> None:
        like = self.input_type(name)
        has_rank = self.inputs[name].type.tensor_type.HasField("shape")
        fits = x.ndim == like.ndim and all(
            isinstance(size, Symbol) or size == x.shape[axis]
            for axis, size in enumerate(like.shape)
        )
        if (has_rank and not fits) or (
            x.dtype != like.dtype and not {x.dtype, like.dtype} <= FLOATS
        ):
            raise Error(f"The input '{name}' must be {like}, but is {x}.")

    def run(self, given: Mapping[str, Value], wanted: Sequence[str], training: bool) -> list[Value]:
        """`given` has the inputs, and the initializers that are not to be constants."""
        scope: dict[str, Value] = {name: Fixed(x) for name, x in self.tensors.items()} | dict(given)
        Evaluation(self.opsets, training, roles.needed_for(self.nodes, wanted)).run(scope)
        for name in wanted:
            if not isinstance(scope.get(name), Value):
                raise UnsupportedError(f"{self.name} does not compute a tensor named '{name}'.")
        return [self._guarded(name, scope[name], given) for name in wanted]

    def _guarded(self, name: str, y: Value, given: Mapping[str, Value]) -> Value:
        """Refuses a gradient of `y` of which a part would be lost."""
        if name not in self._blocked:
            self._blocked[name] = roles.walk_back(self.nodes, self.opsets, self.sources, name)[0]
        cut: dict[str, list[str]] = {}
        for source, node in self._blocked[name].items():
            if source in given and given[source].dtype in FLOATS and y.dtype in FLOATS:
                cut.setdefault(node, []).append(source)
        for node, sources in cut.items():

            def refuse(_: object, node: str = node) -> None:
                raise UnsupportedError(
                    f"No gradient passes through the {node}, but something before it needs one. "
                    "Freeze what comes before it (requires_grad), and train what follows."
                )

            values = [given[source] for source in sources]
            y = y + op.CustomGradient(constant(0, y.dtype), *values, results=1, backward=refuse)
        return y

    def with_tensors(
        self, new: Mapping[str, NDArray]
    ) -> tuple[onnx.ModelProto, dict[str, NDArray]]:
        """The original graph, and the values of its initializers."""
        model, tensors = onnx.ModelProto(), {**self.tensors, **new}
        model.CopyFrom(self.model)
        for name, source in self.copies.items():
            if np.array_equal(tensors[name], tensors[source]):
                del tensors[name]
            else:
                model.graph.node.remove(next(n for n in model.graph.node if name in n.output))
        return model, tensors

    def _check_opset(self) -> None:
        version, newest = self.opsets.setdefault("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
        if version > newest:
            raise UnsupportedError(
                f"{self.name} has opset {version}, and onnx knows up to {newest}. Upgrade onnx."
            )
        if version < OLDEST_OPSET:
            raise UnsupportedError(
                f"{self.name} has opset {version}, and the oldest that is read is {OLDEST_OPSET}. "
                "Convert it with onnx.version_converter."
            )

    def _inlined(self) -> onnx.ModelProto:
        if not self.model.functions:
            return self.model
        try:  # onnx's own inliner loses the defaults of attributes
            model = ir.to_proto(InlinePass()(ir.from_proto(self.model)).model)
        except (RuntimeError, ValueError) as error:
            raise Error(f"The functions of {self.name} are malformed: {error}") from None
        self.opsets = opsets_of(model) | self.opsets
        return model

    def _untie_equal_tensors(self) -> dict[str, str]:
        """Exporters store equal tensors once, which would tie all of a new model's norms."""
        copies = {}
        for node in self.model.graph.node:
            x = self.tensors.get(node.input[0]) if node.op_type == "Identity" else None
            if x is not None and x.dtype in FLOATS and x.size and x.ndim and (x == x.flat[0]).all():
                copies[node.output[0]], self.tensors[node.output[0]] = node.input[0], x.copy()
        self.nodes = [node for node in self.nodes if copies.keys().isdisjoint(node.output)]
        return copies


def _parsed(source: Source, name: str) -> onnx.ModelProto:
    model = onnx.ModelProto()
    try:
        if isinstance(source, onnx.ModelProto):
            model.CopyFrom(source)
        else:
            model.ParseFromString(Path(source).read_bytes())
    except OSError as error:
        raise Error(f"Cannot read {name}: {error.strerror}.") from None
    except DecodeError:
        raise Error(f"{name} is not an ONNX model, or is cut short.") from None
    if not (model.graph.output and model.opset_import):
        raise Error(f"{name} is not an ONNX model, or is cut short: it has no outputs or no opset.")
    if model.graph.sparse_initializer:
        raise UnsupportedError(f"{name} has sparse initializers. Store them as dense ones.")
    return model


def _take_tensors(model: onnx.ModelProto, folder: Path | None, name: str) -> dict[str, NDArray]:
    tensors = {}
    for tensor in model.graph.initializer:
        own = onnx.TensorProto()  # loading into the model would hold every tensor twice
        own.CopyFrom(tensor)
        _load_external_data(own, folder, name)
        try:
            tensors[tensor.name] = np.array(numpy_helper.to_array(own))
        except (KeyError, TypeError, ValueError) as error:
            raise Error(f"The tensor '{tensor.name}' of {name} is damaged: {error}") from None
        tensor.CopyFrom(onnx.TensorProto(name=own.name, dims=own.dims, data_type=own.data_type))
    for tensor in _tensors_in(model):
        _load_external_data(tensor, folder, name)
    return tensors


def _tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type:
                for item in [value] if isinstance(value, Message) else value:
                    yield from _tensors_in(item)


def _load_external_data(tensor: onnx.TensorProto, folder: Path | None, name: str) -> None:
    if not external_data_helper.uses_external_data(tensor):
        return
    if folder is None:
        raise Error(f"{name} has external data that is not loaded. Give its path instead.")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if not (path := (folder / location).resolve()).is_relative_to(folder.resolve()):
        raise Error(
            f"{name} keeps '{tensor.name}' in {location}, which leads outside the model's folder. "
            "Data is read only from inside it."
        )
    try:
        with path.open("rb") as data:
            data.seek(int(entries.get("offset", 0)))
            tensor.raw_data = data.read(min(int(entries.get("length", -1)), path.stat().st_size))
    except (OSError, ValueError) as error:
        raise Error(f"Cannot read the external data of {name}: {error}") from None
    del tensor.external_data[:]
    tensor.ClearField("data_location")
