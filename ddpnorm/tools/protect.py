"""Gives hand-written state the guarantees of our layers."""

import torch
from torch import nn
from torch.distributed import ProcessGroup

from .._compat.module import (
    ModuleT,
    forward_hooks,
    forward_pre_hooks,
    hooked_vector_names,
    is_scripted,
    is_wrapper,
    own_buffers,
)
from ..distributed.buffer_rules import register_buffer_sync, rules_of
from ..distributed.sync_layers import GUARD, identify_layers
from ..modules.conversion import describe_layer, warn_about
from ..modules.derived import add_guard, can_change_forward
from ..modules.guard.replay import add_call_hook
from ..modules.spectral_base import PowerIteration
from ..modules.variants import FrozenBatchNorm2d
from .convert import convert_layers

_OBSERVERS = ("MinMaxObserver", "PerChannelMinMaxObserver")


def protect(
    module: ModuleT, *, sync: bool = False, process_group: ProcessGroup | None = None
) -> ModuleT:
    """Give the hand-written state of `module`, and of all modules in it, our guarantees.

    State is whatever their calls change: buffers, frozen parameters and plain attributes. With a
    checkpoint, results and state are then those of a run without it. No later write or broadcast
    reaches a pending backward, and nothing else changes. Layers that `convert` knows are converted.

    Args:
        module: Any module. It is returned, keeps its keys, and stays an instance of its class.
        sync: Make every batch norm in it train on the joined batch of all ranks, and pool torch's
            min-max observers. A warning names other state that each rank changes by itself.
        process_group: Those ranks. Defaults to all.

    Example:
        >>> class Counting(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.register_buffer("calls", torch.zeros(()))
        ...
        ...     def forward(self, x):
        ...         self.calls += 1
        ...         return x * self.calls
        >>> layer, x = ddpnorm.protect(Counting()), torch.ones(1, requires_grad=True)
        >>> torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False).backward()
        >>> layer.calls, x.grad
        (tensor(1.), tensor([1.]))
    """
    left = convert_layers(module, sync, process_group)
    outermost = _outermost(module)
    for path, each in list(module.named_modules()):
        if isinstance(each, FrozenBatchNorm2d | PowerIteration) or is_wrapper(each):
            continue
        has_buffers = _has_buffers(each)
        if can_change_forward(each) and (has_buffers or each in outermost or not _is_torchs(each)):
            add_guard(each)
        elif has_buffers:
            left.append(describe_layer(path, each))
        elif _may_change_state(each):
            add_call_hook(each)
        settings = vars(each).get(GUARD)
        if settings is not None and settings.redirects and (sync or settings.sync):
            settings.sync = True
            settings.process_group = process_group or settings.process_group
            _pool_if_observer(each)
    identify_layers(module)
    warn_about("protect can't reach the code that updates the buffers of these", left)
    return module


def _is_torchs(module: nn.Module) -> bool:
    """Return whether a module's class is torch's, whose tools look for that exact class."""
    classes = (cls for cls in type(module).__mro__ if issubclass(cls, nn.Module))
    is_layer = all(cls.__module__.startswith("torch.") for cls in classes)
    return is_layer and not isinstance(module, torch.fx.GraphModule)


def _outermost(module: nn.Module) -> list[nn.Module]:
    """Return the outermost modules that can be guarded. Every call of the rest is within one."""
    has_forward = type(module).forward is not nn.Module.forward
    if has_forward and can_change_forward(module) and not is_wrapper(module):
        return [module]
    return [each for child in module.children() for each in _outermost(child)]


def _has_buffers(module: nn.Module) -> bool:
    """Return whether a module has buffers beside those of our spectral norms."""
    vectors = hooked_vector_names(module)
    return any(b is not None and name not in vectors for name, b in own_buffers(module).items())


def _may_change_state(module: nn.Module) -> bool:
    """Return whether an unguarded module runs code that may read or write another's state."""
    if is_scripted(module):  # it takes no hook
        return False
    hooks = [*forward_pre_hooks(module).values(), *forward_hooks(module).values()]
    has_other_hooks = any(
        not str(getattr(hook, "__module__", "")).startswith("ddpnorm.") for hook in hooks
    )
    is_folded = hasattr(module, "bn")  # a convolution for quantization, which reads the statistics
    return has_other_hooks or "forward" in vars(module) or is_folded


def _pool_if_observer(module: nn.Module) -> None:
    # By name, since torchao has the same classes.
    if any(cls.__name__ in _OBSERVERS for cls in type(module).__mro__):
        for rule in ("min", "max"):
            if f"{rule}_val" not in rules_of(module):
                register_buffer_sync(module, f"{rule}_val", rule)
