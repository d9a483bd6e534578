"""Two real processes on loopback. Run as a script, this file is one of them."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, Twins, sgd
from tilegrad import popdist
from tilegrad_compiler.training import collectives


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 1))

    def forward(self, x):
        return nn.functional.mse_loss(self.body(x), x.sum(1, keepdim=True))


SAMPLES = torch.randn(48, 3, generator=torch.Generator().manual_seed(0))


def wrapped(options, seed):
    torch.manual_seed(seed)
    model = Network()
    options.deviceIterations(2)
    optimizer = tilegrad.optim.AdamW(model.parameters(), 0.01, eps=1e-3, max_grad_norm=0.5)
    return tilegrad.trainingModel(model, options, optimizer)


def work(folder, is_doomed):
    collectives.BUCKET_BYTES = 64
    rank, options = popdist.getInstanceIndex(), popdist.poptorch.Options()
    step = wrapped(options, seed=rank)
    for batch in tilegrad.DataLoader(options, SAMPLES, 4):
        step(batch)
        if is_doomed and rank:
            os.kill(os.getpid(), 9)
    assert popdist.execute_on_instances({1}, int, "7") == (7 if rank else None)
    torch.save(step.state_dict(), f"{folder}/{rank}.pt")


def train_two_heads(rank, folder):
    """One of two that `spawn` starts. No variable says so, and the group takes no CPU tensors."""
    options, model = tilegrad.Options(), two_heads(seed=rank)
    step = tilegrad.trainingModel(model, options, sgd(model.parameters()))
    early_loader = tilegrad.DataLoader(options, SAMPLES, 4)
    (early := tilegrad.trainingModel(two_heads(0)))(SAMPLES)
    torch.distributed.init_process_group(
        "cuda:gloo", f"file://{folder}/meeting", rank=rank, world_size=2
    )
    for late in (lambda: iter(early_loader), lambda: early(SAMPLES)):
        with pytest.raises(tilegrad.Error, match="set up for one process, and now there are 2"):
            late()
    assert (popdist.getInstanceIndex(), popdist.getNumInstances()) == (rank, 2)
    assert popdist.isPopdistEnvSet() and tilegrad.Options().Distributed.disable().numProcesses == 1

    first, last = tilegrad.DataLoader(options, SAMPLES[:15], 4, drop_last=False)
    step(first)
    assert rank or step.profile().kernels
    step(last)  # only one of them has a short batch
    with pytest.raises(tilegrad.Error, match=r"only process 1 has the gradient of b\.bias"):
        step(first, "ab"[rank])
    step(first, "b"), step(first)
    with pytest.raises(tilegrad.Error, match=r"only process 0 has the gradient of b\.bias"):
        step(first, "ba"[rank])  # both have both programs by now
    torch.save(model.state_dict(), f"{folder}/{rank}.pt")

    for (edit, kind), difference in {
        (lambda m: m.a.bias.requires_grad_(not rank), sgd): r"0 has the gradient of a\.bias",
        (lambda m: m, [sgd, torch.optim.Adam][rank]): r"1 has the gradient .* for Adam",
        (lambda m: setattr(m, "b", nn.Linear(2 + rank, 3 - rank)), sgd): r"1 has the tensor b\.",
        (lambda m: setattr(m, "c", [nn.Tanh, nn.ReLU][rank]()), sgd): "1 has the layer c, ReLU",
    }.items():
        edit(model := two_heads(seed=rank))
        with pytest.raises(tilegrad.Error, match=f"only process {difference}"):
            tilegrad.trainingModel(model, optimizer=kind(model.parameters()))(first)
        assert_close(model.a.weight, two_heads(seed=rank).a.weight, rtol=0, atol=0)
    torch.distributed.destroy_process_group()


def two_heads(seed):
    torch.manual_seed(seed)
    heads = {name: nn.Linear(3, 3) for name in "ab"}
    return Model(lambda m, x, head="a": getattr(m, head)(x).square().mean(), **heads)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
LOOPBACK["PYTHONPATH"] = os.pathsep.join(sys.path)


def test_two_processes_equal_one_with_the_same_global_batch(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([*launcher, __file__, tmp_path], env=LOOPBACK, check=True, timeout=200)
    step = wrapped(tilegrad.Options().replicationFactor(2), seed=0)
    for batch in SAMPLES.view(2, 6, 4, 3).transpose(0, 1).reshape(3, 16, 3):
        step(batch)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, step.state_dict())
    assert_close(first, second, rtol=0, atol=0)


def test_when_one_is_killed_the_other_says_so(tmp_path):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    command = [sys.executable, __file__, tmp_path, "doomed"]
    survivor, doomed = (
        subprocess.Popen(
            command, env=LOOPBACK | place | {"RANK": rank}, stderr=subprocess.PIPE, text=True
        )
        for rank in "01"
    )
    assert "Another process has died" in survivor.communicate(timeout=200)[1]
    doomed.communicate()
    assert (survivor.returncode, doomed.returncode) == (1, -9)


def test_a_group_that_the_script_starts_trains_together_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo"), monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TILEGRAD_DISTRIBUTED_TIMEOUT", "100")
    torch.multiprocessing.spawn(train_two_heads, (tmp_path,), nprocs=2)
    model = two_heads(seed=0)
    optimizer, first, last = sgd(model.parameters()), (0, 4, 8, 12), (4, 8, 12, 15)
    for (a, b, c, d), head in (first, "a"), (last, "a"), (first, "b"), (first, "a"):
        optimizer.zero_grad()
        ((model(SAMPLES[a:b], head) + model(SAMPLES[c:d], head)) / 2).backward()
        optimizer.step()
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict())


def test_distributed_data_parallel_is_refused_and_its_module_trains(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        twins = Twins(two_heads(0))
        parallel = nn.parallel.DistributedDataParallel(twins.model)
        with pytest.raises(tilegrad.Error, match=r"(?s)Pass its `\.module`.*test_distributed.py"):
            tilegrad.trainingModel(nn.Sequential(parallel))(SAMPLES)
        twins.check(SAMPLES)
    finally:
        torch.distributed.destroy_process_group()


def test_without_a_launcher():
    assert not popdist.isPopdistEnvSet()
    assert (popdist.getInstanceIndex(), popdist.getNumTotalReplicas(), popdist.init()) == (
        0,
        1,
        None,
    )
    options = popdist.poptorch.Options(ipus_per_replica=2)
    for setter in (
        options.useIpuId,
        options.replicationFactor,
        options.clone().Distributed.disable,
    ):
        with pytest.raises(RuntimeError, match=r"Cannot call `\w+` with popdist.poptorch.Options"):
            setter()
    (options := tilegrad.Options()).Distributed.configureProcessId(1, 2)
    with pytest.raises(tilegrad.Error, match="Start the script with torchrun"):
        wrapped(options, 0)(SAMPLES)


def test_popdist_reads_what_the_launcher_says(monkeypatch):
    variables = {"WORLD_SIZE": "4", "RANK": "3"}
    variables |= {"OMPI_COMM_WORLD_SIZE": "1", "OMPI_COMM_WORLD_RANK": "0"}  # mpirun -n 1 torchrun
    variables |= {"POPDIST_NUM_LOCAL_REPLICAS": "2", "POPDIST_NUM_IPUS_PER_REPLICA": "5"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    asked = ("InstanceIndex", "NumInstances", "NumLocalReplicas", "NumTotalReplicas")
    assert [getattr(popdist, f"get{name}")() for name in asked] == [3, 4, 2, 8]
    assert popdist.isPopdistEnvSet() and popdist.getNumIpusPerReplica() == 5
    options = popdist.poptorch.Options()
    assert (options.replication_factor, options.Distributed.processId) == (2, 3)
    for name in ("configureProcessId", "setEnvVarNames"):
        with pytest.raises(RuntimeError, match=f"Cannot call `{name}`"):
            getattr(options.Distributed, name)(0, 1)


if __name__ == "__main__":
    work(sys.argv[1], "doomed" in sys.argv)
