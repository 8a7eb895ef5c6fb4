"""The backend in torch's operators. With grad enabled, it is differentiable to any order."""

from .batch_norm import batch_norm_backward, batch_norm_forward, batch_norm_output
from .spectral_norm import (
    spectral_norm_backward,
    spectral_norm_forward,
    spectral_norms_backward,
    spectral_norms_forward,
)

__all__ = [
    "batch_norm_backward",
    "batch_norm_forward",
    "batch_norm_output",
    "spectral_norm_backward",
    "spectral_norm_forward",
    "spectral_norms_backward",
    "spectral_norms_forward",
]
