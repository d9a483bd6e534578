"""Applies a file's nodes to values, under whichever interpreter is current."""

from __future__ import annotations

import inspect
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from tilegrad_compiler.capture.onnx_files.foreign import run_on_onnxruntime
from tilegrad_compiler.capture.onnx_files.meanings.table import (
    MEANINGS,
    TYPES,
    Fixed,
    NoRule,
    covers,
)
from tilegrad_compiler.capture.onnx_files.nodes import (
    Opsets,
    can_break,
    defaults_of,
    describe,
    domain_of,
    kind_of,
    layer_of,
    opsets_of,
    schema_of,
)
from tilegrad_compiler.capture.onnx_files.sizes import SizeFollower
from tilegrad_compiler.core.values import Value, current_interpreter, interpreting
from tilegrad_compiler.errors import Error

Scope = MutableMapping[str, Any]

_signature = cache(inspect.signature)


def has_rule(node: onnx.NodeProto, opsets: Opsets) -> bool:
    if kind_of(node) in MEANINGS:
        return not _unknown_attribute(node, opsets)
    schema = schema_of(node, opsets)
    return bool(schema and _function_versions(schema))


def _unknown_attribute(node: onnx.NodeProto, opsets: Opsets) -> str:
    """One that the node's meaning does not take, and that is not at its default."""
    parameters = _signature(MEANINGS[kind_of(node)]).parameters
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return ""
    defaults, value = defaults_of(schema_of(node, opsets)), helper.get_attribute_value
    others = (a for a in node.attribute if a.name not in parameters)
    return next(
        (a.name for a in others if a.name not in defaults or value(a) != value(defaults[a.name])),
        "",
    )


def _function_versions(schema: Any) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


@dataclass(frozen=True)
class Evaluation:
    opsets: Opsets
    training: bool = False
    nodes: Sequence[onnx.NodeProto] = ()
    arguments: Mapping[str, onnx.AttributeProto] | None = None
    """Inside a function, the attributes of the node that calls it."""

    def run(self, scope: Scope) -> None:
        """Adds the nodes' outputs to `scope`."""
        origin = current_interpreter().origin
        with interpreting(follower := SizeFollower()):
            for node in self.nodes:
                module = ".".join(filter(None, (origin.module, layer_of(node))))
                try:
                    with follower.attributing(
                        origin._replace(module=module, source=describe(node))
                    ):
                        self._apply(node, scope)
                except Error as error:
                    error.location = error.location or describe(node)
                    raise
                except MemoryError:
                    raise Error(
                        "There is not enough memory for this node.", describe(node)
                    ) from None
                except Exception as error:  # a meaning may have been given anything
                    raise Error(f"The node is malformed: {error}", describe(node)) from error

    def _apply(self, node: onnx.NodeProto, scope: Scope) -> None:
        if missing := [name for name in node.input if name and name not in scope]:
            raise Error(f"Nothing before this node defines its input '{missing[0]}'.")
        inputs = [scope[name] if name else None for name in node.input]
        node = self._with_arguments(node)
        try:
            results = self._by_rule(node, inputs, scope)
        except NoRule as reason:
            results = run_on_onnxruntime(node, inputs, self.opsets, describe(node), reason.message)
        results = [results] if isinstance(results, Value) else results
        scope.update((name, results[i]) for i, name in enumerate(node.output) if name)

    def _by_rule(self, node: onnx.NodeProto, inputs: list[Any], scope: Scope) -> Any:
        body = MEANINGS.get(kind_of(node))
        unknown = body and _unknown_attribute(node, self.opsets)
        covers(has_rule(node, self.opsets), f"the attribute {unknown}" if body else "this operator")
        for x in inputs:
            if isinstance(x, Value) and node.op_type not in ("Cast", "DequantizeLinear"):
                covers(x.dtype in TYPES, f"the type {x.dtype}")
        schema = schema_of(node, self.opsets)
        if body is None:
            assert schema
            return self._by_function(node, schema, inputs)
        while inputs and inputs[-1] is None and node.op_type != "Loop":
            inputs = inputs[:-1]
        return body(*inputs, **self._settings(body, node, schema, scope))

    def _settings(
        self, body: Callable[..., Any], node: onnx.NodeProto, schema: OpSchema | None, scope: Scope
    ) -> dict[str, Any]:
        parameters = _signature(body).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        defaults = {name: self._decoded(a, scope) for name, a in defaults_of(schema).items()}
        given = {a.name: self._decoded(a, scope) for a in node.attribute}
        outputs = max((i + 1 for i, name in enumerate(node.output) if name), default=1)
        context = {"opset": self.opsets[""], "training": self.training, "outputs": outputs}
        settings: dict[str, Any] = {k: value for k, value in context.items() if k in parameters}
        if "readers" in parameters:
            settings["readers"] = self._readers(node.output[0])
        if "can_break" in parameters:
            settings["can_break"] = can_break(helper.get_node_attr_value(node, "body"))
        return settings | {
            k: x for k, x in (defaults | given).items() if takes_all or k in parameters
        }

    def _readers(self, name: str) -> set[str]:
        nodes = [node for node in self.nodes if name in node.input]
        casts = [node.output[0] for node in nodes if node.op_type in ("Cast", "Identity")]
        return {node.op_type for node in nodes}.union(*map(self._readers, casts))

    def _decoded(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return partial(self._call_subgraph, value, scope)
        if isinstance(value, onnx.TensorProto):
            return numpy_helper.to_array(value)
        if isinstance(value, list):
            return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
        return value.decode() if isinstance(value, bytes) else value

    def _call_subgraph(self, graph: onnx.GraphProto, outer: Scope, *inputs: Any) -> list[Any]:
        own: Scope = {x.name: Fixed(numpy_helper.to_array(x)) for x in graph.initializer}
        own.update(zip((x.name for x in graph.input), inputs, strict=False))
        scope, inside = ChainMap(own, outer), replace(self, nodes=graph.node)
        for node in graph.node:
            inside._apply(node, scope)
        return [scope[y.name] for y in graph.output]

    def _by_function(self, node: onnx.NodeProto, schema: Any, inputs: Sequence[Any]) -> list[Any]:
        """ONNX's own definition of an operator in terms of others."""
        covers(not any(isinstance(x, list) for x in inputs), "sequences here")
        versions, wanted = _function_versions(schema), self.opsets[domain_of(node)]
        version = max((v for v in versions if v <= wanted), default=min(versions))
        if version in schema.function_opset_versions:
            text = schema.get_function_with_opset_version(version)
        else:
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), [_type_of(x).SerializeToString() for x in inputs]
            )
        function = onnx.FunctionProto.FromString(text)
        covers(function.node, "this form of the operator")
        arguments = defaults_of(schema) | {a.name: a for a in node.attribute}
        inside = Evaluation(
            {**self.opsets, **opsets_of(function)}, self.training, function.node, arguments
        )
        scope = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        for step in function.node:
            inside._apply(step, scope)
        return [scope.get(name) for name in function.output]

    def _with_arguments(self, node: onnx.NodeProto) -> onnx.NodeProto:
        if self.arguments is None or not any(a.ref_attr_name for a in node.attribute):
            return node
        bound = helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
        for attribute in node.attribute:
            reference = attribute.ref_attr_name
            if source := self.arguments.get(reference) if reference else attribute:
                bound.attribute.append(source)
                bound.attribute[-1].name = attribute.name
        return bound


def _type_of(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), shape)
