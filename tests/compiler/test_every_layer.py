"""Every layer of `torch.nn`, with the options that PyTorch's own tests construct it with."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.testing._internal.common_modules import module_db

import tilegrad
from judges import Model, Twins, check_training, tensors_in

RANDOM = ("Dropout", "RReLU")


def detached(nested):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, nested)


def trained_on_everything(layer, sample):
    """The layer's float inputs are weights too, so that their gradients are compared."""
    given = [*sample.args, *sample.kwargs.values()]
    learned = {
        str(i): x.detach() for i, x in enumerate(given) if getattr(x, "requires_grad", False)
    }

    def forward(m, *inputs):
        inputs = [m.learned[str(i)] * 1 if str(i) in learned else x for i, x in enumerate(inputs)]
        keywords = dict(zip(sample.kwargs, inputs[len(sample.args) :], strict=True))
        results = tensors_in(m.layer(*inputs[: len(sample.args)], **keywords))
        total = sum((y.flatten() * torch.arange(y.numel()).sin()).mean() for y in results)
        return results, tilegrad.identity_loss(total * m.scale, "none")

    members = {"layer": layer, "learned": nn.ParameterDict(learned), "scale": torch.ones(())}
    return Model(forward, **members), detached(given)


@pytest.mark.parametrize(
    "info",
    [m for m in module_db if m.module_cls.__module__.startswith("torch.nn")],
    ids=lambda info: info.name,
)
def test_layer(info):
    warnings.simplefilter("ignore")
    samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=True)
    compared = 0
    for sample in samples[:: len(samples) // 8 + 1]:
        args, kwargs = detached((sample.constructor_input.args, sample.constructor_input.kwargs))
        if "_random_samples" in kwargs:
            kwargs["_random_samples"] = kwargs["_random_samples"].float()
        layer = info.module_cls(*args, **kwargs)
        given = (*sample.forward_input.args, *sample.forward_input.kwargs.values())
        is_packed = any(isinstance(x, nn.utils.rnn.PackedSequence) for x in given)
        if is_packed or not all(x.numel() for x in tensors_in(given)):
            continue
        with torch.no_grad():  # gives lazy layers their weights
            layer(
                *copy.deepcopy(detached(sample.forward_input.args)), **sample.forward_input.kwargs
            )
        for part in layer.modules():
            part.train(not any(word in type(part).__name__ for word in RANDOM))
            part.__dict__.update(
                {"dropout": 0.0} if isinstance(vars(part).get("dropout"), float) else {}
            )
        if "LPPool" in info.name or "KLDiv" in info.name:  # these are defined for positive numbers
            for x in tensors_in(given):
                x.data.nan_to_num_().abs_().add_(0.1)
        model, inputs = trained_on_everything(layer, sample.forward_input)
        Twins(model, rtol=1e-3, atol=1e-4).check(*inputs)
        compared += 1
    assert compared


def summed(layer):
    def forward(m, x, *rest):
        return sum(y.square().mean() for y in tensors_in(m.layer(x, *rest)))

    return Model(forward, layer=layer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GRU(3, 4, num_layers=2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, proj_size=2),
        lambda: nn.LSTM(3, 4, bias=False, proj_size=2),
        lambda: nn.RNN(3, 4, num_layers=3, nonlinearity="relu", bias=False),
    ],
)
def test_recurrent_layers_give_a_graph_of_one_size(make):
    step = check_training(summed(make()), torch.randn(2, 5, 3)).step
    stages = [step.compilationStages(torch.randn(n, n, 3))[-1][1] for n in (5, 50)]
    assert stages[0].count("\n") == pytest.approx(stages[1].count("\n"), abs=2)


def test_a_packed_sequence_is_refused_with_advice():
    def forward(m, x, lengths):
        return m.layer(nn.utils.rnn.pack_padded_sequence(x, lengths))[0].data.sum()

    with pytest.raises(tilegrad.Error, match=r"(?i)packed sequences.*padded"):
        tilegrad.trainingModel(Model(forward, layer=nn.GRU(3, 4)))(
            torch.ones(4, 2, 3), torch.tensor([4, 2])
        )


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_batch_norm_without_momentum_averages_all_batches(kind):
    twins = Twins(summed(kind(3, momentum=None)))
    for shift in range(3):
        twins.check(torch.randn(4, 3) + shift)


def test_lazy_layers_get_their_weights_and_no_extra_batch():
    model = summed(nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()))
    step = tilegrad.trainingModel(model)
    step(x := torch.randn(4, 5))
    assert model.layer[1].num_batches_tracked == 1 and model.layer[1].training
    step.destroy()
    check_training(model, x)


def test_adaptive_softmax_leaves_unused_clusters_alone():
    layer = nn.AdaptiveLogSoftmaxWithLoss(8, 10, [3, 6], div_value=2)
    twins = Twins(Model(lambda m, x, y: m.layer(x, y).loss, layer=layer), torch.optim.AdamW)
    for labels in ([0, 4, 5], [1, 2, 9], [0, 1, 2], [3, 7, 0]):
        twins.check(torch.randn(3, 8), torch.tensor(labels))


@pytest.mark.parametrize("training", [True, False])
def test_a_transformer_with_masks_as_inputs(training):
    def forward(m, x, causal, padding):
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return (m.layer(x, x, tgt_mask=causal, **masks) * x).mean()

    layer = nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True).train(training)
    twins = Twins(Model(forward, layer=layer))
    for causal in (nn.Transformer.generate_square_subsequent_mask(4), torch.zeros(4, 4)):
        twins.check(torch.randn(2, 4, 8), causal, torch.arange(4) > torch.tensor([[3], [1]]))


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_ctc_with_lengths_that_change(zero_infinity, joined):
    def forward(m, x, *rest):
        return m.loss(m.layer(x).log_softmax(-1), *rest)

    twins = Twins(
        Model(forward, layer=nn.Linear(3, 5), loss=nn.CTCLoss(zero_infinity=zero_infinity))
    )
    for frames, lengths in [
        ([9, 7], [4, 2]),
        ([5, 9], [2, 4]),
        ([2 if zero_infinity else 8, 9], [3, 3]),
    ]:
        targets = torch.randint(1, 5, (6,) if joined else (2, 4))
        twins.check(torch.randn(9, 2, 3), targets, torch.tensor(frames), torch.tensor(lengths))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}, {"max_norm": 1.0}, {"sparse": True}])
def test_embedding_bags_with_offsets_that_change(mode, options):
    twins = Twins(summed(nn.EmbeddingBag(6, 3, mode=mode, **options if mode != "max" else {})))
    for offsets in ([0, 2, 5], [0, 0, 8], [0, 7, 7]):
        twins.check(torch.randint(6, (8,)), torch.tensor(offsets))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize(
    "constrain",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.parametrizations.orthogonal,
        lambda layer: nn.utils.parametrizations.orthogonal(layer, orthogonal_map="cayley"),
        nn.utils.spectral_norm,
    ],
)
def test_parametrizations(constrain, width):
    layer = nn.Sequential(constrain(nn.Linear(4, width)), nn.Tanh())
    check_training(summed(layer), torch.randn(5, 4))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "area", "nearest-exact"])
@pytest.mark.parametrize("align", [False, True])
def test_upsampling_onto_a_skip_connection(mode, align):
    def forward(m, x):
        skip, corners = m.down(x), align if mode.startswith("bi") else None
        small = nn.functional.max_pool2d(skip, 2)
        large = nn.functional.interpolate(small, 7, mode=mode, align_corners=corners)
        return m.up(torch.cat([skip, large], 1)).square().mean()

    model = Model(forward, down=nn.Conv2d(2, 3, 3, padding=1), up=nn.Conv2d(6, 2, 3))
    check_training(model, torch.randn(2, 2, 7, 7))
