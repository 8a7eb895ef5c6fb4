"""A batch norm that does all but write its output, and the autograd nodes for what may follow it.

The statistics are found, shared and published at once, and the call's node is made at once. So the
buffers, the collectives and the graph are those of an ordinary call, whatever happens next.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import bare_apply
from .._compat.modes import is_watched, unobserved, without_function_modes
from ..backends.interface import GradientTensors, Maybe, Unnamed, Variant, accumulation_dtype
from ..backends.reference import formulas
from ..backends.reference.formulas import Statistics, Transform
from ..distributed.sync_batch_norm import SyncCall, SyncGroup
from .batch_norm import BatchNormFunction, Plan, SyncBatchNormFunction, moments_of_all_ranks


class Deferred:
    """What it takes, with the input, to write a call's output. No later write can change these."""

    __slots__ = ("affine", "plan", "statistics")

    def __init__(self, plan: Plan, affine: Tensor, statistics: Any) -> None:
        self.plan, self.affine, self.statistics = plan, affine, statistics

    def write(self, input: Tensor, residual: Maybe, variant: Variant, out: Maybe = None) -> Tensor:
        """Fill `out`, or a new tensor. The same arguments always give the same bits."""
        if is_watched():
            with without_function_modes(), unobserved():
                return self.write_unwatched(input, residual, variant, out)
        return self.write_unwatched(input, residual, variant, out)

    def write_unwatched(self, input: Tensor, added: Maybe, variant: Variant, out: Maybe) -> Tensor:
        out = torch.empty_like(input) if out is None else out
        self.plan.writer(input, variant)(input, added, self.affine, self.statistics, out)
        return out


def start(
    stand_in: Tensor, plan: Plan, tensors: Unnamed, momentum: float | None, group: SyncGroup | None
) -> tuple[Deferred, Maybe]:
    """Put `stand_in` in the graph. Return the call, and the node's unwritten second output."""
    input, weight, bias, _, _, _, _, _ = tensors
    moments = None if group is None else moments_of_all_ranks(plan, tensors, group)
    if plan.has_backward:
        rest: Unnamed = plan, tensors, momentum
        if group is not None and moments is not None:
            rest = *rest, moments, SyncCall(group, moments.verdict)
        calls: list[Deferred] = []
        activated = _apply(input, weight, bias, None, (rest, stand_in, calls))[1]
    else:
        calls, activated = [Deferred(plan, *plan.normalize(tensors, momentum, moments))], None
    if group is not None and moments is not None:
        group.check(moments.verdict)
    return calls[0], activated


def write_at_once(
    plan: Plan, tensors: Unnamed, momentum: float | None, group: SyncGroup | None
) -> tuple[Tensor, Deferred]:
    """Return the output of the plan's own variant, and the call that can write it again."""
    input, weight, bias, _, _, _, _, _ = tensors
    if group is None and plan.has_backward:  # for which one output is enough
        calls: list[Deferred] = []
        return _apply_at_once(input, weight, bias, None, (plan, tensors, momentum, calls)), calls[0]
    call, activated = start(input.new_empty(0), plan, tensors, momentum, group)
    if activated is not None:
        activated.grad_fn.variant = plan.options.variant  # type: ignore[union-attr]
    return call.write(input, None, plan.options.variant, activated), call


class _BatchNormAtOnce(BatchNormFunction):
    @staticmethod
    def forward(ctx: Any, input: Any, weight: Any, bias: Any, residual: Any, rest: Any) -> Tensor:
        plan, _, _, calls = rest
        affine = BatchNormFunction.forward(ctx, input, weight, bias, None, rest[:3])
        calls.append(Deferred(plan, affine, ctx.statistics))
        return calls[0].write_unwatched(input, None, plan.options.variant, None)


class _DeferredBatchNorm(torch.autograd.Function):
    """Has two outputs: the batch norm's, and that after an activation, which is chosen later.

    Nearly always only one of them gets a gradient, and the backward is one kernel.
    """

    @staticmethod
    def forward(ctx: Any, input: Any, weight: Any, bias: Any, residual: Any, rest: Any) -> Any:
        rest, stand_in, calls = rest
        ctx.set_materialize_grads(False)
        ctx.call, statistics, arguments = None, (), (ctx, input, weight, bias, None, rest)
        if len(rest) == 3:
            affine = BatchNormFunction.forward(*arguments)
        else:
            affine, *statistics = SyncBatchNormFunction.forward(*arguments)
        calls.append(Deferred(ctx.plan, affine, ctx.statistics))
        return stand_in, torch.empty_like(input), *statistics

    @staticmethod
    def backward(ctx: Any, grad: Maybe, grad_activated: Maybe, grad_stats: Maybe = None) -> Any:
        plan, first = ctx.plan, grad
        if grad is None and grad_activated is not None:
            plan, first = plan.with_variant(ctx.variant), grad_activated
        if ctx.call is not None:
            tensors = SyncBatchNormFunction.saved(ctx, first)
        elif first is not None:
            tensors = BatchNormFunction.saved(ctx, first)
        else:
            return (None,) * 5
        if grad is not None and grad_activated is not None:
            both = grad + _before_activation(grad_activated, tensors, ctx.variant)
            tensors = tensors._replace(grad_output=both)
        if ctx.call is None:
            return BatchNormFunction.gradients(plan, tensors)
        return SyncBatchNormFunction.gradients(plan, tensors, ctx.call, grad_stats, first is None)


def _before_activation(grad: Tensor, tensors: GradientTensors, variant: Variant) -> Tensor:
    statistics = Statistics(*formulas.unpack(tensors.statistics))
    xhat = formulas.standardize(tensors.input, None, statistics)
    transform = formulas.transform_of(tensors, variant)
    return formulas.through_activation(grad, xhat, transform).to(grad.dtype)


class _Activation(torch.autograd.Function):
    """An activation that wasn't in place, so that its input may yet be used.

    It passes its gradient to the batch norm's second output, for the fused kernel. But once the
    input has been given values, someone may ask for its gradient, which must then go through it.
    """

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, activated: Tensor, variant: Variant) -> Tensor:
        ctx.variant, ctx.input = variant, None
        return activated.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Maybe, Maybe, None]:
        if ctx.input is None:
            return None, grad, None
        values = ctx.input.to(accumulation_dtype(grad.dtype))
        transform = Transform(None, None, None, None, *ctx.variant)
        return formulas.through_activation(grad, values, transform).to(grad.dtype), None, None


class _Sum(torch.autograd.Function):
    """A sum's place in the graph. `result` is another stand-in."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, residual: Tensor, result: list[Tensor]) -> Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad, None


class _Relu(torch.autograd.Function):
    """ReLU's place in the graph, after a sum. Like torch's, it takes its slope from its result."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, result: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*result)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0), None


_apply, _apply_at_once, record_activation, record_sum, record_relu = map(
    bare_apply, (_DeferredBatchNorm, _BatchNormAtOnce, _Activation, _Sum, _Relu)
)
