"""The layers and losses of `torch.nn`, trained for three steps beside eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilegrad
from judges import Model, check_training, regression

IMAGES, ROWS = (3, 4, 7, 6), (3, 5, 8)

LAYERS = [
    (lambda: nn.Linear(8, 3), ROWS),
    (lambda: nn.Linear(8, 3, bias=False), (8,)),
    (lambda: nn.Conv1d(5, 3, 3, stride=2, padding=2, dilation=2), ROWS),
    (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2), IMAGES),
    (lambda: nn.Conv2d(4, 4, 3, padding="same", groups=4, bias=False), IMAGES),
    (lambda: nn.Conv2d(4, 2, 1, stride=3), IMAGES[1:]),
    (lambda: nn.Conv3d(3, 2, 2, stride=(1, 2, 3)), (2, *IMAGES)),
    (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), IMAGES),
    (lambda: nn.MaxPool1d(3, 2, ceil_mode=True), ROWS),
    (lambda: nn.MaxPool2d(3, 2, 1), IMAGES),
    (lambda: nn.MaxPool2d(2, 3, 1, dilation=2, ceil_mode=True), IMAGES),
    (lambda: nn.MaxPool3d(2), IMAGES),
    (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGES),
    (lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGES),
    (lambda: nn.AvgPool3d(2, divisor_override=3), IMAGES),
    (lambda: nn.AdaptiveAvgPool2d(1), IMAGES),
    (lambda: nn.AdaptiveAvgPool2d((3, 4)), IMAGES),
    (lambda: nn.BatchNorm1d(5), ROWS),
    (lambda: nn.BatchNorm2d(4, momentum=0.3, affine=False), IMAGES),
    (lambda: nn.BatchNorm2d(4, track_running_stats=False), IMAGES),
    (lambda: nn.BatchNorm2d(4).eval(), IMAGES),
    (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), IMAGES),
    (lambda: nn.LayerNorm((5, 8)), ROWS),
    (lambda: nn.GroupNorm(2, 4), IMAGES),
    (lambda: nn.Dropout(0.5).eval(), ROWS),
    (lambda: nn.ZeroPad2d((1, -1, 0, 2)), IMAGES),
    (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True), ROWS),
    (lambda: nn.ReLU(inplace=True), ROWS),
    (lambda: nn.PReLU(5), ROWS),
    (lambda: nn.Softmax(1), ROWS),
    (lambda: nn.LogSoftmax(-1), ROWS),
    (lambda: nn.Threshold(0.2, 3), ROWS),
    *((kind, ROWS) for kind in (nn.GELU, nn.SiLU, nn.ELU, nn.CELU, nn.SELU, nn.LeakyReLU, nn.GLU)),
    *((kind, ROWS) for kind in (nn.ReLU6, nn.Softplus, nn.Mish, nn.Hardswish, nn.Hardsigmoid)),
    *((kind, ROWS) for kind in (nn.Sigmoid, nn.Tanh, nn.LogSigmoid)),
]


@pytest.mark.parametrize(("make", "shape"), LAYERS, ids=[type(f()).__name__ for f, _ in LAYERS])
def test_layer(make, shape):
    def forward(m):
        y = m.layer(m.x * 2)
        return y, (y * torch.arange(y.numel()).cos().view(y.shape)).sum() / 8

    check_training(Model(forward, layer=make(), x=torch.randn(shape)))


def labels(*shape):
    return torch.randint(5, shape)


LOSSES = [
    (nn.CrossEntropyLoss, {}, (6, 5), lambda: labels(6)),
    (nn.CrossEntropyLoss, {}, (5,), lambda: labels()),
    (
        nn.CrossEntropyLoss,
        {"ignore_index": 1, "label_smoothing": 0.2},
        (3, 5, 4),
        lambda: labels(3, 4),
    ),
    (
        nn.CrossEntropyLoss,
        {"weight": torch.arange(1.0, 6), "label_smoothing": 0.1},
        (6, 5),
        lambda: labels(6),
    ),
    (nn.CrossEntropyLoss, {"weight": torch.arange(1.0, 6)}, (6, 5), lambda: torch.rand(6, 5)),
    (
        nn.NLLLoss,
        {"weight": torch.arange(1.0, 6), "ignore_index": 2},
        (3, 5, 2, 2),
        lambda: labels(3, 2, 2),
    ),
    (nn.MSELoss, {}, (6, 5), lambda: torch.randn(6, 5)),
    (nn.L1Loss, {}, (6, 5), lambda: torch.randn(6, 5)),
    (nn.SmoothL1Loss, {"beta": 0.5}, (6, 5), lambda: torch.randn(6, 5)),
    (nn.HuberLoss, {"delta": 0.5}, (6, 5), lambda: torch.randn(6, 5)),
    (nn.BCELoss, {"weight": torch.arange(1.0, 6)}, (6, 5), lambda: torch.rand(6, 5)),
    (nn.BCEWithLogitsLoss, {"pos_weight": torch.arange(1.0, 6)}, (6, 5), lambda: torch.rand(6, 5)),
    (nn.KLDivLoss, {"log_target": True}, (6, 5), lambda: torch.randn(6, 5)),
]


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize(("kind", "arguments", "shape", "target"), LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss(kind, arguments, shape, target, reduction):
    def forward(m, y):
        losses = m.loss(m.x.sigmoid(), y)
        return losses, tilegrad.identity_loss(losses, "sum")

    loss = kind(reduction=reduction, **arguments)
    check_training(Model(forward, loss=loss, x=torch.randn(shape)), target())


@pytest.mark.parametrize(
    ("options", "gradient"),
    [({}, [0, 0, 2, 1, 0]), ({"scale_grad_by_freq": True}, [0, 0, 1, 1, 0])],
)
def test_embedding_gradients_by_hand(options, gradient):
    model = Model(lambda m, ids: m.table(ids).sum(), table=nn.Embedding(5, 2, 0, **options))
    before = model.table.weight.detach().clone()
    step = tilegrad.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))
    step(torch.tensor([0, 2, 2, 0, 3]))
    assert (before - model.table.weight)[:, 0].tolist() == pytest.approx(gradient, abs=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"scale": 0.7, "attn_mask": torch.linspace(-1, 1, 15).view(3, 5)},
        {"attn_mask": torch.tensor([[1, 0, 1, 1, 0], [0] * 5, [1] * 5]).bool()},
    ],
)
def test_attention_with_grouped_heads(options):
    def forward(m):
        y = F.scaled_dot_product_attention(m.q, m.k, m.v, enable_gqa=True, **options)
        return y, y.square().sum()

    shapes = {"q": (2, 4, 3, 6), "k": (2, 2, 5, 6), "v": (2, 2, 5, 4)}
    check_training(Model(forward, **{name: torch.randn(shape) for name, shape in shapes.items()}))


def test_a_frozen_backbone_gets_no_backward_nodes():
    backbone = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.Flatten()).requires_grad_(False)
    model = regression(nn.Sequential(backbone, nn.Linear(9, 2)))
    frozen, batch = backbone[0].weight.clone(), (torch.randn(4, 2, 5), torch.randn(4, 2))
    step = check_training(model, *batch, make_optimizer=torch.optim.AdamW).step
    stages = dict(step.compilationStages(*batch))
    assert "# forward body.0.0" in stages["backward"] and "# backward body.1" in stages["backward"]
    assert "# backward body.0" not in stages["backward"]
    assert "optimizer.body.0" not in stages["update"]
    assert torch.equal(backbone[0].weight, frozen)


def test_a_layer_norm_of_one_element_with_only_a_bias():
    model = Model(lambda m, x: F.layer_norm(x, (1,), None, m.bias).sum(), bias=torch.ones(1))
    check_training(model, torch.randn(3, 1))
