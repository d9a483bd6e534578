"""What Graphcore's programs, and the libraries around them, take from the SDK."""

import copy
import importlib.metadata
import importlib.util
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, Twins, batched, regression
from tilegrad import aliases
from tilegrad.poptorch import extensions, sdk

NAMES = "libpvti", "popart", "poptorch"


@pytest.fixture
def poptorch(monkeypatch):
    """As under `tilegrad run`."""
    monkeypatch.syspath_prepend(Path(sdk.__file__).parent)
    monkeypatch.setattr(aliases, "_REAL_NAMES", dict(aliases._REAL_NAMES))
    yield importlib.import_module("poptorch")
    extensions.SUBSTITUTIONS.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] in NAMES]:
        del sys.modules[name]


def on_simulator():
    return tilegrad.Options().useIpuModel(True)


def run(forward, *inputs, options=None):
    return tilegrad.inferenceModel(Model(lambda m, *x: forward(*x)), options)(*inputs)


def test_tilegrad_alone_claims_no_name_of_the_sdk():
    assert not any(map(importlib.util.find_spec, NAMES))


def test_poparts_members_count_from_0(poptorch):
    import popart

    last = {
        popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized: 3,
        popart.SubgraphCopyingStrategy.JustInTime: 1,
        popart.RecomputationType.RecomputeAll: 4,
    }
    assert [int(member) for member in last] == list(last.values())
    assert popart.SyntheticDataMode.RandomUniform == popart.VirtualGraphMode.ExecutionPhases == 3
    assert popart.BatchSerializationBatchSchedule.OverlapOnIo == 2
    assert "3.4" in popart.versionString() and isinstance(popart.DeviceInfo, type)
    assert importlib.metadata.version("poptorch") == "3.4.0"


@pytest.mark.parametrize(
    ("mode", "mean", "deviation"),
    [("Off", 7, 0), ("Zeros", 0, 0), ("RandomNormal", 0, 1), ("RandomUniform", 0.5, 12**-0.5)],
)
def test_poparts_synthetic_data(poptorch, mode, mean, deviation):
    import popart

    options = tilegrad.Options().enableSyntheticData(2)
    options._popart.set("syntheticDataMode", int(popart.SyntheticDataMode[mode]))
    y = run(lambda x: x + 0, torch.full((10_000,), 7.0), options=options)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.05)


def test_tracepoints_let_an_error_through(poptorch):
    import libpvti

    channel = libpvti.createTraceChannel("training")
    with pytest.raises(KeyError), libpvti.Tracepoint(channel, "step"):
        libpvti.Tracepoint.event(channel, "start")
        libpvti.Graph("loss", "").addSeries("train").add(1.5)
        libpvti.HeatmapDouble("weights", [0, 1], "").add([0.5])
        raise KeyError


@pytest.mark.parametrize(("name", "version"), [("ipu1", 1), ("ipu2", 2), ("bow", 2), ("ipu21", 21)])
def test_the_hardware_version_follows_the_target(poptorch, monkeypatch, name, version):
    monkeypatch.setenv("POPTORCH_IPU_MODEL_VERSION", name)
    assert poptorch.ipuHardwareVersion() == version


def test_options_can_be_copied_and_listed():
    options = batched(3, 2)
    options._Popart.set("autoRecomputation", 3)
    tilegrad.trainingModel(nn.Linear(2, 2), options)
    (twin := copy.deepcopy(options)).Training.gradientAccumulation(5)
    listed = options.toDict()
    assert (twin.toDict()["gradient_accumulation"], listed["gradient_accumulation"]) == (5, 2)
    assert (listed["device_iterations"], listed["autoRecomputation"]) == (3, 3)
    assert options.Distributed.num_distributed_processes == 1
    running = tilegrad.MeanReductionStrategy.Running
    twin.Training.setMeanAccumulationAndReplicationReductionStrategy(running)
    assert twin.Training.meanAccumulationAndReplicationReductionStrategy == running
    assert tilegrad.DataLoader(options, range(48), batch_size=4)._combined_batch_size == 24


def test_a_trainer_that_wraps_detaches_and_unwraps(poptorch):
    from poptorch._impl import rewrapModelIfNecessary, unwrapModelIfNecessary

    twins = Twins(regression(nn.Linear(3, 2)), options=on_simulator())
    step, x, y = twins.step, torch.randn(4, 3), torch.randn(4, 2)
    assert isinstance(step, poptorch._poplar_executor.PoplarExecutor)
    assert step._executable is None and step._executable_inputs is None
    for _ in range(2):
        twins.check(x, y)
        step.detachFromDevice()
        unwrapModelIfNecessary(step._user_model)
        assert_close(pickle.loads(pickle.dumps(step.model.body)).weight, step.body.weight)
        rewrapModelIfNecessary(step._user_model)
        step.attachToDevice()
    assert step._executable and step._optimizer.param_groups[0]["lr"] == 0.1
    step.destroy()
    assert step._executable is None and step._executable_inputs is None


def test_the_compiled_arguments_are_whole_and_in_order():
    class Sum(nn.Module):
        def forward(self, a=None, b=None, c=None):
            return b.sum() + c.sum()

    (step := tilegrad.inferenceModel(Sum(), batched(2)))(c=torch.ones(4, 3), b=torch.ones(6))
    a, b, c = step._executable_inputs.args
    assert (a, b.shape, c.shape) == (None, (6,), (4, 3))


def test_batches_are_combined_by_position(poptorch):
    from poptorch._utils import combine_batch_tensors_gen

    batches = [[torch.full((2, 3), i), torch.tensor(i)] for i in range(2)]
    features, counts = combine_batch_tensors_gen(batches)
    assert (features[:, 0].tolist(), counts.tolist()) == ([0, 0, 1, 1], [0, 1])


@pytest.mark.filterwarnings("ignore:.*load_module:DeprecationWarning")
def test_a_library_swaps_layers_for_each_trace(poptorch):
    class Doubling:
        def replace(self):
            self.old, nn.Identity.forward = nn.Identity.forward, lambda m, x: x @ x

        def restore(self):
            nn.Identity.forward = self.old

    module = importlib.util.find_spec("poptorch._poplar_executor").loader.load_module()
    module._OverwriteContextManager.registerSubsitutionManager(Doubling)
    step = tilegrad.inferenceModel(nn.Identity())
    assert [step(torch.full((1, 1), 3.0)).item() for _ in range(2)] == [9, 9]
    assert "no new program" not in step.explain()
    with pytest.raises(tilegrad.Error):
        step(torch.ones(2, 3))
    assert nn.Identity()(5) == 5


def test_operators_name_scopes_and_cast(poptorch):
    operators = torch.ops.poptorch
    model = Model(
        lambda m, x: operators.internal_cast(m.fc(x), "FLOAT16").sum(), fc=nn.Linear(2, 2)
    )
    model.fc.register_forward_pre_hook(lambda *_: operators.push_name_scope("inner"))
    model.fc.register_forward_hook(lambda *_: operators.pop_name_scope())
    (twins := Twins(model)).check(torch.ones(2))
    assert twins.step(torch.ones(2)).dtype == torch.float16
    scoped = [name for name in twins.step.getTensorNames() if "inner/" in name]
    assert scoped and all("fc" in name for name in scoped)


@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
@pytest.mark.parametrize("where", ["simulator", "run", "plain"])
def test_a_mean_over_no_labels_is_0_on_an_ipu(request, loss, where):
    if where == "run":
        request.getfixturevalue("poptorch")
    model = Model(lambda m, x, y: loss(m.fc(x), y), fc=nn.Linear(2, 3))
    step = tilegrad.trainingModel(model, on_simulator() if where == "simulator" else None)
    x, some, before = torch.ones(2, 2), torch.tensor([-100, 1]), model.fc.weight.clone()
    empty = step(x, torch.tensor([-100, -100]))
    assert empty.isnan() if where == "plain" else empty == 0
    assert_close(model.fc.weight, before)
    assert_close(model(x, some), step(x, some))


@pytest.mark.parametrize("options", [tilegrad.Options, on_simulator])
def test_an_inference_executor_stays_in_eval_mode_until_its_own_train(options, tmp_path):
    model, x = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).eval(), torch.randn(50, 2)
    expected, held = model(x), tilegrad.inferenceModel(model, options())
    following = tilegrad.inferenceModel(model.train(), options())
    held.compileAndExport(tmp_path / "saved", x)
    for executor in (held, copy.deepcopy(held), tilegrad.load(tmp_path / "saved", trusted=True)):
        assert_close(executor(x), expected)
    assert model[1].training and not model[0].num_batches_tracked
    assert_close(following.eval()(x), expected)
    assert (held.train()(x) == 0).any() and model[0].num_batches_tracked == 1


def test_graphcores_plain_operators():
    def forward(x, index):
        def call(name, domain, like, *inputs, **attributes):
            return tilegrad.custom_op(inputs, name, domain, 1, [like], attributes)[0]

        x = call("RemapCE", "ai.graphcore", x, x, grain_size=8)
        x = call("CopyTensor", "ai.graphcore", x, x)
        x = call("LeakyRelu", "custom.ops", x, x, alpha=0.5)
        return call("FastGatherLastDim", "poptorch.custom_ops", x, x, index, axis=-1)

    assert run(forward, torch.tensor([[-2.0, 3]]), torch.tensor([[1, 0]])).tolist() == [[3, -1]]


def test_the_simulator_takes_calls_that_only_poptorch_does():
    convolution = nn.Conv1d(1, 1, 1)

    def forward(x, mask, counts):
        return (
            convolution(x.half()[None]),
            x.masked_fill(mask, 0),
            counts.bincount(minlength=4),
            tilegrad.dynamic_update(x, -x[:2], 0, counts[0], 2),
        )

    x, mask, counts = torch.tensor([1.0, 2, 3]), torch.tensor([0, 2, 0]), torch.tensor([1, 1, 2])
    y, *others = run(forward, x, mask.byte(), counts, options=on_simulator())
    assert_close(y, convolution(x[None]))
    assert [y.tolist() for y in others] == [[1, 0, 3], [0, 2, 1, 0], [1, -1, -2]]
    with pytest.raises(tilegrad.Error, match="range"):
        run(lambda x: x.bincount(minlength=2), counts, options=on_simulator())


@pytest.mark.filterwarnings("ignore:where received a uint8")
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: torch.cumsum(x, 0, out=torch.empty(3, dtype=torch.int32)),
        lambda x: torch.cumprod(x + 1, 0, out=torch.empty(3, dtype=torch.int64)),
        lambda x: torch.sum(x, 0, out=torch.empty((), dtype=torch.int64)),
        lambda x: torch.prod(x + 1, 0, out=torch.empty((), dtype=torch.int64)),
        lambda x: torch.addmv(x, x.expand(3, 3) * torch.nan, x, alpha=0),
        lambda x: torch.where(x.byte(), x, -x),
    ],
)
def test_corners_of_poptorchs_tests_give_eagers_values(forward):
    x = torch.tensor([0.6, 0.7, 1.8])
    assert_close(run(forward, x), forward(x))


def test_the_loss_scale_can_be_anchored():
    options, model = tilegrad.Options(), regression(nn.Linear(2, 2))
    options.Training.setAutomaticLossScaling(True)
    options.anchorTensor("scale", "finalLossScale")
    optimizer = tilegrad.optim.SGD(model.parameters(), 0.1, loss_scaling=4.0)
    step, scales = tilegrad.trainingModel(model, options, optimizer), []
    for _ in range(3):
        step(torch.ones(2), torch.ones(2))
        scales.append(step.getAnchoredTensor("scale").item())
    assert scales == [4, 8, 16]


@pytest.mark.parametrize("simulated", [False, True])
@pytest.mark.parametrize(
    ("kind", "groups"),
    [("Consecutive", [0, 0, 1, 1]), ("Orthogonal", [0, 1, 0, 1]), ("NoGrouping", [0, 1, 2, 3])],
)
def test_each_group_of_replicas_trains_its_own_slice(kind, groups, simulated):
    def loss(weight, bias, x):
        return (x @ weight + bias).square().mean()

    count, x = max(groups) + 1, torch.randn(2, 4, 5, 3)
    weight, bias = torch.randn(count, 3, requires_grad=True), torch.ones(1, requires_grad=True)
    model = Model(
        lambda m, x: loss(m.weight, m.bias, x), weight=weight.detach(), bias=bias.detach()
    )
    options = batched(1, 2).replicationFactor(4).useIpuModel(simulated)
    step = tilegrad.trainingModel(model, options, torch.optim.SGD(model.parameters(), 0.1))
    grouping = tilegrad.CommGroupType[kind], 2, tilegrad.VariableRetrievalMode.OnePerGroup
    step.weight.replicaGrouping(*grouping)
    step(x.flatten(0, 2))
    total = sum(loss(weight[g], bias, batch[r]) for batch in x for r, g in enumerate(groups))
    (total / 8).backward()
    assert_close(model.weight, weight - 0.1 * count * weight.grad)
    assert_close(model.bias, bias - 0.1 * bias.grad)
    with pytest.raises(tilegrad.Error, match="before the model is compiled"):
        step.weight.replicaGrouping(*grouping)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_replica_holds_one_slice_and_its_moments(dtype):
    def held(*shape):
        model = Model(lambda m, x: (x @ m.weight).sum(), weight=torch.zeros(shape, dtype=dtype))
        options, optimizer = (
            batched(1, 2).replicationFactor(4),
            tilegrad.optim.AdamW(model.parameters()),
        )
        step = tilegrad.trainingModel(model, options, optimizer)
        if len(shape) == 3:
            kinds = tilegrad.CommGroupType.NoGrouping, 1, tilegrad.VariableRetrievalMode.OnePerGroup
            step.weight.replicaGrouping(*kinds)
        x = torch.zeros(8, 1024, dtype=dtype)
        return tilegrad.estimate(
            model, x, options=options, optimizer=optimizer
        ).fullest.bytes_by_role

    grouped, plain = held(4, 1024, 1024), held(1024, 1024)
    for role in ("weights", "optimizer state", "gradient accumulators"):
        assert grouped[role] == pytest.approx(plain[role], rel=0.05)


@pytest.mark.parametrize(
    ("dtype", "is_combined", "name"),
    [
        (torch.float16, False, "Running"),
        (torch.float16, True, "Post"),
        (torch.float32, False, "Post"),
    ],
)
def test_an_executors_options_show_how_it_takes_the_mean(dtype, is_combined, name):
    model = nn.Linear(2, 2)
    optimizer = tilegrad.optim.SGD(
        model.parameters(), 0.1, accum_type=dtype, use_combined_accum=is_combined
    )
    training = tilegrad.trainingModel(model, None, optimizer).options.Training
    assert training.meanAccumulationAndReplicationReductionStrategy.name == name


def test_slices_are_refused_where_an_update_would_mix_them():
    model = Model(lambda m, x: (x @ m.weight).sum(), weight=torch.ones(2, 3))
    optimizer = tilegrad.optim.LAMB(model.parameters())
    step = tilegrad.trainingModel(model, tilegrad.Options().replicationFactor(2), optimizer)
    step.weight.replicaGrouping(
        tilegrad.CommGroupType.NoGrouping, 1, tilegrad.VariableRetrievalMode.OnePerGroup
    )
    with pytest.raises(tilegrad.Error, match="keeps the slices apart"):
        step(torch.ones(2, 3))


def test_a_pipelined_encoder_that_is_configured_through_popart(poptorch):
    import popart

    def forward(m, tokens):
        logits = m.head(m.second(m.first(m.embedding(tokens))))
        return poptorch.identity_loss(F.cross_entropy(logits.mT, tokens), "none")

    def train(recomputation):
        torch.manual_seed(0)
        layers = {
            k: nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True)
            for k in ("first", "second")
        }
        model = Model(forward, embedding=nn.Embedding(20, 16), head=nn.Linear(16, 20), **layers)
        expected = model(tokens := torch.randint(20, (4, 32))[:1].repeat(5, 1))
        model.second = poptorch.BeginBlock(model.second, ipu_id=1)
        options = batched(1, 5).useIpuModel(True)
        schedule = popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized
        options._Popart.set("accumulateOuterFragmentSettings.schedule", int(schedule))
        options._Popart.set("autoRecomputation", int(recomputation))
        step = poptorch.trainingModel(model, options, poptorch.optim.LAMB(model.parameters(), 0.01))
        assert_close(step(tokens), expected)
        assert step(tokens) < expected
        return step.report()

    kept, again = map(
        train, (popart.RecomputationType.NoRecompute, popart.RecomputationType.Pipeline)
    )
    assert (
        kept.ipus == 2 and "recompute" in again.cycles_by_phase.keys() - kept.cycles_by_phase.keys()
    )
