import pytest

import tilegrad.xl as xl
from graphs import Verifier
from tilegrad.xl import devices


@pytest.fixture
def ir():
    """A program whose main graph is current."""
    program = xl.Ir()
    with program.main_graph:
        yield program


@pytest.fixture(autouse=True)
def verified_programs(monkeypatch):
    monkeypatch.setattr(devices, "unobserved", Verifier())
