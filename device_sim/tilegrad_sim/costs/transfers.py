"""Transfers that a program spells out: to and from streaming memory, and among replicas."""

from __future__ import annotations

from dataclasses import replace

from tilegrad_compiler.core.dtypes import DType
from tilegrad_compiler.core.values import Operator, Value
from tilegrad_sim.costs.kernel import Cycles, Kernel
from tilegrad_sim.costs.tiles import off_chip
from tilegrad_sim.settings import Settings


def _types(token: Value, *_: Value, shape: tuple[int, ...], to: DType, **__: object) -> list[Value]:
    return [Value(shape, to), Value(token.shape, token.dtype)]


TRANSFER = Operator("Transfer", _types)
"""It computes nothing, and is only for estimates. It takes a token and gives the next one last, so
that it is neither dropped nor merged with its like. `kind` and `replicas` say what it costs."""


def ring(settings: Settings, size: float, ipus_per_replica: int) -> Cycles:
    """A reduce-scatter or an all-gather over the replicas, at the pace of the slowest link.

    Each IPU of a replica has its own ring, which passes over the others. So they share the links.
    """
    target, replicas = settings.target, settings.replicas
    leaves_pod = replicas * ipus_per_replica > target.pod_ipus
    rate = target.gateway_bytes_per_second if leaves_pod else target.link_bytes_per_second
    latency = target.ring_seconds + (ipus_per_replica - 1) * target.link_seconds
    one_step = ipus_per_replica * off_chip(target, size / replicas, rate, latency)
    return Cycles(links=(replicas - 1) * one_step)


def streamed(settings: Settings, size: int) -> Kernel:
    """A load from streaming memory, or a store to it."""
    target = settings.target
    cycles = off_chip(target, size, target.streaming_bytes_per_second, target.host_seconds)
    return Kernel(Cycles(host=cycles), exchanges=1)


def transfer(settings: Settings, kind: str, size: int, replicas: int) -> Kernel:
    """`size` is the whole tensor's. A "Copy" stays on its tiles."""
    if kind in ("Load", "Store"):
        return streamed(settings, size)
    rings = {"AllGather": 1, "ReduceScatter": 1, "AllReduce": 2, "Copy": 0}[kind]
    return Kernel(ring(replace(settings, replicas=replicas), size, 1).times(rings), exchanges=rings)
