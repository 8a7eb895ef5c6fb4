"""What a backend does. csrc/spectral_norm.h and csrc/batch_norm.h define each result exactly."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

ACTIVATIONS = ("identity", "relu", "leaky_relu", "silu")


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


class SpectralOptions(NamedTuple):
    dim: int
    iterations: int
    u_first: bool
    eps: float
    target: float = 1.0
    clip: bool = False


class Transform(NamedTuple):
    """What batch norm does after standardising: `activation(xhat * weight + bias + residual)`."""

    weight: Tensor | None = None  # [channels], or [samples, channels] if per_sample
    bias: Tensor | None = None
    residual: Tensor | None = None
    mask: Tensor | None = None  # like the input, with one channel
    activation: str = "identity"
    negative_slope: float = 0.0
    per_sample: bool = False


class Running(NamedTuple):
    mean: Tensor
    var: Tensor
    batches: Tensor | None
    momentum: float | None


class Gradients(NamedTuple):
    input: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None


class Wanted(NamedTuple):
    input: bool
    weight: bool
    bias: bool
    residual: bool


class Backend(Protocol):
    """Results are fresh tensors. The only arguments ever written are `u`, `v` and `running`."""

    def spectral_norm_forward(
        self, weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions
    ) -> tuple[Tensor, Tensor]:
        """The normalised weight, and `saved`."""

    def spectral_norm_backward(
        self, grad: Tensor, weight: Tensor, saved: Tensor, options: SpectralOptions
    ) -> Tensor:
        """The gradient of the weight."""

    def batch_norm_statistics(self, input: Tensor, mask: Tensor | None) -> Tensor:
        """This rank's `moments`."""

    def batch_norm_normalise(
        self,
        input: Tensor,
        transform: Transform,
        running: Running | None,
        training: bool,
        eps: float,
        moments: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The output and `statistics`. `moments` has a row per rank; None means this batch's."""

    def batch_norm_gradient_sums(
        self, grad: Tensor, input: Tensor, transform: Transform, statistics: Tensor, wanted: Wanted
    ) -> tuple[Tensor, Gradients]:
        """This rank's `sums`, and the gradients of the weight and bias."""

    def batch_norm_input_gradient(
        self,
        grad: Tensor,
        input: Tensor,
        transform: Transform,
        statistics: Tensor,
        wanted: Wanted,
        training: bool,
        sums: Tensor | None,
    ) -> Gradients:
        """The gradients of the input and residual. With no `sums`, those of the other two also."""
