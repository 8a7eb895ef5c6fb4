"""Switches a whole model between stock layers and ours.

Each layer changes class and stays the same object, so its parameters, its hooks and every
reference to it survive.
"""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn
from torch.distributed import ProcessGroup

from .._compat import layers
from ..modules.batch_norm import TWINS
from ..modules.classes import (
    become,
    convert_batch_norms,
    describe,
    named_modules,
    plain_class,
    warn,
)
from ..modules.norm_base import NormBase
from ..modules.power_iteration import PowerIteration
from ..modules.spectral_hook import SpectralNorm, adopt
from ..modules.spectral_keys import AcceptOtherKeys, drop_key_hooks
from ..modules.spectral_parametrization import _SpectralNorm
from ..modules.variants import FrozenBatchNorm2d
from .spectral_search import spectral_norms

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_STOCK = {new: old for old, new in TWINS.items()}


def convert(
    model: ModuleT, *, sync: bool = False, process_group: ProcessGroup | None = None
) -> ModuleT:
    """Make every stock batch norm and spectral norm in `model` ddpnorm's, in place.

    With `sync=True`, every batch norm synchronises over `process_group`. One that was
    synchronised already stays so, and keeps its group unless another is given. A subclass with
    behaviour of its own is left alone, and named in a warning.
    """
    left = convert_batch_norms(model, TWINS, sync, process_group)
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
    warn("convert left these alone, since they have behaviour of their own", left)
    return model


def revert(model: ModuleT) -> ModuleT:
    """Make every ddpnorm layer in `model` stock torch's, in place.

    A synchronised layer becomes `torch.nn.SyncBatchNorm`. A layer or option that torch doesn't
    have is left alone, and named in a warning.
    """
    left = []
    for path, module in named_modules(model):
        if isinstance(module, NormBase | FrozenBatchNorm2d) and not _revert_batch_norm(module):
            left.append(describe(path, module))
    for path, module, name, norm in spectral_norms(model):
        if type(norm) in (SpectralNorm, _SpectralNorm) and norm.has_stock_options():
            is_hook = isinstance(norm, SpectralNorm)
            norm.__class__ = layers.StockHook if is_hook else layers.StockParametrization
            _forget(norm, "target", "clip", "convolution", "_key", "_owner")
            drop_key_hooks(module, name)
        elif isinstance(norm, PowerIteration):
            left.append(describe(path, norm))
    warn("revert left these alone, since torch has nothing like them", left)
    return model


def _revert_batch_norm(module: Any) -> bool:
    stock = _STOCK.get(plain_class(module, TWINS))
    if stock is None:
        return False
    if module.sync:
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            return False
        stock = nn.SyncBatchNorm
    elif stock is nn.SyncBatchNorm:  # torch's can't be told not to synchronise
        return False
    else:
        del module.process_group
    become(module, stock)
    _forget(module, "sync", "_key", "_identity")
    return True


def _forget(layer: object, *names: str) -> None:
    for name in names:
        vars(layer).pop(name, None)
