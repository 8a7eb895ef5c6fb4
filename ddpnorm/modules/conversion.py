"""Converts the batch norms of a model in place, and warns about the layers that are left."""

import inspect
import warnings
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.utils import parametrize

from .._compat.module import TorchBatchNorm
from ..distributed.replicas import require_module
from ..distributed.sync_layers import BOOKKEEPING, identify_layers
from .derived import (
    ForwardKind,
    become,
    can_change_forward,
    derive,
    equip,
    is_ours,
    nearest_torch_class,
    recipe_of,
)
from .norm_base import NormBase
from .timm import can_fuse_activation, has_timms_forward
from .variants import BatchNormAct2d

Twins = dict[type, type]  # our class for each of torch's

# A subclass that has one of these means something else by it.
_OUR_METHODS = ("_set_up", "_take_down", "_tensors", "_normalize")
_OUR_NAMES = ("sync", "_fusion", *_OUR_METHODS, *BOOKKEEPING)


def convert_batch_norms(
    model: nn.Module, twins: Twins, sync: bool, group: ProcessGroup | None
) -> None:
    require_module(model)
    stay_local = []
    for path, module in model.named_modules():
        if isinstance(module, TorchBatchNorm) and not is_ours(module):
            _convert_batch_norm(module, twins)
        if isinstance(module, NormBase) and (sync or module.sync):
            module.sync = True
            module.process_group = module.process_group if group is None else group
            if _finds_its_own_statistics(module):
                stay_local.append(describe_layer(path, module))
    identify_layers(model)
    message = "these seem to compute their statistics by hand, which can't be synchronized"
    warn_about(message, stay_local, stacklevel=4)


def _convert_batch_norm(module: Any, twins: Twins) -> None:
    cls = parametrize.type_before_parametrizations(module)
    was_synchronized = isinstance(module, nn.SyncBatchNorm)
    names = _OUR_NAMES if was_synchronized else (*_OUR_NAMES, "process_group")
    if not can_change_forward(module) or any(hasattr(module, name) for name in names):
        return
    torchs: Any = nearest_torch_class(cls)
    ours, kind = twins[torchs if torchs in twins else TorchBatchNorm], _kind(cls, torchs)
    if kind == "timm" and can_fuse_activation(module):
        ours = BatchNormAct2d
    become(module, ours if cls is torchs else derive(cls, ours, kind))
    module._set_up(was_synchronized, module.process_group if was_synchronized else None)
    equip(module)


def _kind(cls: Any, torchs: Any) -> ForwardKind:
    if cls.forward is torchs.forward:
        return "ours"
    return "timm" if has_timms_forward(cls) else "guarded"


def _finds_its_own_statistics(module: nn.Module) -> bool:
    original, _, kind = recipe_of(module)
    if kind != "guarded":
        return False
    classes = original.__mro__[: original.__mro__.index(nearest_torch_class(original))]
    functions = [inspect.unwrap(f) for cls in classes for f in vars(cls).values() if callable(f)]
    names = {name for f in functions if inspect.isfunction(f) for name in f.__code__.co_names}
    return names.isdisjoint(("forward", "batch_norm"))


def describe_layer(path: str, layer: object) -> str:
    return f"{path or 'the model itself'} ({type(layer).__name__})"


def warn_about(message: str, names: list[str], stacklevel: int = 3) -> None:
    if names:
        warnings.warn(f"{message}: {', '.join(names)}", stacklevel=stacklevel)
