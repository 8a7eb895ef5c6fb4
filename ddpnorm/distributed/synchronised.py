"""Which modules make collectives of their own, and with which ranks."""

from typing import Any

import torch.distributed as dist
from torch import nn

# The attribute in which a protected module keeps its settings.
GUARD = "_ddpnorm_guard"

# Whether this process has synchronised through a function, which no model shows.
outside_layers = False


def settings_of(module: nn.Module) -> Any:
    """What holds the module's `sync`, `process_group` and `_identity`, or None."""
    own = vars(module)  # getattr() is slow for what a module lacks
    if "_key" in own and "process_group" in own:
        return module
    return own.get(GUARD)


def is_synchronised(module: nn.Module) -> bool:
    settings = settings_of(module)
    if settings is not module and isinstance(module, nn.SyncBatchNorm):
        return True
    return settings is not None and settings.sync


def group_of(module: nn.Module) -> Any:
    """The group of one of our modules, were it synchronised. None for any other module."""
    settings = settings_of(module)
    return None if settings is None else settings.process_group or dist.group.WORLD
