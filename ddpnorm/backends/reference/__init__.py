"""The backend in plain torch. With grad enabled, all of it is differentiable to any order.

Beside the backend's interface it offers its formulas, for calls that a tracer must see.
"""

from .batch_norm import prepare_backward as batch_norm_backward
from .batch_norm import prepare_forward as batch_norm_forward
from .formulas import (
    batch_moments,
    masked,
    normalise_for_autograd,
    standardise,
    through_statistics,
    transform_of,
)
from .moments import (
    Moments,
    Running,
    Statistics,
    batch_statistics,
    merge,
    record_dtype,
    running_of,
    running_statistics,
    unpack,
)
from .spectral_norm import prepare_backward as spectral_norm_backward
from .spectral_norm import prepare_forward as spectral_norm_forward
from .spectral_norm import spectral_norm, spectral_norms_backward, spectral_norms_forward
from .stock import stock_batch_norm, stock_training

__all__ = [
    "Moments",
    "Running",
    "Statistics",
    "batch_moments",
    "batch_norm_backward",
    "batch_norm_forward",
    "batch_statistics",
    "masked",
    "merge",
    "normalise_for_autograd",
    "record_dtype",
    "running_of",
    "running_statistics",
    "spectral_norm",
    "spectral_norm_backward",
    "spectral_norm_forward",
    "spectral_norms_backward",
    "spectral_norms_forward",
    "standardise",
    "stock_batch_norm",
    "stock_training",
    "through_statistics",
    "transform_of",
    "unpack",
]
