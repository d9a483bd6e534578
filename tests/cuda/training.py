"""Training scripts for a GPU, each held against eager PyTorch there.

`make test-cuda` runs them on one. `test_binding.py` runs them on a stand-in.
"""

import copy
from operator import attrgetter
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilegrad
from judges import Model, Twins, batched
from own_loop.test_any_optimizer import Counting
from own_loop.with_and_without import compare, gradients, network
from scripts.both_ways import net
from tilegrad_compiler.capture import reading
from tilegrad_compiler.capture.pytorch import devices


def gpu_off():
    """Tensors are where PyTorch says, also with the stand-in."""
    return patch.object(devices, "device_of", attrgetter("device"))


def classifier(gpu, *more):
    forward = lambda self, x, y: (z := self.fc(x), F.cross_entropy(z, y))  # noqa: E731
    return net(forward, fc=network(nn.BatchNorm1d(8), *more)).to(gpu)


def batch(gpu, rows=8):
    return torch.randn(rows, 4, device=gpu), torch.randint(3, (rows,), device=gpu)


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01, eps=1e-3)


@pytest.mark.parametrize("make", [adam, lambda x: torch.optim.SGD(x, 0.1, 0.9), Counting])
def test_the_models_own_weights_train_at_any_size_and_rate(gpu, make):
    twins = Twins(classifier(gpu), make)
    addresses = [x.data_ptr() for x in twins.model.parameters()]
    for rows in (8, 8, 5, 7):
        logits, loss = twins.check(*batch(gpu, rows))
        for optimizer in twins.optimizer, twins.eager_optimizer:
            optimizer.param_groups[0]["lr"] /= 2
    assert addresses == [x.data_ptr() for x in twins.model.parameters()]
    assert logits.device == loss.device == gpu


@pytest.mark.parametrize("mode", ["All", "Final", "Sum"])
def test_device_iterations_and_accumulation(gpu, mode):
    model, data = classifier(gpu), batch(gpu, 24)
    options = batched(3, 2).outputMode(getattr(tilegrad.OutputMode, mode))
    expected, on_host = copy.deepcopy(model).cpu(), [x.cpu() for x in data]
    ours = tilegrad.trainingModel(model, options, adam(model.parameters()))(*data)
    with gpu_off():
        theirs = tilegrad.trainingModel(expected, options, adam(expected.parameters()))(*on_host)
    found = (ours, model.state_dict()), (theirs, expected.state_dict())
    assert_close(*found, check_device=False, rtol=1e-4, atol=1e-5)


def test_a_bad_label_changes_nothing_and_the_next_call_names_it(gpu):
    model, (x, y) = classifier(gpu, nn.Dropout()), batch(gpu)
    step = tilegrad.trainingModel(model, optimizer=(optimizer := adam(model.parameters())))
    step(x, y)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"], step.rng_state))
    assert step(x, y + 3)[1].isnan()
    with pytest.raises(tilegrad.Error, match=r"(?s)Update 2.*out of range.*cross_entropy"):
        step(x, y)
    after = model.state_dict(), optimizer.state_dict()["state"], step.rng_state
    assert_close(after, before, rtol=0, atol=0)
    assert step(x, y)[1].isfinite() and step.rng_state[1] == before[2][1] + 1
    with pytest.raises(tilegrad.Error, match="out of range"):
        tilegrad.inferenceModel(model)(x, y + 3)


def test_a_checkpoint_moves_to_the_cpu_and_back(gpu, tmp_path):
    twins, host = Twins(classifier(gpu), adam), classifier("cpu")
    twins.check(*batch(gpu)), twins.step.saveCheckpoint(tmp_path / "there")
    x, y = batch(gpu)
    with gpu_off():
        other = tilegrad.trainingModel(host, optimizer=adam(host.parameters()))
        other.loadCheckpoint(tmp_path / "there"), other(x.cpu(), y.cpu())
        other.saveCheckpoint(tmp_path / "back")
    twins.eager_optimizer.zero_grad(), twins.eager(x, y)[1].backward(), twins.eager_optimizer.step()
    twins.step.loadCheckpoint(tmp_path / "back"), twins.check(*batch(gpu))
    twins.step.exportOnnx(tmp_path / "served.onnx")
    twins.step.exportTrainingGraph(tmp_path / "step.onnx")


def test_jit_with_masks_values_and_gradients(gpu):
    def script(jit):
        optimizer = adam((model := network().to(gpu)).parameters())

        @jit
        def step(x, y):
            optimizer.zero_grad()
            kept = model(x)[y > 0] + torch.arange(3, device=x.device)
            (loss := kept.square().mean()).backward()
            if loss > 0:
                optimizer.step()
            return kept.detach(), loss.item(), loss.detach().cpu()

        return [step(*batch(gpu)) for _ in range(3)], model.state_dict(), gradients(model)

    compare(script)


def test_branches_on_values_skip_no_draw(gpu):
    def outputs(weight):
        forward = lambda self, x: (y := F.dropout(x), self.fc(y).sum() * weight(x))  # noqa: E731
        step = tilegrad.trainingModel(net(forward).to(gpu), tilegrad.Options().randomSeed(1))
        return [step(torch.full((8, 4), x, device=gpu))[0] for x in (1.0, -1.0) * 4]

    assert_close(outputs(lambda x: 2 if x.mean() > 0 else 1), outputs(lambda _: 1))


def test_where_numpy_rounds_otherwise_the_gpu_decides(gpu, monkeypatch):
    def contrary(steps, inputs, usual=reading.with_numpy):
        return {y: ~x if x.dtype == bool else x for y, x in usual(steps, inputs).items()}

    monkeypatch.setattr(reading, "with_numpy", contrary)
    twins = Twins(net(lambda self, x: self.fc(x).sum() * (2 if x.mean() > 0 else 1)).to(gpu))
    twins.check(torch.ones(2, 4, device=gpu))


def test_a_loop_may_give_indices_and_results(gpu):
    def forward(self, x, rows):
        rows, y = tilegrad.for_loop(2, lambda rows, y: [rows + 1, y * 2], [rows, self.fc(x)])
        return y, y[rows].square().mean()

    twins = Twins(net(forward).to(gpu))
    twins.check(torch.randn(4, 4, device=gpu), torch.tensor([0, 1], device=gpu))


def test_packed_sequences_and_checkpoints(gpu):
    def forward(self, x, lengths):
        x = checkpoint(lambda x: self.fc(x).sin(), x, use_reentrant=False)
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), enforce_sorted=False)
        return rnn.pad_packed_sequence(self.lstm(packed)[0])[0].square().mean()

    twins = Twins(net(forward, lstm=nn.LSTM(4, 3)).to(gpu))
    for lengths in [5, 2, 3], [1, 4, 4]:
        twins.check(torch.randn(5, 3, 4, device=gpu), torch.tensor(lengths, device=gpu))


def test_weights_may_be_interleaved_but_may_not_overlap(gpu):
    def trained(first, second):
        model = Model(lambda self: (self.a * self.b).sum(), a=torch.ones(1), b=torch.ones(1))
        model.to(gpu).a.data, model.b.data = first, second
        return tilegrad.trainingModel(model, optimizer=torch.optim.SGD([model.a, model.b], 1))()

    trained(*(whole := torch.arange(6.0, device=gpu)).view(3, 2).t())
    assert whole.tolist() == [-1, 1] * 3
    with pytest.raises(tilegrad.Error, match="shares memory"):
        trained(whole[:3], whole[2:5])


def test_the_back_end_of_torch_compile(gpu):
    torch.compiler.reset()
    model, data = classifier(gpu), batch(gpu)
    twin = copy.deepcopy(model)
    torch.compile(model, backend="tilegrad")(*data)[1].backward(), twin(*data)[1].backward()
    assert_close((model.state_dict(), gradients(model)), (twin.state_dict(), gradients(twin)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_arguments_and_results(gpu, dtype):
    model = net(lambda self, x: self.fc(x).square().mean()).to(gpu, dtype)
    Twins(model, rtol=2e-2, atol=1e-2).check(torch.randn(8, 4, device=gpu, dtype=dtype))


def test_a_profile_changes_no_weight(gpu):
    twins = Twins(classifier(gpu))
    twins.check(*batch(gpu))
    assert "Gemm" in twins.step.profile().kernels
    twins.check(*batch(gpu))


def test_other_devices_are_refused(gpu):
    with pytest.raises(tilegrad.Error, match="on a GPU, and the options ask for another"):
        tilegrad.trainingModel(classifier(gpu), tilegrad.Options().useIpuModel(True))(*batch(gpu))


def test_products_in_16_bits(gpu):
    layers = nn.Sequential(nn.Conv1d(2, 4, 2), nn.Flatten(), nn.Linear(12, 3), nn.Softmax(1))
    model = net(lambda self, x: self.fc(x).square().mean(), fc=layers).to(gpu, torch.float16)
    Twins(model, rtol=1e-2, atol=1e-3).check(torch.randn(8, 2, 4, device=gpu).half())
