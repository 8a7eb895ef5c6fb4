"""Function modes and dispatch modes, around a call or around half of a checkpoint."""

import contextlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ddpnorm

from ..support import assert_same, gradients, images, small_network, torchs_network


class SpoilsAllocations(TorchFunctionMode):
    """A kernel that was given one of these would write past its end."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.new_empty(1) if "empty" in func.__name__ else result


def outcome(model, input, forward, backward, call=lambda model, input: model(input)):
    with forward:
        loss = call(model, input).sin().sum()
    with backward:
        loss.backward()
    return loss, gradients(model), model.state_dict()


def plain_outcome(input, training=True):
    return outcome(torchs_network().train(training), input, *[contextlib.nullcontext()] * 2)


def test_a_mode_that_changes_allocations_reaches_no_kernel(device):
    model, input = small_network().to(device), images()
    actual = outcome(model, input.to(device), SpoilsAllocations(), SpoilsAllocations())
    assert_same(actual, plain_outcome(input))


MODES = {
    "flops": lambda: FlopCounterMode(display=False),
    "function": SpoilsAllocations,
    "device": lambda: torch.device("cpu"),
    "forward_ad": forward_ad.dual_level,
    "reference": lambda: ddpnorm.use_backend("reference"),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("around", [0, 1], ids=["forward", "backward"])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_recomputation_takes_its_forwards_path(mode, around, training):
    model, input = small_network().train(training), images()
    contexts = [contextlib.nullcontext()] * 2
    contexts[around] = MODES[mode]()
    with ddpnorm.use_backend("auto"):
        actual = outcome(model, input, *contexts, lambda *a: checkpoint(*a, use_reentrant=False))
    assert_same(actual, plain_outcome(input, training))
