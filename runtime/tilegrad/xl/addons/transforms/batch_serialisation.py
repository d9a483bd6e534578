"""Runs one layer over all micro-batches, with their tensors in remote buffers in between."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilegrad.xl import dtypes, ops
from tilegrad.xl.addons.graph import GraphWithNamedArgs, input_like
from tilegrad.xl.addons.named_tensors import NamedTensors
from tilegrad.xl.errors import check
from tilegrad.xl.graph import gir
from tilegrad.xl.remote import RemoteBuffer
from tilegrad.xl.streams import DeviceToHostStream, HostToDeviceStream
from tilegrad.xl.tensor import Tensor, constant, graph_input, graph_output


class RemoteHandle(NamedTuple):
    """Step `i` uses the entry `(row + row_offset) * steps + i`, or without an offset `i`."""

    buffer: RemoteBuffer
    row_offset: int | None = None


Handle = tuple[RemoteBuffer, int | None]
Loads = Mapping[Tensor, HostToDeviceStream | Handle]
Streams = Mapping[Tensor, DeviceToHostStream]
Stores = Mapping[Tensor, Handle]


class BatchSerialResult(NamedTuple):
    """`graph` takes a row, then the inputs that are neither loaded nor named, then the named."""

    graph: GraphWithNamedArgs
    stored_buffers: dict[Tensor, Handle]


def batch_serial_buffer(t: Tensor, steps: int = 1, rows: int = 1) -> RemoteBuffer:
    """A buffer for `steps * rows` tensors like `t`."""
    return RemoteBuffer(t.shape, t.dtype, steps * rows)


def batch_serialise(
    graph: GraphWithNamedArgs,
    steps: int,
    load_handles: Loads,
    store_streams: Streams,
    store_buffers: Stores | Iterable[tuple[Tensor, Handle]],
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> BatchSerialResult:
    """A graph that runs this one `steps` times. Each step gets a new seed for `seed_input`."""
    stores = list(store_buffers.items() if isinstance(store_buffers, Mapping) else store_buffers)
    for t in (*load_handles, *store_streams, *dict(stores)):
        check(t in graph.graph, f"{t} is not a tensor of {graph.graph}.")
    inner, named = graph.graph, set(graph.args.to_dict().values())
    passed = [x for x in inner.inputs if x not in load_handles and x not in named]
    others = [*passed, *graph.args.to_dict().values()]
    others.sort(key=lambda x: x is not seed_input)  # which the loop carries

    with gir().create_empty_graph(f"{inner.name}_step") as body:
        i = graph_input((), dtypes.int32, "step")
        given = {x: input_like(x) for x in others}
        row = graph_input((), dtypes.int32, "row")

        def entry(handle: Handle) -> tuple[RemoteBuffer, Tensor]:
            buffer, offset = handle
            buffer.entries = max(buffer.entries, steps * (1 if offset is None else rows + offset))
            return buffer, i if offset is None else (row + offset) * steps + i

        graph_output(i + 1)
        if seed_input:
            carried, given[seed_input] = ops.split_random_seed(given[seed_input])
            graph_output(carried)
        for x, source in load_handles.items():
            if isinstance(source, HostToDeviceStream):
                given[x] = ops.host_load(source)
            else:
                given[x] = ops.remote_load(*entry(source))
        call = ops.call_with_info(inner, inputs_dict=given)
        for t, stream in store_streams.items():
            ops.host_store(stream, call.graph_to_parent(t))
        for t, handle in stores:
            ops.remote_store(*entry(handle), call.graph_to_parent(t))

    with gir().create_empty_graph(f"{inner.name}_serialised") as outer:
        result, row = GraphWithNamedArgs(outer), graph_input((), dtypes.int32, "row")
        given = {x: input_like(x) for x in passed} | result._like_args(graph.args)
        ops.repeat(body, steps, constant(0, dtypes.int32), [given[x] for x in others], row)
    return BatchSerialResult(result, dict(stores))


def batch_serialise_fwd_and_grad(
    forward_graph: GraphWithNamedArgs,
    gradient_graph: GraphWithNamedArgs,
    named_inputs_for_grad_graph: NamedTensors,
    steps: int,
    load_handles: Loads,
    store_streams: Streams,
    store_buffers: Stores,
    seed_input: Tensor | None = None,
    rows: int = 1,
    io_mode: str = "io",
) -> tuple[BatchSerialResult, BatchSerialResult]:
    """Serialises both. The forward tensors that the gradients need travel through new buffers.

    Those among `named_inputs_for_grad_graph` join the gradient graph's named arguments instead.
    """
    forward, info = forward_graph.graph, gradient_graph.grad_graph_info
    backward = GraphWithNamedArgs(gradient_graph.graph, gradient_graph.args.copy())
    names = {t: name for name, t in named_inputs_for_grad_graph.to_dict().items()}
    loads, saved = dict(load_handles), dict[Tensor, Handle]()
    for t in (*loads, *store_streams, *store_buffers):
        check(t in forward or t in info.graph, f"{t} is of neither {forward} nor {info.graph}.")
    for x, t in zip(info.graph.inputs[len(info._provided) :], info._saved, strict=False):
        if t in names:
            backward.args.insert(names[t], x)
        elif x not in loads:
            loads[x] = saved[t] = batch_serial_buffer(t, steps, rows), 0

    def serialised(graph: GraphWithNamedArgs, seed: Tensor | None) -> BatchSerialResult:
        inner = graph.graph
        return batch_serialise(
            graph,
            steps,
            {t: source for t, source in loads.items() if t in inner},
            {t: stream for t, stream in store_streams.items() if t in inner},
            [pair for pair in (*store_buffers.items(), *saved.items()) if pair[0] in inner],
            seed,
            rows,
        )

    return serialised(forward_graph, seed_input), serialised(backward, None)
