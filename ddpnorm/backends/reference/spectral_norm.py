"""Spectral norm in plain torch."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.tracers import overwrite
from ..interface import (
    Operator,
    SpectralNormBackward,
    SpectralNormForward,
    SpectralNormsBackward,
    SpectralNormsForward,
    SpectralOptions,
    accumulation_dtype,
    saved_size,
)


def prepare_forward(
    weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions, has_backward: bool = True
) -> SpectralNormForward:
    return functools.partial(spectral_norm, options=options)


def prepare_backward(weight: Tensor, options: SpectralOptions) -> SpectralNormBackward:
    return functools.partial(_backward, options=options)


def spectral_norms_forward(
    tensors: Sequence[Tensor], options: Sequence[SpectralOptions], has_backward: bool
) -> SpectralNormsForward:
    def forward(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        results = list(map(spectral_norm, tensors[::3], tensors[1::3], tensors[2::3], options))
        return [output for output, _ in results], torch.cat([saved for _, saved in results])

    return forward


def spectral_norms_backward(
    weights: Sequence[Tensor], options: Sequence[SpectralOptions]
) -> SpectralNormsBackward:
    sizes = [saved_size(weight, each.dim) for weight, each in zip(weights, options, strict=True)]

    def backward(
        grads: Sequence[Any], weights: Sequence[Tensor], saved: Tensor, are_contiguous: bool
    ) -> list[Any]:
        layers = zip(grads, weights, saved.split(sizes), options, strict=True)
        return [None if layer[0] is None else _backward(*layer) for layer in layers]

    return backward


class _Matrix(NamedTuple):
    def vector_sizes(self, weight: Tensor) -> tuple[int, int]:
        return weight.shape[0], weight.shape[1]

    def apply(self, weight: Tensor, v: Tensor) -> Tensor:
        return torch.mv(weight, v)

    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor:
        return torch.mv(weight.t().conj(), u)


def spectral_norm(
    weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions
) -> tuple[Tensor, Tensor]:
    wide = weight.to(accumulation_dtype(weight.dtype))
    operand = wide if options.operator is not None else _as_matrix(wide, options.dim)
    operator: Operator = _Matrix() if options.operator is None else options.operator
    left, right = u.detach().to(wide.dtype, copy=True), v.detach().to(wide.dtype, copy=True)

    with _without_autocast(weight):
        if options.iterations:
            left, right, health = _iterate(operator, operand.detach(), left, right, options)
            overwrite(u, left)
            overwrite(v, right)
        sigma = torch.dot(
            left.conj() if left.is_complex() else left, operator.apply(operand, right)
        )
    if options.iterations:
        sigma = sigma * health

    unscaled = sigma.real <= options.target if options.clip else sigma == 0
    constant = unscaled | (sigma.abs() < options.eps)
    floored = torch.where(constant, options.eps or 1.0, sigma)
    divisor = torch.where(unscaled, 1.0, floored / options.target)
    coupling = torch.where(constant, 0.0, 1 / floored)
    saved = torch.cat([left, right, 1 / divisor[None], coupling[None]])
    # A quotient's derivative needs only the quotient, so a compiler needn't save the weight too.
    return (wide / divisor).to(weight.dtype), saved


def _backward(grad: Tensor, weight: Tensor, saved: Tensor, options: SpectralOptions) -> Tensor:
    rows = weight.shape[options.dim]
    u, v, scale, coupling = saved[:rows], saved[rows:-2], saved[-2], saved[-1]
    direction = torch.outer(u, v).view(weight.movedim(options.dim, 0).shape).movedim(0, options.dim)
    wide = weight.to(saved.dtype)
    if torch.is_grad_enabled():
        # `saved` holds values. A further derivative needs them as functions of the weight.
        sigma = (wide * direction).sum()
        growth = 1 + coupling * (sigma - sigma.detach())
        scale, coupling = scale / growth, coupling / growth
    grad = grad.to(saved.dtype)
    along = coupling * (grad * wide).sum()
    return (torch.addcmul(grad, direction, -along) * scale).to(weight.dtype)


def _iterate(
    operator: Operator, weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """The next `u` and `v`, and 1; or the present ones, and 0 or NaN, if a product was."""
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
    """`vector` at length 1, and a number that is at least 1, or else 0 or NaN like its norm.

    Zero gives a fixed vector, from which the iteration can start again.
    """
    peak = vector.abs().amax()
    scaled = vector / torch.where(peak == 0, 1.0, peak)  # so that squaring is safe
    length = torch.linalg.vector_norm(scaled)
    size = vector.shape[0]
    steps = torch.arange(1, size + 1, dtype=peak.dtype, device=peak.device)
    restart = (steps / size * 2 / (size + 1)).sqrt()
    return torch.where(peak == 0, restart, scaled / length.clamp(min=1)), length


def _as_matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).reshape(weight.shape[dim], -1)


def _without_autocast(weight: Tensor) -> contextlib.AbstractContextManager[object]:
    device = weight.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return contextlib.nullcontext()
