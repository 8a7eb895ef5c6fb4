"""Warns of state that each rank changes by itself, in a module protected with `sync=True`."""

from __future__ import annotations

import warnings

from torch import nn

from ..._compat.module import all_modules
from ...distributed.buffer_rules import rules_of
from ...distributed.comm import group_to_sync
from ...distributed.sync_layers import GUARD, settings_of
from ...ops.memory import plain_address
from ..state import Place, StateVersions, is_norms_state
from .mode import StateMode


def watch_for_local_state(mode: StateMode) -> None:
    """If the innermost call is the first that should synchronize, look at what it changes."""
    *outer, call = mode.calls
    root, settings = call.module, settings_of(call.module)
    if not settings.sync or any(getattr(settings_of(c.module), "sync", False) for c in outer):
        return
    if not root.training or group_to_sync(settings.process_group) is None:
        return
    versions = StateVersions()
    versions.add(all_modules(root))

    def warn() -> None:
        changed = versions.changed(mode.written)
        local = {
            place[:2]
            for place, tensor in changed.items()
            if not (tensor.requires_grad or _is_pooled(place))
            if plain_address(tensor) not in mode.running_statistics
        }
        if local:
            _warn_once(root, local)

    call.cleanup.callback(warn)


def _is_pooled(place: Place) -> bool:
    module, name, *_ = place
    return is_norms_state(module, name) or name in rules_of(module)


def _warn_once(root: nn.Module, places: set[Place]) -> None:
    guard, paths = vars(root)[GUARD], {module: path for path, module in root.named_modules()}
    names = {".".join(filter(None, (paths.get(module), name))) for module, name in places}
    if new := names - guard.warned_of:
        guard.warned_of |= new
        warnings.warn(
            f"{type(root).__name__} is protected with sync=True, but each rank updates this state "
            f"from its own data: {', '.join(sorted(new))}. Give each buffer a rule with "
            'ddpnorm.register_buffer_sync. The rule "local" says that this is meant.',
            stacklevel=2,
        )
