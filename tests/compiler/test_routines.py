"""Describing steps, and finding the values that are known while tracing."""

import numpy as np
import pytest

from graphs import build
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.routines import Tracer, describe
from tilegrad_compiler.core.values import OPERATORS, Value, constant, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import steps_of, value_of
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.host import HostFunction, call_host

VECTOR = Value((2,), FLOAT32)


def described(scale, shift, inner=op.Add):
    def function(x):
        return scan(lambda c, _: ([inner(c[0], shift)], []), [x * scale], length=3)[0]

    graph, _ = build(function, [VECTOR])
    inputs, outputs = (list(map(value_of, values)) for values in (graph.inputs, graph.outputs))
    return describe(inputs, steps_of(graph), outputs)


def test_the_structure_leaves_out_the_elements_of_constants():
    unequal, equal = described(2, 3), described(5, 5)  # the graph holds one 5, and uses it twice
    assert unequal.structure == equal.structure
    assert repr(unequal.structure) == repr(equal.structure)
    assert [x.data for x in unequal.constants if x.dtype == FLOAT32] == [2, 3]
    assert [x.data for x in equal.constants if x.dtype == FLOAT32] == [5, 5]


def test_the_structure_has_the_types_of_constants_and_the_insides_of_loops():
    others = described(np.float32([2, 2]), 3), described(2, 3, op.Sub)
    assert len({repr(each.structure) for each in (described(2, 3), *others)}) == 3


@pytest.fixture(params=[Tracer, GraphBuilder])
def interpreter(request):
    with interpreting(made := request.param()):
        yield made


def test_a_chain_is_computed_once_however_often_it_is_asked_for(interpreter, monkeypatch):
    calls = []
    monkeypatch.setattr(OPERATORS["Add"], "kernel", lambda a, b: calls.append(1) or a + b)
    x = constant(0)
    for count in range(1, 2000):
        assert interpreter.known(x := x + 1) == interpreter.known(x) == count
    assert len(calls) == 1999


def test_nothing_is_computed_for_a_value_that_the_host_decides(interpreter, monkeypatch):
    monkeypatch.setattr(OPERATORS["Neg"], "kernel", pytest.fail)
    (drawn,) = call_host(HostFunction("draw", pytest.fail, [VECTOR]))
    assert interpreter.known(-constant(1, FLOAT32) + drawn) is None
