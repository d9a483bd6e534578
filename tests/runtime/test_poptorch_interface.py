"""PopTorch's promises on wrapping, tracing, arguments, results and errors, on both back ends."""

import copy
import enum
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, Summed, check_training

X = torch.tensor([1.0, 2.0])


def on_ipu(simulated=True):
    return tilegrad.Options().useIpuModel(simulated)


def compiled(function, options=None):
    return tilegrad.inferenceModel(Model(lambda m, *a, **k: function(*a, **k)), options)


@pytest.fixture(params=[False, True], ids=["onnxruntime", "simulator"])
def options(request):
    return on_ipu(request.param)


def test_the_default_optimizer_is_plain_sgd_and_leaves_no_gradient_on_the_host(options):
    step = tilegrad.trainingModel(model := Summed(), options)
    assert step(X) == 3  # from before the update
    assert model.w.item() == pytest.approx(1 - 0.01 * 3) and model.w.grad is None


def test_dropout_follows_the_modules_flag_and_not_the_kind_of_executor():
    ones = torch.ones(64)
    assert not tilegrad.inferenceModel(nn.Dropout())(ones).equal(ones)
    model = Model(lambda m, x: (y := m.drop(m.w * x), y.sum()), drop=nn.Dropout(), w=torch.ones(1))
    assert tilegrad.trainingModel(model.eval())(ones)[0].equal(ones)


def test_forward_and_its_hooks_are_on_the_ipu_in_steps_alone(options):
    seen, model = [], Summed()
    model.register_forward_hook(lambda *_: seen.append(tilegrad.isRunningOnIpu()))
    step = tilegrad.trainingModel(model, options)
    assert not seen
    step.compile(X), step.compile(X)
    assert model.w == 1 and step.isAttachedToDevice() and not seen
    step(X), step(X), model(X)
    assert seen == [True, True, False]


def test_tensors_can_be_made_inside_forward(options):
    def forward(x):
        made = torch.zeros(2) + torch.ones(2, device=x.device) + torch.arange(2)
        return made * torch.full((2,), 3) + torch.tensor([1.0, 0]) + torch.rand(2).floor()

    assert compiled(forward, options)(X).tolist() == [4, 6]


def test_a_distribution_validates_its_arguments_in_each_step():
    step = compiled(lambda x: torch.distributions.Normal(0, x).variance)
    assert step(X).tolist() == [1, 4]
    with pytest.raises(tilegrad.Error, match="own check failed"):
        step(-X)


SIGNS, CLASSES = torch.tensor([1.0, -1, 1]), torch.tensor([0, 2, 1])
SHARES = torch.linspace(0.1, 0.9, 9).view(3, 3)
LOSSES = {
    "nll": lambda y: F.nll_loss(y, CLASSES),
    "cross entropy": lambda y: nn.CrossEntropyLoss()(y, CLASSES),
    "mse": lambda y: nn.MSELoss()(y, SHARES),
    "l1": lambda y: F.l1_loss(y, SHARES),
    "smooth l1": lambda y: F.smooth_l1_loss(y, SHARES),
    "bce": lambda y: F.binary_cross_entropy(y.sigmoid(), SHARES),
    "bce with logits": lambda y: F.binary_cross_entropy_with_logits(y, SHARES),
    "kl": lambda y: F.kl_div(y, SHARES, reduction="batchmean"),
    "poisson": lambda y: F.poisson_nll_loss(y, SHARES),
    "hinge embedding": lambda y: F.hinge_embedding_loss(y[0], SIGNS),
    "margin ranking": lambda y: F.margin_ranking_loss(y[0], y[1], SIGNS, 9),
    "soft margin": lambda y: F.soft_margin_loss(y[0], SIGNS),
    "multilabel soft margin": lambda y: F.multilabel_soft_margin_loss(y, SHARES.round()),
    "cosine embedding": lambda y: F.cosine_embedding_loss(y, SHARES, SIGNS),
    "triplet margin": lambda y: F.triplet_margin_loss(y, SHARES, -SHARES, 9),
    "ctc": lambda y: F.ctc_loss(y.log_softmax(1)[:, None], CLASSES[None, 1:], (3,), (2,)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_torch_loss_is_preferred_to_another_scalar(name):
    model = Model(lambda m: (m.w.sum(), LOSSES[name](m.w)), w=torch.randn(3, 3))
    check_training(model, steps=1)


def test_identity_loss_only_reduces_in_inference():
    assert compiled(lambda x: tilegrad.identity_loss(x, "mean"))(X) == 1.5


def test_the_executor_reads_from_the_module_and_keeps_what_is_written():
    model = Model(lambda m, x: (m.w * x).sum(), {"count": torch.zeros(1)}, w=torch.ones(1))
    step = tilegrad.trainingModel(model)
    assert step.w is model.w and step.count is model.count and step.eval() is step
    assert step.forward(X).requires_grad and not step.isCompiled()
    step.note = "mine"
    assert not hasattr(model, "note") and not isinstance(step, nn.Module)
    assert tilegrad.inferenceModel(step).model is model
    with pytest.raises(AttributeError, match="nothing"):
        _ = step.nothing


def test_a_wrapped_module_is_pickled_and_copied_without_its_executor():
    model = Summed()
    tilegrad.trainingModel(model, optimizer=torch.optim.SGD([model.w], 0))(X)
    assert type(model) is Summed and type(model.w) is nn.Parameter
    added = {k: v for k, v in vars(copy.deepcopy(model)).items() if k not in vars(Summed())}
    assert added == {"destroy": None, "copyWeightsToHostIfNeeded": None}
    assert b"tilegrad" not in pickle.dumps(model)


def test_loading_weights_reaches_every_executor_and_names_the_odd_keys(options):
    step = tilegrad.trainingModel(model := Summed(), options)
    evaluator = tilegrad.inferenceModel(model, options)
    step(X), evaluator(X)
    keys = step.load_state_dict({"w": torch.tensor([5.0]), "v": X}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == ([], ["v"])
    assert evaluator(X) == step(X) == 15
    assert evaluator(X).item() == pytest.approx(3 * (5 - 0.03))


def test_an_inference_model_changes_a_buffer_for_good(options):
    model = Model(lambda m: m.calls.add_(1) * 1, {"calls": torch.tensor(0)})
    step = tilegrad.inferenceModel(model, options)
    assert [step(), step(), model.calls] == [1, 2, 2]


def test_any_signature_is_bound(options):
    class Flexible(nn.Module):
        def forward(self, first, *rest, scale=2.0, **named):
            return (first + sum(rest)) * scale + named["a"] - named["b"], None, "text"

    step = tilegrad.inferenceModel(Flexible(), options)
    assert_close(step(X, X, X, a=X, b=2 * X)[0], 5 * X)
    result, *constants = step(X, X, 2 * X, b=X, scale=2.0, a=3 * X)
    assert result.equal(10 * X) and constants == [None, "text"]


def test_an_ipu_takes_as_many_arguments_as_it_was_compiled_for():
    def add(*xs):
        return sum(xs)

    generous, strict = compiled(add), compiled(add, on_ipu())
    assert generous(*[X] * 5).equal(strict(*[X] * 5)) and generous(X, X).equal(2 * X)
    phrase = "Number of positional arguments mismatch: expected 5 arguments but got 2"
    with pytest.raises(tilegrad.Error, match=phrase):
        strict(X, X)
    strict.destroy()
    assert strict(X[:1], X[:1]) == 2


def test_an_ipu_compares_the_original_type():
    (step := compiled(torch.neg, on_ipu()))(torch.ones(1, dtype=torch.int64))
    with pytest.raises(tilegrad.Error, match=r"expected torch\.int64 but got torch\.int32"):
        step(torch.ones(1, dtype=torch.int32))


def test_empty_tensors_run_on_onnxruntime_only():
    assert compiled(torch.neg)(torch.ones(0, 2)).shape == (0, 2)
    with pytest.raises(tilegrad.Error, match="Zero-sized tensors are unsupported"):
        compiled(torch.neg, on_ipu())(torch.ones(0, 2))


def test_inputs_are_detached_made_contiguous_and_written_back(options):
    def forward(weights, counts):
        counts += 1
        return weights * 2

    weights, counts = torch.ones(2, 3, requires_grad=True), torch.arange(6).view(2, 3)
    result = compiled(forward, options)(weights.T, counts.T)
    assert result.shape == (3, 2) and not result.requires_grad
    assert_close(counts, torch.arange(1, 7).view(2, 3))


def test_the_types_that_come_back(options):
    kept = [torch.float32, torch.float16, torch.int32, torch.int16, torch.int8, torch.uint8]
    kept += [torch.bool]
    wide = [torch.int64, torch.float64, torch.bfloat16]
    narrow = [torch.int32, torch.float32, torch.float32] if options.use_model else wide

    def forward(xs):
        return [*(x.flip(0) for x in xs), xs[0] * xs[1], xs[0].argmax()]

    results = compiled(forward, options)([X.to(dtype) for dtype in (*kept, *wide)])
    assert [y.dtype for y in results] == [*kept, *narrow, torch.float32, narrow[0]]
    assert_close(results[:-2], [X.flip(0).to(dtype) for dtype in (*kept, *narrow)])


def test_other_types_are_refused(options):
    with pytest.raises(tilegrad.Error, match="complex64"):
        compiled(torch.neg, options)(X.to(torch.complex64))


@pytest.mark.parametrize(
    ("forward", "phrase"),
    [
        (lambda m, x: x * x.sum().item(), "aten::item is only supported in eager mode"),
        (lambda m, x: x if x[0] else -x, "aten::item is only supported in eager mode"),
        (lambda m, x: torch.linalg.svdvals(x[None]), "Unsupported ops found in compiled model"),
        (lambda m, x: delattr(m, "total"), "Buffer total is removed from the model"),
        (lambda m, x: delattr(m, "w"), "Parameter w is removed from the model"),
    ],
)
def test_a_failed_trace_says_why_and_leaves_the_module_whole(forward, phrase):
    model = Model(forward, {"total": torch.zeros(1)}, w=torch.ones(1))
    with pytest.raises(tilegrad.Error, match=phrase) as caught:
        tilegrad.inferenceModel(model, tilegrad.Options().useIpuModel(True))(X)
    assert all(type(getattr(caught.value, k)) is str for k in ("message", "type", "location"))
    assert type(model.total) is torch.Tensor and (model.w + model.total).item() == 1


def test_on_an_ipu_a_buffer_keeps_its_shape():
    model = Model(lambda m, x: setattr(m, "total", x * 2), {"total": torch.zeros(1)})
    with pytest.raises(tilegrad.Error, match="Buffer total is reassigned within the model"):
        tilegrad.inferenceModel(model, on_ipu())(X)
    assert model.total.tolist() == [0]
    tilegrad.inferenceModel(model)(X)
    assert model.total.tolist() == [2, 4]


def test_the_errors_are_where_scripts_look_for_them():
    assert tilegrad.poptorch_core.Error is tilegrad.Error
    assert issubclass(tilegrad.UnrecoverableError, tilegrad.Error)
    with pytest.raises(tilegrad.Error) as caught:
        raise tilegrad.RecoverableError("reset")
    assert (caught.value.message, caught.value.recovery_action) == ("reset", "")


@pytest.mark.parametrize(
    "use",
    [
        lambda given: tilegrad.trainingModel(Summed(), given),
        lambda given: tilegrad.DataLoader(given, [X]),
        lambda given: tilegrad.estimate(Summed(), X, options=given),
        lambda given: tilegrad.plan(Summed(), X, ipus=1, options=given),
        lambda given: tilegrad.verify(Summed(), X, options=given),
    ],
)
def test_options_of_another_type_are_refused_alike(use):
    with pytest.raises(tilegrad.Error, match="Invalid type dict for options"):
        use({})


NUMBERED = {
    "OutputMode": "Final EveryN All Sum Default",
    "AutoStage": "SameAsIpu AutoIncrement",
    "DataLoaderMode": "Sync Async AsyncRebatched",
    "ReductionType": "Sum Mean NoReduction",
    "SharingStrategy": "SharedMemory FileSystem Fork ForkServer",
    "MeanReductionStrategy": "Running Post PostAndLoss",
    "ConnectionType": "Always OnDemand Never",
    "Liveness": "AlwaysLive OffChipAfterFwd OffChipAfterFwdNoOverlap OffChipAfterEachPhase",
    "SyncPattern": "Full SinglePipeline ReplicaAndLadder",
    "CommGroupType": "All Consecutive Orthogonal NoGrouping",
    "MultiConvPlanType": "Parallel Serial",
    "HalfFloatCastingBehavior": "FloatDowncastToHalf HalfUpcastToFloat Default",
}
ENUMS = {name: {k: i for i, k in enumerate(keys.split())} for name, keys in NUMBERED.items()} | {
    "VariableRetrievalMode": {"OnePerGroup": 0, "AllReplicas": 2},
    "MatMulSerializationMode": {
        "InputChannels": "input_channels",
        "ReducingDim": "reducing_dim",
        "OutputChannels": "output_channels",
        "Disabled": "none",
    },
    "OverlapMode": {
        "NoOverlap": "no_overlap",
        "OverlapAccumulationLoop": "overlap_accumulation_loop",
        "OverlapDeviceIterationLoop": "overlap_device_iteration_loop",
    },
}


@pytest.mark.parametrize("name", ENUMS)
def test_an_enumeration_has_poptorchs_values(name):
    kind = getattr(tilegrad.enums, name)
    assert kind is getattr(tilegrad, name) and {x.name: x.value for x in kind} == ENUMS[name]
    assert issubclass(kind, enum.IntEnum) == (0 in ENUMS[name].values())
