"""A `DistributedDataParallel` that averages every backward."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch

from .._compat.ddp import Buckets, ManualDDP, refuse
from .averaging import Averager
from .backward import forget_failed_backward


class DistributedDataParallel(ManualDDP):
    """A drop-in for `torch.nn.parallel.DistributedDataParallel`, with the same constructor.

    After every backward, `.grad` is what one process would get from the mean of all ranks'
    losses, provided that all ranks run the same number of backwards. `autograd.grad` stays local.

    - Unused parameters need no flag and may differ by rank and by step, so
      `find_unused_parameters` and `static_graph` are accepted and change nothing.
    - The forward makes no collective. Unless buffer broadcast is off, buffers are synced as by
      `ddpnorm.sync_buffers` at the end of each backward that averages.
    - `no_sync` works around the forward, the backward or both.
    - `mixed_precision`, `delay_all_reduce_named_params` and `join` raise `NotImplementedError`.
    """

    def _take_over(self, buckets: Buckets) -> None:
        self._averager = Averager(self, buckets)

    def _before_module(self, inputs: object) -> None:
        forget_failed_backward()
        if torch.is_grad_enabled():
            self._averager.before_forward(inputs)

    def _after_module(self, outputs: object) -> None:
        if torch.is_grad_enabled():
            self._averager.after_forward(outputs)

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> AbstractContextManager[None]:
        """Not supported, unless `enable` is False."""
        return self.join_hook() if enable else nullcontext()

    def join_hook(self, **kwargs: Any) -> NoReturn:
        """Not supported."""
        refuse("join", "it needs a collective in every forward")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_averager"]  # Unpickling builds a new reducer, and takes it over.
        return state
