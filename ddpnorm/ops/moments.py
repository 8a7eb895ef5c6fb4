"""The moments of batches, for pooling them outside a layer's call."""

import torch
from torch import Tensor

from .._compat.tracers import without_function_modes
from ..backends import reference
from ..backends.interface import Backend, BatchOptions
from ..backends.selection import select
from ..distributed.records import TAG_SIZE, Tag
from . import layout
from .checks import check_batch_norm
from .plans import go_without, obstacle


def moments(input: Tensor, mask: Tensor | None, mode: str) -> Tensor:
    """The record of a batch's mean, sum of squared deviations and count. Call it under no_grad."""
    if not input.is_contiguous() and layout.is_unusual(input):
        input = input.contiguous()
    tensors = (input, None, None, None, mask, None, None, None)
    check_batch_norm(tensors, False, training=False, alone=True, eps=0.0, grad_enabled=False)
    go_without(mode, tensors)
    if obstacle(tensors) or input.shape[1] == 0:
        return torch.cat(reference.batch_moments(input, mask))
    with without_function_modes():
        backend: Backend = select(mode, input)
        forward = backend.batch_norm_forward(tensors, BatchOptions(True, 0.0))
        return forward.moments(tensors, Tag())[:-TAG_SIZE]


def no_moments(like: Tensor) -> Tensor:
    """The record of an empty batch with a channel for each element of `like`."""
    return like.new_zeros(2 * len(like) + 1, dtype=reference.record_dtype(like))


def joined(records: Tensor) -> Tensor:
    """The record of several batches joined, from a row for each."""
    return torch.cat(reference.merge(records))


def mean_and_variance(record: Tensor) -> tuple[Tensor, Tensor]:
    """The variance is unbiased."""
    mean, squares, count = reference.unpack(record)
    return mean, squares / (count - 1)
