"""`ddpnorm.DistributedDataParallel` under the `pytorch_lightning` package."""

from ._frameworks import OnOurWrapper, needs

with needs("pytorch_lightning", "PyTorch Lightning"):
    from pytorch_lightning import plugins, strategies

__all__ = ["DDPStrategy"]


class DDPStrategy(OnOurWrapper, strategies.DDPStrategy):
    """`ddpnorm.lightning.DDPStrategy`, for modules that subclass `pytorch_lightning`'s.

    Args:
        *args: Those of `pytorch_lightning.strategies.DDPStrategy`.
        **kwargs: Likewise. Any others go to the wrapper.

    Example:
        >>> import pytorch_lightning
        >>> strategy = ddpnorm.pytorch_lightning.DDPStrategy()
        >>> trainer = pytorch_lightning.Trainer(strategy=strategy, barebones=True)
    """

    _torch_layer_sync = plugins.TorchSyncBatchNorm
