"""Synchronized batch norm on two ranks, against torch's. That has no CPU kernels, so there the
rival is composed from torch's operators."""

import os
import tempfile
import warnings
from typing import Any

import torch
import torch.distributed as dist
from layer_cases import ACTIVATIONS, Settings, both_ways
from timing import OURS, TORCH, Case, keep_freed_memory, measure
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce

import ddpnorm

RANKS = 2


class Composed(nn.BatchNorm2d):
    """The usual hand-written layer: one differentiable all-reduce of two sums and a count."""

    def forward(self, input: Tensor) -> Tensor:
        count = input.new_full((1,), input[:, 0].numel())
        totals = all_reduce(torch.cat([input.sum((0, 2, 3)), input.square().sum((0, 2, 3)), count]))
        mean, square = (totals[:-1] / totals[-1]).chunk(2)
        var = square - mean * mean
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(var * totals[-1] / (totals[-1] - 1), self.momentum)
        scale = self.weight * (var + self.eps).rsqrt()
        return input * scale[:, None, None] + (self.bias - mean * scale)[:, None, None]


def run(settings: Settings, seconds: float) -> list[dict[str, Any]]:
    if settings.device.type == "cuda" and torch.cuda.device_count() < RANKS:
        return []
    with tempfile.TemporaryDirectory() as folder:
        threads = max(torch.get_num_threads() // RANKS, 1)
        torch.multiprocessing.spawn(_rank, (folder, threads, settings, seconds), RANKS)
        return torch.load(f"{folder}/rows")


def _rank(rank: int, folder: str, threads: int, settings: Settings, seconds: float) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    warnings.simplefilter("ignore", FutureWarning)  # newer torch is moving its all_reduce
    on_gpu = settings.device.type == "cuda"
    device = torch.device("cuda", rank) if on_gpu else settings.device
    if on_gpu:
        torch.cuda.set_device(device)
    torch.set_num_threads(threads)
    torch.manual_seed(rank)
    keep_freed_memory()
    transport = "nccl" if on_gpu else "gloo"
    dist.init_process_group(transport, f"file://{folder}/store", world_size=RANKS, rank=rank)

    def agree(number: int) -> int:
        shared = torch.tensor(number, device=device)
        dist.broadcast(shared, 0)
        return int(shared)

    rows, rival = [], nn.SyncBatchNorm if on_gpu else Composed
    for name, shape in settings.shapes(ACTIVATIONS).items():
        if len(shape) == 4:
            input, grad = torch.randn(shape, device=device), torch.randn(shape, device=device)
            layers = {OURS: ddpnorm.SyncBatchNorm(shape[1]), TORCH: rival(shape[1])}
            steps = {
                label: both_ways(layer.to(device), layer, grad, input.requires_grad_())
                for label, layer in layers.items()
            }
            with ddpnorm.use_backend("native"):
                case = Case("synchronized", name, steps, input.nbytes)
                rows.append(measure(case, device, seconds, agree))
    if rank == 0:
        torch.save(rows, f"{folder}/rows")
    dist.barrier()
