"""Spectral norm's kernels, prepared for one shape and layout of weight."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.tensors import allocator, mark_written
from ..interface import (
    Maybe,
    SpectralNormBackward,
    SpectralNormForward,
    SpectralOptions,
    accumulation_dtype,
    saved_size,
)
from .memory import CONTIGUOUS, Prepare, dense_layout, publish


class Layer(NamedTuple):
    """One weight's part in a kernel's call."""

    fields: dict[str, Any]
    layout: torch.memory_format
    new_weight: Callable[[], Tensor]
    saved_size: int

    def is_dense(self, weight: Tensor, u: Tensor, v: Tensor) -> bool:
        are_dense = u.is_contiguous() and v.is_contiguous()
        return are_dense and weight.is_contiguous(memory_format=self.layout)


def forward_layer(weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions) -> Layer:
    iterations, dim, u_first, eps, target, clip, _ = options
    numbers = {"iterations": iterations, "u_first": u_first, "eps": eps, "target": target}
    arrays = {"weight": weight.dtype, "u": u.dtype, "v": v.dtype, "output": weight.dtype}
    return _layer(weight, dim, clip=clip, **numbers, **arrays)


def backward_layer(weight: Tensor, options: SpectralOptions) -> Layer:
    arrays = dict.fromkeys(("grad_output", "weight", "grad_weight"), weight.dtype)
    return _layer(weight, options.dim, **arrays)


def _layer(example: Tensor, dim: int, **fields: Any) -> Layer:
    layout, matrix = _as_matrix(example, dim)
    return Layer(
        {**matrix, **fields, "saved": accumulation_dtype(example.dtype)},
        layout,
        allocator(example.shape, example.dtype, example.device, layout),
        saved_size(example, dim),
    )


def prepare_forward(
    prepare: Prepare,
    weight: Tensor,
    u: Tensor,
    v: Tensor,
    options: SpectralOptions,
    has_backward: bool,
) -> SpectralNormForward:
    layer, iterations = forward_layer(weight, u, v, options), options.iterations
    fields, layout, new_weight, size = layer
    new_saved = allocator([size], fields["saved"], weight.device)
    kernel = prepare("spectral_norm_forward", **fields)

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

    return forward if layer.is_dense(weight, u, v) else forward_on_copies


def prepare_backward(
    prepare: Prepare, weight: Tensor, options: SpectralOptions
) -> SpectralNormBackward:
    fields, layout, new_weight, _ = backward_layer(weight, options)
    kernel = prepare("spectral_norm_backward", **fields)

    def backward(grad: Tensor, weight: Tensor, saved: Tensor) -> Tensor:
        if layout is CONTIGUOUS:  # and then the weight may not be
            grad, weight = grad.contiguous(), weight.contiguous()
        else:
            grad = grad.contiguous(memory_format=layout)
        grad_weight = new_weight()
        kernel(grad, weight, grad_weight, saved)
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
