"""Spectral norm as a forward pre-hook, like `torch.nn.utils.spectral_norm`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._compat import layers
from .._compat.engine import NO_TASK, current_task
from ..ops.recomputed_weights import restore_after_backward
from ..ops.spectral_norm import spectral_norm as normalise
from .power_iteration import PowerIteration, default_dim, describe_convolution, require_initialised
from .spectral_keys import AcceptOtherKeys, drop_key_hooks

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class SpectralNorm(PowerIteration, layers.StockHook):
    u_first = False

    def __init__(self, name: str, n_power_iterations: int, dim: int, eps: float) -> None:
        self.name = name
        self._set_iteration(n_power_iterations, dim, eps)

    def attach(self, module: nn.Module) -> None:
        """Finish joining a module that has the weight, the vectors and this hook."""
        self._owner = weakref.ref(module)
        layers.prepend_load_hook(module, AcceptOtherKeys(self.name))

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        if is_dynamo_compiling():
            return setattr(module, self.name, self.compute_weight(module, module.training))
        name, cached = self.name, self._cached
        if nn.Module.__getattr__ is not layers.MODULE_GETATTR:
            _refuse_if_symbolic(module, name)
        tensors, training = layers.hooked_tensors(module, name), module.training
        if cached is None:
            weight = normalise(tensors, self.options(training), self._key)
        else:
            weight = cached.use(self, tensors, training, training)
        if current_task() != NO_TASK:
            restore_after_backward(module, name, weight)
        layers.set_weight(module, name, weight)

    def compute_weight(self, module: nn.Module, do_power_iteration: bool) -> Tensor:
        tensors = layers.hooked_tensors(module, self.name)
        if self._cached is None:
            return normalise(tensors, self.options(do_power_iteration), self._key)
        return self._cached.use(self, tensors, module.training, do_power_iteration)

    def remove(self, module: nn.Module) -> None:
        original, u, v = layers.hooked_tensors(module, self.name)
        weight = nn.Parameter(self.iterate(original, u, v, 0), original.requires_grad)
        for suffix in ("", "_u", "_v", "_orig"):
            delattr(module, self.name + suffix)
        setattr(module, self.name, weight)
        drop_key_hooks(module, self.name)
        layers.drop_stock_state_dict_hooks(module, self)

    def __deepcopy__(self, memo: dict[int, Any]) -> SpectralNorm:
        # After a forward the module's weight has a graph, and such a tensor can't be copied. A
        # module's hooks are copied before its weight, so this is the place to supply the copy.
        weight = getattr(self._owner(), self.name, None)
        if isinstance(weight, Tensor) and not weight.is_leaf:
            memo.setdefault(id(weight), weight.detach().clone())
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return clone

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_owner": self._owner()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        owner = state["_owner"]  # None if only a shallow copy of it has kept this hook
        self.__dict__.update(state, _owner=weakref.ref(self if owner is None else owner))


def spectral_norm(
    module: ModuleT,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
    *,
    target: float = 1.0,
    clip: bool = False,
    input_size: int | Sequence[int] | None = None,
) -> ModuleT:
    """`torch.nn.utils.spectral_norm`: divide the parameter `name` by its largest singular value.

    Args:
        module: The layer. It is changed in place, and returned.
        name: Which of its parameters.
        n_power_iterations: How many steps refine the estimate in each training call.
        eps: The least that the weight is divided by.
        dim: The weight's dimension of outputs. Defaults to 0, or 1 in a transposed convolution.
        target: The norm wanted.
        clip: Scale the weight only when its norm is above `target`.
        input_size: A convolution's spatial input size. With it, the norm is that of the
            convolution as an operator, and not that of its weight as a matrix.

    Example:
        >>> layer = ddpnorm.spectral_norm(nn.Linear(4, 2))
        >>> sorted(layer.state_dict())
        ['bias', 'weight_orig', 'weight_u', 'weight_v']
    """
    if _find(module, name) is not None:
        raise RuntimeError(f"Cannot register two spectral_norm hooks on the same parameter {name}")
    hook = SpectralNorm(name, n_power_iterations, default_dim(module) if dim is None else dim, eps)
    weight = layers.own_parameters(module).get(name, KeyError)
    if weight is KeyError:
        raise KeyError(f"expected {type(module).__name__} to have a parameter {name!r}")
    require_initialised(weight, name, ValueError)
    if not -weight.dim() <= hook.dim < weight.dim():
        raise RuntimeError(
            f"expected a dim of {name}, which has {weight.dim()}, but got {hook.dim}"
        )
    hook.dim %= weight.dim()
    hook._set_up(target, clip, describe_convolution(module, weight, input_size))
    u, v = hook.draw_vectors(weight)

    delattr(module, name)
    module.register_parameter(name + "_orig", weight)
    setattr(module, name, weight.data)  # so that initialisers still find it
    module.register_buffer(name + "_u", u)
    module.register_buffer(name + "_v", v)
    module.register_forward_pre_hook(hook)
    layers.register_stock_state_dict_hooks(module, hook)
    hook.attach(module)
    return module


def remove_spectral_norm(module: ModuleT, name: str = "weight") -> ModuleT:
    """`torch.nn.utils.remove_spectral_norm`: leave the normalised weight as a plain parameter.

    Args:
        module: A layer with the hook, ours or torch's. It is changed in place, and returned.
        name: Which of its parameters.

    Example:
        >>> layer = ddpnorm.remove_spectral_norm(ddpnorm.spectral_norm(nn.Linear(4, 2)))
        >>> sorted(layer.state_dict())
        ['bias', 'weight']
    """
    key = _find(module, name)
    if key is None:
        raise ValueError(f"spectral_norm of {name!r} not found in {module}")
    hooks = layers.forward_pre_hooks(module)
    adopt(hooks[key], module).remove(module)
    del hooks[key]
    return module


def adopt(hook: Any, module: nn.Module) -> SpectralNorm:
    """Turn a stock hook into ours, in place."""
    if type(hook) is layers.StockHook:
        hook.__class__ = SpectralNorm
        assert isinstance(hook, SpectralNorm)
        hook._set_up()
        hook.attach(module)
    return hook


def _refuse_if_symbolic(module: nn.Module, name: str) -> None:
    if isinstance(getattr(module, name + "_orig"), Proxy):
        raise RuntimeError(
            f"torch.fx can't trace into {type(module).__name__}'s spectral-norm hook. "
            "Make the module a leaf, or use ddpnorm.parametrizations.spectral_norm."
        )


def _find(module: nn.Module, name: str) -> int | None:
    for key, hook in layers.forward_pre_hooks(module).items():
        if isinstance(hook, layers.StockHook) and hook.name == name:
            return key
    return None
