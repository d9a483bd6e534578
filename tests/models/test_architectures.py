import copy
from functools import partial

import numpy as np
import pytest
import torch

import tilegrad
from scripts.both_ways import counts
from tests.models.architectures import READING, SMALL, images, speech, text, wav2vec2
from tests.models.following import check_follows_eager


@pytest.mark.parametrize("name", SMALL)
def test_it_follows_eager_for_twenty_steps(name):
    make_model, make_batch = SMALL[name]
    check_follows_eager(make_model(), make_batch, rate=0.01)


@pytest.mark.parametrize("name", ["gpt2", "llama with lora", "resnet"])
def test_verify_agrees(name):
    make_model, make_batch = SMALL[name]
    model = make_model()
    assert tilegrad.verify(model, optimizer=torch.optim.AdamW(model.parameters()), **make_batch())


def varying(make_batch, sizes=((2, 8), (2, 11), (3, 9), (1, 7), (3, 12))):
    batches = (make_batch(rows=rows, length=length) for rows, length in sizes)
    return lambda: next(batches)


@pytest.mark.parametrize("name", READING)
def test_a_model_that_reads_values_follows_eager(name):
    make_model, make_batch = READING[name]
    check_follows_eager(make_model(), varying(make_batch, [(2, 8), (2, 9), (2, 7)]), 0.01, steps=3)


def graphs(rows, length):
    edges, labels = torch.randint(3 * rows, (2, 2 * length)), torch.randint(3, (3 * rows,))
    return {"nodes": torch.randn(3 * rows, 5), "edges": edges, "labels": labels}


def pictures(rows, length):
    return images(1, rows) | {"pixel_values": torch.randn(rows, 3, 3 * length, 20 + 2 * length)}


@pytest.mark.parametrize(
    ("name", "make_batch"),
    [("mixtral", partial(text, 50)), ("resnet", pictures), ("graph", graphs)],
)
def test_three_traces_serve_all_sizes(name, make_batch):
    step = check_follows_eager(SMALL[name][0](), varying(make_batch), 0.01, steps=5)
    assert counts(step)[1] <= 3, step.explain()


def test_wav2vec2_masks_its_frames_as_numpy_draws_them():
    model, losses = wav2vec2(mask_time_prob=0.3, mask_time_length=2), []
    batches = [speech(), speech()]
    for function in (copy.deepcopy(model), tilegrad.inferenceModel(model)):
        np.random.seed(0)
        losses.append([function(**batch).loss.detach() for batch in batches])
    torch.testing.assert_close(*losses)
