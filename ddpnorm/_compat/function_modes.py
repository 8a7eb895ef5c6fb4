"""What a TorchFunctionMode needs to know: which modes are on, and what a function writes."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from . import find_or_warn
from .tensor import tensors_in

function_modes: Callable[[], list[Any]] = find_or_warn(
    "torch.overrides._get_current_function_mode_stack",
    list,
    "protect misses a checkpoint of a function that isn't a module's method",
)

_OPERATORS = "add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift"
_is_in_place = functools.cache(re.compile(f".*[^_]_|__(set|setitem|i({_OPERATORS}))__").fullmatch)
# These write to arguments without saying so in their names.
_updates_statistics = functools.cache(
    re.compile("batch_norm|instance_norm|moving_avg_obs|rrelu_with_noise").search
)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "call").partition(".")[0]


def written_tensors(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that one of torch's functions may write."""
    name = name_of(function)
    if _is_in_place(name) or kwargs.get("inplace"):
        return tensors_in(args[:1] or list(kwargs.values())[:1])
    if "out" in kwargs:
        return tensors_in(kwargs["out"])
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return tensors_in(args[1:2])
    if function is F.batch_norm:  # which passes only these two and the input by position
        return tensors_in(args[1:3] if kwargs.get("training") else ())
    return tensors_in((args[1:], kwargs)) if _updates_statistics(name) else []


def is_torchs_function(function: Any) -> bool:
    """Return False for an operator or another library's function, which may write anything."""
    module = getattr(function, "__module__", None) or "torch"  # a tensor's methods have none
    return module.partition(".")[0] == "torch" and not module.startswith("torch._ops")
