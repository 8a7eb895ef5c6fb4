"""What every batch norm with running statistics shares."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat.layers import StockNormBase
from ..backends.interface import Running, Transform
from ..distributed.collectives import group_to_sync
from ..ops import state
from ..ops.batch_norm import batch_norm
from ..ops.checks import check_batch, check_batch_size
from ..ops.replay import new_key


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

    def _transform(self, input: Tensor, operand: Any) -> Transform:
        """What follows the standardisation, given the forward's second argument."""
        raise NotImplementedError

    def _normalise(self, input: Tensor, operand: Any, masked: bool = False) -> Tensor:
        self._check_input_dim(input)
        buffers = (self.running_mean, self.running_var, self.num_batches_tracked)
        now = state.read(self._key, buffers, self.training, write_only=True)
        mean, var, batches = now.buffers
        if (mean is None) != (var is None):
            raise (ValueError if now.training else RuntimeError)(
                "expected running_mean and running_var both to be None, or neither"
            )
        tracking = now.training and self.track_running_stats
        use_batch = now.training or mean is None
        group = group_to_sync(self.process_group) if self.sync and now.training else None
        running = None
        if mean is not None and var is not None and (tracking or not use_batch):
            momentum = 0.0 if self.momentum is None and batches is None else self.momentum
            running = Running(mean, var, batches if tracking else None, momentum)

        empty = False
        if not torch.jit.is_tracing():  # there, sizes are tensors
            if use_batch and group is None and not masked:  # the host knows the count
                check_batch_size(input)
                empty = input.numel() == 0
            check_batch(input, running, use_batch, self.eps)
        transform = self._transform(input, operand)  # after the checks: it may call other layers
        output = batch_norm(input, transform, running, use_batch, self.eps, group, now.mode)
        # Stock counts a batch even if it has nothing to update, or nothing to update with.
        if tracking and batches is not None and (mean is None or empty):
            batches.add_(1)
        state.write(buffers, now)
        return output
