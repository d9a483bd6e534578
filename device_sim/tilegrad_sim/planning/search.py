"""Simulates schemes in the order of their promise, until none can beat the best that fits."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, product
from typing import NamedTuple

from tilegrad_compiler.core.values import OPERATORS, Placement, Step
from tilegrad_sim.lowering.flattening import FlatStep
from tilegrad_sim.lowering.survey import Survey
from tilegrad_sim.planning.foresight import Foresight
from tilegrad_sim.planning.partition import Layer, Scheme, Split, best_split, measure
from tilegrad_sim.settings import Execution, Location, Role, Settings
from tilegrad_sim.simulator import Simulation, simulate

PROPORTIONS = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6)
_RESPLITS = 3
_WORTH_TRYING = 1.05  # times the best speed so far: a hope leaves out about that much
_PATIENCE = 600_000  # steps to simulate before settling for the best so far


class Candidate(NamedTuple):
    """A placement that has been simulated."""

    scheme: Scheme
    stages: dict[str, int]
    """The first layer of each, and its IPU."""
    simulation: Simulation
    again: Callable[[Settings], Simulation]
    """Simulates it with other settings."""

    @property
    def speed(self) -> float:
        """Micro-batches per cycle."""
        settings = self.simulation.settings
        count = settings.device_iterations * settings.accumulation * settings.replicas
        return count / max(self.simulation.cycles, 1)


class Search:
    """`names` are the blocks of `step` in order, each traced with a checkpoint where it can be."""

    def __init__(
        self, step: FlatStep, settings: Settings, names: Sequence[str], trains: bool
    ) -> None:
        self._step, self._settings, self._trains = step, settings, trains
        self._survey = Survey(step)
        self._layers = measure(step, settings, names, self._survey)
        self._effort = 0

    def best(self, ipus: int) -> Candidate:
        """The fastest that fits, or else the one that comes nearest to fitting."""
        target, best = self._settings.compute_target, None
        room = float(target.tiles * (target.tile_bytes - target.reserved_bytes - target.gap_bytes))
        schemes = list(self._schemes(ipus))
        hopes = {i: self._hope(s, room) for i, s in enumerate(schemes)}
        for i in sorted(filter(hopes.__getitem__, hopes), key=lambda i: -hopes[i]):
            if best and (hopes[i] <= _WORTH_TRYING * best.speed or self._effort > _PATIENCE):
                break
            found = self._fitted(schemes[i], room, best.speed if best else 0)
            if found and (not best or found.speed > best.speed):
                best = found
        return best or self._leanest(schemes, room)

    def _schemes(self, ipus: int) -> Iterator[Scheme]:
        layers = self._layers
        recomputes = self._trains and self._settings.recompute
        names = [layer.name for layer in layers if layer.result and recomputes]
        sparse = names[:: max(1, math.isqrt(len(names)))]
        tied = [len(layers) - i for i, layer in enumerate(layers) if layer.tied][:1]
        checkpoints = dict.fromkeys(((), tuple(names), tuple(sparse)))
        streams = any(layer.optimizer for layer in layers) and self._settings.target.streaming_bytes
        for depth in range(1, min(ipus, len(layers)) + 1):
            replicas = ipus // depth
            if depth < len(layers) and replicas == ipus // (depth + 1):
                continue  # one more stage costs no replica
            placements = product(checkpoints, {False, bool(streams)}, (0, *tied * (depth > 1)))
            yield from (Scheme(depth, replicas, *placement) for placement in placements)

    def _settings_for(self, scheme: Scheme) -> Settings:
        given, stages = self._settings, scheme.depth + bool(scheme.returning)
        count = given.accumulation if self._trains else given.device_iterations
        if given.replicas > 1:  # the user has chosen a global batch
            count = -(-count * given.replicas // scheme.replicas)
        count = max(count, 2 * stages - 1 if self._trains else stages)
        optimizer = Location(scheme.optimizer_off_chip, scheme.replicas > 1)
        return replace(
            given,
            accumulation=count if self._trains else 1,
            device_iterations=given.device_iterations if self._trains else count,
            returned=given.returned if self._trains else count,
            replicas=scheme.replicas,
            execution=Execution.PIPELINED,
            recompute=bool(scheme.checkpoints),
            locations={**given.locations, Role.OPTIMIZER: optimizer},
        )

    def _hope(self, scheme: Scheme, room: float) -> float:
        """A speed that the scheme cannot beat."""
        settings, stages = self._settings_for(scheme), scheme.depth + bool(scheme.returning)
        split = best_split(self._layers, scheme, settings, [room] * scheme.depth)
        count = settings.accumulation if self._trains else settings.device_iterations
        return scheme.replicas * count / (count + stages - 1) / max(split.cycles, 1) if split else 0

    def _fitted(self, scheme: Scheme, room: float, to_beat: float) -> Candidate | None:
        """Lowers the memory proportions of the IPUs that are too full, or moves layers off them."""
        limits, settings, best = [room] * scheme.depth, self._settings_for(scheme), None
        capacity, tiles = settings.target.tile_bytes, settings.compute_target.tiles
        for _ in range(_RESPLITS):
            if (split := best_split(self._layers, scheme, settings, limits)) is None:
                break
            ample = self._tried(scheme, split, [len(PROPORTIONS) - 1] * scheme.depth)
            if ample.speed <= to_beat:
                break
            if ample.simulation.fits:
                return ample
            foresight, peaks = Foresight(ample.simulation), _peaks(ample)
            levels = [
                bisect_right(PROPORTIONS, capacity, key=partial(foresight.peak, ipu)) - 1
                for ipu in peaks
            ]
            if min(levels) < 0:
                peaks = {ipu: foresight.peak(ipu, PROPORTIONS[0]) for ipu in peaks}
            else:
                slowing = foresight.cycles(_proportions(levels)) / max(ample.simulation.cycles, 1)
                if ample.speed > to_beat * slowing and (
                    found := self._settled(ample, split, levels)
                ):
                    best = found if found.speed > to_beat else best
                    to_beat = max(to_beat, found.speed)
            for ipu, peak in peaks.items():
                limits[ipu] = min(limits[ipu], split.held[ipu] + (capacity - peak) * tiles)
        return best

    def _settled(self, ample: Candidate, split: Split, levels: list[int]) -> Candidate | None:
        """Goes below the levels that were foreseen wherever they turn out too high."""
        capacity = self._settings.target.tile_bytes
        while min(levels) >= 0:
            if (found := self._tried(ample.scheme, split, levels)).simulation.fits:
                return found
            if max(peaks := _peaks(found).values()) <= capacity:  # so streaming memory is full
                break
            levels = [level - (peak > capacity) for level, peak in zip(levels, peaks, strict=True)]
        return None

    def _leanest(self, schemes: Sequence[Scheme], room: float) -> Candidate:
        deepest = max(scheme.depth for scheme in schemes)
        streams, tried = any(scheme.optimizer_off_chip for scheme in schemes), []
        for scheme in schemes:
            if (scheme.depth, scheme.optimizer_off_chip, scheme.returning) == (deepest, streams, 0):
                settings, limit = self._settings_for(scheme), room
                while not (split := best_split(self._layers, scheme, settings, [limit] * deepest)):
                    limit = 1.1 * max(limit, 1)
                tried.append(self._tried(scheme, split, [0] * deepest))
        return min(tried, key=lambda candidate: candidate.simulation.peak_tile_bytes)

    def _tried(self, scheme: Scheme, split: Split, levels: Sequence[int]) -> Candidate:
        self._effort += len(self._step.steps)
        moved, stages = {}, {}
        pairs: Iterator[tuple[Layer, int]] = zip(self._layers, split.ipus, strict=True)
        for stage, (ipu, run) in enumerate(groupby(pairs, lambda pair: pair[1]), 1):
            names = [layer.name for layer, _ in run]
            stages[names[0]] = ipu
            moved.update({name: Placement(name, ipu, stage) for name in names})
        settings = replace(self._settings_for(scheme), proportions=_proportions(levels))
        steps = [
            s._replace(operator=OPERATORS["Identity"]) if _is_dropped(s, scheme) else s
            for s in self._step.steps
        ]
        again = partial(
            simulate, self._step._replace(steps=steps), moved=moved, survey=self._survey
        )
        return Candidate(scheme, stages, again(settings), again)


def _proportions(levels: Sequence[int]) -> dict[int, float]:
    return {ipu: PROPORTIONS[level] for ipu, level in enumerate(levels)}


def _is_dropped(step: Step, scheme: Scheme) -> bool:
    """The model's own checkpoints stay."""
    is_ours = step.operator.name == "Checkpoint" and dict(step.origin.hints).get("optional")
    return bool(is_ours) and step.origin.placement.block not in scheme.checkpoints


def _peaks(candidate: Candidate) -> dict[int, int]:
    return {ipu: int(held.tile_peaks.max()) for ipu, held in candidate.simulation.memory.items()}
