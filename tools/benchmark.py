"""Times a training step in tilegrad and in its peers, which take turns in one run.

Each has a process of its own, so that its first step and its peak memory are its alone.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections import Counter
from itertools import cycle
from multiprocessing.connection import Connection
from os import environ
from pathlib import Path
from typing import Any

import torch
from rich import box, console, table
from torch import Tensor, nn

import tilegrad
from clipping_steps import CLIPPING, Step
from floors import best_rate, operations
from workloads import REAL, WORKLOADS, Classifier, Residual, Workload, adamw

TYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# Parts of their names.
MATRIX_KERNELS = ("Conv", "Gemm", "MatMul", "Product", "Attention", "Recurrence", "OutputLayer")


def tilegrad_step(workload: Workload, model: nn.Module) -> Step:
    return tilegrad.trainingModel(model, optimizer=workload.optimizer(model.parameters()))


def eager_step(workload: Workload, model: Any) -> Step:
    optimizer = workload.optimizer(model.parameters(), fused=True)

    def step(x: Tensor, labels: Tensor) -> Any:
        optimizer.zero_grad()
        loss = model(x, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def compiled_step(workload: Workload, model: nn.Module) -> Step:
    return eager_step(workload, torch.compile(model))


def jax_step(workload: Workload, model: nn.Module) -> Step:
    import jax
    import optax

    weights = [jax.numpy.array(p.detach().numpy()) for p in model.parameters()]
    optimizer = (
        optax.adamw(1e-3, weight_decay=0.01)
        if workload.optimizer is adamw
        else optax.sgd(0.01, 0.9)
    )
    state = [weights, optimizer.init(weights)]

    def loss_of(weights: Any, x: Any, labels: Any) -> Any:
        for i in range(0, len(weights), 2):
            x = (jax.nn.relu(x) if i else x) @ weights[i].T + weights[i + 1]
        return optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()

    def update(weights: Any, moments: Any, x: Any, labels: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(weights, x, labels)
        changes, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, changes), moments, loss

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step(x: Any, labels: Any) -> Any:
        *state[:], loss = compiled(*state, x, labels)
        return loss

    return step


PEERS = {
    "tilegrad": tilegrad_step,
    "eager": eager_step,
    "torch.compile": compiled_step,
    "JAX": jax_step,
}


def peak_megabytes() -> float:
    """Unlike `getrusage`'s, this peak is not inherited from the parent process."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def serve(name: str, dtype: str, peer: str, pipe: Connection) -> None:
    """Sends the first step's time, for each request a step's time and the memory, and a profile."""
    workload = WORKLOADS[name]
    model, batches = workload.model(dtype == "bfloat16"), [workload.batch() for _ in range(8)]
    fed: list[Any] = (
        [(x.numpy(), y.int().numpy()) for x, y in batches] if peer == "JAX" else batches
    )
    workload.optimizer(model.parameters())  # for what PyTorch imports with the first optimizer
    before, start = peak_megabytes(), time.perf_counter()
    step: Any = (PEERS | CLIPPING)[peer](workload, model)
    step(*fed[0]).item()
    pipe.send(time.perf_counter() - start)
    while pipe.recv():
        times: list[float] = []
        for batch in cycle(fed):
            start = time.perf_counter()
            step(*batch).item()
            times.append(time.perf_counter() - start)
            if len(times) >= 3 and sum(times) > 0.25:
                break
        pipe.send((statistics.median(times), peak_megabytes() - before))
    pipe.send(step.profile() if peer == "tilegrad" else None)


def above_the_floor(kernels: dict[str, float], floor: float) -> str:
    """The five largest, in milliseconds."""
    others = Counter({k: s for k, s in kernels.items() if not any(m in k for m in MATRIX_KERNELS)})
    others.update({"matrix kernels": sum(kernels.values()) - sum(others.values()) - floor})
    return ", ".join(f"{name} {seconds * 1e3:.2g}" for name, seconds in others.most_common(5))


def compile_seconds(depth: int) -> float:
    layers = (Residual(16, 16) for _ in range(depth))
    model = Classifier(nn.Sequential(*layers, nn.Flatten()))
    step = tilegrad.trainingModel(model, optimizer=adamw(model.parameters()))
    start = time.perf_counter()
    step.compile(torch.randn(2, 16, 8, 8), torch.zeros(2).long())
    return time.perf_counter() - start


def rows_of(name: str, dtype: str, peers: list[str], count: int) -> list[list[str]]:
    context, pipes, first = multiprocessing.get_context("spawn"), {}, {}
    floor = operations(WORKLOADS[name]) / best_rate(TYPES[dtype])
    for peer in peers:
        pipes[peer], theirs = context.Pipe()
        context.Process(target=serve, args=(name, dtype, peer, theirs)).start()
        theirs.close()
        first[peer] = pipes[peer].recv()
    rounds: dict[str, list[tuple[float, float]]] = {peer: [] for peer in peers}
    for peer in peers * count:
        time.sleep(0.1)  # for the last one's threads to stop spinning
        pipes[peer].send(True)
        rounds[peer].append(pipes[peer].recv())
    rows = []
    for peer, results in rounds.items():
        pipes[peer].send(False)
        if profile := pipes[peer].recv():
            print(
                f"{name} in {dtype}: {profile.serial_share:.0%} serial; ms above the floor:",
                above_the_floor(profile.kernels, floor),
            )
        seconds = statistics.median(s for s, _ in results)
        ratio = statistics.median(
            a[0] / b[0] for a, b in zip(results, rounds[peers[0]], strict=True)
        )
        speeds = f"{seconds * 1e3:.3f}", f"{ratio:.2f}", f"{floor / seconds:.0%}"
        rows.append([name, dtype, peer, *speeds, f"{first[peer]:.1f}", f"{results[-1][1]:.0f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=[*PEERS, *CLIPPING])
    parser.add_argument(
        "--clipping",
        dest="peers",
        action="store_const",
        const=list(CLIPPING),
        help="the three ways in, on a step that clips its gradients",
    )
    parser.add_argument("--types", nargs="+", default=list(TYPES), choices=list(TYPES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    headings = (
        "Workload",
        "Type",
        "Peer",
        "Step, ms",
        "Times the first's",
        "Floor's share",
        "First step, s",
        "Added MiB",
    )
    result = table.Table(*headings, box=box.MARKDOWN)
    with tempfile.TemporaryDirectory() as empty_cache:
        environ["TORCHINDUCTOR_CACHE_DIR"] = empty_cache
        for name in arguments.workloads:
            peers = [peer for peer in arguments.peers if peer != "JAX" or name in ("tiny", "mlp")]
            for dtype in [x for x in arguments.types if x == "float32" or name in REAL]:
                for row in rows_of(name, dtype, peers, arguments.rounds):
                    result.add_row(*row)
    rates = ", ".join(f"{best_rate(TYPES[x]) / 1e9:.0f} in {x}" for x in arguments.types)
    print(f"{torch.get_num_threads()} threads; GFLOP/s of a large product: {rates}")
    console.Console(width=140).print(result)
    if arguments.workloads == list(WORKLOADS):
        _, shallow, deep = map(compile_seconds, (1, 10, 100))  # the first loads the libraries
        print(f"10 residual blocks compile in {shallow:.1f} s, and 100 in {deep:.1f} s")


if __name__ == "__main__":
    main()
