"""Notices what a call takes from outside the program: random numbers, the time, a file."""

from __future__ import annotations

import datetime
import io
import json
import os
import random
import time
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
PYTHONS: Any = random.random.__self__  # type: ignore[attr-defined]
NUMPYS: Any = np.random.random.__self__  # type: ignore[attr-defined]


class Cause(NamedTuple):
    """Why one trace does not serve the next call."""

    what: str
    location: str


def state_of(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return random.Random.getstate(generator)
    is_new = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)  # arrays do not compare


def restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        random.Random.setstate(generator, state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    else:
        generator.set_state(json.loads(state))


def global_states() -> dict[Any, object]:
    return {generator: state_of(generator) for generator in (PYTHONS, NUMPYS)}


def is_unrepeatable(function: Any, frame: FrameType) -> bool:
    """For a function in C. Draws show in their generator's state too, but without a line."""
    owner, name = function.__self__, function.__name__
    if isinstance(owner, random.Random):  # one that the call makes from a seed draws the same
        return owner is PYTHONS or (name == "seed" and frame.f_locals.get("a", 0) is None)
    is_date = owner is datetime.date or owner is datetime.datetime
    is_clock = (owner is time and name != "sleep") or (
        is_date and name in ("now", "utcnow", "today")
    )
    return is_clock or function in (os.urandom, os.times, io.open, input)
