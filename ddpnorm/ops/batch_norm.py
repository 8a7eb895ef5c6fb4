"""Batch norm as a differentiable function: two primitives each way, and a collective between."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat.tensors import suggest_memory_format
from ..backends import reference
from ..backends.interface import Backend, Running, Transform, Wanted
from ..backends.reference import batch_norm as formulas
from ..backends.reference.moments import batch_statistics, merge, unpack
from ..backends.selection import reselect, select
from ..distributed.collectives import gather, sum_over_ranks
from .checks import check_transform


class _Call(NamedTuple):
    training: bool
    eps: float
    group: ProcessGroup | None
    backend: Backend
    mode: str


def batch_norm(
    input: Tensor,
    transform: Transform,
    running: Running | None,
    training: bool,
    eps: float,
    group: ProcessGroup | None,
    mode: str,
) -> Tensor:
    """In training, normalise by the batch of all of `group`, and update `running` if given.

    `input` and `running` must have passed check_batch().
    """
    if not torch.jit.is_tracing():
        check_transform(input, transform)
    weight, bias, residual, mask, _, _, _ = transform
    buffers = () if running is None else (running.mean, running.var, running.batches)
    backend = select(mode, input, weight, bias, residual, mask, *buffers)
    if backend is None or input.shape[1] == 0:
        return _traceable(input, transform, running, training, eps, group)

    if not input.is_contiguous():
        input = _in_output_layout(input)
    call = _Call(training, eps, group, backend, mode)
    if torch.is_grad_enabled():
        return _BatchNorm.apply(input, weight, bias, residual, (transform, running, call))
    return _forward(input, transform, running, call)[0]


def moments(input: Tensor, mask: Tensor | None, mode: str) -> Tensor:
    """This rank's mean, sum of squared deviations and count, with no gradient."""
    backend: Backend = select(mode, input, mask) or reference
    return backend.batch_norm_statistics(input.detach(), mask)


def _in_output_layout(input: Tensor) -> Tensor:
    """Stock's output is contiguous or channels-last, whichever the input's strides resemble."""
    if input.is_contiguous(memory_format=torch.channels_last):
        return input
    return input.contiguous(memory_format=suggest_memory_format(input))


def _forward(
    input: Tensor, transform: Transform, running: Running | None, call: _Call
) -> tuple[Tensor, Tensor]:
    training, eps, group, backend, _ = call
    moments = None
    if group is not None:
        moments = gather(backend.batch_norm_statistics(input, transform.mask), group)
    return backend.batch_norm_normalise(input, transform, running, training, eps, moments)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        rest: tuple[Transform, Running | None, _Call],
    ) -> Tensor:
        transform, running, ctx.call = rest
        output, statistics = _forward(input, transform, running, ctx.call)
        ctx.options = transform[4:]
        if transform.activation == "identity":
            residual = None  # only an activation's slope depends on it
        ctx.save_for_backward(input, statistics, weight, bias, residual, transform.mask)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, statistics, *tensors = ctx.saved_tensors
        training, _, group, backend, mode = ctx.call
        backend = reselect(mode, backend, grad, input, statistics, *tensors)
        transform, wanted = Transform(*tensors, *ctx.options), Wanted(*ctx.needs_input_grad[:4])
        differentiable = torch.is_grad_enabled()
        if differentiable and training:
            statistics = _StatisticsOf.apply(input, transform.mask, statistics, group)

        arguments = (grad, input, transform, statistics, wanted)
        if group is None or not wanted.input:
            return *backend.batch_norm_input_gradient(*arguments, training, None), None
        sums, local = backend.batch_norm_gradient_sums(*arguments)
        sums = sum_over_ranks(sums, group)[None] if differentiable else gather(sums, group)
        shared = backend.batch_norm_input_gradient(*arguments, training, sums)
        return shared.input, local.weight, local.bias, shared.residual, None


class _StatisticsOf(torch.autograd.Function):
    """Turns statistics that are already known back into a function of the input.

    Its collective carries the same `sums` as _BatchNorm's, so ranks may take different paths.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, mask: Tensor | None, statistics: Tensor, group: ProcessGroup | None
    ) -> Tensor:
        statistics = statistics.clone()
        ctx.save_for_backward(input, mask, statistics)
        ctx.group = group
        return statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, mask, statistics = ctx.saved_tensors
        (grad_mean, grad_invstd, _), invstd = unpack(grad), unpack(statistics)[1]
        sums = sum_over_ranks(torch.cat([-grad_mean / invstd, grad_invstd * invstd]), ctx.group)
        xhat = formulas.standardise(input, mask, statistics)
        grad_input = formulas.masked(formulas.through_statistics(xhat, statistics, sums), mask)
        return grad_input.to(input.dtype), None, None, None


def _traceable(
    input: Tensor,
    transform: Transform,
    running: Running | None,
    training: bool,
    eps: float,
    group: ProcessGroup | None,
) -> Tensor:
    """The same function from torch's own operators, differentiated by torch."""
    if not training:
        assert running is not None
        return formulas.normalise_running(input, transform, running, eps)
    if group is None:
        moments = formulas.batch_norm_statistics(input, transform.mask)
        statistics = batch_statistics(moments, eps, running)
    else:
        moments = gather(formulas.batch_norm_statistics(input.detach(), transform.mask), group)
        statistics = batch_statistics(merge(moments), eps, running)
        statistics = _StatisticsOf.apply(input, transform.mask, statistics, group)
    return formulas.normalise(input, transform, statistics)
