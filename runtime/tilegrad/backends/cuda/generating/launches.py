"""Puts launches in the place of all nodes that kernels are generated for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from tilegrad.backends.cuda.generating.bodies import Body, body_of
from tilegrad.backends.cuda.generating.formulas import STORE, VIEWS, data_of, is_generated
from tilegrad.backends.cuda.generating.groups import Group, Grouping
from tilegrad.backends.cuda.generating.kernels import Kernel, batches_of, kernel_of
from tilegrad.backends.cuda.generating.order import Unit, in_order
from tilegrad.backends.cuda.generating.roots import roots_among, sizes_among
from tilegrad.backends.cuda.library_steps import CALLED
from tilegrad.backends.cuda.recipes import LAUNCH, Recipe
from tilegrad_compiler.core.dtypes import BOOL, INT64
from tilegrad_compiler.core.symbols import Symbol, Unknown, settled, text_of, typical
from tilegrad_compiler.core.values import Array, Origin, Value, constant, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import (
    DOMAIN,
    GraphValue,
    hand_over,
    inner_graphs,
    step_of,
    value_of,
)
from tilegrad_compiler.graph.sizes import namers_in
from tilegrad_compiler.passes.cleanup import remove_dead_code

STORED = "<stored>"
"""The output that is there once all state is written."""
_FEW_READERS = 8


def generate_kernels(graph: ir.Graph) -> None:
    if len(graph):
        _Generator(graph).run()
        remove_dead_code(graph)


class _Generator:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._builder = graph, GraphBuilder(graph)
        steps = (step_of(node) for node in graph if not inner_graphs(node))
        self._steps = {step.outputs[0]: step for step in steps if is_generated(step)}
        self._results = list(map(value_of, graph.outputs))
        self._sizes, self._namers = sizes_among(self._steps), namers_in(graph)
        self._others: dict[ir.Node, list[Value]] = {}
        """The nodes that are no part of a kernel, and what each reads."""
        self._new: dict[Value, Value] = {}

    def run(self) -> None:
        needed = self._find_others()
        roots = roots_among(self._steps, needed, self._sizes)
        inlined = {y: self._steps[y] for y in self._steps.keys() - set(roots)}
        shared = {y for y in roots if len(_source(y).uses()) > _FEW_READERS}
        grouping, is_root = Grouping(inlined, shared.union(self._results)), set(roots).__contains__
        for node in self._graph:
            if is_root(y := value_of(node.outputs[0])):
                grouping.add(self._steps[y])
            else:
                grouping.close(self._others.get(node, ()))
        copies = self._copies_for(grouping)
        groups = list(dict.fromkeys(grouping.group_of.values()))
        kept = needed.union(
            *(group.operands for group in groups), *(x.values() for x in copies.values())
        )
        bodies = {g: body_of(g, inlined, kept, copies.get(g, {})) for g in groups}
        self._arrange(bodies, kept)

    def _find_others(self) -> set[Value]:
        """Gives what must be in memory. Sizes that onnxruntime needs stay with it, on the host."""
        needed, on_host = set(self._results), set[Value]()
        for node in reversed(self._graph):
            if (y := value_of(node.outputs[0])) in self._steps and y not in on_host:
                needed.update([y] if self._steps[y].operator is STORE else ())
                continue
            reads = list(map(value_of, _reads_of(node)))
            if is_called := node.op_type in CALLED:
                reads = list(map(self._storage, reads))
            self._others[node] = reads
            for x in reads:
                (on_host if x in self._sizes and not is_called else needed).add(x)
        for y in needed & on_host:
            del self._others[_node(y)]
        return needed

    def _storage(self, x: Value) -> Value:
        while (step := self._steps.get(x)) and step.operator.name in VIEWS:
            x = data_of(step)[0]
        return x

    def _copies_for(self, grouping: Grouping) -> dict[Group, dict[Value, Value]]:
        """State is written in place. Only the thread that writes an element may still read it."""
        writers = {x: group for group in grouping.group_of.values() for x in group.stored}
        found, made = dict[Group, dict[Value, Value]](), dict[Value, Value]()
        for group in dict.fromkeys(writers.values()):
            for x, is_aligned in (pair for y in group.members for pair in y.reads.items()):
                if x in writers and not (is_aligned and writers[x] is group):
                    if x not in made:
                        with interpreting(self._builder):
                            made[x] = op.Identity(x)
                        grouping.add(step_of(_node(made[x])))
                    found.setdefault(group, {})[x] = made[x]
        return found

    def _arrange(self, bodies: dict[Group, Body], kept: set[Value]) -> None:
        units: dict[ir.Node, Unit[Group | ir.Node]] = {
            node: Unit(node, reads, list(map(value_of, node.outputs)))
            for node, reads in self._others.items()
        }
        for group, body in bodies.items():
            made = [x.result for x in group.members if x.result in kept]
            names = (x.text for x in _unknowns_of([*body.sizes, text_of(settled(body.rows))]))
            awaited = [value_of(self._namers[x].outputs[0]) for x in names if x in self._namers]
            reads = [x for x in body.pointers if x not in made]
            is_light = typical(group.size) <= max((typical(x.size) for x in reads), default=0)
            units[_node(group.members[-1].result)] = Unit(
                group, reads + awaited, made, True, is_light, bool(group.stored)
            )
        ordered = [units[node] for node in self._graph if node in units]
        awaited = [*self._results, *(x for unit in ordered if unit.is_last for x in unit.reads)]
        late = {y for unit in ordered if unit.is_last for y in unit.results}
        awaited = [x for x in awaited if x not in late and not isinstance(x, Array)]
        for together in in_order(ordered):
            if isinstance(node := together[0].content, ir.Node):
                self._keep(node)
                continue
            groups = [x.content for x in together if isinstance(x.content, Group)]
            for batch in batches_of({group: bodies[group] for group in groups}):
                steps = [x.step for group in batch for x in group.members if x.result in kept]
                made = [step.outputs[0] for step in steps if step.operator is not STORE]
                kernel = kernel_of([bodies[group] for group in batch])
                origin = max(batch, key=lambda group: typical(group.size)).members[-1].step.origin
                if together[0].is_last:
                    made.append(token := Value((), BOOL))
                    self._launch(kernel, made, origin, awaited)
                    awaited = [token]
                else:
                    self._launch(kernel, made, origin, [])
        olds = [old for old in self._new if isinstance(old, GraphValue)]
        hand_over(list(map(_source, olds)), [_source(self._new[old]) for old in olds])
        if late:
            self._graph.outputs.append(stored := _source(self._new[awaited[0]]))
            stored.name = STORED

    def _keep(self, node: ir.Node) -> None:
        if node.op_type in CALLED:
            step = step_of(node)
            self._add(Recipe.calling(step), self._others[node], step.outputs, step.origin)
        else:
            self._graph.append(node)  # which moves it

    def _launch(
        self, kernel: Kernel, made: Sequence[Value], origin: Origin, awaited: Sequence[Value]
    ) -> None:
        operands = [*dict.fromkeys(x for x in (*kernel.pointers, *awaited) if x not in made)]
        self._add(kernel.recipe(operands, made), operands, made, origin)

    def _add(
        self, recipe: Recipe, operands: Sequence[Value], made: Sequence[Value], origin: Origin
    ) -> None:
        builder = self._builder
        builder.origin = origin
        unknowns = [Symbol({(x,): 1}) for x in _unknowns_of(recipe.sizes())]
        sizes = builder.sizes.vector(unknowns) if unknowns else constant([0], INT64)
        recipe = recipe._replace(unknowns=list(map(text_of, unknowns)))
        sources = [builder.lift(self._new.get(x, x)) for x in (sizes, *operands)]
        attribute = ir.AttrString("recipe", recipe.to_text())
        node = ir.Node(DOMAIN, LAUNCH, sources, [attribute], num_outputs=len(made))
        node.meta["origin"] = origin
        self._graph.append(node)
        self._new |= {old: GraphValue(y, old) for old, y in zip(made, node.outputs, strict=True)}


def _reads_of(node: ir.Node) -> Iterator[ir.Value]:
    yield from filter(None, node.inputs)
    inner = (x for body in inner_graphs(node) for reader in body for x in _reads_of(reader))
    yield from (x for x in inner if x.graph not in inner_graphs(node))


def _unknowns_of(texts: Sequence[str]) -> list[Unknown]:
    dims = map(Symbol.parse, texts)
    return [*dict.fromkeys(x for dim in dims if isinstance(dim, Symbol) for x in dim.unknowns)]


def _source(x: Value) -> ir.Value:
    assert isinstance(x, GraphValue)
    return x.source


def _node(x: Value) -> ir.Node:
    node = _source(x).producer()
    assert node
    return node
