"""Random nests of calls, loops, updates and transfers, against running them line by line."""

import itertools
import random

import numpy as np
import pytest

import tilegrad.xl as xl
from runtime.xl.programs import assert_all_close, normal
from tilegrad.xl import ops

TRANSFERS, REPLICAS, SLOTS = 5, 2, 3


def random_lines(rng, depth):
    """A line is (what, three slots, and for a graph its count, references, results and lines)."""
    kinds = ["mix", "add", "copy", "load", "store", "reduce", *["call", "repeat"] * (depth > 0)]
    lines = []
    for kind in rng.choices(kinds, k=5):
        slots, graph = rng.choices(range(SLOTS), k=SLOTS), None
        if kind in ("call", "repeat"):
            results = rng.choices(range(SLOTS), k=rng.randrange(SLOTS + 1))
            # A reference that is also carried has a test of its own.
            carried = len(results) if kind == "repeat" else 0
            by_ref = [i >= carried and rng.random() < 0.6 for i in range(SLOTS)]
            graph = rng.randrange(4), by_ref, results, random_lines(rng, depth - 1)
        lines.append((kind, slots, graph))
    return lines


def record(lines, xs, source, sink):
    for kind, slots, graph in lines:
        a, b, _ = operands = [xs[i] for i in slots]
        if graph:
            count, by_ref, results, body = graph
            with xl.gir().create_empty_graph() as callee:
                inner = [xl.graph_input(a.shape, a.dtype, by_ref=flag) for flag in by_ref]
                record(body, inner, source, sink)
                for i in results:
                    xl.graph_output(inner[i])
            ys = (
                ops.call(callee, operands)
                if kind == "call"
                else ops.repeat(callee, count, operands)
            )
            xs[: len(ys)] = ys
        elif kind == "mix":
            xs[slots[2]] = ops.tanh(a - b * 0.5)
        elif kind == "add":
            a += ops.tanh(b)
        elif kind == "copy":
            ops.var_updates.copy_var_update_(a, b)
        elif kind == "load":
            xs[slots[0]] = ops.host_load(source)
        elif kind == "store":
            ops.host_store(sink, a)
        else:
            ops.collectives.replicated_all_reduce_(a, "mean")


def interpret(lines, xs, loads, stores):
    for kind, slots, graph in lines:
        a, b, _ = operands = [xs[i] for i in slots]
        if graph:
            _, by_ref, results, body = graph
            if kind == "repeat":
                ys = interpret_loop(graph, operands, loads, stores)
            else:
                inner = [x if flag else x.copy() for x, flag in zip(operands, by_ref, strict=True)]
                interpret(body, inner, loads, stores)
                ys = [inner[i].copy() for i in results]
            xs[: len(ys)] = ys
        elif kind == "mix":
            xs[slots[2]] = np.tanh(a - b * 0.5)
        elif kind == "add":
            a += np.tanh(b)
        elif kind == "copy":
            a[...] = b
        elif kind == "load":
            xs[slots[0]] = next(loads).copy()
        elif kind == "store":
            stores.append(a.copy())
        else:
            a[...] = a.mean(0)


def interpret_loop(graph, operands, loads, stores):
    count, by_ref, results, body = graph
    ys = [x.copy() for x in operands[: len(results)]]
    for _ in range(count):
        inner = [x if flag else x.copy() for x, flag in zip(operands, by_ref, strict=True)]
        inner[: len(ys)] = ys
        interpret(body, inner, loads, stores)
        ys = [inner[i].copy() for i in results]
    return ys


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_does_what_its_lines_say(ir, seed):
    ir.num_host_transfers, ir.replication_factor = TRANSFERS, REPLICAS
    middle = random_lines(random.Random(seed), depth=2)
    lines = [("load", [2] * SLOTS, None), *middle, ("store", [0] * SLOTS, None)]
    source, sink = xl.h2d_stream((3,), xl.float32), xl.d2h_stream((3,), xl.float32)
    variables = [xl.variable(normal(3, seed=i)) for i in range(SLOTS)]
    record(lines, list(variables), source, sink)
    state = [np.stack([normal(3, seed=i)] * REPLICAS) for i in range(SLOTS)]
    with xl.Session(ir) as session:
        for run in range(2):
            data, stores = normal(TRANSFERS, REPLICAS, 3, seed=run), []
            interpret(lines, list(state), itertools.cycle(data), stores)
            buffer = np.zeros_like(data)
            for i, stored in enumerate(stores):
                buffer[i % TRANSFERS] = stored
            actual = [session.run({source: data})[sink], *map(session.get_tensor_data, variables)]
            assert_all_close(actual, [buffer, *(x[0] for x in state)], tolerance=1e-4)
