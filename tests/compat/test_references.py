"""No private function of torch's that a call uses may drop a reference that it doesn't own."""

import gc
import sys

import pytest
import torch
from torch import nn

import ddpnorm

from ..ranks import run_ranks

CALLS = 500


def _count_singletons(rank, tool):
    model = tool(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU()))

    def counts_after(steps):
        for _ in range(steps):
            model(torch.randn(4, 3)).sum().backward()
        gc.collect()
        return torch.tensor([sys.getrefcount(each) for each in (None, True, False)])

    before = counts_after(10)
    assert (before - counts_after(CALLS)).max() < CALLS / 2


@pytest.mark.parametrize("tool", [ddpnorm.convert, ddpnorm.protect, ddpnorm.fuse])
def test_steps_keep_the_counts_of_the_singletons(tool):
    run_ranks(1, _count_singletons, tool)  # in a process where no other test's objects are freed
