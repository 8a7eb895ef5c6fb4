"""Torch's activation modules that the kernels can stand for."""

import math

from torch import nn

from ..backends.interface import Variant

CLASSES: dict[str, type[nn.Module]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "silu": nn.SiLU,
    "relu6": nn.ReLU6,
    "hardswish": nn.Hardswish,
    "gelu": nn.GELU,
}
_VARIANTS: dict[type, Variant] = {cls: Variant(name) for name, cls in CLASSES.items()}


def variant_of(module: nn.Module) -> Variant | None:
    """Return the kernel variant that computes a module's forward, if there is one."""
    if type(module) is nn.LeakyReLU:
        slope = module.negative_slope
        is_number = isinstance(slope, (int, float)) and -math.inf < slope < math.inf
        return Variant("leaky_relu", slope) if is_number else None
    if type(module) is nn.GELU and module.approximate != "none":
        return None
    if type(module) is nn.ReLU6 and (module.min_val, module.max_val) != (0, 6):
        return None
    return _VARIANTS.get(type(module))
