"""`ddpnorm.DistributedDataParallel` under the `lightning` package: its Trainer, and Fabric."""

from __future__ import annotations

from torch import nn

from ._frameworks import OnOurWrapper, needs
from .distributed.parallel import DistributedDataParallel

with needs("lightning", "Lightning"):
    from lightning import fabric
    from lightning.pytorch import plugins, strategies

__all__ = ["DDPStrategy", "FabricStrategy"]


class DDPStrategy(OnOurWrapper, strategies.DDPStrategy):
    """The Trainer's `DDPStrategy`, on `ddpnorm.DistributedDataParallel`.

    With `Trainer(sync_batchnorm=True)`, fitting calls `ddpnorm.convert(model, sync=True)`, so
    ddpnorm's layers stay as they are and work on the CPU too.

    Args:
        *args: Those of `lightning.pytorch.strategies.DDPStrategy`.
        **kwargs: Likewise. Any others go to the wrapper.

    Example:
        >>> import lightning
        >>> trainer = lightning.Trainer(strategy=ddpnorm.lightning.DDPStrategy(), barebones=True)
    """

    _torch_layer_sync = plugins.TorchSyncBatchNorm


class FabricStrategy(fabric.strategies.DDPStrategy):
    """Fabric's `DDPStrategy`, on `ddpnorm.DistributedDataParallel`.

    Args:
        *args: Those of `lightning.fabric.strategies.DDPStrategy`.
        **kwargs: Likewise. Any others go to the wrapper.

    Example:
        >>> import lightning
        >>> fabric = lightning.Fabric(strategy=ddpnorm.lightning.FabricStrategy())
    """

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        device_ids = self._determine_ddp_device_ids()
        return DistributedDataParallel(module, device_ids=device_ids, **self._ddp_kwargs)
