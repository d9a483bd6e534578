"""Bad data never trains, not even on a runtime that lets a bad index pass."""

import copy
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import helper
from safetensors.numpy import load_file
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, batched
from tests.runtime.interchange.onnx_models import assert_same, check_standard, run
from tests.runtime.interchange.test_providers import standard
from tests.runtime.interchange.trainers import batch, trainer


def make_lenient(graph):
    """Wraps every index into range, so that no node fails, as none does on CUDA."""
    nodes = []
    for node in copy.deepcopy(list(graph.node)):
        for body in (a.g for a in node.attribute if a.HasField("g")):
            make_lenient(body)
        if node.op_type in ("Gather", "GatherElements", "ScatterElements"):
            axis = helper.get_node_attr_value(node, "axis")
            size, scalar, wrapped = (f"{node.output[0]}.{i}" for i in range(3))
            nodes += [
                helper.make_node("Shape", node.input[:1], [size], start=axis, end=axis + 1),
                helper.make_node("Squeeze", [size], [scalar]),
                helper.make_node("Mod", [node.input[1], scalar], [wrapped]),
            ]
            node.input[1] = wrapped
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def forward(m, tokens, labels, places, divisors, matrix, turns, chosen):
    x = m.table(tokens).scatter_add(1, places, m.w.expand(4, 3))
    x = x * (12 // divisors) + torch.linalg.solve(matrix.view(4, 1, 1), x[:, None])[:, 0]
    (x,) = tilegrad.for_loop(2, lambda x: [x + m.w[turns]], [x])
    (x,) = tilegrad.cond(chosen[0, 0] > 0, lambda x: x + m.w[chosen], [x], lambda x: x * 2, [x])
    return F.cross_entropy(x, labels)


def tagger():
    return Model(forward, table=nn.Embedding(5, 3), w=torch.randn(3))


def data(count=1, **changes):
    """A change is of the last element."""
    ones = torch.ones(4 * count, 1).long()
    good = {"tokens": ones[:, 0] * 4, "labels": ones[:, 0] * 2, "places": ones * 2}
    good |= {"divisors": ones * 6, "matrix": ones * 2.0, "turns": ones * -3, "chosen": ones * 2}
    for name, value in changes.items():
        good[name].view(-1)[-1] = value
    return good


INDEX = "an index or a label is out of range"
FAULTS = [
    ({"tokens": 5}, INDEX, "m.table"),
    ({"tokens": -1}, INDEX, "m.table"),
    ({"labels": 3}, INDEX, "cross_entropy"),
    ({"labels": 2**32}, INDEX, "cross_entropy"),
    ({"places": 3}, INDEX, "scatter_add"),
    ({"divisors": 0}, "an integer is divided by zero", "// divisors"),
    ({"matrix": 0}, "singular", "solve"),
    ({"turns": -4}, INDEX, "m.w[turns]"),
    ({"chosen": 3}, INDEX, "m.w[chosen]"),
    ({"tokens": 5, "turns": 3, "labels": 3}, INDEX, "m.table"),
]


def line_of(error):
    with open(__file__) as source:
        return source.readlines()[int(re.search(r"flags.py:(\d+)", error.location)[1]) - 1]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_provider_raises_what_the_cpu_does_and_stores_nothing(accumulation):
    model = tagger()
    on_provider = batched(accumulation=accumulation).useExecutionProviders(
        [("CPUExecutionProvider", {})]
    )
    step = tilegrad.trainingModel(model, on_provider)
    twin = tilegrad.trainingModel(copy.deepcopy(model), batched(accumulation=accumulation))
    assert_close(step(**data(accumulation)), twin(**data(accumulation)))
    for changes, cause, code in FAULTS:
        with pytest.raises(tilegrad.Error, match=f"changed nothing: .*{cause}") as caught:
            step(**data(accumulation, **changes))
        with pytest.raises(tilegrad.Error) as on_cpu:
            twin(**data(accumulation, **changes))
        assert code in line_of(caught.value) and caught.value.location == on_cpu.value.location
    not_taken = data(accumulation) | {"chosen": torch.full((4 * accumulation, 1), -9)}
    assert_close(step(**not_taken), twin(**not_taken))
    assert_close(step.state_dict(), twin.state_dict())


def test_the_models_own_check_holds_on_a_provider():
    def forward(m, x):
        assert (x > 0).all()
        return x * 2

    step = tilegrad.inferenceModel(Model(forward), standard())
    assert step(torch.ones(1)) == 2
    with pytest.raises(tilegrad.Error, match="own check failed"):
        step(-torch.ones(1))


def test_a_training_graph_fails_or_keeps_its_state(tmp_path):
    step, path = tilegrad.trainingModel(tagger()), tmp_path / "step.onnx"
    step.exportTrainingGraph(path, **data())
    check_standard(model := onnx.load(path))
    assert __file__.encode() not in path.read_bytes()
    state = load_file(tmp_path / "step.safetensors")
    make_lenient(model.graph)
    causes = dict(line.split(": ", 1) for line in model.graph.doc_string.splitlines())

    def feed(**changes):
        return {f"kwargs.{name}": x.numpy() for name, x in data(**changes).items()} | state

    def run_leniently(**changes):
        return run(model, **feed(**changes))

    for results in (run(path, **feed()), run_leniently()):
        assert results["fault"] == 0 and not np.allclose(results["w.next"], state["w"])
        assert results["loss"] == pytest.approx(step.model(**data()).item(), rel=1e-5)
    for changes, cause, _ in FAULTS:
        with pytest.raises(Exception, match="a fault"):
            run(path, **feed(**changes))
        results = run_leniently(**changes)
        assert cause in causes[str(results["fault"])] and np.isnan(results["loss"])
        assert_same({name: results[f"{name}.next"] for name in state}, state)


def test_only_indices_that_can_be_bad_are_checked(tmp_path):
    """Those of pooling and dropout cannot, and the labels are checked once for both passes."""
    trainer()[0].exportTrainingGraph(
        tmp_path / "step.onnx", *batch(0), dynamic_axes={"images": [0], "labels": [0]}
    )
    faults = onnx.load(tmp_path / "step.onnx").graph.doc_string.splitlines()
    assert [x.partition(": ")[2] for x in faults if "this graph needs" not in x] == [INDEX]


def test_a_training_graph_loads_without_warnings(tmp_path, capfd):
    trainer()[0].exportTrainingGraph(tmp_path / "step.onnx", *batch(0))
    onnxruntime.InferenceSession(tmp_path / "step.onnx")
    assert capfd.readouterr().err == ""


def test_a_served_model_has_no_checks(tmp_path):
    model = Model(lambda m, i: m.w[:3].gather(0, torch.fmod(i, i + 1)), w=torch.ones(3))
    tilegrad.inferenceModel(model).exportOnnx(tmp_path / "m.onnx", torch.ones(2).long())
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert len(graph.output) == 1 and not {"ReduceSum", "If"} & {n.op_type for n in graph.node}
