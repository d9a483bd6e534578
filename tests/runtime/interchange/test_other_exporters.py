"""Files as other tools write them. Stock onnxruntime judges values and gradients."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import tilegrad
from tests.runtime.interchange.onnx_models import SquaredError, arrays, model_of, normal, run
from tilegrad import eager
from tilegrad.eager.nn import OnnxModule

DOMAINS = ', "com.microsoft": 1, "ai.onnx.ml": 1'


def file_of(body, shape, opset=17, **tensors):
    text = f"g (float[{str(list(shape))[1:-1]}] x) => (float[] y) {{ {body} }}"
    return model_of(text.replace("ms.", "com.microsoft."), opset, DOMAINS, **tensors)


def constant(*shape):
    values = ", ".join(map(str, normal(*shape).ravel()))
    return f"Constant <value = float{list(shape)} {{{values}}}> ()"


def recurrent(kind, gates, settings, more=""):
    body = f"y = {kind} <hidden_size = 2, {settings}> (x, w, r, b{more})"
    sides = 1 + ("bidirectional" in settings)
    shapes = {"w": (sides, 2 * gates, 3), "r": (sides, 2 * gates, 2), "b": (sides, 4 * gates)}
    return file_of(body, (3, 2, 3), **shapes, **({"h": (1, 2, 2)} if more else {}))


SEQUENCE, NORM = (2, 3, 4), {"g": (4,), "s": (4,), "b": (4,)}
PACKED = np.random.default_rng(0).integers(0, 256, (3, 3, 8), np.uint8)
LINEAR = """label, y = ai.onnx.ml.LinearClassifier <classlabels_ints = [%s], intercepts = [%s],
    coefficients = [%s], post_transform = "%s"> (x)"""
TRAINED = {
    "constants": file_of(
        f"w = {constant(4, 2)} p = MatMul(x, w) b = {constant(2)} y = Add(p, b)", (3, 4)
    ),
    "branches": file_of(
        f"""t = ReduceSum <keepdims = 0> (x)  c = Less(t, t)  y = If (c) <
            then_branch = a () => (float[] p) {{ w = {constant(4, 2)} p = MatMul(x, w) }},
            else_branch = b () => (float[] q) <float[4,1] w = {{1, 2, -1, 0}}> {{
                k = Concat <axis = 1> (w, w) q = MatMul(x, k) }}>""",
        (3, 4),
    ),
    "three classes": file_of(
        LINEAR % ("4, 5, 7", "0.0, 0.1, 0.2", "1.0, 0.0, 0.5, 1.0, -1.0, 2.0", "SOFTMAX"), (3, 2)
    ),
    "two classes": file_of(
        LINEAR % ("0, 1", "-0.5, 0.5", "-1.0, 2.0, 1.0, -2.0", "LOGISTIC"), (3, 2)
    ),
    "regression": file_of(
        """s = ai.onnx.ml.Scaler <offset = [1.0, 2.0], scale = [0.5, 2.0]> (x)
        y = ai.onnx.ml.LinearRegressor <coefficients = [1.0, -2.0], intercepts = [0.5]> (s)""",
        (3, 2),
    ),
    "opset 7": file_of(
        "c = Conv(x, w) y = Upsample <scales = [1.0, 1.0, 2.0, 2.0]> (c)",
        (1, 2, 3, 3),
        7,
        w=(2, 2, 2, 2),
    ),
    "clipped": recurrent("LSTM", 4, "clip = 0.7, input_forget = 1"),
    "learned start": recurrent(
        "GRU",
        3,
        'activations = ["HardSigmoid", "Softsign"], '
        "activation_alpha = [0.3], activation_beta = [0.4]",
        ', "", h',
    ),
    "two sides": recurrent(
        "RNN",
        1,
        'direction = "bidirectional", activations = ["LeakyRelu", "LeakyRelu"], '
        "activation_alpha = [0.1, 0.3]",
    ),
    "gelus": file_of(
        "a = ms.FastGelu(x, b) c = ms.BiasGelu(a, s) y = ms.QuickGelu(c)", SEQUENCE, b=(4,), s=(4,)
    ),
    "skips": file_of(
        """a, "", "", t = ms.SkipLayerNormalization(x, x, g, s, b)
        y = ms.SkipSimplifiedLayerNormalization(a, t, g)""",
        SEQUENCE,
        **NORM,
    ),
    "embedding": file_of(
        """e, n = ms.EmbedLayerNormalization(ids, ids, words, places, kinds, g, s, mask)
        a = Add(e, x)  y = ms.Attention <num_heads = 2> (a, w, b, n)""",
        SEQUENCE,
        ids=np.int32([[0, 1, 2], [2, 1, 0]]),
        mask=np.int32([[1, 1, 0], [1, 1, 1]]),
        words=(3, 4),
        places=(5, 4),
        kinds=(3, 4),
        g=(4,),
        s=(4,),
        w=(4, 12),
        b=(12,),
    ),
    "heads": file_of(
        """k = ms.FusedMatMul <transB = 1, alpha = 0.5> (x, w)
        y = ms.MultiHeadAttention <num_heads = 2, unidirectional = 1> (x, k, k, b, mask)""",
        SEQUENCE,
        w=(4, 4),
        b=(12,),
        mask=np.int32([[1, 1, 0], [1, 1, 1]]),
    ),
    "rotations": file_of(
        """h = MatMul(x, w)  r = ms.RotaryEmbedding <interleaved = 1> (h, at, cos, sin)
        y, k, v = ms.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (
            r, "", "", "", "", last, total, cos, sin)""",
        SEQUENCE,
        w=(4, 64),
        cos=(5, 8),
        sin=(5, 8),
        at=[[1, 2, 4], [0, 1, 2]],
        last=np.int32([2, 2]),
        total=np.int32(3),
    ),
    "a function's constant": model_of(
        f"""g (float[3,2] x) => (float[] y) {{ h = own.Layer(x) y = own.Layer(h) }}
        <domain: "own", opset_import: ["": 17]>
        Layer (x) => (y) {{ w = {constant(2, 2)} y = MatMul(x, w) }}""",
        domains=', "own": 1',
    ),
    "fused layers": file_of(
        """c = ms.FusedConv <activation = "Tanh"> (x, w, b)  f = Flatten(c)
        y = ms.FusedGemm <activation = "LeakyRelu", activation_alpha = 0.1> (f, v, b)""",
        (2, 2, 3, 3),
        w=(2, 2, 2, 2),
        b=(2,),
        v=(8, 2),
    ),
    "four bits": file_of(
        "h = MatMul(x, w) "
        "y = ms.MatMulNBits <K = 40, N = 3, bits = 4, block_size = 16> (h, q, steps, zeros)",
        (2, 4),
        w=(4, 40),
        q=PACKED,
        steps=normal(9) / 20,
        zeros=PACKED.ravel()[:6],
    ),
}


@pytest.mark.parametrize("name", TRAINED)
def test_a_step_lowers_onnxruntimes_loss_as_the_gradient_promises(name, tmp_path):
    model = TRAINED[name]
    x = normal(*(n.dim_value for n in model.graph.input[0].type.tensor_type.shape.dim))
    net, expected = OnnxModule(model), run(model, x=x)["y"]
    np.testing.assert_allclose((y := net(x)).detach().numpy(), expected, atol=1e-4)
    (y * eager.tensor(probe := normal(*y.shape, seed=3))).sum().backward()
    weights = [p for p in net.parameters() if p.grad is not None and p.grad.any()]
    assert len(weights) == len(list(net.parameters())) - (name == "branches") > 0
    slope = sum((p.grad**2).sum().item() for p in weights)
    eager.optim.SGD(weights, lr=(rate := 2e-3 / slope**0.5)).step()
    net.save(tmp_path / "m.onnx")
    fall = ((expected - run(tmp_path / "m.onnx", x=x)["y"]) * probe).sum()
    assert fall == pytest.approx(rate * slope, rel=0.03)


ANGLES = np.arange(6, dtype=np.float32)[:, None] / np.float32([1, 10, 100, 1000])
CONV, IMAGE = "y = Conv(n, w)", (1, 3, 4, 4)
FIXED = {
    "mean and deviation": (f"c = Sub(x, k) n = Div(c, k) {CONV}", IMAGE, (1, 3, 1, 1)),
    "their reciprocals": (f"c = Mul(x, k) n = Add(c, k) {CONV}", IMAGE, (3, 1, 1)),
    "a colour's scale": (f"n = Mul(x, k) {CONV}", IMAGE, (3, 1, 1)),
    "a scale": ("p = MatMul(x, w) y = Mul(p, k)", (6, 4), (1, 1)),
    "a one": ("p = MatMul(x, w) e = Erf(p) y = Add(e, k)", (6, 4), np.ones(4, np.float32)),
    "a scaled matrix": ("v = Mul(w, k) y = MatMul(x, v)", (6, 4), (1,)),
    "a mask": ("p = MatMul(x, w) y = Mul(p, k)", (6, 4), np.tri(6, 4, dtype=np.float32)),
    "an added mask": ("p = MatMul(x, w) y = Add(p, k)", (6, 4), np.tri(6, 4, dtype="f") * -1e4),
    "positions": ("p = MatMul(x, w) y = Add(p, k)", (6, 4), np.sin(ANGLES)),
    "an exponent": ("p = MatMul(x, w) y = Pow(p, k)", (6, 4), np.float32([2, 3, 2, 3])),
}


@pytest.mark.parametrize("name", FIXED)
def test_arithmetic_constants_are_no_weights(name):
    body, shape, k = FIXED[name]
    model = file_of(body, shape, k=k, w=(2, 3, 1, 1) if shape == IMAGE else (4, 4))
    assert list(dict(OnnxModule(model).named_parameters())) == ["w"]


def test_a_shift_that_a_mean_is_subtracted_from_is_a_weight():
    body = "p = MatMul(x, w) m = ReduceMean(p) d = Sub(b, m) y = Add(p, d)"
    model = file_of(body, (3, 4), w=(4, 4), b=np.zeros(4, np.float32))
    assert list(dict(OnnxModule(model).named_parameters())) == ["w", "b"]


def test_the_bias_of_one_feature_is_a_weight():
    model = file_of("p = MatMul(x, w) y = Add(p, b)", (3, 4), w=(4, 1), b=(1,))
    assert list(dict(OnnxModule(model).named_parameters())) == ["w", "b"]


def test_patterns_find_a_matrix_by_its_scope_its_notes_or_its_bias():
    body = 'p = MatMul(x, a) q = MatMul(p, b) r = MatMul(q, c) y = Add(r, "body.2.bias")'
    model = file_of(body, (2, 2), a=(2, 2), b=(2, 2), c=(2, 2), **{"body.2.bias": (2,)})
    model.graph.node[0].name = "/body/body.0/MatMul"
    scopes = "['', 'body', 'body.1', 'linear']"
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    net = OnnxModule(model)
    assert [list(net.matching(f"body.{i}.weight")) for i in range(3)] == [["a"], ["b"], ["c"]]
    assert len(net.matching("body")) == 4 and list(net.matching("*.bias")) == ["body.2.bias"]
    with pytest.raises(tilegrad.Error, match="'head' matches no weight"):
        net.matching("head")


def test_a_quantising_pair_passes_the_gradient_inside_its_range():
    body = "q = QuantizeLinear(w, s, z) d = DequantizeLinear(q, s, z) y = MatMul(x, d)"
    model = file_of(body, (1, 3), w=np.float32([0.33, 99, -1]), s=np.float32(0.1), z=np.int8(3))
    (y := (net := OnnxModule(model))(x := np.float32([[1, 2, 3]]))).sum().backward()
    assert y.item() == pytest.approx(run(model, x=x)["y"].item())
    assert net.w.grad.tolist() == pytest.approx([1, 0, 3])


HALF = "g (float16[N,1] x) => (float16[N,1] y) { y = MatMul(x, w) }"


def test_steps_below_a_float16_weights_rounding_add_up(tmp_path):
    model = SquaredError(model_of(HALF, w=np.float16([[1]])))
    step = tilegrad.trainingModel(model, optimizer=eager.optim.SGD(model.parameters(), lr=5e-5))
    for _ in range(50):
        step(eager.ones(1, 1).half(), eager.zeros(1, 1).half())
    model.net.save(tmp_path / "m.onnx")
    y = run(tmp_path / "m.onnx", x=np.float16([[1]]))["y"]
    assert y.dtype == np.float16 and y.item() == pytest.approx(0.9999**50, abs=5e-4)


def test_a_cast_to_float16_rounds_values_but_not_gradients():
    body = "h = Mul(x, first) n = Cast <to = 10> (h) p = MatMul(n, w) y = Cast <to = 1> (p)"
    net = OnnxModule(file_of(body, (1, 2), first=np.ones(2, "f"), w=np.float16([1, 2])))
    ((y := net(np.float32([[1.0001, 1]]))) * 1e-9).sum().backward()
    assert y.item() == 3 and net.first.grad.tolist() == pytest.approx([1.0001e-9, 2e-9], abs=1e-14)


def test_a_checkpoint_of_the_first_releases_choice_of_weights_loads(tmp_path):
    """It trained the scale, and not the constant."""
    file = file_of(
        f"p = MatMul(x, w) s = Mul(p, k) v = {constant(2, 2)} y = MatMul(s, v)",
        (3, 2),
        w=(2, 2),
        k=(1,),
    )

    def trainer(**choice):
        model = SquaredError(file)
        model.net = OnnxModule(file, **choice)
        return tilegrad.trainingModel(model, optimizer=eager.optim.Adam(model.parameters()))

    (old := trainer(parameters=["w", "k"]))(eager.ones(3, 2), eager.ones(3, 2))
    old.saveCheckpoint(tmp_path / "state")
    (new := trainer()).loadCheckpoint(tmp_path / "state")
    x = eager.ones(3, 2)
    assert new.net(x).equal(old.net(x)) and arrays(new.net)["k"] == arrays(old.net)["k"]


def test_a_checkpoint_of_float16_weights_loads_into_their_masters(tmp_path):
    step = tilegrad.inferenceModel(OnnxModule(model_of(HALF, w=np.float16([[1]]))))
    step.saveCheckpoint(path := tmp_path / "state")
    save_file(load_file(path) | {"w": np.float16([[3]])}, path)
    step.loadCheckpoint(path)
    assert step.w.item() == 3 and step.w.dtype == eager.float32


def test_an_input_with_a_default_can_be_given():
    model = model_of(
        "g (float[2] x, float[1] t) => (float[2] y) { y = Div(x, t) }", t=np.float32([2])
    )
    step, x = tilegrad.inferenceModel(OnnxModule(model)), eager.ones(2)
    assert (step(x).tolist(), step(x, t=eager.tensor([4.0])).tolist()) == ([0.5] * 2, [0.25] * 2)


def test_weights_may_be_named_as_unnamed_values_are():
    body = "p = MatMul(x, val_1) h = Tanh(p) y = MatMul(h, val_0)"
    model, x = file_of(body, (2, 2), val_0=(2, 2), val_1=(2, 2)), normal(2, 2)
    y = tilegrad.inferenceModel(OnnxModule(model))(eager.tensor(x))
    np.testing.assert_allclose(y.numpy(), run(model, x=x)["y"], atol=1e-5)


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    model = file_of("y = MatMul(x, w)", (1, 2), w=(w := normal(2, 2)))
    onnx.save(
        model, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0
    )
    (shown := tmp_path / "shown").mkdir()
    for name in ("m.onnx", "data"):
        (shown / name).symlink_to((tmp_path / name).rename(blobs / f"{name}.blob"))
    np.testing.assert_array_equal(arrays(OnnxModule(shown / "m.onnx"))["w"], w)


def test_a_loop_of_no_turns_stacks_nothing():
    body = """y = Loop (n, "") <body = b (int64 i, bool go) => (bool on, float[2] row) {
        on = Identity(go) row = Neg(x) }>"""
    assert OnnxModule(file_of(body, (2,), n=np.int64(0)))(eager.ones(2)).shape == (0, 2)
