"""A fixed set of random scripts. `python -m tests.fuzz.run --scripts` judges any number."""

import pytest
import torch

from tests.fuzz.habits import HABITS, a_global, a_log
from tests.fuzz.scripts import Script, judge_script
from tilegrad.compiled import assumptions, variant

SEEDS = range(30)


@pytest.fixture(autouse=True)
def verified_stages():
    """Leaves out the checks after each pass."""


@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_follows_pytorch_or_is_refused(seed):
    verdict = judge_script(Script(seed))
    assert verdict.kind != "failed", verdict.reason


def test_every_habit_is_drawn():
    assert {habit for seed in SEEDS for habit in Script(seed).habits} == set(HABITS)


@pytest.mark.parametrize(
    ("habit", "owner", "name"),
    [(a_global, assumptions._OnPython, "changes"), (a_log, variant.Variant, "_repeat_effects")],
)
def test_a_missed_edit_or_a_lost_write_fails(habit, owner, name, monkeypatch):
    script = Script(1)
    script.habits, script.dtype = [habit], torch.float32
    assert judge_script(script).kind == "agreed"
    monkeypatch.setattr(owner, name, lambda *_: [])
    assert judge_script(script).kind == "failed"
