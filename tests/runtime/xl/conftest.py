import pytest

import tilegrad.xl as xl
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
        if stage not in ("write_state_in_place", "lower_loops"):  # these add the back end's nodes
            verify_graph(graph)

    monkeypatch.setattr(devices, "unobserved", verify)
