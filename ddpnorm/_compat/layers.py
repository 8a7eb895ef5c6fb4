"""The private classes behind torch's layers. Other code finds layers by testing for these."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as StockBatchNorm
from torch.nn.modules.batchnorm import _NormBase as StockNormBase
from torch.nn.utils.parametrizations import _SpectralNorm as StockParametrization
from torch.nn.utils.spectral_norm import SpectralNorm as StockHook
from torch.nn.utils.spectral_norm import SpectralNormLoadStateDictPreHook as StockLoadHook
from torch.nn.utils.spectral_norm import SpectralNormStateDictHook as StockSaveHook

__all__ = [
    "ALLOWS_ZERO_EPS",
    "StockBatchNorm",
    "StockHook",
    "StockLoadHook",
    "StockNormBase",
    "StockParametrization",
    "StockSaveHook",
    "drop_state_dict_hooks",
    "forward_pre_hooks",
    "has_forward_hooks",
    "is_symbolic",
    "own_parameters",
    "own_tensors",
    "prepend_load_hook",
    "register_stock_state_dict_hooks",
    "set_weight",
]

_MODULE_GETATTR = nn.Module.__getattr__

# Newer torch refuses to train a batch norm with eps=0. The refusal's wording gives it away.
ALLOWS_ZERO_EPS = "eps must be positive" not in str(nn.functional.batch_norm.__code__.co_consts)


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """Torch can register a hook, but not list them."""
    return module._forward_pre_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def prepend_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Run `hook(module, state_dict, prefix, ...)` before the load hooks that `module` has."""
    handle = module._register_load_state_dict_pre_hook(hook, with_module=True)
    module._load_state_dict_pre_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


def drop_state_dict_hooks(module: nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """Remove save and load hooks without their handles. Torch keeps load hooks wrapped."""
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if unwanted(getattr(hook, "hook", hook)):
                del hooks[key]


def register_stock_state_dict_hooks(module: nn.Module, hook: StockHook) -> None:
    """These write the hook's format version, and migrate checkpoints from before it."""
    module._register_state_dict_hook(StockSaveHook(hook))
    module._register_load_state_dict_pre_hook(StockLoadHook(hook))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Unlike named_parameters(), this lists those that are None or tied to another."""
    return module._parameters


def own_tensors(module: nn.Module, parameters: Sequence[str], buffers: Sequence[str]) -> list[Any]:
    """These attributes of `module`, in a fraction of the time that Module.__getattr__ takes."""
    found = []
    for store, names in ((module._parameters, parameters), (module._buffers, buffers)):
        for name in names:  # pruning, a parametrization or FSDP may keep one elsewhere
            found.append(store[name] if name in store else getattr(module, name))
    return found


def is_symbolic(module: nn.Module, name: str) -> bool:
    """Whether torch.fx stands in for this parameter. It does so by replacing __getattr__."""
    if torch.compiler.is_compiling() or nn.Module.__getattr__ is _MODULE_GETATTR:
        return False
    return isinstance(getattr(module, name), torch.fx.Proxy)


def set_weight(module: nn.Module, name: str, weight: Tensor) -> None:
    """Set a plain attribute. Module.__setattr__ takes microseconds to find that it is one."""
    if torch.compiler.is_compiling() or type(module).__setattr__ is not nn.Module.__setattr__:
        setattr(module, name, weight)
    else:
        module.__dict__[name] = weight
