"""The counterpart of `torch.nn.utils.parametrizations`."""

from .modules.spectral_parametrization import spectral_norm

__all__ = ["spectral_norm"]
