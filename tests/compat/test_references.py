"""No private function of torch's that a call uses may drop a reference that it doesn't own."""

import gc
import sys

import pytest
import torch
from torch import nn

import ddpnorm

CALLS = 500


@pytest.mark.parametrize("tool", [ddpnorm.convert, ddpnorm.protect, ddpnorm.fuse])
def test_steps_keep_the_counts_of_the_singletons(tool):
    model = tool(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU()))

    def counts_after(steps):
        for _ in range(steps):
            model(torch.randn(4, 3)).sum().backward()
        gc.collect()
        return torch.tensor([sys.getrefcount(each) for each in (None, True, False)])

    # A dropped reference shows in every stretch. What other tests have left is freed only once.
    counts = torch.stack([counts_after(steps) for steps in (10, CALLS, CALLS, CALLS)])
    assert (-counts.diff(dim=0)).amin(0).max() < CALLS / 2
