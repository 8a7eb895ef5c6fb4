"""Spectral norm and batch norm that stay exact under DDP, repeated backwards and checkpointing."""

import importlib
from types import ModuleType

from . import functional, parametrizations
from .backends.selection import use_backend
from .distributed.buffer_rules import register_buffer_sync
from .distributed.buffers import sync_buffers
from .distributed.multitask import multitask_backward, pcgrad
from .distributed.parallel import DistributedDataParallel
from .distributed.replicas import check_replicas
from .modules.batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from .modules.spectral_hook import remove_spectral_norm, spectral_norm
from .modules.variants import BatchNormAct2d, ConditionalBatchNorm2d, FrozenBatchNorm2d
from .tools.cached import cached
from .tools.convert import convert, revert
from .tools.fork_state import fork_state
from .tools.protect import protect
from .tools.recalibrate import recalibrate

__version__ = "0.2.0.dev0"

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchNormAct2d",
    "ConditionalBatchNorm2d",
    "DistributedDataParallel",
    "FrozenBatchNorm2d",
    "SyncBatchNorm",
    "cached",
    "check_replicas",
    "convert",
    "fork_state",
    "functional",
    "multitask_backward",
    "parametrizations",
    "pcgrad",
    "protect",
    "recalibrate",
    "register_buffer_sync",
    "remove_spectral_norm",
    "revert",
    "spectral_norm",
    "sync_buffers",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("accelerate", "lightning", "pytorch_lightning"):  # each needs its framework
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
