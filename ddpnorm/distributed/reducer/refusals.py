"""What torch's wrapper offers and ours can't do, each with its reason."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from ..._compat import describe_missing
from ..._compat.distributed import missing_for_wrapper, python_reducer
from ..._compat.tensor import has_optimizer_in_backward

_USE_TORCHS = "Use torch's DDP, under which ddpnorm's layers work too"
_OWN_HOOKS = "it reduces gradients from hooks of its own"
_EARLY_STEP = "it would step on gradients that are incomplete"

_REASONS = {
    "mixed_precision": _OWN_HOOKS,
    "delay_all_reduce_named_params": _OWN_HOOKS,
    "param_to_hook_all_reduce": _OWN_HOOKS,
    "compiled autograd": "it moves hooks away from their accumulations",
    "require_manual_backward_finalization": "each backward ends by syncing buffers",
    "_register_buffer_comm_hook": "its hook runs in the forward",
    "_register_fused_optim": _EARLY_STEP,
    "_apply_optimizer_in_backward": _EARLY_STEP,
    "ZeroRedundancyOptimizer(overlap_with_ddp=True)": _EARLY_STEP,
    "an optimizer step inside the backward": "the gradients are not averaged until it ends",
}
# By the module that a communication hook comes from.
_STEPPING_HOOKS = {
    "ddp_zero_hook": "ZeroRedundancyOptimizer(overlap_with_ddp=True)",
    "optimizer_overlap_hooks": "_register_fused_optim",
}


def refuse(option: str, reason: str | None = None, advice: str = _USE_TORCHS) -> NoReturn:
    raise NotImplementedError(
        f"ddpnorm.DistributedDataParallel does not support {option}: "
        f"{reason or _REASONS[option]}. {advice}."
    )


def check_options(module: nn.Module, options: dict[str, Any]) -> None:
    if missing_for_wrapper:
        refuse("this release of torch", describe_missing(missing_for_wrapper[0]))
    for name, value in options.items():
        if name in _REASONS and value is not None:
            refuse(name)
    if any(map(has_optimizer_in_backward, module.parameters())):
        refuse("_apply_optimizer_in_backward")
    if setting := python_reducer():
        refuse(f"optimize_ddp={setting!r}", _OWN_HOOKS)
    if options.get("skip_all_reduce_unused_params"):
        warnings.warn(
            "skip_all_reduce_unused_params has no effect: ranks may use different parameters under "
            "ddpnorm.DistributedDataParallel, so it sends every bucket",
            stacklevel=3,
        )


def check_comm_hook(hook: Callable[..., Any]) -> None:
    source = str(getattr(hook, "__module__", "")).rpartition(".")[2]
    if source in _STEPPING_HOOKS:
        refuse(_STEPPING_HOOKS[source])
