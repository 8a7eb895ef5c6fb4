import pytest

from .. import simulator


@pytest.fixture
def simulated():
    """The simulated device."""
    return simulator.device()
