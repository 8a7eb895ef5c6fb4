"""Batch norm's per-channel arithmetic: merging moments, and updating the running statistics.

A backend passes these vectors on as one record, made by `torch.cat`. Formulas keep them apart,
since a compiler would spend a launch on joining them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.tracers import overwrite
from ..interface import BatchTensors


class Moments(NamedTuple):
    mean: Tensor
    squares: Tensor  # the sum of squared deviations
    size: Tensor  # the count, as one element


class Statistics(NamedTuple):
    mean: Tensor
    invstd: Tensor
    size: Tensor


class Running(NamedTuple):
    mean: Tensor
    var: Tensor
    batches: Tensor | None
    momentum: float | None


def running_of(tensors: BatchTensors, momentum: float | None) -> Running | None:
    mean, var, batches = tensors[5:]
    return None if mean is None or var is None else Running(mean, var, batches, momentum)


def record_dtype(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_mps else torch.float64  # Apple's GPUs have no float64


def unpack(record: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The three parts of `moments` or `statistics`."""
    channels = record.shape[-1] // 2
    first, second, count = record.split([channels, channels, 1], dim=-1)
    return first, second, count


def merge(records: Tensor) -> Moments:
    """The moments of several batches joined, from a row for each."""
    means, squares, counts = unpack(records)
    count = counts.sum(0)
    mean = (means * counts).sum(0) / count.clamp(min=1)
    deviations = torch.where(counts > 0, means - mean, 0.0)
    return Moments(mean, (squares + counts * deviations.square()).sum(0), count)


def batch_statistics(moments: Moments, eps: float, running: Running | None) -> Statistics:
    """The statistics of `moments`, which are also published to `running`."""
    mean, squares, count = moments
    if running is not None:
        publish(running, mean.detach(), squares.detach() / (count - 1), count)
    return Statistics(mean, _inverse_std(squares / count.clamp(min=1), eps), count)


def running_statistics(running: Running, eps: float) -> Statistics:
    dtype = record_dtype(running.mean)
    mean, var = running.mean.detach().to(dtype), running.var.detach().to(dtype)
    return Statistics(mean, _inverse_std(var, eps), mean.new_zeros(1))


def _inverse_std(var: Tensor, eps: float) -> Tensor:
    return (var + eps).rsqrt() if eps > 0 else torch.where(var == 0, 0.0, var.rsqrt())


def publish(running: Running, mean: Tensor, var: Tensor, count: Tensor) -> None:
    """Move `running` toward a batch's mean and unbiased variance."""
    counted = count[0] >= 2
    factor: Any = running.momentum
    if running.batches is not None:
        batches = running.batches + counted
        overwrite(running.batches, batches)
        factor = batches.to(mean.dtype).reciprocal() if factor is None else factor
    mean = torch.lerp(running.mean.to(mean.dtype), mean, factor).to(running.mean.dtype)
    var = torch.lerp(running.var.to(var.dtype), var, factor).to(running.var.dtype)
    accepted = counted & (mean - mean == var - var)  # both are finite
    overwrite(running.mean, torch.where(accepted, mean, running.mean))
    overwrite(running.var, torch.where(accepted, var, running.var))
