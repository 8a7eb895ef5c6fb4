"""Spectral norm as a differentiable function."""

from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import bare_apply
from ..backends import reference
from ..backends.interface import Backend, SpectralOptions
from ..backends.reference.convolution import Convolution
from ..backends.selection import select
from .checks import check_spectral_norm, check_spectral_norm_backward
from .gate import Gate

_FORWARD, _BACKWARD = Gate(check_spectral_norm), Gate(check_spectral_norm_backward)


def spectral_norm(
    weight: Tensor,
    u: Tensor,
    v: Tensor,
    options: SpectralOptions,
    convolution: Convolution | None,
    mode: str,
) -> Tensor:
    """`weight` over its norm. If there are iterations, `u` and `v` get their next values."""
    if convolution is not None:
        mode = "reference"  # torch's convolutions are the kernels
    admitted = _FORWARD.admits(mode, (weight, u, v), (options.dim, convolution))
    if not admitted or convolution is not None:
        return reference.spectral_norm_forward(weight, u, v, options, convolution)[0]
    backend = select(mode, weight)
    if weight.requires_grad and torch.is_grad_enabled():
        return _apply(weight, (u, v), (options, backend, mode))
    return backend.spectral_norm_forward(weight, u, v, options)[0]


class _SpectralNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        vectors: tuple[Tensor, Tensor],
        call: tuple[SpectralOptions, Backend, str],
    ) -> Tensor:
        options, backend, _ = ctx.call = call
        output, saved = backend.spectral_norm_forward(weight, *vectors, options)
        ctx.save_for_backward(weight, saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight, saved = ctx.saved_tensors
        options, backend, mode = ctx.call
        if (
            backend is reference
            or torch.is_grad_enabled()
            or not _BACKWARD.admits(mode, (grad, weight, saved), (options.dim,))
        ):
            backend = reference
        return backend.spectral_norm_backward(grad, weight, saved, options), None, None


_apply = bare_apply(_SpectralNorm)
