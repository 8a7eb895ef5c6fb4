"""Changes a layer's class in place, so that its parameters, hooks and references survive."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.utils import parametrize

from .._compat import layers
from ..distributed.synchronised import GUARD, identify_layers
from . import timm
from .derived import Kind, derive, equip, nearest_stock, recipe_of
from .norm_base import NormBase
from .variants import BatchNormAct2d

Twins = dict[type, type]  # our class for each of torch's

# A subclass that has one of these means something else by it.
_OUR_NAMES = ("sync", "_key", "_identity", "_set_up", "_take_down", "_normalise")


def convert_batch_norms(
    model: nn.Module, twins: Twins, sync: bool, group: ProcessGroup | None
) -> None:
    stay_local = []
    for path, module in named_modules(model):
        if isinstance(module, layers.StockBatchNorm) and not is_ours(module):
            _convert_batch_norm(module, twins)
        if isinstance(module, NormBase) and (sync or module.sync):
            module.sync = True
            module.process_group = module.process_group if group is None else group
            if _finds_its_own_statistics(module):
                stay_local.append(describe(path, module))
    identify_layers(model)
    message = "these seem to compute their statistics by hand, which can't be synchronised"
    warn(message, stay_local, stacklevel=4)


def is_ours(module: nn.Module) -> bool:
    return isinstance(module, NormBase) or GUARD in vars(module)


def _convert_batch_norm(module: Any, twins: Twins) -> None:
    cls = parametrize.type_before_parametrizations(module)
    was_synchronised = isinstance(module, nn.SyncBatchNorm)
    names = _OUR_NAMES if was_synchronised else (*_OUR_NAMES, "process_group")
    if not can_change_forward(module) or any(hasattr(module, name) for name in names):
        return
    stock: Any = nearest_stock(cls)
    ours, kind = twins[stock if stock in twins else layers.StockBatchNorm], _kind(cls, stock)
    if kind == "timm" and timm.can_fuse(module):
        ours = BatchNormAct2d
    become(module, ours if cls is stock else derive(cls, ours, kind))
    module._set_up(was_synchronised, module.process_group if was_synchronised else None)
    equip(module)


def _kind(cls: Any, stock: Any) -> Kind:
    if cls.forward is stock.forward:
        return "ours"
    return "timm" if timm.has_timms_forward(cls) else "guarded"


def _finds_its_own_statistics(module: nn.Module) -> bool:
    original, _, kind = recipe_of(module)
    if kind != "guarded":
        return False
    classes = original.__mro__[: original.__mro__.index(nearest_stock(original))]
    functions = [inspect.unwrap(f) for cls in classes for f in vars(cls).values() if callable(f)]
    names = {name for f in functions if inspect.isfunction(f) for name in f.__code__.co_names}
    return names.isdisjoint(("forward", "batch_norm"))


def can_change_forward(module: nn.Module) -> bool:
    """Not if it is scripted, patched or quantised."""
    is_quantised = type(module).__module__.startswith("torch.ao.nn.quantized")
    return not ("forward" in vars(module) or hasattr(module, "original_name") or is_quantised)


def guard(module: nn.Module) -> None:
    if not is_ours(module):
        become(module, derive(parametrize.type_before_parametrizations(module), None, "guarded"))
        equip(module)


def become(module: nn.Module, cls: type) -> None:
    if parametrize.is_parametrized(module):  # torch has put a class of its own on top
        cls = type(f"Parametrized{cls.__name__}", (cls,), dict(vars(type(module))))
    module.__class__ = cls


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return list(model.named_modules())


def describe(path: str, layer: object) -> str:
    return f"{path or 'the model itself'} ({type(layer).__name__})"


def warn(message: str, names: list[str], stacklevel: int = 3) -> None:
    if names:
        warnings.warn(f"{message}: {', '.join(names)}", stacklevel=stacklevel)
