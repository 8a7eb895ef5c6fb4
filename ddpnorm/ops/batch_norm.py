"""Batch norm as a differentiable function: two primitives each way, and a collective between."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from .._compat.checkpoints import may_be_in_checkpoint
from .._compat.compiler import not_compiled
from .._compat.tensors import bare_apply
from .._compat.tracers import is_exporting, is_jit_tracing, is_watched, without_function_modes
from ..backends import reference
from ..backends.interface import (
    PLAIN,
    Backend,
    BatchNormBackward,
    BatchOptions,
    BatchTensors,
    Gradients,
    GradientTensors,
    Maybe,
)
from ..backends.selection import settings
from ..distributed import backward_order, joining
from ..distributed.records import TAG_SIZE, awaiting_verdict
from ..distributed.sync_batch_norm import SyncCall, SyncGroup
from . import checks, layout, state, traced
from .plans import Plans, go_without, obstacle
from .sync_moments import gather_once

_MOST_SIZES = 8
_Finish = Callable[[BatchNormBackward, GradientTensors], Gradients]


def batch_norm(tensors: BatchTensors, options: traced.Options, key: Tensor | None) -> Tensor:
    """In training, normalise by the batch of all of a group, and update any running statistics.

    Args:
        tensors: The input, weight, bias, residual, mask, running mean and variance, and count.
        options: Whether it is training, the momentum, eps, the Variant, and a SyncGroup or None.
        key: The layer's identity in checkpoints, or None if the statistics are no layer's.
    """
    if (watched := is_watched()) or may_be_in_checkpoint():
        return state.call(_OP, tensors, options, key, 0 if options[0] else 2, watched)
    return _planned(tensors, options, settings.mode)


_uncompiled = not_compiled(batch_norm)


def synchronised_batch_norm(
    tensors: BatchTensors, options: traced.Options, key: Tensor | None
) -> Tensor:
    # A compiled graph can't tell the ranks that have joined of its collectives.
    return (_uncompiled if joining.sessions else batch_norm)(tensors, options, key)


def frozen_batch_norm(input: Tensor, buffers: Any, eps: float, key: Tensor) -> Tensor:
    """Eval, where the weight and bias are `buffers` too, before the mean and variance."""
    options = (False, 0.0, eps, PLAIN, None)
    return state.call(_FROZEN_OP, (input, *buffers), options, key, 4, is_watched())


def _planned(tensors: BatchTensors, options: traced.Options, mode: str) -> Tensor:
    input, weight, bias, residual, mask, mean, _, batches = tensors
    training, momentum, eps, variant, group = options
    key = (
        mode, training, eps, momentum is None, variant, group is None, is_grad_enabled(),
        weight is None, bias is None, residual is None, mask is None, mean is None, batches is None,
    )  # fmt: skip
    size = input.numel()
    plan = _SIZED_PLANS.find(None, tensors, key, size)
    if plan is None:
        contiguous, channels = input.is_contiguous(), input.shape[1]
        if not contiguous and layout.is_unusual(input) and not is_jit_tracing(input):
            dense, restore = layout.as_stock(tensors, variant)
            return restore(_planned(dense, options, mode))
        plan = _PLANS.find(mode, tensors, key, (channels, contiguous))
        if plan is None:
            return traced.batch_norm(tensors, options, mode)
        if plan.checks_each_call or size <= channels:
            checks.check_batch_sizes(tensors, variant.per_sample, training and group is None)
            traced.count_if_idle(tensors, group)
        if size and next(plan.sizes_to_plan, None):
            plan = _SIZED_PLANS.find(mode, tensors, key, size) or plan

    if group is not None:
        return _synchronized(plan, tensors, momentum, group)
    if plan.has_backward:
        return _apply(input, weight, bias, residual, (plan, tensors, momentum))
    return plan.normalise(tensors, momentum, None)[0]


def _synchronized(
    plan: _Plan, tensors: BatchTensors, momentum: float | None, group: SyncGroup
) -> Tensor:
    input = tensors[0]
    tag = group.forward_tag(input)
    records = gather_once(group, input.shape[1], lambda: plan.moments(tensors, tag))
    moments = awaiting_verdict(records)
    if plan.has_backward:
        call = SyncCall(group, moments.verdict)
        output = _SyncBatchNorm.apply(*tensors[:4], (plan, tensors, momentum, moments, call))[0]
    else:
        output = plan.normalise(tensors, momentum, moments)[0]
    group.check(moments.verdict)
    return output


def _frozen(run: state.Run, tensors: Any, options: traced.Options, mode: str) -> Tensor:
    input, weight, bias, mean, var = tensors
    if not is_exporting(input) and is_grad_enabled():
        weight, bias = weight.clone(), bias.clone()  # autograd may save these two
    return run((input, weight, bias, None, None, mean, var, None), options, mode)


_OP = state.Op(_planned, traced.batch_norm, first_buffer=5)
_FROZEN_OP = state.Op(partial(_frozen, _planned), partial(_frozen, traced.batch_norm), 1)


class _Plan:
    """For batches of any size. The first few sizes get plans of their own, which check less."""

    def __init__(self, backend: Backend, tensors: Any, key: Any, is_sized: bool = False) -> None:
        self.mode, training, eps, no_momentum, variant, _, grad_enabled = key[:7]
        _, weight, bias, residual, mask, mean, _, batches = tensors
        cumulative = no_momentum and mean is not None and batches is not None
        self.wanted: Any = tuple(t is not None and t.requires_grad for t in tensors[:4])
        self.has_backward = grad_enabled and any(self.wanted)
        self.backend = backend
        self.is_sized = is_sized
        self.options = BatchOptions(training, eps, cumulative, variant, self.has_backward, is_sized)
        self.moments, self.normalise = backend.batch_norm_forward(tensors, self.options)
        has_other_batches = residual is not None or mask is not None or variant.per_sample
        only_counts = mean is None and batches is not None
        self.checks_each_call = has_other_batches or only_counts
        self.sizes_to_plan = itertools.repeat(True, 0 if only_counts else _MOST_SIZES)
        # Only an activation's slope depends on these two. But the bias's gradient needs a model.
        self.saves_residual = variant.activation != "identity"
        is_like_weight = bias is None or (weight is not None and weight.dtype == bias.dtype)
        self.saves_bias = self.saves_residual or not is_like_weight


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Any, bias: Any, residual: Any, rest: Any
    ) -> Tensor:
        plan, tensors, momentum = rest
        output, statistics = plan.normalise(tensors, momentum, None)
        bias = bias if plan.saves_bias else None
        residual = residual if plan.saves_residual else None
        ctx.save_for_backward(input, weight, bias, residual, tensors[4])
        # The statistics are small and private, so they go round the slow saved-tensor hooks.
        ctx.call = plan, statistics
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, statistics = ctx.call
        input, weight, bias, residual, mask = ctx.saved_tensors
        if is_grad_enabled() and plan.options.training:
            statistics = traced.as_function_of(input, mask, statistics)
        tensors = grad, input, statistics, weight, bias, residual, mask
        return *_run_backward(plan, tensors, None), None


_apply = bare_apply(_BatchNorm)


class _SyncBatchNorm(torch.autograd.Function):
    """Its second output is the statistics, through which a second derivative comes back here.

    So each backward makes one collective for it, as for a traced or compiled layer.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Any, bias: Any, residual: Any, rest: Any
    ) -> tuple[Tensor, Tensor]:
        plan, tensors, momentum, moments, call = rest
        output, statistics = plan.normalise(tensors, momentum, moments)
        bias = bias if plan.saves_bias else None
        residual = residual if plan.saves_residual else None
        ctx.save_for_backward(input, weight, bias, residual, tensors[4], statistics)
        ctx.call = plan, statistics.detach(), call
        ctx.set_materialize_grads(False)
        if input.requires_grad:
            backward_order.register(ctx, input)
        return output, statistics

    @staticmethod
    def backward(ctx: Any, grad: Maybe, grad_statistics: Maybe) -> tuple[Maybe, ...]:
        plan, statistics, call = ctx.call
        input, *transform, saved_statistics = ctx.saved_tensors
        if is_grad_enabled():  # take only its graph, since a hook may have rounded its values
            exact, statistics = statistics, saved_statistics.to(statistics, copy=True)
            statistics.detach().copy_(exact)
        tensors = (torch.zeros_like(input) if grad is None else grad, input, statistics, *transform)
        finish = partial(_gradients_of_all_ranks, call, grad_statistics) if plan.wanted[0] else None
        grad_input, *others = _run_backward(plan, tensors, finish)
        return grad_input, *([None] * 3 if grad is None else others), None


def _gradients_of_all_ranks(
    call: SyncCall, grad_statistics: Maybe, backward: BatchNormBackward, tensors: GradientTensors
) -> Gradients:
    record, grad_weight, grad_bias = backward.sums(tensors, call.tag())
    if grad_statistics is not None:
        grad_mean, grad_invstd, _ = reference.unpack(grad_statistics)
        further = traced.sums_from(grad_mean, grad_invstd, reference.unpack(tensors[2])[1])
        record = record + F.pad(torch.cat(further), (0, 1 + TAG_SIZE))
    sums = awaiting_verdict(call.gather(record))
    grad_input, _, _, grad_residual = backward.gradients(tensors, sums)
    call.group.check(sums.verdict)
    return grad_input, grad_weight, grad_bias, grad_residual


def _run_backward(plan: _Plan, tensors: Any, finish: _Finish | None) -> Gradients:
    """Choose a backend for a backward. `finish` takes the place of its own `gradients`."""
    backward = None
    if not (is_grad_enabled() or is_watched()):
        backward = _BACKWARD_PLANS.find(plan.mode, tensors, plan, plan)
    if backward is None:
        return _unplanned_backward(plan, tensors, finish or _own_gradients)
    if not plan.is_sized and (plan.checks_each_call or tensors[0].shape != tensors[1].shape):
        _check_backward(tensors, plan)
    return backward.gradients(tensors, None) if finish is None else finish(backward, tensors)


def _own_gradients(backward: BatchNormBackward, tensors: GradientTensors) -> Gradients:
    return backward.gradients(tensors, None)


def _unplanned_backward(plan: _Plan, tensors: Any, finish: _Finish) -> Gradients:
    grad, *others = tensors
    tensors = (grad.to_dense() if grad.is_sparse else grad, *others)
    if not is_grad_enabled():  # with it, only the reference is differentiable
        _check_backward(tensors, plan)
        go_without(plan.mode, tensors)
        if not obstacle(tensors):
            with without_function_modes():
                if backward := _BACKWARD_PLANS.find(plan.mode, tensors, plan, plan):
                    return finish(backward, tensors)
    return finish(reference.batch_norm_backward(tensors, plan.options, plan.wanted), tensors)


def _check(tensors: Any, key: Any) -> None:
    _, training, eps, _, variant, alone, grad_enabled = key[:7]
    checks.check_batch_norm(tensors, variant.per_sample, training, alone, eps, grad_enabled)


def _check_backward(tensors: Any, plan: _Plan) -> None:
    checks.check_batch_norm_backward(tensors, plan.options.variant.per_sample)


def _plan(backend: Backend, tensors: Any, key: Any) -> _Plan | None:
    return _Plan(backend, tensors, key) if tensors[0].shape[1] else None  # kernels need a channel


def _plan_backward(_: Backend, tensors: Any, plan: _Plan) -> BatchNormBackward:
    return plan.backend.batch_norm_backward(tensors, plan.options, plan.wanted)


def _batched_in_backward(plan: _Plan) -> tuple[int, ...]:
    if plan.is_sized:
        return ()
    return (0, 1, 3, 4, 5, 6) if plan.options.variant.per_sample else (0, 1, 5, 6)


_PLANS = Plans(_check, _plan, lambda key: (0, 1, 2, 3, 4) if key[4].per_sample else (0, 3, 4))
_SIZED_PLANS = Plans(lambda *_: None, partial(_Plan, is_sized=True))  # made after the checks
_BACKWARD_PLANS = Plans(_check_backward, _plan_backward, _batched_in_backward)
