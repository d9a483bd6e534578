"""Symbolic sizes against Python's integers, on random expressions."""

import operator
import random

import numpy as np
import pytest

from tilegrad.backends.sessions import open_session, session_options
from tilegrad_compiler.core.assumptions import Assumptions
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.shapes import agree, broadcast, equal, fixed
from tilegrad_compiler.core.symbols import Symbol, bounds, evaluated, settled
from tilegrad_compiler.core.values import Value, constant, interpreting
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import to_model

POINTS = [{"a": a, "b": b} for a in (1, 2, 3, 8, 13) for b in (1, 2, 7, 12)]


def formula(rng, depth=3):
    if not depth or rng.random() < 0.15:
        number = rng.randint(-4, 9)
        return rng.choice([lambda a, b: a, lambda a, b: b, lambda a, b: number])
    left, right = formula(rng, depth - 1), formula(rng, depth - 1)
    sign = rng.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    if sign in (operator.floordiv, operator.mod):
        step = rng.choice([-3, 2, 3, 4])
        right = rng.choice(
            [lambda a, b: step, lambda a, b: step, lambda a, b: b, lambda a, b: a + 1]
        )
    return lambda a, b: sign(left(a, b), right(a, b))


def unknowns(a=5, b=6):
    assumptions = Assumptions()
    return assumptions, assumptions.size(a, "a"), assumptions.size(b, "b")


def test_arithmetic_bounds_and_text_agree_with_integers():
    rng, (_, a, b) = random.Random(0), unknowns()
    for _ in range(500):
        size = (f := formula(rng))(a, b)
        (low, high), read = bounds(size), Symbol.parse(str(size))
        for point in POINTS:
            assert evaluated(size, point) == evaluated(read, point) == f(**point)
            assert low <= f(**point) <= high


def test_answers_stay_the_same_wherever_the_conditions_hold():
    rng, signs = random.Random(1), [operator.lt, operator.ge, equal, lambda x, y: bool(x)]
    for _ in range(300):
        assumptions, a, b = unknowns(**(start := rng.choice(POINTS)))
        questions = [(rng.choice(signs), formula(rng, 2), formula(rng, 1)) for _ in range(4)]

        def answers(a, b, questions=questions):
            return [ask(f(a, b), g(a, b)) for ask, f, g in questions]

        found, size = answers(a, b), (f := formula(rng))(a, b)
        assert all(x.holds(start) for x in assumptions.conditions)
        for point in POINTS:
            if all(x.holds(point) for x in assumptions.conditions):
                assert answers(**point) == found
                assert evaluated(size, point) == f(**point)


def test_a_graph_computes_sizes_as_integers_do():
    rng, (_, a, b), builder = random.Random(2), unknowns(), GraphBuilder()
    builder.input("x", Value((a, 3 * b), FLOAT32))
    formulas = [formula(rng) for _ in range(60)]
    with interpreting(builder):
        for i, f in enumerate(formulas):
            builder.output(f"y{i}", constant(f(a, b), np.dtype(np.int64)))
    session = open_session(to_model(builder.graph).SerializeToString(), session_options())
    for point in POINTS:
        x = np.zeros((point["a"], 3 * point["b"]), FLOAT32)
        assert session.run(None, {"x": x}) == [f(**point) for f in formulas]


def test_equal_sizes_have_one_form():
    _, a, b = unknowns()
    assert ((a - 1) // 2 + 1 - 1) // 2 + 1 == (a + 3) // 4
    assert (6 * a * b + 2 * a) // (3 * b + 1) == 2 * a
    assert (2 * a + 1) // 4 == a // 2


def test_asking_whether_sizes_are_known_to_be_equal_assumes_nothing():
    assumptions, a, b = unknowns(5, 5)
    assert a != b and a != 5 and not agree(a, 7) and a >= 1
    assert not assumptions.conditions


@pytest.mark.parametrize(
    ("examples", "shape", "condition"), [((5, 5), "a", "b == a"), ((1, 5), "b", "a == 1")]
)
def test_broadcasting_assumes_what_the_example_shows(examples, shape, condition):
    assumptions, a, b = unknowns(*examples)
    assert list(map(str, broadcast((a,), (b,)))) == [shape]
    assert list(map(str, assumptions.conditions)) == [condition]


def test_a_size_that_is_fixed_is_a_number_from_then_on():
    assumptions, a, b = unknowns()
    earlier = a * b
    assert fixed(a) == 5 and earlier == 5 * b and settled(a + 1) == 6
    assert list(map(str, assumptions.conditions)) == ["a == 5"]
