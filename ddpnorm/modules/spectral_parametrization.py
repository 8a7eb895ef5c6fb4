"""Spectral norm as a parametrization, like `torch.nn.utils.parametrizations.spectral_norm`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._compat.module import (
    ModuleT,
    TorchParametrization,
    parametrization_vectors,
    prepend_load_hook,
)
from ..backends.interface import SpectralTensors
from ..backends.reference.convolution import Convolution
from ..ops import spectral_norm as ops
from .spectral_base import PowerIteration, default_dim, describe_convolution, require_initialized
from .spectral_keys import AcceptOtherKeys

_WARM_UP_ITERATIONS = 15  # torch's


class _SpectralNorm(PowerIteration, TorchParametrization):
    u_first = True

    def __init__(
        self,
        weight: Tensor,
        n_power_iterations: int,
        dim: int,
        eps: float,
        target: float,
        clip: bool,
        convolution: Convolution | None,
    ) -> None:
        nn.Module.__init__(self)  # torch's constructor would lose the vectors of a zero weight
        if not -weight.ndim <= dim < weight.ndim:
            raise IndexError(f"expected a dim of the weight, which has {weight.ndim}, got {dim}")
        self._set_iteration(n_power_iterations, dim % weight.ndim, eps)
        self._set_up(target, clip, convolution)
        if weight.ndim > 1:
            u, v = self.draw_vectors(weight)
            self.register_buffer("_u", u)
            self.register_buffer("_v", v)
            self.iterate(SpectralTensors(weight, u, v), _WARM_UP_ITERATIONS)

    def forward(self, weight: Tensor) -> Tensor:
        vectors = parametrization_vectors(self)
        if vectors is not None:
            (u, v), training = vectors, self.training
            if self._cached is not None:
                return self._cached.use(self, SpectralTensors(weight, u, v), training, training)
            return ops.spectral_norm((weight, u, v), self.bare_options(training), self._key)
        # A vector's norm needs no estimate.
        floor = self.target if self.clip else max(self.eps, torch.finfo(weight.dtype).tiny)
        return F.normalize(weight, dim=0, eps=floor) * self.target


def spectral_norm(
    module: ModuleT,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
    *,
    target: float = 1.0,
    clip: bool = False,
    input_size: int | Sequence[int] | None = None,
) -> ModuleT:
    """`torch.nn.utils.parametrizations.spectral_norm`: the weight is normalized when it is read.

    Args:
        module: The layer. It is changed in place, and returned.
        name, n_power_iterations, eps, dim, target, clip, input_size: As for
            `ddpnorm.spectral_norm`.

    Example:
        >>> layer = ddpnorm.parametrizations.spectral_norm(nn.Linear(4, 1), target=2.0)
        >>> round(layer.weight.norm().item(), 3)
        2.0
    """
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor):
        raise ValueError(f"expected {module} to have a parameter or buffer {name!r}")
    require_initialized(weight, name, RuntimeError)
    convolution = describe_convolution(module, weight, input_size)
    dim = default_dim(module) if dim is None else dim
    norm = _SpectralNorm(weight, n_power_iterations, dim, eps, target, clip, convolution)
    parametrize.register_parametrization(module, name, norm)
    prepend_load_hook(module, AcceptOtherKeys(name))
    return module
