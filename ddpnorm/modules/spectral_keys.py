"""Lets either spectral norm load a checkpoint that the other saved."""

from typing import Any

from torch import nn

from .._compat.layers import StockParametrization, drop_state_dict_hooks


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
        if len(chain) == 1 and isinstance(chain[0], StockParametrization):
            if _rename(state_dict, hooked, listed) and not hasattr(chain[0], "_u"):
                for key in listed[1:]:  # a 1-D weight has no vectors here
                    state_dict.pop(key, None)
        elif hasattr(module, f"{self.name}_orig") and _rename(state_dict, listed, hooked):
            weight = state_dict[hooked[0]]
            if weight.dim() == 1:  # and so it saved none, but its singular vectors are plain to see
                state_dict.setdefault(hooked[1], nn.functional.normalize(weight, dim=0))
                state_dict.setdefault(hooked[2], weight.new_ones(1))


def drop_key_hooks(module: nn.Module, name: str) -> None:
    drop_state_dict_hooks(module, lambda h: isinstance(h, AcceptOtherKeys) and h.name == name)


def _rename(state_dict: dict[str, Any], old_keys: list[str], new_keys: list[str]) -> bool:
    if old_keys[0] not in state_dict or new_keys[0] in state_dict:
        return False
    for old, new in zip(old_keys, new_keys, strict=True):
        if old in state_dict:
            state_dict[new] = state_dict.pop(old)
    return True
