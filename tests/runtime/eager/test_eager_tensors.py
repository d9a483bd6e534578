"""Making, converting, describing and exchanging tensors."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import tilegrad
from runtime.eager.eager_judge import same
from tilegrad import eager


def test_importing_brings_in_neither_pytorch_nor_onnx():
    code = "import sys, tilegrad; tilegrad.eager.nn.Linear(1, 1).bias.sum().backward(); "
    code += "print({'torch', 'onnx', 'onnx_ir'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "data", [1, 2.5, True, [], [[1, 2.0]], [True, 2], range(3), np.ones(2), [np.float64(1), 2.0]]
)
def test_types_are_inferred_as_in_pytorch(data):
    same(eager.tensor(data), torch.tensor(data))


def test_tensor_copies_and_as_tensor_shares(T):
    array = np.zeros(2, np.float32)
    copied, shared = T.tensor(array), [T.as_tensor(array), T.from_numpy(array)]
    array += 1
    assert copied.sum() == 0 and all(x.sum() == 2 for x in shared)
    shared[0].numpy()[0] = np.asarray(shared[1])[1] = 5
    assert array.tolist() == [5, 5] and shared[0].is_set_to(shared[0].detach())
    with pytest.raises(RuntimeError, match="detach"):
        copied.requires_grad_().numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("send", [lambda x: x, torch.to_dlpack], ids=["tensor", "capsule"])
def test_dlpack_takes_bfloat16_and_capsules(dtype, send):
    theirs = torch.arange(6, dtype=dtype).view(2, 3).T
    (ours := eager.from_dlpack(send(theirs)))[0] += 0.5
    assert ours.tolist() == theirs.tolist() == [[0.5, 3.5], [1, 4], [2, 5]]
    for back in map(torch.from_dlpack, (ours, ours.__dlpack__())):
        assert (back.dtype, back.data_ptr()) == (dtype, theirs.data_ptr()) and back.equal(theirs)
    with pytest.raises(TypeError, match="unused DLPack capsule"):
        eager.from_dlpack([1])


def test_dlpack_shares_storage_with_pytorch():
    ours = eager.arange(6.0).view(2, 3).t()
    theirs = torch.from_dlpack(ours)
    eager.from_dlpack(theirs)[0] += 10
    assert ours.tolist() == theirs.tolist() == [[10, 13], [1, 4], [2, 5]]
    with pytest.raises(BufferError):
        np.from_dlpack(eager.ones(1, requires_grad=True))


def test_default_dtype(T):
    T.set_default_dtype(T.float64)
    try:
        made = [T.tensor(1.0), T.rand(1), T.arange(2) / 2, T.nn.Linear(1, 1).bias, T.Tensor([1])]
        assert {x.dtype for x in made} == {T.get_default_dtype()} == {T.double}
    finally:
        T.set_default_dtype(T.float32)
    with pytest.raises(TypeError):
        T.set_default_dtype(T.int32)


def test_dtypes_may_be_strings_or_numpys():
    for given in ("float16", "half", np.float16):
        assert eager.ones(1, dtype=given).dtype is eager.ones(1).to(given).dtype is eager.half
    with pytest.raises(TypeError, match="not a supported dtype"):
        eager.tensor([1j])
    with pytest.raises(tilegrad.Error, match="no device"):
        eager.ones(1).to("cuda")


def test_type_promotion_is_pytorchs():
    names = ["bool", "uint8", "int8", "int32", "int64", "bfloat16", "float16", "float32", "float64"]

    def results(T):
        types = [getattr(T, name) for name in names]
        tensors = [T.ones(shape, dtype=dtype) for dtype in types for shape in [(), (1,)]]
        pairs = [(a, b) for a in tensors for b in [*tensors, True, 2, 2.5]]
        found = [t for a, b in pairs for t in ((a * b).dtype, (a / b).dtype, T.result_type(a, b))]
        found += [T.promote_types(a, b) for a in types for b in types]
        return [str(dtype).split(".")[-1] for dtype in found]

    assert results(eager) == results(torch)


def test_mixed_floats_promote_in_products_and_gradients_keep_their_type():
    x = eager.ones(1, 1, 2, 2, requires_grad=True)
    weight = eager.ones(1, 1, 2, 2, dtype="float64", requires_grad=True)
    y = eager.nn.functional.conv2d(x, weight) + x @ weight
    y.sum().backward()
    assert (y.dtype, x.grad.dtype, weight.grad.dtype) == (eager.double, eager.float, eager.double)
    assert x.grad.flatten().tolist() == [6] * 4


def test_tensor_types(T):
    x = T.LongTensor([1, 2])
    assert x.type() == "torch.LongTensor" and isinstance(x.type(T.FloatTensor), T.FloatTensor)
    assert not isinstance(x, T.IntTensor) and x.bfloat16().dtype is T.bfloat16
    assert T.Tensor(2, 3).shape == x.new(T.Size([2, 3])).shape == (2, 3) and x.new([3]).item() == 3
    assert T.empty_like(x).dtype is x.new_empty(1).dtype is x.to("cpu").dtype
    assert (T.finfo(T.half).eps, T.iinfo(T.int8).min) == (2**-10, -128)


def test_layout(T):
    x = T.zeros(2, 3, 4)[1].t()
    assert (x.size(), x.size(-1), x.dim(), x.numel(), len(x)) == ((4, 3), 3, 2, 12, 4)
    assert (x.stride(), x.storage_offset(), x.element_size()) == ((1, 4), 12, 4)
    assert not x.is_contiguous() and x.mT.is_contiguous() and x.shape[1:].numel() == 3
    assert T.is_tensor(x) and T.is_floating_point(x) and x.device == T.device("cpu")
    assert T.arange(2).resize_(2, 2)[0].tolist() == [0, 1]
    with pytest.raises(IndexError):
        x.size(2)


def test_python_protocols(T):
    x = T.tensor([[1, 2], [3, 4]])
    assert [row.tolist() for row in x] == x.tolist() and 3 in x and 5 not in x
    assert (int(x[0, 1]), float(x[1, 0]), "abc"[x[0, 0]], f"{x[1, 1] / 8:.2f}") == (
        2,
        3,
        "b",
        "0.50",
    )
    assert {x: 1}[x] and x != None and not x[0, 0] - 1  # noqa: E711
    assert x.equal(x * 1) and not x.equal(x[0]) and T.allclose(x / 3 * 3, x.float())
    assert (np.float32(2) * x).tolist() == (x * np.int64(2)).tolist() == [[2, 4], [6, 8]]
    for refused in (x.item, lambda: bool(x)):
        with pytest.raises(RuntimeError):
            refused()


def test_text_is_pytorchs():
    def texts(T):
        x = T.tensor([[1.5, -2.25], [3.125, 4.0625]], requires_grad=True)
        numbers = [0.5, [0.5, 10.25], [1e-8, 1e8], [float("nan"), 1], [[1, 20]], [1.0, -20], []]
        return [repr(y) for y in (x, x * 2 > 0, T.nn.Parameter(x), -x, *map(T.tensor, numbers))]

    assert texts(eager) == texts(torch)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickles(protocol):
    weight = eager.nn.Parameter(eager.randn(2, 2))
    weight.note = "kept"
    saved = [weight, weight, eager.arange(4)[::2], eager.ones(1, dtype="bfloat16"), weight * 2]
    loaded = pickle.loads(pickle.dumps(saved, protocol))
    for old, new in zip(saved, loaded, strict=True):
        assert (type(old), old.dtype, old.requires_grad) == (
            type(new),
            new.dtype,
            new.requires_grad,
        )
        assert old.equal(new) and new.is_leaf
    assert loaded[0] is loaded[1] and loaded[0].note == "kept"


def test_functions_pickle_by_name():
    functions = [eager.tanh, eager.clip, eager.zeros_like, eager.nn.functional.max_pool2d]
    assert pickle.loads(pickle.dumps(functions)) == functions


def test_copies(T):
    x = T.ones(2, requires_grad=True)
    x.sum().backward()
    twin = copy.deepcopy(x)
    twin.data.zero_()
    twin.grad.zero_()
    assert twin.requires_grad and x.tolist() == x.grad.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="leaves"):
        copy.deepcopy(x * 2)


@pytest.mark.parametrize(
    "index", [(2,), (0, 0, 0), ([0, 3],), (1.5,), ([True, False, True],), ([0.5],)], ids=str
)
def test_bad_indices(T, index):
    with pytest.raises(IndexError):
        T.ones(2, 2)[tuple(T.tensor(i) if isinstance(i, list) else i for i in index)]


@pytest.mark.parametrize(
    "call",
    [
        "whole.add(1, alpha=0.5)",
        "whole**-1",
        "-whole.bool()",
        "whole.bool() - whole.bool()",
        "whole.float().bernoulli()",
        "whole.fill_(whole)",
        "whole.view(-2, -1)",
        "whole.split(0)",
        "whole.mm(whole)",
        "T.nn.functional.binary_cross_entropy(whole.float(), T.ones(2))",
        "T.nn.functional.embedding(T.zeros(1), T.ones(2, 2))",
    ],
)
def test_operands_without_a_meaning_are_refused(T, call):
    with pytest.raises(RuntimeError):
        eval(call, {"T": T, "whole": T.tensor([1, 2])})


def test_seeds_and_generators(T):
    T.manual_seed(5)
    state, first, second = T.get_rng_state(), T.rand(4), T.rand(4)
    own = T.Generator().manual_seed(5)
    assert T.initial_seed() == 5 and not first.equal(second)
    T.set_rng_state(state)
    assert T.rand(4, generator=own).equal(first) and T.rand(4).equal(first)
    assert T.seed() == T.initial_seed() != 5


SAMPLES = 20_000
DISTRIBUTIONS = {
    "rand": lambda T, x: T.rand(SAMPLES) + T.rand_like(x),
    "randn": lambda T, x: T.randn(SAMPLES) * T.randn_like(x),
    "randint": lambda T, x: T.randint(-3, 40, x.shape) + T.randint(50, size=x.shape),
    "normal": lambda T, x: T.normal(x + 1, 2) + T.normal(3, 0.5, x.shape),
    "uniform_": lambda T, x: x.uniform_(-1, 3),
    "normal_": lambda T, x: x.normal_(2, 3),
    "exponential_": lambda T, x: x.exponential_(2),
    "bernoulli": lambda T, x: T.bernoulli(x + 0.2) + 2 * x.bernoulli_(0.7),
    "multinomial": lambda T, x: T.tensor([1.0, 0, 3, 6]).multinomial(SAMPLES, True),
    "dropout": lambda T, x: T.nn.functional.dropout(x + 1, 0.25),
    "dropout2d": lambda T, x: T.nn.Dropout2d(0.25)(T.ones(100, 200, 2, 1)).sum((2, 3)),
    "xavier": lambda T, x: T.nn.init.xavier_uniform_(x.view(50, 400), 2),
    "xavier_normal": lambda T, x: T.nn.init.xavier_normal_(x.view(50, 100, 4)),
    "kaiming": lambda T, x: T.nn.init.kaiming_uniform_(x.view(50, 400), 0.5),
    "kaiming_normal": lambda T, x: T.nn.init.kaiming_normal_(x.view(50, 400), 0, "fan_out", "relu"),
    "trunc_normal": lambda T, x: T.nn.init.trunc_normal_(x, 1, 2, -1, 2),
    "linear": lambda T, x: T.nn.Linear(100, 200).weight,
    "transposed": lambda T, x: T.nn.ConvTranspose1d(40, 100, 5).weight,
    "embedding": lambda T, x: T.nn.Embedding(100, 200).weight,
    "attention": lambda T, x: T.nn.MultiheadAttention(80, 2).in_proj_weight,
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions_are_pytorchs(name):
    """By the Kolmogorov-Smirnov test, at a level of about one in a million."""
    ours, theirs = (
        DISTRIBUTIONS[name](T, T.zeros(SAMPLES)).detach().numpy() for T in (eager, torch)
    )
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    points = np.sort(theirs, None)[::20]
    below = [np.searchsorted(np.sort(x, None), points, "right") / x.size for x in (ours, theirs)]
    assert np.abs(below[0] - below[1]).max() < 2.7 * (2 / ours.size) ** 0.5


def test_randperm():
    order = eager.randperm(50).tolist()
    assert order != sorted(order) == list(range(50))
