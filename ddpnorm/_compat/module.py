"""Torch's private layer classes, and the private dicts in which a module keeps things."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn

from . import find, found, warn_missing

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_PARAMETRIZATION = "torch.nn.utils.parametrizations._SpectralNorm"
_HOOK = "torch.nn.utils.spectral_norm.SpectralNorm"


_FOR_OLD_FORMATS = (
    "torch.nn.utils.spectral_norm.SpectralNormStateDictHook",
    "torch.nn.utils.spectral_norm.SpectralNormLoadStateDictPreHook",
    "torch.nn.Module._register_load_state_dict_pre_hook",  # the public one passes the module too
)
_SaveHook, _LoadHook, _register_load_hook = map(find, _FOR_OLD_FORMATS)


class _AbsentParametrization(nn.Module):
    pass


class _AbsentHook:
    pass


if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as TorchBatchNorm
    from torch.nn.modules.batchnorm import _NormBase as TorchNormBase
    from torch.nn.utils.parametrizations import _SpectralNorm as TorchParametrization
    from torch.nn.utils.spectral_norm import SpectralNorm as TorchHook
else:
    # What the public classes have in common, whatever torch calls it.
    TorchBatchNorm = next(c for c in nn.BatchNorm1d.__mro__ if issubclass(nn.BatchNorm2d, c))
    TorchNormBase = next(c for c in nn.BatchNorm1d.__mro__ if issubclass(nn.InstanceNorm1d, c))
    TorchParametrization = find(_PARAMETRIZATION) or _AbsentParametrization
    TorchHook = find(_HOOK) or _AbsentHook

_TorchInstanceNorm = next(c for c in nn.InstanceNorm1d.__mro__ if issubclass(nn.InstanceNorm2d, c))
_MODULE_SETATTR = nn.Module.__setattr__
# What torch keeps in every module for its own use.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
MODULE_GETATTR = nn.Module.__getattr__  # torch.fx replaces it while it traces


def _allows_zero_eps() -> bool:
    """Return whether this torch trains a batch norm with an eps of 0. Newer ones refuse."""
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
    return isinstance(module, _TorchInstanceNorm)


def is_sharded(module: nn.Module) -> bool:
    """Return whether either version of FSDP manages this module."""
    return "_is_fsdp_managed_module" in module.__dict__


def awaits_initialization(module: nn.Module) -> bool:
    """Return whether this is a lazy module that has yet to make and fill its tensors."""
    return "_initialize_hook" in module.__dict__


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def structure_of(module: nn.Module) -> tuple[Any, ...]:
    """Return the containers that a call may change, beside those of buffers and parameters."""
    return (
        module._modules,
        module._non_persistent_buffers_set,
        module._forward_pre_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks,
        module._forward_hooks_with_kwargs,
    )


def stored_buffers(module: nn.Module) -> list[Tensor]:
    """Return the module's own buffers that are in its `state_dict`."""
    own, unstored = module._buffers, module._non_persistent_buffers_set
    return [buffer for name, buffer in own.items() if buffer is not None and name not in unstored]


def forward_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """Return a module's forward pre-hooks, which torch has no way to list."""
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def spectral_hooks(module: nn.Module) -> list[Any]:
    """Return a module's spectral-norm hooks, torch's and ours."""
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, TorchHook)]


def hooked_vector_names(module: nn.Module) -> list[str]:
    """Return the names of the buffers that hold `u` and `v` for a module's spectral-norm hooks."""
    return [hook.name + end for hook in spectral_hooks(module) for end in ("_u", "_v")]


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


def register_torch_state_dict_hooks(module: nn.Module, hook: TorchHook) -> None:
    """Add torch's hooks, which save the format's version and migrate older checkpoints."""
    for name in (_HOOK, *_FOR_OLD_FORMATS):
        if not found[name]:
            return warn_missing(name, "spectral_norm's checkpoints carry no format version")
    module.register_state_dict_post_hook(_SaveHook(hook))
    _register_load_hook(module, _LoadHook(hook))


def drop_torch_state_dict_hooks(module: nn.Module, hook: TorchHook) -> None:
    drop_state_dict_hooks(
        module, lambda other: type(other) in (_SaveHook, _LoadHook) and other.fn is hook
    )


def parametrization_vectors(norm: Any) -> tuple[Tensor, Tensor] | None:
    """Return `u` and `v`, or None for the spectral norm of a 1-D weight."""
    own = norm._buffers
    return (own["_u"], own["_v"]) if "_u" in own else None


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Return `root.modules()` in another order, several times faster, by building no names."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        if children := module._modules:
            for child in children.values():
                if (key := id(child)) not in seen:
                    seen.add(key)
                    found.append(child)  # type: ignore[arg-type]
    return found


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict of a module's own buffers, with those that are None."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Return a module's parameters by name, with those that are None or tied to another."""
    return module._parameters


def is_compiled(module: nn.Module) -> bool:
    return is_compile_wrapper(module) or getattr(module, "_compiled_call_impl", None) is not None


def is_wrapper(module: nn.Module) -> bool:
    """Return whether this is one of torch's modules that only run another."""
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    return is_parallel or is_compile_wrapper(module)


def is_compile_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def is_scripted(module: nn.Module) -> bool:
    """Return whether this is TorchScript, which keeps its tensors outside Python's dicts."""
    return not isinstance(module._buffers, dict)


def is_attention_output(module: nn.Module) -> bool:
    """Return whether this is of the class that `nn.MultiheadAttention` makes its `out_proj` of."""
    return any(cls.__name__ == "NonDynamicallyQuantizableLinear" for cls in type(module).__mro__)


# Module.__getattr__ takes a microsecond for each name, so these try the dicts first. It is needed
# where pruning, a parametrization or FSDP keeps a tensor elsewhere.


def batch_norm_state(module: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Return the weight, bias, running mean and variance, and number of batches."""
    parameters, buffers = module._parameters, module._buffers
    try:
        mean, var = buffers["running_mean"], buffers["running_var"]
        return parameters["weight"], parameters["bias"], mean, var, buffers["num_batches_tracked"]
    except KeyError:
        statistics = module.running_mean, module.running_var, module.num_batches_tracked
        return module.weight, module.bias, *statistics


def hooked_tensors(module: Any, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weight, `u` and `v` of the spectral-norm hook on the tensor `name`."""
    weight, u, v = _WEIGHT_NAMES if name == "weight" else (f"{name}_orig", f"{name}_u", f"{name}_v")
    buffers = module._buffers
    try:
        return module._parameters[weight], buffers[u], buffers[v]
    except KeyError:
        return getattr(module, weight), getattr(module, u), getattr(module, v)


_WEIGHT_NAMES = ("weight_orig", "weight_u", "weight_v")


def set_weight(module: nn.Module, name: str, weight: Tensor) -> None:
    """Set a plain attribute. Module.__setattr__ takes microseconds to find that it is one."""
    if type(module).__setattr__ is not _MODULE_SETATTR:
        setattr(module, name, weight)
    else:
        module.__dict__[name] = weight
