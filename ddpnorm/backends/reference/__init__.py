"""The backend in plain torch. With grad enabled, all of it is differentiable to any order."""

from .batch_norm import (
    batch_norm_gradient_sums,
    batch_norm_input_gradient,
    batch_norm_normalise,
    batch_norm_statistics,
)
from .spectral_norm import spectral_norm_backward, spectral_norm_forward

__all__ = [
    "batch_norm_gradient_sums",
    "batch_norm_input_gradient",
    "batch_norm_normalise",
    "batch_norm_statistics",
    "spectral_norm_backward",
    "spectral_norm_forward",
]
