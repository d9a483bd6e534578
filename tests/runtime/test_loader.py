import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import BatchSampler, IterableDataset, get_worker_info

import tilegrad
from judges import batched, regression
from tilegrad import DataLoader, DataLoaderMode

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create", "ignore:With drop_last"
)


def listed(loader):
    return [batch.tolist() for batch in loader]


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 14, worker.num_workers) if worker else range(14))

    def __len__(self):
        return 14


@pytest.mark.parametrize("mode", DataLoaderMode)
@pytest.mark.parametrize("drop_last", [True, False])
def test_every_mode_gives_the_same_batches_in_every_epoch(mode, drop_last):
    samples = [{"x": (torch.tensor([i, -i]), i), "name": str(i)} for i in range(27)]
    settings = {"drop_last": drop_last, "mode": mode, "rebatched_worker_size": 5}
    loader = DataLoader(batched(2, 3), samples, 2, async_options={"buffer_size": 2}, **settings)
    expected = list(torch.utils.data.DataLoader(samples, 12, drop_last=drop_last))
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert (loader.combinedBatchSize, len(loader)) == (12, len(expected))
    for _ in range(2):
        for got, want in zip(loader, expected, strict=True):
            assert_close(got["x"], want["x"])
            assert got["name"] == want["name"]
        loader.terminate()


@pytest.mark.parametrize(
    ("mode", "count"), [(DataLoaderMode.Async, 8), (DataLoaderMode.AsyncRebatched, 12)]
)
def test_rebatching_loses_no_remainder_per_worker(mode, count):
    batches = listed(DataLoader(batched(2), Stream(), 2, num_workers=2, mode=mode))
    assert {len(batch) for batch in batches} == {4} and len(
        {x for b in batches for x in b}
    ) == count


def test_a_batch_sampler_gives_micro_batches():
    sampler, options = BatchSampler(range(23, -1, -1), 2, False), batched(3, 2)
    loader = DataLoader(options, range(24), batch_sampler=sampler)
    assert listed(loader) == [list(range(23, 11, -1)), list(range(11, -1, -1))]
    assert loader.options is options and len(loader) == 2
    with pytest.raises(tilegrad.Error, match="mutually exclusive"):
        DataLoader(options, range(24), shuffle=True, batch_sampler=sampler)


def test_input_groups_and_no_batching():
    options = batched(1, 1, 4).inputReplicaGrouping(2, tilegrad.CommGroupType.Consecutive)
    assert listed(DataLoader(options, range(5))) == [[0, 1], [2, 3]]
    assert list(DataLoader(options, range(3), batch_size=None)) == [0, 1, 2]


def of_process(rank, seed=None):
    options = batched(2) if seed is None else batched(2).randomSeed(seed)
    options.Distributed.configureProcessId(rank, 2)
    return options


def test_processes_get_their_own_shares():
    assert [listed(DataLoader(of_process(r), range(7))) for r in (0, 1)] == [[[0, 1]], [[2, 3]]]
    shares = [listed(DataLoader(of_process(r), range(7), drop_last=False)) for r in (0, 1)]
    assert shares == [[[0, 1], [2, 3]], [[4, 5], [6]]]
    assert len(DataLoader(of_process(1), range(7), auto_distributed_partitioning=False)) == 3
    loaders = [DataLoader(of_process(r, seed=3), range(20), shuffle=True) for r in (0, 1)]
    epochs = [torch.cat([*loaders[0], *loaders[1]]).tolist() for _ in range(2)]
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1]) == list(range(20))
    for dataset, shuffle, phrase in [
        (range(4), True, "randomSeed"),
        (Stream(), None, "IterableDataset"),
    ]:
        with pytest.raises(AssertionError, match=phrase):
            DataLoader(of_process(0), dataset, shuffle=shuffle)


def test_the_accessor_wraps_anything():
    loader = tilegrad.AsynchronousDataAccessor(DataLoader(batched(2), range(6)))
    assert listed(loader) == listed(loader) == [[0, 1], [2, 3], [4, 5]] and len(loader) == 3
    loader.terminate()
    pairs = [torch.ones(2)] * 3
    assert listed(tilegrad.AsynchronousDataAccessor(pairs, rebatched_size=4)) == [[1] * 4, [1] * 2]


def test_a_distributed_samplers_share_is_not_shared_again():
    (options := tilegrad.Options()).Distributed.configureProcessId(1, 2)
    sampler = torch.utils.data.DistributedSampler(rows := torch.arange(8), 2, 1)
    loader = tilegrad.DataLoader(options, rows, 2, sampler=sampler)
    assert torch.cat(list(loader)).tolist() == list(sampler)


def test_forked_workers_and_a_compiled_model_get_along():
    options, data = batched(2), [(torch.ones(2), torch.zeros(2))] * 16
    step = tilegrad.trainingModel(regression(nn.Linear(2, 2)), options)
    first = step(torch.ones(4, 2), torch.zeros(4, 2))
    loader = DataLoader(options, data, 2, num_workers=2, persistent_workers=False)
    losses = [step(*batch) for _ in range(2) for batch in loader]
    assert len(losses) == 8 and losses[-1] < first


def test_defaults_and_misuse():
    options = batched(2)
    assert listed(DataLoader(options, range(5))) == [[0, 1], [2, 3]]
    persistence = [DataLoader(options, [0], num_workers=n).persistent_workers for n in (0, 1)]
    assert persistence == [False, True]
    with pytest.warns(UserWarning, match="last batch may not divide into 2"):
        DataLoader(options, range(5), drop_last=False)
    with pytest.raises(AssertionError, match="at most the combined size, 2"):
        DataLoader(options, range(5), mode=DataLoaderMode.AsyncRebatched, rebatched_worker_size=3)
    for given, settings in ((options, {"batch_size": 2}), (of_process(0), {})):
        with pytest.raises(tilegrad.Error, match="mutually exclusive"):
            DataLoader(given, range(4), batch_sampler=[[0], [1]], **settings)


def test_async_options_are_the_accessors_keywords():
    def depth(**given):
        loader = DataLoader(batched(), [0], mode=DataLoaderMode.Async, async_options=given)
        return loader.prefetch_factor

    sharing = tilegrad.SharingStrategy.SharedMemory
    assert depth(load_indefinitely=False, miss_sleep_time_in_ms=0, sharing_strategy=sharing) == 3
    assert depth(buffer_size=7, early_preload=True) == 7
    with pytest.raises(TypeError, match="speed"):
        depth(speed=1)
