"""Classes that the stored pickles name, so they must stay here, and compute what they do now."""

import torch
import torch.nn.functional as F
from torch import nn


class Centered(nn.Module):
    """Has hand-written state, and a batch norm of its own."""

    def __init__(self):
        super().__init__()
        for name in ("center", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(3) + 0.5)

    def forward(self, x):
        output = (x * self.center[:, None, None]).sin()
        if self.training:
            self.center.lerp_(x.detach().mean((0, 2, 3)), 0.5)
        return F.batch_norm(output, self.running_mean, self.running_var, training=self.training)


class Rectified(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()
