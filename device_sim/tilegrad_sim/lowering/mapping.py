"""Maps each value onto tiles, and makes a task of each step that computes or moves something."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache

from tilegrad_compiler.core.dtypes import FLOATS, DType
from tilegrad_compiler.core.shapes import fixed, fixed_shape
from tilegrad_compiler.core.values import Origin, Step, Value
from tilegrad_compiler.graph.builder import RANDOM_STATE
from tilegrad_sim.costs import tiles
from tilegrad_sim.costs.classes import CostClass, cost_class
from tilegrad_sim.costs.kernel import Kernel
from tilegrad_sim.costs.transfers import transfer
from tilegrad_sim.lowering.flattening import FlatStep, one_turn
from tilegrad_sim.lowering.memory import account, passing_bytes
from tilegrad_sim.lowering.operators import Costs, count, in_turn, operands
from tilegrad_sim.lowering.products import Products
from tilegrad_sim.lowering.recurrence import OWN_CELL, as_own_cell
from tilegrad_sim.lowering.schedule import order_for_memory
from tilegrad_sim.lowering.survey import Survey
from tilegrad_sim.lowering.tasks import (
    BACKWARD,
    FORWARD,
    UPDATE,
    Place,
    Task,
    Tensor,
    readers,
)
from tilegrad_sim.lowering.views import LINEAR, View
from tilegrad_sim.settings import Role, Settings

_IN_PLACE = (CostClass.ELEMENTWISE, CostClass.UPDATE)


def map_step(
    step: FlatStep,
    settings: Settings,
    place: Callable[[Origin], Place],
    survey: Survey | None = None,
) -> list[Task]:
    """The tasks in the order of the trace, with those that talk to the host."""
    mapper = _Mapper(step, survey or Survey(step), settings, place)
    for one in step.steps:
        mapper.add(one)
    for old, new in step.successors.items():
        mapper.overwrite(old, new)
    for y in step.results:
        mapper.send(y)
    _change_in_place(mapper.tasks)
    return mapper.tasks


@cache
def _stored_as(dtype: DType, width: int) -> str:
    kind = "float" if dtype in FLOATS else "int"
    return dtype.name if width == dtype.itemsize else f"{kind}{8 * width}"


def _change_in_place(tasks: Sequence[Task]) -> None:
    """State that a step changes in several strides has one home for all its values."""
    users = readers(tasks)
    for state in {y.replaces for task in tasks for y in task.writes if y.replaces}:
        x = state
        while x in users and (last := users[x][-1]).in_place and last.phase != UPDATE:
            if (x := last.writes[0]).replaces or (x.shape, x.size) != (state.shape, state.size):
                break
            x.replaces = state


class _Mapper:
    def __init__(
        self, step: FlatStep, survey: Survey, settings: Settings, place: Callable[[Origin], Place]
    ) -> None:
        self._step, self._settings, self._place_of = step, settings, place
        self._target = settings.compute_target
        self._survey, self._width, self._known = survey, survey.width, survey.kernels
        self._costs = Costs(self._target, self._width)
        self._products = Products(step, self._width, settings)
        self._homes: dict[Tensor, Place] = {}
        self._streams: set[tuple[str, int]] = set()
        self._origin, self._place = Origin(), Place()
        self.tasks: list[Task] = []
        self.views: dict[Value, View] = {}
        self.makers: dict[Tensor, Task] = {}

    def add(self, step: Step) -> None:
        """Maps a step's results, and adds its task if it has any work."""
        if (y := step.outputs[0]) in self._survey.sources:
            return
        self._origin, self._place = step.origin, self._place_of(step.origin)
        kind, name = cost_class(step.operator), step.operator.name
        if name == "Shape" or (0 in y.shape and not any(map(count, step.outputs))):
            self.views.update({y: View(self._tensor(y, name, Role.CONSTANT)) for y in step.outputs})
            return
        views = [self.view(x) for x in operands(step)]
        name = step.attributes["kind"] if kind is CostClass.TRANSFER else name
        if kind is CostClass.VIEW:
            self.views[y] = views[0].through(step)
            return
        role = Role.ACTIVATION if step.origin.phase == FORWARD else Role.GRADIENT
        if kind is not CostClass.HOST and all(v.tensor.role is Role.CONSTANT for v in views):
            role = Role.CONSTANT if count(y) <= sum(v.tensor.elements for v in views) else role
        writes = [self._tensor(y, name, role) for y in step.outputs]
        self.views.update(zip(step.outputs, map(View, writes), strict=True))
        if role is Role.CONSTANT:  # computed when compiling
            return
        if name == "MaxPooling":  # a position within a window needs one byte
            writes[1].size = writes[1].elements
        reads = tuple(view.tensor for view in views)
        if step.origin.phase == UPDATE and reads:  # goes to where its tensors are
            self._place = self._homes.get(max(reads, key=lambda t: t.elements), self._place)
        code = self._survey.code_of(step)
        kernel = self._kernel(step, kind, code, views, writes)
        self._emit(name, kernel, reads, writes, code).in_place = kind in _IN_PLACE

    def view(self, x: Value) -> View:
        """Where a value lies. One that no step makes is mapped at its first use."""
        if (x := self._survey.sources.get(x, x)) not in self.views:
            if x in self._step.arguments:
                tensor = self._tensor(x, self._step.arguments[x], Role.INPUT)
                tensor.layout = LINEAR
                self._emit("FromHost", self._stream("in", tensor), (), [tensor], tensor.name)
            elif name := self._step.state.get(x):
                is_ours = name.startswith("optimizer.") or name == RANDOM_STATE
                tensor = self._tensor(x, name, Role.OPTIMIZER if is_ours else Role.WEIGHT)
            else:
                tensor = self._tensor(x, "constant", Role.CONSTANT)
            self.views[x] = View(tensor)
        return self.views[x]

    def overwrite(self, old: Value, new: Value) -> None:
        """Lets the next value of some state take the old one's place."""
        if old in self.views and (written := self.view(new).tensor) in self.makers:
            written.replaces = self.views[old].tensor

    def send(self, y: Value) -> None:
        """Results leave as soon as they are made, in the micro-batches that return theirs."""
        tensor, returning = self.view(y).tensor, self._settings.returning
        if maker := self.makers.get(tensor):
            self._origin, self._place = maker.origin, maker.place
        self._emit("ToHost", self._stream("out", tensor).repeated(returning), (tensor,), [], y)

    def _stream(self, direction: str, tensor: Tensor) -> Kernel:
        first = (direction, self._place.ipu) not in self._streams
        self._streams.add((direction, self._place.ipu))
        kernel = tiles.host_transfer(self._target, tensor.size, first)
        return Kernel() if self._settings.synthetic_data else kernel

    def _tensor(self, x: Value, name: str, role: Role) -> Tensor:
        width, size = self._width(x), self._costs.size(x)
        dtype = _stored_as(x.dtype, width)
        held_by = tiles.spread(self._target, size)
        return Tensor(name, fixed_shape(x.shape), dtype, size, held_by, role, self._origin)

    def _emit(
        self,
        name: str,
        kernel: Kernel,
        reads: tuple[Tensor, ...],
        writes: Sequence[Tensor],
        code: Hashable,
    ) -> Task:
        phase = self._origin.phase if self._origin.phase in (FORWARD, UPDATE) else BACKWARD
        task = Task(name, kernel, reads, tuple(writes), self._origin, phase, self._place, code)
        self.tasks.append(task)
        self.makers.update(dict.fromkeys(writes, task))
        for tensor in (*reads, *writes):
            self._homes.setdefault(tensor, self._place)
        return task

    def _kernel(
        self,
        step: Step,
        kind: CostClass | None,
        code: Hashable,
        views: Sequence[View],
        writes: Sequence[Tensor],
    ) -> Kernel:
        if kind is CostClass.PRODUCT:
            return self._products(step, views, writes[0], self._place.ipu)
        if kind is CostClass.TRANSFER:  # whose result lies as its first reader likes it
            size = max(map(self._costs.size, (*operands(step), *step.outputs)))
            attributes = step.attributes
            return transfer(self._settings, attributes["kind"], size, attributes["replicas"])
        for tensor in writes:
            tensor.layout = (step.operator.name, tensor.shape)
        if kind is CostClass.LOOP:
            return self._loop(step, writes)
        follows = kind in _IN_PLACE or step.operator.name.startswith("Normalization")
        moves = self._align(step, views, writes) if follows else Kernel()
        if (key := (code, writes[0].tiles)) not in self._known:
            is_plain = kind is CostClass.ELEMENTWISE
            self._known[key] = (
                self._costs.elementwise(step, key[1]) if is_plain else self._costs(step)
            )
        return moves.feeding(self._known[key])

    def _align(self, step: Step, views: Sequence[View], writes: Sequence[Tensor]) -> Kernel:
        """The result lies like its first full operand, and the others are brought to that."""
        y = writes[0]
        pairs = zip(operands(step), views, strict=True)
        full = [v for x, v in pairs if count(x) == y.elements <= v.tensor.elements]
        placed = [v for v in full if v.tensor.layout is not None]
        if not placed:
            return Kernel()
        lead = placed[0]
        layout, turned = lead.layout, lead.turned != lead.tensor.turned
        held_by = min(lead.tensor.tiles, y.tiles) if lead.tensor.size >= y.size else y.tiles
        undecided = [v.tensor for v in full if v.tensor.layout is None]
        for tensor in (*undecided, *(w for w in writes if w.shape == y.shape)):
            tensor.layout, tensor.turned, tensor.tiles = layout, turned, held_by
        moves = Kernel()
        for view in placed:
            if view.layout != layout:
                size = view.tensor.size * y.elements // max(view.tensor.elements, 1)
                # A weight's gradient is computed the way round that the weight lies.
                if turned != (view.turned != view.tensor.turned) and step.origin.phase != UPDATE:
                    moves = moves.feeding(tiles.rearrange(self._target, size, turned=True))
                else:
                    held = tiles.share(size, held_by)
                    moves = moves.feeding(tiles.receive(self._target, held, held_by))
        return moves

    def _loop(self, step: Step, writes: Sequence[Tensor]) -> Kernel:
        """One turn's tasks, times the turns. The most that a turn holds counts as scratch."""
        body, carries = step.attributes["body"], step.attributes["carries"]
        for y, tensor in zip(step.outputs[carries:], writes[carries:], strict=True):
            tensor.size = min(tensor.size, self._elements_read(y) * self._width(y))
            tensor.tiles = tiles.spread(self._target, tensor.size)
        turn = one_turn(body, [i < carries or bool(y.size) for i, y in enumerate(writes)])
        halves = [
            x for x, y in zip(body.inputs, operands(step), strict=True) if self._width(y) == 2
        ]
        mapper = _Mapper(turn, Survey(turn, halves), self._settings, lambda _: self._place)
        for one in turn.steps:
            mapper.add(one)
        for old, new in zip(body.inputs[:carries], turn.results, strict=False):
            mapper.overwrite(old, new)
        tasks = order_for_memory(mapper.tasks, updates_last=False)
        rows = (*body.inputs[carries:][: step.attributes["rows"]], *turn.results[carries:])
        slicing = tiles.rearrange(self._target, sum(map(self._costs.size, rows)))
        if OWN_CELL in step.origin.hints:
            kernel = slicing.then(as_own_cell(tasks, self._target))
        else:
            kernel = slicing.then(in_turn(task.kernel for task in tasks))
        scratch = passing_bytes(account(tasks, self._settings))
        kernel = kernel._replace(scratch=scratch, tiles=self._target.tiles)
        return kernel.repeated(fixed(operands(step)[carries].shape[0]))

    def _elements_read(self, y: Value) -> int:
        """A loop keeps only as much of what it stacks as is used afterwards."""
        total = count(y) * (y in self._step.results or y in self._step.successors.values())
        for step in (step for step in self._step.steps if y in step.inputs):
            name, result = step.operator.name, step.outputs[0]
            if name == "Reshape":
                total += self._elements_read(result)
            else:
                total += count(result if name == "Slice" else y)
        return total
