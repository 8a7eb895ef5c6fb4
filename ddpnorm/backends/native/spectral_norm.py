"""Spectral norm's kernels, prepared for one shape and layout of weight."""

import math

import torch
from torch import Tensor

from ..._compat.tensors import allocator, mark_written
from ..interface import (
    Maybe,
    SpectralNormBackward,
    SpectralNormForward,
    SpectralOptions,
    accumulation_dtype,
)
from .memory import CONTIGUOUS, Prepare, dense_layout, publish


def prepare_forward(
    prepare: Prepare,
    weight: Tensor,
    u: Tensor,
    v: Tensor,
    options: SpectralOptions,
    has_backward: bool,
) -> SpectralNormForward:
    iterations, dim, u_first, eps, target, clip, _ = options
    layout, matrix = _as_matrix(weight, dim)
    dtype = accumulation_dtype(weight.dtype)
    new_weight = allocator(weight.shape, weight.dtype, weight.device, layout)
    new_saved = allocator([len(u) + len(v) + 2], dtype, weight.device)
    kernel = prepare(
        "spectral_norm_forward",
        **matrix,
        iterations=iterations,
        u_first=u_first,
        eps=eps,
        target=target,
        clip=clip,
        weight=weight.dtype,
        u=u.dtype,
        v=v.dtype,
        output=weight.dtype,
        saved=dtype,
    )

    def forward(weight: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Maybe]:
        output, saved = new_weight(), new_saved() if has_backward else None
        kernel(weight, u, v, output, saved)
        if iterations:
            mark_written((u, v))
        return output, saved

    def forward_on_copies(weight: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Maybe]:
        dense_u, dense_v = u.contiguous(), v.contiguous()
        results = forward(weight.contiguous(memory_format=layout), dense_u, dense_v)
        if iterations:
            publish((u, v), (dense_u, dense_v))
        return results

    is_dense = (
        weight.is_contiguous(memory_format=layout) and u.is_contiguous() and v.is_contiguous()
    )
    return forward if is_dense else forward_on_copies


def prepare_backward(
    prepare: Prepare, weight: Tensor, options: SpectralOptions
) -> SpectralNormBackward:
    layout, matrix = _as_matrix(weight, options.dim)
    new_weight = allocator(weight.shape, weight.dtype, weight.device, layout)
    kernel = prepare(
        "spectral_norm_backward",
        **matrix,
        grad_output=weight.dtype,
        weight=weight.dtype,
        saved=accumulation_dtype(weight.dtype),
        grad_weight=weight.dtype,
    )

    def backward(grad: Tensor, weight: Tensor, saved: Tensor) -> Tensor:
        if layout is CONTIGUOUS:  # and then the weight may not be
            grad, weight = grad.contiguous(), weight.contiguous()
        else:
            grad = grad.contiguous(memory_format=layout)
        grad_weight = new_weight()
        kernel(grad, weight, saved, grad_weight)
        return grad_weight

    return backward


def _as_matrix(weight: Tensor, dim: int) -> tuple[torch.memory_format, dict[str, int]]:
    """The layout in which the kernels take `weight`, and the sizes in their struct Matrix."""
    layout = dense_layout(weight) if dim <= 1 else CONTIGUOUS
    rows = weight.shape[dim]
    columns = weight.numel() // rows
    if layout is CONTIGUOUS:
        inner = math.prod(weight.shape[dim + 1 :])
        return layout, {"outer": columns // inner, "rows": rows, "inner": inner}
    if dim == 0:
        return layout, {"rows": rows, "inner": columns, "channels": weight.shape[1]}
    return layout, {"outer": columns, "rows": rows, "inner": 1}
