"""Trains a deep network in phases: one layer is on the chip at a time, and replicas share Adam."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import tilegrad.xl as xl
from tilegrad.xl import addons, ops
from tilegrad.xl.addons import NamedTensors, rts
from tilegrad.xl.ops import collectives, var_updates

REPLICAS, STEPS, BATCH, RATE = 2, 3, 8, 1e-3


class Block(addons.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.wide, self.narrow = addons.layers.Linear(2 * width), addons.layers.Linear(width)

    def build(self, x: xl.Tensor) -> Any:
        return x + self.narrow(ops.tanh(self.wide(x)))


class Adam(addons.Module):
    def build(self, weight: xl.TensorByRef, gradient: xl.Tensor) -> None:
        whole = weight.meta_shape or weight.shape
        first, second = (
            self.add_replica_sharded_variable_input(
                name,
                partial(np.zeros, whole),
                xl.float32,
                True,
                shard_over=math.prod(whole) // weight.nelms,
            )
            for name in ("first", "second")
        )
        step = self.add_variable_input("step", lambda: 0.0, xl.float32, by_ref=True)
        var_updates.accumulate_moving_average_(first, gradient, 0.9)
        var_updates.accumulate_moving_average_square_(second, gradient, 0.999)
        move = var_updates.adam_updater(first, second, None, step, None, 0.9, 0.999, 1e-8)
        ops.scaled_add_(weight, move, b=-RATE)


class Streams(NamedTuple):
    x: xl.HostToDeviceStream
    labels: xl.HostToDeviceStream
    loss: xl.DeviceToHostStream


def plain(streams: Streams, depth: int) -> list[NamedTensors]:
    """Everything is on the chip, and whole on each replica."""
    factories, forward = Block(streams.x.shape[-1]).create_graph(streams.x.spec)
    totals, backward = addons.autodiff_with_accumulation(
        forward, forward.args.tensors, grads_required=forward.graph.inputs[:1]
    )
    layers = [factories.init(f"layer{i}") for i in range(depth)]
    means = [totals.init_zero() for _ in layers]
    for _ in range(STEPS):
        x, calls = ops.host_load(streams.x), []
        for weights in layers:
            calls.append(forward.bind(weights).call_with_info(x))
            x = calls[-1].parent_output(0)
        loss, dx = addons.ops.cross_entropy_with_grad(x, ops.host_load(streams.labels))
        ops.host_store(streams.loss, loss)
        for call, mean in zip(calls[::-1], means[::-1], strict=True):
            (dx,) = backward.bind(mean).call(dx, args=backward.grad_graph_info.inputs_dict(call))
    for weights, mean in zip(layers, means, strict=True):
        for name, weight in weights.to_dict().items():
            moments, update = Adam().create_graph(weight, weight)
            gradient = collectives.replicated_all_reduce(mean.accum[name], "mean")
            update.bind(moments.init(weight.name)).call(weight, gradient)
    return layers


def phased(streams: Streams, depth: int) -> list[NamedTensors]:
    """Weights and moments are in remote buffers, in shards. So are the activations, whole."""
    factories, forward = Block(streams.x.shape[-1]).create_graph(streams.x.spec)
    x, y = forward.graph.inputs[0], forward.graph.outputs[0]
    totals, backward = addons.autodiff_with_accumulation(
        forward, forward.args.tensors, grads_required=[x]
    )
    backward = addons.recompute_graph(backward)
    xs, dxs = (addons.batch_serial_buffer(x, STEPS, depth + 1) for _ in range(2))
    all_forward, all_backward = addons.batch_serialise_fwd_and_grad(
        forward,
        backward,
        forward.args,
        STEPS,
        load_handles={x: (xs, 0), backward.graph.inputs[0]: (dxs, 1)},
        store_streams={},
        store_buffers={y: (xs, 1), backward.graph.outputs[0]: (dxs, 0)},
        rows=depth,
    )

    state, updates = addons.NamedVariableFactories(weights=factories), {}
    for name, weight in forward.args.to_dict().items():
        shard = rts.replica_sharded_spec(weight, xl.gir().replica_grouping())
        moments, updates[name] = Adam().create_graph(shard, shard)
        state.insert(f"adam.{name}", moments)
    buffers = addons.named_variable_buffers(state, depth)
    layers = [state.init_remote(buffers, i, f"layer{i}").weights for i in range(depth)]
    store = addons.store_remote_graph(buffers)

    def loaded(tables: addons.NamedRemoteBuffers, row: xl.Tensor) -> NamedTensors:
        graph, names = addons.load_remote_graph(tables)
        return NamedTensors.pack(names, graph.call(row))

    def whole(shards: NamedTensors) -> NamedTensors:
        graph, names = rts.all_gather_replica_sharded_graph(shards)
        return NamedTensors.pack(names, graph.bind(shards).call())

    def forward_phase(row: xl.Tensor) -> xl.Tensor:
        all_forward.graph.bind(whole(loaded(buffers.weights, row))).call(row)
        return row + 1

    def backward_phase(row: xl.Tensor) -> xl.Tensor:
        shards, arguments = loaded(buffers, row), totals.init_zero()
        arguments.update(whole(shards.weights))
        all_backward.graph.bind(arguments).call(row)
        reduce, names = rts.reduce_replica_sharded_graph(arguments.accum, "mean")
        for name, gradient in zip(names, reduce.bind(arguments.accum).call(), strict=True):
            updates[name].bind(shards.adam[name]).call(shards.weights[name], gradient)
        store.bind(shards).call(row)
        return row - 1

    for i in range(STEPS):
        ops.remote_store(xs, i, ops.host_load(streams.x))
    ops.repeat(xl.gir().create_graph(forward_phase, xl.constant(0)), depth, 0)
    for i in range(depth * STEPS, (depth + 1) * STEPS):
        logits, labels = ops.remote_load(xs, i), ops.host_load(streams.labels)
        loss, dx = addons.ops.cross_entropy_with_grad(logits, labels)
        ops.host_store(streams.loss, loss)
        ops.remote_store(dxs, i, dx)
    ops.repeat(xl.gir().create_graph(backward_phase, xl.constant(0)), depth, depth - 1)
    return layers


def build(
    train: Callable[[Streams, int], list[NamedTensors]], width: int, depth: int
) -> tuple[xl.Ir, Streams, list[NamedTensors]]:
    """A program of which one run is one update, with its streams and each layer's weights."""
    ir = xl.Ir(replication=REPLICAS)
    ir.num_host_transfers = STEPS
    with ir.main_graph:
        streams = Streams(
            xl.h2d_stream((BATCH, width), xl.float32),
            xl.h2d_stream((BATCH,), xl.int32),
            xl.d2h_stream((), xl.float32),
        )
        return ir, streams, train(streams, depth)


def main(width: int = 512, depth: int = 12) -> None:
    data = np.random.default_rng(0).standard_normal((3, STEPS, REPLICAS, BATCH, width))
    for train in (plain, phased):
        (ir, streams, layers), generator = build(train, width, depth), np.random.default_rng(1)
        with xl.Session(ir, "ipu_model") as session:
            for t in (t for weights in layers for t in weights.tensors):  # the same start for both
                start = generator.normal(0, 0.02, t.meta_shape or t.shape)
                session.write_variable_data(t, start.astype(np.float32))
            runs = (
                session.run({streams.x: x, streams.labels: x[..., :10].argmax(-1)}) for x in data
            )
            losses = [f"{results[streams.loss].mean():.4f}" for results in runs]
        report = session.report()
        print(
            f"{train.__name__}: losses {' '.join(losses)}; estimates {report.peak_tile_bytes:,} "
            f"bytes on the fullest tile, {report.cycles:,} cycles"
        )


if __name__ == "__main__":
    main()
