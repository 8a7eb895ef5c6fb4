"""Switches a whole model between stock layers and ours.

Each layer changes class and stays the same object, so its parameters, its hooks and every
reference to it survive.
"""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.utils import parametrize

from .._compat import layers
from . import batch_norm as ours
from .norm_base import NormBase
from .power_iteration import PowerIteration
from .spectral_hook import SpectralNorm, adopt
from .spectral_keys import AcceptOtherKeys, drop_key_hooks
from .spectral_parametrization import _SpectralNorm
from .spectral_search import spectral_norms
from .variants import BatchNormAct2d, FrozenBatchNorm2d

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_OURS: dict[type, type] = {
    nn.BatchNorm1d: ours.BatchNorm1d,
    nn.BatchNorm2d: ours.BatchNorm2d,
    nn.BatchNorm3d: ours.BatchNorm3d,
    nn.LazyBatchNorm1d: ours.LazyBatchNorm1d,
    nn.LazyBatchNorm2d: ours.LazyBatchNorm2d,
    nn.LazyBatchNorm3d: ours.LazyBatchNorm3d,
    nn.SyncBatchNorm: ours.SyncBatchNorm,
}
_STOCK = {new: old for old, new in _OURS.items()}
_ACTIVATIONS = {
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.Identity: "identity",
}


def convert(
    model: ModuleT, *, sync: bool = False, process_group: ProcessGroup | None = None
) -> ModuleT:
    """Make every stock batch norm and spectral norm in `model` ddpnorm's, in place.

    With `sync=True`, every batch norm synchronises over `process_group`. One that was
    synchronised already stays so, and keeps its group unless another is given. A subclass with
    behaviour of its own is left alone, and named in a warning.
    """
    left = _convert_batch_norms(model, sync, process_group)
    for path, module, name, norm in spectral_norms(model):
        if type(norm) is layers.StockHook:
            adopt(norm, module)
        elif type(norm) is layers.StockParametrization:
            norm.__class__ = _SpectralNorm
            assert isinstance(norm, _SpectralNorm)
            norm._set_up()
            layers.prepend_load_hook(module, AcceptOtherKeys(name))
        elif not isinstance(norm, PowerIteration):
            left.append(_describe(path, norm))
    _warn("convert left these alone, since they have behaviour of their own", left)
    return model


def synchronise(model: ModuleT, process_group: ProcessGroup | None) -> ModuleT:
    left = _convert_batch_norms(model, True, process_group)
    for module in model.modules():
        if _plain_class(module) in (ours.BatchNorm1d, ours.BatchNorm2d, ours.BatchNorm3d):
            _become(module, ours.SyncBatchNorm)
    _warn("these are not synchronised, since they have behaviour of their own", left)
    return model


def revert(model: ModuleT) -> ModuleT:
    """Make every ddpnorm layer in `model` stock torch's, in place.

    A synchronised layer becomes `torch.nn.SyncBatchNorm`. A layer or option that torch doesn't
    have is left alone, and named in a warning.
    """
    left = []
    for path, module in _named_modules(model):
        if isinstance(module, NormBase | FrozenBatchNorm2d) and not _revert_batch_norm(module):
            left.append(_describe(path, module))
    for path, module, name, norm in spectral_norms(model):
        if type(norm) in (SpectralNorm, _SpectralNorm) and norm.has_stock_options():
            is_hook = isinstance(norm, SpectralNorm)
            norm.__class__ = layers.StockHook if is_hook else layers.StockParametrization
            _forget(norm, "target", "clip", "convolution", "_key", "_owner")
            drop_key_hooks(module, name)
        elif isinstance(norm, PowerIteration):
            left.append(_describe(path, norm))
    _warn("revert left these alone, since torch has nothing like them", left)
    return model


def _convert_batch_norms(model: nn.Module, sync: bool, group: ProcessGroup | None) -> list[str]:
    """Returns those that it left alone."""
    left = []
    for path, module in _named_modules(model):
        if _is_stock_batch_norm(module) and not _convert_batch_norm(module):
            left.append(_describe(path, module))
        if isinstance(module, NormBase) and (sync or module.sync):
            module.sync = True
            module.process_group = module.process_group if group is None else group
    return left


def _is_stock_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, (layers.StockBatchNorm, *_OURS)) and not isinstance(module, NormBase)


def _convert_batch_norm(module: Any) -> bool:
    was_synchronised = isinstance(module, nn.SyncBatchNorm)
    if new := _OURS.get(_plain_class(module)):
        _become(module, new)
    elif not _convert_timm(module):
        return False
    module._set_up(was_synchronised, module.process_group if was_synchronised else None)
    return True


def _convert_timm(module: Any) -> bool:
    """timm's layer is a batch norm, then its children `drop` and `act`."""
    cls = _plain_class(module)
    if not (cls.__module__.startswith("timm.") and cls.__name__ == "BatchNormAct2d"):
        return False
    drop, act = module.drop, module.act
    hooked = layers.has_forward_hooks(drop) or layers.has_forward_hooks(act)
    if type(drop) is not nn.Identity or type(act) not in _ACTIVATIONS or hooked:
        return False
    _become(module, BatchNormAct2d)
    module.activation = _ACTIVATIONS[type(act)]
    module.negative_slope = getattr(act, "negative_slope", 0.01)
    del module.drop, module.act
    return True


def _revert_batch_norm(module: Any) -> bool:
    stock = _STOCK.get(_plain_class(module))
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
    _become(module, stock)
    _forget(module, "sync", "_key")
    return True


def _plain_class(module: nn.Module) -> type:
    """The class that gives `module` its behaviour, past subclasses that only construct it."""
    if "forward" in vars(module):
        return object
    cls = parametrize.type_before_parametrizations(module)
    while cls not in _OURS and cls not in _STOCK and len(cls.__bases__) == 1 and _adds_nothing(cls):
        cls = cls.__bases__[0]
    return cls


def _adds_nothing(cls: type) -> bool:
    return all(
        name == "__init__" or (name.startswith("__") and not callable(value))
        for name, value in vars(cls).items()
    )


def _become(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):  # torch has put a class of its own on top
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls


def _forget(layer: object, *names: str) -> None:
    for name in names:
        vars(layer).pop(name, None)


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return list(model.named_modules())


def _describe(path: str, layer: object) -> str:
    return f"{path or 'the model itself'} ({type(layer).__name__})"


def _warn(message: str, names: list[str]) -> None:
    if names:
        warnings.warn(f"{message}: {', '.join(names)}", stacklevel=3)
