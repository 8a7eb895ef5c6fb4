"""fork_state(), against a model that never made the calls. test_protect_random.py has more."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..ranks import run_ranks
from ..support import assert_identical, assert_same, gradients, snapshot


def network():
    torch.manual_seed(0)
    hooked, listed = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    layers = hooked(nn.Linear(4, 4)), nn.Tanh(), listed(nn.Linear(4, 4)), nn.BatchNorm1d(4)
    return nn.Sequential(*layers).double()


def chunks():
    return torch.randn(2, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def contrastive(features):
    return (features @ features.T).logsumexp(1).mean()


@pytest.mark.parametrize("change", [lambda m: m, ddpnorm.convert, ddpnorm.protect])
def test_grad_cache_is_exact(change):
    once, twice = network(), change(network())
    contrastive(torch.cat([once(chunk) for chunk in chunks()])).backward()
    with torch.no_grad(), ddpnorm.fork_state(twice):
        features = torch.cat([twice(chunk) for chunk in chunks()])
    contrastive(features.requires_grad_()).backward()
    for chunk, gradient in zip(chunks(), features.grad.chunk(2), strict=True):
        twice(chunk).backward(gradient)
    assert_same((gradients(twice), twice.state_dict()), (gradients(once), once.state_dict()))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_the_backward_may_come_afterwards(reentrant):
    ours, plain = ddpnorm.convert(network()), network()
    before, input = snapshot(ours), chunks()[0].requires_grad_()
    with ddpnorm.fork_state(ours):
        output = (
            ours(input) if reentrant is None else checkpoint(ours, input, use_reentrant=reentrant)
        )
    for each in (output, plain(input)):
        each.sin().sum().backward()
    assert_same(gradients(ours), gradients(plain))
    assert_identical(ours.state_dict(), before)


def test_a_pending_backward_of_torchs_layer_raises():
    model = network()
    with ddpnorm.fork_state(model):
        output = model(chunks()[0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_it_nests_and_restores_after_an_exception():
    model = network()
    model[0].bias.requires_grad_(False)
    before = snapshot(model)
    with pytest.raises(KeyError), ddpnorm.fork_state(model):
        model(chunks()[0])
        inside = snapshot(model)
        with ddpnorm.fork_state(model):
            model(chunks()[1])
            model[0].bias.data.add_(1)
        assert_identical(model.state_dict(), inside)
        model[0].bias.data = model[0].bias + 1
        model[3].running_mean.resize_(9)
        model.eval().register_buffer("new", torch.ones(1))
        raise KeyError
    assert_identical(model.state_dict(), before)
    assert model.training


def test_an_optimizers_step_stays():
    model = nn.Linear(2, 2)
    with ddpnorm.fork_state(model):
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        stepped = snapshot(model)
    assert_identical(model.state_dict(), stepped)
    assert model.weight.grad is not None


class Holder:
    def __init__(self, held):
        self.held, self.notes = held, []


@pytest.mark.parametrize(
    ("held", "is_state"),
    [
        (
            lambda model: {
                "cache": [torch.ones(2)],
                "rule": Holder(torch.sin),
                "mean": np.float32(1),
            },
            True,
        ),
        (lambda model: [Holder(model)], False),
        (lambda model: torch.optim.SGD(model.parameters()), False),
        (lambda model: threading.Lock(), False),
        (lambda model: [(f"{index}.png", index) for index in range(10_000)], False),
    ],
    ids=["plain data", "trainer", "optimizer", "resource", "data set"],
)
def test_which_objects_are_the_modules_own(held, is_state):
    model = nn.Linear(2, 2)
    model.holder = Holder(held(model))
    with ddpnorm.fork_state(model):
        model.holder.notes.append("seen")
    assert model.holder.notes == ([] if is_state else ["seen"])


def test_a_helper_stays_state_however_much_it_grows():
    model = nn.Linear(2, 2)
    model.holder = Holder(None)
    for size in (0, 10_000):
        model.holder.notes[:] = range(size)
        with ddpnorm.fork_state(model):
            model.holder.notes.append("seen")
        assert len(model.holder.notes) == size


def test_a_hook_that_has_never_trained_is_still_so():
    layer = ddpnorm.spectral_norm(nn.Linear(30, 30))
    other, input = copy.deepcopy(layer).eval(), torch.ones(30)
    with ddpnorm.fork_state(layer):
        layer(input)
    assert_identical(layer.eval()(input), other(input))


def test_it_needs_a_module():
    with pytest.raises(TypeError), ddpnorm.fork_state([nn.ReLU()]):
        pass


class Counting(nn.Linear):
    def forward(self, x):
        self.total += len(x)
        self.last.fill_(len(x))
        return super().forward(x)


def _syncs_inside(rank):
    layer = Counting(1, 1)
    for name in ("total", "last"):
        layer.register_buffer(name, torch.zeros(()))
    ddpnorm.register_buffer_sync(layer, "total", "sum")
    model, input = ddpnorm.DistributedDataParallel(layer), torch.ones(1 + rank, 1)
    model(input).sum().backward()
    with ddpnorm.fork_state(model):
        model(input.repeat(5, 1)).sum().backward()
    assert_identical(layer.state_dict()["last"], torch.tensor(1.0))
    model(input).sum().backward()
    assert layer.total == 6


def test_a_sync_inside_is_undone_too():
    run_ranks(2, _syncs_inside)
