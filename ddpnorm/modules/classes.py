"""Changes a layer's class in place, so that its parameters, hooks and references survive."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.utils import parametrize

from .._compat import layers
from ..distributed.peers import identify_layers
from .norm_base import NormBase
from .variants import BatchNormAct2d

Twins = dict[type, type]  # our class for each of torch's

_ACTIVATIONS = {
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.Identity: "identity",
}


def convert_batch_norms(
    model: nn.Module, twins: Twins, sync: bool, group: ProcessGroup | None
) -> list[str]:
    """Returns those that it left alone."""
    left = []
    for path, module in named_modules(model):
        if _is_stock_batch_norm(module, twins) and not _convert_batch_norm(module, twins):
            left.append(describe(path, module))
        if isinstance(module, NormBase) and (sync or module.sync):
            module.sync = True
            module.process_group = module.process_group if group is None else group
    identify_layers(model)
    return left


def _is_stock_batch_norm(module: nn.Module, twins: Twins) -> bool:
    return isinstance(module, (layers.StockBatchNorm, *twins)) and not isinstance(module, NormBase)


def _convert_batch_norm(module: Any, twins: Twins) -> bool:
    was_synchronised = isinstance(module, nn.SyncBatchNorm)
    if new := twins.get(plain_class(module, twins)):
        become(module, new)
    elif not _convert_timm(module, twins):
        return False
    module._set_up(was_synchronised, module.process_group if was_synchronised else None)
    return True


def _convert_timm(module: Any, twins: Twins) -> bool:
    """timm's layer is a batch norm, then its children `drop` and `act`."""
    cls = plain_class(module, twins)
    if not (cls.__module__.startswith("timm.") and cls.__name__ == "BatchNormAct2d"):
        return False
    drop, act = module.drop, module.act
    hooked = layers.has_forward_hooks(drop) or layers.has_forward_hooks(act)
    if type(drop) is not nn.Identity or type(act) not in _ACTIVATIONS or hooked:
        return False
    become(module, BatchNormAct2d)
    module.activation = _ACTIVATIONS[type(act)]
    module.negative_slope = getattr(act, "negative_slope", 0.01)
    del module.drop, module.act
    return True


def plain_class(module: nn.Module, twins: Twins) -> type:
    """The class that gives `module` its behaviour, past subclasses that only construct it."""
    if "forward" in vars(module):
        return object
    cls = parametrize.type_before_parametrizations(module)
    known = {*twins, *twins.values()}
    while cls not in known and len(cls.__bases__) == 1 and _adds_nothing(cls):
        cls = cls.__bases__[0]
    return cls


def _adds_nothing(cls: type) -> bool:
    return all(
        name == "__init__" or (name.startswith("__") and not callable(value))
        for name, value in vars(cls).items()
    )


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


def warn(message: str, names: list[str]) -> None:
    if names:
        warnings.warn(f"{message}: {', '.join(names)}", stacklevel=3)
