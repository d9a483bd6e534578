"""Float tensors that a file keeps outside its initializers: in nodes, branches and attributes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilegrad_compiler.capture.onnx_files import linear_models
from tilegrad_compiler.capture.onnx_files.nodes import describe, kind_of, subgraphs
from tilegrad_compiler.core.dtypes import FLOATS, NDArray
from tilegrad_compiler.errors import Error

_FLOAT_CODES = frozenset(map(helper.np_dtype_to_tensor_dtype, FLOATS))


class _Place(NamedTuple):
    name: str
    graph: onnx.GraphProto
    holder: Any
    """A node or an initializer of `graph`."""
    read: Callable[[], NDArray]
    write: Callable[[NDArray], None]


def take_out(graph: onnx.GraphProto, taken: Collection[str]) -> dict[str, NDArray]:
    """Leaves the graph reading them by name, as it reads the initializers in `taken`."""
    tensors, linear = {}, dict[int, list[str]]()
    places = list(_places(graph, taken))
    for name, owner, holder, read, _ in places:
        is_node = isinstance(holder, onnx.NodeProto)
        try:
            tensors[name] = np.array(read())
        except (KeyError, TypeError, ValueError) as error:
            where = describe(holder) if is_node else ""
            raise Error(f"The tensor '{name}' is damaged: {str(error)[:200]}", where) from None
        if is_node and holder.op_type != "Constant":
            linear.setdefault(id(holder), []).append(name)
        elif (old := holder.output[0] if is_node else holder.name) != name:
            _rename(owner, old, name)
    gone = {id(place.holder) for place in places}
    for owner in reversed({id(place.graph): place.graph for place in places}.values()):
        for i in reversed(range(len(owner.initializer))):
            if id(owner.initializer[i]) in gone:
                del owner.initializer[i]
        for i in reversed(range(len(owner.node))):
            if id(node := owner.node[i]) in gone:
                is_linear = id(node) in linear
                instead = linear_models.written_out(node, *linear[id(node)]) if is_linear else []
                del owner.node[i]
                for new in reversed(instead):
                    owner.node.insert(i, new)
    return tensors


def names_in(graph: onnx.GraphProto, taken: Collection[str]) -> set[str]:
    return {place.name for place in _places(graph, taken)}


def put_back(graph: onnx.GraphProto, taken: Collection[str], new: dict[str, NDArray]) -> None:
    """Into a graph as `take_out` found it."""
    places = {place.name: place for place in _places(graph, taken)}
    for name, x in new.items():
        if name not in places:
            raise Error(f"'{name}' is a constant of a function. Inline the functions to train it.")
        places[name].write(x)


def _places(top: onnx.GraphProto, taken: Collection[str]) -> Iterator[_Place]:
    """Two branches may use one name, so that of a branch gets a suffix where it is not unique."""
    inner = list(_bodies(top))
    defined: dict[str, int] = dict.fromkeys(taken, 1)
    for graph in (top, *inner):
        sources = {x.name for x in (*graph.input, *graph.initializer)} if graph is not top else ()
        for name in (*sources, *(y for node in graph.node for y in node.output)):
            defined[name] = defined.get(name, 0) + 1

    def unique(name: str, own: int) -> str:
        while defined.get(name, 0) > own:
            name, own = name + "_", 0
        defined[name] = max(defined.get(name, 0), 1)
        return name

    for graph in (top, *inner):
        for x in graph.initializer if graph is not top else ():
            if x.data_type in _FLOAT_CODES and all(x.name != y.name for y in graph.input):
                yield _Place(unique(x.name, 1), graph, x, *_accessors(x))
        for node in graph.node:
            if kind_of(node) == "Constant" and len(node.attribute) == len(node.output) == 1:
                name, (a,) = node.output[0], node.attribute
                if a.name == "value_floats":
                    access = partial(np.array, a.floats, np.float32), partial(_set_floats, a)
                elif a.name == "value" and a.t.data_type in _FLOAT_CODES:
                    access = _accessors(a.t)
                else:
                    continue
                yield _Place(name if graph is top else unique(name, 1), graph, node, *access)
            elif linear_models.is_covered(node):
                for key in linear_models.stored_in(node):
                    yield _Place(
                        unique(f"{node.name or node.op_type}.{key}", 0),
                        graph,
                        node,
                        partial(linear_models.read, node, key),
                        partial(linear_models.write, node, key),
                    )


def _bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Those of branches and loops. Others may not see the names around them."""
    for node in graph.node:
        for body in subgraphs(node) if kind_of(node) in ("If", "Loop", "Scan") else ():
            yield body
            yield from _bodies(body)


def _accessors(tensor: onnx.TensorProto) -> tuple[Any, Any]:
    def write(x: NDArray) -> None:
        tensor.CopyFrom(numpy_helper.from_array(x, tensor.name))

    return partial(numpy_helper.to_array, tensor), write


def _set_floats(attribute: onnx.AttributeProto, x: NDArray) -> None:
    attribute.floats[:] = x.tolist()


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for y in graph.output:
        y.name = new if y.name == old else y.name
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for inner in subgraphs(node):
            if all(x.name != old for x in (*inner.input, *inner.initializer)):
                _rename(inner, old, new)
