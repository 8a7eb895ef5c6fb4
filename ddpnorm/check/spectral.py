"""Finds spectral norms that don't divide by their weight's norm."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from .._compat.module import (
    TorchParametrization,
    all_modules,
    hooked_tensors,
    is_compiled,
    is_scripted,
    parametrization_vectors,
    spectral_hooks,
)
from .._compat.tensor import address, first_unusual
from ..backends.interface import SpectralOptions
from ..backends.reference.spectral_norm import normalized_and_saved
from ..ops.checkpoint import is_recomputing
from .inspection import Call, Inspection, is_due
from .kinds import RECALIBRATE
from .names import is_rehearsal, is_running

# How far the norm may be above its estimate. Vectors that are being trained lag, most at first.
_LIMIT, _LIMIT_IN_TRAINING = 1.1, 2.0
_ITERATIONS = 15
_PARAMETRIZE = "ddpnorm.parametrizations.spectral_norm(layer)  # in place of the hook"
_PRODUCTS = ("linear", "conv", "matmul", "mm", "einsum", "embedding", "multi_head_attention")
_WATCHED_CALLS = 3


class StaleVectors(Inspection):
    """Finds a spectral norm in eval mode whose estimate is well below its weight's norm."""

    subject = "spectral norms in eval mode"

    def start(self) -> None:
        self._trained = weakref.WeakKeyDictionary[Any, Any]()
        self._evaluations = weakref.WeakKeyDictionary[Any, int]()

    def before(self, call: Call) -> None:
        module = call.module
        for hook in spectral_hooks(module):
            untrained = getattr(hook, "_untrained", None)  # which converges vectors of its own
            if module.training or not (untrained and untrained.is_active):
                self._see(module, hook, hooked_tensors(module, hook.name))
        if isinstance(module, TorchParametrization):
            vectors = parametrization_vectors(module)
            if vectors and not is_running("register_parametrization"):
                self._see(module, module, (call.args[0], *vectors))

    def _see(self, module: nn.Module, norm: Any, tensors: tuple[Tensor, ...]) -> None:
        if module.training:
            self._trained[norm] = weakref.ref(tensors[1])
            return
        count = self._evaluations[norm] = self._evaluations.get(norm, 0) + 1
        if not is_due(count) or first_unusual(tensors) or is_rehearsal():
            return
        estimate, exact = _sigma(norm, tensors, 0), _sigma(norm, tensors, _ITERATIONS)
        is_live = norm in self._trained or self._is_copied(tensors[1])
        if exact > estimate * (_LIMIT_IN_TRAINING if is_live else _LIMIT):
            detail = f"it divides by {estimate:.3g}, and the norm is {exact:.3g}"
            fix = f"{RECALIBRATE}  # before eval. Without batch norms, batches may be []."
            self.findings.add("stale", module, detail, abs(exact / estimate - 1), fix)

    def _is_copied(self, u: Tensor) -> bool:
        """Return whether `u` equals that of a layer in training, as a moving average's may."""
        others = [other() for other in self._trained.values()]
        return any(
            other is not None
            and (other.shape, other.device) == (u.shape, u.device)
            and u.equal(other.to(u.dtype))
            for other in others
        )


@torch.no_grad()
def _sigma(norm: Any, tensors: tuple[Tensor, ...], iterations: int) -> float:
    weight, u, v = (tensor.detach().clone() for tensor in tensors)
    operator = getattr(norm, "convolution", None)
    options = SpectralOptions(iterations, norm.dim, False, 0.0, operator=operator)
    scale = normalized_and_saved(weight, u, v, options)[1][-2]
    return float(1 / scale.real) or math.ulp(0)


class IdleHooks(Inspection):
    """Finds a weight that is used before its hook has run, and so is the bare parameter."""

    subject = "spectral norms' hooks"

    def start(self) -> None:
        self._have_run = weakref.WeakSet[Any]()
        self._calls = weakref.WeakKeyDictionary[nn.Module, int]()

    def before(self, call: Call) -> None:
        model = call.module
        self._have_run.update(spectral_hooks(model))
        # The mode would turn a transformer's inference path off, and so change its rounding.
        if call.outer is not None or not (model.training or torch.is_grad_enabled()):
            return
        self._calls[model] = self._calls.get(model, 0) + 1
        if self._calls[model] > _WATCHED_CALLS or is_recomputing():
            return
        modules = [module for module in all_modules(model) if not is_scripted(module)]
        idle = {
            address(weight): (module, hook)
            for module in modules
            for hook in spectral_hooks(module)
            if hook not in self._have_run
            and type(weight := vars(module).get(hook.name)) is Tensor
            and not weight.requires_grad
        }
        if idle and not any(map(is_compiled, modules)):
            call.notes["mode"] = _Products(self, idle).__enter__()

    def after(self, call: Call, output: object) -> None:
        if "mode" in call.notes:
            call.notes["mode"].__exit__(None, None, None)

    def note_use(self, values: list[Any], idle: dict[int, tuple[nn.Module, Any]]) -> None:
        for value in values:
            is_bare = type(value) is Tensor and not value.requires_grad
            if is_bare and (found := idle.get(address(value) or -1)):
                module, hook = found
                if hook not in self._have_run:
                    detail = f"{hook.name} gets no gradient"
                    self.findings.add("idle hook", module, detail, 1.0, _PARAMETRIZE)


class _Products(TorchFunctionMode):
    def __init__(self, owner: IdleHooks, idle: dict[int, tuple[nn.Module, Any]]) -> None:
        super().__init__()
        self._owner, self._idle = owner, idle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        if not is_compiling() and name.startswith(_PRODUCTS):
            self._owner.safely(self._owner.note_use, [*args, *kwargs.values()], self._idle)
        return func(*args, **kwargs)
