"""The private classes behind torch's layers. Other code finds layers by testing for these."""

from collections.abc import Callable
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .private import find, found, warn_missing

_PARAMETRIZATION = "torch.nn.utils.parametrizations._SpectralNorm"
_HOOK = "torch.nn.utils.spectral_norm.SpectralNorm"
_FOR_OLD_FORMATS = (
    "torch.nn.utils.spectral_norm.SpectralNormStateDictHook",
    "torch.nn.utils.spectral_norm.SpectralNormLoadStateDictPreHook",
    "torch.nn.Module._register_state_dict_hook",
    "torch.nn.Module._register_load_state_dict_pre_hook",
)
_SaveHook, _LoadHook, _register_save_hook, _register_load_hook = map(find, _FOR_OLD_FORMATS)


class _AbsentParametrization(nn.Module):
    pass


class _AbsentHook:
    pass


if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as StockBatchNorm
    from torch.nn.modules.batchnorm import _NormBase as StockNormBase
    from torch.nn.utils.parametrizations import _SpectralNorm as StockParametrization
    from torch.nn.utils.spectral_norm import SpectralNorm as StockHook
else:
    # What the public classes have in common, whatever torch calls it.
    StockBatchNorm = next(c for c in nn.BatchNorm1d.__mro__ if issubclass(nn.BatchNorm2d, c))
    StockNormBase = next(c for c in nn.BatchNorm1d.__mro__ if issubclass(nn.InstanceNorm1d, c))
    StockParametrization = find(_PARAMETRIZATION) or _AbsentParametrization
    StockHook = find(_HOOK) or _AbsentHook

_StockInstanceNorm = next(c for c in nn.InstanceNorm1d.__mro__ if issubclass(nn.InstanceNorm2d, c))
MODULE_SETATTR = nn.Module.__setattr__
MODULE_GETATTR = nn.Module.__getattr__  # torch.fx replaces it while it traces
CALL_SLOT = "_compiled_call_impl"  # a module calls what is here in place of itself
SHARDED = "_is_fsdp_managed_module"
USUAL_NAMES = ("weight_orig", "weight_u", "weight_v")


def _allows_zero_eps() -> bool:
    """Newer torch refuses to train a batch norm with it."""
    try:
        nn.functional.batch_norm(torch.empty(0, 1, device="cpu"), None, None, training=True, eps=0)
    except ValueError:
        return False
    return True


ALLOWS_ZERO_EPS = _allows_zero_eps()


def warn_if_spectral_norms_are_hidden() -> None:
    for name in (_PARAMETRIZATION, _HOOK):
        if not found[name]:
            warn_missing(name, "it can't find torch's spectral norms of that kind in a model")


def is_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, _StockInstanceNorm)


def is_sharded(module: nn.Module) -> bool:
    """By either version of FSDP."""
    return SHARDED in module.__dict__


def has_no_forward(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def set_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    vars(module)["_buffers"] = buffers


def stored_buffers(module: nn.Module) -> list[Tensor]:
    """The module's own buffers that are in its `state_dict`."""
    own, unstored = module._buffers, module._non_persistent_buffers_set
    return [buffer for name, buffer in own.items() if buffer is not None and name not in unstored]


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """Torch can register a hook, but not list them."""
    return module._forward_pre_hooks


def spectral_hooks(module: nn.Module) -> list[Any]:
    """Torch's and ours."""
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, StockHook)]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def prepend_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Run `hook(module, state_dict, prefix, ...)` before the load hooks that `module` has."""
    handle = module.register_load_state_dict_pre_hook(hook)
    module._load_state_dict_pre_hooks.move_to_end(handle.id, last=False)  # type: ignore[attr-defined]


def drop_state_dict_hooks(module: nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """Remove save and load hooks without their handles. Torch keeps load hooks wrapped."""
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if unwanted(getattr(hook, "hook", hook)):
                del hooks[key]


def register_stock_state_dict_hooks(module: nn.Module, hook: StockHook) -> None:
    """These write the hook's format version, and migrate checkpoints from before it."""
    for name in (_HOOK, *_FOR_OLD_FORMATS):
        if not found[name]:
            return warn_missing(name, "spectral_norm's checkpoints carry no format version")
    _register_save_hook(module, _SaveHook(hook))
    _register_load_hook(module, _LoadHook(hook))


def drop_stock_state_dict_hooks(module: nn.Module, hook: StockHook) -> None:
    drop_state_dict_hooks(
        module, lambda other: type(other) in (_SaveHook, _LoadHook) and other.fn is hook
    )


def is_compiled(module: nn.Module) -> bool:
    """`module.compile()` leaves a function where `cached` puts a short cut, which isn't one."""
    is_wrapper = type(module).__name__ == "OptimizedModule"
    return is_wrapper or isinstance(module.__dict__.get(CALL_SLOT), FunctionType)


def forget_compiled_call(module: nn.Module) -> None:
    """Undo `module.compile()`."""
    vars(module).pop(CALL_SLOT, None)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Unlike named_parameters(), this lists those that are None or tied to another."""
    return module._parameters


# Module.__getattr__ takes a microsecond for each name. But it is needed where pruning, a
# parametrization or FSDP keeps a tensor elsewhere.


def batch_norm_tensors(module: Any, input: Tensor, residual: Any, mask: Any) -> tuple[Any, ...]:
    """The input, weight, bias, residual, mask, running mean and variance, and count of batches."""
    parameters, buffers = module._parameters, module._buffers
    try:
        mean, var = buffers["running_mean"], buffers["running_var"]
        weight, bias = parameters["weight"], parameters["bias"]
        return input, weight, bias, residual, mask, mean, var, buffers["num_batches_tracked"]
    except KeyError:
        state = module.running_mean, module.running_var, module.num_batches_tracked
        return input, module.weight, module.bias, residual, mask, *state


def hooked_tensors(module: Any, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The weight, `u` and `v` of the spectral-norm hook on the tensor `name`."""
    weight, u, v = USUAL_NAMES if name == "weight" else (f"{name}_orig", f"{name}_u", f"{name}_v")
    buffers = module._buffers
    try:
        return module._parameters[weight], buffers[u], buffers[v]
    except KeyError:
        return getattr(module, weight), getattr(module, u), getattr(module, v)


def parametrization_vectors(norm: Any) -> tuple[Tensor, Tensor] | None:
    """`u` and `v`. The spectral norm of a 1-D weight has none."""
    own = norm._buffers
    return (own["_u"], own["_v"]) if "_u" in own else None


def set_weight(module: nn.Module, name: str, weight: Tensor) -> None:
    """Set a plain attribute. Module.__setattr__ takes microseconds to find that it is one."""
    if type(module).__setattr__ is not MODULE_SETATTR:
        setattr(module, name, weight)
    else:
        module.__dict__[name] = weight
