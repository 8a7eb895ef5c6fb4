"""Spectral norm in torch's operators."""

import contextlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..._compat.modes import overwrite
from ..._compat.tensor import is_dtensor
from ..interface import (
    Maybe,
    Operator,
    SpectralNormBackward,
    SpectralNormForward,
    SpectralNormsBackward,
    SpectralNormsForward,
    SpectralOptions,
    SpectralTensors,
    accumulation_dtype,
    saved_size,
    vector_sizes,
)
from .sharded import ShardedMatrix, replicated_like, whole


def spectral_norm_forward(
    tensors: SpectralTensors, options: SpectralOptions, has_backward: bool = True
) -> SpectralNormForward:
    return partial(normalized_and_saved, options=options)


def spectral_norm_backward(weight: Tensor, options: SpectralOptions) -> SpectralNormBackward:
    return partial(_backward, options=options)


def spectral_norms_forward(
    layers: Sequence[SpectralTensors], options: Sequence[SpectralOptions], has_backward: bool
) -> SpectralNormsForward:
    def forward(layers: Sequence[SpectralTensors]) -> tuple[list[Tensor], Tensor]:
        results = [normalized_and_saved(*x, each) for x, each in zip(layers, options, strict=True)]
        return [output for output, _ in results], torch.cat([saved for _, saved in results])

    return forward


def spectral_norms_backward(
    grads: Sequence[Maybe], weights: Sequence[Tensor], options: Sequence[SpectralOptions]
) -> SpectralNormsBackward:
    sizes = list(map(saved_size, weights, options))

    def backward(grads: Sequence[Maybe], weights: Sequence[Tensor], saved: Tensor) -> list[Maybe]:
        layers = zip(grads, weights, saved.split(sizes), options, strict=True)
        return [None if g is None else _backward(g, w, own, each) for g, w, own, each in layers]

    return backward


class _Matrix(NamedTuple):
    def apply(self, weight: Tensor, v: Tensor) -> Tensor:
        return torch.mv(weight, v)

    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor:
        return torch.mv(weight.t().conj(), u)


_LinearMap = Operator | _Matrix | ShardedMatrix


def normalized(weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions) -> Tensor:
    """Return the normalized weight alone. This also takes DTensors."""
    return _normalize(weight, u, v, options)[0]


def normalized_and_saved(
    weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions
) -> tuple[Tensor, Tensor]:
    output, left, right, divisor, coupling = _normalize(weight, u, v, options)
    return output, torch.cat([left, right, 1 / divisor[None], coupling[None]])


def _normalize(
    weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    wide = weight.to(accumulation_dtype(weight.dtype))
    operator, operand = _as_linear_map(wide, options)
    left = whole(u.detach()).to(wide.dtype, copy=True)
    right = whole(v.detach()).to(wide.dtype, copy=True)

    with _without_autocast(weight):
        if options.iterations:
            left, right, health = _iterate(operator, operand.detach(), left, right, options)
            overwrite(u, replicated_like(u, left))
            overwrite(v, replicated_like(v, right))
        if isinstance(operator, ShardedMatrix):
            sigma = operator.sigma(operand, left, right)
        else:
            product = operator.apply(operand, right)
            sigma = torch.dot(left.conj() if left.is_complex() else left, product)
    if options.iterations:
        sigma = sigma * replicated_like(sigma, health)

    unscaled = sigma.real <= options.target if options.clip else sigma == 0
    constant = unscaled | (sigma.abs() < options.eps)
    floored = torch.where(constant, options.eps or 1.0, sigma)
    divisor = torch.where(unscaled, 1.0, floored / options.target)
    coupling = torch.where(constant, 0.0, 1 / floored)
    # A quotient's derivative needs only the quotient, so a compiler needn't save the weight too.
    return (wide / divisor).to(weight.dtype), left, right, divisor, coupling


def _as_linear_map(weight: Tensor, options: SpectralOptions) -> tuple[_LinearMap, Tensor]:
    """Return how to multiply by the weight, and the form of the weight which that takes."""
    if is_dtensor(weight):
        if options.operator is not None:
            raise NotImplementedError("input_size is not supported for a weight that is a DTensor")
        return ShardedMatrix(options.dim), weight
    if options.operator is not None:
        return options.operator, weight
    return _Matrix(), weight.movedim(options.dim, 0).reshape(weight.shape[options.dim], -1)


def _backward(grad: Tensor, weight: Tensor, saved: Tensor, options: SpectralOptions) -> Tensor:
    dim, wide = options.dim, weight.to(saved.dtype)
    rows, _ = vector_sizes(weight, dim, options.operator)
    u, v, scale, coupling = saved[:rows], saved[rows:-2], saved[-2], saved[-1]
    if options.operator is None:
        direction = torch.outer(u, v).view(weight.movedim(dim, 0).shape).movedim(0, dim)
    else:
        direction = options.operator.weight_gradient(wide.detach(), u, v)
    if torch.is_grad_enabled():
        # `saved` holds values. A further derivative needs them as functions of the weight.
        sigma = (wide * direction).sum()
        growth = 1 + coupling * (sigma - sigma.detach())
        scale, coupling = scale / growth, coupling / growth
    grad = grad.to(saved.dtype)
    along = coupling * (grad * wide).sum()
    return (torch.addcmul(grad, direction, -along) * scale).to(weight.dtype)


def _iterate(
    operator: _LinearMap, weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the next `u` and `v`, and 1. After a product of 0 or NaN, the old ones and that."""
    left, right = u, v
    for _ in range(options.iterations):
        if options.u_first:
            left, _ = _unit(operator.apply(weight, right))
        right, health = _unit(operator.adjoint(weight, left))
        if not options.u_first:
            left, health = _unit(operator.apply(weight, right))
    healthy = health > 0
    return torch.where(healthy, left, u), torch.where(healthy, right, v), health.clamp(max=1)


def _unit(vector: Tensor) -> tuple[Tensor, Tensor]:
    """Return `vector` at length 1, and a number that is at least 1, or 0 or NaN like its norm.

    Zero gives a fixed vector, from which the iteration can start again.
    """
    peak = vector.abs().amax()
    scaled = vector / torch.where(peak == 0, 1.0, peak)  # so that squaring is safe
    length = torch.linalg.vector_norm(scaled)
    size = vector.shape[0]
    steps = torch.arange(1, size + 1, dtype=peak.dtype, device=peak.device)
    restart = (steps / size * 2 / (size + 1)).sqrt()
    return torch.where(peak == 0, restart, scaled / length.clamp(min=1)), length


def _without_autocast(weight: Tensor) -> AbstractContextManager[object]:
    device = weight.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()
