import os

import pytest
import torch

from builder import cuda_toolkit

from . import backends

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the other cores belong to the other workers


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    chosen = any(m.args[0] == "device" for m in metafunc.definition.iter_markers("parametrize"))
    if "device" in metafunc.fixturenames and not chosen:
        metafunc.parametrize("device", backends.ONE_OF_EACH, indirect=True)


@pytest.fixture
def device(request):
    """Forces each backend in turn, and gives the device for its tensors."""
    with backends.use(request.param) as device:
        yield device


@pytest.fixture
def nvcc():
    found = cuda_toolkit.find_nvcc()
    if not found and os.environ.get("DDPNORM_CUDA") != "1":
        pytest.skip("nvcc was not found")
    return cuda_toolkit.require_nvcc()
