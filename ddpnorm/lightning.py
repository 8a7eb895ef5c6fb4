"""`ddpnorm.DistributedDataParallel` as a Lightning strategy."""

from __future__ import annotations

from torch import Tensor, nn

from .distributed.parallel import DistributedDataParallel
from .modules.norm_base import NormBase
from .tools.convert import convert

try:
    from lightning.pytorch import Trainer, strategies
    from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
except ModuleNotFoundError as error:
    if error.name != "lightning":
        raise
    raise ModuleNotFoundError(
        "ddpnorm.lightning needs Lightning: pip install lightning", name="lightning"
    ) from error

__all__ = ["DDPStrategy"]


class DDPStrategy(strategies.DDPStrategy):
    """Lightning's `DDPStrategy`, with the same arguments, on `ddpnorm.DistributedDataParallel`.

    With `Trainer(sync_batchnorm=True)`, fitting calls `ddpnorm.convert(model, sync=True)`, so
    ddpnorm's layers stay as they are and work on the CPU too.
    """

    def setup(self, trainer: Trainer) -> None:
        if type(self._layer_sync) is TorchSyncBatchNorm:
            self._layer_sync = _Synchronise()
        super().setup(trainer)

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        device_ids = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, device_ids=device_ids, **self._ddp_kwargs)

    def pre_backward(self, closure_loss: Tensor) -> None:
        """Lightning arms the reducer here, but this wrapper's backward does that itself."""


class _Synchronise(LayerSync):
    """Synchronises every batch norm for the length of a fit."""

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
