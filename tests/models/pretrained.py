"""Fine-tunes pretrained models from the Hugging Face Hub. `make test-models` runs this file."""

import pytest
import transformers

import tilegrad
from tests.models.architectures import images, text, with_lora, without_dropout
from tests.models.following import check_follows_eager


@pytest.fixture(autouse=True)
def verified_stages():
    """Replaces the check after every pass, which the small models have had."""


def load(head, name):
    config = without_dropout(transformers.AutoConfig.from_pretrained(name))
    return getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, config=config).train()


def distilbert():
    return load("SequenceClassification", "distilbert/distilbert-base-uncased")


CASES = {
    "distilbert": (distilbert, lambda: text(30000, "classes", 4, 32), 1e-4),
    "distilbert with lora": (
        lambda: with_lora(distilbert(), task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"]),
        lambda: text(30000, "classes", 4, 32),
        1e-3,
    ),
    "distilgpt2": (
        lambda: load("CausalLM", "distilbert/distilgpt2"),
        lambda: text(50000, length=32),
        1e-4,
    ),
    "resnet-50": (
        lambda: load("ImageClassification", "microsoft/resnet-50"),
        lambda: images(128),
        1e-5,
    ),
    "vit": (
        lambda: load("ImageClassification", "google/vit-base-patch16-224"),
        lambda: images(224, 2),
        1e-5,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_follows_eager_for_twenty_steps(name):
    make_model, make_batch, rate = CASES[name]
    check_follows_eager(make_model(), make_batch, rate, is_chaotic=name == "resnet-50")


@pytest.mark.parametrize("name", ["distilbert", "resnet-50"])
def test_verify_agrees(name):
    make_model, make_batch, _ = CASES[name]
    assert tilegrad.verify(make_model(), **make_batch()).trained


def test_the_lora_example_learns_its_facts():
    from models import lora

    assert lora.fine_tune() == lora.FACTS


def test_the_trainer_follows_eager_through_the_back_end():
    from models import trainer

    theirs, ours = (trainer.fine_tune(backend, 20, 0.0) for backend in (None, "tilegrad"))
    assert ours.losses == pytest.approx(theirs.losses, abs=1e-3)
    assert ours.held_out_loss == pytest.approx(theirs.held_out_loss, abs=1e-3)
