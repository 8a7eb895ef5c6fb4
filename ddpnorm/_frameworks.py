"""What the modules for other frameworks share. It imports none of those frameworks itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from .distributed.parallel import DistributedDataParallel
from .modules.norm_base import NormBase
from .tools.convert import convert


@contextlib.contextmanager
def needs(package: str, title: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        message = f"ddpnorm.{package} needs {title}: pip install {package.replace('_', '-')}"
        raise ModuleNotFoundError(message, name=package) from error


class OnOurWrapper:
    """A mixin that puts either Lightning package's DDPStrategy on our wrapper."""

    _torch_layer_sync: type  # that package's TorchSyncBatchNorm
    _layer_sync: Any

    def setup(self, trainer: Any) -> None:
        if type(self._layer_sync) is self._torch_layer_sync:
            self._layer_sync = _Synchronize()
        super().setup(trainer)  # type: ignore[misc]

    def _setup_model(self: Any, model: nn.Module) -> DistributedDataParallel:
        device_ids = self.determine_ddp_device_ids()
        return DistributedDataParallel(model, device_ids=device_ids, **self._ddp_kwargs)


class _Synchronize:
    """A LayerSync that synchronizes every batch norm for the length of a fit."""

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
