"""Each pass on a small graph in ONNX text."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from graph_checks import verify_graph
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import to_model
from tilegrad_compiler.passes import cleanup
from tilegrad_compiler.passes.legalization import legalize
from tilegrad_compiler.passes.simplification import simplify


def parse(body, declarations="", domain=""):
    header = f'<ir_version: 10, opset_import: ["": 20{domain}]>'
    text = f"{header} g (float[2,3] x) => (float[2,3] y) <{declarations}> {{ {body} }}"
    return ir.from_onnx_text(text).graph


def run(graph):
    session = onnxruntime.InferenceSession(to_model(graph).SerializeToString())
    return session.run(None, {"x": np.arange(6, dtype=np.float32).reshape(2, 3) / 4})[0]


def after(graph, *passes):
    """The operators that are left. Stock onnxruntime must compute the same as before."""
    expected = run(graph)
    for each in (*passes, cleanup.remove_dead_code, cleanup.name_outputs_directly):
        each(graph)
        verify_graph(graph)
    np.testing.assert_allclose(run(graph), expected, rtol=1e-6)
    assert graph.outputs[0].name == "y"
    return [node.op_type for node in graph]


def test_constants_are_folded():
    graph = parse(
        "b = Sqrt(a) c = Add(b, a) d = Mul(x, c) y = Identity(d)",
        "float a = {4}, float b, float c, float[2,3] d",
    )
    assert after(graph, cleanup.fold_constants) == ["Mul"]
    assert [c.const_value.numpy() for c in graph.initializers.values()] == [6]


def test_a_large_fill_is_not_folded():
    graph = parse(
        "b = Expand(a, size) c = ReduceSum<keepdims=0>(b, axes) d = Add(x, c) y = Identity(d)",
        "float a = {1}, int64[1] size = {100000}, int64[1] axes = {0}, "
        "float[100000] b, float c, float[2,3] d",
    )
    assert after(graph, cleanup.fold_constants) == ["Expand", "ReduceSum", "Add"]


def test_only_equal_subexpressions_are_merged():
    graph = parse(
        "a = Softmax<axis=0>(x) b = Softmax<axis=0>(x) c = Softmax<axis=1>(x) "
        "d = Add(a, b) e = Add(d, c) y = Identity(e)",
        ", ".join(f"float[2,3] {name}" for name in "abcde"),
    )
    assert after(graph, cleanup.merge_common_subexpressions) == ["Softmax", "Softmax", "Add", "Add"]


def test_dead_code_goes_with_its_constants():
    graph = parse(
        "a = Add(x, k) b = Exp(a) c = Neg(x) y = Identity(c)",
        "float k = {1}, float[2,3] a, float[2,3] b, float[2,3] c",
    )
    assert after(graph) == ["Neg"]
    assert not graph.initializers


def test_steps_that_do_nothing_are_dropped():
    graph = parse(
        "a = Transpose<perm=[1,0]>(x) b = Transpose<perm=[1,0]>(a) c = Mul(b, one) "
        "d = Cast<to=1>(c) e = Reshape(d, flat) f = Reshape(e, back) g = Exp(f) y = Identity(g)",
        "float one = {1}, int64[1] flat = {6}, int64[2] back = {2, 3}, float[3,2] a, float[6] e, "
        + ", ".join(f"float[2,3] {name}" for name in "bcdfg"),
    )
    assert after(graph, simplify) == ["Exp"]


def test_rounding_through_a_narrow_type_is_kept():
    graph = parse(
        "a = Cast<to=7>(x) b = Cast<to=1>(a) y = Identity(b)", "int64[2,3] a, float[2,3] b"
    )
    assert after(graph, simplify) == ["Cast", "Cast"]


def test_transposes_fold_into_products():
    graph = parse(
        "t = Transpose<perm=[1,0]>(x) a = MatMul(t, x) b = MatMul(x, a) y = Identity(b)",
        "float[3,2] t, float[3,3] a, float[2,3] b",
    )
    assert after(graph, simplify) == ["Gemm", "MatMul"]


def test_what_has_no_kernel_is_expanded_or_named():
    def text():
        return parse("a = Sigmoid(x) y = Identity(a)", "float[2,3] a")

    def lacking(*names):
        return lambda graph: legalize(graph, lambda step: step.operator.name not in names)

    assert after(text(), lacking("Sigmoid")) == ["Neg", "Exp", "Add", "Div"]
    with pytest.raises(Error, match=r"(?s)Neg on float32.*Exp on float32"):
        lacking("Sigmoid", "Exp", "Neg")(text())


def test_the_verifier_catches_a_wrong_shape():
    with pytest.raises(Error, match="Exp declares"):
        verify_graph(parse("a = Exp(x) y = Identity(a)", "float[3,2] a"))
