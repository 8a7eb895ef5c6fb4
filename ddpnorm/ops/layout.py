"""Gives a batch with unusual strides the output layout that torch's batch norm would."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._compat.tensors import suggest_memory_format
from ..backends.interface import BatchTensors, Variant

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def is_unusual(input: Tensor) -> bool:
    """Whether a batch that is not contiguous is strided, and not channels-last either."""
    layout = _CHANNELS_LAST.get(input.dim())
    if layout is not None and input.is_contiguous(memory_format=layout):
        return False
    return input.layout is torch.strided


def as_stock(
    tensors: BatchTensors, variant: Variant
) -> tuple[BatchTensors, Callable[[Tensor], Tensor]]:
    """The same call on a contiguous or channels-last input, and what to do with its output."""
    input, weight, bias, residual, mask = tensors[:5]
    has_twin = residual is None and mask is None and not variant.per_sample
    if not (has_twin and keeps_strides(input, weight, bias)):
        dense = input.contiguous(memory_format=suggest_memory_format(input))
        return (dense, *tensors[1:]), lambda output: output

    # In the order of its memory, any dense batch is [outer, channels, inner].
    strides = torch.empty_like(input, device="meta").stride()
    order = sorted(range(input.dim()), key=lambda dim: (-strides[dim], input.shape[dim] == 1))
    sizes, at = [input.shape[dim] for dim in order], order.index(1)
    folded = input.permute(order).contiguous().view(math.prod(sizes[:at]), sizes[at], -1)
    inverse = [order.index(dim) for dim in range(input.dim())]
    return (folded, *tensors[1:]), lambda output: output.view(sizes).permute(inverse)


def keeps_strides(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Torch's own CUDA kernels do. Its CPU kernels and cuDNN pick one of the two usual layouts."""
    takes_cudnn = (
        input.dim() >= 3
        and weight is not None
        and bias is not None
        and (input.dtype != torch.float16 or weight.dtype == torch.float32)
        and torch.backends.cudnn.is_acceptable(input)
    )
    return input.is_cuda and not takes_cudnn
