"""What a backend does. csrc/spectral_norm.h and csrc/batch_norm.h define each result exactly.

A backend prepares once for a kind of call, from an example, and is then given each call's tensors
as one plain tuple. Results are fresh tensors. Only `u`, `v`, the running statistics and a
verdict on the ranks' tags are written.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..distributed.records import Gathered, Tag

ACTIVATIONS = ("identity", "relu", "leaky_relu", "silu")
FLOATS = frozenset((torch.float32, torch.float64, torch.bfloat16, torch.float16))

Maybe = Tensor | None
# input, weight, bias, residual, mask, running mean, running variance, number of batches
BatchTensors = tuple[Tensor, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe, Maybe]
# the output's gradient, input, statistics, weight, bias, residual, mask
GradientTensors = tuple[Tensor, Tensor, Tensor, Maybe, Maybe, Maybe, Maybe]
# For the input, weight, bias and residual. A wanted bias that is not given is like the weight.
Gradients = tuple[Maybe, Maybe, Maybe, Maybe]
Wanted = tuple[bool, bool, bool, bool]


def saved_size(weight: Tensor, dim: int) -> int:
    """What a spectral norm keeps for its backward: `u`, `v` and two numbers."""
    return weight.shape[dim] + weight.numel() // weight.shape[dim] + 2


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


class Operator(Protocol):
    """A linear map that a weight stands for, acting on flat vectors."""

    def vector_sizes(self, weight: Tensor) -> tuple[int, int]: ...

    def apply(self, weight: Tensor, v: Tensor) -> Tensor: ...

    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor: ...


class SpectralOptions(NamedTuple):
    iterations: int
    dim: int
    u_first: bool
    eps: float
    target: float = 1.0
    clip: bool = False
    operator: Operator | None = None  # in place of the weight as a matrix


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


class BatchNormForward(NamedTuple):
    """The input is dense, and in the example's layout."""

    # This rank's `moments`.
    moments: Callable[[BatchTensors, Tag], Tensor]
    # From the momentum too, and unless alone all ranks' `moments`: the output, and `statistics` if
    # a backward follows.
    normalise: Callable[[BatchTensors, float | None, Gathered | None], tuple[Tensor, Maybe]]


class BatchNormBackward(NamedTuple):
    # This rank's `sums`, and the gradients of the weight and bias.
    sums: Callable[[GradientTensors, Tag], tuple[Tensor, Maybe, Maybe]]
    # Given all ranks' `sums`, the gradients of the input and residual. Otherwise, all.
    gradients: Callable[[GradientTensors, Gathered | None], Gradients]


# From the weight, u and v: the normalised weight, and `saved` if a backward follows.
SpectralNormForward = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Maybe]]
# From the output's gradient, the weight and `saved`: the weight's gradient.
SpectralNormBackward = Callable[[Tensor, Tensor, Tensor], Tensor]

# Those two for several layers of one device and type. The forward takes a flat sequence, with each
# layer's three tensors in turn, and joins what they save into one tensor. The backward passes over
# a layer whose gradient is None. Its last argument promises that none is, and that every gradient
# and weight is contiguous.
SpectralNormsForward = Callable[[Sequence[Tensor]], tuple[list[Tensor], Maybe]]
SpectralNormsBackward = Callable[[Sequence[Maybe], Sequence[Tensor], Tensor, bool], list[Maybe]]


class Backend(Protocol):
    def batch_norm_forward(
        self, tensors: BatchTensors, options: BatchOptions
    ) -> BatchNormForward: ...

    def batch_norm_backward(
        self, tensors: GradientTensors, options: BatchOptions, wanted: Wanted
    ) -> BatchNormBackward: ...

    def spectral_norm_forward(
        self,
        weight: Tensor,
        u: Tensor,
        v: Tensor,
        options: SpectralOptions,
        has_backward: bool = True,
    ) -> SpectralNormForward: ...

    def spectral_norm_backward(
        self, weight: Tensor, options: SpectralOptions
    ) -> SpectralNormBackward: ...

    def spectral_norms_forward(
        self, tensors: Sequence[Tensor], options: Sequence[SpectralOptions], has_backward: bool
    ) -> SpectralNormsForward: ...

    def spectral_norms_backward(
        self, weights: Sequence[Tensor], options: Sequence[SpectralOptions]
    ) -> SpectralNormsBackward: ...
