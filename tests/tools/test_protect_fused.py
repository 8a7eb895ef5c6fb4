"""protect() and fork_state() on a fused model, against torch's layers with no checkpoint."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpnorm

from ..support import assert_identical, assert_same, gradients, snapshot


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.SiLU())
        self.norm, self.other = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        self.register_buffer("scale", torch.ones(3, 1))

    def forward(self, x):
        output = self.norm(self.first(x) * self.scale.clone())
        output += x
        self.kept = self.other(output.relu())
        self.scale.lerp_(self.kept.detach().mean(0).abs().mean(1, True), 0.5)
        return self.norm(self.kept.sin()).relu() * self.scale.clone()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.norm = nn.ModuleList([Block(), Block()]), nn.BatchNorm1d(3)

    def forward(self, x, through):
        for block in self.blocks:
            x = through(block, self.norm(x))
        return x


def plainly(function, *args):
    return function(*args)


def train(model, inner=plainly, outer=plainly):
    results = []
    for step in range(2):
        generator = torch.Generator().manual_seed(step)
        input = torch.randn(4, 3, 5, dtype=torch.float64, generator=generator).requires_grad_()
        output = outer(model, input, inner)
        output.sin().sum().backward()
        results += [output, input.grad]
    return results, gradients(model), model.state_dict()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("where", ["inner", "outer"])
def test_a_model_that_is_fused_and_protected(recompute, reentrant, where):
    torch.manual_seed(0)
    plain = Network().double()
    changes = [ddpnorm.protect, partial(ddpnorm.fuse, recompute=recompute)]
    through = plainly if reentrant is None else partial(checkpoint, use_reentrant=reentrant)
    models = [last(first(copy.deepcopy(plain))) for first, last in (changes, changes[::-1])]
    expected = train(plain)
    for model in models:
        before = snapshot(model)
        with ddpnorm.fork_state(model), torch.no_grad():
            model(torch.ones(4, 3, 5, dtype=torch.float64).cumsum(0), plainly)
        assert_identical(model.state_dict(), before)
        assert_same(train(model, **{where: through}), expected)
        assert "fused='sum+relu'" in repr(model) or "fused='relu'" in repr(model)
