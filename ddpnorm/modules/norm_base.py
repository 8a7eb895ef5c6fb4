"""What every batch norm with running statistics shares."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat.layers import StockNormBase, forget_compiled_call
from ..backends.interface import Variant
from ..distributed.sync_batch_norm import sync_group_of
from ..distributed.synchronised import GUARD, UNKNOWN, identity_tensor
from ..ops.batch_norm import batch_norm, synchronised_batch_norm
from ..ops.replay import new_key


class NormBase(StockNormBase):
    """Stock's parameters, buffers and checkpoint format, with our forward."""

    # fairscale's checkpoint would otherwise turn tracking off in the first run.
    disable_patch_batchnorm = True

    sync: bool
    process_group: ProcessGroup | None
    _identity = UNKNOWN
    _identity_tensor: Tensor | None = None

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
        stock = (num_features, eps, momentum, affine, track_running_stats)
        super().__init__(*stock, device=device, dtype=dtype)
        if not bias:  # older torch has no such argument
            self.register_parameter("bias", None)
        self._set_up(sync, process_group)

    def _set_up(self, sync: bool, process_group: ProcessGroup | None) -> None:
        """Add all that a stock layer lacks."""
        self.sync = sync
        self.process_group = process_group
        self._key = new_key()

    def _take_down(self) -> None:
        for name in (
            "sync",
            "process_group",
            "_key",
            "_identity",
            "_identity_tensor",
            "_dimensions",
        ):
            vars(self).pop(name, None)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.affine:
            torch.nn.init.ones_(self.weight)
            if self.bias is not None:
                torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", sync=True" if self.sync else "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Move the identity too. It is no buffer, since nothing may save, cast or broadcast it."""
        if self._identity_tensor is not None:
            device = fn(self._identity_tensor).device
            self._identity_tensor = identity_tensor(self._identity[0], device)
        return super()._apply(fn, recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> NormBase:
        memo[id(self.process_group)] = self.process_group  # a group can be shared, but not copied
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__dict__.update(copy.deepcopy(self.__dict__, memo))
        forget_compiled_call(clone)  # it is bound to the original
        return clone

    def _normalise(self, tensors: Any, variant: Variant) -> Tensor:
        """`tensors` are from batch_norm_tensors()."""
        training, momentum = self.training, self.momentum
        mean, var, batches = tensors[5:]
        if (mean is None) != (var is None):
            raise (ValueError if training else RuntimeError)(
                "expected running_mean and running_var both to be None, or neither"
            )
        if not training:
            tensors, training = (*tensors[:7], None), mean is None
        elif not self.track_running_stats:
            tensors = (*tensors[:5], None, None, None)
        elif batches is None:
            momentum = momentum or 0.0
        if self.sync and self.training:
            guard = getattr(self, GUARD, None)  # which hides the layer's key from compiled code
            group = sync_group_of(self, self._key if guard is None else guard._calls_key)
            if group is not None:
                options = (training, momentum, self.eps, variant, group)
                return synchronised_batch_norm(tensors, options, self._key)
        return batch_norm(tensors, (training, momentum, self.eps, variant, None), self._key)
