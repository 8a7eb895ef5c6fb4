"""Stateful layers as other people write them. All take three features, last."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


class BigGanLike(nn.Linear):
    def __init__(self):
        super().__init__(3, 3, bias=False)
        for name, value in {
            "u": torch.randn(3),
            "mean": torch.rand(3),
            "var": torch.ones(3),
        }.items():
            self.register_buffer(name, value)

    def forward(self, x):
        with torch.no_grad():
            v = F.normalize(self.u @ self.weight, dim=0)
            u = F.normalize(self.weight @ v, dim=0)
            if self.training:
                self.u[:] = u
        y = F.linear(x, self.weight / (u @ self.weight @ v)).flatten(0, -2)
        return (y * F.batch_norm(y, self.mean, self.var, training=self.training)).view_as(x)


class Codebook(nn.Module):
    """Assigns, writes through `.data`, and makes a buffer in its first call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(3))
        self.register_buffer("usage", torch.ones(3))
        self.register_buffer("first", None)

    def forward(self, x):
        mean = x.detach().flatten(0, -2).mean(0)
        if self.first is None:
            self.first = mean
        self.usage.data.add_(mean.abs())
        output = x * self.codes / self.usage + self.first
        self.codes = 0.5 * self.codes + mean
        return output


class Marker(nn.BatchNorm1d):
    color = "red"

    def __init__(self, features):
        super().__init__(features, momentum=0.3)

    def _check_input_dim(self, input):
        pass


class OverTime(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, 1)).view_as(x)


class ReadsWhatItWrote(OverTime):
    def forward(self, x):
        return super().forward(x) * self.running_var.clone()


class CallsTheFunction(_BatchNorm):
    def forward(self, x):
        state = self.running_mean, self.running_var, self.weight, self.bias
        output = F.batch_norm(x.flatten(0, 1), *state, self.training, self.momentum, self.eps)
        return output.view_as(x) * self.running_var.clone()


class SyncedWithActivation(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class Renormalizing(nn.BatchNorm1d):
    def forward(self, x):
        var, mean = torch.var_mean(x, (0, 1))
        ratio = (var / self.running_var).sqrt().detach()
        self.running_var.lerp_(var.detach(), self.momentum)
        return (x - mean) * var.rsqrt() * ratio * self.weight


class Opaque(torch.autograd.Function):
    """A hand-written checkpoint, which keeps its function under a name of its own."""

    @staticmethod
    def forward(ctx, function, input):
        ctx.function, ctx.input = function, input.detach()
        return function(input)

    @staticmethod
    def backward(ctx, grad):
        input = ctx.input.detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(input).backward(grad)
        return None, input.grad
