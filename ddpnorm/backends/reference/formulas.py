"""Batch norm and its gradient, element by element."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..interface import Gradients, Maybe, Variant, Wanted, accumulation_dtype
from .moments import Moments, Statistics, record_dtype


class Transform(NamedTuple):
    """What follows the standardisation."""

    weight: Maybe
    bias: Maybe
    residual: Maybe
    mask: Maybe  # like the input, with one channel
    activation: str
    negative_slope: float
    per_sample: bool


def transform_of(tensors: tuple[Maybe, ...], variant: Variant) -> Transform:
    weight, bias, residual, mask = tensors
    activation, negative_slope, per_sample = variant
    return Transform(weight, bias, residual, mask, activation, negative_slope, per_sample)


def batch_moments(input: Tensor, mask: Maybe) -> Moments:
    values = masked(input, mask).to(accumulation_dtype(input.dtype))
    dims, dtype = [0, *range(2, input.dim())], record_dtype(input)
    count = batch_count(input, mask)

    if mask is None and torch.compiler.is_compiling() and input.numel() > 0:
        var, mean = torch.var_mean(values, dims, correction=0)  # one pass, but slow in CPU eager
        mean, squares = mean.to(dtype), var * count
    else:  # two passes, the second corrected for the rounding of the first
        divisor = count.clamp(min=1)
        centre = (values.detach().sum(dims) / divisor).to(values.dtype)
        deviations = masked(values - spread(centre, values), mask)
        drift = deviations.sum(dims).to(dtype)
        mean = centre + drift / divisor
        squares = (deviations * deviations).sum(dims) - drift * drift / divisor
    # An infinite variance would give a finite, wrong output.
    return Moments(mean, torch.where(squares.isinf(), torch.nan, squares), count)


def batch_count(input: Tensor, mask: Maybe) -> Tensor:
    if mask is not None:
        return mask.sum().to(record_dtype(input))[None]
    # Not torch.full(), for which Inductor in 2.6 fixes a dynamic size.
    return torch.ones(1, dtype=record_dtype(input), device=input.device) * input[:, :1].numel()


def normalise(input: Tensor, transform: Transform, statistics: Statistics) -> Tensor:
    xhat = standardise(input, transform.mask, statistics)
    return finish(affine(xhat, transform), transform).to(input.dtype)


def normalise_for_autograd(input: Tensor, transform: Transform, statistics: Statistics) -> Tensor:
    """The same, arranged so that its derivative takes two sums over the batch, and not four."""
    values = masked(input, transform.mask).to(accumulation_dtype(input.dtype))
    centre = statistics.mean.detach().to(values.dtype)
    scale = statistics.invstd if transform.weight is None else statistics.invstd * transform.weight
    shift = (centre - statistics.mean) * scale
    shift = shift if transform.bias is None else shift + transform.bias
    values = (values - spread(centre, values)) * spread(scale, values) + spread(shift, values)
    return finish(values, transform).to(input.dtype)


def standardise(input: Tensor, mask: Maybe, statistics: Statistics) -> Tensor:
    values = masked(input, mask).to(accumulation_dtype(input.dtype))
    return (values - spread(statistics.mean, values)) * spread(statistics.invstd, values)


def affine(xhat: Tensor, transform: Transform) -> Tensor:
    if transform.weight is not None:
        xhat = xhat * spread(transform.weight, xhat)
    return xhat if transform.bias is None else xhat + spread(transform.bias, xhat)


def finish(values: Tensor, transform: Transform) -> Tensor:
    """The residual, the activation and the mask."""
    values = _plus_residual(values, transform)
    if transform.activation == "relu":
        values = F.relu(values).clone()  # relu saves its result, which a caller may edit in place
    elif transform.activation == "leaky_relu":
        values = F.leaky_relu(values, transform.negative_slope)
    elif transform.activation == "silu":
        values = F.silu(values)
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
    """Given the two halves of all ranks' `sums`, it leaves out the weight's and the bias's."""
    xhat = standardise(input, transform.mask, statistics)
    grad = through_activation(grad, xhat, transform)
    grad_input = grad_weight = grad_bias = None
    if sums is None:
        plain, tilted = gradient_sums(grad, xhat, transform)
        grad_weight, grad_bias = tilted if wanted[1] else None, plain if wanted[2] else None
        sums = weighted(plain, transform), weighted(tilted, transform)
    if wanted[0]:
        scale = spread(statistics.invstd, xhat)
        if transform.weight is not None:
            scale = scale * spread(transform.weight, xhat)
        grad_input = grad * scale
        if training:
            share = statistics.invstd / statistics.size.clamp(min=1)
            grad_input = grad_input + through_statistics(xhat, share, sums[0], sums[1])
        grad_input = masked(grad_input, transform.mask).to(input.dtype)
    return grad_input, grad_weight, grad_bias, grad.to(input.dtype) if wanted[3] else None


def through_activation(grad: Tensor, xhat: Tensor, transform: Transform) -> Tensor:
    grad = masked(grad, transform.mask).to(xhat.dtype)
    if transform.activation == "identity":
        return grad
    values = _plus_residual(affine(xhat, transform), transform)
    if transform.activation == "relu":
        return torch.where(values <= 0, 0.0, grad)
    if transform.activation == "leaky_relu":
        return torch.where(values > 0, grad, grad * transform.negative_slope)
    sigmoid = values.sigmoid()
    return grad * sigmoid * (1 + values * (1 - sigmoid))


def gradient_sums(grad: Tensor, xhat: Tensor, transform: Transform) -> tuple[Tensor, Tensor]:
    """The gradients of the bias and the weight, from one that has passed the activation."""
    shape = (len(xhat) if transform.per_sample else 1, xhat.shape[1], *[1] * (xhat.dim() - 2))
    groups = shape[:2] if transform.per_sample else shape[1:2]
    return grad.sum_to_size(shape).reshape(groups), (grad * xhat).sum_to_size(shape).reshape(groups)


def weighted(sums: Tensor, transform: Transform) -> Tensor:
    """One of gradient_sums(), as its half of the record `sums`."""
    sums = sums.to(record_dtype(sums))
    sums = sums if transform.weight is None else sums * transform.weight
    return sums.sum(0) if transform.per_sample else sums


def through_statistics(xhat: Tensor, share: Tensor, plain: Tensor, tilted: Tensor) -> Tensor:
    """The input's gradient through the batch's mean and variance. `share` is invstd / count."""
    return xhat * spread(-tilted * share, xhat) - spread(plain * share, xhat)


def masked(values: Tensor, mask: Maybe) -> Tensor:
    return values if mask is None else torch.where(mask, values, 0.0)


def _plus_residual(values: Tensor, transform: Transform) -> Tensor:
    if transform.residual is None:
        return values
    return values + masked(transform.residual, transform.mask)


def spread(vector: Tensor, like: Tensor) -> Tensor:
    """A [channels] or [samples, channels] tensor, ready to broadcast against `like`."""
    return vector.to(like.dtype).reshape(*vector.shape, *[1] * (like.dim() - 2))
