import pytest

from judges import batched


@pytest.fixture(params=["onnxruntime", "simulator"])
def options(request):
    return lambda *counts: batched(*counts).useIpuModel(request.param == "simulator").randomSeed(1)
