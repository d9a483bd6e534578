"""Lets a product take in a thin one that is added to it, as a low-rank adapter's is.

Storing the thin one's result, and adding it, would take several times as long as computing it.
"""

from __future__ import annotations

from functools import reduce
from operator import add

import onnx_ir as ir

from tilegrad.backends.cpu.native import NATIVE, SMALL, kernel
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import Step, Value, current_interpreter
from tilegrad_compiler.graph.nodes import is_read_once, producer, step_of, value_of
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_THIN = 64  # at most, in depth
_PRODUCT = NATIVE["Gemm"].kernel
_WITH_TERM = kernel("ProductAndTerm", _PRODUCT.infer)


def add_thin_products(graph: ir.Graph) -> None:
    if any(node.op_type == _PRODUCT.name and _is_thin(step_of(node)) for node in graph):
        rewrite(graph, _paired, _ends_a_sum)
        remove_dead_code(graph)


def _ends_a_sum(node: ir.Node) -> bool:
    y = node.outputs[0]
    goes_on = is_read_once(value_of(y)) and y.consumers()[0].op_type == "Add"
    return node.op_type == "Add" and not (goes_on and y.consumers()[0].outputs[0].shape == y.shape)


def _paired(step: Step) -> Replacement:
    (y,), terms = step.outputs, _terms(step)
    products = {
        i: found for i, x in enumerate(terms) if x.shape == y.shape and (found := _product(x))
    }
    thin = {i: found for i, found in products.items() if _is_thin(found[0])}
    deep = [(i, x) for i, (x, factor) in products.items() if i not in thin and factor is None]
    taken = set[int]()
    for i, main in deep:
        if (j := next((j for j in thin if _suits(thin[j][0], main)), None)) is not None:
            terms[i] = _with_term(main, *thin.pop(j)).reshape(*y.shape)
            taken.add(j)
    return reduce(add, (x for i, x in enumerate(terms) if i not in taken)) if taken else None


def _terms(addition: Step) -> list[Value]:
    """With those of the additions that only it reads."""
    found = []
    for x in filter(None, addition.inputs):
        inner = producer(x, "Add") if is_read_once(x) else None
        found += _terms(inner) if inner and x.shape == addition.outputs[0].shape else [x]
    return found


def _product(x: Value, factor: Value | None = None) -> tuple[Step, Value | None] | None:
    """The product that nothing else needs, and the one number that it is scaled by."""
    if not (is_read_once(x) and (step := producer(x))):
        return None
    inputs = list(filter(None, step.inputs))
    if step.operator.name == "Reshape":
        return _product(inputs[0], factor)
    if step.operator.name == "Mul" and factor is None and not inputs[1].ndim:
        return _product(*inputs)
    return (step, factor) if step.operator is _PRODUCT and _is_plain(step) else None


def _is_plain(product: Step) -> bool:
    """In bfloat16 each product is rounded before they are added."""
    (y,), given = product.outputs, product.attributes
    is_flat = all(x and x.ndim == 2 for x in product.inputs[:2])
    return is_flat and typical(y.size) > SMALL and not (given["transA"] or given["rounds"])


def _is_thin(product: Step) -> bool:
    a, _, *bias = filter(None, product.inputs)
    return _is_plain(product) and not bias and typical(a.shape[1]) <= _THIN


def _suits(thin: Step, main: Step) -> bool:
    return (thin.attributes, thin.outputs[0].shape) == (main.attributes, main.outputs[0].shape)


def _with_term(main: Step, thin: Step, factor: Value | None) -> Value:
    a, b = filter(None, thin.inputs)
    inputs = [*main.inputs, a * factor if factor else a, b]
    return current_interpreter().apply(_WITH_TERM, inputs, main.attributes)[0]
