"""The strategy for Lightning's Trainer, which is published as two packages of the same code."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..distributed.parallel import DistributedDataParallel
from ..modules.norm_base import NormBase
from ..tools.convert import convert


class OnOurWrapper:
    """Comes before either package's DDPStrategy among a class's bases."""

    _stock_layer_sync: type  # that package's TorchSyncBatchNorm
    _layer_sync: Any

    def setup(self, trainer: Any) -> None:
        if type(self._layer_sync) is self._stock_layer_sync:
            self._layer_sync = _Synchronise()
        super().setup(trainer)  # type: ignore[misc]

    def _setup_model(self: Any, model: nn.Module) -> DistributedDataParallel:
        device_ids = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, device_ids=device_ids, **self._ddp_kwargs)

    def pre_backward(self, closure_loss: Tensor) -> None:
        """Lightning arms the reducer here, but this wrapper's backward does that itself."""


class _Synchronise:
    """A LayerSync that synchronises every batch norm for the length of a fit."""

    def __init__(self) -> None:
        self._were_local: list[NormBase] = []

    def apply(self, model: nn.Module) -> nn.Module:
        convert(model)
        self._were_local = [m for m in model.modules() if isinstance(m, NormBase) and not m.sync]
        for layer in self._were_local:
            layer.sync = True
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        while self._were_local:
            self._were_local.pop().sync = False
        return model
