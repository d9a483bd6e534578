import gc
import os

import pytest
import torch

from graphs import Verifier
from tilegrad.backends import interface

if "PYTEST_XDIST_WORKER" in os.environ:  # each core has a worker, and idle threads would spin
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def gradients_stay_on():
    """Blames the test that turns them off, rather than all those after it."""
    with torch.enable_grad():
        yield
        assert torch.is_grad_enabled()


@pytest.fixture(autouse=True)
def distributions_validate():
    """Dynamo turns that off for the whole process."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True)
def verified_stages(monkeypatch):
    """Every graph that a test compiles is verified after every pass."""
    monkeypatch.setattr(interface, "unobserved", Verifier())


def pytest_collection_finish():
    """All is imported by now, and the collector need not walk it again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)
