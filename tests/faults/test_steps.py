"""A step that fails or is interrupted leaves whole updates only, on both back ends."""

import copy
import pickle
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import tilegrad
from judges import Model, Summed, Twins, check_training, regression


class Picky(nn.Module):
    def forward(self, x):
        if x.max() > 1000:
            raise OSError("too large")
        return x


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 3))
        self.on_host = tilegrad.CPU(Picky(), "picky")

    def forward(self, x, tokens, labels):
        return F.cross_entropy(self.body(self.table(tokens) + self.on_host(x)), labels)


def batch(**changes):
    good = {"x": torch.randn(6, 4), "tokens": torch.randint(5, (6,))}
    return good | {"labels": torch.randint(3, (6,))} | changes


def everything(step, optimizer):
    return copy.deepcopy((step.state_dict(), optimizer.state_dict()["state"], step.rng_state))


FAULTS = {
    "label": ({"labels": torch.full((6,), 3)}, "out of range"),
    "negative label": ({"labels": torch.full((6,), -1)}, "out of range"),
    "index": ({"tokens": torch.full((6,), 5)}, "out of range"),
    "negative index": ({"tokens": torch.full((6,), -1)}, "out of range"),
    "huge index": ({"tokens": torch.full((6,), 2**31 - 1)}, "out of range"),
    "shape": ({"x": torch.ones(6, 7)}, "(?i)shape|size"),
    "count of labels": ({"labels": torch.zeros(5).long()}, "(?i)shape|size"),
    "callback": ({"x": torch.full((6, 4), 1e4)}, "OSError: too large"),
}


@pytest.mark.parametrize("steps_before", [0, 1])
def test_after_any_fault_training_goes_on_as_if_nothing_had_happened(options, steps_before):
    models = [Tagger(), Tagger()]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    troubled, calm = map(tilegrad.trainingModel, models, (options(), options()), optimizers)
    troubled.compile(**batch())
    for data in [batch()] * steps_before:
        assert troubled(**data) == calm(**data)
    for changes, phrase in FAULTS.values():
        before = everything(troubled, optimizers[0])
        with pytest.raises(tilegrad.Error, match=phrase):
            troubled(**batch(**changes))
        assert_close(everything(troubled, optimizers[0]), before, rtol=0, atol=0)
    data = batch()
    assert troubled(**data) == calm(**data)
    assert_close(*map(everything, (troubled, calm), optimizers), rtol=0, atol=0)


def test_a_failure_in_the_first_iteration_makes_no_optimizer_state(options):
    optimizer = torch.optim.SGD((model := Tagger()).parameters(), 0.1, momentum=0.9)
    with pytest.raises(tilegrad.Error, match="out of range"):
        tilegrad.trainingModel(model, options(2), optimizer)(**batch(labels=torch.full((6,), 3)))
    assert not optimizer.state


def test_a_step_cannot_call_its_own_executor(options):
    class Again(nn.Module):
        @torch.enable_grad()
        def forward(self, x):
            return step(x).reshape(1) if x.item() > 1 else x

    model = Model(lambda m, x: (m.w * m.f(x)).sum(), w=torch.ones(1), f=tilegrad.CPU(Again(), "f"))
    step = tilegrad.trainingModel(model, options())
    step.compile(torch.ones(1))
    with pytest.raises(tilegrad.Error, match="inside its own step"):
        step(torch.full((1,), 2.0))
    assert model.w == 1


def in_threads(*jobs):
    failures = []

    def run(job):
        try:
            job()
        except Exception as failure:
            failures.append(failure)

    threads = [threading.Thread(target=run, args=[job]) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_two_threads_share_an_executor(options):
    model = Summed()
    step = tilegrad.trainingModel(model, options(), torch.optim.SGD(model.parameters(), 1))
    seen = {1: [], 2: []}
    in_threads(
        *(
            lambda x=x: seen[x].extend(step(torch.full((1,), -1.0 * x)).item() for _ in range(300))
            for x in seen
        )
    )
    assert model.w.item() == 1 + 300 * 3
    assert len({loss / x for x in seen for loss in seen[x]}) == 600  # each saw another weight


def test_one_thread_trains_while_another_compiles_the_same_model():
    model, x = regression(nn.Linear(3, 3)), torch.randn(4, 3)
    twins = check_training(model, x, x, steps=1)
    variant, done = twins.step._jitted.traces[0].variant, threading.Event()

    def evaluate():
        try:
            for size in range(1, 6):
                tilegrad.inferenceModel(model)(torch.ones(size, 3), torch.ones(size, 3))
        finally:
            done.set()

    def train():
        while not done.wait(0.001):
            twins.step(x, x)

    in_threads(evaluate, train)
    assert twins.step._jitted.traces[0].variant is variant


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_as_the_original_does_and_apart_from_it(options, duplicate):
    model, batches = Tagger(), [batch() for _ in range(3)]
    step = tilegrad.trainingModel(model, options(), torch.optim.Adam(model.parameters(), 0.1))
    step(**batches[0])
    twin, alone, weights = duplicate(step), duplicate(model), copy.deepcopy(model.state_dict())
    losses = [twin(**data) for data in batches]
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert [step(**data) for data in batches] == losses
    assert_close(alone.state_dict(), weights, rtol=0, atol=0)


def replace_parameter(m):
    m.body.bias = nn.Parameter(torch.ones(3))


def assign_state(m):
    m.load_state_dict({"body.bias": torch.ones(3)}, strict=False, assign=True)


def change_type_and_back(m):
    m.half().float()


@pytest.mark.parametrize(
    "edit", [replace_parameter, assign_state, change_type_and_back, nn.Module.share_memory]
)
def test_new_parameters_and_storage_are_followed(options, edit):
    x = torch.randn(4, 3)
    twins = check_training(regression(nn.Linear(3, 3)), x, x, options=options(), steps=2)
    twins.both(edit)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            twins.check(x, x)
    is_untrained = edit in (replace_parameter, assign_state)  # the optimizer has the old one
    assert ["body.bias" in str(warning.message) for warning in said] == [True] * is_untrained


def test_a_new_type_is_followed(options):
    x = torch.randn(4, 3)
    model = regression(nn.Linear(3, 3))
    twins = check_training(model, x, x, options=options(), steps=2, rtol=0, atol=5e-3)
    twins.both(nn.Module.half)
    if twins.step.options.use_model:  # an IPU takes only the types that it was compiled for
        with pytest.raises(tilegrad.Error, match="type mismatch"):
            twins.step(x.half(), x.half())
        twins.step.destroy()
    for _ in range(3):
        twins.check(x.half(), x.half())


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: torch.complex(x, -x).conj().imag,  # negated only when it is read
        lambda x: x.t().contiguous().t(),
        lambda x: torch.cat([x * 0, x])[len(x) :],
        lambda x: x[:1].expand(4, 3),
        lambda x: nn.Parameter(x, requires_grad=False),
    ],
)
def test_an_argument_may_lie_in_memory_in_any_way(disguise):
    twins, x = Twins(Model(lambda m, x: (m.w * x).sum(), w=torch.ones(4, 3))), torch.randn(4, 3)
    for argument in (x, x, disguise(x), x * 2):
        twins.check(argument)


def test_a_lazily_negated_scalar_keeps_its_sign():
    step, x = tilegrad.inferenceModel(nn.Identity()), torch.tensor([1 + 2j]).conj().imag
    assert [step(y).item() for y in (torch.ones(1), torch.ones(1), x)] == [1, 1, -2]


@pytest.mark.parametrize("divide", [lambda m, x: x // 0, lambda m, x: 1 % x])
def test_an_integer_division_by_zero_is_named(options, divide):
    with pytest.raises(tilegrad.Error, match="an integer is divided by zero"):
        tilegrad.inferenceModel(Model(divide), options())(torch.zeros(2).long())
