"""The link to the host, which the IPUs of one machine share."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilegrad_sim.costs.kernel import Cycles, Kernel
from tilegrad_sim.costs.tiles import off_chip
from tilegrad_sim.lowering.tasks import UPDATE, Task
from tilegrad_sim.pods.pipeline import Pipeline


def wait_for_host(tasks: list[Task], pipeline: Pipeline, ipus: int) -> list[Task]:
    """The machine buffers data while its replicas compute, so they wait only if the link is full.

    Its two directions do not compete. The largest transfer of the busier one does the waiting.
    """
    settings, target = pipeline.settings, pipeline.settings.target
    sharers = min(settings.replicas, target.host_link_ipus // ipus)
    if sharers < 2 or settings.synthetic_data:
        return tasks

    def lane(task: Task) -> int:
        return task.place.ipu if pipeline.runs else 0

    def turns(task: Task) -> float:
        return 1 / pipeline.micro_batches if task.phase == UPDATE and pipeline.is_training else 1

    # Bytes and cycles are those of one micro-batch.
    inward = {t: t.writes[0].size * turns(t) for t in tasks if t.name == "FromHost"}
    sent = (t for t in tasks if t.name == "ToHost")
    outward = {t: t.reads[0].size * turns(t) * settings.returning for t in sent}
    sizes = max(inward, outward, key=lambda sizes: sum(sizes.values()))
    needed = off_chip(target, sharers * sum(sizes.values()), target.host_bytes_per_second, 0)
    busy = defaultdict[int, float](float)
    for task in tasks:
        busy[lane(task)] += task.kernel.cycles.total * turns(task)
    if needed <= max(busy.values(), default=0):
        return tasks
    waiting = max(sizes, key=sizes.__getitem__)
    wait = Kernel(Cycles(host=(needed - busy[lane(waiting)]) / turns(waiting)))
    return [replace(t, kernel=t.kernel.then(wait)) if t is waiting else t for t in tasks]
