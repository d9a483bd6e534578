"""Hugging Face's Trainer fine-tunes DistilBERT on made-up reviews. One line brings in tilegrad.

`--compare` also runs it without that line. Needs transformers and accelerate.
"""

from __future__ import annotations

import argparse
import random
import tempfile
import time
from typing import Any, NamedTuple

import transformers

BASE = "distilbert/distilbert-base-uncased"
THINGS = "film", "plot", "acting", "soundtrack", "ending", "dialogue", "pacing", "photography"
VERDICTS = (
    ("dull", "a mess", "hard to sit through", "worse than I had feared", "not worth the ticket"),
    ("superb", "a delight", "hard to forget", "better than I had hoped", "well worth the ticket"),
)


class Outcome(NamedTuple):
    losses: list[float]
    held_out_loss: float
    seconds: float


def review(chance: random.Random) -> tuple[str, int]:
    """It is favourable if most of its remarks are."""
    moods = chance.choices((0, 1), k=chance.choice((1, 3, 5, 7)))
    remarks = (f"The {chance.choice(THINGS)} was {chance.choice(VERDICTS[x])}." for x in moods)
    return " ".join(remarks), int(2 * sum(moods) > len(moods))


def fine_tune(backend: str | None = "tilegrad", steps: int = 200, dropout: float = 0.1) -> Outcome:
    transformers.set_seed(0)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(BASE)
    rates: Any = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), dropout)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(BASE, **rates)
    chance = random.Random(0)
    reviews = (review(chance) for _ in range(8 * steps + 64))
    rows: Any = [{**tokenizer(text), "label": label} for text, label in reviews]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            torch_compile_backend=backend,
            num_train_epochs=1,
            learning_rate=2e-5,
            logging_steps=10,
            save_strategy="no",
            use_cpu=True,
        )
        trainer = transformers.Trainer(
            model, arguments, None, rows[64:], rows[:64], processing_class=tokenizer
        )
        start = time.perf_counter()
        trainer.train()
        held_out_loss = trainer.evaluate()["eval_loss"]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return Outcome(losses, held_out_loss, time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compare", action="store_true", help="without dropout, so losses agree")
    arguments = parser.parse_args()
    if not arguments.compare:
        print(f"Held-out loss: {fine_tune(steps=arguments.steps).held_out_loss:.4f}")
        return
    theirs, ours = (fine_tune(backend, arguments.steps, 0.0) for backend in (None, "tilegrad"))
    gap = max(abs(a - b) for a, b in zip(ours.losses, theirs.losses, strict=True))
    print(
        f"Logged losses fall from {ours.losses[0]:.4f} to {ours.losses[-1]:.4f}, within {gap:.1e}"
    )
    print(f"Held-out loss: {ours.held_out_loss:.4f}, and {theirs.held_out_loss:.4f} in eager")
    ratio = theirs.seconds / ours.seconds
    print(f"{ours.seconds:.0f} s with compiling, and {theirs.seconds:.0f} s in eager: {ratio:.2f}x")


if __name__ == "__main__":
    main()
