"""What every batch norm with running statistics shares."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup
from torch.fx import Proxy, Tracer
from torch.nn.utils import parametrize

from .._compat.module import TorchNormBase, batch_norm_state, has_forward_hooks
from ..backends.interface import Maybe, Unnamed, Variant
from ..distributed.sync_batch_norm import sync_group_of
from ..distributed.sync_layers import BOOKKEEPING, GUARD, UNKNOWN, make_tag_inputs
from ..ops.batch_norm import batch_norm
from ..ops.checkpoint import new_key
from .fusion import Fusion


class NormBase(TorchNormBase):
    """Torch's parameters, buffers and checkpoint format for a batch norm, with our forward."""

    # fairscale's checkpoint would otherwise turn tracking off in the first run.
    disable_patch_batchnorm = True

    sync: bool
    process_group: ProcessGroup | None
    _fusion: Fusion | None = None
    _identity = UNKNOWN
    _layer_number: Tensor | None = None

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
        usual = (num_features, eps, momentum, affine, track_running_stats)
        super().__init__(*usual, device=device, dtype=dtype)
        if not bias:  # older torch has no such argument
            self.register_parameter("bias", None)
        self._set_up(sync, process_group)

    def _set_up(self, sync: bool, process_group: ProcessGroup | None) -> None:
        """Add all that torch's layer lacks."""
        self.sync = sync
        self.process_group = process_group
        self._key = new_key()
        if sync:
            make_tag_inputs(self)

    def _take_down(self) -> None:
        for name in ("sync", "process_group", "_dimensions", *BOOKKEEPING):
            vars(self).pop(name, None)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.affine:
            torch.nn.init.ones_(self.weight)
            if self.bias is not None:
                torch.nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        fusion = self._fusion.describe() if self._fusion else ""
        return super().extra_repr() + (", sync=True" if self.sync else "") + fusion

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Move the tag's inputs too. As buffers they would be saved, cast and broadcast."""
        if self._layer_number is not None:
            make_tag_inputs(self, fn(self._layer_number).device)
        return super()._apply(fn, recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> NormBase:
        memo[id(self.process_group)] = self.process_group  # a group can be shared, but not copied
        clone = memo[id(self)] = type(self).__new__(type(self))
        cls: Any = parametrize.type_before_parametrizations(self)  # torch's own refuses to say
        clone.__setstate__(copy.deepcopy(cls.__getstate__(self), memo))
        return clone

    def _tensors(self, input: Tensor, residual: Maybe = None, mask: Maybe = None) -> Unnamed:
        """Return a call's BatchTensors, without the buffers that it neither reads nor writes."""
        weight, bias, mean, var, batches = batch_norm_state(self)
        if (mean is None) != (var is None):
            raise (ValueError if self.training else RuntimeError)(
                "expected running_mean and running_var both to be None, or neither"
            )
        if not self.training:
            batches = None
        elif not self.track_running_stats:
            mean = var = batches = None
        return input, weight, bias, residual, mask, mean, var, batches

    def _normalize(self, tensors: Unnamed, variant: Variant) -> Tensor:
        _, _, _, _, _, mean, _, batches = tensors
        momentum, group = self.momentum, None
        if momentum is None and batches is None:
            momentum = 0.0
        if self.sync and self.training:
            guard = getattr(self, GUARD, None)  # which hides the layer's key from compiled code
            group = sync_group_of(self, self._key if guard is None else guard._calls_key)
        training = self.training or mean is None
        # As a tensor, eps could change under a plan that depends on it.
        options = training, momentum, float(self.eps), variant, group
        if self._fusion is not None and not is_compiling():
            return self._fusion.run(self, batch_norm, tensors, options)
        return batch_norm(tensors, options, self._key)


def record_call(layer: nn.Module, input: Proxy, *others: Any, **named: Any) -> Any:
    """Put the call of `layer` in the graph, in place of what it computes."""
    tracer = input.tracer
    assert isinstance(tracer, Tracer)
    path = tracer.path_of_module(layer)
    if not path:
        raise RuntimeError(f"to trace a lone {type(layer).__name__}, put it in an nn.Sequential")
    while others and others[-1] is None:
        others = others[:-1]
    if has_forward_hooks(layer):  # they are in the graph already, and must not run twice
        return tracer.create_proxy("get_attr", path, (), {}).forward(input, *others, **named)
    return tracer.create_proxy("call_module", path, (input, *others), named)
