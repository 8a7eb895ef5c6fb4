"""Spectral norm as a forward pre-hook, like `torch.nn.utils.spectral_norm`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._compat import found, warn_missing
from .._compat.autograd import ENGINE, NO_TASK, callback_of_task, current_task
from .._compat.module import (
    MODULE_GETATTR,
    ModuleT,
    TorchHook,
    drop_torch_state_dict_hooks,
    forward_pre_hooks,
    hooked_tensors,
    is_attention_output,
    own_parameters,
    prepend_load_hook,
    register_torch_state_dict_hooks,
    set_weight,
)
from ..backends.interface import SpectralTensors
from ..ops import spectral_norm as ops
from .spectral_base import PowerIteration, default_dim, describe_convolution, require_initialized
from .spectral_keys import AcceptOtherKeys, UntrainedVectors, drop_our_state_dict_hooks

ATTENTION_OUTPUT = (
    "nn.MultiheadAttention uses its out_proj's weight without calling out_proj, so a spectral-norm "
    "hook there would never run, and the weight would never train. Use "
    "ddpnorm.parametrizations.spectral_norm"
)


class SpectralNorm(PowerIteration, TorchHook):
    u_first = False
    _untrained: UntrainedVectors | None = None

    def __init__(self, name: str, n_power_iterations: int, dim: int, eps: float) -> None:
        self.name = name
        self._set_iteration(n_power_iterations, dim, eps)

    def attach(self, module: nn.Module) -> None:
        """Finish joining a module that has the weight, the vectors and this hook."""
        self._owner = weakref.ref(module)
        prepend_load_hook(module, AcceptOtherKeys(self.name))

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        if is_dynamo_compiling():
            return setattr(module, self.name, self.compute_weight(module, module.training))
        if nn.Module.__getattr__ is not MODULE_GETATTR:
            _refuse_if_symbolic(module, self.name)
        if self._cached is None and (self._untrained is None or not self._untrained.is_active):
            tensors = hooked_tensors(module, self.name)  # the usual call, by the shortest way
            weight = ops.spectral_norm(tensors, self.bare_options(module.training), self._key)
        else:
            weight = self.compute_weight(module, module.training)
        if current_task() != NO_TASK:
            _restore_after_backward(module, self.name, weight)
        set_weight(module, self.name, weight)

    def compute_weight(self, module: nn.Module, do_power_iteration: bool) -> Tensor:
        if self._cached is not None:
            tensors = SpectralTensors(*hooked_tensors(module, self.name))
            return self._cached.use(self, tensors, module.training, do_power_iteration)
        tensors = self.tensors_for(module, do_power_iteration)
        return ops.spectral_norm(tensors, self.options(do_power_iteration), self._key)

    def tensors_for(self, module: nn.Module, iterates: bool) -> SpectralTensors:
        """Return the weight, and the vectors that a call is to start from."""
        tensors, untrained = SpectralTensors(*hooked_tensors(module, self.name)), self._untrained
        if untrained is None:
            return tensors
        if iterates:
            untrained.is_active = False  # without reading it, on which Dynamo would guard
        elif untrained.is_active:
            return untrained.substitute(tensors, self.options(False))
        return tensors

    def remove(self, module: nn.Module) -> None:
        tensors = self.tensors_for(module, iterates=False)
        weight = nn.Parameter(self.iterate(tensors, 0), tensors.weight.requires_grad)
        for suffix in ("", "_u", "_v", "_orig"):
            delattr(module, self.name + suffix)
        setattr(module, self.name, weight)
        drop_our_state_dict_hooks(module, self.name)
        drop_torch_state_dict_hooks(module, self)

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
    if is_attention_output(module):
        raise TypeError(ATTENTION_OUTPUT)
    hook = SpectralNorm(name, n_power_iterations, default_dim(module) if dim is None else dim, eps)
    if name not in own_parameters(module):
        raise KeyError(f"expected {type(module).__name__} to have a parameter {name!r}")
    weight = own_parameters(module)[name]
    require_initialized(weight, name, ValueError)
    if not -weight.dim() <= hook.dim < weight.dim():
        raise RuntimeError(
            f"expected a dim of {name}, which has {weight.dim()}, but got {hook.dim}"
        )
    hook.dim %= weight.dim()
    hook._set_up(target, clip, describe_convolution(module, weight, input_size))
    u, v = hook.draw_vectors(weight)

    delattr(module, name)
    module.register_parameter(name + "_orig", weight)
    setattr(module, name, weight.data)  # so that initializers still find it
    module.register_buffer(name + "_u", u)
    module.register_buffer(name + "_v", v)
    module.register_forward_pre_hook(hook)
    register_torch_state_dict_hooks(module, hook)
    hook.attach(module)
    if not u.is_meta:
        hook._untrained = UntrainedVectors(module, name)
    return module


def remove_spectral_norm(module: ModuleT, name: str = "weight") -> ModuleT:
    """`torch.nn.utils.remove_spectral_norm`: leave the normalized weight as a plain parameter.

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
    hooks = forward_pre_hooks(module)
    adopt(hooks[key], module).remove(module)
    del hooks[key]
    return module


def adopt(hook: Any, module: nn.Module) -> SpectralNorm:
    """Turn torch's hook into ours, in place."""
    if type(hook) is TorchHook:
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
    for key, hook in forward_pre_hooks(module).items():
        if isinstance(hook, TorchHook) and hook.name == name:
            return key
    return None


class _Displaced:
    """The weights that one backward's recomputations have replaced, which it puts back."""

    def __init__(self) -> None:
        self.weights: dict[tuple[int, str], tuple[nn.Module, Any, Tensor]] = {}

    def __call__(self) -> None:
        while self.weights:
            (_, name), (module, original, recomputed) = self.weights.popitem()
            if getattr(module, name, None) is recomputed:
                set_weight(module, name, original)

    __del__ = __call__  # for a backward that raises


def _restore_after_backward(module: nn.Module, name: str, recomputed: Tensor) -> None:
    """Arrange for the weight that `recomputed` is about to replace to return after the backward."""
    if not found[ENGINE]:
        return warn_missing(ENGINE, "a checkpoint's backward replaces a hooked weight")
    displaced = callback_of_task(_Displaced)
    earlier = displaced.weights.get((id(module), name))
    original = getattr(module, name) if earlier is None else earlier[1]
    displaced.weights[id(module), name] = module, original, recomputed
