"""Cut-off, cyclic and absurd .onnx files get a quick, clear refusal under a memory cap."""

import os
import re
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilegrad
from tests.faults.confinement import command, complaint, confined, refusal
from tests.runtime.interchange.onnx_models import model_of, normal
from tilegrad import eager
from tilegrad.eager.nn import OnnxModule
from tilegrad_compiler.capture.onnx_files import limits

USES = {
    "eager": lambda: OnnxModule("m.onnx")(eager.ones(1, 2)),
    "differentiate": lambda: tilegrad.differentiate("m.onnx", "y", "w"),
    "train": lambda: command("train", "m.onnx", "data.npz", "--epochs", 1, "--json"),
    "estimate": lambda: command("estimate", "m.onnx", "--optimizer", "sgd"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=normal(4, 2), y=normal(4, 2))


def adding(nodes, functions="", **tensors):
    """A model that adds the sum of `b`, which the nodes make, to its result."""
    text = f"""g (float[N,2] x) => (float[N,2] y) {{
        p = Mul(x, w)  {nodes}  s = ReduceSum <keepdims = 0> (b)  y = Add(p, s) }} {functions}"""
    given = {"one": np.ones((1, 1, 1), np.float32), "yes": True, **tensors}
    return model_of(text, 19, ', "local": 1', w=(2,), **given)


def function(name, body, attributes=""):
    header = '<domain: "local", opset_import: ["": 19, "local": 1]>'
    return f"{header} {name} {attributes} (x) => (y) {{ {body} }}"


def nested_functions(depth, body):
    inner = [function(f"F{i}", body.replace("G", f"local.F{i + 1}")) for i in range(depth)]
    return adding("b = local.F0(x)", " ".join([*inner, function(f"F{depth}", "y = Neg(x)")]))


def doubling_graphs(depth):
    """Each function hands the next a graph that holds its own graph twice."""
    twice = """y = local.F%d <g = both () => (float z) {
        z = If <then_branch: graph = @g, else_branch: graph = @g> (x) }> (x)"""
    last = "y = If <then_branch: graph = @g, else_branch: graph = @g> (x)"
    bodies = [*(twice % (i + 1) for i in range(depth)), last]
    functions = " ".join(function(f"F{i}", body, "<g>") for i, body in enumerate(bodies))
    return adding("b = local.F0 <g = first () => (float z) { z = Neg(one) }> (yes)", functions)


def loops(depth, count, condition="Identity(c%d)"):
    nodes = f"v{depth + 1} = Neg(u{depth})"
    for i in range(depth, 0, -1):
        nodes = f"""v{i} = Loop <body = turn (int64 i{i}, bool c{i}, float u{i})
            => (bool d{i}, float v{i + 1}) {{ d{i} = {condition % i}  {nodes} }}>
            (n, yes, u{i - 1})"""
    return adding(f"u0 = Neg(p)  {nodes}  b = Neg(v1)", n=count)


def deep_branches(depth):
    model = adding("b = If(yes)")
    node = model.graph.node[1]
    for _ in range(depth):
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        node = graph.node.add(op_type="If", input=["yes"], output=["b"])
    return model


def with_many_entries():
    model = adding("b = Neg(p)")
    model.graph.MergeFromString(b"\x6a\x00" * 500_001)
    return model


def declaring(dims, **external):
    model = adding("b = Neg(t)")
    tensor = model.graph.initializer.add(name="t", dims=dims, data_type=TensorProto.FLOAT)
    if not external:
        tensor.raw_data = bytes(16)
    for key, value in external.items():
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key=key, value=str(value))
    Path("bytes").write_bytes(bytes(64))
    return model


def sharing_bytes():
    model = declaring([2**30], location="bytes")
    os.truncate("bytes", 2**32)  # sparse
    for i in range(1000):
        model.graph.initializer.append(model.graph.initializer[-1])
        model.graph.initializer[-1].name = f"t{i}"
    return model


def pointing_to(make):
    make("odd")
    return declaring([4], location="odd")


HUGE, TERA = [10**6] * 3, [10**4] * 3
BAD = {
    "cycle": (lambda: adding("a = Neg(b)  b = Neg(a)"), "cyclic"),
    "own input": (lambda: adding("b = Cast <to = 1> (b)"), "cyclic"),
    "defined twice": (lambda: adding("b = Neg(p)  b = Neg(b)"), "'b' is defined twice"),
    "no input": (lambda: adding("b = Identity()"), "too few or too many"),
    "empty input": (lambda: adding('b = Div(p, "")'), "too few or too many"),
    "surplus input": (lambda: adding("b = Softsign(p, p)"), "too few or too many"),
    "recursion": (
        lambda: adding("b = local.F(x)", function("F", "y = local.F(x)")),
        "calls itself",
    ),
    "mutual recursion": (
        lambda: adding(
            "b = local.F(x)", function("F", "y = local.H(x)") + function("H", "y = local.F(x)")
        ),
        "calls itself",
    ),
    "doubling functions": (lambda: nested_functions(40, "h = G(x)  y = G(h)"), "nodes"),
    "doubling graphs": (lambda: doubling_graphs(28), "nodes|bytes of attributes"),
    "deep functions": (lambda: nested_functions(2000, "y = G(x)"), "levels"),
    "deep branches": (lambda: deep_branches(200), "too deeply"),
    "many entries": (with_many_entries, "entries in its list 'value_info'"),
    "long loop": (lambda: loops(1, 10**12), "turns of a loop"),
    "nested loops": (lambda: loops(5, 100), "turns of a loop"),
    "fill": (lambda: adding("b = ConstantOfShape(n)", n=HUGE), "elements in a tensor"),
    "expand": (lambda: adding("b = Expand(one, n)", n=HUGE), "elements in a tensor"),
    "tile": (lambda: adding("b = Tile(one, n)", n=HUGE), "elements in a tensor|enough memory"),
    "negative": (lambda: adding("b = ConstantOfShape(n)", n=[-5]), "negative"),
    "rank": (lambda: adding("b = ConstantOfShape(n)", n=[1] * 1000), "dimension"),
    "long shape": (
        lambda: adding("m = Expand(k, n)  b = ConstantOfShape(m)", k=[1], n=[2 * 10**8]),
        "numbers in a setting",
    ),
    "folded": (
        lambda: adding(
            "a = Expand(k, n)  m = ReduceMax <keepdims = 1> (a)  b = Reshape(one, m)", k=[1], n=TERA
        ),
        "GB of memory",
    ),
    "range": (lambda: adding("b = Range(i, n, k)", i=0.0, n=1e10, k=1.0), "in a table"),
    "endless range": (lambda: adding("b = Range(i, n, i)", i=0.0, n=1.0), "malformed"),
    "one-hot": (lambda: adding("b = OneHot(i, n, w)", i=[0], n=10**10), "in a table"),
    "eye": (lambda: adding("a = Expand(w, n)  b = EyeLike(a)", n=[10**8, 2]), "in a table"),
    "resize": (lambda: adding('b = Resize(one, "", "", n)', n=[1, 1, 10**10]), "in a table"),
    "pad": (lambda: adding('b = Pad <mode = "edge"> (w, n)', n=[0, 10**10]), "in a table"),
    "pool": (
        lambda: adding("b = AveragePool <kernel_shape = [1], pads = [0, 9000000000]> (one)"),
        "in a table",
    ),
    "window": (lambda: adding("b = LRN <size = 100000000> (one)"), "in a window"),
    "sequence": (
        lambda: adding(
            "a = ConstantOfShape(n)  q = SplitToSequence(a)  b = SequenceAt(q, i)", n=[10**8], i=0
        ),
        "in a sequence",
    ),
    "declared size": (lambda: declaring(HUGE), "'t' of m.onnx is damaged"),
    "declared -1": (lambda: declaring([-1]), "'t' of m.onnx is damaged"),
    "external size": (lambda: declaring(HUGE, location="bytes"), "GB of memory"),
    "offset": (lambda: declaring([4], location="bytes", offset=56), "bytes has 64"),
    "far offset": (lambda: declaring([4], location="bytes", offset=10**30), "bytes has 64"),
    "negative offset": (lambda: declaring([4], location="bytes", offset=-16), "from -16"),
    "offset in words": (lambda: declaring([4], location="bytes", offset="ten"), "damaged"),
    "length": (lambda: declaring([4], location="bytes", length=10**12), "takes 16 bytes"),
    "no data": (lambda: declaring([4], location="absent"), "absent.*No such file"),
    "shared bytes": (sharing_bytes, "GB of memory"),
    "pipe": (lambda: pointing_to(os.mkfifo), "damaged"),
    "cycle of links": (lambda: pointing_to(lambda name: os.symlink(name, name)), "(?i)loop|links"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_model_is_refused_by_every_reader(name):
    make, cause = BAD[name]
    Path("m.onnx").write_bytes(make().SerializeToString())
    messages = confined(lambda: {use: complaint(function) for use, function in USES.items()})
    assert isinstance(messages, dict), f"ended by {messages!r}"
    assert not {use: message for use, message in messages.items() if not re.search(cause, message)}


def test_the_same_forms_work_at_a_sane_size():
    models = [
        nested_functions(3, "h = G(x)  y = G(h)"),
        loops(2, 3),
        declaring([4], location="bytes"),
    ]
    for model in models:
        Path("m.onnx").write_bytes(model.SerializeToString())
        assert [complaint(use) for use in USES.values()] == [""] * len(USES)


def test_a_loop_that_could_break_is_refused_only_if_it_does_not(monkeypatch):
    monkeypatch.setattr(limits, "TURNS", 20)
    model = loops(1, 2**63 - 1, "Less(i%d, last)")
    model.graph.initializer.append(helper.make_tensor("last", TensorProto.INT64, [], [19]))
    assert OnnxModule(model)(eager.ones(1, 2)).isfinite().all()
    model.graph.initializer[-1].int64_data[0] = 20
    assert "21 turns" in complaint(lambda: OnnxModule(model)(eager.ones(1, 2)))


def test_a_tensor_beyond_memory_can_be_estimated_but_not_computed():
    nodes = "a = Expand(w, n)  t = ReduceMax <keepdims = 0> (p)  m = Mul(a, t)  b = CumSum(m, i)"
    onnx.save(adding(nodes, n=[10**5, 10**5, 2], i=0), "m.onnx")
    assert confined(USES["estimate"]) == 1
    assert "GB of memory" in refusal(USES["eager"])
    assert re.search("(?i)memory|allocate", refusal(USES["train"]))


def test_absurd_inputs_and_outputs():
    for text, cause in [
        ("(float[99999,99999,99] x) => (float y) { y = ReduceSum(x) }", "input 'x' would take"),
        ("(float[9999999999,9999999999] x) => (float y) { y = Neg(x) }", "elements in a tensor"),
        ("(float[1] x) => (float y) { y = Expand(x, n) }", "outputs would take"),
    ]:
        onnx.save(model_of(f"g {text}", n=TERA), "m.onnx")
        assert cause in refusal(partial(command, "estimate", "m.onnx"))


def test_a_file_that_is_cut_off_anywhere_or_endless_is_refused():
    whole = adding("b = Neg(p)").SerializeToString()
    for length in range(len(whole) - len(b"local") - 7):  # the last field is an unused opset
        Path("m.onnx").write_bytes(whole[:length])
        assert "cut short" in complaint(partial(OnnxModule, "m.onnx"))
    os.truncate("m.onnx", 2**36)  # sparse
    assert "larger than" in refusal(partial(command, "ops", "m.onnx"))
