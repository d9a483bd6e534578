"""Packed sequences train as in eager PyTorch, from one program for all lengths."""

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import tilegrad
from scripts.both_ways import compare, net

LENGTHS = [[5, 3, 1], [2, 5, 2], [1, 1, 1], [4, 2, 4], [5, 5, 5]]
LAYERS = {
    "lstm": lambda: nn.LSTM(4, 3, 2, bidirectional=True),
    "projection": lambda: nn.LSTM(4, 3, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(4, 3, bidirectional=True),
    "relu": lambda: nn.RNN(4, 3, 2, nonlinearity="relu"),
}


def forward(m, x, lengths):
    packed = rnn.pack_padded_sequence(m.fc(x), lengths, batch_first=True, enforce_sorted=False)
    outputs, state = m.rnn(packed)
    padded, found = rnn.pad_packed_sequence(outputs, batch_first=True, padding_value=0.5)
    whole, _ = rnn.pad_packed_sequence(outputs, total_length=x.shape[1])
    last = torch.cat(state if isinstance(state, tuple) else [state], -1)
    loss = padded.cumsum(1).square().mean() + (last * x[:, 0, :1]).sum()
    return outputs.data, outputs.batch_sizes, found, whole, last, loss


def over(batches, layer):
    def script(wrap, _):
        step = wrap(model := net(forward, rnn=LAYERS[layer]()))
        pairs = [(torch.randn(len(n), time, 4), torch.tensor(n)) for time, n in batches]
        return [step(*pair) for pair in pairs], dict(model.state_dict())

    return script


@pytest.mark.parametrize("layer", LAYERS)
def test_one_trace_serves_all_lengths(layer):
    compare(over([(5, lengths) for lengths in LENGTHS], layer), compiles=1, traces=1)


@pytest.mark.parametrize("layer", ["lstm", "gru"])
def test_the_batch_and_its_padding_vary_too(layer):
    batches = [(5, [5, 3, 1]), (7, [2, 6]), (1, [1]), (3, [1, 3, 2, 3]), (9, [4])]
    compare(over(batches, layer), traces=2)


def test_lengths_in_a_list():
    def script(wrap, x):
        def listed(m, x):
            packed = rnn.pack_padded_sequence(m.fc(x), [2, 2, 1, 1])
            return rnn.pad_packed_sequence(m.rnn(packed)[0])[0].square().mean()

        step = wrap(model := net(listed, rnn=LAYERS["lstm"]()))
        return step(x.view(2, 4, 4)), dict(model.state_dict())

    compare(script)


@pytest.mark.parametrize(
    ("lengths", "cause"), [([1, 2], "sorted"), ([2, 0], "from 1 to"), ([4, 1], "from 1 to")]
)
def test_bad_lengths_are_errors(lengths, cause):
    step = tilegrad.inferenceModel(net(lambda m, x, n: rnn.pack_padded_sequence(x, n).data))
    assert step(torch.ones(3, 2), torch.tensor([3, 1])).shape == (4,)
    with pytest.raises(tilegrad.Error, match=cause):
        step(torch.ones(3, 2), torch.tensor(lengths))
