"""Spectral norm as a differentiable function, of one weight or, for `cached`, of a list."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from .._compat.autograd import bare_apply
from .._compat.checkpoint import may_be_in_checkpoint
from .._compat.modes import (
    active_tracer,
    is_jit_tracing,
    is_profiling,
    is_watched,
    without_function_modes,
)
from .._compat.tensor import version
from ..backends.interface import (
    Backend,
    Maybe,
    SpectralNormBackward,
    SpectralNormsBackward,
    SpectralNormsForward,
    SpectralOptions,
    SpectralTensors,
    saved_size,
)
from ..backends.reference.spectral_norm import normalized
from ..backends.selection import settings
from .checkpoint import TapeEntry, copy_buffers, record_or_replay
from .dispatch import Op, dispatch
from .plan_cache import PlanCache, Tensors, refuse_if_native
from .validation import check_spectral_norm, check_spectral_norm_backward

_NAME = "ddpnorm::spectral_norm"


def spectral_norm(tensors: tuple[Any, ...], options: tuple[Any, ...], key: Tensor | None) -> Tensor:
    """Return a weight over its norm. If there are iterations, `u` and `v` get their next values.

    `key` is the layer's, from new_key(), or None if this is not a layer's call. The others are
    SpectralTensors and SpectralOptions, or bare tuples, which a small layer makes much sooner.
    """
    if is_watched() or may_be_in_checkpoint() or is_profiling():
        named = SpectralOptions(*options)
        return dispatch(_OP, SpectralTensors(*tensors), named, key, named.iterations > 0, 2)
    return _planned(tensors, options, settings.mode)


class _Key(NamedTuple):
    """All that a plan depends on, except for the tensors' metadata."""

    mode: str
    options: Any  # SpectralOptions, or for a list a tuple of them
    grad_enabled: bool


def _mode_for(options: SpectralOptions, mode: str) -> str:
    return mode if options.operator is None else "reference"  # its kernels are torch's convolutions


def _planned(tensors: tuple[Any, ...], options: tuple[Any, ...], mode: str) -> Tensor:
    weight, u, v = tensors
    hint = weight.numel()
    plan = _PLANS.find(tensors, (mode, options, is_grad_enabled()), hint)  # equal to a _Key
    if plan is None:
        tensors, options = SpectralTensors(*tensors), SpectralOptions(*options)
        key = _Key(mode, options, is_grad_enabled())
        plan = _PLANS.add(_mode_for(options, mode), tensors, key, hint)
        if plan is None:
            return _traced(tensors, options, mode)
    if plan.has_backward:
        return _apply(weight, (plan, u, v))
    return plan.forward(weight, u, v)[0]


def _traced(tensors: SpectralTensors, options: SpectralOptions, mode: str) -> Tensor:
    if not is_jit_tracing(tensors.weight):  # which would record the checks
        check_spectral_norm(tensors, options)
    refuse_if_native(_mode_for(options, mode), tensors)
    return normalized(tensors.weight, tensors.u, tensors.v, options)


_OP = Op(_NAME, _planned, _traced, SpectralTensors, arguments=1)


class _Plan:
    def __init__(self, backend: Backend, tensors: SpectralTensors, key: _Key) -> None:
        self.backend, self.options = backend, key.options
        self.mode = _mode_for(key.options, key.mode)
        self.has_backward = key.grad_enabled and tensors.weight.requires_grad
        self.forward = backend.spectral_norm_forward(tensors, key.options, self.has_backward)


class _SpectralNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rest: tuple[_Plan, Tensor, Tensor]) -> Tensor:
        plan, u, v = rest
        # `saved` is small and private, so it goes around the slow saved-tensor hooks.
        output, ctx.saved = plan.forward(weight, u, v)
        ctx.save_for_backward(weight)
        ctx.plan = plan
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        plan, tensors = ctx.plan, (grad, *ctx.saved_tensors, ctx.saved)
        return _BACKWARD_PLANS.run_backward(plan, tensors, plan, _call_with), None


def _call_with(backward: SpectralNormBackward, tensors: Tensors) -> Tensor:
    return backward(*tensors)


def _check_backward(tensors: Tensors, _: _Plan) -> None:
    grad, weight, _saved = tensors
    check_spectral_norm_backward(grad, weight)


def _plan_backward(backend: Backend, tensors: Tensors, plan: _Plan) -> SpectralNormBackward:
    _, weight, _ = tensors
    return backend.spectral_norm_backward(weight, plan.options)


_apply = bare_apply(_SpectralNormFunction)
_PLANS = PlanCache(lambda tensors, key: check_spectral_norm(tensors, key.options), _Plan)
_BACKWARD_PLANS = PlanCache(_check_backward, _plan_backward)


# What a list may hold. csrc/spectral_norm.h has these too.
_MOST_ELEMENTS, _MOST_ITERATIONS = 2**31 - 1, 255
_LIST_NAME = "ddpnorm::spectral_norms"


def spectral_norms(
    layers: Sequence[SpectralTensors], options: Sequence[SpectralOptions], keys: Iterable[Tensor]
) -> Sequence[Tensor]:
    """Return what spectral_norm() does for each layer, from one node for each device and type.

    That node frees nothing in a backward, so each weight may have backwards of its own. A layer
    with an `operator` must be a list of one.
    """
    if is_watched() and active_tracer():
        return list(map(spectral_norm, layers, options, keys))
    event = (
        torch.profiler.record_function(_LIST_NAME) if is_profiling() else contextlib.nullcontext()
    )
    with without_function_modes(), event:
        mode = settings.mode
        if may_be_in_checkpoint() and _have_own_vectors(layers):
            layers, options, mode = _recorded_or_replayed(layers, options, keys)
            keys = itertools.repeat(None)  # type: ignore[arg-type]
        tensors, key = _flat(layers), _Key(mode, tuple(options), is_grad_enabled())
        if plan := _LIST_PLANS.find(tensors, key, len(layers)):
            return plan.run(layers)
        if _have_own_vectors(layers):  # as they do wherever a plan matches
            return _by_kind(layers, options, mode)
    return list(map(spectral_norm, layers, options, keys))


def with_own_node(output: Tensor) -> Tensor:
    """Return an output of spectral_norms() again, on a node that leads to its own weight alone.

    Otherwise each reentrant checkpoint's backward would visit the weights of all the layers.
    """
    state = getattr(output.grad_fn, "ddpnorm_list", None)
    if state is None or len(state.weights) == 1:
        return output
    plan, index = state.plan, output.output_nr
    own, (start, end) = slice(index, index + 1), plan.saved_offsets[index : index + 2]
    state = _ListState(
        plan.of_one(index), state.weights[own], state.versions[own], state.saved[start:end]
    )
    return _apply_list((state, [output.detach()]), *state.weights)[0]


def _flat(layers: Iterable[Sequence[Any]]) -> Tensors:
    return tuple(itertools.chain.from_iterable(layers))


def _have_own_vectors(layers: Sequence[SpectralTensors]) -> bool:
    """Return whether no vector is missing, or shared by layers that would then race for it."""
    vectors = {
        id(vector) for layer in layers for vector in (layer.u, layer.v) if vector is not None
    }
    return len(vectors) == 2 * len(layers)


def _recorded_or_replayed(
    layers: Sequence[SpectralTensors], options: Sequence[SpectralOptions], keys: Iterable[Tensor]
) -> tuple[list[SpectralTensors], list[SpectralOptions], str]:
    layers, options, mode = list(layers), list(options), settings.mode
    for index, key in enumerate(keys):
        (weight, *vectors), own = layers[index], options[index]
        present = TapeEntry(own.iterations > 0, vectors, own, settings.mode)
        if first := record_or_replay(key, present, 2):
            copies: Any = copy_buffers(first.buffers, 2)
            layers[index] = SpectralTensors(weight, *copies)
            options[index], mode = first.options, first.mode
    return layers, options, mode


def _by_kind(
    layers: Sequence[SpectralTensors], options: Sequence[SpectralOptions], mode: str
) -> list[Tensor]:
    """Normalize the layers of each type and device as one list, or singly if that has no plan."""
    kinds = defaultdict(list)
    for index, layer in enumerate(layers):
        kinds[layer.weight.dtype, layer.weight.device].append(index)
    outputs: dict[int, Tensor] = {}
    for chosen in kinds.values():
        alike = [layers[index] for index in chosen]
        key = _Key(mode, tuple(options[index] for index in chosen), is_grad_enabled())
        lookup = _flat(alike), key, len(alike)
        plan = _LIST_PLANS.find(*lookup) or _LIST_PLANS.add(_mode_for(options[0], mode), *lookup)
        no_keys = itertools.repeat(None)
        results = plan.run(alike) if plan else map(spectral_norm, alike, key.options, no_keys)
        outputs.update(zip(chosen, results, strict=True))
    return [outputs[index] for index in range(len(layers))]


@dataclass(eq=False)
class _ListPlan:
    backend: Backend
    mode: str
    options: tuple[SpectralOptions, ...]
    forward: SpectralNormsForward
    has_backward: bool
    frozen: list[int]  # the layers whose weights need no gradient
    saved_offsets: list[int]  # where each layer's part of `saved` starts, and where the last ends
    _of_one: dict[int, _ListPlan] = field(default_factory=dict)

    def run(self, layers: Sequence[SpectralTensors]) -> Sequence[Tensor]:
        with torch.no_grad():
            outputs, saved = self.forward(layers)
        if not self.has_backward:
            return outputs
        weights = [layer.weight for layer in layers]
        state = _ListState(self, weights, list(map(version, weights)), saved)
        return _apply_list((state, outputs), *weights)

    def of_one(self, index: int) -> _ListPlan:
        """Return a plan for the backward of one of the layers."""
        if index not in self._of_one:
            self._of_one[index] = dataclasses.replace(
                self, options=(self.options[index],), frozen=[], _of_one={}
            )
        return self._of_one[index]


class _ListState(NamedTuple):
    plan: _ListPlan
    weights: list[Tensor]
    versions: list[int | None]
    saved: Any


class _SpectralNorms(torch.autograd.Function):
    """A list's node. It saves nothing with autograd, which would free all after one backward."""

    @staticmethod
    def forward(ctx: Any, results: tuple[_ListState, list[Tensor]], *weights: Tensor) -> Any:
        state, outputs = results
        ctx.ddpnorm_list = state
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[index] for index in state.plan.frozen))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Maybe) -> tuple[Maybe, ...]:
        plan, weights, before, saved = ctx.ddpnorm_list
        used = [index for index, grad in enumerate(grads) if grad is not None]
        if any(version(weights[index]) != before[index] for index in used):
            raise RuntimeError(
                "a weight that ddpnorm.cached normalized has been modified by an inplace operation "
                "since, so its gradient can't be computed. Call backward() before the optimizer."
            )
        if not used:
            return (None,) * (1 + len(grads))
        tensors = saved, *grads, *weights
        return None, *_LIST_BACKWARD_PLANS.run_backward(plan, tensors, (plan, used), _call_for_list)


def _layers_in(tensors: Tensors) -> list[SpectralTensors]:
    return [SpectralTensors(*tensors[start : start + 3]) for start in range(0, len(tensors), 3)]


def _check_list(tensors: Tensors, key: _Key) -> None:
    for layer, options in zip(_layers_in(tensors), key.options, strict=True):
        check_spectral_norm(layer, options)


def _plan_list(backend: Backend, tensors: Tensors, key: _Key) -> _ListPlan | None:
    layers, options = _layers_in(tensors), key.options
    weights = [layer.weight for layer in layers]
    is_small = all(weight.numel() <= _MOST_ELEMENTS for weight in weights)
    if not is_small or any(each.iterations > _MOST_ITERATIONS for each in options):
        return None
    frozen = [index for index, weight in enumerate(weights) if not weight.requires_grad]
    has_backward = key.grad_enabled and len(frozen) < len(weights)
    forward = backend.spectral_norms_forward(layers, options, has_backward)
    offsets = [0, *itertools.accumulate(map(saved_size, weights, options))]
    return _ListPlan(
        backend, _mode_for(options[0], key.mode), options, forward, has_backward, frozen, offsets
    )


def _split(tensors: Tensors) -> tuple[Tensors, Tensors, Tensor]:
    """Return the gradients, the weights and `saved`, from the tensors of a list's backward."""
    count = len(tensors) // 2
    return tensors[1 : 1 + count], tensors[1 + count :], tensors[0]


def _call_for_list(backward: SpectralNormsBackward, tensors: Tensors) -> list[Maybe]:
    return backward(*_split(tensors))


def _check_list_backward(tensors: Tensors, _: object) -> None:
    grads, weights, _saved = _split(tensors)
    for grad, weight in zip(grads, weights, strict=True):
        if grad is not None:
            check_spectral_norm_backward(grad, weight)


def _plan_list_backward(backend: Backend, tensors: Tensors, key: Any) -> SpectralNormsBackward:
    (grads, weights, _), (plan, _) = _split(tensors), key
    return backend.spectral_norms_backward(grads, weights, plan.options)


_apply_list = bare_apply(_SpectralNorms)
_LIST_PLANS = PlanCache(_check_list, _plan_list)
_LIST_BACKWARD_PLANS = PlanCache(_check_list_backward, _plan_list_backward)
