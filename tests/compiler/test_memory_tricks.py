"""Tensors that see other memory: bit casts, unsafe views and numpy arrays."""

import numpy as np
import pytest
import torch

import tilegrad
from judges import Model, check_training


def bits_read(y):
    exponents = (y.view(torch.int32) >> 23) & 255
    return y * (exponents << 23).view(torch.float32) + y.detach().view(torch.uint8)[:, ::4] / 99


def bits_of_nan_kept(y):
    return y * (-1 - (y > 0).int()).view(torch.float32).clone().view(torch.int32)


def bits_written(y):
    row, bits = y[0], y.view(torch.int32)
    bits[:, 1:] &= -(2**20)
    y[1].view(torch.int16)[1::2].bitwise_xor_(-(2**15))
    return y * row + (bits >> 28)


def bits_of_halves(y):
    return y * (y.bfloat16().view(torch.int16) | 1).view(torch.bfloat16)


def bits_of_a_constant(y):
    return y * int(torch.tensor(1.0).view(torch.int32) >> 29) + y.view(torch.float32)


def unsafe_view_written(y):
    flat = torch.ops.aten._unsafe_view(y, (-1,))
    flat.mul_(2)
    y.add_(1)
    return y * flat.view(2, 4)


def array_written(y):
    tensor = torch.from_numpy(array := np.ones((4, 2), "f").T)
    early, row = y + tensor, tensor[0]
    array[0, 1] = 5
    return early * y + row + tensor


def array_of_a_tensor_written(y):
    tensor = torch.ones(2, 4)
    tensor[1].numpy()[2] = 3
    np.asarray(tensor)[0] = 2
    return y * tensor.add_(y.detach())


def array_let_go(y):
    return torch.from_numpy(np.ones((3, 4), "f")[1:]).mul_(y) + torch.as_tensor(np.ones(4)).add_(1)


def views_from_the_host_written(y):
    part, whole, turned = tilegrad.CPU(lambda x: (x[:, 1:3], z := x + 1, z.t()), "split")(y)
    part.mul_(2), y.add_(1), turned[0].zero_()
    return y * whole + part.sum()


@pytest.mark.parametrize(
    "body",
    [
        bits_read,
        bits_of_nan_kept,
        bits_written,
        bits_of_halves,
        bits_of_a_constant,
        unsafe_view_written,
        array_written,
        array_of_a_tensor_written,
        array_let_go,
        views_from_the_host_written,
    ],
)
def test_matches_eager(body):
    model = Model(lambda m, x: (y := body(m.w * x), y.sin().mean()), w=torch.randn(2, 4))
    check_training(model, torch.randn(2, 4), steps=1)


def test_the_bits_of_a_buffer_are_written():
    def forward(m):
        m.b.view(torch.int32).add_(2**23)
        return (m.w * m.b).sum()

    check_training(Model(forward, {"b": torch.randn(3)}, w=torch.randn(3)))


def tensor_written(m):
    array = np.ones(4, "f")
    torch.from_numpy(array[:2]).mul_(m.w.detach())
    return m.w * array.sum()


def tensor_written_after_numpy(m):
    array = (tensor := torch.ones(2)).numpy()
    tensor[0] = 3
    return m.w * array.sum()


def saved_array_written(m):
    array = np.ones(2, "f")
    y = m.w * torch.from_numpy(array)
    array[0] = 2
    return y


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (tensor_written, r"numpy array.*\.mul_"),
        (tensor_written_after_numpy, r"numpy array.*tensor\[0\] = 3"),
        (saved_array_written, r"unseen by autograd.*from_numpy"),
    ],
)
def test_what_an_array_cannot_follow_is_refused(body, phrase):
    with pytest.raises(tilegrad.Error, match=f"(?s){phrase}"):
        tilegrad.trainingModel(Model(lambda m: body(m).sum(), w=torch.ones(2)))()
