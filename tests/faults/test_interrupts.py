"""Ctrl-C leaves whole updates only, and the model and PyTorch as they were."""

import gc
import signal
import sys
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

import tilegrad
from judges import Model, check_training, regression
from tilegrad_compiler.core.values import current_interpreter

ctrl_c = partial(signal.raise_signal, signal.SIGINT)


@pytest.fixture(autouse=True)
def usual_handler():
    """A process in the background starts with Ctrl-C ignored."""
    old = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, old) is signal.default_int_handler


class Counter(nn.Module):
    """Every update adds one to each weight, and to the buffer."""

    def __init__(self, layer=None):
        super().__init__()
        self.plain = nn.Parameter(torch.zeros(200, 200))
        self.strided = nn.Parameter(torch.zeros(200, 200).t())
        self.register_buffer("count", torch.zeros(()))
        self.layer = layer or nn.Identity()

    def forward(self, x):
        self.count += 1
        return -((self.plain + self.strided) * self.layer(x)).sum()


@pytest.fixture
def ctrl_c_soon():
    """By a timer of the processor's time."""
    old = signal.signal(signal.SIGVTALRM, lambda *_: ctrl_c())
    yield lambda seconds: signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, old)


def whole_updates(model, optimizer):
    count = model.count.item()
    assert (model.plain == count).all() and (model.strided == count).all()
    assert {state["step"].item() for state in optimizer.state.values()} == {count}
    return count


def counting(model):
    return torch.optim.Adam(model.parameters(), lr=1, betas=(0.0, 0.0), eps=0)


@pytest.mark.parametrize("calls_host", [False, True])
def test_ctrl_c_stops_many_device_iterations(options, ctrl_c_soon, calls_host):
    model, x = Counter(calls_host and tilegrad.CPU(nn.Identity(), "host")), torch.ones(100_000)
    step = tilegrad.trainingModel(model, options(len(x)), optimizer := counting(model))
    step.compile(x)
    counts = [0]
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            ctrl_c_soon(0.2)
            step(x)
        counts.append(whole_updates(model, optimizer))
    assert 0 < counts[1] < counts[2] < len(x)


def interrupted_at_each_place(action, functions=None):
    """Runs `action` anew for each place where one of `functions`, or any, is called or returns."""
    tried = set()

    def interrupt(frame, event, _):
        if functions is None or frame.f_code.co_name in functions:
            place = event, frame.f_code, frame.f_lineno, frame.f_back.f_code, frame.f_back.f_lineno
            if event != "c_call" and place not in tried and len(tried) == count:
                tried.add(place)
                sys.setprofile(None)
                ctrl_c()

    while True:
        count, raised = len(tried), []
        # Python itself drops an exception that lands in a finaliser.
        with patch("sys.unraisablehook", lambda lost, into=raised: into.append(lost.exc_type)):
            try:
                sys.setprofile(interrupt)
                action()
            except KeyboardInterrupt:
                raised.append(KeyboardInterrupt)
            finally:
                sys.setprofile(None)
        assert raised == [KeyboardInterrupt] * (len(tried) - count)
        if not raised:
            break
        yield
    assert count > 10


@pytest.mark.parametrize("back_end", ["onnxruntime", "simulator", "provider"])
def test_ctrl_c_at_any_moment_of_a_step(back_end):
    model, x, options = Counter(), torch.ones(1), tilegrad.Options()
    options.useIpuModel(back_end == "simulator")
    if back_end == "provider":
        options.useExecutionProviders([("CPUExecutionProvider", {})])
    (step := tilegrad.trainingModel(model, options, optimizer := counting(model)))(x)
    for _ in interrupted_at_each_place(lambda: step(x)):
        whole_updates(model, optimizer)


def test_ctrl_c_while_a_checkpoint_loads_leaves_the_old_state_or_the_new(tmp_path):
    model, x, path = Counter(), torch.ones(1), tmp_path / "state.safetensors"
    (step := tilegrad.trainingModel(model, optimizer=(optimizer := counting(model))))(x)
    step.saveCheckpoint(path)
    for _ in interrupted_at_each_place(lambda: step.loadCheckpoint(path)):
        whole_updates(model, optimizer)
        step(x)


def switches(model):
    return (
        torch.is_grad_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._is_torch_function_enabled(),
        str(torch._C._dispatch_tls_local_include_set()),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch.backends.mha.get_fastpath_enabled(),
        torch.manual_seed,
        nn.BatchNorm1d.forward,
        gc.isenabled(),
        current_interpreter(),
        tilegrad.isRunningOnIpu(),
        [id(x) for x in model.state_dict(keep_vars=True).values()],
    )


def test_ctrl_c_in_a_host_call_switches_nothing():
    model = Model(lambda m, x: tilegrad.CPU(m.layer, "host")(x).sum(), layer=nn.Linear(3, 3))
    (step := tilegrad.trainingModel(model))(x := torch.ones(2, 3))
    before = switches(model)
    for _ in interrupted_at_each_place(lambda: step(x)):
        assert switches(model) == before


def compile_step(model, *args):
    tilegrad.trainingModel(model).compile(*args)


@pytest.mark.parametrize("use", [compile_step, tilegrad.verify])
def test_ctrl_c_while_compiling_switches_nothing(use):
    model, x = regression(nn.Linear(3, 3)), torch.ones(2, 3)
    use(model, x, x)
    before = switches(model)
    for _ in interrupted_at_each_place(lambda: use(model, x, x), ("__enter__", "__exit__")):
        assert switches(model) == before
    check_training(model, x, x)


def test_ctrl_c_stops_a_trace_at_the_next_operator():
    def forward(m, x):
        ctrl_c()
        x = x + 1
        pytest.fail("The trace went on.")

    with pytest.raises(KeyboardInterrupt):
        tilegrad.inferenceModel(Model(forward))(torch.ones(1))


def test_a_second_ctrl_c_does_not_wait():
    def forward(m, x):
        ctrl_c()
        ctrl_c()
        pytest.fail("The trace went on.")

    with pytest.raises(KeyboardInterrupt):
        tilegrad.inferenceModel(Model(forward))(torch.ones(1))
