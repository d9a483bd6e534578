"""PopTorch's data loader, on PyTorch's workers and prefetching."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain
from typing import Any

import torch
from torch.utils import data

from tilegrad.poptorch.enums import DataLoaderMode, SharingStrategy
from tilegrad.poptorch.options import Options, frozen, given_options
from tilegrad.poptorch.settings.groups import require_still_alone
from tilegrad_compiler.errors import Error, UsageError


class _Joined:
    """Joins each run of a batch sampler's micro-batches into one batch."""

    def __init__(self, sampler: Any, count: int, drop_last: bool) -> None:
        self._runs = data.BatchSampler(sampler, count, drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        return (list(chain.from_iterable(run)) for run in self._runs)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self._runs)


class _Share:
    """One process's stretch of the samples, in an order that all processes agree on."""

    def __init__(self, options: Options, order: Any, shuffle: bool, unit: int | None) -> None:
        if shuffle and not hasattr(options, "random_seed"):
            raise UsageError(
                "To shuffle with several processes, set options.randomSeed for all alike."
            )
        self._order = order
        self._shuffler = torch.Generator().manual_seed(options.random_seed) if shuffle else None
        rank, count = options.Distributed.processId, options.Distributed.numProcesses
        size, extra = (
            divmod(len(order), count) if unit is None else (len(order) // (unit * count) * unit, 0)
        )
        start = rank * size + min(rank, extra)
        self._stretch = range(start, start + size + (rank < extra))

    def __iter__(self) -> Iterator[Any]:
        order = list(self._order)
        if self._shuffler:
            order = torch.randperm(len(order), generator=self._shuffler).tolist()
        return (order[i] for i in self._stretch)

    def __len__(self) -> int:
        return len(self._stretch)


def _rows(batch: Any) -> int:
    if isinstance(batch, Mapping):
        return _rows(next(iter(batch.values())))
    is_record = isinstance(batch, (list, tuple)) and not isinstance(batch[0], (str, bytes))
    return _rows(batch[0]) if is_record else len(batch)


def _rearranged(pieces: Sequence[Any], rows: slice) -> Any:
    """Some rows of the pieces, which are joined first."""
    first = pieces[0]
    if isinstance(first, torch.Tensor):
        return (torch.cat(list(pieces)) if len(pieces) > 1 else first)[rows]
    if isinstance(first, Mapping):
        return {key: _rearranged([piece[key] for piece in pieces], rows) for key in first}
    if not first or isinstance(first[0], (str, bytes)):
        return list(chain.from_iterable(pieces))[rows]
    fields = [_rearranged(field, rows) for field in zip(*pieces, strict=True)]
    return type(first)(*fields) if hasattr(first, "_fields") else type(first)(fields)


def _rebatched(pieces: Iterable[Any], size: int, drop_last: bool) -> Iterator[Any]:
    waiting, count = [], 0
    for piece in pieces:
        waiting.append(piece)
        count += _rows(piece)
        while count >= size:
            yield _rearranged(waiting, slice(size))
            count -= size
            waiting = [_rearranged(waiting, slice(size, None))] if count else []
    if count and not drop_last:
        yield _rearranged(waiting, slice(None))


class DataLoader(data.DataLoader[Any]):
    """Each item has the rows for one call: `batch_size` times the options' three counts."""

    def __init__(
        self,
        options: Options,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        num_workers: int = 0,
        drop_last: bool = True,
        persistent_workers: bool | None = None,
        auto_distributed_partitioning: bool = True,
        mode: DataLoaderMode = DataLoaderMode.Sync,
        async_options: Mapping[str, Any] | None = None,
        rebatched_worker_size: int | None = None,
        batch_sampler: Any = None,
        **kwargs: Any,
    ) -> None:
        frozen(options := given_options(options))
        self.options, self.mode, self._drops_last = options, DataLoaderMode(mode), drop_last
        pieces = options.device_iterations * options.Training.gradient_accumulation
        pieces *= options.replication_factor // options.input_group_size
        self.combinedBatchSize = (
            None if batch_size is None or batch_sampler else batch_size * pieces
        )
        if isinstance(kwargs.get("sampler"), data.DistributedSampler):  # it is a share already
            auto_distributed_partitioning = False
        is_shared = auto_distributed_partitioning and options.Distributed.numProcesses > 1
        self._takes_all = auto_distributed_partitioning and not is_shared
        is_stream = isinstance(dataset, data.IterableDataset)
        if not drop_last and pieces > 1:
            warnings.warn(
                f"With drop_last=False, the last batch may not divide into {pieces}.", stacklevel=2
            )
        if self.mode != DataLoaderMode.Sync:
            num_workers = max(num_workers, 1)
            kwargs.setdefault("prefetch_factor", _buffer_size(async_options or {}))
        persistent = num_workers > 0 if persistent_workers is None else persistent_workers
        kwargs |= {"num_workers": num_workers, "persistent_workers": persistent}

        self._piece_size = None
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or is_shared:
                raise Error(
                    "batch_sampler is mutually exclusive with batch_size, shuffle and "
                    "auto_distributed_partitioning."
                )
            super().__init__(
                dataset, batch_sampler=_Joined(batch_sampler, pieces, drop_last), **kwargs
            )
            return
        size = self.combinedBatchSize
        if is_shared:
            if is_stream:
                raise UsageError(
                    "auto_distributed_partitioning is not supported for an IterableDataset."
                )
            order, unit = (
                kwargs.get("sampler") or range(len(dataset)),
                (size or 1) if drop_last else None,
            )
            kwargs["sampler"], shuffle = _Share(options, order, bool(shuffle), unit), None
        if size and (rebatched_worker_size or size) > size:
            raise UsageError(f"rebatched_worker_size must be at most the combined size, {size}.")
        is_async = self.mode != DataLoaderMode.Sync
        if size and (self.mode == DataLoaderMode.AsyncRebatched or (is_async and not drop_last)):
            self._piece_size, drop_last = rebatched_worker_size or size, False
        super().__init__(
            dataset, self._piece_size or size, shuffle, drop_last=drop_last and bool(size), **kwargs
        )

    def __iter__(self) -> Any:
        if self._takes_all:
            require_still_alone(self.options.Distributed, "DataLoader")
        if self._piece_size and self.combinedBatchSize:
            return _rebatched(super().__iter__(), self.combinedBatchSize, self._drops_last)
        return super().__iter__()

    def __len__(self) -> int:
        if not (self._piece_size and self.combinedBatchSize):
            return super().__len__()
        source: Any = (
            self.dataset if isinstance(self.dataset, data.IterableDataset) else self.sampler
        )
        whole, rest = divmod(len(source), int(self.combinedBatchSize))
        return whole + bool(rest and not self._drops_last)

    @property
    def _combined_batch_size(self) -> int | None:
        return self.combinedBatchSize

    def terminate(self) -> None:
        """Ends the workers that stay between epochs. Iterating again starts new ones."""
        self._iterator = None


def _buffer_size(async_options: Mapping[str, Any]) -> int:
    """The other keywords tune PopTorch's ring buffer, which PyTorch's prefetching replaces."""
    keywords = inspect.signature(AsynchronousDataAccessor).bind((), **async_options)
    keywords.apply_defaults()
    return int(keywords.arguments["buffer_size"])


class _Stream(data.IterableDataset[Any]):
    def __init__(self, source: Iterable[Any]) -> None:
        self._source = source

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source)


def _as_it_is(item: Any) -> Any:
    return item


class AsynchronousDataAccessor:
    """Iterates over anything in a worker process, `buffer_size` items ahead."""

    def __init__(
        self,
        dataset: Iterable[Any],
        buffer_size: int = 3,
        miss_sleep_time_in_ms: float = 0.1,
        load_indefinitely: bool = True,
        early_preload: bool = False,
        sharing_strategy: SharingStrategy = SharingStrategy.ForkServer,
        rebatched_size: int | None = None,
    ) -> None:
        self._dataset, self._rebatched_size = dataset, rebatched_size
        self._source: Any = dataset
        if not getattr(dataset, "num_workers", 0):  # or it has workers that load ahead already
            self._source = data.DataLoader(
                _Stream(dataset),
                None,
                num_workers=1,
                collate_fn=_as_it_is,
                prefetch_factor=buffer_size,
                persistent_workers=True,
            )

    def __iter__(self) -> Iterator[Any]:
        size = self._rebatched_size
        return _rebatched(self._source, size, drop_last=False) if size else iter(self._source)

    def __len__(self) -> int:
        if self._rebatched_size or not isinstance(self._dataset, Sized):
            raise TypeError("The number of items is not known before they are loaded.")
        return len(self._dataset)

    def terminate(self) -> None:
        """Ends the worker. Iterating again starts a new one."""
        self._source._iterator = None
