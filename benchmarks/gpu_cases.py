"""Batch norm at the sizes and types that GPUs train on, where the rival is mostly cuDNN."""

from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import torch
from layer_cases import Settings, both_ways, case, contenders, torch_batch_norm
from timing import OURS, TORCH, Case, Step
from torch import Tensor, nn

import ddpnorm
from ddpnorm.distributed import sync_batch_norm

# The first two are 200 MB or more in 16 bits, which is four times an H100's L2 cache.
SHAPES = {
    "ResNet-50 stem": (256, 64, 112, 112),
    "ResNet-50 stage 2": (256, 512, 28, 28),
    "ResNet-50 stage 3": (256, 256, 14, 14),
    "ResNet-50 stage 4": (256, 2048, 7, 7),
}
KINDS = {
    "float16 NHWC": (torch.float16, torch.channels_last),
    "bfloat16 NHWC": (torch.bfloat16, torch.channels_last),
    "float16 NCHW": (torch.float16, torch.contiguous_format),
    "float32 NCHW": (torch.float32, torch.contiguous_format),
}
RANKS = 8


def batches(settings: Settings) -> Iterator[tuple[str, Tensor, Tensor]]:
    for name, (samples, *sizes) in SHAPES.items():
        samples = samples if settings.device.type == "cuda" else 2  # the CPU only rehearses
        for label, (dtype, layout) in KINDS.items():
            input, grad = (
                torch.randn(samples, *sizes, device=settings.device).to(dtype, memory_format=layout)
                for _ in range(2)
            )
            yield f"{name}, batch {samples}, {label}", input.requires_grad_(), grad


def large_batches(settings: Settings) -> Iterator[Case]:
    for name, input, grad in batches(settings):
        torchs = torch_batch_norm(input)
        steps = contenders(torchs, False, lambda f, m, g=grad, x=input: both_ways(f, m, g, x))
        yield case("large batches", name, steps, input)


def synchronized_locally(settings: Settings) -> Iterator[Case]:
    """One rank's work among eight, with a local copy in place of each collective."""
    group = SimpleNamespace(group_name="eight ranks")
    for name, input, grad in batches(settings):
        layer = ddpnorm.convert(ddpnorm.SyncBatchNorm(input.shape[1], device=input.device))
        steps = {OURS: both_ways(layer, layer, grad, input)}
        torchs = torch_batch_norm(input)
        # Torch's layer has no CPU kernels. With equal ranks it equals the local one.
        steps[TORCH] = (
            _torch_rank(torchs, input, grad)
            if input.is_cuda
            else both_ways(torchs, torchs, grad, input)
        )
        with (
            mock.patch.object(sync_batch_norm, "group_to_sync", lambda _: group),
            mock.patch.object(sync_batch_norm, "gather", lambda row, _: row.repeat(RANKS, 1)),
        ):
            yield case("synchronized, local work", name, steps, input)


def _torch_rank(layer: nn.Module, input: Tensor, grad: Tensor) -> Step:
    """The operators that nn.SyncBatchNorm calls, less its host sync and its autograd node."""
    weight, bias, running = layer.weight, layer.bias, (layer.running_mean, layer.running_var)

    @torch.no_grad()
    def step() -> tuple[Tensor, ...]:
        mean, invstd = torch.batch_norm_stats(input, layer.eps)
        count = mean.new_full((1,), input.numel() // len(mean))
        gathered = torch.cat([mean, invstd, count]).repeat(RANKS, 1)
        means, invstds, counts = gathered.split(len(mean), dim=1)
        mean, invstd = torch.batch_norm_gather_stats_with_counts(
            input, means, invstds, *running, layer.momentum, layer.eps, counts.reshape(-1)
        )
        output = torch.batch_norm_elemt(input, weight, bias, mean, invstd, layer.eps)
        saved = (grad, input, mean, invstd, weight)
        *sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(*saved, True, True, True)
        sum_dy, sum_dy_xhat = (torch.cat(sums) * RANKS).chunk(2)
        grad_input = torch.batch_norm_backward_elemt(*saved, sum_dy, sum_dy_xhat, counts.int())
        return output, grad_input, grad_weight, grad_bias

    return step
