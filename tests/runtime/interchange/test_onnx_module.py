"""ONNX files as modules."""

import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxruntime import quantization
from safetensors.numpy import load_file
from torch import nn

import tilegrad
from tests.runtime.interchange.onnx_models import (
    SquaredError,
    arrays,
    assert_same,
    check_standard,
    exported,
    model_of,
    normal,
    run,
)
from tilegrad import eager
from tilegrad.eager.nn import OnnxModule
from tilegrad.storage import onnx_models as writing

LINEAR = "g (float[N,3] x) => (float[N,2] y) { y = Gemm(x, w, b) }"


def train(source, batches, optimizer=eager.optim.SGD, **settings):
    model = SquaredError(source)
    optimizer = optimizer(model.parameters(), lr=0.1, **settings)
    step = tilegrad.trainingModel(model, optimizer=optimizer)
    losses = [step(*map(eager.tensor, batch)).item() for batch in batches]
    return model.net, optimizer, losses


def test_statistics_and_settings_are_not_weights():
    model = model_of(
        """g (float[N,1,4,4] x) => (float[N,3] y) {
            c = Conv(x, filters)
            n = BatchNormalization(c, scale, bias, mean, variance)
            big = Resize(n, , scales)
            masked = Add(big, mask)
            low = Max(masked, floor)
            flat = Reshape(low, shape)
            y = Gemm(flat, w)
        }""",
        filters=(2, 1, 3, 3), scale=(2,), bias=(2,), mean=(2,), variance=np.float32([1, 2]),
        scales=np.float32([1, 1, 2, 1]), mask=np.float32([0, -np.inf]), floor=np.float32(-1),
        shape=[-1, 16], w=(16, 3),
    )  # fmt: skip
    before = arrays(OnnxModule(model))
    batch = normal(4, 1, 4, 4), normal(4, 3)
    net, optimizer, _ = train(model, [batch] * 3, eager.optim.AdamW, weight_decay=0.1)
    changed = {name for name, x in arrays(net).items() if not np.array_equal(x, before[name])}
    assert changed == set(dict(net.named_parameters())) == {"filters", "scale", "bias", "w"}
    assert set(dict(net.named_buffers())) == {"mean", "variance"}
    assert len(optimizer.state) == 4
    listed = OnnxModule(model, parameters=["floor"])
    listed(batch[0]).sum().backward()
    assert listed.floor.grad != 0 and len(list(listed.parameters())) == 1


def test_the_notes_of_pytorchs_exporter_decide_what_is_a_weight():
    text = "g (float[2] x) => (float[2] y) { y = Sum(x, scalar, buffer, rotations, places) }"
    model = model_of(text, scalar=np.float32(1), buffer=(2,), rotations=(2,), places=(2,))
    kind = "pkg.torch.export.graph_signature.InputSpec.kind"
    sources = "pkg.onnxscript.optimizer.folded_from"
    for name, key, value in [
        ("scalar", kind, "PARAMETER"),
        ("buffer", kind, "BUFFER"),
        ("rotations", sources, "['arange', 'cos', 'rotary.inv_freq']"),
        ("places", sources, "['arange', 'positions.weight']"),
    ]:
        model.graph.value_info.add(name=name).metadata_props.add(key=key, value=value)
    assert list(OnnxModule(model).state_dict()) == ["scalar", "places"]


def test_a_branch_on_the_data_is_compiled_and_differentiated():
    model = model_of(
        """g (float[2] x) => (float[2] y) {
            total = ReduceSum <keepdims = 0> (x)
            positive = Greater(total, zero)
            y = If (positive) <then_branch = a () => (float[2] p) { p = Mul(x, w) },
                               else_branch = b () => (float[2] q) { q = Neg(w) }>
        }""",
        zero=np.float32(0),
        w=np.float32([1, 1]),
    )
    x, zeros = np.float32([1, 2]), np.zeros(2, np.float32)
    net, _, losses = train(model, [(x, zeros), (-x, zeros)])
    assert losses == pytest.approx([2.5, 0.585]) and net.w.tolist() == pytest.approx([0.81, 0.54])


class Spare(nn.Module):
    """Its file omits outputs that a backward pass might want."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv1d(2, 3, 1), nn.LayerNorm(6), nn.Linear(3, 2)

    def forward(self, x):
        return self.last(F.dropout(F.max_pool1d(self.norm(self.first(x)), 2), 0.5, False))


class Skip(nn.Module):
    def __init__(self, size, **resizing):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 3, 3, padding=1), nn.Conv2d(6, 1, 3)
        self.resize = nn.Upsample(size, **resizing)

    def forward(self, x):
        skip = self.down(x)
        return self.up(torch.cat([self.resize(F.max_pool2d(skip, 2)), skip], 1))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = kind(3, 4, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(x)[0]


def encoder():
    return nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True))


def separable():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.BatchNorm2d(4), nn.Hardswish(),
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.GroupNorm(2, 4), nn.PReLU(4),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    )  # fmt: skip


FROM_PYTORCH = {
    "spare outputs, opset 17": (Spare, (2, 6), 17),
    "spare outputs, opset 15": (Spare, (2, 6), 15),
    "spare outputs, opset 9": (Spare, (2, 6), 9),
    "nearest": (lambda: Skip(7), (2, 7, 7), 17),
    "nearest, opset 9": (lambda: Skip(None, scale_factor=2), (2, 6, 6), 9),
    "bilinear": (lambda: Skip(7, mode="bilinear"), (2, 7, 7), 17),
    "aligned corners": (lambda: Skip(7, mode="bilinear", align_corners=True), (2, 7, 7), 11),
    "gru": (lambda: Recurrent(nn.GRU), (5, 3), 14),
    "lstm": (lambda: Recurrent(nn.LSTM), (5, 3), 14),
    "encoder": (encoder, (5, 8), 20),
    "separable": (separable, (2, 6, 7), 14),
}


@pytest.mark.parametrize("name", FROM_PYTORCH)
def test_an_exported_file_trains_as_its_pytorch_model_does(name, tmp_path):
    make, shape, opset = FROM_PYTORCH[name]
    module, x = make().eval(), torch.randn(3, *shape)
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "N"}}}
    path = exported(module, (x,), tmp_path / "m.onnx", opset_version=opset, **names)
    batches = [(x[:n].numpy(), normal(*module(x[:n]).shape)) for n in (3, 3, 2)]
    net, _, losses = train(path, batches, momentum=0.9)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
    for (inputs, target), ours in zip(batches, losses, strict=True):
        optimizer.zero_grad()
        (loss := F.mse_loss(module(torch.tensor(inputs)), torch.tensor(target))).backward()
        optimizer.step()
        assert ours == pytest.approx(loss.item(), rel=1e-4)
    ours, theirs = ({k: p.detach().numpy() for k, p in m.named_parameters()} for m in (net, module))
    assert_same(ours, theirs, 1e-4)
    net.save(tmp_path / "trained.onnx")
    (served,) = run(tmp_path / "trained.onnx", x=x.numpy()).values()
    np.testing.assert_allclose(served, module(x).detach(), atol=1e-4)


def test_single_output_nodes_have_the_gradients_of_their_decomposition():
    text = """g (float[N,2,4] x) => (float[N,2,2] y) {
        h = Mul(x, first)  %s
        p = MaxPool <kernel_shape = [2], strides = [2]> (n)  d = Dropout(p)
        y = MatMul(d, last) }"""
    whole = "n = LayerNormalization(h, scale, bias)"
    parts = """m = ReduceMean <axes = [-1]> (h)  c = Sub(h, m)  s = Mul(c, c)
        v = ReduceMean <axes = [-1]> (s)  e = Add(v, epsilon)  r = Sqrt(e)  u = Div(c, r)
        t = Mul(u, scale)  n = Add(t, bias)"""
    shapes = {"first": (4,), "scale": (4,), "bias": (4,), "last": (2, 2)}
    models = (
        model_of(text % whole, **shapes),
        model_of(text % parts, 15, **shapes, epsilon=np.float32(1e-5)),
    )
    trained = [
        arrays(train(model, [(normal(3, 2, 4), normal(3, 2, 2))] * 3)[0]) for model in models
    ]
    assert_same(*trained, 1e-5)
    assert not np.allclose(trained[0]["first"], arrays(OnnxModule(models[0]))["first"])


@pytest.mark.parametrize("opset", [9, 13, 21])
def test_a_file_of_any_opset_gives_a_standard_training_graph(opset, tmp_path):
    model, x, target = (
        SquaredError(model_of(LINEAR, opset, w=(3, 2), b=(2,))),
        normal(4, 3),
        normal(4, 2),
    )
    step = tilegrad.trainingModel(model, optimizer=eager.optim.SGD(model.parameters(), 0.1))
    step.exportTrainingGraph(path := tmp_path / "s.onnx", eager.tensor(x), eager.tensor(target))
    check_standard(path)
    state = load_file(tmp_path / "s.safetensors")
    slope = x.T @ (x @ state["net.w"] + state["net.b"] - target) * 2 / target.size
    new = run(path, x=x, target=target, **state)["net.w.next"]
    np.testing.assert_allclose(new, state["net.w"] - 0.1 * slope, atol=1e-5)


def test_a_scattered_maximum_keeps_a_nan():
    text = """g (float[2] x, float[2] u) => (float[2] y) {
        y = ScatterElements <reduction = "max"> (x, at, u) }"""
    step = tilegrad.inferenceModel(OnnxModule(model_of(text, 18, at=[0, 1])))
    assert step(eager.tensor([np.nan, 1]), eager.tensor([1, np.nan])).isnan().all()


def test_a_dropout_node_drops_only_if_the_file_and_the_module_say_so():
    text = "g (float[N] x) => (float[N] y) { y = Dropout(x, rate, on) }"
    x = eager.ones(1000)
    module = OnnxModule(model_of(text, rate=np.float32(0.5), on=True))
    assert 400 < (module(x) == 2).sum() < 600
    assert module.eval()(x).equal(x)
    assert OnnxModule(model_of(text, rate=np.float32(0.5), on=False))(x).equal(x)


def test_a_batch_norm_that_was_saved_in_training_mode_moves_its_statistics():
    text = """g (float[N,1] x) => (float[N,1] y) {
        y, m, v = BatchNormalization <training_mode = 1> (x, one, zero, mean, variance) }"""
    ones, zeros = np.ones(1, np.float32), np.zeros(1, np.float32)
    x = np.float32([[0], [1], [2], [3]])
    net, *_ = train(model_of(text, one=ones, zero=zeros, mean=zeros, variance=ones), [(x, x)])
    assert (net.mean.item(), net.variance.item()) == pytest.approx((0.15, 1.025))  # ONNX's formula


def test_a_symbolic_batch_takes_any_size_on_one_optimizer_state():
    text = "g (float[N,3,4] x) => (float[N,3,5] y) { p = MatMul(x, w) y = Add(p, b) }"
    model = model_of(text, w=(4, 5), b=(5,))
    weights = {k: torch.tensor(x, requires_grad=True) for k, x in arrays(OnnxModule(model)).items()}
    batches = [(normal(n, 3, 4), normal(n, 3, 5)) for n in (1, 4, 1)]
    optimizer = torch.optim.Adam(weights.values(), lr=0.1)
    for x, target in batches:
        optimizer.zero_grad()
        F.mse_loss(torch.tensor(x) @ weights["w"] + weights["b"], torch.tensor(target)).backward()
        optimizer.step()
    net, *_ = train(model, batches, eager.optim.Adam)
    assert_same(arrays(net), {name: x.detach() for name, x in weights.items()}, 1e-5)


def test_local_functions_train_as_their_inlined_file_and_are_saved(tmp_path):
    weights = {"w1": (3, 3), "w2": (3, 2)}
    with_function = model_of(
        """g (float[N,3] x) => (float[N,2] y) {
            h = local.Layer <factor = 2.0> (x, w1)
            y = local.Layer(h, w2)
        }
        <domain: "local", opset_import: ["": 17]>
        Layer <factor: float = 0.5> (x, w) => (y) {
            p = Gemm <alpha: float = @factor> (x, w)
            y = Relu(p)
        }""",
        domains=', "local": 1',
        **weights,
    )
    inlined = model_of(
        """g (float[N,3] x) => (float[N,2] y) {
            p = Gemm <alpha = 2.0> (x, w1)  h = Relu(p)  q = Gemm <alpha = 0.5> (h, w2)  y = Relu(q)
        }""",
        **weights,
    )
    batches = [(normal(8, 3), normal(8, 2))] * 3
    (net, _, losses), (plain, _, expected) = train(with_function, batches), train(inlined, batches)
    assert losses == expected and losses[2] < losses[0]
    assert_same(arrays(net), arrays(plain))
    net.save(tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    assert (saved.functions, saved.graph.node) == (
        with_function.functions,
        with_function.graph.node,
    )


def test_a_row_that_is_masked_out_whole_has_a_finite_gradient(tmp_path):
    class Attention(nn.Module):
        def forward(self, x, mask):
            return F.scaled_dot_product_attention(x, x, x, mask)

    x = torch.randn(1, 1, 3, 4, requires_grad=True)
    mask = torch.ones(3, 3, dtype=torch.bool).tril(-1)
    Attention()(x, mask).square().sum().backward()
    ours = eager.tensor(x.detach().numpy(), requires_grad=True)
    module = OnnxModule(exported(Attention(), (x, mask), tmp_path / "m.onnx"))
    module(ours, mask.numpy()).square().sum().backward()
    np.testing.assert_allclose(ours.grad.numpy(), x.grad, atol=1e-5)


RESIDUAL = """g (float[N,8] x) => (float[N,2] y) {
    shifted = Add(x, shift)
    [backbone] p = %s
    features = Add(p, shifted)
    [head] y = MatMul(features, head)
}"""


@pytest.fixture(params=["dynamic", "static", "without a rule"])
def with_backbone(request, tmp_path):
    tensors, path = {"shift": (8,), "w": (8, 8), "head": (8, 2)}, tmp_path / "backbone.onnx"
    if request.param == "without a rule":
        node = "com.microsoft.TransposeMatMul <alpha = 0.5> (shifted, w)"
        onnx.save(model_of(RESIDUAL % node, domains=', "com.microsoft": 1', **tensors), path)
        return path

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": normal(64, 8)}])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(model_of(RESIDUAL % "MatMul(shifted, w)", **tensors), source := tmp_path / "m.onnx")
    # With signed weights, onnxruntime's sums saturate on some processors.
    unsigned = quantization.QuantType.QUInt8
    choices = {"nodes_to_quantize": ["backbone"], "weight_type": unsigned}
    if request.param == "dynamic":
        quantization.quantize_dynamic(source, path, **choices)
    else:
        form = quantization.QuantFormat.QOperator
        quantization.quantize_static(
            source, path, Reader(), form, activation_type=unsigned, **choices
        )
    return path


def test_a_head_trains_on_a_backbone_that_passes_no_gradient(with_backbone):
    x, module = normal(16, 8), OnnxModule(with_backbone)
    expected = run(with_backbone, x=x)["y"]
    np.testing.assert_allclose(module(x).detach().numpy(), expected, 1e-4, 1e-4)
    assert [name for name, p in module.named_parameters() if p.requires_grad] == ["head"]
    *_, losses = train(with_backbone, [(x, x[:, :2])] * 10, eager.optim.Adam)
    assert losses[0] == pytest.approx(((expected - x[:, :2]) ** 2).mean(), rel=1e-4)
    assert losses[-1] < losses[0] / 2


def test_a_gradient_that_would_be_partly_lost_is_refused(with_backbone):
    model = SquaredError(with_backbone).requires_grad_()
    batch = eager.randn(4, 8), eager.randn(4, 2)
    with pytest.raises(tilegrad.Error, match=r"No gradient passes through the .* node"):
        model(*batch).backward()
    with pytest.raises(tilegrad.Error, match=r"No gradient passes through the .* node"):
        tilegrad.trainingModel(model, optimizer=eager.optim.SGD(model.parameters(), 0.1))(*batch)


def test_inputs_go_by_position_or_name_and_are_checked():
    text = 'g (float[N,2] "input.1", int64[1] "in") => (float[N,2] a, int64[1] b)'
    module = OnnxModule(model_of(text + '{ a = Neg("input.1") b = Neg("in") }'))
    x, n = eager.ones(3, 2), eager.tensor([4])
    for a, b in (module(x, n), module(in_=n, input_1=x), module(x, **{"in": n})):
        assert a.equal(-x) and b.item() == -4
    assert tilegrad.inferenceModel(module)(x, in_=n)[1].item() == -4
    with pytest.raises(tilegrad.Error, match=r"'input.1' must be float32\[N,2\].*\[3,5\]"):
        module(eager.ones(3, 5), n)


def test_copies_are_independent():
    module, x = OnnxModule(model_of(LINEAR, w=(3, 2), b=(2,))), eager.ones(1, 3)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        with eager.no_grad():
            other.b += 1
        assert eager.allclose(other(x), module(x) + 1)


def with_external_data(folder):
    folder.mkdir()
    model = model_of(LINEAR.replace("3", "300"), w=(300, 2), b=(2,))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="weights")
    return folder / "m.onnx"


def test_external_data_is_read_and_written(tmp_path, monkeypatch):
    source, target = with_external_data(tmp_path / "source"), tmp_path / "m.onnx"
    before = {path: path.read_bytes() for path in source.parent.iterdir()}
    monkeypatch.setattr(writing, "EMBEDDED_LIMIT", 1000)
    OnnxModule(source).save(target)
    net, *_ = train(source, [(x := normal(4, 300), normal(4, 2))])
    net.save(target)
    assert target.stat().st_size < 1000 and len(list(tmp_path.glob("*.data"))) == 1
    assert_same(arrays(OnnxModule(target)), arrays(net))
    np.testing.assert_allclose(run(target, x=x)["y"], net(x).detach().numpy(), 1e-4)
    assert before == {path: path.read_bytes() for path in source.parent.iterdir()}


def test_constants_and_packed_tensors_may_be_external_too(tmp_path):
    text = """g (float[3] x) => (float[3] y) { k = Constant <value = float[3] {0, 0, 0}> ()
        d = DequantizeLinear(q, scale)  p = Mul(x, d)  y = Add(p, k) }"""
    model = model_of(text, 21, q=np.array([1, -2, 3], ml_dtypes.int4), scale=np.float32(2))
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.float32([1, 2, 3])))
    external = {"save_as_external_data": True, "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "m.onnx", location="data", **external)
    assert (tmp_path / "data").stat().st_size == 18
    assert OnnxModule(tmp_path / "m.onnx")(eager.ones(3)).tolist() == [3, -2, 9]


@pytest.mark.parametrize("way", ["parent", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(way, tmp_path):
    path = with_external_data(tmp_path / "model")
    outside = (path.parent / "weights").rename(tmp_path / "weights")
    (path.parent / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    places = {"parent": "../weights", "absolute": str(outside), "link": "link"}
    model.graph.initializer[0].external_data[0].value = places[way]
    path.write_bytes(model.SerializeToString())
    with pytest.raises(tilegrad.Error, match="outside the model's folder"):
        OnnxModule(path)


def test_bad_files_are_refused_by_cause(tmp_path):
    whole = model_of(LINEAR, w=(3, 2), b=(2,)).SerializeToString()
    old = model_of(LINEAR, 6, w=(3, 2), b=(2,)).SerializeToString()
    new = model_of(LINEAR, 999, w=(3, 2), b=(2,)).SerializeToString()
    causes = {whole[:-9]: "cut short", b"": "not an ONNX", old: "opset 6", new: "Upgrade onnx"}
    for content, cause in causes.items():
        (tmp_path / "m.onnx").write_bytes(content)
        with pytest.raises(tilegrad.Error, match=cause):
            OnnxModule(tmp_path / "m.onnx")
    path = with_external_data(tmp_path / "model")
    (path.parent / "weights").write_bytes(bytes(8))
    with pytest.raises(tilegrad.Error, match=r"'w' .* is damaged"):
        OnnxModule(path)
    with pytest.raises(tilegrad.Error, match=r"(?s)defines its input 'b'.*Gemm node"):
        OnnxModule(model_of(LINEAR, w=(3, 2)))(eager.ones(1, 3))


def test_onnx_is_loaded_only_when_a_file_is():
    code = "import sys; from tilegrad.eager.nn import OnnxModule; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
