"""Switches a model to our layers, and back."""

from __future__ import annotations

import warnings
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.utils import parametrize

from .._compat.module import (
    ModuleT,
    TorchBatchNorm,
    TorchHook,
    TorchParametrization,
    is_instance_norm,
    own_buffers,
    prepend_load_hook,
)
from ..distributed import held_buffers
from ..distributed.buffer_rules import remove_rules
from ..distributed.replicas import require_module
from ..distributed.sync_layers import GUARD, is_synchronized
from ..modules.batch_norm import TWINS
from ..modules.conversion import convert_batch_norms, describe_layer, warn_about
from ..modules.derived import add_guard, become, can_change_forward, is_ours, recipe_of
from ..modules.guard.replay import remove_call_hook
from ..modules.norm_base import NormBase
from ..modules.scopes import remove_scope
from ..modules.spectral_base import PowerIteration, find_spectral_norms
from ..modules.spectral_hook import ATTENTION_OUTPUT, SpectralNorm, adopt
from ..modules.spectral_keys import AcceptOtherKeys, drop_our_state_dict_hooks
from ..modules.spectral_parametrization import _SpectralNorm
from ..modules.variants import FrozenBatchNorm2d


def convert(
    model: ModuleT, *, sync: bool = False, process_group: ProcessGroup | None = None
) -> ModuleT:
    """Make every batch norm and spectral norm in `model` ddpnorm's, in place, and return it.

    A subclass of torch's layer stays an instance of its class, with its own forward. Instance norms
    that track statistics are protected, as by `ddpnorm.protect`. A warning names what is left.

    Args:
        model: Any module.
        sync: Make every batch norm train on the joined batch of all ranks. One that was
            synchronized already stays so.
        process_group: Those ranks. Defaults to a layer's own group, or else to all.

    Example:
        >>> model = ddpnorm.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)))
        >>> isinstance(model[1], ddpnorm.BatchNorm2d), isinstance(model[1], nn.BatchNorm2d)
        (True, True)
    """
    left = convert_layers(model, sync, process_group)
    modules = dict(model.named_modules())
    left += [describe_layer(path, m) for path, m in modules.items() if _was_missed(m)]
    advice = "If a forward updates buffers, call ddpnorm.protect"
    if left:
        warn_about(f"convert left some layers alone. {advice}", left)
    elif not any(map(_is_done, modules.values())) and not any(find_spectral_norms(model)):
        holders = [describe_layer(path, m) for path, m in modules.items() if any(_buffers(m))]
        warn_about(f"convert found nothing to convert. {advice}. These have buffers", holders)
    return model


def convert_layers(model: nn.Module, sync: bool, group: ProcessGroup | None) -> list[str]:
    """Convert all the layers that we know, and describe the spectral norms that are left."""
    convert_batch_norms(model, TWINS, sync, group)
    for module in model.modules():
        tracks = is_instance_norm(module) and module.running_mean is not None
        if tracks and can_change_forward(module):
            add_guard(module)
    left, attention = [], nn.MultiheadAttention
    never_called = {m.out_proj for m in model.modules() if type(m).forward is attention.forward}
    for path, module, name, norm in find_spectral_norms(model):
        if isinstance(norm, TorchHook) and module in never_called:
            warnings.warn(f"convert left {path} alone. {ATTENTION_OUTPUT}", stacklevel=3)
        elif type(norm) is TorchHook:
            adopt(norm, module)
        elif type(norm) is TorchParametrization:
            norm.__class__ = _SpectralNorm
            assert isinstance(norm, _SpectralNorm)
            norm._set_up()
            prepend_load_hook(module, AcceptOtherKeys(name))
        elif not isinstance(norm, PowerIteration):
            left.append(describe_layer(path, norm))
    return left


def _is_done(module: nn.Module) -> bool:
    return is_ours(module) or isinstance(module, FrozenBatchNorm2d)


def _was_missed(module: nn.Module) -> bool:
    """Return whether a module isn't ours, but keeps running statistics or is a batch norm."""
    has_statistics = any(name.startswith("running_") for name in _buffers(module))
    tracks = has_statistics and hasattr(module, "momentum")
    return (tracks or isinstance(module, TorchBatchNorm)) and not is_ours(module)


def _buffers(module: nn.Module) -> list[str]:
    return [name for name, buffer in own_buffers(module).items() if buffer is not None]


_TORCHS = {new: old for old, new in TWINS.items()}
_SPECTRAL_ATTRIBUTES = ("target", "clip", "convolution", "_key", "_owner", "_cached", "_untrained")
_LOCAL = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def revert(model: ModuleT, *, sync: bool = True) -> ModuleT:
    """Undo `convert`, `fuse` and `protect`: make ddpnorm's layers torch's, and return `model`.

    A warning names any layer or option that torch doesn't have, which is left alone.

    Args:
        model: Any module.
        sync: Whether a synchronized batch norm becomes `torch.nn.SyncBatchNorm`. Otherwise it
            becomes a local one, ready to script, fuse or quantize. A subclass always gets its own
            class back, and synchronizes only if that does.

    Example:
        >>> model = nn.Sequential(ddpnorm.BatchNorm2d(8, sync=True))
        >>> type(ddpnorm.revert(model, sync=False)[0]) is nn.BatchNorm2d
        True
    """
    require_module(model)
    left, now_local, still_synchronized = [], [], []
    convolution: nn.Module | None = None  # the latest, which may tell a batch norm's dimensions
    held_buffers.release(model)
    for path, module in model.named_modules():
        was_synchronized = is_synchronized(module)
        for remove in (remove_scope, remove_call_hook, remove_rules):
            remove(module)
        if isinstance(module, NormBase | FrozenBatchNorm2d):
            vars(module).pop("_fusion", None)
        if not _revert_module(module, sync, convolution):
            left.append(describe_layer(path, module))
        elif sync and was_synchronized and not is_synchronized(module):
            now_local.append(describe_layer(path, module))
        elif not sync and is_synchronized(module):
            still_synchronized.append(describe_layer(path, module))
        if hasattr(module, "out_channels"):
            convolution = module
    for path, module, name, norm in find_spectral_norms(model):
        if type(norm) in (SpectralNorm, _SpectralNorm) and norm.has_torchs_options():
            is_hook = isinstance(norm, SpectralNorm)
            norm.__class__ = TorchHook if is_hook else TorchParametrization
            for attribute in _SPECTRAL_ATTRIBUTES:
                vars(norm).pop(attribute, None)
            drop_our_state_dict_hooks(module, name)
        elif isinstance(norm, PowerIteration):
            left.append(describe_layer(path, norm))
    warn_about("revert left these alone, since torch has nothing like them", left)
    warn_about("these have their own classes back, which don't synchronize", now_local)
    warn_about("revert can't tell which local class these should have", still_synchronized)
    return model


def _revert_module(module: Any, sync: bool, convolution: nn.Module | None) -> bool:
    """Give a module torch's class or its own. Return False if it is ours, and must stay so."""
    cls = recipe_of(module)[0]
    if cls is None and isinstance(module, NormBase | nn.SyncBatchNorm):
        cls = _torch_class(module, sync, convolution)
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


def _torch_class(module: Any, sync: bool, convolution: nn.Module | None) -> type | None:
    """Return the class of torch's that a batch norm is to become, or None if there is none."""
    plain = _plain_class(module)
    torchs = plain if plain is nn.SyncBatchNorm else _TORCHS.get(plain)
    if torchs is None:
        return None
    if sync and is_synchronized(module):
        return None if isinstance(module, nn.modules.lazy.LazyModuleMixin) else nn.SyncBatchNorm
    if torchs is not nn.SyncBatchNorm:
        return torchs

    # That class takes any number of dimensions, and no local one does.
    dimensions = vars(module).get("_dimensions")
    if dimensions is None and getattr(convolution, "out_channels", None) == module.num_features:
        dimensions = len(getattr(convolution, "kernel_size", ()))
    return _LOCAL.get(dimensions or 0, torchs if is_synchronized(module) else None)


def _plain_class(module: nn.Module) -> type:
    """Return the class that gives a layer its behavior, past those that only construct it."""
    if "forward" in vars(module):
        return object
    cls = parametrize.type_before_parametrizations(module)
    while issubclass(cls, NormBase) and cls not in _TORCHS and _adds_nothing(cls):
        cls = cls.__bases__[0]
    return cls


def _adds_nothing(cls: type) -> bool:
    return len(cls.__bases__) == 1 and all(
        name == "__init__" or (name.startswith("__") and not callable(value))
        for name, value in vars(cls).items()
    )
