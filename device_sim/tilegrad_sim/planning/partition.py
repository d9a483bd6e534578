"""Quick bounds on each layer's time and memory, and the split over IPUs that they suggest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilegrad_sim.lowering.flattening import FlatStep
from tilegrad_sim.lowering.mapping import map_step
from tilegrad_sim.lowering.survey import Survey
from tilegrad_sim.lowering.tasks import BACKWARD, FORWARD, UPDATE, Place, readers
from tilegrad_sim.settings import Role, Settings

_HALVINGS = 24


@dataclass
class Layer:
    """A traced block. Sizes are bytes over all tiles."""

    name: str
    forward: float = 0
    backward: float = 0
    weights: int = 0
    trained_elements: int = 0
    optimizer: int = 0
    saved: int = 0
    """What the backward pass needs without recomputation."""
    result: int = 0
    """What a checkpoint after it holds, or 0 if it can have none."""
    tied: int = 0
    """What it uses of the first layer's weights."""


def measure(
    step: FlatStep, settings: Settings, names: Sequence[str], survey: Survey
) -> list[Layer]:
    """The blocks of these names, each costed on an IPU of its own."""
    numbers, layers = {name: i for i, name in enumerate(names)}, [Layer(name) for name in names]
    tasks = map_step(
        step,
        replace(settings, proportions={}),
        lambda o: Place(numbers.get(o.placement.block, 0)),
        survey,
    )
    users = readers(tasks)
    for task in tasks:
        layer, cycles = layers[task.place.stage], task.kernel.cycles.total
        layer.forward += cycles * (task.phase == FORWARD)
        layer.backward += cycles * (task.phase == BACKWARD)
        for y in task.writes if task.phase == FORWARD else ():
            layer.saved += y.size * any(t.phase == BACKWARD for t in users.get(y, ()))
            layer.result += y.size * y.checkpoint
    for x, tasks in users.items():
        layer = layers[tasks[0].place.stage]
        if x.role is Role.OPTIMIZER:
            layer.optimizer += x.size
        elif x.role is Role.WEIGHT:
            layer.weights += x.size
            layer.trained_elements += x.elements * (tasks[-1].phase == UPDATE)
            for stage in {task.place.stage for task in tasks} - {0} if layer is layers[0] else ():
                layers[stage].tied += x.size
    return layers


class Scheme(NamedTuple):
    """All of a placement but the split and the memory proportions."""

    depth: int
    replicas: int
    checkpoints: Collection[str]
    optimizer_off_chip: bool
    returning: int
    """How many of the last layers go back to IPU 0, where a weight that they share is."""


class Split(NamedTuple):
    """Which IPU each layer goes to, and what that promises."""

    ipus: list[int]
    """For each layer."""
    cycles: float
    """Of the slowest IPU, for one micro-batch."""
    held: list[float]
    """Each IPU's bytes, as far as they can be told beforehand."""


def best_split(
    layers: Sequence[Layer], scheme: Scheme, settings: Settings, limits: Sequence[float]
) -> Split | None:
    """The fastest one within each IPU's limit, and of those the one with the evenest memory."""
    stages, body = scheme.depth + bool(scheme.returning), len(layers) - scheme.returning
    accumulates = stages > 1 or settings.accumulation * scheme.replicas > 1

    target, tied = settings.target, sum(layer.tied for layer in layers[:body]) * (stages > 1)
    crossings = 2 if any(layer.backward for layer in layers) else 1
    travel = crossings * tied / target.link_bytes_per_second * target.clock_hz

    def cycles(layer: Layer) -> float:
        return layer.backward + layer.forward * (2 if scheme.checkpoints and stages > 1 else 1)

    def size(layer: Layer, stage: int) -> float:
        kept = (
            layer.result * (layer.name in scheme.checkpoints) if scheme.checkpoints else layer.saved
        )
        return (
            layer.weights
            + layer.trained_elements * settings.accumulator_bytes * accumulates
            + layer.optimizer / scheme.replicas * (not scheme.optimizer_off_chip)
            + kept * (2 * (stages - 1 - stage) + 1)
        )

    def fill(most_cycles: float, most_bytes: float) -> Split | None:
        busy, held = [0.0] * scheme.depth, [0.0] * scheme.depth
        busy[0] = sum(layer.forward + layer.backward for layer in layers[body:]) + travel
        held[0] = sum(size(layer, stages - 1) for layer in layers[body:])
        ipus, ipu = list[int](), 0

        def has_room(layer: Layer) -> bool:
            fits = held[ipu] + size(layer, ipu) <= min(most_bytes, limits[ipu])
            return fits and busy[ipu] + cycles(layer) <= most_cycles

        for position, layer in enumerate(layers[:body]):
            is_needed_later = body - position < scheme.depth - ipu  # so that no IPU stays empty
            ipu += bool(ipus) and (is_needed_later or not has_room(layer))
            if ipu == scheme.depth or not has_room(layer):
                return None
            busy[ipu] += cycles(layer)
            held[ipu] += size(layer, ipu)
            ipus.append(ipu)
        return Split(ipus + [0] * scheme.returning, max(busy), held)

    endless = float("inf")
    if body < scheme.depth or (any_split := fill(endless, endless)) is None:
        return None
    fastest = _least(lambda limit: fill(limit, endless), any_split.cycles) or any_split
    return _least(lambda limit: fill(fastest.cycles, limit), max(fastest.held)) or fastest


def _least(attempt: Callable[[float], Split | None], high: float) -> Split | None:
    """What `attempt` gives for the least limit at which it succeeds."""
    low, best = 0.0, None
    for _ in range(_HALVINGS):
        found = attempt(middle := (low + high) / 2)
        low, high, best = (low, middle, found) if found else (middle, high, best)
    return best
