"""Batch norm and its gradient as formulas, which a compiler or a tracer can take as they are.

A backend passes per-channel vectors on as one record, made by `torch.cat`. These keep them apart,
since a compiler would spend a launch on joining them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._compat.modes import overwrite
from ..._compat.tensor import without_subclass
from ..interface import (
    BatchTensors,
    Gradients,
    GradientTensors,
    Maybe,
    Variant,
    Wanted,
    accumulation_dtype,
)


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
    mean, var, batches = tensors.running_mean, tensors.running_var, tensors.num_batches_tracked
    return None if mean is None or var is None else Running(mean, var, batches, momentum)


def record_dtype(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_mps else torch.float64  # Apple's GPUs have no float64


def unpack(record: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three parts of `moments` or `statistics`."""
    channels = record.shape[-1] // 2
    first, second, count = record.split([channels, channels, 1], dim=-1)
    return first, second, count


def merge(records: Tensor) -> Moments:
    """Return the moments of several batches joined, from a row for each."""
    means, squares, counts = unpack(records)
    count = counts.sum(0)
    mean = (means * counts).sum(0) / count.clamp(min=1)
    deviations = torch.where(counts > 0, means - mean, 0.0)
    return Moments(mean, (squares + counts * deviations.square()).sum(0), count)


def batch_statistics(moments: Moments, eps: float, running: Running | None) -> Statistics:
    """Return the statistics of `moments`, which are also published to `running`."""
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
    batches = None
    if running.batches is not None:
        batches = running.batches + counted
        overwrite(running.batches, batches)
        factor = batches.to(mean.dtype).reciprocal() if factor is None else factor
    mean = _moved(running.mean, mean, factor, batches)
    var = _moved(running.var, var, factor, batches)
    accepted = counted & (mean - mean == var - var)  # both are finite
    overwrite(running.mean, torch.where(accepted, mean, running.mean))
    overwrite(running.var, torch.where(accepted, var, running.var))


def _moved(running: Tensor, target: Tensor, factor: Any, batches: Maybe) -> Tensor:
    """Return the next value of a running statistic. csrc/dither.h explains the rule for 16 bits."""
    if running.dtype not in (torch.bfloat16, torch.float16):
        return torch.lerp(running.to(target.dtype), target, factor).to(running.dtype)
    old, limits = running.to(record_dtype(running)), torch.finfo(running.dtype)
    step = (target - old) * factor
    magnitude = old.abs().clamp(min=limits.tiny) * 1.0001  # clear of the logarithm's rounding
    spacing = limits.eps * magnitude.log2().floor().exp2()
    share = step.abs() / spacing
    turn = (share * 4096 if batches is None else batches.to(old.dtype)) * _GOLDEN_RATIO
    dithered = torch.where(turn.frac() < share, spacing.copysign(step), 0.0)
    return (old + torch.where(share < 0.5, dithered, step)).to(running.dtype)


_GOLDEN_RATIO = 0.6180339887498949


class Transform(NamedTuple):
    """What follows the standardization."""

    weight: Maybe
    bias: Maybe
    residual: Maybe
    mask: Maybe  # like the input, with one channel
    activation: str
    negative_slope: float
    per_sample: bool


def transform_of(tensors: BatchTensors | GradientTensors, variant: Variant) -> Transform:
    return Transform(tensors.weight, tensors.bias, tensors.residual, tensors.mask, *variant)


def batch_moments(input: Tensor, mask: Maybe) -> Moments:
    values = masked(input, mask).to(accumulation_dtype(input.dtype))
    dims, dtype = [0, *range(2, input.dim())], record_dtype(input)
    count = batch_count(input, mask)

    if mask is None and torch.compiler.is_compiling() and input.numel() > 0:
        var, mean = torch.var_mean(values, dims, correction=0)  # one pass, but slow in CPU eager
        mean, squares = mean.to(dtype), var * count
    else:  # two passes, the second corrected for the rounding of the first
        divisor = count.clamp(min=1)
        center = (values.detach().sum(dims) / divisor).to(values.dtype)
        deviations = masked(values - spread(center, values), mask)
        drift = deviations.sum(dims).to(dtype)
        mean = center + drift / divisor
        squares = (deviations * deviations).sum(dims) - drift * drift / divisor
    # An infinite variance would give a finite, wrong output.
    return Moments(mean, torch.where(squares.isinf(), torch.nan, squares), count)


def batch_count(input: Tensor, mask: Maybe) -> Tensor:
    if mask is not None:
        return without_subclass(mask).sum().to(record_dtype(input))[None]
    # Not torch.full(), for which Inductor in 2.6 fixes a dynamic size.
    return torch.ones(1, dtype=record_dtype(input), device=input.device) * input[:, :1].numel()


def normalize(input: Tensor, transform: Transform, statistics: Statistics) -> Tensor:
    xhat = standardize(input, transform.mask, statistics)
    return finish(affine(xhat, transform), transform).to(input.dtype)


def normalize_for_autograd(input: Tensor, transform: Transform, statistics: Statistics) -> Tensor:
    """Normalize by a formula whose derivative takes two sums over the batch, and not four."""
    values = masked(input, transform.mask).to(accumulation_dtype(input.dtype))
    center = statistics.mean.detach().to(values.dtype)
    scale = statistics.invstd if transform.weight is None else statistics.invstd * transform.weight
    shift = (center - statistics.mean) * scale
    shift = shift if transform.bias is None else shift + transform.bias
    values = (values - spread(center, values)) * spread(scale, values) + spread(shift, values)
    return finish(values, transform).to(input.dtype)


def standardize(input: Tensor, mask: Maybe, statistics: Statistics) -> Tensor:
    values = masked(input, mask).to(accumulation_dtype(input.dtype))
    return (values - spread(statistics.mean, values)) * spread(statistics.invstd, values)


def affine(xhat: Tensor, transform: Transform) -> Tensor:
    if transform.weight is not None:
        xhat = xhat * spread(transform.weight, xhat)
    return xhat if transform.bias is None else xhat + spread(transform.bias, xhat)


def finish(values: Tensor, transform: Transform) -> Tensor:
    """Add the residual, and apply the activation and the mask."""
    values = _plus_residual(values, transform)
    if transform.activation == "relu":
        values = F.relu(values).clone()  # relu saves its result, which a caller may edit in place
    elif transform.activation == "leaky_relu":
        values = F.leaky_relu(values, transform.negative_slope)
    elif transform.activation != "identity":
        values = getattr(F, transform.activation)(values)
    return masked(values, transform.mask)


def gradients(
    grad: Tensor,
    input: Tensor,
    transform: Transform,
    statistics: Statistics,
    training: bool,
    wanted: Wanted,
    sums: Sequence[Tensor] | None,
) -> Gradients:
    """Return the gradients. Given all ranks' two `sums`, leave out the weight's and the bias's."""
    xhat = standardize(input, transform.mask, statistics)
    grad = through_activation(grad, xhat, transform)
    grad_input = grad_weight = grad_bias = None
    if sums is None:
        sum_dy, sum_dy_xhat = gradient_sums(grad, xhat, transform)
        grad_weight = sum_dy_xhat if wanted.weight else None
        grad_bias = sum_dy if wanted.bias else None
        sums = weighted(sum_dy, transform), weighted(sum_dy_xhat, transform)
    if wanted.input:
        scale = spread(statistics.invstd, xhat)
        if transform.weight is not None:
            scale = scale * spread(transform.weight, xhat)
        grad_input = grad * scale
        if training:
            share = statistics.invstd / statistics.size.clamp(min=1)
            grad_input = grad_input + through_statistics(xhat, share, *sums)
        grad_input = masked(grad_input, transform.mask).to(input.dtype)
    return grad_input, grad_weight, grad_bias, grad.to(input.dtype) if wanted.residual else None


def through_activation(grad: Tensor, xhat: Tensor, transform: Transform) -> Tensor:
    grad = masked(grad, transform.mask).to(xhat.dtype)
    if transform.activation == "identity":
        return grad
    values = _plus_residual(affine(xhat, transform), transform)
    if transform.activation == "relu":
        return torch.where(values <= 0, 0.0, grad)
    if transform.activation == "leaky_relu":
        return torch.where(values > 0, grad, grad * transform.negative_slope)
    if transform.activation == "relu6":
        return torch.where((values <= 0) | (values >= 6), 0.0, grad)
    if transform.activation == "hardswish":
        ramp = torch.where(values >= 3, 1.0, values / 3 + 0.5)
        return torch.where(values <= -3, 0.0, grad * ramp)
    if transform.activation == "gelu":
        density = (values * values / -2).exp() / math.sqrt(2 * math.pi)
        return grad * ((1 + (values / math.sqrt(2)).erf()) / 2 + values * density)
    sigmoid = values.sigmoid()
    return grad * sigmoid * (1 + values * (1 - sigmoid))


def gradient_sums(grad: Tensor, xhat: Tensor, transform: Transform) -> tuple[Tensor, Tensor]:
    """Return the gradients of the bias and weight, from one that has passed the activation."""
    shape = (len(xhat) if transform.per_sample else 1, xhat.shape[1], *[1] * (xhat.dim() - 2))
    groups = shape[:2] if transform.per_sample else shape[1:2]
    return grad.sum_to_size(shape).reshape(groups), (grad * xhat).sum_to_size(shape).reshape(groups)


def weighted(sums: Tensor, transform: Transform) -> Tensor:
    """Return a result of gradient_sums() as its half of the record `sums`."""
    sums = sums.to(record_dtype(sums))
    sums = sums if transform.weight is None else sums * transform.weight
    return sums.sum(0) if transform.per_sample else sums


def through_statistics(xhat: Tensor, share: Tensor, sum_dy: Tensor, sum_dy_xhat: Tensor) -> Tensor:
    """Return the input's gradient through the mean and variance. `share` is invstd / count."""
    return xhat * spread(-sum_dy_xhat * share, xhat) - spread(sum_dy * share, xhat)


def masked(values: Tensor, mask: Maybe) -> Tensor:
    return values if mask is None else torch.where(mask, values, 0.0)


def _plus_residual(values: Tensor, transform: Transform) -> Tensor:
    if transform.residual is None:
        return values
    return values + masked(transform.residual, transform.mask)


def spread(vector: Tensor, like: Tensor) -> Tensor:
    """Shape a [channels] or [samples, channels] tensor to broadcast against `like`."""
    return vector.to(like.dtype).reshape(*vector.shape, *[1] * (like.dim() - 2))
