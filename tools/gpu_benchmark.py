"""Times a training step on a GPU, in tilegrad and in its peers, which take turns in one process."""

from __future__ import annotations

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from os import environ
from typing import Any

import torch
from rich import box, console, table
from torch import Tensor, nn

from benchmark import compiled_step, eager_step, tilegrad_step
from clipping_steps import Step
from workloads import REAL, SMALL, Workload, tokens

UNDER_AUTOCAST = {
    "distilbert": replace(REAL["distilbert"], batch=tokens(30522, 32, 128, classes=10)),
    **{name: REAL[name] for name in ("llama-lora", "vit", "resnet18")},
}
WORKLOADS = SMALL | UNDER_AUTOCAST
_ROUND = 0.1  # seconds


def graphed_step(workload: Workload, model: nn.Module) -> Step:
    """PyTorch's recipe for capturing a whole step, whose warm-up updates the weights too."""
    optimizer, graph = workload.optimizer(model.parameters(), fused=True), torch.cuda.CUDAGraph()
    optimizer.param_groups[0]["capturable"] = True
    inputs = [x.cuda() for x in workload.batch()]

    def update() -> Any:
        optimizer.zero_grad()
        (loss := model(*inputs)).backward()
        optimizer.step()
        return loss.detach()

    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        update()
    with torch.cuda.graph(graph, stream=stream):
        loss = update()

    def step(*batch: Tensor) -> Any:
        for own, x in zip(inputs, batch, strict=True):
            own.copy_(x)
        graph.replay()
        return loss.clone()

    step.keeps = update  # type: ignore[attr-defined]  # whose tensors the graph points to
    return step


PEERS: dict[str, Callable[[Workload, nn.Module], Step]] = {
    "tilegrad": tilegrad_step,
    "eager": eager_step,
    "CUDA graph": graphed_step,
    "torch.compile": compiled_step,
}


def megabytes_in_use() -> float:
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**20


def seconds_of(step: Step, batches: Sequence[Sequence[Tensor]], count: int) -> float:
    """For each step. Only the last is waited for."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for batch in islice(cycle(batches), count):
        step(*batch)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def rows_of(name: str, peers: Sequence[str], rounds: int) -> list[list[str]]:
    workload, steps, facts = WORKLOADS[name], {}, {}
    batches = [[x.cuda() for x in workload.batch()] for _ in range(8)]
    for peer in peers:
        gc.collect()
        torch.cuda.empty_cache()
        model = workload.model(name in UNDER_AUTOCAST).cuda()
        before, start = megabytes_in_use(), time.perf_counter()
        (step := PEERS[peer](workload, model))(*batches[0]).item()
        first = time.perf_counter() - start
        seconds_of(step, batches, 8)
        facts[peer] = f"{first:.1f}", f"{megabytes_in_use() - before:.0f}"
        steps[peer] = step, max(round(_ROUND / seconds_of(step, batches, 8)), 3)
    times: dict[str, list[float]] = {peer: [] for peer in peers}
    for peer in [*peers] * rounds:
        times[peer].append(seconds_of(steps[peer][0], batches, steps[peer][1]))
    rows = []
    for peer, own in times.items():
        ratio = statistics.median(a / b for a, b in zip(own, times[peers[0]], strict=True))
        rows.append(
            [name, peer, f"{statistics.median(own) * 1e3:.3f}", f"{ratio:.2f}", *facts[peer]]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    headings = "Workload", "Peer", "Step, ms", "Times the first's", "First step, s", "Added MiB"
    result = table.Table(*headings, box=box.MARKDOWN)
    with tempfile.TemporaryDirectory() as empty_cache:
        environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
        rows_of("cnn", arguments.peers, 1)  # loads the libraries, so that no first step does
        for name in arguments.workloads:
            torch.compiler.reset()
            for row in rows_of(name, arguments.peers, arguments.rounds):
                result.add_row(*row)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    console.Console(width=140).print(result)


if __name__ == "__main__":
    main()
