"""Spectral norm as a differentiable function."""

from typing import Any

import torch
from torch import Tensor

from ..backends import reference
from ..backends.interface import Backend, SpectralOptions
from ..backends.reference.convolution import Convolution
from ..backends.selection import reselect, select
from .checks import check_spectral_norm


def vector_sizes(weight: Tensor, dim: int, convolution: Convolution | None) -> tuple[int, int]:
    """The lengths of `u` and `v`."""
    if convolution is not None:
        return convolution.vector_sizes(weight)
    rows = weight.shape[dim]
    if weight.numel() == 0:
        raise RuntimeError(f"expected a weight with values, but got shape {tuple(weight.shape)}")
    return rows, weight.numel() // rows


def spectral_norm(
    weight: Tensor,
    u: Tensor,
    v: Tensor,
    options: SpectralOptions,
    convolution: Convolution | None,
    mode: str,
) -> Tensor:
    """`weight` over its norm. If there are iterations, `u` and `v` get their next values."""
    if not torch.jit.is_tracing():  # there, sizes are tensors
        check_spectral_norm(weight, u, v, *vector_sizes(weight, options.dim, convolution))
    backend = select(mode, weight, u, v) if convolution is None else None
    if backend is None:
        return reference.spectral_norm_forward(weight, u, v, options, convolution)[0]
    if weight.requires_grad and torch.is_grad_enabled():
        return _SpectralNorm.apply(weight, (u, v, options, backend, mode))
    return backend.spectral_norm_forward(weight, u, v, options)[0]


class _SpectralNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, call: tuple[Tensor, Tensor, SpectralOptions, Backend, str]
    ) -> Tensor:
        u, v, options, backend, _ = call
        output, saved = backend.spectral_norm_forward(weight, u, v, options)
        ctx.save_for_backward(weight, saved)
        ctx.call = call[2:]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        weight, saved = ctx.saved_tensors
        options, backend, mode = ctx.call
        backend = reselect(mode, backend, grad, weight, saved)
        return backend.spectral_norm_backward(grad, weight, saved, options), None
