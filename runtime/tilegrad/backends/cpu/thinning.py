"""Stores only those iterations' results that a period asks for. A loop would stack them all."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tilegrad.backends.cpu.accumulation import zeros
from tilegrad.backends.cpu.native import kernel
from tilegrad_compiler.core.dtypes import FLOAT32, INT64
from tilegrad_compiler.core.shapes import has_symbols
from tilegrad_compiler.core.values import Value, constant, interpreting
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.training.program import Program

STORE_ROW = kernel("StoreRow", lambda *_, **__: Value((), FLOAT32))


class Thinned(NamedTuple):
    """An output that the step stores in its input `rows`, at `place` unless that is -1."""

    name: str
    period: int
    rows: ir.Value
    place: ir.Value

    def supplied(self, builder: GraphBuilder, count: int) -> dict[str, ir.Value]:
        """Those two, around a loop of `count` iterations. The rows are the output there."""
        turns = np.arange(1, count + 1)
        places = np.where(turns % self.period, -1, turns // self.period - 1)
        with interpreting(builder):
            rows = builder.lift(zeros(value_of(self.rows)))
        rows.name = self.name
        builder.graph.outputs.append(rows)
        return {
            str(self.rows.name): rows,
            str(self.place.name): builder.lift(constant(places, INT64)),
        }


def thin_out(program: Program) -> list[Thinned]:
    """Before lowering, so that the rows are stored before any state is written."""
    builder, thinned = GraphBuilder(program.graph), []
    for y in list(program.graph.outputs):
        name, value = str(y.name), value_of(y)
        period = program.outputs[name].keeping.period if name in program.outputs else 1
        if period > 1 and not has_symbols(value.shape) and value.size:
            shape = program.iterations // period, *value.shape
            rows = builder.input(f"{name}.rows", Value(shape, value.dtype))
            place = builder.input(f"{name}.place", Value((), INT64))
            program.graph.outputs.remove(y)
            (token,) = builder.apply(
                STORE_ROW, [rows, place, value], {"width": value.dtype.itemsize}
            )
            builder.output(f"{name}.stored", token)
            thinned.append(Thinned(name, period, rows.source, place.source))
    return thinned
