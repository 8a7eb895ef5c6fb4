"""Batch norm as a differentiable function: two primitives each way, and a collective between."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat.tensors import (
    bare_apply,
    is_compiling_to_run,
    is_transforming,
    suggest_memory_format,
)
from ..backends import reference
from ..backends.interface import Backend, Running, Transform, Wanted
from ..backends.reference import batch_norm as formulas
from ..backends.reference.moments import batch_statistics, merge, unpack
from ..backends.selection import select
from ..distributed.collectives import gather, sum_over_ranks
from .checks import check_batch_norm, check_batch_norm_backward
from .gate import Gate

# Training, eps, the group, the backend, and the mode that chose it.
_Call = tuple[bool, float, "ProcessGroup | None", Backend, str]

_FORWARD, _BACKWARD = Gate(check_batch_norm), Gate(check_batch_norm_backward)
_NOT_RUNNING = (None, None, None, None)


def batch_norm(
    input: Tensor,
    transform: Transform,
    running: Running | None,
    training: bool,
    eps: float,
    group: ProcessGroup | None,
    mode: str,
) -> Tensor:
    """In training, normalise by the batch of all of `group`, and update `running` if given."""
    weight, bias, residual, mask, _, _, per_sample = transform
    mean, var, batches, _ = _NOT_RUNNING if running is None else running
    grad_enabled = torch.is_grad_enabled()
    tensors = (input, weight, bias, residual, mask, mean, var, batches)
    options = (per_sample, training, group is None, eps, grad_enabled)
    if not _FORWARD.admits(mode, tensors, options) or input.shape[1] == 0:
        return _traceable(input, transform, running, training, eps, group)

    if not input.is_contiguous():
        input = _in_output_layout(input)
    call = (training, eps, group, select(mode, input), mode)
    if grad_enabled:
        return _apply(input, weight, bias, residual, (transform, running, call))
    return _forward(input, transform, running, call)[0]


def moments(input: Tensor, mask: Tensor | None, mode: str) -> Tensor:
    """The mean, sum of squared deviations and count of a batch, with no gradient."""
    tensors = (input, None, None, None, mask, None, None, None)
    admitted = _FORWARD.admits(mode, tensors, (False, False, True, 1.0, False))
    backend: Backend = select(mode, input) if admitted else reference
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
        saved = ctx.saved_tensors
        input, statistics = saved[:2]
        transform, wanted = Transform(*saved[2:], *ctx.options), Wanted(*ctx.needs_input_grad[:4])
        training, _, group, backend, mode = ctx.call
        differentiable = torch.is_grad_enabled()
        if (
            backend is reference
            or differentiable
            or not _BACKWARD.admits(mode, (grad, *saved), (transform.per_sample,))
        ):
            backend = reference
        if differentiable and training:
            statistics = _StatisticsOf.apply(input, transform.mask, statistics, group)

        arguments = (grad, input, transform, statistics, wanted)
        if group is None or not wanted.input:
            return *backend.batch_norm_input_gradient(*arguments, training, None), None
        sums, local = backend.batch_norm_gradient_sums(*arguments)
        sums = sum_over_ranks(sums, group)[None] if differentiable else gather(sums, group)
        shared = backend.batch_norm_input_gradient(*arguments, training, sums)
        return shared.input, local.weight, local.bias, shared.residual, None


_apply = bare_apply(_BatchNorm)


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
    if group is None and (is_transforming() or not is_compiling_to_run()):
        moments = formulas.batch_norm_statistics(input, transform.mask)
        statistics = batch_statistics(moments, eps, running)
    else:  # torch can't differentiate the collective, and compiles this backward to fewer passes
        moments = formulas.batch_norm_statistics(input.detach(), transform.mask)
        moments = moments if group is None else merge(gather(moments, group))
        statistics = batch_statistics(moments, eps, running)
        statistics = _StatisticsOf.apply(input, transform.mask, statistics, group)
    return formulas.normalise(input, transform, statistics)
