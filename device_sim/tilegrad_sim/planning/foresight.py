"""What other memory proportions would do to a simulation, going by its products' plans alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tilegrad_sim.costs.kernel import Kernel
from tilegrad_sim.lowering.tasks import Task
from tilegrad_sim.simulator import Simulation


class Foresight:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._kernels = simulation, dict[tuple[object, float], Kernel]()

    def _change(self, task: Task, proportion: float) -> tuple[Kernel, Kernel]:
        """The product's kernel now, and with the proportion."""
        both = []
        for share in (self._simulation.settings.proportions[task.place.ipu], proportion):
            if (key := (task.code, share)) not in self._kernels:
                self._kernels[key] = task.kernel.planned(share) if task.kernel.planned else Kernel()
            both.append(self._kernels[key])
        return both[0], both[1]

    def peak(self, ipu: int, proportion: float) -> int:
        """The fullest tile's bytes."""
        memory = self._simulation.memory[ipu]
        needs = memory.worst_by_step.copy()
        for step, task in enumerate(memory.tasks):
            if task.kernel.planned:
                old, new = self._change(task, proportion)
                needs[step] += new.scratch - old.scratch
        return int(needs.max())

    def cycles(self, proportions: Mapping[int, float]) -> float:
        """Of one call."""
        pipeline, cycles = self._simulation.pipeline, dict(self._simulation.work_cycles)
        for task in (task for task in self._simulation.tasks if task.kernel.planned):
            old, new = self._change(task, proportions[task.place.ipu])
            cycles[task.place.ipu, pipeline.slot(task)] += new.cycles.total - old.cycles.total
        return replace(self._simulation, work_cycles=cycles, beats=pipeline.beats(cycles)).cycles
