"""The layouts that kernels take, and how a kernel's write is finished."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

# Native.prepare
Prepare = Callable[..., Callable[..., object]]

CONTIGUOUS = torch.contiguous_format
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def dense_layout(tensor: Tensor) -> torch.memory_format:
    """Channels-last if `tensor` is only that. Anything else is, or is to be made, contiguous."""
    if not tensor.is_contiguous():
        layout = _CHANNELS_LAST.get(tensor.dim())
        if layout is not None and tensor.is_contiguous(memory_format=layout):
            return layout
    return CONTIGUOUS


def is_dense_in(layout: torch.memory_format) -> Callable[[Tensor], bool]:
    if layout is CONTIGUOUS:
        return Tensor.is_contiguous  # a keyword takes longer than the test
    return functools.partial(Tensor.is_contiguous, memory_format=layout)


def dense(tensor: Tensor | None, layout: torch.memory_format = CONTIGUOUS) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.contiguous() if layout is CONTIGUOUS else tensor.contiguous(memory_format=layout)


def publish(buffers: Iterable[Tensor | None], written: Iterable[Tensor | None]) -> None:
    """Finish a kernel's writes, which went to copies of the buffers that it couldn't take."""
    for buffer, value in zip(buffers, written, strict=True):
        if buffer is not None and value is not None and value is not buffer:
            buffer.copy_(value)
