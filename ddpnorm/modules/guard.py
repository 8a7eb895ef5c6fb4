"""Gives our guarantees to a forward that someone else wrote."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup
from torch.fx import Proxy

from .._compat.checkpoints import find_regions, may_be_in_checkpoint
from .._compat.ddp import own_buffers
from ..distributed.sync_batch_norm import sync_group_of
from ..distributed.synchronised import UNKNOWN
from ..ops import private_buffers
from ..ops.functional import Arguments, Redirect, stock_call
from ..ops.replay import new_key
from .norm_base import NormBase
from .symbolic import is_traced_root, record_call


class Guard:
    """One module's. It runs the forward on private buffers, with our `batch_norm` for torch's.

    A converted batch norm has a `sync` and a `process_group` of its own, which count instead.
    """

    sync = False
    process_group: ProcessGroup | None = None
    _identity = UNKNOWN
    _identity_tensor: Tensor | None = None

    def __init__(self, redirects: bool) -> None:
        self.redirects = redirects
        self._buffers_key, self._calls_key = new_key(), new_key()

    def __deepcopy__(self, memo: dict[int, Any]) -> Guard:
        clone = copy.copy(self)  # a group can be shared, but not copied
        clone._buffers_key, clone._calls_key = new_key(), new_key()
        return clone

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if args and isinstance(args[0], Proxy):
            if is_traced_root(module, args[0]) and not own_buffers(module):
                return forward(module, *args, **kwargs)
            return record_call(module, *args, **kwargs)

        def redirected() -> Any:
            if not self.redirects:
                return forward(module, *args, **kwargs)
            depth = _checkpoints_around()
            with Redirect(lambda arguments: self._batch_norm(module, depth, arguments)):
                if is_compiling() and isinstance(module, NormBase):
                    return _without_key(module, forward, args, kwargs)
                return forward(module, *args, **kwargs)

        return private_buffers.call(module, self._buffers_key, redirected)

    def _batch_norm(self, module: nn.Module, depth: int, arguments: Arguments) -> Tensor:
        settings = module if isinstance(module, NormBase) else self
        group = None
        if settings.sync and module.training and arguments.training:
            group = sync_group_of(settings, self._calls_key)
        if is_compiling():  # where the module's own buffers are private copies already
            is_own = any(arguments.running_mean is b for b in own_buffers(module).values())
            return stock_call(arguments, group, None if is_own else self._calls_key)
        if _checkpoints_around() == depth:
            return stock_call(arguments, group, self._calls_key)

        # That checkpoint's recomputation will call torch's function, so its first run must too.
        if group is not None:
            raise NotImplementedError(
                f"{type(module).__name__} calls F.batch_norm in a checkpoint of its own, where it "
                "can't be synchronised. Call ddpnorm.functional.batch_norm there, or protect the "
                "module that is checkpointed."
            )
        return F.batch_norm(*arguments)


def _without_key(layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """So that our own forward, too, takes a compiled graph's private copies as they are."""
    key, layer._key = layer._key, None
    try:
        return forward(layer, *args, **kwargs)
    finally:
        layer._key = key


def _checkpoints_around() -> int:
    return len(find_regions().recording) if not is_compiling() and may_be_in_checkpoint() else 0
