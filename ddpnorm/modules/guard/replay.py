"""Makes a checkpoint recompute protected modules on copies of the state that its first run saw.

When a first run first touches a module, the module goes into that checkpoint's snapshot, and the
function that the checkpoint will recompute is wrapped so that it runs with the snapshot installed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling

from ..._compat.checkpoint import (
    find_regions,
    may_be_in_checkpoint,
    recomputed_function,
    warn_if_checkpoints_are_hidden,
)
from ..._compat.modes import without_function_modes
from ..._compat.module import (
    all_modules,
    children_of,
    forward_pre_hooks,
    has_forward_hooks,
    own_buffers,
)
from ...distributed.sync_layers import GUARD
from ..snapshot import Snapshot
from ..state import can_change_unseen, plain_attributes
from . import opaque
from .call import Call
from .late_writes import install
from .lost_gradients import GradientCheck
from .mode import StateMode, active_mode
from .stale_reads import refusal_of_unseen_writes


class _Replay:
    """Takes the place of the function that a checkpoint recomputes."""

    function: Callable[..., Any]
    is_late = False  # the caller may have changed a list or a generator before its snapshot

    def __init__(self, caller: nn.Module | None, is_reentrant: bool = False) -> None:
        """`caller` is the protected module whose method started the checkpoint, if any."""
        self.caller, self.snapshot = caller, Snapshot()
        self.gradient_check = GradientCheck(is_reentrant)

    def add(self, modules: Iterable[nn.Module]) -> None:
        if new := [module for module in modules if module not in self.snapshot]:
            with without_function_modes():
                self.gradient_check.add(new)
                self.snapshot.add(new)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            with without_function_modes():
                copies = install(self.snapshot, stack)
                stack.enter_context(self.gradient_check.recomputing(copies))
                if self.caller is not None:
                    call = Call(self.caller)
                    stack.enter_context(call.cleanup)
                    mode = enter(call, None)
                    mode.add_state(copies.by_id.values())
                    if self.is_late:
                        mode.on_next_event = refusal_of_unseen_writes(self.caller)
            return self.function(*args, **kwargs)


def _new_replay(caller: Call | None, is_reentrant: bool) -> _Replay:
    """Return the replay that `caller` made before it started this checkpoint, or else a new one."""
    if caller is None or is_reentrant:  # a reentrant one's `no_grad` is the call's first operator
        return _Replay(caller.module if caller else None, is_reentrant)
    replay, caller.early_replay = caller.early_replay, None
    if replay is None:
        replay = _Replay(caller.module)
        replay.is_late = True
    return replay


def _replay_of(region: Any, mode: StateMode | None) -> _Replay | None:
    """Return a checkpoint's replay, and put it in place if need be. An opaque one has none."""
    if (name := recomputed_function(region)) is None:
        return None
    if "_ddpnorm_replay" not in vars(region):
        warn_if_checkpoints_are_hidden()
        outer = [call for call in (mode.calls if mode else ()) if not call.began_in(region)]
        replay = _new_replay(outer[-1] if outer else None, isinstance(region, BackwardCFunction))
        replay.function, region._ddpnorm_replay = vars(region)[name], replay
        setattr(region, name, replay)
    return region._ddpnorm_replay


def add_to_snapshots(modules: list[nn.Module], mode: StateMode | None) -> None:
    for region in find_regions().recording:
        if (replay := _replay_of(region, mode)) is not None:
            replay.add(modules)


def enter(call: Call, mode: StateMode | None) -> StateMode:
    """Make `call` the innermost of `mode`, or of a new one, until it ends."""
    mode = mode or StateMode(_on_own_operator, _before_checkpoint)
    mode.begin_call(call)
    call.cleanup.push(mode.end_call)
    return mode


def begin_in_checkpoints(call: Call, mode: StateMode | None) -> None:
    """Put the call's module in the snapshots of the checkpoints around it."""
    if call.regions.of_both_kinds():
        opaque.record_or_replay_call(call, mode)
        add_to_snapshots(all_modules(call.module), mode)


def _before_checkpoint(mode: StateMode) -> None:
    """Take the snapshot now, if the call could change its state with no operator or assignment."""
    call = mode.calls[-1]
    if is_grad_enabled() and any(map(can_change_unseen, plain_attributes(call.module).values())):
        mode.before_own_code()
        call.early_replay = _Replay(call.module)
        call.early_replay.add([call.module])


def _on_own_operator(mode: StateMode) -> None:
    """Handle an operator that a call's own code runs, in a checkpoint that the call started."""
    module = mode.calls[-1].module
    # Torch's plain layers, such as a frozen embedding, change nothing by themselves.
    inside = [m for m in _unguarded_in(module) if own_buffers(m) or has_forward_hooks(m)]
    add_to_snapshots([module, *inside], mode)


def _unguarded_in(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the modules inside this one that can't tell a checkpoint of their own use."""
    for child in children_of(module).values():
        if child is not None and GUARD not in vars(child):
            yield child
            yield from _unguarded_in(child)


def note_access(module: nn.Module, name: str, value: Any) -> None:
    """Handle a read of a module's buffer, parameter or child, or any assignment."""
    mode = active_mode()
    if mode is not None and isinstance(value, Tensor):
        with without_function_modes():
            mode.add_state([value])
    if mode is not None:
        mode.follow_regions()
    if GUARD in vars(module) and may_be_in_checkpoint() and not (mode and mode.is_running(module)):
        children = [value, *_unguarded_in(value)] if isinstance(value, nn.Module) else []
        add_to_snapshots([module, *children], mode)
        opaque.check_access(module, name, value, mode)


def add_call_hook(module: nn.Module) -> None:
    """Let checkpoints see the calls of a module that must keep its exact class."""
    remove_call_hook(module)
    module.register_forward_pre_hook(note_hooked_call, prepend=True)


def remove_call_hook(module: nn.Module) -> None:
    hooks = forward_pre_hooks(module)
    for key in [key for key, hook in hooks.items() if hook is note_hooked_call]:
        del hooks[key]


def note_hooked_call(module: nn.Module, args: Any) -> None:
    if not is_compiling() and may_be_in_checkpoint():
        add_to_snapshots(all_modules(module), active_mode())
