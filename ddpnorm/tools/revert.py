"""Undoes convert() and protect()."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from .._compat import layers, short_cuts
from ..distributed.synchronised import GUARD, is_synchronised
from ..modules.batch_norm import TWINS
from ..modules.classes import become, describe, named_modules, warn
from ..modules.derived import recipe_of
from ..modules.norm_base import NormBase
from ..modules.power_iteration import PowerIteration
from ..modules.spectral_hook import SpectralNorm
from ..modules.spectral_keys import drop_key_hooks
from ..modules.spectral_parametrization import _SpectralNorm
from ..modules.variants import FrozenBatchNorm2d
from .spectral_search import spectral_norms

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_STOCK = {new: old for old, new in TWINS.items()}
_LOCAL = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def revert(model: ModuleT, *, sync: bool = True) -> ModuleT:
    """Undo `convert` and `protect`, and make ddpnorm's layers torch's, in place. Returns `model`.

    A warning names any layer or option that torch doesn't have, which is left alone.

    Args:
        model: Any module.
        sync: Whether a synchronised batch norm becomes `torch.nn.SyncBatchNorm`. Otherwise it
            becomes a local one, ready to script, fuse or quantise. A subclass always gets its own
            class back, and synchronises only if that does.

    Example:
        >>> model = nn.Sequential(ddpnorm.BatchNorm2d(8, sync=True))
        >>> type(ddpnorm.revert(model, sync=False)[0]) is nn.BatchNorm2d
        True
    """
    left, now_local, still_synchronised = [], [], []
    before: nn.Module | None = None
    for path, module in named_modules(model):
        was_synchronised = is_synchronised(module)
        if not _revert_module(module, sync, before):
            left.append(describe(path, module))
        elif sync and was_synchronised and not is_synchronised(module):
            now_local.append(describe(path, module))
        elif not sync and is_synchronised(module):
            still_synchronised.append(describe(path, module))
        before = module if hasattr(module, "out_channels") else before
    for path, module, name, norm in spectral_norms(model):
        if type(norm) in (SpectralNorm, _SpectralNorm) and norm.has_stock_options():
            is_hook = isinstance(norm, SpectralNorm)
            norm.__class__ = layers.StockHook if is_hook else layers.StockParametrization
            for attribute in ("target", "clip", "convolution", "_key", "_owner", "_cached"):
                vars(norm).pop(attribute, None)
            drop_key_hooks(module, name)
            short_cuts.restore_read(module)
        elif isinstance(norm, PowerIteration):
            left.append(describe(path, norm))
    warn("revert left these alone, since torch has nothing like them", left)
    warn("these have their own classes back, which don't synchronise", now_local)
    warn("revert can't tell which local class these should have", still_synchronised)
    return model


def _revert_module(module: Any, sync: bool, convolution: nn.Module | None) -> bool:
    """False if it is ours, and must stay so."""
    cls = recipe_of(module)[0]
    if cls is None and isinstance(module, NormBase | nn.SyncBatchNorm):
        cls = _stock_class(module, sync, convolution)
    if cls is None:
        return not isinstance(module, NormBase | FrozenBatchNorm2d)

    group = vars(module).get("process_group")
    if isinstance(module, NormBase | nn.SyncBatchNorm):
        NormBase._take_down(module)  # type: ignore[arg-type]
    vars(module).pop(GUARD, None)
    become(module, cls)
    if isinstance(module, nn.SyncBatchNorm):
        module.process_group = group
    return True


def _stock_class(module: Any, sync: bool, convolution: nn.Module | None) -> type | None:
    plain = _plain_class(module)
    stock = plain if plain is nn.SyncBatchNorm else _STOCK.get(plain)
    if stock is None:
        return None
    if sync and is_synchronised(module):
        return None if isinstance(module, nn.modules.lazy.LazyModuleMixin) else nn.SyncBatchNorm
    if stock is not nn.SyncBatchNorm:
        return stock

    # That class takes any number of dimensions, and no local one does.
    dimensions = vars(module).get("_dimensions")
    if dimensions is None and getattr(convolution, "out_channels", None) == module.num_features:
        dimensions = len(getattr(convolution, "kernel_size", ()))
    return _LOCAL.get(dimensions or 0, stock if is_synchronised(module) else None)


def _plain_class(module: nn.Module) -> type:
    """The class that gives one of our layers its behaviour, past those that only construct it."""
    if "forward" in vars(module):
        return object
    cls = parametrize.type_before_parametrizations(module)
    while issubclass(cls, NormBase) and cls not in _STOCK and _adds_nothing(cls):
        cls = cls.__bases__[0]
    return cls


def _adds_nothing(cls: type) -> bool:
    return len(cls.__bases__) == 1 and all(
        name == "__init__" or (name.startswith("__") and not callable(value))
        for name, value in vars(cls).items()
    )
