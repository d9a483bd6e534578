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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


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
