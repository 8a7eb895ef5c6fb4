"""The checks before a GPU's first use, with the simulator in the GPU's place."""

import contextlib
from unittest import mock

import pytest
import torch

from ddpnorm.backends import loader, selection, self_check

from ..simulator.device import Backend
from ..support import FLOATS

pytestmark = pytest.mark.cuda_sim


@pytest.fixture
def gpu(simulated, monkeypatch):
    """Stands in for torch.cuda, with an H100 as every device."""
    fake = mock.Mock(device=contextlib.nullcontext)
    fake.get_device_capability.return_value = (9, 0)
    fake.is_current_stream_capturing.return_value = False
    fake.get_sync_debug_mode.return_value = 0
    for name in (*fake._mock_children, "device", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, getattr(fake, name))
    check = self_check.check
    monkeypatch.setattr(
        self_check, "check", lambda backend, _: check(Backend(backend.module), "cpu")
    )
    monkeypatch.setattr(loader, "load", lambda _: simulated)
    return fake


def test_a_device_is_checked_without_touching_the_random_state(gpu, simulated):
    state = torch.get_rng_state()
    with simulated.record() as launches:
        backend = selection.open_device(2)
    assert (backend.module, backend.device) == (simulated, torch.device("cuda", 2))
    assert launches
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("targets", "capability", "runs"),
    [
        (["sm_80"], (8, 6), True),
        (["sm_86"], (8, 0), False),
        (["sm_80", "sm_90"], (12, 0), False),
        (["sm_90", "compute_75"], (12, 0), True),
        (["compute_75"], (7, 0), False),
        (["sm_100"], (10, 3), True),
    ],
)
def test_architectures(gpu, simulated, monkeypatch, targets, capability, runs):
    monkeypatch.setattr(simulated, "targets", lambda: targets)
    gpu.get_device_capability.return_value = capability
    if runs:
        assert selection.open_gpu(0).module is simulated
    else:
        with pytest.raises(loader.Unavailable, match="ARCH_LIST={}.{} ".format(*capability)):
            selection.open_gpu(0)


@pytest.mark.parametrize("status", [35, 222], ids=["too old a driver", "too new a PTX"])
def test_an_old_driver_is_named(gpu, simulated, status):
    cause = r"built with CUDA 13\.0, and the driver supports 12\.4"
    with simulated.configured(launch_status=status), pytest.raises(loader.Unavailable, match=cause):
        selection.open_gpu(0)


def test_a_mismatch_is_named(gpu, simulated, monkeypatch):
    kernel = simulated.batch_norm_normalize

    def wrong(**fields):
        return kernel(**{**fields, "eps": 0.01})

    monkeypatch.setattr(simulated, "batch_norm_normalize", wrong)
    with pytest.raises(loader.Unavailable, match="self-check failed: batch norm"):
        selection.open_gpu(0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("is_list", [False, True], ids=["one_layer", "list"])
def test_each_type_is_checked_alone_and_in_a_list(gpu, simulated, monkeypatch, dtype, is_list):
    kernel = simulated.spectral_norm_forward

    def wrong(*others, **fields):
        is_chosen = fields["weight"] is dtype and bool(others) == is_list
        return kernel(*others, **{**fields, "target": 1.1} if is_chosen else fields)

    monkeypatch.setattr(simulated, "spectral_norm_forward", wrong)
    name = "a list of spectral norms" if is_list else "spectral norm's output"
    with pytest.raises(loader.Unavailable, match=f"{name} is off by .* in {dtype}"):
        selection.open_gpu(0)


def test_running_out_of_memory_does_not_condemn_the_device(gpu, monkeypatch):
    monkeypatch.setattr(Backend, "prepare", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        selection.open_gpu(0)


def test_nothing_runs_during_a_capture(gpu, simulated):
    gpu.is_current_stream_capturing.return_value = True
    with simulated.record() as launches, pytest.raises(loader.Unavailable, match="warm-up"):
        selection.open_gpu(0)
    assert launches == []


def test_sync_debugging_is_paused_for_the_check(gpu):
    gpu.get_sync_debug_mode.return_value = 2
    selection.open_gpu(0)
    assert gpu.set_sync_debug_mode.call_args_list == [mock.call(0), mock.call(2)]


def test_rocm_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.2")
    with pytest.raises(loader.Unavailable, match="ROCm"):
        selection.open_gpu(0)
