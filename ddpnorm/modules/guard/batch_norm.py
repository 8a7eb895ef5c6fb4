"""Runs a protected module's `F.batch_norm` on our kernels, and on all ranks' batch if asked."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._compat.module import own_buffers
from ...distributed.sync_batch_norm import sync_group_of
from ...distributed.sync_layers import GUARD
from ...ops.functional import BatchNormArguments, functional_batch_norm
from ..norm_base import NormBase


def redirected_batch_norm(
    module: nn.Module, arguments: BatchNormArguments, is_repeatable: bool = True
) -> Tensor:
    """`is_repeatable` is False if a recomputation of this call would go to torch's function."""
    guard = getattr(module, GUARD)
    settings = module if isinstance(module, NormBase) else guard
    if not guard.redirects:
        return F.batch_norm(*arguments)
    group = None
    if settings.sync and module.training and arguments.training:
        group = sync_group_of(settings, guard._calls_key)
    if is_compiling():  # where the module's own buffers are copies already
        is_own = any(arguments.running_mean is b for b in own_buffers(module).values())
        return functional_batch_norm(arguments, group, None if is_own else guard._calls_key)
    if is_repeatable:
        return functional_batch_norm(arguments, group, guard._calls_key)
    if group is not None:
        raise NotImplementedError(
            f"{type(module).__name__} calls F.batch_norm in an autograd.Function, where it can't "
            "be synchronized. Call ddpnorm.functional.batch_norm there, or move the call into a "
            "method of the module."
        )
    return F.batch_norm(*arguments)
