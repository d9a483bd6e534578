import pytest

import tilegrad.xl as xl
from graphs import BACK_END_STAGES
from tilegrad.xl import devices
from tilegrad_compiler.graph.checks import verify_graph


@pytest.fixture
def ir():
    """A program whose main graph is current."""
    program = xl.Ir()
    with program.main_graph:
        yield program


@pytest.fixture(autouse=True)
def verified_programs(monkeypatch):
    def verify(stage, graph):
        if stage not in BACK_END_STAGES:
            verify_graph(graph)

    monkeypatch.setattr(devices, "unobserved", verify)
