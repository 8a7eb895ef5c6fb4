"""Batch norm as a differentiable function: two primitives each way, and a collective between."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from .._compat.autograd import bare_apply
from .._compat.checkpoint import may_be_in_checkpoint
from .._compat.dynamo import not_compiled
from .._compat.modes import (
    is_exporting,
    is_jit_tracing,
    is_profiling,
    is_watched,
    without_function_modes,
)
from .._compat.tensor import suggest_memory_format
from ..backends.interface import (
    Backend,
    BatchNormBackward,
    BatchNormOutput,
    BatchOptions,
    BatchTensors,
    Gradients,
    GradientTensors,
    Maybe,
    Unnamed,
    Variant,
    Wanted,
    dense_layout,
)
from ..backends.reference import formulas
from ..backends.selection import select, settings
from ..distributed import backward_order, join
from ..distributed.records import TAG_SIZE, Gathered, Tag, awaiting_verdict
from ..distributed.sync_batch_norm import SyncCall, SyncGroup
from . import validation
from .checkpoint import gather_once
from .dispatch import Op, dispatch
from .plan_cache import PlanCache, obstacle, refuse_if_native
from .traced import BatchNormOptions, as_function_of, count_if_idle, sums_from, traced_batch_norm

_MOST_SIZES, _MOST_VARIANTS = 8, 16
_new = tuple.__new__  # makes a named tuple in a third of the time that its class takes


Planned = Callable[[Unnamed, Unnamed, str], Tensor]


def batch_norm(
    tensors: Unnamed, options: Unnamed, key: Maybe, fused: Planned | None = None
) -> Tensor:
    """Normalize a batch. In training, use all ranks of the group, and update the statistics.

    Args:
        tensors, options: The fields of BatchTensors and BatchNormOptions.
        key: The layer's, from new_key(), or None if the statistics are no layer's.
        fused: Takes the place of planned().
    """
    if is_watched() or may_be_in_checkpoint() or is_profiling():
        training, _, _, _, group = options
        named = options if isinstance(options, BatchNormOptions) else BatchNormOptions(*options)
        # A compiled graph can't tell the ranks that have joined of its collectives.
        run = _dispatch_uncompiled if group is not None and join.sessions else dispatch
        op = _OP if fused is None else _OP._replace(planned=fused)
        return run(op, BatchTensors(*tensors), named, key, training, 0 if training else 2)
    return (fused or planned)(tensors, options, settings.mode)


class FrozenTensors(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor


def frozen_batch_norm(
    tensors: Unnamed, options: BatchNormOptions, key: Tensor, fused: Planned | None = None
) -> Tensor:
    """Normalize a batch in eval mode, where the weight and bias are buffers too."""
    op = _FROZEN_OP if fused is None else _FROZEN_OP._replace(planned=partial(_frozen, fused))
    return dispatch(op, FrozenTensors(*tensors), options, key, False, 4)


def batch_moments_of(input: Tensor, mask: Maybe) -> Tensor:
    """Return a batch's mean, sum of squared deviations and count. Call this under no_grad."""
    tensors = BatchTensors(input if dense_layout(input) else input.contiguous(), mask=mask)
    validation.check_batch_norm(tensors, False, False, alone=True, eps=0.0, grad_enabled=False)
    refuse_if_native(settings.mode, tensors)
    if obstacle(tensors) or input.shape[1] == 0:
        return torch.cat(formulas.batch_moments(input, mask))
    with without_function_modes():
        forward = select(settings.mode, input).batch_norm_forward(tensors, BatchOptions(True, 0.0))
        return forward.moments(tensors, Tag())[:-TAG_SIZE]


class _Key(NamedTuple):
    """All that a plan depends on, except for the tensors' metadata."""

    mode: str
    training: bool
    eps: float
    is_cumulative: bool
    variant: Variant
    is_alone: bool
    grad_enabled: bool
    is_deferred: bool
    no_weight: bool
    no_bias: bool
    no_residual: bool
    no_mask: bool
    no_statistics: bool
    no_count: bool


def planned(
    tensors: Unnamed,
    options: Unnamed,
    mode: str,
    defer: Callable[[Plan, Unnamed, float | None, SyncGroup | None], Tensor] | None = None,
) -> Tensor:
    """Find a call's plan, and run it. Given `defer`, hand that a plan which writes no output."""
    input, weight, bias, residual, mask, mean, _, batches = tensors
    training, momentum, eps, variant, group = options
    # The fields of _Key. A bare tuple is equal to that, and far quicker to make.
    key = (
        mode, training, eps, momentum is None, variant, group is None, is_grad_enabled(),
        defer is not None,
        weight is None, bias is None, residual is None, mask is None, mean is None, batches is None,
    )  # fmt: skip
    size = input.numel()
    plan = _SIZED_PLANS.find(tensors, key, size)
    if plan is None:
        tensors, options = BatchTensors(*tensors), BatchNormOptions(*options)
        is_contiguous, channels = input.is_contiguous(), input.shape[1]
        if not is_contiguous and _needs_another_layout(input):
            return _in_torchs_layout(tensors, options, mode)
        hint = channels, is_contiguous
        plan = _PLANS.find(tensors, key, hint) or _PLANS.add(mode, tensors, _Key(*key), hint)
        if plan is None:
            return traced_batch_norm(tensors, options, mode)
        if plan.checks_each_call or size <= channels:
            validation.check_batch_sizes(tensors, variant.per_sample, training and group is None)
            count_if_idle(tensors, options)
        if size and next(plan.sizes_to_plan, None):
            plan = _SIZED_PLANS.add(mode, tensors, _Key(*key), size) or plan

    if defer is not None:
        return defer(plan, tensors, momentum, group)
    if group is not None:
        return _synchronized(plan, tensors, momentum, group)
    if plan.has_backward:
        return _apply(input, weight, bias, residual, (plan, tensors, momentum))
    return plan.normalize(tensors, momentum, None)[0]


def _synchronized(plan: Plan, tensors: Unnamed, momentum: float | None, group: SyncGroup) -> Tensor:
    input, weight, bias, residual, *_ = tensors
    moments = moments_of_all_ranks(plan, tensors, group)
    if plan.has_backward:
        rest = plan, tensors, momentum, moments, SyncCall(group, moments.verdict)
        output, _ = SyncBatchNormFunction.apply(input, weight, bias, residual, rest)
    else:
        output, _ = plan.normalize(tensors, momentum, moments)
    group.check(moments.verdict)
    return output


def moments_of_all_ranks(plan: Plan, fields: Unnamed, group: SyncGroup) -> Gathered:
    tensors = BatchTensors(*fields)
    tag, channels = group.forward_tag(tensors.input), tensors.input.shape[1]
    return awaiting_verdict(gather_once(group, channels, lambda: plan.moments(tensors, tag)))


def _needs_another_layout(input: Tensor) -> bool:
    return input.layout is torch.strided and not dense_layout(input) and not is_jit_tracing(input)


def _in_torchs_layout(tensors: BatchTensors, options: BatchNormOptions, mode: str) -> Tensor:
    """Normalize a batch with unusual strides, into the layout that torch's batch norm would."""
    input = tensors.input
    has_twin = tensors.residual is None and tensors.mask is None and not options.variant.per_sample
    if not (has_twin and _torch_keeps_strides(tensors)):
        dense = input.contiguous(memory_format=suggest_memory_format(input))
        return planned(tensors._replace(input=dense), options, mode)

    # In the order of its memory, any dense batch is [outer, channels, inner].
    strides = torch.empty_like(input, device="meta").stride()
    order = sorted(range(input.dim()), key=lambda dim: (-strides[dim], input.shape[dim] == 1))
    sizes, at = [input.shape[dim] for dim in order], order.index(1)
    folded = input.permute(order).contiguous().view(math.prod(sizes[:at]), sizes[at], -1)
    output = planned(tensors._replace(input=folded), options, mode)
    return output.view(sizes).permute([order.index(dim) for dim in range(input.dim())])


def _torch_keeps_strides(tensors: BatchTensors) -> bool:
    """Return whether torch's output has the input's strides. Its CPU kernels' and cuDNN's don't."""
    input, weight = tensors.input, tensors.weight
    takes_cudnn = (
        input.dim() >= 3
        and weight is not None
        and tensors.bias is not None
        and (input.dtype != torch.float16 or weight.dtype == torch.float32)
        and torch.backends.cudnn.is_acceptable(input)
    )
    return input.is_cuda and not takes_cudnn


def _frozen(run: Any, tensors: FrozenTensors, options: BatchNormOptions, mode: str) -> Tensor:
    input, weight, bias, mean, var = tensors
    if not is_exporting(input) and is_grad_enabled():
        weight, bias = weight.clone(), bias.clone()  # autograd may save these two
    return run(BatchTensors(input, weight, bias, None, None, mean, var, None), options, mode)


_NAME = "ddpnorm::batch_norm"
_OP = Op(_NAME, planned, traced_batch_norm, BatchTensors, arguments=5)
_FROZEN_OP = Op(
    _NAME, partial(_frozen, planned), partial(_frozen, traced_batch_norm), FrozenTensors, 1
)
_dispatch_uncompiled = not_compiled(dispatch)


class Plan:
    """A plan for batches of any size. The first few sizes get their own, which check less."""

    def __init__(
        self, backend: Backend, tensors: BatchTensors, key: _Key, is_sized: bool = False
    ) -> None:
        input, weight, bias, residual, mask, mean, _, batches = tensors
        self.backend, self.mode = backend, key.mode
        self.wanted = Wanted(
            *(t is not None and t.requires_grad for t in (input, weight, bias, residual))
        )
        self.has_backward = key.grad_enabled and any(self.wanted)
        cumulative = key.is_cumulative and mean is not None and batches is not None
        self.options = BatchOptions(
            key.training,
            key.eps,
            cumulative,
            key.variant,
            self.has_backward,
            is_sized,
            key.is_deferred,
        )
        self.moments, self.normalize = backend.batch_norm_forward(tensors, self.options)
        has_other_batches = residual is not None or mask is not None or key.variant.per_sample
        only_counts = mean is None and batches is not None
        self.checks_each_call = has_other_batches or only_counts
        self.sizes_to_plan = itertools.repeat(True, 0 if only_counts else _MOST_SIZES)
        # Only an activation's slope depends on these two. But the bias's gradient needs its type.
        self.saves_residual = key.variant.activation != "identity"
        is_like_weight = bias is None or (weight is not None and weight.dtype == bias.dtype)
        self.saves_bias = self.saves_residual or key.is_deferred or not is_like_weight
        self._writers: dict[Variant, BatchNormOutput] = {}
        self._variants = {key.variant: self}

    def writer(self, input: Tensor, variant: Variant) -> BatchNormOutput:
        """Return what writes the output of a deferred call."""
        return self._writers.get(variant) or _remember(
            self._writers, variant, self.backend.batch_norm_output(input, variant)
        )

    def with_variant(self, variant: Variant) -> Plan:
        """Return the plan for the backward of a deferred call, once its activation is known."""
        if (plan := self._variants.get(variant)) is None:
            plan = copy.copy(self)
            plan.options = self.options._replace(variant=variant)
            _remember(self._variants, variant, plan)
        return plan

    def to_save(self, tensors: Unnamed) -> tuple[Maybe, ...]:
        """Return the input, weight, bias, residual and mask, with None for those not needed."""
        input, weight, bias, residual, mask, _, _, _ = tensors
        return (
            input,
            weight,
            bias if self.saves_bias else None,
            residual if self.saves_residual else None,
            mask,
        )


def _remember(known: dict[Variant, Any], variant: Variant, value: Any) -> Any:
    if len(known) >= _MOST_VARIANTS:  # a slope may change at every step
        known.clear()
    return known.setdefault(variant, value)


class BatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Any, weight: Any, bias: Any, residual: Any, rest: Any) -> Tensor:
        plan, tensors, momentum = rest
        # The statistics are small and private, so they go around the slow saved-tensor hooks.
        output, ctx.statistics = plan.normalize(tensors, momentum, None)
        ctx.save_for_backward(*plan.to_save(tensors))
        ctx.plan = plan
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, ...]:
        return BatchNormFunction.gradients(ctx.plan, BatchNormFunction.saved(ctx, grad))

    @staticmethod
    def saved(ctx: Any, grad: Tensor) -> GradientTensors:
        input, weight, bias, residual, mask = ctx.saved_tensors
        statistics = ctx.statistics
        if is_grad_enabled() and ctx.plan.options.training:
            statistics = as_function_of(input, mask, statistics)
        return _new(GradientTensors, (grad, input, statistics, weight, bias, residual, mask))

    @staticmethod
    def gradients(plan: Plan, tensors: GradientTensors) -> tuple[Maybe, ...]:
        if not plan.options.is_sized:
            _check_sizes(tensors, plan)
        return *_BACKWARD_PLANS.run_backward(plan, tensors, plan, _own_gradients), None


_apply = bare_apply(BatchNormFunction)


class SyncBatchNormFunction(torch.autograd.Function):
    """A synchronized call. It also outputs the statistics, so a second derivative returns here.

    So each backward makes one collective for it, as for a traced or compiled layer.
    """

    @staticmethod
    def forward(ctx: Any, input: Any, weight: Any, bias: Any, residual: Any, rest: Any) -> Any:
        ctx.plan, tensors, momentum, moments, ctx.call = rest
        output, statistics = ctx.plan.normalize(tensors, momentum, moments)
        ctx.save_for_backward(*ctx.plan.to_save(tensors), statistics)
        ctx.statistics = statistics.detach()
        ctx.set_materialize_grads(False)
        if input.requires_grad:
            backward_order.register(ctx, input)
        return output, statistics

    @staticmethod
    def backward(ctx: Any, grad: Maybe, grad_statistics: Maybe) -> tuple[Maybe, ...]:
        tensors = SyncBatchNormFunction.saved(ctx, grad)
        return SyncBatchNormFunction.gradients(
            ctx.plan, tensors, ctx.call, grad_statistics, grad is None
        )

    @staticmethod
    def saved(ctx: Any, grad: Maybe) -> GradientTensors:
        statistics = ctx.statistics
        input, *others, saved_statistics = ctx.saved_tensors
        if is_grad_enabled():  # take only its graph, since a hook may have rounded its values
            statistics = saved_statistics.to(statistics, copy=True)
            statistics.detach().copy_(ctx.statistics)
        grad_output = torch.zeros_like(input) if grad is None else grad
        return GradientTensors(grad_output, input, statistics, *others)

    @staticmethod
    def gradients(
        plan: Plan,
        tensors: GradientTensors,
        call: SyncCall,
        grad_statistics: Maybe,
        is_unused: bool,
    ) -> tuple[Maybe, ...]:
        _check_sizes(tensors, plan)
        of_all_ranks = partial(_gradients_of_all_ranks, call, grad_statistics)
        use: Any = of_all_ranks if plan.wanted.input else _own_gradients
        grad_input, *grads = _BACKWARD_PLANS.run_backward(plan, tensors, plan, use)
        return grad_input, *([None] * 3 if is_unused else grads), None


def _own_gradients(backward: BatchNormBackward, tensors: GradientTensors) -> Gradients:
    return backward.gradients(tensors, None)


def _gradients_of_all_ranks(
    call: SyncCall, grad_statistics: Maybe, backward: BatchNormBackward, tensors: GradientTensors
) -> Gradients:
    record, grad_weight, grad_bias = backward.sums(tensors, call.tag())
    if grad_statistics is not None:
        grad_mean, grad_invstd, _ = formulas.unpack(grad_statistics)
        further = sums_from(grad_mean, grad_invstd, formulas.unpack(tensors.statistics)[1])
        record = record + F.pad(torch.cat(further), (0, 1 + TAG_SIZE))
    sums = awaiting_verdict(call.gather(record))
    grad_input, _, _, grad_residual = backward.gradients(tensors, sums)
    call.group.check(sums.verdict)
    return grad_input, grad_weight, grad_bias, grad_residual


def _check(tensors: BatchTensors, key: _Key) -> None:
    validation.check_batch_norm(
        tensors, key.variant.per_sample, key.training, key.is_alone, key.eps, key.grad_enabled
    )


def _check_backward(tensors: GradientTensors, plan: Plan) -> None:
    validation.check_batch_norm_backward(tensors, plan.options.variant.per_sample)


def _check_sizes(tensors: GradientTensors, plan: Plan) -> None:
    """Check the sizes that the backward of a plan for any size leaves open."""
    if plan.options.is_sized or is_grad_enabled():
        return
    if plan.checks_each_call or tensors.grad_output.shape != tensors.input.shape:
        _check_backward(tensors, plan)


def _make_plan(backend: Backend, tensors: BatchTensors, key: _Key) -> Plan | None:
    has_channels = tensors.input.shape[1] > 0  # the kernels need one
    return Plan(backend, tensors, key) if has_channels else None


def _batched(variant: Variant) -> tuple[str, ...]:
    return "input", "residual", "mask", *(("weight", "bias") if variant.per_sample else ())


_PLANS = PlanCache(_check, _make_plan, lambda key: _batched(key.variant))
_SIZED_PLANS = PlanCache(lambda *_: None, partial(Plan, is_sized=True))  # made after the checks
_BACKWARD_PLANS = PlanCache(
    _check_backward,
    lambda backend, tensors, plan: backend.batch_norm_backward(tensors, plan.options, plan.wanted),
    lambda plan: () if plan.options.is_sized else ("grad_output", *_batched(plan.options.variant)),
)
