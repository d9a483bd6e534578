"""Random shapes, broadcasts and index expressions, checked as the table's rows are."""

import numpy as np
import pytest
import torch

from runtime.eager.eager_judge import check_against_pytorch, check_compiled, check_everything

BINARY = ["add", "sub", "mul", "div", "pow", "maximum", "atan2", "remainder"]
REDUCTIONS = ["sum", "mean", "amax", "logsumexp"]


def some_shape(random, least=0):
    return tuple(random.integers(1, 4, random.integers(least, 4)).tolist())


def broadcastable(random, shape):
    return tuple(
        size if random.random() < 0.6 else 1 for size in shape[random.integers(len(shape) + 1) :]
    )


@pytest.mark.parametrize("seed", range(30))
def test_broadcasts_and_reductions(seed):
    random = np.random.default_rng(seed)
    shape = some_shape(random)
    arrays = [np.asarray(random.uniform(0.5, 2, broadcastable(random, shape))) for _ in range(3)]
    first, second = random.choice(BINARY, 2)
    reduction, keep, pick = random.choice(REDUCTIONS), bool(seed % 2), random.random()

    def function(T, a, b, c):
        y = getattr(T, second)(c, getattr(T, first)(a, b).exp().log1p())
        return y, getattr(y, reduction)(int(pick * y.ndim) - max(y.ndim, 1), keep)

    check_everything(function, arrays)


@pytest.mark.parametrize("seed", range(15))
def test_matrix_products(seed):
    random = np.random.default_rng(seed)
    batch, (rows, inner, columns) = some_shape(random)[:2], random.integers(1, 3, 3)
    left = (*broadcastable(random, batch), rows, inner) if seed % 4 else (inner,)
    right = (*broadcastable(random, batch), inner, columns) if seed % 3 else (inner,)
    check_everything(lambda T, a, b: a @ b, [random.normal(size=left), random.normal(size=right)])


def some_index(random, shape, distinct):
    """Mixes every kind of entry. Index arrays have one length, so that they broadcast."""
    length, index = random.integers(1, min(shape) + 1), []
    for size in shape:
        places = random.choice(size, length, replace=not distinct)
        mask = np.isin(np.arange(size), random.choice(size, length, replace=False))
        start, stop = random.integers(-size - 1, size + 2, 2).tolist()
        kinds = [int(random.integers(-size, size)), slice(start, None, 2), slice(None, stop)]
        kinds += [slice(None), (places - size).tolist(), places, places[:, None], mask]
        index.append(kinds[random.integers(len(kinds))])
    start, stop = sorted(random.integers(len(shape) + 1, size=2))
    if random.random() < 0.4:
        index[start:stop] = [...]
    if random.random() < 0.4:
        index.insert(random.integers(len(index) + 1), None)
    return index


def on(T, index):
    return tuple(T.tensor(item) if isinstance(item, np.ndarray) else item for item in index)


@pytest.mark.parametrize("seed", range(60))
def test_reading_by_index(seed):
    random = np.random.default_rng(seed)
    shape = some_shape(random, least=1)
    index = some_index(random, shape, distinct=False)
    check_everything(lambda T, x: x[on(T, index)] ** 2, [random.normal(size=shape)])


@pytest.mark.parametrize("seed", range(60))
def test_writing_by_index(seed):
    random = np.random.default_rng(seed)
    shape = some_shape(random, least=1)
    index = some_index(random, shape, distinct=True)
    picked = torch.zeros(shape)[on(torch, index)].shape

    def function(T, x, value):
        y = x.sin()
        y[on(T, index)] = value if seed % 5 else 2
        if seed % 2:
            y[on(T, index)] *= 3
        return y

    values = np.asarray(random.normal(size=broadcastable(random, picked)))
    check_everything(function, [random.normal(size=shape), values])


def write_without_gradient(T, a, number):
    with T.no_grad():
        a.add_(1)


def hooked_copy(T, a, number):
    if (copy := a + 0).requires_grad:
        copy.register_hook(lambda g: g * 2)
    return copy


MOVES = [
    lambda T, a, number: a[..., 1:] if a.ndim else a[None],
    lambda T, a, number: a.transpose(0, -1),
    lambda T, a, number: a.unsqueeze(0).expand(2, *a.shape)[1],
    lambda T, a, number: a.detach(),
    lambda T, a, number: a.clone().sin(),
    lambda T, a, number: a.add_(number),
    lambda T, a, number: a.mul_(number),
    lambda T, a, number: a.copy_(number),
    lambda T, a, number: a.data.mul_(2),
    lambda T, a, number: a.unsqueeze_(0),
    write_without_gradient,
    hooked_copy,
]


@pytest.mark.parametrize("seed", range(30))
def test_programs_of_views_writes_and_hooks(seed):
    def function(T, x, w):
        random, pool = np.random.default_rng(seed), [x * 1, w * 2, T.ones(2, 3, dtype=x.dtype)]
        for move in random.choice(MOVES, 8):
            a, b = (pool[i] for i in random.integers(len(pool), size=2))
            if (result := move(T, a, b.sum() * 0.3)) is not None:
                pool.append(result)
        return [y * 1 for y in pool]

    arrays = [np.arange(6.0).reshape(2, 3) / 5, np.array([0.3, -0.7, 1.1])]
    check_against_pytorch(function, arrays)
    check_compiled(function, arrays)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence", "ignore:indexing with dtype")
@pytest.mark.parametrize(
    "index",
    [
        lambda T: True,
        lambda T: (0, False),
        lambda T: [],
        lambda T: (),
        lambda T: [[1, 0], [0, 1]],
        lambda T: [slice(None), [1, 1]],
        lambda T: T.tensor([[1, 0], [1, 1]]).byte(),
        lambda T: (slice(None), T.tensor([[True, False, True], [False, False, True]])),
        lambda T: (T.tensor(1), slice(None), [2, 0]),
        lambda T: (slice(T.tensor(1), None), np.int64(1), range(2)),
    ],
)
def test_unusual_indices(index):
    check_everything(lambda T, x: x[index(T)] * 2, [np.arange(12.0).reshape(2, 2, 3)])
