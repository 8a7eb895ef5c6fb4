"""`ddpnorm.DistributedDataParallel` under Hugging Face's Accelerate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import nn

from .adapters.optional import needs
from .distributed.parallel import DistributedDataParallel

with needs("accelerate", "Accelerate"):
    import accelerate

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):
    """Accelerate's `Accelerator`, which wraps models in `ddpnorm.DistributedDataParallel`.

    Args:
        *args: Those of `accelerate.Accelerator`.
        **kwargs: Likewise.

    Example:
        >>> accelerator = ddpnorm.accelerate.Accelerator()
        >>> model = accelerator.prepare(ddpnorm.convert(nn.BatchNorm1d(4), sync=True))
    """

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # It names torch's class in the middle of a long method, which has no hook.
        with mock.patch.object(nn.parallel, "DistributedDataParallel", DistributedDataParallel):
            return super().prepare_model(model, *args, **kwargs)

    @staticmethod
    @contextlib.contextmanager
    def trigger_sync_in_backward(model: nn.Module) -> Iterator[None]:
        """Average this block's backwards, even if their forwards ran under `no_sync`."""
        is_ours = isinstance(model, DistributedDataParallel)
        trigger = _averaging if is_ours else accelerate.Accelerator.trigger_sync_in_backward
        with trigger(model):
            yield


@contextlib.contextmanager
def _averaging(wrapper: Any) -> Iterator[None]:
    averager = wrapper._averager
    before = wrapper.require_backward_grad_sync, averager.overrides_no_sync
    wrapper.require_backward_grad_sync = averager.overrides_no_sync = True
    try:
        yield
    finally:
        wrapper.require_backward_grad_sync, averager.overrides_no_sync = before
