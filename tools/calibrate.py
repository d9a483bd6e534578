"""Scores the simulator against published figures for single operators.

    python tools/calibrate.py FILE.csv

A row that describes a whole operator becomes a graph, and goes the way that models go.
docs/simulator-accuracy.md describes the columns.
"""

from __future__ import annotations

import argparse
import csv
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from tilegrad_compiler import operators  # noqa: F401  (fills the table)
from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, INT64
from tilegrad_compiler.core.values import Origin, Value, apply, full, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.training.program import NEXT
from tilegrad_sim import _native
from tilegrad_sim.costs import tiles
from tilegrad_sim.costs.classes import RATES
from tilegrad_sim.costs.kernel import divide_up
from tilegrad_sim.costs.products import Product, machine, plan_of
from tilegrad_sim.lowering.flattening import FlatStep, flatten
from tilegrad_sim.lowering.memory import code_bytes
from tilegrad_sim.report.summary import summarize
from tilegrad_sim.settings import DEFAULT_PROPORTION, Settings
from tilegrad_sim.simulator import Simulation, simulate
from tilegrad_sim.targets.target import Target

Row = dict[str, str]
PRODUCTS = ("matmul", "conv", "fully_connected")
SCORED = {*PRODUCTS, "pool", "reduce", "embedding", "lstm", "gru"}
SCORED |= {"tile_add", "tile_cast", "tile_matmul", "matmul_compute_only"}
TUNED: dict[str, tuple[float, ...]] = {
    "run_cycles": (4, 8, 16, 24),
    "transpose_bytes_per_cycle": (1.5, 2, 3, 4),
    "fragment_cycles": (0, 6, 12, 18),
    "kernel_code_bytes": (125, 250, 500, 1000),
}
"""The figures of a target that are not published, and the values that tuning chooses from."""
_WIDTHS = {"float8": 1, "float16": 2, "float32": 4, "": 4}


class Benchmark:
    """Builds a row's graph. Its operands are state, which lies as the planner prefers."""

    def __init__(self, row: Row) -> None:
        self.row, self.builder = row, GraphBuilder()
        self.weights: list[Value] = []
        self.inputs: list[Value] = []

    def build(self) -> FlatStep:
        """Calls the method that the row's `op` names, and adds the row's other passes."""
        builder, passes = self.builder, self.row["passes"].split("+")
        with interpreting(builder):
            y = getattr(self, self.row["op"])(**json.loads(self.row["params"]))
            builder.output("y", y)
            wanted = self.inputs * ("bwd" in passes) + self.weights * ("wu" in passes)
            found = builder.backward([(y, self.tensor(*y.shape))], wanted) if wanted else {}
            for x in self.inputs * ("bwd" in passes):
                builder.output("gradient", found[x])
            builder.origin = Origin(phase="update")
            for w in self.weights * ("wu" in passes):
                self.step(w, found[w])
        return flatten(builder.graph, ())

    def tensor(self, *shape: Any, among: list[Value] | None = None) -> Value:
        """A new operand, which is also appended to `among`."""
        x = self.builder.input("x", Value(shape, np.dtype(self.row["dtype"])))
        (among if among is not None else []).append(x)
        return x

    def step(self, w: Any, change: Value) -> None:
        """An in-place scaled add."""
        count, rate = (self.builder.input("setting", Value((), t)) for t in (FLOAT32, FLOAT64))
        new = op.SgdUpdate(w, change, count, rate, rate, rate, rate, nesterov=False)
        self.builder.output(w.source.name + NEXT, new)

    def matmul(self, groups: int, m: int, k: int, n: int) -> Value:
        """Its result is added to a total if the row's cycles include that."""
        y = self.tensor(groups, m, k) @ self.tensor(groups, k, n)
        if "scaled add" in self.row["cycles_include"]:
            self.step(total := self.tensor(*y.shape), y)
            return total
        return y

    def fully_connected(
        self, groups: int, batch: int, in_features: int, out_features: int
    ) -> Value:
        """Without a bias."""
        x = self.tensor(groups, batch, in_features, among=self.inputs)
        return x @ self.tensor(groups, in_features, out_features, among=self.weights)

    def conv(self, batch: int, field: list[int], groups: int, **rest: Any) -> Value:
        """Without a bias."""
        inputs, outputs = rest["in_channels_per_group"], rest["out_channels_per_group"]
        x = self.tensor(batch, groups * inputs, *field, among=self.inputs)
        w = self.tensor(groups * outputs, inputs, *rest["kernel"], among=self.weights)
        return op.Conv(x, w, group=groups, **_windows(**rest))

    def pool(self, pool: str, batch: int, channels: int, field: list[int], **rest: Any) -> Value:
        """Takes the maximum, or else the average."""
        x, windows = self.tensor(batch, channels, *field, among=self.inputs), _windows(**rest)
        if pool == "max":
            return op.MaxPooling(x, **windows)
        padded = op.Pad(x, 0, pads=(0, 0, *rest["padding_lower"], 0, 0, *rest["padding_upper"]))
        return op.AveragePool(
            padded, kernel_shape=windows["kernel_shape"], strides=windows["strides"]
        )

    def reduce(self, shape: list[int], reduce_dims: list[int], operation: str) -> Value:
        """The maximum, the sum, or the sum of squares."""
        x, reduction = self.tensor(*shape), op.ReduceMax if operation == "max" else op.ReduceSum
        x = x * x if operation == "square_add" else x
        return reduction(x, axes=tuple(reduce_dims), keepdims=False)

    def embedding(self, table_rows: int, row_width: int, indices: int) -> Value:
        """Looks rows up in a table."""
        table = self.tensor(table_rows, row_width, among=self.weights)
        return op.Gather(table, self.builder.input("indices", Value((indices,), INT64)), axis=0)

    def lstm(self, batch: int, steps: int, in_features: int, hidden: int, **_: str) -> Value:
        """One layer in one direction, without biases."""
        gates, states = {"lstm": (4, 2), "gru": (3, 1)}[self.row["op"]]
        x = self.tensor(steps * batch, in_features, among=self.inputs)
        w, u = (self.tensor(gates * hidden, n, among=self.weights) for n in (in_features, hidden))
        driven = op.Gemm(x, w, transA=False, transB=True).reshape(steps, batch, gates * hidden)
        state = [full((batch, hidden), 0, x.dtype)] * states
        return apply(
            "Recurrence", driven, u, None, None, *state, cell=self.row["op"], reverse=False
        )[0]

    gru = lstm


def _windows(
    kernel: list[int],
    stride: list[int],
    padding_lower: list[int],
    padding_upper: list[int],
    **_: Any,
) -> dict[str, Any]:
    return {
        "kernel_shape": tuple(kernel),
        "strides": tuple(stride),
        "pads": (*padding_lower, *padding_upper),
        "dilations": (1,) * len(kernel),
    }


def predict(row: Row, target: Target) -> tuple[float, float | None]:
    """Cycles, and bytes over all tiles where that means anything."""
    sizes, kind = json.loads(row["params"]), row["op"]
    width, partials = _WIDTHS[row["dtype"]], _WIDTHS[row["partials_dtype"]]
    proportion = float(row["available_memory_proportion"] or DEFAULT_PROPORTION)
    if kind in ("tile_add", "tile_cast"):
        rate = RATES["Add" if kind == "tile_add" else "Cast"][width > 2]
        return tiles.elementwise(target, sizes["elements"], 1, rate).cycles.total, None
    if kind == "tile_matmul":
        unit = machine(target, width, partials)
        panels = divide_up(sizes["k"], unit.panel_inputs) * divide_up(
            sizes["n"], unit.panel_outputs
        )
        return _native.matrix_unit_cycles(unit, panels, sizes["m"], 0), None
    target = target.replace(tiles=int(row["tiles"]), gap_bytes=0)  # the totals are without gaps
    if kind == "matmul_compute_only":
        product = Product(sizes["groups"], sizes["m"], sizes["k"], sizes["n"])
        return plan_of(target, product, width, partials, proportion).multiply, None
    found = simulated(row, target)
    code = code_bytes(found.tasks, found.settings) * (row["memory_includes_code"] != "true")
    return found.cycles, float((found.memory[0].tile_peaks - code).sum())


def simulated(row: Row, target: Target) -> Simulation:
    """For a row that describes a whole operator."""
    settings = Settings(
        target,
        half_partials=("matmul", "conv") * (row["partials_dtype"] == "float16"),
        proportions={0: float(row["available_memory_proportion"] or DEFAULT_PROPORTION)},
        synthetic_data=True,
    )
    return simulate(Benchmark(row).build(), settings)


def judge_margins(rows: Iterable[Row]) -> None:
    """On the worst tile with its gaps. In a small kernel that only tells where a region starts."""
    errors, places = [], Counter[str]()
    for row in (row for row in rows if row["op"] in PRODUCTS and row.get("max_tile_memory_bytes")):
        target, published = Target.load(row["target"]), int(row["max_tile_memory_bytes"])
        if float(row["total_memory_bytes"]) / target.tiles > target.low_region_bytes:
            ours = summarize(simulated(row, target), 1).fullest
            excess = published - ours.peak_tile_bytes
            errors.append(excess / published)
            is_outside = not -ours.margin_below <= excess <= ours.margin_above
            places[("above" if excess > 0 else "below") if is_outside else "within"] += 1
    if errors:
        counts = ", ".join(f"{places[x]} {x}" for x in ("below", "within", "above"))
        print(f"worst tile of large products: {mean_error(errors):.1%}; {counts} the margin")


class Score(NamedTuple):
    """Signed relative errors."""

    row: Row
    cycles: float
    memory: float | None


def score(rows: Iterable[Row], target_of: Callable[[str], Target] = Target.load) -> list[Score]:
    """`target_of` gives the chip for a row's `target`."""
    scores = []
    for row in rows:
        cycles, memory = predict(row, target_of(row["target"]))
        published = row["total_memory_bytes"]
        memory_error = memory / float(published) - 1 if memory and published else None
        scores.append(Score(row, cycles / float(row["cycles"]) - 1, memory_error))
    return scores


def baseline_errors(rows: Sequence[Row]) -> dict[int, float]:
    """By `id` of row, for `a * macs / peak + b` fitted to each operator and target in-sample."""
    groups = defaultdict(list)
    for row in rows:
        if row["op"] in PRODUCTS and row["macs"]:
            groups[row["op"], row["target"], row["dtype"], row["provenance"]].append(row)
    errors: dict[int, float] = {}
    for group in groups.values():
        if len(group) > 2:  # the peak is one number in a group, and so a part of `a`
            terms = np.array([[float(r["macs"]), 1] for r in group])
            terms /= np.array([[float(r["cycles"])] for r in group])
            terms /= terms.max(0)
            fitted = terms @ np.linalg.lstsq(terms, np.ones(len(group)))[0]
            errors.update(zip(map(id, group), fitted - 1, strict=True))
    return errors


def mean_error(errors: Iterable[float | None]) -> float | None:
    """The mean size of those that are known."""
    known = [abs(error) for error in errors if error is not None]
    return fmean(known) if known else None


def leave_families_out(rows: Sequence[Row]) -> None:
    """Tunes on the vendor's products without one family, and scores that family."""
    rows = [row for row in rows if row["op"] in PRODUCTS and row["total_memory_bytes"]]

    @cache
    def scores(values: tuple[float, ...]) -> list[Score]:
        figures = dict(zip(TUNED, values, strict=True))
        return score(rows, lambda name: Target.load(name).replace(**figures))

    def errors(values: tuple[float, ...], family: str, inside: bool) -> tuple[float, float]:
        chosen = [s for s in scores(values) if (s.row["family"] == family) == inside] or scores(
            values
        )
        return mean_error(s.cycles for s in chosen) or 0, mean_error(s.memory for s in chosen) or 0

    totals = np.zeros(2)
    for family in (*sorted({row["family"] for row in rows}), ""):
        best = tuple(choices[0] for choices in TUNED.values())
        for i, choices in [*enumerate(TUNED.values())] * 2:
            tried = [(*best[:i], value, *best[i + 1 :]) for value in choices]
            best = min(tried, key=lambda values: sum(errors(values, family, inside=False)))
        cycles, memory = errors(best, family, inside=True)
        totals += np.array([cycles, memory]) * sum(row["family"] == family for row in rows)
        print(f"left out {family or 'nothing':24}{cycles:8.1%}{memory:8.1%}  with {best}")
    print("each family when left out: cycles {:.1%}, memory {:.1%}".format(*totals / len(rows)))


def main(arguments: Sequence[str] | None = None) -> None:
    """Prints the errors by family, and last as JSON."""
    parser = argparse.ArgumentParser(description="Scores the simulator against published figures.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--leave-out", action="store_true", help="cross-validate the tuning too")
    given = parser.parse_args(arguments)
    with given.file.open(newline="") as file:
        rows = list(csv.DictReader(file))
    if given.leave_out:
        leave_families_out(rows)
    for kind in sorted({row["op"] for row in rows} - SCORED):
        print(f"Not scored, for there is no benchmark of it: {kind}")
    scores = score(row for row in rows if row["op"] in SCORED)
    baseline = baseline_errors(rows)

    groups = defaultdict(list)
    for one in sorted(scores, key=lambda s: (s.row["provenance"], s.row["family"])):
        groups[one.row["provenance"], one.row["family"]].append(one)
    for one in scores:
        if one.row["op"] in PRODUCTS:
            groups[one.row["provenance"], "all whole products"].append(one)
    print(f"{'provenance':26}{'family':32}{'rows':>5}{'cycles':>9}{'memory':>9}{'baseline':>9}")
    for (provenance, family), group in groups.items():
        errors = zip(*((s.cycles, s.memory, baseline.get(id(s.row))) for s in group), strict=True)
        cells = ("-" if e is None else f"{e:.1%}" for e in map(mean_error, errors))
        print(f"{provenance:26}{family:32}{len(group):5}", *(f"{cell:>8}" for cell in cells))
    judge_margins(rows)
    cycles, memory = mean_error(s.cycles for s in scores), mean_error(s.memory for s in scores)
    print(json.dumps({"rows": len(scores), "cycles_error": cycles, "memory_error": memory}))


if __name__ == "__main__":
    main()
