import copy

import pytest
import torch
from torch import nn

import tilegrad
from models import bert, gpt2, resnet
from tests.device_sim.simulated import SMALL, Calling, Stack, simulator, trained


def planned(model, ipus, options=None, rows=4):
    optimizer, x = (
        torch.optim.Adam(model.parameters()),
        torch.zeros(rows, model.layers[0][0].in_features),
    )
    return tilegrad.plan(
        model, x, ipus=ipus, options=options or simulator(SMALL), optimizer=optimizer
    )


def test_a_model_too_large_for_one_ipu_trains_after_planning():
    model = Stack(256, 4)
    twin, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
    with pytest.raises(tilegrad.OutOfMemoryError):
        tilegrad.trainingModel(model, simulator(SMALL), optimizer)(torch.zeros(4, 256))
    plan = planned(model, 4)
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())
    options = plan.apply(model)
    step = tilegrad.trainingModel(model, options.outputMode(tilegrad.OutputMode.All), optimizer)
    judge = torch.optim.Adam(twin.parameters())
    for _ in range(3):
        x = torch.randn(plan.report.samples, 256)
        judge.zero_grad()
        (loss := twin(x)).backward()
        judge.step()
        torch.testing.assert_close(step(x).mean(), loss, rtol=1e-4, atol=0)
    assert step.report().fits and 1 < step.report().stages == plan.report.stages


def test_the_printed_lines_do_what_apply_does():
    plan, model, options = planned(Stack(256, 4), 4, rows=4), Stack(256, 4), simulator(SMALL)
    exec(str(plan), {"poptorch": tilegrad, "model": model, "options": options})
    assert trained(model, options, rows=4).to_dict() == plan.report.to_dict()


def test_a_plan_is_no_slower_than_an_even_split():
    options = simulator(SMALL, accumulation=64)
    location = tilegrad.TensorLocationSettings().useOnChipStorage(False)
    options.TensorLocations.setOptimizerLocation(location)
    by_hand = trained(Stack(256, 4).on_ipus(0, 1, 2, 3), options, rows=4)
    report = planned(Stack(256, 4), 4, options).report
    assert by_hand.fits and report.samples_per_second >= by_hand.samples_per_second


def test_a_small_model_is_replicated_and_a_chosen_global_batch_is_kept():
    report = planned(
        Stack(16, 2), 8, simulator(SMALL, accumulation=256).replicationFactor(2)
    ).report
    assert (report.stages, report.replicas, report.samples) == (1, 8, 4 * 256 * 2)


def test_a_plan_is_for_the_ipus_of_one_process():
    options = simulator(SMALL, accumulation=32).replicationFactor(2)
    options.Distributed.configureProcessId(0, 3)
    report = planned(Stack(16, 2), 4, options).report
    assert (report.ipus, report.samples) == (4 * 3, 4 * 32 * 2 * 3)


def test_a_plan_does_without_recomputation_if_that_is_turned_off():
    (options := simulator(SMALL))._Popart.set("autoRecomputation", 0)
    plan = planned(Stack(32, 8), 1, options, rows=480)
    assert plan.report.fits and "recomputationCheckpoint" not in str(plan)


def test_checkpoints_are_added_where_activations_overflow():
    model, options = Stack(32, 16), simulator(SMALL.replace(streaming_bytes=0))
    assert not trained(model, options, rows=384).fits
    assert "recomputationCheckpoint" in str(planned(model, 1, options, rows=384))


def test_inference_is_planned_too_and_a_layer_may_run_twice():
    shared = nn.Linear(384, 384)
    model = nn.Sequential(shared, shared, *(nn.Linear(384, 384) for _ in range(4)))
    plan = tilegrad.plan(model, torch.zeros(2, 384), ipus=2, options=simulator(SMALL))
    x = torch.randn(plan.report.samples, 384)
    torch.testing.assert_close(tilegrad.inferenceModel(model, plan.apply(model))(x), model(x))
    assert plan.report.stages == 2


def test_when_nothing_fits_the_error_says_what_is_too_large():
    with pytest.raises(
        tilegrad.OutOfMemoryError, match=r"(?s)No placement on 2 IPUs.*layers\.0\..\.weight"
    ):
        planned(Stack(1024, 1), 2)


def test_misuse_is_explained():
    def blocked(x):
        with tilegrad.Block("own", 0):
            return x + 1

    with pytest.raises(tilegrad.Error, match="at least 1"):
        planned(Stack(8, 1), 0)
    with pytest.raises(tilegrad.Error, match="opens the Block 'own'"):
        tilegrad.plan(Calling(blocked), torch.zeros(1), ipus=2)
    with pytest.raises(tilegrad.Error, match="another model"):
        planned(Stack(256, 4), 4).apply(nn.Linear(1, 1))


@pytest.mark.parametrize(("module", "kind"), [(bert, bert.Bert), (gpt2, gpt2.Gpt2)])
def test_the_language_models_train_in_a_pipeline_with_eagers_loss(module, kind):
    model, options = kind(8, 2, 2, 32).eval(), simulator(accumulation=5)
    model.split([1, 1], options)
    batch = [torch.randint_like(x, 2) for x in module.micro_batch(5, 6)]
    expected = model(*(x[-1:] for x in batch))
    step = tilegrad.trainingModel(model, options)
    torch.testing.assert_close(step(*batch), expected)
    assert (step.report().stages, step.report().ipus) == (3, 2)


def test_the_reference_models_have_the_published_sizes():
    with torch.device("meta"):
        models = resnet.ResNet50(), resnet.ResNet50(groups=32), gpt2.Gpt2(*gpt2.SMALL, 50257)
    sizes = [sum(p.numel() for p in model.parameters()) for model in models]
    assert sizes == [25_557_032, 25_028_904, 124_439_808]
