"""Several spectral norms as one differentiable function."""

import functools
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._compat.checkpoints import may_be_in_checkpoint
from .._compat.tensors import bare_apply, versions
from .._compat.tracers import active_tracer, is_watched, without_function_modes
from ..backends import reference
from ..backends.interface import Backend, SpectralOptions
from ..backends.selection import settings
from . import replay
from .checks import check_spectral_norm, check_spectral_norm_backward
from .plans import Plans, Tensors, go_without, obstacle
from .spectral_norm import spectral_norm

# What a list may hold. csrc/spectral_norm.h has these too.
_MOST_ELEMENTS, _MOST_ITERATIONS = 2**31 - 1, 255
_kind_of = attrgetter("dtype", "device")


def spectral_norms(
    tensors: list[Any], options: list[Any], keys: Iterable[Tensor]
) -> Sequence[Tensor]:
    """What spectral_norm() gives for each layer, from one node for each device and type.

    Args:
        tensors: Each layer's weight, `u` and `v` in turn.
        options: Each layer's, with no `operator`.
        keys: Each layer's identity in checkpoints.
    """
    if not (is_watched() and active_tracer()):
        with without_function_modes():
            mode, in_checkpoint = settings.mode, may_be_in_checkpoint()
            if not in_checkpoint and (plan := _find(tensors, options, mode, may_make=False)):
                return _run(plan, tensors)
            if _are_distinct(tensors[1::3] + tensors[2::3]):  # as they are wherever a plan matches
                if in_checkpoint:
                    return _in_checkpoint(tensors, options, keys)
                return _by_kind(tensors, options, mode)
    return _one_by_one(tensors, options, keys)


def _are_distinct(vectors: list[Tensor | None]) -> bool:
    """Layers that share a vector would race for it, and one that lacks it gets its own error."""
    return len({id(None), *map(id, vectors)}) > len(vectors)


def _one_by_one(tensors: list[Any], options: list[Any], keys: Iterable[Any]) -> list[Tensor]:
    layers = zip(tensors[::3], tensors[1::3], tensors[2::3], strict=True)
    return list(map(spectral_norm, layers, options, keys))


def _in_checkpoint(
    tensors: list[Any], options: list[Any], keys: Iterable[Tensor]
) -> Sequence[Tensor]:
    tensors, options, mode = list(tensors), list(options), settings.mode
    for index, key in enumerate(keys):
        vectors = slice(3 * index + 1, 3 * index + 3)
        present = replay.State(tensors[vectors], options[index], settings.mode)
        if recalled := replay.read(key, present, 2, watched=False):
            buffers, options[index], mode = recalled
            tensors[vectors] = replay.copy(buffers, 2, watched=False)
    if plan := _find(tensors, options, mode, may_make=False):
        return _run(plan, tensors)
    return _by_kind(tensors, options, mode)


def _by_kind(tensors: Any, options: list[Any], mode: str) -> Sequence[Tensor]:
    kinds = list(map(_kind_of, tensors[::3]))
    outputs: dict[int, Tensor] = {}
    for kind in dict.fromkeys(kinds):
        chosen = [index for index, other in enumerate(kinds) if other == kind]
        theirs = [tensor for index in chosen for tensor in tensors[3 * index : 3 * index + 3]]
        results = _planned(theirs, [options[index] for index in chosen], mode)
        outputs.update(zip(chosen, results, strict=True))
    return [outputs[index] for index in range(len(kinds))]


def _planned(tensors: Any, options: list[Any], mode: str) -> Sequence[Tensor]:
    if plan := _find(tensors, options, mode, may_make=True):
        return _run(plan, tensors)
    return _one_by_one(tensors, options, [None] * len(options))


def _find(tensors: Any, options: list[Any], mode: str, may_make: bool) -> "_Plan | None":
    key = mode, options, is_grad_enabled()
    return _PLANS.find(mode if may_make else None, tensors, key, len(options))


def _run(plan: "_Plan", tensors: Any) -> Sequence[Tensor]:
    if plan.has_backward:
        return _apply((plan, tensors), *tensors[::3])
    return plan.forward(tensors)[0]


class _Plan:
    def __init__(self, backend: Backend, tensors: Tensors, key: Any) -> None:
        weights = tensors[::3]
        self.mode, self.options = key[0], [SpectralOptions(*each) for each in key[1]]
        self.frozen = [index for index, weight in enumerate(weights) if not weight.requires_grad]
        self.has_backward = key[2] and len(self.frozen) < len(weights)
        self.forward = backend.spectral_norms_forward(tensors, self.options, self.has_backward)
        self.backward = backend.spectral_norms_backward(weights, self.options)


class _SpectralNorms(torch.autograd.Function):
    """It saves no tensor with autograd, which would free all of them after one head's backward."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Plan, Tensors], *weights: Tensor) -> tuple[Tensor, ...]:
        plan, tensors = call
        outputs, saved = plan.forward(tensors)
        ctx.call = plan, weights, versions(weights), saved
        ctx.set_materialize_grads(False)
        if plan.frozen:
            ctx.mark_non_differentiable(*(outputs[index] for index in plan.frozen))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        plan, weights, before, saved = ctx.call
        used = [index for index, grad in enumerate(grads) if grad is not None]
        if (now := versions(weights)) != before and any(now[i] != before[i] for i in used):
            raise RuntimeError(
                "a weight that ddpnorm.cached normalised has been modified by an inplace operation "
                "since, so its gradient can't be computed. Call backward() before the optimiser."
            )
        if not used:
            return (None,) * (1 + len(grads))
        backward = None
        if not (is_grad_enabled() or is_watched()):
            backward = _BACKWARD_PLANS.find(
                plan.mode, _of(used, grads, weights), (plan, used), plan
            )
        if backward is None:
            return None, *_unplanned_backward(plan, used, grads, weights, saved)
        return None, *backward(grads, weights, saved)


_apply: Any = bare_apply(_SpectralNorms)


def _of(used: list[int], grads: Any, weights: Any) -> Tensors:
    """The gradients of the layers that were used, and then their weights."""
    if len(used) == len(grads):
        return (*grads, *weights)
    return (*[grads[index] for index in used], *[weights[index] for index in used])


def _unplanned_backward(
    plan: _Plan, used: list[int], grads: Any, weights: Any, saved: Any
) -> Sequence[Tensor | None]:
    grads = [grad.to_dense() if grad is not None and grad.is_sparse else grad for grad in grads]
    if not is_grad_enabled():  # with it, only the reference is differentiable
        tensors = _of(used, grads, weights)
        _check_backward(tensors, (plan, used))
        go_without(plan.mode, tensors)
        if not obstacle(tensors):
            with without_function_modes():
                return plan.backward(grads, weights, saved, False)
    return reference.spectral_norms_backward(weights, plan.options)(grads, weights, saved, False)


def _check(tensors: Tensors, key: Any) -> None:
    for index, options in enumerate(key[1]):
        weight, u, v = tensors[3 * index : 3 * index + 3]
        check_spectral_norm(weight, u, v, SpectralOptions(*options).dim)


def _plan(backend: Backend, tensors: Tensors, key: Any) -> _Plan | None:
    fits = all(weight.numel() <= _MOST_ELEMENTS for weight in tensors[::3])
    is_brief = all(options[0] <= _MOST_ITERATIONS for options in key[1])
    return _Plan(backend, tensors, key) if fits and is_brief else None


def _check_backward(tensors: Tensors, key: Any) -> None:
    count = len(key[1])
    for grad, weight in zip(tensors[:count], tensors[count:], strict=True):
        check_spectral_norm_backward(grad, weight)


def _plan_backward(_: Backend, tensors: Tensors, key: Any) -> Callable[..., Any]:
    plan, used = key
    are_contiguous = len(used) == len(plan.options) and all(map(Tensor.is_contiguous, tensors))
    return functools.partial(plan.backward, are_contiguous=are_contiguous)


_PLANS = Plans(_check, _plan)
_BACKWARD_PLANS = Plans(_check_backward, _plan_backward)
