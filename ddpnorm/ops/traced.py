"""Batch norm from torch's own operators, for calls that a compiler, tracer or transform watches."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat.distributed import group_named
from .._compat.dynamo import (
    INDUCTOR_KEEPS_ASSERTIONS,
    backend_name,
    is_compiling_to_run,
    left_in_graph,
    warn_while_tracing,
)
from .._compat.modes import is_exporting, is_jit_tracing, is_transforming
from .._compat.tensor import is_fake, without_subclass
from ..backends.interface import BatchTensors, Variant, accumulation_dtype
from ..backends.reference import formulas
from ..backends.reference.batch_norm import compiled_training, torch_batch_norm
from ..backends.reference.formulas import Running, Statistics
from ..distributed import backward_order
from ..distributed.records import tagged
from ..distributed.sync_batch_norm import SyncCall, SyncGroup
from .checkpoint import gather_once
from .compile import gather_in_graph
from .plan_cache import refuse_if_native
from .validation import check_batch_norm


class BatchNormOptions(NamedTuple):
    training: bool
    momentum: float | None
    eps: float
    variant: Variant
    group: SyncGroup | None = None  # the ranks that share the batch


def traced_batch_norm(tensors: BatchTensors, options: BatchNormOptions, mode: str) -> Tensor:
    training, momentum, eps, variant, group = options
    input, mask = tensors.input, tensors.mask
    if not is_jit_tracing(input):  # which would record the checks
        alone, grad_enabled = group is None, torch.is_grad_enabled()
        check_batch_norm(tensors, variant.per_sample, training, alone, eps, grad_enabled)
    refuse_if_native(mode, tensors)
    count_if_idle(tensors, options)

    transform = formulas.transform_of(tensors, variant)
    running = formulas.running_of(tensors, momentum)
    if is_exporting(input):
        cumulative = running is not None and momentum is None
        if not training or (group is None and mask is None and not cumulative):
            return torch_batch_norm(input, transform, running, training, eps)
        if is_compiling():
            warn_while_tracing(
                "torch's batch_norm operator can't train with a mask, momentum=None or other "
                "ranks, so the exported graph has formulas in its place. Tools can't switch those "
                "to eval: export the model again in eval mode."
            )

    if not training:
        assert running is not None
        # With a size of 1 the operator's backward may take one layout for another.
        if 1 in input.shape or input.shape[1] == 0:
            statistics = formulas.running_statistics(running, eps)
            return formulas.normalize_for_autograd(input, transform, statistics)
        if not is_compiling_to_run():  # it saves these, and a compiled graph has copies already
            running = running._replace(mean=running.mean.clone(), var=running.var.clone())
        return torch_batch_norm(input, transform, running, False, eps)

    # Widened once, because the two parts of the gradient nearly cancel.
    dtype, input = input.dtype, input.to(accumulation_dtype(input.dtype))
    if group is None and mask is None and eps > 0 and _compiles_operator_well(input):
        return compiled_training(input, transform, running, eps).to(dtype)
    if group is None:
        statistics = formulas.batch_statistics(formulas.batch_moments(input, mask), eps, running)
    else:
        statistics = _statistics_of_all_ranks(input, mask, group, eps, running)
    return formulas.normalize_for_autograd(input, transform, statistics).to(dtype)


def _statistics_of_all_ranks(
    input: Tensor, mask: Tensor | None, group: SyncGroup, eps: float, running: Running | None
) -> Statistics:
    input = without_subclass(input)
    moments = torch.cat(formulas.batch_moments(input.detach(), mask))
    if not is_fake(moments):
        record = tagged(moments, group.forward_tag(input))
        records = gather_once(group, input.shape[1], lambda: record)
    else:
        record = tagged(moments, group.forward_tag(input, _proposal(moments)))
        records = gather_in_graph(group, record) if is_compiling_to_run() else group.gather(record)
    if is_compiling_to_run() and backend_name() == "inductor" and not _can_assert(input):
        group = SyncGroup(group.process_group, group.layer, checks_by_operator=True)
    values, verdict = group.compare_and_check(records, is_forward=True)

    statistics = formulas.batch_statistics(formulas.merge(values), eps, running)
    if is_compiling_to_run():
        if input.requires_grad:
            backward_order.register_graph(input.device)
        parts = group.process_group.group_name, group.layer, group.checks_by_operator
        mean, invstd = _statistics_in_graph(input, mask, *statistics, verdict, *parts)
    else:  # torch can't differentiate the collective
        mean, invstd = _StatisticsOf.apply(input, mask, *statistics, SyncCall(group, verdict))
    return Statistics(mean, invstd, statistics.size)


def _proposal(moments: Tensor) -> Tensor:
    """Return a number for a call in a graph. Its data tells apart layers that have no number."""
    return 1 + (moments.sum().abs().log1p() * 2**30).nan_to_num(0.0, 0.0).floor()


def _can_assert(input: Tensor) -> bool:
    """Inductor's assertions end the process on several CPU threads, and older ones are dropped."""
    return not input.is_cpu and INDUCTOR_KEEPS_ASSERTIONS


@left_in_graph  # Dynamo's trace of a Function has a wrong second derivative
def _statistics_in_graph(*arguments: Any) -> tuple[Tensor, Tensor]:
    """Apply _StatisticsOf. A graph passes only tensors and constants, so the group is in parts."""
    *tensors, verdict, group_name, layer, checks_by_operator = arguments
    group = SyncGroup(group_named(group_name), layer, checks_by_operator=checks_by_operator)
    return _StatisticsOf.apply(*tensors, SyncCall(group, verdict))


def _compiles_operator_well(input: Tensor) -> bool:
    """Return whether a compiler will rewrite torch's operator, into the fewest possible passes.

    Its own kernels are less accurate than our formulas, and misjudge some layouts.
    """
    if not is_compiling_to_run() or is_transforming() or input.numel() == 0:
        return False
    name = backend_name()
    is_literal = name.startswith(("eager", "aot_eager", "cudagraphs"))
    return name == "inductor" or not (is_literal or 1 in input.shape)


def count_if_idle(tensors: BatchTensors, options: BatchNormOptions) -> None:
    """Count a batch that moves no statistics, as torch does. A backend counts the others."""
    input, _, _, _, mask, mean, _, batches = tensors
    if batches is None:
        return
    is_whole = options.group is None and mask is None and not is_jit_tracing(input)
    is_empty = is_whole and input.numel() == 0 and not is_exporting(input)
    # In a cumulative mean the count is a divisor, so an empty batch would dilute the mean.
    if mean is None or (is_empty and options.momentum is not None):
        batches.add_(1)


def as_function_of(input: Tensor, mask: Tensor | None, statistics: Tensor) -> Tensor:
    """Return the same record, with a graph that leads to the batch that it came from."""
    mean, invstd, count = formulas.unpack(statistics)
    return torch.cat([*_StatisticsOf.apply(input, mask, mean, invstd, count, None), count])


def sums_from(grad_mean: Tensor, grad_invstd: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor]:
    """Return what the gradients of a batch's statistics add to the two halves of `sums`."""
    return -grad_mean / invstd, grad_invstd * invstd


class _StatisticsOf(torch.autograd.Function):
    """Gives statistics a graph. It sends the kernels' `sums`, so ranks may take either path."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        mask: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        count: Tensor,
        call: SyncCall | None,
    ) -> tuple[Tensor, Tensor]:
        mean, invstd = mean.clone(), invstd.clone()
        ctx.save_for_backward(input, mask, mean, invstd, count)
        ctx.call = call
        if call is not None:
            backward_order.register(ctx, mean)
        return mean, invstd

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad_invstd: Tensor) -> tuple[Tensor | None, ...]:
        input, mask, mean, invstd, count = ctx.saved_tensors
        sum_dy, sum_dy_xhat = sums_from(grad_mean, grad_invstd, invstd)
        if ctx.call is not None:
            sums = ctx.call.sum_over_ranks(torch.cat([sum_dy, sum_dy_xhat]))
            sum_dy, sum_dy_xhat = sums.view(2, -1)
        share = invstd / count.clamp(min=1)
        xhat = formulas.standardize(input, mask, Statistics(mean, invstd, count))
        grad_input = formulas.through_statistics(xhat, share, sum_dy, sum_dy_xhat)
        return formulas.masked(grad_input, mask).to(input.dtype), None, None, None, None, None
