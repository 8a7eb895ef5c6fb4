"""Choosing a backend, and coping without the compiled module."""

import os
import subprocess
import sys
import threading
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import ddpnorm
from ddpnorm.backends import loader, reference, selection, self_check
from ddpnorm.backends.native import Native

from .. import backends
from ..support import assert_same, images, small_network, torchs_network

ROOT = Path(__file__).parents[2]


class Recording(Native):
    """The CPU's backend, with a list of the kernels that it has run."""

    def __init__(self):
        super().__init__(loader.load("cpu"))
        self.calls = []

    def prepare(self, kernel, **fields):
        call = super().prepare(kernel, **fields)
        return lambda *values: self.calls.append(kernel) or call(*values)


@pytest.fixture
def kernels():
    with backends.replaced({-1: Recording()}):
        yield selection.devices[-1].calls


@pytest.fixture
def unloaded():
    with backends.replaced({}, clear=True), ddpnorm.use_backend("auto"):
        yield


def python(*arguments, **environment):
    command, environment = [sys.executable, *arguments], {**os.environ, **environment}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_public_names_are_these():
    assert set(ddpnorm.__all__) == {
        *("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"),
        *("BatchNormAct2d", "ConditionalBatchNorm2d", "FrozenBatchNorm2d"),
        *("spectral_norm", "remove_spectral_norm", "parametrizations"),
        *("convert", "revert", "recalibrate", "use_backend", "fuse"),
        *("protect", "cached", "functional", "fork_state", "register_buffer_sync"),
        *("DistributedDataParallel", "sync_buffers", "check_replicas"),
        *("multitask_backward", "pcgrad"),
    }


@pytest.mark.parametrize(("forward", "backward"), [("auto", "reference"), ("reference", "native")])
def test_a_backward_follows_its_forward(kernels, forward, backward):
    model = small_network()
    kernels.clear()
    with ddpnorm.use_backend(forward):
        output = model(images())
    with ddpnorm.use_backend(backward):
        output.sum().backward()
    assert len(kernels) == (0 if forward == "reference" else 6)


def test_the_choice_nests_and_belongs_to_one_thread():
    default, seen = selection.settings.mode, []
    with ddpnorm.use_backend("reference"):
        with pytest.raises(ZeroDivisionError), ddpnorm.use_backend("native"):
            thread = threading.Thread(target=lambda: seen.append(selection.settings.mode))
            thread.start(), thread.join()
            raise ZeroDivisionError
        seen.append(selection.settings.mode)
    assert seen == [default, "reference"]


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="but got 'cuda'"):
        ddpnorm.use_backend("cuda")
    assert "DDPNORM_BACKEND" in python("-c", "import ddpnorm", DDPNORM_BACKEND="fast").stderr


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("disguise", "obstacle"),
    [(lambda t: t.as_subclass(Tagged), "Tagged"), (lambda t: torch._neg_view(-t), "Negative")],
)
def test_unusual_tensors_take_the_reference(kernels, disguise, obstacle):
    module, input = ddpnorm.BatchNorm2d(3).double(), images()
    with ddpnorm.use_backend("auto"):
        output = module(disguise(input))
    assert not kernels
    assert_same(output.as_subclass(torch.Tensor), nn.BatchNorm2d(3).double()(input))
    with ddpnorm.use_backend("native"), pytest.raises(RuntimeError, match=obstacle):
        module(disguise(input))
    assert module.num_batches_tracked == 1


@pytest.mark.parametrize(
    "disguise", [torch._neg_view, lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype)]
)
def test_unusual_gradients_take_the_reference(disguise):
    input = images()
    grad = disguise(torch.randn_like(input))
    with ddpnorm.use_backend("auto"):
        actual = torch.autograd.grad(ddpnorm.BatchNorm2d(3).double()(input), input, grad)
    assert_same(actual, torch.autograd.grad(nn.BatchNorm2d(3).double()(input), input, grad.clone()))


def test_a_missing_module_warns_once_with_the_cause(unloaded):
    record = types.SimpleNamespace(failures={"_ddpnorm_cpu": "no compiler"})
    with mock.patch.dict(sys.modules, _ddpnorm_cpu=None, _ddpnorm_build=record):
        with ddpnorm.use_backend("native"), pytest.raises(RuntimeError, match="no compiler"):
            small_network()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model, input = small_network(), images()
            output = model(input)
    assert ["no compiler" in str(warning.message) for warning in caught] == [True]
    assert_same(output, torchs_network()(input))


def test_a_passing_obstacle_is_not_remembered(unloaded):
    with (
        mock.patch.object(selection, "open_device", side_effect=loader.NotYet("capturing")),
        pytest.warns(UserWarning, match="capturing"),
    ):
        assert selection.select("auto", torch.ones(1)) is reference
    assert isinstance(selection.select("auto", torch.ones(1)), Native)


def test_a_stale_module_is_noticed(unloaded):
    stale = mock.patch.object(loader.load("cpu"), "fingerprint", "older")
    with stale, pytest.warns(UserWarning, match="is stale"):
        small_network()


@backends.on(backends.KERNELS)
def test_the_self_check_passes_and_leaves_the_random_state(device):
    before = torch.get_rng_state()
    self_check.check(selection.select("native", torch.ones(1, device=device)), device)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_self_check_can_fail():
    wrong = types.SimpleNamespace(**vars(reference))
    right = reference.spectral_norm_backward
    wrong.spectral_norm_backward = lambda *kind: lambda *call: right(*kind)(*call) * 1.001
    with pytest.raises(loader.Unavailable, match="spectral norm's gradient is off"):
        self_check.check(wrong, "cpu")


def test_the_command_reports_the_build():
    result = python("-m", "ddpnorm", DDPNORM_BACKEND="native", ATEN_CPU_CAPABILITY="default")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "backend: native" in result.stdout
    assert "the kernels match the reference, using baseline" in result.stdout
