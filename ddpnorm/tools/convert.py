"""Switches a whole model to our layers.

Each layer changes class and stays the same object, so its parameters, its hooks and every
reference to it survive.
"""

from __future__ import annotations

from typing import TypeVar

from torch import nn
from torch.distributed import ProcessGroup

from .._compat import layers
from .._compat.ddp import own_buffers
from ..modules import classes
from ..modules.batch_norm import TWINS
from ..modules.classes import describe, is_ours, warn
from ..modules.power_iteration import PowerIteration
from ..modules.spectral_hook import adopt
from ..modules.spectral_keys import AcceptOtherKeys
from ..modules.spectral_parametrization import _SpectralNorm
from ..modules.variants import FrozenBatchNorm2d
from .spectral_search import spectral_norms

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def convert(
    model: ModuleT, *, sync: bool = False, process_group: ProcessGroup | None = None
) -> ModuleT:
    """Make every batch norm and spectral norm in `model` ddpnorm's, in place, and return it.

    A subclass of torch's layer stays an instance of its class, with its own forward. Instance norms
    that track statistics are protected, as by `ddpnorm.protect`. A warning names what is left.

    Args:
        model: Any module.
        sync: Make every batch norm train on the joined batch of all ranks. One that was
            synchronised already stays so.
        process_group: Those ranks. Defaults to a layer's own group, or else to all.

    Example:
        >>> model = ddpnorm.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
        >>> isinstance(model[1], ddpnorm.BatchNorm2d), isinstance(model[1], nn.BatchNorm2d)
        (True, True)
    """
    left = convert_layers(model, sync, process_group)
    modules = dict(model.named_modules())
    left += [describe(path, module) for path, module in modules.items() if _was_missed(module)]
    advice = "If a forward updates buffers, call ddpnorm.protect"
    if left:
        warn(f"convert left some layers alone. {advice}", left)
    elif not any(map(_is_done, modules.values())) and not any(spectral_norms(model)):
        holders = [describe(path, m) for path, m in modules.items() if any(_buffers(m))]
        warn(f"convert found nothing to convert. {advice}. These have buffers", holders)
    return model


def convert_layers(model: nn.Module, sync: bool, group: ProcessGroup | None) -> list[str]:
    """Gives the spectral norms that it left."""
    classes.convert_batch_norms(model, TWINS, sync, group)
    for module in model.modules():
        tracks = layers.is_instance_norm(module) and module.running_mean is not None
        if tracks and classes.can_change_forward(module):
            classes.guard(module)
    left = []
    for path, module, name, norm in spectral_norms(model):
        if type(norm) is layers.StockHook:
            adopt(norm, module)
        elif type(norm) is layers.StockParametrization:
            norm.__class__ = _SpectralNorm
            assert isinstance(norm, _SpectralNorm)
            norm._set_up()
            layers.prepend_load_hook(module, AcceptOtherKeys(name))
        elif not isinstance(norm, PowerIteration):
            left.append(describe(path, norm))
    return left


def _is_done(module: nn.Module) -> bool:
    return is_ours(module) or isinstance(module, FrozenBatchNorm2d)


def _was_missed(module: nn.Module) -> bool:
    """Whether it is a batch norm, or keeps running statistics as one does."""
    tracks = hasattr(module, "momentum") and any(
        name[:8] == "running_" for name in _buffers(module)
    )
    return (tracks or isinstance(module, layers.StockBatchNorm)) and not is_ours(module)


def _buffers(module: nn.Module) -> list[str]:
    return [name for name, buffer in own_buffers(module).items() if buffer is not None]
