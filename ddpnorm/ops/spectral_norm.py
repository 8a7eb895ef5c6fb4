"""Spectral norm as a differentiable function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from .._compat.checkpoints import may_be_in_checkpoint
from .._compat.tensors import bare_apply
from .._compat.tracers import is_jit_tracing, is_watched, without_function_modes
from ..backends import reference
from ..backends.interface import Backend, SpectralNormBackward, SpectralOptions
from ..backends.selection import settings
from . import state
from .checks import check_spectral_norm, check_spectral_norm_backward
from .plans import Plans, Tensors, go_without, obstacle


class Given(NamedTuple):
    """On a checkpoint's tape, in place of the options of a call that used a cached weight."""

    iterations: int
    weight: Tensor


def spectral_norm(
    tensors: tuple[Tensor, Tensor, Tensor], options: Any, key: Tensor | None
) -> Tensor:
    """A weight over its norm. If there are iterations, its `u` and `v` get their next values.

    Args:
        tensors: The weight, `u` and `v`.
        options: A tuple with the fields of SpectralOptions.
        key: The layer's identity in checkpoints, or None if this is not a layer's call.
    """
    if (watched := is_watched()) or may_be_in_checkpoint():
        return state.call(_OP, tensors, options, key, 2, watched)
    return _planned(tensors, options, settings.mode)


def _planned(tensors: Tensors, options: Any, mode: str) -> Tensor:
    weight, u, v = tensors
    plan = None
    if options[-1] is None:  # otherwise torch's convolutions are the kernels
        plan = _PLANS.find(mode, tensors, (mode, options, is_grad_enabled()), weight.numel())
    if plan is None:
        return _traced(tensors, options, mode)
    if plan.has_backward:
        return _apply(weight, (plan, u, v))
    return plan.forward(weight, u, v)[0]


def _traced(tensors: Tensors, options: Any, mode: str) -> Tensor:
    if type(options) is Given:
        return options.weight
    (weight, u, v), options = tensors, SpectralOptions(*options)
    if not is_jit_tracing(weight):  # which would record the checks
        check_spectral_norm(weight, u, v, options.dim, options.operator)
    if options.operator is None:
        go_without(mode, tensors)
    return reference.spectral_norm(weight, u, v, options)[0]


_OP = state.Op(_planned, _traced, first_buffer=1)


class _Plan:
    def __init__(self, backend: Backend, tensors: Tensors, key: Any) -> None:
        weight, u, v = tensors
        self.backend, self.mode, self.options = backend, key[0], SpectralOptions(*key[1])
        self.has_backward = key[2] and weight.requires_grad
        self.forward = backend.spectral_norm_forward(weight, u, v, self.options, self.has_backward)


class _SpectralNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rest: tuple[_Plan, Tensor, Tensor]) -> Tensor:
        plan, u, v = rest
        # `saved` is small and private, so it goes round the saved-tensor hooks, which are slow.
        output, ctx.saved = plan.forward(weight, u, v)
        ctx.save_for_backward(weight)
        ctx.plan = plan
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        plan, tensors = ctx.plan, (grad, ctx.saved_tensors[0], ctx.saved)
        if is_grad_enabled() or is_watched():
            return _unplanned_backward(plan, tensors), None
        backward = _BACKWARD_PLANS.find(plan.mode, tensors, plan, plan)
        return backward(*tensors) if backward else _unplanned_backward(plan, tensors), None


_apply = bare_apply(_SpectralNorm)


def _unplanned_backward(plan: _Plan, tensors: Tensors) -> Tensor:
    grad, weight, saved = tensors
    tensors = (grad.to_dense() if grad.is_sparse else grad, weight, saved)
    if not is_grad_enabled():  # with it, only the reference is differentiable
        _check_backward(tensors, plan)
        go_without(plan.mode, tensors)
        if not obstacle(tensors):
            with without_function_modes():
                if backward := _BACKWARD_PLANS.find(plan.mode, tensors, plan, plan):
                    return backward(*tensors)
    return reference.spectral_norm_backward(weight, plan.options)(*tensors)


def _check(tensors: Tensors, key: Any) -> None:
    weight, u, v = tensors
    check_spectral_norm(weight, u, v, SpectralOptions(*key[1]).dim)


def _check_backward(tensors: Tensors, plan: _Plan) -> None:
    check_spectral_norm_backward(*tensors[:2])


def _plan_backward(_: Backend, tensors: Tensors, plan: _Plan) -> SpectralNormBackward:
    return plan.backend.spectral_norm_backward(tensors[1], plan.options)


_PLANS = Plans(_check, _Plan)
_BACKWARD_PLANS = Plans(_check_backward, _plan_backward)
