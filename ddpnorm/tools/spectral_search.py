"""Finds the spectral norms in a model, stock or ours, and converges them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._compat import layers
from ..backends.interface import SpectralOptions, accumulation_dtype
from ..ops.spectral_norm import spectral_norm

_ITERATIONS_PER_ROUND = 25
_MAX_ROUNDS = 400


def spectral_norms(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    """Each spectral norm, after its module's path, its module and the name of its tensor."""
    layers.warn_if_spectral_norms_are_hidden()
    for path, module in list(model.named_modules()):
        for hook in layers.spectral_hooks(module):
            yield path, module, hook.name, hook
        if parametrize.is_parametrized(module):
            for name, chain in module.parametrizations.items():
                for link in chain:
                    if isinstance(link, layers.StockParametrization):
                        yield path, module, name, link


def vectors_of(module: nn.Module, name: str, norm: Any) -> tuple[Tensor, ...]:
    """`u` and `v`, or nothing for a 1-D weight."""
    if isinstance(norm, layers.StockHook):
        return layers.hooked_tensors(module, name)[1:]
    return layers.parametrization_vectors(norm) or ()


def converge(module: nn.Module, name: str, norm: Any) -> None:
    """Iterate until sigma stops growing. Call it under no_grad."""
    if isinstance(norm, layers.StockHook):
        weight, u, v = layers.hooked_tensors(module, name)
    elif vectors := layers.parametrization_vectors(norm):
        weight, (u, v) = _input_of(norm, module, name), vectors
    else:
        return  # a 1-D weight

    wide = weight.to(accumulation_dtype(weight.dtype))
    left, right = _restartable(u, wide.dtype), _restartable(v, wide.dtype)
    convolution = getattr(norm, "convolution", None)
    options = SpectralOptions(_ITERATIONS_PER_ROUND, norm.dim, False, 0.0, operator=convolution)
    tolerance, previous = max(8 * torch.finfo(wide.dtype).eps, 1e-12), torch.inf
    for _ in range(_MAX_ROUNDS):
        size = float(spectral_norm((wide, left, right), options, None).abs().max())
        if not size < previous * (1 - tolerance):
            break
        previous = size
    u.copy_(left)
    v.copy_(right)


def _restartable(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of `vector`, or zeros, from which the iteration restarts, if it is not finite."""
    return torch.where(vector.isfinite().all(), vector, 0).to(dtype)


def _input_of(norm: nn.Module, module: Any, name: str) -> Tensor:
    """What `norm` is given, after any parametrizations that come before it."""
    seen: list[Tensor] = []
    with norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        module.parametrizations[name]()
    return seen[0]
