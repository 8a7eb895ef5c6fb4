"""What the two spectral norms share: their options, their vectors and one call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backends.reference.convolution import Convolution
from ..ops.checks import vector_sizes
from ..ops.replay import new_key
from ..ops.spectral_norm import spectral_norm
from .cached_weight import CachedWeight

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class PowerIteration:
    u_first: bool
    dim: int
    n_power_iterations: int
    eps: float
    _cached: CachedWeight | None = None

    def _set_iteration(self, n_power_iterations: int, dim: int, eps: float) -> None:
        if n_power_iterations <= 0:
            raise ValueError(
                f"expected n_power_iterations to be positive, got {n_power_iterations}"
            )
        self.n_power_iterations = n_power_iterations
        self.dim = dim
        self.eps = eps

    def _set_up(
        self, target: float = 1.0, clip: bool = False, convolution: Convolution | None = None
    ) -> None:
        """Add all that a stock spectral norm lacks."""
        if not (isinstance(target, int | float) and 0 < target < math.inf):
            raise ValueError(f"expected target to be a positive number, but got {target!r}")
        if not isinstance(clip, bool):
            raise TypeError(f"expected clip to be True or False, but got {clip!r}")
        self.target = target
        self.clip = clip
        self.convolution = convolution
        self._key = new_key()

    def has_stock_options(self) -> bool:
        return self.target == 1 and not self.clip and self.convolution is None

    def draw_vectors(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The same draws as stock's."""
        rows, columns = vector_sizes(weight, self.dim, self.convolution)
        u, v = weight.new_empty(rows).normal_(), weight.new_empty(columns).normal_()
        return F.normalize(u, dim=0, eps=self.eps), F.normalize(v, dim=0, eps=self.eps)

    def options(self, training: bool) -> tuple[Any, ...]:
        """The fields of SpectralOptions."""
        steps = self.n_power_iterations if training else 0
        return steps, self.dim, self.u_first, self.eps, self.target, self.clip, self.convolution

    def iterate(self, weight: Tensor, u: Tensor, v: Tensor, iterations: int) -> Tensor:
        """Advance `u` and `v` outside any call, and give the normalised weight."""
        with torch.no_grad():
            return spectral_norm((weight, u, v), (iterations, *self.options(False)[1:]), None)


def default_dim(module: nn.Module) -> int:
    return 1 if isinstance(module, _TRANSPOSED) else 0


def require_initialised(weight: Tensor | None, name: str, error: type[Exception]) -> None:
    if weight is None or nn.parameter.is_lazy(weight):
        raise error(
            f"expected {name} to be an initialised parameter, but got {type(weight).__name__}"
        )


def describe_convolution(
    module: nn.Module, weight: Tensor, input_size: int | Sequence[int] | None
) -> Convolution | None:
    if input_size is None:
        return None
    if not isinstance(module, _CONVOLUTIONS + _TRANSPOSED) or weight.dim() < 3:
        raise ValueError(
            f"input_size needs a convolution's weight, but got {type(module).__name__}"
        )
    sizes = tuple(input_size) if isinstance(input_size, Sequence) else (input_size,)
    if len(sizes) != weight.dim() - 2 or not all(isinstance(n, int) and n > 0 for n in sizes):
        raise ValueError(
            f"expected input_size to be {weight.dim() - 2} positive integers, got {input_size!r}"
        )

    if isinstance(module.padding, str):
        spans = zip(module.dilation, module.kernel_size, strict=True)
        totals = [d * (k - 1) if module.padding == "same" else 0 for d, k in spans]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    else:
        padding = tuple((amount, amount) for amount in module.padding)
    convolution = Convolution(
        sizes,
        module.stride,
        module.dilation,
        module.groups,
        padding,
        module.padding_mode,
        module.output_padding if module.transposed else None,
    )
    if min(convolution.output_shape(weight)) < 1:
        raise ValueError(f"input_size={input_size!r} is too small for {module}")
    return convolution
