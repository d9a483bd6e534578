import pytest

import tilegrad.xl as xl


@pytest.fixture
def ir():
    """A program whose main graph is current."""
    program = xl.Ir()
    with program.main_graph:
        yield program
