import os

import pytest

from builder import cuda_toolkit

from .. import simulator


@pytest.fixture
def simulated():
    """The simulated device."""
    return simulator.device()


@pytest.fixture
def nvcc():
    found = cuda_toolkit.find_nvcc()
    if not found and os.environ.get("DDPNORM_CUDA") != "1":
        pytest.skip("nvcc was not found")
    return cuda_toolkit.require_nvcc()
