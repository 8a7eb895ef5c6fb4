"""Which modules make collectives of their own, with which ranks, and under which identity."""

import itertools
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._compat.autograd import frames
from .._compat.dynamo import run_while_tracing
from .._compat.modes import unobserved, without_function_modes
from .records import UNRELATED

# A layer's number, which all ranks share, and its path in the model. Numbers are close only within
# one model, and only close ones are compared, so ranks whose models differ raise no false alarm.
Identity = tuple[int, str]
UNKNOWN: Identity = (0, "")

# The attribute in which a protected module keeps its settings.
GUARD = "_ddpnorm_guard"

# What one of our layers keeps in its attributes, none of which is state.
BOOKKEEPING = frozenset({"_key", "_identity", "_layer_number", "_compiled_calls"})

# Whether this process has synchronized through a function, which no model shows.
is_used_outside_layers = False

_MODULE_CALL = nn.Module.__call__.__code__


def is_our_layer(layer: object) -> bool:
    """Return whether a module or a hook is one of ddpnorm's norms, which all have a `_key`."""
    return "_key" in vars(layer)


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
            make_tag_inputs(module)


@run_while_tracing
def identify_running_layers() -> None:
    """Give identities within the outermost running module that has a layer which lacks one."""
    running = [frame.f_locals["self"] for frame in frames() if frame.f_code is _MODULE_CALL]
    with without_function_modes(), unobserved():
        for model in reversed(running):
            all_settings = filter(None, map(settings_of, model.modules()))
            if any(each.sync and each._identity == UNKNOWN for each in all_settings):
                identify_layers(model)


def make_tag_inputs(module: nn.Module, device: torch.device | None = None) -> None:
    """Give a module its number, and a count of its calls, as tensors for a compiled graph.

    As a constant, the number would make Dynamo compile again for each layer. The count is no state,
    so no load or `fork_state` makes two calls look alike.
    """
    if device is None:
        own = next(itertools.chain(module.parameters(), module.buffers()), None)
        device = torch.device("cpu") if own is None else own.device
    device = torch.device("cpu") if device.type == "meta" else device
    settings = settings_of(module)
    with torch.inference_mode(False):
        vars(settings).update(
            _layer_number=torch.tensor(settings._identity[0], device=device),
            _compiled_calls=torch.tensor(0, device=device),
        )


def is_synchronized(module: nn.Module) -> bool:
    settings = settings_of(module)
    if settings is not module and isinstance(module, nn.SyncBatchNorm):
        return True
    return settings is not None and settings.sync


def group_of(module: nn.Module) -> Any:
    """Return the group that one of our modules would synchronize in, or None for any other."""
    settings = settings_of(module)
    return None if settings is None else settings.process_group or dist.group.WORLD
