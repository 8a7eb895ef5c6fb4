"""What a spectral norm adds to saving and loading: the other API's keys, and untrained vectors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._compat.modes import active_tracer, is_exporting, without_dispatch_modes
from .._compat.module import TorchParametrization, drop_state_dict_hooks, hooked_tensors
from .._compat.tensor import is_capturing, is_readable
from ..backends.interface import SpectralOptions, SpectralTensors
from ..backends.reference.sharded import whole
from ..ops.spectral_norm import spectral_norm

_ITERATIONS = 30


class AcceptOtherKeys:
    """A load hook that renames the other API's keys to those that the module has now."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        hooked = [f"{prefix}{self.name}_{part}" for part in ("orig", "u", "v")]
        listed = [
            f"{prefix}parametrizations.{self.name}.{part}" for part in ("original", "0._u", "0._v")
        ]
        chain: Any = getattr(getattr(module, "parametrizations", None), self.name, ())
        if len(chain) == 1 and isinstance(chain[0], TorchParametrization):
            if _rename(state_dict, hooked, listed) and not hasattr(chain[0], "_u"):
                for key in listed[1:]:  # a 1-D weight has no vectors here
                    state_dict.pop(key, None)
        elif hasattr(module, f"{self.name}_orig") and _rename(state_dict, listed, hooked):
            weight = state_dict[hooked[0]]
            if weight.dim() == 1:  # and so it saved none, but its singular vectors are plain to see
                state_dict.setdefault(hooked[1], nn.functional.normalize(weight, dim=0))
                state_dict.setdefault(hooked[2], weight.new_ones(1))


class UntrainedVectors:
    """Stands in for a hook's random vectors in eval mode, until it has trained or been loaded.

    The buffers keep their first draws, so that training starts where torch's would. As a
    `state_dict` hook, this object saves the vectors that the latest such call used instead.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.name, self.is_active = name, True
        self._first_u = hooked_tensors(module, name)[1].clone()
        self._used: tuple[Tensor, Tensor] | None = None
        module.register_state_dict_post_hook(self)
        module.register_load_state_dict_pre_hook(self.note_load)

    def __call__(
        self, module: nn.Module, state_dict: dict[str, Any], prefix: str, _: object
    ) -> None:
        if self.is_active and self._used is not None:
            for suffix, vector in zip("uv", self._used, strict=True):
                key = f"{prefix}{self.name}_{suffix}"
                state_dict[key] = vector.to(state_dict[key], copy=True)

    def note_load(
        self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any
    ) -> None:
        self.is_active &= f"{prefix}{self.name}_u" not in state_dict

    def substitute(self, tensors: SpectralTensors, options: SpectralOptions) -> SpectralTensors:
        """Return `tensors` with converged vectors, unless good ones were copied in by hand."""
        if is_compiling() or not is_readable(tensors.u) or is_exporting(tensors.u):
            return self._chosen(tensors, options)[0]
        with without_dispatch_modes():  # selective checkpointing expects the same operators twice
            chosen, were_copied_in = self._chosen(tensors, options)
            if not (active_tracer() or is_capturing(tensors.u)):
                self._used, self.is_active = (chosen.u, chosen.v), not were_copied_in
        return chosen

    def _chosen(
        self, tensors: SpectralTensors, options: SpectralOptions
    ) -> tuple[SpectralTensors, Tensor]:
        weight, u, v = tensors.weight.detach(), whole(tensors.u), whole(tensors.v)
        converged = SpectralTensors(weight, u.clone(), v.clone())

        def normalized(tensors: SpectralTensors, iterations: int) -> Tensor:
            dim, eps, operator = options.dim, options.eps, options.operator
            to_norm_1 = SpectralOptions(iterations, dim, False, eps, 1.0, False, operator)
            return spectral_norm(tensors, to_norm_1, None)

        given = normalized(SpectralTensors(weight, u, v), 0)
        exact = normalized(converged, _ITERATIONS)
        # DDP's broadcast also writes the vectors, but with another rank's draws. Those estimate
        # well under half of the norm.
        is_near = whole((exact * given.conj()).sum().real > given.abs().square().sum() / 2)
        were_copied_in = is_near & (u != self._first_u.to(u)).any()
        u = torch.where(were_copied_in, u, converged.u)
        v = torch.where(were_copied_in, v, converged.v)
        return SpectralTensors(tensors.weight, u, v), were_copied_in


def drop_our_state_dict_hooks(module: nn.Module, name: str) -> None:
    def is_ours(hook: Any) -> bool:
        owner = getattr(hook, "__self__", hook)
        return isinstance(owner, AcceptOtherKeys | UntrainedVectors) and owner.name == name

    drop_state_dict_hooks(module, is_ours)


def _rename(state_dict: dict[str, Any], old_keys: list[str], new_keys: list[str]) -> bool:
    if old_keys[0] not in state_dict or new_keys[0] in state_dict:
        return False
    for old, new in zip(old_keys, new_keys, strict=True):
        if old in state_dict:
            state_dict[new] = state_dict.pop(old)
    return True
