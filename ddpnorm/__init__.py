"""Spectral norm and batch norm that stay exact under DDP, repeated backwards and checkpointing."""

import importlib
from types import ModuleType

from . import parametrizations
from .backends.selection import use_backend
from .modules.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from .modules.convert import convert, revert
from .modules.spectral_hook import remove_spectral_norm, spectral_norm
from .modules.variants import BatchNormAct2d, ConditionalBatchNorm2d, FrozenBatchNorm2d

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchNormAct2d",
    "ConditionalBatchNorm2d",
    "FrozenBatchNorm2d",
    "SyncBatchNorm",
    "convert",
    "parametrizations",
    "remove_spectral_norm",
    "revert",
    "spectral_norm",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    if name == "lightning":  # it needs Lightning, so it loads on first use
        return importlib.import_module(".lightning", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
