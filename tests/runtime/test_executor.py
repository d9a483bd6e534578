"""The executor as users see it: calls, the host model, and the lifecycle."""

import copy
import io
import pickle
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from onnxruntime.capi import _pybind_state
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, Twins, check_training, regression

Pair = namedtuple("Pair", "first second")


@dataclass
class Outcome:
    parts: dict
    loss: torch.Tensor


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(2))

    def forward(self, batch, pair, scale=1.0, *, w=None):
        y = (batch["a"] - batch["b"][0] + pair.second) * self.w * scale + (0 if w is None else w)
        return Outcome({"y": [y, None, "text"], "pair": Pair(pair.first, self.w)}, y.sum())


def network():
    return regression(
        nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 2))
    )


def batch(size=8):
    return torch.randn(size, 3), torch.randn(size, 2)


def test_nested_and_keyword_arguments_and_results():
    model = Nested()
    step = tilegrad.trainingModel(model)
    a, b, c, d = torch.randn(4, 2)
    for args, kwargs in [
        (({"a": a, "b": [b]}, Pair(c, d)), {}),
        (({"b": [b], "a": a}, Pair(c, d), 2.0), {}),
        (({"b": [b], "a": a},), {"w": a, "scale": 3.0, "pair": Pair(d, c)}),
        (({"a": a, "b": [b]}, Pair(c, d), 2.0), {}),
    ]:
        expected, actual = copy.deepcopy(model)(*args, **kwargs), step(*args, **kwargs)
        assert type(actual) is Outcome and type(actual.parts["pair"]) is Pair
        assert actual.parts["y"][1:] == [None, "text"]
        assert_close(actual.parts["pair"], expected.parts["pair"])
        assert_close((actual.parts["y"][0], actual.loss), (expected.parts["y"][0], expected.loss))


@pytest.mark.parametrize(
    ("args", "kwargs", "kind", "phrase"),
    [
        ((1,), {}, tilegrad.Error, "Mandatory parameter pair missing"),
        ((1, 2, 3, 4), {}, AssertionError, "Too many arguments provided"),
        ((1, 2), {"other": 3}, AssertionError, "other is not a valid parameter"),
        ((1, 2), {"pair": 3}, AssertionError, "pair was passed more than once"),
    ],
)
def test_a_call_that_does_not_fit_forward(args, kwargs, kind, phrase):
    with pytest.raises(kind, match=phrase):
        tilegrad.trainingModel(Nested())(*args, **kwargs)


def test_a_short_last_batch_shares_the_state():
    twins = Twins(network(), torch.optim.Adam)
    for size in (8, 8, 3, 8, 3):
        twins.check(*batch(size))
    assert len(twins.step._jitted.programs) == 2


def test_constant_recompiling_warns_and_stays_bounded():
    step = tilegrad.inferenceModel(Model(lambda m, x, k: x.repeat(k).sum()))
    with pytest.warns(UserWarning, match=r"(?s)compiled 17 times.*expected 15 but got 16"):
        assert [step(torch.tensor(2.0), k).item() for k in range(20)] == list(range(0, 40, 2))
    assert len(step._jitted.programs) == 16


def test_inputs_may_be_strided_and_are_written_back():
    step = tilegrad.inferenceModel(Model(lambda m, x: x.mul_(2).sum(0)))
    x = torch.arange(6.0).view(2, 3)
    assert step(x.t()).tolist() == [6, 24]
    assert x.tolist() == [[0, 2, 4], [6, 8, 10]]


def test_results_are_fresh_tensors_that_behave_as_plain_ones():
    step = tilegrad.trainingModel(network())
    loss = step(*batch())
    kept = loss.clone()
    step(*batch())
    assert torch.equal(loss, kept) and not loss.requires_grad
    assert (f"{loss:.3f}", repr(loss), type(loss + 1)) == (f"{kept:.3f}", repr(kept), torch.Tensor)
    assert reloaded(loss) == copy.deepcopy(loss) == kept
    with pytest.raises(tilegrad.Error, match=r"backward\(\) cannot be called explicitly"):
        loss.backward()


def reloaded(anything):
    torch.save(anything, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_the_host_model_is_current_however_it_is_read():
    model, data = network(), batch()
    early_reference, evaluator = model.body[0].weight, tilegrad.inferenceModel(model.body)
    twins = Twins(model)
    for _ in range(2):
        twins.both(nn.Module.train)
        twins.check(*batch())
        twins.both(nn.Module.eval)
        assert_close(early_reference, twins.eager.body[0].weight)
        assert_close(twins.step.body[1].running_var, twins.eager.body[1].running_var)
        assert_close(reloaded(twins.step.state_dict()), twins.eager.state_dict())
        assert_close(model(*data), twins.eager(*data))
        assert_close(evaluator(data[0]), twins.eager.body(data[0]))


def replace_data(m):
    m.body[0].weight.data = torch.full((4, 3), 0.25).tril()


def make_strided(m):
    m.body[0].weight.data = m.body[0].weight.data.t().contiguous().t()


def write_through_numpy(m):
    m.body[2].bias.detach().numpy()[0] = 5


@pytest.mark.parametrize(
    "edit",
    [
        replace_data,
        make_strided,
        write_through_numpy,
        lambda m: m.body[2].weight.data.mul_(2),
        lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
        lambda m: setattr(m.body[1], "running_mean", torch.ones(4)),
        lambda m: setattr(m.body[1], "eps", 0.5),
        lambda m: m.body[1].eval(),
        lambda m: m.body.append(nn.Tanh()),
    ],
)
def test_host_edits_reach_the_next_call(edit):
    twins = check_training(network(), *batch(), steps=1)
    twins.both(edit)
    for _ in range(2):
        twins.check(*batch())


def test_a_change_of_dtype_is_followed():
    twins = check_training(network(), *batch(), steps=1)
    twins.both(nn.Module.double)
    assert twins.check(*(x.double() for x in batch())).dtype == torch.float64


def test_autograd_sees_that_a_step_changed_the_weights():
    model = network()
    stale = model(*batch())
    tilegrad.trainingModel(model)(*batch())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_a_step_is_one_run_on_the_hosts_own_storage(monkeypatch):
    twins, runs = check_training(network(), *batch(), make_optimizer=torch.optim.Adam), []
    run = _pybind_state.InferenceSession.run_with_iobinding
    monkeypatch.setattr(
        _pybind_state.InferenceSession, "run_with_iobinding", lambda *a: runs.append(run(*a))
    )
    twins.check(*batch())
    assert len(runs) == 1
    bound = twins.step._jitted.programs[0].loaded.executable._bound
    assert bound["body.0.weight"].ctypes.data == twins.model.body[0].weight.data_ptr()


@pytest.mark.parametrize("label", [4, -1])
def test_a_failed_step_changes_nothing(label):
    def forward(m, x, y):
        return F.cross_entropy(m.body(x), y)

    body = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
    twins = check_training(Model(forward, body=body), torch.randn(3, 3), torch.tensor([0, 1, 2]))
    with pytest.raises(tilegrad.Error, match=r"(?s)out of range.*F.cross_entropy"):
        twins.step(torch.randn(3, 3), torch.tensor([0, label, 1]))
    twins.check(torch.randn(3, 3), torch.tensor([3, 1, 2]))


def test_lifecycle():
    twins = Twins(model := network(), torch.optim.Adam)
    step = twins.step
    assert not step.isCompiled() and step.model is model and repr(step) == repr(model)
    with pytest.raises(tilegrad.Error, match="has not been compiled or has been destroyed"):
        step.copyWeightsToHost()
    step.compile(*batch())
    assert step.isCompiled() and not twins.optimizer.state
    twins.check(*batch())
    step.copyWeightsToHost()
    step.copyWeightsToDevice()
    step.destroy()
    with pytest.raises(tilegrad.Error, match="has not been compiled or has been destroyed"):
        step.copyWeightsToDevice()
    twins.check(*batch())


def test_on_an_ipu_a_model_has_one_live_trainer():
    wrap = partial(tilegrad.trainingModel, options=tilegrad.Options().useIpuModel(True))
    step = wrap(model := network())
    with pytest.raises(RuntimeError, match="Model has already been wrapped"):
        wrap(step)
    step.destroy()
    second = wrap(model)
    with pytest.raises(RuntimeError, match=r"cannot be multiplied|reduction dim"):
        second(torch.ones(2, 9), torch.ones(2, 2))
    assert wrap(model)(*batch()).isfinite()


def test_the_model_borrows_two_methods_that_its_copies_lack():
    step = tilegrad.trainingModel(model := network())
    step(*batch())
    assert model.copyWeightsToHostIfNeeded() is False
    assert copy.deepcopy(model).destroy is None
    model.destroy()
    assert not step.isCompiled()
    assert not hasattr(model, "destroy")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_wrapped_model_is_plain_to_pickle_and_to_pytorchs_compilers(monkeypatch):
    # torch.compile turns this off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    step = tilegrad.trainingModel(model := nn.Linear(2, 1))
    assert b"tilegrad" not in pickle.dumps(model)
    assert_close(torch.jit.script(model)(x := torch.ones(2)), step.model(x))
    assert_close(torch.compile(model, backend="eager")(x), step.model(x))


def test_a_model_keeps_a_destroy_of_its_own():
    model = network()
    model.destroy = own = lambda: None
    tilegrad.trainingModel(model).destroy()
    assert model.destroy is own


def test_options_freeze_when_used():
    options = tilegrad.Options().randomSeed(3)
    step = tilegrad.inferenceModel(network(), options)
    for frozen in (options, step.options):
        with pytest.raises(AttributeError, match="Can't modify frozen Options"):
            frozen.randomSeed(4)
    assert (options.clone().randomSeed(4).random_seed, step.options.random_seed) == (4, 3)
    with pytest.raises(AssertionError, match="Unexpected type"):
        tilegrad.Options().randomSeed("3")
    with pytest.raises(tilegrad.Error, match="Invalid type"):
        tilegrad.inferenceModel(network(), {})


def test_importing_tilegrad_is_light():
    code = "import sys, tilegrad; print(sorted({'torch', 'onnx_ir'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_profile_names_layers_and_kernels_and_changes_nothing():
    model = regression(nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 1)))
    (step := tilegrad.trainingModel(model))(torch.randn(300, 300), torch.randn(300, 1))
    before, profile = copy.deepcopy(model.state_dict()), step.profile()
    assert {"body.0, forward", "body.0, backward", "body.1.weight, update"} <= profile.layers.keys()
    assert sum(profile.layers.values()) == pytest.approx(sum(profile.kernels.values()))
    assert profile.kernels["Product"] > 0 and "Product" in str(profile)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_explain_gives_each_program_with_its_cause_and_the_users_lines():
    step = tilegrad.trainingModel(
        model := Model(lambda m, x: (m.w * x).sum() * m.gain, w=torch.ones(()), gain=1)
    )
    assert step.explain() == "Nothing has been compiled."
    step(torch.ones(2))
    step(torch.ones(3))
    model.gain = 2
    step(torch.ones(3))
    step.setOptimizer(torch.optim.Adam(model.parameters()))
    step(torch.ones(3))
    lines = step.explain().splitlines()
    assert [line.split(",")[0] for line in lines if line[0] != " "] == [
        f"Program {n}" for n in "1234"
    ]
    assert "test_executor.py" in lines[0] and lines[0].endswith("step(torch.ones(2))")
    assert lines[2].endswith("expected torch.Size([2]) but got torch.Size([3]).")
    assert "Model.gain: expected 1 but got 2" in lines[4] and "* m.gain" in lines[4]
    assert "optimizer" in lines[6] and "AdamUpdate" in lines[6]


def test_a_profile_tells_whether_the_work_is_split():
    def serial_share(size):
        (step := tilegrad.inferenceModel(nn.LayerNorm(size)))(torch.randn(size, size))
        return step.profile().serial_share

    assert 0 <= serial_share(300) < 1 == serial_share(8)
