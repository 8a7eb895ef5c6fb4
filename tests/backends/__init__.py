"""Every implementation by name, forced, so that a fallback can't pass for it."""

import contextlib
from unittest import mock

import pytest
import torch

import ddpnorm
from ddpnorm.backends import loader, selection
from ddpnorm.backends.native import Native
from ddpnorm.ops.plan_cache import forget_plans

_INSTRUCTION_SETS = loader.load("cpu").targets()
_needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU is visible")

SIMULATOR = pytest.param("cuda_sim", marks=pytest.mark.cuda_sim)
_GPU = pytest.param("cuda", marks=[pytest.mark.cuda, _needs_gpu])
CPU_KERNELS = [f"cpu-{name}" for name in _INSTRUCTION_SETS]
KERNELS = [*CPU_KERNELS, SIMULATOR, _GPU]
ALL = ["reference", *KERNELS]
# For tests of the layers' logic, which doesn't depend on the instruction set.
ONE_OF_EACH = ["reference", CPU_KERNELS[-1], SIMULATOR, _GPU]
# For tests that choose their own backend.
ON_CPU_AND_GPU = pytest.mark.parametrize("device", ["cpu", _GPU])
ON_GPU = pytest.mark.parametrize("device", [_GPU])


@contextlib.contextmanager
def replaced(devices, clear=False):
    """Puts these backends, by device index, in place of the real ones."""
    with mock.patch.dict(selection.devices, devices, clear=clear):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


@contextlib.contextmanager
def use(name):
    """Yields the device that the backend's tensors belong on."""
    on_cpu = {}
    if name == "cuda_sim":
        from .. import simulator

        on_cpu[-1] = simulator.backend()
    elif name in CPU_KERNELS:
        on_cpu[-1] = Native(loader.load("cpu"), instruction_set=CPU_KERNELS.index(name))
    mode = "reference" if name == "reference" else "native"
    with replaced(on_cpu), ddpnorm.use_backend(mode):
        yield torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")


def on(names):
    """Run a test that takes the `device` fixture on these backends."""
    return pytest.mark.parametrize("device", names, indirect=True)
