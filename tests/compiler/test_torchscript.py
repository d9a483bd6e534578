"""TorchScript layers and functions inside a model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, check_training

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def stopped(x: torch.Tensor, gain: float = 2.0, shift: float = 0.0):
    with torch.no_grad():
        factor = x.cos()
    return (
        x.sin() * x.detach() * factor * gain + x.data + torch.tensor([shift]) + torch.tensor(gain)
    )


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.gain = nn.Linear(3, 3), nn.BatchNorm1d(3), 1.0
        self.register_buffer("mean", torch.zeros(3))
        self.last = torch.zeros(3).double()

    def forward(self, x):
        y = self.norm(F.gelu(self.fc(x))) * self.gain + self.mean + self.last
        if self.training:
            self.mean = self.mean * 0.5 + y.detach().mean(0)
            self.last = y.detach()[0] * 0.5
        return stopped(y)


def check_against_its_twin(make, edits=()):
    """Copies of a script's parameters are no leaves, so the twin is made anew."""
    models, x = [], torch.randn(4, 3).double()
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Model(lambda m, x: m.layer(x).sin().mean(), layer=make()))
        for _ in range(3):  # which optimizes it
            models[-1](x)
    optimizers = [torch.optim.SGD(model.parameters(), 1e-3) for model in models]
    step = tilegrad.trainingModel(models[0], optimizer=optimizers[0])
    optimizer = optimizers[1]
    for edit in (id, id, *edits):
        list(map(edit, models))
        optimizer.zero_grad()
        (loss := models[1](x)).backward()
        optimizer.step()
        assert_close(step(x), loss)
        assert_close(*(model.state_dict() for model in models))


def test_a_scripted_layer_keeps_its_state_and_follows_its_attributes():
    edits = [lambda m: setattr(m.layer, "gain", 3.0), lambda m: m.layer.norm.eval(), nn.Module.eval]
    check_against_its_twin(lambda: torch.jit.script(Layer().double()), edits)


def test_a_traced_layer():
    def make():
        attention = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0)
        layers = nn.Sequential(nn.BatchNorm1d(3), nn.Conv1d(4, 4, 2, padding=1), attention)
        return torch.jit.trace(layers.double(), torch.randn(4, 3).double(), check_trace=False)

    check_against_its_twin(make)


@pytest.mark.parametrize("is_traced", [False, True])
def test_a_function_that_has_run_before(is_traced):
    w = torch.randn(3, requires_grad=True)
    function = torch.jit.trace(stopped, w) if is_traced else torch.jit.script(stopped)
    keywords = {} if is_traced else {"shift": 1.0}
    for _ in range(3):
        function(w, **keywords).sum().backward()
    check_training(Model(lambda m: function(m.w, **keywords).square().mean(), w=w.detach()))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 2)

    def forward(self, x):
        return F.cross_entropy(self.lstm(x[:, None])[0][:, 0], torch.tensor([0, 1, 1, 0]))


def test_a_scripted_recurrent_layer():
    check_against_its_twin(lambda: torch.jit.script(Recurrent().double()))


def branching(x: torch.Tensor):
    return x if bool(x.sum() > 0) else -x


def test_an_error_keeps_its_words_and_its_line():
    script, options = torch.jit.script(branching), tilegrad.Options().useIpuModel(True)
    with pytest.raises(tilegrad.Error, match=r"(?s)reads a tensor's value.*test_torchscript"):
        tilegrad.inferenceModel(Model(lambda m, x: script(x)), options)(torch.ones(2))


def test_a_script_may_branch_on_values_and_take_any_size():
    script = torch.jit.script(branching)
    step = tilegrad.inferenceModel(Model(lambda m, x: script(x)))
    for x in (torch.ones(2), -torch.ones(2), torch.ones(3), -torch.ones(4), torch.ones(1)):
        assert step(x).equal(branching(x))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_counter_in_a_script_is_refused():
    model = Model(lambda m, x: m.layer(x), layer=torch.jit.script(Counting()))
    with pytest.raises(tilegrad.Error, match=r"(?s)its attribute calls.*test_torchscript"):
        tilegrad.inferenceModel(model)(torch.ones(2))
    assert model.layer.calls == 0
