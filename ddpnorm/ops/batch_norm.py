"""Batch norm as a differentiable function: two primitives each way, and a collective between."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.distributed import ProcessGroup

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
)
from ..backends.selection import settings
from ..distributed import joining
from ..distributed.peers import gather_records, sum_over_ranks
from . import checks, layout, state, traced
from .plans import Plans, go_without, obstacle

_MOST_SIZES = 8


def batch_norm(tensors: BatchTensors, options: traced.Options, key: Tensor | None) -> Tensor:
    """In training, normalise by the batch of all of a group, and update any running statistics.

    Args:
        tensors: The input, weight, bias, residual, mask, running mean and variance, and count.
        options: Whether it is training, the momentum, eps, the Variant, and its Peers or None.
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
    training, momentum, eps, variant, peers = options
    key = (
        mode, training, eps, momentum is None, variant, peers is None, is_grad_enabled(),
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
            checks.check_batch_sizes(tensors, variant.per_sample, training and peers is None)
            traced.count_if_idle(tensors, peers)
        if size and next(plan.sizes_to_plan, None):
            plan = _SIZED_PLANS.find(mode, tensors, key, size) or plan

    moments = group = None
    if peers is not None:
        moments, group = peers.recall_or_gather(plan.moments, tensors), peers.group
    if plan.has_backward:
        return _apply(input, weight, bias, residual, (plan, tensors, momentum, moments, group))
    return plan.normalise(tensors, momentum, moments)[0]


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
        plan, tensors, momentum, moments, group = rest
        output, statistics = plan.normalise(tensors, momentum, moments)
        bias = bias if plan.saves_bias else None
        residual = residual if plan.saves_residual else None
        ctx.save_for_backward(input, weight, bias, residual, tensors[4])
        # The statistics are small and private, so they go round the slow saved-tensor hooks.
        ctx.call = plan, statistics, group
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, statistics, group = ctx.call
        input, weight, bias, residual, mask = ctx.saved_tensors
        tensors = grad, input, statistics, weight, bias, residual, mask
        backward = None
        if not (is_grad_enabled() or is_watched()):
            backward = _BACKWARD_PLANS.find(plan.mode, tensors, plan, plan)
        if backward is None:
            return *_unplanned_backward(plan, tensors, group), None
        if not plan.is_sized and (plan.checks_each_call or grad.shape != input.shape):
            _check_backward(tensors, plan)
        if group is None:
            return *backward.gradients(tensors, None), None
        return *_gradients(backward, plan, tensors, group), None


_apply = bare_apply(_BatchNorm)


def _gradients(
    backward: BatchNormBackward, plan: _Plan, tensors: Any, group: ProcessGroup | None
) -> Gradients:
    if group is None or not plan.wanted[0]:
        return backward.gradients(tensors, None)
    sums, grad_weight, grad_bias = backward.sums(tensors)
    sums = sum_over_ranks(sums, group)[None] if is_grad_enabled() else gather_records(sums, group)
    grad_input, _, _, grad_residual = backward.gradients(tensors, sums)
    return grad_input, grad_weight, grad_bias, grad_residual


def _unplanned_backward(plan: _Plan, tensors: Any, group: ProcessGroup | None) -> Gradients:
    grad, input, statistics, *transform = tensors
    if is_grad_enabled() and plan.options.training:
        statistics = traced.as_function_of(input, transform[-1], statistics, group)
    tensors = (grad.to_dense() if grad.is_sparse else grad, input, statistics, *transform)
    if not is_grad_enabled():  # with it, only the reference is differentiable
        _check_backward(tensors, plan)
        go_without(plan.mode, tensors)
        if not obstacle(tensors):
            with without_function_modes():
                if backward := _BACKWARD_PLANS.find(plan.mode, tensors, plan, plan):
                    return _gradients(backward, plan, tensors, group)
    backward = reference.batch_norm_backward(tensors, plan.options, plan.wanted)
    return _gradients(backward, plan, tensors, group)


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
