"""What a backend does. csrc/spectral_norm.h and csrc/batch_norm.h define each result exactly.

A backend prepares once for a kind of call, from an example, and returns a function for all calls of
that kind. Results are fresh tensors. Only `u`, `v`, the running statistics and a verdict on the
ranks' tags are written.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..distributed.records import Gathered, Tag

ACTIVATIONS = ("identity", "relu", "leaky_relu", "silu", "relu6", "hardswish", "gelu")
FLOATS = frozenset((torch.float32, torch.float64, torch.bfloat16, torch.float16))

CONTIGUOUS = torch.contiguous_format

Maybe = Tensor | None
# A named tuple's fields in a bare one. Naming them costs a tiny layer a twentieth of its time, so a
# call whose plan is known does without.
Unnamed = tuple[Any, ...]


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def dense_layout(tensor: Tensor) -> torch.memory_format | None:
    """Return the first of contiguous and channels-last that `tensor` is, or None."""
    if tensor.is_contiguous():
        return CONTIGUOUS
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    return layout if layout is not None and tensor.is_contiguous(memory_format=layout) else None


def dense(tensor: Tensor | None, layout: torch.memory_format = CONTIGUOUS) -> Tensor | None:
    if tensor is None:
        return None
    return tensor.contiguous() if layout is CONTIGUOUS else tensor.contiguous(memory_format=layout)


def copy_back(buffers: Iterable[Tensor | None], written: Iterable[Tensor | None]) -> None:
    """Finish a kernel's writes, which went to copies of the buffers that it couldn't take."""
    for buffer, value in zip(buffers, written, strict=True):
        if buffer is not None and value is not None and value is not buffer:
            buffer.copy_(value)


class BatchTensors(NamedTuple):
    input: Tensor
    weight: Maybe = None
    bias: Maybe = None
    residual: Maybe = None
    mask: Maybe = None  # like the input, with one channel
    running_mean: Maybe = None
    running_var: Maybe = None
    num_batches_tracked: Maybe = None


class GradientTensors(NamedTuple):
    grad_output: Tensor
    input: Tensor
    statistics: Tensor
    weight: Maybe = None
    bias: Maybe = None  # if its gradient is wanted and it is None, it is like the weight
    residual: Maybe = None
    mask: Maybe = None


class Wanted(NamedTuple):
    """The tensors whose gradients are wanted."""

    input: bool
    weight: bool
    bias: bool
    residual: bool


Gradients = tuple[Maybe, Maybe, Maybe, Maybe]  # in the order of Wanted


class Variant(NamedTuple):
    """Batch norm gives `activation(xhat * weight + bias + residual)`, and 0 where masked out."""

    activation: str = "identity"
    negative_slope: float = 0.0
    per_sample: bool = False  # weight and bias are [samples, channels]


PLAIN = Variant()


class BatchOptions(NamedTuple):
    training: bool
    eps: float
    cumulative: bool = False  # the momentum will be None
    variant: Variant = PLAIN
    has_backward: bool = True
    is_sized: bool = False  # every call will have the example's sizes and strides
    is_deferred: bool = False  # a BatchNormOutput will write the output


class BatchNormForward(NamedTuple):
    """The forward's two primitives, for an input that is dense and in the example's layout."""

    # This rank's `moments`.
    moments: Callable[[BatchTensors, Tag], Tensor]
    # From the momentum too, and unless alone all ranks' `moments`: the output, and `statistics` if
    # a backward follows. A deferred call gives `affine` and `statistics`.
    normalize: Callable[[Unnamed, float | None, Gathered | None], tuple[Tensor, Maybe]]


# From a deferred call's input, a residual like it or None, `affine` and `statistics`: fills the
# last argument, which is like the input.
BatchNormOutput = Callable[[Tensor, Maybe, Tensor, Tensor, Tensor], None]


class BatchNormBackward(NamedTuple):
    # This rank's `sums`, and the gradients of the weight and bias.
    sums: Callable[[GradientTensors, Tag], tuple[Tensor, Maybe, Maybe]]
    # Given all ranks' `sums`, the gradients of the input and residual. Otherwise, all.
    gradients: Callable[[GradientTensors, Gathered | None], Gradients]


class Operator(Protocol):
    """A linear map that a weight stands for, acting on flat vectors."""

    def vector_sizes(self, weight: Tensor) -> tuple[int, int]: ...

    def apply(self, weight: Tensor, v: Tensor) -> Tensor: ...

    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor: ...

    def weight_gradient(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Return the gradient of `u @ apply(weight, v)`."""


class SpectralTensors(NamedTuple):
    weight: Tensor
    u: Tensor
    v: Tensor


class SpectralOptions(NamedTuple):
    iterations: int
    dim: int
    u_first: bool
    eps: float
    target: float = 1.0
    clip: bool = False
    operator: Operator | None = None  # in place of the weight as a matrix


def vector_sizes(weight: Tensor, dim: int, operator: Operator | None = None) -> tuple[int, int]:
    """Return the lengths of a spectral norm's `u` and `v`."""
    if weight.numel() == 0:
        raise RuntimeError(f"expected a weight with values, but got shape {tuple(weight.shape)}")
    if operator is not None:
        return operator.vector_sizes(weight)
    return weight.shape[dim], weight.numel() // weight.shape[dim]


def saved_size(weight: Tensor, options: SpectralOptions) -> int:
    """Return the length of `saved`, which a backward is given: `u`, `v` and two numbers."""
    return sum(vector_sizes(weight, options.dim, options.operator)) + 2


# From the weight, u and v: the normalized weight, and `saved` if a backward follows.
SpectralNormForward = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Maybe]]
# From the output's gradient, the weight and `saved`: the weight's gradient.
SpectralNormBackward = Callable[[Tensor, Tensor, Tensor], Tensor]
# The same two for a list of layers of one device and type, which share one `saved`. The backward
# passes over a layer whose gradient is None.
SpectralNormsForward = Callable[[Sequence[SpectralTensors]], tuple[list[Tensor], Maybe]]
SpectralNormsBackward = Callable[[Sequence[Maybe], Sequence[Tensor], Tensor], list[Maybe]]


class Backend(Protocol):
    def batch_norm_forward(
        self, tensors: BatchTensors, options: BatchOptions
    ) -> BatchNormForward: ...

    def batch_norm_output(self, input: Tensor, variant: Variant) -> BatchNormOutput: ...

    def batch_norm_backward(
        self, tensors: GradientTensors, options: BatchOptions, wanted: Wanted
    ) -> BatchNormBackward: ...

    def spectral_norm_forward(
        self, tensors: SpectralTensors, options: SpectralOptions, has_backward: bool = True
    ) -> SpectralNormForward: ...

    def spectral_norm_backward(
        self, weight: Tensor, options: SpectralOptions
    ) -> SpectralNormBackward: ...

    def spectral_norms_forward(
        self,
        layers: Sequence[SpectralTensors],
        options: Sequence[SpectralOptions],
        has_backward: bool,
    ) -> SpectralNormsForward: ...

    def spectral_norms_backward(
        self, grads: Sequence[Maybe], weights: Sequence[Tensor], options: Sequence[SpectralOptions]
    ) -> SpectralNormsBackward: ...
