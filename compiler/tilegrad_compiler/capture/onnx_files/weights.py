"""Tells weights from arithmetic constants by their use, and finds the layers that own them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx
from onnx.defs import OpSchema

from tilegrad_compiler.capture.onnx_files.nodes import (
    LAYOUT,
    Nodes,
    all_nodes,
    elements_read,
    layer_of,
    schema_of,
    subgraphs,
)
from tilegrad_compiler.core.dtypes import FLOATS, NDArray, float_limits

_ARITHMETIC = frozenset({"Add", "Sum", "Mean", "Sub", "Mul", "Div"})
_BOUNDS = frozenset({"Pow", "Mod", "Max", "Min", "Equal", "Less", "Greater"})
_FILLERS = frozenset({"Concat", "Where", "If", "Loop", "Scan", "ScatterND", "ScatterElements"})
_PRODUCTS = frozenset({"MatMul", "FusedMatMul", "Gemm", "Einsum", "Conv", "ConvTranspose"})
_WITH_BIAS = _PRODUCTS - {"Einsum"} | {"Attention", "LayerNormalization", "BatchNormalization"}
STARTS = frozenset({"initial_h", "initial_c", "grid", "theta", "window"})
"""Inputs that can be learned, though their schemas call them non-differentiable."""
_FIRST_SETTING = {"Range": 0, "Upsample": 1, "QuantizeDequantize": 1, "RotaryEmbedding": 1}
_SETTINGS = {
    "GroupQueryAttention": (7, 8),
    "MatMulNBits": (2, 3),
    "QuantizeLinear": (1,),
    "DequantizeLinear": (1,),
}
_NAMED_AS_WEIGHT = re.compile(r"(^|[._/])(weight|bias|gamma|beta|(cls|class|mask)_token)(:0)?$")
_ATTENTION = re.compile(r".*att(entio)?n\.")
_NAMED_AS_STATISTIC = re.compile(r"(^|[._/])(mean|std|var|variance)(:0)?$")


class Use(NamedTuple):
    """Where a tensor, or what is computed from tensors alone, meets the data."""

    node: onnx.NodeProto | None
    """None for an output of the graph."""
    position: int = 0
    is_scaled: bool = False
    """Whether it has gone through arithmetic on its way."""


def formal_name(node: onnx.NodeProto, position: int) -> str:
    formal = _formal(node, position)
    return formal.name if formal else ""


def _formal(node: onnx.NodeProto, position: int) -> OpSchema.FormalParameter | None:
    schema = schema_of(node, {"": onnx.defs.onnx_opset_version()})  # old ones say less
    return schema.inputs[position] if schema and position < len(schema.inputs) else None


def _is_setting(node: onnx.NodeProto, position: int) -> bool:
    """Whether an input steers its operator, as the bounds of `Clip` do."""
    kind = node.op_type
    if position >= _FIRST_SETTING.get(kind, position + 1) or position in _SETTINGS.get(kind, ()):
        return True
    if (formal := _formal(node, position)) is None or formal.name in STARTS:
        return False
    fixed = OpSchema.DifferentiationCategory.NonDifferentiable
    return formal.differentiation_category == fixed or formal.name.endswith("_scale")


def statistics(nodes: Nodes) -> set[str]:
    found = {
        name for n in all_nodes(nodes) if n.op_type == "BatchNormalization" for name in n.input[3:]
    }
    for node in reversed(nodes):
        if node.op_type in ("Identity", "Cast") and node.output[0] in found:
            found.add(node.input[0])
    return found


def _inner_first(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        for graph in subgraphs(node):
            yield from _inner_first(graph.node)
        yield node


class Usage:
    def __init__(
        self,
        nodes: Nodes,
        tensors: Mapping[str, NDArray],
        inputs: Iterable[str],
        outputs: Iterable[str],
    ) -> None:
        self._nodes, self._tensors = list(_inner_first(nodes)), tensors
        self._inputs, self._statistics = set(inputs), statistics(nodes)
        self._makers = {name: node for node in self._nodes for name in node.output}
        self.varying = self._inputs | {
            x.name for node in self._nodes for graph in subgraphs(node) for x in graph.input
        }
        for node in self._nodes:
            if not self.varying.isdisjoint(elements_read(node)):
                self.varying.update(filter(None, node.output))
        self._readers: dict[str, list[onnx.NodeProto]] = {}
        self.uses: dict[str, list[Use]] = {name: [Use(None)] for name in outputs}
        for node in reversed(self._nodes):
            self._note(node)

    def operands(self) -> list[str]:
        """The float tensors that are no statistics, settings, scalars or endless masks."""
        used = (k for k in self._tensors if self.uses.get(k) and k not in self._statistics)
        return [name for name in used if _is_finite_array(self._tensors[name])]

    def weights(self, doubtful: Collection[str] = ()) -> list[str]:
        """The `doubtful` are stored as constants are, and so need a layer that uses them."""

        def is_weight(name: str) -> bool:
            uses = self.uses[name]
            if name in doubtful:
                is_list = self._tensors[name].ndim == 1
                plain = ("Loop", "Scan", *(("Gather", "Slice") if is_list else ()))
                uses = [use for use in uses if use.node and use.node.op_type not in plain]
            return any(self._learns(name, use) for use in uses)

        operands = self.operands()
        has_layers = any(kind in node.op_type for node in self._nodes for kind in _PRODUCTS)
        if (found := list(filter(is_weight, operands))) or has_layers:
            return found
        return [name for name in operands if name not in doubtful]  # as those of `a * x + b`

    def aliases(self, name: str) -> set[str]:
        """What a weight would be called after each layer that uses it."""
        found = {name}
        for node, position, _ in self.uses.get(name, ()):
            if node is None:
                continue
            is_bias = node.op_type == "Add" or (position == 2 and node.op_type in _WITH_BIAS)
            role = "bias" if is_bias else "weight"
            if node.name:
                found |= {node.name, f"{layer_of(node)}.{role}"}
            notes = {entry.key: entry.value for entry in node.metadata_props}
            scopes = re.findall("'(.*?)'", notes.get("pkg.torch.onnx.name_scopes", ""))
            found.update(f"{scope}.{role}" for scope in scopes[-2:-1] if scope)
            if node.op_type == "Attention":  # fused and renamed, unlike the projection after it
                after = (k for n in self._readers.get(node.output[0], ()) for k in n.input[1:2])
                names = (
                    x for k in after if k in self._tensors and k != name for x in self.aliases(k)
                )
                blocks = filter(None, map(_ATTENTION.match, names))
                found.update(f"{block[0]}qkv.{role}" for block in blocks)
            if node.op_type in _PRODUCTS and role == "weight":  # its bias may have kept its name
                sums = (n for n in self._readers.get(node.output[0], ()) if n.op_type == "Add")
                beside = (x for n in (node, *sums) for x in n.input if x.endswith(".bias"))
                found.update(x.removesuffix("bias") + role for x in beside)
        return found

    def _note(self, node: onnx.NodeProto) -> None:
        later = [use for name in node.output for use in self.uses.get(name, ())]
        if not later or (node.op_type in ("Sin", "Cos") and self._is_of_positions(node.input[0])):
            return
        for y in (y for graph in subgraphs(node) for y in graph.output):
            self.uses.setdefault(y.name, []).extend(later if node.op_type == "If" else [Use(node)])
        is_ahead_of_data = self.varying.isdisjoint(node.output) and not subgraphs(node)
        if is_ahead_of_data and node.op_type in ("Sqrt", "Reciprocal"):  # as of a variance
            later = [use for use in later if use.node is None]
        if node.op_type in _ARITHMETIC | _BOUNDS:
            later = [use._replace(is_scaled=True) for use in later]
        later = list({(id(use.node), *use[1:]): use for use in later}.values())
        read = set(elements_read(node))
        for i, name in enumerate(node.input):
            if name in read and not _is_setting(node, i):
                self._readers.setdefault(name, []).append(node)
                self.uses.setdefault(name, []).extend(later if is_ahead_of_data else [Use(node, i)])

    def _is_of_positions(self, name: str) -> bool:
        """Whether angles are whole numbers times frequencies, as those of rotary embeddings."""
        maker = self._makers.get(name)
        for _ in range(16):
            if maker is None or maker.op_type not in LAYOUT | {"Concat"}:
                break
            maker = self._makers.get(maker.input[0])
        if maker is None or maker.op_type not in ("Mul", "MatMul", "Einsum"):
            return False
        sources = [self._origin(x) for x in maker.input]
        kinds = [self._makers[x].op_type if x in self._makers else x.lower() for x in sources]
        return any(kind in ("Range", "CumSum") or "position" in kind for kind in kinds)

    def _origin(self, name: str) -> str:
        """The value of which this one is a rearrangement."""
        seen = set()
        while name not in seen and (node := self._makers.get(name)) and node.op_type in LAYOUT:
            seen.add(name)
            name = node.input[0]
        return name

    def _learns(self, name: str, use: Use) -> bool:
        x, (node, position, is_scaled) = self._tensors[name], use
        if node is None:
            return True
        if _is_sinusoid(x):
            return False
        if _NAMED_AS_WEIGHT.search(name):
            return True
        if node.op_type in _BOUNDS or (is_scaled and x.size == 1):
            return False
        if node.op_type in _ARITHMETIC:
            return not _NAMED_AS_STATISTIC.search(name) and self._learns_in_sum(x, node, position)
        if (formal := formal_name(node, position)) == "window":  # the usual ones are symmetric
            return not any(np.allclose(part, part[::-1]) for part in (x, x[1:]))
        return not (_is_uniform(x) and (node.op_type in _FILLERS or formal in STARTS))

    def _learns_in_sum(self, x: NDArray, node: onnx.NodeProto, position: int) -> bool:
        other = next((k for k in node.input if k in self.varying), node.input[position])
        maker, kind = self._makers.get(self._origin(other)), node.op_type
        if _is_mask(x, kind):
            return False
        kind = "Add" if kind == "Sub" and not position else kind  # as Keras shifts a norm
        if kind == "Add" and maker and maker.op_type in _PRODUCTS:
            matrices = [self._tensors.get(self._origin(k)) for k in maker.input[:2]]
            if widths := [_widths(w, maker) for w in matrices if w is not None]:
                return x.size > 1 or 1 in widths[-1]  # a bias
        is_vector = max(x.shape) == x.size
        if x.size == 1 or (kind in ("Sub", "Div") and is_vector):
            return False
        if _is_uniform(x) and (kind in ("Sub", "Div") or x.flat[0] != (kind == "Mul")):
            return False
        return not (is_vector and self._prepares_input(x, node, other))

    def _prepares_input(self, x: NDArray, node: onnx.NodeProto, other: str) -> bool:
        """Whether it scales or shifts an input for a layer, as an image's deviation does."""
        steps, last = [node], node
        while (other := self._origin(other)) not in self._inputs:
            maker = self._makers.get(other)
            data = [k for k in maker.input if k in self.varying] if maker else []
            if not maker or maker.op_type not in _ARITHMETIC or len(data) != 1 or len(steps) > 8:
                return False
            steps, other = [*steps, maker], data[0]
        for _ in range(16):
            readers = self._readers.get(last.output[0], [])
            if not readers or (last := readers[0]).op_type not in _ARITHMETIC | LAYOUT:
                break
            if last.op_type in _ARITHMETIC:
                if self.varying.issuperset(last.input):
                    break
                steps.append(last)
        is_colour = last.op_type in ("Conv", "FusedConv", "Pad", "Resize") and x.size <= 4
        return bool(readers) and (is_colour or len(steps) > 1)


def _widths(matrix: NDArray, product: onnx.NodeProto) -> tuple[int, ...]:
    """One of these is the count of the product's features."""
    return (1,) if matrix.ndim < 2 else matrix.shape[: 1 if product.op_type == "Conv" else 2]


def _is_finite_array(x: NDArray) -> bool:
    if x.dtype not in FLOATS or not (x.ndim and x.size):
        return False
    limit = min(float(float_limits(x.dtype).max), 1e9)  # what a mask adds to a score
    return not (x.max() >= limit or x.min() <= -limit)


def _is_uniform(x: NDArray) -> bool:
    return bool(x.min() == x.max())


def _is_mask(x: NDArray, kind: str) -> bool:
    marked = x[x != 0]
    is_two_valued = 0 < marked.size < x.size and _is_uniform(marked)
    return is_two_valued and bool(marked[0] == 1 if kind == "Mul" else marked[0] <= -1e3)


def _is_sinusoid(x: NDArray) -> bool:
    """A table of positions, whose first column turns by one radian in each row."""
    if (table := x.squeeze()).ndim != 2 or len(table) < 4:
        return False
    column = table[:16, 0].astype(np.float32)
    angles = np.arange(len(column))
    return any(np.allclose(column, wave(angles), atol=1e-2) for wave in (np.sin, np.cos))


def exporters_verdicts(graph: onnx.GraphProto) -> dict[str, bool]:
    """Whether a tensor is a weight, where PyTorch's exporter has left a note that tells."""
    verdicts = {}
    for value in graph.value_info:
        notes = {entry.key: entry.value for entry in value.metadata_props}
        sources = notes.get("pkg.onnxscript.optimizer.folded_from", "")
        if kind := notes.get("pkg.torch.export.graph_signature.InputSpec.kind"):
            verdicts[value.name] = kind == "PARAMETER"
        elif "'arange" in sources and "weight'" not in sources:  # a table, such as of rotations
            verdicts[value.name] = False
    return verdicts
