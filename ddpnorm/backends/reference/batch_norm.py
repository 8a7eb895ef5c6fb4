"""Batch norm's four primitives: torch's fused operators where they are exact, or else formulas."""

from functools import partial

import torch
from torch import Tensor

from ...distributed.records import Gathered, Tag, compare_tags, tagged
from ..interface import (
    BatchNormBackward,
    BatchNormForward,
    BatchOptions,
    BatchTensors,
    Gradients,
    GradientTensors,
    Maybe,
    Wanted,
)
from . import formulas, stock
from .formulas import transform_of
from .grouped import batch_moments
from .moments import Statistics, batch_statistics, merge, running_of, running_statistics, unpack


def prepare_forward(tensors: BatchTensors, options: BatchOptions) -> BatchNormForward:
    return BatchNormForward(_moments, partial(_normalise, options))


def prepare_backward(
    tensors: GradientTensors, options: BatchOptions, wanted: Wanted
) -> BatchNormBackward:
    return BatchNormBackward(partial(_sums, options, wanted), partial(_gradients, options, wanted))


def _moments(tensors: BatchTensors, tag: Tag) -> Tensor:
    return tagged(torch.cat(batch_moments(tensors[0].detach(), tensors[4])), tag)


def _checked_values(gathered: Gathered, is_forward: bool) -> Tensor:
    values, verdict = compare_tags(gathered.records, is_forward)
    gathered.verdict.copy_(verdict)
    return values


def _normalise(
    options: BatchOptions, tensors: BatchTensors, momentum: float | None, moments: Gathered | None
) -> tuple[Tensor, Maybe]:
    input, transform, eps = tensors[0], transform_of(tensors[1:5], options.variant), options.eps
    running, fused = running_of(tensors, momentum), stock.can_fuse(input, transform)
    output = None
    if not options.training:
        assert running is not None
        if fused and eps > 0:
            output = stock.evaluate(input, transform, running, eps)
            if not options.has_backward:
                return output, None
        statistics = running_statistics(running, eps)
    elif moments is not None:
        statistics = batch_statistics(merge(_checked_values(moments, True)), eps, running)
    elif fused and input.is_cuda:  # where torch's statistics are exact
        output, statistics = stock.train(input, transform, running, eps)
    else:
        statistics = batch_statistics(batch_moments(input, transform.mask), eps, running)
    if output is None:
        output = (stock if fused else formulas).normalise(input, transform, statistics)
    return output, torch.cat(statistics) if options.has_backward else None


def _sums(
    options: BatchOptions, wanted: Wanted, tensors: GradientTensors, tag: Tag
) -> tuple[Tensor, Maybe, Maybe]:
    grad, input, statistics = tensors[0], tensors[1], Statistics(*unpack(tensors[2]))
    transform = transform_of(tensors[3:], options.variant)
    xhat = formulas.standardise(input, transform.mask, statistics)
    grad = formulas.through_activation(grad, xhat, transform)
    plain, tilted = formulas.gradient_sums(grad, xhat, transform)
    sums = [formulas.weighted(part, transform) for part in (plain, tilted)]
    record = tagged(torch.cat([*sums, sums[0].new_zeros(1)]), tag)
    return record, tilted if wanted[1] else None, plain if wanted[2] else None


def _gradients(
    options: BatchOptions, wanted: Wanted, tensors: GradientTensors, sums: Gathered | None
) -> Gradients:
    grad, input, statistics = tensors[0], tensors[1], Statistics(*unpack(tensors[2]))
    transform, training = transform_of(tensors[3:], options.variant), options.training
    if sums is None and not wanted[3] and stock.can_fuse(input, transform):
        return *stock.gradients(grad, input, transform, statistics, training, wanted), None
    shared = None if sums is None else unpack(_checked_values(sums, False).sum(0))[:2]
    return formulas.gradients(grad, input, transform, statistics, training, wanted, shared)
