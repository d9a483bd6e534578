import pytest
import torch

from tilegrad import eager


@pytest.fixture(autouse=True)
def seeded_eager():
    eager.manual_seed(0)


@pytest.fixture(params=[eager, torch], ids=["tilegrad", "pytorch"])
def T(request):
    """Runs a test on both libraries, so that PyTorch vouches for what it expects."""
    return request.param
