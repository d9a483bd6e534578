"""An ONNX file, read: its graph apart from its tensors."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx_ir.passes.common import InlinePass

from tilegrad_compiler.capture.onnx_files import (
    embedded,
    limits,
    rewriting,
    roles,
    structure,
    weights,
)
from tilegrad_compiler.capture.onnx_files.evaluation import Evaluation
from tilegrad_compiler.capture.onnx_files.meanings.table import Fixed, element_type
from tilegrad_compiler.capture.onnx_files.nodes import (
    domain_of,
    needed_for,
    opsets_of,
)
from tilegrad_compiler.capture.onnx_files.tensors import take_tensors
from tilegrad_compiler.core.dtypes import FLOATS, DType, NDArray, widened
from tilegrad_compiler.core.shapes import Dim, Symbol, agree
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.files import StrPath, accessing, read_whole

Source = StrPath | onnx.ModelProto
OLDEST_OPSET = 7
_TEXT = onnx.TensorProto.STRING


class OnnxFile:
    embedded: Collection[str] = ()
    """The tensors that are no initializers of the main graph."""
    is_widened = False

    def __init__(self, source: Source) -> None:
        path = None if isinstance(source, onnx.ModelProto) else Path(source)
        self.name = "The model" if path is None else str(source)
        with accessing("read", self.name):
            self.model, self.tensors = _read(source, path, self.name)
            """The model is as it was read, but with initializers that are mere names."""
            self.opsets = opsets_of(self.model)
            self._check_opset()
            graph = self._inlined().graph
            structure.check_operands(graph.node, self.opsets)
            self.inputs = {x.name: x for x in graph.input if x.name not in self.tensors}
            texts = {y.name for y in graph.output if y.type.tensor_type.elem_type == _TEXT}
            self.outputs = [y.name for y in graph.output if y.name not in texts]
            needed = needed_for(graph.node, self.outputs)
            structure.check_order(needed, self.outputs, ChainMap(dict.fromkeys(self.sources)))
            taken_out = embedded.take_out(graph, self.sources)
            if self.model.functions:
                inside = taken_out.keys() - embedded.names_in(self.model.graph, self.sources)
                if any(taken_out[name].ndim for name in inside):  # each call may train its own
                    self.model = self._inlined()
        self.tensors, self.embedded = self.tensors | taken_out, frozenset(taken_out)
        self.nodes = list(graph.node)
        rewriting.join_quantising_pairs(self.nodes, self.tensors)
        self.copies = self._untie_equal_tensors()
        """Initializers that the file makes by an `Identity` of another, and that other."""
        self._blocked: dict[str, dict[str, str]] = {}

    @property
    def sources(self) -> list[str]:
        return [*self.inputs, *self.tensors]

    @property
    def optional_inputs(self) -> list[str]:
        """Those with an initializer as their default. Old files list every initializer."""
        inputs = self.model.graph.input if self.model.ir_version >= 4 else ()
        return [x.name for x in inputs if x.name in self.tensors]

    def usage(self) -> weights.Usage:
        return weights.Usage(self.nodes, self.tensors, self.inputs, self.outputs)

    def weights(self) -> list[str]:
        guessed, verdicts = (
            set(self.usage().weights(self.embedded)),
            weights.exporters_verdicts(self.model.graph),
        )
        if self.model.producer_name == "pytorch" and guessed.difference(self.embedded):
            guessed.difference_update(self.embedded)  # its parameters are all initializers
        floats = (name for name, x in self.tensors.items() if x.dtype in FLOATS)
        return [name for name in floats if verdicts.get(name, name in guessed)]

    def widen(self) -> None:
        """From now on, computes in float32 what the file computes in 16 bits."""
        rewriting.widen(self.nodes)
        self.is_widened = True

    def narrow_outputs(self) -> dict[str, DType]:
        codes = {y.name: y.type.tensor_type.elem_type for y in self.model.graph.output}
        return {k: element_type(code) for k, code in codes.items() if code in rewriting.NARROW}

    def append(
        self,
        nodes: Sequence[onnx.NodeProto],
        tensors: Mapping[str, NDArray],
        output: onnx.ValueInfoProto,
    ) -> None:
        """Gives the model a new end, whose output takes the place of all."""
        graph = self.model.graph
        graph.node.extend(nodes)
        del graph.output[:]
        graph.output.append(output)
        self.model.ir_version = max(self.model.ir_version, 4)  # initializers need be no inputs
        self.nodes, self.outputs = [*self.nodes, *nodes], [output.name]
        self.tensors.update(tensors)

    def input_type(self, name: str, free: Callable[[str], Dim] = Symbol.named) -> Value:
        """`free` gives the size of a dimension that the file leaves free, from its name."""
        declared = self.inputs[name].type
        if not declared.HasField("tensor_type"):
            raise UnsupportedError(f"The input '{name}' is not a tensor.")
        shape: list[Dim] = [
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else free(size.dim_param or f"{name}_{axis}")
            for axis, size in enumerate(declared.tensor_type.shape.dim)
        ]
        limits.check_tensor(
            like := Value(shape, element_type(declared.tensor_type.elem_type)), False
        )
        return like

    def check_input(self, name: str, x: Value) -> None:
        like = self.input_type(name)
        has_rank = self.inputs[name].type.tensor_type.HasField("shape")
        fits = x.ndim == like.ndim and all(
            isinstance(size, Symbol) or agree(size, x.shape[axis])
            for axis, size in enumerate(like.shape)
        )
        if (has_rank and not fits) or (
            x.dtype != like.dtype and not {x.dtype, like.dtype} <= FLOATS
        ):
            raise Error(f"The input '{name}' must be {like}, but is {x}.")

    def run(self, given: Mapping[str, Value], wanted: Sequence[str], training: bool) -> list[Value]:
        """`given` has the inputs, and any other value that is not to be the file's own."""
        nodes = needed_for([n for n in self.nodes if given.keys().isdisjoint(n.output)], wanted)
        scope: dict[str, Value] = {k: Fixed(x) for k, x in self.tensors.items()} | dict(given)
        if self.is_widened:
            scope = {name: _widened(x) for name, x in scope.items()}
        Evaluation(self.opsets, training, nodes).run(scope)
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
        others = set(self.sources) - {*self.embedded, *self.copies}
        embedded.put_back(model.graph, others, {k: new[k] for k in self.embedded if k in new})
        for name, source in self.copies.items():
            if np.array_equal(tensors[name], tensors[source]):
                del tensors[name]
            else:
                model.graph.node.remove(next(n for n in model.graph.node if name in n.output))
        return model, {k: x for k, x in tensors.items() if k not in self.embedded}

    def _check_opset(self) -> None:
        if all(map(domain_of, self.model.graph.node)) and not self.model.functions:  # any will do
            self.opsets[""] = max(self.opsets.get("", 0), OLDEST_OPSET)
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
        """A copy."""
        if not self.model.functions:
            return copy.deepcopy(self.model)
        try:  # onnx's own inliner loses the defaults of attributes
            model = ir.to_proto(InlinePass()(ir.from_proto(self.model)).model)
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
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


def _widened(x: Value) -> Value:
    if x.dtype not in FLOATS or (wide := widened(x.dtype)) == x.dtype:
        return x
    return Fixed(x.data.astype(wide)) if isinstance(x, Fixed) and not x.ndim else x.cast(wide)


def _read(
    source: Source, path: Path | None, name: str
) -> tuple[onnx.ModelProto, dict[str, NDArray]]:
    model = onnx.ModelProto()
    try:
        if isinstance(source, onnx.ModelProto):
            model.CopyFrom(source)
        else:
            model.ParseFromString(read_whole(source, limits.FILE_BYTES))
        if not (model.graph.output and model.opset_import):
            raise Error(
                f"{name} is not an ONNX model, or is cut short: it has no outputs or no opset."
            )
        if model.graph.sparse_initializer:
            raise UnsupportedError(f"{name} has sparse initializers. Store them as dense ones.")
        tensors = take_tensors(model, path, name)
        model = onnx.ModelProto.FromString(model.SerializeToString())  # frees the tensors' bytes
    except (DecodeError, RecursionError):
        raise Error(
            f"{name} is not an ONNX model, is cut short, or nests subgraphs too deeply."
        ) from None
    structure.check_growth(model)
    return model, tensors
