"""Which modules make collectives of their own, with which ranks, and under which identity."""

import itertools
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .records import UNRELATED

# A layer's number, which all ranks share, and its path in the model. Numbers are close only within
# one model, and only close ones are compared, so ranks whose models differ raise no false alarm.
Identity = tuple[int, str]
UNKNOWN: Identity = (0, "")

# The attribute in which a protected module keeps its settings.
GUARD = "_ddpnorm_guard"

# Whether this process has synchronized through a function, which no model shows.
is_used_outside_layers = False


def settings_of(module: nn.Module) -> Any:
    """Return what holds the module's `sync`, `process_group` and `_identity`, or None."""
    own = vars(module)  # getattr() is slow for what a module lacks
    if "_key" in own and "process_group" in own:
        return module
    return own.get(GUARD)


def identify_layers(model: nn.Module) -> None:
    """Give each of our batch norms and protected modules its identity within `model`."""
    layers = {
        path.replace("_orig_mod.", ""): module
        for path, module in model.named_modules()
        if settings_of(module) is not None
    }
    first = (1 + zlib.crc32(repr(list(layers)).encode()) % UNRELATED) * 4 * UNRELATED
    for number, (path, module) in enumerate(layers.items(), first):
        settings = settings_of(module)
        vars(settings)["_identity"] = (number, path)
        if settings.sync:
            own = next(itertools.chain(module.parameters(), module.buffers()), None)
            device = torch.device("cpu") if own is None else own.device
            vars(settings)["_identity_tensor"] = identity_tensor(number, device)


def identity_tensor(number: int, device: torch.device) -> Tensor:
    """Return a layer's number as a tensor. On the meta device that would lose its value."""
    return torch.tensor(number, device="cpu" if device.type == "meta" else device)


def is_synchronized(module: nn.Module) -> bool:
    settings = settings_of(module)
    if settings is not module and isinstance(module, nn.SyncBatchNorm):
        return True
    return settings is not None and settings.sync


def group_of(module: nn.Module) -> Any:
    """Return the group that one of our modules would synchronize in, or None for any other."""
    settings = settings_of(module)
    return None if settings is None else settings.process_group or dist.group.WORLD
