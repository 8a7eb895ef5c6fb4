"""What every batch norm with running statistics shares."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat.layers import StockNormBase, own_tensors
from ..backends.interface import Running, Transform
from ..distributed.collectives import group_to_sync
from ..ops import state
from ..ops.batch_norm import batch_norm
from ..ops.replay import new_key

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class NormBase(StockNormBase):
    """Stock's parameters, buffers and checkpoint format, with our forward."""

    # fairscale's checkpoint would otherwise turn tracking off in the first run.
    disable_patch_batchnorm = True

    sync: bool
    process_group: ProcessGroup | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        sync: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:  # older torch has no such argument
            self.register_parameter("bias", None)
        self._set_up(sync, process_group)

    def _set_up(self, sync: bool, process_group: ProcessGroup | None) -> None:
        """Add all that a stock layer lacks."""
        self.sync = sync
        self.process_group = process_group
        self._key = new_key()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.affine:
            torch.nn.init.ones_(self.weight)
            if self.bias is not None:
                torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", sync=True" if self.sync else "")

    def __deepcopy__(self, memo: dict[int, Any]) -> NormBase:
        memo[id(self.process_group)] = self.process_group  # a group can be shared, but not copied
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__dict__.update(copy.deepcopy(self.__dict__, memo))
        clone._compiled_call_impl = None  # it is bound to the original
        return clone

    def _normalise(self, input: Tensor, transform: Transform) -> Tensor:
        buffers = own_tensors(self, (), _BUFFERS)
        now = state.read(self._key, buffers, self.training, write_only=True)
        (mean, var, batches), training, mode = now
        if (mean is None) != (var is None):
            raise (ValueError if training else RuntimeError)(
                "expected running_mean and running_var both to be None, or neither"
            )
        tracking = training and self.track_running_stats
        use_batch = training or mean is None
        group = group_to_sync(self.process_group) if self.sync and training else None
        running = None
        if mean is not None and var is not None and (tracking or not use_batch):
            momentum = 0.0 if self.momentum is None and batches is None else self.momentum
            running = Running(mean, var, batches if tracking else None, momentum)

        output = batch_norm(input, transform, running, use_batch, self.eps, group, mode)
        if tracking and batches is not None:
            # Stock counts a batch even if it has nothing to update, or nothing to update with.
            whole = group is None and transform.mask is None
            if mean is None or (whole and not torch.jit.is_tracing() and input.numel() == 0):
                batches.add_(1)
        state.write(buffers, now)
        return output
