"""Fake CUDA tensors show whether each tensor is made on the right device."""

from unittest import mock

import pytest
import torch

from ddpnorm._compat import tensor as tensors
from ddpnorm.backends import reference
from ddpnorm.backends.native import NativeCuda
from ddpnorm.distributed.step_flags import Flags, StepFlags

from ..fake_gpu import fake_tensors, needs_cuda_build
from .cases import SMALL_CASES, placer

pytestmark = needs_cuda_build

GPU = torch.device("cuda", 1)  # not the default one


class Module:
    """Stands in for the compiled one. Each call first asks for scratch."""

    def __init__(self):
        self.devices = set()

    def __getattr__(self, kernel):
        def call(scratch, size, *values):
            self.devices.update(v.device for v in (scratch, *values) if torch.is_tensor(v))
            return 0 if size else 64

        return lambda *others, **fields: call


@pytest.mark.parametrize("name", SMALL_CASES)
def test_each_backend_stays_on_its_inputs_gpu(name):
    module = Module()
    for backend in (reference, NativeCuda(module, GPU.index)):
        with fake_tensors(), torch.no_grad():
            results = SMALL_CASES[name].results(backend, placer(torch.float32, GPU))
        assert {result.device for result in results.values() if result is not None} == {GPU}
    assert module.devices == {GPU}


@pytest.mark.parametrize("current", [0, 1])
def test_the_allocation_short_cut_is_taken_only_on_the_current_gpu(current):
    with (
        fake_tensors(),
        mock.patch("torch.cuda.is_initialized", return_value=True),
        mock.patch.object(tensors, "_empty_strided_cuda") as short_cut,
    ):
        allocate = tensors.allocator([2, 3], torch.float16, GPU)
        with mock.patch("torch.cuda.current_device", return_value=current):
            result = allocate()
    if current == GPU.index:
        short_cut.assert_called_once_with((2, 3), (3, 1), torch.float16)
        assert result is short_cut.return_value
    else:
        assert (result.device, result.shape, result.dtype) == (GPU, (2, 3), torch.float16)


def test_the_wrappers_usual_flags_are_not_copied_from_the_host():
    with fake_tensors(), mock.patch("torch.tensor", side_effect=AssertionError):
        assert StepFlags([True, True], Flags(forwards=2)).place_on(GPU).device == GPU
