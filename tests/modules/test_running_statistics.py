"""Running statistics that torch's layers let stall, dilute or ruin."""

import pytest
import torch
from torch import nn

import ddpnorm

from .. import backends
from ..ranks import run_ranks
from ..support import assert_identical, assert_same, randomize

NARROW = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def trained(layer, dtype, device="cpu", is_constant=False, steps=400):
    """Return the statistics after batches that are a tenth away from where they start."""
    layer.to(device, dtype)
    layer.running_mean.fill_(10), layer.running_var.fill_(10)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        input = torch.randn(
            16, 4, 8, generator=generator.manual_seed(0) if is_constant else generator
        )
        layer((input * 3 + 11).to(device, dtype))
    return torch.stack([layer.running_mean, layer.running_var]).double().cpu()


def assert_follows(actual, exact):
    """Check that it has moved as far. In bfloat16 that is five spacings, taken at random."""
    assert (exact - 10).abs().mean() > 0.25
    assert (actual - exact).norm() < (exact - 10).norm() / 2
    assert (actual - 10).abs().mean() / (exact - 10).abs().mean() == pytest.approx(1, abs=0.2)


@NARROW
@pytest.mark.parametrize("is_constant", [False, True], ids=["varied", "constant"])
def test_statistics_of_16_bits_keep_moving(device, dtype, is_constant):
    exact = trained(nn.BatchNorm1d(4, momentum=0.001), torch.float64, "cpu", is_constant)
    stalled = trained(nn.BatchNorm1d(4, momentum=0.001), dtype, "cpu", is_constant)
    assert (stalled - 10).abs().max() < 0.02
    layer = ddpnorm.BatchNorm1d(4, momentum=0.001)
    assert_follows(trained(layer, dtype, device, is_constant), exact)
    assert layer.running_mean.dtype == dtype


class Functional(nn.BatchNorm1d):
    def forward(self, input):
        buffers = self.running_mean, self.running_var
        return ddpnorm.functional.batch_norm(input, *buffers, training=True, momentum=self.momentum)


def test_so_do_those_that_have_no_count(device):
    def instance_norm():
        return nn.InstanceNorm1d(4, momentum=0.001, track_running_stats=True)

    pairs = [(Functional(4, momentum=0.001), nn.BatchNorm1d(4, momentum=0.001))]
    for layer, twin in [*pairs, (ddpnorm.convert(instance_norm()), instance_norm())]:
        assert_follows(trained(layer, torch.float16, device), trained(twin, torch.float64))


def narrow_on_ranks(rank):
    layer = ddpnorm.BatchNorm1d(4, momentum=0.001).bfloat16()
    net = ddpnorm.DistributedDataParallel(layer)
    layer.running_mean.fill_(10)
    for _ in range(400):
        net((torch.randn(16, 4, 8) + 11 + rank / 100).bfloat16()).sum().backward()
    return layer.running_mean.double()


def test_averaging_over_ranks_does_not_round_the_steps_away():
    for mean in run_ranks(3, narrow_on_ranks):
        assert_follows(mean, torch.full((4,), 11 - 0.999**400))


@backends.on(backends.ONE_OF_EACH)
def test_an_empty_batch_does_not_dilute_a_cumulative_mean(device):
    layer, twin = ddpnorm.BatchNorm1d(3, momentum=None).to(device), nn.BatchNorm1d(3, momentum=None)
    for batch in torch.randn(3, 5, 3) + 4:
        layer(batch[:0].to(device)), layer(batch.to(device)), twin(batch)
    assert_same(layer.state_dict(), twin.state_dict(), 1e-6)


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_an_overflow_leaves_an_instance_norms_channel_as_it_was(grad_enabled):
    twin = randomize(nn.InstanceNorm1d(2, affine=True, track_running_stats=True).double())
    layer = nn.InstanceNorm1d(2, affine=True, track_running_stats=True).double()
    ddpnorm.convert(layer).load_state_dict(twin.state_dict())
    input, before = (
        torch.randn(3, 2, 8).double(),
        torch.stack([twin.running_mean, twin.running_var]),
    )
    input[1, 0, 4] = torch.inf
    with torch.set_grad_enabled(grad_enabled):
        assert_identical(layer(input), twin(input))
    after, theirs = (torch.stack([each.running_mean, each.running_var]) for each in (layer, twin))
    assert not theirs[:, 0].isfinite().any()
    assert_same(after, torch.stack([before[:, 0], theirs[:, 1]], 1))
