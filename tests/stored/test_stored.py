"""What releases wrote goes on as it did there. A file is named for the commit that wrote it."""

import pickle
from pathlib import Path

import pytest

import tilegrad
from tests.runtime.interchange.trainers import losses, trainer
from tests.stored import onnx_trainer

HERE = Path(__file__).parent


def test_a_checkpoint_resumes():
    """Three steps of AdamW, with dropout. The losses are the next three of the writer."""
    step, _ = trainer(seed=1)
    step.loadCheckpoint(HERE / "3721bee.safetensors")
    assert losses(step, range(3, 6)) == pytest.approx([1.430970, 1.603463, 1.435687], rel=1e-5)


@pytest.mark.parametrize(
    "load",
    [
        lambda: tilegrad.load(HERE / "3721bee.poptorch", trusted=True),
        lambda: pickle.loads((HERE / "3721bee.pickle").read_bytes()),
    ],
)
def test_an_executor_resumes(load):
    """Blocks, stages, an anchor, loops, automatic loss scaling and PopTorch's AdamW."""
    step = load()
    assert losses(step, range(3, 6), 16) == pytest.approx([6.042440, 5.905273, 6.040860], rel=1e-5)
    assert step.getAnchoredTensor("w").shape == (16, 12) and "user_id=head" in repr(step)
    assert not step.options.TensorLocations.weight_location.on_chip


def test_a_checkpoint_of_an_onnx_file_resumes():
    """Three steps of Adam. The losses are the next two of the writer."""
    step, x = onnx_trainer.trainer(), tilegrad.eager.tensor(onnx_trainer.X)
    step.loadCheckpoint(HERE / "3721bee.onnx.safetensors")
    step.net.v.requires_grad = False
    assert [float(step(x)) for _ in range(2)] == pytest.approx([0.458729, 0.388506], rel=1e-5)
