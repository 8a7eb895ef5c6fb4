"""Fuses a model's batch norms with what follows them."""

from __future__ import annotations

from torch import nn

from .._compat import dynamo, found, storage, subclass, warn_missing
from .._compat.module import ModuleT, is_wrapper
from ..modules.fusion import Fusion
from ..modules.norm_base import NormBase
from ..modules.scopes import add_scope
from ..modules.variants import FrozenBatchNorm2d
from .convert import convert


def fuse(model: ModuleT, *, recompute: bool = False) -> ModuleT:
    """Convert `model` in place, and fuse each batch norm with a sum and activation that follow it.

    The forward stays as it was written, and what can't be fused runs unfused. After a call,
    `print(model)` shows what became of each layer. `ddpnorm.revert` undoes it all.

    Args:
        model: Any module.
        recompute: Don't keep the layers' outputs for the backward, but make them again there.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU())
        >>> output = ddpnorm.fuse(model, recompute=True)(torch.randn(4, 3, 9, 9))
        >>> "fused='silu'" in repr(model)
        True
    """
    if not isinstance(recompute, bool):
        raise TypeError(f"expected recompute to be True or False, but got {recompute!r}")
    convert(model)
    for name in (dynamo.FRAME_CALLBACK, *storage.NAMES, *subclass.NAMES):
        if not found[name]:
            warn_missing(name, "fuse only converts")
            return model
    _fuse(model, recompute)
    return model


def _fuse(module: nn.Module, recompute: bool) -> bool:
    """Return whether there is a batch norm in `module`."""
    holds_any = [_fuse(child, recompute) for child in module.children()]
    if is_layer := isinstance(module, NormBase | FrozenBatchNorm2d):
        vars(module)["_fusion"] = Fusion(recompute)
    is_callable = type(module).forward is not nn.Module.forward or "forward" in vars(module)
    if any(holds_any) and is_callable and not is_wrapper(module):
        add_scope(module)
    return is_layer or any(holds_any)
